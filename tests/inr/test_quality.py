"""Quality on images that neither training nor tuning has seen."""

import json
import sys

import pytest

from tests.jobs import ROOT

SCRIPT = [sys.executable, ROOT / "run_inr_compress.py"]


@pytest.mark.quality("inr")
def test_cifar10_at_128_bytes(jobs, outside_data, tmp_path):
    jobs.start(*SCRIPT, "--config", "cifar10-cpu", "--data-dir", outside_data("cifar10"), "--run-dir", "run").succeeds(
        1800
    )
    scores = []
    for flags in ([], ["--refine-steps", 0]):
        jobs.start(*SCRIPT, "evaluate", "--checkpoint", "run", "--count", 32, *flags).succeeds(600)
        result = json.loads((tmp_path / "run/eval.json").read_text())
        assert [item["bytes"] for item in result["items"]] == [128] * 32
        scores.append(result["scores"]["own rate"]["psnr"])
    assert scores[0]["COMBINER"] >= max(25.6, scores[0]["WebP"] + 1, scores[1]["COMBINER"] + 0.5)
