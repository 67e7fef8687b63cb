import shutil
import socket
from functools import cache
from pathlib import Path

import pytest

from tests.conformance.scripts import OTHER_NETWORKS, SCRIPTS, copy_at
from tests.jobs import TORCHRUN, Jobs, loopback_only, wait_until

INJECT = Path(__file__).with_name("inject.py")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Smoke:
    """Runs a script's smoke preset for 20 steps, in the folder `run`."""

    def __init__(self, script, jobs):
        self.script, self.jobs, self.run = script, jobs, jobs.folder / "run"

    def command(self, *flags, fault=None):
        injected = [INJECT, fault] if fault else []
        usual = ["--config", self.script.preset, "--steps", 20, "--run-dir", self.run]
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
        wait_until(lambda: all(map(Path.exists, files)), explain=explain or (lambda: self.jobs.started[-1].output))
        return [int(file.read_text()) for file in files]

    def go(self):
        (self.jobs.folder / "go").touch()


def pytest_generate_tests(metafunc):
    if "script" in metafunc.fixturenames:
        others = OTHER_NETWORKS if metafunc.definition.get_closest_marker("each_network") else []
        scripts = [copy_at(path)] if (path := metafunc.config.getoption("--script")) else SCRIPTS + others
        metafunc.parametrize("script", scripts, indirect=True, scope="session", ids=str)


def pytest_collection_modifyitems(items):
    def repeats(item):
        return item.get_closest_marker("any_script") and item.callspec.params["script"] in SCRIPTS[1:] + OTHER_NETWORKS

    items[:] = [item for item in items if not repeats(item)]


def once(*values):
    """A case that differs from its neighbours only inside common/."""
    return pytest.param(*values, marks=pytest.mark.any_script)


@pytest.fixture(scope="session")
def script(request):
    return request.param


@pytest.fixture
def smoke(script, jobs):
    return Smoke(script, jobs)


@pytest.fixture(scope="session")
def unbroken(script, tmp_path_factory):
    """The folder of a run on so many ranks that nothing disturbed."""

    @cache
    def run(ranks, *flags):
        with Jobs(tmp_path_factory.mktemp("unbroken")) as jobs:
            smoke = Smoke(script, jobs)
            smoke.start(*flags, ranks=ranks).succeeds()
        return smoke.run

    return run


@pytest.fixture
def interrupted(smoke, unbroken):
    """`smoke`, whose folder holds one rank's run as if killed after its last step but before its last save."""
    shutil.copytree(unbroken(1), smoke.run)
    for name in ("step_00000020.pt", "best.pt"):
        (smoke.run / "checkpoints" / name).unlink(missing_ok=True)
    return smoke
