"""`python probe.py SCRIPT [flags]` runs an unchanged script, and writes its time and peak memory to probe.json.

PROBE, in the environment, is JSON with any of these:
    last_step   end the run there, before it validates and saves
    timed       how many of the last steps give the speed (default: 20)
    turn        [file, step]: after that step, wait for the file's lock and keep it, so as to be timed alone
    profile     after this step, run every other one under torch's profiler
"""

import fcntl
import json
import os
import re
import runpy
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from common.logger import Logger
from common.runtime.memory import peak_bytes

OPTIONS = json.loads(os.environ.get("PROBE", "{}"))
RESULT = Path("probe.json")
peak_mib = 0.0
start = time.perf_counter()
step_ends: deque[float] = deque(maxlen=1 + OPTIONS.get("timed", 20))
add = Logger.add
recording = Logger.recording


class Enough(SystemExit):
    """Ends the script at its `last_step`."""


class Profile:
    """Each operation's share of a step. The profiler's own work counts as part of the step, so shares err low."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def after(self, step: int) -> None:
        """One step at a time: a long record grows the heap, and the operations would pay for its page faults."""
        if step % 2:
            self.profiler = torch.autograd.profiler.profile(use_kineto=False).__enter__()
            self.since = time.perf_counter()
        else:
            microseconds = 1e6 * (time.perf_counter() - self.since)
            self.profiler.__exit__(None, None, None)
            self.steps.append({one.key: one.self_cpu_time_total / microseconds for one in self.profiler.key_averages()})

    def shares(self) -> dict[str, float]:
        """The mean share of each operation, by its name."""
        return {name: fmean(step.get(name, 0.0) for step in self.steps) for name in set().union(*self.steps)}


profile = Profile()


def watch_memory() -> None:
    """RssAnon leaves out mapped files, which the kernel takes back whenever it needs the room."""
    global peak_mib
    while True:
        peak_mib = max(peak_mib, int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024)
        time.sleep(0.005)


def wait_for_turn(step: int) -> None:
    """After the step that `turn` names, wait until no other run is being timed."""
    file, at = OPTIONS.get("turn", (None, None))
    if step == at:
        torch.cuda.empty_cache()
        Path("waiting").touch()
        fcntl.flock(os.open(file, os.O_RDONLY), fcntl.LOCK_EX)


def waiting_recording(self: Logger, done: int) -> Any:
    """In place of `Logger.recording`, for a turn that comes before the first step."""
    wait_for_turn(done)
    return recording(self, done)


def timed_add(self: Logger, step: int, **values: Any) -> None:
    """In place of `Logger.add`, which every script calls once a step."""
    add(self, step, **values)
    if step < self.cfg.steps:  # the last step validates
        step_ends.append(time.perf_counter())
    wait_for_turn(step)
    if step > OPTIONS.get("profile", step):
        profile.after(step - OPTIONS["profile"])
    if step == OPTIONS.get("last_step"):
        self.world.from_main(report)
        raise Enough


def report() -> None:
    """Write probe.json."""
    seen: dict[str, Any] = {"seconds": time.perf_counter() - start, "mib": peak_mib}
    if len(step_ends) > 1:
        seen["steps_per_second"] = (len(step_ends) - 1) / (step_ends[-1] - step_ends[0])
    if torch.cuda.is_initialized():
        seen["mib"] = torch.cuda.max_memory_allocated() / 2**20
    seen["peak_bytes"] = peak_bytes(torch.device("cuda" if torch.cuda.is_initialized() else "cpu"))  # mapped files too
    seen["shares"] = profile.shares()
    RESULT.write_text(json.dumps(seen))


if __name__ == "__main__":
    RESULT.unlink(missing_ok=True)
    if not {"timed", "profile"} & set(OPTIONS):  # it would slow the steps down
        threading.Thread(target=watch_memory, daemon=True).start()
    Logger.add = timed_add  # type: ignore[method-assign]
    Logger.recording = waiting_recording  # type: ignore[method-assign]
    sys.argv = sys.argv[1:]
    with suppress(Enough):
        runpy.run_path(sys.argv[0], run_name="__main__")
    if not RESULT.exists():
        report()
