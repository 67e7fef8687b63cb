"""Letting one job at a time build something that several need, on any file system.

Cluster file systems may have no locks, or locks that hold only within a node. So the holder also keeps a file that only
one process can create, and counts upwards in it to show that it is alive.
"""

import itertools
import math
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from common.files import make_folder, try_lock, write_errors

BEAT_SECONDS = 1.0
STALE_SECONDS = 60.0  # without a beat, after which the holder counts as dead


@contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """Wait until no other process is inside with this `path`, a lock file."""
    make_folder(path.parent)
    with write_errors(path):
        lock_file = path.open("ab")
    marker_path = path.with_name(f"{path.name}.held")
    with lock_file:
        has_system_lock = False
        with suppress(OSError):
            has_system_lock = try_lock(lock_file, wait_seconds=math.inf)
        with write_errors(marker_path):
            marker = _create(marker_path, has_system_lock)

        is_done = threading.Event()
        heart = threading.Thread(target=_beat, args=(marker, is_done), daemon=True)
        heart.start()
        try:
            yield
        finally:
            is_done.set()
            heart.join()
            marker.close()
            marker_path.unlink(missing_ok=True)


def _create(path: Path, has_system_lock: bool) -> IO[bytes]:
    """Create the marker, once its last holder has left or died."""
    last_seen = b""
    last_change = time.monotonic()  # by our own clock: other nodes' may differ
    while True:
        with suppress(FileExistsError):
            marker = path.open("xb", buffering=0)
            marker.write(_signature(0))
            return marker
        with suppress(FileNotFoundError):
            seen = path.read_bytes()
            if seen != last_seen:
                last_seen = seen
                last_change = time.monotonic()
            # A holder on this node would have the system's lock, so it is dead.
            was_on_this_node = has_system_lock and seen.split()[:1] == _signature(0).split()[:1]
            if was_on_this_node or time.monotonic() - last_change > STALE_SECONDS:
                path.unlink()
            else:
                time.sleep(0.1)


def _beat(marker: IO[bytes], is_done: threading.Event) -> None:
    for count in itertools.count(1):
        if is_done.wait(BEAT_SECONDS):
            return
        with suppress(OSError):
            marker.seek(0)
            marker.write(_signature(count))
            os.fsync(marker.fileno())  # or NFS would keep it from the other nodes


def _signature(count: int) -> bytes:
    return f"{socket.gethostname()} {os.getpid()} {count}".encode()
