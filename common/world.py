"""This process's place among the ranks, and the few collectives that scripts need besides DDP's."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from common.progress import Progress

T = TypeVar("T")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class World:
    """`World()` is one process on the CPU. No collective here makes the host wait for a GPU."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: str = "fp32"

    def __str__(self) -> str:
        return f"{self.size} rank{'s' * (self.size > 1)} on {self.device.type} in {self.precision}"

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def print(self, message: str) -> None:
        """Print once, not once per rank."""
        if self.is_main:
            print(message, flush=True)

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.precision == "fp32" else torch.autocast(self.device.type, DTYPES[self.precision])

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order, on every rank. Tensors in it must be on the CPU."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 while the others wait, and give all of them its result."""
        return self.gather(work() if self.is_main else None)[0]  # type: ignore[return-value]

    def max(self, *values: int) -> list[int]:
        """The largest of each value over the ranks."""
        if self.size == 1:
            return list(values)
        packed = torch.tensor(values)
        dist.all_reduce(packed, dist.ReduceOp.MAX)
        return packed.tolist()

    def share(self, count: int) -> range:
        """This rank's part of range(count). Nothing is padded, so parts may differ by one, or be empty."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def map(self, work: Callable[[range], T], count: int, batch: int, label: str | None = None) -> list[T]:
        """Call `work` on batches that cover range(count) once, split over the ranks. All get all results, in order."""
        mine = self.share(count)
        parts = [mine[start : start + batch] for start in range(0, len(mine), batch)]
        results = [work(part) for part in Progress(parts, desc=label, disable=not (label and self.is_main))]
        return [result for theirs in self.gather(results) for result in theirs]


def data_parallel(net: nn.Module, world: World, example: tuple[Any, ...]) -> nn.Module:
    """`net` wrapped so that backward averages gradients over the ranks. Every training forward must go through it.

    `example` is any valid input. DDP re-lays its buckets after its first backward, which changes the order of the sum
    over three or more ranks. A throw-away pass gets that over with, so a resumed first step rounds like any other.
    """
    if world.size == 1:
        return net
    # Sending buffers would make every forward a collective. torch 2.13 renamed the switch.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    no_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    wrapped = DistributedDataParallel(net, **no_buffers)
    buffers = [buffer.clone() for buffer in net.buffers()]
    with world.autocast():
        output = wrapped(*example)
    torch.stack([part.float().mean() for part in _tensors(output)]).sum().backward()
    net.zero_grad()
    for buffer, before in zip(net.buffers(), buffers, strict=True):
        buffer.copy_(before)
    return wrapped


def _tensors(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, dict | list | tuple):
        for part in output.values() if isinstance(output, dict) else output:
            yield from _tensors(part)


def micro_batches(model: Any, batch: tuple[Tensor, ...], size: int | None) -> Iterator[tuple[Tensor, ...]]:
    """Split `batch` for gradient accumulation. Only the last part's backward is averaged over the ranks.

    The loop's body runs inside `no_sync`, which has to enclose the forward as well as the backward.
    """
    *early, last = zip(*(tensor.split(size or len(tensor)) for tensor in batch), strict=True)
    with getattr(model, "no_sync", nullcontext)():
        yield from early
    yield last
