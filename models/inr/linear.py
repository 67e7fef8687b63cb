"""The baseline with no network: Gaussian DCT coefficients, closed-form posteriors, and the same blocks and coder."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy import fft
from torch import Tensor, nn

from common.pixels import ceil_div
from models.inr.blocks import LOAD_UNIT, Patching, Plan, Scheme
from models.inr.candidates import kl_bits
from models.inr.sharing import Rows


class LinearModel(nn.Module):
    """The orthonormal DCT of a patch's principal colours, with a variance for each coefficient."""

    colour: Tensor
    axes: Tensor
    variances: Tensor

    def __init__(self, patch: Sequence[int], channels: int = 3) -> None:
        super().__init__()
        self.register_buffer("colour", torch.zeros(channels, *[1] * len(patch)))
        self.register_buffer("axes", torch.zeros(channels, channels))
        self.register_buffer("variances", torch.zeros(channels, *patch))
        self.patch = tuple(patch)

    def fit(self, images: Tensor) -> "LinearModel":
        """Fit to the patches of images (N, channels, *size) from 0 to 255, or to an even few thousand of them."""
        for axis, side in enumerate(self.patch, 2):
            images = images.unfold(axis, side, side)
        windows = images.movedim(1, 1 + len(self.patch)).flatten(0, len(self.patch))
        patches = windows[:: ceil_div(len(windows), 4096)] / 255
        by_channel = patches.movedim(1, 0).flatten(1)
        self.colour.copy_(by_channel.mean(1).view(self.colour.shape))
        self.axes.copy_(torch.linalg.eigh(by_channel.double().cov().view(self.axes.shape)).eigenvectors.T)
        self.variances.copy_(self.analyse(patches).square().mean(0).clamp(min=1e-12))
        return self

    def analyse(self, patches: Tensor) -> Tensor:
        """Patches (N, channels, *patch) in [0, 1] to their coefficients, of the same shape."""
        x = torch.einsum("kc,nc...->nk...", self.axes, patches - self.colour)
        return torch.from_numpy(fft.dctn(x.numpy(), axes=range(2, x.ndim), norm="ortho"))

    def synthesise(self, coefficients: Tensor) -> Tensor:
        """The inverse of `analyse`."""
        x = torch.from_numpy(fft.idctn(coefficients.numpy(), axes=range(2, coefficients.ndim), norm="ortho"))
        return torch.einsum("kc,nk...->nc...", self.axes, x) + self.colour

    def transmit(self, image: np.ndarray, payload: int, penalty: Tensor | None = None) -> np.ndarray:
        """What a decoder would make of planes, uint8 or uint16 (channels, *size), coded in `payload` bytes."""
        white = np.iinfo(image.dtype).max
        patching = Patching(image.shape[1:], self.patch)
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
            x = self.analyse(torch.from_numpy(patches).float() / white).flatten(1)[:, plan.coded]
            indices = _code(Rows([(plan, group)], gains.device), x, gains[plan.coded], penalty)
            coefficients = torch.from_numpy(plan.values(indices.numpy())).float() * gains
            pixels = self.synthesise(coefficients.view(-1, *self.variances.shape)) * white
            patching.paste(decoded, group, pixels.round().clamp(0, white).numpy())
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
