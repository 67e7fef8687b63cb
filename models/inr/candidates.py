"""Relative entropy coding: a block of weights is sent as the index of one of 2^bits shared draws from the prior.

The draws are a function of integers alone, so no library's generator can change them. Nothing here knows the model.
"""

import math
from functools import cache, lru_cache
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from models.inr.network import pointwise

# Scores to work out at a time: what fits a CPU's cache, or a GPU's memory.
CPU_SCORES = 2**18
GPU_SCORES = 2**25


def split_mix(seed: int, counters: np.ndarray) -> np.ndarray:
    """Output number `counter` of SplitMix64, as uint64."""
    x = np.uint64(seed) + (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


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
    """(2^bits, size, 2): z and z^2. A smaller block takes the first coordinates; one of fewer bits, the first draws."""
    z = torch.stack([torch.from_numpy(candidate(seed, np.arange(2**bits), np.array([j]))).float() for j in range(size)])
    return torch.stack([z.T, z.T**2], dim=2).to(device)


def kl_nats(mean: Tensor, log_std: Tensor) -> Tensor:
    """The KL divergence of N(mean, std^2) from N(0, 1), for each weight."""
    return (mean**2 + (2 * log_std).exp() - 1) / 2 - log_std


def kl_bits(mean: Tensor, log_std: Tensor) -> Tensor:
    """`kl_nats`, in bits."""
    return kl_nats(mean, log_std) / math.log(2)


def log_ratio_terms(mean: Tensor, log_std: Tensor) -> Tensor:
    """Up to a constant, log q(z) / p(z) is these (R, 2 d) times z and z^2: all candidates are one matrix product."""
    precision = (-2 * log_std).exp()
    return torch.stack([mean * precision, (1 - precision) / 2], dim=2).flatten(1)


def log_arrival_times(bits: int, rng: torch.Generator) -> Tensor:
    """Of a Poisson process: (2^bits,). Subtracting them makes the best candidate a sample of q, which is A* coding."""
    return torch.empty(2**bits, dtype=torch.float64).exponential_(generator=rng).cumsum(0).log().float()


def choose(mean: Tensor, log_std: Tensor, bits: Tensor, table: Tensor, penalty: Tensor | None = None) -> Tensor:
    """The index (R,) to send for each block, below 2^bits[r]: the highest log q / p, less the `penalty` if any."""
    indices = torch.empty_like(bits)
    for width in bits.unique().tolist():
        rows = (bits == width).nonzero()[:, 0]
        terms = log_ratio_terms(mean[rows], log_std[rows])
        fitting = (GPU_SCORES if mean.is_cuda else CPU_SCORES) // len(rows)
        at_once = min(2 ** fitting.bit_length(), 2**width)  # candidates; a power of two divides their number
        winners = []
        for start in range(0, 2**width, at_once):
            part = slice(start, start + at_once)
            scores = pointwise(table[part, : mean.shape[1]].flatten(1), terms)  # (candidates, R)
            winners.append(_column_maxima(scores if penalty is None else scores.sub_(penalty[part, None])))
        values, places = (torch.stack(parts) for parts in zip(*winners, strict=True))
        best = values.argmax(0, keepdim=True)
        indices[rows] = (best * at_once + places.gather(0, best))[0]
    return indices


def _column_maxima(scores: Tensor) -> tuple[Tensor, Tensor]:
    """`scores.max(0)` in two levels. On a CPU only amax is vectorised, and max would cost more than the product."""
    runs = scores.view(-1, min(len(scores), 128), scores.shape[1])
    values, run = runs.amax(1).max(0)
    return values, run * runs.shape[1] + runs[run, :, torch.arange(len(run), device=run.device)].argmax(1)
