"""`./run gpu-check`: what only a GPU can show, for each script at its paper's size. It needs no network.

The checks run side by side; then each speed is measured with the card to itself. With `--device cpu` all of it runs at
the size of the smoke presets. `latent`, `context` and `tuned` are the photo codec's, `recombiner` is COMBINER's,
and `drives`, `scans` and `any-display` are shipped ones.

On two or more cards it begins with the GPT and the template over NCCL, whole and sharded. Then come the checks that
have never passed on a GPU. The same command goes on where it stopped.
"""

import argparse
import fcntl
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.gpu_results import Results
from benchmarks.measure import machine, probe
from common.checkpoint_file import write_checkpoint
from common.runtime.run_record import read_metrics
from tests.conformance.scripts import FLOW, GPT, LATENT, OTHER_NETWORKS, SCRIPTS, TEMPLATE, Script
from tests.jobs import ROOT, Jobs, assert_identical, load_last, metrics, saved_steps, starts, wait_until


class Size(NamedTuple):
    """The flags that give a script its paper's size."""

    flags: str  # the paper's network, on made-up data
    for_speed: str  # the rest of the paper's size, which is too much for the CPU to keep up with


PAPER_SIZE = {
    "train_ddpm.py": Size(
        "--config cifar10 --builtin-data shapes --dropout 0 --warmup-steps 0 --val-images 4", "--global-batch 128"
    ),
    "train_holo.py": Size(
        "--config 1080p-green --builtin-data --fit cover --nominal-batch 1 --val-images 1"
        " --slm 256 384 --roi 208 320 --distance 4",
        "--slm 1088 1920 --roi 880 1600 --distance 20 --global-batch 4",
    ),
    "run_inr_compress.py": Size("--config kodak --builtin-data --val-images 1 --val-steps 2", "--global-batch 16"),
    "latent": Size("--config latent-photo --tiles 64 --val-images 1", "--tile 256 256 --global-batch 16"),
    "context": Size("--config context-photo --tiles 64 --val-images 1", "--tile 256 256 --global-batch 16"),
    "tuned": Size("--config tuned-photo --tiles 64 --val-images 1", "--tile 256 256 --global-batch 8"),
    "recombiner": Size(
        "--config recombiner-cifar10-cpu --builtin-data --val-images 1 --val-steps 2",
        "--global-batch 4096 --micro-batch 4096",
    ),
    "train_gvs.py": Size(
        "--config carla --builtin-scenes 4 --test-scenes 1 --lambda-vgg 0 --sun-steps 1 --height 64 --width 64"
        " --eps 1e-3",
        "--height 256 --width 256 --global-batch 8 --workers 8 --sun-steps 0",
    ),
    "drives": Size(
        "--config drives --scenery blocks --builtin-scenes 4 --test-scenes 1 --sun-steps 1 --eps 1e-3",
        "--global-batch 32 --workers 8 --sun-steps 0",
    ),
    "train_gifs.py": Size(
        "--config shapenet-cars --builtin-shapes 4 --n-val 1 --val-meshes 0 --val-resolution 24 --input-res 64",
        "--input-res 256 --global-batch 2",
    ),
    "scans": Size("--config scans --builtin-shapes 32 --cubes 8000 --n-val 1 --val-meshes 0", "--samples 128"),
    "any-display": Size("--config any-display --builtin-data --displays 3 --zooms 2", "--global-batch 16"),
    "gpt": Size(
        "--builtin-data --warmup-steps 1 --val-windows 2 --context 256",
        "--context 1024 --vocab-size 50304 --global-batch 16",
    ),
    "flow": Size(
        "--builtin-data shapes --image-size 64 --warmup-steps 1 --val-images 2 --sample-steps 2",
        "--image-size 256 --global-batch 64",
    ),
    "template": Size("--config demo --dropout 0", "--global-batch 128 --image-size 224 --width 64"),
}
OTHER_LEARNING_RATES = {
    "run_inr_compress.py": "--centre-lr 0 --scale-lr 0",
    "latent": "--muon-lr 0",
    "context": "--muon-lr 0",
    "tuned": "--muon-lr 0",
    "recombiner": "--centre-lr 0 --scale-lr 0 --shared-lr 0 --map-lr 0",
    "train_gvs.py": "--gen-lr 0 --disc-lr 0",
    "drives": "--gen-lr 0 --muon-lr 0 --disc-lr 0",
}
THREADS = 2  # of each lane of checks
LANE_GIB = 8  # of the card's memory
GRADIENT_TOLERANCE = 0.03  # for each parameter; rounding that flips a ReLU moves a small one's gradient by a percent
CUDA_GRAPHS = "--compile --compile-mode reduce-overhead"
ON_SEVERAL_CARDS = ("gpt", "template")  # the second has a synchronised batch norm
LAUNCH_BOUND = ("train_ddpm.py", "train_gvs.py")


