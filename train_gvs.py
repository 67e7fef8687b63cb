"""Generative View Synthesis (Habtegebrial et al. 2020): one label map to photos from new viewpoints.

    python train_gvs.py --config demo                       # minutes on a CPU; the same command resumes
    python train_gvs.py render map.png --checkpoint runs/demo/gvs --style photo.jpg --path circle
    python train_gvs.py --config carla --data-dir carla256x256   # a rank per GPU; also under torchrun and srun
    python train_gvs.py evaluate --checkpoint runs/carla/gvs

Stage 1 learns to lift a label map to layers on the planes of a multi-plane image. Stage 2 learns to paint those layers
in a photo's style, as a GAN. The manual is docs/gvs.md.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from common.checkpoint_file import run_checkpoints
from common.checkpoints import Checkpoints
from common.cli import parse
from common.config import Options, RunConfig, inputs, option
from common.errors import InputError, warn
from common.files import make_folder, write_json
from common.guard import StepGuard
from common.launch import launch
from common.loader import Batch, Draw, batches
from common.logger import Logger, read_metrics
from common.seeding import generator, rand, randn, seed_torch
from common.world import World, data_parallel, micro_batches
from data.gvs import original
from data.gvs.classes import read_classes
from data.gvs.dataset import Data, SceneSet, load_scenes, spread
from data.gvs.evaluation import CONVENTIONS, Baselines, outcomes, summary
from data.gvs.flights import list_maps, own_photo, write_flight
from data.gvs.maps import nearest, read_labels
from data.gvs.model_files import Model, load_model, model_facts
from data.gvs.poses import MOST_FRAMES, load_path
from data.gvs.pretrained import is_downloaded, load_perceptual
from data.gvs.report import score_table, write_preview, write_report
from data.gvs.scenes import Sample, read_photo, stacked
from data.gvs.street_files import write_streets
from data.inputs import find_inputs, unique_stems
from models.ema import update_ema
from models.gvs.architecture import SUN_FIELDS, Architecture
from models.gvs.discriminator import Discriminator, adversarial_loss
from models.gvs.generator import Generated, Generator
from models.gvs.layers import one_hot, power_step
from models.gvs.model import GVS, KEPT_STYLES
from models.gvs.perceptual import Perceptual
from models.gvs.renderer import MPI, View, source_inverse_depth
from models.gvs.scores import disparity_error
from models.gvs.uplifting import Uplifter
from models.gvs.warps import Shift

# ----------------------------------------------------------------------------------------------------------------------
# Training

Norm = Literal["spectralinstance", "spectral", "instance", "none"]
Steps = Iterator[tuple[int, Batch]]
Logs = Iterator[tuple[int, dict[str, Any]]]


@dataclass(frozen=True, kw_only=True)
class Config(Data, RunConfig):
    # Stages
    sun_epochs: float | None = option(30, "passes over the scenes in stage 1", least=0, unsets="sun_steps")
    sun_steps: int | None = option(None, "instead of --sun-epochs; --steps counts both", least=0, unsets="sun_epochs")
    epochs: float | None = option(20, "passes in stage 2, instead of --steps", least=1e-6, free=True)
    global_batch: int = option(16, "pairs per step over all ranks", least=1, most=2**20, unsets="batch_per_rank")
    pre_trained_sun: Path | None = option(None, "skip stage 1, and take it from this run or checkpoint", free=True)
    stop_after_sun: bool = option(False, "end with stage 1; the same command without this goes on", free=True)
    flip: bool = option(False, "mirror half of the pairs")
    # Stage 1: the semantic uplifting network
    num_layers: int = option(3, "K: label layers, the input among them", least=1, most=16)
    num_planes: int = option(32, "D: planes, evenly spaced in inverse depth", least=1, most=256)
    near_plane: float = option(1.5, "metres", least=1e-3)
    far_plane: float = option(20_000, "metres", least=1e-3)
    sun: Literal["paper", "small"] = option("paper", "its kind of U-Net")
    sun_widths: tuple[int, ...] = option(Architecture.sun_widths, "of its levels", least=1, most=4096)
    mpi_encoder_features: int = option(96, "paper: the width of its head", least=1, most=4096)
    embedding_size: int | None = option(None, "channels that it packs the classes into", least=1, most=1024)
    lr: float = option(4e-4, "learning rate of stage 1", least=0)
    disparity_weight: float = option(0.1, "of the disparity error, in pixels of a picture 256 wide", least=0)
    class_balance: float = option(0, "a label counts as its class's area to the minus this power", least=0, most=1)
    # Stage 2: the GAN
    feats_per_layer: int = option(20, "F: features that the renderer carries", least=1, most=1024)
    ngf: int = option(64, "width of the translation network and the style encoder", least=1, most=512)
    num_upsampling_layers: Literal["few", "normal", "more", "most"] = option("normal", "3, 5, 6 or 7 doublings")
    modulation: Literal["spade", "light"] = option("spade", "light is a 1x1 convolution, plus the style")
    spade_k_size: int = option(3, "of SPADE's convolutions", least=1, most=9)
    spade_norm: Literal["batch", "none"] = option("batch", "before each modulation")
    z_dim: int = option(256, "of a style", least=1, most=4096)
    vae: bool = option(True, "sample each style in training; --no-vae takes its mean")
    crop_size: int = option(256, "that the style encoder resizes photos to", least=8, most=1024)
    norm_e: Norm = option("spectralinstance", "of the style encoder")
    decoder: Literal["unet", "shallow"] = option("unet", "from rendered features to colours")
    ndf: int = option(64, "width of the discriminator", least=1, most=512)
    num_d: int = option(3, "its scales", least=1, most=6)
    n_layers_d: int = option(4, "its hidden layers", least=1, most=8)
    norm_d: Norm = option("spectralinstance", "of those but the first")
    gan_mode: Literal["hinge", "ls", "original"] = option("hinge", "the adversarial loss")
    lambda_feat: float = option(10, "weight of matching the discriminator's features", least=0)
    lambda_vgg: float = option(10, "weight of the perceptual loss; 0 needs no pretrained network", least=0)
    lambda_l1: float = option(0, "weight of the pixels' error", least=0)
    lambda_kld: float = option(0.001, "weight of the styles' KL divergence", least=0)
    perceptual: str = option("vgg19.tv_in1k", "the timm network of the perceptual loss")
    perceptual_weights: Path | None = option(None, "its weights, instead of the hub's", free=True)
    gen_lr: float = option(1e-4, "learning rate of the generator", least=0)
    disc_lr: float = option(4e-4, "and of the discriminator", least=0)
    beta1: float = option(0.9, "Adam's first decay rate for the generator", least=0, most=0.999)
    eps: float = option(1e-8, "Adam's; a larger one keeps rounding noise from moving idle weights", least=0)
    ema: float = option(0.999, "decay of the average of the generator's weights", least=0, most=1)

    def due(self, step: int, every: int) -> bool:
        """The end of stage 1 is logged, validated and saved like the end of the run."""
        return super().due(step, every) or step == self.sun_steps


# fmt: off
SMALL = {
    "sun": "small", "num_upsampling_layers": "few", "modulation": "light", "spade_norm": "none", "norm_e": "none",
    "decoder": "shallow", "lambda_vgg": 0, "lambda_l1": 100, "num_d": 2, "n_layers_d": 3,
}
SMOKE = {
    "builtin_scenes": 12, "test_scenes": 4, "height": 12, "width": 16, "num_planes": 4, "num_layers": 2, "ngf": 2,
    "sun_widths": (4, 8), "feats_per_layer": 4, "z_dim": 4, "crop_size": 8, "ndf": 4, "num_d": 2, "n_layers_d": 2,
    "lambda_vgg": 0, "lambda_l1": 10, "lr": 4e-3, "gen_lr": 2e-3, "sun_steps": 10, "steps": 20, "global_batch": 12,
    "log_every": 1, "eval_every": 10, "save_every": 5,
}
CPU = SMALL | {
    "ngf": 12, "feats_per_layer": 8, "z_dim": 16, "crop_size": 32, "ndf": 8, "gen_lr": 3e-3, "beta1": 0.8,
    "global_batch": 4, "procs": 1, "log_every": 20, "eval_every": 400, "save_every": 200,
}
PRESETS: dict[str, Mapping[str, Any]] = {
    "smoke": SMALL | SMOKE,
    "spade-smoke": SMOKE | {"mpi_encoder_features": 8, "eps": 1e-3, "lr": 1e-3, "gen_lr": 5e-4},
    "demo": CPU | {
        "builtin_scenes": 360, "height": 64, "width": 64, "num_planes": 16, "sun_widths": (16, 32, 48, 64), "lr": 4e-3,
        "class_balance": 0.6, "sun_steps": 800, "steps": 1800,
    },
    "camvid": CPU | {"classes": "camvid", "height": 48, "width": 64, "val_scenes": 6, "flip": True, "steps": 1300},
    "carla": {},
    "cityscapes": {"height": 256, "width": 512, "disparity_weight": 0.5},
    "vkitti": {"height": 192, "width": 640, "disparity_weight": 0.5},
}

# tedyhabtegebrial/gvsnet's spellings. Its three scripts share their flags. None: accepted, and ignored with a warning,
# unless `original.translate` takes it first.
RENAMED = {
    "data_path": "data_dir", "logging_path": "run_dir", "batch_size": "batch_per_rank", "num_D": "num_d",
    "n_layers_D": "n_layers_d", "norm_D": "norm_d", "norm_E": "norm_e", "image_log_interval": "eval_every",
}
RENDERING = {
    "pre_trained_gvsnet": "checkpoint", "movement_type": "path", "style_path": "style", "output_path": "output",
}
OTHERS = dict.fromkeys([
    *original.SWITCHES, "num_epochs", "gpu_id", "stereo_baseline", "mode", "ngpu", "slurm", "port", "d_step_per_g",
    "norm_G", "netD", "init_type", "init_variance", "aspect_ratio", "output_nc", "num_out_channels", "no_instance",
    "use_instance_mask", "contain_dontcare_label",
])
OLD_FLAGS: dict[str, Mapping[str, str | None]] = {
    "train": OTHERS | dict.fromkeys(RENDERING) | RENAMED,
    "render": OTHERS | RENDERING | {"data_path": "data_dir"} | dict.fromkeys([
        *RENAMED.keys() - {"data_path"}, "dataset", "pre_trained_sun", *(spec.name for spec in fields(Architecture)),
    ]),
}
# fmt: on


def learning_rate(peak: float, step: int, before: int, last: int) -> float:
    """Constant for half of the steps after `before`, then falling to 0 just after the `last`."""
    return peak * min(1, 2 - 2 * (step - before - 0.5) / (last - before))


def training_batch(draw: Draw, data: SceneSet, cfg: Config, stage: int) -> Batch:
    """A `Sample`, and noise for its style. Each has its own generator, so any split over ranks sees the same."""
    scenes = zip((data.train[item] for item in draw.items.tolist()), draw.rngs, strict=True)
    samples = [data.reader.sample(scene, scene.random_pair(rng), stage == 1, stage == 2) for scene, rng in scenes]
    if cfg.flip:
        samples = [one.mirrored() if coin < 0.5 else one for one, coin in zip(samples, rand(draw.rngs), strict=True)]
    return *stacked(samples), cfg.vae * randn(draw.rngs, cfg.z_dim)


def uplifting_losses(mpi: MPI, pair: Sample, arch: Architecture, cfg: Config) -> dict[str, Tensor]:
    """Each (B,): the labels' cross-entropy in the target view, and the disparity's error in the source view."""
    rho, known = arch.inverse_depths(pair.t.device), pair.target_labels < arch.num_classes
    chances = View(mpi, Shift(pair.camera, pair.t, rho, arch.size)).chance_of(pair.target_labels * known)
    classes = one_hot(pair.target_labels, arch.num_classes)
    weights = (classes * classes.sum((2, 3), keepdim=True).clamp(min=1) ** -cfg.class_balance).sum(1)  # 0 if not known
    semantics = -(weights * (chances + 1e-4).log()).sum((1, 2)) / weights.sum((1, 2)).clamp(min=1e-6)
    disparity = disparity_error(source_inverse_depth(mpi, rho), pair.inverse_depth, 256 * pair.disparity_scale)
    return {"loss": semantics + cfg.disparity_weight * disparity, "semantics": semantics, "disparity": disparity}


def gan_losses(
    fake: Generated, real: Tensor, judged: list[list[Tensor]], perceived: Tensor | None, cfg: Config
) -> dict[str, Tensor]:
    """Each (B,). `judged` has the discriminator's layers at each scale, for the fakes and then for the real photos."""
    scales, cost = [], partial(adversarial_loss, mode=cfg.gan_mode)
    for *hidden, (of_fake, of_real) in ([layer.chunk(2) for layer in scale] for scale in judged):
        fooling = -of_fake.float().mean((1, 2, 3)) if cfg.gan_mode == "hinge" else cost(of_fake, real=True)
        gaps = [(a - b.detach()).abs().mean((1, 2, 3), dtype=torch.float32) for a, b in hidden]
        judging = cost(of_fake, real=False) + cost(of_real, real=True)
        scales.append(torch.stack([judging, fooling, torch.stack(gaps).sum(0)]))
    d_loss, fooling, matching = torch.stack(scales).mean(0)
    mean, log_variance = fake.styles.unbind(1)
    kl = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
    pixels = (fake.photos - real).abs().mean((1, 2, 3))
    loss = fooling + cfg.lambda_feat * matching + cfg.lambda_l1 * pixels + cfg.vae * cfg.lambda_kld * kl
    losses = {"loss": loss, "d_loss": d_loss, "matching": matching, "pixels": pixels, "kl": kl}
    if perceived is not None:
        losses |= {"loss": loss + cfg.lambda_vgg * perceived, "perceptual": perceived}
    return losses


