"""How alike two pictures are, and two sets of features."""

import torch
import torch.nn.functional as F
from torch import Tensor

Statistics = tuple[Tensor, Tensor]  # mean (D,), covariance (D, D)


def statistics(features: Tensor) -> Statistics:
    """The mean and covariance of features (N, D), in float64."""
    chunks = features.split(2048)  # a float64 copy of FID's 50,000 would take 800 MB
    mean = torch.stack([chunk.double().sum(0) for chunk in chunks]).sum(0) / len(features)
    scatter = mean.new_zeros(len(mean), len(mean))
    for chunk in chunks:
        centred = chunk.double() - mean
        scatter.addmm_(centred.T, centred)
    return mean, scatter / (len(features) - 1)


def frechet_distance(a: Statistics, b: Statistics) -> float:
    """|m1 - m2|^2 + tr(C1 + C2 - 2 (C1^.5 C2 C1^.5)^.5). Symmetric matrices only, so no complex square root."""
    mean_a, cov_a = a
    mean_b, cov_b = b
    values, vectors = torch.linalg.eigh(cov_a)
    root_a = vectors * values.clamp(min=0).sqrt() @ vectors.T
    cross = torch.linalg.eigvalsh(root_a @ cov_b @ root_a).clamp(min=0).sqrt().sum()
    return float((mean_a - mean_b).square().sum() + cov_a.trace() + cov_b.trace() - 2 * cross)


def ssim(image: Tensor, target: Tensor) -> Tensor:
    """Wang et al. 2004 with a 7 x 7 uniform window, as in scikit-image: (B, C, H, W) in [0, 1] to (B,)."""

    def local_mean(values: Tensor) -> Tensor:
        return F.avg_pool2d(values, 7, stride=1)

    x = image.double()
    y = target.double()
    mean_x = local_mean(x)
    mean_y = local_mean(y)
    squares = mean_x**2 + mean_y**2
    unbiased = 49 / 48
    covariance = unbiased * (local_mean(x * y) - mean_x * mean_y)
    variances = unbiased * (local_mean(x * x) + local_mean(y * y) - squares)
    luminance = (2 * mean_x * mean_y + 0.01**2) / (squares + 0.01**2)
    structure = (2 * covariance + 0.03**2) / (variances + 0.03**2)
    return (luminance * structure).mean((1, 2, 3))
