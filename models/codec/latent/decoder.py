"""A payload to pixels, identically on every machine.

Weights and activations are rounded to whole numbers, held in float64. Every sum then stays below 2^53, so it is exact
in any order, and so on any BLAS and any number of threads. All else is single IEEE operations. No rounding tie can move
a scale, and with it the meaning of the bytes that follow. Activations are (rows, columns, channels).
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from common.pixels import ceil_div
from models.codec.latent import layout
from models.codec.latent.layout import Head
from models.codec.latent.network import ACROSS, LOG_SCALES, MOST_EDGE, PER_BLOCK
from models.codec.latent.prior import LatentPrior
from models.codec.latent.transform import BLOCK, MEANS

ONE = 2**10  # an activation of 1
WEIGHT_ONE = 2**20  # a weight of 1
MOST_ACTIVATION = 2**12 * ONE
MOST_COEFFICIENT = 2**20 * ONE
CHUNK_PIXELS = 512


@cache
def silu_table() -> np.ndarray:
    """max(x, 0) - SiLU(x) by |x|. No entry is near a tie, so every machine rounds alike."""
    x = np.arange(12 * ONE)
    return np.rint(x / (1 + np.exp(x / ONE)))


def dct_matrix(size: int) -> np.ndarray:
    """As `transform.dct`, on the weights' grid. Up to a region's patches, no entry is near a tie."""
    position = np.arange(size)[:, None] + 0.5
    frequency = np.arange(size)
    norm = np.sqrt(np.where(frequency == 0, 1, 2) / size)
    return _on_grid(np.cos(np.pi / size * position * frequency) * norm)


def _on_grid(weights: np.ndarray) -> np.ndarray:
    return np.rint(weights.astype(np.float64) * WEIGHT_ONE) / WEIGHT_ONE


def _whole(x: np.ndarray, most: int = MOST_ACTIVATION) -> np.ndarray:
    return np.rint(x, out=x).clip(-most, most, out=x)


def _silu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) - silu_table().take(np.abs(x).astype(np.int64), mode="clip")


def _enlarged(x: np.ndarray) -> np.ndarray:
    return x.repeat(ACROSS, 0).repeat(ACROSS, 1)


def _convolve(x: np.ndarray, kernel: np.ndarray, bias: np.ndarray, repeat_edge: bool = False) -> np.ndarray:
    """The input is whole, and within MOST_ACTIVATION."""
    size = kernel.shape[-1]
    margins = [(size // 2, size // 2), (size // 2, size // 2), (0, 0)]
    matrix = _on_grid(kernel).transpose(2, 3, 1, 0).reshape(-1, len(kernel))
    offset = _on_grid(bias) * ONE
    padded = np.pad(x, margins, "edge") if repeat_edge else np.pad(x, margins)
    windows = sliding_window_view(padded, (size, size), (0, 1)).transpose(0, 1, 3, 4, 2)
    result = np.empty((*x.shape[:2], len(kernel)))
    step = ceil_div(CHUNK_PIXELS, x.shape[1])
    for top in range(0, len(x), step):
        out = result[top : top + step].reshape(-1, len(kernel))
        np.matmul(np.ascontiguousarray(windows[top : top + step]).reshape(len(out), -1), matrix, out=out)
        _whole(np.add(out, offset, out=out))
    return result


def _layer(prior: LatentPrior, name: str, x: np.ndarray) -> np.ndarray:
    return _convolve(x, prior.arrays[f"{name}.weight"], prior.arrays[f"{name}.bias"])


def _shuffled(x: np.ndarray, factor: int) -> np.ndarray:
    """(rows, columns, 3 factor^2) to (3, rows factor, columns factor)."""
    rows, columns, _ = x.shape
    return x.reshape(rows, columns, 3, factor, factor).transpose(2, 0, 3, 1, 4).reshape(3, rows * factor, -1)


def levels_of(prior: LatentPrior, head: Head, h: np.ndarray, size: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """As `Scales`: the coefficients' levels (192, rows, columns), and S's hint."""
    rows, columns = (side // BLOCK for side in layout.padded(size))
    patches = (rows // ACROSS, columns // ACROSS)
    fine, coarse = np.split(_whole(h * ONE), [PER_BLOCK * rows * columns])
    f1 = _layer(prior, "scales.by_block", fine.reshape(-1, rows, columns).transpose(1, 2, 0))
    f1 += _enlarged(_layer(prior, "scales.by_patch", coarse.reshape(-1, *patches).transpose(1, 2, 0)))
    f1 += np.tile(np.rint(prior.arrays["scales.by_place"] * ONE).transpose(1, 2, 0), (*patches, 1))
    f2 = _silu(_layer(prior, "scales.hidden", _silu(_whole(f1))))
    log_scales = _layer(prior, "scales.last", np.concatenate([f1, f2], axis=2)).astype(np.int32).transpose(2, 0, 1)
    levels = np.ascontiguousarray((8 * log_scales + ONE // 2) // ONE).clip(8 * LOG_SCALES[0], 8 * LOG_SCALES[1])
    levels[MEANS[1:]] = layout.mean_levels(head.spectra or bytes(3), *patches)
    return levels, _layer(prior, "scales.hint", f2)


def _unlapped(x: np.ndarray, stages: np.ndarray) -> np.ndarray:
    """As `lapped` with `inverse`, of (3, H, W)."""
    size = stages.shape[-1]
    for _ in range(2):
        for number, matrix in enumerate(_on_grid(stages)[::-1]):
            part = x[:, size // 2 : -(size // 2)] if number % 2 else x
            part[...] = _whole(matrix @ part.reshape(3, -1, size, x.shape[2]), MOST_COEFFICIENT).reshape(part.shape)
        x = x.transpose(0, 2, 1).copy()
    return x


def _synthesise(prior: LatentPrior, t: np.ndarray) -> np.ndarray:
    down, across = map(dct_matrix, t[MEANS[1:]].shape[1:])
    t[MEANS[1:]] = _whole(_whole(down @ t[MEANS[1:]], MOST_COEFFICIENT) @ across.T, MOST_COEFFICIENT)
    t[:: BLOCK**2] = _unlapped(t[:: BLOCK**2].copy(), prior.arrays["coarse"])
    x = _unlapped(_shuffled(t.transpose(1, 2, 0), BLOCK), prior.arrays["fine"])
    return _whole(_on_grid(prior.arrays["colour"]) @ x.reshape(3, -1), MOST_COEFFICIENT).reshape(x.shape)


def _filtered(prior: LatentPrior, y: np.ndarray, hint: np.ndarray) -> np.ndarray:
    """As `Filter`."""
    _, rows, columns = y.shape
    v = y.reshape(3, rows // 2, 2, columns // 2, 2).transpose(1, 3, 0, 2, 4).reshape(rows // 2, columns // 2, 12)
    v = _convolve(_whole(v.copy()), prior.arrays["edge_kernel"], prior.arrays["after.first.bias"], repeat_edge=True)
    np.add(v, _enlarged(hint), out=v).clip(0, MOST_EDGE * ONE, out=v)
    for number in range(prior.depth):
        change = _layer(prior, f"after.layers.{number}", v)
        np.minimum(np.add(v, np.maximum(change, 0, out=change), out=v), MOST_ACTIVATION, out=v)
    return y + _shuffled(_layer(prior, "after.last", v), 2)


def decode_region(prior: LatentPrior, size: Sequence[int], code: bytes) -> np.ndarray:
    """One region's code to its pixels: uint8 (3, *size)."""
    head, code = Head.read(code, size)
    side = code[: head.side_bytes]
    code = code[head.side_bytes :]
    levels, hint = levels_of(prior, head, layout.side_blocks(size, len(side)).decode(side), size)
    head.escape(levels)
    t = np.zeros(levels.size)
    for part in layout.passes(levels.ravel(), len(code)):
        t[part.numbers] += part.scales * part.blocks.decode(code[: len(part)])
        code = code[len(part) :]
    x = _filtered(prior, _synthesise(prior, _whole(t * ONE, MOST_COEFFICIENT).reshape(levels.shape)), hint)
    pixels = np.rint(x[:, : size[0], : size[1]] * (layout.gain_of(head.gain) * 255 / ONE))
    return (pixels + np.frombuffer(head.colour, np.uint8)[:, None, None]).clip(0, 255).astype(np.uint8)


def decode(prior: LatentPrior, size: Sequence[int], payload: bytes) -> np.ndarray:
    """A payload to its image: uint8 (3, *size)."""
    image = np.empty((3, *size), np.uint8)
    regions = layout.regions(size)
    decode_one = prior.decode_region or decode_region
    for (rows, columns), code in zip(regions, layout.split(payload, len(regions)), strict=True):
        image[:, rows, columns] = decode_one(prior, image[0, rows, columns].shape, code)
    return image
