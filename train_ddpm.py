"""DDPM (Ho, Jain and Abbeel, arXiv 2006.11239): train a diffusion model on images, sample from it, score it.

    python train_ddpm.py --config demo                         # minutes on a CPU; the same command resumes
    python train_ddpm.py --config cifar10 --data-dir datasets  # a rank per GPU; also under torchrun and srun
    python train_ddpm.py sample --checkpoint runs/demo/ddpm --count 64
    python train_ddpm.py evaluate --checkpoint runs/demo/ddpm
    python train_ddpm.py export --checkpoint runs/demo/ddpm    # for diffusers

The manual is docs/ddpm.md.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from common.checkpoint_file import run_checkpoints
from common.checkpoints import Checkpoints
from common.cli import parse
from common.config import Options, RunConfig, option
from common.errors import InputError, did_you_mean, warn
from common.files import make_folder, write_json
from common.guard import StepGuard
from common.launch import launch
from common.loader import Batch, Draw, batches
from common.logger import Logger, read_metrics
from common.seeding import generators, rand, randn, seed_torch
from common.world import World, data_parallel, micro_batches
from data.ddpm.evaluation import Scorer
from data.ddpm.features import load_feature_net, write_statistics
from data.ddpm.model_files import Model, load_model, model_facts, write_pipeline
from data.ddpm.report import score_table, write_report
from data.image_cache import Preparation, cache_folder
from data.image_sets import DataSpec, ImageData, ImageSet
from data.images import format_of, write_image
from data.pictures import grid, write_gif
from models.ddpm.diffusion import Diffusion, Process, to_pixels, to_unit
from models.ddpm.sampler import Network, Noise, Sampler
from models.ddpm.unet import Architecture, UNet, levels_at
from models.ema import update_ema

# ----------------------------------------------------------------------------------------------------------------------
# Training


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    # Data
    data_dir: Path | None = option(None, "a folder of images, CelebA, CIFAR-10, idx files or a .npz", free=True)
    builtin_data: Literal["digits", "shapes"] | None = option(None, "used if there is no --data-dir", free=True)
    image_size: int | None = option(None, "side in pixels (default: --checkpoint's, else 32)", least=1, most=2048)
    channels: int | None = option(None, "1 or 3 (default: the data's)", least=1, most=3)
    crop: Literal["center", "ddim"] = option("center", "ddim is the DDIM paper's crop of CelebA")
    flip: bool | None = option(None, "mirror half of the images (default: if they are in colour)")
    val_images: int = option(1000, "to validate on; held out, up to a fifth, if there is no split for it", least=0)
    skip_unreadable: bool = option(False, "leave out damaged image files instead of stopping", free=True)
    cache_dir: Path | None = option(None, "for decoded images (default: ~/.cache/quintet)", free=True)
    # Model
    checkpoint: str | None = option(None, "fine-tune this model; its network and process replace those set here")
    widths: tuple[int, ...] = option((128, 256, 256, 256), "channels at each level of the U-Net", least=1, most=8192)
    blocks: int = option(2, "residual blocks a level", least=1, most=8)
    attention_at: tuple[int, ...] = option((16,), "feature-map sides with attention, besides the middle", least=1)
    groups: int = option(32, "of each GroupNorm", least=1)
    dropout: float = option(0.1, "inside each block", least=0, most=0.9)
    conditional: bool = option(False, "learn the data's classes, for classifier-free guidance")
    label_dropout: float = option(0.1, "share of labels hidden from a conditional model", least=0, most=1)
    timesteps: int = option(1000, "diffusion steps, T", least=2, most=100_000)
    schedule: Literal["linear", "cosine"] = option("linear", "of the noise")
    prediction: Literal["noise", "v"] = option("noise", "what the network predicts")
    # Optimiser
    lr: float = option(2e-4, "peak learning rate of AdamW", least=0)
    lr_decay: Literal["cosine", "constant"] = option("cosine", "after the warm-up; cosine ends at 0")
    warmup_steps: int = option(1000, "at most half of the run", least=0)
    warmup_from: float = option(0.1, "share of --lr that the warm-up starts at", least=0, most=1)
    beta2: float = option(0.999, "Adam's second decay rate", least=0, most=0.999999)
    weight_decay: float = option(0.01, "of AdamW", least=0)
    clip: float = option(1.0, "largest gradient norm; 0 does not clip", least=0)
    ema: float = option(0.9999, "decay of the average that is validated, sampled and exported", least=0, most=1)


# fmt: off
PAPER = {"lr_decay": "constant", "warmup_steps": 5000, "warmup_from": 0, "weight_decay": 0}
PRESETS: dict[str, Mapping[str, Any]] = {
    "smoke": {
        "builtin_data": "shapes", "image_size": 8, "widths": (8, 16), "blocks": 1, "groups": 2, "dropout": 0,
        "attention_at": (4,), "steps": 20, "global_batch": 12, "lr": 2e-3, "warmup_steps": 4, "val_images": 16,
        "log_every": 1, "eval_every": 10, "save_every": 5,
    },
    "demo": {
        "builtin_data": "digits", "image_size": 16, "widths": (16, 32, 32), "blocks": 1, "groups": 4, "dropout": 0,
        "attention_at": (), "schedule": "cosine", "prediction": "v", "val_images": 2000,
        "steps": 1600, "global_batch": 64, "lr": 6e-3, "warmup_steps": 30, "beta2": 0.99, "weight_decay": 0,
        "log_every": 20, "eval_every": 400, "save_every": 400,
    },
    "cifar10": PAPER | {"image_size": 32, "steps": 800_000},
    "celeba": {"image_size": 64, "epochs": 50, "lr": 3e-4},  # KimRass/DDPM's example, on 8 GPUs
    "lsun": PAPER | {
        "image_size": 256, "widths": (128, 128, 256, 256, 512, 512), "dropout": 0,
        "steps": 1_200_000, "global_batch": 64, "lr": 2e-5,
    },
}

# Other spellings, most of them KimRass/DDPM's. None: accepted, and ignored with a warning.
USING = {"run_dir": "checkpoint", "img_size": "image_size", "steps": "sample_steps"}
OLD_FLAGS: dict[str, Mapping[str, str | None]] = {
    "train": {
        "save_dir": "run_dir", "n_epochs": "epochs", "batch_size_per_gpu": "batch_per_rank", "port": None,
        "batch_size": "batch_per_rank", "num_workers": "workers", "n_cpus": "workers", "rank": None,
        "n_warmup_steps": "warmup_steps", "img_size": "image_size",
    },
    "sample": USING | {"model_params": "checkpoint", "n_points": "points", "n_rows": "rows"},
    "evaluate": USING | {
        "ckpt_path": "checkpoint", "real_data_dir": "data_dir", "n_eval_imgs": "count",
        "gen_data_dir": None, "n_cpus": None, "padding": None, "n_cells": None,
    },
    "export": {"run_dir": "checkpoint", "img_size": "image_size"},
}
# fmt: on


def learning_rate(cfg: Config, step: int) -> float:
    done, warmup = step - 1, min(cfg.warmup_steps, cfg.steps // 2)
    if done < warmup:
        return cfg.lr * (cfg.warmup_from + (1 - cfg.warmup_from) * done / warmup)
    progress = (done - warmup) / (cfg.steps - warmup)
    return cfg.lr * (1 + math.cos(math.pi * progress)) / 2 if cfg.lr_decay == "cosine" else cfg.lr


def training_batch(draw: Draw, images: ImageSet, cfg: Config, no_label: int) -> Batch:
    """Images and all that is random about them, each from its own generator, so any split over ranks sees the same."""
    pixels = images[draw.items]  # (B, C, H, W) uint8
    flip, hide, jitter = rand(draw.rngs, 3).T
    if cfg.flip:
        pixels = torch.where(flip.view(-1, 1, 1, 1) < 0.5, pixels.flip(-1), pixels)
    labels = images.labels(draw.items).masked_fill(hide < cfg.label_dropout, no_label)
    # Each slot of the batch takes its own stretch of t: still uniform for every image, but a steadier gradient.
    t = ((torch.tensor(draw.slots) + jitter.double()) * cfg.timesteps / cfg.global_batch).long()
    return pixels, t, randn(draw.rngs, *pixels.shape[1:]), labels


def denoising_loss(net: Network, diffusion: Diffusion, batch: Batch, world: World) -> Tensor:
    """The simplified objective (eq. 14) of each image: (B,)."""
    pixels, t, noise, labels = batch
    x0 = to_unit(pixels)
    with world.autocast():
        output = net(diffusion.noised(x0, t, noise), t, labels)
    return (output.float() - diffusion.target(x0, t, noise)).square().mean((1, 2, 3))


def train(cfg: Config, world: World) -> None:
    """Train a model, or go on training it."""
    cfg, data, net, process = prepare_training(cfg, world)
    parameters = sum(map(torch.numel, net.parameters()))
    world.print(f"{data}\n{parameters:,} parameters, {cfg.steps:,} steps of {cfg.global_batch}, {world}: {cfg.run_dir}")
    if cfg.dry_run:
        return

    net.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    ema = copy.deepcopy(net).eval().requires_grad_(False)
    diffusion = Diffusion(process).to(world.device)
    optimizer = torch.optim.AdamW(net.parameters(), betas=(0.9, cfg.beta2), weight_decay=cfg.weight_decay, fused=True)
    guard, log = StepGuard(optimizer, cfg, world), Logger(cfg, world)
    facts = data.facts | model_facts(net.arch, process)
    checkpoints = Checkpoints(cfg, world, facts, net=net, ema=ema, optimizer=optimizer, guard=guard, log=log)
    done = checkpoints.resume()
    if done >= cfg.steps:
        return

    blank = torch.zeros(2, *net.arch.image_shape, device=world.device)
    model: Any = data_parallel(net, world, example=(blank, blank.new_zeros(2, dtype=torch.long)))
    model = torch.compile(model) if cfg.compile else model
    load = partial(training_batch, images=data.train, cfg=cfg, no_label=len(net.arch.classes))

    with log.recording(done):
        for step, batch in batches(load, len(data.train), cfg, world, done):
            lr = optimizer.param_groups[0]["lr"] = learning_rate(cfg, step)
            loss = torch.zeros((), device=world.device)
            for part in micro_batches(model, batch, cfg.micro_batch):
                # Through the wrapper, or the ranks drift apart. DDP takes their mean, hence the factor.
                share = denoising_loss(model, diffusion, part, world).sum() * world.size / cfg.global_batch
                guard.scale(share).backward()
                loss += share.detach()
            grad_norm = guard.step(step, max_norm=cfg.clip)
            update_ema(ema, net, step, cfg.ema)

            scores = {}
            if cfg.due(step, cfg.eval_every):
                preview = cfg.preview_path(step)
                scores = validate(ema, diffusion, data.held_out.subset(cfg.val_images), cfg, world)
                write_preview(ema, process, cfg, preview, world)
                log.image(step, "samples", preview)
            log.add(step, loss=loss, grad_norm=grad_norm, lr=lr, **scores)
            checkpoints.save_if_due(step, score=scores.get("val_loss"))


def prepare_training(cfg: Config, world: World) -> tuple[Config, ImageData, UNet, Process]:
    """Settle what the config leaves to the data or to --checkpoint, and build the untrained or pretrained network."""
    if cfg.channels == 2:
        raise InputError("--channels must be 1 or 3")
    base = None
    if cfg.checkpoint:  # once the run has saved, it no longer depends on the model that it came from
        base = load_model(cfg.run_dir if run_checkpoints(cfg.run_dir) else cfg.checkpoint, cfg.image_size)
        arch, process = base.arch, base.process
    else:
        size = cfg.image_size or 32
        attention = levels_at(cfg.attention_at, size, len(cfg.widths))
        arch = Architecture(size, cfg.channels or 3, cfg.widths, cfg.blocks, attention, cfg.groups)
        process = Process(cfg.timesteps, cfg.schedule, cfg.prediction)
        if world.is_main and (missing := set(cfg.attention_at) - set(arch.attention_at)):
            warn(f"--attention-at {min(missing)}: no level has that side at {size} px")

    data = DataSpec.of(cfg.to_dict()).load(arch.image_size, arch.channels if base else cfg.channels)
    if cfg.conditional and not data.classes:
        raise InputError(f"--conditional needs labels, and {data.name} has none: put each class in a folder of its own")
    arch = replace(arch, channels=data.channels, dropout=cfg.dropout, classes=data.classes if cfg.conditional else ())
    seed_torch(cfg.seed, "weights")
    net = UNet(arch)
    if base:
        net.load_state_dict(net.state_dict() | base.weights_for(arch.classes))

    settled = {name: getattr(arch, name) for name in ("image_size", "channels", "widths", "blocks", "groups")}
    settled |= {name: getattr(process, name) for name in ("timesteps", "schedule", "prediction")}
    settled |= {"attention_at": arch.attention_at, "flip": data.channels == 3 if cfg.flip is None else cfg.flip}
    return replace(cfg, **settled).resolved(len(data.train), world.size), data, net, process


@torch.no_grad()
def validate(net: UNet, diffusion: Diffusion, images: ImageSet, cfg: Config, world: World) -> dict[str, float]:
    """The loss on held-out images. Each has the same t and noise every time, so the curve shows only the model."""

    def losses(indices: range) -> Tensor:
        rngs = generators(indices, "validation")
        t = (torch.tensor(indices) * (math.sqrt(5) - 1) / 2 % 1 * cfg.timesteps).long()  # even over any run of images
        labels = images.labels(indices) % (len(net.arch.classes) + 1)  # -1, unknown, becomes "no label"
        batch = images[indices], t, randn(rngs, *net.arch.image_shape), labels
        return denoising_loss(net, diffusion, tuple(tensor.to(world.device) for tensor in batch), world).cpu()

    if not len(images):
        return {}
    batch_size = 2 * (cfg.micro_batch or math.ceil(cfg.global_batch / world.size))  # no activations are kept
    return {"val_loss": torch.cat(world.map(losses, len(images), batch_size)).double().mean().item()}


def write_preview(net: UNet, process: Process, cfg: Config, path: Path, world: World) -> None:
    """A grid from the same 16 noises every time."""
    draw = partial(draw_samples, Sampler(net, process), net.arch, cfg.seed, world)
    images = torch.cat(world.map(draw, 16, cfg.micro_batch or 16))
    if world.is_main:
        write_image(path, grid(images))


# ----------------------------------------------------------------------------------------------------------------------
# Using a model


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    checkpoint: str | None = option(None, "a run folder or checkpoint, a diffusers folder or hub name, or a .pth file")
    output: Path | None = option(None, "folder to write to (default: inside the run's folder)")
    image_size: int | None = option(None, "side in pixels (default: the model's)", least=1, most=2048)
    use_ema: bool = option(True, "take the averaged weights")
    variance: Literal["small", "large"] = option("small", "of ancestral steps; large gave the paper's CIFAR-10 FID")


@dataclass(frozen=True, kw_only=True)
class SamplerOptions(ModelOptions):
    sampler: Literal["dpm++", "ddim", "ancestral"] | None = option(None, "default: dpm++; ancestral in other --modes")
    sample_steps: int | None = option(None, "default: 20 for dpm++, 50 for ddim, all for ancestral", least=1)
    spacing: Literal["logsnr", "trailing"] | None = option(None, "of the steps (default: logsnr for dpm++)")
    eta: float = option(0.0, "share of fresh noise in a DDIM step", least=0, most=1)
    label: str | None = option(None, "class of a conditional model to draw (default: each in turn)")
    guidance: float = option(1.0, "classifier-free guidance: 0 ignores the label, above 1 stresses it", least=0)
    batch_size: int = option(64, "images at a time on each rank", least=1)
    data_dir: Path | None = option(None, "real images (default: those that the model was trained on)")
    cache_dir: Path | None = option(None, "for decoded images and their features (default: as in training)")


@dataclass(frozen=True, kw_only=True)
class SampleConfig(SamplerOptions):
    mode: Literal["normal", "denoising_process", "interpolation", "coarse_to_fine", "inpaint"] = option(
        "normal", "images and their grid; a GIF of the grid; one row between two images; rows over t; filled holes"
    )
    count: int | None = option(None, "images to draw (default: one batch)", least=1, most=10**6)
    save_path: Path | None = option(None, "write only the grid or the GIF, to this file")
    show_estimate: bool = option(False, "denoising_process: show the estimated image instead of x_t")
    image: Path | None = option(None, "inpaint, or interpolate from, this file")
    image2: Path | None = option(None, "interpolate to this file")
    image_idx1: int = option(0, "instead of --image: an index into the data's test split", least=0)
    image_idx2: int = option(1, "instead of --image2", least=0)
    mask: Path | None = option(None, "inpaint: a picture that is white where the image is to be filled in")
    points: int = option(10, "images in a row of an interpolation", least=2, most=1000)
    rows: int = option(9, "of coarse_to_fine", least=2, most=1000)
    interpolate_at: int | None = option(None, "the step at which images are mixed (default: T / 2)", least=0)
    shared_noise: bool = option(True, "noise both images of an interpolation with one draw")


PICTURES = {
    "normal": "grid.png",
    "denoising_process": "denoising_process.gif",
    "interpolation": "interpolation.png",
    "coarse_to_fine": "coarse_to_fine.png",
    "inpaint": "grid.png",
}


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(SamplerOptions):
    count: int | None = option(None, "samples to score (default: 50,000 for FID, else 1,000)", least=2, most=10**6)
    features: str = option("auto", "inception (true FID), mlp, random-cnn, or a timm model; auto never downloads")
    feature_weights: Path | None = option(None, "a weights file for inception or the timm model")
    against: Literal["train", "held-out"] | None = option(None, "default: train for FID, as in papers, else held-out")
    stats: Path | None = option(None, "compare with this .npz of mu and sigma instead")


def open_model(cfg: ModelOptions, subfolder: str) -> tuple[Model, Path]:
    """The model, and the folder for the command's output."""
    if cfg.checkpoint is None:
        raise InputError("which model? Give --checkpoint, for example a run's folder")
    model = load_model(cfg.checkpoint, cfg.image_size, cfg.use_ema)
    return model, cfg.output or (model.run_dir or Path("runs/imported")) / subfolder


