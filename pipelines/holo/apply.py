"""Photos to holograms. Previews, `generate`, `evaluate` and the Python API all come through here."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.checkpoint_file import run_checkpoints
from common.config import convert
from common.errors import InputError, warn
from common.runtime.files import Opener, atomic_write
from common.seeding import generator
from common.world import World
from data.holo.depth_maps import Kind, nearness_of
from data.holo.levels import Levels, levels_of
from data.holo.phase_files import Encoding, Hologram, phase_names
from data.holo.photos import Fit, amplitude_of
from data.images import Photo, as_rgb, write_image
from models.holo.classical import double_phase, gerchberg_saxton, sgd
from models.holo.descent import as_frames, descend, quantised, seen_amplitude
from models.holo.displays import unlike_training
from models.holo.layers import Layers
from models.holo.optics import Optics
from models.holo.propagator import Propagator
from models.holo.scores import fitted_scale, jump_shares, score, to_srgb
from pipelines.holo.model import LOADER, Model, load_model
from pipelines.holo.options import Fitting, GenerateConfig, MethodName, MethodOptions
from pipelines.holo.scene import PLANES, Scene, planes_on_roi
from pipelines.isolation import isolated
from pipelines.loading import Parts, made_by_this_script

ITERATIONS = {"net+sgd": 10, "gs": 100, "sgd": 200}
UNTUNED_ITERATIONS = 500  # as in Peng et al. 2020
SETTLING = {"net": 10, "net+sgd": 10, "double-phase": 10, "gs": 60, "sgd": 60}
MOST_FRAME_PIXELS = 2**26  # over all frames of a colour: 32 frames at 1080p
BYTES_A_FRAME_PIXEL = 70  # at the peak of `descend`


@dataclass(frozen=True)
class Colour:
    """One laser: its channel of the photo, its optics, and its network if there is one."""

    channel: str
    propagator: Propagator
    model: Model | None
    levels: Levels | None = None  # if the panel has few


@dataclass(frozen=True)
class Result:
    """The holograms of one photo."""

    holograms: dict[str, Hologram]  # by channel
    photo: Tensor  # what they show, simulated: sRGB (1 or 3, *roi) in [0, 1]
    scores: dict[str, float]
    seconds: float  # to find the phases

    @property
    def phase(self) -> Tensor:
        """The greys for the SLM: uint8 (colours, rows, columns), or (colours, frames, rows, columns)."""
        return torch.stack([hologram.grey for hologram in self.holograms.values()])

    def write(self, folder: Path, stem: str, open_file: Opener = atomic_write, **notes: Any) -> dict[str, Any]:
        """Write the phase maps and the reconstruction. Returns the maps' records, for optics.json."""
        write_image(folder / f"{stem}_recon.png", self.photo, open_file)
        records = {}
        for channel, hologram in self.holograms.items():
            frames = hologram.frames()
            for name, frame in zip(phase_names(stem, channel, len(frames)), frames, strict=True):
                records[name] = frame.write(folder / name, open_file, **notes, scores=self.scores)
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
        return weights + [(colour.propagator.optics, colour.levels) for colour in self.colours]

    @isolated
    def generate(
        self,
        photo: Photo,
        method: MethodName = "net",
        *,
        fit: Fitting = "cover",
        offset: float | None = 0.0,
        iterations: int | None = None,
        encoding: Encoding | None = None,
        depth: np.ndarray | Tensor | None = None,
        depth_kind: Kind | None = None,
        planes: int = PLANES,
        depth_range: float | None = None,
    ) -> Result:
        """The holograms that the `generate` command makes with these flags. An `offset` of None is its auto.

        `depth` is the map itself, (H, W).
        """
        given = GenerateConfig(method=method, depth_kind=depth_kind, planes=planes, depth_range=depth_range)
        offset = convert(offset, float | None, "offset")  # these refuse what the flags would
        cfg = self.cfg if iterations is None else replace(self.cfg, iterations=iterations)
        photo = as_rgb(photo)
        target = self.target(photo, fit)
        scene = None
        if depth is not None:
            values = depth.detach().cpu().numpy() if isinstance(depth, Tensor) else np.asarray(depth)
            nearness = nearness_of(values, given.depth_kind, "the depth map")
            on_roi = planes_on_roi(nearness, given.planes, photo, Fit(self.optics.roi, fit))
            scene = Scene(on_roi.to(target.device), given.planes, given.depth_range)
        return make(given.method, target, self.colours, encoding or Encoding(), offset, cfg, self.world, scene)

    def target(self, photo: Photo, fit: Fitting = "cover") -> Tensor:
        """The amplitude that should reach the ROI: (colours, *roi)."""
        fitted = Fit(self.optics.roi, convert(fit, Fitting, "fit"), self.channels)(as_rgb(photo))
        pixels = torch.from_numpy(fitted).permute(2, 0, 1)
        return amplitude_of(pixels.to(self.world.device))


