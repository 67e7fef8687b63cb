"""What the scan network is told about a point: the 64 nearest points of a thinned cloud, and two quadrics through them.

Nothing here is learned. As in neighbourhoods.py, all is in a frame and a unit of the point's own.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from models.gifs.clouds import roughness
from models.gifs.neighbourhoods import principal_axes

NEIGHBOURS = 64  # enough to average out noise, and to reach the next scan line
NEAR = 20  # of them show the fine detail
WIDTHS = (4 * NEIGHBOURS, 12, 6, 9, 1)
RIDGE = 1e-3


class Surrounding(NamedTuple):
    """A view of rows of sum(WIDTHS) numbers, which is how training samples store them."""

    local: Tensor  # (..., 4, K): z, x and y, with the least variance first, and how many points each stands for
    quadrics: Tensor  # (..., 2, 6): through the NEAR neighbours, and through all
    summary: Tensor  # (..., 6): the centroid, each quadric's rms residual, and how rough the cloud is in this region
    axes: Tensor  # (..., 3, 3): z, x and y as rows, in the cloud's frame
    size: Tensor  # (..., 1): the rms distance to the NEAR neighbours, which is the unit of all the above

    @classmethod
    def of(cls, rows: Tensor) -> "Surrounding":
        """Split rows (..., sum(WIDTHS)) into their parts."""
        local, quadrics, summary, axes, size = rows.split(WIDTHS, dim=-1)
        return cls(
            local.unflatten(-1, (4, -1)), quadrics.unflatten(-1, (2, 6)), summary, axes.unflatten(-1, (3, 3)), size
        )


def window_weights(squares: Tensor, masses: Tensor) -> Tensor:
    """(P, 2, K), from squared distances (P, K) in rising order: over the NEAR neighbours, and over all.

    They fall to 0 at the last neighbour, so a new one makes no jump.
    """
    limits = torch.stack([squares[:, NEAR], squares[:, -1]], dim=1)[..., None]
    weights = ((1 - squares[:, None] / limits).relu().square() + 1e-7) * masses[:, None]
    return weights / weights.sum(-1, keepdim=True)


def quadric_terms(x: Tensor, y: Tensor) -> Tensor:
    """(P, 6, K): a quadric z(x, y) is a weighted sum of these."""
    return torch.stack([torch.ones_like(x), x, y, x * x, x * y, y * y], dim=1)


class Surroundings:
    """Call it with any points, to get the rows that describe one cloud round each."""

    def __init__(self, cloud: np.ndarray, masses: np.ndarray) -> None:
        self.tree = KDTree(cloud, balanced_tree=False)
        self.points = torch.from_numpy(cloud)  # float64, since a large scene's neighbours differ in the last digits
        self.masses = torch.from_numpy(masses).float()
        self.roughness = torch.from_numpy(roughness(self.tree)).float()

    @torch.autocast("cpu", enabled=False)
    def __call__(self, queries: np.ndarray) -> Tensor:
        """(P, 3) to (P, sum(WIDTHS)), float32."""
        lengths, nearest = map(torch.from_numpy, self.tree.query(queries, NEIGHBOURS, workers=torch.get_num_threads()))
        # A cloud with too few points fills up with its last.
        found = min(NEIGHBOURS, self.tree.n)
        lengths[:, found:] = lengths[:, found - 1 : found]
        nearest[:, found:] = nearest[:, found - 1 : found]

        squares = lengths.float().square().clamp(min=1e-30)
        size = squares[:, :NEAR].mean(1, keepdim=True).sqrt()
        neighbours = self.points.index_select(0, nearest.flatten()).view(-1, NEIGHBOURS, 3)
        offsets = neighbours.sub_(torch.from_numpy(queries)[:, None]).float().mT / size[..., None]  # (P, 3, K)
        masses = self.masses.take(nearest)
        weights = window_weights(squares, masses)  # (P, 2, K)

        # Near neighbours count most for the axes, but they may all lie on one scan line.
        blend = 0.85 * weights[:, :1] + 0.15 * weights[:, 1:]
        axes, centroid = principal_axes(offsets, blend)
        local = axes @ offsets
        z, x, y = local.unbind(1)

        # Two quadrics z(x, y), by weighted least squares.
        terms = quadric_terms(x, y)
        weighted = (weights[:, :, None] * terms[:, None]).flatten(1, 2)  # (P, 2 * 6, K)
        moments = (weighted @ torch.cat([terms, z[:, None]], dim=1).mT).unflatten(1, (2, 6))  # (P, 2, 6, 7)
        ridge = RIDGE * torch.tensor([0.0, 1, 1, 1, 1, 1]).diag()
        quadrics = torch.linalg.solve(moments[..., :6] + ridge, moments[..., 6])  # (P, 2, 6)
        errors = (weights * (z[:, None] - quadrics @ terms).square()).sum(2).sqrt()

        rough = (weights[:, 1] * self.roughness.take(nearest)).sum(1, keepdim=True)
        shares = masses / masses.mean(1, keepdim=True)
        parts = local, shares, quadrics, centroid.abs(), errors, rough, axes, size
        return torch.cat([part.flatten(1) for part in parts], dim=1)