def build_sampler(cfg: SamplerOptions, model: Model, world: World, default: str = "dpm++") -> Sampler:
    classes = model.arch.classes
    if not classes and (cfg.label is not None or cfg.guidance != 1):
        raise InputError("--label and --guidance need a model that was trained with --conditional")
    if cfg.label is not None and cfg.label not in classes:
        raise InputError(f"no class {cfg.label!r}{did_you_mean(cfg.label, classes)} among {', '.join(classes[:20])}")
    net: Any = model.network(world.device)
    net = torch.compile(net) if cfg.compile else net
    method = cfg.sampler or default
    return Sampler(net, model.process, method, cfg.sample_steps, cfg.spacing, cfg.eta, cfg.variance, cfg.guidance)


def real_data(cfg: SamplerOptions, model: Model, data_dir: Path | None) -> ImageData:
    """`data_dir`, or else the model's training data, prepared as in training."""
    given = {name: value for name, value in {"data_dir": data_dir, "cache_dir": cfg.cache_dir}.items() if value}
    return DataSpec.of(model.training | given).load(model.arch.image_size, model.arch.channels)


def seeded_inputs(
    arch: Architecture, seed: int, world: World, indices: range, label: str | None
) -> tuple[Noise, Tensor | None]:
    """The noise and labels of these samples. They depend on the seed and the index alone, not on batches or ranks."""
    rngs = generators(indices, seed, "image")
    classes = [arch.classes.index(label) if label else i % len(arch.classes) for i in indices] if arch.classes else None
    labels = None if classes is None else torch.tensor(classes, device=world.device)
    return lambda: randn(rngs, *arch.image_shape).to(world.device), labels


