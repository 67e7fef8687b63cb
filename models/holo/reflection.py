"""A convolution with mirrored borders that stays in channels_last.

torch's own padding leaves that layout on CUDA, and the copies there and back took half of a training step.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ReflectedConv(nn.Conv2d):
    """`nn.Conv2d` with `padding_mode="reflect"`."""

    def forward(self, x: Tensor) -> Tensor:
        border = int(self.padding[0])
        eager_gpu = x.is_cuda and not torch.compiler.is_compiling()
        x = Reflect.apply(x, border) if eager_gpu and border else F.pad(x, [border] * 4, "reflect")
        return F.conv2d(x, self.weight, self.bias, self.stride)


class Reflect(torch.autograd.Function):
    """Mirror a border of `n` pixels round (B, C, H, W), in channels_last."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, n: int) -> Tensor:
        ctx.n = n
        batch, channels, rows, columns = x.shape
        y = x.new_empty(batch, rows + 2 * n, columns + 2 * n, channels).permute(0, 3, 1, 2)
        y[..., n:-n, n:-n] = x
        for axis in (2, 3):
            y.narrow(axis, 0, n).copy_(y.narrow(axis, n + 1, n).flip(axis))
            y.narrow(axis, -n, n).copy_(y.narrow(axis, -2 * n - 1, n).flip(axis))
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        n = ctx.n
        total = gradient[..., n:-n, n:-n].clone(memory_format=torch.channels_last)
        # Each part of an axis in the padded picture, the part of the input that it shows, and whether mirrored.
        parts = (
            (slice(n, -n), slice(None), False),
            (slice(n), slice(1, n + 1), True),
            (slice(-n, None), slice(-n - 1, -1), True),
        )
        for rows, from_rows, upside_down in parts:
            for columns, from_columns, reversed_ in parts:
                axes = [axis for axis, mirrored in ((2, upside_down), (3, reversed_)) if mirrored]
                if axes:
                    total[..., from_rows, from_columns] += gradient[..., rows, columns].flip(axes)
        return total, None
