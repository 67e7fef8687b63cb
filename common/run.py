"""What a training loop needs round it, in one object: its batches, its log and its checkpoints."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from common.checkpoints import Checkpoints
from common.compiling import compiled
from common.config import RunConfig
from common.errors import InputError
from common.guard import StepGuard, make_scaler
from common.loader import Batch, Draw, batches, seeded_steps
from common.logger import Logger
from common.runtime import background
from common.runtime.workers import Collate, load_batch
from common.world import World, data_parallel


class Run:
    """One training run, kept in `cfg.run_dir`. The loop stays in the script; docs/common.md shows its shape.

    `objects` is all that training changes: bare networks, optimisers, schedulers, anything with `state_dict` and
    `load_state_dict`. `metadata` is plain values for each checkpoint to hold, which a resume must find unchanged.
    """

    def __init__(self, cfg: RunConfig, world: World, metadata: dict[str, Any] | None = None, **objects: Any) -> None:
        if cfg.epochs or cfg.batch_per_rank:
            raise ValueError("Run needs its budget in steps: first set cfg = cfg.resolved(len(dataset), world.size)")
        self.cfg = cfg
        self.world = world
        self._logger = Logger(cfg, world)
        self._scaler = make_scaler(world)
        self._guards: dict[Optimizer, StepGuard] = {}
        own: dict[str, Any] = {"log": self._logger}
        for name, item in objects.items():
            if isinstance(item, Optimizer):
                self._guards[item] = StepGuard(item, cfg, world, self._scaler)
                own[f"{name}_guard"] = self._guards[item]
        self._checkpoints = Checkpoints(cfg, world, dict(metadata or {}), **objects, **own)

        self._wrappers: list[Any] = []  # DDP's
        self._parts: list[slice] = []  # of this rank's samples, one for each micro-batch
        self._recording = ExitStack()  # stays open from one stage to the next
        self._follows_a_loop = False
        self._is_between_stages = False  # no optimiser has stepped since a stage's last step
        self._step = 0  # the last that has begun
        self._weight: float | None = None  # of the micro-batch in progress
        self._scale_is_used = False  # by an optimiser, since the loss scale was last updated
        self._values: dict[str, Tensor | float] | None = None  # logged in this step; None between steps
        self._logged_names: set[str] = set()

    def data_parallel(self, net: nn.Module) -> Any:
        """`net` in DDP, and compiled if asked. Every training forward must go through the result.

        A frozen network has no gradients to average, so it is only compiled.
        """
        if not any(parameter.requires_grad for parameter in net.parameters()):
            return compiled(net, self.cfg)
        model = data_parallel(net, self.world)
        if model is not net:
            self._wrappers.append(model)
        return compiled(model, self.cfg)

    # ------------------------------------------------------------------------------------------------------------------
    # Three kinds of loop. Each restores the newest checkpoint, then yields the steps that are left, up to `until`.
    # A finished run and a --dry-run yield nothing. After a loop with `until`, the next loop goes on from there.

    def batches(
        self, dataset: Any, collate_fn: Collate | None = None, until: int | None = None
    ) -> Iterator[tuple[int, "MicroBatches"]]:
        """Yield (step, this rank's micro-batches) of any map-style `dataset`."""
        with self._stage(len(dataset), until) as stage:
            load = partial(_load_micro_batches, dataset, collate_fn, self._parts)
            for step, parts in batches(load, len(dataset), stage, self.world, self._step):
                self._begin_step(step)
                yield step, MicroBatches(self, parts)
                self._end_step()

    def batches_from(
        self, load: Callable[[Draw], Batch], count: int, until: int | None = None
    ) -> Iterator[tuple[int, "MicroBatches"]]:
        """Like `batches`, for `count` items. `load(draw)` makes a rank's whole batch at once, as a tuple of tensors."""
        with self._stage(count, until) as stage:
            for step, batch in batches(load, count, stage, self.world, self._step):
                self._begin_step(step)
                yield step, self.micro_batches(*batch)
                self._end_step()

    def steps(self, until: int | None = None) -> Iterator[int]:
        """Yield the steps alone, for a loop that holds its own --global-batch samples."""
        with self._stage(self.cfg.global_batch, until) as stage:
            for step in seeded_steps(stage, self.world, self._step):
                self._begin_step(step)
                yield step
                self._end_step()

    def micro_batches(self, *tensors: Tensor) -> "MicroBatches":
        """Split tensors with a row for each of this rank's samples, as --micro-batch asks."""
        samples = self._parts[-1].stop
        if any(len(tensor) != samples for tensor in tensors):
            shapes = [tuple(tensor.shape) for tensor in tensors]
            raise ValueError(f"each tensor of a batch needs a row for each of this rank's {samples} samples: {shapes}")
        return MicroBatches(self, [tuple(tensor[part] for tensor in tensors) for part in self._parts])

    # ------------------------------------------------------------------------------------------------------------------
    # In a step

    def backward(self, loss: Tensor, only: nn.Module | None = None, retain_graph: bool = False) -> None:
        """`loss.backward()` for the mean loss of a micro-batch. The gradients add up to the global batch's.

        With `only`, no other network gets a gradient, so that one forward can serve both sides of a GAN.
        """
        self._update_scale()
        weight = 1.0 if self._weight is None else self._weight
        inputs = None if only is None else [parameter for parameter in only.parameters() if parameter.requires_grad]
        self._scaler.scale(loss * weight).backward(inputs=inputs, retain_graph=retain_graph)

    def sample_gradients(self, x: Tensor) -> Tensor:
        """After `backward`, for an input (B, ...) that requires a gradient: that of each sample's own loss."""
        assert x.grad is not None, "call x.requires_grad_() before the forward pass"
        share = torch.full((), self.world.size / self.cfg.global_batch, device=x.device)  # a sample's, of the loss
        return x.grad / self._scaler.scale(share)

    def step(self, optimizer: Optimizer, max_norm: float = 0.0) -> Tensor:
        """Clip, step and clear the gradients, and return their norm. A non-finite one skips the step on all ranks."""
        if optimizer not in self._guards:
            raise ValueError(
                "this optimiser is not in the checkpoint, so a resume would lose its state:"
                " pass it to Run, as in Run(cfg, world, net=net, optimizer=optimizer)"
            )
        guard = self._guards[optimizer]
        if self._is_between_stages:  # a divergence goes on counting, though the last stage's optimiser now rests
            guard.take_over_from(self._guards.values())
            self._is_between_stages = False
        self._scale_is_used = True
        return guard.step(self._step, max_norm)

    def log(self, **values: Tensor | float) -> None:
        """Add to this step's line of metrics.jsonl. Tensors are averaged over micro-batches, ranks and steps."""
        if self._values is None:
            raise ValueError("run.log belongs inside the training loop, before run.save_if_due")
        self._logged_names.update(values)
        for name, value in values.items():
            if isinstance(value, Tensor) and self._weight is not None:
                self._values[name] = self._values.get(name, 0) + value.detach() * self._weight
            else:
                self._values[name] = value

    def logged(self, name: str) -> Any:
        """What this rank has logged under that name in this step. Its mean over the ranks is the global batch's."""
        return (self._values or {})[name]

    def log_image(self, name: str, path: Path) -> None:
        """Show a picture that rank 0 has written in wandb and TensorBoard."""
        self._logger.image(self._step, name, path)

    def save_if_due(self, highest: str | None = None, lowest: str | None = None) -> None:
        """Call last in every step. It saves when it is time, and after a stop signal it saves and ends the run.

        best.pt keeps the step at which the logged value of this name was `highest`, or `lowest`.
        """
        if highest and lowest:
            raise ValueError("best.pt follows one score: give highest or lowest, not both")
        name = highest or lowest
        score = self._score(name) if name else None
        self._end_step()
        self._checkpoints.save_if_due(self._step, score, higher_is_better=highest is not None, wait=False)
        validated = self.cfg.due(self._step, self.cfg.eval_every)
        if name and validated and name not in self._logged_names:
            raise ValueError(f"best.pt is to follow {name!r}, but run.log got only {sorted(self._logged_names)}")

    # ------------------------------------------------------------------------------------------------------------------
    # Round the loop

    @contextmanager
    def _stage(self, samples: int, until: int | None) -> Iterator[RunConfig]:
        """The config of one loop: its `steps` is the loop's last step. The log is open meanwhile."""
        if not self._follows_a_loop:
            self._start(samples)
        self._follows_a_loop = False  # if this one is left with `break`, the next starts from a checkpoint
        last = self.cfg.steps if until is None else min(until, self.cfg.steps)
        with self._recording:
            yield replace(self.cfg, steps=last)
            if last < self.cfg.steps:
                self._recording = self._recording.pop_all()
        self._follows_a_loop = True
        self._is_between_stages = self._step == until

    def _start(self, samples: int) -> None:
        if samples == 0:
            raise InputError("the training set is empty")
        self._parts = _micro_batch_slices(self.cfg, self.world, self._checkpoints.objects.values())
        self._print_plan(samples)
        if self.cfg.dry_run:
            self._step = self.cfg.steps
            return

        self._checkpoints.metadata["the number of training samples"] = samples
        self._step = self._checkpoints.resume()
        if self._step < self.cfg.steps:
            self._recording.enter_context(self._logger.recording(self._step))
            self._recording.callback(background.wait)

    def _begin_step(self, step: int) -> None:
        self._step = step
        self._values = {}

    def _score(self, name: str) -> float | None:
        """As the log shows it, and the same on every rank."""
        value = (self._values or {}).get(name)
        if value is None:
            return None
        by_rank = self.world.gather(float(value))
        return fmean(by_rank) if isinstance(value, Tensor) else by_rank[0]

    def _end_step(self) -> None:
        if self._values is not None:
            self._update_scale()
            self._logger.add(self._step, **self._values)
            self._values = None

    def _update_scale(self) -> None:
        """Not in `step`: several optimisers may share one backward, and must all divide by the scale that it had."""
        if self._scale_is_used:
            self._scaler.update()
            self._scale_is_used = False

    def _print_plan(self, samples: int) -> None:
        cfg = self.cfg
        parameters = sum(parameter.numel() for guard in self._guards.values() for parameter in guard.parameters)
        sizes = f"{samples:,} training samples, {parameters:,} parameters, {cfg.steps:,} steps of {cfg.global_batch}"
        self.world.print(f"{sizes}, {self.world}: {cfg.run_dir}")


class MicroBatches:
    """A rank's share of one step: one collated batch or, with --micro-batch, several. A GAN may loop twice."""

    def __init__(self, run: Run, batches: Sequence[Any]) -> None:
        self._run = run
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        run = self._run
        for batch, part in zip(self._batches, run._parts, strict=True):
            with ExitStack() as stack:
                if part != run._parts[-1]:  # only the last backward is averaged over the ranks
                    for wrapper in run._wrappers:
                        stack.enter_context(wrapper.no_sync())
                # DDP takes the mean over the ranks, so this weight turns a micro-batch's mean into the global batch's.
                run._weight = (part.stop - part.start) * run.world.size / run.cfg.global_batch
                try:
                    yield batch
                finally:
                    run._weight = None


def _micro_batch_slices(cfg: RunConfig, world: World, objects: Iterable[Any]) -> list[slice]:
    """Split this rank's samples. Ranks make equally many parts if they can, since a synchronised norm talks in each."""
    smallest_share = cfg.resolved(1, world.size).global_batch // world.size
    largest_share = math.ceil(cfg.global_batch / world.size)
    count = math.ceil(largest_share / (cfg.micro_batch or largest_share))
    if count > smallest_share and any(map(_has_batch_norm, objects)):
        problem = "batch norm needs equally many micro-batches on each rank"
        raise InputError(f"{problem}: use a --global-batch that {world.size} divides")
    samples = len(world.share(cfg.global_batch))
    count = min(count, samples)
    return [slice(samples * part // count, samples * (part + 1) // count) for part in range(count)]


def _has_batch_norm(item: Any) -> bool:
    return isinstance(item, nn.Module) and any(isinstance(module, _BatchNorm) for module in item.modules())


def _load_micro_batches(dataset: Any, collate_fn: Collate | None, parts: list[slice], draw: Draw) -> Batch:
    indices = draw.items.tolist()
    seeds = [rng.initial_seed() for rng in draw.rngs]
    return tuple(load_batch(dataset, indices[part], seeds[part], collate_fn) for part in parts)
