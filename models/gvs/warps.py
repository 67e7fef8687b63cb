"""Where a target camera's pixels fall on the planes of a source camera.

x is right, y down and z forward; X_target = R X_source + t; pixel centres are at i + 0.5. A camera is
(fx / W, fy / H, cx / W, cy / H), so it holds at any size. Plane d faces the source camera at inverse depth rho_d. With

    o = -R^T t,    v = R^T K^-1 (x, y, 1),    u = v_xy / v_z

the target pixel (x, y) sees it at f (u + rho_d (o_xy - o_z u)) + c. That is affine in rho, so no homography is needed.
Planes are laid out as (B, D, H, channels, W), and their border pixels continue outside.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.pixels import grid_coordinates


def pixel_rays(camera: Tensor, size: tuple[int, ...]) -> Tensor:
    """(B, 2, H, W): x / z and y / z of what each pixel of these cameras (B, 4) sees."""
    pixels = (grid_coordinates(*size, device=camera.device).flip(-1) + 1) / 2  # (H, W, 2), from 0 to 1
    return ((pixels - camera[:, None, None, 2:]) / camera[:, None, None, :2]).permute(0, 3, 1, 2)


class Shift:
    """A camera that moves without turning, as in every training pair. Each plane then only scales and shifts.

    So a warp is two matrix products, which are fast, and repeatable on CUDA where grid_sample's backward is not.
    """

    padding = "border"

    def __init__(self, camera: Tensor, t: Tensor, rho: Tensor, size: tuple[int, ...]) -> None:
        def places(axis: int, side: int) -> Tensor:
            """(B, D, side): along one axis, the index of the source pixel."""
            focal = side * camera[:, axis, None]
            centre = side * camera[:, 2 + axis, None]
            pixels = torch.arange(side, device=t.device)
            return pixels + rho[:, None] * ((pixels + 0.5 - centre) * t[:, 2:] - focal * t[:, axis, None])[:, None]

        self.rows = places(1, size[0])
        self.columns = places(0, size[1])
        ahead = (1 + rho * t[:, 2:])[..., None, None]  # a plane's depth in the target, over that in the source
        self.in_front = ahead > 0  # (B, D, 1, 1)
        self.inverse_depth = rho[:, None, None] / ahead.clamp(min=1e-6)

    def inside(self) -> Tensor:
        """(B, D, H, W): whether the source camera saw that point."""
        rows, columns = ((x >= -0.5) & (x <= x.shape[2] - 0.5) for x in (self.rows, self.columns))
        return rows[..., None] & columns[:, :, None]

    def sources(self, batch: Tensor, plane: Tensor, row: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
        """For N target pixels, each on one plane: the source's row and column, two (N,)."""
        return self.rows[batch, plane, row], self.columns[batch, plane, column]

    def __call__(self, planes: Tensor, part: slice | None = None) -> Tensor:
        """`planes` are that part of the D, or all."""
        part = slice(None) if part is None else part  # torch 2.11 cannot compile a slice as a default
        rows = self.rows[:, part]
        height = planes.shape[2]
        width = planes.shape[4]
        if planes.is_cpu:  # a GPU has products to spare; here it pays to pick the two rows that count
            picked, weights = (values.mT.reshape(-1, height, 2) for values in _two_taps(rows))
            picked = (picked + height * torch.arange(len(picked))[:, None, None]).flatten(0, 1)
            table = planes.reshape(len(picked), -1)
            moved = F.embedding_bag(picked, table, per_sample_weights=weights.flatten(0, 1), mode="sum")
        else:
            moved = _interpolation(rows.flatten(0, 1)) @ planes.flatten(0, 1).flatten(2)
        columns = _interpolation(self.columns[:, part].flatten(0, 1))
        return (moved.view(len(columns), -1, width) @ columns.mT).view(planes.shape)

    def taps(self) -> tuple[Tensor, Tensor]:
        """The four source pixels of each target pixel, as flat indices, and their weights: two (B, D, 4, H, W)."""
        i, down = _two_taps(self.rows)  # each (B, D, 2, H)
        j, across = _two_taps(self.columns)  # each (B, D, 2, W)
        pixels = i[:, :, :, None, :, None] * self.columns.shape[2] + j[:, :, None, :, None]
        return pixels.flatten(2, 3), (down[:, :, :, None, :, None] * across[:, :, None, :, None]).flatten(2, 3)