def train(cfg: Config, world: World) -> None:
    """Train both stages, or go on with either."""
    cfg, data, model, perceptual = prepare_training(cfg, world)
    gen, boundary = copy.deepcopy(model.generator), cfg.sun_steps or 0  # the model's own generator is the average
    disc = Discriminator(model.arch.num_classes, cfg.ndf, cfg.num_d, cfg.n_layers_d, cfg.norm_d)
    sizes = " + ".join(f"{sum(map(torch.numel, net.parameters())):,}" for net in (model.sun, gen, disc))
    plan = f"{cfg.steps:,} steps of {cfg.global_batch} ({min(boundary, cfg.steps):,} in stage 1)"
    world.print(f"{data}\n{sizes} parameters, {plan}, {world}: {cfg.run_dir}")
    if cfg.dry_run:
        return

    net: nn.Module
    for net in (model, gen, disc):
        net.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    model.generator.eval().requires_grad_(False)
    guards: dict[str, StepGuard] = {}
    state: dict[str, Any] = {}
    for name, net, beta1 in (("sun", model.sun, 0.9), ("gen", gen, cfg.beta1), ("disc", disc, 0.0)):
        groups = [{"params": list(net.parameters())}]  # a group may be empty, and single views have no stage 1
        optimizer = torch.optim.Adam(groups, betas=(beta1, 0.999), eps=cfg.eps, fused=True)
        guards[name] = StepGuard(optimizer, cfg, world)
        state |= {f"{name}_optimizer": optimizer, f"{name}_guard": guards[name]}
    log, facts = Logger(cfg, world), {"checksum": data.checksum()} | model_facts(model.arch, data)
    checkpoints = Checkpoints(cfg, world, facts, model=model, gen=gen, disc=disc, log=log, **state)
    done = checkpoints.resume()
    if done >= cfg.steps:
        return

    def steps(stage: int, after: int, last: int) -> Steps:
        load = partial(training_batch, data=data, cfg=cfg, stage=stage)
        return batches(load, len(data.train), replace(cfg, steps=min(last, cfg.steps)), world, max(after, done))

    example = Sample(*(part.to(world.device) for part in stacked([data.reader.sample(data.train[0], (0, 0))] * 2)))
    stages = []
    if done < boundary:
        stages.append(train_sun(model.sun, guards["sun"], steps(1, 0, boundary), example, cfg, world))
    if cfg.steps > boundary:
        later = steps(2, boundary, cfg.steps)
        stages.append(train_gan(model, gen, disc, perceptual, guards, later, example, cfg, world))
    with log.recording(done):
        for step, values in chain(*stages):
            if cfg.due(step, cfg.eval_every):
                preview = cfg.preview_path(step)
                values |= validate(model, step > boundary, data, preview, world)
                log.image(step, "samples", preview)
            log.add(step, stage=1 + (step > boundary), **values)
            checkpoints.save_if_due(step)  # no score ranks a GAN's checkpoints, so the last one is the model


