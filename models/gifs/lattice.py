"""The lattice that meshes are extracted on. A node has one whole number, and a cube that of its corner 0."""

from dataclasses import dataclass

import numpy as np

from models.gifs.cubes import CORNERS

SIDE = 1.2  # of the domain, which is centred on the unit frame
SHIFT = (1.4e-4, 1.7e-4, 1.1e-4)  # a wall that lay in a plane of the lattice would come out twice
STRIDES = np.array([2**40, 2**20, 1])  # neighbours differ by constants, and sorted numbers run through slabs
CORNER_STEPS = CORNERS @ STRIDES
MOST_RESOLUTION = 500_000  # an index has 20 bits, and points are merged on a finer grid


@dataclass(frozen=True)
class Lattice:
    """A regular grid of cubes over the domain."""

    resolution: float  # cubes along a side

    @property
    def step(self) -> float:
        """The side of a cube."""
        return SIDE / self.resolution

    def positions(self, nodes: np.ndarray) -> np.ndarray:
        """(..., 3) in the unit frame, of nodes given by their numbers."""
        return indices(nodes) * self.step - SIDE / 2 + SHIFT

    def places(self, points: np.ndarray) -> np.ndarray:
        """The reverse: points (..., 3) as indices, which need not be whole."""
        return (points + SIDE / 2 - SHIFT) / self.step

    def holds(self, cubes: np.ndarray) -> np.ndarray:
        """Whether each cube is in the domain. An index below 0 wraps round to a large one."""
        return np.asarray((indices(cubes) < self.resolution).all(-1))


def indices(nodes: np.ndarray) -> np.ndarray:
    """The three indices (..., 3) of nodes given by their numbers (...)."""
    return nodes[..., None] // STRIDES % 2**20


def find(cubes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Where each wanted cube is among the sorted `cubes`; len(cubes) if it is not there."""
    places = np.searchsorted(cubes, wanted)
    return np.where(cubes.take(places, mode="clip") == wanted, places, len(cubes))


def distinct(numbers: np.ndarray) -> np.ndarray:
    """As np.unique, but several times as fast, since that hashes."""
    numbers = np.sort(numbers, axis=None)
    return numbers[np.diff(numbers, prepend=numbers[:1] - 1) != 0]


def not_among(numbers: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The distinct `numbers` that are not `known`, sorted."""
    numbers = distinct(numbers)
    if not len(known):
        return numbers
    known = np.sort(known, kind="stable")  # which is fast for a few sorted runs
    return numbers[find(known, numbers) == len(known)]
