"""Running scripts as real processes, and looking at what they leave behind."""

import faulthandler
import json
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import torch

from common.logger import is_timing
from tests import nccl_rules

ROOT = Path(__file__).parent.parent
PACKAGES = ("common", "data", "models", "pipelines")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
NCCL_RULES = {"QUINTET_TEST_NCCL_RULES": "1"}  # an `env` for a forked job: see nccl_rules.py

# Importing torch takes longer than a smoke run, so most jobs are forked from a server that has done nothing else.
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["torch", "torch._dynamo", "PIL.Image", "scipy.spatial", "yaml", "tests.frozen"])
_POLLING = threading.Lock()  # an exit code can be read only once, and each start polls all the others


def preload_the_project(*libraries):
    """Quicker still, but it needs all of the tests' libraries. Call it before the first job."""
    _SERVER.set_forkserver_preload(["tests.preload", *libraries, "tests.frozen"])


def _exit_code(process):
    with _POLLING:
        return process.exitcode


def outside_path(name):
    """Third-party files that the repository does not hold, or None: see docs/testing.md."""
    root = os.environ.get("QUINTET_TEST_DATA")
    return (Path(root) / name).absolute() if root and (Path(root) / name).exists() else None


def wait_until(condition, seconds=180, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s\n{explain()}"
        time.sleep(0.02)
    return result


def _run_forked(argv, folder, env, log, root):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()  # a crash says where
    sys.argv = argv
    sys.path[:0] = [str(Path(argv[0]).parent), str(root)]
    if root != ROOT:  # another commit's packages, not those that are already imported
        for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
            del sys.modules[name]
    if NCCL_RULES.items() <= env.items():
        nccl_rules.enforce()
    runpy.run_path(argv[0], run_name="__main__")


@cache
def loopback_only():
    """A command prefix for a network namespace with nothing but loopback: torch's TCP store listens on everything."""
    setup = 'PATH=$PATH:/usr/sbin; ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"'
    prefix = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else []), "sh", "-c", setup, "sh"]
    with suppress(OSError):
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return []


class Job:
    """A command in a session of its own. One that starts with a Python file is forked, not started afresh."""

    def __init__(self, argv, folder, log, env, root):
        argv, self.log = [str(word) for word in argv], log
        env = os.environ | {"PYTHONPATH": str(root), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""} | env
        log.touch()
        if argv[0].endswith(".py"):
            process = _SERVER.Process(target=_run_forked, args=(argv, folder, env, log, root))
            with _POLLING:
                process.start()
            self.poll = partial(_exit_code, process)
        else:
            with log.open("a") as file:
                process = subprocess.Popen(
                    argv,
                    cwd=folder,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    start_new_session=True,
                )
            self.poll = process.poll
        self.pid = process.pid

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait(self, seconds=180):
        wait_until(lambda: self.poll() is not None, seconds, lambda: self.output)
        return self.poll()

    def succeeds(self, seconds=180):
        assert self.wait(seconds) == 0, self.output
        return self

    def fails(self, status, *words):
        """Ends with this status and one message that holds the words, without a traceback."""
        assert self.wait() == status, self.output
        assert "Traceback" not in self.output, self.output
        assert self.output.count("error:") == 1, self.output
        message = self.output.partition("error:")[2]
        assert all(word in message for word in words), self.output
        return self


class Jobs:
    """Starts jobs in one folder. A process whose working directory is that folder is therefore ours.

    They import the project's packages from `root`.
    """

    def __init__(self, folder, root=ROOT):
        self.folder = folder
        self.root = root
        self.started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in {*self.processes(), *(job.pid for job in self.started if job.poll() is None)}:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def start(self, *argv, env=None):
        log = self.folder / f"job{len(self.started)}.log"
        self.started.append(Job(argv, self.folder, log, env or {}, self.root))
        return self.started[-1]

    def processes(self):
        found = []
        for link in Path("/proc").glob("[0-9]*/cwd"):
            with suppress(OSError):
                if link.readlink() == self.folder.resolve() and int(link.parent.name) != os.getpid():
                    found.append(int(link.parent.name))
        return found

    def assert_none_left(self, seconds=15):
        wait_until(lambda: not self.processes(), seconds, lambda: f"orphans: {self.processes()}")


def saved_steps(run):
    return sorted(int(path.stem[5:]) for path in (run / "checkpoints").glob("step_*.pt"))


def load_last(run):
    return torch.load(run / "checkpoints" / f"step_{saved_steps(run)[-1]:08d}.pt", weights_only=True)


def metrics(run):
    """Without what comes from the clock."""
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [{name: value for name, value in line.items() if not is_timing(name)} for line in lines]


def starts(run):
    return json.loads((run / "run.json").read_text())["starts"]


def snapshot(folder):
    """Every file, but for the heartbeat of a job that is running there."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".held"]
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def assert_same_state(ours, theirs, where="state"):
    """Nests of tensors and plain values, bit for bit. torch's own comparison takes no strings."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), f"{where} has other keys"
        for key in theirs:
            assert_same_state(ours[key], theirs[key], f"{where}.{key}")
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), f"{where} has another length"
        for index, parts in enumerate(zip(ours, theirs, strict=True)):
            assert_same_state(*parts, f"{where}.{index}")
    elif torch.is_tensor(theirs):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs), f"{where} is not equal"
    else:
        assert ours == theirs, f"{where} is not equal"


class RunsDiffer(AssertionError):
    pass


def assert_identical(run, twin):
    """Bit for bit: weights, averages and optimisers, the best checkpoint, the log and the previews."""
    try:
        _compare_runs(run, twin)
    except AssertionError as difference:
        raise RunsDiffer(f"the runs are not bit-identical: {difference}") from None


def _compare_runs(run, twin):
    pairs = [(load_last(run), load_last(twin))]
    if (twin / "checkpoints/best.pt").exists():
        pairs.append([torch.load(folder / "checkpoints/best.pt", weights_only=True) for folder in (run, twin)])
    for ours, theirs in pairs:
        assert_same_state(ours["state"], theirs["state"])
        assert (ours["step"], ours["best"]) == (theirs["step"], theirs["best"]), "another step or best score"
    assert metrics(run) == metrics(twin), "the logs differ"
    previews = [{path.name: path.read_bytes() for path in folder.glob("samples/*")} for folder in (run, twin)]
    assert previews[0] == previews[1], "the previews differ"
