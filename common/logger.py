"""A run's record: config.yaml, run.json and metrics.jsonl."""

import inspect
import json
import math
import mmap
import os
import platform
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from common.checkpoint_file import step_files
from common.config import RunConfig
from common.outputs import refusal
from common.runtime import slurm
from common.runtime.files import write_errors, write_json, write_text
from common.runtime.monitor import Meter, Status, profiling
from common.runtime.trackers import Trackers
from common.world import World


class Logger:
    """Call each method on all ranks; rank 0 writes. Checkpoint it, so a resumed run logs as an unbroken one does."""

    def __init__(self, cfg: RunConfig, world: World) -> None:
        self.cfg = cfg
        self.world = world
        self.path = cfg.run_dir / "metrics.jsonl"
        self._on_device: dict[str, list[Tensor]] = {}  # values since the last line, not fetched yet
        self._window: dict[str, list[float]] = {}  # the fetched ones, averaged over the ranks

    @contextmanager
    def recording(self, done: int) -> Iterator[None]:
        """Record the steps after `done`, dropping the lines that a killed run wrote beyond it."""
        if not self.world.is_main:
            yield
            return
        run_id = _record_start(self.cfg, self.world, done)  # first, since it marks the folder as a run's
        settings = {name: value for name, value in self.cfg.to_dict().items() if name != "overwrite"}
        write_text(self.cfg.run_dir / "config.yaml", yaml.safe_dump(settings, sort_keys=False))
        with write_errors(self.path):
            trim_metrics(self.path, done)
        self._trackers = Trackers(self.cfg, run_id, done)
        self._status = Status(self.cfg, self.world, done)
        self._meter = Meter(self.cfg, self.world, done)
        try:
            with profiling(self.cfg, self.world, done) as self._end_profiled_step:
                yield
        finally:
            self._status.close()
            self._trackers.close()

    def add(self, step: int, **values: Tensor | float) -> None:
        """Call once a step. Tensors are averaged over the ranks and the steps of a line; numbers are written as given.

        Tensors stay on their device until a line is due, which is at every `log_every` and every `eval_every` steps.
        """
        for name, value in values.items():
            if isinstance(value, Tensor):
                self._on_device.setdefault(name, []).append(value.detach())
        line = {}
        if self.cfg.due(step, self.cfg.log_every) or self.cfg.due(step, self.cfg.eval_every):
            numbers = {name: value for name, value in values.items() if not isinstance(value, Tensor)}
            line = self._write_line(step, numbers)
        if self.world.is_main:
            self._status.update(step, line)
            self._end_profiled_step()

    def image(self, step: int, name: str, path: Path) -> None:
        """Show a picture that rank 0 has written in wandb and TensorBoard."""
        if self.world.is_main:
            self._trackers.image(step, name, path)

    def _fetch(self) -> None:
        """Move the waiting tensors to the window, as their means over the ranks."""
        mine = {name: torch.stack(values).tolist() for name, values in self._on_device.items()}
        ranks = self.world.gather(mine)
        for name in mine:
            steps = zip(*(theirs[name] for theirs in ranks), strict=True)
            self._window.setdefault(name, []).extend(sum(values) / len(values) for values in steps)
        self._on_device = {}

    def _write_line(self, step: int, numbers: dict[str, float]) -> dict[str, float]:
        self._fetch()
        window = self._window
        self._window = {}
        if not self.world.is_main:
            return {}
        line: dict[str, float] = {"step": step}
        for name, values in window.items():
            finite = [value for value in values if math.isfinite(value)]
            line[name] = sum(finite) / len(finite) if finite else math.nan
            if len(finite) < len(values):
                line["non_finite_steps"] = max(line.get("non_finite_steps", 0), len(values) - len(finite))
        for name, value in numbers.items():
            line[name] = value if isinstance(value, int) else float(value)  # JSON refuses numpy's numbers
        without_nan = {name: value if math.isfinite(value) else None for name, value in line.items()}
        with write_errors(self.path), self.path.open("a") as file:
            file.write(json.dumps(without_nan) + "\n")

        # The speed is not in the file, which stays the same however often the run was interrupted.
        self._trackers.scalars(step, line | self._meter.read(step))
        return line

    def state_dict(self) -> dict[str, Any]:
        """The values that have not made a line yet. All ranks must call it."""
        self._fetch()
        if self.world.is_main:
            with write_errors(self.path), self.path.open("a") as file:
                os.fsync(file.fileno())  # a checkpoint must never be ahead of the log
        return {"window": self._window}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint."""
        self._window = state["window"]


def trim_metrics(path: Path, step: int) -> None:
    """Cut the log after `step`, and any torn line with it. Reads from the end, so a long run resumes as fast."""
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            end = text.rfind(b"\n") + 1
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                with suppress(ValueError, KeyError, TypeError):
                    if json.loads(text[start:end])["step"] <= step:
                        break
                end = start
        file.truncate(end)


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    """The whole lines of a run's log; none if it has no log."""
    lines = []
    with suppress(OSError), (run_dir / "metrics.jsonl").open("rb") as file:
        for line in file:
            with suppress(ValueError):
                lines.append(json.loads(line))
    return lines


