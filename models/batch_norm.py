"""Batch norm over the batches of all ranks, on any device. torch's SyncBatchNorm refuses the CPU."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

MOST_VALUES = 2**9  # of a channel. Beyond it, the CPU's channels_last kernel loses digits: it sums in float32.


class _Synced(nn.modules.batchnorm._BatchNorm):
    """In training each forward is a collective, so all ranks must make equally many."""

    def forward(self, x: Tensor) -> Tensor:
        inexact = x.is_cpu and x.numel() > MOST_VALUES * x.shape[1]
        if not (self.training and (dist.is_initialized() or inexact)):
            return super().forward(x)
        assert self.running_mean is not None and self.running_var is not None and self.momentum is not None
        variance, mean = (part.double() for part in torch.var_mean(x.float(), (0, *range(2, x.ndim)), correction=0))
        # Sums in float64, because E[x^2] - E[x]^2 cancels. Ranks may hold different counts.
        sums = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * (x.numel() // x.shape[1])
        count, total, squares = _SumOverRanks.apply(sums) if dist.is_initialized() else sums
        mean = total / count
        variance = squares / count - mean**2
        with torch.no_grad():
            self.running_mean.lerp_(mean.float(), self.momentum)
            self.running_var.lerp_((variance * count / (count - 1)).float(), self.momentum)
            self.get_buffer("num_batches_tracked").add_(1)
        gain = (variance + self.eps).rsqrt().float() * (self.weight if self.affine else 1)
        shift = (self.bias if self.affine else 0) - mean.float() * gain
        by_channel = (-1, *[1] * (x.ndim - 2))
        return torch.addcmul(shift.view(by_channel), x, gain.view(by_channel)).to(x.dtype)


class SyncedBatchNorm(_Synced, nn.BatchNorm2d):
    """For images."""


class SyncedBatchNorm3d(_Synced, nn.BatchNorm3d):
    """For volumes."""


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so the gradients are summed too."""

    @staticmethod
    def forward(_ctx: Any, part: Tensor) -> Tensor:
        dist.all_reduce(total := part.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(_ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.apply(gradient)
