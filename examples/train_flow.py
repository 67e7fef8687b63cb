"""Flow matching with a transformer, after JiT (Li and He, arXiv 2511.13720): on pixels, latents or other floats.

    python examples/train_flow.py --config demo                       # minutes on a CPU; the same command resumes
    python examples/train_flow.py sample --checkpoint runs/demo/flow --count 100
    python examples/train_flow.py evaluate --checkpoint runs/demo/flow --guidance 1 1.5 2
    python examples/train_flow.py export --checkpoint runs/demo/flow
    python examples/train_flow.py --config small --data-dir photos    # a night on a laptop
    python examples/train_flow.py --config b16 --data-dir imagenet_shards --shard

A straight line runs from noise at t = 0 to an image x at t = 1. Given a point z on it, the network says what x is,
and so which way z must move. Sampling follows those velocities from pure noise. The manual is docs/flow.md.
"""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Generator, Tensor, nn

sys.path.append(str(Path(__file__).resolve().parent.parent))  # finds Quintet from examples/; not needed once installed

from common import Batch, Draw, Run, RunConfig, World, generators, option, rand, randn, run_command
from data.image_sets.dataset import ImageData, ImageSet
from models.ddpm.guidance import Network, dropped
from models.flow.jit import JiT, Shapes
from pipelines.ddpm.averages import WeightAverage
from pipelines.flow import Parts, commands
from pipelines.flow.training import as_latents, load_vae, read_data, set_up

# ----------------------------------------------------------------------------------------------------------------------
# Settings
#
# Each field is a flag: option(default, help). A resumed run may change only those with free=True.
# `RunConfig` (common/config.py) adds --steps, --global-batch and the like.


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """The flags of `train`. The defaults are the paper's B/16."""

    # Data
    data_dir: Path | None = option(None, "images, as for train_ddpm.py; or arrays of floats", free=True)
    builtin_data: Literal["digits", "shapes"] | None = option(None, "data to use if there is no --data-dir", free=True)
    image_size: int = option(256, "side of the images, in pixels", least=1, most=2048)
    image_width: int | None = option(None, "width, if it differs; --image-size is then the height", least=1, most=2048)
    channels: int | None = option(None, "channels of the images, 1 or 3 (default: the data's)", least=1, most=3)
    crop: Literal["center", "random"] = option("center", "where images are cropped")
    flip: bool | None = option(None, "random horizontal flips (default: on for colour images)")
    vae: str | None = option(
        None, "learn the latents of this autoencoder, such as stabilityai/sd-vae-ft-mse", free=True
    )
    val_images: int = option(1000, "images to validate on; with no validation split, at most 20% of the data", least=0)
    cache_dir: Path | None = option(
        None, "folder for decoded images and latents (default: ~/.cache/quintet)", free=True
    )

    # Network
    patch: int = option(16, "side of the square that becomes one token", least=1)
    width: int = option(768, "features of each token", least=4, most=2**14)
    depth: int = option(12, "transformer blocks", least=1, most=256)
    heads: int = option(12, "attention heads in each block", least=1)
    bottleneck: int = option(128, "features that a patch goes through on its way in", least=1)
    class_tokens: int = option(32, "copies of the class that join the patches after a third of the blocks", least=1)
    conditional: bool | None = option(None, "learn the data's classes (default: if it has any)")
    label_dropout: float = option(0.1, "share of the conditions that are dropped, for guidance", least=0, most=1)

    # Flow
    time_mean: float = option(-0.8, "t is the sigmoid of a normal variable with this mean; lower is noisier")
    time_deviation: float = option(0.8, "and with this deviation", least=0)
    noise_scale: float = option(1.0, "deviation of the noise; the paper has 2 at 512 px", least=1e-3)
    least_gap: float = option(0.05, "floor of 1 - t where it divides", least=1e-6, most=1)

    # Optimiser
    lr: float = option(2e-4, "learning rate of AdamW; the paper's is 5e-5 x batch / 256", least=0)
    warmup_steps: int = option(6250, "steps over which the learning rate rises", least=1)
    ema: float = option(0.9999, "decay of the moving average of the weights, which sampling uses", least=0, most=1)
    snapshot_every: int | None = option(None, "steps between snapshots, which --ema-length mixes later", least=1)

    # Sampling: for previews, and as the defaults of `sample` and `evaluate`
    sample_steps: int = option(50, "steps of the sampler", least=1, free=True)
    guidance: float = option(2.9, "strength of classifier-free guidance; 1 is none", least=0, free=True)
    guidance_interval: tuple[float, ...] = option((0.1, 1.0), "lowest and highest t that is guided", least=0, free=True)

    # Validation
    frechet_samples: int | None = option(None, "samples for a Frechet distance at each validation", least=2)
    features: str = option("auto", "the network whose features that distance compares, as in `evaluate`")
    feature_weights: Path | None = option(None, "weights file of that network", free=True)
    best_by: Literal["loss", "frechet"] = option("loss", "the validation score that chooses best.pt")

    global_batch: int = 1024  # a new default for a setting that every script has


