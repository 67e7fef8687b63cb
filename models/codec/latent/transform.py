"""A learned orthogonal transform whose basis functions overlap, so that blocks leave no borders.

An image (B, 3, H, W) becomes (B, 192, H/8, W/8): a channel for each colour and each of 8 x 8 bands. The three planes of
block means are transformed again, 4 x 4 and in place. That leaves the mean of every 32 x 32 patch at `MEANS`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.pixels import ceil_div

BLOCK = 8  # pixels along a side
PATCH = 32
BANDS = 3 * BLOCK**2
LOWEST = (slice(None), slice(None, None, BLOCK**2))  # the channels of the block means
MEANS = (*LOWEST, slice(None, None, PATCH // BLOCK), slice(None, None, PATCH // BLOCK))
DENSE_SIDE = 128  # up to here one matrix for a whole side is faster than the stages


def dct(size: int) -> Tensor:
    """Orthonormal, float64; a column for each frequency."""
    position = torch.arange(size, dtype=torch.float64)[:, None] + 0.5
    frequency = torch.arange(size)
    norm = (torch.where(frequency == 0, 1, 2).double() / size).sqrt()
    return (math.pi / size * position * frequency).cos() * norm


def rotation(free: Tensor) -> Tensor:
    """Cayley's map from any square matrices to orthogonal ones; 0 gives the identity."""
    skew = free - free.mT
    identity = torch.eye(free.shape[-1], device=free.device)
    return torch.linalg.solve_ex(identity + skew, identity - skew).result


def in_blocks(x: Tensor, matrix: Tensor, across_borders: bool) -> Tensor:
    """Multiply each block of the last axis by `matrix`, or each run from the middle of a block to that of the next."""
    size = len(matrix)
    if not across_borders:
        return (x.unflatten(-1, (-1, size)) @ matrix).flatten(-2)
    first, inner, last = x.split([size // 2, x.shape[-1] - size, size // 2], dim=-1)
    return torch.cat([first, in_blocks(inner, matrix, False), last], dim=-1)


def lapped(x: Tensor, stages: Tensor, inverse: bool = False) -> Tensor:
    """Along both axes. `stages` (S, n, n) act across the borders and inside the blocks by turns, the last inside."""
    steps = [(matrix, (len(stages) - number) % 2 == 0) for number, matrix in enumerate(stages)]
    steps = [(matrix.T, across) for matrix, across in reversed(steps)] if inverse else steps

    def along_rows(x: Tensor) -> Tensor:
        for matrix, across_borders in steps:
            x = in_blocks(x, matrix, across_borders)
        return x

    if x.shape[-2] == x.shape[-1] <= DENSE_SIDE:
        whole = along_rows(torch.eye(x.shape[-1], device=x.device))
        return whole.T @ (x @ whole)
    return along_rows(along_rows(x).mT.contiguous()).mT  # strided rows would take a slow batched product


class Stages(nn.Module):
    """Each leaves a constant alone and the last ends in a DCT, so that a flat area has no coefficient but its mean."""

    basis: Tensor

    def __init__(self, size: int, count: int) -> None:
        super().__init__()
        self.free = nn.Parameter(torch.zeros(count, size - 1, size - 1))
        self.register_buffer("basis", dct(size).float(), persistent=False)

    def forward(self) -> Tensor:
        turned = self.basis @ rotation(F.pad(self.free, (1, 0, 1, 0)))
        return torch.cat([turned[:-1] @ self.basis.T, turned[-1:]])


class Transform(nn.Module):
    """The transform's parameters: a rotation of the colours, and the stages at each of its two scales."""

    opponents: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.colour = nn.Parameter(torch.zeros(3, 3))
        self.fine = Stages(BLOCK, 4)
        self.coarse = Stages(PATCH // BLOCK, 2)
        self.register_buffer("opponents", dct(3).float(), persistent=False)  # brightness, red - blue, and the rest

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """The matrices that `analyse` and `synthesise` take."""
        return self.opponents @ rotation(self.colour), self.fine(), self.coarse()


def analyse(x: Tensor, colour: Tensor, fine: Tensor, coarse: Tensor) -> Tensor:
    """Images (B, 3, H, W) to coefficients (B, 192, H/8, W/8)."""
    planes = (colour.T @ x.flatten(2)).view_as(x)
    t = F.pixel_unshuffle(lapped(planes, fine), BLOCK)
    return with_lowest(t, lapped(t[LOWEST], coarse))


def synthesise(t: Tensor, colour: Tensor, fine: Tensor, coarse: Tensor) -> Tensor:
    """The inverse of `analyse`."""
    t = with_lowest(t, lapped(t[LOWEST], coarse, inverse=True))
    x = lapped(F.pixel_shuffle(t, BLOCK), fine, inverse=True)
    return (colour @ x.flatten(2)).view(x.shape)


def with_lowest(t: Tensor, planes: Tensor) -> Tensor:
    """A copy of the coefficients, with these three planes as the block means."""
    return t.slice_scatter(planes, dim=1, step=BLOCK**2)


def across_patches(t: Tensor, inverse: bool = False) -> Tensor:
    """A DCT of all the patches' means, in place of them, so that no mean repeats what its neighbours say."""
    down, across = (dct(side).to(t) for side in t[MEANS].shape[2:])
    result = t.clone()
    result[MEANS] = down @ t[MEANS] @ across.T if inverse else down.T @ t[MEANS] @ across
    return result


def is_detail(t: Tensor) -> Tensor:
    """(1, 192, h, w): 0 at the patches' means, else 1."""
    mask = torch.ones_like(t[:1])
    mask[MEANS] = 0
    return mask


def centred(x: Tensor) -> Tensor:
    """Pictures (..., H, W), less the mean of each channel."""
    return x - x.mean((-2, -1), keepdim=True)


@torch.no_grad()
def gains_at(tiles: Tensor, bpp: float, each: bool) -> Tensor:
    """(N,): roughly the gain at which uint8 tiles cost `bpp`, each or on average. It takes a DCT, and no network."""
    stride = ceil_div(tiles[:, 0].numel(), 2**21)  # two megapixels are enough for an average
    groups = tiles.split(256) if each else [tiles[::stride]]
    matrices = Transform()()
    gains = []
    for some in groups:
        power = analyse(centred(some / 255), *matrices).square().view(len(some) if each else 1, -1)
        gain = torch.full((len(power), 1), 0.05)
        for _ in range(6):
            cost = 3 * (power / gain**2).log1p().mean(1, keepdim=True) / math.log(4)  # bits per pixel
            gain = (gain * (cost / bpp).clamp(0.2, 5) ** 0.8).clamp(0.004, 1)
        gains.append(gain[:, 0])
    return torch.cat(gains).expand(len(tiles))