def draw_samples(
    sampler: Sampler, arch: Architecture, seed: int, world: World, indices: range, label: str | None = None
) -> Tensor:
    """uint8 (len(indices), C, H, W)."""
    noise, labels = seeded_inputs(arch, seed, world, indices, label)
    with world.autocast():
        return to_pixels(sampler.denoise(noise(), noise, labels))


def sample(cfg: SampleConfig, world: World) -> None:
    """Draw images, animate their denoising, interpolate between two, or fill a hole."""
    model, output = open_model(cfg, "generated")
    sampler = build_sampler(cfg, model, world, default="dpm++" if cfg.mode == "normal" else "ancestral")
    path = cfg.save_path or output / PICTURES[cfg.mode]
    if format_of(path) != "GIF" and cfg.mode == "denoising_process":
        raise InputError(f"--save-path {path} must end in .gif in this mode")
    if (cfg.interpolate_at or 0) >= model.process.timesteps:
        raise InputError(f"--interpolate-at must be below the model's {model.process.timesteps} steps")
    given = given_images(cfg, model).to(world.device)
    world.print(f"{model.origin}; {sampler}; {world}: {path}")
    if cfg.dry_run:
        return

    make_folder(path.parent)
    with world.autocast():
        if cfg.mode == "denoising_process":
            picture = denoising_frames(cfg, model.arch, sampler, world)
        elif cfg.mode in ("interpolation", "coarse_to_fine"):
            picture = interpolation_rows(cfg, model.arch, sampler, given, world)
        else:
            picture = separate_images(cfg, model.arch, sampler, given, output, world)
    if world.is_main:
        (write_gif if cfg.mode == "denoising_process" else write_image)(path, picture)


