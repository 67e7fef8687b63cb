"""From a command's flags to its lasers: each one's optics, network and calibration."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from common.checkpoint_file import run_checkpoints
from common.errors import InputError, warn
from common.world import World
from data.holo.levels import Levels, levels_of
from models.holo.displays import unlike_training
from models.holo.on_bench import BenchPropagator
from models.holo.optics import Optics
from models.holo.propagator import Propagator
from pipelines.holo.bench.calibration import Calibration, calibrations_of
from pipelines.holo.model import Model
from pipelines.holo.options import MethodName, MethodOptions
from pipelines.holo.scene import Scene

MOST_FRAME_PIXELS = 2**26  # over all frames of a colour: 32 frames at 1080p
BYTES_A_FRAME_PIXEL = 70  # at the peak of `descend`
BENCH_COST = 4  # a bench has that many samples for each pixel


@dataclass(frozen=True)
class Colour:
    """One laser: its channel of the photo, its optics, and its network if there is one."""

    channel: str
    propagator: Propagator  # with a calibration, a BenchPropagator
    model: Model | None
    levels: Levels | None = None  # if the panel has few
    calibration: Calibration | None = None

    def in_depth(self, scene: Scene) -> Self:
        """With a propagator that has each pixel of the scene in focus."""
        layers = scene.layers(self.propagator.optics)
        if self.calibration is None:
            return replace(self, propagator=layers)
        return replace(self, propagator=BenchPropagator(self.calibration.rig.bench, layers, scene.planes))


def checkpoints_of(cfg: MethodOptions) -> Sequence[Path]:
    """Those that the flags name."""
    if not cfg.checkpoint and cfg.run_dir and run_checkpoints(cfg.run_dir):
        return [cfg.run_dir]
    return cfg.checkpoint


def chosen_method(asked: MethodName | None, cfg: MethodOptions) -> MethodName:
    """By default it is the network, if one was named, and else what is best on a real panel."""
    if cfg.ideal and (cfg.bench or asked == "robust"):
        raise InputError(f"{'a --bench' if cfg.bench else '--method robust'} is for a real panel: leave out --ideal")
    if asked:
        return asked
    if cfg.ideal or checkpoints_of(cfg):
        return "net"
    return "sgd" if cfg.bench else "robust"


def open_colours(cfg: MethodOptions, needs_net: bool, world: World, models: Sequence[Model]) -> list[Colour]:
    """The optics and the network of each colour. Flags overrule the optics that a checkpoint carries."""
    by_channel = {model.channel: model for model in models}
    if len(by_channel) < len(models):
        raise InputError("two of the checkpoints were trained for the same colour: give one for each")
    calibrations = calibrations_of(cfg, cfg.bench or ([] if cfg.ideal else _own_benches(models)), world.device)

    known_channels = "".join(channel for channel in "rgb" if channel in (calibrations or by_channel))
    colours = []
    for channel in cfg.channel or known_channels or "g":
        model = by_channel.get(channel, models[0]) if models else None
        levels = None if cfg.levels is None else levels_of(cfg.levels, channel)
        calibration = calibrations.get(channel)
        propagator: Propagator
        if calibration:
            optics = calibration.setting.optics
            calibration.setting.indices_of(levels)  # refuses levels that it has not measured
            propagator = calibration.propagator()
        else:
            own_optics = model.optics_of(channel) if model and not model.serves_any_display else None
            optics = cfg.optics(channel, own_optics, speak=world.is_main)
            propagator = Propagator(optics, world.device)
        _check_frames(cfg.frames, optics, BENCH_COST if calibration else 1)
        if model and needs_net and world.is_main:
            _warn_of_other_optics(model, optics, calibration)
        if model and cfg.compile:
            model.net.compile()
        colours.append(Colour(channel, propagator, model, levels, calibration))
    if len({colour.propagator.roi for colour in colours}) > 1:
        made = "benches were calibrated" if calibrations else "checkpoints were trained"
        raise InputError(f"the {made} for different ROIs{'' if calibrations else ': give --slm and --roi'}")
    return colours


def _own_benches(models: Sequence[Model]) -> list[Path]:
    """Those that the networks were trained for."""
    paths = []
    for model in models:
        if model.bench_digest is not None:
            path = model.training.get("bench")  # an export has none
            if path is None or not Path(path).exists():
                raise InputError(f"{model.origin} was trained for a calibrated bench: give that as --bench")
            paths.append(Path(path))
    return paths


def _check_frames(frames: int, optics: Optics, cost: int) -> None:
    """All frames are optimised together, so all are in memory."""
    pixels = cost * math.prod(optics.slm)
    most = max(MOST_FRAME_PIXELS // pixels, 1)
    if frames > most:
        need = frames * pixels * BYTES_A_FRAME_PIXEL / 1e9
        raise InputError(f"--frames {frames} would need about {need:.0f} GB on this SLM, which takes at most {most}")


def _warn_of_other_optics(model: Model, optics: Optics, calibration: Calibration | None) -> None:
    if model.bench_digest not in (None, calibration and calibration.digest):
        warn(f"{model.origin} was trained for another bench, and may be far worse here")
    if not model.serves_any_display:
        if optics != model.optics:
            warn(f"{model.origin} was trained for other optics ({model.optics}), and may be far worse with these")
        return
    remarks = unlike_training(optics)
    if remarks:
        trained_for = f"at {optics.wavelength:g} nm, the network was trained only for {' and '.join(remarks)}"
        warn(f"{trained_for}. It may be worse here: try --method net+sgd")
