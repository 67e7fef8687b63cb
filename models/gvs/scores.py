"""Scores of label maps and disparity."""

import torch
from torch import Tensor


def confusion(predicted: Tensor, true: Tensor, classes: int) -> Tensor:
    """(C, C + 1) counts by true and predicted class. Unlabelled truth is left out; the last column predicts nothing."""
    pairs = true.long() * (classes + 1) + predicted.clamp(max=classes)
    return pairs[true < classes].bincount(minlength=classes * (classes + 1)).view(classes, -1)


def label_scores(counts: Tensor) -> dict[str, float]:
    """The mean IoU and the accuracy of a `confusion` matrix."""
    right = counts.diag().double()
    unions = counts.sum(1) + counts.sum(0)[:-1] - counts.diag()
    return {
        "miou": float((right / unions).nanmean().nan_to_num()),
        "accuracy": float(right.sum() / counts.sum().clamp(min=1)),
    }


def disparity_error(predicted: Tensor, true: Tensor, pixels_per_rho: Tensor, weights: Tensor | float = 1) -> Tensor:
    """(B,): the weighted mean error in pixels of inverse depths (B, H, W), where the truth is known."""
    known = true.isfinite()
    errors = weights * torch.where(known, predicted - true.nan_to_num(), 0).abs()
    return pixels_per_rho * errors.sum((1, 2)) / (weights * known).sum((1, 2)).clamp(min=1e-6)
