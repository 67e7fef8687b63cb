"""The networks of the `carrier` model, which is Quintet's own and from no paper.

Double phase adds to the field u a checkerboard of i exp(i angle(u)) sqrt(1 - |u|^2), which is wild wherever u is dark.
This model starts from a constant checkerboard instead, so all that it has to learn is smooth. It is also told where
each pixel is, because how much light a pixel can send to the ROI depends on that.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.pixels import grid_coordinates
from models.holo.unet import conv, upconv

CARRIER = 0.7  # the checkerboard's amplitude at the start


class PlainUNet(nn.Module):
    """(B, inputs, H, W) to (B, outputs, H, W), 0 at the start. It has no norm, and never works at full resolution."""

    def __init__(self, inputs: int, outputs: int, width: int, depth: int) -> None:
        super().__init__()
        widths = [width * min(2**level, 4) for level in range(depth)]
        self.downs = nn.ModuleList(conv(upper, lower, 4, 2) for upper, lower in pairwise([inputs + 2, *widths]))
        self.ups = nn.ModuleList(upconv(lower, upper) for lower, upper in pairwise(reversed(widths)))
        self.head = conv(width, 4 * outputs)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        self.multiple = 2**depth

    def forward(self, x: Tensor) -> Tensor:
        where = grid_coordinates(*x.shape[-2:], device=x.device).expand(len(x), -1, -1, -1).movedim(-1, 1)
        x = torch.cat([x, where], dim=1).contiguous(memory_format=torch.channels_last)
        skips = []
        for layer in self.downs:
            x = F.silu(layer(x))
            skips.append(x)
        for layer, skip in zip(self.ups, reversed(skips[:-1]), strict=True):
            x = F.silu(layer(x)) + skip
        return F.pixel_shuffle(self.head(x), 2)
