"""COMBINER's network, from a pixel's position to its colour, for a whole batch of images with their own weights.

Any signal on a grid is an image to it: the last axis gives the columns, and all the others together the rows. So a
sound is one row, and a volume is its slices one under another.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOST_PIXELS = 2**19  # of one network in one step, which bounds the time and memory of a step on a huge image


@dataclass(frozen=True)
class Architecture:
    """Fourier features, then `layers` affine layers with sines between. SIREN's factor w0 is inside the weights."""

    frequencies: tuple[float, ...]
    hidden: int
    layers: int
    _: KW_ONLY
    axes: int = 2
    channels: int = 3
    for_signals: bool = False  # sounds or arrays, which are decoded to 16 bits

    def settings(self) -> dict[str, Any]:
        """What a file stores of it."""
        implied = () if self.for_signals else ("axes", "channels", "for_signals")
        return {name: value for name, value in asdict(self).items() if name not in implied}

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Of the pieces of a weight vector: layer 1's matrices for the row and the column, and its bias; and so on."""
        features = 2 * len(self.frequencies)  # of one axis
        shapes = [(self.hidden, (self.axes - 1) * features), (self.hidden, features), (self.hidden, 1)]
        for inputs, outputs in pairwise([self.hidden] * (self.layers - 1) + [self.channels]):
            shapes += [(outputs, inputs), (outputs, 1)]
        return shapes

    @property
    def weights(self) -> int:
        """The length of a weight vector."""
        return sum(map(math.prod, self.shapes))

    def features(self, side: int, device: torch.device | None = None) -> Tensor:
        """(2 F, side): cos(pi f x) for each frequency, then the sines, at the pixel centres x of one axis."""
        centres = (2 * torch.arange(side, dtype=torch.float64) + 1) / side - 1  # float32 would blur f = 1024
        angles = math.pi * torch.tensor(self.frequencies, dtype=torch.float64)[:, None] * centres
        return torch.cat([angles.cos(), angles.sin()]).float().to(device)

    def grid_features(self, size: Sequence[int], device: torch.device | None = None) -> tuple[Tensor, Tensor]:
        """Those of the rows (*, all rows), and of the columns (*, size[-1])."""
        *leading, width = size
        places = places_of_rows(leading, np.arange(math.prod(leading)))
        by_axis = [self.features(side, device)[:, place] for side, place in zip(leading, places, strict=True)]
        return torch.cat([torch.zeros(0, math.prod(leading), device=device), *by_axis]), self.features(width, device)


def places_of_rows(leading: Sequence[int], rows: np.ndarray) -> tuple[np.ndarray, ...]:
    """Where these rows lie along each of the axes before the last."""
    return np.unravel_index(rows, leading) if leading else ()


def as_images(signals: Tensor) -> Tensor:
    """(B, C, *size) to (B, C, rows, columns)."""
    return signals.reshape(*signals.shape[:2], math.prod(signals.shape[2:-1]), signals.shape[-1])


def geometric(lowest: float, highest: float, count: int) -> tuple[float, ...]:
    """A geometric series, rounded so that it is the same numbers on every machine."""
    return tuple(float(f"{lowest * (highest / lowest) ** (i / max(count - 1, 1)):.6g}") for i in range(count))


Render = Callable[[Architecture, Tensor, Tensor, Tensor], Tensor]  # as `render`


def by_rows(device: torch.device, pixels: int) -> bool:
    """Whether to multiply row by row. cuBLAS does not split a weight gradient's sum, and would leave a GPU idle."""
    return device.type == "cuda" and pixels > 64**2


