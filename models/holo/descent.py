"""The one loss that SGD and the unrolled network both descend, and the one quantiser, for panels with few levels.

The loss is sum (|P exp(i phase)| - target / s)^2, with s fitted. A phase (..., T, *slm) for a target (..., 1, *roi) is
T frames that are shown in turn, so that the eye adds their intensities.
"""

import math

import torch
from torch import Tensor

from models.holo.propagator import Propagator, unit_field
from models.holo.scores import fitted_scale

RATE = 2.5  # radians for a unit of gradient. P does not amplify, so one rate suits every display.
LANDING = 0.15  # the share of a run, at its end, over which the steps shrink
LEVEL_RATE = 0.8  # at the start of a run on few levels
FRAME_NOISE = 0.3  # radians


def seen_amplitude(arrived: Tensor, shape: torch.Size) -> Tensor:
    """The root of the frames' mean intensity, in a target's `shape`."""
    intensity = arrived.real.square().addcmul(arrived.imag, arrived.imag)  # abs() is not vectorised
    frames = intensity.numel() // shape.numel()
    intensity = intensity.sum_to_size(shape) / frames if frames > 1 else intensity.reshape(shape)
    return intensity.clamp(min=1e-12).sqrt()


def correction(field: Tensor, target: Tensor, propagator: Propagator, dark: float = 0.0, stray: complex = 0) -> Tensor:
    """The change that the unit `field` (..., *slm) would need, as a share of itself: complex (..., *slm).

    Its imaginary part turns the phase downhill. Its real part asks for another amplitude, which an SLM cannot give.
    Light far below the amplitude `dark` counts less, since its phase is erratic. `stray` is light that leaves the
    SLM unmodulated.
    """
    arrived = propagator(field + stray if stray else field)
    amplitude = seen_amplitude(arrived, target.shape)
    scale = fitted_scale(amplitude.detach(), target)
    gain = (target / scale - amplitude) / (amplitude + dark)
    return propagator.back(arrived * gain) * field.conj()


def momentum_for(steps: int) -> float:
    """Less for a short run, which would end while it still overshoots."""
    return min(max(1 - 4 / (steps + 1), 0.3), 0.95)


def descend(target: Tensor, propagator: Propagator, phase: Tensor, steps: int, levels: Tensor | None = None) -> Tensor:
    """Gradient descent with momentum. With `levels`, it is for the phase as `quantised` will show it."""
    momentum = momentum_for(steps)
    velocity = torch.zeros_like(phase)
    for step in range(steps):
        if levels is None:
            downhill = correction(unit_field(phase), target, propagator).imag
            velocity.mul_(momentum).add_(downhill, alpha=RATE)
            update = min(1, (steps - step) / (LANDING * steps)) * velocity
        else:
            # Straight through the quantiser: a pixel drifts until it tips over to the next level. Too many would
            # tip at once with momentum, and none may be left swinging at the end.
            downhill = correction(unit_field(quantised(phase, levels)), target, propagator).imag
            update = LEVEL_RATE * (1 - step / steps) * downhill
        phase = phase + update
    return phase


def nearest_level(phase: Tensor, levels: Tensor) -> Tensor:
    """For each phase, the index of the nearest of the `levels` (L,) on the circle. They may be in any order."""
    angles, order = (levels % (2 * math.pi)).sort()
    ring = torch.cat([angles[-1:] - 2 * math.pi, angles, angles[:1] + 2 * math.pi])
    between = (ring[:-1] + ring[1:]) / 2
    place = torch.bucketize((phase % (2 * math.pi)).contiguous(), between.to(phase.dtype))
    return order[(place - 1) % len(levels)]


def quantised(phase: Tensor, levels: Tensor) -> Tensor:
    """Each phase replaced by its nearest level."""
    return levels[nearest_level(phase, levels)]


def as_frames(phase: Tensor, frames: int, levels: Tensor | None, rng: torch.Generator) -> Tensor:
    """(*slm) to (frames, *slm). Equal frames would stay equal, and show what one shows, so these start apart."""
    if frames == 1:
        return phase[None]
    if levels is None:
        return phase + FRAME_NOISE * torch.randn(frames, *phase.shape, generator=rng).to(phase.device)
    # A constant phase leaves the picture alone but changes the rounding errors, and these offsets make them cancel.
    whole_levels = max(len(levels) // frames, 1)
    offsets = torch.arange(frames, device=phase.device) * (whole_levels + 1 / frames) * 2 * math.pi / len(levels)
    return phase + offsets[:, None, None]
