"""Fixtures that run a script's smoke preset as real processes: undisturbed, or with a fault from inject.py."""

import fcntl
import hashlib
import shutil
import socket
from pathlib import Path

import pytest
import torch

from tests.conformance.rules import SmokeRunFailed
from tests.conformance.scripts import TEMPLATE
from tests.jobs import TORCHRUN, Jobs, loopback_only, wait_until

INJECT = Path(__file__).parent / "conformance/inject.py"
# Flags that every script has. With them the tests know when a run logs, validates and saves, whatever its preset says.
SCHEDULE = "--seed 0 --steps 20 --global-batch 12 --log-every 1 --eval-every 10 --save-every 5 --keep 3"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Smoke:
    """Runs a script's smoke preset for 20 steps, in the folder `run`."""

    def __init__(self, script, jobs):
        self.script = script
        self.jobs = jobs
        self.run = jobs.folder / "run"

    def command(self, *flags, fault=None):
        injected = [INJECT, fault] if fault else []
        usual = ["--config", self.script.preset, *SCHEDULE.split(), "--run-dir", self.run]
        usual += ["--shard"] if self.script.shard else []
        return [*injected, self.script.path, *usual, *flags]

    def start(self, *flags, ranks=1, torchrun=False, fault=None, env=None):
        command = self.command(*flags, fault=fault)
        if torchrun:
            launcher = [*loopback_only(), *TORCHRUN, f"--master-port={free_port()}", f"--nproc-per-node={ranks}"]
            return self.jobs.start(*launcher, *command, env=env)
        return self.jobs.start(*command, "--procs", ranks, env=env)

    def paused(self, ranks, explain=None):
        """Wait for a pause fault, and return the ranks' pids."""
        files = [self.jobs.folder / f"paused.{rank}" for rank in range(ranks)]

        def arrived():
            job = self.jobs.started[-1] if self.jobs.started else None  # SLURM's jobs are not among them
            assert job is None or job.poll() is None, f"the job ended before it could be disturbed:\n{job.output}"
            return all(map(Path.exists, files))

        wait_until(arrived, explain=explain or (lambda: self.jobs.started[-1].output))
        return [int(file.read_text()) for file in files]

    def go(self):
        (self.jobs.folder / "go").touch()


@pytest.fixture(scope="session")
def shared_folder(request, tmp_path_factory):
    """The same for all of pytest's workers."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if hasattr(request.config, "workerinput") else own


@pytest.fixture(scope="session")
def made_once(shared_folder):
    """`made_once(name, make)` is a folder that `make(jobs)` has filled, in whichever worker asked first."""

    def get(name, make):
        folder = shared_folder / f"shared-{hashlib.blake2b(repr(name).encode(), digest_size=6).hexdigest()}"
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            if not folder.with_suffix(".done").exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                with Jobs(folder) as jobs:
                    make(jobs)
                folder.with_suffix(".done").touch()
        return folder

    return get


@pytest.fixture
def script():
    """The conformance suite overrules this with each of its scripts."""
    return TEMPLATE


@pytest.fixture
def smoke(script, jobs):
    return Smoke(script, jobs)


@pytest.fixture
def unbroken(script, made_once):
    """The folder of a run on so many ranks that nothing disturbed. One rank leaves its gradients beside it."""

    def run(ranks, *flags):
        def make(jobs):
            job = Smoke(script, jobs).start(*flags, ranks=ranks, fault="record" if ranks == 1 else None)
            if job.wait() != 0:
                (jobs.folder / "failure").write_text(job.output)

        folder = made_once((script, ranks, flags), make)
        if (folder / "failure").exists():
            raise SmokeRunFailed(ranks, (folder / "failure").read_text())
        return folder / "run"

    return run


@pytest.fixture
def interrupted(smoke, unbroken):
    """`smoke`, whose folder holds one rank's run as if killed after its last step but before its last save."""
    shutil.copytree(unbroken(1), smoke.run)
    (smoke.run / "checkpoints/step_00000020.pt").unlink()
    best = smoke.run / "checkpoints/best.pt"
    if best.exists() and torch.load(best, weights_only=True)["step"] == 20:
        best.unlink()
    return smoke
