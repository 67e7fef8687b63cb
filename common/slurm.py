"""What SLURM's environment says about this process, and asking for a requeue."""

import os
import subprocess
import zlib

from common.errors import InputError, first_line


def step_tasks() -> int:
    """How many tasks srun started together with this one.

    SLURM_NTASKS will not do: a batch shell has it too, and would wait for peers that nobody starts. Nor has a command
    typed into `srun --pty bash` any peers.
    """
    return 1 if "SLURM_PTY_PORT" in os.environ else int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def meeting_point() -> tuple[str, int]:
    """The step's first node, and a port that differs between jobs, steps and restarts that may share it."""
    identity = [os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")]
    port = 10_000 + zlib.crc32(" ".join(identity).encode()) % 10_000  # below the ports that the kernel hands out
    try:
        host = os.environ.get("MASTER_ADDR") or _scontrol("show", "hostnames", os.environ["SLURM_STEP_NODELIST"])
    except OSError as error:
        raise InputError(f"cannot ask scontrol for the first node ({first_line(error)}): set MASTER_ADDR") from None
    return host.split()[0], int(os.environ.get("MASTER_PORT") or port)


def job_id() -> str | None:
    """This job as scontrol names it. The last task of an array has the whole array's id as its SLURM_JOB_ID."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def requeue(job: str) -> str:
    """Put the job back in the queue, and return a line that says how that went."""
    try:
        _scontrol("requeue", job)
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
