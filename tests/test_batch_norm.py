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
