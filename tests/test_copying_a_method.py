"""docs/copying-a-method.md, followed in a folder outside the checkout."""

import json

import pytest

from tests.edits import blocks_of, edit_of, edited
from tests.jobs import ROOT


@pytest.fixture
def flow(tmp_path):
    diffs = [text for language, text in blocks_of(ROOT / "docs/copying-a-method.md") if language == "diff"]
    path = tmp_path / "train_flow.py"
    path.write_text(edited((ROOT / "train_ddpm.py").read_text(), *map(edit_of, diffs)))
    return path


def test_the_copy_trains_in_a_folder_of_its_own_name_and_samples(flow, jobs):
    jobs.start(flow, "--config", "smoke").succeeds()
    jobs.start(flow, "sample", "--checkpoint", "runs/smoke/flow", "--count", 2).succeeds()
    assert (jobs.folder / "runs/smoke/flow/generated/000001.png").exists()
    jobs.start(flow, "export", "--checkpoint", "runs/smoke/flow").fails(2, "unknown command")


@pytest.mark.quality("ddpm")
def test_the_copy_learns_digits_better_than_a_gaussian(flow, jobs):
    jobs.start(flow, "--config", "demo", "--steps", 400).succeeds(900)
    jobs.start(flow, "evaluate", "--checkpoint", "runs/demo/flow", "--count", 500).succeeds()
    scores = json.loads((jobs.folder / "runs/demo/flow/eval.json").read_text())["scores"]
    assert scores["model"]["frechet"] < scores["gaussian"]["frechet"] / 2
