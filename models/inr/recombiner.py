"""RECOMBINER's two additions to COMBINER (He et al., arXiv 2309.17182). All images share their parameters.

    linear map    a layer's weights are base + A h, where h is coded. So the prior over weights has correlations
    encodings     a coded grid of latents is upsampled to a few channels a pixel, which join the Fourier features

Both are smaller than the paper's, so that they train on a CPU. decoder.py runs them on whole numbers.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.codec.latent.transform import dct
from models.inr.network import Architecture, PriorNet, Render, render
from models.muon import AdamAndMuon

CELL = 8  # pixels along a side that share a latent
LATENT_SPREAD = 0.3  # the prior's first deviation of a latent

Rounding = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Extended(Architecture):
    """COMBINER's network with either addition. The coded values are its weights, and then those of the encodings."""

    linear_map: bool
    encodings: int  # channels of a pixel; 0 for none
    latents: int  # channels of a cell
    tile: tuple[int, ...]

    @property
    def plain(self) -> Architecture:
        """The network without the additions."""
        return Architecture(self.frequencies, self.hidden, self.layers)

    @property
    def cells(self) -> tuple[int, int]:
        """The rows and columns of the grid of latents."""
        return self.tile[0] // CELL, self.tile[1] // CELL

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """As COMBINER's; with encodings, then layer 1's matrix for them, and the latents."""
        for_encodings = [(self.hidden, self.encodings), (self.latents, math.prod(self.cells))]
        return self.plain.shapes + (for_encodings if self.encodings else [])

    def features(self, side: int, device: torch.device | None = None) -> Tensor:
        """COMBINER's, and under them one-hot positions: so whoever picks some pixels picks their encodings too."""
        return torch.cat([super().features(side, device), torch.eye(side, device=device)])


def architecture_of(stored: Mapping[str, Any]) -> Architecture:
    """The inverse of `asdict`, for either class."""
    if "linear_map" not in stored:
        return Architecture(**stored)
    return Extended(**{**stored, "tile": tuple(stored["tile"])})


class Upsampler(nn.Module):
    """From latents (B, C, H/8, W/8) to encodings (B, E, H, W)."""

    def __init__(self, arch: Extended) -> None:
        super().__init__()
        width = arch.latents // 2
        # The prior's values are independent and neighbouring cells are not, so the grid is coded as its DCT at first.
        self.down, self.across = (nn.Parameter(dct(side).float()) for side in arch.cells)
        self.first = nn.Conv2d(arch.latents, 4 * width, 3, padding=1)
        self.inner = nn.Conv2d(width, 2 * width, 3, padding=1)
        self.outer = nn.Conv2d(2 * width, width, 1)
        self.last = nn.Conv2d(width, 16 * arch.encodings, 3, padding=1)

    def forward(self, latents: Tensor, rounded: Rounding) -> Tensor:
        x = rounded(rounded(self.down @ latents) @ self.across.T).contiguous(memory_format=torch.channels_last)
        x = F.pixel_shuffle(rounded(self.first(x)), 2)  # (B, width, H/4, W/4)
        x = rounded(x + self.outer(F.relu(rounded(self.inner(x)))))
        return F.pixel_shuffle(rounded(self.last(x)), 4)