def given_images(cfg: SampleConfig, model: Model) -> Tensor:
    """(2, C, H, W) in [-1, 1]: the ends of an interpolation, or the image to inpaint and its mask. Else empty."""
    if cfg.mode in ("normal", "denoising_process"):
        if cfg.image or cfg.image2 or cfg.mask:
            raise InputError("--image, --image2 and --mask need --mode inpaint, interpolation or coarse_to_fine")
        return torch.empty(0)
    if cfg.mode == "inpaint" and cfg.mask is None:
        raise InputError("--mode inpaint needs --mask, a picture that is white where the image is to be filled in")
    prepare = Preparation(model.arch.image_size, model.arch.channels)
    second = cfg.mask if cfg.mode == "inpaint" else cfg.image2
    images = []
    for path, index in ((cfg.image, cfg.image_idx1), (second, cfg.image_idx2)):
        if path is not None:
            images.append(torch.from_numpy(prepare.read(path)).permute(2, 0, 1))
        elif index < len(test := real_data(cfg, model, cfg.data_dir).test):
            images.append(test[[index]][0])
        else:
            raise InputError(f"there is no image {index} among the data's {len(test)} test images")
    return to_unit(torch.stack(images))


def separate_images(
    cfg: SampleConfig, arch: Architecture, sampler: Sampler, given: Tensor, output: Path, world: World
) -> Tensor:
    """Each rank writes its own images as it goes. Returns the grid of the first ones."""
    count = cfg.count or cfg.batch_size
    shown = count if cfg.save_path else 256
    if world.is_main and not cfg.save_path and (output / f"{count:06d}.png").exists():
        warn(f"{output} holds more than {count} images from before; those stay")

    def draw(indices: range) -> Tensor:
        if cfg.mode == "inpaint":
            noise, labels = seeded_inputs(arch, cfg.seed, world, indices, cfg.label)
            images = to_pixels(sampler.inpaint(given[0], given[1].mean(0) > 0, noise, labels))
        else:
            images = draw_samples(sampler, arch, cfg.seed, world, indices, cfg.label)
        for index, image in zip(indices, images, strict=True) if not cfg.save_path else ():
            write_image(output / f"{index:06d}.png", image)
        return images[: max(shown - indices.start, 0)].clone()

    return grid(torch.cat(world.map(draw, count, cfg.batch_size, "sampling")))