@dataclass(frozen=True)
class Runs:
    """Short runs of one script. Each is made once, and named after its flags."""

    jobs: Jobs
    script: str
    device: str
    deadline: float

    @property
    def described(self) -> Script:
        """What the conformance suite knows of this script."""
        examples = {"template": TEMPLATE, "gpt": GPT, "flow": FLOW, "latent": LATENT}
        if self.script in examples:
            return examples[self.script]
        described = SCRIPTS + OTHER_NETWORKS
        return next(one for one in described if self.script == one.file or one.preset == f"{self.script}-smoke")

    def train(self, *flags: Any, name: str | None = None) -> Path:
        """The folder of a run of three steps with these flags."""
        run = self.jobs.folder / (name or "".join(map(str, ["run", *flags])))
        if name or not saved_steps(run):
            self.measure(run, "--steps", 3, "--global-batch", 2, "--log-every", 1, *flags)
        return run

    def frozen(self, *flags: Any) -> Path:
        """Like `train`, but all such runs take every step from the same weights: every learning rate is 0.

        Otherwise Adam would turn rounding into different weights, and those into different gradients. The weights are
        the plain run's last, since a layer that starts at zero passes no gradient on.
        """
        start = self.jobs.folder / "start.pt"
        if not start.exists():
            contents = load_last(self.train())
            for state in contents["state"].values():
                if "param_groups" in state:
                    state["state"] = {}  # an optimiser's moments
            write_checkpoint(start, contents | {"step": 0})
        rates = ("--lr", 0, *OTHER_LEARNING_RATES.get(self.script, "").split())
        return self.train("--branch-from", start.name, *rates, *flags)

    def measure(self, run: Path, *flags: Any, **options: Any) -> dict[str, float]:
        """Train at the paper's size, or on the CPU at the smoke preset's, and return what the probe saw."""
        size = PAPER_SIZE[self.script].flags if self.device == "cuda" else f"--config {self.described.preset}"
        base = [*size.split(), "--device", self.device, "--procs", 1, "--precision", "fp32", "--run-dir", run]
        return self.start(*base, *flags, **options)

    def start(self, *words: Any, **options: Any) -> dict[str, float]:
        """Run the script with these words, within the deadline."""
        assert time() < self.deadline
        return probe(self.jobs, self.described.file, *words, seconds=self.deadline - time(), **options)


def loss_error(run: Path, plain: Path) -> float:
    """The largest relative difference between two runs' losses."""
    return max(abs(a["loss"] / b["loss"] - 1) for a, b in zip(metrics(run), metrics(plain), strict=True))


def gradient_errors(run: Path, plain: Path) -> dict[str, float]:
    """For every parameter, the relative difference between two runs' gradients.

    They are read from Adam's first moment, which after a few steps is a weighted sum of those steps' gradients. A loss
    alone would not do: a wrong backward kernel hardly moves it for hundreds of steps.
    """
    errors = {}
    ours = load_last(run)["state"]
    for name, state in load_last(plain)["state"].items():
        if "param_groups" not in state:
            continue
        expected = {index: moments["exp_avg"].double() for index, moments in state["state"].items()}
        assert ours[name]["state"].keys() == expected.keys(), f"other parameters of {name} have gradients"
        values = sum(gradient.numel() for gradient in expected.values())
        squares = sum(float(gradient.square().sum()) for gradient in expected.values())
        for index, gradient in expected.items():
            # Some gradients are 0 but for rounding, such as that of a bias before a norm.
            floor = 1e-3 * (squares * gradient.numel() / values) ** 0.5
            difference = ours[name]["state"][index]["exp_avg"].double() - gradient
            errors[f"{name}'s parameter {index}, {tuple(gradient.shape)}"] = float(
                difference.norm() / (gradient.norm() + floor)
            )
    return errors


def follows(flags: str, runs: Runs, both: str = "") -> str:
    """A run with these flags has the losses and the gradients of the plain fp32 run. Both runs get the flags `both`."""
    run = runs.frozen(*both.split(), *flags.split())
    plain = runs.frozen(*both.split())
    loss = loss_error(run, plain)
    assert loss <= 1e-3, f"the losses differ by {loss:.1e}"
    errors = gradient_errors(run, plain)
    wrong = [f"{name}: {error:.1e}" for name, error in errors.items() if not error <= GRADIENT_TOLERANCE]
    assert not wrong, f"{len(wrong)} of {len(errors)} gradients differ, such as {'; '.join(wrong[:5])}"
    return f"losses within {loss:.1e}, and all {len(errors)} gradients within {max(errors.values()):.1e}"