class Additions(nn.Module):
    """A `Render` for an `Extended` network. Without encodings it hands the mapped weights to `plain_render`."""

    reach: Tensor

    def __init__(self, arch: Extended, plain_render: Render = render) -> None:
        super().__init__()
        self.arch = arch
        self.plain_render = plain_render
        self.sizes = [math.prod(shape) for shape in arch.shapes]
        self.base = nn.Parameter(torch.zeros(arch.weights))
        self.register_buffer("reach", torch.ones(arch.weights))  # the unit of each weight
        # A - I for each layer. Layer 1 has three pieces, and each later one has two.
        layers = [sum(self.sizes[:3]), *(sum(self.sizes[i : i + 2]) for i in range(3, len(arch.plain.shapes), 2))]
        self.maps = nn.ParameterList(torch.zeros(size, size) for size in layers if arch.linear_map)
        self.upsampler = Upsampler(arch) if arch.encodings else None

    def expand(self, h: Tensor, rounded: Rounding = lambda x: x) -> tuple[list[Tensor], Tensor | None]:
        """From coded values (B, n): the pieces of the network's weights, and the encodings (B, E, H, W)."""
        h = rounded(h)
        *by_layer, rest = h.split([*map(len, self.maps), h.shape[1] - sum(map(len, self.maps))], dim=1)
        mapped = [part + part @ matrix for part, matrix in zip(by_layer, self.maps, strict=True)]
        weights = rounded(self.base + self.reach * torch.cat([*mapped, rest], dim=1))
        pieces = weights.split(self.sizes, dim=1)
        matrices = [piece.unflatten(1, shape) for piece, shape in zip(pieces, self.arch.shapes, strict=True)]
        if self.upsampler is None:
            return matrices, None
        return matrices[:-1], self.upsampler(matrices[-1].unflatten(2, self.arch.cells), rounded)

    def forward(self, _arch: Architecture, h: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """Coded values (B, n), and the features of some rows and columns, to colours (B, 3, rows, columns)."""
        fourier = 2 * len(self.arch.frequencies)
        matrices, encodings = self.expand(h)
        if encodings is None:
            weights = torch.cat([matrix.flatten(1) for matrix in matrices], dim=1)
            return self.plain_render(self.arch.plain, weights, rows[:fourier], columns[:fourier])

        by_row, by_column, bias, *later, by_encoding = matrices
        with torch.autocast("cuda" if h.is_cuda else "cpu", enabled=False):  # phases need float32
            encodings = rows[fourier:].T @ (encodings.float() @ columns[fourier:])  # at the pixels asked for
            a = by_row @ rows[:fourier] + bias
            c = by_column @ columns[:fourier]
            x = torch.baddbmm((a[..., None] + c[:, :, None]).flatten(2), by_encoding, encodings.flatten(2))
            for matrix, bias in zip(later[::2], later[1::2], strict=True):
                x = torch.baddbmm(bias, matrix, x.sin())
        return x.unflatten(2, encodings.shape[2:])

    def kernels(self) -> list[nn.Parameter]:
        """The weights of its convolutions."""
        return [parameter for parameter in self.parameters() if parameter.dim() == 4]


def additions_of(arch: Extended, arrays: Mapping[str, np.ndarray], plain_render: Render = render) -> Additions:
    """The additions with this state, frozen."""
    with torch.random.fork_rng(devices=[]):  # its first weights are thrown away, and must not disturb a run
        additions = Additions(arch, plain_render)
    additions.load_state_dict({name: torch.from_numpy(x) for name, x in arrays.items()})
    return additions.requires_grad_(False)


class RecombinerNet(PriorNet):
    """The prior over the coded values h, with the additions that turn those into a picture."""

    def __init__(self, arch: Extended, w0: float, c: float, spread: float, render: Render = render) -> None:
        super().__init__(arch.plain, w0, c, spread, render)
        additions = Additions(arch, render)
        count = arch.plain.weights
        with torch.no_grad():
            # COMBINER's start moves into the base, and h counts from there in units of each layer's range.
            additions.base[:count] = self.centre
            additions.reach[:count] = self.log_scale.exp() / spread
            if arch.encodings:
                additions.base[count : count + arch.hidden * arch.encodings].uniform_(-1, 1)
        self.arch = arch
        self.render = additions
        self.centre = nn.Parameter(torch.zeros(arch.weights))
        self.log_scale = nn.Parameter(torch.full((arch.weights,), math.log(spread)))
        if arch.encodings:
            self.log_scale.data[-additions.sizes[-1] :] = math.log(LATENT_SPREAD)

    def make_optimizer(self, shared_lr: float, map_lr: float) -> tuple[AdamAndMuon, list[float]]:
        """Its first two groups are the centre and the log scale. Also returns the peak rates of the other groups."""
        assert isinstance(self.render, Additions)
        maps = list(self.render.maps)
        kernels = self.render.kernels()  # Muon trains them: momentum, orthogonalised
        others = [parameter for parameter in self.render.parameters() if parameter not in {*maps, *kernels}]
        optimizer = AdamAndMuon([[self.centre], [self.log_scale], others, maps], kernels)
        for group in optimizer.param_groups:
            group["eps"] = 1e-15
        return optimizer, [shared_lr, map_lr, 2 * shared_lr]
