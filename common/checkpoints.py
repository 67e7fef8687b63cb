"""Resuming a run, and deciding when to save it."""

import math
import time
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from common import signals
from common.checkpoint_file import (
    Checkpoint,
    check_script,
    read_checkpoint,
    read_first_intact,
    step_files,
    write_checkpoint,
)
from common.config import RunConfig, convert, field_types, flag
from common.errors import Failure, InputError, first_line, warn
from common.files import PARTIAL, lock
from common.guard import StepGuard
from common.signals import Stopped
from common.world import World


class Checkpoints:
    """Saves and restores the named `objects`, each with `state_dict` and `load_state_dict`. Pass bare networks.

    The third argument is metadata: plain values that a resume must find unchanged. All ranks take part.
    """

    def __init__(self, cfg: RunConfig, world: World, facts: dict[str, Any], **objects: Any) -> None:
        self.cfg = cfg
        self.world = world
        self.facts = facts  # named after its key in the file
        self.objects = objects
        self.folder = cfg.run_dir / "checkpoints"
        self.best: float | None = None
        self._next_save = time.monotonic() + 60 * cfg.save_minutes
        self._saved: Checkpoint | None = None  # read by rank 0 while it checks the folder

    def resume(self) -> int:
        """Take the run folder, restore its newest intact checkpoint, and return the steps done: 0 in a new run."""
        path = self.world.from_main(self._claim_folder)
        done = 0
        if path is not None:
            saved = self._saved or read_checkpoint(path)
            self._saved = None  # frees its memory
            self._restore(saved, path)
            done = saved["step"]
            self.best = saved["best"]
            state = "is finished; more --steps extends it" if done >= self.cfg.steps else "resumes"
            self.world.print(f"{self.cfg.run_dir} {state} (step {done} of {self.cfg.steps})")
        signals.defer()  # there is now work to save before stopping
        return done

    def save_if_due(self, step: int, score: float | None = None, higher_is_better: bool = False) -> None:
        """Call last in every step. The best `score` is kept as best.pt. A stop signal saves, then ends the run."""
        # Signals and clocks differ between ranks, so they agree on both, in one message.
        stop, overdue = self.world.max(signals.received(), time.monotonic() >= self._next_save)
        regular = bool(stop or overdue or self.cfg.due(step, self.cfg.save_every))
        best = False
        if score is not None and self._is_best(score, higher_is_better):
            best = True
            self.best = float(score)
        if regular or best:
            self._save(step, regular, best, final=bool(stop) or step == self.cfg.steps)
        if stop and step < self.cfg.steps:
            raise Stopped(stop, f"; step {step} of {self.cfg.steps} is saved, and the same command resumes")

    def _is_best(self, score: float, higher_is_better: bool) -> bool:
        """NaN never is."""
        if higher_is_better:
            return score > (-math.inf if self.best is None else self.best)
        return score < (math.inf if self.best is None else self.best)

    def _save(self, step: int, regular: bool, best: bool, final: bool) -> None:
        healthy = not any(item.skipped_in_a_row for item in self.objects.values() if isinstance(item, StepGuard))
        if regular and not (healthy or final):
            # These weights may be diverging, so the save waits for a step that succeeds.
            regular = False
            self._next_save = -math.inf
            if not best:
                return
        self._check_weights(step)
        state = {name: _state_of(item) for name, item in self.objects.items()}
        contents = {
            "script": self.world.script,
            "step": step,
            "best": self.best,
            "config": self.cfg.to_dict(),
            "facts": _without_numpy(self.facts),
            "state": state,
        }

        def write() -> None:
            if best:
                write_checkpoint(self.folder / "best.pt", contents)
            if regular:
                path = self.folder / f"step_{step:08d}.pt"
                write_checkpoint(path, contents)
                _warn_if_unreadable(path)
            if regular and healthy:
                for old in step_files(self.folder)[self.cfg.keep :]:
                    old.unlink()

        self.world.from_main(write)
        if regular:
            self._next_save = time.monotonic() + 60 * self.cfg.save_minutes

    def _check_weights(self, step: int) -> None:
        """Refuse to save weights that are not finite, or not the same on every rank."""
        for name, net in self.objects.items():
            if not isinstance(net, nn.Module):
                continue
            # Whole numbers add up alike in any order, so ranks with other thread counts agree on this checksum.
            checksum = sum(int(p.detach().flatten().contiguous().view(torch.uint8).sum()) for p in net.parameters())
            finite = all(bool(tensor.isfinite().all()) for tensor in net.state_dict().values())
            checksums, all_finite = zip(*self.world.gather((checksum, finite)), strict=True)
            if not all(all_finite):
                raise Failure(
                    f"{name} has non-finite weights at step {step}; not saved. Earlier checkpoints are intact."
                )
            if len(set(checksums)) > 1:
                raise Failure(
                    f"the ranks hold different weights for {name} at step {step}; not saved. Every training forward"
                    " must go through the DDP wrapper, and every rank must use the same learning rate."
                )

    def _claim_folder(self) -> Path | None:
        """Lock the run's folder, and return the checkpoint to resume from, if it has one."""
        self._lock = lock(self.cfg.run_dir / ".lock", wait_seconds=2)  # a killed job may still be leaving
        if self._lock is None:
            raise InputError(f"another job is running in {self.cfg.run_dir}: wait for it, or choose another --run-dir")
        for leftover in self.cfg.run_dir.rglob(f".*{PARTIAL}"):
            leftover.unlink()
        candidates = [*step_files(self.folder), *self.folder.glob("best.pt")]
        if not candidates:
            return None
        path, self._saved = read_first_intact(candidates)
        check_script(self._saved.get("script"), path, self.world.script, self.cfg.made_by)
        self._check_same_run(self._saved)
        for damaged in candidates[: candidates.index(path)]:  # out of the count of files to keep, but not lost
            damaged.replace(damaged.with_suffix(".damaged"))
        return path

    def _check_same_run(self, saved: Checkpoint) -> None:
        changes = []
        for spec in fields(self.cfg):
            stored = saved["config"].get(spec.name, spec.default)  # a setting newer than the file had its default
            was = convert(stored, field_types(type(self.cfg))[spec.name], spec.name)
            now = getattr(self.cfg, spec.name)
            comparable = now.absolute() if isinstance(now, Path) else now
            if was != comparable and not spec.metadata.get("free"):
                changes.append(f"{flag(spec.name)} was {was}, is now {now}")
        advice = f"Resume it with --config {self.cfg.run_dir / 'config.yaml'}"
        if not changes:  # a changed setting usually changes the metadata too, and is the cause
            advice = "Resume it with the data that it began with"
            for name, now in self.facts.items():
                was = saved["facts"].get(name, now)
                if was != now:
                    changes.append(f"{name} changed" if isinstance(now, dict) else f"{name} was {was}, is now {now}")
        if changes:
            problem = f"{self.cfg.run_dir} holds a different run: {'; '.join(changes)}"
            raise InputError(f"{problem}. {advice}, or choose another --run-dir.")

    def _restore(self, saved: Checkpoint, path: Path) -> None:
        for name, item in self.objects.items():
            try:
                item.load_state_dict(saved["state"][name])
            except (KeyError, RuntimeError, ValueError) as error:
                if name in saved["state"] and not isinstance(item, nn.Module | torch.optim.Optimizer):
                    raise  # from the script's own load_state_dict, whose author needs the traceback
                problem = f"{path} does not fit this script's {name} ({first_line(error)})"
                raise InputError(f"{problem}: choose another --run-dir") from None
            if isinstance(item, torch.optim.Optimizer):
                _match_layout(item)


def _state_of(item: Any) -> Any:
    state = item.state_dict()
    return state if isinstance(item, nn.Module) else _without_numpy(state)


def _without_numpy(values: Any) -> Any:
    """A checkpoint holds plain numbers. A learning rate that came from `np.cos` is not one, and would not load."""
    return tree_map_only(np.generic, np.generic.item, values)


def _warn_if_unreadable(path: Path) -> None:
    """Say it at the save, not days later at the resume. This reads the file's index, not its tensors."""
    refused = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    if refused:
        warn(
            f"{path} cannot be resumed from, because it holds a {refused[0]}. Make every state_dict and the metadata"
            " tensors and plain values: numbers, strings, lists and dicts."
        )


def _match_layout(optimizer: torch.optim.Optimizer) -> None:
    """Fused kernels walk a parameter and its moments through memory in step, so both need the same strides."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if torch.is_tensor(value) and value.shape == parameter.shape and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter).copy_(value)
