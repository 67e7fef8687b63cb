"""`python probe.py SCRIPT [flags]` runs an unchanged script, and writes its time and peak memory to probe.json.

PROBE, in the environment, is JSON with any of these:
    last_step   end the run there, before it validates and saves
    timed       how many of the last steps give the speed (default: 20)
    turn        [file, step]: after that step, wait for the file's lock and keep it, so as to be timed alone
    profile     take turns at so many plain steps and so many under torch's profiler
"""

import fcntl
import json
import os
import re
import runpy
import sys
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from common.logger import Logger

OPTIONS = json.loads(os.environ.get("PROBE", "{}"))
RESULT = Path("probe.json")
peak_mib, start = 0.0, time.perf_counter()
step_ends: deque[float] = deque(maxlen=1 + OPTIONS.get("timed", 20))
add, recording = Logger.add, Logger.recording


class Enough(SystemExit):
    pass


class Profile:
    """The profiler slows a step down, so the operations' seconds are set against those of as many plain steps."""

    def __init__(self) -> None:
        self.operations: Counter[str] = Counter()
        self.plain_seconds, self.since = 0.0, time.perf_counter()

    def after(self, blocks: int) -> None:
        """The first block warms up. Then come a profiled one and a plain one, by turns."""
        if blocks % 2:
            self.plain_seconds += (time.perf_counter() - self.since) * (blocks > 1)
            self.profiler = torch.autograd.profiler.profile(use_kineto=False).__enter__()
        else:
            self.profiler.__exit__(None, None, None)
            for event in self.profiler.key_averages():
                self.operations[event.key] += event.self_cpu_time_total / 1e6
        self.since = time.perf_counter()


profile = Profile()


def watch_memory() -> None:
    """RssAnon leaves out mapped files, which the kernel takes back whenever it needs the room."""
    global peak_mib
    while True:
        peak_mib = max(peak_mib, int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024)
        time.sleep(0.005)


def wait_for_turn(step: int) -> None:
    file, at = OPTIONS.get("turn", (None, None))
    if step == at:
        torch.cuda.empty_cache()
        Path("waiting").touch()
        fcntl.flock(os.open(file, os.O_RDONLY), fcntl.LOCK_EX)


def waiting_recording(self: Logger, done: int) -> Any:
    wait_for_turn(done)
    return recording(self, done)


def timed_add(self: Logger, step: int, **values: Any) -> None:
    add(self, step, **values)
    if step < self.cfg.steps:  # the last step validates
        step_ends.append(time.perf_counter())
    wait_for_turn(step)
    if (block := OPTIONS.get("profile")) and step % block == 0:
        profile.after(step // block)
    if step == OPTIONS.get("last_step"):
        self.world.from_main(report)
        raise Enough


def report() -> None:
    seen: dict[str, Any] = {"seconds": time.perf_counter() - start, "mib": peak_mib}
    if len(step_ends) > 1:
        seen["steps_per_second"] = (len(step_ends) - 1) / (step_ends[-1] - step_ends[0])
    if torch.cuda.is_initialized():
        seen["mib"] = torch.cuda.max_memory_allocated() / 2**20
    seen["shares"] = {name: seconds / profile.plain_seconds for name, seconds in profile.operations.items()}
    RESULT.write_text(json.dumps(seen))


if __name__ == "__main__":
    RESULT.unlink(missing_ok=True)
    if not {"timed", "profile"} & set(OPTIONS):  # it would slow the steps down
        threading.Thread(target=watch_memory, daemon=True).start()
    Logger.add, Logger.recording = timed_add, waiting_recording  # type: ignore[method-assign]
    sys.argv = sys.argv[1:]
    with suppress(Enough):
        runpy.run_path(sys.argv[0], run_name="__main__")
    if not RESULT.exists():
        report()
