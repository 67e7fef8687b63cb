"""The renderer, stage 1's loss and a GAN step at the paper's size, against plain ones with the same results."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchmarks.measure import Row, interleaved, probe, speed_up
from benchmarks.plain_gvs import plain_gradients, plain_render
from common.errors import require
from common.guard import StepGuard
from common.runtime.devices import resolve_precision
from common.runtime.files import atomic_write
from common.world import World
from data.gvs.any_maps import read_any_map
from data.gvs.classes import KNOWN
from data.gvs.resized_cache import ResizedCache
from data.gvs.scenes import Reader, Sample, Scene, Shot
from models.gvs import renderer
from models.gvs.architecture import Architecture
from models.gvs.discriminator import Discriminator
from models.gvs.generator import Generator
from models.gvs.layers import power_step
from models.gvs.model import GVS
from models.gvs.paths import named_path
from models.gvs.perceptual import Perceptual, VggTaps
from models.gvs.renderer import MPI, View
from models.gvs.warps import Shift
from pipelines import gvs
from pipelines.gvs.frame_files import write_frames
from tests.gvs.one_step import gan_stepper
from tests.jobs import ROOT, Jobs
from train_gvs import Config

ARCH = Architecture()


def random_pair(batch: int, device: torch.device) -> Sample:
    """A batch of noise at the paper's size."""
    labels = torch.randint(13, (2, batch, *ARCH.size)).byte()
    photos = torch.randint(256, (2, batch, 3, *ARCH.size)).byte()
    camera = torch.full((batch, 4), 0.5)
    t = torch.tensor([-0.54, 0, 0.2]).expand(batch, 3)
    return Sample(*(part.to(device) for part in (*labels, camera, t, torch.ones(batch), torch.ones(batch), *photos)))


def renderers(pair: Sample) -> Iterator[Row]:
    """Both stages' renderers beside the plain one, once they are seen to agree."""
    batch, *size = pair.labels.shape
    device = pair.t.device
    rho = ARCH.inverse_depths(device)
    straight = torch.eye(3, device=device).expand(batch, 3, 3)
    layers, association = (torch.randn(batch, *axes, *size, device=device).softmax(2) for axes in ((3, 13), (32, 3)))
    frozen = MPI(layers, 0.2 * torch.rand(batch, 32, *size, device=device), association)
    learned = MPI(*(part.clone().requires_grad_() for part in frozen))
    features = torch.randn(batch, 3, 20, *size, device=device, requires_grad=True)

    def compared(name: str, inputs: tuple[Tensor, ...], **ways: Callable[[], Tensor]) -> Row:
        torch.testing.assert_close(ways["ours"](), ways["plain"](), atol=1e-3, rtol=0)
        passes = {key: lambda way=way: torch.autograd.grad(way().square().sum(), inputs) for key, way in ways.items()}
        return speed_up(
            f"{name}, forward and backward, {batch} x 256 x 256", interleaved(passes, 5, device), "ours", "plain"
        )

    def view(mpi: MPI) -> View:
        return View(mpi, Shift(pair.camera, pair.t, rho, ARCH.size))

    def plainly(mpi: MPI, carried: Tensor) -> Tensor:
        return plain_render(mpi, carried, pair.camera, straight, pair.t, rho)

    yield compared(
        "Renderer", (features,), ours=lambda: view(frozen).of(features), plain=lambda: plainly(frozen, features)
    )
    yield compared(
        "Stage 1's renderer",
        learned,
        ours=lambda: view(learned).chance_of(pair.target_labels),
        plain=lambda: plainly(learned, learned.layers).gather(1, pair.target_labels[:, None].long())[:, 0],
    )


def gan_step(pair: Sample) -> Row:
    """The script's own loop. VGG19 has random weights here, which cost the same."""
    batch = len(pair.t)
    device = pair.t.device
    cfg = Config(global_batch=batch, sun_steps=0)
    world = World(device=device, precision=resolve_precision("auto", device))
    vgg = require("timm").create_model("vgg19")
    model = GVS(ARCH)
    disc = Discriminator(13)
    perceptual = Perceptual(VggTaps(vgg.features), vgg.pretrained_cfg)
    gen = copy.deepcopy(model.generator)
    assert isinstance(gen, Generator)
    noise = torch.randn(batch, ARCH.z_dim, device=device)
    for net in (model, gen, disc, perceptual):
        net.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizers = tuple(torch.optim.Adam(net.parameters(), fused=True) for net in (gen, disc))
    guards = [StepGuard(optimizer, cfg, world) for optimizer in optimizers]
    ours = gan_stepper(cfg, world, model, gen, disc, perceptual, optimizers, (*pair, noise))
    ours()

    def plain() -> None:
        with world.autocast():
            plain_gradients(model.sun, gen, disc, perceptual, pair, noise, cfg)
        for guard in guards:
            guard.step(1)
        power_step(gen, disc)

    seconds = interleaved({"ours": ours, "plain": plain}, 3 if device.type == "cpu" else 10, device)
    return speed_up(f"GAN step, {batch} x 256 x 256 in {world.precision}", seconds, "ours", "plain")


