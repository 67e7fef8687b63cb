"""Whether a stopped SLURM job goes back into the queue. One that would only start again from nothing does not."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from common.runtime import signals, slurm

ANSWER_SECONDS = 60  # for the batch script to take a request

_store: dist.Store | None = None
_has_progressed = False


def install(store: dist.Store | None) -> None:
    """Share progress through the ranks' `store`: any rank may make it, and any rank may be the one that requeues."""
    global _store
    _store = store


def note_progress() -> None:
    """Say that work has been saved, which the same command would not do again."""
    global _has_progressed
    if not _has_progressed and _store is not None:
        _store.set("progress", "1")
    _has_progressed = True


def after_stop(number: int, is_training: bool) -> str | None:
    """Requeue the job if that is what this signal calls for. Returns a line for the log, if there is one."""
    job = slurm.job_id()
    if job is None or number == signal.SIGINT:
        return None
    is_warning = number in signals.REQUEUE
    # A run's first start may spend its time on caches that the second finds.
    is_first_start = is_training and not int(os.environ.get("SLURM_RESTART_COUNT", 0))
    is_worthwhile = is_warning and (_any_rank_progressed() or is_first_start)

    request = os.environ.get("QUINTET_REQUEUE_REQUEST")  # set by slurm/setup.sh round a container
    if request:
        _ask_batch_script(Path(request), "always" if is_worthwhile else "if pre-empted")
        if is_worthwhile:
            return None
    elif is_worthwhile or slurm.is_being_preempted(job):
        return slurm.requeue(job)
    if is_warning:
        return f"Job {job} saved no work, so it is not requeued: it would start from nothing. Ask for more --time."
    return None


def _any_rank_progressed() -> bool:
    with suppress(RuntimeError):  # the store has gone with rank 0
        if _store is not None and _store.check(["progress"]):
            return True
    return _has_progressed


def _ask_batch_script(request: Path, when: str) -> None:
    """A container seldom has scontrol. The batch script outside it watches for this file, and removes it when done."""
    with suppress(OSError):
        request.write_text(when)
        deadline = time.monotonic() + ANSWER_SECONDS
        while request in request.parent.iterdir() and time.monotonic() < deadline:  # a listing gets past NFS's cache
            time.sleep(0.2)
