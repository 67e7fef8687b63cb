"""Training batches as a function of the step: a resume replays nothing, and N ranks see what one rank would."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Generator, Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from common import signals
from common.config import RunConfig
from common.errors import Failure
from common.seeding import generators, shuffled
from common.world import World

Batch = tuple[Tensor, ...]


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

    def __init__(self, load: Callable[[Draw], Batch], count: int, batch: int, seed: int, slots: range) -> None:
        self.load, self.count, self.batch, self.seed, self.slots = load, count, batch, seed, slots
        self._epoch, self._order = -1, torch.empty(0)

    def __getitem__(self, step: int) -> Batch:
        position, missing, parts = (step - 1) * self.batch + self.slots.start, len(self.slots), []
        while missing:
            epoch, offset = divmod(position, self.count)
            if epoch != self._epoch:
                self._epoch = epoch
                self._order = shuffled(self.count, self.seed, "order", epoch)
            parts.append(self._order[offset : offset + missing])
            position, missing = position + len(parts[-1]), missing - len(parts[-1])
        try:
            return self.load(Draw(torch.cat(parts), self.slots, generators(self.slots, self.seed, "sample", step)))
        except Failure as error:
            if get_worker_info() is None:
                raise
            return error  # type: ignore[return-value]  # raised in a worker, its message would become a traceback


def batches(
    load: Callable[[Draw], Batch], count: int, cfg: RunConfig, world: World, done: int
) -> Iterator[tuple[int, Batch]]:
    """Yield (step, batch on the device) for the steps after `done`. `load` builds a batch; there are `count` items."""
    on_gpu = world.device.type == "cuda"
    workers = cfg.workers if cfg.workers is not None else 4 * on_gpu
    steps = range(done + 1, cfg.steps + 1)
    dataset = Steps(load, count, cfg.global_batch, cfg.seed, world.share(cfg.global_batch))
    loaded: Iterator[Batch] = map(dataset.__getitem__, steps)
    if workers or on_gpu:
        forks = workers and sys.platform == "linux"  # no second import of torch
        loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=steps,
            num_workers=workers,
            pin_memory=on_gpu,
            worker_init_fn=signals.shield_loader_worker,
            multiprocessing_context="fork" if forks else None,
            generator=Generator(),  # or starting the loader would draw from the global stream
        )
        with signals.blocked():
            loaded = iter(loader)
    for step, batch in zip(steps, loaded, strict=True):
        if isinstance(batch, Failure):
            raise batch
        yield step, tuple(tensor.to(world.device, non_blocking=True) for tensor in batch)