def follows_in_bf16(runs: Runs) -> str:
    """Only the losses: with three digits, a small parameter's gradient can be mostly rounding."""
    loss = loss_error(runs.train("--precision", "bf16"), runs.train())
    assert loss <= 5e-2, f"the losses differ by {loss:.1e}"
    return f"losses within {loss:.1e}"


def resumes(then: str, runs: Runs, both: str = "") -> str:
    """From the checkpoint before the last: exactly with the flags `both`, or at all with the flags `then` added."""
    flags = (*both.split(), "--deterministic", "--save-every", 2)
    whole = runs.train(*flags)
    name = f"resumed{both}{then}"
    run = shutil.copytree(whole, runs.jobs.folder / name)
    for file in ("step_00000003.pt", "best.pt"):
        (run / "checkpoints" / file).unlink(missing_ok=True)
    runs.train(*flags, *then.split(), name=name)
    assert [start["step"] for start in starts(run)] == [0, 2]
    if then:
        torch.testing.assert_close(metrics(run)[-1]["loss"], metrics(whole)[-1]["loss"], rtol=1e-3, atol=0)
        return "the same loss"
    assert_identical(run, whole)
    return "bit-identical"


def scores_alike(runs: Runs) -> str:
    """`evaluate` goes through all that uses a model. The smoke preset is trained in the device's default precision."""
    script = runs.described
    runs.start("--config", script.preset, "--run-dir", "smoke", "--device", runs.device, "--procs", 1)
    scores = []
    for device, precision in (("cpu", "fp32"), (runs.device, "fp32"), (runs.device, "bf16")):  # bf16 only has to run
        flags = ("--checkpoint", "smoke", "--output", "scored", "--device", device, "--precision", precision)
        runs.start("evaluate", *flags, "--procs", 1, *script.scoring.split())
        scores.append(json.loads((runs.jobs.folder / "scored/eval.json").read_text())["scores"])
    torch.testing.assert_close(scores[1], scores[0], rtol=0.02, atol=0)
    return "the CPU's scores"


def estimates_memory(runs: Runs) -> str:
    """Within a quarter of the peak of three steps."""
    size = PAPER_SIZE[runs.script].for_speed.split() if runs.device == "cuda" else []
    runs.measure(runs.jobs.folder / "estimated", *size, "--dry-run")
    estimate = float(re.findall(r"memory: about ([\d.]+) GiB", runs.jobs.started[-1].output)[0])
    peak = runs.measure(runs.jobs.folder / "estimated", *size, last_step=3)["peak_bytes"] / 2**30
    assert abs(estimate / peak - 1) <= 0.25, f"{estimate:.2f} GiB were estimated, and {peak:.2f} used"
    return f"{estimate:.2f} GiB, for {peak:.2f}"


def speed(flags: str, turn: Path, runs: Runs, steps: int = 30) -> str:
    """Over the last 20 steps, from a log line to a log line: only there does the host wait for the device.

    Runs start up side by side, and compile in their first two steps. Then each waits to have the card to itself.
    """
    size = PAPER_SIZE[runs.script].for_speed.split() if runs.device == "cuda" else []
    words = ("--steps", 1000, "--log-every", 10, "--eval-every", 1000, "--save-every", 1000, *size, *flags.split())
    steps_before_turn = 2 if "compile" in flags else 0
    seen = runs.measure(runs.jobs.folder / "run", *words, last_step=steps, turn=[str(turn), steps_before_turn])
    return f"{seen['steps_per_second']:.3g} steps/s, {seen['mib']:,.0f} MiB at the peak"


def stops_and_resumes(flags: str, runs: Runs) -> str:
    """SIGTERM goes to the launcher once two steps are logged. The same command then ends as an unbroken run does."""
    words = (*flags.split(), "--deterministic", "--steps", 40)
    whole = runs.train(*words)
    name = f"stopped{flags}"
    with ThreadPoolExecutor(1) as background:
        first_half = background.submit(runs.train, *words, name=name)
        wait_until(lambda: first_half.done() or len(read_metrics(runs.jobs.folder / name)) >= 2, runs.deadline - time())
        job = runs.jobs.started[-1]
        if job.poll() is None:
            os.kill(job.pid, signal.SIGTERM)
    assert job.wait() == 128 + signal.SIGTERM, job.output
    run = runs.jobs.folder / name
    step = saved_steps(run)[-1]
    assert metrics(run)[-1]["step"] == step, "a step was lost"
    assert_identical(runs.train(*words, name=name), whole)
    return f"saved step {step}, and ended bit-identical"


