"""Quality on photos that neither training nor tuning has seen."""

import json
import sys

import pytest

from tests.jobs import ROOT

SCRIPT = [sys.executable, ROOT / "train_holo.py"]


@pytest.mark.quality("holo")
def test_the_demo_beats_double_phase_on_kodak(jobs, outside_data, tmp_path):
    kodak = outside_data("kodak")
    jobs.start(*SCRIPT, "--config", "demo", "--run-dir", "run").succeeds(1800)
    jobs.start(*SCRIPT, "evaluate", "--checkpoint", "run", "--data-dir", kodak).succeeds(600)
    result = json.loads((tmp_path / "run/eval.json").read_text())
    psnr = {method: scores["psnr_amp"] for method, scores in result["scores"].items()}
    assert psnr["net"] >= max(27.5, psnr["double-phase"] + 3)
    assert psnr["sgd"] >= 34 and psnr["net+sgd"] > psnr["net"] + 1


@pytest.mark.quality("holo")
def test_twenty_sgd_steps_at_full_hd(jobs, outside_data, tmp_path):
    flags = ["--method", "sgd", "--iterations", 20, "--slm", 1072, 1920, "--output", "."]
    jobs.start(*SCRIPT, "generate", outside_data("kodak") / "kodim23.png", *flags).succeeds(600)
    (record,) = json.loads((tmp_path / "optics.json").read_text())["holograms"].values()
    assert record["scores"]["psnr_amp"] >= 38
