"""What a training loop needs round it, in one object: its batches, its log and its checkpoints."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common.checkpoint_file import run_checkpoints
from common.checkpoints import Checkpoints
from common.compiling import compiled
from common.config import RunConfig
from common.errors import InputError, warn, warn_once
from common.guard import StepGuard, make_scaler
from common.loader import Batch, Draw, Steps, batches, seeded_steps
from common.logger import Logger, Total, Value, over_ranks, over_steps
from common.runtime import background
from common.runtime.accumulation import Accumulator, MicroBatches
from common.runtime.flops import FlopCount
from common.runtime.recompute import recompute_blocks
from common.runtime.rehearsal import Rehearsal, may_not_fit
from common.runtime.run_record import note_best_by
from common.runtime.sharding import Sharded, Shards
from common.runtime.unsaved import Bystanders
from common.runtime.workers import Collate, length_of, load_batch, prefetch
from common.seeding import seed_all
from common.world import World, data_parallel

Load = Callable[[Draw], Any]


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
        self._objects = objects
        self._logger = Logger(cfg, world)
        self._scaler = make_scaler(world)
        self._guards: dict[Optimizer, StepGuard] = {}
        own: dict[str, Any] = {"log": self._logger}
        for name, item in objects.items():
            if isinstance(item, Optimizer):
                self._guards[item] = StepGuard(item, cfg, world, self._scaler)
                own[f"{name}_guard"] = self._guards[item]
        self._checkpoints = Checkpoints(cfg, world, dict(metadata or {}), **objects, **own)

        self._accumulator = Accumulator(cfg, world, self._parameters, wrappers=[])
        self._rehearsal: Rehearsal | None = None  # the accumulator too, while there is one
        self._shards = Shards(world, objects.values(), may_forward=lambda: self._accumulator.is_inside)
        self._bystanders: Bystanders | None = None
        self._flop_count: FlopCount | None = None  # in a stage's first step
        self._recording = ExitStack()  # stays open from one stage to the next
        self._follows_a_loop = False
        self._is_last_stage = True
        self._is_between_stages = False  # no optimiser has stepped since a stage's last step
        self._stage_start = 1  # its first step
        self._first_step = 1  # that this process takes in the stage
        self._step = 0  # the last that has begun
        self._stepped: set[Optimizer] = set()  # in this step
        self._follows_an_optimizer = False  # no backward has come since one stepped
        self._values: dict[str, Any] | None = None  # logged in this step; None between steps
        self._logged_names: set[str] = set()

    def data_parallel(self, net: nn.Module, **ddp_options: Any) -> Any:
        """`net` in DDP, or sharded, and compiled if asked. Every training forward must go through the result.

        A frozen network has no gradients to average, so it is only compiled.
        """
        cfg = self.cfg
        is_frozen = not any(parameter.requires_grad for parameter in net.parameters())
        if cfg.recompute and not is_frozen and recompute_blocks(net) == 0 and self.world.is_main:
            warn(f"--recompute saves nothing in {type(net).__name__}: it has no blocks in a ModuleList or Sequential")
        if net in self._shards.nets or (cfg.shard and self.world.size > 1 and not is_frozen):
            self._shards.add(net)
            return Sharded(net, compiled(net, cfg), self._shards)
        if is_frozen:
            return compiled(net, cfg)
        model = data_parallel(net, self.world, **ddp_options)
        if model is not net:
            self._accumulator.wrappers.append(model)
        return compiled(model, cfg)

    # ------------------------------------------------------------------------------------------------------------------
    # Three kinds of loop. Each restores the newest checkpoint, then yields the steps that are left, up to `until`.
    # A finished run yields nothing. After a loop with `until`, the next loop goes on from there.

    def batches(
        self, dataset: Any, collate_fn: Collate | None = None, until: int | None = None
    ) -> Iterator[tuple[int, MicroBatches]]:
        """Yield (step, this rank's micro-batches) of any map-style `dataset`."""
        count = length_of(dataset)
        if isinstance(getattr(dataset, "fingerprint", None), str):
            self._checkpoints.metadata.setdefault("the checksum of the data", dataset.fingerprint)

        def steps(stage: RunConfig) -> Iterator[tuple[int, MicroBatches]]:
            load = partial(_load_parts, dataset, collate_fn, self._accumulator.parts)
            for step, parts in batches(load, count, stage, self.world, self._step):
                yield step, MicroBatches(partial(self._accumulator.pass_over, parts))

        return self._loop(steps, count, until, partial(_load_part, dataset, collate_fn, slice(None)))

    def batches_from(
        self, load: Callable[[Draw], Batch], count: int, until: int | None = None
    ) -> Iterator[tuple[int, MicroBatches]]:
        """Like `batches`, for `count` items. `load(draw)` makes a rank's whole batch at once, as a tuple of tensors."""

        def steps(stage: RunConfig) -> Iterator[tuple[int, MicroBatches]]:
            for step, batch in batches(load, count, stage, self.world, self._step):
                yield step, self.micro_batches(*batch)

        return self._loop(steps, count, until, load)

    def steps(self, until: int | None = None) -> Iterator[int]:
        """Yield the steps alone, for a loop that holds its own --global-batch samples."""

        def steps(stage: RunConfig) -> Iterator[tuple[int, Any]]:
            return ((step, None) for step in seeded_steps(stage, self.world, self._step))

        return (step for step, _ in self._loop(steps, self.cfg.global_batch, until, None))

    def micro_batches(self, *tensors: Tensor) -> MicroBatches:
        """Split tensors with a row for each of this rank's samples, as --micro-batch asks."""
        parts = self._accumulator.parts
        samples = parts[-1].stop
        if any(len(tensor) != samples for tensor in tensors):
            shapes = [tuple(tensor.shape) for tensor in tensors]
            raise ValueError(f"each tensor of a batch needs a row for each of this rank's {samples} samples: {shapes}")

        def take(part: slice) -> Batch:
            return tuple(tensor[part] for tensor in tensors)

        if self._rehearsal:
            return MicroBatches(partial(self._rehearsal.trials, take))
        return MicroBatches(partial(self._accumulator.pass_over, [take(part) for part in parts]))

    # ------------------------------------------------------------------------------------------------------------------
    # In a step

    def backward(
        self,
        loss: Tensor,
        only: nn.Module | None = None,
        retain_graph: bool = False,
        *,
        count: Tensor | float | None = None,
    ) -> None:
        """`loss.backward()` for the mean loss of a micro-batch. The gradients add up to the global batch's.

        With `count`, `loss` is a sum of so many terms, such as tokens, and the gradient is that of the mean over all
        ranks' and micro-batches' terms. With `only`, no other network gets a gradient, so that one forward can serve
        both sides of a GAN.
        """
        if self._follows_an_optimizer:
            # Begin afresh, or a discriminator would keep the gradient that the generator's loss left in it.
            for optimizer in self._guards:
                optimizer.zero_grad()
            self._end_optimizer_steps()
        count = None if count is None else self._as_tensor(count)
        loss = self._scaler.scale(self._accumulator.weighted(loss, count))
        if only is None:
            loss.backward(retain_graph=retain_graph)
        elif self._shards.nets:
            with self._shards.sparing_all_but(only):
                loss.backward(retain_graph=retain_graph)
        else:
            inputs = [parameter for parameter in only.parameters() if parameter.requires_grad]
            loss.backward(inputs=inputs, retain_graph=retain_graph)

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
        self._accumulator.before_optimizer_step()
        self._stepped.add(optimizer)
        if self._rehearsal:
            if self._stepped == set(self._guards) and self._is_last_stage and not self._rehearsal.is_inside:
                raise self._rehearsal.conclude()
            return torch.zeros((), device=self.world.device)

        guard = self._guards[optimizer]
        if self._is_between_stages:  # a divergence goes on counting, though the last stage's optimiser now rests
            guard.take_over_from(self._guards.values())
            self._is_between_stages = False
        self._follows_an_optimizer = True
        self._shards.split()
        norm = guard.step(self._step, max_norm)
        if self._validates:
            self._shards.gather()
        return norm

    def gather_weights(self) -> None:
        """With --shard: make the bare networks whole until they next train. A step that validates does so by itself."""
        self._shards.gather()

    def log(self, **values: Tensor | float | str) -> None:
        """Add to this step's line of metrics.jsonl. Tensors are averaged over micro-batches, ranks and steps."""
        logged = self._values_to_add_to(values)
        weight = self._accumulator.weight_of_logged()
        for name, value in values.items():
            if isinstance(value, Tensor) and weight is not None:
                logged[name] = logged.get(name, 0) + value.detach() * weight
            else:
                logged[name] = value

    def log_sum(self, **counts: Tensor | float) -> None:
        """Like `log`, but summed. NAME_per_second is logged beside each."""
        self._add_totals({name: Total(self._as_tensor(count)) for name, count in counts.items()})

    def log_ratio(self, **pairs: tuple[Tensor | float, Tensor | float]) -> None:
        """Like `log`, for (total, count): the sum of the totals over the sum of the counts, as a loss per token is."""
        self._add_totals({name: Total(*map(self._as_tensor, pair)) for name, pair in pairs.items()})

    def logged(self, name: str) -> Any:
        """What this rank has given to `log` under that name in this step. Its mean over the ranks is the batch's."""
        return (self._values or {})[name]

    def log_image(self, name: str, path: Path) -> None:
        """Show a picture that rank 0 has written in wandb and TensorBoard."""
        if not self._rehearsal:
            self._logger.image(self._step, name, path)

    def save_if_due(self, highest: str | None = None, lowest: str | None = None) -> None:
        """Call last in every step. It saves when it is time, and after a stop signal it saves and ends the run.

        best.pt keeps the step at which the logged value of this name was `highest`, or `lowest`.
        """
        if highest and lowest:
            raise ValueError("best.pt follows one score: give highest or lowest, not both")
        if self._rehearsal:
            return
        name = highest or lowest
        if name and self._step == self._first_step and self.world.is_main:
            background.wait()  # a save also writes to run.json
            note_best_by(self.cfg.run_dir, name, highest is not None)
        score = self._score(name) if name else None
        self._end_step()
        self._checkpoints.save_if_due(self._step, score, higher_is_better=highest is not None, wait=False)
        if name and self._validates and name not in self._logged_names:
            raise ValueError(f"best.pt is to follow {name!r}, but run.log got only {sorted(self._logged_names)}")

    @property
    def _validates(self) -> bool:
        return self.cfg.due(self._step, self.cfg.eval_every)

    def _parameters(self) -> list[Tensor]:
        return list(dict.fromkeys(parameter for guard in self._guards.values() for parameter in guard.parameters))

    def _as_tensor(self, value: Tensor | float) -> Tensor:
        if not isinstance(value, Tensor):
            return torch.full((), value, device=self.world.device)
        value = value.detach().to(self.world.device, non_blocking=True).reshape(())
        return value.float() if value.is_floating_point() else value.long()  # a sum in bf16 would stall

    def _values_to_add_to(self, values: dict[str, Any]) -> dict[str, Any]:
        if self._values is None:
            raise ValueError("run.log belongs inside the training loop, before run.save_if_due")
        self._logged_names.update(values)
        return self._values

    def _add_totals(self, totals: dict[str, Total]) -> None:
        logged = self._values_to_add_to(totals)
        for name, total in totals.items():
            logged[name] = logged[name] + total if name in logged else total

    def _score(self, name: str) -> float | None:
        """As the log shows it, and the same on every rank."""
        value: Value | None = (self._values or {}).get(name)
        if value is None:
            return None
        if isinstance(value, Total):
            return over_steps([over_ranks(self.world.gather([term.item() for term in value.terms]))])
        by_rank = self.world.gather(float(value))
        return over_ranks(by_rank) if isinstance(value, Tensor) else by_rank[0]

    # ------------------------------------------------------------------------------------------------------------------
    # Round the loop

    def _loop(
        self, steps: Callable[[RunConfig], Iterator[Any]], count: int, until: int | None, load: Load | None
    ) -> Iterator[tuple[int, Any]]:
        """One stage. `steps` yields its steps from a config whose `steps` is the last. `load` serves a rehearsal."""
        last = self.cfg.steps if until is None else min(until, self.cfg.steps)
        self._is_last_stage = last == self.cfg.steps
        if not self._follows_a_loop:
            self._start(count, load)
        self._follows_a_loop = False  # if this one is left with `break`, the next starts from a checkpoint
        if self._rehearsal:
            yield from self._rehearse(self._rehearsal, last, count, load)
        else:
            with self._recording:  # the log is open meanwhile
                self._begin_stage(last)
                for step, micro_batches in steps(replace(self.cfg, steps=last)):
                    self._begin_step(step)
                    yield step, micro_batches
                    self._end_step()
                if not self._is_last_stage:
                    self._recording = self._recording.pop_all()
        self._shards.gather()  # for what the script does next
        self._follows_a_loop = True
        self._is_between_stages = self._step == until
        self._stage_start = max(last + 1, self._stage_start)

    def _start(self, samples: int, load: Load | None) -> None:
        cfg = self.cfg
        if samples == 0:
            raise InputError("the training set is empty")
        self._accumulator.split(self._objects.values())
        self._shards.split()
        self._stage_start = 1
        parameters = sum(parameter.numel() for parameter in self._parameters())
        sizes = f"{samples:,} training samples, {parameters:,} parameters, {cfg.steps:,} steps of {cfg.global_batch}"
        self.world.print(f"{sizes}, {self.world}: {cfg.run_dir}")
        self.world.loop.is_repeating = False

        self.world.loop.is_rehearsing = self.world.loop.may_rehearse
        if self.world.loop.may_rehearse and (cfg.dry_run or self._may_not_fit(samples, load)):
            self._rehearsal = Rehearsal(cfg, self.world, self._parameters, self._accumulator.wrappers)
            self._accumulator = self._rehearsal
            self._rehearsal.prepare(self._objects.values())
            return
        self.world.loop.is_rehearsing = False
        self.world.loop.may_rehearse = False  # from here on, starting the command again would repeat real work
        if cfg.dry_run:
            self._step = cfg.steps
            return

        self._checkpoints.metadata["the number of training samples"] = samples
        self._step = self._checkpoints.resume()
        if self._step < cfg.steps:
            self._recording.enter_context(self._logger.recording(self._step))
            self._recording.callback(background.wait)

    def _begin_stage(self, last: int) -> None:
        self._first_step = self._step + 1
        has_steps = self._first_step <= last
        self._shards.split()
        self._bystanders = Bystanders(self._objects.values()) if has_steps and self.world.is_main else None

    def _begin_step(self, step: int) -> None:
        self._step = step
        self._values = {}
        self._stepped = set()
        self._accumulator.begin_step()
        self._shards.split()
        if self._validates and step > self._first_step:
            self._check_bystanders()
        # Counting may change the rounding, so every run does it in the same step. CUDA graphs hide their operations.
        if step == self._stage_start and self.cfg.compile_mode == "default":
            self._flop_count = FlopCount()
            self._accumulator.watch = self._flop_count.counting

    def _end_step(self) -> None:
        if self._values is None:
            return
        self._end_optimizer_steps()
        for optimizer in self._stepped:  # a gradient that came after its step is in no checkpoint
            optimizer.zero_grad()
        self._shards.split()
        if self._flop_count is not None:
            self._logger.flops = sum(self.world.gather(self._flop_count.total))
            self._flop_count = None
            self._accumulator.watch = nullcontext
        values = self._values
        self._values = None
        self._logger.add(self._step, **values)

        if self._validates and self._bystanders:  # a validation may fill a network of its own
            self._bystanders.look()
        elif self._step == self._first_step or self.cfg.due(self._step, self.cfg.save_every):
            self._check_bystanders()

    def _end_optimizer_steps(self) -> None:
        """Not in `step`: several optimisers may share one backward, and must all divide by the scale that it had."""
        if self._follows_an_optimizer:
            self._scaler.update()
            self._follows_an_optimizer = False

    def _check_bystanders(self) -> None:
        kind = self._bystanders.changed() if self._bystanders else None
        if kind is None:
            return
        problem = f"training changes a {kind} that is not in the checkpoint, so a resume would lose its state"
        remedy = "pass it to Run, as in Run(cfg, world, net=net, ema=ema, scheduler=scheduler)"
        if not run_checkpoints(self.cfg.run_dir):
            raise InputError(f"{problem}: {remedy}")
        warn_once(problem, f"{problem}. For your next run, {remedy}.")  # this run's checkpoints could not load it

    # ------------------------------------------------------------------------------------------------------------------
    # A rehearsal: see runtime/rehearsal.py

    def _samples(self, load: Load, count: int, step: int, part: slice) -> Any:
        """That part of a step's global batch, on the device. In a worker if training has them: it may open files."""
        dataset = Steps.of(load, count, self.cfg, range(part.start, part.stop))
        workers = self.cfg.workers
        if workers or (workers is None and self.world.device.type == "cuda"):
            workers = 1
        (batch,) = prefetch(dataset.__getitem__, [step], self.world.device, workers)
        return batch

    def _may_not_fit(self, count: int, load: Load | None) -> bool:
        if load is None or self.cfg.micro_batch:
            return False
        return may_not_fit(self._samples(load, count, 1, slice(0, 1)), self._parameters(), self.cfg, self.world)

    def _rehearse(self, rehearsal: Rehearsal, last: int, count: int, load: Load | None) -> Iterator[tuple[int, Any]]:
        """Yield one of this stage's steps, if it has one that does not validate."""
        steps = range(self._stage_start, last + 1)
        quiet_steps = (step for step in steps if not self.cfg.due(step, self.cfg.eval_every))
        ends_before_validation = self._is_last_stage and len(self._guards) == 1
        step = next(iter(steps) if ends_before_validation else quiet_steps, None)
        if step is not None:
            self._step = step
            self._values = {}
            self._shards.split()
            seed_all(self.cfg.seed, "rehearsal")
            rehearsal.begin_stage(len(steps))
            take = partial(self._samples, load, count, step) if load else None
            yield step, MicroBatches(partial(rehearsal.trials, take)) if take else None
        if self._is_last_stage:
            raise rehearsal.conclude()


def _load_part(dataset: Any, collate_fn: Collate | None, part: slice, draw: Draw) -> Any:
    seeds = [rng.initial_seed() for rng in draw.rngs[part]]
    return load_batch(dataset, draw.items[part].tolist(), seeds, collate_fn)


def _load_parts(dataset: Any, collate_fn: Collate | None, parts: list[slice], draw: Draw) -> Batch:
    return tuple(_load_part(dataset, collate_fn, part, draw) for part in parts)