def open_pipeline(cfg: MethodOptions, needs_net: bool, world: World, parts: Parts) -> Pipeline:
    """The display and the networks that a command's flags name."""
    check = made_by_this_script(cfg, world)
    models = [load_model(path, world.device, parts, check) for path in _checkpoints(cfg)]
    if needs_net and not models:
        models = [load_model(LOADER.chosen(None, world), world.device)]
    colours = open_colours(cfg, needs_net, world, models)
    for colour in colours:
        world.print(f"{colour.channel}: {colour.propagator.optics}")
    return Pipeline(colours, cfg, world)


def _checkpoints(cfg: MethodOptions) -> Sequence[Path]:
    if not cfg.checkpoint and cfg.run_dir and run_checkpoints(cfg.run_dir):
        return [cfg.run_dir]
    return cfg.checkpoint


def open_colours(cfg: MethodOptions, needs_net: bool, world: World, models: Sequence[Model]) -> list[Colour]:
    """The optics and the network of each colour. Flags overrule the optics that a checkpoint carries."""
    by_channel = {model.channel: model for model in models}
    if len(by_channel) < len(models):
        raise InputError("two of the checkpoints were trained for the same colour: give one for each")
    if needs_net and not models:
        raise InputError("which network? Give --checkpoint, or use a method that needs none, such as sgd")

    trained_channels = "".join(channel for channel in "rgb" if channel in by_channel)
    colours = []
    for channel in cfg.channel or trained_channels or "g":
        model = by_channel.get(channel, models[0]) if models else None
        own_optics = model.optics_of(channel) if model and not model.serves_any_display else None
        optics = cfg.optics(channel, own_optics, speak=world.is_main)
        _check_frames(cfg.frames, optics)
        if model and needs_net and world.is_main:
            _warn_of_other_optics(model, optics)
        if model and cfg.compile:
            model.net.compile()
        levels = None if cfg.levels is None else levels_of(cfg.levels, channel)
        colours.append(Colour(channel, Propagator(optics, world.device), model, levels))
    if len({colour.propagator.roi for colour in colours}) > 1:
        raise InputError("the checkpoints were trained for different ROIs: give --slm and --roi")
    return colours


