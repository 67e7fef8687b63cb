"""This process's place among the ranks, and the few collectives that scripts need besides DDP's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from common.runtime.progress import Progress
from common.runtime.workers import Collate, length_of, load_evaluation_batch, prefetch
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


@dataclass
class Loop:
    """What `launch`, `Run` and `World` tell each other while a command runs."""

    before_all_gather: Callable[[], None] | None = None  # set during a micro-batch
    may_rehearse: bool = False  # the launcher will start the command again after a rehearsal
    is_rehearsing: bool = False
    is_repeating: bool = False  # the command's set-up, which has printed its messages before
    has_fitted: bool = False  # --micro-batch is a rehearsal's choice
    at_the_end: list[Callable[[], None]] = field(default_factory=list)  # to call once the command has succeeded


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
    loop: Loop = field(default_factory=Loop, init=False, repr=False, compare=False)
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
        if self.is_main and not self.loop.is_repeating:
            print(message, flush=True)

    def autocast(self) -> AbstractContextManager[Any]:
        """The context for a network's forward pass, in the precision that --precision chose."""
        return nullcontext() if self.precision == "fp32" else torch.autocast(self.device.type, DTYPES[self.precision])

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order, on every rank. Tensors in it must be on the CPU."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
            _refuse_backward(values)
        return values

    def all_gather(self, rows: Tensor) -> Tensor:
        """All ranks' rows (B, ...) as one tensor, in rank order and with gradients. B may differ between the ranks.

        It is for a loss that compares each sample with all others, so micro-batches are refused.
        """
        if self.loop.before_all_gather is not None:
            self.loop.before_all_gather()
        if self.size == 1:
            return rows
        counts = self.max(*(len(rows) if rank == self.rank else 0 for rank in range(self.size)))
        return _AllGather.apply(rows, counts, self.rank)

    def concat(self, items: list[T]) -> list[T]:
        """All ranks' lists as one, on every rank. Results made from `batches` come out in the data set's order."""
        lists = [items] * self.size
        if self.size > 1:
            dist.all_gather_object(lists, items, group=_patient_group)
            _refuse_backward([theirs[:1] for theirs in lists])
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
        parts = self._my_batches(length_of(dataset), batch_size)
        load = partial(load_evaluation_batch, dataset, collate_fn)
        for part, batch in zip(parts, prefetch(load, parts, self.device, workers), strict=True):
            seed_all("evaluation batch", part.start)
            yield batch

    def replicate_buffers(self, net: nn.Module) -> None:
        """Have `broadcast_buffers` serve this network."""
        replica = _Replica(net)
        if replica.buffer_names:
            self._replicas.append(replica)

    def forget_networks(self) -> None:
        """Let go of those that were given to `replicate_buffers`."""
        self._replicas.clear()

    def replicated_buffers(self) -> list[Tensor]:
        """All that `broadcast_buffers` serves."""
        return [replica.net.get_buffer(name) for replica in self._replicas for name in replica.buffer_names]

    def broadcast_buffers(self, parameters: Iterable[Tensor]) -> None:
        """Copy rank 0's buffers to the other ranks, in the wrapped networks that hold any of these `parameters`.

        A plain batch norm gathers other statistics on each rank, and a checkpoint holds rank 0's. DDP would copy them
        before the next forward; after the step, validation too sees what is saved.
        """
        for replica in self._replicas:
            if not replica.parameter_ids.isdisjoint(map(id, parameters)):
                buffers = [replica.net.get_buffer(name) for name in replica.buffer_names]
                dist._broadcast_coalesced(dist.group.WORLD, buffers, BROADCAST_BYTES, 0)  # type: ignore[arg-type]


class _AllGather(torch.autograd.Function):
    """Every rank's loss may use every row, so a row's gradient is the sum of all ranks' gradients for it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: list[int], rank: int) -> Tensor:
        """`counts` has each rank's number of rows."""
        ctx.mine = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        padded = rows.new_zeros(max(counts), *rows.shape[1:])  # a collective needs one shape on all ranks
        padded[: len(rows)] = rows
        by_rank = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(by_rank, padded)
        return torch.cat([theirs[:count] for theirs, count in zip(by_rank, counts, strict=True)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """For this rank's rows."""
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total[ctx.mine], None, None


def _refuse_backward(values: Any) -> None:
    """A pickled tensor has lost its graph, so a loss made from it would silently get a wrong gradient."""

    def refuse(_gradient: Tensor) -> None:
        raise ValueError("no gradient flows through world.gather or world.concat: use world.all_gather(tensor)")

    for leaf in tree_leaves(values):
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            leaf.register_hook(refuse)


class _Replica:
    """A network that every rank holds a copy of."""

    def __init__(self, net: nn.Module) -> None:
        saved = net.state_dict().keys()
        self.net = net
        self.parameter_ids = {id(parameter) for parameter in net.parameters()}
        self.buffer_names = [name for name, _ in net.named_buffers() if name in saved]


def data_parallel(net: nn.Module, world: World, example: tuple[Any, ...] | None = None, **options: Any) -> nn.Module:
    """`net` wrapped so that backward averages gradients over the ranks. Every training forward must go through it.

    DDP re-lays its buckets after its first backward, which changes the order of the sum over three or more ranks, so
    a resumed first step would round differently. There are two ways round that:

    - With no `example`, DDP looks for unused parameters in every step. Then it never re-lays, and any network works.
    - With an `example`, any valid input, a throw-away pass gets it over with. That saves the search, but every
      parameter must take part in every step.

    `options` are DDP's own.
    """
    if world.size == 1:
        return net
    from common.runtime import ddp  # slow to import

    world.replicate_buffers(net)
    if example is None:
        return ddp.wrapped(net, world.device, options)

    model = ddp.wrapped(net, world.device, {"find_unused_parameters": False} | options)
    buffers = [buffer.clone() for buffer in net.buffers()]
    with world.autocast():
        output = model(*example)
    ddp.throw_away_backward(output)
    net.zero_grad()
    for buffer, before in zip(net.buffers(), buffers, strict=True):
        buffer.copy_(before)
    return model


def micro_batches(model: Any, batch: tuple[Tensor, ...], size: int | None) -> Iterator[tuple[Tensor, ...]]:
    """Split `batch` for gradient accumulation. Only the last part's backward is averaged over the ranks.

    The loop's body runs inside `no_sync`, which has to enclose the forward as well as the backward.
    """
    splits = [tensor.split(size or len(tensor)) for tensor in batch]
    *early, last = zip(*splits, strict=True)
    with getattr(model, "no_sync", nullcontext)():
        yield from early
    yield last
