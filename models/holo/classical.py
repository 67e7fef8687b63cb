"""Holograms without a network. Each maps a target amplitude (..., *roi) to a phase (..., *slm), image by image."""

import math

import torch
from torch import Tensor

from models.holo.descent import descend
from models.holo.propagator import Propagator, unit_field
from models.holo.scores import fitted_scale

TINY = 1e-12


def checkerboard(field: Tensor) -> Tensor:
    """-1 where row + column is even, else 1."""
    rows = torch.arange(field.shape[-2], device=field.device)
    columns = torch.arange(field.shape[-1], device=field.device)
    return (rows % 2 * 2.0 - 1)[:, None] * (1 - columns % 2 * 2.0)


def stripes(field: Tensor) -> Tensor:
    """-1 and 1 in turn, across the shorter side, where light leaves the ROI soonest. Crosstalk spares these more."""
    board = checkerboard(field)
    rows, columns = board.shape
    return board[:, :1] if rows <= columns else board[:1]


def wrap(phase: Tensor) -> Tensor:
    """The same angles, in [-pi, pi)."""
    return (phase + math.pi) % (2 * math.pi) - math.pi


def double_phase(target: Tensor, propagator: Propagator, quantile: float = 0.99) -> Tensor:
    """The target, with a flat phase, is carried back to the SLM and split in two there."""
    phase = split_in_two(propagator.back(target), quantile=quantile, every=1)
    return wrap(phase - phase.mean((-2, -1), keepdim=True))


def split_in_two(field: Tensor, gain: float = 1.0, quantile: float = 0.99, every: int = 3) -> Tensor:
    """Neighbours take the phases angle(u) -+ acos|u|, whose mean is u. Clipping the brightest 1% gains brightness.

    The quantile is taken over `every` so many rows and columns.
    """
    amplitude = (field.real.square() + field.imag.square()).sqrt()  # abs() is not vectorised
    values = amplitude[..., ::every, ::every].flatten(-2)
    count = values.shape[-1]
    brightest = values.topk(count + 1 - math.ceil(quantile * count), sorted=False).values
    peak = brightest.amin(-1)[..., None, None] / gain  # the quantile, without sorting
    return field.angle() + checkerboard(field) * (amplitude / peak.clamp(min=TINY)).clamp(max=1).acos()


def gerchberg_saxton(target: Tensor, propagator: Propagator, phase: Tensor, steps: int, tuned: bool = True) -> Tensor:
    """Impose the target's amplitude on the ROI and unit amplitude on the SLM, in turn.

    Tuned, light outside the ROI is left alone and the ROI keeps its energy. Otherwise the outside is made dark.
    """
    field = unit_field(phase)
    for _ in range(steps):
        arrived = propagator(field)
        wanted = target * arrived.sgn()
        if tuned:
            wanted *= _norm(arrived) / _norm(target).clamp(min=TINY)
            field = (field + propagator.back(wanted - arrived)).sgn()
        else:
            field = propagator.back(wanted).sgn()
    return field.angle()


def _norm(images: Tensor) -> Tensor:
    return torch.linalg.vector_norm(images, dim=(-2, -1), keepdim=True)


def phase_gradient(
    phase: Tensor, target: Tensor, propagator: Propagator, scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The derivatives of each image's mean (s |P(exp(i phase))| - target)^2 by the phase and by s (default: fitted)."""
    cos = phase.cos()
    sin = phase.sin()
    arrived = propagator(torch.complex(cos, sin))
    amplitude = (arrived.real.square() + arrived.imag.square()).sqrt_()  # abs() is not vectorised
    scale = fitted_scale(amplitude, target) if scale is None else scale
    error = (scale * amplitude).sub_(target).mul_(2 / math.prod(propagator.roi))
    by_scale = (error * amplitude).sum((-2, -1), keepdim=True)

    # The chain rule by hand, in place: at 1080p each temporary is a pass over memory.
    gain = error.mul_(scale).div_(amplitude.clamp_(min=TINY))
    torch.view_as_real(arrived).mul_(gain[..., None])  # now the derivative by the field on the ROI
    back = propagator.back(arrived)
    return cos.mul_(back.imag).sub_(sin.mul_(back.real)), by_scale  # Im(back exp(-i phase))


def sgd(target: Tensor, propagator: Propagator, phase: Tensor, steps: int, tuned: bool = True) -> Tensor:
    """Gradient descent on the phase.

    Tuned, it takes large steps with momentum, and refits the scale in each. Otherwise it is Adam at the rates of Peng
    et al. 2020, and learns the scale.
    """
    phase = phase.detach().clone(memory_format=torch.contiguous_format)
    if tuned:
        return wrap(descend(target, propagator, phase, steps))
    scale = target.mean((-2, -1), keepdim=True)
    optimizer = torch.optim.Adam([{"params": [phase], "lr": 8e-3}, {"params": [scale], "lr": 2e-3}], fused=True)
    for _ in range(steps):
        phase.grad, scale.grad = phase_gradient(phase, target, propagator, scale)
        optimizer.step()
    return wrap(phase)