def train_sun(sun: Uplifter, guard: StepGuard, steps: Steps, example: Sample, cfg: Config, world: World) -> Logs:
    """Stage 1. Yields what to log after each step."""
    lift = wrapped(sun, cfg, world, example.labels)
    for step, batch in steps:
        lr = guard.optimizer.param_groups[0]["lr"] = learning_rate(cfg.lr, step, 0, cfg.sun_steps or 0)
        totals: dict[str, Any] = {}
        for part in micro_batches(lift, batch, cfg.micro_batch):
            pair = Sample(*part[:-1])
            with world.autocast():
                mpi = lift(pair.labels)
            losses = shares(uplifting_losses(mpi, pair, sun.arch, cfg), totals, cfg, world)
            guard.scale(losses["loss"]).backward()
        yield step, totals | {"grad_norm": guard.step(step), "lr": lr}


def train_gan(
    model: GVS, gen: Generator, disc: Discriminator, perceptual: Perceptual | None, guards: dict[str, StepGuard],
    steps: Steps, example: Sample, cfg: Config, world: World,
) -> Logs:  # fmt: skip
    """Stage 2. One pass of each network serves both updates, so the discriminator sees the generator of before."""
    guards["gen"].skipped_in_a_row += guards["sun"].skipped_in_a_row  # a run of skipped steps goes on across stages
    guards["sun"].skipped_in_a_row.zero_()
    sun, boundary = model.sun.eval().requires_grad_(False), cfg.sun_steps or 0
    lift = torch.compile(sun) if cfg.compile else sun
    photos, noise = example.photo / 255, example.t.new_zeros(2, cfg.z_dim)
    with world.autocast():
        mpi = sun(example.labels)
    paint = wrapped(gen, cfg, world, mpi, photos, noise, example.camera, example.t)
    judge = wrapped(disc, cfg, world, example.labels, photos)
    for_gen, for_disc = guards["gen"], guards["disc"]
    for step, batch in steps:
        lr = for_gen.optimizer.param_groups[0]["lr"] = learning_rate(cfg.gen_lr, step, boundary, cfg.steps)
        for_disc.optimizer.param_groups[0]["lr"] = learning_rate(cfg.disc_lr, step, boundary, cfg.steps)
        totals: dict[str, Any] = {}
        for part in micro_batches(paint, batch, cfg.micro_batch):
            pair, noise = Sample(*part[:-1]), part[-1]
            style, real = pair.photo / 127.5 - 1, pair.target_photo / 127.5 - 1
            with world.autocast():
                fake = paint(lift(pair.labels), style, noise, pair.camera, pair.t)
                judged = judge(pair.target_labels.repeat(2, 1, 1), torch.cat([fake.photos, real]))
                perceived = perceptual(fake.photos, real) if perceptual else None
            losses = shares(gan_losses(fake, real, judged, perceived, cfg), totals, cfg, world)
            for_disc.scale(losses["d_loss"]).backward(inputs=for_disc.parameters, retain_graph=True)
            for_gen.scale(losses["loss"]).backward(inputs=for_gen.parameters)
        totals |= {"grad_norm": for_gen.step(step), "d_grad_norm": for_disc.step(step), "lr": lr}
        power_step(gen, disc)
        update_ema(model.generator, gen, step - boundary, cfg.ema, buffers=True)
        yield step, totals


