"""The layers of the context model.

Between its convolutions the decoder only adds, multiplies, divides and compares. IEEE 754 fixes those results, so
exact.py has only the convolutions to make the same on every machine. Keep exp, sqrt and SiLU out of the decoder.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.codec.context.chains import Chain
from models.codec.latent.network import channels_last, conv


def squashed(x: Tensor) -> Tensor:
    """About x while it is small, and never beyond 4."""
    return x / (1 + x.abs() / 4)


def unfolded(x: Tensor, side: int = 2) -> Tensor:
    """(B, side² C, H, W) to (B, C, side H, side W). Unlike pixel_shuffle it moves runs of channels, which is faster."""
    batch, _, rows, columns = x.shape
    squares = x.permute(0, 2, 3, 1).reshape(batch, rows, columns, side, side, -1)
    return squares.transpose(2, 3).reshape(batch, side * rows, side * columns, -1).permute(0, 3, 1, 2)


class Edges(nn.Module):
    """A convolution of three planes whose kernel adds up to 0 on each, so a flat area gives the same at any brightness.

    It sees `stride` x `stride` pixels and as many again on each side, or half as many at a stride of 4.
    """

    def __init__(self, width: int, stride: int, unit: int) -> None:
        super().__init__()
        self.margin = min(stride, 2)
        self.unit = unit  # a power of two that brings the input within what exact.py can hold
        self.conv = nn.Conv2d(3, width, stride + 2 * self.margin, stride)
        nn.utils.parametrize.register_parametrization(self.conv, "weight", ZeroSum(unit / 4))

    def forward(self, x: Tensor) -> Tensor:
        # Repeat the borders. torch.compile fails on the backward of F.pad's "replicate" with channels last.
        x = channels_last(x / self.unit)
        x = torch.cat([x[:, :, :1]] * self.margin + [x] + [x[:, :, -1:]] * self.margin, dim=2)
        x = torch.cat([x[..., :1]] * self.margin + [x] + [x[..., -1:]] * self.margin, dim=3)
        return self.conv(channels_last(x))


class ZeroSum(nn.Module):
    """A kernel less its mean over each input plane, times a factor."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, kernel: Tensor) -> Tensor:
        return (kernel - kernel.mean((2, 3), keepdim=True)) * self.factor


class Bottleneck(nn.Module):
    """A residual block whose 3 x 3 convolution has a third of the channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.narrow = conv(width, width // 3)
        self.mix = conv(width // 3, width // 3, 3)
        self.widen = conv(width // 3, width, start=0.3)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.widen(F.relu(self.mix(F.relu(self.narrow(x)))))


class QuickBottleneck(nn.Module):
    """The same on 8-bit numbers."""

    def __init__(self, width: int) -> None:
        super().__init__()
        narrow = width // 3
        self.chain = Chain([conv(width, narrow), conv(narrow, narrow, 3), conv(narrow, width, start=0.3)])

    def forward(self, x: Tensor) -> Tensor:
        return x + self.chain(x)


class Residual(nn.Module):
    """x + relu(conv(x))."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = conv(width, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        return x + F.relu(self.conv(x))


class Correction(nn.Module):
    """A picture plus a correction, which starts as 0 and is computed at half the resolution."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.edges = Edges(width, stride=2, unit=8)
        self.layers = nn.Sequential(*(Residual(width) for _ in range(depth)))
        self.gate = conv(width, width, start=0.3)
        self.last = conv(width, 12, 3, start=0)

    def forward(self, x: Tensor, hint: Tensor | None = None) -> Tensor:
        edges = self.edges(x)  # (B, width, H/2, W/2)
        v = squashed(edges) if hint is None else squashed(edges) + hint
        v = self.layers(F.relu(v))
        v = v + self.gate(v) * edges  # so that a correction can grow with the contrast of its edge
        return x + unfolded(self.last(v))


class LastFilter(nn.Module):
    """From the received picture to the decoded one: a small U-Net, whose coarsest level is the context's features."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        at_quarter = width // 2
        at_half = width // 3
        self.edges = Edges(at_quarter, stride=4, unit=8)
        self.from_context = conv(width, 4 * at_quarter, start=0)
        self.layers = nn.Sequential(*(Residual(at_quarter) for _ in range(depth)))
        self.to_half = conv(at_quarter, 4 * at_half)
        self.correction = Correction(at_half, depth // 2)

    def forward(self, y: Tensor, features: Tensor) -> Tensor:
        v = squashed(self.edges(y)) + unfolded(self.from_context(features))  # (B, width / 2, H/4, W/4)
        v = self.layers(F.relu(v))
        return self.correction(y, unfolded(self.to_half(v)))


class QuickFilter(nn.Module):
    """A cheaper `LastFilter`: all at a quarter of the resolution, and mostly on 8-bit numbers."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        inner = 2 * width // 3
        self.edges = Edges(inner, stride=4, unit=8)
        self.from_context = Chain([conv(width, 4 * inner, start=0)])
        layers = [conv(inner, inner, 3, start=2) for _ in range(depth)]
        self.chain = Chain([*layers, conv(inner, 2 * inner, start=0.3)])
        self.last = conv(inner, 3 * 4 * 4, start=0)

    def forward(self, y: Tensor, features: Tensor) -> Tensor:
        edges = self.edges(y)  # (B, inner, H/4, W/4)
        gate, rest = self.chain(edges + unfolded(self.from_context(features))).chunk(2, dim=1)
        return y + unfolded(self.last(gate * edges + rest), 4)  # so a correction can grow with its edge's contrast
