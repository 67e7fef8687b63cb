"""`./run gpu-check`: what only a GPU can show, for each script at its paper's size. It needs no network.

With `--device cpu` the same checks run at the size of the smoke presets.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.measure import machine, probe
from tests.jobs import Jobs, assert_identical, metrics, saved_steps, starts

# Flags for the paper's network on made-up data, and for the paper's batch.
PAPER_SIZE = {
    "train_ddpm.py": ("--config cifar10 --builtin-data shapes --dropout 0 --warmup-steps 0 --val-images 4", 128),
    "train_holo.py": ("--config 1080p-green --builtin-data --fit cover --nominal-batch 1 --val-images 1", 4),
    "run_inr_compress.py": ("--config kodak --builtin-data --val-images 1 --val-steps 2", 16),
}


@dataclass(frozen=True)
class Runs:
    """Short runs of one script. Each is made once, and named after its flags."""

    jobs: Jobs
    script: str
    device: str

    def train(self, *flags: Any, name: str | None = None) -> Path:
        run = self.jobs.folder / (name or "".join(map(str, ["run", *flags])))
        if name or not saved_steps(run):
            self.measure(run, "--steps", 4, "--global-batch", 2, "--log-every", 1, "--save-every", 2, *flags)
        return run

    def measure(self, run: Path, *flags: Any) -> dict[str, float]:
        size = PAPER_SIZE[self.script][0] if self.device == "cuda" else "--config smoke"
        base = [*size.split(), "--device", self.device, "--procs", 1, "--precision", "fp32", "--run-dir", run]
        return probe(self.jobs, self.script, *base, *flags)


def follows(runs: Runs, tolerance: float, *flags: Any) -> str:
    """A run with these flags has the losses of the plain fp32 run."""
    ours, plain = ([line["loss"] for line in metrics(run)] for run in (runs.train(*flags), runs.train()))
    error = max(abs(a / b - 1) for a, b in zip(ours, plain, strict=True))
    assert error <= tolerance, f"losses {ours}, against {plain}"
    return f"losses within {error:.1e}"


def resumes(runs: Runs, *then: str) -> str:
    """From the middle checkpoint of a run: exactly on the same device, or at all with the flags `then`."""
    whole, name = runs.train("--deterministic"), "".join(["resumed", *then])
    run = shutil.copytree(whole, runs.jobs.folder / name)
    for file in ("step_00000004.pt", "best.pt"):
        (run / "checkpoints" / file).unlink(missing_ok=True)
    runs.train("--deterministic", *then, name=name)
    assert [start["step"] for start in starts(run)] == [0, 2]
    if then:
        torch.testing.assert_close(metrics(run)[-1]["loss"], metrics(whole)[-1]["loss"], rtol=1e-3, atol=0)
        return "the same loss"
    assert_identical(run, whole)
    return "bit-identical"


def speed(runs: Runs, *flags: str) -> str:
    batch = ["--global-batch", PAPER_SIZE[runs.script][1]] if runs.device == "cuda" else []
    seen = runs.measure(runs.jobs.folder / "".join(["speed", *flags]), "--steps", 30, "--log-every", 1, *batch, *flags)
    return f"{seen['steps_per_second']:.3g} steps/s, {seen['mib']:,.0f} MiB at the peak"


def one_rank_group(device: str, folder: str) -> str:
    """The scripts make no group for one rank, so this tries the launcher's backends by hand."""
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
    try:
        net = DistributedDataParallel(torch.nn.Linear(3, 1, bias=False).to(device))
        net(torch.ones(2, 3, device=device)).sum().backward()
        dist.all_reduce(flag := torch.ones(1))
        assert flag == 1 and net.module.weight.grad.tolist() == [[2, 2, 2]]
    finally:
        dist.destroy_process_group()
    return backend


def report(name: str, check: Callable[[], str]) -> bool:
    try:
        print(f"ok      {name}: {check()}", flush=True)
    except Exception as error:  # one failure must not hide the rest
        print(f"FAILED  {name}: {type(error).__name__}: {str(error)[-1500:]}", flush=True)
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run gpu-check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--no-compile", action="store_true", help="leave out the checks that take minutes to compile")
    arguments = parser.parse_args()
    device = arguments.device
    if device == "cuda" and not torch.cuda.device_count():
        parser.error("torch sees no GPU here; --device cpu runs the checks at small size")
    print(machine(torch.device(device)), flush=True)

    passed = []
    for script in PAPER_SIZE:
        with tempfile.TemporaryDirectory() as folder, Jobs(Path(folder)) as jobs:
            runs, shared_card = Runs(jobs, script, device), "0,0" if device == "cuda" else "cpu"
            checks = {
                "against the CPU": partial(follows, runs, 1e-3, "--device", "cpu"),
                "bf16": partial(follows, runs, 5e-2, "--precision", "bf16"),
                "two gloo ranks on one device": partial(follows, runs, 1e-3, "--device", shared_card, "--procs", 2),
                "resume": partial(resumes, runs),
                "resume on the CPU": partial(resumes, runs, "--device", "cpu"),
                "speed in fp32": partial(speed, runs),
                "speed in bf16": partial(speed, runs, "--precision", "bf16"),
            }
            if not arguments.no_compile:
                checks["--compile"] = partial(follows, runs, 1e-3, "--compile")
                checks["speed in bf16, compiled"] = partial(speed, runs, "--precision", "bf16", "--compile")
            passed += [report(f"{script}, {name}", check) for name, check in checks.items()]
    with tempfile.TemporaryDirectory() as folder:
        passed.append(report("a process group of one rank", partial(one_rank_group, device, folder)))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
