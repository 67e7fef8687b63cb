"""Diffusion at a paper's size: caching 100,000 images from a zip, and scoring 50,000 samples against 50,000."""

import io
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from benchmarks.measure import Row, interleaved, speed_up
from common.world import World
from data.image_sets.dataset import DataSpec
from pipelines.ddpm.features import FeatureNet
from pipelines.ddpm.scoring import Scorer
from tests.jobs import ROOT

ZIPPED_IMAGES = 100_000
SCORED_IMAGES = 50_000


def write_edm2_zip(path: Path, count: int) -> None:
    """Of 32 x 32 noise, in uncompressed PNGs as that paper's tool writes them."""
    rng = np.random.default_rng(0)
    names = [f"{index // 1000:05d}/img{index:08d}.png" for index in range(count)]
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            file = io.BytesIO()
            Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(file, "PNG", compress_level=0)
            archive.writestr(name, file.getvalue())
        archive.writestr("dataset.json", json.dumps({"labels": [[name, i % 10] for i, name in enumerate(names)]}))


def cache_from_nothing(data: Path, cache: Path) -> None:
    """Index and decode it all."""
    DataSpec(data, cache_dir=cache).load(32)
    shutil.rmtree(cache)


def score(folder: Path) -> None:
    """Print the seconds and the peak bytes of all scores. A random matrix stands in for Inception, at its widths."""
    torch.manual_seed(0)
    np.save(folder / "real.npy", torch.randint(256, (SCORED_IMAGES, 8, 8, 3), dtype=torch.uint8).numpy())
    real = DataSpec(folder / "real.npy", val_images=0, cache_dir=folder).load(8)
    to_features = partial(F.linear, weight=torch.randn(2048, 192))
    to_logits = partial(F.linear, weight=torch.randn(1008, 2048) / 45)
    cpu = torch.device("cpu")
    net = FeatureNet("matrix", lambda images: to_features(images.flatten(1) / 255), cpu, "matrix", None, to_logits)

    start = time.perf_counter()
    scorer = Scorer(net, real, real.train, "train", None, folder, 64, World())
    scored = scorer.score(lambda indices: torch.randint(256, (len(indices), 3, 8, 8), dtype=torch.uint8), SCORED_IMAGES)
    assert {"frechet", "kid", "precision", "recall", "inception_score"} <= scored.scores.keys()
    print(time.perf_counter() - start, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def run(device: torch.device) -> Iterator[Row]:
    """This benchmark's rows of the table."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = [sys.executable, "-m", "benchmarks.ddpm_size", name]  # a new process, for its peak memory
        seconds, peak = map(float, subprocess.check_output(command, cwd=ROOT).split()[-2:])
        measured = f"{peak / 1e9:.2f} GB, {seconds:.0f} s"
        yield Row(f"All scores of {SCORED_IMAGES:,} samples against as many, on 2,048 features", measured, "", "")

        write_edm2_zip(folder / "data.zip", ZIPPED_IMAGES)
        shutil.unpack_archive(folder / "data.zip", folder / "data")
        sources = {"zip": folder / "data.zip", "the same folder": folder / "data"}
        variants = {label: partial(cache_from_nothing, path, folder / "cache") for label, path in sources.items()}
        yield speed_up(
            f"Indexing and caching a zip of {ZIPPED_IMAGES:,} images", interleaved(variants, 2, device), *sources
        )


if __name__ == "__main__":
    score(Path(sys.argv[1]))
