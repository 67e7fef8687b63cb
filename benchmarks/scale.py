"""Large models and large data: --shard, a resume's memory, the time to step 1, the GPT's overhead, and the estimates.

It is always on the CPU, and needs 22 GiB of memory. `python -m benchmarks.scale NAME...` runs some of its parts.
"""

import io
import json
import os
import re
import shutil
import signal
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.nn.parallel import DistributedDataParallel

from benchmarks.measure import Row, duration, probe, ratio, steps_in_turn_with
from common import World, run_command
from common.checkpoint_file import step_files
from common.runtime.run_record import read_metrics
from examples import train_gpt
from tests.jobs import ROOT, Job, Jobs, wait_until

GPT = ROOT / "examples/train_gpt.py"
LARGE = "--builtin-data --width 1024 --layers 16 --heads 16 --context 64 --global-batch 4 --val-windows 4 --procs 4"
MILLION = 10**6
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
ESTIMATED = {
    "DDPM `cifar10`, batch 32": "train_ddpm.py --config cifar10 --builtin-data shapes --global-batch 32",
    "GPT-2, 4 x 256 tokens": "examples/train_gpt.py --builtin-data --vocab-size 50304 --context 256 --global-batch 4",
    "Holograms `1080p-green`, batch 1": "train_holo.py --config 1080p-green --builtin-data --global-batch 1",
    "View synthesis `demo`": "train_gvs.py --config demo --builtin-scenes 12 --test-scenes 2 --sun-steps 1",
}


def peaks_of_ranks(job: Job) -> list[float]:
    """Each rank's most MiB, without mapped files, once the job has ended."""
    peaks: dict[str, float] = {}
    while job.poll() is None:
        with suppress(OSError, IndexError):
            for pid in Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split():
                kibibytes = int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
                peaks[pid] = max(peaks.get(pid, 0), kibibytes / 1024)
        time.sleep(0.005)
    job.succeeds()
    return list(peaks.values())


def large_model(jobs: Jobs) -> Iterator[Row]:
    """Whole runs of 202 million parameters on 4 ranks, each with its validation and its save."""
    most, seconds = {}, {}
    for name, flags in (("whole", "--steps 5"), ("sharded", "--steps 5 --shard"), ("resumed", "--steps 7")):
        folder = jobs.folder / name.replace("resumed", "whole")
        job = jobs.start(GPT, *f"{LARGE} {flags} --log-every 1 --micro-batch 1".split(), "--run-dir", folder)
        first, *others = peaks_of_ranks(job)
        most[name] = first, max(others)
        clock = [line["wall_seconds"] for line in read_metrics(folder)]
        seconds[name] = np.diff(clock[:4]).tolist()
    size = step_files(jobs.folder / "whole/checkpoints")[0].stat().st_size / 2**20
    for rank, words in enumerate(("rank 0", "the other ranks")):
        whole, sharded = most["whole"][rank], most["sharded"][rank]
        yield Row(f"--shard: peak of {words}", f"{sharded:,.0f} MiB", f"{whole:,.0f} MiB", f"{sharded / whole:.2f}x")
    slower = f"{ratio(seconds['sharded'], seconds['whole']):.2f}x"
    yield Row("--shard: a step", duration(seconds["sharded"]), duration(seconds["whole"]), slower)
    fresh, resumed = most["whole"][1], most["resumed"][1]
    added = f"{(resumed - fresh) / size:+.0%} of the checkpoint's {size:,.0f} MiB"
    yield Row("A resume: peak of the other ranks", f"{resumed:,.0f} MiB", f"{fresh:,.0f} MiB, a new run", added)


