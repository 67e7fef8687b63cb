"""The shipped hologram network at 1080p beside the iterative methods, and what depth, levels and frames gain.

It also draws runs/bench/holo_time.png.
"""

import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.measure import Row, clock, probe
from data.depth_maps import nearness_of, read_map
from data.holo.levels import Levels
from data.holo.phase_files import Encoding, read_records
from data.holo.photos import Fit, find_photos
from data.images import open_rgb
from models.holo.classical import double_phase, gerchberg_saxton, phase_gradient, sgd
from models.holo.propagator import Propagator
from models.holo.scores import score
from models.holo.unrolled import Unrolled
from pipelines import holo
from pipelines.holo.apply import display
from pipelines.holo.methods import SETTLING
from pipelines.holo.scene import PLANES, Scene, planes_on_roi
from pipelines.report import new_figure, write_figure
from tests.jobs import ROOT, Jobs, outside_path

DISPLAYS: list[dict[str, Any]] = [
    {"pitch": 6.4, "channel": "g", "distance": 20},
    {"pitch": 8, "channel": "r", "distance": 30},
    {"pitch": 3.74, "channel": "b", "distance": 8},
    {"pitch": 6.4, "channel": "g", "distance": 10, "aperture": 0.7},
]
FULL_HD = (1080, 1920)
# The steps of each iterative method, on the first display and on the others.
CURVES = {"SGD": (3, 6, 10, 30), "Adam": (3, 6, 10, 30), "GS": (3, 6, 30)}
POINTS = {"SGD": (6,), "Adam": (6, 30)}
# The mirror heights of Texas Instruments' 4-bit panel, in per cent, as Choi et al. 2022 give them.
MEMS_HEIGHTS = (0, 1.07, 2.19, 4.5, 5.98, 7.75, 12.06, 18.5, 36.55, 39.55, 45.1, 52.44, 63.93, 71.16, 85.02, 100)
MEMS_LEVELS = tuple(2 * math.pi * 15 / 16 * height / 100 - math.pi for height in MEMS_HEIGHTS)


class Point(NamedTuple):
    """A method's result, over the photos."""

    psnr: float
    brightness: float
    seconds: float

    def __str__(self) -> str:
        return f"{self.psnr:.2f} dB, brightness {self.brightness:.2f}, {self.seconds:.2f} s"


def photos() -> list[Path]:
    """Six at 1080p, or scikit-image's small ones where there is no outside data."""
    folder = outside_path("photos")
    return sorted((folder / "test_1080p").iterdir()) if folder else find_photos(None)["val"]


def adam(target: Tensor, propagator: Propagator, phase: Tensor, steps: int) -> Tensor:
    """Adam, as the field uses it, at the rate and momentum that are best for some tens of steps."""
    phase = phase.clone()
    optimizer = torch.optim.Adam([phase], lr=0.1, betas=(0.7, 0.999), eps=1e-12, fused=True)
    for _ in range(steps):
        phase.grad = phase_gradient(phase, target, propagator)[0]
        optimizer.step()
    return phase


@torch.no_grad()
def race(model: holo.Pipeline, steps: Mapping[str, tuple[int, ...]]) -> dict[tuple[str, int], Point]:
    """Each method by its name and steps. They take turns on each photo, and are scored from their 8-bit files."""
    propagator = model.colours[0].propagator
    device = model.world.device
    assert model.model is not None
    nets = {"network": model.model.net, "untrained": Unrolled(model.model.net.arch).to(device)}
    refiners: dict[str, Any] = {"SGD": sgd, "Adam": adam, "GS": gerchberg_saxton}

    def iterate(name: str, count: int, target: Tensor) -> Tensor:
        return refiners[name](target, propagator, double_phase(target, propagator), count)

    def infer(name: str, target: Tensor) -> Tensor:
        return nets[name](target[None, None], propagator)[0, 0]

    ways: dict[tuple[str, int], Callable[[Tensor], Tensor]] = {(name, 0): partial(infer, name) for name in nets}
    ways["double phase", 0] = partial(double_phase, propagator=propagator)
    ways |= {(name, count): partial(iterate, name, count) for name, counts in steps.items() for count in counts}

    infer("network", torch.ones(propagator.roi, device=device))  # a warm-up
    results = defaultdict(list)
    for file in photos():
        target = model.target(open_rgb(file), "crop")
        for key, way in ways.items():
            start = clock(device)
            phase = way(target[0])
            seconds = clock(device) - start
            scores = score(display(phase, target[0], propagator, Encoding())[1][None], target)
            results[key].append((scores["psnr_amp"], scores["brightness"], seconds))
    columns = {key: list(zip(*rows, strict=True)) for key, rows in results.items()}
    return {key: Point(fmean(db), fmean(bright), median(seconds)) for key, (db, bright, seconds) in columns.items()}


