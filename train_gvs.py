"""Generative View Synthesis (Habtegebrial et al. 2020): one label map to photos from new viewpoints.

    python train_gvs.py --config demo                            # minutes on a CPU; the same command resumes
    python train_gvs.py --config carla --data-dir carla256x256   # a rank per GPU; also under torchrun and srun
    python train_gvs.py render examples/street.png               # with the shipped model, or a --checkpoint
    python train_gvs.py evaluate --checkpoint runs/carla/gvs
    python train_gvs.py export --checkpoint runs/carla/gvs
    python train_gvs.py prepare --data-dir streets               # made-up ones, in CARLA's layout

A training sample is one street seen by two cameras, the source and the target. Stage 1 trains the semantic uplifting
network (the paper's SUN) to lift the source's label map to a multi-plane image (MPI): a stack of half-transparent
planes, which can be rendered from the target's camera. It predicts K label layers (the input, and what is hidden behind
it) and D planes, each of which shows a mix of those layers. Stage 2 freezes that network, and trains a GAN to paint the
MPI in the style of a photo. Disparity is the shift of a pixel between two views, which grows with 1 / depth.
The manual is docs/gvs.md.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common import Batch, Draw, Run, RunConfig, World, option, rand, randn, run_command
from data.gvs.dataset import SceneSet
from data.gvs.scenes import Sample, stacked
from models.ema import update_ema
from models.gvs.architecture import Architecture
from models.gvs.discriminator import Discriminator, adversarial_loss
from models.gvs.generator import Generated
from models.gvs.layers import power_step
from models.gvs.model import GVS
from models.gvs.renderer import MPI, View, source_inverse_depth
from models.gvs.scores import disparity_error, pixel_error, pixel_weights
from models.gvs.warps import Shift
from models.muon import AdamAndMuon
from pipelines.gvs import Parts, commands
from pipelines.gvs.options import Data
from pipelines.gvs.training import Setup, set_up, validate

# ----------------------------------------------------------------------------------------------------------------------
# Settings
#
# Each field is a flag: option(default, help). A resumed run may change only those with free=True.
# With unsets="other", giving this flag sets the field `other` to None: the two say one thing in two units.
# `RunConfig` (common/config.py) adds --steps, --global-batch and the like.

Norm = Literal["spectralinstance", "spectral", "instance", "none"]


@dataclass(frozen=True, kw_only=True)
class Config(Data, RunConfig):
    """The flags of `train`. `Data` adds those of the data set."""

    # The two stages. --steps counts both, but --epochs only stage 2. Data with single views skips stage 1.
    sun_epochs: float | None = option(30, "passes over the scenes in stage 1", least=0, unsets="sun_steps")
    sun_steps: int | None = option(None, "steps of stage 1, instead of --sun-epochs", least=0, unsets="sun_epochs")
    epochs: float | None = option(20, "passes over the scenes in stage 2, instead of --steps", least=1e-6, free=True)
    pre_trained_sun: Path | None = option(None, "skip stage 1, and take it from this run or checkpoint", free=True)
    stop_after_sun: bool = option(False, "end with stage 1; the same command without this goes on", free=True)
    global_batch: int = option(16, "pairs per step over all ranks", least=1, most=2**20, unsets="batch_per_rank")
    flip: bool = option(False, "mirror half of the pairs")

    # Stage 1: the uplifting network
    num_layers: int = option(3, "label layers of the MPI, the input among them: the paper's K", least=1, most=16)
    num_planes: int = option(32, "planes of the MPI, evenly spaced in inverse depth", least=1, most=256)
    near_plane: float = option(1.5, "distance of the MPI's nearest plane, in metres", least=1e-3)
    far_plane: float = option(20_000, "distance of the MPI's farthest plane, in metres", least=1e-3)
    sun: Literal["paper", "small", "surfaces", "rays"] = option(
        "paper",
        "the uplifting network: the paper's; a small U-Net; one that predicts depths; or that one for any camera",
    )
    sun_widths: tuple[int, ...] = option(
        Architecture.sun_widths, "channels at each level of the uplifting network", least=1, most=4096
    )
    mpi_encoder_features: int = option(96, "channels of the head of --sun paper", least=1, most=4096)
    embedding_size: int | None = option(None, "size of a class embedding (default: one-hot)", least=1, most=1024)

    # Stage 1: loss and optimiser
    disparity_weight: float = option(0.1, "weight of the disparity error, which is measured at a width of 256", least=0)
    class_balance: float = option(0, "p in each pixel's weight, 1 / (its class's area)^p", least=0, most=1)
    disparity_balance: float = option(0, "the same p for the disparity error", least=0, most=1)
    lr: float = option(4e-4, "peak learning rate of stage 1", least=0)

    # Stage 2: the generator. A style is a vector that a VAE encoder takes from a photo. SPADE (Park et al. 2019)
    # scales and shifts the features at each pixel, by amounts that it predicts from the labels.
    feats_per_layer: int = option(20, "features that the renderer carries for each layer", least=1, most=1024)
    ngf: int = option(64, "base width of the generator's networks", least=1, most=512)
    num_upsampling_layers: Literal["few", "some", "normal", "more", "most"] = option(
        "normal", "how often the generator doubles its picture: 3, 4, 5, 6 or 7 times"
    )
    modulation: Literal["spade", "light", "places", "textures"] = option(
        "spade",
        "how labels steer the generator: SPADE; a 1 x 1 convolution; that with a palette; or a painter of pixels",
    )
    spade_k_size: int = option(3, "kernel size of SPADE's convolutions", least=1, most=9)
    spade_norm: Literal["batch", "none"] = option("batch", "norm before each of the generator's modulations")
    z_dim: int = option(256, "length of a style vector", least=1, most=4096)
    vae: bool = option(True, "sample each style in training; --no-vae takes its mean")
    crop_size: int = option(256, "side that the style encoder resizes photos to, in pixels", least=8, most=1024)
    norm_e: Norm = option("spectralinstance", "norm in the style encoder")
    decoder: Literal["unet", "shallow"] = option("unet", "the network from rendered features to colours")

    # Stage 2: the discriminator
    ndf: int = option(64, "base width of the discriminator", least=1, most=512)
    num_d: int = option(3, "scales that the discriminator looks at", least=1, most=6)
    n_layers_d: int = option(4, "hidden layers of the discriminator at each scale", least=1, most=8)
    norm_d: Norm = option("spectralinstance", "norm in the discriminator's hidden layers, except the first")

    # Stage 2: losses and optimisers
    gan_mode: Literal["hinge", "ls", "original"] = option("hinge", "the adversarial loss; ls is least squares")
    lambda_gan: float = option(1, "weight of the generator's adversarial loss", least=0)
    lambda_feat: float = option(10, "weight of matching the discriminator's features", least=0)
    lambda_vgg: float = option(10, "weight of the perceptual loss; 0 needs no pretrained network", least=0)
    lambda_l1: float = option(0, "weight of the pixels' absolute error", least=0)
    pixel_balance: float = option(0, "as --class-balance, for the pixels' error", least=0, most=1)
    lambda_kld: float = option(0.001, "weight of the styles' KL divergence", least=0)
    perceptual: str = option("vgg19.tv_in1k", "the timm network of the perceptual loss")
    perceptual_weights: Path | None = option(None, "weights file of --perceptual, instead of the hub's", free=True)
    gen_lr: float = option(1e-4, "peak learning rate of the generator", least=0)
    muon_lr: float = option(0, "peak rate of Muon for the generator's kernels; 0 leaves them to Adam", least=0)
    disc_lr: float = option(4e-4, "peak learning rate of the discriminator", least=0)
    beta1: float = option(0.9, "decay rate of Adam's first moment for the generator", least=0, most=0.999)
    eps: float = option(1e-8, "Adam's epsilon; a larger one keeps rounding noise from moving idle weights", least=0)
    ema: float = option(0.999, "decay of the moving average of the generator's weights", least=0, most=1)

    def due(self, step: int, every: int) -> bool:
        """The end of stage 1 is logged, validated and saved like the end of the run."""
        return super().due(step, every) or step == self.sun_steps


# Networks that a CPU can train, and a loss that needs no download.
SMALL = {
    "sun": "small",
    "num_upsampling_layers": "few",
    "modulation": "light",
    "spade_norm": "none",
    "norm_e": "none",
    "decoder": "shallow",
    "lambda_vgg": 0,
    "lambda_l1": 100,
    "num_d": 2,
    "n_layers_d": 3,
}

# Seconds, for tests.
SMOKE = {
    "builtin_scenes": 12,
    "test_scenes": 4,
    "height": 12,
    "width": 16,
    "num_planes": 4,
    "num_layers": 2,
    "ngf": 2,
    "sun_widths": (4, 8),
    "feats_per_layer": 4,
    "z_dim": 4,
    "crop_size": 8,
    "ndf": 4,
    "num_d": 2,
    "n_layers_d": 2,
    "lambda_vgg": 0,
    "lambda_l1": 10,
    "lr": 4e-3,
    "gen_lr": 2e-3,
    "sun_steps": 10,
    "steps": 20,
    "global_batch": 12,
    "log_every": 1,
    "eval_every": 10,
    "save_every": 5,
}

# Minutes on a CPU.
CPU = {
    **SMALL,
    "ngf": 12,
    "feats_per_layer": 8,
    "z_dim": 16,
    "crop_size": 32,
    "ndf": 8,
    "gen_lr": 3e-3,
    "beta1": 0.8,
    "global_batch": 4,
    "procs": 1,
    "log_every": 20,
    "eval_every": 400,
    "save_every": 200,
}

# For one fixed camera: an hour or two on a CPU.
TOWNS = {
    **CPU,
    "scenery": "town",
    "builtin_scenes": 1800,
    "test_scenes": 300,
    "val_scenes": 60,
    "height": 128,
    "width": 128,
    "sun": "surfaces",
    "sun_widths": (16, 24, 40, 56, 64, 64),
    "num_layers": 2,
    "near_plane": 2.0,
    "class_balance": 0.5,
    "disparity_balance": 0.5,
    "disparity_weight": 1.0,
    "lr": 3e-3,
    "num_upsampling_layers": "some",
    "modulation": "places",
    "ngf": 16,
    "crop_size": 64,
    "ndf": 16,
    "lambda_l1": 20,
    "pixel_balance": 0.4,
    "lambda_feat": 3,
    "gen_lr": 1.5e-3,
    "disc_lr": 1e-3,
    "beta1": 0.5,
    "ema": 0.995,
    "procs": None,
    "sun_steps": 3500,
    "steps": 9100,
    "eval_every": 500,
}

# The shipped model, for any camera: two or three hours on a CPU.
DRIVES = {
    **TOWNS,
    "scenery": "drives",
    "builtin_scenes": 2400,
    "sun": "rays",
    "sun_widths": (16, 24, 48, 72, 96, 96),
    "modulation": "textures",
    "ngf": 24,
    "lambda_gan": 0,  # the adversarial loss makes so small a painter draw blotches; feature matching stays
    "gen_lr": 3e-3,
    "muon_lr": 0.01,
    "beta1": 0.9,
    "sun_steps": 12_500,
    "steps": 25_500,
    "eval_every": 1000,
    "save_every": 500,
}

# Each is a --config, and lists only what differs from the defaults above, which are the paper's.
PRESETS: dict[str, Mapping[str, Any]] = {
    "smoke": {**SMALL, **SMOKE},
    "spade-smoke": {**SMOKE, "mpi_encoder_features": 8, "eps": 1e-3, "lr": 1e-3, "gen_lr": 5e-4},
    "towns-smoke": {
        **SMALL,
        **SMOKE,
        "sun": "surfaces",
        "modulation": "places",
        "disparity_balance": 0.5,
        "pixel_balance": 0.4,
    },
    "drives-smoke": {**SMALL, **SMOKE, "sun": "rays", "modulation": "textures", "muon_lr": 0.01},
    "demo": {
        **CPU,
        "builtin_scenes": 360,
        "height": 64,
        "width": 64,
        "num_planes": 16,
        "sun_widths": (16, 32, 48, 64),
        "lr": 4e-3,
        "class_balance": 0.6,
        "sun_steps": 800,
        "steps": 1800,
    },
    "towns": TOWNS,
    "drives": DRIVES,
    "camvid": {**CPU, "classes": "camvid", "height": 48, "width": 64, "val_scenes": 6, "flip": True, "steps": 1300},
    "carla": {},
    "cityscapes": {"height": 256, "width": 512, "disparity_weight": 0.5},
    "vkitti": {"height": 192, "width": 640, "disparity_weight": 0.5},
}

# ----------------------------------------------------------------------------------------------------------------------
# The method: its networks, batch and losses
#
# A rank is one process, usually with one GPU. `world` has this rank's device, and `world.size` counts the ranks.
# DDP (DistributedDataParallel) averages their gradients.


def build_network(arch: Architecture, cfg: Config) -> GVS:
    """The model: `.sun` is the uplifting network, and `.generator` paints. `cfg` is there for settings that you add."""
    return GVS(arch)


# `render` and `evaluate` build this model too.
PARTS = Parts(Config, build_network)


def training_batch(draw: Draw, data: SceneSet, cfg: Config, stage: int) -> Batch:
    """This rank's batch for one step: the fields of a `Sample`, and last the noise that styles are sampled with.

    labels, target_labels  (B, H, W), class numbers in the source and the target view
    camera                 (B, 4), the intrinsics
    t                      (B, 3): a point at X in the source camera's frame is at X + t in the target's
    disparity_scale        (B,), which turns an inverse depth into a disparity, as a share of the width
    inverse_depth          (B, H, W) of the source view; only in stage 1
    photo, target_photo    (B, 3, H, W), uint8; only in stage 2
    noise                  (B, z_dim)

    `draw.items` are this rank's indices into the data set. Each has a random generator of its own in `draw.rngs`, so
    any split over the ranks sees the same batch.
    """
    pairs = []
    for item, rng in zip(draw.items.tolist(), draw.rngs, strict=True):
        scene = data.train[item]
        views = scene.random_pair(rng)
        pairs.append(data.reader.sample(scene, views, depth=(stage == 1), photos=(stage == 2)))
    if cfg.flip:
        pairs = [pair.mirrored() if u < 0.5 else pair for pair, u in zip(pairs, rand(draw.rngs), strict=True)]

    noise = randn(draw.rngs, cfg.z_dim) if cfg.vae else torch.zeros(len(pairs), cfg.z_dim)
    return *stacked(pairs), noise


def uplifting_losses(mpi: MPI, pair: Sample, arch: Architecture, cfg: Config) -> dict[str, Tensor]:
    """Stage 1, each (B,): the labels' cross-entropy in the target view, and the disparity error in the source view."""
    rho = arch.inverse_depths(pair.t.device)  # (D,): 1 / depth of each plane
    warp = Shift(pair.camera, pair.t, rho, arch.size)  # moves each plane to where the target's camera sees it
    target_view = View(mpi, warp)

    is_unlabelled = pair.target_labels >= arch.num_classes
    true_classes = pair.target_labels.masked_fill(is_unlabelled, 0)  # any class will do: such a pixel weighs 0 below
    probability = target_view.chance_of(true_classes)  # (B, H, W), of each pixel's true class
    log_probability = (probability + 1e-4).log()

    weights = pixel_weights(pair.target_labels, arch.num_classes, cfg.class_balance)
    semantics = -(weights * log_probability).sum(dim=(1, 2)) / weights.sum(dim=(1, 2)).clamp(min=1e-6)

    pixels_per_rho = 256 * pair.disparity_scale  # disparity is measured as if the picture were 256 wide
    depth_weights = pixel_weights(pair.labels, arch.num_classes, cfg.disparity_balance) if cfg.disparity_balance else 1
    disparity = disparity_error(source_inverse_depth(mpi, rho), pair.inverse_depth, pixels_per_rho, depth_weights)
    return {"loss": semantics + cfg.disparity_weight * disparity, "semantics": semantics, "disparity": disparity}


