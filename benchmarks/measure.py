"""Timing functions against each other, and measuring a whole script."""

import json
import os
import platform
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from common.loader import batches
from tests.jobs import ROOT, Jobs


class Row(NamedTuple):
    """A line of the table."""

    name: str
    measured: str
    baseline: str
    ratio: str


def machine(device: torch.device) -> str:
    """The processor or card, the threads and the versions, in words."""
    name = platform.machine()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else name
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}, Python {platform.python_version()}"


def clock(device: torch.device) -> float:
    """The time in seconds, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def interleaved(variants: Mapping[str, Callable[[], Any]], rounds: int, device: torch.device) -> dict[str, list[float]]:
    """Seconds of each call, after a warm-up. The variants take turns, so a slow spell of the machine hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    for turn in range(1 + rounds):
        order = list(variants) if turn % 2 else reversed(list(variants))
        for name in order:
            start = clock(device)
            variants[name]()
            seconds[name].append(clock(device) - start)
    return {name: times[1:] for name, times in seconds.items()}


def duration(seconds: Sequence[float]) -> str:
    """The median, in words."""
    middle = median(seconds)
    return f"{middle:.3g} s" if middle >= 0.9995 else f"{1000 * middle:.3g} ms"


def ratio(above: Sequence[float], below: Sequence[float]) -> float:
    """The median over the rounds of one time divided by the other."""
    return median(a / b for a, b in zip(above, below, strict=True))


def speed_up(name: str, seconds: Mapping[str, Sequence[float]], ours: str, baseline: str) -> Row:
    """A row that compares two of the variants that `interleaved` timed."""
    times = f"{ratio(seconds[baseline], seconds[ours]):.2f}x as fast"
    return Row(name, duration(seconds[ours]), f"{duration(seconds[baseline])}, {baseline}", times)


def probe(
    jobs: Jobs, script: str, *flags: Any, threads: int = 0, seconds: float = 3600, **options: Any
) -> dict[str, Any]:
    """Run a script in a process of its own, and return what probe.py saw. That lists the `options`."""
    env = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0"), "PROBE": json.dumps(options)}
    env |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
    jobs.start(Path(__file__).with_name("probe.py"), ROOT / script, *flags, env=env).succeeds(seconds)
    return json.loads((jobs.folder / "probe.json").read_text())


@cache
def demo_run(script: str, preset: str, name: str) -> Path:
    """The folder in which `./run demo` trains that model. What is missing of its training is done first."""
    run = ROOT / "runs/demo" / name
    with tempfile.TemporaryDirectory() as folder, Jobs(Path(folder)) as jobs:
        probe(jobs, script, "--config", preset, "--run-dir", run)
    return run


@contextmanager
def steps_in_turn_with(bare_step: Callable[[], None]) -> Iterator[tuple[list[float], list[float]]]:
    """In here `Run` takes a `bare_step` after each of its own. Yields the lists that get the seconds of both."""
    ours: list[float] = []
    theirs: list[float] = []

    def taking_turns(*arguments: Any) -> Iterator[Any]:
        start = time.perf_counter()
        for item in batches(*arguments):
            yield item
            middle = time.perf_counter()
            bare_step()
            ours.append(middle - start)
            start = time.perf_counter()
            theirs.append(start - middle)

    # Both benchmarks train a bare network that `Run` was not given, which would stop the run.
    with patch("common.run.batches", taking_turns), patch("common.run.Bystanders.changed", lambda _: None):
        yield ours, theirs
