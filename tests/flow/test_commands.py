"""examples/train_flow.py as real processes: its sweep, its export, and copies with other data and conditions."""

import json
import runpy
import shutil
from textwrap import dedent

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from common.errors import InputError
from common.runtime.run_record import read_metrics
from common.seeding import shuffled
from data.images import read_image
from examples.train_flow import PARTS
from pipelines import flow
from tests.conformance.scripts import DDPM, FLOW
from tests.edits import blocks_of, edit_of, edited
from tests.jobs import ROOT
from tests.samples import write_classes

pytestmark = pytest.mark.ci


@pytest.fixture
def script():
    return FLOW


def samples_in(folder):
    return torch.stack([255 * read_image(file) for file in sorted(folder.glob("0*.png"))]).round()


def result_in(folder):
    return json.loads((folder / "eval.json").read_text())


def copy_with(jobs, *edits):
    path = jobs.folder / "train_mine.py"
    path.write_text(edited(FLOW.path.read_text(), *edits))
    return path


def test_the_command_an_export_and_the_api_draw_alike_with_the_runs_own_guidance(jobs, unbroken):
    run = unbroken(1)
    output = jobs.start(FLOW.path, "sample", "--checkpoint", run, "--count", 3, "-o", "a").succeeds().output
    assert "heun, 3 steps, guidance 2.9 for t from 0.1 to 1" in output
    jobs.start(FLOW.path, "export", "--checkpoint", run, "-o", "model.safetensors").succeeds()
    model = flow.load(jobs.folder / "model.safetensors", parts=PARTS)
    assert torch.equal(model.sample(3).float(), samples_in(jobs.folder / "a"))
    assert torch.equal(model.sample(3), model.sample(3, guidance=2.9))
    assert not torch.equal(model.sample(3), model.sample(3, guidance=1))
    assert Image.open(jobs.folder / "a/grid.png").width > 64

    for flags in ("--sampler ddim", "--eta 0.5"):
        jobs.start(FLOW.path, "sample", "--checkpoint", run, *flags.split()).fails(2, "heun does not use")
    jobs.start(FLOW.path, "sample").fails(2, "--checkpoint")
    jobs.start(DDPM.path, "sample", "--checkpoint", run, "--made-by", "train_flow").fails(2, "it is a flow")


def test_a_sweep_chooses_on_the_validation_split_and_reports_on_the_test_split(jobs, smoke):
    for seed, split in enumerate(("train", "val", "test")):
        write_classes(jobs.folder / "data" / split, 6 + seed, seed)
    smoke.start("--data-dir", "data", "--snapshot-every", 2).succeeds()

    def evaluate(output, *flags):
        words = ("--checkpoint", "run", "--count", 12, "--features", "random-cnn", "-o", output, *flags)
        jobs.start(FLOW.path, "evaluate", *words).succeeds()
        return result_in(jobs.folder / output)

    result = evaluate("sweep", "--guidance", 1, 30, "--ema-length", 0.05, 0.1, "--sample-steps", 1, 2, "--procs", 2)
    rows = result["sweep"]["rows"]
    assert len({row["frechet"] for row in rows}) >= 6  # in one step there is no guidance
    assert result["sweep"]["reference"].startswith("14 validation") and result["reference"].startswith("16 test")
    best = min(rows, key=lambda row: row["frechet"])
    assert best == result["sweep"]["chosen"] | {"frechet": best["frechet"]}

    flags = [word for name, value in result["sweep"]["chosen"].items() for word in (f"--{name}", value)]
    alone = evaluate("alone", *flags)
    assert (alone["sampler"], alone["weights"]) == (result["sampler"], result["weights"]) and "sweep" not in alone
    assert alone["scores"]["model"] == pytest.approx(result["scores"]["model"], rel=1e-3)
    for split in ("train", "test"):
        shutil.copytree(jobs.folder / "data/val", jobs.folder / "only val" / split)
    on_validation = evaluate("by hand", *flags, "--seed=-1", "--data-dir", "only val")
    assert on_validation["scores"]["model"]["frechet"] == pytest.approx(best["frechet"], rel=1e-3)


