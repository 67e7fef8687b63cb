"""Extraction for the scan network, at any size: only where there are points, and a tile at a time.

Each tile also looks at a margin round itself, as wide as anything can act. So its cubes come out as they would with no
tiles, and the mesh has no seam.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from models.gifs import labelling
from models.gifs.cubes import CORNERS, FACES, PAIRS
from models.gifs.extraction import DIRECTIONS, PAIR_DIRECTIONS, Extraction, finished, triangulate
from models.gifs.lattice import CORNER_STEPS, MOST_RESOLUTION, STRIDES, Lattice, indices, not_among
from models.surface import EMPTY, Mesh

TILE = 192  # cubes along a side. A single object fits in one.
LIKELY = 0.25  # a cube with no flag above this is not cut
# A face leads on to the neighbour there if its second highest flag is above this: a cut parts three or four pairs.
# Far from the points the network is unsure of everything, and a low bar would fill all of that space.
ONWARDS = (0.25, 0.4, 0.5, 0.6, 0.7, 0.7)  # for each step away from the points
GROWTH = len(ONWARDS)
AGREEMENT_MARGIN = labelling.ROUNDS + 5  # a message goes one cube a round, and the rescue of wires looks 4 further

FACE_STEPS = np.outer(STRIDES, (-1, 1)).ravel()  # to the neighbour at each of the FACES
FACE_PAIRS = np.array([np.flatnonzero(np.isin(PAIRS, face).all(1)) for face in FACES])  # (6, 6), into PAIRS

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


class Tile(NamedTuple):
    """A block of the lattice, and which of some cubes lie in it or in its margin."""

    low: np.ndarray  # (3,): the indices of its first cube
    side: int
    members: np.ndarray

    def holds(self, cubes: np.ndarray, margin: int = 0) -> np.ndarray:
        """For each cube, whether it is in the tile or at most `margin` cubes outside."""
        inside = indices(cubes) - self.low
        return ((inside >= -margin) & (inside < self.side + margin)).all(1)


def one_by_one(work: Callable[[int], Any], count: int, _label: str) -> list[Any]:
    """The plainest `MapTiles`."""
    return [work(index) for index in range(count)]


def extract_near(
    reader: Reader, cloud: np.ndarray, how: Extraction, map_tiles: MapTiles = one_by_one, tile_side: int = TILE
) -> Mesh:
    """An oriented mesh of the surface near the `cloud` (N, 3), in the unit frame."""
    lattice = Lattice(how.resolution)
    seeds = np.unique(lattice.cubes_at(cloud))
    tiles = tiles_round(seeds, tile_side, GROWTH)

    def read_tile(index: int) -> list[Tensor]:
        tile = tiles[index]
        return [torch.from_numpy(part) for part in follow_surface(reader, lattice, seeds[tile.members], tile)]

    parts = map_tiles(read_tile, len(tiles), FINDING)
    if not sum(len(cubes) for cubes, _, _ in parts):
        return EMPTY
    cubes, distances, flags = (torch.cat(arrays).numpy() for arrays in zip(*parts, strict=True))
    del parts

    labellings = _labellings(cubes, flags, how.agreement, map_tiles, tile_side)
    del flags
    cut = np.flatnonzero(labellings)
    if not len(cut):
        return EMPTY
    cut = cut[np.argsort(cubes[cut])]  # so that the triangles' order does not depend on the tiles
    mesh = triangulate(lattice, cubes[cut], distances[cut].astype(np.float64) * lattice.step, labellings[cut])

    def field(points: np.ndarray) -> tuple[np.ndarray, Any]:
        return reader.distances(reader.features(points)), None  # refinement asks for no flags

    return finished(mesh, field, how, cloud)


def tiles_round(cubes: np.ndarray, side: int, margin: int) -> list[Tile]:
    """Every tile that has one of the `cubes` in it or in its margin, which may be at most half its side."""
    places = indices(cubes)
    origin = places.min(0, initial=MOST_RESOLUTION) - margin  # so a flat scene is one tile deep
    places -= origin
    first = (places - margin) // side
    in_two = (places + margin) // side > first  # (N, 3): along each axis, a cube matters to one tile or two
    members = [np.flatnonzero((in_two | (corner == 0)).all(1)) for corner in CORNERS]
    numbers = np.concatenate([first[rows] @ STRIDES + step for rows, step in zip(members, CORNER_STEPS, strict=True)])

    order = np.argsort(numbers, kind="stable")
    tiles, starts = np.unique(numbers[order], return_index=True)
    groups = np.split(np.concatenate(members)[order], starts[1:])
    return [Tile(origin + low * side, side, group) for low, group in zip(indices(tiles), groups, strict=False)]


def follow_surface(
    reader: Reader, lattice: Lattice, seeds: np.ndarray, tile: Tile
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From the cubes that hold points, go on through each face that the surface may cut.

    Returns the tile's own cubes that may be cut, their distances in cubes (N, 8), and their flags in 255ths (N, 28).
    """
    answers = _Answers(reader, lattice)
    found = []
    visited = cubes = np.sort(seeds)
    for steps_left in reversed(range(GROWTH + 1)):
        if not len(cubes):
            break
        distances, flags = answers.about(cubes)
        kept = tile.holds(cubes) & (flags.max(1) > LIKELY)
        found.append((cubes[kept], distances[kept].astype(np.float16), (255 * flags[kept]).round().astype(np.uint8)))

        if not steps_left:
            break
        is_cut = (flags > ONWARDS[-steps_left])[:, FACE_PAIRS].sum(2) >= 2  # (N, 6)
        cubes = not_among((cubes[:, None] + FACE_STEPS)[is_cut], visited)
        cubes = cubes[lattice.holds(cubes) & tile.holds(cubes, steps_left - 1)]  # no others can still reach the tile
        visited = np.concatenate([visited, cubes])
    cubes, distances, flags = map(np.concatenate, zip(*found, strict=True))
    return cubes, distances, flags


