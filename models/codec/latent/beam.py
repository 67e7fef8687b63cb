"""Relative entropy coding, a byte to a block, with a beam search over the blocks.

A byte chooses among 256 candidates, and all earlier bytes decide which 256 of a shared table of 65,536 those are. So a
search over many paths can spend the bits that one block leaves over on the next, while decoding is one look-up a block.
Integers alone decide what a byte means.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from models.inr.candidates import candidate, split_mix

SEED = 22  # of the candidates
MOST_VALUES = 96  # in a block
AT_ONCE = 32  # blocks that one matrix product scores


@dataclass(frozen=True)
class Blocks:
    """Which of so many `values` each byte of a code stands for."""

    members: np.ndarray  # (blocks, places): the values' numbers, or -1
    values: int

    def decode(self, code: bytes) -> np.ndarray:
        """The values, which are standard normal a priori. Those in no block are 0."""
        state = 0  # a hash of the bytes so far; its top byte picks this block's 256 candidates
        indices = np.empty(len(code), np.int64)
        for block, byte in enumerate(code):
            indices[block] = 256 * (state >> 56) + byte
            state = _next_state(state, byte)
        z = np.zeros(self.values)
        block_of, place = np.nonzero(self.members >= 0)
        z[self.members[block_of, place]] = candidate(SEED, indices[block_of], place)
        return z

    def search(self, linear: np.ndarray, square: np.ndarray, width: int, keep: int = 1) -> list[bytes]:
        """The `keep` codes found with the highest sum of linear z + square z^2 over the values, best first."""
        terms = np.pad(np.stack([linear, square], axis=1, dtype=np.float32), ((0, 1), (0, 0)))  # row -1 counts nothing
        table = _table()[: 2 * self.members.shape[1]]
        states = np.zeros(1, np.uint64)  # of the paths in the beam
        totals = np.zeros(1, np.float32)
        history = []  # for each block: 256 times each path's parent, plus its byte
        for first in range(0, len(self.members), AT_ONCE):
            some = terms[self.members[first : first + AT_ONCE]]
            for scores in (some.reshape(len(some), len(table)) @ table).reshape(-1, 256, 256):
                children = scores.take(states >> np.uint64(56), axis=0)  # (paths, bytes)
                children += (totals - totals.max())[:, None]
                best = _highest(children.ravel(), width)
                states = split_mix(states[best >> 8], best & 255)
                totals = children.take(best)
                history.append(best.astype(np.int32))
        paths = np.argsort(-totals, kind="stable")[:keep]
        codes = np.empty((len(paths), len(history)), np.uint8)
        for block in reversed(range(len(history))):
            paths, codes[:, block] = np.divmod(history[block][paths], 256)
        return [code.tobytes() for code in codes]


def deal(loads: np.ndarray, blocks: int) -> Blocks:
    """Even out whole-number loads over the blocks: heaviest first, in rounds. A value of load 0 is in no block."""
    waiting = np.flatnonzero(loads)
    heaviest_first = (~loads[waiting]).astype(np.uint64) << np.uint64(48)
    tie_break = split_mix(0, waiting) >> np.uint64(16)
    waiting = waiting[np.argsort(heaviest_first | tie_break, kind="stable")]

    totals = np.zeros(blocks, np.int64)
    members = np.full((blocks, MOST_VALUES), -1)
    if blocks > 1:  # the first block has only 256 candidates, and of the last only the best counts
        totals[[0, -1]] = np.array([1, -1]) * (2 * int(loads.sum()) // (5 * blocks))
    filled = np.zeros(blocks, np.int64)
    while len(waiting):
        free = np.flatnonzero(filled < MOST_VALUES)
        if not len(free):
            break
        free = free[np.argsort(totals[free], kind="stable")]
        takers = free[totals[free] <= totals[free[0]] + loads[waiting[0]]][: len(waiting)]
        members[takers, filled[takers]] = waiting[: len(takers)]
        waiting = waiting[len(takers) :]
        totals[takers] += loads[members[takers, filled[takers]]]
        filled[takers] += 1
    # Heavy values side by side would empty the beam.
    members[1:-1] = members[1:-1][np.argsort(split_mix(0, np.arange(blocks)[1:-1]))]
    return Blocks(members[:, : filled.max(initial=0)], len(loads))


def _next_state(state: int, byte: int) -> int:
    """`split_mix(state, byte)`, which is slow on single numbers."""
    x = (state + (byte + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB % 2**64
    return x ^ (x >> 31)


@cache
def _table() -> np.ndarray:
    """(2 x places, 65536): z and z^2."""
    by_place = [candidate(SEED, np.arange(2**16), np.array([place])) for place in range(MOST_VALUES)]
    z = np.stack(by_place, dtype=np.float32)
    return np.stack([z, z**2], axis=1).reshape(-1, 2**16)


def _highest(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` highest scores. The maxima of groups of 64 give a bar that few more pass."""
    if len(scores) <= count:
        return np.arange(len(scores))
    if len(scores) < 128 * count:
        return np.argpartition(scores, -count)[-count:]
    places = np.flatnonzero(scores >= np.partition(scores.reshape(64, -1).max(0), -count)[-count])
    return places[np.argpartition(scores[places], -count)[-count:]]
