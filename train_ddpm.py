"""DDPM (Ho, Jain and Abbeel, arXiv 2006.11239): train a diffusion model on images, sample from it, score it.

    python train_ddpm.py sample                                # digits from the shipped model
    python train_ddpm.py --config demo                         # minutes on a CPU; the same command resumes
    python train_ddpm.py --config cifar10 --data-dir datasets  # a rank per GPU; also under torchrun and srun
    python train_ddpm.py sample --checkpoint runs/demo/ddpm --count 64
    python train_ddpm.py evaluate --checkpoint runs/demo/ddpm
    python train_ddpm.py evaluate --samples theirs.npz --data-dir photos
    python train_ddpm.py export --checkpoint runs/demo/ddpm    # for diffusers

An image x0 gets the noise of a random step t, and a U-Net learns to say what noise was added. Sampling starts from pure
noise and removes it step by step. Equation numbers are the paper's. The manual is docs/ddpm.md.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from common import Batch, Draw, Run, RunConfig, World, generators, option, rand, randn, run_command
from data.image_sets.dataset import ImageSet
from models.ddpm.diffusion import Diffusion
from models.ddpm.sampler import Sampler
from models.ddpm.unet import Architecture, UNet
from pipelines.ddpm import Parts, commands
from pipelines.ddpm.averages import WeightAverage
from pipelines.ddpm.training import set_up

# ----------------------------------------------------------------------------------------------------------------------
# Settings
#
# Each field is a flag: option(default, help). A resumed run may change only those with free=True.
# `RunConfig` (common/config.py) adds --steps, --global-batch and the like.


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """The flags of `train`."""

    # Data
    data_dir: Path | None = option(None, "images: a folder, zip, tars, parquet, arrays or a known data set", free=True)
    dataset: Literal["cifar10", "cifar100", "celeba", "lsun", "mnist", "imagenet32", "folder"] | None = option(
        None, "the data set to take, if --data-dir holds several", free=True
    )
    builtin_data: Literal["digits", "pen-digits", "shapes"] | None = option(
        None, "data to use if there is no --data-dir", free=True
    )
    image_size: int | None = option(
        None, "side of the images, in pixels (default: --checkpoint's, else 32)", least=1, most=2048
    )
    image_width: int | None = option(None, "width, if it differs; --image-size is then the height", least=1, most=2048)
    channels: int | None = option(None, "channels of the images, 1 or 3 (default: the data's)", least=1, most=3)
    crop: Literal["center", "random", "ddim"] = option(
        "center", "where images are cropped; ddim is that paper's CelebA crop"
    )
    flip: bool | None = option(None, "random horizontal flips (default: on for colour images, off for grey ones)")
    val_images: int = option(1000, "images to validate on; with no validation split, at most 20% of the data", least=0)
    hold_out: bool = option(True, "with no validation split, hold one out; else there is no best.pt", free=True)
    cache_dir: Path | None = option(None, "folder for decoded images (default: ~/.cache/quintet)", free=True)
    cache_shards: bool = option(False, "decode tar shards into that folder once, instead of reading them in place")

    # Network
    checkpoint: str | None = option(
        None, "a model to fine-tune; its sizes and diffusion settings apply, not its --dropout"
    )
    widths: tuple[int, ...] = option((128, 256, 256, 256), "channels at each level of the U-Net", least=1, most=8192)
    blocks: int = option(2, "residual blocks at each level of the U-Net", least=1, most=8)
    attention_at: tuple[int, ...] = option((16,), "sides of the feature maps that get attention, in pixels", least=1)
    groups: int = option(32, "groups of each GroupNorm", least=1)
    dropout: float = option(0.1, "dropout rate inside each residual block", least=0, most=0.9)
    conditional: bool | None = option(None, "learn the data's classes (default: only if --checkpoint has classes)")
    label_dropout: float = option(0.1, "share of the labels that are replaced by the null class", least=0, most=1)

    # Diffusion
    timesteps: int = option(1000, "diffusion steps, the paper's T", least=2, most=100_000)
    schedule: Literal["linear", "cosine"] = option("linear", "how the noise grows over the diffusion steps")
    prediction: Literal["noise", "v"] = option("noise", "the network's target: the noise, or the velocity v")

    # Optimiser
    lr: float = option(2e-4, "peak learning rate of AdamW", least=0)
    lr_decay: Literal["cosine", "constant"] = option("cosine", "learning rate after the warm-up; cosine ends at 0")
    warmup_steps: int = option(1000, "steps over which the learning rate rises; at most half of the run", least=0)
    warmup_from: float = option(0.1, "share of --lr that the warm-up starts at", least=0, most=1)
    beta2: float = option(0.999, "decay rate of AdamW's second moment", least=0, most=0.999999)
    weight_decay: float = option(0.01, "weight decay of AdamW", least=0)
    clip: float = option(1.0, "largest gradient norm; 0 does not clip", least=0)
    ema: float = option(0.9999, "decay of the moving average of the weights, which sampling uses", least=0, most=1)
    snapshot_every: int | None = option(None, "steps between snapshots, which --ema-length mixes later", least=1)

    # Validation
    frechet_samples: int | None = option(None, "samples for a Frechet distance at each validation", least=2)
    features: str = option("auto", "the network whose features that distance compares, as in `evaluate`")
    feature_weights: Path | None = option(None, "weights file of that network", free=True)
    best_by: Literal["loss", "frechet"] = option("loss", "the validation score that chooses best.pt")


# The paper trains on every training image, with this optimiser. The defaults above are not the paper's.
PAPER = {"hold_out": False, "lr_decay": "constant", "warmup_steps": 5000, "warmup_from": 0, "weight_decay": 0}

# Each is a --config, and lists only what differs from the defaults above.
PRESETS: dict[str, Mapping[str, Any]] = {
    "smoke": {  # seconds, for tests
        "builtin_data": "shapes",
        "image_size": 8,
        "val_images": 16,
        "widths": (8, 16),
        "blocks": 1,
        "attention_at": (4,),
        "groups": 2,
        "dropout": 0,
        "steps": 20,
        "global_batch": 12,
        "lr": 2e-3,
        "warmup_steps": 4,
        "log_every": 1,
        "eval_every": 10,
        "save_every": 5,
    },
    "demo": {  # minutes on a CPU
        "builtin_data": "digits",
        "image_size": 16,
        "val_images": 2000,
        "widths": (16, 32, 32),
        "blocks": 1,
        "attention_at": (),
        "groups": 4,
        "dropout": 0,
        "schedule": "cosine",
        "prediction": "v",
        "steps": 1600,
        "global_batch": 64,
        "lr": 6e-3,
        "warmup_steps": 30,
        "beta2": 0.99,
        "weight_decay": 0,
        "log_every": 20,
        "eval_every": 400,
        "save_every": 400,
    },
    "digits": {  # the shipped model
        "builtin_data": "pen-digits",
        "image_size": 28,
        "conditional": True,
        "widths": (16, 32, 64),
        "blocks": 1,
        "attention_at": (),
        "groups": 4,
        "dropout": 0,
        "schedule": "cosine",
        "prediction": "v",
        "steps": 5000,
        "global_batch": 32,
        "lr": 4e-3,
        "warmup_steps": 100,
        "beta2": 0.99,
        "weight_decay": 0,
        "eval_every": 1000,
        "save_every": 1000,
    },
    "cifar10": {**PAPER, "dataset": "cifar10", "image_size": 32, "steps": 800_000},
    "celeba": {"dataset": "celeba", "image_size": 64, "epochs": 50, "lr": 3e-4},  # KimRass/DDPM's example
    "lsun": {
        **PAPER,
        "dataset": "lsun",
        "image_size": 256,
        "widths": (128, 128, 256, 256, 512, 512),
        "dropout": 0,
        "steps": 1_200_000,
        "global_batch": 64,
        "lr": 2e-5,
    },
}

# ----------------------------------------------------------------------------------------------------------------------
# The method: its network, sampler, batch and loss
#
# A rank is one process, usually with one GPU. `world` has this rank's device, and `world.size` counts the ranks.
# DDP (DistributedDataParallel) averages their gradients.


def build_network(arch: Architecture, cfg: Config) -> nn.Module:
    """Any module from x_t (B, C, H, W), t (B,) and labels (B,) to (B, C, H, W). `cfg` is for settings that you add."""
    return UNet(arch)


# What previews, `sample` and `evaluate` take from this script. Put a Sampler subclass of your own here.
PARTS = Parts(Config, build_network, Sampler)


def training_batch(draw: Draw, images: ImageSet, cfg: Config, no_label: int) -> Batch:
    """This rank's (x0, t, noise, labels) for one step. `no_label` is the null class.

    `draw.items` are this rank's indices into the data set. Each has a random generator of its own in `draw.rngs`, so
    any split over the ranks sees the same batch.
    """
    u_flip, u_label, u_time = rand(draw.rngs, 3).T  # each (B,), uniform in [0, 1)
    mirror = u_flip < 0.5 if cfg.flip else None
    x0 = images.clean(draw.items, draw.rngs, mirror)  # (B, C, H, W), in [-1, 1]

    # Classifier-free guidance needs a network that can also denoise without the label.
    labels = images.labels(draw.items)
    labels = labels.masked_fill(u_label < cfg.label_dropout, no_label)

    # Stratified sampling: slot i of the global batch draws t from the i-th of global_batch equal parts of [0, T).
    # Images are shuffled into the slots, so each one's t is still uniform, and the gradient is steadier.
    slots = torch.tensor(draw.slots)
    t = ((slots + u_time.double()) * cfg.timesteps / cfg.global_batch).long()  # (B,); the paper counts from 1

    noise = randn(draw.rngs, *x0.shape[1:])
    return x0, t, noise, labels


def denoising_loss(net: nn.Module, diffusion: Diffusion, batch: Batch, world: World) -> Tensor:
    """The simplified objective (eq. 14) of each image: (B,)."""
    x0, t, noise, labels = batch
    x_t = diffusion.noised(x0, t, noise)  # eq. 4: sqrt(alpha_bar) x0 + sqrt(1 - alpha_bar) noise
    target = diffusion.target(x0, t, noise)  # the noise, or v = sqrt(alpha_bar) noise - sqrt(1 - alpha_bar) x0
    with world.autocast():
        output = net(x_t, t, labels)
    return (output.float() - target).square().mean(dim=(1, 2, 3))


def learning_rate(cfg: Config, step: int) -> float:
    """A linear warm-up, then a constant or a cosine decay. A function of the step has no state to save."""
    steps_done = step - 1
    warmup = min(cfg.warmup_steps, cfg.steps // 2)
    if steps_done < warmup:
        return cfg.lr * (cfg.warmup_from + (1 - cfg.warmup_from) * steps_done / warmup)
    if cfg.lr_decay == "constant":
        return cfg.lr
    progress = (steps_done - warmup) / (cfg.steps - warmup)
    return cfg.lr * (1 + math.cos(math.pi * progress)) / 2


# ----------------------------------------------------------------------------------------------------------------------
# Training


def train(cfg: Config, world: World) -> None:
    """Train a model, or go on training it."""
    cfg, setup = set_up(cfg, world, PARTS)  # loads the data, calls build_network, and fills in the config's blanks
    net = setup.net
    train_set = setup.data.train
    val_set = setup.data.held_out.subset(cfg.val_images)
    no_label = len(setup.arch.classes)  # the null class comes after the real ones

    diffusion = Diffusion(setup.process).to(world.device)  # the noise schedule's tables
    optimizer = torch.optim.AdamW(net.parameters(), betas=(0.9, cfg.beta2), weight_decay=cfg.weight_decay, fused=True)
    average = WeightAverage(net, cfg.ema, cfg.snapshot_every, cfg.run_dir, world)  # `average.ema` draws the samples

    # Each keyword's state_dict() is saved, and restored on resume. If you add a network or an optimiser, add it here.
    run = Run(cfg, world, setup.metadata, net=net, ema=average.ema, snapshots=average.snapshots, optimizer=optimizer)
    model = run.data_parallel(net)

    load = partial(training_batch, images=train_set, cfg=cfg, no_label=no_label)
    for step, micro_batches in run.batches_from(load, len(train_set)):
        lr = learning_rate(cfg, step)
        optimizer.param_groups[0]["lr"] = lr  # a function of the step, so there is no scheduler

        for batch in micro_batches:  # just one, unless --micro-batch splits the batch
            loss = denoising_loss(model, diffusion, batch, world).mean()  # plain `net` would skip DDP
            run.backward(loss)
            run.log(loss=loss)

        grad_norm = run.step(optimizer, max_norm=cfg.clip)
        run.log(grad_norm=grad_norm, lr=lr)
        average.update(step)

        if cfg.due(step, cfg.eval_every):
            run.log(**validate(average.ema, diffusion, val_set, no_label, cfg, world))
            sample_scores = setup.previews.draw(average.ema, step)  # writes the picture at cfg.preview_path(step)
            run.log(**sample_scores)
            run.log_image("samples", cfg.preview_path(step))

        run.save_if_due(lowest=setup.best_by)  # in every step: after Ctrl-C or a signal, it saves and exits


@torch.no_grad()
def validate(
    net: nn.Module, diffusion: Diffusion, images: ImageSet, no_label: int, cfg: Config, world: World
) -> dict[str, float]:
    """The loss on held-out images. Each has the same t and noise every time, so the curve shows only the model."""
    if len(images) == 0:
        return {}

    def losses_of(indices: range) -> Tensor:
        # The fractional parts of index * golden ratio cover [0, 1) evenly, however many images there are.
        u_time = (torch.tensor(indices) * (math.sqrt(5) - 1) / 2).frac()
        t = (u_time * cfg.timesteps).long()
        x0 = images.clean(indices)
        noise = randn(generators(indices, "validation"), *x0.shape[1:])
        labels = images.labels(indices)  # -1 where the data has none; an unconditional network ignores them
        labels = labels.masked_fill(labels < 0, no_label)
        batch = tuple(tensor.to(world.device) for tensor in (x0, t, noise, labels))
        return denoising_loss(net, diffusion, batch, world).cpu()

    training_batch_size = cfg.micro_batch or math.ceil(cfg.global_batch / world.size)
    batch_size = 2 * training_batch_size  # no activations are kept, so more images fit
    losses = torch.cat(world.map(losses_of, len(images), batch_size))  # the ranks share the work
    return {"val_loss": losses.double().mean().item()}


# ----------------------------------------------------------------------------------------------------------------------
# The other commands. Their flags and files are in pipelines/ddpm/.


def sample(cfg: commands.SampleConfig, world: World) -> None:
    """Draw images, animate their denoising, interpolate between two, or fill a hole."""
    commands.write_samples(cfg, world, PARTS)


def evaluate(cfg: commands.EvaluateConfig, world: World) -> None:
    """FID, precision, recall, Inception score and bits per dimension, of a model or of anyone's samples."""
    commands.write_scores(cfg, world, PARTS)


def export(cfg: commands.ExportConfig, world: World) -> None:
    """Write the model as a folder for diffusers' DDPMPipeline, or as one small file."""
    commands.write_export(cfg, world, PARTS)


def main() -> None:
    """Read the command line, and run the command that it names (else `train`) on every rank."""
    # OLD_FLAGS accepts the flag names of the original code. Your own copy can leave it out.
    run_command([train, sample, evaluate, export], PRESETS, commands.OLD_FLAGS)


if __name__ == "__main__":
    main()
