"""What SLURM's environment says about this process, and when and how its job is requeued."""

import math
import os
import re
import signal
import subprocess
import time
import zlib
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from common.errors import first_line
from common.runtime import signals


def step_tasks() -> int:
    """How many tasks srun started together with this one.

    SLURM_NTASKS will not do: a batch shell has it too, and would wait for peers that nobody starts. Nor has a command
    typed into `srun --pty bash` any peers. But a job that is submitted from there inherits that shell's variables, and
    its tasks do have peers.
    """
    if "SLURM_PTY_PORT" in os.environ and (_has_terminal() or not _step_variables_agree()):
        return 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def _has_terminal() -> bool:
    try:
        Path("/dev/tty").open().close()
    except OSError:
        return False
    return True


def _step_variables_agree() -> bool:
    """In a batch shell they do not: SLURM_GTIDS is its own, and SLURM_STEP_TASKS_PER_NODE the interactive shell's."""
    if "SLURM_LOCALID" not in os.environ:
        return False
    counts = re.findall(r"(?:^|,)([0-9]+)", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))  # as in 4(x2),3
    return not counts or str(tasks_on_node()) in counts


def tasks_on_node() -> int:
    """How many of the step's tasks are on this node. Nodes may differ."""
    if "SLURM_GTIDS" in os.environ:
        return len(os.environ["SLURM_GTIDS"].split(","))
    return math.ceil(int(os.environ["SLURM_STEP_NUM_TASKS"]) / int(os.environ["SLURM_STEP_NUM_NODES"]))


def first_host(nodes: str) -> str:
    """The first name in a list such as gpu[07-09,12],fat1: gpu07. A container may have no scontrol to ask."""
    first_of_each_range = re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", nodes)
    return first_of_each_range.split(",")[0]


def meeting_point() -> tuple[str, int]:
    """The step's first node, and a port that differs between jobs, steps and restarts that may share it."""
    identity = [os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")]
    port = 10_000 + zlib.crc32(" ".join(identity).encode()) % 10_000  # below the ports that the kernel hands out
    host = os.environ.get("MASTER_ADDR") or first_host(os.environ["SLURM_STEP_NODELIST"])
    return host.split()[0], int(os.environ.get("MASTER_PORT") or port)


def job_id() -> str | None:
    """This job as scontrol names it. The last task of an array has the whole array's id as its SLURM_JOB_ID."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def is_being_preempted(job: str) -> bool:
    """Whether the job is in its GraceTime. If it simply exits then, SLURM up to 23.11 takes it for failed."""
    try:
        description = _scontrol("show", "job", job)
    except OSError:
        return False
    return "JobState=RUNNING" in description and re.search(r"\bPreemptTime=(?!None)", description) is not None


def requeue(job: str) -> str:
    """Put the job back in the queue, and return a line that says how that went."""
    try:
        _scontrol("requeue", job)
    except FileNotFoundError:
        return (
            f"Job {job} is not requeued, since there is no scontrol here. Submit the same command again to go on. In a"
            " container, name it in slurm/site.sh: the wrappers then requeue from outside."
        )
    except OSError as error:
        return f"SLURM did not requeue job {job} ({first_line(error)}). Submit the same command again to go on."
    return f"Job {job} is requeued."


def _scontrol(*arguments: str) -> str:
    try:
        result = subprocess.run(["scontrol", *arguments], capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:
        raise OSError("scontrol did not answer") from None
    if result.returncode:
        raise OSError(result.stderr or f"scontrol ended with status {result.returncode}")
    return result.stdout


# ----------------------------------------------------------------------------------------------------------------------
# Whether a stopped job goes back into the queue. One that would only start again from nothing does not.

ANSWER_SECONDS = 60  # for the batch script to take a request

_store: dist.Store | None = None
_has_progressed = False


def share_progress(store: dist.Store | None) -> None:
    """Share progress through the ranks' `store`: any rank may make it, and any rank may be the one that requeues."""
    global _store
    _store = store


def note_progress() -> None:
    """Say that work has been saved, which the same command would not do again."""
    global _has_progressed
    if not _has_progressed and _store is not None:
        _store.set("progress", "1")
    _has_progressed = True


def requeue_after_stop(number: int, is_training: bool) -> str | None:
    """Requeue the job if that is what this signal calls for. Returns a line for the log, if there is one."""
    job = job_id()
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
    elif is_worthwhile or is_being_preempted(job):
        return requeue(job)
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
