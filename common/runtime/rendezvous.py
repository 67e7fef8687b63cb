"""Which rank a launcher made this process, and how the ranks find each other before there is a process group."""

import fcntl
import ipaddress
import json
import os
import socket
import struct
import time
import uuid
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta

import torch.distributed as dist

from common.errors import Failure, InputError, first_line
from common.runtime import slurm
from common.runtime.devices import allowed_cores

# The rank and the number of ranks, in all and on this machine. The ranks then talk through torch, not through MPI.
MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
)


@dataclass(frozen=True)
class Placement:
    """A process's rank among all `size` ranks, and among the `local_size` ranks on its machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    url: str = ""  # where the ranks meet


def external_placement() -> Placement | None:
    """The rank that torchrun, srun or mpirun gave this process, if either did."""
    env = os.environ
    tasks = slurm.step_tasks()
    try:
        if "RANK" in env and "WORLD_SIZE" in env:
            rank = int(env["RANK"])
            size = int(env["WORLD_SIZE"])
            stale = tasks > 1 and (rank, size) != (int(env["SLURM_PROCID"]), tasks)
            if not 0 <= rank < size or (stale and "TORCHELASTIC_RUN_ID" not in env):
                raise InputError(f"RANK={rank} and WORLD_SIZE={size} do not fit the tasks that are running: unset both")
            local_rank = int(env.get("LOCAL_RANK", env.get("SLURM_LOCALID", 0)))
            return Placement(rank, size, local_rank, int(env.get("LOCAL_WORLD_SIZE", size)), "env://")
        from_mpi = mpi_ranks()
        if from_mpi is not None:  # before srun's, since mpirun starts its own helpers through srun
            rank, size, local_rank, local_size = from_mpi
            host, port = _mpi_meeting_point(on_one_machine=local_size == size)
            return Placement(rank, size, local_rank, local_size, f"tcp://{host}:{port}")
        if tasks > 1:
            host, port = slurm.meeting_point()
            url = f"tcp://{host}:{port}"
            return Placement(int(env["SLURM_PROCID"]), tasks, int(env["SLURM_LOCALID"]), slurm.tasks_on_node(), url)
    except (KeyError, ValueError) as error:
        raise InputError(f"the launcher's environment variables are incomplete or not numbers ({error})") from None
    return None


def mpi_ranks() -> tuple[int, ...] | None:
    """(rank, size, local rank, local size), if mpirun started this process as one of several."""
    for rank_name, size_name, local_rank_name, local_size_name in MPI_VARIABLES:
        size = int(os.environ.get(size_name, 1))
        is_from_srun = "SLURM_STEP_ID" in os.environ and local_rank_name not in os.environ  # it sets PMI_SIZE too
        if size > 1 and not is_from_srun:
            rank = int(os.environ[rank_name])
            return rank, size, int(os.environ.get(local_rank_name, rank)), int(os.environ.get(local_size_name, size))
    return None


def _mpi_meeting_point(on_one_machine: bool) -> tuple[str, int]:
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


# ----------------------------------------------------------------------------------------------------------------------
# Meeting the other ranks, and what they learn of each other's machines

JOIN_SECONDS = 300  # ranks that have not met by then never will
SIOCGIFADDR = 0x8915  # Linux's request for an interface's address


@dataclass(frozen=True)
class Seat:
    """Where a rank runs."""

    host: str
    cores: list[int]  # that it may use

    def shares_cores_with(self, other: "Seat") -> bool:
        """False for tasks that srun has bound to cores of their own."""
        return self.host == other.host and not set(self.cores).isdisjoint(other.cores)


def meet(url: str, rank: int, size: int, timeout: int) -> tuple[dist.Store, list[Seat]]:
    """Wait for all ranks. Returns the key-value store that they share, and each one's seat."""
    wait = timedelta(seconds=min(timeout, JOIN_SECONDS))
    try:
        store, _, _ = next(dist.rendezvous(url, rank, size, timeout=wait))
        attempt = _agree_on_attempt(store, rank, size, wait) if "TORCHELASTIC_RUN_ID" in os.environ else ""
        store = dist.PrefixStore(f"quintet{attempt}", store)
        store.set(f"seat/{rank}", json.dumps(asdict(Seat(socket.gethostname(), allowed_cores()))))
        seats = store.multi_get([f"seat/{other}" for other in range(size)])
    except (RuntimeError, ValueError) as error:
        raise Failure(
            f"rank {rank} of {size} could not meet the others ({first_line(error)}). Check that all were started, and"
            " that they can reach MASTER_ADDR and MASTER_PORT."
        ) from None
    return store, [Seat(**json.loads(seat)) for seat in seats]


def _agree_on_attempt(store: dist.Store, rank: int, size: int, wait: timedelta) -> str:
    """A name for this start of the ranks. torchrun keeps its store when it restarts them, with all the old keys.

    TORCHELASTIC_RESTART_COUNT will not do, as each node counts only its own failures. So every rank leaves a new random
    word, and rank 0 answers each word with its own, until all have confirmed.
    """
    word = uuid.uuid4().hex
    if rank > 0:
        store.set(f"quintet/word/{rank}", word)
        attempt = store.get(f"quintet/answer/{word}").decode()
        store.set(f"quintet/confirmed/{attempt}/{rank}", "1")
        return attempt

    deadline = time.monotonic() + wait.total_seconds()
    for other in range(1, size):
        while not store.check([f"quintet/confirmed/{word}/{other}"]):
            if time.monotonic() > deadline:
                raise RuntimeError(f"rank {other} did not answer")
            their_word = store.get(f"quintet/word/{other}").decode()  # or still that of the rank's last start
            store.set(f"quintet/answer/{their_word}", word)
            time.sleep(0.002)
    return word


def choose_network(seats: list[Seat], rank: int) -> None:
    """Keep gloo off loopback when there are several machines.

    gloo tells its peers the address that the host name resolves to, and Debian and Ubuntu map that name to 127.0.1.1.
    """
    host = seats[rank].host
    other_hosts = [seat.host for seat in seats if seat.host != host]
    if not other_hosts or "GLOO_SOCKET_IFNAME" in os.environ or _own_address_towards(host):
        return
    for peer in (other_hosts[0], os.environ.get("MASTER_ADDR", host)):
        address = _own_address_towards(peer)
        for _, interface in socket.if_nameindex():
            if address is not None and _address_of(interface) == address:
                os.environ["GLOO_SOCKET_IFNAME"] = interface
                return
    interfaces = ", ".join(name for _, name in socket.if_nameindex())
    raise InputError(
        f"the host name {host} resolves to loopback or to nothing, so {other_hosts[0]} cannot reach it. Set"
        f" GLOO_SOCKET_IFNAME to the interface that joins the nodes; this one has {interfaces}."
    )


def _own_address_towards(host: str) -> str | None:
    """The address that this machine would reach `host` from; None for loopback, or if it cannot. Nothing is sent."""
    with suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            address = probe.getsockname()[0]
        return None if ipaddress.ip_address(address).is_loopback else address
    return None


def _address_of(interface: str) -> str | None:
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        answer = fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("256s", interface.encode()))
        return socket.inet_ntoa(answer[20:24])  # its place in a struct ifreq
    return None