def cityscapes_loader() -> Row:
    """One process reads a pair for stage 2. The frames are made up, at Cityscapes' size."""
    rng = np.random.default_rng(0)
    blocks = rng.integers(7, 9, (32, 64), np.uint8).repeat(32, 0).repeat(32, 1)
    maps = {"labels": blocks, "depth": blocks * np.uint16(256) + rng.integers(8, size=blocks.shape, dtype=np.uint16)}
    for side in ("left", "right"):
        maps[side] = 12 * blocks[..., None] + rng.integers(6, size=(*blocks.shape, 3), dtype=np.uint8)
    with tempfile.TemporaryDirectory() as name:
        files = {kind: f"{name}/{kind}.png" for kind in maps}
        for kind, values in maps.items():
            Image.fromarray(values).save(files[kind])
        shots = (Shot(files["left"], files["labels"], files["depth"]), Shot(files["right"], None, None, (0.2, 0, 0)))
        scene = Scene("made up", shots, encoding="cityscapes")

        def read(cache: ResizedCache | None) -> None:
            Reader(KNOWN["cityscapes"], (256, 512), cache=cache).sample(scene, (0, 1), depth=False)

        variants = {"cached": partial(read, ResizedCache(Path(name, "cache"))), "decoding": partial(read, None)}
        seconds = interleaved(variants, 10, torch.device("cpu"))
    return speed_up("Reading a pair of 1024 x 2048 frames at 256 x 512", seconds, "cached", "decoding")


def further_frame() -> Row:
    """One more frame of the quickstart's fly-through with all its files, beside the same when no plane is skipped."""
    pipeline = gvs.load()
    labels = read_any_map(ROOT / "examples/street.png", pipeline.model.classes).labels
    scene = pipeline.scene(labels, pipeline.model.net.daylight_style(), pipeline.model.camera, labels.shape)
    outputs: Any = SimpleNamespace(open=atomic_write)

    def fly(frames: int, skips: bool) -> None:
        with tempfile.TemporaryDirectory() as folder, patch.object(renderer, "LEAST_WEIGHT", least if skips else -1):
            write_frames(Path(folder), scene, named_path("circle", 0.4, frames), labels.shape, outputs)

    least = renderer.LEAST_WEIGHT
    variants = {f"{frames} {skips}": partial(fly, frames, skips) for frames in (2, 12) for skips in (True, False)}
    seconds = interleaved(variants, 3, torch.device("cpu"))
    each = {
        name: [(long - short) / 10 for long, short in zip(seconds[f"12 {skips}"], seconds[f"2 {skips}"], strict=True)]
        for name, skips in (("ours", True), ("every plane", False))
    }
    return speed_up("A further frame of `render` at 256 x 256, with its files", each, "ours", "every plane")


def paper_size(device: torch.device) -> Row:
    """The whole command: a step of each stage, with their previews and a checkpoint."""
    flags = "--config carla --builtin-scenes 2 --test-scenes 1 --sun-steps 1 --steps 2 --global-batch 1 --lambda-vgg 0"
    with tempfile.TemporaryDirectory() as folder, Jobs(Path(folder)) as jobs:
        seen = probe(jobs, "train_gvs.py", *flags.split(), "--device", device.type, "--procs", 1, "--cache-dir", ".")
    return Row("A step of each stage at the paper's size, batch 1", f"{seen['mib']:,.0f} MiB at the peak", "", "")


def run(device: torch.device) -> Iterator[Row]:
    """This benchmark's rows of the table."""
    torch.manual_seed(0)
    pair = random_pair(1 if device.type == "cpu" else 8, device)
    yield from renderers(pair)
    yield gan_step(pair)
    yield further_frame()
    yield cityscapes_loader()
    yield paper_size(device)
