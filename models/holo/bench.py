"""A model of one colour of a real display, with the faults that `calibrate` fits to a camera's frames.

    level -> response -> crosstalk -> exp(i phase) -> beam and aberration -> plus stray light -> propagation

It follows the light at twice the SLM's sampling, since crosstalk acts inside a pixel, and since on a wide panel light
from beyond the Nyquist frequency reaches the ROI.
"""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.holo.optics import CENTIMETRE, MAX_PIXELS, MICROMETRE, NANOMETRE, Optics, propagate, transfer_function
from models.holo.propagator import Propagator, unit_field

KNOTS = 33  # of the response
CROSSTALK_TAPS = 7  # along each axis, half a pixel apart
COARSEST_CELLS = 4  # along the SLM's shorter side
FINEST_CELL = 2  # pixels


@dataclass(frozen=True)
class FineOptics(Optics):
    """A display, with each pixel cut in four."""

    MOST_PIXELS = 4 * MAX_PIXELS

    @classmethod
    def of(cls, optics: Optics) -> "FineOptics":
        """The Nyquist frequency doubles, so the filters' radii halve."""
        doubled = {name: tuple(2 * side for side in getattr(optics, name)) for name in ("slm", "roi")}
        halved = {name: tuple(x / 2 for x in getattr(optics, name)) for name in ("pitch", "aperture", "dc_stop")}
        settings: dict[str, Any] = asdict(optics) | doubled | halved
        return cls(**settings)

    @property
    def margins(self) -> tuple[int, ...]:
        """The ROI starts at a whole pixel."""
        return tuple(margin // 2 * 2 for margin in super().margins)


class Map(nn.Module):
    """Values over the SLM, as a sum of ever finer grids. The coarse ones learn first, and the fine ones add dust."""

    def __init__(self, channels: int, slm: tuple[int, ...], finest_cell: float) -> None:
        super().__init__()
        self.size = tuple(2 * side for side in slm)
        self.grids = nn.ParameterList()
        cell = min(slm) / COARSEST_CELLS
        while True:
            self.grids.append(torch.zeros(1, channels, *(math.ceil(side / cell) + 1 for side in slm)))
            if cell <= finest_cell:
                break
            cell = max(cell / 3, finest_cell)

    def forward(self) -> Tensor:
        """(channels, *fine slm)."""
        total, *finer = self.grids
        for grid in finer:
            total = F.interpolate(total, grid.shape[2:], mode="bicubic", align_corners=True) + grid
        return F.interpolate(total, self.size, mode="bilinear", align_corners=True)[0]


@dataclass(frozen=True)
class Light:
    """What a bench's parameters come to at its SLM. The maps are (*fine slm)."""

    crosstalk: Tensor  # (4, 1, 5, 5): the share of each of a pixel's quarters in each pixel round it
    depth: Tensor  # of the modulation, about 1
    source: Tensor  # complex: the beam, with its aberration
    stray: Tensor  # complex

    def leaving(self, phase: Tensor) -> Tensor:
        """The field that leaves the SLM: (B, *slm) in radians to complex (B, *fine slm)."""
        quarters = F.conv2d(F.pad(phase[:, None], (2, 2, 2, 2), "replicate"), self.crosstalk)
        fine_phase = F.pixel_shuffle(quarters, 2)[:, 0] * self.depth
        return torch.addcmul(self.stray, self.source, unit_field(fine_phase))


class Bench(nn.Module):
    """Untrained, it is an ideal display whose levels have the phases `nominal` (L,) times `gain`."""

    nominal: Tensor

    def __init__(self, optics: Optics, nominal: Tensor, gain: float = 1.0) -> None:
        super().__init__()
        self.stated = optics  # with the distance that the lab measured
        self.register_buffer("nominal", nominal.clone())
        self.gain = nn.Parameter(torch.tensor(gain))
        self.bends = nn.Parameter(torch.zeros(len(nominal) if len(nominal) <= 2 * KNOTS else KNOTS))  # radians
        self.crosstalk = nn.Parameter(torch.zeros(2, CROSSTALK_TAPS))
        self.depth = Map(1, optics.slm, min(optics.slm) / 12)
        self.beam = Map(1, optics.slm, FINEST_CELL)  # the logarithm of its amplitude
        self.aberration = Map(1, optics.slm, FINEST_CELL)  # radians
        self.unmodulated = nn.Parameter(torch.zeros(2))  # a complex share of the source
        self.stray = Map(2, optics.slm, min(optics.slm) / 36)  # complex, and with no regard to the source
        self.refocus = nn.Parameter(torch.zeros(()))  # the error in the distance, in pixels of walk-off
        self.falloff = nn.Parameter(torch.zeros(2))  # of steep light along each axis: a pixel's shape, or a lens's

    def response(self) -> Tensor:
        """The phase of each level, about the middle of their range: (L,)."""
        bends = F.interpolate(self.bends[None, None], len(self.nominal), mode="linear", align_corners=True)
        phases = self.gain * self.nominal + bends[0, 0]
        return phases - (phases.min() + phases.max()) / 2

    def crosstalk_taps(self) -> Tensor:
        """The blur of the phase along each axis: (2, CROSSTALK_TAPS). Each row sums to 1."""
        return with_unit_sum(self.crosstalk)

    def source_phase(self) -> Tensor:
        """The aberration, with no tilt or defocus: a camera cannot tell those from its own place and the distance."""
        phase = self.aberration()[0]
        y, x = (torch.linspace(-1, 1, side, device=phase.device) * side / max(phase.shape) for side in phase.shape)
        radius2 = y[:, None] ** 2 + x**2
        for shape in (y[:, None].expand_as(phase), x.expand_as(phase), radius2 - radius2.mean()):  # orthogonal
            phase = phase - shape * ((phase * shape).sum() / shape.square().sum())
        return phase

    def light(self) -> Light:
        """The faults at the SLM."""
        # A pixel covers two half pixels, so each half takes two neighbouring taps from it.
        taps = F.pad(self.crosstalk_taps(), (1, 2)), F.pad(self.crosstalk_taps(), (2, 1))
        y, x = torch.stack([half.view(2, 5, 2).sum(2) for half in taps], dim=1)  # each (2 halves, 5 pixels)
        crosstalk = torch.einsum("ai,bj->abij", y, x).reshape(4, 1, 5, 5)

        beam = self.beam()[0].exp()
        source = beam / beam.square().mean().sqrt() * unit_field(self.source_phase())
        stray = torch.complex(*self.stray()) + source * torch.complex(*self.unmodulated)
        return Light(crosstalk, 1 + self.depth()[0], source, stray)

    @property
    def cm_a_pixel(self) -> float:
        """The distance that adds one pixel of walk-off."""
        return 2 * (min(self.stated.pitch) * MICROMETRE) ** 2 / (self.stated.wavelength * NANOMETRE) / CENTIMETRE

    @property
    def optics(self) -> Optics:
        """With the distance that was found."""
        return replace(self.stated, distance=round(self.stated.distance + self.refocus.item() * self.cm_a_pixel, 6))

    def _along_axes(self, refocus: Tensor | float) -> Tensor:
        """What multiplies the fine transfer function: the falloff, and a little further distance."""
        factors = []
        for axis, size in enumerate(FineOptics.of(self.stated).padded):
            frequency = 4 * torch.fft.fftfreq(size, device=self.falloff.device)  # 1 is the SLM's Nyquist frequency
            walk_off = refocus * (min(self.stated.pitch) / self.stated.pitch[axis]) ** 2
            gain = (-self.falloff[axis] * frequency**2).exp()
            factors.append(gain * unit_field(-math.pi / 2 * walk_off * frequency**2))
        return factors[0][:, None] * factors[1]

    def forward(self, levels: Tensor, transfer: Tensor) -> Tensor:
        """Each pixel's level (B, *slm) to the intensity (B, *fine roi). `transfer` is of the stated fine optics."""
        field = self.light().leaving(self.response()[levels])
        arrived = propagate(field, transfer * self._along_axes(self.refocus))
        fine = FineOptics.of(self.stated)
        (top, left), (rows, columns) = fine.margins, fine.roi
        arrived = arrived[:, top : top + rows, left : left + columns]
        return arrived.real.square() + arrived.imag.square()

    def fine_propagator(self, fine: Optics, device: torch.device) -> Propagator:
        """For a fitted bench, at any distance."""
        return Propagator(fine, device, transfer_function(fine) * self._along_axes(0.0).cpu())


def with_unit_sum(shares: Tensor) -> Tensor:
    """Rows of filter taps, in which the middle one makes up the sum to 1."""
    middle = torch.arange(shares.shape[-1], device=shares.device) == shares.shape[-1] // 2
    return shares + middle * (1 - shares.sum(-1, keepdim=True))