def many_items(jobs: Jobs) -> Iterator[Row]:
    """Windows of one token, in a file that is all holes."""
    seen: dict[int, list[dict[str, Any]]] = {9 * 10**9: [], 10**4: []}
    for turn in range(5):
        for count, results in seen.items():
            with (jobs.folder / f"{count}.bin").open("wb") as file:
                file.truncate(2 * (count + min(count // 19, 10**7) + 2))  # with the tokens that are held out
            flags = ("--config", "smoke", "--context", 1, "--data-dir", file.name, "--run-dir", f"{count}-{turn}")
            results.append(probe(jobs, str(GPT), *flags, last_step=1))
    large, small = ([median(one[name] for one in results) for name in ("seconds", "mib")] for results in seen.values())
    words = [f"{seconds:.2f} s, {mib:,.0f} MiB" for seconds, mib in (large, small)]
    more = f"{large[0] - small[0]:+.2f} s, {large[1] - small[1]:+.0f} MiB"
    yield Row("To step 1 of 9 billion items", words[0], f"{words[1]}, 10,000 items", more)


def _png(shade: int) -> bytes:
    image = Image.new("RGB", (8, 8), (shade, 0, 255 - shade))
    file = io.BytesIO()
    image.save(file, "png")
    return file.getvalue()


def write_files(folder: Path) -> None:
    """A hundred classes. A class's files are links to one, to spare the disk."""
    for label in range(100):
        (folder / str(label)).mkdir(parents=True)
        first = folder / f"{label}/0.png"
        first.write_bytes(_png(label))
        for index in range(1, MILLION // 100):
            os.link(first, f"{folder}/{label}/{index}.png")


def write_shards(folder: Path) -> None:
    """A million images, each with its .cls file."""
    folder.mkdir()
    with tarfile.open(folder / "train-000.tar", "w") as archive:
        for index in range(MILLION // 100):
            for suffix, contents in (("png", _png(index % 100)), ("cls", str(index % 100).encode())):
                member = tarfile.TarInfo(f"{index}.{suffix}")
                member.size = len(contents)
                archive.addfile(member, io.BytesIO(contents))
    for number in range(1, 100):
        os.link(folder / "train-000.tar", folder / f"train-{number:03d}.tar")


def restarts(jobs: Jobs) -> Iterator[Row]:
    """New Python processes, from their start to the first step's line in the log."""

    def to_first_step(script: str, run: str, steps: int, *flags: Any) -> float:
        words = ["--config", "smoke", "--steps", steps, "--log-every", 1, "--run-dir", run, *flags]
        logged = len(read_metrics(jobs.folder / run))
        start = time.perf_counter()
        job = jobs.start(sys.executable, ROOT / script, *words, env={"XDG_CACHE_HOME": str(jobs.folder / "cache")})
        wait_until(lambda: job.poll() is not None or len(read_metrics(jobs.folder / run)) > logged, 3600)
        seconds = time.perf_counter() - start
        assert job.poll() is None, job.output
        os.kill(job.pid, signal.SIGTERM)
        job.wait()
        return seconds

    cases = (("examples/train_template.py", "files", write_files), ("train_ddpm.py", "shard members", write_shards))
    for script, kind, write in cases:
        data = jobs.folder / "data"  # not a run's folder, whose changes would look like new data
        write(data)
        time.sleep(2)  # a scan of data that has only just been written is not kept
        name = Path(script).stem
        flags = ("--eval-every", MILLION)
        first = to_first_step(script, kind, MILLION, "--data-dir", data, *flags)
        large, small = [], []
        for _ in range(5):
            large.append(to_first_step(script, kind, MILLION, "--data-dir", data, *flags))
            small.append(to_first_step(script, name, MILLION, *flags))
        baseline = f"{duration(small)} on made-up data; {first:,.0f} s at the first start"
        yield Row(f"{name}: a restart on a million {kind}", duration(large), baseline, f"{ratio(large, small):.2f}x")
        shutil.rmtree(data)


def taking_turns(cfg: train_gpt.Config, world: World) -> None:
    """The GPT's own `train`, with a step of a bare DDP loop after each of its steps. It writes turns.json."""
    net = train_gpt.GPT(cfg)
    model = DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(net.parameters(), 1e-3, fused=True)
    text = torch.randint(256, (10**5,))

    def bare_step() -> None:
        starts = torch.randint(len(text) - cfg.context - 1, (cfg.global_batch // world.size,))
        windows = torch.stack([text[start : start + cfg.context + 1] for start in starts.tolist()])
        F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    with steps_in_turn_with(bare_step) as (ours, theirs):
        train_gpt.train(cfg, world)
    if world.is_main:
        Path("turns.json").write_text(json.dumps([ours, theirs]))


def overhead(jobs: Jobs) -> Iterator[Row]:
    """On two ranks, in blocks of steps that each hold one line of the log."""
    sizes = {
        "`demo`": "--steps 400",
        "11 million parameters": "--width 384 --layers 6 --context 256 --global-batch 8 --steps 80",
    }
    for name, flags in sizes.items():
        words = f"taking_turns --config demo --vocab-size 256 --procs 2 --micro-batch 64 {flags}".split()
        jobs.start(__file__, *words, "--run-dir", name, env=ONE_THREAD).succeeds(1800)
        times = json.loads((jobs.folder / "turns.json").read_text())
        ours, theirs = (np.reshape(each, (-1, 10)).mean(1)[1:-1].tolist() for each in times)
        added = f"{ratio(ours, theirs) - 1:+.1%}"
        yield Row(f"A step of the GPT, {name}", duration(ours), f"{duration(theirs)}, a bare DDP loop", added)


def estimates(jobs: Jobs) -> Iterator[Row]:
    """What --dry-run says, beside three real steps."""
    for name, command in ESTIMATED.items():
        script, *flags = command.split()
        flags += ["--device", "cpu", "--run-dir", name]
        seen = probe(jobs, script, *flags, last_step=3, timed=1)
        probe(jobs, script, *flags, "--dry-run")
        output = jobs.started[-1].output
        gib = float(re.findall(r"memory: about ([\d.]+) GiB", output)[0])
        amount, unit = re.findall(r"time: about ([\d.]+) (s|min)", output)[0]
        seconds = float(amount) * (60 if unit == "min" else 1)
        real_gib, real_seconds = seen["peak_bytes"] / 2**30, 1 / seen["steps_per_second"]
        errors = f"{gib / real_gib - 1:+.0%}, {seconds / real_seconds - 1:+.0%}"
        yield Row(
            f"Estimate: {name}", f"{gib:.2f} GiB, {seconds:.3g} s", f"{real_gib:.2f} GiB, {real_seconds:.3g} s", errors
        )


PARTS = {part.__name__: part for part in (large_model, many_items, restarts, overhead, estimates)}


def run(_device: torch.device, names: Any = PARTS) -> Iterator[Row]:
    """The rows of the table."""
    for name in names:
        with tempfile.TemporaryDirectory() as folder, Jobs(Path(folder)) as jobs:
            yield from PARTS[name](jobs)


if __name__ == "__main__":
    if sys.argv[1:2] == ["taking_turns"]:
        run_command([taking_turns], train_gpt.PRESETS)
    else:
        for row in run(torch.device("cpu"), sys.argv[1:] or PARTS):
            print(f"| {' | '.join(row)} |", flush=True)