def check_run_folder(run_dir: Path) -> None:
    """Refuse a folder that is not a run's, if it has files under the names that a run writes."""
    if _read_run_json(run_dir) is not None or step_files(run_dir / "checkpoints"):
        return
    names = ("config.yaml", "run.json", "metrics.jsonl", "samples/step_*.png", "profile/step_*.json")
    in_the_way = [path for name in names for path in sorted(run_dir.glob(name))]
    if in_the_way:
        raise refusal([f"{path} exists, and no run wrote it" for path in in_the_way], "--run-dir")


def mark_run_folder(run_dir: Path) -> dict[str, Any]:
    """The folder's run.json, which is made if there is none."""
    record = _read_run_json(run_dir)
    if record is None:
        record = {"version": 1, "id": uuid.uuid4().hex[:12], "has_saved": False, "starts": []}
        write_json(run_dir / "run.json", record)
    return record


def note_saved(run_dir: Path) -> None:
    """Say in run.json that the run has a checkpoint, so that it is missed if it ever goes."""
    record = _read_run_json(run_dir)
    if record is not None and record.get("has_saved") is False:
        write_json(run_dir / "run.json", record | {"has_saved": True})


def has_saved(run_dir: Path) -> bool:
    """Whether the run has ever had a checkpoint. If its run.json does not say, any logged step counts as one."""
    record = _read_run_json(run_dir)
    if record is None:
        return False
    return record["has_saved"] if "has_saved" in record else bool(read_metrics(run_dir))


def _read_run_json(run_dir: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, TypeError, LookupError):
        record = json.loads((run_dir / "run.json").read_bytes())
        if isinstance(record["starts"], list) and isinstance(record["id"], str):
            return record
    return None


def _record_start(cfg: RunConfig, world: World, done: int) -> str:
    """Add this start to run.json, and return the id that the run keeps through all its starts."""
    record = mark_run_folder(cfg.run_dir)
    on_gpu = world.device.type == "cuda"
    start = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "step": done,
        "command": sys.argv,
        "commit": _git_commit(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "host": platform.node(),
        "device": torch.cuda.get_device_name(world.device) if on_gpu else world.device.type,
        "precision": world.precision,
        "world_size": world.size,
        "threads": torch.get_num_threads(),
        "slurm_job": slurm.job_id(),
    }
    write_json(cfg.run_dir / "run.json", record | {"starts": [*record["starts"], start]})
    return record["id"]


def _git_commit() -> str | None:
    """Of the script that is running, which may be a copy in another repository."""
    if "QUINTET_COMMIT" in os.environ:  # the script is a frozen copy: see slurm/setup.sh
        return os.environ["QUINTET_COMMIT"] or None
    with suppress(OSError, TypeError, subprocess.SubprocessError):
        folder = Path(inspect.getfile(sys.modules["__main__"])).parent
        describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(describe, cwd=folder, capture_output=True, text=True, timeout=10).stdout.strip() or None
    return None
