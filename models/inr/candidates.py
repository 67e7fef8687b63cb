"""Relative entropy coding: a block of weights is sent as the index of one of 2^bits shared draws from the prior.

The draws are a function of integers alone, so no library's generator can change them. Nothing here knows the model.
"""

import math
from functools import cache, lru_cache
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

SCORED_VALUES = 2**22  # scores at a time, which bounds the memory


def split_mix(seed: int, counters: np.ndarray) -> np.ndarray:
    """Output number `counter` of SplitMix64, as uint64."""
    x = np.uint64(seed) + (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


@cache
def quantiles() -> np.ndarray:
    """4096 times the normal distribution's 4096 mid-quantiles. None is near a tie, so every machine rounds alike."""
    return np.array([round(4096 * NormalDist().inv_cdf((k + 0.5) / 4096)) for k in range(4096)], np.int16)


def candidate(seed: int, index: np.ndarray, place: np.ndarray) -> np.ndarray:
    """Coordinate `place` of candidate `index`: standard normal, and exact in any float type."""
    counters = (index.astype(np.uint64) << np.uint64(32)) + place.astype(np.uint64)
    return quantiles()[split_mix(seed, counters) >> np.uint64(52)] / 4096


@lru_cache(maxsize=2)
def candidate_table(seed: int, bits: int, size: int, device: torch.device) -> Tensor:
    """(size, 2, 2^bits): z and z^2. A smaller block takes the first coordinates; one of fewer bits, the first draws."""
    z = torch.stack([torch.from_numpy(candidate(seed, np.arange(2**bits), np.array([j]))).float() for j in range(size)])
    return torch.stack([z, z * z], dim=1).to(device)


def kl_nats(mean: Tensor, log_std: Tensor) -> Tensor:
    """Of N(mean, std^2) from N(0, 1), for each weight."""
    return (mean**2 + (2 * log_std).exp() - 1) / 2 - log_std


def kl_bits(mean: Tensor, log_std: Tensor) -> Tensor:
    return kl_nats(mean, log_std) / math.log(2)


def log_ratios(mean: Tensor, log_std: Tensor, table: Tensor) -> Tensor:
    """log q(z) / p(z) up to a constant, for blocks (R, d) and every candidate: (R, 2^bits), as one matrix product."""
    precision = (-2 * log_std).exp()
    return torch.stack([mean * precision, (1 - precision) / 2], dim=2).flatten(1) @ table[: mean.shape[1]].flatten(0, 1)


def choose(mean: Tensor, log_std: Tensor, bits: Tensor, table: Tensor, rng: torch.Generator | None = None) -> Tensor:
    """The index (R,) to send for each block, below 2^bits[r]: the likeliest under q / p, or with `rng` A* coding's.

    A* (Flamich et al., arXiv 2201.12857) subtracts the log arrival times of a Poisson process, to draw a sample of q.
    """
    penalty = None
    if rng is not None:
        penalty = (
            torch.empty(table.shape[-1], dtype=torch.float64).exponential_(generator=rng).cumsum(0).log().to(table)
        )
    indices = torch.empty_like(bits)
    for width in bits.unique().tolist():
        for rows in (bits == width).nonzero()[:, 0].split(max(SCORED_VALUES >> width, 1)):
            scores = log_ratios(mean[rows], log_std[rows], table[..., : 2**width])
            indices[rows] = _argmax(scores if penalty is None else scores.sub_(penalty[: 2**width]))
    return indices


def _argmax(scores: Tensor) -> Tensor:
    """In two levels: on a CPU amax is vectorised and argmax is not, so argmax would cost more than the product."""
    parts = scores.view(len(scores), -1, min(scores.shape[1], 256))
    best = parts.amax(2).argmax(1)
    return best * parts.shape[2] + parts[torch.arange(len(scores), device=scores.device), best].argmax(1)
