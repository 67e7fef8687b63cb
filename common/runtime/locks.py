"""Letting one job at a time into a run's folder or a cache, on any file system.

Cluster file systems may have no locks, or locks that hold only within a node. So the holder also keeps a file that only
one process can create, and counts upwards in it to show that it is alive.
"""

import atexit
import fcntl
import itertools
import math
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from common.errors import warn_once
from common.runtime.files import make_folder, write_errors

BEAT_SECONDS = 1.0
STALE_SECONDS = 60.0  # without a beat, after which the holder counts as dead
LEAVING_SECONDS = 2.0  # that a killed job may take to let go

_held: dict[Path, ExitStack] = {}


class Busy(Exception):
    """Another process has the lock, and is alive."""


@contextmanager
def exclusively(path: Path, wait_seconds: float = math.inf) -> Iterator[None]:
    """Wait until no other process is inside with this `path`, a lock file. Raises `Busy` after `wait_seconds`."""
    make_folder(path.parent)
    with write_errors(path):
        lock_file = path.open("ab")
    marker_path = path.with_name(f"{path.name}.held")
    deadline = time.monotonic() + wait_seconds
    with lock_file:
        has_system_lock = _take_system_lock(lock_file, deadline)
        with write_errors(marker_path):
            marker = _create(marker_path, has_system_lock, deadline)

        is_done = threading.Event()
        heart = threading.Thread(target=_beat, args=(marker, is_done), daemon=True)
        heart.start()
        try:
            yield
        finally:
            is_done.set()
            heart.join()
            with suppress(OSError):
                marker.close()
                marker_path.unlink()


def hold(path: Path) -> None:
    """Keep the lock file `path` until `release_all`. Raises `Busy` if another job has it."""
    path = path.absolute()
    if path not in _held:
        stack = ExitStack()
        stack.enter_context(exclusively(path, LEAVING_SECONDS))
        _held[path] = stack


def is_held(path: Path) -> bool:
    """Whether a living job has the lock file `path`, as far as can be seen without waiting or touching the lock."""
    marker = path.with_name(f"{path.name}.held")
    try:
        host, pid, _ = marker.read_bytes().decode().split()
        if time.time() - marker.stat().st_mtime > STALE_SECONDS:
            return False
        if host == socket.gethostname():
            os.kill(int(pid), 0)  # sends nothing, and raises if there is no such process
    except PermissionError:  # another user's
        return True
    except (OSError, ValueError):
        return False
    return True


@atexit.register
def release_all() -> None:
    """Let go of all that `hold` took. `launch` does when its command ends."""
    while _held:
        _, stack = _held.popitem()
        stack.close()


def _take_system_lock(file: IO[bytes], deadline: float) -> bool:
    """False if the file system has no locks."""
    while True:
        try:
            # Unlike flock, lockf is not inherited by forked loader workers, which may outlive a killed rank.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except (BlockingIOError, PermissionError):
            if time.monotonic() > deadline:
                raise Busy from None
            time.sleep(0.1)
        except OSError:
            return False


def _create(path: Path, has_system_lock: bool, deadline: float) -> IO[bytes]:
    """Create the marker, once its last holder has left or died."""
    last_seen = None
    last_change = time.monotonic()  # by our own clock: other nodes' may differ
    while True:
        with suppress(FileExistsError):
            marker = path.open("xb", buffering=0)
            with suppress(OSError):  # on a full disk the work says so, and names its own file
                marker.write(_signature(0))
            return marker
        with suppress(FileNotFoundError):
            seen = path.read_bytes()
            if seen != last_seen:
                if last_seen is not None and time.monotonic() > deadline:
                    raise Busy
                last_seen = seen
                last_change = time.monotonic()
            silence = time.monotonic() - last_change
            # A holder on this node would have the system's lock, so it is dead.
            was_on_this_node = has_system_lock and seen.split()[:1] == _signature(0).split()[:1]
            if was_on_this_node or silence > STALE_SECONDS:
                path.unlink()
                continue
            if silence > STALE_SECONDS / 10:
                warn_once(str(path), f"a job left {path} behind: waiting {STALE_SECONDS:g} s to be sure that it ended")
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