def gan_losses(fake: Generated, judged: list[list[Tensor]], perceived: Tensor | None, cfg: Config) -> dict[str, Tensor]:
    """Stage 2, each (B,): "loss" is the generator's, and "d_loss" the discriminator's.

    `judged` is the discriminator's output for the fake photos followed by the real ones: at each scale, its hidden
    layers and last its scores. `perceived` is the perceptual loss, if there is one.
    """
    by_scale = []
    for layers in judged:
        halves = [layer.chunk(2) for layer in layers]  # (fake, real) of each layer
        fake_scores, real_scores = halves[-1]  # each (B, 1, h, w)

        on_fake = adversarial_loss(fake_scores, real=False, mode=cfg.gan_mode)
        on_real = adversarial_loss(real_scores, real=True, mode=cfg.gan_mode)
        d_loss = on_fake + on_real

        if cfg.gan_mode == "hinge":
            adversarial = -fake_scores.float().mean(dim=(1, 2, 3))
        else:
            adversarial = adversarial_loss(fake_scores, real=True, mode=cfg.gan_mode)

        # Feature matching: the L1 distance between the hidden layers on the fake and on the real photo.
        by_layer = []
        for fake_features, real_features in halves[:-1]:
            difference = fake_features - real_features.detach()
            by_layer.append(difference.abs().mean(dim=(1, 2, 3), dtype=torch.float32))
        matching = torch.stack(by_layer).sum(dim=0)

        by_scale.append(torch.stack([d_loss, adversarial, matching]))
    d_loss, adversarial, matching = torch.stack(by_scale).mean(dim=0)  # (scales, 3, B) to three of (B,)

    mean, log_variance = fake.styles.unbind(dim=1)
    kl = (mean.square() + log_variance.exp() - log_variance - 1).sum(dim=1) / 2  # from N(0, I), as in a VAE
    kl_weight = cfg.lambda_kld if cfg.vae else 0.0

    loss = cfg.lambda_gan * adversarial + cfg.lambda_feat * matching + kl_weight * kl
    losses = {"loss": loss, "d_loss": d_loss, "matching": matching, "kl": kl}
    if perceived is not None:
        losses["loss"] = loss + cfg.lambda_vgg * perceived
        losses["perceptual"] = perceived
    return losses


