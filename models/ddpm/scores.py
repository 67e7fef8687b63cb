"""Distances between two sets of images or features, and the baseline that a generator has to beat."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from common.seeding import generator, generators, randn

NEIGHBOURS = 3  # of precision and recall, as in their paper and in ADM's evaluator
TILE = 2048  # distances are taken for this many by this many points at a time: all of 50,000 would take 10 GB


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


def radii(points: Tensor) -> Tensor:
    """Each point's distance to its third nearest other point: (N, D) to (N,)."""
    result = []
    for rows in points.split(TILE):
        smallest = rows.new_full((len(rows), NEIGHBOURS + 1), torch.inf)  # one more, since a point is its own nearest
        for columns in points.split(TILE):
            candidates = torch.cat([smallest, torch.cdist(rows, columns)], dim=1)
            smallest = candidates.topk(NEIGHBOURS + 1, largest=False).values
        result.append(smallest[:, -1])
    return torch.cat(result)


def share_covered(drawn: Tensor, drawn_radii: Tensor, real: Tensor, real_radii: Tensor) -> tuple[float, float]:
    """Precision and recall (arXiv 1904.06991): each set's share that lies within the radius of a point of the other."""
    drawn_is_covered = torch.zeros_like(drawn_radii, dtype=torch.bool)
    real_is_covered = torch.zeros_like(real_radii, dtype=torch.bool)
    for first_row in range(0, len(drawn), TILE):
        rows = slice(first_row, first_row + TILE)
        for first_column in range(0, len(real), TILE):
            columns = slice(first_column, first_column + TILE)
            distances = torch.cdist(drawn[rows], real[columns])
            drawn_is_covered[rows] |= (distances <= real_radii[None, columns]).any(dim=1)
            real_is_covered[columns] |= (distances <= drawn_radii[rows, None]).any(dim=0)
    return int(drawn_is_covered.sum()) / len(drawn), int(real_is_covered.sum()) / len(real)


def inception_score(logits: Tensor, splits: int = 10) -> tuple[float, float]:
    """exp(mean KL(p(y|x) || p(y))) of logits (N, classes) (arXiv 1606.03498): mean and deviation over the splits."""
    count = len(logits)
    splits = min(splits, count)
    order = np.random.RandomState(2020).permutation(count)  # torch-fidelity's, so that the splits are the same
    scores = []
    for split in range(splits):
        members = order[split * count // splits : (split + 1) * count // splits]
        p = logits[members].double().softmax(1)
        kl = (p.xlogy(p) - p.xlogy(p.mean(0))).sum(1)
        scores.append(float(kl.mean().exp()))
    return float(np.mean(scores)), float(np.std(scores))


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