def _check_frames(frames: int, optics: Optics) -> None:
    """All frames are optimised together, so all are in memory."""
    most = max(MOST_FRAME_PIXELS // math.prod(optics.slm), 1)
    if frames > most:
        need = frames * math.prod(optics.slm) * BYTES_A_FRAME_PIXEL / 1e9
        raise InputError(f"--frames {frames} would need about {need:.0f} GB on this SLM, which takes at most {most}")


def _warn_of_other_optics(model: Model, optics: Optics) -> None:
    if not model.serves_any_display:
        if optics != model.optics:
            warn(f"{model.origin} was trained for other optics ({model.optics}), and may be far worse with these")
        return
    remarks = unlike_training(optics)
    if remarks:
        trained_for = f"at {optics.wavelength:g} nm, the network was trained only for {' and '.join(remarks)}"
        warn(f"{trained_for}. It may be worse here: try --method net+sgd")


def make(
    method: str,
    target: Tensor,
    colours: list[Colour],
    encoding: Encoding,
    offset: float | None,
    cfg: MethodOptions,
    world: World,
    scene: Scene | None = None,
) -> Result:
    """The holograms of one target (colours, *roi), flat unless there is a `scene`. An offset of None is auto."""
    check_encoding(colours[0].levels, encoding, offset)
    holograms = {}
    amplitudes = {}
    seconds = 0.0
    jumps = []
    for picture, flat in zip(target, colours, strict=True):
        # One colour's planes at a time: each takes 110 MiB at 1080p.
        colour = replace(flat, propagator=scene.layers(flat.propagator.optics)) if scene else flat
        start = time.perf_counter()
        phase = settled(solve(method, picture, colour, cfg, world), method, picture, colour, cfg)
        float(phase.flatten()[0])  # waits for the device
        seconds += time.perf_counter() - start

        frames = phase.reshape(-1, *phase.shape[-2:])
        shift = _best_offset(frames) if offset is None else offset
        jumps += [float(jump_shares(frame + shift)[0]) for frame in frames]
        codes = colour.levels.phases if colour.levels and colour.levels.are_codes else encoding.codes
        shown = display(phase + shift, picture, colour.propagator, replace(encoding, codes=codes))
        holograms[colour.channel], amplitudes[colour.channel] = shown
        del colour

    seen = torch.stack(list(amplitudes.values())).cpu()  # scores are in float64, which Metal lacks
    scores = score(seen, target.cpu()) | {"jumps": sum(jumps) / len(jumps)}
    photo = as_photo({channel: holograms[channel].scale * amplitude for channel, amplitude in amplitudes.items()})
    return Result(holograms, photo, scores, seconds)


def check_encoding(levels: Levels | None, encoding: Encoding, offset: float | None) -> None:
    """Refuse what would move a phase off the panel's levels."""
    if levels and offset != 0:
        raise InputError("--offset would move the phases off the --levels: leave it out")
    if levels and levels.are_codes and encoding.lut:
        raise InputError("a --levels file already says which grey gives which phase: leave out --lut")


def _best_offset(frames: Tensor) -> float:
    shares = torch.stack([jump_shares(frame) for frame in frames]).sum(0)
    return 2 * math.pi * int(shares.argmin()) / 256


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


@torch.no_grad()
def settled(phase: Tensor, method: str, target: Tensor, colour: Colour, cfg: MethodOptions) -> Tensor:
    """Any method's phase, optimised further for the panel's levels and the frames: (*slm), or (frames, *slm).

    A network's is also optimised for depth, as networks learn only flat pictures.
    """
    is_deep = method == "net" and isinstance(colour.propagator, Layers)
    if colour.levels is None and cfg.frames == 1 and not is_deep:
        return phase
    levels = torch.tensor(colour.levels.phases, device=phase.device) if colour.levels else None
    steps = SETTLING[method] if cfg.settle is None else cfg.settle
    frames = as_frames(phase, cfg.frames, levels, generator(cfg.seed, "frames"))
    frames = descend(target, colour.propagator, frames, steps, levels).squeeze(0)
    return frames if levels is None else quantised(frames, levels)


def display(phase: Tensor, target: Tensor, propagator: Propagator, encoding: Encoding) -> tuple[Hologram, Tensor]:
    """A phase as its file, and the amplitude that this file puts on the ROI. Every score is of that amplitude."""
    hologram = Hologram(encoding.encode(phase), propagator.optics, encoding)
    amplitude = seen_amplitude(propagator(hologram.field().to(phase.device)), target.shape)
    planes = tuple(propagator.distances) if isinstance(propagator, Layers) else ()
    return replace(hologram, scale=float(fitted_scale(amplitude, target)), planes=planes), amplitude


def as_photo(planes: Mapping[str, Tensor]) -> Tensor:
    """Amplitudes by channel to sRGB: grey if there is one, else colour."""
    first = next(iter(planes.values()))
    channels = [first] if len(planes) == 1 else [planes.get(channel, torch.zeros_like(first)) for channel in "rgb"]
    return to_srgb(torch.stack(channels)).cpu()
