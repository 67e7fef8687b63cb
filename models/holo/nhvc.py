"""The generation half of NHVC (github.com/VML-lambda/NHVC): an autoencoder with deformable convolutions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import require
from models.holo.unet import conv, upconv


class GDN(nn.Module):
    """x_i / sqrt(beta_i + sum_j gamma_ij x_j^2) (Balle et al., arXiv 1511.06281); the inverse multiplies."""

    def __init__(self, width: int, inverse: bool) -> None:
        super().__init__()
        self.power = 0.5 if inverse else -0.5
        # Square roots keep both non-negative. A root that began at exactly 0 would never get a gradient.
        self.root_beta = nn.Parameter(torch.ones(width))
        self.root_gamma = nn.Parameter((0.1 * torch.eye(width) + 1e-10).sqrt())

    def forward(self, x: Tensor) -> Tensor:
        energy = F.conv2d(x * x, self.root_gamma.square()[..., None, None], self.root_beta**2 + 1e-6)
        return x * energy**self.power


class Resample(nn.Module):
    """Halves the sides, or doubles them."""

    def __init__(self, inputs: int, width: int, up: bool) -> None:
        super().__init__()
        first = upconv(inputs, width) if up else conv(inputs, width, stride=2)
        self.branch = nn.Sequential(first, nn.LeakyReLU(), conv(width, width), GDN(width, inverse=up))
        self.skip = upconv(inputs, width) if up else conv(inputs, width, 1, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.skip(x)


class Deformable(nn.Module):
    """A residual block whose first convolution learns where to look (arXiv 1811.11168). It starts as a plain one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.deform = require("torchvision.ops", "torchvision").DeformConv2d(width, width, 3, padding=1)
        self.steer = conv(width, 3 * 9)  # for each of the 9 taps: two offsets and a weight
        self.second = conv(width, width)
        for parameter in self.steer.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        offset, mask = self.steer(x).float().split([18, 9], dim=1)
        reach = max(x.shape[-2:]) / 4
        offset = offset.nan_to_num().clamp(-reach, reach)  # torchvision's kernel crashes on NaN
        h = self.deform(x.float(), offset, 2 * mask.sigmoid())  # it has no bf16 kernel
        return x + F.leaky_relu(self.second(F.leaky_relu(h)))


class NHVC(nn.Sequential):
    """(B, 2, H, W) to (B, 1, H, W)."""

    multiple = 16

    def __init__(self, width: int) -> None:
        super().__init__()
        for inputs in (2, width, width):
            self.extend([Resample(inputs, width, up=False), Deformable(width)])
        self.append(conv(width, width, stride=2))
        for _ in range(3):
            self.extend([Deformable(width), Resample(width, width, up=True)])
        self.extend([Deformable(width), upconv(width, 1)])