class _Answers:
    """What the network has said about nodes and their pairs, so that nothing is asked twice."""

    def __init__(self, reader: Reader, lattice: Lattice) -> None:
        self.reader = reader
        self.lattice = lattice
        self.nodes = np.zeros(0, np.int64)
        self.features: Tensor | None = None
        self.distances = np.zeros(0, np.float32)
        self.flags = np.zeros(0, np.float32)  # for each node and each of the DIRECTIONS; -1 if it was not asked

    def about(self, cubes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These cubes' distances (N, 8), in cubes, and their flags (N, 28)."""
        corner_nodes = cubes[:, None] + CORNER_STEPS
        new = not_among(corner_nodes, self.nodes)
        if len(new):
            features = self.reader.features(self.lattice.positions(new))
            self.nodes = np.concatenate([self.nodes, new])
            self.features = features if self.features is None else torch.cat([self.features, features])
            self.distances = np.concatenate([self.distances, self.reader.distances(features) / self.lattice.step])
            self.flags = np.concatenate([self.flags, np.full(len(new) * len(DIRECTIONS), -1, np.float32)])
        order = np.argsort(self.nodes, kind="stable")
        corners = order[np.searchsorted(self.nodes[order], corner_nodes)]  # (N, 8), into self.nodes

        pairs = corners[:, PAIRS[:, 0]] * len(DIRECTIONS) + PAIR_DIRECTIONS.ravel()  # (N, 28), into self.flags
        other_end = np.full(len(self.flags), -1)
        other_end[pairs] = corners[:, PAIRS[:, 1]]
        asked = np.flatnonzero((other_end >= 0) & (self.flags < 0))
        if len(asked) and self.features is not None:
            points = self.lattice.positions(self.nodes)
            self.flags[asked] = self.reader.flags(self.features, points, asked // len(DIRECTIONS), other_end[asked])
        return self.distances[corners], self.flags[pairs]


def _labellings(
    cubes: np.ndarray, flags: np.ndarray, agreement: bool, map_tiles: MapTiles, tile_side: int
) -> np.ndarray:
    """Each cube's labelling, from flags in 255ths."""
    tiles = tiles_round(cubes, tile_side, AGREEMENT_MARGIN if agreement else 0)

    def label_tile(index: int) -> tuple[Tensor, Tensor]:
        tile = tiles[index]
        members = tile.members[np.argsort(cubes[tile.members])]
        chances = flags[members] / np.float32(255)
        if agreement:
            labellings = labelling.agreed_labellings(cubes[members], chances)
        else:
            labellings = labelling.own_labellings(chances)
        own = tile.holds(cubes[members])
        return torch.from_numpy(members[own]), torch.from_numpy(labellings[own].astype(np.uint8))

    labellings = np.zeros(len(cubes), np.uint8)
    for members, of_members in map_tiles(label_tile, len(tiles), JOINING):
        labellings[members.numpy()] = of_members.numpy()
    return labellings
