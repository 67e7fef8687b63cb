"""Convolutions that give the same result on every machine, and yet run at the speed of float32.

A convolution's input is rounded to a grid, and so are its weights: so coarsely that no sum of their products needs more
than float32's 24 bits. Every sum is then exact, in any order, and so with any library and any number of threads.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.codec.context.chains import Chain, ExactChain, FastChain, has_fast_chains

STEP = 2.0**-6  # of the inputs' grid
MOST = 32.0  # and its end
ROUNDER = 1.5 * 2**23 * STEP  # a float32 of this size has no digits finer than STEP


def snapped(kernel: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The weights of a convolution, each output's on the finest grid of a power of two on which its sums are exact."""
    weights = kernel.double().flatten(1)
    largest_sum = MOST * weights.abs().sum(1) + bias.abs()
    room = 2**24 * STEP - MOST * (weights.shape[1] + 1)  # rounding may move every weight up by a step
    step = (largest_sum / room).clamp(min=2**-30).log2().ceil().exp2()

    # Rounding the running sums keeps a kernel that adds up to 0 on each plane so.
    sums = (weights / step[:, None]).cumsum(1).round()
    whole = sums.diff(prepend=torch.zeros_like(sums[:, :1]))
    on_grid = (bias / (step * STEP)).round() * (step * STEP)
    return (whole * step[:, None]).view(kernel.shape).float(), on_grid.float()


class ExactConv(nn.Module):
    """A convolution with `snapped` weights, computed in `dtype`. Either type gives the same, if it keeps its digits."""

    def __init__(self, conv: nn.Conv2d, dtype: torch.dtype) -> None:
        super().__init__()
        self.conv = conv.to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        on_grid = x.clamp(-MOST, MOST).add_(ROUNDER).sub_(ROUNDER)
        return self.conv(on_grid.to(self.conv.weight.dtype)).float()


def make_exact(module: nn.Module, dtype: torch.dtype) -> None:
    """Replace every convolution inside the module by an `ExactConv`, and every `Chain` likewise."""
    for name, child in module.named_children():
        if isinstance(child, nn.Conv2d):
            setattr(module, name, ExactConv(child, dtype))
        elif isinstance(child, Chain):
            setattr(module, name, FastChain(child) if has_fast_chains() else ExactChain(child, dtype))
        else:
            make_exact(child, dtype)


@torch.inference_mode()
def exact_type() -> torch.dtype:
    """float32, unless this process's convolutions take a shortcut in it that drops digits. Then float64.

    Some CPUs have such shortcuts, which torch.set_float32_matmul_precision and ONEDNN_DEFAULT_FPMATH_MODE turn on.
    """
    x = (torch.arange(32 * 32 * 32) * 1237 % 4095 - 2047).view(1, 32, 32, 32).permute(0, 3, 1, 2)
    for size in (1, 3):
        kernel = torch.zeros(16, 32, size, size)
        kernel[:, 0] = 301
        kernel[:, 0, 0, 0] = 4099  # more digits than bfloat16 or TF32 has
        expected = F.conv2d(x[:, :1].double(), kernel[:1, :1].double())
        if not torch.equal(F.conv2d(x.float(), kernel)[:, :1].double(), expected):
            return torch.float64
    return torch.float32
