"""A holographic display's geometry, and its band-limited angular spectrum (Matsushima and Shimobaba 2009).

Pairs are (rows, columns). The SLM is the phase panel; the ROI is the centred region that shows the picture.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import InputError

NANOMETRE = 1e-9
MICROMETRE = 1e-6
CENTIMETRE = 1e-2
WAVELENGTHS = {"r": 638.0, "g": 520.0, "b": 450.0}  # nm, of the usual lasers
MAX_PIXELS = 4096 * 4096
LEAST_BAND = 0.02  # of an axis; with less, nothing but a blur arrives


@dataclass(frozen=True)
class Optics:
    """One colour of one display. The same object serves both directions, so they cannot disagree."""

    wavelength: float = 520.0  # nm
    pitch: tuple[float, ...] = (6.4, 6.4)  # micrometres
    distance: float = 20.0  # cm
    slm: tuple[int, ...] = (1088, 1920)
    roi: tuple[int, ...] = (880, 1600)
    band_limit: bool = True
    padding: bool = True  # without it, light that leaves one side comes back at the other
    # Ellipses in a 4f filter's plane, in units of the Nyquist frequency: two radii, then the centre.
    aperture: tuple[float, ...] = ()
    dc_stop: tuple[float, ...] = ()
    smooth_mask: bool = False

    MOST_PIXELS: ClassVar[int] = MAX_PIXELS

    def __post_init__(self) -> None:
        for name, counts in {"pitch": (2,), "slm": (2,), "roi": (2,), "aperture": (0, 4), "dc_stop": (0, 4)}.items():
            values = tuple(getattr(self, name))
            object.__setattr__(self, name, values)  # lists, when they come from JSON
            if len(values) not in counts or not all(map(math.isfinite, values)) or min(values[:2], default=1) <= 0:
                raise InputError(f"--{name.replace('_', '-')} cannot be {values}; see --help")
        if not all(isinstance(side, int) for side in self.slm + self.roi) or math.prod(self.slm) > self.MOST_PIXELS:
            raise InputError(f"--slm must be whole numbers, within the limit of {MAX_PIXELS:,} pixels")
        if any(inner > outer for inner, outer in zip(self.roi, self.slm, strict=True)):
            raise InputError(f"--roi {size_text(self.roi)} does not fit inside --slm {size_text(self.slm)}")
        if not (0 < self.wavelength < math.inf and math.isfinite(self.distance)):
            raise InputError("--wavelength must be above 0, and --distance a number")

    def __str__(self) -> str:
        pitch = " x ".join(f"{side:g}" for side in dict.fromkeys(self.pitch))
        return (
            f"{self.wavelength:g} nm, {self.distance:g} cm, {pitch} um, SLM {size_text(self.slm)}, ROI"
            f" {size_text(self.roi)}; walk-off {max(self.walk_off):.0f} px, {min(self.passed_band):.0%} of the band"
        )

    @property
    def padded(self) -> tuple[int, ...]:
        """The size of the FFT grid."""
        return tuple(side * (2 if self.padding else 1) for side in self.slm)

    @property
    def margins(self) -> tuple[int, ...]:
        """Where the ROI starts."""
        return tuple((outer - inner) // 2 for inner, outer in zip(self.roi, self.slm, strict=True))

    @property
    def walk_off(self) -> tuple[float, ...]:
        """How many pixels light of the Nyquist frequency moves sideways: W = lambda z / (2 p^2)."""
        reach = self.wavelength * NANOMETRE * abs(self.distance) * CENTIMETRE
        return tuple(reach / (2 * (pitch * MICROMETRE) ** 2) for pitch in self.pitch)

    @property
    def passed_band(self) -> tuple[float, ...]:
        """The share of each axis's frequencies that the band limit lets through."""
        pairs = zip(self.padded, self.walk_off, strict=True)
        return tuple(min(size / (2 * walk), 1) if self.band_limit and walk else 1 for size, walk in pairs)

    @property
    def matched_distance(self) -> float:
        """In cm: where the walk-off equals the SLM's side, z = 2 N p^2 / lambda."""
        extent = min(side * (pitch * MICROMETRE) ** 2 for side, pitch in zip(self.slm, self.pitch, strict=True))
        return 2 * extent / (self.wavelength * NANOMETRE) / CENTIMETRE

    def check_distance(self) -> str | None:
        """Raise if no picture can form. Return a warning if it will be poor."""
        advice = f"--distance {self.matched_distance:.3g} would suit this SLM (in cm)"
        if self.distance == 0 and not (self.aperture or self.dc_stop):
            raise InputError(f"at --distance 0 a phase-only SLM is evenly bright: {advice}")
        if min(self.passed_band) < LEAST_BAND:
            raise InputError(f"at {self.distance:g} cm only {min(self.passed_band):.1%} of the band arrives: {advice}")
        axes = list(zip(self.walk_off, self.slm, self.roi, strict=True))
        if any(walk > 2 * side for walk, side, _ in axes):
            return f"at {self.distance:g} cm fine detail misses the picture, which will be blurred: {advice}"
        if not self.aperture and all(walk < (side + inner) / 2 for walk, side, inner in axes):
            return (
                f"at {self.distance:g} cm light cannot be steered out of the ROI, so networks and double phase cannot"
                f" make darkness: {advice}, or add a Fourier filter with --aperture 0.7"
            )
        return None


