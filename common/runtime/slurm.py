"""What SLURM's environment says about this process, and asking for a requeue."""

import math
import os
import re
import subprocess
import zlib
from pathlib import Path

from common.errors import first_line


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
