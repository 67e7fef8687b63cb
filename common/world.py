"""This process's place among the ranks, and the few collectives that scripts need besides DDP's."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from common.runtime.progress import Progress
from common.runtime.workers import Collate, load_evaluation_batch, prefetch
from common.seeding import seed_all

T = TypeVar("T")
Item = TypeVar("Item")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
BROADCAST_BYTES = 250 * 2**20  # in one message, as in DDP

# The ranks' second process group, which has no time limit. Their shares of a command's work may end hours apart.
_patient_group: Any = None


def start_patient_group() -> None:
    """Call on all ranks, after `init_process_group`. A rank that dies still ends the others' wait at once."""
    global _patient_group
    _patient_group = dist.new_group(backend="gloo", timeout=timedelta(days=365))


def end_patient_group() -> None:
    """Wait for all ranks, and let go of the group."""
    global _patient_group
    dist.all_reduce(torch.zeros(1), group=_patient_group)
    _patient_group = None


@dataclass(frozen=True)
class World:
    """`World()` is one process on the CPU. No collective here makes the host wait for a GPU.

    `gather` and `max` are for training steps, and give up after --timeout. The others wait as long as the work takes.
    """

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: str = "fp32"
    script: str | None = None  # whose command is running, such as train_ddpm
    _replicas: list["_Replica"] = field(default_factory=list, init=False, repr=False, compare=False)

    def __str__(self) -> str:
        where = f"on {self.device.type} in {self.precision}"
        return where if self.size == 1 else f"{self.size} ranks {where}"

    @property
    def is_main(self) -> bool:
        """True on rank 0, which writes the files."""
        return self.rank == 0

    @property
    def runs_ahead(self) -> bool:
        """True for several ranks on GPUs. Their hosts queue work ahead, and lose that lead if they wait."""
        return self.size > 1 and self.device.type == "cuda"

    def print(self, message: str) -> None:
        """Print once, not once per rank."""
        if self.is_main:
            print(message, flush=True)

    def autocast(self) -> AbstractContextManager[Any]:
        """The context for a network's forward pass, in the precision that --precision chose."""
        return nullcontext() if self.precision == "fp32" else torch.autocast(self.device.type, DTYPES[self.precision])

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order, on every rank. Tensors in it must be on the CPU."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def concat(self, items: list[T]) -> list[T]:
        """All ranks' lists as one, on every rank. Results made from `batches` come out in the data set's order."""
        lists = [items] * self.size
        if self.size > 1:
            dist.all_gather_object(lists, items, group=_patient_group)
        return [item for theirs in lists for item in theirs]

    def concat_on_main(self, items: list[T]) -> list[T]:
        """Like `concat`, for large results that only rank 0 needs. The other ranks get an empty list."""
        joined = list(items) if self.is_main else []
        for sender in range(1, self.size):  # one at a time, so that rank 0 holds only one message
            message = [items]
            if self.is_main:
                dist.recv_object_list(message, src=sender, group=_patient_group)
                joined += message[0]
            elif self.rank == sender:
                dist.send_object_list(message, dst=0, group=_patient_group)
        return joined

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks of a tensor on the CPU."""
        total = tensor.clone(memory_format=torch.contiguous_format)
        if self.size > 1:
            dist.all_reduce(total, group=_patient_group)
        return total

    def from_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 while the others wait, and give all of them its result."""
        result: list[Any] = [work() if self.is_main else None]
        if self.size > 1:
            dist.broadcast_object_list(result, src=0, group=_patient_group)
        return result[0]

    def max(self, *values: int) -> list[int]:
        """The largest of each value over the ranks."""
        return list(values) if self.size == 1 else self.start_max(*values)()

    def start_max(self, *values: int) -> Callable[[], list[int]]:
        """Send the values for `max` without waiting. The returned function waits for the result."""
        packed = torch.tensor(values)
        request = dist.all_reduce(packed, dist.ReduceOp.MAX, async_op=True)

        def result() -> list[int]:
            request.wait()
            return packed.tolist()

        return result

    def share(self, count: int) -> range:
        """This rank's part of range(count). Nothing is padded, so parts may differ by one, or be empty."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def map(self, work: Callable[[range], T], count: int, batch: int, label: str | None = None) -> list[T]:
        """Call `work` on batches that cover range(count) once, split over the ranks. All get all results, in order."""
        return self.concat(self.map_share(work, count, batch, label))

    def map_share(self, work: Callable[[range], T], count: int, batch: int, label: str | None = None) -> list[T]:
        """This rank's results of `map`, with no communication."""
        parts = Progress(self._my_batches(count, batch), desc=label, disable=not (label and self.is_main))
        return [work(part) for part in parts]

    def map_items(self, work: Callable[[Item], T], items: Sequence[Item], label: str | None = None) -> list[T]:
        """`[work(item) for item in items]` on every rank, though each rank does only its share of the work."""
        return self.map(lambda indices: work(items[indices.start]), len(items), 1, label)

    def _my_batches(self, count: int, batch_size: int) -> list[range]:
        mine = self.share(count)
        return [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)]

    def batches(
        self, dataset: Any, batch_size: int, workers: int | None = None, collate_fn: Collate | None = None
    ) -> Iterator[Any]:
        """This rank's part of a map-style `dataset`, on the device. Over all ranks each item comes exactly once."""
        parts = self._my_batches(len(dataset), batch_size)
        load = partial(load_evaluation_batch, dataset, collate_fn)
        for part, batch in zip(parts, prefetch(load, parts, self.device, workers), strict=True):
            seed_all("evaluation batch", part.start)
            yield batch

    def broadcast_buffers(self, parameters: Iterable[Tensor]) -> None:
        """Copy rank 0's buffers to the other ranks, in the wrapped networks that hold any of these `parameters`.

        A plain batch norm gathers other statistics on each rank, and a checkpoint holds rank 0's. DDP would copy them
        before the next forward; after the step, validation too sees what is saved.
        """
        for replica in self._replicas:
            if not replica.parameter_ids.isdisjoint(map(id, parameters)):
                buffers = [replica.net.get_buffer(name) for name in replica.buffer_names]
                dist._broadcast_coalesced(dist.group.WORLD, buffers, BROADCAST_BYTES, 0)  # type: ignore[arg-type]


