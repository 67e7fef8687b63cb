"""Edited copies of the five scripts, in a folder outside the checkout. tests/flow/ follows the tutorial."""

import json
import runpy
import shutil
from textwrap import dedent

import numpy as np
import pytest
import torch
from PIL import Image

from common.errors import InputError
from common.seeding import generators, randn
from data.images import read_image
from data.meshes import read_mesh
from models.ddpm.diffusion import to_pixels
from pipelines import ddpm, gifs, gvs, holo, inr
from tests.conformance.scripts import COMBINER, DDPM, GIFS, GVS, HOLO, LATENT, TEMPLATE
from tests.edits import blocks_of, edit_of, edited
from tests.jobs import ROOT, load_last

EULER_EDITS = ROOT / "tests/fixtures/releases/1f62456/euler_edits.md"


@pytest.fixture
def flow(tmp_path):
    diffs = [text for language, text in blocks_of(EULER_EDITS) if language == "diff"]
    path = tmp_path / "train_flow.py"
    path.write_text(edited((ROOT / "train_ddpm.py").read_text(), *map(edit_of, diffs)))
    return path


@pytest.mark.ci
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


@pytest.mark.ci
def test_a_copys_sampler_is_guided_and_refuses_the_flags_that_it_does_not_use(flow, jobs):
    jobs.start(flow, "--config", "smoke", "--conditional", "--run-dir", "run").succeeds()
    model = ddpm.load(jobs.folder / "run", parts=runpy.run_path(str(flow))["PARTS"])
    x, labels = randn(generators(range(3), 0, "image"), 3, 8, 8), torch.arange(3)
    for t in (torch.full((3,), 999.0), torch.full((3,), 499.0)):
        x = x - torch.lerp(model.net(x, t), model.net(x, t, labels), 50) / 2
    guided = model.sample(3, steps=2, guidance=50)
    torch.testing.assert_close(guided.float(), to_pixels(x).float(), rtol=0, atol=1)
    assert (guided.float() - model.sample(3, steps=2)).abs().max() > 5

    for flags in ("--sampler ddim", "--spacing trailing", "--variance small"):
        job = jobs.start(flow, "evaluate", "--checkpoint", "run", *flags.split())
        job.fails(2, f"Euler does not use {flags.split()[0]}")


def test_a_copy_that_would_be_sampled_without_its_condition_stops_in_its_first_step(jobs):
    edit = ("output = net(x_t, t, labels)", "output = net(x_t, t, x0[:, :, ::2, ::2])")
    (jobs.folder / "train_mine.py").write_text(edited(DDPM.path.read_text(), edit))
    jobs.start(jobs.folder / "train_mine.py", "--config", "smoke").fails(2, "sampled without it", "`condition`")


def test_the_unets_rules_on_sizes_bind_only_the_unet(jobs):
    flags = ("--config", "smoke", "--image-size", 7, "--attention-at", 7, "--steps", 2)
    jobs.start(DDPM.path, *flags).fails(2, "multiple of 2")
    plain = """class Plain(nn.Conv2d):
    def forward(self, x, t, labels=None):
        return super().forward(x)


def build_network("""
    edits = ("def build_network(", plain), ("return UNet(arch)", "return Plain(3, 3, 1)")
    (jobs.folder / "train_mine.py").write_text(edited(DDPM.path.read_text(), *edits))
    jobs.start(jobs.folder / "train_mine.py", *flags, "--run-dir", "run").succeeds()
    jobs.start(jobs.folder / "train_mine.py", "sample", "--checkpoint", "run", "--count", 1).succeeds()
    assert Image.open(jobs.folder / "run/generated/000000.png").size == (7, 7)


USING = {  # the commands that take a checkpoint
    DDPM: ("sample", "evaluate", "export"),
    HOLO: ("generate photo.png", "evaluate"),
    COMBINER: ("encode photo.png", "evaluate"),
    GIFS: ("generate", "evaluate"),
    GVS: ("render photo.png", "evaluate"),
}


@pytest.mark.parametrize("script", [DDPM, *(pytest.param(one, marks=pytest.mark.ci) for one in [*USING][1:])], ids=str)
def test_another_script_refuses_a_checkpoint_by_name_unless_told(script, jobs, unbroken):
    run = shutil.copytree(unbroken(1), jobs.folder / "run")
    copy = shutil.copy(script.path, jobs.folder / "train_mine.py")
    Image.new("RGB", (32, 32)).save(jobs.folder / "photo.png")
    resume = (copy, "--config", "smoke", "--run-dir", run, "--steps", 21)
    for words in (resume, *((copy, *command.split(), "--checkpoint", run) for command in USING[script])):
        jobs.start(*words).fails(2, f"made by {script.file}", f"--made-by {script.path.stem}")
    jobs.start(TEMPLATE.path, "evaluate", "--checkpoint", run).fails(2, f"made by {script.file}")
    jobs.start(*resume, "--made-by", script.file).succeeds()
    assert load_last(run)["script"] == "train_mine"


def trained_copy(script, jobs, classes, *edits):
    """A copy with these `classes` above its PARTS, its smoke run, and those PARTS."""
    source = edited(script.path.read_text(), ("\nPARTS = ", f"\n{dedent(classes)}\nPARTS = "), *edits)
    copy = jobs.folder / "train_mine.py"
    copy.write_text(source)
    jobs.start(copy, "--config", script.preset, "--run-dir", "run").succeeds()
    return copy, jobs.folder / "run", runpy.run_path(str(copy))["PARTS"]


