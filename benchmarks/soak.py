"""Kill and signal real jobs at random moments, and check that nothing is lost. Always on the CPU; Linux only.

python -m benchmarks.soak [--script train_ddpm.py] [--kills 50] [--seed 0]
"""

import argparse
import itertools
import os
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL

import torch

from benchmarks.measure import Row
from common.checkpoint_file import read_checkpoint
from common.runtime import signals
from common.runtime.run_record import read_metrics
from tests.jobs import ROOT, Job, Jobs, assert_identical, saved_steps, starts

STEPS = 100


def newest_step(run: Path) -> int:
    """The step of the run's last checkpoint, or 0."""
    return max(saved_steps(run), default=0)


def count_starts(run: Path) -> int:
    """How often the run has begun to train."""
    return len(starts(run)) if (run / "run.json").exists() else 0


def disturb(job: Job, jobs: Jobs, rng: random.Random) -> str:
    """SIGKILL the whole job, its first process or any one process; or send it a stop signal."""
    kind = rng.choice(["job", "launcher", "process", "signal"])
    with suppress(ProcessLookupError):
        if kind == "signal":
            rng.choice([os.kill, os.killpg])(job.pid, rng.choice(signals.STOP))
        elif kind == "job":
            os.killpg(job.pid, SIGKILL)
        else:
            os.kill(rng.choice(jobs.processes() or [job.pid]) if kind == "process" else job.pid, SIGKILL)
    return kind


def soak(script: str, kills: int, seed: int, jobs: Jobs) -> Counter[str]:
    """Raises at the first broken promise. Otherwise returns how much was tried."""
    rng = random.Random(seed)
    tried = Counter[str]()
    seconds = {}  # that an unbroken run takes, by its ranks

    def start(run: Path, ranks: int) -> Job:
        flags = ["--config", "smoke", "--steps", STEPS, "--save-every", 3, "--workers", 1, "--procs", ranks]
        return jobs.start(ROOT / script, *flags, "--run-dir", run, env={"OMP_NUM_THREADS": "1"})

    for ranks in itertools.cycle((1, 2, 3)):
        if tried["kills"] >= kills:
            break
        run = jobs.folder / "run"
        twin = jobs.folder / f"twin{ranks}"
        if not twin.exists():
            job = start(twin, ranks)
            began = time.monotonic()
            job.succeeds(600)
            seconds[ranks] = time.monotonic() - began
        while tried["kills"] < kills and newest_step(run) < STEPS:
            resumes_at = newest_step(run)
            started = count_starts(run)
            job = start(run, ranks)
            time.sleep(rng.uniform(0, seconds[ranks] / 2))  # start-up, steps, saves and validations all get hit
            had = newest_step(run)
            kind = disturb(job, jobs, rng) if job.poll() is None else None
            disturbed = job.wait(120) != 0
            assert kind or not disturbed, job.output
            jobs.assert_none_left()
            assert newest_step(run) >= had, "a checkpoint was lost"
            for path in run.glob("checkpoints/*.pt"):
                read_checkpoint(path)
            training = count_starts(run) > started
            assert not training or starts(run)[-1]["step"] == resumes_at, "the newest checkpoint was not used"
            if kind == "signal" and training:
                assert read_metrics(run)[-1]["step"] == newest_step(run), f"a stop signal lost steps\n{job.output}"
            tried["signals" if kind == "signal" else "kills"] += disturbed
            tried["in start-up"] += disturbed and not training
            tried["in a write"] += any(run.rglob("*.partial"))
        start(run, ranks).succeeds(600)
        assert_identical(run, twin)
        tried["runs"] += 1
        shutil.rmtree(run)
    return tried


def run(_device: torch.device, script: str = "train_ddpm.py", kills: int = 50, seed: int = 0) -> Iterator[Row]:
    """This benchmark's rows of the table."""
    with tempfile.TemporaryDirectory() as folder, Jobs(Path(folder)) as jobs:
        tried = soak(script, kills, seed, jobs)
    name = (
        f"Soak of {script}: {tried['kills']} kills and {tried['signals']} stop signals on 1 to 3 ranks"
        f" ({tried['in start-up']} in start-up, {tried['in a write']} in a write)"
    )
    result = f"all {tried['runs']} runs bit-identical; no checkpoint lost, no process left, no step lost to a signal"
    yield Row(name, result, "unbroken twins", "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--script", default="train_ddpm.py")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    for row in run(torch.device("cpu"), **vars(parser.parse_args())):
        print(f"{row.name}: {row.measured}")
