"""Photos to holograms. Previews, `generate`, `evaluate` and the Python API all come through here."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.checkpoint_file import run_checkpoints
from common.config import convert
from common.errors import InputError, warn
from common.seeding import generator
from common.world import World
from data.holo.phase_files import Encoding, Hologram
from data.holo.photos import Fit, amplitude_of
from data.images import Photo, as_rgb, write_image
from models.holo.classical import double_phase, gerchberg_saxton, sgd
from models.holo.optics import centred
from models.holo.propagator import Propagator
from models.holo.scores import fitted_scale, jump_shares, score, to_srgb
from pipelines.holo.checkpoint import Model, Parts, load_model
from pipelines.holo.options import Fitting, MethodName, MethodOptions
from pipelines.loading import made_by_this_script

ITERATIONS = {"net+sgd": 10, "gs": 100, "sgd": 200}
UNTUNED_ITERATIONS = 500  # as in Peng et al. 2020


@dataclass(frozen=True)
class Colour:
    """One laser: its channel of the photo, its optics, and its network if there is one."""

    channel: str
    propagator: Propagator
    model: Model | None


@dataclass(frozen=True)
class Result:
    """The holograms of one photo."""

    holograms: dict[str, Hologram]  # by channel
    photo: Tensor  # what they show, simulated: sRGB (1 or 3, *roi) in [0, 1]
    scores: dict[str, float]
    seconds: float  # to find the phases

    @property
    def phase(self) -> Tensor:
        """The greys for the SLM: uint8 (colours, rows, columns)."""
        return torch.stack([hologram.grey for hologram in self.holograms.values()])

    def write(self, folder: Path, stem: str, **notes: Any) -> dict[str, Any]:
        """Write the phase maps and the reconstruction. Returns the maps' records, for optics.json."""
        write_image(folder / f"{stem}_recon.png", self.photo)
        records = {}
        for channel, hologram in self.holograms.items():
            name = f"{stem}_phase_{channel}.png"
            records[name] = hologram.write(folder / name, **notes, scores=self.scores)
        return records


class Pipeline:
    """A display with a network for each colour. `pipelines.holo.load` makes one."""

    def __init__(self, colours: list[Colour], cfg: MethodOptions, world: World) -> None:
        self.colours = colours
        self.cfg = cfg
        self.world = world
        self.channels = "".join(colour.channel for colour in colours)
        self.model = colours[0].model
        self.optics = colours[0].propagator.optics

    @property
    def identity(self) -> list[Any]:
        """All that tells this pipeline's results from another's with the same flags."""
        weights = [colour.model.net.state_dict() for colour in self.colours if colour.model]
        return weights + [colour.propagator.optics for colour in self.colours]

    def generate(
        self,
        photo: Photo,
        method: MethodName = "net",
        *,
        fit: Fitting = "cover",
        offset: float | None = 0.0,
        iterations: int | None = None,
        encoding: Encoding | None = None,
    ) -> Result:
        """The holograms that the `generate` command makes with these flags. An `offset` of None is its auto."""
        method = convert(method, MethodName, "method")
        cfg = self.cfg if iterations is None else replace(self.cfg, iterations=iterations)
        return make(method, self.target(photo, fit), self.colours, encoding or Encoding(), offset, cfg, self.world)

    def target(self, photo: Photo, fit: Fitting = "cover") -> Tensor:
        """The amplitude that should reach the ROI: (colours, *roi)."""
        fitted = Fit(self.optics.roi, convert(fit, Fitting, "fit"), self.channels)(as_rgb(photo))
        pixels = torch.from_numpy(fitted).permute(2, 0, 1)
        return amplitude_of(pixels.to(self.world.device))


def open_pipeline(cfg: MethodOptions, needs_net: bool, world: World, parts: Parts) -> Pipeline:
    """The display and the networks that a command's flags name."""
    check = made_by_this_script(cfg, world)
    models = [load_model(path, world.device, parts, check) for path in _checkpoints(cfg)]
    colours = open_colours(cfg, needs_net, world, models)
    for colour in colours:
        world.print(f"{colour.channel}: {colour.propagator.optics}")
    return Pipeline(colours, cfg, world)


def _checkpoints(cfg: MethodOptions) -> Sequence[Path]:
    if not cfg.checkpoint and cfg.run_dir and run_checkpoints(cfg.run_dir):
        return [cfg.run_dir]
    return cfg.checkpoint


