"""Batch norm over the batches of all ranks, on any device. torch's SyncBatchNorm refuses the CPU."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from models.fused_batch_norm import FusedSyncedBatchNorm

MOST_VALUES = 2**9  # of a channel. Beyond it, the CPU's channels_last kernel loses digits: it sums in float32.


def synced_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`F.batch_norm` with the statistics of all ranks. In training it is a collective, so all ranks must call it."""
    inexact = x.is_cpu and x.numel() > MOST_VALUES * x.shape[1]
    if not (training and (dist.is_initialized() or inexact)):
        return F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)

    if x.is_cuda and not torch.compiler.is_compiling():  # the compiler fuses what follows by itself
        return FusedSyncedBatchNorm.apply(x, running_mean, running_var, weight, bias, momentum, eps)

    all_but_channels = (0, *range(2, x.ndim))
    variance, mean = torch.var_mean(x.float(), all_but_channels, correction=0)  # each (C,)

    # Sums in float64, because E[x^2] - E[x]^2 cancels. Ranks may hold different counts.
    variance = variance.double()
    mean = mean.double()
    sums = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * (x.numel() // x.shape[1])
    count, total, squares = _SumOverRanks.apply(sums) if dist.is_initialized() else sums
    mean = total / count
    variance = squares / count - mean**2
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.float(), momentum)
            running_var.lerp_((variance * count / (count - 1)).float(), momentum)
    gain = (variance + eps).rsqrt().float() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean.float() * gain
    by_channel = (-1, *[1] * (x.ndim - 2))
    return torch.addcmul(shift.view(by_channel), x, gain.view(by_channel)).to(x.dtype)


def sync_batch_norm(net: nn.Module) -> nn.Module:
    """Make the batch norms in `net` use the statistics of all ranks, in place. Its state dict stays as it was.

    Each layer keeps its own forward, so one that also holds an activation, as timm's do, still applies it.
    """
    for layer in net.modules():
        if isinstance(layer, _BatchNorm) and not isinstance(layer, _Synced | _Redirected | nn.SyncBatchNorm):
            layer.__class__ = _synced_class(type(layer))  # type: ignore[arg-type]
    return net


class _Synced(_BatchNorm):
    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        assert self.momentum is not None
        self.get_buffer("num_batches_tracked").add_(1)
        return synced_batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, True, self.momentum, self.eps
        )


class SyncedBatchNorm(_Synced, nn.BatchNorm2d):
    """For images."""


class SyncedBatchNorm3d(_Synced, nn.BatchNorm3d):
    """For volumes."""


class _UseSyncedBatchNorm(TorchFunctionMode):
    """Inside it, a call of `F.batch_norm` goes to `synced_batch_norm`."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.batch_norm:
            function = synced_batch_norm
        return function(*args, **(kwargs or {}))


class _Redirected(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.training:  # ranks evaluate different numbers of batches, so they must not talk
            return super().forward(*args, **kwargs)
        with _UseSyncedBatchNorm():
            return super().forward(*args, **kwargs)


@cache
def _synced_class(plain: type) -> type:
    return type(f"Synced{plain.__name__}", (_Redirected, plain), {})


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so the gradients are summed too."""

    @staticmethod
    def forward(_ctx: Any, part: Tensor) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(_ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.apply(gradient)
