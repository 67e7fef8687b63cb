"""The latent model's training batches: tiles, varied at random, each with a gain and the noise of its samples."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from common.loader import Batch, Draw
from common.pixels import ceil_div
from common.seeding import generator, randn
from models.codec.latent.network import noise_size
from models.codec.latent.transform import Transform, analyse

SHIFT = 2  # most pixels by which a tile is moved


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


@dataclass(frozen=True)
class Crops:
    """Call it with a `Draw` for a training batch."""

    tiles: Tensor  # uint8 (N, 3, H, W)
    gains: Tensor  # (N,)
    spread: float  # a sample's gain is its tile's, times or over at most this
    from_photos: bool  # a part of a photo is as good any way up and in other colours; a whole small image is not
    recolour: float = 1  # how often and how far those colours change, from 0 to 1
    noise_size: Callable[[int, int], int] = noise_size  # how many normal numbers the network takes

    @classmethod
    def of(cls, tiles: Tensor, bpp: float, spread: float, from_photos: bool) -> Self:
        """Crops whose gains lie round the one at which the tiles cost `bpp`."""
        return cls(tiles, gains_at(tiles, bpp, each=not from_photos), spread, from_photos)

    def __call__(self, draw: Draw) -> Batch:
        """The images (B, 3, H, W), centred and over their gains; the gains (B,); and the network's noise."""
        tiles = F.pad(self.tiles[draw.items] / 255, (SHIFT,) * 4, mode="reflect")
        x = torch.stack([self._varied(tile, rng) for tile, rng in zip(tiles, draw.rngs, strict=True)])
        return self._batch(x, self.gains[draw.items], draw.rngs)

    def unvaried(self, numbers: range) -> Batch:
        """For validation: the same on every call."""
        rngs = [generator("validation", number) for number in numbers]
        return self._batch(self.tiles[list(numbers)] / 255, self.gains[list(numbers)], rngs)

    def _batch(self, x: Tensor, gains: Tensor, rngs: list[Generator]) -> Batch:
        gains = gains * self.spread ** torch.stack([2 * torch.rand((), generator=rng) - 1 for rng in rngs])
        return centred(x) / gains.view(-1, 1, 1, 1), gains, randn(rngs, self.noise_size(*x.shape[2:]))

    def _varied(self, tile: Tensor, rng: Generator) -> Tensor:
        u_top, u_left, u_mirror, u_upend, u_transpose, u_colours, u_saturation = torch.rand(7, generator=rng).tolist()
        rows, columns = self.tiles.shape[2:]
        top = int(u_top * (2 * SHIFT + 1))
        left = int(u_left * (2 * SHIFT + 1))
        x = tile[:, top : top + rows, left : left + columns].contiguous()
        if u_mirror < 0.5:
            x = x.flip(2)
        if u_upend < (0.5 if self.from_photos else 0.25):
            x = x.flip(1)
        if not self.from_photos:
            return x

        if u_transpose < 0.5 and rows == columns:
            x = x.mT
        if u_colours < 0.3 * self.recolour:
            x = x[torch.randperm(3, generator=rng)]
        elif u_colours > 1 - 0.5 * self.recolour:
            x = x.flip(0)  # swaps red and blue
        return torch.lerp(x.mean(0), x, 2.4 ** (self.recolour * (2 * u_saturation - 1)))
