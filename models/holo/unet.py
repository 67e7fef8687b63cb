"""The U-Net of HoloNet (Peng et al. 2020), which most of the generators use."""

import torch
from torch import Tensor, nn

from models.batch_norm import SyncedBatchNorm
from models.holo.reflection import ReflectedConv


def conv(
    inputs: int, outputs: int, size: int = 3, stride: int = 1, bias: bool = True, reflect: bool = False
) -> nn.Conv2d:
    """Divides the sides by exactly `stride`."""
    kind = ReflectedConv if reflect else nn.Conv2d
    return kind(inputs, outputs, size, stride, padding=(size - stride + 1) // 2, bias=bias)


def upconv(inputs: int, outputs: int, size: int = 4, bias: bool = True) -> nn.ConvTranspose2d:
    """Doubles the sides."""
    return nn.ConvTranspose2d(inputs, outputs, size, 2, (size - 1) // 2, output_padding=size % 2, bias=bias)


def activated(layer: nn.Conv2d | nn.ConvTranspose2d, slope: float) -> nn.Sequential:
    """The layer, batch norm unless the layer has a bias, and a leaky ReLU."""
    norm = [SyncedBatchNorm(layer.out_channels)] if layer.bias is None else []
    return nn.Sequential(layer, *norm, nn.LeakyReLU(slope, inplace=True) if slope else nn.ReLU(inplace=True))


def down(inputs: int, outputs: int, norm: bool, reflect: bool) -> nn.Sequential:
    """Two convolutions, of which the second halves the sides."""
    same_size = conv(inputs, inputs, bias=not norm, reflect=reflect)
    halving = conv(inputs, outputs, size=4, stride=2, bias=not norm, reflect=reflect)
    return nn.Sequential(activated(same_size, 0.2), activated(halving, 0.2))


class Level(nn.Module):
    """x beside up(inner(down(x))). The deepest level keeps its width, and has no inner level and no norm."""

    def __init__(self, widths: list[int], reflect: bool) -> None:
        super().__init__()
        width, *deeper = widths
        below = deeper[0] if deeper else width
        norm = bool(deeper)
        self.down = down(width, below, norm, reflect)
        self.inner = Level(deeper, reflect) if deeper else nn.Identity()
        inner_outputs = 2 * below if deeper else below
        doubling = upconv(inner_outputs, width, bias=not norm)
        same_size = conv(width, width, bias=not norm, reflect=reflect)
        self.up = nn.Sequential(activated(doubling, 0), activated(same_size, 0))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.up(self.inner(self.down(x)))], dim=1)


class UNet(nn.Sequential):
    """(B, inputs, H, W) to (B, 1, H, W), for sides that are multiples of `multiple`."""

    def __init__(self, inputs: int, width: int, depth: int, widest: int = 256, reflect: bool = True) -> None:
        super().__init__(
            activated(conv(inputs, width, bias=False, reflect=reflect), 0.2),
            Level([min(width * 2**level, max(widest, width)) for level in range(depth)], reflect),
            conv(2 * width, 1, reflect=reflect),
        )
        self.multiple = 2**depth
