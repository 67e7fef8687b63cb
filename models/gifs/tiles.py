"""Extraction for the local networks, at any size: only where there are points, and a tile at a time.

The work on a tile reaches as far beyond it as anything can act. So its cubes come out as they would with no tiles, and
the mesh has no seam.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from models.gifs import labelling
from models.gifs.cubes import PAIRS
from models.gifs.extraction import Extraction, finished, triangulate
from models.gifs.lattice import CORNER_STEPS, STRIDES, Lattice, distinct, find, indices, not_among
from models.gifs.octree import FACE_PAIRS, NO_NEIGHBOUR, Coarsening, Octree, centres_of, leaves_of, neighbours_of
from models.surface import EMPTY, Mesh

TILE = 192  # cubes along a side. A single object fits in one.
# A face leads on to the neighbour there if its second highest flag is above this: a cut parts three or four pairs.
# Far from the points the network is unsure of everything, and a low bar would fill all of that space.
ONWARDS = (0.25, 0.35, 0.45, 0.5, 0.6, 0.6)  # for each step away from the points

# (work, count, label) to [work(0), ..., work(count - 1)]. A caller may spread that over ranks, or show its progress.
# A rank that needs no mesh may return [] for the last label, and then gets an empty one.
MapTiles = Callable[[Callable[[int], Any], int, str], list[Any]]
FINDING = "finding surfaces"
JOINING = "joining them"


class Reader(Protocol):
    """A network's view of one cloud. Unlike a `Field` it hands out the features, so they can be kept between calls."""

    def features(self, points: np.ndarray) -> Tensor:
        """(P, 3) to (P, F)."""

    def distances(self, features: Tensor) -> np.ndarray:
        """(P,): to the surface."""

    def flags(self, features: Tensor, points: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The chance that the surface lies between each two points, which are given by their indices."""


class Cubes(NamedTuple):
    """Cubes that may be cut, and the network's answers about them, in little memory."""

    numbers: np.ndarray  # (N,)
    sizes: np.ndarray  # (N, 8) uint8: of the leaves at their corners
    distances: np.ndarray  # (N, 8) float16: in steps of the lattice
    flags: np.ndarray  # (N, 28) uint8: in 255ths


def one_by_one(work: Callable[[int], Any], count: int, _label: str) -> list[Any]:
    """The plainest `MapTiles`."""
    return [work(index) for index in range(count)]


def extract_near(
    reader: Reader, cloud: np.ndarray, how: Extraction, map_tiles: MapTiles = one_by_one, tile_side: int = TILE
) -> Mesh:
    """An oriented mesh of the surface near the `cloud` (N, 3), in the unit frame."""
    lattice = Lattice(how.resolution)
    octree = Octree(lattice, Coarsening(cloud, lattice.step) if how.adaptive else None)
    tiles = tiles_of(lattice.places(cloud).astype(np.int64), tile_side)

    def read_tile(index: int) -> list[Tensor]:
        seeds = distinct(octree.cubes_at(cloud[tiles[index]]))
        return [torch.from_numpy(part) for part in follow_surface(reader, octree, seeds)]

    parts = map_tiles(read_tile, len(tiles), FINDING)
    found = [Cubes(*(tensor.numpy() for tensor in part)) for part in parts]
    numbers = np.concatenate([of_tile.numbers for of_tile in found])
    if not len(numbers):
        return EMPTY

    # Tiles overlap, so a cube may have been found twice. This keeps the first of each, and sorts them.
    _, first = np.unique(numbers, return_index=True)
    cubes = Cubes(*(np.concatenate(arrays)[first] for arrays in zip(*found, strict=True)))
    del parts, found, numbers

    labellings = _labellings(cubes, how.agreement, map_tiles, tile_side)
    cut = np.flatnonzero(labellings)
    if not len(cut):
        return EMPTY
    distances = cubes.distances[cut].astype(np.float64) * lattice.step
    mesh = triangulate(lattice, cubes.numbers[cut], distances, labellings[cut], cubes.sizes[cut])
    del cubes, distances

    def field(points: np.ndarray) -> tuple[np.ndarray, Any]:
        return reader.distances(reader.features(points)), None  # refinement asks for no flags

    return finished(mesh, field, how, cloud)


def tiles_of(places: np.ndarray, side: int) -> list[np.ndarray]:
    """For each tile that holds any of these places (N, 3) of the lattice: which ones, in rising order."""
    tiles = ((places - places.min(0)) // side) @ STRIDES  # so a flat scene is one tile deep
    order = np.argsort(tiles, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(tiles[order])) + 1)


def follow_surface(reader: Reader, octree: Octree, seeds: np.ndarray) -> Cubes:
    """From the cubes that hold points, go on through each face that the surface may cut."""
    answers = _Answers(reader, octree)
    found = []
    visited = cubes = seeds
    for bar in (*ONWARDS, 1):  # nothing is above the last
        sizes, distances, flags = answers.about(cubes)
        kept = flags.max(1) > labelling.LIKELY
        in_255ths = (255 * flags[kept]).round().astype(np.uint8)
        found.append(Cubes(cubes[kept], sizes[kept], distances[kept].astype(np.float16), in_255ths))

        is_cut = (flags > bar)[:, FACE_PAIRS].sum(2) >= 2  # (N, 6)
        cubes = not_among(neighbours_of(cubes, sizes)[is_cut], visited)
        cubes = cubes[(cubes != NO_NEIGHBOUR) & octree.lattice.holds(cubes)]
        if not len(cubes):
            break
        visited = np.concatenate([visited, cubes])
    return Cubes(*map(np.concatenate, zip(*found, strict=True)))


class _Answers:
    """What the network has said about leaves and their pairs, so that nothing is asked twice."""

    def __init__(self, reader: Reader, octree: Octree) -> None:
        self.reader = reader
        self.octree = octree
        self.leaves = np.zeros(0, np.int64)
        self.places = np.zeros((0, 3))
        self.distances = np.zeros(0, np.float32)
        self.features: list[Tensor] = []
        self.pairs = np.zeros(0, np.int64)  # sorted. Each is two indices into the leaves, as its upper and lower half.
        self.flags = np.zeros(0, np.float32)

    def about(self, cubes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """These cubes' leaves' sizes (N, 8), their distances in steps (N, 8), and their flags (N, 28)."""
        nodes, corners = np.unique(cubes[:, None] + CORNER_STEPS, return_inverse=True)
        sizes = self.octree.sizes_at(nodes)
        leaves = self._read_leaves(leaves_of(nodes, sizes), sizes)[corners]  # (N, 8), into self.leaves
        flags = self._read_pairs(leaves[:, PAIRS[:, 0]], leaves[:, PAIRS[:, 1]])
        return sizes[corners], self.distances[leaves], flags

    def _read_leaves(self, leaves: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Encode the new ones. Returns where each is in self.leaves."""
        lattice = self.octree.lattice
        new = not_among(leaves, self.leaves)
        if len(new):
            by_number = np.argsort(leaves)
            places = centres_of(lattice, new, sizes[by_number[find(leaves[by_number], new)]])
            features = self.reader.features(places)
            self.leaves = np.concatenate([self.leaves, new])
            self.places = np.concatenate([self.places, places])
            self.distances = np.concatenate([self.distances, self.reader.distances(features) / lattice.step])
            self.features = [torch.cat([*self.features, features])]
        order = np.argsort(self.leaves, kind="stable")
        return order[np.searchsorted(self.leaves[order], leaves)]

    def _read_pairs(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The flag of each two leaves. Nothing lies between a leaf and itself."""
        is_apart = first != second
        pairs = (np.minimum(first, second) << 32 | np.maximum(first, second))[is_apart]
        new = not_among(pairs, self.pairs)
        if len(new):
            answers = self.reader.flags(self.features[0], self.places, new >> 32, new & (2**32 - 1))
            places = np.searchsorted(self.pairs, new)
            self.pairs = np.insert(self.pairs, places, new)
            self.flags = np.insert(self.flags, places, answers)
        flags = np.zeros(first.shape, np.float32)
        flags[is_apart] = self.flags[np.searchsorted(self.pairs, pairs)]
        return flags


def _labellings(cubes: Cubes, agreement: bool, map_tiles: MapTiles, tile_side: int) -> np.ndarray:
    """Each cube's labelling. The cubes are sorted."""
    tiles = tiles_of(indices(cubes.numbers), tile_side)

    def label_tile(index: int) -> tuple[Tensor, Tensor]:
        tile = tiles[index]
        own = agreed = labelling.own_labellings(cubes.flags[tile] / np.float32(255))
        if agreement:
            near = _within_earshot(cubes, tile)
            chances = cubes.flags[near] / np.float32(255)
            agreed = labelling.beliefs(cubes.numbers[near], chances, cubes.sizes[near])[np.searchsorted(near, tile)]
        return torch.from_numpy(own.astype(np.uint8)), torch.from_numpy(agreed.astype(np.uint8))

    own, agreed = np.zeros((2, len(cubes.numbers)), np.uint8)
    for tile, (of_each, by_agreement) in zip(tiles, map_tiles(label_tile, len(tiles), JOINING), strict=False):
        own[tile] = of_each.numpy()
        agreed[tile] = by_agreement.numpy()
    return labelling.with_wires(cubes.numbers, own, agreed, cubes.sizes)


def _within_earshot(cubes: Cubes, tile: np.ndarray) -> np.ndarray:
    """The sorted indices of a tile's cubes, and of all whose messages reach them: those go one cube a round."""
    reached = latest = tile
    for _ in range(labelling.ROUNDS):
        neighbours = find(cubes.numbers, neighbours_of(cubes.numbers[latest], cubes.sizes[latest]))
        latest = not_among(neighbours[neighbours < len(cubes.numbers)], reached)
        reached = np.concatenate([reached, latest])
    return np.sort(reached)
