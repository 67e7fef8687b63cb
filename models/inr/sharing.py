"""Groups of patches laid end to end as one batch, and coding their posteriors block by block. It knows no model."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from models.inr.blocks import Plan
from models.inr.candidates import candidate_table, choose


class Rows:
    """The rows of some groups, whose plans have equally many blocks. Values are in the order of `Plan.coded`.

    Tensors over values may lack those of the blocks that are coded already, which come first.
    """

    def __init__(self, groups: Sequence[tuple[Plan, np.ndarray]], device: torch.device) -> None:
        plan, _ = groups[0]
        self.plan = plan
        starts = np.cumsum([0, *(len(group) for _, group in groups)])
        sources = [start + own.sources(len(group)) for start, (own, group) in zip(starts, groups, strict=False)]
        self.sources = torch.from_numpy(np.concatenate(sources)).to(device)  # (rows, values): the patch of each
        self.bits = torch.from_numpy(np.concatenate([own.bits[group] for own, group in groups])).to(device)
        self.block_of = torch.from_numpy(plan.block_of).to(device)
        self.table = candidate_table(plan.scheme.seed, plan.scheme.block_bits, max(map(len, plan.blocks)), device)

    def sum_by_block(self, values: Tensor) -> Tensor:
        """(patches, values) to (rows, blocks)."""
        left = slice(-values.shape[1], None)
        by_row = values.gather(0, self.sources[:, left])
        return values.new_zeros(self.bits.shape).index_add_(1, self.block_of[left], by_row)

    def spread(self, by_block: Tensor, values: int) -> Tensor:
        """(rows, blocks) to (patches, the last so many values)."""
        by_row = by_block[:, self.block_of[-values:]]
        return torch.empty_like(by_row).scatter_(0, self.sources[:, -values:], by_row)

    def code(self, block: int, mean: Tensor, log_std: Tensor, penalty: Tensor | None) -> tuple[Tensor, Tensor]:
        """Code the first values of these posteriors. Returns the indices (rows,) and values (patches, size)."""
        size = len(self.plan.blocks[block])
        sources = self.sources[:, -mean.shape[1] :][:, :size]
        indices = choose(mean.gather(0, sources), log_std.gather(0, sources), self.bits[:, block], self.table, penalty)
        chosen = self.table[indices, :size, 0]
        return indices, torch.empty_like(chosen).scatter_(0, sources, chosen)