def open_colours(
    cfg: MethodOptions, needs_net: bool, world: World, models: Sequence[Model] | None = None
) -> list[Colour]:
    """The optics and the network of each colour. Flags overrule the optics that a checkpoint carries."""
    if models is None:
        models = [load_model(path, world.device) for path in _checkpoints(cfg)]
    by_channel = {model.channel: model for model in models}
    if len(by_channel) < len(models):
        raise InputError("two of the checkpoints were trained for the same colour: give one for each")
    if needs_net and not models:
        raise InputError("which network? Give --checkpoint, or use a method that needs none, such as sgd")

    trained_channels = "".join(channel for channel in "rgb" if channel in by_channel)
    colours = []
    for channel in cfg.channel or trained_channels or "g":
        model = by_channel.get(channel, models[0]) if models else None
        optics = cfg.optics(channel, model.optics_of(channel) if model else None, speak=world.is_main)
        if model and needs_net and optics != model.optics and world.is_main:
            warn(f"{model.origin} was trained for other optics ({model.optics}), and may be far worse with these")
        if model and cfg.compile:
            model.net.compile()
        colours.append(Colour(channel, Propagator(optics, world.device), model))
    if len({colour.propagator.roi for colour in colours}) > 1:
        raise InputError("the checkpoints were trained for different ROIs: give --slm and --roi")
    return colours


def make(
    method: str,
    target: Tensor,
    colours: list[Colour],
    encoding: Encoding,
    offset: float | None,
    cfg: MethodOptions,
    world: World,
) -> Result:
    """The holograms of one target (colours, *roi). An offset of None is chosen for each."""
    start = time.perf_counter()
    phases = [solve(method, plane, colour, cfg, world) for plane, colour in zip(target, colours, strict=True)]
    float(phases[-1][0, 0])  # waits for the device
    seconds = time.perf_counter() - start

    holograms = {}
    amplitudes = {}
    jumps = 0.0
    for phase, plane, colour in zip(phases, target, colours, strict=True):
        shifted = phase + (_best_offset(phase) if offset is None else offset)
        jumps += float(jump_shares(shifted)[0]) / len(colours)
        hologram, amplitude = display(shifted, plane, colour.propagator, encoding)
        holograms[colour.channel] = hologram
        amplitudes[colour.channel] = amplitude

    scores = score(torch.stack(list(amplitudes.values())), target) | {"jumps": jumps}
    photo = as_photo({channel: holograms[channel].scale * amplitude for channel, amplitude in amplitudes.items()})
    return Result(holograms, photo, scores, seconds)


def _best_offset(phase: Tensor) -> float:
    return 2 * math.pi * int(jump_shares(phase).argmin()) / 256


@torch.no_grad()
def solve(method: str, target: Tensor, colour: Colour, cfg: MethodOptions, world: World) -> Tensor:
    """Find the phase (*slm) for an amplitude (*roi)."""
    propagator = colour.propagator
    if colour.model and method.startswith("net"):
        with world.autocast():
            phase = colour.model.net(target[None, None], propagator)[0, 0]
    elif cfg.tuned or method == "double-phase":
        phase = double_phase(target, propagator)
    else:
        phase = (torch.rand(propagator.slm, generator=generator(cfg.seed, "phase")) - 0.5).to(world.device)
    if method not in ITERATIONS:
        return phase

    tuned = cfg.tuned or method == "net+sgd"
    steps = cfg.iterations
    if steps is None:
        steps = ITERATIONS[method] if tuned else UNTUNED_ITERATIONS
    refine = gerchberg_saxton if method == "gs" else sgd
    return refine(target, propagator, phase, steps, tuned)


def display(phase: Tensor, target: Tensor, propagator: Propagator, encoding: Encoding) -> tuple[Hologram, Tensor]:
    """A phase as its file, and the amplitude that this file puts on the ROI. Every score is of that amplitude."""
    hologram = Hologram(encoding.encode(phase), propagator.optics, encoding)
    amplitude = propagator(hologram.field().to(phase.device)).abs()
    return replace(hologram, scale=float(fitted_scale(amplitude, target))), amplitude


def as_photo(planes: Mapping[str, Tensor]) -> Tensor:
    """Amplitudes by channel to sRGB: grey if there is one, else colour."""
    first = next(iter(planes.values()))
    channels = [first] if len(planes) == 1 else [planes.get(channel, torch.zeros_like(first)) for channel in "rgb"]
    return to_srgb(torch.stack(channels)).cpu()


def write_preview(path: Path, pixels: Tensor, phase: Tensor, propagator: Propagator) -> None:
    """For training: a uint8 photo (*roi), the 8-bit file of its phase (*slm), and what that file shows."""
    hologram, amplitude = display(phase, amplitude_of(pixels), propagator, Encoding())
    pictures = torch.stack([pixels / 255, to_srgb(hologram.scale * amplitude)])
    photo, seen = centred(pictures, propagator.slm).cpu()
    write_image(path, torch.cat([photo, hologram.grey / 255, seen], dim=1)[None])
