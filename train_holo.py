"""Neural holography (Peng et al. 2020): train a network that turns a photo into a hologram.

    python train_holo.py generate photo.jpg --slm 1080 1920 --pitch 8 --distance 30 --channel rgb   # needs no training
    python train_holo.py generate photo.jpg --depth depth.png --planes 5 --levels 16
    python train_holo.py --config demo                          # minutes on a CPU; the same command resumes
    python train_holo.py --config 1080p-green --data-dir DIV2K  # a rank per GPU; also under torchrun and srun
    python train_holo.py generate photo.jpg --checkpoint runs/demo/holo
    python train_holo.py reconstruct holograms --focus 19 20 21
    python train_holo.py evaluate --checkpoint runs/demo/holo
    python train_holo.py export --checkpoint runs/demo/holo

A spatial light modulator (SLM) delays laser light by a phase at each pixel. Some centimetres on, the light should form
the photo in a region of interest (ROI). The network proposes the phase, a simulation carries the light to the ROI, and
the loss compares it with the photo. So training needs photos, but no holograms. Light is a complex field, amplitude *
exp(i phase). The recipe and the old flags are those of FlexMU (github.com/VML-lambda/FlexMU).
The manual is docs/holo.md.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from common.config import option
from common.errors import InputError
from common.launch import run_command
from common.loader import Batch, Draw
from common.run import Run
from common.seeding import generator, rand
from common.world import World
from data.holo.photos import Photos, amplitude_of, load_photos
from models.holo.displays import random_display
from models.holo.generators import Activation, Architecture, Generator
from models.holo.optics import Optics, centred
from models.holo.propagator import Propagator, unit_field
from models.holo.scores import fitted_scale, score
from models.holo.unrolled import Unrolled
from pipelines.holo.apply import write_preview
from pipelines.holo.checkpoint import Parts, load_model, model_metadata
from pipelines.holo.display import Display
from pipelines.holo.evaluate import write_scores
from pipelines.holo.export import write_export
from pipelines.holo.generate import write_holograms
from pipelines.holo.options import FITTING, EvaluateConfig, ExportConfig, Fitting, GenerateConfig, ReconstructConfig
from pipelines.holo.original import OLD_FLAGS, FlexMUConfig
from pipelines.holo.plateau import Plateau
from pipelines.holo.reconstruct import write_reconstructions
from pipelines.loading import starting_point

# ----------------------------------------------------------------------------------------------------------------------
# Settings
#
# Each field is a flag: option(default, help). A resumed run may change only those with free=True. Giving a flag clears
# the one that its `unsets` names. `RunConfig` (common/config.py) adds --steps, --global-batch and the like.

# How a network's output x becomes radians. "tanh" is the field's name for a hard clip to [-pi, pi]. "flexmu" wraps
# beta x into [-1, 1), and bends it with atanh by alpha.
Squash = Literal["tanh", "flexmu", "identity"]

LEAST_LOSS = 1e-4  # 40 dB. --log-loss adds it, or a crop of plain sky would outweigh all others.


@dataclass(frozen=True, kw_only=True)
class Config(Display, FlexMUConfig):
    """The flags of `train`.

    `Display` adds the optics: --slm and --roi in pixels (default: 1080p), --distance in cm, --channel and others.
    `FlexMUConfig` is `RunConfig` plus --nominal-batch and two flags that count in epochs.
    """

    # Data
    data_dir: Path | None = option(None, "a folder of photos, DIV2K, or FlexMU's data YAML", free=True)
    builtin_data: bool = option(False, "use scikit-image's photos if there is no --data-dir", free=True)
    fit: Fitting = option("cover", FITTING)
    picture: tuple[int, ...] | None = option(None, "rows and columns to fit photos to (default: the ROI)", least=1)
    zooms: tuple[float, ...] = option((1.0,), "enlargements of each photo to take random crops from", least=1, most=16)
    any_channel: bool = option(False, "take a random one of R, G and B as the target, at the light of --channel")
    flip_ud: float = option(0.5, "chance of turning a photo upside down", least=0, most=1)
    flip_lr: float = option(0.5, "chance of mirroring a photo", least=0, most=1)
    val_images: int = option(100, "photos to validate on; with no validation split, at most 20% of the data", least=1)
    cache: Literal["ram", "disk"] | None = option(None, "where decoded photos stay (default: ram if few)", free=True)
    cache_dir: Path | None = option(None, "folder for decoded photos (default: ~/.cache/quintet)", free=True)
    displays: int = option(0, "made-up displays to train on, so that one network serves many", least=0, most=1000)

    # Network
    checkpoint: Path | None = option(None, "a model to fine-tune; its network replaces the one set here")
    model: Literal["holonet", "dprc", "nhvc", "unet", "ccnn", "residual", "carrier", "unrolled"] = option(
        "holonet", "the network; holonet is the paper's, and the last two are our own; docs/holo.md describes each"
    )
    width: int | None = option(None, "channels of a U-Net's first level (default: the model's)", least=1, most=256)
    depth: int | None = option(None, "levels of a U-Net, or unrolled stages (default: the model's)", least=1, most=12)
    act_init: Squash | None = option(None, "activation of the first network's phase (default: the model's)")
    act_init_alpha: float = option(0.1, "curvature of --act-init flexmu; at least 0.1 is used", least=0, most=0.9999)
    act_init_beta: float = option(0.318, "gain of --act-init flexmu")
    act_last: Squash | None = option(None, "activation on the phase at the SLM (default: the model's)")
    act_last_alpha: float = option(0.1, "curvature of --act-last flexmu; at least 0.1 is used", least=0, most=0.9999)
    act_last_beta: float = option(0.318, "gain of --act-last flexmu")

    # Loss and optimiser
    scale: float | None = option(
        0.95,
        "s in (s amplitude - target)^2; a lower s asks for more light; --scale none fits s to each photo",
        least=0.01,
    )
    log_loss: bool = option(False, "minimise each photo's log loss, so that easy ones count as much as hard ones")
    global_batch: int = option(16, "photos per step over all ranks", least=1, most=2**20, unsets="batch_per_rank")
    lr: float = option(1e-4, "peak learning rate of Adam", least=0)
    lr_decay: Literal["plateau", "linear"] = option(
        "plateau", "learning-rate schedule: plateau falls when the loss stalls, linear over the last 60% of the run"
    )
    patience: int = option(500, "epochs with no better loss before plateau multiplies the rate by 0.8", least=0)
    beta2: float = option(0.999, "decay rate of Adam's second moment", least=0, most=0.999999)
    clip: float = option(10.0, "largest gradient norm; 0 does not clip", least=0)


# FlexMU's recipe. nominal_batch accumulates about 4 photos, so it acts only with --global-batch 1 or 2. With the
# default --patience, the learning rate does not fall within 500 epochs.
FULL_HD = {"epochs": 500, "nominal_batch": 4, "fit": "crop", "save_every": 1000}

SMOKE = {  # seconds, for tests
    "builtin_data": True,
    "slm": (24, 32),
    "roi": (18, 26),
    "distance": 0.4,  # cm
    "zooms": (1, 1.5, 2, 3),
    "model": "carrier",
    "width": 4,
    "depth": 2,
    "steps": 20,
    "global_batch": 12,
    "lr": 2e-3,
    "patience": 0,
    "log_every": 1,
    "eval_every": 10,
    "save_every": 5,
}

ANY_DISPLAY = {
    "model": "unrolled",
    "displays": 100,
    "any_channel": True,
    "scale": None,
    "log_loss": True,
    "lr_decay": "linear",
    "beta2": 0.99,
    "clip": 1.0,
}

# Each is a --config, and lists only what differs from the defaults above.
PRESETS: dict[str, Mapping[str, Any]] = {
    "smoke": SMOKE,
    "demo": {  # minutes on a CPU
        "builtin_data": True,
        "slm": (128, 128),
        "distance": 2,  # cm
        "zooms": (1, 1.2, 1.5, 2, 2.5, 4),
        "any_channel": True,
        "model": "carrier",
        "steps": 8000,
        "global_batch": 1,
        "lr": 3e-3,
        "lr_decay": "linear",
        "beta2": 0.99,
        "clip": 0.01,  # the loss is small, and so are its gradients
        "procs": 1,
        "log_every": 100,
        "eval_every": 1000,
        "save_every": 1000,
    },
    "any-display-smoke": {**SMOKE, **ANY_DISPLAY, "displays": 4, "depth": 2},
    "any-display": {  # the shipped model, given --data-dir
        **ANY_DISPLAY,
        "slm": (216, 384),
        "roi": (176, 320),
        "distance": 4,  # cm
        "zooms": (1.5, 2.5, 4, 6),
        "val_images": 4,
        "steps": 6000,
        "global_batch": 1,
        "lr": 2e-3,
        "procs": 1,
        "log_every": 100,
        "eval_every": 1000,
        "save_every": 500,
    },
    "1080p-red": {**FULL_HD, "channel": "r"},
    "1080p-green": {**FULL_HD, "channel": "g", "epochs": 2000},
    "1080p-blue": {**FULL_HD, "channel": "b"},
}

# ----------------------------------------------------------------------------------------------------------------------
# The method: its network, batch and loss
#
# A rank is one process, usually with one GPU. `world` has this rank's device, and `world.size` counts the ranks.
# DDP (DistributedDataParallel) averages their gradients.


def build_network(arch: Architecture, cfg: Config) -> nn.Module:
    """Any module that maps (target amplitude, propagator) to a phase. `cfg` is there for settings that you add.

    A `Generator` has two networks. The first chooses a phase at the ROI (--act-init), that field is propagated back to
    the SLM, and the second turns it into a phase alone (--act-last).
    """
    if arch.model == "unrolled":
        return Unrolled(arch)
    return Generator(arch)


# `generate` and `evaluate` build this network too.
PARTS = Parts(Config, build_network)


def training_batch(draw: Draw, photos: Photos, cfg: Config) -> Batch:
    """This rank's (pixels,) for one step: uint8 (B, 1, *roi), where roi is (rows, columns).

    `draw.items` are this rank's indices into the data set. Each has a random generator of its own in `draw.rngs`, so
    any split over the ranks sees the same batch.
    """
    crops = []
    for item, uniform in zip(draw.items.tolist(), rand(draw.rngs, 5).tolist(), strict=True):
        u_top, u_left, u_channel, u_upside_down, u_mirror = uniform  # each in [0, 1)
        crop = photos.crop(item, u_top, u_left, u_channel)
        if u_upside_down < cfg.flip_ud:
            crop = crop.flip(0)
        if u_mirror < cfg.flip_lr:
            crop = crop.flip(1)
        crops.append(crop)
    pixels = torch.stack(crops).unsqueeze(1)
    return (centred(pixels, photos.roi),)  # pads with black if --picture is smaller than the ROI


def shown_amplitude(phase: Tensor, propagator: Propagator) -> Tensor:
    """|P(exp(i phase))|, where P carries the light from the SLM to the ROI: (B, 1, *slm) to (B, 1, *roi)."""
    field = propagator(unit_field(phase))  # complex
    return field.abs()


def hologram_loss(amplitude: Tensor, target: Tensor, scale: float | None) -> Tensor:
    """mean((s amplitude - target)^2) of each photo, where s is `scale`: (B, 1, *roi) to (B,)."""
    s = scale or fitted_scale(amplitude.detach(), target)  # a number, or (B, 1, 1, 1) by least squares
    return (s * amplitude - target).square().mean(dim=(1, 2, 3))


def learning_rate(cfg: Config, step: int) -> float:
    """For --lr-decay linear: a warm-up over 3% of the run, a constant, then a decay to 0 over the last 60%."""
    progress = (step - 0.5) / cfg.steps
    warmup = progress / 0.03
    decay = (1 - progress) / 0.6
    return cfg.lr * min(warmup, 1, decay)


# ----------------------------------------------------------------------------------------------------------------------
# Training


def train(cfg: Config, world: World) -> None:
    """Train a network for one colour of one display, or for many --displays; or go on training it."""
    cfg, photos, net, optics = prepare_training(cfg, world)
    world.print(f"{photos}\n{optics}\nnetwork: {cfg.model}")

    net.to(world.device, memory_format=torch.channels_last)
    propagator = Propagator(optics, world.device)  # simulates the light; it has no weights
    displays = made_up_displays(cfg, optics, world) or [propagator]  # the steps take them in turn
    optimizer = torch.optim.Adam(net.parameters(), cfg.lr, betas=(0.9, cfg.beta2), fused=True)
    steps_per_epoch = math.ceil(len(photos) / cfg.global_batch)  # each photo counts once for each zoom
    plateau = Plateau(optimizer, cfg.patience, steps_per_epoch, world)
    best_by = "val_loss" if photos.has_validation else None  # the score that chooses best.pt

    # Each keyword's state_dict() is saved, and restored on resume. If you add a network or an optimiser, add it here.
    metadata = photos.metadata | model_metadata(net.arch, optics)
    run = Run(cfg, world, metadata, net=net, optimizer=optimizer, schedule=plateau)
    model = run.data_parallel(net)

    load = partial(training_batch, photos=photos, cfg=cfg)
    for step, micro_batches in run.batches_from(load, len(photos)):
        if cfg.lr_decay == "linear":
            optimizer.param_groups[0]["lr"] = learning_rate(cfg, step)
        display = displays[step % len(displays)]

        for (pixels,) in micro_batches:  # just one, unless --micro-batch splits the batch
            target = amplitude_of(pixels)  # (B, 1, *roi), the square root of the linear intensity
            with world.autocast():
                phase = model(target, display)  # (B, 1, *slm), float32; plain `net` would skip DDP
            losses = hologram_loss(shown_amplitude(phase, display), target, cfg.scale)
            if cfg.log_loss:
                losses = (losses + LEAST_LOSS).log()
            loss = losses.mean()
            run.backward(loss)
            run.log(loss=loss)

        grad_norm = run.step(optimizer, max_norm=cfg.clip)
        run.log(grad_norm=grad_norm, lr=optimizer.param_groups[0]["lr"])
        if cfg.lr_decay == "plateau":
            plateau.step(step, run.logged("loss"))

        if cfg.due(step, cfg.eval_every):
            net.eval()
            run.log(**validate(net, photos, propagator, cfg, cfg.preview_path(step), world))
            net.train()
            run.log_image("samples", cfg.preview_path(step))

        run.save_if_due(lowest=best_by)  # in every step: after Ctrl-C or a signal, it saves and exits


def prepare_training(cfg: Config, world: World) -> tuple[Config, Photos, Any, Optics]:
    """Load the photos and build the network, new or pretrained. The config comes back with its blanks filled in."""
    channel = cfg.channel or "g"
    if channel == "rgb":
        raise InputError("a network learns one wavelength: train --channel r, g and b, and give generate all three")
    if cfg.data_dir is None and not cfg.builtin_data:
        raise InputError("there is no data: give --data-dir (or try --config demo)")
    optics = cfg.optics(channel, speak=world.is_main)  # rank 0 warns of a distance that does not suit the SLM

    pretrained = None
    if cfg.checkpoint:
        pretrained = load_model(starting_point(cfg, cfg.checkpoint), parts=PARTS).net
        arch = pretrained.arch
    else:
        arch = Architecture.default(cfg.model, optics.slm, cfg.width, cfg.depth)
    if cfg.act_init:
        arch = replace(arch, act_init=Activation(cfg.act_init, cfg.act_init_alpha, cfg.act_init_beta))
    if cfg.act_last:
        arch = replace(arch, act_last=Activation(cfg.act_last, cfg.act_last_alpha, cfg.act_last_beta))

    # What was really used goes into config.yaml, and a resume is checked against it.
    photos = load_photos(cfg, channel, optics.roi)
    cfg = replace(cfg, **arch.settings(), **cfg.optics_settings(channel, optics))
    cfg = cfg.in_steps(len(photos), world.size)  # turns epochs into steps

    net: Any = build_network(arch, cfg)
    net.arch = arch  # the checkpoint will hold it, so that the other commands need no flags
    if pretrained is not None:
        net.load_state_dict(pretrained.state_dict())
    return cfg, photos, net, optics


def made_up_displays(cfg: Config, optics: Optics, world: World) -> list[Propagator]:
    """--displays with the ROI of `optics`, each with a random size, wavelength, pitch, distance and filter."""
    rngs = [generator(cfg.seed, "display", index) for index in range(cfg.displays)]
    return [Propagator(random_display(optics.roi, rng), world.device) for rng in rngs]


@torch.no_grad()
def validate(
    net: nn.Module, photos: Photos, propagator: Propagator, cfg: Config, preview: Path, world: World
) -> dict[str, float]:
    """The mean scores of the held-out photos. The first of them also makes the picture at `preview`."""

    def scores_of(index: int) -> dict[str, float]:
        pixels = photos.held_out(index).to(world.device)  # (1, *roi)
        target = amplitude_of(pixels).unsqueeze(0)  # a batch of one
        with world.autocast():
            phase = net(target, propagator)  # (1, 1, *slm)
        if index == 0:
            write_preview(preview, pixels[0], phase[0, 0], propagator)

        amplitude = shown_amplitude(phase, propagator)
        loss = hologram_loss(amplitude, target, cfg.scale)
        scores = score(amplitude[0].cpu(), target[0].cpu())  # in float64, which Metal lacks
        return {"val_loss": loss.item(), "val_psnr": scores["psnr_amp"], "val_scale": scores["scale"]}

    rows = world.map_items(scores_of, range(len(photos.val.pixels)))  # the ranks share the work
    if not photos.has_validation:
        return {}
    return {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}


# ----------------------------------------------------------------------------------------------------------------------
# The other commands. Their flags and files are in pipelines/holo/.


def generate(cfg: GenerateConfig, world: World) -> None:
    """Turn photos into 8-bit phase maps, each with its simulated reconstruction."""
    write_holograms(cfg, world, PARTS)


def reconstruct(cfg: ReconstructConfig, world: World) -> None:
    """Simulate what phase maps show, at their own distance or through a focal stack."""
    write_reconstructions(cfg, world)


def evaluate(cfg: EvaluateConfig, world: World) -> None:
    """Score the network beside the classical methods, on the 8-bit files that each would write."""
    write_scores(cfg, world, PARTS)


def export(cfg: ExportConfig, world: World) -> None:
    """Write a run's network alone, as a small file to share. --checkpoint takes it."""
    write_export(cfg, world, PARTS)


def main() -> None:
    """Read the command line, and run the command that it names (else `train`) on every rank."""
    # OLD_FLAGS accepts the flag names of the original code. Your own copy can leave it out.
    run_command([train, generate, reconstruct, evaluate, export], PRESETS, OLD_FLAGS)


if __name__ == "__main__":
    main()