def scaling(cards: int, runs: Runs) -> str:
    """With the same batch on each card, and the box to itself."""
    size = PAPER_SIZE[runs.script].for_speed.split() if runs.device == "cuda" else []
    words = (*size, "--set", "batch_per_rank=16", "--steps", 1000, "--log-every", 10, "--precision", "auto")
    speeds = []
    for number, flags in enumerate([["--procs", 1], ["--procs", cards], ["--procs", cards, "--shard"]]):
        seen = runs.measure(runs.jobs.folder / f"scaling{number}", *words, *flags, last_step=30)
        speeds.append(seen["steps_per_second"])
    one, whole, sharded = speeds
    return (
        f"{cards} ranks have {cards * whole / one:.2f} times one's throughput, and {cards * sharded / one:.2f} sharded"
    )


def one_rank_group(runs: Runs) -> str:
    """The scripts make no group for one rank, so this tries the launcher's backends by hand."""
    backend = "cpu:gloo,cuda:nccl" if runs.device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{runs.jobs.folder}/store", rank=0, world_size=1)
    try:
        net = DistributedDataParallel(torch.nn.Linear(3, 1, bias=False).to(runs.device))
        net(torch.ones(2, 3, device=runs.device)).sum().backward()
        flag = torch.ones(1)
        dist.all_reduce(flag)
        assert flag == 1 and net.module.weight.grad.tolist() == [[2, 2, 2]]
    finally:
        dist.destroy_process_group()
    return backend


Checks = dict[str, Callable[[Runs], str]]
Lane = tuple[str, Checks]  # a script, and checks that share its runs


def lanes(scripts: list[str], device: str, compiles: bool, results: Results) -> list[Lane]:
    """The checks, in groups that can run side by side. Those that have never passed come first."""
    shared_card = "0,0" if device == "cuda" else "cpu"
    kinds: list[Checks] = [
        {
            "against the CPU": partial(follows, "--device cpu"),
            "two gloo ranks on one device": partial(follows, f"--device {shared_card} --procs 2"),
            "bf16": follows_in_bf16,
        },
        {"resume": partial(resumes, ""), "resume on the CPU": partial(resumes, "--device cpu")},
        {"evaluate": scores_alike},
    ]
    if compiles:
        kinds.append({"--compile": partial(follows, "--compile")})
        # With micro-batches, because a replayed graph could overwrite the gradients of the one before.
        kinds.append({"CUDA graphs": partial(follows, CUDA_GRAPHS, both="--micro-batch 1")})

    def has_ever_passed(lane: Lane) -> bool:
        script, checks = lane
        return all(results.has_ever_passed(script, name) for name in checks)

    own = [(script, checks) for checks in kinds for script in scripts]
    if "gpt" in scripts:
        own.append(("gpt", {"--recompute": partial(follows, "--recompute"), "--dry-run's memory": estimates_memory}))
    return sorted([("common", {"a process group of one rank": one_rank_group}), *own], key=has_ever_passed)


def lanes_on_several_cards(scripts: list[str], cards: int) -> list[Lane]:
    """A rank on each card, over NCCL. No number of cards divides the batch."""
    batch = f"--global-batch {2 * cards + 1}"
    checks: Checks = {}
    for name, flags in ((f"{cards} ranks", f"--procs {cards}"), (f"{cards} sharded ranks", f"--procs {cards} --shard")):
        checks[f"{name} against one"] = partial(follows, flags, both=batch)
        checks[f"{name} resume"] = partial(resumes, "", both=f"{batch} {flags}")
        checks[f"{name} resume on one"] = partial(resumes, "--procs 1", both=f"{batch} {flags}")
        checks[f"{name} stop on a signal"] = partial(stops_and_resumes, f"{batch} {flags}")
    checks[f"scaling to {cards} ranks"] = partial(scaling, cards)
    return [(script, checks) for script in ON_SEVERAL_CARDS if script in scripts]