@pytest.mark.ci
def test_a_copy_of_the_holograms_makes_them_with_its_own_network(jobs):
    classes = """
        class Flat(nn.Module):
            def __init__(self):
                super().__init__()
                self.tilt = nn.Parameter(torch.tensor(0.05))

            def forward(self, target, propagator):
                columns = torch.arange(propagator.slm[1], device=target.device)
                return (self.tilt * columns).expand(len(target), 1, *propagator.slm)
    """
    copy, run, parts = trained_copy(HOLO, jobs, classes, ("return make_network(arch)", "return Flat()"))
    Image.new("RGB", (32, 32), "grey").save(jobs.folder / "photo.png")
    jobs.start(copy, "generate", "photo.png", "--checkpoint", run).succeeds()
    jobs.start(copy, "evaluate", "--checkpoint", run, "--methods", "net").succeeds()
    written = (255 * read_image(run / "generated/photo_phase_g.png")[:1]).round().byte()
    assert (written == written[:, :1]).all() and len(written.unique()) > 1
    assert torch.equal(holo.load(run, parts=parts).generate(np.zeros((8, 8, 3))).phase, written)
    with pytest.raises(InputError, match=r"train_mine\.py.*PARTS"):
        holo.load(run)


@pytest.mark.ci
def test_a_copy_of_gifs_meshes_with_its_own_network(jobs):
    classes = """
        from models.gifs.nearest_net import NearestNet

        class Spherical(NearestNet):
            def __init__(self, arch):
                super().__init__(arch)
                self.register_buffer("radius", torch.tensor(0.25))

            def field(self, cloud, autocast):
                def at(points):
                    heights = (points**2).sum(1) ** 0.5 - float(self.radius)
                    return abs(heights), lambda first, second: heights[first] * heights[second] < 0

                return at
    """
    copy, run, parts = trained_copy(GIFS, jobs, classes, ("return make_network(arch)", "return Spherical(arch)"))
    points = np.random.default_rng(0).uniform(-2, 2, (500, 3))
    np.save(jobs.folder / "scan.npy", points)
    jobs.start(copy, "generate", "scan.npy", "--checkpoint", run, "--resolution", 24).succeeds()
    for mesh in (read_mesh(run / "generated/scan.obj"), gifs.load(run, parts=parts).reconstruct(points, resolution=24)):
        np.testing.assert_allclose(np.linalg.norm(mesh.vertices, axis=1), 1, atol=0.03)


@pytest.mark.ci
def test_a_copy_of_gvs_renders_with_its_own_network(jobs):
    classes = """
        from models.gvs.generator import Generator

        class GreyGenerator(Generator):
            def paint(self, features, view):
                return super().paint(features, view).mean(1, keepdim=True).repeat(1, 3, 1, 1)

        class GreyGVS(GVS):
            def __init__(self, arch):
                super().__init__(arch)
                self.generator = GreyGenerator(arch)
    """
    copy, run, parts = trained_copy(GVS, jobs, classes, ("return GVS(arch)", "return GreyGVS(arch)"))
    Image.new("L", (16, 12), 7).save(jobs.folder / "map.png")
    jobs.start(copy, "render", "map.png", "--checkpoint", run, "--frames", 1).succeeds()
    rendered = gvs.load(run, parts=parts).render(np.full((12, 16), 7), frames=1).photos[0]
    for photo in (rendered, read_image(run / "rendered/map/color_0000.png")):
        assert (photo == photo[0]).all() and len(photo.unique()) > 1


NEGATIVE_COMBINER = """
    def negative_render(*arguments):
        return 1 - render(*arguments)

    def negative_draw(*arguments):
        return 255 - draw(*arguments)
"""
TINTED_LATENT = """
    class GainedNet(LatentNet):
        def __init__(self, width, depth):
            super().__init__(width, depth)
            self.gain = torch.nn.Parameter(torch.tensor(1.0))

        def forward(self, x, noise):
            return super().forward(self.gain * x, noise)

    def even_region(*arguments):
        return decode_region(*arguments) & 254
"""


@pytest.mark.ci
@pytest.mark.parametrize("script", [COMBINER, LATENT], ids=str)
def test_a_copy_of_the_codec_codes_with_its_own_networks_and_decoders(script, jobs):
    if script is COMBINER:
        classes, edit = NEGATIVE_COMBINER, ("render=render, draw=draw", "render=negative_render, draw=negative_draw")
    else:
        old = "build_latent_network=LatentNet,\n    decode_region=decode_region"
        classes, edit = TINTED_LATENT, (old, "build_latent_network=GainedNet, decode_region=even_region")
    copy, run, parts = trained_copy(script, jobs, classes, edit)
    Image.new("RGB", (32, 32), (71, 61, 81)).save(jobs.folder / "dark.png")
    jobs.start(copy, "encode", "dark.png", "--checkpoint", run, "--effort", "fast", "--output", "coded").succeeds()
    jobs.start(script.path, "decode", "coded").fails(2, "made by train_mine.py")
    jobs.start(copy, "decode", "coded").succeeds()
    decoded = (255 * read_image(jobs.folder / "decoded/dark.png")).round().byte()
    assert torch.equal(inr.load(run, parts=parts).decode((jobs.folder / "coded/dark.inr").read_bytes()), decoded)
    assert abs(decoded.float().mean() - 71) < 20  # with either half ours, COMBINER's would be the negative, at 184
    assert script is COMBINER or not (decoded % 2).any()


@pytest.mark.quality("ddpm")
def test_the_copy_learns_digits_better_than_a_gaussian(flow, jobs):
    jobs.start(flow, "--config", "demo", "--steps", 400).succeeds(900)
    jobs.start(flow, "evaluate", "--checkpoint", "runs/demo/flow", "--count", 500).succeeds()
    scores = json.loads((jobs.folder / "runs/demo/flow/eval.json").read_text())["scores"]
    assert scores["model"]["frechet"] < scores["gaussian"]["frechet"] / 2
