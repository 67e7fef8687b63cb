"""The demo's quality, on digits that neither training nor tuning has seen."""

import json
import sys

import pytest

from pipelines.ddpm.model import load_model
from tests.ddpm.test_models import pipeline_error
from tests.jobs import ROOT


@pytest.mark.quality("ddpm")
def test_the_demo_beats_a_gaussian_fourfold_without_copying(jobs, outside_data, tmp_path):
    mnist, script = outside_data("mnist"), [sys.executable, ROOT / "train_ddpm.py"]
    jobs.start(*script, "--config", "demo", "--run-dir", "run").succeeds(1800)
    jobs.start(*script, "evaluate", "--checkpoint", "run", "--features", "mlp", "--data-dir", mnist).succeeds(600)
    result = json.loads((tmp_path / "run/eval.json").read_text())
    model, gaussian = result["scores"]["model"], result["scores"]["gaussian"]
    assert model["count"] == 1000 and result["classifier_accuracy"] > 0.9
    assert model["frechet"] <= 0.25 * gaussian["frechet"]
    assert model["rarest_class"] >= 0.04 and model["novelty"] >= 0.9

    jobs.start(*script, "export", "--checkpoint", "run").succeeds()
    assert pipeline_error(load_model(tmp_path / "run"), tmp_path / "run/diffusers", 20, "small") < 1e-3