def with_added_losses(
    losses: dict[str, Tensor], fake: Generated, real: Tensor, labels: Tensor, num_classes: int, cfg: Config
) -> dict[str, Tensor]:
    """What our small presets add to the paper's loss: the pixels' error, and any losses that the generator brings."""
    pixels = pixel_error(fake.photos, real, labels, num_classes, cfg.pixel_balance)
    loss = losses["loss"] + cfg.lambda_l1 * pixels + sum(fake.own_losses.values())
    return losses | {"loss": loss, "pixels": pixels} | fake.own_losses


def lr_factor(cfg: Config, step: int) -> float:
    """The share of its peak that each learning rate has: 1 for half of a stage, then a linear decay to 0."""
    sun_steps = cfg.sun_steps or 0
    if step <= sun_steps:
        steps_done = step - 0.5
        stage_steps = sun_steps
    else:
        steps_done = step - sun_steps - 0.5
        stage_steps = cfg.steps - sun_steps
    return min(1, 2 - 2 * steps_done / stage_steps)


# ----------------------------------------------------------------------------------------------------------------------
# Training


def train(cfg: Config, world: World) -> None:
    """Train both stages, or go on with either."""
    cfg, setup = set_up(cfg, world, PARTS)  # loads the data, calls build_network, and fills in the config's blanks
    net = setup.model

    # The optimiser trains `gen`. `net.generator` is its moving average, which validation and `render` use.
    gen = copy.deepcopy(net.generator)
    net.generator.eval().requires_grad_(False)
    disc: Any = Discriminator(net.arch.num_classes, cfg.ndf, cfg.num_d, cfg.n_layers_d, cfg.norm_d)
    disc.to(world.device, memory_format=torch.channels_last)

    sun_optimizer = adam(net.sun, beta1=0.9, eps=cfg.eps)
    make_optimizer = adam_and_muon if cfg.muon_lr else adam
    gen_optimizer = make_optimizer(gen, beta1=cfg.beta1, eps=cfg.eps)
    disc_optimizer = adam(disc, beta1=0.0, eps=cfg.eps)

    # Each keyword's state_dict() is saved, and restored on resume. If you add a network or an optimiser, add it here.
    run = Run(
        cfg,
        world,
        setup.metadata,
        model=net,
        gen=gen,
        disc=disc,
        sun_optimizer=sun_optimizer,
        gen_optimizer=gen_optimizer,
        disc_optimizer=disc_optimizer,
    )
    if cfg.sun_steps:
        train_sun(run, setup, sun_optimizer, cfg)
    train_gan(run, setup, gen, disc, (gen_optimizer, disc_optimizer), cfg)