# Each is a --config, and lists only what differs from the defaults above.
PRESETS: dict[str, dict[str, Any]] = {
    "smoke": {  # seconds, for ./run conform
        "builtin_data": "shapes",
        "image_size": 8,
        "val_images": 16,
        "patch": 4,
        "width": 16,
        "depth": 3,
        "heads": 2,
        "bottleneck": 8,
        "class_tokens": 2,
        "lr": 5e-3,
        "warmup_steps": 2,
        "sample_steps": 3,
        "steps": 20,
        "global_batch": 12,
        "log_every": 1,
        "eval_every": 10,
        "save_every": 5,
    },
    "demo": {  # minutes on a CPU
        "builtin_data": "digits",
        "image_size": 16,
        "val_images": 2000,
        "patch": 4,
        "width": 64,
        "depth": 3,
        "heads": 2,
        "bottleneck": 32,
        "class_tokens": 1,
        "lr": 6e-3,
        "warmup_steps": 100,
        "sample_steps": 10,
        "guidance": 1.0,  # more makes neater digits, but less varied ones
        "steps": 3000,
        "global_batch": 64,
        "log_every": 20,
        "eval_every": 500,
        "save_every": 500,
    },
    "small": {  # a night on a laptop. For 64 px, add --image-size 64 --patch 8.
        "image_size": 32,
        "patch": 4,
        "width": 192,
        "depth": 6,
        "heads": 3,
        "bottleneck": 64,
        "class_tokens": 1,
        "lr": 1e-3,
        "warmup_steps": 300,
        "sample_steps": 25,
        "guidance": 2.0,
        "snapshot_every": 1000,
        "steps": 50_000,
        "global_batch": 32,
        "eval_every": 1000,
        "save_every": 1000,
    },
    "b16": {"epochs": 600, "snapshot_every": 10_000, "eval_every": 10_000},  # on ImageNet
}

# ----------------------------------------------------------------------------------------------------------------------
# The method. Training, previews, `sample` and `evaluate` all use what is in PARTS.


def load_data(cfg: Config, world: World) -> ImageData:
    """For data of your own, return ImageData.of(name, train, held_out), each split an ImageSet.of(array, labels)."""
    data = read_data(cfg)
    return as_latents(data, cfg, world) if cfg.vae else data


def condition_of(x: Tensor, labels: Tensor, cfg: Config) -> Tensor:
    """What the network is told about the clean samples x (B, C, H, W): a class, a vector or an image for each."""
    return labels


def build_decoder(cfg: Config, device: torch.device) -> Callable[[Tensor], Tensor] | None:
    """From what the network draws to pictures in [-1, 1]. None if it draws those itself."""
    return load_vae(cfg.vae, device).decode if cfg.vae else None


def build_network(shapes: Shapes, cfg: Config) -> nn.Module:
    """Any module from z (B, C, H, W), t (B,) and the condition to the clean x."""
    return JiT(shapes, cfg.patch, cfg.width, cfg.depth, cfg.heads, cfg.bottleneck, cfg.class_tokens)


def velocity(x: Tensor, z: Tensor, t: Tensor, cfg: Config) -> Tensor:
    """At which z must move to reach x at t = 1."""
    time_left = (1 - t).clamp(min=cfg.least_gap)
    return (x - z) / time_left.view(-1, 1, 1, 1)


def flow_loss(net: nn.Module, batch: Batch, cfg: Config, world: World) -> Tensor:
    """The squared error of each sample's velocity: (B,). The network predicts x, which is simpler than noise is."""
    x, condition, t, noise = batch
    z = torch.lerp(cfg.noise_scale * noise, x, t.view(-1, 1, 1, 1))  # t x + (1 - t) noise
    with world.autocast():
        predicted_x = net(z, t, condition)
    error = velocity(predicted_x.float(), z, t, cfg) - velocity(x, z, t, cfg)
    return error.square().mean(dim=(1, 2, 3))


def heun(
    net: Network, noise: Callable[[], Tensor], condition: Tensor | None, steps: int, cfg: Config
) -> Iterator[tuple[Tensor, Tensor]]:
    """Move noise to t = 1. After each step, yield z and the network's x. Any guidance is already inside `net`."""
    z = cfg.noise_scale * noise()  # (B, C, H, W)
    dt = 1 / steps
    for step in range(steps):
        t = torch.full((len(z),), step * dt, device=z.device)
        x = net(z, t, condition).to(z.dtype)
        v = velocity(x, z, t, cfg)
        if step < steps - 1:  # average it with the velocity where it leads; at t = 1 there is none
            next_z = z + dt * v
            next_x = net(next_z, t + dt, condition).to(z.dtype)
            v = (v + velocity(next_x, next_z, t + dt, cfg)) / 2
        z = z + dt * v
        yield z, x


