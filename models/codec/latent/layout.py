"""What each byte of a payload means. Whole numbers alone decide it, and any bytes at all mean something.

payload:  the lengths of all regions' codes but the last, 3 bytes each | the codes
code:     gain | mean colour (3) | the spectra of the patches' means (3, unless there is one patch)
          | twice the number of h's bytes, plus 1 if there are escapes (1 to 3) | their number (2), and each (3 or 4)
          | h's bytes | a coarse pass over the heavy coefficients, as often as needed | the last pass
"""

import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Context, Decimal
from functools import cache
from itertools import accumulate, pairwise, product
from typing import Self

import numpy as np

from common.pixels import ceil_div
from models.codec.latent.beam import MOST_VALUES, Blocks, deal
from models.codec.latent.network import ACROSS, PER_BLOCK, side_size
from models.codec.latent.transform import PATCH

REGION = 1024  # the longest side of a part that is coded by itself
LENGTH_BYTES = 3
# A coefficient's scale is a = exp(level / 8). Below FAINT it is not coded. Above HEAVY it needs more than a byte, so a
# coarse pass first codes it at WIDER levels more, which reaches outliers, and leaves it FINER levels less.
FAINT = -11
HEAVY = 40
WIDER = 3
FINER = 22
LEVELS = 128
COARSE_BITS = 4.75  # that such a pass spends on a value
EXACT = Context(prec=40)  # Decimal's exp and ln are correctly rounded, so they are the same on every machine


@cache
def _tables() -> tuple[np.ndarray, np.ndarray]:
    """From level FAINT - 1 up: a, and 1024 times the bits that it costs on average."""
    scales = [EXACT.exp(Decimal(level / 8)) for level in range(FAINT, LEVELS + WIDER)]
    loads = [round(EXACT.divide(EXACT.ln(EXACT.fma(a, a, 1)), EXACT.divide(EXACT.ln(2), 512))) for a in scales]
    return np.array([0, *map(float, scales)]), np.array([0, *loads])


def scale_of(levels: np.ndarray) -> np.ndarray:
    """The scale a of each level. It is 0 below FAINT."""
    return _tables()[0].take(levels - (FAINT - 1), mode="clip")


def gain_of(byte: int) -> float:
    """The deviation of the coding noise, where white is 1: 2^(byte / 20 - 10)."""
    return float(EXACT.exp(EXACT.multiply(EXACT.ln(2), EXACT.divide(byte - 200, 20))))


def gain_byte(gain: float) -> int:
    """The byte whose `gain_of` is nearest to this gain."""
    return min(max(round(20 * math.log2(gain)) + 200, 0), 255)


def padded(size: Sequence[int]) -> tuple[int, int]:
    """A size, rounded up to whole patches."""
    return ceil_div(size[0], PATCH) * PATCH, ceil_div(size[1], PATCH) * PATCH


def patch_count(size: Sequence[int]) -> int:
    """How many patches cover this size."""
    return math.prod(padded(size)) // PATCH**2


