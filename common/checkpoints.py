"""Resuming a run, and deciding when to save it."""

import math
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from common.checkpoint_file import (
    Checkpoint,
    check_script,
    newest_checkpoint,
    read_first_intact,
    run_of,
    step_files,
    step_of,
    write_checkpoint,
)
from common.config import RunConfig
from common.errors import Failure, InputError, warn
from common.guard import StepGuard
from common.logger import Logger
from common.runtime import background, monitor, resuming, signals, slurm
from common.runtime.files import atomic_write, remove_leftovers
from common.runtime.locks import Busy, hold
from common.runtime.run_record import check_run_folder, has_saved, mark_run_folder, note_saved
from common.runtime.sharding import is_sharded, whole
from common.runtime.signals import Stopped
from common.runtime.transfer import host_copy, outline_from_main
from common.runtime.unsaved import checksum, names_that_differ
from common.world import World


class Checkpoints:
    """Saves and restores the named `objects`, each with `state_dict` and `load_state_dict`. Pass bare networks.

    `metadata` is plain values that a resume must find unchanged. All ranks take part.
    """

    def __init__(self, cfg: RunConfig, world: World, metadata: dict[str, Any], **objects: Any) -> None:
        self.cfg = cfg
        self.world = world
        self.metadata = metadata
        self.objects = objects
        self.folder = cfg.run_dir / "checkpoints"
        self.best: float | None = None
        self.milestones: list[int] = []  # steps whose checkpoints are never deleted
        self._next_save = time.monotonic() + 60 * cfg.save_minutes
        self._last_steps_vote: Callable[[], list[int]] | None = None
        resuming.note_initial_rates(objects)

    # ------------------------------------------------------------------------------------------------------------------
    # Resuming

    def resume(self) -> int:
        """Take the run folder, restore its newest intact checkpoint, and return the steps done: 0 in a new run."""
        background.wait()
        found = outline_from_main(self._claim_folder, self.world)  # only rank 0 reads the file
        if found is not None:
            done = self._go_on(*found)
        elif self.cfg.branch_from is not None:
            done = self._branch(*outline_from_main(partial(self._read_parent, self.cfg.branch_from), self.world))
        else:
            done = 0
        signals.defer()  # there is now work to save before stopping
        return done

    def _claim_folder(self) -> tuple[Path, Checkpoint] | None:
        """Lock the run's folder, and return the checkpoint to resume from, if it has one."""
        if not self.cfg.overwrite:
            check_run_folder(self.cfg.run_dir)
        try:
            hold(self.cfg.run_dir / ".lock")
        except Busy:
            problem = f"another job is running in {self.cfg.run_dir}"
            raise InputError(f"{problem}: wait for it, or choose another --run-dir") from None
        for folder in (self.cfg.run_dir, self.folder, self.cfg.preview_path(0).parent):
            remove_leftovers(folder)
        candidates = [*step_files(self.folder), *self.folder.glob("best.pt")]
        if not candidates:
            self._check_nothing_is_missing()
            return None
        path, saved = read_first_intact(candidates)
        check_script(saved.get("script"), path, self.world.script, self.cfg.made_by)
        resuming.check_same_run(saved, self.cfg, self.metadata)
        for damaged in candidates[: candidates.index(path)]:  # out of the count of files to keep, but not lost
            damaged.replace(damaged.with_suffix(".damaged"))
        note_saved(self.cfg.run_dir)
        return path, saved

    def _check_nothing_is_missing(self) -> None:
        """With no checkpoint in sight, a run starts from step 0 only if it has never saved one."""
        if self.folder.is_symlink() and not self.folder.exists():
            raise InputError(f"{self.folder} leads to {self.folder.readlink()}, which is not there: mount that disk")
        if not has_saved(self.cfg.run_dir):
            return
        problem = f"{self.cfg.run_dir} has been trained, but no checkpoint can be seen in {self.folder}"
        if not self.cfg.overwrite:
            raise InputError(
                f"{problem}. Mount its disk or put them back. To start again, choose another --run-dir, or pass"
                " --overwrite and lose its log."
            )
        warn(f"{problem}: it starts again, as --overwrite allows")

    def _go_on(self, path: Path, saved: Checkpoint) -> int:
        resuming.restore(self.objects, saved, path, self.cfg, self.world, "choose another --run-dir")
        done = saved["step"]
        self.best = saved["best"]
        self.milestones = saved.get("milestones", [])
        state = "is finished; more --steps extends it" if done >= self.cfg.steps else "resumes"
        self.world.print(f"{self.cfg.run_dir} {state} (step {done} of {self.cfg.steps})")
        return done

    def _read_parent(self, parent: Path) -> tuple[Path, Checkpoint]:
        path, saved = newest_checkpoint(parent, "--branch-from")
        check_script(saved.get("script"), path, self.world.script, self.cfg.made_by)
        if saved["step"] >= self.cfg.steps:
            raise InputError(f"{path} is at step {saved['step']}, and a branch counts on from there: give more --steps")
        return path, saved

    def _branch(self, path: Path, saved: Checkpoint) -> int:
        """Start this run from another's checkpoint, and save at once, so that it never needs that file again."""
        resuming.restore_branch(self.objects, saved, path, self.cfg, self.world)
        changes = resuming.changed_settings(saved, self.cfg)
        changes.pop("branch_from", None)
        differences = resuming.describe_settings(changes) + resuming.describe_metadata(saved, self.metadata)
        self.world.print("; ".join([f"{self.cfg.run_dir} branches from {path} (step {saved['step']})", *differences]))

        if self.world.is_main:
            mark_run_folder(self.cfg.run_dir)
        parent = run_of(path)
        if self.world.is_main and parent is not None and (parent / "metrics.jsonl").is_file():
            # The logger drops the lines beyond this step.
            with (parent / "metrics.jsonl").open("rb") as log, atomic_write(self.cfg.run_dir / "metrics.jsonl") as own:
                shutil.copyfileobj(log, own)
        self._save(saved["step"], regular=True, best=False, final=True, wait=True)
        return saved["step"]

    # ------------------------------------------------------------------------------------------------------------------
    # Saving

    def save_if_due(
        self, step: int, score: float | None = None, higher_is_better: bool = False, wait: bool = True
    ) -> None:
        """Call last in every step. The best `score` is kept as best.pt. A stop signal saves, then ends the run.

        Without `wait`, the state is copied and a thread writes it while training goes on. A run's last save, and the
        one before a stop, are always waited for.
        """
        background.check()
        stop, overdue = self._agreed_stop_and_overdue()
        is_milestone = self.cfg.keep_every is not None and step % self.cfg.keep_every == 0
        if is_milestone:
            self.milestones.append(step)
        regular = bool(stop or overdue or is_milestone or self.cfg.due(step, self.cfg.save_every))
        best = False
        if score is not None and self._is_best(score, higher_is_better):
            best = True
            self.best = float(score)

        final = bool(stop) or step == self.cfg.steps
        if regular or best:
            self._save(step, regular, best, final or is_milestone, wait or final)
        if stop and step < self.cfg.steps:
            raise Stopped(stop, f"; step {step} of {self.cfg.steps} is saved, and the same command resumes")
        if self.world.runs_ahead and not final:
            self._last_steps_vote = self.world.start_max(*self._own_stop_and_overdue())

    def _own_stop_and_overdue(self) -> tuple[int, bool]:
        return signals.received(), time.monotonic() >= self._next_save

    def _agreed_stop_and_overdue(self) -> list[int]:
        """Signals and clocks differ between ranks, so they agree on both, in one message.

        Hosts that run ahead of their GPUs must not wait for each other, so they read the message of the step before.
        """
        if not self.world.runs_ahead:
            return self.world.max(*self._own_stop_and_overdue())
        return self._last_steps_vote() if self._last_steps_vote else [0, 0]

    def _is_best(self, score: float, higher_is_better: bool) -> bool:
        """NaN never is."""
        if higher_is_better:
            return score > (-math.inf if self.best is None else self.best)
        return score < (math.inf if self.best is None else self.best)

    def _save(self, step: int, regular: bool, best: bool, final: bool, wait: bool) -> None:
        """Save as a numbered checkpoint if `regular`, and as best.pt if `best`. A `final` save cannot be put off."""
        healthy = not any(item.skipped_in_a_row for item in self.objects.values() if isinstance(item, StepGuard))
        if regular and not (healthy or final):
            # These weights may be diverging, so the save waits for a step that succeeds.
            regular = False
            self._next_save = -math.inf
            if not best:
                return
        self._check_ranks_agree(step)
        contents = {
            "script": self.world.script,
            "step": step,
            "best": self.best,
            "milestones": self.milestones,
            "config": self.cfg.to_dict(),
            "facts": _without_numpy(self.metadata),
            "state": {name: _state_of(item) for name, item in self.objects.items()},
        }
        own_states = self._states_by_rank(contents["state"])
        if own_states:
            contents["by_rank"] = own_states
        write = partial(self._write, regular=regular, best=best, prune=regular and healthy)

        background.wait()  # files appear in the order of their steps, and only one snapshot takes up memory
        if self.cfg.shard or (self.world.is_main and not wait):
            contents = host_copy(contents, self.world)
        if wait:
            self.world.from_main(partial(write, contents))
        elif self.world.is_main:
            background.start(partial(write, contents))
        if regular:
            self._next_save = time.monotonic() + 60 * self.cfg.save_minutes
            slurm.note_progress()

    def _states_by_rank(self, states: dict[str, Any]) -> dict[str, list[Any]]:
        """On rank 0: every rank's state of the objects in which they differ, such as a queue of negatives."""
        if self.world.size == 1:
            return {}
        scripts_own = {name: item for name, item in self.objects.items() if not isinstance(item, Logger | StepGuard)}
        by_rank = {}
        for name in names_that_differ(scripts_own, states, self.world):
            state = states[name]
            if isinstance(self.objects[name], nn.Module):  # its parameters are the same everywhere
                state = {key: state[key] for key, _ in self.objects[name].named_buffers() if key in state}
            by_rank[name] = self.world.concat_on_main([tree_map_only(Tensor, _on_cpu, state)])
        return by_rank

    def _write(self, contents: Checkpoint, regular: bool, best: bool, prune: bool) -> None:
        """Rank 0's part, which may run in a thread."""
        step = contents["step"]
        for name in self._networks():
            tensors = [value for value in contents["state"][name].values() if isinstance(value, Tensor)]
            if not all(bool(tensor.isfinite().all()) for tensor in tensors):
                problem = f"{name} has non-finite weights at step {step}"
                raise Failure(f"{problem}; not saved. Earlier checkpoints are intact.")

        if best:
            write_checkpoint(self.folder / "best.pt", contents)
            monitor.note(f"saved step {step} as {self.folder / 'best.pt'}")
        if regular:
            path = self.folder / f"step_{step:08d}.pt"
            write_checkpoint(path, contents)
            monitor.note(f"saved {path}")
            _warn_if_unreadable(path)
        note_saved(self.cfg.run_dir)
        if prune:
            for old in step_files(self.folder)[self.cfg.keep :]:
                is_milestone = self.cfg.keep_every is not None and step_of(old) % self.cfg.keep_every == 0
                if not is_milestone and step_of(old) not in contents["milestones"]:
                    old.unlink()

    def _networks(self) -> dict[str, nn.Module]:
        return {name: item for name, item in self.objects.items() if isinstance(item, nn.Module)}

    def _check_ranks_agree(self, step: int) -> None:
        """Refuse to save weights that are not the same on every rank."""
        if self.world.size == 1:
            return
        for name, net in self._networks().items():
            total = int(sum(checksum(parameter) for parameter in net.parameters() if not is_sharded(parameter)))
            if len(set(self.world.gather(total))) > 1:
                raise Failure(
                    f"the ranks hold different weights for {name} at step {step}; not saved. Every training forward"
                    " must go through the DDP wrapper, and every rank must use the same learning rate."
                )


def _on_cpu(tensor: Tensor) -> Tensor:
    return whole(tensor.detach()).cpu()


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
