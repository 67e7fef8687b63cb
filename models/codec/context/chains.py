"""Runs of convolutions on 8-bit numbers, which a CPU computes twice as fast as float32, and with no pass between them.

Training rounds as the decoder will. Activations have 8 bits. Weights have 7, so that the processors that add products
in pairs of 16 bits cannot overflow. No sum reaches 2^24, so float32 gives the very same without such kernels.
"""

from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

INPUT_STEP = 1 / 16  # from -128 to 127 of these
STEP = 1 / 32  # from 0 to 255 of these, between the layers. That is a ReLU too.
ROUNDER = 2.0**23  # a float32 of this size has no fraction, and its lowest bits count on from it
MOST_WEIGHT = 63  # steps
MOST_SUM = 3 * 2**22  # of products. The rest of float32's 24 bits is for the bias.
MOST_BIAS = 2**22
LEAST_WEIGHT_STEP = 2**-13  # so that there is room for a large bias beside small weights


def rounded(x: Tensor) -> Tensor:
    """To whole numbers, with the gradient of no rounding at all."""
    return x + (x.round() - x).detach()


def whole_weights(conv: nn.Conv2d, input_step: float) -> tuple[Tensor, Tensor, Tensor]:
    """The kernel as whole numbers, each output's step (a power of two), and a bias on the grid of the sums."""
    assert conv.bias is not None
    sizes = conv.weight.detach().abs().flatten(1)
    most_weight = min(MOST_WEIGHT, MOST_SUM // (255 * sizes.shape[1]))
    least = (sizes.amax(1) / most_weight).clamp(min=LEAST_WEIGHT_STEP)
    steps = least / torch.frexp(least).mantissa
    grid = steps * input_step
    bias = rounded(conv.bias / grid).clamp(-MOST_BIAS, MOST_BIAS) * grid
    return rounded(conv.weight / steps.view(-1, 1, 1, 1)), steps, bias


class Chain(nn.Module):
    """Convolutions with a ReLU between each two. It rounds only in training, since fitting gains nothing by that."""

    def __init__(self, convs: Sequence[nn.Conv2d]) -> None:
        super().__init__()
        self.convs = nn.ModuleList(convs)
        self.grids = [(INPUT_STEP, -128), *[(STEP, 0)] * (len(convs) - 1)]  # each input's step, and its lowest number

    def layers(self) -> list[tuple[nn.Conv2d, float, int]]:
        """Each convolution, with the grid of its input."""
        return [(conv, *grid) for conv, grid in zip(self.convs, self.grids, strict=True)]  # type: ignore[misc]

    def forward(self, x: Tensor) -> Tensor:
        for conv, step, lowest in self.layers():
            x = F.hardtanh(x, lowest * step, (lowest + 255) * step)
            if self.training:
                x = rounded(x / step) * step
            kernel, steps, bias = whole_weights(conv, step)
            x = F.conv2d(x, kernel * steps.view(-1, 1, 1, 1), bias, padding=conv.padding)
        return x


def in_8_bits(conv: nn.Conv2d, is_wanted: bool) -> nn.Module:
    """A chain of just this convolution, if that is wanted."""
    return Chain([conv]) if is_wanted else conv


class ExactChain(nn.Module):
    """A `Chain` that gives the same on every machine, computed in floats of this `dtype`."""

    def __init__(self, chain: Chain, dtype: torch.dtype) -> None:
        super().__init__()
        self.layers = chain.layers()
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        for conv, step, lowest in self.layers:
            kernel, steps, bias = whole_weights(conv, step)
            whole = (x / step).round_().clamp_(lowest, lowest + 255).to(self.dtype)
            sums = F.conv2d(whole, kernel.to(self.dtype), padding=conv.padding).float()
            x = sums * (steps * step).view(-1, 1, 1) + bias.view(-1, 1, 1)
        return x


class FastChain(nn.Module):
    """The same, by oneDNN's 8-bit kernels. Each layer rounds its result for the next."""

    def __init__(self, chain: Chain) -> None:
        super().__init__()
        self.layers = []
        for conv, step, lowest in chain.layers():
            kernel, steps, bias = whole_weights(conv, step)
            geometry = [1, 1], list(conv.padding), [1, 1], 1  # stride, padding, dilation and groups
            packed = torch.ops.onednn.qconv_prepack(kernel.char().contiguous(), steps, step, -lowest, *geometry, None)
            self.layers.append(
                (step, -lowest, packed, steps, torch.zeros(len(steps), dtype=torch.long), bias, *geometry)
            )

    def forward(self, x: Tensor) -> Tensor:
        convolve = torch.ops.onednn.qconv2d_pointwise
        whole = torch.add(ROUNDER + 128, x, alpha=1 / INPUT_STEP).clamp_(ROUNDER, ROUNDER + 255)
        x = torch.from_numpy(whole.numpy().view("u4").astype("u1"))  # its lowest byte, far faster than torch's cast
        for layer in self.layers[:-1]:
            x = convolve(x, *layer, STEP, 0, None, "none", [], "")
        return convolve(x, *self.layers[-1], 1.0, 0, torch.float32, "none", [], "")


@cache
@torch.inference_mode()
def has_fast_chains() -> bool:
    """Whether this machine has those kernels, and they give what `ExactChain` does, even at ties and extremes."""
    rng = torch.Generator().manual_seed(0)
    convs = [nn.utils.skip_init(nn.Conv2d, 32, 32, size, padding=size // 2) for size in (3, 1, 3)]
    for conv in convs:
        conv.weight.copy_(torch.randint(-63, 64, conv.weight.shape, generator=rng) / 256)
        conv.weight[0] = 63 / 256
        conv.bias.copy_(torch.randn(32, generator=rng))
    chain = Chain(convs)
    x = (torch.randint(-300, 300, (1, 24, 24, 32), generator=rng) / 32).permute(0, 3, 1, 2)
    try:
        return all(torch.equal(FastChain(chain)(y), ExactChain(chain, torch.float64)(y)) for y in (x, x / 8))
    except (AttributeError, RuntimeError):
        return False
