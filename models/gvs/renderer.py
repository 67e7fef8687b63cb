"""Rendering K layers through a multi-plane image (MPI) of D planes, always in float32:

m_d = sum_k A_dk f_k,    a_d = W_d(alpha_d),    w_d = a_d prod_{j<d} (1 - a_j),    out = sum_d w_d W_d(m_d)
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from models.gvs.layers import in_fp32
from models.gvs.warps import Shift, Warp, four_taps

CPU_VALUES = 2**21  # in the planes that a CPU takes at a time, so that they stay in its cache
LEAST_WEIGHT = 1e-7  # of a plane in a pixel. Less is rounding.


class MPI(NamedTuple):
    """A scene as K layers of labels, and D planes that each show a mix of those layers."""

    layers: Tensor  # (B, K, C, H, W): class probabilities. Layer 0 is the input map.
    alpha: Tensor  # (B, D, H, W), from near to far
    association: Tensor  # (B, D, K, H, W), which sums to 1 over K


class Hits(NamedTuple):
    """The N pairs of a target pixel and a plane that it sees. Each draws on four source pixels in K layers."""

    target: Tensor  # (N,), ascending: an index into (B, H, W)
    sources: Tensor  # (N, 4 K): indices into (B, H, W, K)
    shares: Tensor  # (N, 4 K): how much of the target pixel each is


def by_pixel(layers: Tensor) -> Tensor:
    """The same (B, K, F, H, W), laid out so that many views of it need no copy."""
    return layers.float().permute(0, 3, 4, 1, 2).contiguous().permute(0, 3, 4, 1, 2)


def blend_weights(alpha: Tensor) -> Tensor:
    """w (B, D, H, W) from a. The last plane is opaque, so they sum to 1.

    The cumulative product is taken in logarithms: cumprod's backward makes the host wait for a GPU.
    """
    if alpha.is_cpu and not torch.is_grad_enabled() and not torch.compiler.is_compiling():
        return _blend_weights_in_turn(alpha)
    logarithms = (1 - alpha[:, :-1]).clamp(min=1e-12).log()
    clear = _running_sums(logarithms).clamp(min=-40).exp()  # denormal numbers are slow
    opacity = F.pad(alpha[:, :-1], (0, 0, 0, 0, 0, 1), value=1)
    transmittance = F.pad(clear, (0, 0, 0, 0, 1, 0), value=1)  # of all the planes in front
    return opacity * transmittance


def _blend_weights_in_turn(alpha: Tensor) -> Tensor:
    """The same a plane at a time, which is several times faster where no gradient is needed."""
    weights = torch.empty_like(alpha, memory_format=torch.contiguous_format)
    clear = weights[:, -1].fill_(1)  # the last plane gets what the others leave
    for plane in range(alpha.shape[1] - 1):
        clear -= torch.mul(alpha[:, plane], clear, out=weights[:, plane])
    return weights


def _running_sums(x: Tensor) -> Tensor:
    """`x.cumsum(1)` of (B, D, H, W), which a CPU does several times faster as a product with a triangle of ones."""
    if not x.is_cpu:
        return x.cumsum(1)
    with in_fp32(x):
        return (x.new_ones(len(x), x.shape[1], x.shape[1]).tril() @ x.flatten(2)).view_as(x)


def source_inverse_depth(mpi: MPI, rho: Tensor) -> Tensor:
    """(B, H, W), per metre, from the source camera. `rho` is each plane's."""
    return (blend_weights(mpi.alpha) * rho[:, None, None]).sum(1)


