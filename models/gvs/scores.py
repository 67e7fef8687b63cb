"""Errors and scores of label maps, disparity and photos."""

import torch
import torch.nn.functional as F
from torch import Tensor

from models.gvs.layers import in_fp32, one_hot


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


def pixel_weights(labels: Tensor, num_classes: int, balance: float) -> Tensor:
    """(B, H, W): with a `balance` above 0, a pixel of a small class weighs more. One without a label weighs 0."""
    classes = one_hot(labels, num_classes)  # (B, C, H, W)
    areas = classes.sum(dim=(2, 3), keepdim=True).clamp(min=1)
    return (classes * areas**-balance).sum(dim=1)


def pixel_error(fake: Tensor, real: Tensor, labels: Tensor, num_classes: int, balance: float) -> Tensor:
    """(B,): the mean absolute error of photos (B, 3, H, W). With a `balance`, by `pixel_weights` of their labels."""
    errors = (fake - real).abs()
    if balance:
        weights = pixel_weights(labels, num_classes, balance)[:, None]
        errors = errors * (weights / weights.mean(dim=(2, 3), keepdim=True).clamp(min=1e-12))
    return errors.mean(dim=(1, 2, 3))


def contrast_error(fake: Tensor, real: Tensor, classes: Tensor, tiles: int = 4) -> Tensor:
    """(B,): how much the fine contrast of photos (B, 3, H, W) differs, for each of the `classes` (B, C, H, W) and tile.

    A label map does not say where windows and joints are, so the pixels' error is least without any. This asks for as
    many of them, wherever they are. Dark lines and light lines count apart.
    """
    neighbours = F.avg_pool2d(classes.contiguous(), 3, stride=1)
    inside = (neighbours > 0.999).float()  # (B, C, H - 2, W - 2): away from the edges between classes

    def by_tile(maps: Tensor) -> Tensor:
        rows, columns = (side // tiles for side in maps.shape[2:])
        cells = maps[..., : tiles * rows, : tiles * columns].unflatten(2, (tiles, rows)).unflatten(4, (tiles, columns))
        return cells.permute(0, 2, 4, 1, 3, 5).flatten(4).flatten(1, 2)  # (B, tiles^2, channels, pixels)

    members = by_tile(inside)
    areas = members.sum(3, keepdim=True)

    def contrasts(photos: Tensor) -> Tensor:
        grey = photos.float().mean(1, keepdim=True)
        bends = torch.cat([grey.diff(2, dim=2)[..., 1:-1], grey.diff(2, dim=3)[..., 1:-1, :]], dim=1)
        energies = torch.cat([bends.relu(), (-bends).relu()], dim=1).square()
        return (members @ by_tile(energies).mT / areas.clamp(min=1) + 1e-5) ** 0.25  # so that faint lines count too

    with in_fp32(fake):
        errors = (contrasts(fake) - contrasts(real)).abs().mean(3, keepdim=True)
    return (areas * errors).sum((1, 2, 3)) / areas.sum((1, 2, 3)).clamp(min=1)
