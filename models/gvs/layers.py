"""Building blocks that several of the networks use."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.pixels import grid_coordinates
from common.runtime.sharding import whole


def in_fp32(like: Tensor) -> torch.autocast:
    """A context that turns autocast off on this tensor's device."""
    return torch.autocast("cuda" if like.is_cuda else "cpu", enabled=False)


class SpectralConv(nn.Conv2d):
    """A convolution divided by its largest singular value (Miyato et al. 2018).

    Unlike torch's, a forward changes nothing: `power_step` does, once a step. So a network may be called twice before
    a backward, and micro-batches add up to one batch.
    """

    u: Tensor

    def __init__(self, inputs: int, outputs: int, size: int = 3, stride: int = 1, bias: bool = True) -> None:
        super().__init__(inputs, outputs, size, stride, size // 2, bias=bias)
        self.register_buffer("u", torch.randn(outputs))
        for _ in range(10):
            power_step(self)

    def forward(self, x: Tensor) -> Tensor:
        with in_fp32(x):
            weight = self.weight * (self.u.norm() / (self.u @ _as_matrix(self.weight)).norm())
        return F.conv2d(x, weight, self.bias, self.stride, self.padding)


def _as_matrix(weight: Tensor) -> Tensor:
    """With a row for each output channel."""
    return weight.permute(0, 2, 3, 1).flatten(1)  # no copy in channels_last


@torch.no_grad()
def power_step(*nets: nn.Module) -> None:
    """One power iteration for every `SpectralConv` in these networks, which follows its changing weights."""
    for net in nets:
        for layer in net.modules():
            if isinstance(layer, SpectralConv):
                matrix = _as_matrix(whole(layer.weight))  # with --shard, a rank holds only some rows
                layer.u.copy_(F.normalize(matrix @ (layer.u @ matrix), dim=0))


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1, bias: bool = True) -> nn.Conv2d:
    """A convolution that is padded to keep the size, at stride 1."""
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=bias)


def normed_conv(inputs: int, outputs: int, size: int, stride: int, norm: str) -> nn.Sequential:
    """A convolution, a norm and a LeakyReLU. `norm` is spectralinstance, spectral, instance or none."""
    instance = "instance" in norm
    make_conv = SpectralConv if "spectral" in norm else conv
    layers: list[nn.Module] = [make_conv(inputs, outputs, size, stride, bias=not instance)]
    if instance:
        layers.append(nn.GroupNorm(outputs, outputs, affine=False))  # a group for each channel is instance norm
    return nn.Sequential(*layers, nn.LeakyReLU(0.2))


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """(B, H, W) to (B, C, H, W), channels last. A pixel to be ignored has no class."""
    return (labels[..., None] == torch.arange(classes, device=labels.device)).float().permute(0, 3, 1, 2)


def with_coordinates(x: Tensor) -> Tensor:
    """(B, C, H, W) with two more channels: each pixel's row and column, in [-1, 1]."""
    where = grid_coordinates(*x.shape[2:], device=x.device).expand(len(x), -1, -1, -1)
    return torch.cat([x, where.permute(0, 3, 1, 2).to(x.dtype)], dim=1)


def resized(
    x: Tensor, size: tuple[int, ...] | list[int], mode: str = "nearest-exact", align_corners: bool | None = None
) -> Tensor:
    """`F.interpolate`, but in the precision that `x` came in, which autocast would raise to float32."""
    with in_fp32(x):
        return x if tuple(size) == x.shape[2:] else F.interpolate(x, tuple(size), None, mode, align_corners)
