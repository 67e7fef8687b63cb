"""Finding one colour's phase by each --method: for an ideal panel, for any ordinary one, or for a calibrated bench."""

import math

import torch
from torch import Tensor

from common.seeding import generator
from common.world import World
from models.holo.bounded import descend_within, settle_on, striped_start
from models.holo.classical import double_phase, gerchberg_saxton, sgd, wrap
from models.holo.descent import as_frames, descend, momentum_for, quantised
from models.holo.on_bench import BenchPropagator, downhill_on_bench, downhill_to_smooth_field
from models.holo.panel import downhill_for_any_panel
from models.holo.propagator import Propagator
from pipelines.holo.colours import Colour
from pipelines.holo.options import MethodOptions

ITERATIONS = {"net+sgd": 10, "gs": 100, "sgd": 200}
UNTUNED_ITERATIONS = 500  # as in Peng et al. 2020
SETTLING = {"net": 10, "net+sgd": 10, "double-phase": 10, "gs": 60, "sgd": 60, "robust": 24}
ROBUST_STEPS = (24, 72)  # at 1080p and above, and on an SLM so small that steps cost little
# Each of its steps pulls towards another panel, so it keeps less momentum, and slows down for longer.
ROBUST_MOMENTUM = 0.72
ROBUST_LANDING = 0.8
BENCH_LANDING = 0.3
SMOOTHING = 0.1  # the share of sgd's steps on a bench that fit the picture's phase too


def find_phase(method: str, target: Tensor, colour: Colour, cfg: MethodOptions, world: World) -> Tensor:
    """The phase (*slm), or (frames, *slm), for an amplitude (*roi)."""
    if colour.calibration or method == "robust":
        return _within_range(method, target, colour, cfg, world)
    return _settled(solve(method, target, colour, cfg, world), method, target, colour, cfg)


@torch.no_grad()
def solve(method: str, target: Tensor, colour: Colour, cfg: MethodOptions, world: World) -> Tensor:
    """The phase (*slm) for an ideal panel, which may wrap it."""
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
def _settled(phase: Tensor, method: str, target: Tensor, colour: Colour, cfg: MethodOptions) -> Tensor:
    """Any method's phase, optimised further for the panel's levels and the frames: (*slm), or (frames, *slm).

    A network's is also optimised for depth, as networks learn only flat pictures.
    """
    is_deep = method == "net" and bool(colour.propagator.distances)
    if colour.levels is None and cfg.frames == 1 and not is_deep:
        return phase
    levels = level_phases(colour, phase.device)
    steps = SETTLING[method] if cfg.settle is None else cfg.settle
    frames = as_frames(phase, cfg.frames, levels, generator(cfg.seed, "frames"))
    frames = descend(target, colour.propagator, frames, steps, levels).squeeze(0)
    return frames if levels is None else quantised(frames, levels)


def level_phases(colour: Colour, device: torch.device) -> Tensor | None:
    """The phases that the panel can show, if they are known: (L,)."""
    if colour.calibration:
        return colour.calibration.rig.bench.response()[colour.calibration.setting.indices_of(colour.levels)]
    return torch.tensor(colour.levels.phases, device=device) if colour.levels else None


@torch.no_grad()
def _within_range(method: str, target: Tensor, colour: Colour, cfg: MethodOptions, world: World) -> Tensor:
    """For a real panel: the phase is never wrapped, and ends on the panel's levels."""
    propagator = colour.propagator
    levels = level_phases(colour, target.device)
    settling = SETTLING[method] if cfg.settle is None else cfg.settle
    if method in ("robust", "sgd", "net+sgd"):
        usual = _robust_steps(propagator.slm) if method == "robust" else ITERATIONS[method]
        steps = usual if cfg.iterations is None else cfg.iterations
    else:  # as in `_settled`
        steps = settling if cfg.frames > 1 or (method == "net" and propagator.distances) else 0

    if method == "robust":
        phase = _striped_in_range(target, propagator, levels, cfg.seed)
    elif method == "sgd":
        assert isinstance(propagator, BenchPropagator)
        smoothing = round(SMOOTHING * steps)
        steps -= smoothing
        start = _striped_in_range(target, propagator, levels, cfg.seed)
        downhill = downhill_to_smooth_field(target, propagator)
        phase = descend_within(levels, start[None], downhill, smoothing, momentum_for(smoothing), BENCH_LANDING)[0]
    else:
        phase = solve(method.removesuffix("+sgd"), target, colour, cfg, world)
        knows_the_bench = method.startswith("net") and colour.model and colour.model.bench_digest
        phase = phase if knows_the_bench else wrap(phase)
    frames = as_frames(phase, cfg.frames, None, generator(cfg.seed, "frames"))

    if method == "robust":
        downhill = downhill_for_any_panel(target, propagator)
        frames = descend_within(levels, frames, downhill, steps, ROBUST_MOMENTUM, ROBUST_LANDING)
    else:
        assert isinstance(propagator, BenchPropagator)
        downhill = downhill_on_bench(target, propagator)
        frames = descend_within(levels, frames, downhill, steps, momentum_for(steps), BENCH_LANDING)
    if levels is not None:
        frames = settle_on(levels, frames, downhill, settling)
    return frames.squeeze(0)


def _striped_in_range(target: Tensor, propagator: Propagator, levels: Tensor | None, seed: int) -> Tensor:
    middle = 0 if levels is None else (levels.min() + levels.max()) / 2
    return middle + striped_start(target, propagator, generator(seed, "phase"))


def _robust_steps(slm: tuple[int, ...]) -> int:
    """A multiple of 4, so that each panel has its turn equally often."""
    least, most = ROBUST_STEPS
    return min(max(4 * round(least / 4 * 1080 * 1920 / math.prod(slm)), least), most)
