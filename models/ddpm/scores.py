"""Distances between two sets of images or features, and the baseline that a generator has to beat."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from common.seeding import generator, generators, randn
from models.similarity import Statistics as Statistics
from models.similarity import frechet_distance as frechet_distance
from models.similarity import statistics as statistics


def kernel_distance(a: Tensor, b: Tensor, subsets: int = 100, size: int = 1000) -> float:
    """KID (arXiv 1801.01401): unbiased MMD^2 with the kernel (x.y / D + 1)^3, averaged over random subsets."""
    size = min(size, len(a), len(b))
    if size == len(a) == len(b):  # the subsets would all be the same
        subsets = 1
    rng = generator("kid")

    def kernel(p: Tensor, q: Tensor) -> Tensor:
        return (p @ q.T / p.shape[1] + 1) ** 3  # (size, size)

    total = 0.0
    for _ in range(subsets):
        x = a[torch.randperm(len(a), generator=rng)[:size]].double()
        y = b[torch.randperm(len(b), generator=rng)[:size]].double()
        xx = kernel(x, x)
        yy = kernel(y, y)
        within = (xx.sum() - xx.trace() + yy.sum() - yy.trace()) / (size * (size - 1))  # no sample with itself
        between = kernel(x, y).mean()
        total += float(within - 2 * between)
    return total / subsets


def nearest(queries: Tensor, candidates: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """For each uint8 query image, the RMS distance in grey levels to its nearest candidate, and that one's index."""
    flat = queries.flatten(1).double()  # exact for whole numbers, so a copy is at distance 0
    best = flat.new_full((len(flat),), torch.inf)
    index = flat.new_zeros(len(flat), dtype=torch.long)
    offset = 0  # of the chunk among all candidates
    for chunk in candidates:
        distance, where = torch.cdist(flat, chunk.to(flat.device).flatten(1).double()).min(1)
        index = torch.where(distance < best, where + offset, index)
        best = best.minimum(distance)
        offset += len(chunk)
    return best.cpu() / flat.shape[1] ** 0.5, index.cpu()


def fit_gaussian(images: Tensor) -> Callable[[range], Tensor]:
    """Fit a full-covariance Gaussian to uint8 images, and return a function that draws the given samples from it."""
    flat = images.flatten(1).float()
    mean = flat.mean(0)
    # A random mix of the centred images has exactly their covariance, so no D x D matrix is needed.
    basis = flat.sub_(mean).div_(max(len(flat) - 1, 1) ** 0.5)  # (N, D)

    def draw(indices: range) -> Tensor:
        samples = mean + randn(generators(indices, "gaussian"), len(basis)) @ basis
        return samples.round().clamp(0, 255).byte().view(-1, *images.shape[1:])

    return draw
