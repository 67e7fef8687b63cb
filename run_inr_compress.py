"""COMBINER (Guo et al., arXiv 2305.19185): compress an image as a sample of a small network's weights.
`--model latent` compresses far better, as a sample of latents under networks that all images share.

    python run_inr_compress.py --config demo                     # learn a prior; the same command resumes
    python run_inr_compress.py --model latent --data-dir photos  # one for photos at any rate, in minutes on a CPU
    python run_inr_compress.py --config kodak --data-dir CLIC    # a rank per GPU; also under torchrun and srun
    python run_inr_compress.py encode photos --checkpoint runs/demo/inr --bpp 0.5 --output coded
    python run_inr_compress.py decode coded --checkpoint runs/demo/inr --output decoded
    python run_inr_compress.py evaluate --checkpoint runs/demo/inr --bpp 0.3 0.5 0.8

The manuals are docs/inr_compress.md and docs/inr_latent.md.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.checkpoints import Checkpoints
from common.cli import parse
from common.config import Options, RunConfig, flag, inputs, option
from common.errors import InputError
from common.files import make_folder, write_json
from common.guard import StepGuard
from common.launch import launch
from common.loader import batches, seeded_steps
from common.logger import Logger, read_metrics
from common.seeding import generator, seed_torch
from common.world import World, data_parallel, micro_batches
from data.images import list_images, open_rgb, write_image
from data.inputs import find_inputs, unique_stems
from data.inr import original
from data.inr.bitstream import overhead
from data.inr.coding import combiner_coder, encode_all, in_batches, latent_coder
from data.inr.crops import Crops
from data.inr.folders import MARK, Task, decode_file, match_prior, payload_of, tasks_of
from data.inr.pictures import load_tiles, natural_order, pictures_of, pictures_to_score
from data.inr.priors import (
    NAME,
    AnyPrior,
    PriorFile,
    load_prior,
    prior_of,
    priors_in,
    read_prior,
    training_config,
    with_block_flags,
)
from data.inr.report import SHOWN, compare, score_table, summary, write_report
from data.inr.validation import validate_combiner, validate_latent
from models.inr.encoder import Effort
from models.inr.linear import LinearModel
from models.inr.network import Architecture, PriorNet, geometric, on_grid, sample_grid
from models.inr.posteriors import Posteriors
from models.inr.prior import MOST_WIDTH, Prior
from models.latent.encoder import Search
from models.latent.layout import REGION
from models.latent.network import LatentNet
from models.latent.prior import LatentPrior
from models.latent.transform import PATCH
from models.muon import AdamAndMuon

# ----------------------------------------------------------------------------------------------------------------------
# Training


@dataclass(frozen=True, kw_only=True)
class Blocks(Options):
    """They are part of a prior, but not of its training: `encode` can change them, which makes another prior."""

    block_bits: int | None = option(None, "most bits of a block, kappa (default: 16)", least=4, most=20, free=True)
    block_size: int | None = option(None, "most weights in a block (default: 128)", least=1, most=512, free=True)
    candidate_seed: int | None = option(None, "of the shared draws (default: 22)", least=0, free=True)


@dataclass(frozen=True, kw_only=True)
class Config(Blocks, RunConfig):
    # Data and rate
    data_dir: Path | None = option(None, "a folder of images, CIFAR-10, or a .npz", free=True)
    builtin_data: bool = option(False, "without --data-dir, use scikit-image's photos", free=True)
    tile: tuple[int, ...] = option(
        (32, 32), "rows and columns of a training sample, and what COMBINER draws", least=2, most=4096
    )
    global_batch: int = option(
        1024, "tiles in a step, which for COMBINER is all", least=1, most=2**17, unsets="batch_per_rank"
    )
    bytes: int | None = option(None, "size of a file of one tile, header included", least=10, unsets="bpp")
    bpp: float | None = option(None, "or the rate in bits per pixel; with neither, --beta decides", unsets="bytes")
    val_images: int = option(8, "tiles to validate on", least=1, most=4096)
    model: Literal["combiner", "latent"] = option("combiner", "the codec; latent brings latent-photo's defaults")
    lr: float = option(0.25, "of COMBINER's posteriors, or of the latent model's Adam", least=0)
    micro_batch: int | None = option(128, "most tiles in a forward pass", least=1, free=True)
    # The latent model
    width: int = option(48, "channels of the latent model's networks", least=2, most=256)
    depth: int = option(3, "residual layers of its last filter", least=0, most=16)
    tiles: int = option(4096, "most tiles that it trains on; they are held in memory", least=1, most=2**22)
    gain_spread: float = option(1.2, "it trains at gains up to this factor off the rate's", least=1, most=20)
    muon_lr: float = option(0.015, "of its convolutions' kernels", least=0)
    # COMBINER
    whole: bool = option(False, "code an image of any size with one network, instead of tile by tile")
    features: int = option(48, "Fourier features, a multiple of 4", least=4, most=MOST_WIDTH)
    frequencies: tuple[float, ...] = option((0.5, 12.0), "lowest and highest, in cycles a tile", least=1e-3, most=2**16)
    hidden: int = option(32, "units of each hidden layer", least=1, most=MOST_WIDTH)
    layers: int = option(2, "affine layers", least=2, most=32)
    w0: float = option(7.0, "SIREN's frequency factor, which sets the first weights' range", least=1e-3, most=1000)
    c: float = option(0.5, "SIREN's constant for the later weights' range", least=1e-6, most=100)
    spread: float = option(0.3, "the prior's first deviation, as a share of those ranges", least=1e-6, most=10)
    beta: float = option(
        2e-6, "weight of the KL beside the mean squared error; with a rate, only its start", least=1e-12
    )
    centre_lr: float = option(0.02, "of the prior's mean", least=0)
    scale_lr: float = option(0.06, "of its log deviation", least=0)
    update_every: int = option(5, "steps between closed-form updates of the prior", least=1)
    pixel_share: float = option(1.0, "share of a tile's pixels that a step sees", least=1e-4, most=1)
    val_steps: int = option(300, "of fitting in a validation", least=1, free=True)


# fmt: off
DEEP = {"w0": 30, "c": 6, "spread": 0.5, "lr": 0.05, "centre_lr": 1e-3, "scale_lr": 3e-3, "precision": "fp32"}
CPU = {"steps": 1200, "update_every": 2, "log_every": 20, "eval_every": 400, "save_every": 400}
LATENT = {"model": "latent", "lr": 3e-3, "val_images": 32, "eval_every": 2000, "save_every": 1000}
PHOTOS = LATENT | {"builtin_data": True, "tile": (64, 64), "bpp": 0.5, "gain_spread": 3.5, "global_batch": 4}
PRESETS: dict[str, Mapping[str, Any]] = {
    "smoke": {
        "builtin_data": True, "tile": (16, 16), "features": 16, "frequencies": (0.5, 3), "hidden": 16, "bytes": 30,
        "block_bits": 8, "global_batch": 12, "lr": 0.02, "centre_lr": 0.005, "scale_lr": 0.005, "val_steps": 10,
        "steps": 20, "log_every": 1, "eval_every": 10, "save_every": 5,
    },
    "demo": CPU | {"builtin_data": True, "bpp": 0.5},
    "cifar10-cpu": CPU | {"bytes": 128, "frequencies": (0.5, 8)},
    "cifar10": {
        "bytes": 128, "frequencies": (0.5, 8), "hidden": 64, "global_batch": 4096, "steps": 20_000,
        "micro_batch": 4096, "precision": "fp32",
    },
    "kodak": DEEP | {  # the original's network and schedule
        "tile": (512, 768), "whole": True, "features": 64, "frequencies": (1, 1024), "hidden": 48, "layers": 6,
        "beta": 5e-7, "global_batch": 128, "micro_batch": 4, "steps": 19_400, "update_every": 200, "pixel_share": 0.25,
        "block_size": 25, "val_images": 2, "val_steps": 2000, "eval_every": 1600, "save_every": 1600,
    },
    "latent-smoke": PHOTOS | {
        "tile": (32, 32), "tiles": 12, "gain_spread": 1.1, "width": 8, "depth": 1, "global_batch": 12, "val_images": 4,
        "lr": 0.01, "steps": 20, "log_every": 1, "eval_every": 10, "save_every": 5,
    },
    "latent-demo": PHOTOS | {"steps": 800},
    "latent-photo": PHOTOS | {"steps": 7000},
    "latent-cifar10-cpu": LATENT | {"bytes": 128, "tiles": 50_000, "global_batch": 16, "steps": 7000},
}
COMBINER_ONLY = (
    "whole features frequencies hidden layers w0 c spread beta centre_lr scale_lr update_every pixel_share val_steps "
    "block_bits block_size candidate_seed"
)
ONLY_FOR = {"combiner": COMBINER_ONLY.split(), "latent": ["width", "depth", "tiles", "gain_spread", "muon_lr"]}

# cambridge-mlg/combiner's spellings; its config files go through `original.translate`. None: ignored with a warning.
ANY = {"dataset": "dataset", "port_offset": None}
OLD_FLAGS: dict[str, Mapping[str, str | None]] = {
    "train": ANY | {"model_resume": None, "epoch_start": None},
    "encode": ANY, "decode": ANY, "evaluate": ANY,
}
# fmt: on


class Shard:
    """This rank's posteriors, and beta. They are saved by tile, so a run resumes on any number of ranks."""

    def __init__(self, cfg: Config, weights: int, world: World) -> None:
        self.world, self.tiles = world, world.share(cfg.global_batch)
        self.q = Posteriors.start(len(self.tiles), torch.full((weights,), -2.0, device=world.device))
        self.beta = torch.tensor(cfg.beta, device=world.device)

    def state_dict(self) -> dict[str, Any]:
        names = ("parameters", "momentum", "variance")
        state = {name: torch.cat(self.world.gather(getattr(self.q, name).cpu()), dim=1) for name in names}
        return state | {"steps": self.q.steps, "beta": self.beta.cpu()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in ("parameters", "momentum", "variance"):
            getattr(self.q, name).copy_(state[name][:, self.tiles.start : self.tiles.stop])
        self.q.steps = state["steps"]
        self.beta.copy_(state["beta"])


def over_ranks(part: Tensor, world: World) -> Tensor:
    """The sum, in place and without the host waiting."""
    if world.size > 1:
        torch.distributed.all_reduce(part)
    return part


@torch.no_grad()
def update_prior(net: PriorNet, q: Posteriors, tiles: int, world: World) -> None:
    """The Gaussian nearest to all ranks' posteriors, in closed form. They are whitened again, and so do not move."""
    moments = torch.stack([part.sum(0, dtype=torch.float64) for part in (q.mean, q.mean**2 + (2 * q.log_std).exp())])
    mean, square = over_ranks(moments, world) / tiles
    mean, deviation = mean.float(), (square - mean**2).sqrt().float()
    net.centre.addcmul_(net.log_scale.exp(), mean)
    net.log_scale.add_(deviation.log())
    q.mean.sub_(mean).div_(deviation)
    q.log_std.sub_(deviation.log())


def train(cfg: Config, world: World) -> None:
    """Learn a prior, or go on learning it."""
    if cfg.data_dir is None and not cfg.builtin_data:
        raise InputError("there is no data: give --data-dir (or try --config demo)")
    if len(cfg.tile) not in (1, 2):
        raise InputError("--tile takes one number or two")
    for model, names in ONLY_FOR.items():
        if model != cfg.model and (changed := [name for name in names if getattr(cfg, name) != getattr(Config, name)]):
            raise InputError(f"{flag(changed[0])} is only for --model {model}. The latent-… presets are for latent.")
    (train_latent if cfg.model == "latent" else train_combiner)(replace(cfg, tile=(cfg.tile * 2)[:2]), world)


def train_combiner(cfg: Config, world: World) -> None:
    """A prior over the network's weights, for one rate."""
    if cfg.features % 4 or len(cfg.frequencies) != 2:
        raise InputError("--features must be a multiple of 4, and --frequencies two numbers")
    steps = math.ceil(cfg.epochs or cfg.steps)  # every step is a pass over the tiles
    cfg = replace(cfg, steps=steps, epochs=None).resolved(cfg.global_batch, world.size)
    arch = Architecture(
        geometric(min(cfg.frequencies), max(cfg.frequencies), cfg.features // 4), cfg.hidden, cfg.layers
    )
    payload = cfg.bytes - overhead(cfg.tile) if cfg.bytes else None
    payload = round(cfg.bpp * math.prod(cfg.tile) / 8) if cfg.bpp is not None else payload
    if payload is not None and not 2 <= payload <= arch.weights:
        problem = f"this network can carry 2 to {arch.weights} bytes a tile, not {payload}"
        raise InputError(f"{problem}: see --bpp and --hidden")
    tiles = load_tiles(cfg.data_dir, cfg.tile, cfg.global_batch, cfg.val_images)
    rate = f"{payload} bytes a tile" if payload else f"beta {cfg.beta:g}"
    world.print(f"{tiles}\n{arch.weights:,} weights at {rate}, {cfg.steps:,} steps, {world}: {cfg.run_dir}")
    if cfg.dry_run:
        return

    seed_torch(cfg.seed, "weights")
    net, shard = PriorNet(arch, cfg.w0, cfg.c, cfg.spread).to(world.device), Shard(cfg, arch.weights, world)
    linear = LinearModel(min(32, *cfg.tile)).fit(tiles.train)
    optimizer = torch.optim.Adam([{"params": [p]} for p in net.parameters()], betas=(0.9, 0.99), eps=1e-15, fused=True)
    guard, log = StepGuard(optimizer, cfg, world), Logger(cfg, world)
    facts = tiles.facts | {"architecture": asdict(arch), "payload": payload}
    parts: dict[str, Any] = {"net": net, "posteriors": shard, "linear": linear}
    checkpoints = Checkpoints(cfg, world, facts, **parts, optimizer=optimizer, guard=guard, log=log)

    def current() -> PriorFile:
        return prior_of(cfg.to_dict(), facts, {name: part.state_dict() for name, part in parts.items()})

    done = checkpoints.resume()
    if done >= cfg.steps:  # it may have been killed between its last checkpoint and its prior
        write_prior(current(), cfg, world)
        return

    q, count, mine = shard.q, cfg.global_batch, slice(shard.tiles.start, shard.tiles.stop)
    pixels, features = tiles.train[mine].to(world.device), [arch.features(side, world.device) for side in cfg.tile]
    model: Any = data_parallel(net, world, example=(q.mean[:1], *(part[:, :2] for part in features)))
    model = torch.compile(model) if cfg.compile else model

    with log.recording(done):
        for step in seeded_steps(cfg, world, done):
            rng, progress = generator(cfg.seed, "step", step), step / cfg.steps
            decay = min(1, 0.05 + 1.9 * (1 - progress))
            for group, lr in zip(optimizer.param_groups, (cfg.centre_lr, cfg.scale_lr), strict=True):
                group["lr"] = lr * decay
            # Tile i takes window i of one draw: every weight's noise is independent over the tiles, on any ranks.
            pool = torch.randn(count + arch.weights, generator=rng).to(world.device, non_blocking=True)
            noise = pool.unfold(0, arch.weights, 1)[mine]
            targets, rows, columns = on_grid(sample_grid(cfg.tile, cfg.pixel_share, rng), pixels, *features)

            error = torch.zeros((), device=world.device)
            by_sample: list[Any] = []
            for u, target in micro_batches(model, (q.sample(noise), targets), cfg.micro_batch):
                with world.autocast():  # through the wrapper, which averages the prior's gradient over the ranks
                    drawn = model(u := u.detach().requires_grad_(), rows, columns)
                share = F.mse_loss(drawn, target / 255, reduction="sum") * (world.size / count / target[0].numel())
                guard.scale(share).backward()
                error += share.detach()
                by_sample.append(u.grad)
            unit = guard.scale(error.new_full((), world.size / count))  # back to each tile's own error
            grad_norm = guard.step(step)

            # The posteriors' own step, which a non-finite gradient on any rank skips too.
            healthy = guard.skipped_in_a_row == 0
            gradients = q.gradients(torch.cat(by_sample).div_(unit), noise, shard.beta)
            q.step(gradients.masked_fill_(~healthy, 0), healthy * cfg.lr * decay, most_bits=16)

            nats = q.total_kl() * world.size / count  # the logger takes the mean over the ranks
            values = {"loss": error + shard.beta * nats, "mse": error, "kl_bytes": nats / math.log(256)}
            if step % cfg.update_every == 0:
                update_prior(net, q, count, world)
                if payload:  # steer beta towards the rate, which is approached from twice as high
                    cost = over_ranks(q.kl().sum(dtype=torch.float64), world) / count / math.log(256)
                    shard.beta *= (cost / payload / max(2 - progress / 0.6, 1)).sqrt().clamp(1 / 1.1, 1.1)

            scores = {}
            if cfg.due(step, cfg.eval_every):
                preview = cfg.preview_path(step)
                prior, effort = cast(Prior, current().prior), Effort(cfg.val_steps, 0, cfg.lr)
                scores = validate_combiner(prior, tiles.val.numpy(), effort, cfg.micro_batch, preview, world)
                log.image(step, "samples", preview)
            log.add(step, **values, beta=shard.beta.clone(), grad_norm=grad_norm, **scores)
            checkpoints.save_if_due(step)
    write_prior(current(), cfg, world)


def train_latent(cfg: Config, world: World) -> None:
    """The networks of models/latent/network.py, end to end. An image's loss is its squared error plus its KL."""
    if cfg.tile[0] % PATCH or cfg.tile[1] % PATCH or max(cfg.tile) > REGION:
        raise InputError(f"the latent model needs a --tile that is a multiple of {PATCH}, up to {REGION}")
    bpp = 8 * (cfg.bytes - overhead(cfg.tile)) / math.prod(cfg.tile) if cfg.bytes else cfg.bpp
    if bpp is None or not 0.03 <= bpp <= 8:
        raise InputError("the latent model needs a rate from 0.03 to 8 bits per pixel: see --bpp and --bytes")
    tiles = load_tiles(cfg.data_dir, cfg.tile, cfg.tiles, cfg.val_images, once=bool(cfg.bytes))
    crops, held_out = (Crops.of(x, bpp, cfg.gain_spread, from_photos=not cfg.bytes) for x in (tiles.train, tiles.val))
    cfg = cfg.resolved(len(tiles.train), world.size)
    seed_torch(cfg.seed, "weights")
    net = LatentNet(cfg.width, cfg.depth).to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    size = sum(map(torch.numel, net.parameters()))
    world.print(f"{tiles}\n{size:,} parameters around {bpp:.3g} bpp, {cfg.steps:,} steps, {world}: {cfg.run_dir}")
    if cfg.dry_run:
        return

    kernels, turns = net.kernels(), list(net.transform.parameters())
    optimizer = AdamAndMuon([[p for p in net.parameters() if p not in {*kernels, *turns}], turns], kernels)
    guard, log, linear = StepGuard(optimizer, cfg, world), Logger(cfg, world), LinearModel(PATCH).fit(tiles.train)
    facts = tiles.facts | {"bpp": bpp}
    checkpoints = Checkpoints(cfg, world, facts, net=net, linear=linear, optimizer=optimizer, guard=guard, log=log)
    done = checkpoints.resume()

    def current() -> LatentPrior:
        return LatentPrior.of(cfg.width, cfg.depth, net.state_dict(), bpp)

    if done >= cfg.steps:
        write_prior(PriorFile(current(), linear), cfg, world)
        return

    x, _, noise = (part.to(world.device) for part in held_out.unvaried(range(1)))
    model: Any = data_parallel(net, world, example=(x, noise))
    model = torch.compile(model) if cfg.compile else model
    per_pixel = world.size / (cfg.global_batch * math.prod(cfg.tile))

    with log.recording(done):
        for step, (images, _, noises) in batches(crops, len(tiles.train), cfg, world, done):
            decay = min(step / 20, 1, 0.01 + (1 - step / cfg.steps) / 0.62)
            plain, turning, muon = optimizer.param_groups
            plain["lr"], turning["lr"], muon["muon_lr"] = cfg.lr * decay, 2 * cfg.lr * decay, cfg.muon_lr * decay
            totals = torch.zeros(2, device=world.device)
            for x, noise in micro_batches(model, (images, noises), cfg.micro_batch):
                with world.autocast():
                    decoded, nats = model(x, noise)
                terms = torch.stack([(decoded - x).square().sum() / 2, nats.sum()]) * per_pixel
                guard.scale(terms.sum()).backward()
                totals += terms.detach()
            grad_norm = guard.step(step, max_norm=1)

            scores = {}
            if cfg.due(step, cfg.eval_every):
                preview = cfg.preview_path(step)
                scores = validate_latent(current(), held_out, preview, world)
                log.image(step, "samples", preview)
            log.add(step, loss=totals.sum(), kl_bpp=totals[1] / math.log(2), grad_norm=grad_norm, **scores)
            checkpoints.save_if_due(step)
    write_prior(PriorFile(current(), linear), cfg, world)


def write_prior(file: PriorFile, cfg: Config, world: World) -> None:
    world.from_main(lambda: file.write(cfg.run_dir / NAME))
    world.print(f"{cfg.run_dir / NAME}: fingerprint {file.prior.fingerprint.hex()[:12]}")


# ----------------------------------------------------------------------------------------------------------------------
# Using a model

EFFORTS = {"fast": Effort(300, 4), "normal": Effort(1000, 15), "high": Effort(4000, 60), "paper": Effort(25_000, 12)}
SEARCHES = {"fast": Search(20, 0, 64), "normal": Search(), "high": (HIGH := Search(200, 24, 1024)), "paper": HIGH}
NOT_FOR = {
    "COMBINER": "side_steps beam",
    "latent": "refine_steps lr adjust_every adjust_most slack a_star block_bits block_size candidate_seed",
}


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    checkpoint: Path | None = option(None, "a prior, a run folder or a checkpoint")
    run_dir: Path | None = option(None, "stands in for --checkpoint")
    output: Path | None = option(None, "folder to write to (default: inside the run's folder)")
    image_id: int | None = option(None, "only this one of the images, counted from 1", least=1)

    @property
    def source(self) -> Path:
        if (path := self.checkpoint or self.run_dir) is None:
            raise InputError("which prior? Give --checkpoint, for example a run's folder")
        return path

    def folder(self, name: str) -> Path:
        return self.output or (self.source if self.source.is_dir() else Path()) / name


@dataclass(frozen=True, kw_only=True)
class EncoderOptions(Blocks, ModelOptions):
    effort: Literal["fast", "normal", "high", "paper"] = option("normal", "each takes about 4 times the one before")
    fit_steps: int | None = option(None, "overrule the effort's steps of fitting", least=1)
    side_steps: int | None = option(None, "the latent model's steps of fitting its side latents", least=0)
    beam: int | None = option(None, "and the paths that its coder keeps", least=1, most=4096)
    refine_steps: int | None = option(None, "COMBINER's steps after each block; the next five are its too", least=0)
    lr: float | None = option(None, "of the posteriors (default: as in training)", least=0)
    adjust_every: int | None = option(None, "steps between changes of the blocks' betas (default: 5)", least=1)
    adjust_most: float | None = option(None, "the largest factor of such a change (default: 1.05)", least=1)
    slack: float | None = option(None, "bits by which a block may miss its budget unadjusted (default: 0)", least=0)
    a_star: bool = option(False, "A* coding, as in the paper: a true sample, instead of the likeliest candidate")
    count: int | None = option(None, "only the first so many images", least=1)
    batch_size: int = option(64, "most small images that a rank fits at a time", least=1)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option("fp32", "of the fitting; decoding is always exact")


@dataclass(frozen=True, kw_only=True)
class EncodeConfig(EncoderOptions):
    inputs: tuple[Path, ...] = inputs("images, or folders of them")
    bytes: int | None = option(None, "of each file, exactly (default: the prior's rate)", unsets="bpp")
    bpp: float | None = option(None, "or bits per pixel, header included", unsets="bytes")
    shard: str = option("0/1", "I/N: only every Nth image, from the Ith; in a job array, {task}/{tasks}")


@dataclass(frozen=True, kw_only=True)
class DecodeConfig(ModelOptions):
    inputs: tuple[Path, ...] = inputs(
        ".inr files, or folders of them. Without --checkpoint, priors beside them are tried"
    )


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(EncoderOptions):
    data_dir: Path | None = option(None, "images to score: their test split, else all (default: the run's data)")
    bytes: tuple[int, ...] | None = option(None, "file sizes to score at (default: the prior's rate)", unsets="bpp")
    bpp: tuple[float, ...] | None = option(None, "or rates", unsets="bytes")
    beside: Path | None = option(None, "another prior or run, to score at the same sizes")


def open_model(cfg: EncoderOptions) -> PriorFile:
    file = load_prior(cfg.source)
    for name in () if getattr(cfg, "beside", None) else NOT_FOR[file.model].split():
        if getattr(cfg, name) != getattr(EncoderOptions, name):
            raise InputError(f"{flag(name)} is not for a {file.model} prior, which {cfg.source} is")
    if isinstance(file.prior, LatentPrior):
        return file
    return replace(file, prior=replace(file.prior, scheme=with_block_flags(file.prior.scheme, cfg.to_dict())))


def chosen(cfg: ModelOptions, items: Sequence[Any]) -> Sequence[Any]:
    if cfg.image_id and cfg.image_id > len(items):
        raise InputError(f"--image-id {cfg.image_id}: there are only {len(items)} images")
    return items[cfg.image_id - 1 : cfg.image_id] if cfg.image_id else items


def encode_tasks(tasks: Sequence[Task], prior: AnyPrior, cfg: EncoderOptions, world: World) -> list[dict[str, Any]]:
    effort: Any = SEARCHES[cfg.effort] if isinstance(prior, LatentPrior) else replace(EFFORTS[cfg.effort], lr=prior.lr)
    given = {spec.name: value for spec in fields(effort) if (value := getattr(cfg, spec.name)) is not None}
    effort = replace(effort, **given)
    if isinstance(prior, LatentPrior):
        coder = latent_coder(prior, effort, world)
    else:
        coder = combiner_coder(prior, effort, world, cfg.compile)
    return encode_all(list(in_batches(tasks, prior, cfg.batch_size)), prior, repr(effort), coder, world)


def encode(cfg: EncodeConfig, world: World) -> None:
    """Compress images to .inr files of an exact size. The same command goes on where it stopped."""
    file, output = open_model(cfg), cfg.folder("encoded")
    index, _, shards = cfg.shard.partition("/")
    if not (index.isdecimal() and shards.isdecimal() and int(index) < int(shards)):
        raise InputError(f"--shard must be like 0/4 to 3/4, not {cfg.shard!r}")
    files = find_inputs(cfg.inputs, lambda folder: natural_order(list_images(folder)), "images")[: cfg.count]
    named = chosen(cfg, list(zip(files, unique_stems(path.stem for path in files), strict=True)))
    pictures = pictures_of(named[int(index) :: int(shards)], world)
    tasks = [Task(p, payload_of(file.prior, p, cfg.bytes, cfg.bpp), output / f"{p.stem}.inr") for p in pictures]
    world.print(f"{len(tasks)} images, {world}: {output}")
    if cfg.dry_run or not tasks:
        return

    world.from_main(lambda: file.write(output / file.name))  # so that the folder is all that a decoder needs
    records = encode_tasks(tasks, file.prior, cfg, world)
    size, bpp, psnr = (fmean(record[name] for record in records) for name in ("bytes", "bpp", "psnr"))
    world.print(f"Means: {size:.0f} bytes, {bpp:.3f} bpp, {psnr:.2f} dB. Decoding needs {output / file.name}.")


def decode(cfg: DecodeConfig, world: World) -> None:
    """Turn .inr files into PNGs. That takes the prior and nothing else, and gives the same pixels everywhere."""
    found = find_inputs(cfg.inputs, lambda folder: natural_order(list(folder.rglob("[!.]*.inr"))), ".inr files")
    files, source = chosen(cfg, found), cfg.checkpoint or cfg.run_dir
    folders = [*filter(None, [source]), *(path.parent for path in files if not cfg.checkpoint)]
    priors = [load_prior(source).prior] if source else []
    priors += [read_prior(path).prior for path in priors_in(folders)]  # a run keeps those that it has replaced
    if not priors:
        raise InputError(f"which prior? There is none beside {files[0]}: give --checkpoint")
    for path in files:
        match_prior(path, priors)
    output = cfg.output or (source if source and source.is_dir() else Path()) / "decoded"
    world.print(f"{len(files)} files, {world}: {output}")
    targets = [output / f"{stem}.png" for stem in unique_stems(path.stem for path in files)]
    foreign = world.from_main(lambda: [p for p in targets if p.exists() and open_rgb(p).info.get("quintet") != MARK])
    if foreign:
        problem = f"{foreign[0]} exists and was not written by decode; it may be the original"
        raise InputError(f"{problem}. Choose another --output.")

    def work(indices: range) -> None:
        write_image(targets[indices.start], torch.from_numpy(decode_file(files[indices.start], priors)), MARK)

    world.map(work, 0 if cfg.dry_run else len(files), 1, "decoding")


def evaluate(cfg: EvaluateConfig, world: World) -> None:
    """Encode images, decode the files, and score them beside JPEG, WebP, AVIF and a linear model at equal size."""
    file, output = open_model(cfg), cfg.folder(".")
    if cfg.data_dir:
        pictures = pictures_to_score(cfg.data_dir, cfg.count, world)
    else:
        trained = training_config(cfg.source)
        data_dir = trained["data_dir"] and Path(trained["data_dir"])
        pictures = pictures_to_score(data_dir, cfg.count, world, held_out=trained["val_images"])
    pictures = list(chosen(cfg, pictures))
    rates: dict[str, tuple[int | None, float | None]] = {f"{size} bytes": (size, None) for size in cfg.bytes or ()}
    rates = rates or {f"{bpp:g} bpp": (None, bpp) for bpp in cfg.bpp or ()} or {"own rate": (None, None)}
    files = {file.model: file}
    if cfg.beside:
        other = load_prior(cfg.beside)
        files[other.model if other.model != file.model else "other"] = other
    tasks = {rate: [tasks_of(p, files, *size, output, rate) for p in pictures] for rate, size in rates.items()}
    world.print(f"{len(pictures)} images at {', '.join(rates)}, {world}: {output / 'report.png'}")
    if cfg.dry_run:
        return

    make_folder(output)
    records = {
        (rate, model): encode_tasks([by_model[model] for by_model in tasks[rate]], files[model].prior, cfg, world)
        for rate, model in product(rates, files)
    }

    def work(indices: range) -> tuple[list[dict[str, Any]], dict[str, Any], dict[str, np.ndarray]]:
        items, curves, panels = compare([tasks[rate][indices.start] for rate in rates], files, indices.start < SHOWN)
        for rate, item in zip(rates, items, strict=True):
            record = records[rate, file.model][indices.start]
            item |= {"rate": rate} | {key: record[key] for key in ("source", "size", "bytes", "bpp", "encode_seconds")}
        return items, curves, panels

    items, curves, panels = zip(*world.map(work, len(pictures), 1, "baselines"), strict=True)
    if not world.is_main:
        return
    prior = {"source": str(cfg.source), "fingerprint": file.prior.fingerprint.hex(), "bytes": len(file.to_bytes())}
    how = {"effort": cfg.effort, "a_star": cfg.a_star, "on": str(world)}
    result = {"version": 1, "prior": prior, "encoder": how, **summary([item for own in items for item in own], curves)}
    write_json(output / "eval.json", result)
    write_report(output / "report.png", result, panels[:SHOWN], read_metrics(cfg.source))
    print(score_table(result))


def with_latent_defaults(layer: Mapping[str, Any], settled: Mapping[str, Any]) -> Mapping[str, Any]:
    """Choosing the latent model brings a preset's values for all that is not given."""
    given = {name: value for name, value in {**settled, **layer}.items() if str(value).lower() != "none"}
    if str(layer.get("model")).lower() != "latent":
        return layer
    preset = PRESETS["latent-cifar10-cpu" if "bytes" in given else "latent-photo"]
    taken = {*settled, *(spec.metadata["unsets"] for spec in fields(Config) if spec.name in given)}
    return {name: value for name, value in preset.items() if name not in taken} | dict(layer)


def main() -> None:
    argv = original.long_flags(sys.argv[1:])
    command = next((word for word in argv[:1] if word in OLD_FLAGS), "train")

    def translate(layer: Mapping[str, Any], settled: Mapping[str, Any]) -> Mapping[str, Any]:
        return with_latent_defaults(original.translate(command, PRESETS["kodak"], layer, settled), settled)

    launch(*parse([train, encode, decode, evaluate], PRESETS, OLD_FLAGS, argv, translate, run_name="inr"))


if __name__ == "__main__":
    main()
