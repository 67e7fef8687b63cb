"""Preparing data on several cores."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from common import signals
from common.errors import Failure, first_line
from common.progress import Progress

T = TypeVar("T")


class _Results(Dataset[Any]):
    def __init__(self, work: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self.work, self.items = work, items

    def __getitem__(self, index: int) -> Any:
        try:
            return self.work(self.items[index])
        except Failure as error:  # raised in a worker, it would come back with a traceback for its message
            return error


def _as_it_is(result: Any) -> Any:
    return result


def in_parallel(work: Callable[[Any], T], items: Sequence[Any], label: str, procs: int | None = None) -> Iterator[T]:
    """`work` of each item, in order, from `procs` processes (default: this rank's cores) of one thread each.

    They are a DataLoader's, which run only a little ahead, and end with the job however it ends.
    """
    procs = min(procs or torch.get_num_threads(), len(items)) if sys.platform == "linux" else 1
    workers: dict[str, Any] = {"num_workers": procs, "multiprocessing_context": "fork"} if procs > 1 else {}
    loader = DataLoader(
        _Results(work, items),
        batch_size=None,
        sampler=range(len(items)),
        collate_fn=_as_it_is,
        worker_init_fn=signals.shield_loader_worker,
        generator=torch.Generator(),
        **workers,
    )
    with signals.blocked():
        results = iter(loader)
    try:
        for result in Progress(results, desc=label, total=len(items), delay=2):
            if isinstance(result, Failure):
                raise result
            yield result
    except RuntimeError as error:
        if "DataLoader worker (pid" not in first_line(error):
            raise
        raise Failure(f"{label}: a worker died, often of too little memory. Rerun with fewer of them.") from None