def _interpolation(places: Tensor) -> Tensor:
    """(N, side) to (N, side, side), whose row i takes the bilinear sample at places[i]."""
    side = places.shape[1]
    return (1 - (places.clamp(0, side - 1)[..., None] - torch.arange(side, device=places.device)).abs()).relu()


def _two_taps(places: Tensor) -> tuple[Tensor, Tensor]:
    """The two pixels round each place (B, D, side) along one axis, and their weights: two (B, D, 2, side)."""
    last = places.shape[2] - 1
    places = places.clamp(0, last)
    before = places.floor().clamp(max=last - 1)
    return torch.stack([before, before + 1], 2).long(), torch.stack([before + 1 - places, places - before], 2)


def four_taps(rows: Tensor, columns: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The pixels round N places in a picture of this size, as flat indices, and their weights: two (N, 4)."""
    rows = rows.clamp(0, size[0] - 1)
    columns = columns.clamp(0, size[1] - 1)
    top = rows.floor().clamp(max=size[0] - 2)
    left = columns.floor().clamp(max=size[1] - 2)
    down = rows - top
    across = columns - left
    pixels = (top.long() * size[1] + left.long())[:, None] + torch.tensor([0, 1, size[1], size[1] + 1])
    weights = [(1 - down) * (1 - across), (1 - down) * across, down * (1 - across), down * across]
    return pixels, torch.stack(weights, dim=1)


class SightLines(NamedTuple):
    """A target pixel sees inverse depth rho at `start + rho * slope` of the source picture, which spans 0 to 1."""

    start: Tensor  # (B, H, W, 2): x, y
    slope: Tensor
    forward: Tensor  # (B, H, W): v_z, which is negative for a pixel that looks behind the source camera
    advance: Tensor  # (B,): o_z, how far ahead of the source the target camera is


def sight_lines(camera: Tensor, rotation: Tensor, t: Tensor, size: tuple[int, ...]) -> SightLines:
    """The equations at the top of this file, for cameras (B, 4) at R (B, 3, 3) and t (B, 3)."""
    focal = camera[:, None, None, :2]
    centre = camera[:, None, None, 2:]
    rays = F.pad(pixel_rays(camera, size).permute(0, 2, 3, 1), (0, 1), value=1)
    v = rays @ rotation[:, None]  # (B, H, W, 3)
    o = -(t[:, None] @ rotation)[:, None]  # (B, 1, 1, 3)
    u = v[..., :2] / v[..., 2:].clamp(min=1e-6)
    return SightLines(focal * u + centre, focal * (o[..., :2] - o[..., 2:] * u), v[..., 2], o[:, 0, 0, 2])


class Turn:
    """A camera that also turns, by R (B, 3, 3)."""

    padding = "border"

    def __init__(self, camera: Tensor, rotation: Tensor, t: Tensor, rho: Tensor, size: tuple[int, ...]) -> None:
        start, slope, forward, advance = sight_lines(camera, rotation, t, size)
        self.grid = 2 * (start[:, None] + rho[:, None, None, None] * slope[:, None]) - 1  # (B, D, H, W, 2)
        ahead = 1 - rho[:, None, None] * advance[:, None, None, None]
        self.in_front = (ahead > 0) & (forward[:, None] > 0)
        self.inverse_depth = rho[:, None, None] * forward[:, None] / ahead.clamp(min=1e-6)

    def inside(self) -> Tensor:
        """(B, D, H, W): whether the source camera saw that point."""
        return (self.grid.abs() <= 1).all(-1)

    def sources(self, batch: Tensor, plane: Tensor, row: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
        """For N target pixels, each on one plane: the source's row and column, two (N,)."""
        height, width = self.grid.shape[2:4]
        x, y = ((self.grid[batch, plane, row, column] + 1) / 2).unbind(1)
        return y * height - 0.5, x * width - 0.5

    def __call__(self, planes: Tensor, part: slice | None = None) -> Tensor:
        part = slice(None) if part is None else part
        pictures = planes.flatten(0, 1).transpose(1, 2)
        grid = self.grid[:, part].flatten(0, 1)
        moved = F.grid_sample(pictures, grid, padding_mode=self.padding, align_corners=False)
        return moved.transpose(1, 2).unflatten(0, planes.shape[:2])


Warp = Shift | Turn
