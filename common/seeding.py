"""Randomness as a function of counters, so that a checkpoint needs no generator state, only the step."""

import hashlib
import operator
import random
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Generator, Tensor

FEISTEL_ROUNDS = 6


def key(*counters: int | str) -> int:
    """A seed from names and numbers. A real hash, because with `seed + rank` different runs share streams."""
    text = repr([counter if isinstance(counter, str) else operator.index(counter) for counter in counters])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def generator(*counters: int | str) -> Generator:
    """A CPU generator whose stream depends on these names and numbers alone."""
    return Generator().manual_seed(key(*counters))


def generators(items: Iterable[int], *counters: int | str) -> list[Generator]:
    """A generator for each item, so that what it draws does not depend on its batch, its rank or the device."""
    return [generator(*counters, item) for item in items]


def shuffled(count: int, *counters: int | str) -> Tensor:
    """A permutation of range(count) that depends on the counters alone."""
    return torch.randperm(count, generator=generator(*counters), device="cpu")


def shuffled_at(places: Tensor, count: int, *counters: int | str) -> Tensor:
    """Those places of a permutation of range(count), with no table of it, so `count` may be up to 2^62.

    A Feistel network permutes the numbers of so many bits: each round adds a hash of one half of the bits to the other.
    A result beyond `count` goes through again, until it is within ("cycle walking", Black and Rogaway 2002).
    """
    half_bits = np.uint64(max((count - 1).bit_length() + 1, 2) // 2)
    half_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    round_keys = [np.uint64(key(*counters, "round", index)) for index in range(FEISTEL_ROUNDS)]

    numbers = places.numpy().astype(np.uint64)
    is_open = np.ones(len(numbers), bool)
    while is_open.any():
        left = numbers[is_open] >> half_bits
        right = numbers[is_open] & half_mask
        for round_key in round_keys:
            left, right = right, left ^ (_mixed(right + round_key) & half_mask)
        numbers[is_open] = (left << half_bits) | right
        is_open = numbers >= np.uint64(count)
    return torch.from_numpy(numbers.astype(np.int64))


def _mixed(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's hash (Steele et al. 2014). Products wrap round."""
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> np.uint64(31))


def randn(rngs: Sequence[Generator], *shape: int) -> Tensor:
    """(len(rngs), *shape) standard normal, on the CPU; row i comes from generator i."""
    return torch.stack([torch.randn(shape, generator=rng) for rng in rngs])


def rand(rngs: Sequence[Generator], *shape: int) -> Tensor:
    """Like `randn`, uniform in [0, 1)."""
    return torch.stack([torch.rand(shape, generator=rng) for rng in rngs])


def seed_torch(*counters: int | str) -> None:
    """Seed the global generators, which initialisers and dropout use. Far cheaper than torch.manual_seed."""
    seed = key(*counters)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


def seed_host(seed: int) -> None:
    """Seed the global generators of torch on the CPU, numpy and `random`, from a `key`."""
    torch.default_generator.manual_seed(seed)  # it uses the low 32 bits
    np.random.seed(seed >> 32)  # the high ones: numpy has the same algorithm, and would draw the same numbers
    random.seed(seed)


def seed_all(*counters: int | str) -> None:
    """Seed the global generators of torch on every device, numpy and `random`."""
    seed_host(key(*counters))
    seed_torch(*counters)
