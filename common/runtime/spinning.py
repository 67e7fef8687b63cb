"""Keeping a CPU run quick when other programs want its cores.

Between operations, OpenMP's threads spin. On an idle machine that is the fastest way to wait. On a busy one a spinning
thread uses up its turn, and two threads become slower than one. OMP_WAIT_POLICY=passive cures that, but it slows an
idle machine down, and is read only when torch is imported. However, GNU OpenMP also stops spinning whenever it has
more threads than cores. So while the machine is busy, this keeps idle ones alive. No result depends on it.
"""

import math
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch

from common.runtime.devices import allowed_cores

CHECK_SECONDS = 0.5
BUSY_SHARE = 0.1  # of the time, that our threads are ready to run but have no core
QUIET_CHECKS = 10  # in a row, after which the threads spin again


def spin_only_when_idle() -> None:
    """Start watching the machine, unless there is one thread, or the user has chosen how threads wait."""
    is_chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    if torch.get_num_threads() > 1 and not is_chosen and Path("/proc/self/schedstat").exists():
        threading.Thread(target=_watch, daemon=True).start()


def _watch() -> None:
    while True:
        while not _is_busy():
            pass
        release = threading.Event()
        spare_threads = torch.get_num_threads() - 1  # that each further team adds
        for _ in range(math.ceil(len(allowed_cores()) / max(spare_threads, 1))):
            threading.Thread(target=_hold_a_team, args=(release,), daemon=True).start()
        while any(_is_busy() for _ in range(QUIET_CHECKS)):
            pass
        release.set()


def _hold_a_team(release: threading.Event) -> None:
    torch.ones(2**17)  # large enough to run in parallel, which gives this thread an OpenMP team until it ends
    release.wait()


def _is_busy() -> bool:
    """Watch for CHECK_SECONDS."""
    before = _seconds_without_a_core()
    time.sleep(CHECK_SECONDS)
    return _seconds_without_a_core() - before > BUSY_SHARE * CHECK_SECONDS


def _seconds_without_a_core() -> float:
    nanoseconds = 0
    for statistics in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            nanoseconds += int(statistics.read_text().split()[1])
    return nanoseconds / 1e9
