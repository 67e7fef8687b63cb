"""Indices to pixels, identically on every machine.

Weights and sines are rounded to whole numbers, held in float64. Every sum then stays below 2^53, so it is exact in any
order, and so on any BLAS and any number of threads. All else is single IEEE operations.
"""

import math
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from models.inr.network import Architecture, places_of_rows
from models.inr.prior import MOST_WEIGHT, Prior
from models.inr.recombiner import Extended, additions_of

TURN = 2**16  # a full turn of phase
ONE = 2**15  # a sine of 1
WEIGHT_ONE = 2**16  # a weight of 1
CHUNK_PIXELS = 2**12


@cache
def sines() -> np.ndarray:
    """The table of sines, as whole numbers. None is near a tie, so every machine rounds alike."""
    return np.rint(ONE * np.sin(np.arange(TURN) * (2 * math.pi / TURN)))


def _sine(phase: np.ndarray) -> np.ndarray:
    return sines().take(np.rint(phase, out=phase).astype(np.int64) & (TURN - 1))


def _features(arch: Architecture, side: int, pixels: np.ndarray) -> np.ndarray:
    """As `Architecture.features`."""
    centres = 2 * pixels + 1 - side  # in [-side, side]
    phase = np.array(arch.frequencies)[:, None] * (centres * (TURN // 2)) / side
    return _sine(np.concatenate([phase + TURN // 4, phase]))


def draw(arch: Architecture, weights: np.ndarray, size: tuple[int, ...], extra: np.ndarray | None = None) -> np.ndarray:
    """`render` in whole numbers: one network's weights (n,) to (channels, *size), in uint8 or a signal's uint16.

    `extra` is (hidden, *size), and is added to layer 1's output.
    """
    pieces = np.split(np.rint(weights * WEIGHT_ONE), np.cumsum([math.prod(shape) for shape in arch.shapes])[:-1])
    matrices = [piece.reshape(shape) for piece, shape in zip(pieces, arch.shapes, strict=True)]
    by_row, by_column, first_bias, *later = matrices
    *leading, width = size
    image = np.empty((arch.channels, math.prod(leading), width), np.uint16 if arch.for_signals else np.uint8)
    white = np.iinfo(image.dtype).max
    for left in range(0, width, CHUNK_PIXELS):
        across = slice(left, left + CHUNK_PIXELS)
        c = by_column @ _features(arch, width, np.arange(*across.indices(width))) + first_bias * ONE
        step = CHUNK_PIXELS // c.shape[1]
        for top in range(0, image.shape[1], step):
            down = slice(top, top + step)
            rows = np.arange(*down.indices(image.shape[1]))
            by_axis = map(partial(_features, arch), leading, places_of_rows(leading, rows))
            a = by_row @ np.concatenate([np.zeros((0, len(rows))), *by_axis])
            x = a[:, :, None] + c[:, None]
            if extra is not None:
                x += extra[:, down, across] * (ONE * WEIGHT_ONE)
            x = x.reshape(arch.hidden, -1)
            for matrix, bias in zip(later[::2], later[1::2], strict=True):
                x = matrix @ _sine(x * (TURN / (2 * math.pi) / (ONE * WEIGHT_ONE))) + bias * ONE
            image[:, down, across] = (
                np.rint(x * (white / (ONE * WEIGHT_ONE))).clip(0, white).reshape(len(x), len(rows), -1)
            )
    return image.reshape(-1, *size)


def _on_grid(x: Tensor) -> Tensor:
    return (x.clamp(-MOST_WEIGHT, MOST_WEIGHT) * WEIGHT_ONE).round() / WEIGHT_ONE


@torch.inference_mode()
def draw_extended(prior: Prior, arch: Extended, values: np.ndarray) -> list[np.ndarray]:
    """RECOMBINER's `Additions` in whole numbers: the coded values (tiles, n) to each tile, uint8 (3, *tile)."""
    additions = additions_of(arch, prior.shared).double()
    for parameter in additions.parameters():
        parameter.copy_(_on_grid(parameter))
    matrices, encodings = additions.expand(torch.from_numpy(values), _on_grid)
    weights = torch.cat([matrix.flatten(1) for matrix in matrices], dim=1)[:, : arch.plain.weights].numpy()
    if encodings is None:
        return [(prior.draw or draw)(arch.plain, one, arch.tile) for one in weights]
    extras = (torch.tensordot(matrix, own, dims=1).numpy() for matrix, own in zip(matrices[-1], encodings, strict=True))
    return [draw(arch.plain, one, arch.tile, extra) for one, extra in zip(weights, extras, strict=True)]


def decode(prior: Prior, size: tuple[int, ...], payload: int, indices: np.ndarray) -> np.ndarray:
    """Indices (rows, blocks) to (channels, *size), as `draw` gives them."""
    patching = prior.patching(size)
    plan = prior.plan(size, payload)
    draw_patch = prior.draw or draw
    image = np.empty((prior.arch.channels, *patching.size), np.uint16 if prior.arch.for_signals else np.uint8)
    for group in plan.groups:
        weights = prior.centre + prior.scale * plan.values(indices[group])
        if isinstance(prior.arch, Extended):
            patches = draw_extended(prior, prior.arch, weights)
        else:
            patches = [draw_patch(prior.arch, one, patching.patch) for one in weights]
        patching.paste(image, group, np.stack(patches))
    return image.transpose(0, 2, 1) if prior.is_transposed(size) else image
