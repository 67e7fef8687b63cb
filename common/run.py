"""What a training loop needs round it, in one object: its batches, its log and its checkpoints."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from common import background
from common.checkpoints import Checkpoints
from common.compiling import compiled
from common.config import RunConfig
from common.datasets import Collate, load_batch
from common.errors import InputError
from common.guard import StepGuard, make_scaler
from common.loader import Batch, Draw, batches
from common.logger import Logger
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
        self._step = 0
        self._weight: float | None = None  # of the micro-batch in progress
        self._scale_is_used = False  # by an optimiser, since the loss scale was last updated
        self._values: dict[str, Tensor | float] | None = None  # logged in this step; None between steps
        self._logged_names: set[str] = set()

    def data_parallel(self, net: nn.Module) -> Any:
        """`net` in DDP, and compiled if asked. Every training forward must go through the result."""
        model = data_parallel(net, self.world)
        if model is not net:
            self._wrappers.append(model)
        return compiled(model, self.cfg)

    def batches(self, dataset: Any, collate_fn: Collate | None = None) -> Iterator[tuple[int, "MicroBatches"]]:
        """Restore the newest checkpoint, then yield (step, this rank's micro-batches) for each step that is left.

        `dataset` is any map-style Dataset. A finished run and a --dry-run yield nothing.
        """
        cfg = self.cfg
        if len(dataset) == 0:
            raise InputError("the training set is empty")
        parts = _micro_batch_slices(cfg, self.world)
        self._print_plan(len(dataset))
        if cfg.dry_run:
            return

        self._checkpoints.metadata["the number of training samples"] = len(dataset)
        done = self._checkpoints.resume()
        if done >= cfg.steps:
            return

        # DDP takes the mean over the ranks, so these weights turn each micro-batch's mean into the global batch's.
        weights = [(part.stop - part.start) * self.world.size / cfg.global_batch for part in parts]
        load = partial(_load_micro_batches, dataset, collate_fn, parts)
        with self._logger.recording(done), ExitStack() as on_exit:
            on_exit.callback(background.wait)  # a loop may end early, with `break`
            for step, micro_batches in batches(load, len(dataset), cfg, self.world, done):
                self._step = step
                self._values = {}
                yield step, MicroBatches(self, micro_batches, weights)
                self._end_step()

    def backward(self, loss: Tensor) -> None:
        """`loss.backward()` for the mean loss of a micro-batch. The gradients add up to the global batch's."""
        self._update_scale()
        weight = 1.0 if self._weight is None else self._weight
        self._scaler.scale(loss * weight).backward()

    def step(self, optimizer: Optimizer, max_norm: float = 0.0) -> Tensor:
        """Clip, step and clear the gradients, and return their norm. A non-finite one skips the step on all ranks."""
        if optimizer not in self._guards:
            raise ValueError(
                "this optimiser is not in the checkpoint, so a resume would lose its state:"
                " pass it to Run, as in Run(cfg, world, net=net, optimizer=optimizer)"
            )
        self._scale_is_used = True
        return self._guards[optimizer].step(self._step, max_norm)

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

    def __init__(self, run: Run, parts: Batch, weights: list[float]) -> None:
        self._run = run
        self._parts = parts
        self._weights = weights

    def __iter__(self) -> Iterator[Any]:
        for index, part in enumerate(self._parts):
            with ExitStack() as stack:
                if index < len(self._parts) - 1:  # only the last backward is averaged over the ranks
                    for wrapper in self._run._wrappers:
                        stack.enter_context(wrapper.no_sync())
                self._run._weight = self._weights[index]
                try:
                    yield part
                finally:
                    self._run._weight = None


def _micro_batch_slices(cfg: RunConfig, world: World) -> list[slice]:
    """Split this rank's samples. All ranks make equally many parts, since a synchronised norm talks in each."""
    smallest_share = cfg.resolved(1, world.size).global_batch // world.size
    largest_share = math.ceil(cfg.global_batch / world.size)
    count = math.ceil(largest_share / (cfg.micro_batch or largest_share))
    if count > smallest_share:
        raise InputError(f"each rank needs equally many micro-batches: use a --global-batch that {world.size} divides")
    samples = len(world.share(cfg.global_batch))
    return [slice(samples * part // count, samples * (part + 1) // count) for part in range(count)]


def _load_micro_batches(dataset: Any, collate_fn: Collate | None, parts: list[slice], draw: Draw) -> Batch:
    indices = draw.items.tolist()
    seeds = [rng.initial_seed() for rng in draw.rngs]
    return tuple(load_batch(dataset, indices[part], seeds[part], collate_fn) for part in parts)
