"""What the nearest-point network is told about a point: its nearest cloud points, in a frame and a unit of their own.

Nothing here is learned. It makes the network invariant to rotation, reflection and scale.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

NEIGHBOURS = 24
WIDTHS = (4 * NEIGHBOURS, 10, 9, 1)
RIDGE = 1e-3


class Neighbourhood(NamedTuple):
    """A view of rows of sum(WIDTHS) numbers, which is how training samples store them."""

    local: Tensor  # (..., 4, K): z, x, y with the least variance first, and the residual of z from the quadric
    summary: Tensor  # (..., 10): the quadric's six coefficients, the centroid, and the cloud's noise
    axes: Tensor  # (..., 3, 3): z, x and y as rows, in the unit frame
    size: Tensor  # (..., 1): the rms distance to the neighbours, which is the unit of all the above

    @classmethod
    def of(cls, rows: Tensor) -> "Neighbourhood":
        """Split rows (..., sum(WIDTHS)) into their parts."""
        local, summary, axes, size = rows.split(WIDTHS, dim=-1)
        return cls(local.unflatten(-1, (4, -1)), summary, axes.unflatten(-1, (3, 3)), size)


def wide_weights(squares: Tensor) -> Tensor:
    """From squared distances (..., K) in rising order. They fall to 0 at the last, so a new neighbour makes no jump."""
    weights = (1 - squares / squares[..., -1:]).square() + 1e-6
    return weights / weights.sum(-1, keepdim=True)


class Neighbourhoods:
    """Call it with any points, to get the rows that describe one cloud round each."""

    def __init__(self, cloud: np.ndarray) -> None:
        self.tree = KDTree(cloud, balanced_tree=False)
        self.points = torch.from_numpy(cloud).float()

        # How thick the flatter patches are: 0 on a clean surface.
        some_points = cloud[:: max(len(cloud) // 1000, 1)]
        _, nearest = self.tree.query(some_points, 8)
        patches = cloud[nearest]
        patches = patches - patches.mean(1, keepdims=True)
        variances = np.linalg.eigvalsh(patches.transpose(0, 2, 1) @ patches).clip(min=0)
        self.noise = float(np.percentile(np.sqrt(variances[:, 0] / (variances.sum(1) + 1e-30)), 20))

    @torch.autocast("cpu", enabled=False)
    def __call__(self, queries: np.ndarray) -> Tensor:
        """(P, 3) to (P, sum(WIDTHS)), float32."""
        lengths, nearest = map(torch.from_numpy, self.tree.query(queries, NEIGHBOURS, workers=torch.get_num_threads()))
        squares = lengths.float().square().clamp(min=1e-20)
        size = squares.mean(1, keepdim=True).sqrt()
        neighbours = self.points.index_select(0, nearest.flatten()).view(-1, NEIGHBOURS, 3)
        offsets = (neighbours.mT - torch.from_numpy(queries).float()[..., None]) / size[..., None]  # (P, 3, K)
        weights = wide_weights(squares)[:, None]

        axes, centroid = principal_axes(offsets, weights)
        local = axes @ offsets
        z, x, y = local.unbind(1)

        # A quadric z(x, y) through the neighbours, by weighted least squares.
        terms = torch.stack([torch.ones_like(x), x, y, x * x, x * y, y * y, z], dim=1)  # (P, 7, K)
        moments = (weights * terms) @ terms.mT
        ridge = RIDGE * torch.tensor([0.0, 1, 1, 1, 1, 1]).diag()
        quadric = torch.linalg.solve(moments[:, :6, :6] + ridge, moments[:, :6, 6])
        residuals = z - (quadric[..., None] * terms[:, :6]).sum(1)
        parts = local, residuals, quadric, centroid.abs(), torch.full_like(size, self.noise), axes, size
        return torch.cat([part.flatten(1) for part in parts], dim=1)


def principal_axes(offsets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The axes (P, 3, 3) of neighbours (P, 3, K), each pointing to the side where their centroid is.

    Also that centroid (P, 3, 1), along the axes as they were before they were turned.
    """
    centroid = (weights * offsets).sum(2, keepdim=True)
    spread = offsets - centroid
    axes = torch.linalg.eigh((weights * spread) @ spread.mT)[1].mT
    centroid = axes @ centroid
    return torch.where(centroid < 0, -axes, axes), centroid
