"""Where a run lives: a --run-dir with fields in it, a folder for each run of a sweep, and a folder that has moved."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common.errors import InputError, did_you_mean, warn

FIELD = re.compile(r"\{([a-z][a-z0-9_-]*)(?::([^{}/]*))?\}")  # {lr}, or with a format: {lr:.0e}


def with_fields(run_dir: Path, settings: Mapping[str, Any]) -> Path:
    """runs/{lr}-{seed} becomes runs/0.0002-0. A folder that exists with braces in its name is taken as it is."""
    if os.path.isdir(run_dir):  # noqa: PTH112 (Path.is_dir raises on an over-long name)
        return run_dir

    def fill(field: re.Match[str]) -> str:
        name = field[1].replace("-", "_")
        if name not in settings:
            problem = f"--run-dir {run_dir}: this command has no setting {name}"
            hint = did_you_mean(name, settings)
            if hint:
                raise InputError(problem + hint)
            warn(f"{problem}, so {field[0]} stays in the folder's name")
            return field[0]
        try:
            return _as_name(settings[name], field[2] or "")
        except (TypeError, ValueError):
            raise InputError(f"--run-dir {run_dir}: {settings[name]!r} cannot be written as {field[0]}") from None

    return Path(FIELD.sub(fill, str(run_dir)))


def _as_name(value: Any, spec: str) -> str:
    if isinstance(value, tuple):
        return "x".join(_as_name(item, spec) for item in value)
    if isinstance(value, Path):
        value = value.name
    return re.sub(r"/|^\.+$", "_", format(value, spec))  # a value is part of a name, never a path


def in_sweep(run_dir: Path) -> Path:
    """A wandb sweep's agent starts all its runs with one command, so each gets a folder inside `run_dir`."""
    run_id = sweep_run_id()
    return run_dir if run_id in (None, run_dir.name) else run_dir / _as_name(run_id, "")


def sweep_run_id() -> str | None:
    """The id that a wandb sweep's agent gave this run, if one started it."""
    return os.environ.get("WANDB_RUN_ID") or None if os.environ.get("WANDB_SWEEP_ID") else None


def moved_to(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config of the run that is now in `folder`. Its paths into the run's old folder follow the move."""
    old_folder = config.get("run_dir")
    if not isinstance(old_folder, str) or not Path(old_folder).is_absolute():
        return dict(config)
    moved = dict(config)
    for name, value in config.items():
        if isinstance(value, str) and Path(value).is_relative_to(old_folder):
            path = folder.absolute() / Path(value).relative_to(old_folder)
            if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an over-long name)
                moved[name] = str(path)
    return moved