def plot(points: Mapping[tuple[str, int], Point], title: str, path: Path) -> None:
    """dB against time, with each point's steps beside it."""
    figure = new_figure(7, 4)
    axes = figure.subplots()
    for method in dict.fromkeys(name for name, _ in points):
        curve = {steps: point for (name, steps), point in points.items() if name == method}
        times = [point.seconds for point in curve.values()]
        axes.plot(times, [point.psnr for point in curve.values()], "o-" if len(curve) > 1 else "D", label=method)
        for steps, point in curve.items():
            axes.annotate(steps or "", (point.seconds, point.psnr), (4, -10), textcoords="offset points", size=8)
    axes.set(xscale="log", xlabel="seconds", ylabel="amplitude PSNR, dB", title=title)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "25" else "")
    axes.grid(alpha=0.3)
    axes.legend()
    write_figure(path, figure)


def display_rows(device: torch.device) -> Iterator[Row]:
    """The network beside each other method, on each display."""
    for settings in DISPLAYS:
        model = holo.load(device=device, slm=FULL_HD, **settings)
        title = f"{model.optics.pitch[0]} um, {model.optics.wavelength:g} nm, {model.optics.distance:g} cm"
        title += ", filtered" if model.optics.aperture else ""
        points = race(model, CURVES if settings is DISPLAYS[0] else POINTS)
        if settings is DISPLAYS[0]:
            plot(points, f"1080 x 1920, {title}", ROOT / "runs/bench/holo_time.png")
        ours = points.pop(("network", 0))
        for (name, steps), theirs in points.items():
            ratio = f"{ours.psnr - theirs.psnr:+.2f} dB in {ours.seconds / theirs.seconds:.2f}x the time"
            yield Row(f"The network, {title}", str(ours), f"{theirs}, {name} {steps or ''}", ratio)


def _gain(name: str, ours: float, theirs: float, baseline: str) -> Row:
    return Row(name, f"{ours:.1f} dB", f"{theirs:.1f} dB, {baseline}", f"{ours - theirs:+.1f} dB")


def panel_rows(device: torch.device) -> Iterator[Row]:
    """Few levels and several frames, on the photos' middles: eight frames at 1080p would take long."""

    def mean_psnr(method: Any, levels: int, **settings: Any) -> float:
        model = holo.load(device=device, slm=(270, 480), distance=5, levels=levels, **settings)
        if levels == len(MEMS_LEVELS):
            model.colours[0] = replace(model.colours[0], levels=Levels(MEMS_LEVELS, are_codes=True))
        return fmean(model.generate(open_rgb(file), method, fit="crop").scores["psnr_amp"] for file in photos())

    for method in ("net", "sgd"):
        yield _gain(f"16 uneven levels, {method}", mean_psnr(method, 16), mean_psnr(method, 16, settle=0), "rounded")
        one = mean_psnr(method, 4)
        yield _gain(f"4 even levels, {method}", one, mean_psnr(method, 4, settle=0), "rounded")
        yield _gain(f"4 even levels in 8 frames, {method}", mean_psnr(method, 4, frames=8), one, "one frame")


def in_depth(folder: Path, device: torch.device) -> tuple[float, float]:
    """A Middlebury scene's PSNR in focus, and that of a flat hologram with as many steps, on its best plane."""
    photo = open_rgb(folder / "im0.png")
    disparity = read_map(folder / "disp0GT.pfm")
    model = holo.load(device=device, slm=FULL_HD, ideal=True)
    deep = model.generate(photo, depth=disparity, depth_kind="disparity").scores["psnr_amp"]

    planes = planes_on_roi(nearness_of(disparity, "disparity", folder), PLANES, photo, Fit(model.optics.roi))
    layers = Scene(planes.to(device), PLANES, None).layers(model.optics)
    target = model.target(photo)
    flat = []
    for _, plane in layers.layers:
        assert model.model is not None
        with torch.no_grad():
            phase = sgd(target[0], plane, model.model.net(target[None], plane)[0, 0], SETTLING["net"])
        flat.append(score(display(phase, target[0], layers, Encoding())[1][None], target)["psnr_amp"])
    return deep, max(flat)


def whole_command(flags: str, device: torch.device) -> Row:
    """One photo, in a process of its own."""
    with tempfile.TemporaryDirectory() as folder, Jobs(Path(folder)) as jobs:
        seen = probe(jobs, "train_holo.py", "generate", photos()[0], *flags.split(), "--device", device.type)
        record, *_ = read_records(jobs.folder / "holograms").values()
    measured = f"{record['scores']['psnr_amp']:.1f} dB, {seen['seconds']:.1f} s, {seen['mib']:,.0f} MiB"
    return Row(f"The whole generate {flags}", measured, "", "")


def run(device: torch.device) -> Iterator[Row]:
    """This benchmark's rows of the table."""
    yield from display_rows(device)
    yield whole_command("--ideal --slm 1080 1920 --pitch 8 --distance 30 --channel rgb", device)
    yield whole_command("--ideal --slm 2160 3840 --pitch 3.74 --distance 14", device)
    yield from panel_rows(device)
    scenes = outside_path("rgbd")
    for folder in sorted(scenes.glob("*/")) if scenes else ():
        deep, flat = in_depth(folder, device)
        yield _gain(f"{folder.name} on {PLANES} planes", deep, flat, "flat")
