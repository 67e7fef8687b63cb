"""Pixel conventions that the methods share."""

import torch
from torch import Tensor

MOST_DB = 100.0  # what a report gives for an infinite PSNR, which JSON cannot hold


def ceil_div(number: int, divisor: int) -> int:
    """The quotient rounded up, in whole numbers throughout: how many tiles of `divisor` pixels cover `number`."""
    return (number + divisor - 1) // divisor


def psnr(prediction: Tensor, target: Tensor, peak: float = 1.0) -> Tensor:
    """PSNR in dB of each image: (..., C, H, W) -> (...). Infinite where they are equal; nothing is clipped."""
    if prediction.shape != target.shape:
        raise ValueError(f"cannot compare images of shapes {tuple(prediction.shape)} and {tuple(target.shape)}")
    error = (prediction.double() - target.double()).square().mean((-3, -2, -1))  # uint8 would wrap around
    return 10 * torch.log10(peak**2 / error)


def grid_coordinates(*sizes: int, device: torch.device | None = None) -> Tensor:
    """Centres of a grid's cells in [-1, 1]: (*sizes, len(sizes)), in the order of the axes, so (row, column) for H, W.

    Cell i of n lies at (2i + 1) / n - 1. For `grid_sample`, flip the last axis and use align_corners=False.
    """
    axes = [(2 * torch.arange(size, device=device) + 1) / size - 1 for size in sizes]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)
