"""Preparing data on several cores."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from common.errors import Failure, first_line
from common.runtime.progress import Progress
from common.runtime.workers import in_workers

T = TypeVar("T")


def in_parallel(work: Callable[[Any], T], items: Sequence[Any], label: str, procs: int | None = None) -> Iterator[T]:
    """`work` of each item, in order, from `procs` processes (default: this rank's cores) of one thread each."""
    workers = min(procs or torch.get_num_threads(), len(items))
    if workers == 1 or sys.platform != "linux":  # only a fork can pass `work` on without pickling it
        workers = 0
    results = in_workers(lambda index: work(items[index]), range(len(items)), workers)
    try:
        yield from Progress(results, desc=label, total=len(items), delay=2)
    except RuntimeError as error:
        if "DataLoader worker (pid" not in first_line(error):
            raise
        raise Failure(f"{label}: a worker died, often of too little memory. Rerun with fewer of them.") from None