def train_sun(run: Run, setup: Setup, optimizer: Optimizer, cfg: Config) -> None:
    """Stage 1: the uplifting network learns the street's geometry from the target view's labels, and from depth."""
    net = setup.model
    data = setup.data
    ddp_sun = run.data_parallel(net.sun)

    load = partial(training_batch, data=data, cfg=cfg, stage=1)
    for step, micro_batches in run.batches_from(load, len(data.train), until=cfg.sun_steps):
        lr = cfg.lr * lr_factor(cfg, step)
        optimizer.param_groups[0]["lr"] = lr

        for *tensors, _noise in micro_batches:  # just one, unless --micro-batch splits the batch
            pair = Sample(*tensors)
            with run.world.autocast():
                mpi = ddp_sun(pair.labels, pair.camera)  # plain `net.sun` would skip DDP
            losses = means(uplifting_losses(mpi, pair, net.arch, cfg))
            run.backward(losses["loss"])
            run.log(**losses)

        grad_norm = run.step(optimizer)
        run.log(grad_norm=grad_norm, stage=1, lr=lr)

        if cfg.due(step, cfg.eval_every):
            run.log(**validate(net, data, cfg.preview_path(step), run.world, paints=False))
            run.log_image("samples", cfg.preview_path(step))

        run.save_if_due()  # in every step: after Ctrl-C or a signal, it saves and exits


