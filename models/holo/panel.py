"""The faults that every liquid-crystal panel has, and holograms that bear them with no calibration."""

import cmath
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from models.holo.bounded import Downhill
from models.holo.descent import correction
from models.holo.propagator import Propagator, unit_field


@dataclass(frozen=True)
class Panel:
    """Asked for a phase from -pi to pi, it shows exp(i blur(gain * phase)) + stray."""

    gain: float = 1.0  # its range, as a share of 2 pi
    crosstalk: float = 0.0  # the share of its phase that a pixel takes from each neighbour, along each axis
    stray: complex = 0  # the field that it reflects unmodulated

    def blurred(self, phase: Tensor) -> Tensor:
        """blur(gain * phase), for (..., *slm). It is a symmetric linear map, so it also carries a gradient back."""
        phase = self.gain * phase
        for axis in (-2, -1):
            flow = phase.diff(dim=axis)  # from each pixel's next neighbour into it
            phase.narrow(axis, 0, flow.shape[axis]).add_(flow, alpha=self.crosstalk)
            phase.narrow(axis, 1, flow.shape[axis]).sub_(flow, alpha=self.crosstalk)
        return phase

    def field(self, phase: Tensor) -> Tensor:
        """The light that leaves it: complex (..., *slm)."""
        return unit_field(self.blurred(phase)) + self.stray


ORDINARY = Panel(gain=0.93, crosstalk=0.0163, stray=0.1j)  # the crosstalk is a Gaussian of 0.35 pixels

# The faulty side of the usual spread. A hologram that suits these and an ideal panel also suits those between them.
FAULTY = (Panel(gain=0.88, crosstalk=0.015), Panel(gain=0.93, crosstalk=0.05))
FAULTY_WEIGHT = 0.7  # against the ideal panel's 1
STRAY = 0.1
GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))  # its multiples cover the circle evenly


def downhill_for_any_panel(target: Tensor, propagator: Propagator) -> Downhill:
    """Steps take turns: one for a faulty panel, whose stray light has a new phase, and one for an ideal panel."""

    @torch.no_grad()
    def downhill(phase: Tensor, step: int) -> Tensor:
        turn, is_ideal = divmod(step, 2)
        if is_ideal:
            return correction(unit_field(phase), target, propagator).imag
        panel = FAULTY[turn % len(FAULTY)]
        stray = cmath.rect(STRAY, turn * GOLDEN_ANGLE)
        wanted = correction(unit_field(panel.blurred(phase)), target, propagator, stray=stray)
        return panel.blurred(FAULTY_WEIGHT * wanted.imag)

    return downhill