def denoising_frames(cfg: SampleConfig, arch: Architecture, sampler: Sampler, world: World) -> Tensor:
    """Up to 100 grids (F, C, H, W), evenly spread over the steps; the last shows the finished images."""
    steps = len(sampler.step_list())
    kept = {math.ceil(frame * steps / 100) for frame in range(1, 101)}

    def draw(indices: range) -> Tensor:
        noise, labels = seeded_inputs(arch, cfg.seed, world, indices, cfg.label)
        states = enumerate(sampler.trajectory(noise(), noise, labels), 1)
        return torch.stack([to_pixels(x0 if cfg.show_estimate else x) for step, (x, x0) in states if step in kept])

    frames = torch.cat(world.map(draw, cfg.count or cfg.batch_size, cfg.batch_size, "sampling"), dim=1)
    return torch.stack([grid(images) for images in frames])


def interpolation_rows(cfg: SampleConfig, arch: Architecture, sampler: Sampler, pair: Tensor, world: World) -> Tensor:
    """Rows of the first image, the mixes and the second. Coarse to fine runs from noise to the blend (fig. 9)."""
    total = sampler.process.timesteps
    if cfg.mode == "coarse_to_fine":
        starts = [round(total * row / (cfg.rows - 1)) - 1 for row in reversed(range(cfg.rows))]
    else:
        starts = [total // 2 if cfg.interpolate_at is None else cfg.interpolate_at]

    def draw(rows: range) -> Tensor:
        noise, label = seeded_inputs(arch, cfg.seed, world, rows, cfg.label)
        labels = label.expand(cfg.points) if cfg.label and label is not None else None
        mixes = sampler.interpolate(pair, cfg.points, starts[rows[0]], noise, labels, cfg.shared_noise)
        return to_pixels(torch.cat([pair[:1], mixes, pair[1:]]))

    return grid(torch.cat(world.map(draw, len(starts), 1, "rows")), columns=cfg.points + 2)


def evaluate(cfg: EvaluateConfig, world: World) -> None:
    """Score samples against real images, beside a fitted Gaussian and other real images."""
    model, output = open_model(cfg, ".")
    sampler = build_sampler(cfg, model, world)
    real = seen = real_data(cfg, model, cfg.data_dir)
    if cfg.data_dir and model.training:
        try:
            seen = real_data(cfg, model, None)
        except InputError as error:
            warn(f"{cfg.data_dir} stands in for the training images ({error})")
    net = load_feature_net(cfg.features, cfg.feature_weights, real, world)
    count = cfg.count or (50_000 if net.name == "inception" else 1000)
    against = cfg.against or ("train" if net.name == "inception" or len(real.held_out) < 2 else "held-out")
    world.print(f"{real}\n{count:,} samples on {net.name} features, {world}: {output / 'report.png'}")
    if cfg.dry_run:
        return

    make_folder(output)
    cache = cache_folder(cfg.cache_dir or DataSpec.of(model.training).cache_dir)
    scorer = Scorer(net, real, seen.train, against, cfg.stats, cache, cfg.batch_size, world)
    draw = partial(draw_samples, sampler, model.arch, cfg.seed, world, label=cfg.label)
    scored = {"model": scorer.score(draw, count, "sampling"), **scorer.baselines(count)}
    if not world.is_main:
        return
    result = {
        "version": 1,
        "weights": model.origin,
        "sampler": f"{sampler}" + f", guidance {cfg.guidance}" * bool(model.arch.classes),
        "seed": cfg.seed,
        "training_images": seen.name,
        **scorer.summary(scored),
    }
    write_json(output / "eval.json", result)
    write_statistics(output / "reference_stats.npz", scorer.statistics)
    write_statistics(output / "sample_stats.npz", scored["model"].statistics)
    write_report(output / "report.png", result, scored, read_metrics(model.run_dir) if model.run_dir else [])
    print(score_table(result))


def export(cfg: ModelOptions, world: World) -> None:
    """Write the model as a folder for diffusers' DDPMPipeline."""
    model, output = open_model(cfg, "diffusers")
    world.print(f"{model.origin}: {output}")
    if model.arch.classes:
        world.print("DDPMPipeline passes no labels, so unet/ is unconditional; unet_with_labels/ is the whole model.")
    if world.is_main and not cfg.dry_run:
        write_pipeline(output, model, cfg.variance)


def main() -> None:
    launch(*parse([train, sample, evaluate, export], PRESETS, OLD_FLAGS))


if __name__ == "__main__":
    main()
