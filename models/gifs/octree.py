"""Larger cubes where a cloud is sparse or flat, with no seam: dual marching cubes (Schaefer and Warren 2004).

An aligned block of 2³, 4³ or 8³ nodes may act as one node, a leaf, which stands at the block's centre.
A cube keeps its number and its eight corners, but each corner moves to its leaf, so some of them may fall together.
Cubes still meet face to face, so all that works on a lattice works here. Most cubes in a large leaf shrink to a point
or a line, and are never visited.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree

from models.gifs.clouds import noise, spacing
from models.gifs.cubes import FACES, PAIRS
from models.gifs.lattice import CORNER_STEPS, STRIDES, Lattice

SIZES = (8, 4, 2)  # of the larger leaves, in nodes along a side
REACH = 2.0  # sides of a block, from its centre
THINNER = 2.5  # a block is sparse if that reach holds this many times fewer points than is usual for a block of 2³
FEWEST = 6  # points. With fewer it is always sparse, as smaller cubes would leave cracks,
MOST = 16  # and with more never.
PATCH = 32  # points that must be flat
FLAT = (0.03, 0.3)  # cubes: how far they may be from a plane in a clean cloud, and in a noisy one
BEND = 0.45  # the correlation of a point's height with its squared distance from the middle, which chance can give
OFF_CENTRE = 0.7  # standard deviations of a patch. Further from its middle, a block may hold a rim.
FACE_STEPS = np.outer(STRIDES, (-1, 1)).ravel()  # to the neighbour at each of the FACES
FACE_PAIRS = np.array([np.flatnonzero(np.isin(PAIRS, face).all(1)) for face in FACES])  # (6, 6), into PAIRS
NO_NEIGHBOUR = -1


class Coarsening:
    """Which blocks hold nothing that smaller cubes could find in a cloud (N, 3)."""

    def __init__(self, cloud: np.ndarray, step: float) -> None:
        self.tree = KDTree(cloud, balanced_tree=False)
        self.step = step
        usual = math.pi * (REACH * 2 * step / spacing(cloud)) ** 2
        self.few = round(np.clip(usual / THINNER, FEWEST, MOST))
        self.flat = min(FLAT[0] * step + 4 * noise(cloud), FLAT[1] * step)

    def allows(self, centres: np.ndarray, size: int) -> np.ndarray:
        """Whether each block of this size may be a leaf."""
        reach = REACH * size * self.step
        lengths, _ = self.tree.query(centres, [self.few], distance_upper_bound=reach, workers=torch.get_num_threads())
        is_leaf = np.isinf(lengths[:, 0])
        if size == 2 and self.tree.n >= PATCH:  # a network that sees 64 dense points cannot span more
            is_leaf[~is_leaf] = self._is_flat(centres[~is_leaf])
        return is_leaf

    def _is_flat(self, centres: np.ndarray) -> np.ndarray:
        """Whether the points near each centre lie in a plane, and all round it: so there is no edge, rim or wire."""
        _, nearest = self.tree.query(centres, PATCH, workers=torch.get_num_threads())
        offsets = self.tree.data[nearest] - centres[:, None]  # (P, PATCH, 3)
        centroids = offsets.mean(1, keepdims=True)
        spread = offsets - centroids
        variances, axes = np.linalg.eigh(spread.transpose(0, 2, 1) @ spread / PATCH)  # the normal comes first
        heights = (spread @ axes[:, :, :1])[..., 0]  # (P, PATCH)
        sideways = np.square(centroids @ axes[:, :, 1:]).sum((1, 2))

        # Noise may be as high as a bend is, but it does not grow towards a patch's edge.
        squares = np.square(spread).sum(2)
        squares -= squares.mean(1, keepdims=True)
        bend = np.abs((heights * squares).mean(1)) / squares.std(1)
        is_straight = bend < BEND * heights.std(1) + FLAT[0] / 10 * self.step
        return is_straight & (np.abs(heights).max(1) < self.flat) & (sideways < OFF_CENTRE**2 * variances[:, 1])


class Octree(NamedTuple):
    """A lattice's leaves. With no `coarsening`, each node is one."""

    lattice: Lattice
    coarsening: Coarsening | None = None

    def sizes_at(self, nodes: np.ndarray) -> np.ndarray:
        """(N,) uint8: the size of each node's leaf."""
        sizes = np.ones(len(nodes), np.uint8)
        if self.coarsening is None:
            return sizes
        for size in SIZES:
            undecided = np.flatnonzero(sizes == 1)
            blocks, block_of = np.unique(leaves_of(nodes[undecided], size), return_inverse=True)
            parts = np.array_split(centres_of(self.lattice, blocks, size), len(blocks) // 2**14 + 1)
            is_leaf = np.concatenate([self.coarsening.allows(part, size) for part in parts])
            sizes[undecided[is_leaf[block_of]]] = size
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
