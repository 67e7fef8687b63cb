"""Trained models on real meshes that training has not seen."""

import json
import shutil
import sys

import pytest

from tests.gifs.helpers import SCRIPT

# Regression floors, set a little above what was measured. The manual compares the scores with Poisson's.
MOST_CHAMFER = {
    "spot.obj": 0.067, "camelhead.off": 0.053, "beetle.obj": 0.033, "lilium.obj": 0.042, "truck.obj": 0.14,
    "chair_model.obj": 0.10,
}  # fmt: skip


def scores_of(preset, names, jobs, meshes):
    (jobs.folder / "real").mkdir()
    for name in names:
        shutil.copy(meshes / name, jobs.folder / "real")
    jobs.start(sys.executable, SCRIPT, "--config", preset, "--run-dir", "run").succeeds(3000)
    jobs.start(sys.executable, SCRIPT, "evaluate", "--checkpoint", "run", "--data-dir", "real").succeeds(900)
    return {item["shape"]: item for item in json.loads((jobs.folder / "run/eval.json").read_text())["items"]}


@pytest.mark.quality("gifs")
def test_the_demo_stays_above_its_regression_floors(jobs, outside_data):
    scores = scores_of("demo", MOST_CHAMFER, jobs, outside_data("meshes"))
    assert {name: item["mesh"] for name, item in scores.items() if item["mesh"]["chamfer"] > MOST_CHAMFER[name]} == {}
    assert len(scores) == 6 and scores["spot.obj"]["mesh"]["boundary_edges"] <= 50


@pytest.mark.quality("gifs")
def test_the_papers_model_beats_its_input_cloud(jobs, outside_data):
    scores = scores_of("grid-cpu", ["spot.obj", "camelhead.off"], jobs, outside_data("meshes"))
    assert [item["mesh"]["f_0.005"] > item["input cloud"]["f_0.005"] for item in scores.values()] == [True, True]
