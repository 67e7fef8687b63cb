"""Getting a scan ready for a network: its stray points, and its density."""

import math

import numpy as np
import torch
from scipy.spatial import KDTree

from models.gifs.lattice import STRIDES


def isolation(points: np.ndarray) -> np.ndarray:
    """(N,): each point's distance to its eighth neighbour, over the median of that."""
    tree = KDTree(points, balanced_tree=False)
    reach = tree.query(points[tree.indices], [9], workers=torch.get_num_threads())[0][:, 0]  # in order: it is faster
    return reach[np.argsort(tree.indices)] / np.median(reach)


def spacing(points: np.ndarray) -> float:
    """The square root of the surface's area per point, if they lie at random."""
    reach = KDTree(points, balanced_tree=False).query(points[:: max(len(points) // 2000, 1)], [17])[0]
    return float(np.median(reach)) * math.sqrt(math.pi / 15.67)  # the median of a gamma(16) variable


def thinned(points: np.ndarray, cell: float) -> np.ndarray:
    """The mean of the points in each cell of a grid, which also averages out noise."""
    cells = np.unique(((points - points.min(0)) / cell).astype(np.int64) @ STRIDES, return_inverse=True)[1]
    return np.stack([np.bincount(cells, axis) for axis in points.T], axis=1) / np.bincount(cells)[:, None]