def regions(size: Sequence[int]) -> list[tuple[slice, slice]]:
    """The parts of an image that are coded by themselves: row by row, and as equal as whole patches allow."""

    def parts(side: int) -> list[slice]:
        patches = ceil_div(side, PATCH)
        count = ceil_div(side, REGION)
        borders = [min(patches * number // count * PATCH, side) for number in range(count + 1)]
        return [slice(*ends) for ends in pairwise(borders)]

    return list(product(parts(size[0]), parts(size[1])))


def least_bytes(size: Sequence[int]) -> int:
    """Of one region's code: its head, and room for all of h."""
    return 12 + 3 * patch_count(size)


def join(codes: Sequence[bytes]) -> bytes:
    """The regions' codes as one payload."""
    return b"".join([*(len(code).to_bytes(LENGTH_BYTES, "little") for code in codes[:-1]), *codes])


def split(payload: bytes, count: int) -> list[bytes]:
    """The inverse of `join`, for `count` regions."""
    starts = range(0, LENGTH_BYTES * (count - 1), LENGTH_BYTES)
    lengths = [int.from_bytes(payload[start : start + LENGTH_BYTES], "little") for start in starts]
    return [payload[start:end] for start, end in pairwise([*accumulate(lengths, initial=starts.stop), len(payload)])]


@dataclass(frozen=True)
class Head:
    """The fields at the start of a region's code."""

    gain: int
    colour: bytes
    spectra: bytes
    side_bytes: int
    escapes: tuple[tuple[int, int], ...] = ()  # (a coefficient's number, its level): where h says far too little

    @staticmethod
    def widths(size: Sequence[int], length: int) -> tuple[list[int], int]:
        """The bytes of the fixed fields, and of an escape, in a code of `length` bytes. h takes at most half of it."""
        spectra = 3 if patch_count(size) > 1 else 0
        side_count = 1 if length < 2**8 else 2 if length < 2**16 else 3
        coefficients = 3 * math.prod(padded(size))
        escape = 4 if coefficients > 2**16 else 3
        return [1, 3, spectra, side_count], escape

    def to_bytes(self, size: Sequence[int], length: int) -> bytes:
        """The head of a code of `length` bytes, for a region of this size."""
        fixed, each = self.widths(size, length)
        numbers = [(2 * self.side_bytes + bool(self.escapes), fixed[-1])]
        if self.escapes:
            numbers += [(len(self.escapes), 2), *((256 * number + level, each) for number, level in self.escapes)]
        return bytes([self.gain, *self.colour, *self.spectra]) + b"".join(x.to_bytes(n, "little") for x, n in numbers)

    @classmethod
    def read(cls, code: bytes, size: Sequence[int]) -> tuple[Self, bytes]:
        """The head of a code, and the rest of that code. Beyond its end come zeros."""
        source = io.BytesIO(code)
        fixed, each = cls.widths(size, len(code))
        gain, colour, spectra, side = (source.read(width).ljust(width, b"\0") for width in fixed)
        side_bytes, escaped = divmod(int.from_bytes(side, "little"), 2)
        count = int.from_bytes(source.read(2), "little") if escaped else 0
        entries = source.read(each * count)
        escapes = [divmod(int.from_bytes(entries[i : i + each], "little"), 256) for i in range(0, len(entries), each)]
        return cls(gain[0], colour, spectra, side_bytes, tuple(escapes)), source.read()

    def escape(self, levels: np.ndarray) -> None:
        """Give the escaped coefficients their own levels, in place."""
        for number, level in self.escapes:
            levels.flat[number % levels.size] = level % LEVELS


def side_blocks(size: Sequence[int], count: int) -> Blocks:
    """How the side latents h are dealt to `count` bytes."""
    loads = np.full(side_size(*padded(size)), 256)
    loads[patch_count(size) * PER_BLOCK * ACROSS**2 :] *= 4  # a patch's latents carry more than a block's
    return deal(loads, count)


def least_side_bytes(size: Sequence[int]) -> int:
    """The fewest bytes whose blocks have room for all of h."""
    return ceil_div(side_size(*padded(size)), MOST_VALUES)


def mean_levels(spectra: bytes, rows: int, columns: int) -> np.ndarray:
    """(len(spectra), rows, columns), for the DCT of the patches' means: a power law, of a byte's height and slope."""
    spectrum = np.frombuffer(spectra, np.uint8).astype(np.int64)[:, None, None]
    order = np.outer(np.arange(1, rows + 1), np.arange(1, columns + 1))
    fall = np.searchsorted(scale_of(np.arange(LEVELS)), order)  # 8 log(order), rounded up
    levels = 2 * (spectrum >> 2) - (2 + (spectrum & 3)) * fall // 4
    levels[:, 0, 0] = FAINT - 1  # the head has the mean of all
    return levels


@dataclass(frozen=True)
class Pass:
    """A run of bytes, and the coefficients that it adds to."""

    numbers: np.ndarray  # of the coefficients that it adds to
    scales: np.ndarray
    left: np.ndarray  # the deviation of what it leaves of each
    blocks: Blocks

    def __len__(self) -> int:
        return len(self.blocks.members)


def passes(levels: np.ndarray, length: int) -> Iterator[Pass]:
    """How `length` bytes are spent on coefficients of these levels (n,)."""
    levels = levels.copy()
    while length > 1:
        heavy = np.flatnonzero(levels > HEAVY)
        if not len(heavy):
            break
        count = min(1 + math.ceil(len(heavy) * COARSE_BITS / 8), length - 1)
        blocks = deal(np.full(len(heavy), round(1024 * COARSE_BITS)), count)
        yield Pass(heavy, scale_of(levels[heavy] + WIDER), scale_of(levels[heavy] - FINER), blocks)
        levels[heavy] -= FINER
        length -= count
    coded = np.flatnonzero(levels >= FAINT)
    loads = _tables()[1][levels[coded] - (FAINT - 1)]
    yield Pass(coded, scale_of(levels[coded]), np.ones(len(coded)), deal(loads, length))
