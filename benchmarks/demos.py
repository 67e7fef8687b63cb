"""Each demo's training step: how much of it is convolutions, matrix products and FFTs, and what a second rank adds.

Always on the CPU. The data sets are cut down, which changes no step.
"""

import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.measure import Row, duration, probe, ratio
from tests.jobs import Jobs

HEAVY = re.compile(r"aten::.*(conv|mm$|matmul|mv$|_fft_|attention)")


class Demo(NamedTuple):
    """How to start a demo's training, cut down."""

    flags: str
    batch: int
    steps: int  # that take about a second


STREETS = "train_gvs.py --config demo --builtin-scenes 30 --test-scenes 1 --cache-dir ."
DEMOS = {
    "DDPM": Demo("train_ddpm.py --config demo --cache-dir .", 64, 10),
    "Holograms": Demo("train_holo.py --config demo --cache-dir .", 1, 50),
    "COMBINER": Demo("run_inr_compress.py --config demo", 1024, 10),
    "Latent codec": Demo("examples/train_photo_codec.py --config demo", 4, 20),
    "GIFS": Demo("train_gifs.py --config demo --builtin-shapes 64 --cubes 6400 --n-val 1 --cache-dir .", 32, 50),
    "GVS, stage 1": Demo(STREETS, 4, 10),
    "GVS, stage 2": Demo(f"{STREETS} --sun-steps 0", 4, 10),
}


def steps_of(demo: Demo, jobs: Jobs, *flags: Any, **options: Any) -> dict[str, Any]:
    """Start the demo afresh under the probe, and return what that saw."""
    shutil.rmtree(jobs.folder / "run", ignore_errors=True)
    return probe(jobs, *demo.flags.split(), "--run-dir", "run", "--device", "cpu", *flags, **options)


def heavy_share(name: str, demo: Demo, jobs: Jobs) -> Row:
    """The share of a step that its heavy operations take, and the three largest others."""
    shares = steps_of(demo, jobs, last_step=demo.steps + 30, profile=demo.steps)["shares"]
    heavy = sum(share for operation, share in shares.items() if HEAVY.match(operation))
    rest = sorted((one for one in shares if one.startswith("aten::") and not HEAVY.match(one)), key=shares.get)
    largest = ", ".join(f"{one.removeprefix('aten::')} {shares[one]:.0%}" for one in rest[:-4:-1])
    return Row(f"{name} demo: convolutions, products and FFTs in a step", f"{heavy:.0%}", f"next: {largest}", "")


def two_ranks(name: str, demo: Demo, jobs: Jobs) -> Row:
    """Each rank has one thread and the demo's batch."""
    seconds: dict[int, list[float]] = {1: [], 2: []}
    for ranks in (1, 2, 2, 1, 1, 2):
        flags = ("--procs", ranks, "--global-batch", ranks * demo.batch)
        seen = steps_of(demo, jobs, *flags, last_step=3 * demo.steps, timed=2 * demo.steps, threads=1)
        seconds[ranks].append(1 / seen["steps_per_second"])
    gain = f"{2 * ratio(seconds[1], seconds[2]):.2f}x the throughput"
    return Row(f"{name} demo: a step on two ranks", duration(seconds[2]), f"{duration(seconds[1])}, one rank", gain)


def run(_device: torch.device) -> Iterator[Row]:
    """This benchmark's rows of the table."""
    with tempfile.TemporaryDirectory() as folder, Jobs(Path(folder)) as jobs:
        for measure in (heavy_share, two_ranks):
            yield from (measure(name, demo, jobs) for name, demo in DEMOS.items())