def train_gan(
    run: Run, setup: Setup, gen: nn.Module, disc: nn.Module, optimizers: tuple[Optimizer, Optimizer], cfg: Config
) -> None:
    """Stage 2: the generator learns to paint the target view, from the source's labels and the source photo's style."""
    net = setup.model
    data = setup.data
    gen_optimizer, disc_optimizer = optimizers
    frozen_sun = run.data_parallel(net.sun.eval().requires_grad_(False))
    ddp_gen = run.data_parallel(gen)
    ddp_disc = run.data_parallel(disc)

    load = partial(training_batch, data=data, cfg=cfg, stage=2)
    for step, micro_batches in run.batches_from(load, len(data.train)):
        lr = cfg.gen_lr * lr_factor(cfg, step)
        gen_optimizer.param_groups[0]["lr"] = lr
        if cfg.muon_lr:
            gen_optimizer.param_groups[-1]["muon_lr"] = cfg.muon_lr * lr_factor(cfg, step)
        disc_optimizer.param_groups[0]["lr"] = cfg.disc_lr * lr_factor(cfg, step)

        for *tensors, noise in micro_batches:
            pair = Sample(*tensors)
            style_photo = pair.photo / 127.5 - 1  # (B, 3, H, W) in [-1, 1]
            real = pair.target_photo / 127.5 - 1
            with run.world.autocast():
                mpi = frozen_sun(pair.labels, pair.camera)
                fake = ddp_gen(mpi, style_photo, noise, pair.camera, pair.t)
                judged = ddp_disc(pair.target_labels.repeat(2, 1, 1), torch.cat([fake.photos, real]))
                perceived = setup.perceptual(fake.photos, real) if setup.perceptual else None
            losses = gan_losses(fake, judged, perceived, cfg)
            losses = with_added_losses(losses, fake, real, pair.target_labels, net.arch.num_classes, cfg)
            losses = means(losses)

            # One forward serves both networks: each loss goes only to its own network's weights.
            run.backward(losses["d_loss"], only=disc, retain_graph=True)
            run.backward(losses["loss"], only=gen)
            run.log(**losses)

        grad_norm = run.step(gen_optimizer)
        d_grad_norm = run.step(disc_optimizer)
        run.log(grad_norm=grad_norm, d_grad_norm=d_grad_norm, stage=2, lr=lr)
        power_step(gen, disc)  # spectral norm iterates once a step, so that --micro-batch does not change it
        update_ema(net.generator, gen, step - (cfg.sun_steps or 0), cfg.ema, buffers=True)

        if cfg.due(step, cfg.eval_every):
            run.log(**validate(net, data, cfg.preview_path(step), run.world, paints=True))
            run.log_image("samples", cfg.preview_path(step))

        run.save_if_due()  # no score ranks a GAN's checkpoints, so there is no best.pt