def wrapped(net: nn.Module, cfg: Config, world: World, *example: Any) -> Any:
    """Every training forward goes through this, or the ranks drift apart."""
    parallel = data_parallel(net, world, example)
    return torch.compile(parallel) if cfg.compile else parallel


def shares(losses: dict[str, Tensor], totals: dict[str, Any], cfg: Config, world: World) -> dict[str, Tensor]:
    """A micro-batch's part of each mean, which is also added to `totals`. DDP averages the ranks, hence the factor."""
    parts = {name: values.sum() * (world.size / cfg.global_batch) for name, values in losses.items()}
    totals |= {name: part.detach() + totals.get(name, 0) for name, part in parts.items()}
    return parts


def prepare_training(cfg: Config, world: World) -> tuple[Config, SceneSet, GVS, Perceptual | None]:
    """Settle what the config leaves to the data or to --pre-trained-sun, and build the model."""
    cfg.resolved(1, world.size).require_equal_passes(world.size, "the GAN")  # before the data is made
    base, perceptual = None, None
    if cfg.pre_trained_sun:  # once the run has saved, it no longer needs that model
        base = load_model(cfg.run_dir if run_checkpoints(cfg.run_dir) else cfg.pre_trained_sun)
    if cfg.lambda_vgg and not cfg.stop_after_sun:
        remedy = "give --perceptual-weights FILE or another --perceptual, or do without by --no_vgg_loss"
        perceptual = load_perceptual(cfg.perceptual, cfg.perceptual_weights, remedy).to(world.device)
    data = load_scenes(cfg, world, base.classes if base else None)
    if not data.train:
        raise InputError(f"{cfg.data_dir} has only test scenes")

    cfg = replace(cfg, num_classes=len(data.reader.classes))
    if base:
        base.check_classes(data.reader.classes)
        cfg = replace(cfg, sun_epochs=None, sun_steps=0, **{name: getattr(base.net.arch, name) for name in SUN_FIELDS})
    elif not data.stereo or cfg.num_planes == 1:  # nothing shows depth
        cfg = replace(cfg, sun_epochs=None, sun_steps=0, num_layers=1, num_planes=1)
    elif not (cfg.sun_steps or cfg.sun_epochs) and world.is_main:
        warn("stage 1 has no steps, so stage 2 learns on random geometry: see --pre-trained-sun")
    sized = cfg.resolved(len(data.train), world.size)
    boundary = (
        math.ceil(cfg.sun_epochs * len(data.train) / sized.global_batch) if cfg.sun_epochs else cfg.sun_steps or 0
    )
    if cfg.stop_after_sun and not boundary:
        raise InputError("there is no stage 1 to stop after: it needs several views of each scene, and some steps")
    steps = min(sized.steps + (boundary if cfg.epochs else 0), boundary if cfg.stop_after_sun else 2**62)
    cfg = replace(sized, sun_epochs=None, sun_steps=boundary, steps=steps)

    seed_torch(cfg.seed, "weights")
    model = GVS(Architecture(**{spec.name: getattr(cfg, spec.name) for spec in fields(Architecture)}))
    if base:
        model.sun.load_state_dict(base.net.sun.state_dict())
    return cfg, data, model, perceptual