def pointwise(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for many rows of few numbers. As a 1 x 1 convolution it is up to twice as fast on a CPU."""
    if x.is_cuda or len(matrix) < 16:
        return F.linear(x, matrix, bias)
    return F.conv2d(x.contiguous()[None, None].movedim(3, 1), matrix[..., None, None], bias).movedim(1, 3)[0, 0]


def render(arch: Architecture, weights: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Weights (B, n) and the features of h rows and w columns to colours (B, channels, h, w).

    Layer 1 is a(row) + c(column), so it costs h + w products, not h w.
    """
    pieces = weights.split([math.prod(shape) for shape in arch.shapes], dim=1)
    matrices = [piece.unflatten(1, shape) for piece, shape in zip(pieces, arch.shapes, strict=True)]
    by_row, by_column, bias, *later = matrices
    with torch.autocast("cuda" if weights.is_cuda else "cpu", enabled=False):  # phases need float32
        a = (by_row.flatten(0, 1) @ rows).unflatten(0, bias.shape[:2]) + bias  # (B, hidden, h)
        c = (by_column.flatten(0, 1) @ columns).unflatten(0, bias.shape[:2])  # (B, hidden, w)

    # The same network four ways, each the fastest for its case. The last is the plain one.
    if arch.layers == 2:  # sin(a + c) = sin a cos c + cos a sin c, so no sine is taken per pixel either
        left = _SinCos.apply(a.mT.contiguous())[:, None] * later[0].repeat(1, 1, 2)[:, :, None]  # (B, C, h, 2 hidden)
        right = _SinCos.apply((math.pi / 2 - c).mT.contiguous())  # (B, w, 2 hidden): cos c, sin c
        x = torch.bmm(left.flatten(1, 2), right.mT).view(len(a), arch.channels, -1) + later[1]
    elif len(a) == 1:  # a large image
        x = (a[0].T.contiguous()[:, None] + c[0].T.contiguous()).flatten(0, 1)  # (h w, hidden)
        for matrix, bias in zip(later[::2], later[1::2], strict=True):
            x = pointwise(x.sin(), matrix[0], bias.flatten())
        x = x.T[None]
    elif by_rows(a.device, a.shape[2] * c.shape[2]):
        x = a.mT[..., None] + c[:, None]  # (B, h, hidden, w): so each row is a product of its own
        for matrix, bias in zip(later[::2], later[1::2], strict=True):
            x = matrix[:, None] @ x.sin()
            x = x + bias[:, None].to(x.dtype)
        x = x.transpose(1, 2).flatten(2)
    else:
        x = (a[..., None] + c[:, :, None]).flatten(2)  # (B, hidden, h w)
        for matrix, bias in zip(later[::2], later[1::2], strict=True):
            x = torch.baddbmm(bias, matrix, x.sin())
    return x.float().unflatten(2, (a.shape[2], c.shape[2]))


class _SinCos(torch.autograd.Function):
    """[sin x, cos x] along the last axis. Each is the other's derivative, so the backward takes no more of them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        both = torch.cat([x.sin(), x.cos()], dim=-1)
        ctx.save_for_backward(both)
        return both

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        sin, cos = ctx.saved_tensors[0].chunk(2, -1)
        by_sin, by_cos = gradient.chunk(2, -1)
        return torch.addcmul(by_sin * cos, by_cos, sin, value=-1)


def sample_grid(size: tuple[int, ...], share: float, rng: torch.Generator) -> tuple[Tensor, ...] | None:
    """Random rows and columns that cross in about `share` of the pixels; None for all of them."""
    kept = math.sqrt(min(share, MOST_PIXELS / math.prod(size)))
    return None if kept == 1 else tuple(torch.randperm(side, generator=rng)[: math.ceil(side * kept)] for side in size)


def on_grid(grid: tuple[Tensor, ...] | None, pixels: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, ...]:
    """The pixels (..., H, W), and the features of the rows and of the columns, that a `sample_grid` keeps."""
    if grid is None:
        return pixels, rows, columns
    some_rows, some_columns = (numbers.to(pixels.device, non_blocking=True) for numbers in grid)
    return pixels[..., some_rows[:, None], some_columns], rows[:, some_rows], columns[:, some_columns]


class PriorNet(nn.Module):
    """The prior N(centre, scale^2), as a map from whitened weights u ~ N(0, I) to the picture that they draw."""

    def __init__(self, arch: Architecture, w0: float, c: float, spread: float, render: Render = render) -> None:
        super().__init__()
        self.arch = arch
        self.render = render

        # SIREN's ranges (arXiv 2006.09661), times w0 wherever a sine follows.
        first = w0 / (2 * arch.axes * len(arch.frequencies))
        later = math.sqrt(c / arch.hidden)
        ranges = [first] * 3 + [later] * 2 * (arch.layers - 2) + [later / w0] * 2  # for each of arch.shapes
        reach = torch.cat([torch.full((math.prod(shape),), r) for shape, r in zip(arch.shapes, ranges, strict=True)])
        self.centre = nn.Parameter(reach * (2 * torch.rand(arch.weights) - 1))
        self.log_scale = nn.Parameter((reach * spread).log())
        self.centre.data[-arch.channels :] = 0.5 if arch.for_signals else 0.47  # silence, or a photo's mean grey

    def forward(self, u: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        return self.render(self.arch, torch.addcmul(self.centre, self.log_scale.exp(), u), rows, columns)
