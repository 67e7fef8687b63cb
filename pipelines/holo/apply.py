"""Photos to holograms. Previews, `generate`, `evaluate` and the Python API all come through here."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.config import convert
from common.errors import InputError, warn_once
from common.pixels import MOST_DB, psnr
from common.runtime.files import Opener, atomic_write
from common.world import World
from data.depth_maps import Kind, nearness_of
from data.holo.levels import Levels
from data.holo.phase_files import Encoding, Hologram, phase_names
from data.holo.photos import Fit, amplitude_of
from data.images import Photo, as_rgb, write_image
from models.holo.descent import quantised, seen_amplitude
from models.holo.on_bench import BenchPropagator
from models.holo.optics import Optics, centred
from models.holo.panel import ORDINARY
from models.holo.propagator import Propagator
from models.holo.scores import fitted_scale, jump_shares, score, to_srgb
from pipelines.holo.bench.live import CAPTURES, Capture, refined
from pipelines.holo.colours import Colour, checkpoints_of, chosen_method, open_colours
from pipelines.holo.methods import find_phase, level_phases
from pipelines.holo.model import LOADER, load_model
from pipelines.holo.options import Fitting, GenerateConfig, MethodName, MethodOptions
from pipelines.holo.scene import PLANES, Scene, planes_on_roi
from pipelines.isolation import isolated
from pipelines.loading import Parts, made_by_this_script


@dataclass(frozen=True)
class Result:
    """The holograms of one photo."""

    holograms: dict[str, Hologram]  # by channel
    photo: Tensor  # what they show on an ideal panel, or on their bench: sRGB (1 or 3, *roi) in [0, 1]
    scores: dict[str, float]
    seconds: float  # to find the phases
    ordinary_photo: Tensor | None = None  # the same on an ordinary panel, unless they are for a bench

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
    def stated_optics(self) -> Optics:
        """`optics`; but for a bench, with the distance that the lab gave and not the one that was found."""
        calibration = self.colours[0].calibration
        return calibration.setting.optics if calibration else self.optics

    @property
    def identity(self) -> list[Any]:
        """All that tells this pipeline's results from another's with the same flags."""
        weights = [colour.model.net.state_dict() for colour in self.colours if colour.model]
        benches = [colour.calibration.digest for colour in self.colours if colour.calibration]
        return weights + benches + [(colour.propagator.optics, colour.levels) for colour in self.colours]

    @isolated
    def generate(
        self,
        photo: Photo,
        method: MethodName | None = None,
        *,
        fit: Fitting = "cover",
        offset: float | None = 0.0,
        iterations: int | None = None,
        encoding: Encoding | None = None,
        depth: np.ndarray | Tensor | None = None,
        depth_kind: Kind | None = None,
        planes: int = PLANES,
        depth_range: float | None = None,
        capture: Capture | None = None,
        captures: int = CAPTURES,
    ) -> Result:
        """The holograms that the `generate` command makes with these flags. An `offset` of None is its auto.

        `depth` is the map itself, (H, W). With a bench, `capture(greys)` shows a hologram and returns the camera's
        frame. It is called `captures` times, to mend what the calibration cannot predict.
        """
        given = GenerateConfig(method=method, depth_kind=depth_kind, planes=planes, depth_range=depth_range)
        method = chosen_method(given.method, self.cfg)
        if capture is not None:
            self._check_live(depth is not None)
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
        encoding = encoding or Encoding()

        def find(picture: Tensor, colour: Colour) -> Tensor:
            phase = find_phase(method, picture, colour, cfg, self.world)
            if capture is None:
                return phase
            levels = level_phases(colour, picture.device)
            assert levels is not None and colour.calibration and isinstance(colour.propagator, BenchPropagator)
            count = convert(captures, int, "captures")
            return refined(
                phase, levels, picture, colour.calibration, colour.propagator, capture, count, encoding.panel
            )

        return make(method, target, self.colours, encoding, offset, find, scene)

    def _check_live(self, has_depth: bool) -> None:
        if not self.colours[0].calibration:
            raise InputError("capture= must know the camera's mapping: run `calibrate`, and give `load` its bench=")
        if len(self.colours) > 1 or self.cfg.frames > 1 or has_depth:
            raise InputError("capture= refines one flat hologram of one colour: load each colour's bench by itself")

    def target(self, photo: Photo, fit: Fitting = "cover") -> Tensor:
        """The amplitude that should reach the ROI: (colours, *roi)."""
        fitted = Fit(self.optics.roi, convert(fit, Fitting, "fit"), self.channels)(as_rgb(photo))
        pixels = torch.from_numpy(fitted).permute(2, 0, 1)
        return amplitude_of(pixels.to(self.world.device))


def open_pipeline(cfg: MethodOptions, needs_net: bool, world: World, parts: Parts) -> Pipeline:
    """The display and the networks that a command's flags name."""
    check = made_by_this_script(cfg, world)
    models = [load_model(path, world.device, parts, check) for path in checkpoints_of(cfg)]
    if needs_net and not models:
        models = [load_model(LOADER.chosen(None, world), world.device)]
    colours = open_colours(cfg, needs_net, world, models)
    for colour in colours:
        world.print(f"{colour.channel}: {colour.propagator.optics}")
    return Pipeline(colours, cfg, world)