def test_without_a_test_split_a_sweep_halves_the_held_out_images(jobs, unbroken):
    flags = ("--checkpoint", unbroken(1), "--count", 8, "--guidance", 1, 2, "-o", "scores")
    jobs.start(FLOW.path, "evaluate", *flags).succeeds()
    result = result_in(jobs.folder / "scores")
    assert result["sweep"]["reference"].startswith("8 validation") and result["reference"].startswith("8 held-out")


def test_float_arrays_come_back_as_floats_in_their_own_units(jobs):
    kelvin = 280 + 20 * np.random.default_rng(0).random((40, 1, 1)) + np.zeros((40, 8, 12))
    np.save(jobs.folder / "fields.npy", kelvin)
    jobs.start(
        FLOW.path, "--config", "smoke", "--data-dir", "fields.npy", "--steps", 150, "--run-dir", "run"
    ).succeeds()
    jobs.start(FLOW.path, "sample", "--checkpoint", "run", "--count", 30).succeeds()
    drawn = np.load(jobs.folder / "run/generated/samples.npz")["arr_0"]
    assert drawn.shape == (30, 1, 8, 12) and not list(jobs.folder.glob("run/generated/0*.png"))
    assert drawn.mean() == pytest.approx(290, abs=3) and 2 < drawn.std() < 10
    np.testing.assert_allclose(flow.load(jobs.folder / "run", parts=PARTS).sample(30), drawn, rtol=1e-6)
    jobs.start(FLOW.path, "evaluate", "--checkpoint", "run", "--count", 8).succeeds()

    np.save(jobs.folder / "latents.npy", np.ones((10, 4, 8, 8), np.float32))
    jobs.start(FLOW.path, "--config", "smoke", "--data-dir", "latents.npy").fails(2, "4 channels", "--vae")


OWN_PARTS = """
def load_data(cfg, world):
    levels = torch.linspace(-0.8, 0.8, 60)[torch.randperm(60, generator=torch.Generator().manual_seed(0))]
    latents = levels.view(-1, 1, 1, 1).expand(-1, 2, 4, 4)
    splits = [ImageSet.of(latents[part], levels[part, None]) for part in (slice(50), slice(50, 60))]
    return ImageData.of("levels", *splits)


def build_decoder(cfg, device):
    return lambda x: -x[:, :1].repeat_interleave(2, 2).repeat_interleave(2, 3)


class Level(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, z, t, level):
        return self.gain * level.view(-1, 1, 1, 1).expand_as(z)


def build_network(shapes, cfg):
    return Level()


PARTS = """


def test_a_copys_own_data_vector_and_decoder_serve_every_command(jobs):
    copy = copy_with(jobs, ("\nPARTS = ", dedent(OWN_PARTS)))
    jobs.start(copy, "--config", "smoke", "--guidance", 1, "--lr", 0, "--run-dir", "run", "--procs", 2).succeeds()
    jobs.start(copy, "sample", "--checkpoint", "run").succeeds()
    levels = torch.linspace(-0.8, 0.8, 60)[torch.randperm(60, generator=torch.Generator().manual_seed(0))][50:]
    expected = ((1 - levels) * 127.5).view(-1, 1, 1, 1).expand(10, 3, 8, 8)
    torch.testing.assert_close(samples_in(jobs.folder / "run/generated"), expected, rtol=0, atol=0.51)

    jobs.start(copy, "evaluate", "--checkpoint", "run", "--count", 10).succeeds()
    result = result_in(jobs.folder / "run")
    assert "10 held-out images of levels" in result["conditions"] and result["scores"]["model"]["frechet"] < 1e-3

    jobs.start(copy, "export", "--checkpoint", "run").succeeds()
    model = flow.load(jobs.folder / "run/model.safetensors", parts=runpy.run_path(str(copy))["PARTS"])
    torch.testing.assert_close(model.sample(condition=levels[:, None]).float(), expected[:, :1], rtol=0, atol=0.51)
    for wrong in ({}, {"condition": levels}):
        with pytest.raises(InputError, match=r"shape \(1,\)"):
            model.sample(**wrong)

    for lost, words in {", build_decoder)": "no decoder", ", condition_of, build_decoder)": "makes none"}.items():
        (jobs.folder / "train_less.py").write_text(edited(copy.read_text(), (lost, ")")))
        jobs.start(jobs.folder / "train_less.py", "sample", "--checkpoint", "run", "--made-by", "train_mine").fails(
            2, words
        )


