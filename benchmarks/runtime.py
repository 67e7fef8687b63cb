"""What `common/` costs: in a step, at a resume, and in memory as a run grows. Always on the CPU."""

import copy
import io
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import torch

import train_ddpm
from benchmarks.measure import Row, duration, probe, ratio, steps_in_turn_with
from common.checkpoint_file import read_checkpoint, step_files, write_checkpoint
from common.checkpoints import Checkpoints
from common.config import RunConfig
from common.runtime import background
from common.world import World
from models.ddpm.diffusion import Diffusion
from models.ddpm.unet import Architecture, UNet
from models.ema import update_ema
from pipelines.ddpm.training import set_up
from tests.jobs import Jobs

SMOKE = ("train_ddpm.py", "--config", "smoke", "--device", "cpu")


def bare_step(cfg: train_ddpm.Config) -> Callable[[], None]:
    """The script's network, loss and optimiser, with no seeding, sampler, guard, log or stop flag."""
    cfg, setup = set_up(cfg, World(), train_ddpm.PARTS)
    net = setup.net
    ema = copy.deepcopy(net)
    diffusion = Diffusion(setup.process)
    images = setup.data.train[range(len(setup.data.train))]
    optimizer = torch.optim.AdamW(net.parameters(), 1e-3, fused=True)

    def step() -> None:
        x0 = images[torch.randint(len(images), (cfg.global_batch,))] / 127.5 - 1
        t = torch.randint(cfg.timesteps, (cfg.global_batch,))
        train_ddpm.denoising_loss(net, diffusion, (x0, t, torch.randn(x0.shape), t), World()).mean().backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), cfg.clip)
        optimizer.step()
        optimizer.zero_grad()
        update_ema(ema, net, 1, cfg.ema)

    return step


def step_overhead(folder: Path) -> Row:
    """The demo's own `train`, with a bare step run after each of its steps."""
    cfg = train_ddpm.Config(**{**train_ddpm.PRESETS["demo"], "run_dir": folder / "demo", "steps": 400})
    bare = bare_step(cfg)
    with steps_in_turn_with(bare) as (ours, theirs), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        train_ddpm.train(cfg, World())
    # Blocks that each hold one log line. The first warms up, and the last validates and saves.
    ours, theirs = (np.reshape(times, (-1, cfg.log_every)).mean(1)[1:-1].tolist() for times in (ours, theirs))
    added = f"{ratio(ours, theirs) - 1:+.1%}"
    return Row("DDPM demo step with all of `common/`", duration(ours), f"{duration(theirs)}, a bare loop", added)


def save_stall(folder: Path) -> Row:
    """How long `save_if_due` keeps the loop waiting, with the paper's CIFAR-10 network, its average and its Adam."""
    net = UNet(Architecture())
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    for parameter in net.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    cfg = RunConfig(run_dir=folder / "saves", save_every=1)
    checkpoints = Checkpoints(cfg, World(), {}, net=net, ema=copy.deepcopy(net), optimizer=optimizer)

    seconds: dict[bool, list[float]] = {True: [], False: []}
    with redirect_stderr(io.StringIO()):
        for step, wait in enumerate([True, False] * 8, start=1):
            start = time.perf_counter()
            checkpoints.save_if_due(step, wait=wait)
            seconds[wait].append(time.perf_counter() - start)
            background.wait()  # training would go on meanwhile
    waiting = seconds[True][1:]
    ours = seconds[False][1:]
    megabytes = step_files(checkpoints.folder)[0].stat().st_size / 1e6
    name = f"Training held up by a save of {megabytes:.0f} MB"
    return Row(
        name, duration(ours), f"{duration(waiting)}, waiting for the write", f"{ratio(ours, waiting):.2f}x the time"
    )


def late_resume(jobs: Jobs) -> Row:
    """The late run is the early one's checkpoint, renumbered, with a log of a million lines."""
    probe(jobs, *SMOKE, "--run-dir", "early", "--steps", 10)
    saved = read_checkpoint(jobs.folder / "early/checkpoints/step_00000010.pt")
    for done in (10, 10**6):
        write_checkpoint(jobs.folder / f"{done}/checkpoints/step_{done:08d}.pt", saved | {"step": done})
        with (jobs.folder / f"{done}/metrics.jsonl").open("w") as log:
            log.writelines(json.dumps({"step": step, "loss": 1 / step}) + "\n" for step in range(1, done + 1))
    seconds: dict[int, list[float]] = {10: [], 10**6: []}
    for done in [*seconds] * 9:
        copy_of_run = shutil.copytree(jobs.folder / str(done), jobs.folder / "resumed")
        seconds[done].append(probe(jobs, *SMOKE, "--run-dir", "resumed", "--steps", done + 1)["seconds"])
        shutil.rmtree(copy_of_run)
    early, late = seconds.values()
    name = "Resume at step 1,000,000, take a step and save (torch imported)"
    return Row(name, duration(late), f"{duration(early)}, at step 10", f"{ratio(late, early):.2f}x the time")


def more_steps(jobs: Jobs) -> Row:
    """Whether memory grows with a run's length."""
    often = ("--eval-every", 100, "--save-every", 100)
    few, many = (probe(jobs, *SMOKE, *often, "--run-dir", f"steps{n}", "--steps", n)["mib"] for n in (500, 5000))
    growth = f"{many / few:.2f}x the memory"
    return Row("Peak memory, 5,000 steps", f"{many:.0f} MiB", f"{few:.0f} MiB, 500 steps", growth)


def run(_device: torch.device) -> Iterator[Row]:
    """This benchmark's rows of the table."""
    with tempfile.TemporaryDirectory() as folder, Jobs(Path(folder)) as jobs:
        yield step_overhead(jobs.folder)
        yield save_stall(jobs.folder)
        yield late_resume(jobs)
        yield more_steps(jobs)
