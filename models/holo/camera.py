"""A model of the camera that looks at a bench: where the ROI lies in its frame, and what it makes of the light."""

import math
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.holo.propagator import smooth_size

DEGREE = 5  # of the mapping along each axis: enough for a perspective and two terms of radial distortion
HIGHER_TERM = 0.4  # how fast a term of the mapping beyond the cubic moves, against one of the degree below
BORDER = 4  # half pixels of the SLM, which the blur may reach across
FINEST_SAMPLING = 2.5  # camera pixels to a pixel of the SLM; a finer frame is binned first
CLIPPED = 0.995  # of a frame's highest value
TOE = 0.004  # of white. Added before the square root, which is infinitely steep at 0.


def legendre(x: Tensor, degree: int = DEGREE) -> Tensor:
    """(N,) in [-1, 1] to (N, degree + 1). Unlike powers these are orthogonal, so each can be fitted by itself."""
    terms = [torch.ones_like(x), x]
    for n in range(1, degree):
        terms.append(((2 * n + 1) * x * terms[n] - n * terms[n - 1]) / (n + 1))
    return torch.stack(terms, dim=1)


def centres(count: int, device: torch.device | str = "cpu") -> Tensor:
    """The middles of `count` cells that cover [-1, 1]."""
    return (2 * torch.arange(count, device=device) + 1) / count - 1


def surface(coefficients: Tensor, size: tuple[int, ...]) -> Tensor:
    """Polynomials (..., terms in y, terms in x) over a grid that covers the ROI: (..., *size)."""
    y, x = (legendre(centres(side, coefficients.device), coefficients.shape[-1] - 1) for side in size)
    return y @ coefficients @ x.T


def is_clipped(frames: Tensor) -> Tensor:
    """(..., H, W). A frame that is not clipped loses only its brightest pixel."""
    return frames >= CLIPPED * frames.amax((-2, -1), keepdim=True)


class Camera(nn.Module):
    """`mapping` (2, DEGREE + 1, DEGREE + 1) takes the ROI to rows and columns, where a frame's corner is (0, 0).

    `black` and `white` are first guesses at the counts for no light and for a pattern's brightest parts.
    """

    first_mapping: Tensor
    counts: Tensor

    def __init__(self, roi: tuple[int, ...], mapping: Tensor, black: float, white: float) -> None:
        super().__init__()
        self.roi = roi
        self.register_buffer("first_mapping", mapping.float().clone())
        self.register_buffer("counts", torch.tensor([black, white]))
        self.warp = nn.Parameter(torch.zeros(2, DEGREE + 1, DEGREE + 1))  # in pixels of the SLM
        self.blur = nn.Parameter(torch.zeros(2))  # its variance along each axis, in half pixels of the SLM
        self.vignette = nn.Parameter(torch.zeros(3, 3))  # the logarithm of its gain
        self.dark = nn.Parameter(torch.zeros(()))  # as a share of white
        self.log_gamma = nn.Parameter(torch.zeros(()))  # 0 for a linear camera

    @cached_property
    def magnification(self) -> float:
        """Its pixels to one of the SLM. It is kept, so that a step need not wait for the device."""
        half_sides = torch.stack([self.first_mapping[:, 1, 0], self.first_mapping[:, 0, 1]]).cpu()
        return float(4 * torch.linalg.det(half_sides).abs() / (self.roi[0] * self.roi[1])) ** 0.5

    def places(self, size: tuple[int, ...]) -> Tensor:
        """Where the cells of a grid over the ROI lie in the frame: (2, *size)."""
        # Real lenses have little of the higher terms, and free ones would let a corner wander off.
        degrees = torch.arange(DEGREE + 1, device=self.warp.device)
        freedom = HIGHER_TERM ** (degrees[:, None] + degrees - 3).clamp(min=0)
        return surface(self.first_mapping + self.magnification * freedom * self.warp, size)

    def rectified(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Counts (B, H, W) to linear light (B, *fine roi), with white near 1; and 1 where that is not clipped."""
        black, white = self.counts
        both = torch.stack([(frames - black) / (white - black), is_clipped(frames).float()], dim=1)
        binning = max(int(self.magnification / FINEST_SAMPLING + 0.5), 1)
        values, clipped = (F.avg_pool2d(both, binning) if binning > 1 else both).split(1, dim=1)

        rows, columns = self.places(tuple(2 * side for side in self.roi)) / binning
        grid = torch.stack([columns / values.shape[3], rows / values.shape[2]], dim=2) * 2 - 1
        grid = grid.expand(len(frames), -1, -1, -1)
        light = F.grid_sample(values, grid, "bicubic", "border", align_corners=False)[:, 0] - self.dark
        is_usable = F.grid_sample(1 - clipped, grid.detach(), align_corners=False)[:, 0] > 0.999  # 0 beyond the frame

        log_gain = (light.abs() + TOE).log() * (-self.log_gamma).expm1() + surface(self.vignette, light.shape[1:])
        return light * log_gain.exp(), is_usable.float()

    def blurred(self, intensity: Tensor) -> Tensor:
        """(B, *fine roi), through the lens and the pixels' own area."""
        _, rows, columns = intensity.shape
        size = smooth_size(rows + 2 * BORDER), smooth_size(columns + 2 * BORDER)
        padding = (BORDER, size[1] - columns - BORDER, BORDER, size[0] - rows - BORDER)
        spectrum = torch.fft.rfft2(F.pad(intensity, padding, "replicate"))

        # A Gaussian's transfer function, in a periodic form, so that it reaches only a few pixels.
        y = torch.fft.fftfreq(size[0], device=intensity.device)[:, None]
        x = torch.fft.rfftfreq(size[1], device=intensity.device)
        for variance, frequency in zip(self.blur, (y, x), strict=True):
            spectrum = spectrum * (variance * ((2 * math.pi * frequency).cos() - 1)).exp()
        return torch.fft.irfft2(spectrum, size)[:, BORDER : BORDER + rows, BORDER : BORDER + columns]


def exposed_like(reference: Tensor, pictures: Tensor, usable: Tensor) -> Tensor:
    """Each picture (B, H, W), with as much light as its `reference` has. So a laser may drift."""
    total = (reference * usable).sum((1, 2), keepdim=True)
    return pictures * (total / (pictures * usable).sum((1, 2), keepdim=True).clamp(min=1e-12))


def as_amplitude(light: Tensor) -> Tensor:
    """In this, shot noise is about equally strong everywhere. Read noise may make `light` negative."""
    return (light + TOE).clamp(min=TOE / 4).sqrt()
