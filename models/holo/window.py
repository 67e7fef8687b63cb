"""A cheap search for the phase that a picture should have, so that the SLM can form its finest detail.

A point y of the ROI gets light only from the SLM's points x, so only at the frequencies (y - x) / W of Nyquist, where W
is the walk-off. At 1080p that window is under half of the band, and finer detail is lost. But an amplitude has twice
the bandwidth of its field, so a well-chosen phase brings some back. In the Fresnel approximation, dividing by a chirp
moves every point's window to the same place. Then a small FFT and a crop stand in for a propagation there and back, at
an eighth of its cost.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fft import fft, ifft

from models.holo.descent import seen_amplitude
from models.holo.optics import Optics
from models.holo.propagator import smooth_size, unit_field

RATE = 1.3
MOMENTUM = 0.9
# The start is a weak lens, which gathers this share of the light that would pass beside the ROI. More would starve
# the ROI's corners of directions, above all along the SLM's longer side.
GATHERED = (0.6, 0.25)
FILTER_SIDE = 0.9  # of a round Fourier filter's radius: the square that stands in for it
STEEPEST_LENS = 0.1  # of Nyquist, so that it passes any Fourier filter


@torch.no_grad()
def field_for(target: Tensor, optics: Optics, steps: int) -> Tensor:
    """A complex field (..., *roi) with the amplitude `target`, most of which the SLM can form."""
    y, x = (_Axis(optics, axis, target.device) for axis in (0, 1))
    target = target.mT  # y goes first, along memory: its window is the narrower, so x has less to do
    lens = unit_field(x.lens)[:, None] * unit_field(y.lens)
    chirp = unit_field(x.chirp)[:, None] * unit_field(y.chirp)

    # Fields stay padded along y, and `inside` marks the ROI. That saves two copies in each step.
    padding = (0, y.length - y.size)
    padded_target = F.pad(target, padding).contiguous()
    inside = F.pad(target.new_ones(y.size), padding)
    half_done = torch.zeros_like(padded_target, dtype=torch.complex64)

    def to_window(field: Tensor) -> Tensor:
        return fft(fft(field)[..., : y.kept].mT, x.length)[..., : x.kept]

    def from_window(spectrum: Tensor) -> Tensor:
        half_done[..., : y.kept] = ifft(spectrum, x.length)[..., : x.size].mT
        return ifft(half_done)

    # Gerchberg-Saxton between the amplitude and the window, with Nesterov's momentum.
    spectrum = previous = to_window(F.pad(target * lens * chirp.conj(), padding))
    for _ in range(steps):
        ahead = torch.lerp(previous, spectrum, 1 + MOMENTUM)
        field = from_window(ahead)
        gain = (padded_target / seen_amplitude(field, field.shape)).sub_(inside)
        previous = spectrum
        spectrum = ahead.add_(to_window(field.mul_(gain)), alpha=RATE)

    field = from_window(spectrum)[..., : y.size]
    return (field * (target / seen_amplitude(field, field.shape)) * chirp).mT.contiguous()


class _Axis:
    """The FFT's length along one axis, how many of its bins lie in the window, and two phases along the ROI."""

    def __init__(self, optics: Optics, axis: int, device: torch.device) -> None:
        side = optics.slm[axis]
        self.size = optics.roi[axis]
        self.length = smooth_size(self.size + 8 + self.size // 64)  # with room, so that the two ends do not mix
        walk_off = max(optics.walk_off[axis], 1.0)
        window = side / (2 * walk_off)  # its half width, as a share of Nyquist
        filtered = FILTER_SIDE * optics.aperture[axis] if optics.aperture else math.inf
        self.kept = max(round(self.length * min(window, filtered, 1)), 1)

        # In float64 on the CPU: a chirp reaches thousands of radians.
        places = torch.arange(self.size, dtype=torch.float64) - (self.size - 1) / 2
        curve = math.copysign(math.pi / 2, optics.distance) * places**2
        tilt = -math.pi * (self.kept - 1) / self.length * places  # makes the window start at bin 0
        moving = curve / walk_off if window < filtered else 0  # a Fourier filter is the same window for every point
        self.chirp = ((moving + tilt) % (2 * math.pi)).float().to(device)

        gathered = GATHERED[side > min(optics.slm)] * (side - self.size) / 2  # pixels of the SLM's margin
        steepest = min(gathered / walk_off, STEEPEST_LENS)
        self.lens = (-curve * steepest / (self.size / 2)).float().to(device)