PARTS = Parts(Config, build_network, heun, load_data, condition_of, build_decoder)

# ----------------------------------------------------------------------------------------------------------------------
# Training
#
# A rank is one process, usually with one GPU. `world` has this rank's device, and `world.size` counts the ranks.


def make_batch(x: Tensor, labels: Tensor, rngs: list[Generator], label_dropout: float, cfg: Config) -> Batch:
    """(x, condition, t, noise). Each sample has a generator of its own, so any split over the ranks sees the same."""
    condition = dropped(condition_of(x, labels, cfg), rand(rngs) < label_dropout)
    t = torch.sigmoid(cfg.time_mean + cfg.time_deviation * randn(rngs))  # (B,)
    noise = randn(rngs, *x.shape[1:])
    return x, condition, t, noise


def training_batch(draw: Draw, images: ImageSet, cfg: Config) -> Batch:
    """This rank's part of a step. `draw.items` are its indices into the data set."""
    mirror = rand(draw.rngs) < 0.5 if cfg.flip else None
    x = images.clean(draw.items, draw.rngs, mirror)  # pixels in [-1, 1], or latents
    return make_batch(x, images.labels(draw.items), draw.rngs, cfg.label_dropout, cfg)


def train(cfg: Config, world: World) -> None:
    """Train a model, or go on training it."""
    cfg, setup = set_up(cfg, world, PARTS)  # calls load_data and build_network, and fills in the config's blanks
    net = setup.net
    train_set = setup.data.train
    val_set = setup.data.held_out.subset(cfg.val_images)

    optimizer = torch.optim.AdamW(net.parameters(), betas=(0.9, 0.95), weight_decay=0, fused=True)
    average = WeightAverage(net, cfg.ema, cfg.snapshot_every, cfg.run_dir, world)  # `average.ema` draws the samples

    # Each keyword's state_dict() is saved, and restored on resume. If you add a network or an optimiser, add it here.
    run = Run(cfg, world, setup.metadata, net=net, ema=average.ema, snapshots=average.snapshots, optimizer=optimizer)
    model = run.data_parallel(net)  # DDP; or with --shard, each rank keeps only a part of every weight

    load = partial(training_batch, images=train_set, cfg=cfg)
    for step, micro_batches in run.batches_from(load, len(train_set)):
        lr = cfg.lr * min(step / cfg.warmup_steps, 1)  # then constant: the average does what a decay would
        optimizer.param_groups[0]["lr"] = lr

        for batch in micro_batches:  # as many parts as the memory asks for
            loss = flow_loss(model, batch, cfg, world).mean()  # plain `net` would skip DDP
            run.backward(loss)
            run.log(loss=loss)

        grad_norm = run.step(optimizer)
        run.log(grad_norm=grad_norm, lr=lr)
        average.update(step)

        if cfg.due(step, cfg.eval_every):
            run.log(**validate(average.ema, val_set, cfg, world))
            sample_scores = setup.previews.draw(average.ema, step)  # writes the picture at cfg.preview_path(step)
            run.log(**sample_scores)
            run.log_image("samples", cfg.preview_path(step))

        run.save_if_due(lowest=setup.best_by)  # in every step: after Ctrl-C or a signal, it saves and exits


@torch.no_grad()
def validate(net: nn.Module, images: ImageSet, cfg: Config, world: World) -> dict[str, float]:
    """The loss on held-out images. Each has the same t and noise every time, so the curve shows only the model."""
    if len(images) == 0:
        return {}

    def losses_of(indices: range) -> Tensor:
        batch = make_batch(images.clean(indices), images.labels(indices), generators(indices, "validation"), 0, cfg)
        return flow_loss(net, tuple(tensor.to(world.device) for tensor in batch), cfg, world).cpu()

    batch_size = cfg.micro_batch or math.ceil(cfg.global_batch / world.size)
    losses = torch.cat(world.map(losses_of, len(images), batch_size))  # the ranks share the work
    return {"val_loss": losses.double().mean().item()}


# ----------------------------------------------------------------------------------------------------------------------
# The other commands. Their flags and files are in pipelines/flow/.


def sample(cfg: commands.SampleConfig, world: World) -> None:
    """Draw images, or animate their way from the noise."""
    commands.write_samples(cfg, world, PARTS)


def evaluate(cfg: commands.EvaluateConfig, world: World) -> None:
    """FID, precision and recall; given several guidances, averages or step counts, with the best of them."""
    commands.write_scores(cfg, world, PARTS)


def export(cfg: commands.ExportConfig, world: World) -> None:
    """Write the averaged weights as one small file."""
    commands.write_export(cfg, world, PARTS)


def main() -> None:
    """Read the command line, and run the command that it names (else `train`) on every rank."""
    run_command([train, sample, evaluate, export], PRESETS)


if __name__ == "__main__":
    main()
