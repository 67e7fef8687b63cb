"""Putting a checkpoint's state back: exactly for a resume, and under the new run's settings for a branch."""

import warnings
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils._pytree import tree_leaves

from common.checkpoint_file import Checkpoint
from common.config import RunConfig, convert, field_types, flag
from common.errors import InputError, first_line
from common.runtime.transfer import delivered
from common.world import World


def changed_settings(saved: Checkpoint, cfg: RunConfig) -> dict[str, tuple[Any, Any]]:
    """(was, is now) of each setting that differs from the checkpoint's, and is not free to."""
    changes = {}
    for spec in fields(cfg):
        stored = saved["config"].get(spec.name, spec.default)  # a setting newer than the file had its default
        was = convert(stored, field_types(type(cfg))[spec.name], spec.name)
        now = getattr(cfg, spec.name)
        comparable = now.absolute() if isinstance(now, Path) else now
        if was != comparable and not spec.metadata.get("free"):
            changes[spec.name] = (was, now)
    return changes


def describe_settings(changes: Mapping[str, tuple[Any, Any]]) -> list[str]:
    """`changed_settings`, in words."""
    return [f"{flag(name)} was {was}, is now {now}" for name, (was, now) in changes.items()]


def describe_metadata(saved: Checkpoint, metadata: Mapping[str, Any]) -> list[str]:
    """What differs between `metadata` and the checkpoint's, in words."""
    changes = []
    for name, now in metadata.items():
        was = saved["facts"].get(name, now)
        if was != now:
            changes.append(f"{name} changed" if isinstance(now, dict) else f"{name} was {was}, is now {now}")
    return changes


def check_same_run(saved: Checkpoint, cfg: RunConfig, metadata: Mapping[str, Any]) -> None:
    """Refuse to resume with other settings or other data, and name what differs."""
    settings = changed_settings(saved, cfg)
    parent, new_parent = settings.get("branch_from", (None, None))
    if parent is not None and (new_parent is None or not parent.exists()):  # a branch no longer needs its parent
        del settings["branch_from"]
    changes = describe_settings(settings)
    advice = f"Resume it with --config {cfg.run_dir / 'config.yaml'}"
    if not changes:  # a changed setting usually changes the metadata too, and is the cause
        changes = describe_metadata(saved, metadata)
        advice = "Resume it with the data that it began with"
    if changes:
        problem = f"{cfg.run_dir} holds a different run: {'; '.join(changes)}"
        raise InputError(f"{problem}. {advice}, or choose another --run-dir.")


def note_initial_rates(objects: Mapping[str, Any]) -> None:
    """Keep the rate that each optimiser was built with in its state, as torch's schedulers do. A branch needs it."""
    for item in objects.values():
        if isinstance(item, Optimizer):
            for group in item.param_groups:
                group.setdefault("initial_lr", group.get("lr"))


def restore(
    objects: Mapping[str, Any], saved: Checkpoint, path: Path, cfg: RunConfig, world: World, remedy: str
) -> None:
    """Load each object's state, on all ranks. If one does not fit, the message ends with `remedy`."""
    states = saved["state"]
    # Optimisers come last: until their state arrives, its memory is free for the others' copies.
    for name, item in sorted(objects.items(), key=lambda named: isinstance(named[1], Optimizer)):
        # Some files call the guard of `optimizer` just "guard", and that of `sun_optimizer` "sun_guard".
        key = name if name in states else name.replace("optimizer_guard", "guard")
        if key not in states and not item.state_dict():  # it is newer than the file, and switched off
            continue
        try:
            item.load_state_dict(_own_state(saved, key, item, path, cfg, world))
        except (KeyError, RuntimeError, ValueError) as error:
            if key in states and not isinstance(item, nn.Module | Optimizer):
                raise  # from the script's own load_state_dict, whose author needs the traceback
            raise InputError(f"{path} does not fit this script's {name} ({first_line(error)}): {remedy}") from None
        if isinstance(item, Optimizer):
            _match_layout(item)