class View:
    """An MPI from another camera."""

    def __init__(self, mpi: MPI, warp: Warp) -> None:
        self.mpi = mpi
        self.warp = warp
        with in_fp32(mpi.alpha):
            self.weights = blend_weights(warp(mpi.alpha[:, :, :, None]).squeeze(3) * warp.in_front)

    def of(self, features: Tensor) -> Tensor:
        """Anything that the layers carry: (B, K, F, H, W) to (B, F, H, W)."""
        if not torch.is_grad_enabled() and self._hits is not None:
            return self._of_hits(features, self._hits)

        layers = features.float().transpose(2, 3).contiguous()[:, :, None].unbind(1)  # K of (B, 1, H, F, W)
        count = self.weights.shape[1]
        step = max(CPU_VALUES // layers[0].numel(), 1) if features.is_cpu else count
        total = layers[0].new_zeros(())
        with in_fp32(features):
            for start in range(0, count, step):
                part = slice(start, start + step)
                shares = self.mpi.association[:, part, :, :, None].unbind(2)
                planes = shares[0] * layers[0]
                for share, layer in zip(shares[1:], layers[1:], strict=True):
                    planes.addcmul_(share, layer)
                total = total + (self.weights[:, part, :, None] * self.warp(planes, part)).sum(1)
        return total.transpose(1, 2)

    def _of_hits(self, features: Tensor, hits: Hits) -> Tensor:
        batch, _, channels, height, width = features.shape
        table = features.float().permute(0, 3, 4, 1, 2).reshape(-1, channels)  # no copy if it is `by_pixel`
        counts = hits.target.bincount(minlength=batch * height * width) * hits.sources.shape[1]
        starts = counts.cumsum(0) - counts
        sums = F.embedding_bag(
            hits.sources.flatten(), table, starts, mode="sum", per_sample_weights=hits.shares.flatten()
        )
        return sums.view(batch, height, width, channels).permute(0, 3, 1, 2)

    @cached_property
    def _hits(self) -> Hits | None:
        """Most pixels see only two or three planes, and a CPU saves time by skipping the rest. None if it would not."""
        if not self.weights.is_cpu or torch.compiler.is_compiling() or self.warp.padding != "border":
            return None
        is_hit = self.weights.detach().numpy() > LEAST_WEIGHT  # NumPy compares and searches bytes faster
        if np.count_nonzero(is_hit) > is_hit.size / 4:
            return None

        _, planes, count, height, width = self.mpi.association.shape
        by_target = is_hit.transpose(0, 2, 3, 1)
        found = np.unravel_index(np.flatnonzero(by_target), by_target.shape)
        batch, row, column, plane = map(torch.from_numpy, found)  # each (N,), pixel by pixel
        pixel = row * width + column
        on_plane = batch * planes + plane
        weight = self.weights.flatten().gather(0, on_plane * (height * width) + pixel)

        taps, bilinear = four_taps(*self.warp.sources(batch, plane, row, column), (height, width))  # each (N, 4)
        layer = torch.arange(count)
        in_association = ((on_plane[:, None] * count + layer) * (height * width))[:, None] + taps[..., None]
        shares = self.mpi.association.flatten().gather(0, in_association.flatten()).view_as(in_association)
        shares = shares * (weight[:, None] * bilinear)[..., None]  # (N, 4, K)

        first_pixel = batch * (height * width)
        sources = ((first_pixel[:, None] + taps) * count)[..., None] + layer
        return Hits(first_pixel + pixel, sources.flatten(1), shares.flatten(1))

    def chance_of(self, labels: Tensor) -> Tensor:
        """(B, H, W): `of(layers)` at each pixel's label. No other class is warped."""
        assert isinstance(self.warp, Shift)
        layers, _, association = self.mpi
        if self._hits is not None:
            target, sources, shares = self._hits
            classes = layers.shape[2]
            chances = layers.flatten(3).permute(0, 3, 1, 2).flatten()  # as (B, H W, K, C)
            picked = chances.gather(0, (sources * classes + labels.flatten()[target, None]).flatten())
            by_hit = (picked.view_as(shares) * shares).sum(1)
            return by_hit.new_zeros(labels.numel()).index_add(0, target, by_hit).view(labels.shape)

        count = layers.shape[1]
        pixels, weights = self.warp.taps()  # each (B, D, 4, H, W)
        in_layers = labels[:, None, None].long() * labels[0].numel() + pixels
        chances = layers.flatten(2).gather(2, in_layers.flatten(1)[:, None].expand(-1, count, -1))
        shares = association.transpose(1, 2).flatten(3).gather(3, pixels.flatten(2)[:, None].expand(-1, count, -1, -1))
        on_planes = (chances.view_as(shares) * shares).sum(1).view_as(weights)
        return ((on_planes * weights).sum(2) * self.weights).sum(1)

    def inverse_depth(self) -> Tensor:
        """(B, H, W), per metre, from this view's camera."""
        return (self.weights * self.warp.inverse_depth.clamp(min=0)).sum(1)

    def seen(self) -> Tensor:
        """(B, H, W): how much of each pixel lies within the source camera's frame. The rest is its border, smeared."""
        return (self.weights * (self.warp.inside() & self.warp.in_front)).sum(1)
