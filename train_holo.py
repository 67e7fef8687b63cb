"""Neural holography (Peng et al. 2020): train a network that turns a photo into a hologram.

    python train_holo.py generate photo.jpg --slm 1080 1920 --pitch 8 --channel rgb   # needs no training
    python train_holo.py generate photo.jpg --depth depth.png --planes 5 --levels 16
    python train_holo.py --config demo                          # minutes on a CPU; the same command resumes
    python train_holo.py --config 1080p-green --data-dir DIV2K  # a rank per GPU; also under torchrun and srun
    python train_holo.py generate photo.jpg --checkpoint runs/demo/holo
    python train_holo.py reconstruct holograms --focus 19 20 21
    python train_holo.py evaluate --checkpoint runs/demo/holo
    python train_holo.py export --checkpoint runs/demo/holo
    python train_holo.py patterns --slm 192 256 --pitch 8       # to calibrate a real display: docs/bench.md
    python train_holo.py simulate bench                         # stands in for the lab and its camera
    python train_holo.py calibrate bench --run-dir runs/bench

A spatial light modulator (SLM) delays laser light by a phase at each pixel. Some centimetres on, the light should form
the photo in a region of interest (ROI). The network proposes the phase, a simulation carries the light to the ROI, and
the loss compares it with the photo. So training needs photos, but no holograms. Light is a complex field, amplitude *
exp(i phase). The recipe and the old flags are those of FlexMU (github.com/VML-lambda/FlexMU).
The manual is docs/holo.md.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from common import Batch, Draw, Run, RunConfig, World, option, rand, run_command
from data.holo.photos import Photos, amplitude_of
from models.holo.generators import Architecture, make_network
from models.holo.on_bench import BenchPropagator
from models.holo.optics import centred
from models.holo.propagator import Propagator, unit_field
from models.holo.scores import fitted_scale, score
from pipelines.holo import Parts, commands
from pipelines.holo.display import Display
from pipelines.holo.training import Plateau, set_up, write_preview

# ----------------------------------------------------------------------------------------------------------------------
# Settings
#
# Each field is a flag: option(default, help). A resumed run may change only those with free=True.
# With unsets="other", giving this flag sets the field `other` to None: the two say one thing in two units.
# `RunConfig` (common/config.py) adds --steps, --global-batch and the like.

# How a network's output x becomes radians. Despite its name, "tanh" is a hard clip to [-pi, pi]. "flexmu" wraps
# beta x into [-1, 1), and bends it with atanh by alpha.
Squash = Literal["tanh", "flexmu", "identity"]


@dataclass(frozen=True, kw_only=True)
class Config(Display, RunConfig):
    """The flags of `train`. `Display` adds the optics: --slm and --roi in pixels, --distance in cm, and others."""

    # Data
    data_dir: Path | None = option(None, "a folder of photos, DIV2K, or FlexMU's data YAML", free=True)
    builtin_data: bool = option(False, "use scikit-image's photos if there is no --data-dir", free=True)
    fit: Literal["cover", "contain", "crop"] = option(
        "cover", "how a photo fills the ROI: cover resizes and crops it; contain adds black bars; crop keeps its pixels"
    )
    picture: tuple[int, ...] | None = option(None, "rows and columns to fit photos to (default: the ROI)", least=1)
    zooms: tuple[float, ...] = option((1.0,), "enlargements of each photo to take random crops from", least=1, most=16)
    any_channel: bool = option(False, "take a random one of R, G and B as the target, at the light of --channel")
    flip_ud: float = option(0.5, "chance of turning a photo upside down", least=0, most=1)
    flip_lr: float = option(0.5, "chance of mirroring a photo", least=0, most=1)
    val_images: int = option(100, "photos to validate on; with no validation split, at most 20% of the data", least=1)
    cache: Literal["ram", "disk"] | None = option(None, "where decoded photos stay (default: ram if few)", free=True)
    cache_dir: Path | None = option(None, "folder for decoded photos (default: ~/.cache/quintet)", free=True)
    displays: int = option(0, "made-up displays to train on, so that one network serves many", least=0, most=1000)
    bench: Path | None = option(None, "the run folder of a `calibrate`, to train for that real display", free=True)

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

    # FlexMU's other ways to say --global-batch, --eval-every and --save-every
    nominal_batch: int | None = option(None, "accumulate whole batches to about this many photos", least=1, most=2**20)
    eval_every: int = option(1000, "steps between validations and previews", least=1, free=True, unsets="eval_epochs")
    eval_epochs: int | None = option(None, "epochs between validations, instead of --eval-every", least=1, free=True)
    keep_epochs: int = option(0, "if above 0, save every so many epochs and keep all those checkpoints", free=True)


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

    The paper's has two U-Nets. The first chooses a phase at the ROI (--act-init), that field is propagated back to the
    SLM, and the second turns it into a phase alone (--act-last).
    """
    return make_network(arch)  # the one that --model names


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
    if isinstance(propagator, BenchPropagator):  # with --bench, through the faults of a real display
        return propagator.amplitude(phase)
    field = propagator(unit_field(phase))  # complex
    return field.abs()


def hologram_loss(amplitude: Tensor, target: Tensor, scale: float | None) -> Tensor:
    """mean((s amplitude - target)^2) of each photo, where s is `scale`: (B, 1, *roi) to (B,)."""
    s = scale or fitted_scale(amplitude.detach(), target)  # a number, or (B, 1, 1, 1) by least squares
    return (s * amplitude - target).square().mean(dim=(1, 2, 3))