def make(
    method: str,
    target: Tensor,
    colours: list[Colour],
    encoding: Encoding,
    offset: float | None,
    find: Callable[[Tensor, Colour], Tensor],
    scene: Scene | None = None,
) -> Result:
    """The holograms of one target (colours, *roi), flat unless there is a `scene`. An offset of None is auto.

    `find` gives the phase for one colour's amplitude.
    """
    check_encoding(colours[0].levels, encoding, offset)
    holograms = {}
    amplitudes = {}
    ordinary = {}
    seconds = 0.0
    jumps = []
    for picture, flat in zip(target, colours, strict=True):
        colour = flat.in_depth(scene) if scene else flat  # one colour's planes at a time: each takes 110 MiB at 1080p
        start = time.perf_counter()
        phase = find(picture, colour)
        float(phase.flatten()[0])  # waits for the device
        seconds += time.perf_counter() - start

        frames = phase.reshape(-1, *phase.shape[-2:])
        is_unwrapped = method == "robust" or colour.calibration is not None
        if is_unwrapped and offset:
            warn_once("offset", "--offset is left out: this phase stays within the panel's range, and has no jumps")
        shift = 0.0 if is_unwrapped else _best_offset(frames) if offset is None else offset
        jumps += [0.0 if is_unwrapped else float(jump_shares(frame + shift)[0]) for frame in frames]

        if colour.calibration:
            shown = display_on_bench(phase, picture, colour, encoding.panel)
        else:
            codes = colour.levels.phases if colour.levels and colour.levels.are_codes else encoding.codes
            shown = display(phase + shift, picture, colour.propagator, replace(encoding, codes=codes))
            ordinary[colour.channel] = _on_ordinary_panel(phase + shift, picture, colour.propagator, codes)
        holograms[colour.channel], amplitudes[colour.channel] = shown
        del colour

    seen = torch.stack(list(amplitudes.values())).cpu()  # scores are in float64, which Metal lacks
    scores = score(seen, target.cpu()) | {"jumps": sum(jumps) / len(jumps)}
    photo = as_photo({channel: holograms[channel].scale * amplitude for channel, amplitude in amplitudes.items()})
    if not ordinary:
        return Result(holograms, photo, scores, seconds)
    scores["psnr_ordinary"] = min(float(psnr(torch.stack(list(ordinary.values())).cpu(), target.cpu())), MOST_DB)
    return Result(holograms, photo, scores, seconds, as_photo(ordinary))


def check_encoding(levels: Levels | None, encoding: Encoding, offset: float | None) -> None:
    """Refuse what would move a phase off the panel's levels."""
    if levels and offset != 0:
        raise InputError("--offset would move the phases off the --levels: leave it out")
    if levels and levels.are_codes and encoding.lut:
        raise InputError("a --levels file already says which grey gives which phase: leave out --lut")


def _best_offset(frames: Tensor) -> float:
    shares = torch.stack([jump_shares(frame) for frame in frames]).sum(0)
    return 2 * math.pi * int(shares.argmin()) / 256


def display(phase: Tensor, target: Tensor, propagator: Propagator, encoding: Encoding) -> tuple[Hologram, Tensor]:
    """A phase as its file, and the amplitude that this file puts on the ROI. Every score is of that amplitude."""
    hologram = Hologram(encoding.encode(phase), propagator.optics, encoding)
    amplitude = seen_amplitude(propagator(hologram.field().to(phase.device)), target.shape)
    planes = tuple(propagator.distances)
    return replace(hologram, scale=float(fitted_scale(amplitude, target)), planes=planes), amplitude


@torch.no_grad()
def display_on_bench(
    phase: Tensor, target: Tensor, colour: Colour, panel: tuple[int, ...] | None = None
) -> tuple[Hologram, Tensor]:
    """`display`, for a calibrated colour. The amplitude is what the bench's model predicts."""
    calibration = colour.calibration
    bench = colour.propagator
    assert calibration is not None and isinstance(bench, BenchPropagator)
    grey = calibration.greys_of(phase)
    amplitude = bench.amplitude(calibration.phase_of(grey, "the hologram").reshape(-1, *bench.slm))
    amplitude = amplitude.square().mean(0).sqrt().view(target.shape)
    encoding = replace(calibration.setting.encoding, panel=panel)
    scale = float(fitted_scale(amplitude, target))
    grey = centred(grey, panel) if panel else grey
    return Hologram(grey, bench.optics, encoding, scale, tuple(bench.distances), calibration.digest), amplitude


def _on_ordinary_panel(
    phase: Tensor, target: Tensor, propagator: Propagator, codes: tuple[float, ...] | None
) -> Tensor:
    """The amplitude that the file's levels put on the ROI there, at the photo's exposure."""
    if codes:
        shown = quantised(phase, torch.tensor(codes, device=phase.device)) - (min(codes) + max(codes)) / 2
    else:
        shown = 2 * math.pi * (0.5 - Encoding().encode(phase).to(phase.device) / 255)
    amplitude = seen_amplitude(propagator(ORDINARY.field(shown)), target.shape)
    return fitted_scale(amplitude, target) * amplitude


def as_photo(planes: Mapping[str, Tensor]) -> Tensor:
    """Amplitudes by channel to sRGB: grey if there is one, else colour."""
    first = next(iter(planes.values()))
    channels = [first] if len(planes) == 1 else [planes.get(channel, torch.zeros_like(first)) for channel in "rgb"]
    return to_srgb(torch.stack(channels)).cpu()
