"""What mpirun's environment says about this process. The ranks then talk through torch, not through MPI."""

import os
import zlib

from common.errors import InputError
from common.runtime import slurm

# The rank and the number of ranks, in all and on this machine.
VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
)


def ranks() -> tuple[int, ...] | None:
    """(rank, size, local rank, local size), if mpirun started this process as one of several."""
    for rank_name, size_name, local_rank_name, local_size_name in VARIABLES:
        size = int(os.environ.get(size_name, 1))
        is_from_srun = "SLURM_STEP_ID" in os.environ and local_rank_name not in os.environ  # it sets PMI_SIZE too
        if size > 1 and not is_from_srun:
            rank = int(os.environ[rank_name])
            return rank, size, int(os.environ.get(local_rank_name, rank)), int(os.environ.get(local_size_name, size))
    return None


def meeting_point(on_one_machine: bool) -> tuple[str, int]:
    """Rank 0's host, and a port that differs between jobs which may share it."""
    env = os.environ
    host = env.get("MASTER_ADDR")
    if not host and on_one_machine:
        host = "127.0.0.1"
    if not host and "SLURM_JOB_NODELIST" in env:
        host = slurm.first_host(env["SLURM_JOB_NODELIST"])
    if not host:
        raise InputError("under mpirun on several machines, set MASTER_ADDR to the first one's name, for all ranks")

    job = env.get("PMIX_NAMESPACE") or env.get("SLURM_JOB_ID") or (os.getppid() if on_one_machine else "")
    return host, int(env.get("MASTER_PORT") or 10_000 + zlib.crc32(str(job).encode()) % 10_000)