class _Replica:
    """A network that every rank holds a copy of."""

    def __init__(self, net: nn.Module) -> None:
        saved = net.state_dict().keys()
        self.net = net
        self.parameter_ids = {id(parameter) for parameter in net.parameters()}
        self.buffer_names = [name for name, _ in net.named_buffers() if name in saved]


def data_parallel(net: nn.Module, world: World, example: tuple[Any, ...] | None = None) -> nn.Module:
    """`net` wrapped so that backward averages gradients over the ranks. Every training forward must go through it.

    DDP re-lays its buckets after its first backward, which changes the order of the sum over three or more ranks, so
    a resumed first step would round differently. There are two ways round that:

    - With no `example`, DDP looks for unused parameters in every step. Then it never re-lays, and any network works.
    - With an `example`, any valid input, a throw-away pass gets it over with. That saves the search, but every
      parameter must take part in every step.
    """
    if world.size == 1:
        return net
    replica = _Replica(net)
    if replica.buffer_names:
        world._replicas.append(replica)

    # Sending buffers would make every forward a collective. torch 2.13 renamed the switch.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    options["gradient_as_bucket_view"] = True  # gradients lie in DDP's buckets, which saves their memory and a copy
    if example is None:
        _silence_unused_parameter_warning(world.device)
        return DistributedDataParallel(net, find_unused_parameters=True, **options)

    wrapped = DistributedDataParallel(net, **options)
    buffers = [buffer.clone() for buffer in net.buffers()]
    with world.autocast():
        output = wrapped(*example)
    torch.stack([part.float().mean() for part in _tensors(output)]).sum().backward()
    net.zero_grad()
    for buffer, before in zip(net.buffers(), buffers, strict=True):
        buffer.copy_(before)
    return wrapped


def _silence_unused_parameter_warning(device: torch.device) -> None:
    """If DDP finds no unused parameter, each rank advises turning the search off, which would break exact resume.

    It says so once a process, from C++, where no Python filter reaches. So let it say so here, to nobody.
    """
    one = torch.ones(1, device=device)
    decoy = DistributedDataParallel(nn.PReLU(device=device), find_unused_parameters=True)
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            decoy(one)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _tensors(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, dict):
        yield from _tensors(list(output.values()))
    elif isinstance(output, list | tuple):
        for part in output:
            yield from _tensors(part)


def micro_batches(model: Any, batch: tuple[Tensor, ...], size: int | None) -> Iterator[tuple[Tensor, ...]]:
    """Split `batch` for gradient accumulation. Only the last part's backward is averaged over the ranks.

    The loop's body runs inside `no_sync`, which has to enclose the forward as well as the backward.
    """
    splits = [tensor.split(size or len(tensor)) for tensor in batch]
    *early, last = zip(*splits, strict=True)
    with getattr(model, "no_sync", nullcontext)():
        yield from early
    yield last
