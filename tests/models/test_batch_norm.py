import torch

from models.batch_norm import SyncedBatchNorm3d

PROGRAM = """
import torch
from common.config import Options
from common.launch import launch
from models.batch_norm import SyncedBatchNorm

def check(cfg, world):
    torch.manual_seed(0)
    x, weights = 3 + torch.randn(7, 4, 5, 6), torch.randn(7, 4, 5, 6)
    results = []
    for norm, rows in ((SyncedBatchNorm(4), world.share(7)), (torch.nn.BatchNorm2d(4), range(7))):
        norm.load_state_dict({"weight": torch.arange(1.0, 5), "bias": torch.ones(4)}, strict=False)
        part = x[rows].requires_grad_()
        ((y := norm(part)) ** 2 * weights[rows]).sum().backward()
        results.append((y.detach(), part.grad, norm.weight.grad, norm.state_dict()))
    torch.save(results, f"rank{world.rank}.pt")

if __name__ == "__main__":
    launch(check, Options(procs=3, device="cpu"))
"""


def test_uneven_ranks_equal_torchs_batch_norm_on_the_whole_batch(jobs, tmp_path):
    (tmp_path / "norm.py").write_text(PROGRAM)
    jobs.start(tmp_path / "norm.py").succeeds()
    parts, wholes = zip(*(torch.load(tmp_path / f"rank{rank}.pt") for rank in range(3)), strict=True)
    outputs, gradients, by_weight, states = zip(*parts, strict=True)
    for state in states:
        torch.testing.assert_close(
            (torch.cat(outputs), torch.cat(gradients), sum(by_weight), state), wholes[0], rtol=1e-4, atol=1e-4
        )


def test_a_large_sparse_volume_is_normalised_as_in_float64():
    torch.manual_seed(0)
    x = torch.rand(1, 8, 1, 1, 1) + torch.randn(2, 8, 64, 64, 64) * (torch.rand(2, 8, 64, 64, 64) < 0.02)
    ours = SyncedBatchNorm3d(8)(x.contiguous(memory_format=torch.channels_last_3d))
    torch.testing.assert_close(ours, torch.nn.BatchNorm3d(8).double()(x.double()).float())


# CUDA's five kernels, written out from their definitions. torch's own SyncBatchNorm function must give the right
# result through them too, which shows that they take their arguments as the real ones do.
FUSED = """
import torch, torch.distributed as dist
from torch.nn.modules._functions import SyncBatchNorm
from common.config import Options
from common.launch import launch
from models.fused_batch_norm import FusedSyncedBatchNorm

AXES = (0, 2, 3)
wide = lambda values: values.view(-1, 1, 1)

def stats(x, eps):
    return x.mean(AXES), (x.var(AXES, correction=0) + eps).rsqrt()

def gather_stats_with_counts(x, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
    shares = (counts / counts.sum())[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (inverse_stds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * counts.sum() / (counts.sum() - 1), momentum)
    return mean, (variance + eps).rsqrt()

def elemt(x, weight, bias, mean, inverse_std, eps):
    y = (x - wide(mean)) * wide(inverse_std)
    return y if weight is None else y * wide(weight) + wide(bias)

def backward_reduce(dy, x, mean, inverse_std, weight, for_x, for_weight, for_bias):
    centred = (dy * (x - wide(mean))).sum(AXES)
    return dy.sum(AXES), centred, centred * inverse_std if for_weight else None, dy.sum(AXES) if for_bias else None

def backward_elemt(dy, x, mean, inverse_std, weight, sum_dy, sum_dy_xmu, counts):
    assert counts.dtype == torch.int32
    along_x = (x - wide(mean)) * wide(inverse_std**2 * sum_dy_xmu / counts.sum())
    return (dy - wide(sum_dy / counts.sum()) - along_x) * wide(inverse_std if weight is None else inverse_std * weight)

for kernel in (stats, gather_stats_with_counts, elemt, backward_reduce, backward_elemt):
    setattr(torch, f"batch_norm_{kernel.__name__}", kernel)

def check(cfg, world):
    torch.manual_seed(0)
    x, weights = 3 + torch.randn(7, 4, 5, 6), torch.randn(7, 4, 5, 6)
    mine = list(world.share(7))
    ours = lambda x, m, v, w, b: FusedSyncedBatchNorm.apply(x, m, v, w, b, 0.1, 1e-5)
    torchs = lambda x, m, v, w, b: SyncBatchNorm.apply(x, w, b, m, v, 1e-5, 0.1, dist.group.WORLD, world.size)
    whole = lambda x, m, v, w, b: torch.nn.functional.batch_norm(x, m, v, w, b, True)

    def results(norm, rows, is_bare):
        running = [None, None] if is_bare else [torch.zeros(4), torch.ones(4)]
        affine = [None, None] if is_bare else [torch.arange(1.0, 5).requires_grad_(), torch.ones(4).requires_grad_()]
        part = x[rows].requires_grad_()
        y = norm(part, *running, *affine)
        (y**2 * weights[rows]).sum().backward()
        gradients = [] if is_bare else [tensor.grad for tensor in affine]
        if norm is whole:
            return y[mine], part.grad[mine], running, gradients
        return y, part.grad, running, [world.sum(gradient) for gradient in gradients]

    for is_bare in (False, True):
        for norm in (torchs, ours):
            expected = results(whole, list(range(7)), is_bare)
            torch.testing.assert_close(results(norm, mine, is_bare), expected, rtol=1e-4, atol=1e-4)

launch(check, Options(procs=3, device="cpu"))
"""


def test_the_fused_norm_calls_cudas_kernels_as_they_are_meant(jobs, tmp_path):
    (tmp_path / "fused.py").write_text(FUSED)
    jobs.start(tmp_path / "fused.py").succeeds()
