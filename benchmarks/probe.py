"""`python probe.py SCRIPT [flags]` runs an unchanged script, and writes its time and peak memory to probe.json."""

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
from typing import Any

import torch

from common.logger import Logger

peak_mib = 0.0
step_ends: deque[float] = deque(maxlen=21)
add = Logger.add


class Enough(SystemExit):
    """Ends a run before it validates and saves."""


def watch_memory() -> None:
    """RssAnon leaves out mapped files, which the kernel takes back whenever it needs the room."""
    global peak_mib
    while True:
        peak_mib = max(peak_mib, int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024)
        time.sleep(0.005)


def timed_add(self: Logger, step: int, **values: Any) -> None:
    add(self, step, **values)
    if step < self.cfg.steps:  # the last step validates
        step_ends.append(time.perf_counter())
    if str(step) == os.environ.get("PROBE_LAST_STEP"):
        raise Enough


if __name__ == "__main__":
    threading.Thread(target=watch_memory, daemon=True).start()
    Logger.add = timed_add  # type: ignore[method-assign]
    sys.argv, start = sys.argv[1:], time.perf_counter()
    with suppress(Enough):
        runpy.run_path(sys.argv[0], run_name="__main__")
    seen = {"seconds": time.perf_counter() - start, "mib": peak_mib}
    if len(step_ends) > 1:
        seen["steps_per_second"] = (len(step_ends) - 1) / (step_ends[-1] - step_ends[0])
    if torch.cuda.is_initialized():
        seen["mib"] = torch.cuda.max_memory_allocated() / 2**20
    Path("probe.json").write_text(json.dumps(seen))
