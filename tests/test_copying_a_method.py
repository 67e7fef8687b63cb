"""docs/copying-a-method.md, followed in a folder outside the checkout."""

import json
import runpy
import shutil

import pytest
import torch

from common.errors import InputError
from common.seeding import generators, randn
from data.images import read_image
from models.ddpm.diffusion import to_pixels
from pipelines import ddpm
from tests.conformance.scripts import DDPM, TEMPLATE
from tests.edits import blocks_of, edit_of, edited
from tests.jobs import ROOT, load_last


@pytest.fixture
def flow(tmp_path):
    diffs = [text for language, text in blocks_of(ROOT / "docs/copying-a-method.md") if language == "diff"]
    path = tmp_path / "train_flow.py"
    path.write_text(edited((ROOT / "train_ddpm.py").read_text(), *map(edit_of, diffs)))
    return path


def test_the_copy_trains_samples_and_evaluates_with_its_own_network_loss_and_sampler(flow, jobs):
    run = jobs.folder / "runs/smoke/flow"  # named after the script
    jobs.start(flow, "--config", "smoke", "--skip-gain", 0.25, "--procs", 2).succeeds()
    assert 0.2 < load_last(run)["state"]["net"]["gain"] < 0.3 and load_last(run)["state"]["net"]["gain"] != 0.25
    assert (
        "Euler, 3 steps"
        in jobs.start(flow, "sample", "--checkpoint", run, "--count", 2, "--steps", 3).succeeds().output
    )
    jobs.start(flow, "evaluate", "--checkpoint", run, "--count", 4, "--steps", 2, "--features", "random-cnn").succeeds()
    assert json.loads((run / "eval.json").read_text())["sampler"] == "Euler, 2 steps"

    # The same images by hand, from the copy's class, and through the Python API.
    model = ddpm.load(run, parts=runpy.run_path(str(flow))["PARTS"])
    x = randn(generators(range(2), 0, "image"), 3, 8, 8)
    for t in (999, 2000 / 3 - 1, 1000 / 3 - 1):
        x = x - model.net(x, torch.full((2,), t)) / 3
    written = torch.stack([255 * read_image(run / f"generated/00000{index}.png") for index in range(2)])
    assert type(model.net).__name__ == "SkipNet"
    torch.testing.assert_close(written, to_pixels(x).float(), rtol=0, atol=1.01)
    assert torch.equal(model.sample(2, steps=3), written.round().byte())

    jobs.start(flow, "export", "--checkpoint", run).fails(2, "SkipNet with Euler")
    with pytest.raises(InputError, match=r"train_flow\.py.*PARTS"):
        ddpm.load(run)


@pytest.mark.parametrize("script", [DDPM], ids=str)
def test_another_script_refuses_a_checkpoint_by_name_unless_told(script, jobs, unbroken):
    run = shutil.copytree(unbroken(1), jobs.folder / "run")
    copy = shutil.copy(script.path, jobs.folder / "train_mine.py")
    resume = (copy, "--config", "smoke", "--run-dir", run, "--steps", 21)
    for words in (resume, *((copy, command, "--checkpoint", run) for command in ("sample", "evaluate", "export"))):
        jobs.start(*words).fails(2, "made by train_ddpm.py", "--made-by train_ddpm")
    jobs.start(TEMPLATE.path, "evaluate", "--checkpoint", run).fails(2, "made by train_ddpm.py")
    jobs.start(*resume, "--made-by", "train_ddpm.py").succeeds()
    assert load_last(run)["script"] == "train_mine"


@pytest.mark.quality("ddpm")
def test_the_copy_learns_digits_better_than_a_gaussian(flow, jobs):
    jobs.start(flow, "--config", "demo", "--steps", 400).succeeds(900)
    jobs.start(flow, "evaluate", "--checkpoint", "runs/demo/flow", "--count", 500).succeeds()
    scores = json.loads((jobs.folder / "runs/demo/flow/eval.json").read_text())["scores"]
    assert scores["model"]["frechet"] < scores["gaussian"]["frechet"] / 2
