"""Holograms on faulty displays: the default with no camera, calibration, the live loop, and a calibration step's cost.

Every score of a bench is of the simulator's true picture, not of our model's prediction.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import torch

from benchmarks.holo_network import FULL_HD, photos
from benchmarks.measure import Row, duration, interleaved, ratio
from data.holo.photos import find_photos
from data.images import open_rgb
from models.holo.bench import Band, Bench
from models.holo.camera import DEGREE, Camera
from models.holo.optics import Optics
from models.holo.scores import score
from pipelines import holo
from pipelines.holo.bench.calibrate import calibration_loss
from pipelines.holo.bench.calibration import Rig
from tests.jobs import ROOT, Jobs, outside_path

SCRIPT = ROOT / "train_holo.py"
DISPLAY: dict[str, Any] = {"slm": (192, 256), "pitch": 8, "wavelength": 532}
FLAGS = ("--slm", 192, 256, "--pitch", 8, "--wavelength", 532)
SEEDS = (11, 12, 13, 14, 15)  # nothing was tuned on these benches
DUST = (12, 36)  # specks


def kodak() -> list[Path]:
    """Eight photos, or scikit-image's where there is no outside data."""
    folder = outside_path("kodak")
    return sorted(folder.glob("*.png")) if folder else find_photos(None)["val"]


def default_rows(device: torch.device) -> Iterator[Row]:
    """The default method beside the others, on an ideal panel and on an ordinary one."""
    small = {"slm": (270, 480), "pitch": 8, "wavelength": 532, "distance": 7.5}
    cases: list[tuple[str, dict[str, Any], list[Path], Any]] = [
        ("1080p", {"slm": FULL_HD}, photos(), "crop"),
        ("270 x 480", small, kodak(), "cover"),
    ]
    for title, display, files, fit in cases:
        model = holo.load(device=device, **display)
        methods: dict[Any, int | None] = {"robust": None, "net": None, "double-phase": None}
        methods["sgd"] = 24 if title == "1080p" else 72  # as many as robust takes
        results: dict[str, list[holo.Result]] = {method: [] for method in methods}
        for file in files:
            for method, steps in methods.items():
                results[method].append(model.generate(open_rgb(file), method, fit=fit, iterations=steps))
        for method, made in results.items():
            ideal, ordinary = (fmean(one.scores[name] for one in made) for name in ("psnr_amp", "psnr_ordinary"))
            worst = min(one.scores["psnr_ordinary"] for one in made)
            seconds = f"{median(one.seconds for one in made):.2f} s"
            yield Row(
                f"{method}, {title}",
                f"ordinary {ordinary:.1f} dB (worst {worst:.1f})",
                f"ideal {ideal:.1f} dB",
                seconds,
            )


def true_psnr(bench: holo.SimulatedBench, model: holo.Pipeline, photo: Any, **flags: Any) -> float:
    """Of the picture that the model's hologram really makes there."""
    greys = model.generate(photo, **flags).phase[0].numpy()
    amplitude = torch.from_numpy(bench.picture(greys)).sqrt().float()
    return score(amplitude[None], model.target(photo).cpu())["psnr_amp"]


def mapping_errors(bench: holo.SimulatedBench, camera: Camera) -> np.ndarray:
    """For each pixel of the ROI: how far from it the camera really looks, in pixels of the SLM."""
    found = bench.roi_places(camera.places(camera.roi).cpu().numpy())
    return np.hypot(*(found - (np.indices(camera.roi) + 0.5)))


def calibrated(device: torch.device, **faults: Any) -> tuple[holo.SimulatedBench, holo.Pipeline, str]:
    """A simulated bench, the display that the three commands make of it, and how that went, in words."""
    with tempfile.TemporaryDirectory() as folder, Jobs(Path(folder)) as jobs:
        jobs.start(SCRIPT, "patterns", *FLAGS).succeeds()
        jobs.start(SCRIPT, "simulate", "bench", *(f"--{name}={value}" for name, value in faults.items())).succeeds()
        start = time.perf_counter()
        jobs.start(SCRIPT, "calibrate", "bench", "--device", device.type).succeeds(3600)
        minutes = (time.perf_counter() - start) / 60
        model = holo.load(device=device, bench=jobs.folder / "runs/bench")
        predicted = json.loads((jobs.folder / "runs/bench/eval.json").read_text())["scores"]["calibrated"]
    calibration = model.colours[0].calibration
    assert calibration is not None
    bench = holo.SimulatedBench(model.stated_optics, **faults)
    errors = mapping_errors(bench, calibration.rig.camera)
    mapping = f"mapping {errors.mean():.3f} px (at most {errors.max():.2f})"
    return bench, model, f"{minutes:.1f} min, {mapping}, captures {predicted:.1f} dB"


