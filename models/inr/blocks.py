"""Which values are coded together, and in how many bits. Integers alone decide it. Nothing here knows the model.

An image is cut into patches, each with the same list of values. The list is dealt into blocks once. A *row* is one
block of each kind, but it takes each value from another patch: so patches share their bits, and a hard one gets more.
"""

import heapq
import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from common.pixels import ceil_div
from models.inr.candidates import candidate, split_mix

GROUP = 512  # most patches that share bits, and so that are in memory together
LOAD_UNIT = 1024  # loads are bits times this


@dataclass(frozen=True)
class Scheme:
    """The part of a prior that decides how values are dealt into blocks and coded."""

    loads: tuple[int, ...]  # each value's mean KL; one of 0 is not coded
    block_bits: int = 16
    block_size: int = 128  # most values in a block
    seed: int = 22  # of the candidates


@lru_cache(maxsize=16)
def deal(loads: tuple[int, ...], blocks: int, most: int) -> tuple[np.ndarray, ...]:
    """The values of each block: heaviest first, each to the lightest block with room. Ties go to the lower number."""
    members: list[list[int]] = [[] for _ in range(blocks)]
    heap = [(0, block) for block in range(blocks)]
    for value in sorted(range(len(loads)), key=lambda value: -loads[value]):
        if not (heap and loads[value]):
            break
        load, block = heapq.heappop(heap)
        members[block].append(value)
        if len(members[block]) < most:
            heapq.heappush(heap, (load + loads[value], block))
    return tuple(np.array(values, np.int64) for values in members)


def _spread(total: np.ndarray, parts: int) -> np.ndarray:
    """Whole numbers that add up to each `total` and differ by at most one: (..., parts)."""
    return np.diff(total[..., None] * np.arange(parts + 1) // parts)


@dataclass(frozen=True)
class Plan:
    """How `payload` bytes are spent on `patches` patches."""

    scheme: Scheme
    patches: int
    payload: int

    @cached_property
    def bits(self) -> np.ndarray:
        """(rows, blocks): the width of each index. They add up to the payload exactly."""
        rows = _spread(np.array(8 * self.payload), self.patches)
        return _spread(rows, ceil_div(int(rows.max()), self.scheme.block_bits))

    @property
    def blocks(self) -> tuple[np.ndarray, ...]:
        """The values of each block."""
        return deal(self.scheme.loads, self.bits.shape[1], self.scheme.block_size)

    @cached_property
    def coded(self) -> np.ndarray:
        """The values that are in a block, block by block. The others are 0."""
        return np.concatenate(self.blocks)

    @cached_property
    def block_of(self) -> np.ndarray:
        """The block of each value in `coded`."""
        return np.repeat(np.arange(len(self.blocks)), [len(values) for values in self.blocks])

    @property
    def groups(self) -> list[np.ndarray]:
        """The patches, and equally the rows, of each group. Interleaved, so that each has its share of hard parts."""
        count = ceil_div(self.patches, GROUP)
        return [np.arange(first, self.patches, count) for first in range(count)]

    def sources(self, size: int) -> np.ndarray:
        """(rows, coded): in a group of `size`, the patch from which each row takes each value."""
        shifts = (split_mix(0, self.coded) % np.uint64(size)).astype(np.int64)
        return (np.arange(size)[:, None] + shifts) % size

    def values(self, indices: np.ndarray) -> np.ndarray:
        """One group's indices (rows, blocks) to its patches' values (patches, values)."""
        places = np.arange(len(self.coded)) - np.searchsorted(self.block_of, self.block_of)
        values = np.zeros((len(indices), len(self.scheme.loads)))
        values[self.sources(len(indices)), self.coded] = candidate(self.scheme.seed, indices[:, self.block_of], places)
        return values


@dataclass(frozen=True)
class Patching:
    """A signal of `size` as patches of `patch`, row by row. Those at the far edges reach beyond it."""

    size: tuple[int, ...]
    patch: tuple[int, ...]

    @property
    def counts(self) -> tuple[int, ...]:
        """Patches along each axis."""
        return tuple(map(ceil_div, self.size, self.patch))

    def __len__(self) -> int:
        return math.prod(self.counts)

    def view(self, image: np.ndarray, number: int) -> np.ndarray:
        """The part of a signal (channels, *size) that lies in this patch."""
        starts = np.multiply(np.unravel_index(number, self.counts), self.patch)
        return image[:, *map(slice, starts, starts + self.patch)]

    def cut(self, image: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Patches (N, C, *patch), with the edges repeated outwards, and the size (N, axes) of what is inside."""
        views = [self.view(image, number) for number in numbers]
        inside = np.array([view.shape[1:] for view in views])
        margins = ([(0, more) for more in (0, *missing)] for missing in self.patch - inside)
        return np.stack([np.pad(view, margin, "edge") for view, margin in zip(views, margins, strict=True)]), inside

    def paste(self, image: np.ndarray, numbers: np.ndarray, patches: np.ndarray) -> None:
        """The inverse of `cut`: write these patches into the image, less what lies outside it."""
        for number, patch in zip(numbers, patches, strict=True):
            view = self.view(image, number)
            view[...] = patch[*map(slice, view.shape)]
