"""Floats that a network learns in the place of pixels, such as latents or a physical field."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Generator, Tensor

from common.errors import InputError


class Values(Protocol):
    """A split's."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """(C, H, W) of a sample."""

    def draw(self, rows: np.ndarray, is_mirrored: Tensor, rngs: Sequence[Generator] | None) -> Tensor:
        """float32 (B, C, H, W). Without generators, nothing in it is random."""


def mirrored(images: Tensor, is_mirrored: Tensor) -> Tensor:
    """(B, C, H, W), with left and right swapped where `is_mirrored` (B,)."""
    return torch.where(is_mirrored.view(-1, 1, 1, 1), images.flip(-1), images)


@dataclass(frozen=True)
class Floats:
    """The values in an array (N, C, H, W), or in anything that can be indexed like one."""

    array: Any

    @property
    def shape(self) -> tuple[int, int, int]:
        """(C, H, W) of a sample."""
        _, channels, height, width = self.array.shape
        return channels, height, width

    def draw(self, rows: np.ndarray, is_mirrored: Tensor, rngs: Sequence[Generator] | None) -> Tensor:
        """float32 (B, C, H, W)."""
        values = np.asarray(self.array[rows], np.float32)
        is_finite = np.isfinite(values).all(axis=(1, 2, 3))
        if not is_finite.all():
            raise InputError(f"sample {rows[~is_finite][0]} of the data holds NaN or infinity: fill those values in")
        return mirrored(torch.from_numpy(values), is_mirrored)