@torch.no_grad()
def validate(model: GVS, paints: bool, data: SceneSet, preview: Path, world: World) -> dict[str, float]:
    """Score and draw the held-out scenes, and renew the styles that the model keeps for `render`."""
    photos = [read_photo(scene.shots[0].photo, model.arch.size) for scene in spread(data.train, KEPT_STYLES) * paints]
    if photos:
        with world.autocast():
            model.styles.copy_(model.style_of(torch.stack(photos))[torch.arange(KEPT_STYLES) % len(photos)])
    model.sun.eval()
    results = outcomes(model, paints, data.val or data.train[:1], data.reader, world)
    model.sun.train(not paints)
    if world.is_main:
        write_preview(preview, results)
    return {f"val_{name}": value for name, value in summary(results).get("ours", {}).items() if data.val}


@dataclass(frozen=True, kw_only=True)
class PrepareConfig(Data):
    builtin_scenes: int = option(600, "streets to train on", least=1, most=10**6)


def prepare(cfg: PrepareConfig, world: World) -> None:
    """Write made-up streets to --data-dir, in the CARLA layout. The same command goes on where it stopped."""
    streets, cache = cfg.streets()
    world.print(f"{streets.train:,} training and {streets.test:,} test scenes of 5 views: {cfg.data_dir or cache}")
    if not cfg.dry_run:
        write_streets(cfg.data_dir or cache, streets, world)


