"""Between pixel values and the amplitude of light, and scoring a reconstruction against its target."""

import math

import torch
from torch import Tensor

from common.pixels import MOST_DB, psnr
from models.similarity import ssim


def to_amplitude(srgb: Tensor) -> Tensor:
    """sRGB in [0, 1] to the square root of linear intensity."""
    return torch.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4).sqrt()


def to_srgb(amplitude: Tensor) -> Tensor:
    """What a camera would record, clipped to [0, 1]."""
    linear = amplitude.square().clamp(max=1)
    return torch.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def fitted_scale(amplitude: Tensor, target: Tensor) -> Tensor:
    """s*, which brings s * amplitude nearest to the target: (..., 1, 1). The picture's intensity goes as 1 / s*^2.

    A black target gets 1, because 0 would call any hologram perfect.
    """
    overlap = (amplitude * target).sum((-2, -1), keepdim=True)
    energy = (amplitude * amplitude).sum((-2, -1), keepdim=True)
    return torch.where(overlap > 0, overlap / energy.clamp(min=1e-20), 1)


def score(amplitude: Tensor, target: Tensor) -> dict[str, float]:
    """The scores of one picture (C, *roi). Each channel gets its own scale, and their errors are pooled."""
    scale = fitted_scale(amplitude, target)
    scaled = scale * amplitude
    seen = to_srgb(scaled)
    photo = to_srgb(target)
    return {
        "psnr_amp": min(float(psnr(scaled, target)), MOST_DB),
        "psnr_lin": min(float(psnr(scaled**2, target**2)), MOST_DB),
        "psnr_srgb": min(float(psnr(seen, photo)), MOST_DB),
        "ssim": float(ssim(seen[None], photo[None])),
        "scale": float(scale.mean()),
        "brightness": float(scale.double().pow(-2).mean()),
    }


def jump_shares(phase: Tensor) -> Tensor:
    """For each offset 2 pi k / 256, the share of neighbouring pixels that straddle the wrap from 2 pi to 0: (256,).

    A real panel cannot make that jump sharply, and scatters light there.
    """
    bins = ((phase.cpu().double() / (2 * math.pi) + 0.5) % 1 * 256).long() % 256
    changes = torch.zeros(512, dtype=torch.long)  # of the count, from one offset to the next, twice round the circle
    pairs = 0
    for a, b in ((bins[1:], bins[:-1]), (bins[:, 1:], bins[:, :-1])):
        # A pair is parted by the offsets that carry the top of its shorter arc over the wrap, but not the bottom.
        gap = (b - a) % 256
        top = torch.where(gap < 128, b, a)
        length = torch.minimum(gap, 256 - gap)
        first = (-top % 256).flatten()
        changes += first.bincount(minlength=512) - (first + length.flatten()).bincount(minlength=512)
        pairs += a.numel()
    return changes.cumsum(0).view(2, 256).sum(0) / pairs
