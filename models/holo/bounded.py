"""Gradient descent on a phase that stays between a panel's darkest and lightest grey, and is never wrapped.

On a real panel, -pi and pi are not the same: they are seldom exactly 2 pi apart, and between neighbours the jump is
blurred. A gradient cannot see that jump, so a wrapped phase falls into it.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from models.holo.classical import stripes
from models.holo.propagator import Propagator

Downhill = Callable[[Tensor, int], Tensor]  # (the phase that is shown, the step) to minus the loss's gradient

WIDEST = math.pi - 1e-3  # so that the two ends get the greys 0 and 255
RATE = 2.5  # as in descent.py
LEVEL_RATE = 0.8
FEW_LEVELS = 64
START_NOISE = 0.1  # radians


def striped_start(target: Tensor, propagator: Propagator, rng: torch.Generator | None = None) -> Tensor:
    """(..., *roi) to (..., *slm): double phase in stripes, about the middle grey.

    The picture's own phase is then flat, so unmodulated light adds to it evenly and makes no rings.
    """
    amplitude = propagator.back(target).abs()
    peak = amplitude[..., ::3, ::3].flatten(-2).quantile(0.99, dim=-1)[..., None, None].clamp(min=1e-12)
    phase = stripes(amplitude) * (amplitude / peak).clamp(max=1).acos()
    return phase if rng is None else phase + START_NOISE * torch.randn(phase.shape, generator=rng).to(phase.device)


def nearest_on_line(phase: Tensor, levels: Tensor) -> Tensor:
    """For each phase, the index of the nearest of the `levels` (L,), which may be in any order. Nothing wraps."""
    ordered, order = levels.sort()
    return order[torch.bucketize(phase.contiguous(), (ordered[:-1] + ordered[1:]) / 2)]


def descend_within(
    levels: Tensor | None, phase: Tensor, downhill: Downhill, steps: int, momentum: float, landing: float
) -> Tensor:
    """Follow `downhill`, within the range of the panel's `levels` (L,), or else from -pi to pi.

    The steps shrink to nothing over the last share `landing` of the run.
    """
    lowest, highest = (-WIDEST, WIDEST) if levels is None else (float(levels.min()), float(levels.max()))
    phase = phase.clamp(lowest, highest)
    velocity = torch.zeros_like(phase)
    for step in range(steps):
        velocity.mul_(momentum).add_(downhill(phase, step), alpha=RATE)
        phase.add_(velocity, alpha=min(1, (steps - step) / (landing * steps))).clamp_(lowest, highest)
    return phase


def settle_on(levels: Tensor, phase: Tensor, downhill: Downhill, steps: int) -> Tensor:
    """The phase on the `levels`. If they are few it descends through the quantiser first, as descent.py explains."""
    lowest, highest = levels.aminmax()
    for step in range(steps if len(levels) <= FEW_LEVELS else 0):
        shown = levels[nearest_on_line(phase, levels)]
        phase = (phase + LEVEL_RATE * (1 - step / steps) * downhill(shown, step)).clamp(lowest, highest)
    return levels[nearest_on_line(phase, levels)]
