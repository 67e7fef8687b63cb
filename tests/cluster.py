"""Fixtures for a real, private SLURM of two nodes. Its GPUs only set CUDA_VISIBLE_DEVICES."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.jobs import ROOT, assert_identical, loopback_only, starts, wait_until


class Cluster:
    def __init__(self, enter, env):
        self.enter, self.env = enter, env

    def __call__(self, *command, folder=ROOT):
        command = [*self.enter, "env", f"--chdir={folder}", *map(str, command)]
        result = subprocess.run(
            command, env=self.env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def submit(self, folder, options, *command):
        return self("sbatch", "--parsable", "--output=slurm.log", *options.split(), *command, folder=folder)

    def field(self, job, name):
        return re.findall(rf"\b{name}=(\S+)", self("scontrol", "show", "job", job))

    def wait(self, job, folder):
        """Until the job has ended for good. Returns its log."""

        def ended():
            time.sleep(0.3)
            return not self("squeue", "--noheader", "--job", job)

        wait_until(ended, 300, lambda: read_log(folder))
        return read_log(folder)


def read_log(folder):
    return "".join(path.read_text() for path in folder.glob("slurm.log"))


@pytest.fixture(scope="session")
def _cluster():
    if not shutil.which("slurmctld", path=os.environ["PATH"] + ":/usr/sbin"):
        assert not os.environ.get("CI"), "CI must install SLURM"
        pytest.skip("needs SLURM: apt-get install slurm-wlm munge iproute2")
    if not loopback_only():
        assert not os.environ.get("CI"), "CI must allow namespaces"
        pytest.skip("needs Linux namespaces: see `man unshare`")
    # SLURM picks the processes to kill by walking /proc, so it gets a process namespace and can see only its own.
    # bash reaps that namespace's orphans. When the pipe to `cat` closes, everything inside ends.
    private = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "bash", "-c", "echo; cat; exit"]
    with subprocess.Popen([*loopback_only(), *private], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline(), "the namespaces could not be made"
        pids = f"--pid=/proc/{holder.pid}/ns/pid_for_children"
        enter = ["nsenter", f"--target={holder.pid}", "--net", "--mount", pids]
        enter += ["--user", "--preserve-credentials"] if os.geteuid() else []
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, because it holds sockets
            path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
            env = {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": path, "PYTHONPATH": str(ROOT)}
            env |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_SLURM_KILLWAIT": "60"}
            cluster = Cluster(enter, os.environ | env)
            cluster(ROOT / "tests/local_slurm.sh", "up", folder)
            yield cluster
            cluster(ROOT / "tests/local_slurm.sh", "down", folder)


@pytest.fixture
def cluster(_cluster):
    yield _cluster
    for partition in ("local", "graceful"):
        _cluster("scancel", f"--partition={partition}", "--signal=KILL")


@pytest.fixture
def submit(cluster, smoke):
    def start(wrapper, options, *flags, fault=None):
        command = smoke.command("--device", "cpu", *flags, fault=fault)
        return cluster.submit(smoke.jobs.folder, options, ROOT / "slurm" / wrapper, *command)

    return start


def signal_when_paused(cluster, smoke, ranks, *command):
    smoke.paused(ranks, lambda: read_log(smoke.jobs.folder))
    cluster(*command)
    time.sleep(2)  # SLURM delivers it in the background
    smoke.go()


def warn_and_compare(cluster, submit, smoke, unbroken, wrapper, options, ranks, scancel):
    job = submit(wrapper, options, "--workers", 1, fault="pause:7")
    signal_when_paused(cluster, smoke, ranks, "scancel", *scancel.split(), job)
    log = cluster.wait(job, smoke.jobs.folder)
    assert cluster.field(job, "JobState") + cluster.field(job, "Restarts") == ["COMPLETED", "1"], log
    assert cluster.field(job, "NumNodes") == ["2"]
    assert "step 7 of 20 is saved" in log  # the requeue did not erase the log
    assert [(start["step"], start["world_size"]) for start in starts(smoke.run)] == [(0, ranks), (7, ranks)]
    assert_identical(smoke.run, unbroken(ranks))
    smoke.jobs.assert_none_left()
