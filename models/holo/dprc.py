"""The generation half of DPRC, as github.com/VML-lambda/FlexMU has it: (amplitude, phase) through a small latent."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.batch_norm import SyncedBatchNorm
from models.holo.unet import activated, conv, down, upconv

LATENT = 8


class ChannelNorm(nn.LayerNorm):
    """Over the channels of each pixel."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class Residual(nn.Module):
    """x plus two convolutions of x, each followed by a `norm`."""

    def __init__(self, width: int, norm: type[ChannelNorm | SyncedBatchNorm]) -> None:
        super().__init__()
        bias = norm is ChannelNorm  # a batch norm would cancel it
        first = conv(width, width, bias=bias, reflect=True)
        second = conv(width, width, bias=bias, reflect=True)
        self.branch = nn.Sequential(first, norm(width), nn.ReLU(), second, norm(width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class DPRC(nn.Module):
    """(B, 2, H, W) to (B, 1, H, W)."""

    multiple = 8

    def __init__(self, width: int) -> None:
        super().__init__()
        half = width // 2
        quarter = width // 4
        self.fine = nn.Sequential(
            down(2, half, norm=True, reflect=True),
            down(half, width, norm=True, reflect=True),
            Residual(width, ChannelNorm),
        )
        self.medium = nn.Conv2d(2, width, 4, stride=4, bias=False)  # a batch norm follows, so a bias would do nothing
        self.coarse = nn.Conv2d(2, width, 8, stride=8, bias=False)
        self.encode = nn.Sequential(
            activated(conv(3 * width, width, bias=False, reflect=True), 0.2),
            Residual(width, ChannelNorm),
            conv(width, LATENT, bias=False, reflect=True),
        )
        self.widen = nn.Sequential(
            SyncedBatchNorm(LATENT), conv(LATENT, width, bias=False, reflect=True), SyncedBatchNorm(width)
        )
        self.blocks = nn.Sequential(*(Residual(width, SyncedBatchNorm) for _ in range(4)))
        self.decode = nn.Sequential(
            activated(upconv(width, half, 3, bias=False), 0),
            activated(upconv(half, quarter, 3, bias=False), 0),
            conv(quarter, 1, 7, reflect=True),
        )

    def forward(self, x: Tensor) -> Tensor:
        coarse = F.interpolate(self.coarse(x), scale_factor=2, mode="bilinear")
        latent = self.encode(torch.cat([self.fine(x), self.medium(x), coarse], dim=1))  # (B, LATENT, H/4, W/4)
        h = self.widen(latent)  # (B, width, H/4, W/4)
        return self.decode(h + self.blocks(h))
