"""Each paper preset's `--dry-run`, and its parameters and operations from a step on the meta device."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.measure import Row
from common.errors import require
from common.world import World
from tests.in_process import meta_step, run_here
from tests.jobs import ROOT
from tests.samples import write_photos

STREETS = "--builtin-scenes 1 --test-scenes 1 --cache-dir ."
PRESETS = {  # script: its presets, and flags that give it a little data
    "train_ddpm.py": ("cifar10 celeba lsun", "--data-dir photos --cache-dir ."),
    "examples/train_flow.py": ("b16", "--data-dir photos --cache-dir ."),
    "train_holo.py": ("1080p-red 1080p-green 1080p-blue", "--data-dir photos --cache-dir ."),
    "run_inr_compress.py": ("cifar10 kodak", "--data-dir photos"),
    "train_gifs.py": ("shapenet-cars", "--builtin-shapes 1 --n-val 1 --n-test 1 --cache-dir ."),
    "train_gvs.py": ("carla cityscapes vkitti", STREETS),
}
STAGES = {"train_gvs.py": {", stage 1": "--sun-steps 9", ", stage 2": "--sun-steps 0"}}


def without_weights(name: str, *_: Any, **__: Any) -> Any:
    """In place of `load_timm`: the network, with no download."""
    with torch.device("meta"):
        return require("timm").create_model(name).to_empty(device="cpu")


def sizes(script: str, preset: str) -> Iterator[Row]:
    """A row for each of the preset's stages."""
    for stage, flags in STAGES.get(script, {"": ""}).items():
        words = ("--config", preset, "--steps", 10, *PRESETS[script][1].split(), *flags.split())
        no_download = patch("pipelines.gvs.features.load_timm", without_weights)
        with tempfile.TemporaryDirectory() as folder, chdir(folder), no_download:
            write_photos(Path("photos"), 24)  # so that the first step does not end an epoch
            plan = io.StringIO()
            with redirect_stdout(plan), redirect_stderr(io.StringIO()):
                run_here(ROOT / script, World(), *words, "--dry-run")
                assert "10 steps" in plan.getvalue() and not Path("runs").exists()
                step = meta_step(ROOT / script, *words)
        size = f"{sum(map(torch.numel, step.gradients)):,} parameters"
        yield Row(
            f"`{script} --config {preset}`{stage}", size, f"batch {step.batch:,}", f"{step.operations / 1e9:,.0f} GFLOP"
        )


def run(_device: torch.device) -> Iterator[Row]:
    """This benchmark's rows of the table."""
    for script, (presets, _) in PRESETS.items():
        for preset in presets.split():
            yield from sizes(script, preset)