def batch_loss(losses: Tensor, cfg: Config) -> Tensor:
    """What a step minimises, from its photos' losses (B,): their mean, or with --log-loss that of their logarithms."""
    if cfg.log_loss:
        # Without the floor (a PSNR of 40 dB), a nearly perfect crop such as plain sky would dominate the gradient.
        losses = (losses + 1e-4).log()
    return losses.mean()


def learning_rate(cfg: Config, step: int) -> float:
    """For --lr-decay linear: a warm-up over 3% of the run, a constant, then a decay to 0 over the last 60%."""
    progress = (step - 0.5) / cfg.steps
    warmup = progress / 0.03
    decay = (1 - progress) / 0.6
    return cfg.lr * min(warmup, 1, decay)


# ----------------------------------------------------------------------------------------------------------------------
# Training


def train(cfg: Config, world: World) -> None:
    """Train a network for one colour of a display, or go on training it."""
    cfg, setup = set_up(cfg, world, PARTS)  # loads the photos, calls build_network, and fills in the config's blanks
    net = setup.net
    photos = setup.photos

    optimizer = torch.optim.Adam(net.parameters(), cfg.lr, betas=(0.9, cfg.beta2), fused=True)
    steps_per_epoch = math.ceil(len(photos) / cfg.global_batch)  # each photo counts once for each zoom
    plateau = Plateau(optimizer, cfg.patience, steps_per_epoch, world)

    # Each keyword's state_dict() is saved, and restored on resume. If you add a network or an optimiser, add it here.
    run = Run(cfg, world, setup.metadata, net=net, optimizer=optimizer, schedule=plateau)
    model = run.data_parallel(net)

    load = partial(training_batch, photos=photos, cfg=cfg)
    for step, micro_batches in run.batches_from(load, len(photos)):
        if cfg.lr_decay == "linear":
            optimizer.param_groups[0]["lr"] = learning_rate(cfg, step)
        propagator = setup.propagator_at(step)  # simulates the light; it has no weights

        for (pixels,) in micro_batches:  # just one, unless --micro-batch splits the batch
            target = amplitude_of(pixels)  # (B, 1, *roi), the square root of the linear intensity
            with world.autocast():
                phase = model(target, propagator)  # (B, 1, *slm), float32; plain `net` would skip DDP
            amplitude = shown_amplitude(phase, propagator)
            loss = batch_loss(hologram_loss(amplitude, target, cfg.scale), cfg)
            run.backward(loss)
            run.log(loss=loss)

        grad_norm = run.step(optimizer, max_norm=cfg.clip)
        run.log(grad_norm=grad_norm, lr=optimizer.param_groups[0]["lr"])
        if cfg.lr_decay == "plateau":
            plateau.step(step, run.logged("loss"))

        if cfg.due(step, cfg.eval_every):
            net.eval()
            run.log(**validate(net, photos, setup.propagator, cfg, cfg.preview_path(step), world))
            net.train()
            run.log_image("samples", cfg.preview_path(step))

        run.save_if_due(lowest=setup.best_by)  # in every step: after Ctrl-C or a signal, it saves and exits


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
        scores = score(amplitude[0].cpu(), target[0].cpu())  # it uses float64, which Apple GPUs lack
        return {"val_loss": loss.item(), "val_psnr": scores["psnr_amp"], "val_scale": scores["scale"]}

    rows = world.map_items(scores_of, range(len(photos.val.pixels)))  # the ranks share the work
    if not photos.has_validation:  # then that was a training photo, for the preview alone
        return {}
    return {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}


# ----------------------------------------------------------------------------------------------------------------------
# The other commands. Their flags and files are in pipelines/holo/.


def generate(cfg: commands.GenerateConfig, world: World) -> None:
    """Turn photos into 8-bit phase maps, each with its simulated reconstruction."""
    commands.write_holograms(cfg, world, PARTS)


def reconstruct(cfg: commands.ReconstructConfig, world: World) -> None:
    """Simulate what phase maps show, at their own distance or through a focal stack."""
    commands.write_reconstructions(cfg, world)


def evaluate(cfg: commands.EvaluateConfig, world: World) -> None:
    """Score the network beside the classical methods, on the 8-bit files that each would write."""
    commands.write_scores(cfg, world, PARTS)


def export(cfg: commands.ExportConfig, world: World) -> None:
    """Write a run's network alone, as a small file to share. --checkpoint takes it."""
    commands.write_export(cfg, world, PARTS)


def patterns(cfg: commands.PatternsConfig, world: World) -> None:
    """Write the holograms that a lab shows to its camera, and a page that says how."""
    commands.write_patterns(cfg, world)


def calibrate(cfg: commands.CalibrateConfig, world: World) -> None:
    """Fit a model of a real bench to the camera's frames of those patterns. --bench takes the result."""
    commands.fit_bench(cfg, world)


def simulate(cfg: commands.SimulateConfig, world: World) -> None:
    """Be that lab: show the patterns, or holograms, on a made-up bench."""
    commands.write_simulation(cfg, world)


def main() -> None:
    """Read the command line, and run the command that it names (else `train`) on every rank."""
    # OLD_FLAGS accepts the flag names of the original code. Your own copy can leave it out.
    run_command(
        [train, generate, reconstruct, evaluate, export, patterns, calibrate, simulate], PRESETS, commands.OLD_FLAGS
    )


if __name__ == "__main__":
    main()
