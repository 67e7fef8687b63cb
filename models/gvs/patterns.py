"""Patterns that streets are full of, in metres: rows of windows, paving, and noise for leaves.

They are fixed, and a `Painter` learns only where on its class each one shows. Each has a mean of 0, and fades to that
where it gets finer than the pixels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

STOREY = 3.0  # metres; a bay of windows is as wide
PANE = 1.5
FRAME = 0.1
SILL = 1.0
SLAB = 1.2
JOINT = 0.05
GRAINS = (0.2, 0.7)  # of the noise
LIT = (1.3, 1.05, 0.4)  # what a pane adds to its wall at night
NIGHT = -0.6  # the mean of a palette, from -1 to 1, below which panes are lit


def patterns_at(x: Tensor, height: Tensor, z: Tensor, normal: Tensor) -> Tensor:
    """Panes, frames, joints and leaves (B, 4, H, W), from each pixel's place (B, H, W) and normal (B, 3, H, W)."""
    # A wall that faces the camera runs along x, and one beside the road along z.
    faces_camera = torch.sigmoid(20 * (normal[:, 2].abs() - 0.7 * normal[:, 0].abs()))

    def squares(side: float) -> Tensor:
        along = stripes(z, STOREY, side).lerp(stripes(x, STOREY, side), faces_camera)
        return along * stripes(height - SILL - PANE / 2, STOREY, side) - (side / STOREY) ** 2

    panes = squares(PANE)
    frames = squares(PANE + 2 * FRAME) - panes
    joints = stripes(x, SLAB, JOINT) + stripes(z, SLAB, JOINT) - 2 * JOINT / SLAB
    fine, coarse = (_noise((x.abs() + z) / grain, height / grain) for grain in GRAINS)
    return torch.stack([panes, frames, joints, fine + coarse], dim=1)


def texture(patterns: Tensor, shown: Tensor, colours: Tensor, palette: Tensor) -> Tensor:
    """What the patterns add to the `colours` (B, 3, H, W), which are in [-1, 1] as the `palette` (B, 3 C) is.

    `shown` (B, 3, H, W) is from 0 to 1, for windows, paving and leaves.
    """
    panes, frames, joints, leaves = patterns.split(1, dim=1)
    on_walls, on_paving, on_plants = shown.split(1, dim=1)
    is_night = torch.sigmoid(30 * (NIGHT - palette.mean(1)))[:, None, None, None]

    by_day = (1 - is_night) * on_walls * (0.5 * frames - 0.7 * panes)
    brightening = by_day - 0.18 * on_paving * joints + 0.3 * on_plants * leaves  # as a share of the light there
    lit_panes = is_night * on_walls * panes
    return (colours + 1) * brightening + torch.cat([channel * lit_panes for channel in LIT], dim=1)


def stripes(metres: Tensor, period: float, width: float) -> Tensor:
    """(B, H, W): the share of each pixel that is covered by stripes this wide, one of them centred on 0."""
    duty = width / period
    turns = metres / period + duty / 2
    footprint = _footprint(turns).clamp(min=1e-3)

    def covered_up_to(turns: Tensor) -> Tensor:
        return turns.floor() * duty + (turns % 1).clamp(max=duty)

    turns = turns % 1  # small numbers keep their precision
    return (covered_up_to(turns + footprint / 2) - covered_up_to(turns - footprint / 2)) / footprint


def _footprint(values: Tensor) -> Tensor:
    """How much they change across one pixel."""
    down, across = torch.gradient(values, dim=(1, 2))
    return torch.hypot(down, across)


def _noise(u: Tensor, v: Tensor) -> Tensor:
    """(B, H, W): random values at whole (u, v), and a blend between those."""
    index = torch.arange(64 * 64, device=u.device)
    scrambled = (index * index * 40_503 + 9_973 * index) % 65_521  # the same on every device
    tile = (scrambled / 65_521 - 0.5).view(1, 1, 64, 64).expand(len(u), -1, -1, -1)
    noise = F.grid_sample(tile, torch.stack([u, v], dim=-1) / 32, padding_mode="reflection", align_corners=False)
    return noise[:, 0] / _footprint(u).clamp(min=1)
