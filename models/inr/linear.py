"""The baseline with no network: Gaussian DCT coefficients, closed-form posteriors, and the same blocks and coder."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from common.pixels import ceil_div
from models.inr.blocks import LOAD_UNIT, Patching, Plan, Scheme
from models.inr.candidates import kl_bits
from models.inr.sharing import Rows


class LinearModel(nn.Module):
    """The orthonormal DCT of the three principal colours of square patches, with a variance for each coefficient."""

    colour: Tensor
    axes: Tensor
    variances: Tensor

    def __init__(self, side: int) -> None:
        super().__init__()
        self.register_buffer("colour", torch.zeros(3, 1, 1))
        self.register_buffer("axes", torch.zeros(3, 3))
        self.register_buffer("variances", torch.zeros(3, side, side))
        self.side = side
        angles = math.pi / side * torch.arange(side)[:, None] * (torch.arange(side) + 0.5)
        self.dct = angles.cos() * math.sqrt(2 / side)
        self.dct[0] /= math.sqrt(2)

    def fit(self, images: Tensor) -> "LinearModel":
        """Fit to the patches of uint8 images (N, 3, H, W), or to an even few thousand of them."""
        windows = images.unfold(2, self.side, self.side).unfold(3, self.side, self.side).movedim(1, 3).flatten(0, 2)
        patches = windows[:: ceil_div(len(windows), 4096)] / 255
        self.colour.copy_(patches.mean((0, 2, 3)).view(3, 1, 1))
        self.axes.copy_(torch.linalg.eigh(patches.movedim(1, 0).flatten(1).double().cov()).eigenvectors.T)
        self.variances.copy_(self.analyse(patches).square().mean(0).clamp(min=1e-12))
        return self

    def analyse(self, patches: Tensor) -> Tensor:
        """Patches (N, 3, side, side) in [0, 1] to their coefficients, of the same shape."""
        return self.dct @ torch.einsum("kc,nchw->nkhw", self.axes, patches - self.colour) @ self.dct.T

    def synthesise(self, coefficients: Tensor) -> Tensor:
        """The inverse of `analyse`."""
        return torch.einsum("kc,nkhw->nchw", self.axes, self.dct.T @ coefficients @ self.dct) + self.colour

    def transmit(self, image: np.ndarray, payload: int, penalty: Tensor | None = None) -> np.ndarray:
        """What a decoder would make of an image (3, H, W) that was coded in `payload` bytes."""
        patching = Patching(image.shape[1:], (self.side, self.side))
        variances = self.variances.flatten()

        # Reverse water-filling: a coefficient costs log2(variance / level) / 2 bits, or nothing.
        def bits_at(level: Tensor) -> Tensor:
            return (variances / level).log2().clamp(min=0) / 2

        level = _bisect(lambda level: bits_at(level).sum(), torch.tensor(8 * payload / len(patching)))
        loads = (bits_at(level) * LOAD_UNIT).ceil().long()
        plan = Plan(Scheme(tuple(loads.tolist())), len(patching), payload)
        gains = (variances - level).clamp(min=0).sqrt()

        decoded = np.empty_like(image)
        for group in plan.groups:
            patches, _ = patching.cut(image, group)
            x = self.analyse(torch.from_numpy(patches) / 255).flatten(1)[:, plan.coded]
            indices = _code(Rows([(plan, group)], gains.device), x, gains[plan.coded], penalty)
            coefficients = torch.from_numpy(plan.values(indices.numpy())).float() * gains
            pixels = self.synthesise(coefficients.view(-1, *self.variances.shape)) * 255
            patching.paste(decoded, group, pixels.round().clamp(0, 255).byte().numpy())
        return decoded


def _code(rows: Rows, x: Tensor, gain: Tensor, penalty: Tensor | None) -> Tensor:
    """Indices for x = gain u + noise, with each block's noise chosen so that its posterior costs its bits."""

    def posterior(by_block: Tensor) -> tuple[Tensor, Tensor]:
        noise = rows.spread(by_block, len(gain))
        variance = 1 / (1 + gain**2 / noise)
        return variance * gain * x / noise, variance.log() / 2

    mean, log_std = posterior(_bisect(lambda noise: rows.sum_by_block(kl_bits(*posterior(noise))), rows.bits))
    indices = torch.zeros_like(rows.bits)
    start = 0
    for block, values in enumerate(rows.plan.blocks):
        if len(values):
            indices[:, block] = rows.code(block, mean[:, start:], log_std[:, start:], penalty)[0]
            start += len(values)
    return indices


def _bisect(falling: Callable[[Tensor], Tensor], wanted: Tensor) -> Tensor:
    """Where a falling function of positive numbers takes each wanted value."""
    log = torch.full(wanted.shape, -10.0)
    for halving in range(20):
        log += torch.where(falling(log.exp()) > wanted, 10, -10) / 2**halving
    return log.exp()
