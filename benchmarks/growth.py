"""Time and peak memory of whole commands, with ten times the data. Always on the CPU."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.inr import SHALLOW, untrained
from benchmarks.latent import trained_prior
from benchmarks.measure import Row, probe
from data.images import open_rgb
from data.made_up.builtin import scikit_image_files
from models.inr.linear import LinearModel
from pipelines.inr.model import PriorFile
from tests.jobs import Jobs
from tests.samples import write_meshes

Command = Callable[[Path, int], list[Any]]  # writes so much data into a folder, and gives the words that use it


def images(folder: Path, count: int) -> list[Any]:
    """DDPM on so many random images."""
    np.save(folder / "images.npy", np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8))
    flags = "--config smoke --data-dir images.npy --cache-dir . --image-size 32 --attention-at 16 --steps 100"
    return ["train_ddpm.py", *flags.split()]


def meshes(folder: Path, count: int) -> list[Any]:
    """GIFS on so many meshes, prepared in one process so that its memory is all there is."""
    write_meshes(folder / "meshes", count)
    return ["train_gifs.py", "--config", "grid-smoke", "--data-dir", "meshes", "--pairs", 20_000, "--num-cpus", 1]


def scenes(_folder: Path, count: int) -> list[Any]:
    """GVS on so many made-up scenes."""
    flags = f"--config smoke --builtin-scenes {count} --height 48 --width 48 --cache-dir ."
    return ["train_gvs.py", *flags.split()]


def photo(folder: Path, pixels: int) -> Path:
    """Write a square photo of about so many pixels."""
    side = 32 * round(pixels**0.5 / 32)
    (source,) = scikit_image_files(["coffee.png"])
    open_rgb(source).resize((side, side), Image.Resampling.BICUBIC).save(folder / "a.bmp")
    return folder / "a.bmp"


def hologram(folder: Path, pixels: int) -> list[Any]:
    """SGD on an SLM of so many pixels."""
    side = round(pixels**0.5)
    flags = f"--method sgd --iterations 20 --slm {side} {side} --distance {side / 64}"
    return ["train_holo.py", "generate", photo(folder, 2**18), *flags.split()]


def combiner(folder: Path, pixels: int) -> list[Any]:
    """COMBINER on a photo of so many pixels, in few steps: their number costs no memory."""
    prior = folder / "prior.safetensors"
    PriorFile(untrained(SHALLOW, (32, 32), 32), LinearModel((32, 32))).write(prior)
    flags = ("--checkpoint", prior, "--fit-steps", 5, "--refine-steps", 0)
    return ["run_inr_compress.py", "encode", photo(folder, pixels), *flags]


def latent(folder: Path, pixels: int) -> list[Any]:
    """The latent codec on a photo of so many pixels."""
    flags = ("--checkpoint", trained_prior(), "--bpp", 0.1, "--side-steps", 3, "--fit-steps", 1, "--beam", 32)
    return ["run_inr_compress.py", "encode", photo(folder, pixels), *flags, "--output", "."]


CASES: dict[str, tuple[Command, int]] = {
    "DDPM: caching {:,} images of 32 x 32, and 100 steps": (images, 30_000),
    "GIFS: preparing {:,} meshes, and 20 steps": (meshes, 20),
    "GVS: making {:,} scenes, and 20 steps": (scenes, 40),
    "Holograms: 20 steps of SGD on {:,} pixels": (hologram, 400_000),
    "COMBINER: encoding {:,} pixels": (combiner, 10**6),
    "Latent codec: encoding {:,} pixels": (latent, 900_000),
}


def measured(command: Command, amount: int) -> dict[str, float]:
    """The time and peak memory of a command, with so much data."""
    with tempfile.TemporaryDirectory() as folder, Jobs(Path(folder)) as jobs:
        return probe(jobs, *command(jobs.folder, amount), "--device", "cpu")


def run(_device: torch.device) -> Iterator[Row]:
    """This benchmark's rows of the table."""
    for name, (command, amount) in CASES.items():
        small = measured(command, amount)
        large = measured(command, 10 * amount)
        ten, one = ("{seconds:.1f} s, {mib:,.0f} MiB".format(**seen) for seen in (large, small))
        growth = f"{large['seconds'] / small['seconds']:.1f}x the time, {large['mib'] / small['mib']:.2f}x the memory"
        yield Row(name.format(10 * amount), ten, f"{one}, a tenth", growth)
