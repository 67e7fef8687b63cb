"""Trying a step on a few samples, to learn what a whole one will cost, and which --micro-batch fits.

Only the script's own loop knows what a step does, and it may change anything. So a rehearsal leaves that loop by an
exception, and `run_fitted` starts the command again. Nothing of the rehearsal is kept but the choice.
"""

import gc
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from common.checkpoint_file import step_files, step_of
from common.config import Options, RunConfig
from common.errors import Failure, InputError, counted, first_line, warn
from common.runtime import memory
from common.runtime.accumulation import Accumulator, has_batch_norm
from common.runtime.memory import GIB
from common.runtime.monitor import duration
from common.runtime.run_record import conditions, last_start
from common.runtime.sharding import local
from common.world import World

# A step needs less than this many bytes for each number of its input, times the root of the network's parameters.
# DDPM's U-Net needs 5 and GPT-2 150. It only spares small runs the rehearsal.
MOST_BYTES = 400
ROOM = {"cuda": 0.8, "cpu": 0.6}  # share of the memory that a chosen micro-batch may fill
MALLOC_GAPS = 1.25  # RAM taken for each byte of activations, since freed blocks are not all used again
LONG_SECONDS = 3
ENOUGH_SECONDS = 0.5  # of one micro-batch, to judge the speed by


class Rehearsed(BaseException):
    """Leaves the script's loop. Like KeyboardInterrupt, it passes `except Exception`."""

    def __init__(self, micro_batch: int | None) -> None:
        self.micro_batch = micro_batch


def run_fitted(command: Callable[[Any, World], None], cfg: Options, world: World) -> None:
    """Run a command. If its `Run` rehearses, run it a second time with the --micro-batch that was chosen."""
    if not isinstance(cfg, RunConfig):
        return command(cfg, world)
    cfg, world.loop.may_rehearse = _as_last_time(cfg, world)
    micro_batch = None
    try:
        return command(cfg, world)
    except Rehearsed as outcome:
        micro_batch = outcome.micro_batch
    except Exception as error:
        # All ranks rehearse on the same samples, so all get here. A true fault comes back in the first real step.
        if not world.loop.is_rehearsing or isinstance(error, Failure) or memory.is_out_of_memory(error):
            raise
        if cfg.dry_run and world.is_main:
            warn(f"there is no estimate of memory and time: a step on a few samples fails ({first_line(error)})")
    if cfg.dry_run:
        return None

    world.forget_networks()
    world.loop.before_all_gather = None
    gc.collect()
    world.loop.may_rehearse = False
    world.loop.is_rehearsing = False
    world.loop.is_repeating = True
    world.loop.has_fitted = micro_batch is not None
    return command(replace(cfg, micro_batch=micro_batch), world)


def _as_last_time(cfg: RunConfig, world: World) -> tuple[RunConfig, bool]:
    """The config, and whether it may need a rehearsal. A run keeps its choice, since another would round otherwise."""
    if cfg.dry_run or cfg.micro_batch:
        return cfg, cfg.dry_run

    def earlier_choice() -> tuple[bool, int | None]:
        saved = step_files(cfg.run_dir / "checkpoints")
        start = last_start(cfg.run_dir)
        if not saved or start is None:
            return False, None
        is_alike = all(start.get(name, now) == now for name, now in conditions(cfg, world).items())
        was_given = start.get("micro_batch") and not start.get("micro_batch_was_fitted")
        is_finished = not cfg.epochs and step_of(saved[0]) >= cfg.steps
        return (True, start.get("micro_batch")) if is_alike and not was_given else (is_finished, None)

    is_settled, micro_batch = world.from_main(earlier_choice)
    world.loop.has_fitted = micro_batch is not None
    return replace(cfg, micro_batch=micro_batch) if micro_batch else cfg, not is_settled


