"""One turn's values as bytes, and back. Whole numbers alone decide what they mean, and any bytes mean something.

packet:   twice the length of the code, plus 1 if there are corrections | their number, and each | the code
code:     a coarse pass over the heavy values, as often as needed | the last pass

The numbers before the code are LEB128. A correction is the gap since the last corrected value, and then a multiple of
CORRECTION_STEP to add, with its sign in the lowest bit. Corrections catch what the prior did not expect at all.
"""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cache

import numpy as np

from models.codec.context.tree import BITS, Tree
from models.codec.latent.layout import EXACT
from models.codec.varints import read_varint, varint

# A value's scale is a = exp(level / 8). Below FAINT it is not coded. Above HEAVY it needs more than a symbol, so a
# coarse pass first spends COARSE_BITS on it, and leaves it FINER levels less.
LEVELS = range(-64, 128)
FAINT = -6
HEAVY = 34
COARSE_BITS = 4
FINER = 20
CORRECTION_STEP = 2
MOST_CORRECTION = 2**21
CORRECTION_NATS = 3 * math.log(256)  # about what one costs
TOLERANCE = math.sqrt(2 * CORRECTION_NATS)  # the error whose correction just pays for itself
REACH = 4.5  # deviations up to which there are candidates enough


@dataclass(frozen=True)
class Tables:
    """By level, from the lowest of LEVELS."""

    scale: np.ndarray  # a
    deviation: np.ndarray  # sqrt(1 + a^2)
    load: np.ndarray  # 1024 times the bits that a value costs on average


@cache
def tables() -> Tables:
    """They come from `decimal`, whose exp, ln and sqrt are correctly rounded, and so the same on every machine."""
    scales = [EXACT.exp(Decimal(level / 8)) for level in LEVELS]
    variances = [EXACT.fma(a, a, 1) for a in scales]
    deviations = [EXACT.sqrt(variance) for variance in variances]
    loads = [round(EXACT.divide(EXACT.ln(variance), EXACT.divide(EXACT.ln(2), 512))) for variance in variances]
    return Tables(np.array(scales, float).astype("f4"), np.array(deviations, float).astype("f4"), np.array(loads))


def at_levels(table: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """One of the `tables`, looked up at levels that fit a signed byte."""
    by_byte = table.take(np.arange(256).astype(np.int8).astype(int) - LEVELS.start, mode="clip")
    return by_byte.take(levels)  # a negative level counts from the end


@dataclass(frozen=True)
class Pass:
    """A run of a code's bytes, and the values that it adds to."""

    numbers: np.ndarray
    scales: np.ndarray
    unit: np.ndarray  # the error that it may leave in each
    tree: Tree


def passes(levels: np.ndarray, length: int) -> Iterator[Pass]:
    """How a code of `length` bytes is spent on values of these levels (n,)."""
    numbers = np.flatnonzero(levels >= FAINT)
    levels = levels[numbers]
    while length and len(heavy := np.flatnonzero(levels > HEAVY)):
        count = min((len(heavy) * COARSE_BITS + BITS + 7) // 8, length)
        scales = at_levels(tables().scale, levels[heavy])
        levels[heavy] -= FINER
        unit = at_levels(tables().scale, levels[heavy])
        yield Pass(numbers[heavy], scales, unit, Tree.of(np.full(len(heavy), 1024), count))
        length -= count
    if length and len(numbers):
        tree = Tree.of(at_levels(tables().load, levels), length)
        yield Pass(numbers, at_levels(tables().scale, levels), np.ones(1, np.float32), tree)


def read_packet(source: io.BytesIO, levels: np.ndarray) -> np.ndarray:
    """The values a u (n,) that the next packet holds. Beyond the end of the `source` all are 0."""
    values = np.zeros(len(levels), np.float32)
    length, corrected = divmod(read_varint(source), 2)
    corrections = {}
    number = 0
    for _ in range(min(read_varint(source), len(levels), len(source.getbuffer())) if corrected else 0):
        number = (number + read_varint(source)) % len(levels)
        size, is_negative = divmod(read_varint(source), 2)
        corrections[number] = min(size * CORRECTION_STEP, MOST_CORRECTION) * (-1 if is_negative else 1)

    code = source.read(length)
    for part in passes(levels, len(code)):
        values[part.numbers] += part.scales * part.tree.decode(code[: part.tree.length])
        code = code[part.tree.length :]
    values[list(corrections)] += np.array(list(corrections.values()), np.float32)
    return values


def outliers(wanted: np.ndarray, levels: np.ndarray, tolerance: float) -> np.ndarray:
    """Whether each value is so unexpected that it is best left to a correction."""
    reach = REACH * at_levels(tables().deviation, levels)
    return np.abs(wanted) > reach.clip(min=tolerance)


def needed_nats(wanted: np.ndarray, levels: np.ndarray, tolerance: float = TOLERANCE) -> tuple[float, float]:
    """What values cost, about: the code of those that are in it, and the corrections of the outliers."""
    is_outlier = outliers(wanted, levels, tolerance)
    coded = np.flatnonzero(levels >= FAINT)
    variance = at_levels(tables().deviation, levels[coded]).astype(float) ** 2
    squares = np.where(is_outlier[coded], 0, wanted[coded]) ** 2
    kl = (np.log(variance) + (squares / variance - 1) * (1 - 1 / variance)).sum() / 2
    coarse_passes = np.ceil((levels[coded] - HEAVY).clip(min=0) / FINER).sum()
    wasted = coarse_passes * (COARSE_BITS * math.log(2) - FINER / 8)
    return float(kl + wasted), CORRECTION_NATS * int(is_outlier.sum())


def write_packet(
    wanted: np.ndarray, levels: np.ndarray, length: int, most: int, beam: int, tolerance: float = TOLERANCE
) -> bytes:
    """A packet of at most `most` bytes, whose code has `length` of them or as many as the outliers leave.

    No error within the `tolerance` is corrected.
    """
    is_outlier = outliers(wanted, levels, tolerance)
    corrections = _corrections(np.where(is_outlier, wanted, 0), tolerance, most - 1)
    length = max(min(length, most - len(corrections) - len(varint(2 * length + 1))), 0)

    left = np.where(is_outlier, 0, wanted)
    code = b""
    for part in passes(levels, length):
        chosen = part.tree.search(left[part.numbers] / part.unit, part.scales / part.unit, beam)
        left[part.numbers] -= part.scales * part.tree.decode(chosen)
        code += chosen

    errors = left + wanted * is_outlier
    corrections = _corrections(errors, tolerance, most - len(code) - len(varint(2 * len(code) + 1)))
    return (varint(2 * len(code) + bool(corrections)) + corrections + code)[:most]


def _corrections(errors: np.ndarray, tolerance: float, room: int) -> bytes:
    """Those of the largest errors beyond the tolerance, in at most `room` bytes."""
    worthwhile = np.flatnonzero(np.abs(errors) > tolerance)
    largest_first = worthwhile[np.argsort(-np.abs(errors[worthwhile]))]
    count = len(largest_first)
    while count > 0:
        numbers = np.sort(largest_first[:count])
        sizes = np.rint(np.abs(errors[numbers]) / CORRECTION_STEP).astype(int)
        pairs = np.stack([np.diff(numbers, prepend=0), 2 * sizes + (errors[numbers] < 0)], axis=1)
        written = b"".join(map(varint, [count, *pairs.ravel().tolist()]))
        if len(written) <= room:
            return written
        count = count * room // len(written)
    return b""
