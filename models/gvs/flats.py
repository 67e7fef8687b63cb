"""Fitting planes to a predicted depth, whose noise would bend every window that is drawn on it.

On a plane, inverse depth is linear in a pixel's ray r = (x / z, y / z, 1): rho = n . r. The vector n is the plane's
normal over its distance from the camera. So a fit is a least-squares problem in three unknowns.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

CELLS = 16  # along each side of the picture. A plane is fitted round each.
SPREAD = (2.5, 1.1)  # of a fit's Gaussian window, in cells: rows, columns. It is tall because most things stand.


def local_planes(inverse_depth: Tensor, classes: Tensor, rays: Tensor, is_wall: Tensor) -> Tensor:
    """n (B, 3, H, W) for each pixel, fitted to those of its class nearby.

    `inverse_depth` is (B, H, W), `classes` (B, C, H, W) one-hot, and `rays` (B, 3, H, W). A class that `is_wall` (C,)
    gets upright planes, each fitted to whole columns.
    """
    size = inverse_depth.shape[1:]
    moments = _moments(inverse_depth, rays)
    sums = _by_cell(classes).double().mT @ _by_cell(moments)  # (B, CELLS, CELLS, C, 12)

    index = torch.arange(CELLS, device=sums.device).double()
    down, across = (torch.exp(-(((index[:, None] - index) / spread) ** 2) / 2) for spread in SPREAD)
    sums = torch.einsum("ij,bjlcm->bilcm", down, sums)
    sums = torch.einsum("kl,bilcm->bikcm", across, sums)

    # A great cost on the slope along y, which is the fifth moment, holds that slope at 0.
    columns = sums.sum(1, keepdim=True)
    upright = columns * torch.where(torch.arange(12, device=sums.device) == 4, 1e6, 1)
    sums = torch.where(is_wall[:, None], upright, sums)

    planes = _solve(sums).flatten(3).permute(0, 3, 1, 2)  # (B, 3 C, CELLS, CELLS)
    planes = F.interpolate(planes, size, mode="bilinear").unflatten(1, (-1, 3))
    return (planes * classes[:, :, None]).sum(1)


def ground_plane(planes: Tensor, rays: Tensor) -> Tensor:
    """n (B, 3) of the ground: one plane through the pixels whose `local_planes` are level."""
    levelness = unit(planes)[:, 1].relu() ** 32
    inverse_depth = (planes * rays).sum(1)
    sums = (levelness[:, None] * _moments(inverse_depth, rays)).sum((2, 3))
    return _solve(sums)


def unit(vectors: Tensor) -> Tensor:
    """(B, 3, H, W), each of length 1. `F.normalize` is slow along this axis."""
    return vectors * vectors.square().sum(1, keepdim=True).clamp(min=1e-18).rsqrt()


def _moments(inverse_depth: Tensor, rays: Tensor) -> Tensor:
    """(B, 12, H, W): each pixel's terms of the normal equations, r r^T and then rho r.

    They are in float64. A thin object's equations are nearly singular, and would magnify rounding ten thousand times.
    """
    rays = rays.double()
    return torch.cat([(rays[:, :, None] * rays[:, None]).flatten(1, 2), rays * inverse_depth[:, None]], dim=1)


def _by_cell(maps: Tensor) -> Tensor:
    """(B, C, H, W) to (B, CELLS, CELLS, pixels, C). Other sizes than multiples of CELLS repeat some pixels."""
    rows, columns = (-(-side // CELLS) for side in maps.shape[2:])
    maps = F.interpolate(maps, (CELLS * rows, CELLS * columns), mode="nearest-exact")
    cells = maps.unflatten(2, (CELLS, rows)).unflatten(4, (CELLS, columns))
    return cells.permute(0, 2, 4, 3, 5, 1).flatten(3, 4)


def _solve(sums: Tensor) -> Tensor:
    """Summed moments (..., 12) to n (..., 3). Where the pixels fix no slope, the plane faces the camera."""
    matrix = sums[..., :9].unflatten(-1, (3, 3))
    pixels = matrix[..., 2:, 2:]
    identity = torch.eye(3, device=sums.device)
    on_slopes = identity * (torch.arange(3, device=sums.device) < 2)
    first, second, third = (matrix + 1e-5 * pixels * on_slopes + 1e-9 * identity).unbind(-1)

    # Cramer's rule. torch.linalg.solve would make the host wait for a GPU.
    adjugate = torch.stack([second.cross(third, -1), third.cross(first, -1), first.cross(second, -1)], dim=-2)
    determinant = (adjugate[..., 0, :] * first).sum(-1, keepdim=True)
    return ((adjugate * sums[..., None, 9:]).sum(-1) / determinant).float()
