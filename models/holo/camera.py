"""A model of the camera that looks at a bench: where the ROI lies in its frame, and what it makes of the light."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.holo.bench import with_unit_sum

DEGREE = 5  # of the mapping along each axis: enough for a perspective and two terms of radial distortion
BLUR_TAPS = 7  # along each axis, half a pixel of the SLM apart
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
        self.blur = nn.Parameter(torch.zeros(2, BLUR_TAPS // 2))  # one side's taps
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
        return surface(self.first_mapping + self.magnification * self.warp, size)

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

        light = light * (light.abs() + TOE).pow((-self.log_gamma).exp() - 1)
        return light * surface(self.vignette, light.shape[1:]).exp(), is_usable.float()

    def blurred(self, intensity: Tensor) -> Tensor:
        """(B, *fine roi), through the lens and the pixels' own area."""
        y, x = with_unit_sum(torch.cat([self.blur.flip(1), torch.zeros_like(self.blur[:, :1]), self.blur], dim=1))
        for axis, taps in ((1, y), (2, x)):
            border = BLUR_TAPS // 2
            padded = F.pad(intensity, (0, 0, border, border) if axis == 1 else (border, border, 0, 0), "replicate")
            length = intensity.shape[axis]
            intensity = torch.zeros_like(intensity)
            for index, tap in enumerate(taps):
                intensity = intensity.addcmul(tap, padded.narrow(axis, index, length))
        return intensity


def exposed_like(reference: Tensor, pictures: Tensor, usable: Tensor) -> Tensor:
    """Each picture (B, H, W), with as much light as its `reference` has. So a laser may drift."""
    total = (reference * usable).sum((1, 2), keepdim=True)
    return pictures * (total / (pictures * usable).sum((1, 2), keepdim=True).clamp(min=1e-12))


def as_amplitude(light: Tensor) -> Tensor:
    """In this, shot noise is about equally strong everywhere. Read noise may make `light` negative."""
    return (light + TOE).clamp(min=TOE / 4).sqrt()