def size_text(size: tuple[int, ...]) -> str:
    """A size for a message, such as 1080 x 1920."""
    return " x ".join(map(str, size))


def transfer_function(optics: Optics) -> Tensor:
    """H on the padded FFT grid, unshifted: complex64. The constant phase 2 pi z / lambda is left out."""
    wavelength = optics.wavelength * NANOMETRE
    z = optics.distance * CENTIMETRE
    frequencies = []
    passed = []
    for size, pitch in zip(optics.padded, optics.pitch, strict=True):
        f = torch.fft.fftfreq(size, pitch * MICROMETRE, dtype=torch.float64)
        limit = 1 / (wavelength * math.hypot(2 * z / (size * pitch * MICROMETRE), 1))  # eq. 13, for this axis
        frequencies.append(f)
        passed.append(f.abs() < (limit if optics.band_limit else math.inf))
    rho2 = frequencies[0][:, None] ** 2 + frequencies[1] ** 2
    mask = passed[0][:, None] & passed[1] & (rho2 < wavelength**-2)
    # 2 pi z (w - 1 / lambda), with w = sqrt(lambda^-2 - rho^2), written so that nothing cancels.
    w = (wavelength**-2 - rho2).clamp_(min=0).sqrt_()
    phase = rho2.div_(w.add_(1 / wavelength)).mul_(-2 * math.pi * z)  # in place, as each is 64 MiB at 1080p
    del w
    if optics.aperture:
        mask &= _ellipse(optics.padded, *optics.aperture)
    if optics.dc_stop:
        mask &= ~_ellipse(optics.padded, *optics.dc_stop)
    if not mask.any():
        raise InputError(
            "--aperture and --dc-stop let no light through; their radii are shares of the Nyquist frequency"
        )
    gain = _blurred(mask.float()) if optics.smooth_mask else mask.float()
    return torch.polar(gain, phase.remainder_(2 * math.pi).float())


def _ellipse(size: tuple[int, ...], radius_y: float, radius_x: float, centre_y: float, centre_x: float) -> Tensor:
    y = 2 * torch.fft.fftfreq(size[0], dtype=torch.float64)
    x = 2 * torch.fft.fftfreq(size[1], dtype=torch.float64)
    return ((y[:, None] - centre_y) / radius_y) ** 2 + ((x - centre_x) / radius_x) ** 2 <= 1 + 1e-9  # the rim is inside


def _blurred(mask: Tensor) -> Tensor:
    """By a 5 x 5 Gaussian of one bin, on the centred spectrum."""
    taps = torch.exp(-(torch.arange(-2.0, 3) ** 2) / 2)
    kernel = torch.outer(taps, taps) / taps.sum() ** 2
    return torch.fft.ifftshift(F.conv2d(torch.fft.fftshift(mask)[None], kernel[None, None], padding=2)[0])


def propagate(field: Tensor, transfer: Tensor) -> Tensor:
    """The definition, (..., *slm) to (..., *slm); `transfer.conj()` goes back. `Propagator` is the fast way."""
    rows, columns = field.shape[-2:]
    return torch.fft.ifft2(torch.fft.fft2(field, transfer.shape) * transfer)[..., :rows, :columns]


def centred(image: Tensor, size: tuple[int, ...]) -> Tensor:
    """Crop or zero-pad the last two axes to `size`. Padding and then cropping back gives the image again."""
    extra_rows = size[0] - image.shape[-2]  # negative to crop
    extra_columns = size[1] - image.shape[-1]
    top = int(extra_rows / 2)
    left = int(extra_columns / 2)
    return F.pad(image, (left, extra_columns - left, top, extra_rows - top))
