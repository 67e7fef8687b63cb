"""Loading batches: repeatably, ahead of time in processes that survive the job's signals, and onto the device."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from common.errors import Failure, InputError
from common.runtime import signals
from common.seeding import key, seed_host

Collate = Callable[[list[Any]], Any]


def length_of(dataset: Any) -> int:
    """Refuses what can only be read in order: with that, a batch could not be a function of the step."""
    if isinstance(dataset, DataLoader):
        raise InputError("give the Dataset, not a DataLoader: Quintet shuffles, splits and loads it")
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(
            f"a {type(dataset).__name__} can only be read in order, so it could neither resume exactly nor split evenly"
            " over the ranks. Give a Dataset with __len__ and __getitem__: data.shards.TarShards reads WebDataset's"
            " shards that way, and data.tokens.TokenFile a file of tokens. Samples that are made up on the fly can"
            " ignore their index."
        )
    return len(dataset)


def load_batch(dataset: Any, indices: Sequence[int], seeds: Sequence[int], collate_fn: Collate | None) -> Any:
    """Collate these items. Each is read after torch, numpy and `random` were seeded with its own seed.

    So an item's random crop is the same whichever rank or worker reads it, and whatever was read before.
    """
    items = []
    for index, seed in zip(indices, seeds, strict=True):
        seed_host(seed)
        items.append(dataset[index])
    return (collate_fn or default_collate)(items)


def load_evaluation_batch(dataset: Any, collate_fn: Collate | None, indices: range) -> Any:
    """Like `load_batch`, but an item has the same seed every time, so that scores can be compared."""
    seeds = [key("evaluation item", index) for index in indices]
    return load_batch(dataset, indices, seeds, collate_fn)


# ----------------------------------------------------------------------------------------------------------------------
# Loading ahead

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
