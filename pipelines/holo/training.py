"""What train_holo.py needs round its loop: its photos, optics and first weights, its previews, and FlexMU's schedule.

`cfg` is the script's `Config` throughout.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.checkpoint_file import run_checkpoints, run_of
from common.config import RunConfig, convert
from common.errors import InputError
from common.runtime.config_file import read_config_file
from common.seeding import generator
from common.world import World
from data.holo.phase_files import Encoding
from data.holo.photos import Photos, amplitude_of, load_photos
from data.images import write_image
from models.holo.bounded import WIDEST
from models.holo.displays import random_display
from models.holo.generators import Activation, Architecture
from models.holo.on_bench import BenchPropagator
from models.holo.optics import centred
from models.holo.propagator import Propagator
from models.holo.scores import fitted_scale, to_srgb
from pipelines.holo.apply import display
from pipelines.holo.bench.calibration import calibrations_of
from pipelines.holo.model import BENCH_KEY, load_model, model_metadata
from pipelines.loading import Config, Parts, starting_point


@dataclass(frozen=True)
class Setup:
    """What a run starts from."""

    photos: Photos
    net: nn.Module  # on this rank's device
    propagator: Propagator  # simulates the light of the display that the flags describe; it has no weights
    made_up_displays: list[Propagator]  # with --displays
    metadata: dict[str, Any]  # for `Run`
    best_by: str | None  # the logged score that chooses best.pt

    def propagator_at(self, step: int) -> Propagator:
        """What this step trains on: `propagator`, or with --displays each of those in turn."""
        displays = self.made_up_displays or [self.propagator]
        return displays[step % len(displays)]


def set_up(cfg: Config, world: World, parts: Parts) -> tuple[Config, Setup]:
    """Load the photos and build the network, new or from --checkpoint. The config comes back with no blanks."""
    flags: Any = cfg
    bench = getattr(cfg, "bench", None)  # a copy of the script may not have that flag
    calibrations = calibrations_of(flags, [bench] if bench else [], world.device)
    channel = flags.channel or "".join(calibrations) or "g"
    calibration = calibrations.get(channel)
    if calibration and flags.displays:
        raise InputError("a network learns either one --bench or many --displays: give one of the two")
    if channel == "rgb":
        raise InputError("a network learns one wavelength: train --channel r, g and b, and give generate all three")
    if flags.data_dir is None and not flags.builtin_data:
        raise InputError("there is no data: give --data-dir (or try --config demo)")
    if flags.distance is None and not calibration:
        flags = replace(flags, distance=_distance_so_far(cfg))
    stated = calibration.setting.optics if calibration else None
    optics = flags.optics(channel, stated, speak=world.is_main)  # rank 0 warns of a distance that does not suit the SLM

    pretrained = None
    if flags.checkpoint:
        pretrained = load_model(starting_point(cfg, flags.checkpoint), parts=parts).net
        arch = pretrained.arch
    else:
        arch = Architecture.default(flags.model, optics.slm, flags.width, flags.depth)
    if flags.act_init:
        arch = replace(arch, act_init=Activation(flags.act_init, flags.act_init_alpha, flags.act_init_beta))
    if flags.act_last:
        arch = replace(arch, act_last=Activation(flags.act_last, flags.act_last_alpha, flags.act_last_beta))
    photos = load_photos(cfg, channel, optics.roi)
    world.print(f"{photos}\n{optics}\nnetwork: {arch.model}")

    # What was really used goes into config.yaml, and a resume is checked against it.
    cfg = replace(cfg, **arch.settings(), **flags.optics_settings(channel, optics))
    cfg = in_steps(cfg, len(photos), world.size)

    net: Any = parts.build_network(arch, cfg)
    if pretrained is not None:
        net.load_state_dict(pretrained.state_dict())
    net.to(world.device, memory_format=torch.channels_last)

    # Each has the ROI of `optics`, and a random size, wavelength, pitch, distance and filter.
    rngs = [generator(cfg.seed, "display", index) for index in range(flags.displays)]
    made_up = [Propagator(random_display(optics.roi, rng), world.device) for rng in rngs]

    metadata = photos.metadata | model_metadata(arch, optics)
    best_by = "val_loss" if photos.has_validation else None
    if calibration:
        metadata[BENCH_KEY] = calibration.digest
    propagator = calibration.propagator() if calibration else Propagator(optics, world.device)
    return cfg, Setup(photos, net, propagator, made_up, metadata, best_by)


def _distance_so_far(cfg: RunConfig) -> float | None:
    """A resumed run, and a branch, keep the distance that was chosen when they began."""
    for run in (cfg.run_dir, cfg.branch_from and (run_of(cfg.branch_from) or cfg.branch_from)):
        if run and run_checkpoints(run):
            with suppress(InputError):  # the checkpoint's own settings then say whether the distance fits
                return convert(read_config_file(run / "config.yaml").get("distance"), float | None, "distance")
    return None


def in_steps(cfg: Any, items: int, ranks: int) -> Any:
    """`cfg.resolved`, with --nominal-batch, --eval-epochs and --keep-epochs too turned into the shared settings."""
    batch = cfg.batch_per_rank * ranks if cfg.batch_per_rank else cfg.global_batch
    accumulated = round((cfg.nominal_batch or 0) / batch)
    if accumulated > 1:
        micro_batch = cfg.micro_batch or math.ceil(batch / ranks)
        cfg = replace(cfg, global_batch=batch * accumulated, batch_per_rank=None, micro_batch=micro_batch)
    cfg = replace(cfg, nominal_batch=None).resolved(items, ranks)

    epoch = math.ceil(items / cfg.global_batch)
    if cfg.eval_epochs:
        cfg = replace(cfg, eval_every=cfg.eval_epochs * epoch, eval_epochs=None)
    if cfg.keep_epochs > 0:
        cfg = replace(cfg, save_every=cfg.keep_epochs * epoch, keep=10**6, keep_epochs=0)
    return cfg


def write_preview(path: Path, pixels: Tensor, phase: Tensor, propagator: Propagator) -> None:
    """Side by side: a uint8 photo (*roi), the 8-bit file of its phase (*slm), and what that file shows."""
    target = amplitude_of(pixels)
    if isinstance(propagator, BenchPropagator):
        amplitude = propagator.amplitude(phase)
        grey = Encoding().encode(phase.clamp(-WIDEST, WIDEST))
    else:
        hologram, amplitude = display(phase, target, propagator, Encoding())
        grey = hologram.grey
    pictures = torch.stack([pixels / 255, to_srgb(fitted_scale(amplitude, target) * amplitude)])
    photo, seen = centred(pictures, propagator.slm).cpu()
    write_image(path, torch.cat([photo, grey / 255, seen], dim=1)[None])


class Plateau:
    """Takes 0.8 of the learning rate after `patience` epochs without a better loss. `epoch` is a number of steps.

    It judges an epoch by its mean loss over all ranks, so that they decide alike.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, patience: int, epoch: int, world: World) -> None:
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=patience)
        self.epoch = epoch
        self.world = world
        self.on_device: list[Tensor] = []  # this rank's newest losses; fetching each would wait for the GPU
        self.losses: list[float] = []  # of this epoch so far

    def step(self, step: int, loss: Tensor) -> None:
        """Call after each optimiser step, on all ranks."""
        self.on_device.append(loss)
        if step % self.epoch == 0:
            self._fetch()
            self.plateau.step(sum(self.losses) / len(self.losses) if self.losses else math.inf)
            self.losses = []

    def _fetch(self) -> None:
        if not self.on_device:
            return
        by_rank = self.world.gather(torch.stack(self.on_device).tolist())
        self.on_device = []
        for one_step in zip(*by_rank, strict=True):
            mean = sum(one_step) / len(one_step)
            if math.isfinite(mean):
                self.losses.append(mean)

    def state_dict(self) -> dict[str, Any]:
        """All ranks must call it. The learning rate itself is in the optimiser's state."""
        self._fetch()
        return {"losses": self.losses, "best": self.plateau.best, "bad_epochs": self.plateau.num_bad_epochs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint."""
        self.losses = state["losses"]
        self.plateau.best = state["best"]
        self.plateau.num_bad_epochs = state["bad_epochs"]
