"""Rendering K layers through a multi-plane image (MPI) of D planes, always in float32:

m_d = sum_k A_dk f_k,    a_d = W_d(alpha_d),    w_d = a_d prod_{j<d} (1 - a_j),    out = sum_d w_d W_d(m_d)
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from models.gvs.warps import Shift, Warp

CPU_VALUES = 2**21  # in the planes that a CPU takes at a time, so that they stay in its cache


class MPI(NamedTuple):
    """A scene as K layers of labels, and D planes that each show a mix of those layers."""

    layers: Tensor  # (B, K, C, H, W): class probabilities. Layer 0 is the input map.
    alpha: Tensor  # (B, D, H, W), from near to far
    association: Tensor  # (B, D, K, H, W), which sums to 1 over K


def blend_weights(alpha: Tensor) -> Tensor:
    """w (B, D, H, W) from a. The last plane is opaque, so they sum to 1.

    The cumulative product is taken in logarithms: cumprod's backward makes the host wait for a GPU.
    """
    logarithms = (1 - alpha[:, :-1]).clamp(min=1e-12).log()
    clear = _running_sums(logarithms).clamp(min=-40).exp()  # denormal numbers are slow
    opacity = F.pad(alpha[:, :-1], (0, 0, 0, 0, 0, 1), value=1)
    transmittance = F.pad(clear, (0, 0, 0, 0, 1, 0), value=1)  # of all the planes in front
    return opacity * transmittance


def _running_sums(x: Tensor) -> Tensor:
    """`x.cumsum(1)` of (B, D, H, W), which a CPU does several times faster as a product with a triangle of ones."""
    if not x.is_cpu:
        return x.cumsum(1)
    with torch.autocast("cpu", enabled=False):
        return (x.new_ones(len(x), x.shape[1], x.shape[1]).tril() @ x.flatten(2)).view_as(x)


def source_inverse_depth(mpi: MPI, rho: Tensor) -> Tensor:
    """(B, H, W), per metre, from the source camera. `rho` is each plane's."""
    return (blend_weights(mpi.alpha) * rho[:, None, None]).sum(1)


class View:
    """An MPI from another camera."""

    def __init__(self, mpi: MPI, warp: Warp) -> None:
        self.mpi = mpi
        self.warp = warp
        with torch.autocast("cuda" if mpi.alpha.is_cuda else "cpu", enabled=False):
            self.weights = blend_weights(warp(mpi.alpha[:, :, :, None]).squeeze(3) * warp.in_front)

    def of(self, features: Tensor) -> Tensor:
        """Anything that the layers carry: (B, K, F, H, W) to (B, F, H, W)."""
        layers = features.float().transpose(2, 3).contiguous()[:, :, None].unbind(1)  # K of (B, 1, H, F, W)
        count = self.weights.shape[1]
        step = max(CPU_VALUES // layers[0].numel(), 1) if features.is_cpu else count
        total = layers[0].new_zeros(())
        with torch.autocast("cuda" if features.is_cuda else "cpu", enabled=False):
            for start in range(0, count, step):
                part = slice(start, start + step)
                shares = self.mpi.association[:, part, :, :, None].unbind(2)
                planes = shares[0] * layers[0]
                for share, layer in zip(shares[1:], layers[1:], strict=True):
                    planes.addcmul_(share, layer)
                total = total + (self.weights[:, part, :, None] * self.warp(planes, part)).sum(1)
        return total.transpose(1, 2)

    def chance_of(self, labels: Tensor) -> Tensor:
        """(B, H, W): `of(layers)` at each pixel's label. No other class is warped."""
        assert isinstance(self.warp, Shift)
        layers, _, association = self.mpi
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
