"""A step's passes over its micro-batches: the weight of each loss, and when the ranks average their gradients."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from common.config import RunConfig
from common.errors import InputError
from common.runtime.sharding import local
from common.world import World


class MicroBatches:
    """A rank's share of one step: one collated batch or, with --micro-batch, several. A GAN may loop twice."""

    def __init__(self, iterate: Callable[[], Iterator[Any]]) -> None:
        self._iterate = iterate

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()


def whole_batch_error(reason: str, other_remedy: str | None = None) -> InputError:
    """For a loop that micro-batches would change. `./run conform` knows it by its words."""
    remedy = f"Leave out --micro-batch, or {other_remedy}" if other_remedy else "Leave out --micro-batch"
    return InputError(f"this script needs the whole batch at once, since {reason}. {remedy}.")


def has_batch_norm(objects: Iterable[Any]) -> bool:
    """Whether any of them is a network with one."""
    nets = [item for item in objects if isinstance(item, nn.Module)]
    return any(isinstance(module, _BatchNorm) for net in nets for module in net.modules())


class Accumulator:
    """Makes the gradients of a rank's micro-batches add up to the global batch's, or stops a loop in which they cannot.

    `parameters()` are those of all optimisers. `wrappers` are DDP's, and may grow.
    """

    def __init__(
        self, cfg: RunConfig, world: World, parameters: Callable[[], list[Tensor]], wrappers: list[Any]
    ) -> None:
        self.cfg = cfg
        self.world = world
        self.parameters = parameters
        self.wrappers = wrappers
        self.parts: list[slice] = []  # of this rank's samples, one for each micro-batch
        self.watch: Callable[[], AbstractContextManager[Any]] = nullcontext  # encloses the work on each micro-batch
        self._most_parts = 1  # on any rank
        self._weight: float | None = None  # of the micro-batch in progress
        self._backwards = 0  # in this pass
        self._part_has_backward = False
        self._last_pass = "none"  # in this step: none, empty (it had no backward), cut short, or trained
        self._unused_gradient: str | None = None  # the kind of loss that no optimiser has taken yet: mean or count
        self._counted: list[Tensor] = []  # in this pass
        self._divisor = torch.ones(())

    def split(self, objects: Iterable[Any]) -> None:
        """Cut this rank's samples into parts. Ranks make equally many if they can, since some networks talk in each."""
        cfg = self.cfg
        world = self.world
        smallest_share = cfg.resolved(1, world.size).global_batch // world.size
        largest_share = math.ceil(cfg.global_batch / world.size)
        self._most_parts = math.ceil(largest_share / (cfg.micro_batch or largest_share))
        if cfg.WHOLE_BATCH and self._most_parts > 1:
            raise whole_batch_error("its config says WHOLE_BATCH")
        if self._most_parts > smallest_share and (cfg.shard or has_batch_norm(objects)):
            problem = f"{'--shard' if cfg.shard else 'batch norm'} needs equally many micro-batches on each rank"
            raise InputError(f"{problem}: use a --global-batch that {world.size} divides")
        samples = len(world.share(cfg.global_batch))
        count = min(self._most_parts, samples)
        self.parts = [slice(samples * part // count, samples * (part + 1) // count) for part in range(count)]

    @property
    def is_inside(self) -> bool:
        """Whether the loop's body is at work on a micro-batch."""
        return self._weight is not None

    def begin_step(self) -> None:
        """Call before a step's first pass."""
        self._last_pass = "none"

    def pass_over(self, batches: Sequence[Any]) -> Iterator[Any]:
        """Yield the batch of each part, and keep its weight while the loop's body works on it."""
        self._backwards = 0
        self._counted = []
        for batch, part in zip(batches, self.parts, strict=True):
            is_last = part == self.parts[-1]
            try:
                with self._inside(part, averages=is_last), self.watch():
                    yield batch
            finally:  # also if the loop is left here, as `zip` does
                self._last_pass = "trained" if is_last else "cut short"
                if not self._backwards:
                    self._last_pass = "empty"
        self._divide_by_whole_count()

    @contextmanager
    def _inside(self, part: slice, averages: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for wrapper in [] if averages else self.wrappers:
                stack.enter_context(wrapper.no_sync())
            self._weight = self._weight_of(part.stop - part.start)
            self._part_has_backward = False
            self.world.loop.before_all_gather = self._before_all_gather
            try:
                yield
            finally:
                self._weight = None
                self.world.loop.before_all_gather = None

    def _weight_of(self, samples: int) -> float:
        """DDP takes the mean over the ranks, so this turns the mean over so many samples into the global batch's."""
        return samples * self.world.size / self.cfg.global_batch

    def _before_all_gather(self) -> None:
        self._require_whole_batch("it calls world.all_gather, which would see only a part of the other samples")

    def _require_whole_batch(self, reason: str, remedy: str | None = None) -> None:
        if self._most_parts > 1:
            raise whole_batch_error(reason, remedy)

    # ------------------------------------------------------------------------------------------------------------------
    # Losses

    def weighted(self, loss: Tensor, count: Tensor | None) -> Tensor:
        """What to call `backward` on, for a mean over samples, or for a sum of `count` terms."""
        self._check_kind("mean" if count is None else "count")
        self._backwards += 1
        self._part_has_backward = True
        if not self.is_inside and self._last_pass == "empty":
            remedy = "call it inside `for batch in micro_batches`, and make no list of them"
            self._require_whole_batch("it calls run.backward outside the loop over the micro-batches", remedy)
        if count is None:
            return loss * self._weight_of_loss()

        # The whole count is known only after the last micro-batch. Until then the first one's stands in for each, so
        # that gradients have about their final size, as fp16 needs.
        if not (self.is_inside and self._counted):
            self._divisor = self._sum_over_ranks(count) * (self._most_parts if self.is_inside else 1)
        if self.is_inside:
            self._counted.append(count)
        return loss * (self.world.size / self._divisor)

    def _weight_of_loss(self) -> float:
        if self._weight is not None:
            return self._weight
        if self._last_pass == "trained":  # such as a penalty on the weights, which every rank adds alike
            return 1.0
        return self._weight_of(self.parts[-1].stop)

    def weight_of_logged(self) -> float | None:
        """For a logged mean over the samples in hand. None where there are none."""
        if self._weight is None and self._last_pass == "empty" and self._unused_gradient:
            return self._weight_of(self.parts[-1].stop)
        return self._weight

    def _check_kind(self, kind: str) -> None:
        """The division by the whole count acts on all of a gradient, so such a gradient holds no other loss."""
        follows_its_like = self.is_inside and bool(self._counted) and not self._part_has_backward
        is_mixed = self._unused_gradient is not None and "count" in (kind, self._unused_gradient)
        if is_mixed and not (kind == "count" and follows_its_like):
            raise ValueError(
                "run.backward(total, count=n) must be the only backward of its micro-batch, with no other before"
                " run.step. Add another loss to the total instead, as in total + n * other_loss."
            )
        self._unused_gradient = kind

    def _sum_over_ranks(self, count: Tensor) -> Tensor:
        """On the device, so the host does not wait. With nothing counted the sum of the losses is 0, and this 1."""
        total = count.to(torch.float32, copy=True)
        if self.world.size > 1:
            dist.all_reduce(total)
        return torch.where(total > 0, total, 1)

    @torch.no_grad()
    def _divide_by_whole_count(self) -> None:
        if self._counted and self._most_parts > 1:
            whole_count = self._sum_over_ranks(torch.stack(self._counted).sum())
            gradients = [local(parameter.grad) for parameter in self.parameters() if parameter.grad is not None]
            if gradients:
                torch._foreach_mul_(gradients, self._divisor / whole_count)
        self._counted = []

    def before_optimizer_step(self) -> None:
        """Refuse a step that would not be the whole batch's."""
        if self.is_inside:
            remedy = "call it after that loop, which a GAN may go through twice"
            self._require_whole_batch("it calls run.step inside the loop over the micro-batches", remedy)
            self._counted = []
        if self._last_pass == "cut short" and not self.is_inside:
            raise whole_batch_error("it leaves the loop over the micro-batches early")
        self._divide_by_whole_count()  # if the loop was left in its last micro-batch
        self._unused_gradient = None
