"""Fitting and block coding against a plain COMBINER, and decoding against WebP."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch.distributions import Normal

from benchmarks.measure import Row, interleaved, speed_up
from benchmarks.plain_combiner import PlainFit, a_star
from data.images import open_rgb
from data.inr.bitstream import Stream
from data.made_up.builtin import scikit_image_files
from models.inr.blocks import Scheme
from models.inr.candidates import candidate_table, choose, log_arrival_times
from models.inr.encoder import Effort, Fitting, jobs_of
from models.inr.network import Architecture, PriorNet, geometric
from models.inr.prior import Prior
from pipelines.inr.files import decode_file

SHALLOW = Architecture(geometric(0.5, 12, 12), 32, 2)
SMALL = Architecture(geometric(0.5, 12, 8), 16, 4)
KODAK = Architecture(geometric(1, 1024, 16), 48, 6)
STEPS = 5  # with one adjustment of the betas, which only ours pays for


def untrained(arch: Architecture, tile: tuple[int, int], payload: int, share: float = 1) -> Prior:
    """A prior that was never trained: speed and memory do not depend on the values."""
    net = PriorNet(arch, 30, 6, 0.5).requires_grad_(False)
    start = np.full(arch.weights, -2, np.float32)
    arrays = net.centre.numpy(), net.log_scale.exp().numpy()
    return Prior(arch, *arrays, Scheme((1,) * arch.weights), tile, False, payload, start, 1e-6, 0.05, share)


def repeated(step: Callable[[], object], then: Callable[[], object] = lambda: None) -> Callable[[], object]:
    """A function that takes STEPS steps, and `then` one more thing."""
    return lambda: ([step() for _ in range(STEPS)], then())


def fitting(name: str, prior: Prior, batch: int, rounds: int, device: torch.device) -> Row:
    """A step of fitting, for each image of a batch, beside the plain method's on one."""
    image = torch.randint(256, (3, *prior.tile), dtype=torch.uint8)
    ours = Fitting(prior, list(jobs_of(prior, image.numpy(), prior.payload)) * batch, Effort(), device)
    plain = PlainFit(prior.arch, image.to(device), prior.pixel_share)
    variants = {
        "ours": repeated(lambda: ours.step(0.05, prior.pixel_share), ours.adjust),
        "plain": repeated(plain.step),
    }
    seconds = interleaved(variants, rounds, device)
    seconds = {key: [time / STEPS / (batch if key == "ours" else 1) for time in seconds[key]] for key in seconds}
    return speed_up(f"Fitting, an image-step, {name}, batch {batch}", seconds, "ours", "plain")


def coding(batch: int, device: torch.device) -> Row:
    """A* in both. Our candidates and arrival times are drawn once for all blocks and images, so that is not timed."""
    mean = torch.randn(batch, 18, device=device) / 2
    log_std = -torch.rand(batch, 18, device=device)
    table = candidate_table(22, 16, 18, device)
    times = log_arrival_times(16, torch.Generator()).to(device)
    bits = torch.full((batch,), 16, device=device)
    q = Normal(mean[0], log_std[0].exp())
    p = Normal(torch.zeros_like(mean[0]), 1)
    variants = {"ours": lambda: choose(mean, log_std, bits, table, times), "plain": lambda: a_star(q, p, 16, 22)}
    seconds = interleaved(variants, 31, device)
    seconds["ours"] = [time / batch for time in seconds["ours"]]
    return speed_up(f"Coding a block of 18 weights in 16 bits, batch {batch}", seconds, "ours", "plain")


def decoding(folder: Path) -> Row:
    """From a small file to its pixels, beside WebP."""
    prior = untrained(SHALLOW, (32, 32), 122)
    (folder / "a.inr").write_bytes(Stream((32, 32), np.random.default_rng(0).bytes(122)).to_bytes(prior.fingerprint))
    open_rgb(scikit_image_files(["coffee.png"])[0]).resize((32, 32)).save(folder / "a.webp", quality=5)
    variants = {"ours": lambda: decode_file(folder / "a.inr", [prior]), "WebP": lambda: open_rgb(folder / "a.webp")}
    return speed_up("Decoding a 32 x 32 file", interleaved(variants, 31, torch.device("cpu")), "ours", "WebP")


def run(device: torch.device) -> Iterator[Row]:
    """This benchmark's rows of the table."""
    yield fitting("32 x 32, the presets' 1,667 weights in 2 layers", untrained(SHALLOW, (32, 32), 122), 64, 15, device)
    yield fitting("32 x 32, 1,123 weights in 4 layers", untrained(SMALL, (32, 32), 122), 64, 15, device)
    yield fitting("the same on 256 of the pixels", untrained(SMALL, (32, 32), 122, 0.25), 64, 15, device)
    yield fitting("the Kodak network on 98,304 pixels", untrained(KODAK, (512, 768), 1800, 0.25), 1, 5, device)
    yield from (coding(batch, device) for batch in (64, 1))
    with tempfile.TemporaryDirectory() as folder:
        yield decoding(Path(folder))
