"""The holograms that a bench is calibrated with. They need no photos, and one exposure suits them all."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from models.holo.bounded import WIDEST, descend_within
from models.holo.classical import checkerboard, phase_gradient, stripes, wrap
from models.holo.propagator import Propagator, unit_field

STEPS = 6
BLOBS = 10  # across the ROI's shorter side
WHITES = (0.8, 2.5)  # the least and the most intensity that a pattern's white is given


def speckle(slm: tuple[int, ...], rng: torch.Generator) -> Tensor:
    """A random phase. It holds every level and every direction, and its picture's statistics are known."""
    return WIDEST * (2 * torch.rand(slm, generator=rng) - 1)


def white_level(propagator: Propagator) -> float:
    """The intensity that 99.9% of speckle stays below, as far as a picture can match it."""
    phase = speckle(propagator.slm, torch.Generator().manual_seed(0)).to(propagator.kernel.device)
    mean = float(propagator(unit_field(phase)).abs().square().mean())
    return min(max(mean * math.log(1000), WHITES[0]), WHITES[1])


def clouds(size: tuple[int, ...], cells: float, rng: torch.Generator, roughness: float = 0.0) -> Tensor:
    """Noise with `cells` blobs along the shorter side, and unit variance. Each finer octave has `roughness` as much."""
    total = torch.zeros(size)
    weight = 1.0
    while weight and cells <= min(size):
        grid = torch.randn(1, 1, *(math.ceil(cells * side / min(size)) + 1 for side in size), generator=rng)
        total += weight * F.interpolate(grid, size, mode="bicubic")[0, 0]
        cells *= 2
        weight *= roughness
    return total / total.std()


def cloudy_picture(roi: tuple[int, ...], rng: torch.Generator) -> Tensor:
    """An amplitude from 0 to 1. No two places go through the same series of these, which tells a camera's mapping."""
    return torch.special.ndtr(1.2 * clouds(roi, min(BLOBS, *roi), rng, roughness=0.6))


def chart(roi: tuple[int, ...]) -> Tensor:
    """To aim and focus by: a frame, a letter F that shows any turn or mirror, and fine lines."""
    rows, columns = roi
    y = (torch.arange(rows)[:, None] + 0.5) / rows
    x = (torch.arange(columns) + 0.5) / columns

    def box(top: float, bottom: float, left: float, right: float) -> Tensor:
        return (y > top) & (y < bottom) & (x > left) & (x < right)

    frame = ~box(0.05, 0.95, 0.04, 0.96)
    letter = box(0.2, 0.8, 0.15, 0.23) | box(0.2, 0.32, 0.15, 0.45) | box(0.45, 0.57, 0.15, 0.38)
    across = box(0.2, 0.47, 0.58, 0.85) & (torch.arange(rows)[:, None] // 4 % 2 == 0)
    down = box(0.53, 0.8, 0.58, 0.85) & (torch.arange(columns) // 4 % 2 == 0)
    return 0.2 + 0.75 * (frame | letter | across | down)


@torch.no_grad()
def hologram_of(target: Tensor, propagator: Propagator, white: float, rng: torch.Generator, varied: bool) -> Tensor:
    """A rough hologram of an amplitude (*roi). If `varied`, its carrier, greys and wavefront are random."""
    device = target.device
    rows, columns = propagator.slm
    u_carrier, u_offset, u_bend, u_noise, u_wraps = torch.rand(5, generator=rng).tolist() if varied else (0, 0, 0, 0, 0)
    if u_wraps < 0.5:  # these stay near the middle grey, so their pictures show even on a poor panel
        u_offset = 0.4 + 0.2 * u_offset if varied else 0.5
        u_bend *= min(1, 15 / min(propagator.roi))

    # A bent wavefront sends each part of the picture another way, so that a wrong distance shows as a shift.
    bend = u_bend * min(propagator.roi) / 25 * clouds(propagator.roi, 3, rng).to(device)
    field = propagator.back(math.sqrt(white) * target * unit_field(bend))
    signs = stripes(field) if u_carrier < 0.6 else checkerboard(field)
    phase = field.angle() + signs * field.abs().clamp(max=1).acos()
    noise = 0.6 * u_noise * torch.randn(rows, columns, generator=rng).to(device)
    phase = wrap(phase + noise + 2 * math.pi * (u_offset - 0.5))

    scale = torch.tensor(white**-0.5, device=device)

    def downhill(shown: Tensor, _step: int) -> Tensor:
        gradient, _ = phase_gradient(shown, target, propagator, scale)
        return gradient * (-white * target.numel() / 2)  # that of a sum over the light, as the rate expects

    return descend_within(None, phase, downhill, STEPS, momentum=0.4, landing=0.5)
