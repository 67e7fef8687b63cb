"""Training batches as a function of the step: a resume replays nothing, and N ranks see what one rank would."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor
from torch.utils.data import Dataset

from common.compiling import begin_step
from common.config import RunConfig
from common.runtime.monitor import waiting_for_data
from common.runtime.workers import prefetch
from common.seeding import generators, key, seed_all, seed_host, shuffled, shuffled_at
from common.world import World

Batch = tuple[Any, ...]  # usually tensors

LARGEST_TABLE = 2**21  # items. The order of more is worked out for each batch.


@dataclass(frozen=True)
class Draw:
    """One rank's share of one step."""

    items: Tensor  # (B,) indices into the training set
    slots: range  # their places in the global batch
    rngs: list[Generator]  # one for each, for all that is random about it


class Steps(Dataset[Batch]):
    """Item `step` (from 1) is that step's batch.

    Epochs are shuffled and laid end to end, so a batch may span two: no item is dropped, and no data set is too small.
    """

    def __init__(
        self, load: Callable[[Draw], Batch], count: int, batch: int, seed: int, slots: range, has_table: bool = True
    ) -> None:
        self.load = load
        self.count = count
        self.batch = batch
        self.seed = seed
        self.slots = slots
        self.has_table = has_table
        self._epoch = -1
        self._order = torch.empty(0)

    @classmethod
    def of(cls, load: Callable[[Draw], Batch], count: int, cfg: RunConfig, slots: range) -> "Steps":
        """As a run with this config draws them."""
        has_table = count <= LARGEST_TABLE or cfg.data_version == 1
        return cls(load, count, cfg.global_batch, cfg.seed, slots, has_table)

    def __getitem__(self, step: int) -> Batch:
        draw = Draw(self._items(step), self.slots, generators(self.slots, self.seed, "sample", step))
        seed_host(key(self.seed, "load", step, self.slots.start))  # for a `load` that draws from the global generators
        return self.load(draw)

    def _items(self, step: int) -> Tensor:
        position = (step - 1) * self.batch + self.slots.start
        end = position + len(self.slots)
        parts = []
        while position < end:
            epoch, offset = divmod(position, self.count)
            parts.append(self._shuffled(epoch, offset, min(offset + end - position, self.count)))
            position += len(parts[-1])
        return torch.cat(parts)

    def _shuffled(self, epoch: int, start: int, stop: int) -> Tensor:
        if not self.has_table:
            return shuffled_at(torch.arange(start, stop, device="cpu"), self.count, self.seed, "order", epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = shuffled(self.count, self.seed, "order", epoch)
        return self._order[start:stop]


def seeded_steps(cfg: RunConfig, world: World, done: int) -> Iterator[int]:
    """The steps after `done`. Each begins with the global generators seeded, so dropout resumes exactly."""
    for step in range(done + 1, cfg.steps + 1):
        seed_all(cfg.seed, "dropout", step, world.rank)
        begin_step(cfg)
        yield step


def batches(
    load: Callable[[Draw], Batch], count: int, cfg: RunConfig, world: World, done: int
) -> Iterator[tuple[int, Batch]]:
    """Yield (step, batch on the device) for the steps after `done`. `load` builds a batch; there are `count` items."""
    dataset = Steps.of(load, count, cfg, world.share(cfg.global_batch))
    loaded = prefetch(dataset.__getitem__, range(done + 1, cfg.steps + 1), world.device, cfg.workers)
    steps = seeded_steps(cfg, world, done)
    while True:
        with waiting_for_data():
            batch = next(loaded, None)
        if batch is None:
            return
        # The step comes second: loading in this process uses the generators that the step's seed is for.
        yield next(steps), tuple(batch)
