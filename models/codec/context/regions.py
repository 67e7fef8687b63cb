"""A large image in parts, which bounds the memory.

The context sees one region at a time. The blocks' transform and the last filter reach across the regions' borders, so
that no seam shows: they work on a region with a margin, and only the inside of their result is kept.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor

from common.runtime.devices import release_freed_memory
from models.codec.latent import layout
from models.codec.latent.transform import BLOCK, PATCH

MARGIN = 32  # pixels. The transform reaches 16 beyond a block, and the last filter as far again

Array = TypeVar("Array", Tensor, np.ndarray)


@dataclass(frozen=True)
class Region:
    """A rectangle of pixels."""

    top: int
    bottom: int
    left: int
    right: int

    @property
    def patches(self) -> tuple[int, int]:
        """Its rows and columns of patches."""
        return (self.bottom - self.top) // PATCH, (self.right - self.left) // PATCH

    def with_margin(self, size: Sequence[int], margin: int = MARGIN) -> "Region":
        """With a margin round it, as far as an image of this size has one."""
        rows, columns = layout.padded(size)
        top, left = max(self.top - margin, 0), max(self.left - margin, 0)
        return Region(top, min(self.bottom + margin, rows), left, min(self.right + margin, columns))

    def within(self, outer: "Region") -> "Region":
        """The same pixels, counted from the corner of `outer`."""
        return Region(self.top - outer.top, self.bottom - outer.top, self.left - outer.left, self.right - outer.left)

    def pixels(self, x: Array) -> Array:
        """A view of its part of (..., H, W)."""
        return x[..., self.top : self.bottom, self.left : self.right]

    def blocks(self, x: Tensor) -> Tensor:
        """A view of its part of (..., H/8, W/8)."""
        return x[..., self.top // BLOCK : self.bottom // BLOCK, self.left // BLOCK : self.right // BLOCK]


def one_at_a_time(size: Sequence[int]) -> Iterator[Region]:
    """The `regions`, for work that needs much memory. With several, what each has freed is given back."""
    parts = regions(size)
    for region in parts:
        yield region
        if len(parts) > 1:
            release_freed_memory()


def regions(size: Sequence[int]) -> list[Region]:
    """Of an image padded to whole patches: row by row, and at most 1,024 pixels each way."""
    parts = layout.regions(layout.padded(size))
    return [Region(rows.start, rows.stop, columns.start, columns.stop) for rows, columns in parts]