DDPM_PARTS = """
def load_data(cfg, world):
    values = torch.full((60, 1, 4, 4), 1.5)  # no pixel stands for it
    return ImageData.of("constants", ImageSet.of(values[:50]), ImageSet.of(values[50:]))


class Exact(nn.Module):  # the noise, if every clean value is 1.5
    def __init__(self):
        super().__init__()
        self.level = nn.Parameter(torch.tensor(1.5))

    def forward(self, x, t, labels=None):
        alpha_bar = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)[t.long()].view(-1, 1, 1, 1)
        return (x - alpha_bar.sqrt() * self.level) / (1 - alpha_bar).sqrt()


def build_network(arch, cfg):
    return Exact()


PARTS = Parts(Config, build_network, Sampler, load_data, build_decoder=lambda cfg, device: lambda x: -x / 3)
"""


def test_a_copy_of_ddpm_learns_its_own_floats_and_not_their_pictures(jobs):
    edits = [
        ("import ImageSet", "import ImageData, ImageSet"),
        ("\nPARTS = Parts(Config, build_network, Sampler)\n", DDPM_PARTS),
    ]
    copy = jobs.folder / "train_mine.py"
    copy.write_text(edited(DDPM.path.read_text(), *edits))
    jobs.start(copy, "--config", "smoke", "--lr", 0, "--run-dir", "run").succeeds()
    assert max(line["loss"] for line in read_metrics(jobs.folder / "run")) < 1e-3
    jobs.start(copy, "sample", "--checkpoint", "run", "--count", 4).succeeds()
    assert (samples_in(jobs.folder / "run/generated") == 64).all()  # -0.5 as a pixel


def test_the_tutorials_samples_follow_their_conditions_and_are_what_is_scored(jobs):
    diffs = [text for language, text in blocks_of(ROOT / "docs/copying-a-method.md") if language == "diff"]
    copy = copy_with(jobs, *map(edit_of, diffs))
    small = ("--width", 48, "--depth", 2, "--steps", 300, "--lr", 4e-3, "--val-images", 100, "--sample-steps", 5)
    jobs.start(copy, "--config", "demo", *small, "--run-dir", "run").succeeds()
    jobs.start(copy, "sample", "--checkpoint", "run", "--count", 100).succeeds()
    drawn = samples_in(jobs.folder / "run/generated")[:, :1]
    script = runpy.run_path(str(copy))
    model = flow.load(jobs.folder / "run", parts=script["PARTS"])
    real = script["read_data"](model.model.config).test[range(100)]
    error = (F.avg_pool2d(drawn, 4) - F.avg_pool2d(real.float(), 4)) / 255
    assert -10 * error.square().mean().log10() > 25

    small = F.avg_pool2d(real[shuffled(100, "conditions")] / 127.5 - 1, 4)  # in the order that `evaluate` takes
    np.save(jobs.folder / "samples.npy", model.sample(condition=small).numpy())
    np.savez(jobs.folder / "real.npz", x_train=real.numpy(), x_test=real.numpy())
    scoring = (copy, "evaluate", "--features", "random-cnn", "--count", 100)
    jobs.start(*scoring, "--checkpoint", "run").succeeds()
    jobs.start(*scoring, "--samples", "samples.npy", "--data-dir", "real.npz", "-o", "by hand").succeeds()
    ours, by_hand = (result_in(jobs.folder / name)["scores"]["model"]["frechet"] for name in ("run", "by hand"))
    assert ours == pytest.approx(by_hand, rel=1e-3)


@pytest.mark.quality("flow")
def test_the_demo_beats_a_gaussian_fourfold_without_copying(jobs, outside_data):
    mnist = outside_data("mnist")
    jobs.start(FLOW.path, "--config", "demo", "--run-dir", "run").succeeds(1800)
    jobs.start(FLOW.path, "evaluate", "--checkpoint", "run", "--features", "mlp", "--data-dir", mnist).succeeds(600)
    scores = result_in(jobs.folder / "run")["scores"]
    assert scores["model"]["frechet"] <= 0.25 * scores["gaussian"]["frechet"]
    assert scores["model"]["rarest_class"] >= 0.04 and scores["model"]["novelty"] >= 0.9
