"""How the ranks find each other before there is a process group, and what they learn of each other's machines."""

import fcntl
import ipaddress
import json
import os
import socket
import struct
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta

import torch.distributed as dist

from common.errors import Failure, InputError, first_line
from common.runtime.devices import allowed_cores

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
