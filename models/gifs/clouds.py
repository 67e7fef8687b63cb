"""Getting a scan ready for a network: its stray points, and its density."""

import math

import numpy as np
import torch
from scipy.spatial import KDTree

from models.gifs.lattice import SIDE, STRIDES

# Among random points on a surface, the disc out to the 16th neighbour has this median area, in areas per point.
MEDIAN_DISC = 15.67


def isolation(points: np.ndarray) -> np.ndarray:
    """(N,): each point's distance to its eighth neighbour, over the median of that."""
    tree = KDTree(points, balanced_tree=False)
    reach = tree.query(points[tree.indices], [9], workers=torch.get_num_threads())[0][:, 0]  # in order: it is faster
    return reach[np.argsort(tree.indices)] / np.median(reach)


def spacing(points: np.ndarray) -> float:
    """The square root of the surface's area per point, if they lie at random."""
    reach = KDTree(points, balanced_tree=False).query(points[:: max(len(points) // 2000, 1)], [17])[0]
    return float(np.median(reach)) * math.sqrt(math.pi / MEDIAN_DISC)


def suited_resolution(points: np.ndarray) -> int:
    """Cubes a little smaller than the points' spacing. Much smaller ones add cracks, and no detail."""
    return int(np.clip(8 * round(SIDE / (0.9 * spacing(points)) / 8), 120, 160))


def unsupported(places: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Whether each place is further from the cloud than its points are from each other, there and on the whole."""
    tree = KDTree(points, balanced_tree=False)
    gaps, nearest = tree.query(places, workers=torch.get_num_threads())
    far = gaps > spacing(points)
    # At a rim the neighbours fill only half a disc, so this is the spacing there too.
    far[far] = gaps[far] > tree.query(points[nearest[far]], [17])[0][:, 0] * math.sqrt(math.pi / MEDIAN_DISC / 2)
    return far


def thinned(points: np.ndarray, cell: float) -> np.ndarray:
    """The mean of the points in each cell of a grid, which also averages out noise."""
    numbers = ((points - points.min(0)) / cell).astype(np.int64) @ STRIDES
    _, cells = np.unique(numbers, return_inverse=True)
    return np.stack([np.bincount(cells, axis) for axis in points.T], axis=1) / np.bincount(cells)[:, None]
