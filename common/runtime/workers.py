"""Loading batches ahead in worker processes that survive the job's signals, and moving them to the device."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, Dataset

from common.errors import Failure
from common.runtime import signals

WORKERS_PER_GPU = 4


def prefetch(
    load: Callable[[Any], Any], keys: Sequence[Any], device: torch.device, workers: int | None
) -> Iterator[Any]:
    """Yield `load(key)` for each key in order, with its tensors on `device`. With 0 workers, this process loads."""
    on_gpu = device.type == "cuda"
    if workers is None:
        workers = WORKERS_PER_GPU if on_gpu else 0

    for batch in in_workers(load, keys, workers, pin_memory=on_gpu):
        yield to_device(batch, device)


def in_workers(
    work: Callable[[Any], Any], keys: Sequence[Any], workers: int, pin_memory: bool = False
) -> Iterator[Any]:
    """Yield `work(key)` for each key in order, from a DataLoader's processes, which run only a little ahead."""
    results: Iterator[Any] = map(work, keys)
    if keys and (workers or pin_memory):
        forks = workers > 0 and sys.platform == "linux"  # a forked worker need not import torch again
        loader = DataLoader(
            _Calls(work),
            batch_size=None,
            sampler=keys,
            collate_fn=_unchanged,
            num_workers=workers,
            pin_memory=pin_memory,
            worker_init_fn=signals.shield_loader_worker,
            multiprocessing_context="fork" if forks else None,
            generator=Generator(),  # or starting the loader would draw from the global stream
        )
        with signals.blocked():
            results = iter(loader)

    for result in results:
        if isinstance(result, Failure):
            raise result
        yield result


def to_device(batch: Any, device: torch.device) -> Any:
    """Move all that has a `to` method, inside any nest of dicts, lists and tuples. Strings and numbers stay."""

    def move(part: Any) -> Any:
        if isinstance(part, Tensor):
            return part.to(device, non_blocking=True)
        return part.to(device) if hasattr(part, "to") else part

    return tree_map(move, batch, is_leaf=lambda part: hasattr(part, "to"))


class _Calls(Dataset[Any]):
    """A function, in the form that DataLoader takes."""

    def __init__(self, load: Callable[[Any], Any]) -> None:
        self.load = load

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.load(key)
        except Failure as error:
            return error  # raised in a worker, its message would become a traceback


def _unchanged(batch: Any) -> Any:
    return batch
