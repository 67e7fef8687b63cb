"""The launcher behind `--procs`: start the ranks, pass signals on to them, and end all when one fails."""

import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from common.errors import Failure
from common.runtime import signals

GRACE_SECONDS = 3  # for the other ranks to leave by themselves


def spawn(run_rank: Callable[[int, str], None], procs: int, fork: bool) -> None:
    """Call `run_rank(rank, url)` in `procs` new processes, which meet at `url`. Exits as the first to fail does.

    Forking saves each rank seconds of imports. It is safe on Linux, before any tensor operation or use of CUDA.
    """
    fork = fork and sys.platform == "linux"
    if fork:
        importlib.import_module("torch._dynamo")  # every optimiser imports it: pay once
    context: Any = multiprocessing.get_context("fork" if fork else "spawn")
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # all ranks are on this machine
    interrupted = False

    def forward(number: int, _frame: FrameType | None) -> None:
        nonlocal interrupted
        is_second_ctrl_c = interrupted and number == signal.SIGINT
        for rank in ranks:
            if rank.is_alive():
                os.kill(rank.pid, signal.SIGKILL if is_second_ctrl_c else number)
        interrupted = interrupted or number == signal.SIGINT

    with tempfile.TemporaryDirectory(prefix="quintet-") as folder:
        url = f"file://{folder}/store"  # a file has no port to collide on
        ranks = [context.Process(target=_child, args=(run_rank, rank, url, os.getpid())) for rank in range(procs)]
        for rank in ranks:
            with signals.blocked():  # until the rank has its handlers
                rank.start()
        for number in signals.STOP:
            signal.signal(number, forward)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP)
        failed = _wait_for_failure(ranks)
    if failed is None:
        return
    status = ranks[failed].exitcode
    if status < 0 and not interrupted:
        hint = " That is often the kernel, out of memory." if -status == signal.SIGKILL else ""
        raise Failure(f"rank {failed} was killed by {signal.Signals(-status).name}.{hint} The same command resumes.")
    sys.exit(128 + signal.SIGINT if status < 0 else status)


def _child(run_rank: Callable[[int, str], None], rank: int, url: str, parent: int) -> None:
    signals.exit_with_parent(parent)
    with suppress(OSError):  # multiprocessing gives its children an empty stdin, and a debugger needs the real one
        sys.stdin = open(0, closefd=False)  # noqa: SIM115
    run_rank(rank, url)


def _wait_for_failure(ranks: list[Any]) -> int | None:
    """Wait until every rank has ended, and return the one that failed first."""
    while True:
        time.sleep(0.05)  # not the sentinels: a rank's loader workers keep its own open after it has died
        statuses = [rank.exitcode for rank in ranks]
        if all(status == 0 for status in statuses):
            return None
        if any(statuses):
            break
    # A rank that a signal killed has a negative status, and is the cause of the others' failures.
    _, failed = min((status, index) for index, status in enumerate(statuses) if status)
    deadline = time.monotonic() + GRACE_SECONDS
    for rank in ranks:
        rank.join(max(deadline - time.monotonic(), 0))
        rank.kill()
        rank.join()
    return failed
