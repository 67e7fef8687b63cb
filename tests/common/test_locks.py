"""Jobs that need one cache, on file systems without locks, or whose locks hold only within a node."""

import os
import signal
import socket
import threading

import pytest

from common.runtime import locks
from common.runtime.locks import exclusively
from tests.jobs import assert_identical, wait_until
from tests.samples import write_photos

BUILD = """
import errno, fcntl, os, socket, sys, time
from pathlib import Path
from data.image_sets import cache as image_cache
from data.image_sets.sources import Source

def no_locks(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.lockf = no_locks if sys.argv[1] == "none" else lambda *_: None  # as Lustre's noflock and localflock
socket.gethostname = lambda: f"node{os.getpid()}"
build = image_cache._build

def slow_build(*arguments):
    print("building", flush=True)
    while len(list(Path().glob("started.*"))) < 3:
        time.sleep(0.01)
    time.sleep(0.3)
    build(*arguments)

image_cache._build = slow_build
source = Source(sorted(Path("photos").rglob("*.*")))
Path(f"started.{os.getpid()}").touch()
print(image_cache.load_cached("train", source, image_cache.Preparation(8, 3), Path("cache"), False).checksum)
"""


@pytest.mark.parametrize("kind", ["none", "local"])
def test_of_three_jobs_one_builds_the_cache(jobs, kind):
    write_photos(jobs.folder / "photos")
    (jobs.folder / "build.py").write_text(BUILD)
    started = [jobs.start("build.py", kind) for _ in range(3)]
    outputs = [job.succeeds().output for job in started]
    assert sum(output.count("building") for output in outputs) == 1
    assert len({output.split()[-1] for output in outputs}) == 1
    assert not list(jobs.folder.glob("cache/*.held"))


@pytest.mark.parametrize(
    ("host", "stale_seconds"), [("elsewhere", 0.2), (socket.gethostname(), 1e9)], ids=["far", "near"]
)
def test_a_dead_holder_is_replaced(tmp_path, monkeypatch, host, stale_seconds):
    monkeypatch.setattr(locks, "STALE_SECONDS", stale_seconds)
    (tmp_path / "a.lock.held").write_text(f"{host} 1 7")
    with exclusively(tmp_path / "a.lock"):
        assert (tmp_path / "a.lock.held").read_text() != f"{host} 1 7"


def test_a_holder_shows_that_it_is_alive(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.01)
    threads = threading.active_count()
    with exclusively(tmp_path / "a.lock"):
        wait_until(lambda: int((tmp_path / "a.lock.held").read_text().split()[-1]) >= 3, 30)
    assert threading.active_count() == threads


NO_LOCKS = """
import errno, fcntl, runpy, sys
from common.runtime import locks

def no_locks(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.lockf = no_locks
locks.STALE_SECONDS = float(sys.argv[1])
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_without_locks_a_second_job_is_refused_and_a_killed_one_is_replaced(jobs, smoke, unbroken):
    (jobs.folder / "no_locks.py").write_text(NO_LOCKS)
    first = jobs.start("no_locks.py", 60, *smoke.command(fault="pause:7"))
    (pid,) = smoke.paused(1)
    jobs.start("no_locks.py", 60, *smoke.command()).fails(2, "another job is running")
    os.kill(pid, signal.SIGKILL)
    first.wait()
    jobs.start("no_locks.py", 0.5, *smoke.command()).succeeds()
    assert_identical(smoke.run, unbroken(1))
    assert not list(smoke.run.glob(".*.held"))