def adam(net: nn.Module, beta1: float, eps: float) -> Optimizer:
    """The loops set its learning rate in every step."""
    # Adam refuses an empty list but takes an empty group. With single views `net.sun` has no parameters.
    groups = [{"params": list(net.parameters())}]
    return torch.optim.Adam(groups, betas=(beta1, 0.999), eps=eps, fused=True)


def adam_and_muon(net: nn.Module, beta1: float, eps: float) -> Optimizer:
    """Not the paper's. With Muon on its convolutions' kernels, a small network learns in fewer steps."""
    kernels: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    for parameter in net.parameters():
        is_kernel = parameter.ndim == 4 and parameter.shape[2] > 1
        (kernels if is_kernel else others).append(parameter)
    optimizer = AdamAndMuon([others], kernels)
    optimizer.param_groups[0].update(betas=(beta1, 0.98), eps=eps)
    return optimizer


def means(losses: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each loss (B,) as its mean over the pairs."""
    return {name: values.mean() for name, values in losses.items()}


# ----------------------------------------------------------------------------------------------------------------------
# The other commands. Their flags and files are in pipelines/gvs/.


def prepare(cfg: commands.PrepareConfig, world: World) -> None:
    """Write made-up streets to --data-dir, in the CARLA layout. The same command goes on where it stopped."""
    commands.write_prepared(cfg, world)


def render(cfg: commands.RenderConfig, world: World) -> None:
    """Fly through label maps, or photos with their --depth: a frame for each camera of a path, and a GIF."""
    commands.write_views(cfg, world, PARTS)


def evaluate(cfg: commands.EvaluateConfig, world: World) -> None:
    """Score photos, labels and disparity on unseen scenes, each beside its trivial baseline."""
    commands.write_scores(cfg, world, PARTS)


def export(cfg: commands.ExportConfig, world: World) -> None:
    """Write a run's model alone, as a small file to share. --checkpoint takes it."""
    commands.write_export(cfg, world, PARTS)


def main() -> None:
    """Read the command line, and run the command that it names (else `train`) on every rank."""
    # OLD_FLAGS accepts the flag names of the original code. Your own copy can leave it out.
    run_command([train, prepare, render, evaluate, export], PRESETS, commands.OLD_FLAGS)


if __name__ == "__main__":
    main()
