"""Batch norm over all ranks with the CUDA kernels of torch's SyncBatchNorm, which read each activation only twice.

torch's own layer also drops ranks that have no samples, which makes the host wait for the GPU in every forward. Our
ranks always have samples.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class FusedSyncedBatchNorm(torch.autograd.Function):
    """Call its `apply` in training, on all ranks. x is (B, C, ...)."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        """Normalise by the statistics of all ranks, and update the running ones."""
        x = _dense(x)
        channels = x.shape[1]
        own_mean, own_inverse_std = torch.batch_norm_stats(x, eps)  # each (C,), in float32
        own_count = own_mean.new_full((1,), x.numel() // channels)

        # A row for each rank. Summing tables that are zero elsewhere is a gather that every backend has.
        table = own_mean.new_zeros(dist.get_world_size(), 2 * channels + 1)
        table[dist.get_rank()] = torch.cat([own_mean, own_inverse_std, own_count])
        dist.all_reduce(table)
        means, inverse_stds, counts = (part.contiguous() for part in table.split([channels, channels, 1], dim=1))
        counts = counts.view(-1)

        # The kernel takes its precision from the running statistics, or without them from x, which may be bf16.
        if running_mean is None or running_var is None:
            running_mean = torch.zeros_like(own_mean)
            running_var = torch.ones_like(own_mean)
        mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
            x, means, inverse_stds, running_mean, running_var, momentum, eps, counts
        )
        ctx.save_for_backward(x, weight, mean, inverse_std, counts.int())
        return torch.batch_norm_elemt(x, weight, bias, mean, inverse_std, eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """x's gradient depends on two sums over all ranks. DDP averages those of the weight and the bias."""
        x, weight, mean, inverse_std, counts = ctx.saved_tensors
        needs_x, _, _, needs_weight, needs_bias, _, _ = ctx.needs_input_grad
        dy = _dense(dy)
        sum_dy, sum_dy_centred_x, d_weight, d_bias = torch.batch_norm_backward_reduce(
            dy, x, mean, inverse_std, weight, needs_x, needs_weight, needs_bias
        )
        dx = None
        if needs_x:
            sums = torch.stack([sum_dy, sum_dy_centred_x])  # (2, C)
            dist.all_reduce(sums)
            dx = torch.batch_norm_backward_elemt(dy, x, mean, inverse_std, weight, sums[0], sums[1], counts)
        return dx, None, None, d_weight if needs_weight else None, d_bias if needs_bias else None, None, None


def _dense(x: Tensor) -> Tensor:
    """In one of the layouts that the kernels take."""
    layouts = (torch.channels_last, torch.channels_last_3d)
    return x if any(x.is_contiguous(memory_format=layout) for layout in layouts) else x.contiguous()
