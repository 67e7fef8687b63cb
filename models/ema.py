"""An exponential moving average of a network's weights."""

import torch
from torch import Tensor, nn


@torch.no_grad()
def update_ema(ema: nn.Module, net: nn.Module, step: int, decay: float, buffers: bool = False) -> None:
    """Move `ema` towards `net` after optimiser step `step`. With `buffers`, its batch-norm statistics too."""
    decay = min(decay, (1 + step) / (10 + step))  # a fixed 0.9999 keeps 37% of the initial weights after 10,000 steps
    torch._foreach_lerp_(list(ema.parameters()), list(net.parameters()), 1 - decay)
    if buffers and _float_buffers(ema):
        torch._foreach_lerp_(_float_buffers(ema), _float_buffers(net), 1 - decay)


def _float_buffers(net: nn.Module) -> list[Tensor]:
    return [buffer for buffer in net.buffers() if buffer.is_floating_point()]