# ----------------------------------------------------------------------------------------------------------------------
# Using a model


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    checkpoint: Path | None = option(None, "a run folder or a checkpoint")
    run_dir: Path | None = option(None, "stands in for --checkpoint")
    output: Path | None = option(None, "folder to write to (default: in the run's folder)")


@dataclass(frozen=True, kw_only=True)
class RenderConfig(ModelOptions):
    maps: tuple[Path, ...] = inputs("label maps of any size, or folders of them")
    data_dir: Path | None = option(None, "stands in for INPUT")
    classes: str | None = option(None, "if the maps have other ids or colours than the training data")
    style: tuple[Path, ...] = option((), "a photo to take the style from (default: the map's own, else a random one)")
    style_seed: tuple[int, ...] = option((), "a random style. Two styles of either kind are blended.")
    blend: float = option(0.5, "the share of the second style", least=0, most=1)
    path: str = option("circle", "lateral, circle, forward, or a pose file")
    amplitude: float | None = option(None, "metres (default: 0.25; forward, 1.5)", least=-1000, most=1000)
    frames: int | None = option(None, "default: 10; lateral, 18", least=1, most=MOST_FRAMES)
    size: tuple[int, ...] = option((), "rows and columns of the frames (default: the map's)", least=1, most=8192)


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(ModelOptions):
    data_dir: Path | None = option(None, "default: the model's own data")
    classes: str | None = option(None, "if its maps have other ids or colours than the training data")
    split: Literal["test", "val"] = option("test", "tune on val")
    count: int | None = option(None, "take only so many scenes, evenly", least=1)
    features: str | None = option("auto", "a timm network for the Frechet distance; auto is ResNet-18 if downloaded")
    feature_weights: Path | None = option(None, "its weights, instead of the hub's")


