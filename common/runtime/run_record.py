"""A run's run.json, which lists its starts and marks the folder as a run's, and the copy of its script."""

import glob
import inspect
import json
import os
import platform
import subprocess
import sys
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from common.checkpoint_file import step_files
from common.config import RunConfig
from common.outputs import refusal
from common.runtime import slurm
from common.runtime.files import atomic_write, write_json
from common.world import World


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
    if read_run_json(run_dir) is not None or step_files(run_dir / "checkpoints"):
        return
    names = ("config.yaml", "run.json", "metrics.jsonl", "samples/step_*.png", "profile/step_*.json")
    in_the_way = [path for name in names for path in sorted(run_dir.glob(name))]
    if in_the_way:
        raise refusal([f"{path} exists, and no run wrote it" for path in in_the_way], "--run-dir")


def mark_run_folder(run_dir: Path) -> dict[str, Any]:
    """The folder's run.json, which is made if there is none."""
    record = read_run_json(run_dir)
    if record is None:
        record = {"version": 1, "id": uuid.uuid4().hex[:12], "has_saved": False, "starts": []}
        write_json(run_dir / "run.json", record)
    return record


def note_saved(run_dir: Path) -> None:
    """Say in run.json that the run has a checkpoint, so that it is missed if it ever goes."""
    record = read_run_json(run_dir)
    if record is not None and record.get("has_saved") is False:
        write_json(run_dir / "run.json", record | {"has_saved": True})


def has_saved(run_dir: Path) -> bool:
    """Whether the run has ever had a checkpoint. If its run.json does not say, any logged step counts as one."""
    record = read_run_json(run_dir)
    if record is None:
        return False
    return record["has_saved"] if "has_saved" in record else bool(read_metrics(run_dir))


def note_best_by(run_dir: Path, name: str, higher_is_better: bool) -> None:
    """Say in run.json which score best.pt follows."""
    record = read_run_json(run_dir)
    best_by = {"name": name, "higher_is_better": higher_is_better}
    if record is not None and record.get("best_by") != best_by:
        write_json(run_dir / "run.json", record | {"best_by": best_by})


def last_start(run_dir: Path) -> dict[str, Any] | None:
    """As `record_start` wrote it."""
    record = read_run_json(run_dir)
    return record["starts"][-1] if record and record["starts"] else None


def conditions(cfg: RunConfig, world: World) -> dict[str, Any]:
    """What decides, besides the run's fixed settings, how much memory a step has and needs."""
    on_gpu = world.device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(world.device) if on_gpu else world.device.type,
        "precision": world.precision,
        "world_size": world.size,
        "shard": cfg.shard,
        "recompute": cfg.recompute,
        "max_memory": cfg.max_memory,
    }


def read_run_json(run_dir: Path) -> dict[str, Any] | None:
    """None if the folder is not a run's."""
    with suppress(OSError, ValueError, TypeError, LookupError):
        record = json.loads((run_dir / "run.json").read_bytes())
        if isinstance(record["starts"], list) and isinstance(record["id"], str):
            return record
    return None


def record_start(cfg: RunConfig, world: World, done: int) -> str:
    """Add this start to run.json, and return the id that the run keeps through all its starts."""
    record = mark_run_folder(cfg.run_dir)
    start = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "step": done,
        "command": sys.argv,
        "commit": _git_commit(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "host": platform.node(),
        **conditions(cfg, world),
        "micro_batch": cfg.micro_batch,
        "micro_batch_was_fitted": world.loop.has_fitted,
        "threads": torch.get_num_threads(),
        "slurm_job": slurm.job_id(),
    }
    write_json(cfg.run_dir / "run.json", record | {"starts": [*record["starts"], start]})
    return record["id"]


def keep_script(run_dir: Path, done: int) -> None:
    """Copy the running script to scripts/step_N/, unless the newest copy there is the same."""
    script = Path(sys.argv[0])
    if script.suffix != ".py":  # an installed command, which imports its script
        script = _file_of_main(script)
    with suppress(OSError):
        text = script.read_bytes()
        copies = sorted(run_dir.glob(f"scripts/step_*/{glob.escape(script.name)}"))
        if script.suffix == ".py" and not (copies and copies[-1].read_bytes() == text):
            with atomic_write(run_dir / "scripts" / f"step_{done:08d}" / script.name) as file:
                file.write(text)


def _file_of_main(command: Path) -> Path:
    main = getattr(sys.modules["__main__"], "main", None)
    return Path(inspect.getfile(main)) if inspect.isfunction(main) else command


def _git_commit() -> str | None:
    """Of the script that is running, which may be a copy in another repository."""
    if "QUINTET_COMMIT" in os.environ:  # the script is a frozen copy: see slurm/setup.sh
        return os.environ["QUINTET_COMMIT"] or None
    with suppress(OSError, TypeError, subprocess.SubprocessError):
        folder = Path(inspect.getfile(sys.modules["__main__"])).parent
        describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(describe, cwd=folder, capture_output=True, text=True, timeout=10).stdout.strip() or None
    return None
