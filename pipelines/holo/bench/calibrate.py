"""The `calibrate` command: fit a bench and its camera to the frames of the patterns (after Peng et al. 2020)."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from common import Batch, Draw, Run, World
from common.errors import InputError
from data.holo.bench_folder import BenchFolder, read_capture
from models.holo.bench import Band, Bench
from models.holo.camera import Camera, as_amplitude
from models.holo.registration import CELLS, shrunk
from pipelines.holo.bench.calibration import Calibration, Rig
from pipelines.holo.bench.checks import Captures, checked_captures
from pipelines.holo.bench.options import CalibrateConfig, only_folder
from pipelines.holo.bench.report import compare, write_results

HOLD_OUT_EVERY = 8
# The fit starts from a usual panel. An ideal one's pictures are too unlike the frames to steer the camera by.
USUAL_GAIN = 0.93
USUAL_CROSSTALK = 0.13  # the share from half a pixel away, on each side
SHARPENING = 0.35  # the share of the run over which the loss goes from coarse cells to half pixels

# Adam's rates, by the start of a parameter's name. Each is in its parameter's own unit.
RATES = {
    "bench.gain": 0.004,
    "bench.bends": 0.006,
    "bench.crosstalk": 0.002,
    "bench.depth": 0.001,
    "bench.beam": 0.01,
    "bench.aberration": 0.03,
    "bench.unmodulated": 0.004,
    "bench.stray": 0.003,
    "bench.refocus": 0.05,
    "bench.falloff": 0.002,
    "camera.warp": 0.005,
    "camera.blur": 0.01,
    "camera.vignette": 0.002,
    "camera.dark": 0.0003,
    "camera.log_gamma": 0.001,
}
IN_PIXELS = ("bench.refocus", "camera.warp")  # these take longer steps while the cells are larger
FINER_RATE = 0.4  # of each grid of a map, against the coarser one before it


def fit_bench(cfg: CalibrateConfig, world: World) -> None:
    """Fit a bench, or go on fitting it. Then write bench.safetensors and the report into the run's folder."""
    if cfg.shard:
        raise InputError("a bench has too few parameters to --shard: leave that out")
    folder = BenchFolder.read(only_folder(cfg.folder))
    optics = folder.setting.optics
    world.print(f"{folder.setting.channel}: {optics}")
    captures = checked_captures(folder, cfg.skip_unreadable, world)
    clouds = [name for name in captures.files if folder.patterns[name] == "clouds"]
    held_out = clouds[HOLD_OUT_EVERY // 2 :: HOLD_OUT_EVERY]
    training = [name for name in captures.files if name not in held_out]
    cfg = cfg.resolved(len(training), world.size)

    bench = Bench(optics, torch.tensor(folder.setting.phases), USUAL_GAIN * captures.sign, USUAL_CROSSTALK)
    camera = Camera(optics.roi, captures.mapping, captures.black, captures.white)
    rig = Rig(bench, camera).to(world.device)
    band = Band.of(optics, world.device)
    names = [name for name, _ in rig.named_parameters()]
    optimizer = torch.optim.Adam([{"params": [weight]} for weight in rig.parameters()], betas=(0.9, 0.99), eps=1e-12)

    run = Run(cfg, world, {"the checksum of the captures": captures.checksum}, rig=rig, optimizer=optimizer)
    model = run.data_parallel(rig)

    def held_out_pictures(name: str) -> tuple[Tensor, ...]:
        inputs = (tensor.to(world.device) for tensor in pairs([name], folder, captures))
        return tuple(picture[0].cpu() for picture in rig(*inputs, band))

    load = partial(training_batch, names=training, folder=folder, captures=captures)
    for step, micro_batches in run.batches_from(load, len(training)):
        progress = (step - 0.5) / cfg.steps
        cell = cell_size(progress, optics.roi)
        for name, group in zip(names, optimizer.param_groups, strict=True):
            group["lr"] = cfg.lr * learning_rate(name, progress, cell)

        for levels, frames in micro_batches:
            predicted, measured, usable = model(levels, frames, band)
            loss = calibration_loss(predicted, measured, usable, cell)
            run.backward(loss)
            run.log(loss=loss)
        run.step(optimizer)

        if cfg.due(step, cfg.eval_every):
            with torch.no_grad():
                decibels = world.map_items(lambda name: compare(*held_out_pictures(name)), held_out)
            run.log(val_psnr=sum(decibels) / len(decibels))
        run.save_if_due()

    if not cfg.dry_run:
        calibration = Calibration(folder.setting, rig.requires_grad_(False), captures.frame_size)
        write_results(calibration, folder, captures, held_out, held_out_pictures, cfg, world)


def pairs(names: list[str], folder: BenchFolder, captures: Captures) -> Batch:
    """These patterns' levels (B, *slm), and their frames (B, H, W). They are read when needed, as all may not fit."""
    levels = torch.stack([folder.levels(name) for name in names])
    frames = torch.stack([read_capture(captures.files[name], folder.setting.channel) for name in names])
    return levels, frames


def training_batch(draw: Draw, names: list[str], folder: BenchFolder, captures: Captures) -> Batch:
    """This rank's `pairs` for one step."""
    return pairs([names[item] for item in draw.items.tolist()], folder, captures)


def cell_size(progress: float, roi: tuple[int, ...]) -> float:
    """In half pixels. Speckle that is a pixel off gives no gradient, so the loss first sees only broad shapes."""
    coarsest = max(2 * min(roi) / CELLS, 1)
    return coarsest ** max(1 - progress / SHARPENING, 0)


def calibration_loss(predicted: Tensor, measured: Tensor, usable: Tensor, cell: float) -> Tensor:
    """Nearly the mean absolute difference of the amplitudes, which a hot pixel cannot dominate. All are (B, H, W)."""
    predicted = predicted * usable
    measured = measured * usable
    if cell > 1:
        size = tuple(round(side / cell) for side in measured.shape[1:])
        predicted = shrunk(predicted, size)
        measured = shrunk(measured, size)
    return F.smooth_l1_loss(as_amplitude(predicted), as_amplitude(measured), beta=0.01)


def learning_rate(name: str, progress: float, cell: float) -> float:
    """A short warm-up, a plateau, and a decay to 0 once the loss sees every pixel."""
    part, _, grid = name.partition(".grids.")
    rate = RATES[part] * FINER_RATE ** int(grid or 0)
    if part in IN_PIXELS:
        rate *= cell
    decay = min((1 - progress) / (1 - SHARPENING - 0.1), 1)
    return rate * min(progress / 0.02, 1) * math.sin(math.pi / 2 * decay) ** 2
