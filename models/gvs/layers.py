"""Building blocks that several of the networks use."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.pixels import grid_coordinates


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

    def matrix(self) -> Tensor:
        return self.weight.permute(0, 2, 3, 1).flatten(1)  # no copy in channels_last

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            weight = self.weight * (self.u.norm() / (self.u @ self.matrix()).norm())
        return F.conv2d(x, weight, self.bias, self.stride, self.padding)


@torch.no_grad()
def power_step(*nets: nn.Module) -> None:
    for layer in (layer for net in nets for layer in net.modules()):
        if isinstance(layer, SpectralConv):
            layer.u.copy_(F.normalize((matrix := layer.matrix()) @ (layer.u @ matrix), dim=0))


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=bias)


def normed_conv(inputs: int, outputs: int, size: int, stride: int, norm: str) -> nn.Sequential:
    """With LeakyReLU. `norm` is spectralinstance, spectral, instance or none."""
    instance = "instance" in norm
    layer = (SpectralConv if "spectral" in norm else conv)(inputs, outputs, size, stride, bias=not instance)
    return nn.Sequential(layer, *[nn.GroupNorm(outputs, outputs, affine=False)] * instance, nn.LeakyReLU(0.2))


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """(B, H, W) to (B, C, H, W), channels last. A pixel to be ignored has no class."""
    return (labels[..., None] == torch.arange(classes, device=labels.device)).float().permute(0, 3, 1, 2)


def with_coordinates(x: Tensor) -> Tensor:
    where = grid_coordinates(*x.shape[2:], device=x.device).expand(len(x), -1, -1, -1)
    return torch.cat([x, where.permute(0, 3, 1, 2).to(x.dtype)], dim=1)


def resized(x: Tensor, size: tuple[int, ...] | list[int], mode: str = "nearest-exact") -> Tensor:
    """In the precision that it came in, which autocast would raise to float32."""
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        return x if tuple(size) == x.shape[2:] else F.interpolate(x, tuple(size), mode=mode)