def passes(device: str, deadline: float, results: Results, lane: Lane) -> bool:
    """Run those of a lane's checks that have not passed yet, and print a line for each."""
    script, checks = lane
    failures = 0
    with tempfile.TemporaryDirectory() as folder, Jobs(Path(folder)) as jobs:
        for name, check in checks.items():
            earlier = results.finding(script, name)
            if earlier is not None:
                results.say(f"ok      {script}, {name}: {earlier} (from before)")
                continue
            try:
                finding = check(Runs(jobs, script, device, deadline))
            except Exception as error:  # one failure must not hide the rest
                problem = f"{type(error).__name__}: {str(error)[-1500:]}"
                problem = "out of time; the same command goes on from here" if time() > deadline else problem
                results.say(f"FAILED  {script}, {name}: {problem.replace(folder, 'FOLDER')}")
                failures += 1
            else:
                results.add(script, name, finding)
                results.say(f"ok      {script}, {name}: {finding}")
    return not failures


def lanes_at_once(device: str) -> int:
    """How many lanes the cores, and the card's memory, have room for."""
    count = len(os.sched_getaffinity(0))
    if device == "cuda":
        count = min(count // THREADS, torch.cuda.get_device_properties(0).total_memory // (LANE_GIB * 2**30))
    return max(count, 1)


def check_all(scripts: list[str], device: str, compiles: bool, deadline: float, results: Results) -> bool:
    """Run all checks and then all speeds. True if none failed."""

    def timed(name: str, flags: str, scripts: list[str] = scripts) -> list[Lane]:
        return [(script, {f"speed in {name}": partial(speed, flags, Path(turn.name))}) for script in scripts]

    check = partial(passes, device, deadline, results)
    with (
        ThreadPoolExecutor(len(scripts)) as compiler,
        ThreadPoolExecutor(lanes_at_once(device)) as pool,
        tempfile.NamedTemporaryFile() as turn,
    ):
        fcntl.flock(turn, fcntl.LOCK_EX)  # nothing is timed until the checks are done
        compiled_speeds = []
        if compiles:
            compiled_speeds += timed("bf16, compiled", "--precision bf16 --compile")
            launch_bound = [script for script in scripts if script in LAUNCH_BOUND]
            compiled_speeds += timed("bf16, CUDA graphs", f"--precision bf16 {CUDA_GRAPHS}", launch_bound)
        compiled = compiler.map(check, compiled_speeds)
        passed = list(pool.map(check, lanes(scripts, device, compiles, results)))
        fcntl.flock(turn, fcntl.LOCK_UN)
        passed += pool.map(check, timed("fp32", "") + timed("bf16", "--precision bf16"))
        return all([*compiled, *passed])


def main() -> None:
    """Exit with status 0 if every check passes, else 1."""
    parser = argparse.ArgumentParser(prog="./run gpu-check", description=__doc__)
    parser.add_argument("scripts", nargs="*", metavar="SCRIPT", help=f"any of {', '.join(PAPER_SIZE)} (default: all)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--no-compile", action="store_true", help="leave out the checks that take minutes to compile")
    parser.add_argument("--cards", type=int, help="GPUs to check together (default: all); with --device cpu, ranks")
    parser.add_argument("--minutes", type=float, default=8, help="what has not passed by then fails (default: 8)")
    parser.add_argument(
        "--results", type=Path, default=ROOT / "runs/gpu-check.json", help="what has passed; delete it to start again"
    )
    arguments = parser.parse_args()
    start = time()
    scripts = arguments.scripts or list(PAPER_SIZE)
    device = arguments.device
    compiles = not arguments.no_compile
    unknown = set(scripts) - set(PAPER_SIZE)
    if unknown:
        parser.error(f"no script {min(unknown)!r}; choose from {', '.join(PAPER_SIZE)}")
    if device == "cuda" and not torch.cuda.device_count():
        parser.error("torch sees no GPU here; --device cpu runs the checks at small size")
    visible = torch.cuda.device_count() if device == "cuda" else 1
    cards = arguments.cards or visible
    if device == "cuda":
        if cards > visible:
            parser.error(f"--cards {cards}: torch sees {visible}")
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(visible))))  # for `probe` to pass on
    description = machine(torch.device(device))
    print(description, flush=True)
    results = Results(arguments.results, description)

    os.environ.setdefault("OMP_NUM_THREADS", str(THREADS if device == "cuda" else 1))
    deadline = start + 60 * arguments.minutes - 5
    passed = []
    if cards > 1:  # one lane at a time: each takes all of the cards
        passed += [passes(device, deadline, results, lane) for lane in lanes_on_several_cards(scripts, cards)]
    passed.append(check_all(scripts, device, compiles, deadline, results))
    print(f"{results.write_report(cards)} has these lines and the machine's versions. Please send it to us.")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
