"""The complex-valued U-Net of CCNN-CGH (github.com/flyingwolfz/CCNN-CGH), on real tensors: [real parts, imaginary]."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ComplexConv(nn.Module):
    """3 x 3 with stride 2, or its 4 x 4 transposed twin, as one real convolution."""

    def __init__(self, inputs: int, outputs: int, transposed: bool) -> None:
        super().__init__()
        self.transposed = transposed
        shape = (inputs, outputs, 4, 4) if transposed else (outputs, inputs, 3, 3)
        bound = math.prod(shape[1:]) ** -0.5  # torch's default for a real convolution
        self.weight = nn.Parameter(torch.empty(2, *shape).uniform_(-bound, bound).flatten(0, 1))
        self.bias = nn.Parameter(torch.empty(2 * outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        real, imaginary = self.weight.chunk(2)
        input_axis = 0 if self.transposed else 1
        to_real = torch.cat([real, -imaginary], input_axis)  # (a + ib)(x + iy) = (ax - by) + i(bx + ay)
        to_imaginary = torch.cat([imaginary, real], input_axis)
        weight = torch.cat([to_real, to_imaginary], 1 - input_axis)
        convolve = F.conv_transpose2d if self.transposed else F.conv2d
        return convolve(x, weight, self.bias, stride=2, padding=1)


class ComplexUNet(nn.Module):
    """A field (B, 2, H, W) to the argument of another: (B, 1, H, W)."""

    def __init__(self, width: int, depth: int, start_flat: bool = False) -> None:
        super().__init__()
        steps = list(pairwise([1, *(width * 2**level for level in range(depth))]))
        self.downs = nn.ModuleList(ComplexConv(upper, lower, False) for upper, lower in steps)
        self.ups = nn.ModuleList(ComplexConv(lower, upper, True) for upper, lower in reversed(steps[1:]))
        self.head = ComplexConv(width, 1, True)
        if start_flat:  # far from 0, where the argument is wild
            nn.init.ones_(self.head.bias)
        self.multiple = 2**depth

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for layer in self.downs:
            x = layer(x).relu_()
            skips.append(x)
        for layer, skip in zip(self.ups, reversed(skips[:-1]), strict=True):
            x = layer(x).relu_() + skip
        real, imaginary = self.head(x).float().chunk(2, dim=1)
        return torch.complex(real, imaginary).angle()  # unlike atan2, no NaN gradient at 0