def calibration_rows(device: torch.device) -> Iterator[Row]:
    """Two benches with dust that the model cannot express, five others, and one with no faults."""
    plain = holo.load(device=device, **DISPLAY)
    pictures = [open_rgb(file) for file in kodak()]

    def mean(bench: holo.SimulatedBench, model: holo.Pipeline, **flags: Any) -> float:
        return fmean(true_psnr(bench, model, picture, **flags) for picture in pictures)

    for dust in DUST:
        bench, model, how = calibrated(device, seed=SEEDS[0], dust=dust)
        live = mean(bench, model, capture=bench.capture)
        yield Row(
            f"The live loop, {dust} specks of dust", f"{live:.1f} dB", f"{mean(bench, model):.1f} dB without", how
        )

    cases: list[dict[str, Any]] = [*({"seed": seed} for seed in SEEDS), {"seed": SEEDS[0], "faults": 0}]
    for faults in cases:
        bench, model, how = calibrated(device, **faults)
        before = f"{mean(bench, plain):.1f} dB uncalibrated, {mean(bench, plain, method='sgd'):.1f} by sgd"
        yield Row(f"Bench {faults}", f"{mean(bench, model):.1f} dB", before, how)


def calibration_step(slm: tuple[int, int], device: torch.device) -> Any:
    """A function that takes a step on one pattern, whose frame has two pixels to one of the SLM."""
    optics = Optics(slm=slm, roi=(slm[0] * 22 // 27, slm[1] * 5 // 6))
    optics = replace(optics, distance=1.17 * optics.matched_distance)
    mapping = torch.zeros(2, DEGREE + 1, DEGREE + 1)
    mapping[:, 0, 0] = torch.tensor(slm)
    mapping[0, 1, 0], mapping[1, 0, 1] = optics.roi
    rig = Rig(Bench(optics, torch.linspace(-3, 3, 256)), Camera(optics.roi, mapping, black=0, white=1)).to(device)
    optimizer = torch.optim.Adam(rig.parameters(), 1e-4)
    band = Band.of(optics, device)
    levels = torch.randint(256, (1, *slm), device=device)
    frames = torch.rand(1, 2 * slm[0], 2 * slm[1], device=device)

    def step() -> None:
        predicted, measured, usable = rig(levels, frames, band)
        calibration_loss(predicted, measured, usable, cell=1).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def step_rows(device: torch.device) -> Iterator[Row]:
    """Time against size, and the peak memory of a step at 1080p in a process of its own."""
    sizes = {"270 x 480": (270, 480), "540 x 960": (540, 960), "1080 x 1920": FULL_HD}
    seconds = interleaved({name: calibration_step(slm, device) for name, slm in sizes.items()}, 3, device)
    for smaller, larger in pairwise(sizes):
        times = f"{ratio(seconds[larger], seconds[smaller]):.1f}x the time for 4x the pixels"
        yield Row(f"A calibration step, {larger}", duration(seconds[larger]), duration(seconds[smaller]), times)

    program = (
        "import resource, torch; from benchmarks.holo_bench import calibration_step;"
        f" step = calibration_step({FULL_HD}, torch.device('cpu')); step(); step();"
        " print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    )
    kibibytes = int(subprocess.check_output([sys.executable, "-c", program], cwd=ROOT))
    yield Row("Its peak memory at 1080 x 1920, on the CPU", f"{kibibytes * 1024 / 1e9:.1f} GB", "", "")


def run(device: torch.device) -> Iterator[Row]:
    """This benchmark's rows of the table."""
    yield from default_rows(device)
    yield from step_rows(device)
    yield from calibration_rows(device)
