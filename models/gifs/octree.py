"""Larger cubes where a cloud is sparse, with no seam between sizes: dual marching cubes (Schaefer and Warren 2004).

An aligned block of 2³, 4³ or 8³ nodes with few points near it acts as one node, a leaf, which stands at its centre.
A cube keeps its number and its eight corners, but each corner moves to its leaf, so some of them may fall together.
Cubes still meet face to face, so all that works on a lattice works here. Most cubes in a large leaf shrink to a point
or a line, and are never visited.
"""

import math

import numpy as np
import torch
from scipy.spatial import KDTree

from models.gifs.clouds import spacing
from models.gifs.cubes import FACES, PAIRS
from models.gifs.lattice import CORNER_STEPS, STRIDES, Lattice

SIZES = (8, 4, 2)  # of the larger leaves, in nodes along a side
REACH = 2.0  # sides of a block, from its centre
THINNER = 2.5  # a block is a leaf if that reach holds this many times fewer points than a block of 2³ usually has
FEWEST = 6  # points. With fewer it is always a leaf, as smaller cubes would leave cracks,
MOST = 16  # and with more never.
FACE_STEPS = np.outer(STRIDES, (-1, 1)).ravel()  # to the neighbour at each of the FACES
FACE_PAIRS = np.array([np.flatnonzero(np.isin(PAIRS, face).all(1)) for face in FACES])  # (6, 6), into PAIRS
NO_NEIGHBOUR = -1


class Octree:
    """The leaves that suit a cloud (N, 3). With no cloud, each node is a leaf."""

    def __init__(self, lattice: Lattice, cloud: np.ndarray | None = None) -> None:
        self.lattice = lattice
        self.tree = None
        if cloud is not None:
            self.tree = KDTree(cloud, balanced_tree=False)
            usual = math.pi * (REACH * 2 * lattice.step / spacing(cloud)) ** 2
            self.few = round(np.clip(usual / THINNER, FEWEST, MOST))

    def sizes_at(self, nodes: np.ndarray) -> np.ndarray:
        """(N,) uint8: the size of each node's leaf."""
        sizes = np.ones(len(nodes), np.uint8)
        if self.tree is None:
            return sizes
        for size in SIZES:
            undecided = np.flatnonzero(sizes == 1)
            blocks, block_of = np.unique(leaves_of(nodes[undecided], size), return_inverse=True)
            places = centres_of(self.lattice, blocks, size)
            reach = REACH * size * self.lattice.step
            lengths, _ = self.tree.query(
                places, [self.few], distance_upper_bound=reach, workers=torch.get_num_threads()
            )
            sizes[undecided[np.isinf(lengths[block_of, 0])]] = size
        return sizes

    def cubes_at(self, points: np.ndarray) -> np.ndarray:
        """The cube round each point (N, 3): that at its leaf's nearest corner. Points outside the domain have none."""
        places = self.lattice.places(points)
        places = places[((places >= 0) & (places < self.lattice.resolution)).all(1)]
        sizes = self.sizes_at(places.round().astype(np.int64) @ STRIDES)[:, None]
        corners = np.floor((places + 0.5) / sizes + 0.5).astype(np.int64) * sizes  # the first node beyond each
        return (corners[(corners > 0).all(1)] - 1) @ STRIDES


def leaves_of(nodes: np.ndarray, sizes: np.ndarray | int) -> np.ndarray:
    """The number of each node's leaf, which is that of the leaf's first node."""
    return nodes & ~((np.asarray(sizes, np.int64) - 1) * STRIDES.sum())


def centres_of(lattice: Lattice, leaves: np.ndarray, sizes: np.ndarray | int) -> np.ndarray:
    """(..., 3) in the unit frame."""
    return lattice.positions(leaves) + (np.asarray(sizes)[..., None] - 1) * (lattice.step / 2)


def corners_of(cubes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """(N, 8): the leaves at the corners of cubes (N,), given their sizes (N, 8)."""
    return leaves_of(cubes[:, None] + CORNER_STEPS, sizes)


def fallen_together(cubes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """(N, 28): the pairs whose two corners are one leaf."""
    is_one = np.zeros((len(cubes), len(PAIRS)), bool)
    coarse = np.flatnonzero(sizes.max(1, initial=1) > 1)
    corners = corners_of(cubes[coarse], sizes[coarse])
    is_one[coarse] = corners[:, PAIRS[:, 0]] == corners[:, PAIRS[:, 1]]
    return is_one


def neighbours_of(cubes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """(N, 6): the cube beyond each of the FACES. It lies at the other end of the smallest leaf there.

    A face that has shrunk to a line or a point has NO_NEIGHBOUR.
    """
    neighbours = cubes[:, None] + FACE_STEPS * sizes[:, FACES].min(2)
    has_area = fallen_together(cubes, sizes)[:, FACE_PAIRS].sum(2) < 2
    return np.where(has_area, neighbours, NO_NEIGHBOUR)
