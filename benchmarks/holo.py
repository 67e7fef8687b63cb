"""Propagation and SGD against odak and torchoptics, and a full-HD hologram's quality and memory."""

import json
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import Row, interleaved, probe, speed_up
from common.errors import require
from data.holo.photos import Fit, amplitude_of, find_photos
from models.holo.classical import sgd
from models.holo.optics import CENTIMETRE, MICROMETRE, NANOMETRE, Optics, centred
from models.holo.propagator import Propagator
from tests.jobs import Jobs

Move = Callable[[Tensor], Tensor]  # a field on the SLM to the ROI
SIZES = (Optics(distance=9.4, slm=(512, 512), roi=(416, 416)), Optics(slm=(1072, 1920)))
SGD_STEPS = 3
PHOTO = next(file for file in find_photos(None)["train"] if file.name == "motorcycle_left.png")


def peers(optics: Optics, device: torch.device) -> dict[str, Move]:
    """Each padded to twice the size, in single precision. odak keeps its kernel; torchoptics has no way to."""
    wavelength = optics.wavelength * NANOMETRE
    pitch = optics.pitch[0] * MICROMETRE
    z = optics.distance * CENTIMETRE
    cached = require("odak.learn.wave").propagator(
        resolution=list(optics.slm),
        wavelengths=[wavelength],
        pixel_pitch=pitch,
        propagation_type="Bandlimited Angular Spectrum",
        propagator_type="forward",
        distances=torch.tensor([z]),
        device=device,
    )
    torchoptics = require("torchoptics")
    padding = tuple(side // 2 for side in optics.slm)
    torchoptics.set_default_dtype(torch.float32)

    def through_torchoptics(field: Tensor) -> Tensor:
        source = torchoptics.Field(field, wavelength=wavelength, spacing=pitch).to(device)
        return centred(source.propagate_to_z(z, propagation_method="ASM", asm_pad=padding).data, optics.roi)

    return {
        "odak, cached": lambda field: centred(cached(field, 0, 0).squeeze(), optics.roi),
        "torchoptics": through_torchoptics,
    }


def there_and_back(move: Move, field: Tensor, gradient: Tensor) -> Callable[[], object]:
    """A function that propagates the field, and its gradient back."""
    return lambda: torch.autograd.grad(move(field), field, gradient)


def autograd_sgd(move: Move, start: Tensor, target: Tensor) -> Callable[[], None]:
    """What a user of that library would write: the same loss, and fused Adam."""

    def steps() -> None:
        phase = start.clone().requires_grad_()
        optimizer = torch.optim.Adam([phase], lr=0.1, eps=1e-12, fused=True)
        for _ in range(SGD_STEPS):
            amplitude = move(torch.complex(phase.cos(), phase.sin())).abs()
            with torch.no_grad():
                scale = (amplitude * target).sum() / amplitude.square().sum()
            optimizer.zero_grad()
            F.mse_loss(scale * amplitude, target).backward()
            optimizer.step()

    return steps


def speeds(optics: Optics, device: torch.device) -> Iterator[Row]:
    """Propagation and a step of SGD beside each peer, at one size."""
    ours = Propagator(optics, device)
    others = peers(optics, device)
    size = " x ".join(map(str, optics.slm))
    rounds = 15 if math.prod(optics.slm) < 10**6 else 5
    phase = torch.rand(optics.slm, device=device)
    field = torch.exp(1j * phase).requires_grad_()
    gradient = ours(field).detach()
    target = amplitude_of(Fit(optics.roi, channels="g").pixels(PHOTO).to(device))[0]

    moves: dict[str, Move] = {"ours": ours, **others}
    passes = {name: there_and_back(move, field, gradient) for name, move in moves.items()}
    seconds = interleaved(passes, rounds, device)
    yield from (speed_up(f"Propagation, forward and backward, {size}", seconds, "ours", name) for name in others)
    steps = {name: autograd_sgd(move, phase, target) for name, move in others.items()}
    seconds = interleaved({"ours": lambda: sgd(target, ours, phase, SGD_STEPS), **steps}, rounds, device)
    seconds = {name: [time / SGD_STEPS for time in times] for name, times in seconds.items()}
    yield from (speed_up(f"SGD step, {size}", seconds, "ours", name) for name in others)


def full_hd(device: torch.device) -> Row:
    """The whole `generate` command, in a process of its own."""
    results = []
    with tempfile.TemporaryDirectory() as folder, Jobs(Path(folder)) as jobs:
        for method in ("sgd", "double-phase"):
            flags = f"--method {method} --iterations 20 --slm 1072 1920 --device {device.type} --output ."
            seen = probe(jobs, "train_holo.py", "generate", PHOTO, *flags.split())
            (record,) = json.loads((jobs.folder / "optics.json").read_text())["holograms"].values()
            results.append(
                (record["scores"]["psnr_amp"], f"{seen['seconds']:.1f} s, {seen['mib']:,.0f} MiB at the peak")
            )
    (ours, our_cost), (plain, plain_cost) = results
    name = f"20 SGD steps on {PHOTO.name}, 1072 x 1920 at 20 cm, from the 8-bit file"
    return Row(
        name, f"{ours:.1f} dB, {our_cost}", f"{plain:.1f} dB, {plain_cost}, double phase", f"{ours - plain:+.1f} dB"
    )


def run(device: torch.device) -> Iterator[Row]:
    """This benchmark's rows of the table."""
    for optics in SIZES:
        yield from speeds(optics, device)
    yield full_hd(device)