def may_not_fit(sample: Any, parameters: list[Tensor], cfg: RunConfig, world: World) -> bool:
    """A generous guess, from a batch of one `sample`. All ranks must call it."""
    numbers = sum(leaf.numel() for leaf in tree_leaves(sample) if isinstance(leaf, Tensor))
    weights = sum(parameter.numel() for parameter in parameters)
    samples = math.ceil(cfg.global_batch / world.size)
    most = memory.used_bytes(world.device) + 16 * weights + MOST_BYTES * samples * numbers * math.sqrt(weights)
    return bool(world.max(most > memory.budget_bytes(cfg, world))[0])


@dataclass
class _Pass:
    """What one pass over the micro-batches costs."""

    curves: dict[int, list[int]] = field(default_factory=dict)  # by samples, the live bytes after each operation
    seconds_per_sample: float = 0.0

    def peak(self, samples: int) -> float:
        """Each point of the curve grows in a straight line with the samples."""
        (few, first), (more, second) = sorted(self.curves.items())[-2:]
        if len(first) != len(second):
            first = [max(first, default=0)]
            second = [max(second, default=0)]
        reach = (samples - few) / (more - few)
        return max((low + reach * (high - low) for low, high in zip(first, second, strict=True)), default=0)


class Rehearsal(Accumulator):
    """Stands in for the `Accumulator`. Its micro-batches are trials, and its ranks all take the same samples."""

    def prepare(self, objects: Iterable[Any]) -> None:
        """Call before the first step. It stops a run whose weights alone do not fit."""
        cfg = self.cfg
        objects = list(objects)
        self.split(objects)
        self._share = math.ceil(cfg.global_batch / self.world.size)
        self._largest = min(cfg.micro_batch or self._share, self._share)
        self._budget = memory.budget_bytes(cfg, self.world)
        self._room = self._budget * ROOM.get(self.world.device.type, ROOM["cpu"])
        self._optimizers = [item for item in objects if isinstance(item, Optimizer)]
        self._stages: list[tuple[int, list[_Pass]]] = []  # with their steps
        self._losses: list[Tensor] = []  # of the trial in progress, as sums
        self._trial_samples = 1

        self._obstacle: str | None = None  # to splitting the batch without being asked
        self._is_forbidden = cfg.WHOLE_BATCH  # even if asked
        if cfg.WHOLE_BATCH:
            self._obstacle = "its config says WHOLE_BATCH"
        self._is_unchecked = False  # whether some pass's halves were not compared with their whole
        self._few = 1
        if has_batch_norm(objects):
            self._obstacle = self._obstacle or "batch norm takes its statistics from a micro-batch"
            self._few = 2
        needed = self.world.max(self._fixed_bytes() + self._gradient_bytes())[0]
        if needed > self._budget:
            self._stop(needed, "the weights and their optimiser alone need", [])
        self.world.print("trying a step on a few samples, to see what it costs")

    def begin_stage(self, steps: int) -> None:
        """Call before the step that stands for so many."""
        self._stages.append((steps, []))

    def trials(self, take: Callable[[slice], Any]) -> Iterator[Any]:
        """One pass: two halves, their whole, and larger batches to time. `take` gives the batch of some samples."""
        cost = _Pass()
        self._stages[-1][1].append(cost)
        most = min(self._largest, self.cfg.global_batch // self.world.size)
        few = self._few
        parts = [slice(0, few), slice(few, 2 * few), slice(0, 2 * few)] if 2 * few <= most else [slice(0, most)] * 2

        losses = []
        for part in parts:
            samples = part.stop - part.start
            allocations = memory.Allocations(self.world.device)
            seconds = yield from self._trial(take, part, allocations.watching(), _NoDropout())
            cost.curves[samples] = allocations.curve
            cost.curves[0] = allocations.curve_of(self._gradients())  # which do not grow with the samples
            losses.append([float(loss) for loss in self._losses])

            # On a slow machine one trial must do, unless a split has to be checked.
            must_check = self._obstacle is None and not self.cfg.micro_batch and self._bytes(self._largest) > self._room
            is_enough = self._any(seconds > LONG_SECONDS) and not self._any(must_check)
            if is_enough or self._any(self._bytes(2 * few) > self._budget):
                break
        if len(losses) < 3:
            self._is_unchecked = True
        elif not _add_up(losses, tolerance=1e-4 if self.world.precision == "fp32" else 1e-2):
            self._obstacle = self._obstacle or "its loss depends on how the batch is split, or on noise from the loop"

        while self._is_timed and not self._any(seconds > ENOUGH_SECONDS):
            more = min(4 * samples, most)
            if self._any(self._bytes(more) > self._budget / 2):
                break
            for _ in range(2):  # the first chooses kernels for the new size
                seconds = yield from self._trial(take, slice(0, more))
            samples = more
            if samples == most:
                break
        cost.seconds_per_sample = seconds / samples

    def _trial(self, take: Callable[[slice], Any], part: slice, *watchers: Any) -> Any:
        """Yield one batch, and return the seconds that the loop's body took for it."""
        batch = take(part)
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        self._losses = []
        self._trial_samples = part.stop - part.start
        with ExitStack() as stack:
            if self.cfg.compile:  # compiling for these sizes would take minutes
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for context in (self._inside(part, averages=True), *watchers):
                stack.enter_context(context)
            start = self._now()
            yield batch
            return self._now() - start

    @property
    def _is_timed(self) -> bool:
        """A GPU's run soon shows its speed, and trying more sizes there takes long."""
        return self.cfg.dry_run or self.world.device.type != "cuda"

    def _now(self) -> float:
        if self.world.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def _any(self, condition: bool) -> bool:
        return bool(self.world.max(condition)[0])

    # ------------------------------------------------------------------------------------------------------------------
    # What `Run` asks of an accumulator

    def weighted(self, loss: Tensor, count: Tensor | None) -> Tensor:
        """Note the loss."""
        self._losses.append(loss.detach() * (self._trial_samples if count is None else 1))
        return loss

    def before_optimizer_step(self) -> None:
        """Note a step that is not the whole batch's."""
        if self.is_inside:
            self._require_whole_batch("it calls run.step inside the loop over the micro-batches")

    def _require_whole_batch(self, reason: str, remedy: str | None = None) -> None:
        super()._require_whole_batch(reason, remedy)
        self._obstacle = reason
        self._is_forbidden = True

    # ------------------------------------------------------------------------------------------------------------------
    # The outcome

    def _gradients(self) -> list[Tensor]:
        return [local(parameter.grad) for parameter in self.parameters() if parameter.grad is not None]

    def _gradient_bytes(self) -> int:
        return sum(local(parameter).nbytes for parameter in self.parameters() if parameter.requires_grad)

    def _fixed_bytes(self) -> int:
        """What is in use between steps, once the optimisers have their state. Adam keeps two numbers a weight."""
        coming = 0
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                copies = int(bool(group["momentum"])) if isinstance(optimizer, torch.optim.SGD) else 2
                coming += copies * sum(local(parameter).nbytes for parameter in group["params"])
        held = sum(gradient.nbytes for gradient in self._gradients())
        return memory.used_bytes(self.world.device) - held + coming

    def _bytes(self, samples: int, fixed: int | None = None) -> float:
        """A step's peak with micro-batches of this size. All but the first begin with gradients."""
        passes = [cost for _, costs in self._stages for cost in costs if cost.curves]
        gradients = self._gradient_bytes() if samples < self._share else 0
        activations = max((cost.peak(samples) for cost in passes), default=0)
        gaps = MALLOC_GAPS if self.world.device.type == "cpu" else 1
        return (fixed or self._fixed_bytes()) + gradients + gaps * activations

    def conclude(self) -> Rehearsed:
        """Print the estimates, and choose. All ranks must call it."""
        if not any(costs for _, costs in self._stages):  # the loop has no micro-batches to try
            return Rehearsed(None)
        fixed = self._fixed_bytes()

        def bytes_with(samples: int) -> int:
            return self.world.max(round(self._bytes(samples, fixed)))[0]

        if self._is_unchecked:
            self._obstacle = self._obstacle or "the loss of two halves could not be compared with their whole's"
        whole = bytes_with(self._largest)
        fitting = self._largest
        while fitting > 1 and bytes_with(fitting) > self._room:
            fitting = 2 ** math.floor(
                math.log2(fitting - 1)
            )  # a power of two, so that a day's free memory matters less
        needed = bytes_with(fitting)
        if needed > self._budget:
            self._print_time()
            self._stop(needed, "even one sample at a time needs", [])

        is_ours_to_split = not self.cfg.micro_batch and not self._any(self._obstacle is not None)
        if is_ours_to_split and fitting < self._largest and needed < whole:
            self.world.print(f"a rank's {self._share:,} samples at once would need about {whole / GIB:,.1f} GiB")
            self._print_estimates(needed, f" with --micro-batch {fitting}")
            return Rehearsed(fitting)
        if whole > self._budget:
            self._print_time()
            self._stop_whole_batch(whole, fitting)
        self._print_estimates(whole, "")
        return Rehearsed(None)

    def _print_estimates(self, needed: int, condition: str) -> None:
        self.world.print(f"memory: about {needed / GIB:,.2f} GiB a rank{condition}, of {self._budget / GIB:,.1f} GiB")
        self._print_time()

    def _print_time(self) -> None:
        if not self._is_timed:
            return
        seconds = 0.0
        for steps, costs in self._stages:
            seconds += steps * self._share * sum(cost.seconds_per_sample for cost in costs)
        each = seconds / sum(steps for steps, _ in self._stages)
        a_step = f"{each:.3g} s" if each < 120 else duration(each)
        without = "loading, validation and --compile" if self.cfg.compile else "loading and validation"
        self.world.print(f"time: about {a_step} a step, and {duration(seconds)} in all, without {without}")

    def _stop_whole_batch(self, needed: int, fitting: int) -> None:
        subject = f"{counted(self._largest, 'sample')} at once need"
        if self._is_forbidden:
            self._stop(
                needed, subject, ["a smaller --global-batch"], f" The batch is not split, since {self._obstacle}."
            )
        why = f" Splitting the batch may change the results, since {self._obstacle}." if self._obstacle else ""
        self._stop(needed, subject, [f"--micro-batch {fitting}"], "" if self.cfg.micro_batch else why)

    def _stop(self, needed: float, subject: str, remedies: list[str], why: str = "") -> None:
        """A dry run only warns: it may be on another machine than the run will be."""
        message = (
            f"{subject} about {needed / GIB:,.1f} GiB, and a rank has {self._budget / GIB:,.1f} GiB.{why} Try"
            f" {memory.ways_to_save_memory(self.cfg, remedies)}. --max-memory overrules what a rank is taken to have."
        )
        if not self.cfg.dry_run:
            raise InputError(message)
        if self.world.is_main:
            warn(message)
        raise Rehearsed(None)


def _add_up(losses: list[list[float]], tolerance: float) -> bool:
    """Whether each loss, summed over two halves, is that of their whole."""
    first, second, whole = losses
    if not len(first) == len(second) == len(whole):
        return False
    return all(abs(a + b - c) <= tolerance * (abs(a) + abs(b)) for a, b, c in zip(first, second, whole, strict=True))


class _NoDropout(TorchFunctionMode):
    """Dropout keeps its kernels and their memory, but drops nothing, so that losses can be compared."""

    # The name and the place of each function's probability.
    PROBABILITY: ClassVar[dict[Any, tuple[str, int]]] = {
        **dict.fromkeys([F.dropout, F.dropout1d, F.dropout2d, F.dropout3d], ("p", 1)),
        F.scaled_dot_product_attention: ("dropout_p", 4),
        F.multi_head_attention_forward: ("dropout_p", 10),
    }

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function not in self.PROBABILITY:
            return function(*args, **kwargs)
        name, place = self.PROBABILITY[function]
        if kwargs.get(name):
            kwargs[name] = 1e-12
        elif len(args) > place and args[place]:
            args = (*args[:place], 1e-12, *args[place + 1 :])
        return function(*args, **kwargs)
