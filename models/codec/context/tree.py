"""Relative entropy coding as a tree code: each symbol of a few bits chooses a candidate for a run of values.

The symbols before it decide which candidates are on offer. So a beam search can spend the bits that one run leaves over
on the next, while decoding is one look-up a value. Integers alone decide what a symbol means.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from models.inr.candidates import candidate

SEED = 22  # of the candidates
BITS = 6  # of a symbol
CHOICES = 2**BITS
BOOK_BITS = 7  # the earlier symbols pick one of 2^this books, each of CHOICES candidates
MEMORY = 10  # symbols that count in that
MIXER = np.uint64(0x9E3779B97F4A7C10)  # a multiple of 16, so a product with it forgets all but 60 bits
PLACES = 256  # coordinates of a candidate; a longer run uses them again
AT_ONCE = 32  # runs that one matrix product scores


@cache
def candidates() -> np.ndarray:
    """(PLACES, books x CHOICES), of variance 1.2. Its tails are longer than a Gaussian's, as a photo's are."""
    z = candidate(SEED, np.arange(CHOICES << BOOK_BITS), np.arange(PLACES)[:, None])
    return (z * (0.8 + 0.19 * np.abs(z))).astype(np.float32)


@cache
def _powers() -> np.ndarray:
    """(2 PLACES, books x CHOICES): z and z^2 by turns."""
    return np.stack([candidates(), candidates() ** 2], axis=1).reshape(2 * PLACES, -1)


def _books(history: np.ndarray) -> np.ndarray:
    """The book that follows each history: uint64, with a path's latest symbol in its lowest bits."""
    return (history * MIXER >> 64 - BOOK_BITS).view(np.int64)


@dataclass(frozen=True)
class Tree:
    """Which values each symbol of a code of `length` bytes stands for."""

    length: int
    order: np.ndarray  # the values' numbers, in the order that they are sent
    runs: np.ndarray  # for each of those, its symbol's number
    places: np.ndarray  # and its coordinate of that symbol's candidate

    @classmethod
    def of(cls, loads: np.ndarray, length: int) -> Self:
        """Cut values into runs of equal load. A load is 1024 times a value's bits; `length` is at least 1."""
        # A stride of the golden ratio parts neighbours, which are often harder than expected together.
        count = len(loads)
        stride = count * 618 // 1000
        while math.gcd(stride, count) != 1:
            stride += 1
        order = np.arange(count) * stride % count

        # Values lag half a symbol: the beam is still narrow at the start, and at the end only its best path counts.
        symbols = 8 * length // BITS
        ends = loads[order].cumsum()
        middles = ends - loads[order] // 2
        runs = np.minimum((2 * middles * symbols // ends[-1] + 1) // 2, symbols - 1)
        sizes = np.bincount(runs)
        places = np.arange(count) - (sizes.cumsum() - sizes)[runs]
        return cls(length, order, runs, places % PLACES)

    @property
    def symbols(self) -> int:
        """How many fit in the code."""
        return 8 * self.length // BITS

    def decode(self, code: bytes) -> np.ndarray:
        """The values z, by their numbers."""
        bits = np.unpackbits(np.frombuffer(code, np.uint8), count=self.symbols * BITS).reshape(-1, BITS)
        symbols = bits @ (1 << np.arange(BITS)[::-1])
        history = np.zeros(self.symbols, np.uint64)
        for age in range(1, MEMORY + 1):
            history[age:] |= symbols[:-age].astype(np.uint64) << np.uint64(BITS * (age - 1))
        chosen = CHOICES * _books(history) + symbols
        z = np.empty(len(self.order), np.float32)
        z[self.order] = candidates().take(self.places * candidates().shape[1] + chosen[self.runs])
        return z

    def search(self, wanted: np.ndarray, scales: np.ndarray, width: int) -> bytes:
        """The code found, with a beam of `width` paths, whose `scales` z are nearest to `wanted`."""
        # Up to a constant, log q / p is minus half the squared error: scale wanted z - scale^2 z^2 / 2.
        terms = np.stack([scales * wanted, -scales * scales / 2], axis=1, dtype=np.float32)[self.order]
        history = np.zeros(1, np.uint64)  # of each path in the beam
        totals = np.zeros(1, np.float32)
        choices = []  # for each symbol: CHOICES times each path's parent, plus its symbol
        for first in range(0, self.symbols, AT_ONCE):
            totals -= totals.max()
            for scores in self._scores(terms, first, min(first + AT_ONCE, self.symbols)):
                children = scores.take(_books(history), axis=0)  # (paths, CHOICES)
                children += totals[:, None]
                best = _highest(children.ravel(), width)
                history = history[best >> BITS] << BITS | (best & (CHOICES - 1)).view(np.uint64)
                totals = children.take(best)
                choices.append(best.astype(np.int32))

        symbols = np.empty(self.symbols, np.uint8)
        path = int(totals.argmax())
        for number in reversed(range(self.symbols)):
            path, symbols[number] = divmod(int(choices[number][path]), CHOICES)
        bits = np.unpackbits(symbols[:, None], axis=1)[:, -BITS:]
        return np.packbits(bits).tobytes().ljust(self.length, b"\0")

    def _scores(self, terms: np.ndarray, first: int, stop: int) -> np.ndarray:
        """(runs, books, CHOICES): every candidate's score, for the runs from `first` to before `stop`."""
        some = slice(*np.searchsorted(self.runs, [first, stop]))
        longest = self.places[some].max(initial=0) + 1
        by_run = np.zeros((stop - first, longest, 2), np.float32)
        np.add.at(by_run, (self.runs[some] - first, self.places[some]), terms[some])
        return (by_run.reshape(len(by_run), -1) @ _powers()[: 2 * longest]).reshape(len(by_run), -1, CHOICES)


def _highest(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` highest scores. The maxima of groups of 16 give a bar that few more pass."""
    if len(scores) <= count:
        return np.arange(len(scores))
    if len(scores) < 32 * count:
        return np.argpartition(scores, -count)[-count:]
    maxima = np.maximum.reduce(scores.reshape(16, -1))
    maxima.partition(-count)
    (places,) = (scores >= maxima[-count]).nonzero()
    return places[scores.take(places).argpartition(-count)[-count:]]