def open_model(cfg: ModelOptions, world: World) -> Model:
    if not (path := cfg.checkpoint or cfg.run_dir):
        raise InputError("which model? Give --checkpoint, a run folder or a file")
    model = load_model(path, world.device)
    if not model.paints and world.is_main:
        warn(f"{model.origin} is of stage 1, so there are labels and disparity but no photos")
    return model


def render(cfg: RenderConfig, world: World) -> None:
    """Fly through label maps: photos, labels and disparity for each camera of a path, and a GIF."""
    if len(cfg.style) + len(cfg.style_seed) > 2 or len(cfg.size) not in (0, 2):
        raise InputError("give at most two styles, and --size as rows and columns")
    files = find_inputs(cfg.maps or ([cfg.data_dir] if cfg.data_dir else []), list_maps, "label maps")
    poses, model = load_path(cfg.path, cfg.amplitude, cfg.frames), open_model(cfg, world)
    net, classes = model.net, read_classes(cfg.classes) if cfg.classes else model.classes
    model.check_classes(classes)
    world.map(lambda indices: len(read_labels(files[indices.start], classes)), len(files), 1)  # refuse before the work
    if net.arch.flat:
        poses = torch.eye(3, 4)[None]
        world.print("this model learned from single views, so it paints a map but cannot move the camera")
    elif (furthest := float(poses[:, :, 3].norm(dim=1).max())) > model.reach > 0 and world.is_main:
        warn(f"the path goes {furthest:.2f} m away, and training went only {model.reach:.2f} m: expect smears")

    def of_photo(path: Path) -> Tensor:
        with world.autocast():
            return net.style_of(read_photo(path, net.arch.size)[None])[0, 0]

    chosen = [*map(of_photo, cfg.style), *(net.random_style(generator("style", seed)) for seed in cfg.style_seed)]
    output = cfg.output or (model.run_dir / "rendered" if model.run_dir else Path("rendered"))
    folders = [output / stem for stem in unique_stems(file.stem for file in files)]
    world.print(f"{len(files):,} maps, {len(poses):,} frames each, by {model.origin}, {world}: {output}")

    def work(indices: range) -> None:
        labels, photo = read_labels(file := files[indices.start], classes), own_photo(file)
        styles = chosen or [of_photo(photo) if photo else net.random_style(generator("style", cfg.seed))]
        z = styles[0].lerp(styles[-1], cfg.blend) if model.paints else None
        small, camera = torch.from_numpy(nearest(labels, net.arch.size)), torch.tensor(model.camera)
        frames = net.frames(small, z, camera, poses, world.autocast)
        write_flight(folders[indices.start], frames, poses, cfg.size or labels.shape, model)

    world.map(work, 0 if cfg.dry_run else len(files), 1, "maps")


