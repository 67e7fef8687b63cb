"""Muon (Jordan et al. 2024): step along the orthogonal matrix nearest to the momentum.

torch's own takes no convolutions, works in bf16, and could not skip a non-finite step without the host waiting.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

WEIGHT_DECAY = 0.1


def orthogonalised(matrix: Tensor) -> Tensor:
    """Four Newton-Schulz steps bring all but the smallest singular values near to 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(4):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)  # b G + c G^2
        x = torch.addmm(x, polynomial, x, beta=3.4445)  # a X + (b G + c G^2) X
    return x


class AdamAndMuon(torch.optim.Adam):
    """Fused Adam for the `groups`, and Muon for the `kernels`. Those are a last group, whose rate is "muon_lr".

    To Adam they have a rate of 0, so it only keeps their momentum.
    """

    def __init__(self, groups: Sequence[Sequence[nn.Parameter]], kernels: Sequence[nn.Parameter]) -> None:
        every: list[dict[str, Any]] = [*({"params": group} for group in groups), {"params": kernels, "muon_lr": 0}]
        super().__init__(every, lr=0, betas=(0.9, 0.98), fused=True)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Adam's step, then Muon's for the kernels."""
        super().step()
        group = self.param_groups[-1]
        for kernel in group["params"]:
            nesterov = kernel.grad.lerp(self.state[kernel]["exp_avg"], 0.9).flatten(1)
            direction = orthogonalised(nesterov) * max(1, nesterov.shape[0] / nesterov.shape[1]) ** 0.5
            change = direction.view(kernel.shape).add(kernel, alpha=WEIGHT_DECAY)
            skip = getattr(self, "found_inf", None)  # from StepGuard or GradScaler
            if skip is not None:
                change = change.masked_fill(skip > 0, 0)
            kernel.sub_(change, alpha=group["muon_lr"])