def _own_state(saved: Checkpoint, name: str, item: Any, path: Path, cfg: RunConfig, world: World) -> Any:
    state = delivered(saved["state"][name], item, world, cfg.shard)
    by_rank = saved.get("by_rank", {}).get(name)
    if by_rank is None:
        return state
    if len(by_rank) != world.size:
        if world.from_main(lambda: _differ_only_by_rounding(by_rank)):  # as on ranks with other numbers of threads
            return state
        raise InputError(
            f"each of {len(by_rank)} ranks has a state of its own for {name} in {path}, so it goes on only with"
            f" {len(by_rank)} ranks. For any number, make that object's state_dict join them with world.gather."
        )
    for rank, theirs in enumerate(by_rank):
        theirs = delivered(theirs, item, world, cfg.shard)
        if rank == world.rank and isinstance(item, nn.Module):
            state.update(theirs)
        elif rank == world.rank:
            state = theirs
    return state


def _differ_only_by_rounding(states: list[Any]) -> bool:
    first, *others = map(tree_leaves, states)

    def are_close(one: Any, other: Any) -> bool:
        if not (isinstance(one, float | torch.Tensor) and type(one) is type(other)):
            return bool(one == other)
        one = torch.as_tensor(one)
        other = torch.as_tensor(other)
        if not one.is_floating_point() or one.shape != other.shape:
            return torch.equal(one, other)
        return bool((one - other).norm() <= 1e-5 * one.norm())

    return all(len(theirs) == len(first) and all(map(are_close, first, theirs)) for theirs in others)


def restore_branch(objects: Mapping[str, Any], saved: Checkpoint, path: Path, cfg: RunConfig, world: World) -> None:
    """Like `restore`, but optimisers and schedules keep the settings that this run built them with.

    Their state dicts hold those settings too, so a plain load would silently undo a new --lr or --weight-decay.
    """
    schedules = {name: item for name, item in objects.items() if _depends_only_on_the_step(item)}
    others = {name: item for name, item in objects.items() if name not in schedules}
    optimizers = [item for item in objects.values() if isinstance(item, Optimizer)]
    own_groups = {optimizer: [dict(group) for group in optimizer.param_groups] for optimizer in optimizers}
    restore(others, saved, path, cfg, world, "a branch must keep its parent's networks")

    changes = changed_settings(saved, cfg)
    for optimizer in optimizers:
        has_schedule = any(schedule.optimizer is optimizer for schedule in schedules.values())
        for group, own in zip(optimizer.param_groups, own_groups[optimizer], strict=True):
            reached_lr = group["lr"]
            parents_initial_lr = group.get("initial_lr") or _setting_before(own["lr"], changes)
            group.update(own)
            if not has_schedule and parents_initial_lr:  # a plateau may have lowered the rate: keep that factor
                group["lr"] = reached_lr * (own["lr"] / parents_initial_lr)

    for name, schedule in schedules.items():
        steps_taken = saved["state"].get(name, {}).get("last_epoch", saved["step"])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimiser has not stepped
            for _ in range(steps_taken - schedule.last_epoch):
                schedule.step()


def _depends_only_on_the_step(item: Any) -> bool:
    is_schedule = isinstance(item, LRScheduler) and hasattr(item, "last_epoch")
    return is_schedule and not isinstance(item, ReduceLROnPlateau)


def _setting_before(lr: float, changes: Mapping[str, tuple[Any, Any]]) -> float:
    """For a checkpoint with no `initial_lr`: what the setting that now has the value `lr` was in it."""
    return next((was for was, now in changes.values() if was and now == lr), lr)


def _match_layout(optimizer: Optimizer) -> None:
    """Fused kernels walk a parameter and its moments through memory in step, so both need the same strides."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if torch.is_tensor(value) and value.shape == parameter.shape and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter).copy_(value)
