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
from torch.fft import fft, ifft

from models.holo.optics import CENTIMETRE, MAX_PIXELS, MICROMETRE, NANOMETRE, Optics, transfer_function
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


@dataclass(frozen=True)
class Band:
    """The fine transfer function at the stated distance, without the rows that pass no light: over half of them."""

    rows: Tensor  # (kept,)
    transfer: Tensor  # (kept, length_x)

    @classmethod
    def of(cls, optics: Optics, device: torch.device | str = "cpu") -> "Band":
        """For a display as the lab states it."""
        transfer = transfer_function(FineOptics.of(optics))
        rows = transfer.any(1).nonzero()[:, 0]
        return cls(rows.to(device), transfer[rows].to(device))


class Bench(nn.Module):
    """At first its levels have the phases `nominal` (L,) times `gain`, and its only fault is that much `crosstalk`."""

    nominal: Tensor

    def __init__(self, optics: Optics, nominal: Tensor, gain: float = 1.0, crosstalk: float = 0.0) -> None:
        super().__init__()
        self.stated = optics  # with the distance that the lab measured
        self.register_buffer("nominal", nominal.clone())
        self.gain = nn.Parameter(torch.tensor(gain))
        self.bends = nn.Parameter(torch.zeros(len(nominal) if len(nominal) <= 2 * KNOTS else KNOTS))  # radians
        self.crosstalk = nn.Parameter(torch.zeros(2, CROSSTALK_TAPS))
        self.crosstalk.data[:, [CROSSTALK_TAPS // 2 - 1, CROSSTALK_TAPS // 2 + 1]] = crosstalk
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
        is_middle = torch.arange(CROSSTALK_TAPS, device=self.crosstalk.device) == CROSSTALK_TAPS // 2
        return self.crosstalk + is_middle * (1 - self.crosstalk.sum(1, keepdim=True))

    def source_phase(self) -> Tensor:
        """The aberration, with no tilt or defocus: a camera cannot tell those from its own place and the distance."""
        phase = self.aberration()[0]
        y, x = (torch.linspace(-1, 1, side, device=phase.device) * side / max(phase.shape) for side in phase.shape)
        by_row = phase.mean(1)
        by_column = phase.mean(0)

        # Least squares. The three shapes are orthogonal, and each is a function of y plus one of x.
        bowl_y = y**2 - y.square().mean()
        bowl_x = x**2 - x.square().mean()
        defocus = ((by_row * bowl_y).mean() + (by_column * bowl_x).mean()) / (
            bowl_y.square().mean() + bowl_x.square().mean()
        )
        along_y = defocus * bowl_y + y * (by_row @ y) / (y @ y)
        along_x = defocus * bowl_x + x * (by_column @ x) / (x @ x)
        return phase - along_y[:, None] - along_x

    def light(self) -> Light:
        """The faults at the SLM."""
        # A pixel covers two half pixels, so each half takes two neighbouring taps from it.
        taps = F.pad(self.crosstalk_taps(), (1, 2)), F.pad(self.crosstalk_taps(), (2, 1))
        y, x = torch.stack([half.view(2, 5, 2).sum(2) for half in taps], dim=1)  # each (2 halves, 5 pixels)
        crosstalk = torch.einsum("ai,bj->abij", y, x).reshape(4, 1, 5, 5)

        beam = self.beam()[0].exp()
        source = beam / beam.square().mean().sqrt() * unit_field(self.source_phase())
        stray = torch.complex(*self.stray()) + source * torch.complex(*self.unmodulated)
        depth = self.depth()[0]
        return Light(crosstalk, 1 + depth - depth.mean(), source, stray)

    @property
    def cm_a_pixel(self) -> float:
        """The distance that adds one pixel of walk-off."""
        return 2 * (min(self.stated.pitch) * MICROMETRE) ** 2 / (self.stated.wavelength * NANOMETRE) / CENTIMETRE

    @property
    def optics(self) -> Optics:
        """With the distance that was found."""
        return replace(self.stated, distance=round(self.stated.distance + self.refocus.item() * self.cm_a_pixel, 6))

    def _along_axes(self) -> list[Tensor]:
        """What multiplies the fine transfer function along y and along x: the falloff, and the distance's error."""
        factors = []
        for axis, size in enumerate(FineOptics.of(self.stated).padded):
            frequency = 4 * torch.fft.fftfreq(size, device=self.falloff.device)  # 1 is the SLM's Nyquist frequency
            walk_off = self.refocus * (min(self.stated.pitch) / self.stated.pitch[axis]) ** 2
            gain = (-self.falloff[axis] * frequency**2).exp()
            factors.append(gain * unit_field(-math.pi / 2 * walk_off * frequency**2))
        return factors

    def forward(self, levels: Tensor, band: Band) -> Tensor:
        """Each pixel's level (B, *slm) to the intensity (B, *fine roi)."""
        fine = FineOptics.of(self.stated)
        (length_y, length_x), (top, left), (rows, columns) = fine.padded, fine.margins, fine.roi
        along_y, along_x = self._along_axes()
        field = self.light().leaving(self.response()[levels])

        # The angular spectrum method, an axis at a time. `Propagator` is faster, but has no gradient for the distance.
        spectrum = fft(field.mT, length_y).index_select(2, band.rows) * along_y[band.rows]  # (B, x, kept)
        spectrum = fft(spectrum.mT, length_x) * along_x * band.transfer  # (B, kept, length_x)
        spectrum = ifft(spectrum)[..., left : left + columns].mT  # (B, x, kept)
        spectrum = spectrum.new_zeros(len(levels), columns, length_y).index_copy_(2, band.rows, spectrum)
        arrived = ifft(spectrum)[..., top : top + rows]
        return torch.view_as_real(arrived).square().sum(-1).mT.contiguous()

    def fine_propagator(self, fine: Optics, device: torch.device) -> Propagator:
        """For a fitted bench. At the distance that was found it is `forward`'s, and it may be at any other."""
        as_stated = replace(fine, distance=self.stated.distance + fine.distance - self.optics.distance)
        along_y, along_x = (factor.cpu() for factor in self._along_axes())
        return Propagator(fine, device, transfer_function(as_stated).mul_(along_y[:, None]).mul_(along_x))