def evaluate(cfg: EvaluateConfig, world: World) -> None:
    """Score photos, labels and disparity on unseen scenes, each beside its trivial baseline."""
    model, name = open_model(cfg, world), cfg.features
    if name == "auto":
        name = "resnet18.a1_in1k" if cfg.feature_weights or is_downloaded("resnet18.a1_in1k") else None
    judge = load_perceptual(name, cfg.feature_weights, "see --features").to(world.device) if name else None
    known = {spec.name: model.training[spec.name] for spec in fields(Data) if spec.name not in vars(Options())}
    known |= {"data_dir": cfg.data_dir, "dataset": "auto"} if cfg.data_dir else {}
    known |= {"classes": cfg.classes, "num_classes": None}
    data = load_scenes(Data(**known), world, model.classes, overrule=model.training["classes"] is not None)
    model.check_classes(data.reader.classes)
    if not (scenes := spread(everything := getattr(data, cfg.split), cfg.count or len(everything))):
        raise InputError(f"the data has no {cfg.split} scenes: put some in a folder named test")
    output = cfg.output or model.run_dir or Path()
    world.print(f"{len(scenes):,} {cfg.split} scenes by {model.origin}, {world}: {output / 'report.png'}")
    if cfg.dry_run:
        return

    make_folder(output)
    results = outcomes(
        model.net, model.paints, scenes, data.reader, world, Baselines(data.train or scenes, data.reader), judge
    )
    if not world.is_main:
        return
    items = [{"scene": scene.name, **outcome.scores} for scene, outcome in zip(scenes, results, strict=True)]
    result: dict[str, Any] = {"version": 1, "weights": model.origin, "size": model.net.arch.size, "split": cfg.split}
    result |= {"conventions": CONVENTIONS, "scores": summary(results, name or ""), "items": items}
    write_json(output / "eval.json", result)
    write_report(output / "report.png", result, results, read_metrics(model.run_dir) if model.run_dir else [])
    print(
        score_table(result["scores"])
        + ("" if judge else "\nNo Frechet distance: --features resnet18.a1_in1k adds one.")
    )


def main() -> None:
    launch(*parse([train, prepare, render, evaluate], PRESETS, OLD_FLAGS, translate=original.translate))


if __name__ == "__main__":
    main()
