"""Indices to pixels, identically on every machine.

Weights and sines are rounded to whole numbers, held in float64. Every sum then stays below 2^53, so it is exact in any
order, and so on any BLAS and any number of threads. All else is single IEEE operations. torch plays no part.
"""

import math
from functools import cache

import numpy as np

from models.inr.network import Architecture
from models.inr.prior import Prior

TURN, ONE, WEIGHT_ONE = 2**16, 2**15, 2**16  # a full turn of phase; a sine of 1; a weight of 1
CHUNK_PIXELS = 2**12


@cache
def sines() -> np.ndarray:
    """None is near a tie, so every machine rounds alike."""
    return np.rint(ONE * np.sin(np.arange(TURN) * (2 * math.pi / TURN)))


def _sine(phase: np.ndarray) -> np.ndarray:
    return sines().take(np.rint(phase, out=phase).astype(np.int64) & (TURN - 1))


def _features(arch: Architecture, side: int, pixels: slice) -> np.ndarray:
    """As `Architecture.features`."""
    phase = (
        np.array(arch.frequencies)[:, None] * ((2 * np.arange(*pixels.indices(side)) + 1 - side) * (TURN // 2)) / side
    )
    return _sine(np.concatenate([phase + TURN // 4, phase]))


def draw(arch: Architecture, weights: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """One network's weights (n,) to uint8 (3, *size)."""
    pieces = np.split(np.rint(weights * WEIGHT_ONE), np.cumsum([math.prod(shape) for shape in arch.shapes])[:-1])
    by_row, by_column, first_bias, *later = (
        piece.reshape(shape) for piece, shape in zip(pieces, arch.shapes, strict=True)
    )
    image = np.empty((3, *size), np.uint8)
    for left in range(0, size[1], CHUNK_PIXELS):
        across = slice(left, left + CHUNK_PIXELS)
        c = by_column @ _features(arch, size[1], across) + first_bias * ONE
        for top in range(0, size[0], step := CHUNK_PIXELS // c.shape[1]):
            down = slice(top, top + step)
            a = by_row @ _features(arch, size[0], down)
            x = (a[:, :, None] + c[:, None]).reshape(arch.hidden, -1)
            for matrix, bias in zip(later[::2], later[1::2], strict=True):
                x = matrix @ _sine(x * (TURN / (2 * math.pi) / (ONE * WEIGHT_ONE))) + bias * ONE
            image[:, down, across] = np.rint(x * (255 / (ONE * WEIGHT_ONE))).clip(0, 255).reshape(3, a.shape[1], -1)
    return image


def decode(prior: Prior, size: tuple[int, ...], payload: int, indices: np.ndarray) -> np.ndarray:
    """Indices (rows, blocks) to uint8 (3, *size)."""
    patching, plan = prior.patching(size), prior.plan(size, payload)
    image = np.empty((3, *patching.size), np.uint8)
    for group in plan.groups:
        weights = prior.centre + prior.scale * plan.values(indices[group])
        patching.paste(image, group, np.stack([draw(prior.arch, one, patching.patch) for one in weights]))
    return image.transpose(0, 2, 1) if prior.turns(size) else image
