"""COMBINER (Guo et al., arXiv 2305.19185): compress an image, or any signal, as a sample of a small network's weights.

    python run_inr_compress.py encode photo.jpg --bpp 0.3        # with the shipped prior: no training
    python run_inr_compress.py decode encoded/photo.inr
    python run_inr_compress.py --config demo                     # learn a prior; the same command resumes
    python run_inr_compress.py --config kodak --data-dir CLIC    # a rank per GPU; also under torchrun and srun
    python run_inr_compress.py --config audio                    # for WAV files; --config volume is for .npy arrays
    python run_inr_compress.py encode photos --checkpoint runs/demo/inr --bpp 0.5 --output coded
    python run_inr_compress.py decode coded --checkpoint runs/demo/inr --output decoded
    python run_inr_compress.py evaluate --checkpoint runs/demo/inr --bpp 0.3 0.5 0.8

A small network, an implicit neural representation (INR), maps a pixel's position to its colour. The encoder fits a
Gaussian posterior over that network's weights to the image, and sends one sample of it by relative entropy coding: both
sides draw the same candidates from a prior, and the file holds the chosen one's index for each block of weights. That
costs about as many bits as the posterior's KL divergence from the prior. Training learns this prior for one rate, or
file size, on tiles: crops of a fixed size. `--linear-map` and `--encodings` add RECOMBINER's ideas. The manual is
docs/inr_compress.md.

The shipped prior is another model, which compresses far better; examples/train_photo_codec.py trains such priors.
`encode`, `decode` and `evaluate` take a prior of either kind.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common import Run, RunConfig, World, generator, option, run_command
from models.inr.decoder import draw
from models.inr.network import Architecture, PriorNet, as_images, on_grid, render, sample_grid
from models.inr.posteriors import Posteriors
from models.inr.prior import MOST_WIDTH
from models.inr.recombiner import Extended, RecombinerNet
from pipelines.inr import Parts, commands
from pipelines.inr.options import Blocks
from pipelines.inr.training import set_up_combiner, validate_combiner, write_prior

# ----------------------------------------------------------------------------------------------------------------------
# Settings
#
# Each field is a flag: option(default, help). A resumed run may change only those with free=True.
# With unsets="other", giving this flag sets the field `other` to None: the two say one thing in two units.
# `RunConfig` (common/config.py) adds --steps, --global-batch and the like.


@dataclass(frozen=True, kw_only=True)
class Config(Blocks, RunConfig):
    """The flags of `train`. `Blocks` adds how the weights are coded."""

    # Data
    data_dir: Path | None = option(None, "a folder of images, sounds or arrays, CIFAR-10, or a .npz file", free=True)
    builtin_data: bool = option(False, "with no --data-dir, use scikit-image's photos or made-up speech", free=True)
    axes: int | None = option(
        None, "of WAV files (1) or .npy arrays, before any channels; else images", least=1, most=3
    )
    tile: tuple[int, ...] = option((32, 32), "a training tile's length along each axis", least=2, most=4096)
    val_images: int = option(8, "tiles to validate on", least=1, most=4096)

    # Rate
    bytes: int | None = option(None, "the rate, as the bytes of one tile's whole file", least=10, unsets="bpp")
    bpp: float | None = option(
        None, "the rate in bits per pixel or sample; with no rate, --beta decides it", unsets="bytes"
    )

    # Network
    whole: bool = option(False, "code an image of any size with one network, instead of tile by tile")
    features: int = option(48, "Fourier features of the network, in pairs for each axis", least=2, most=MOST_WIDTH)
    frequencies: tuple[float, ...] = option(
        (0.5, 12.0), "lowest and highest Fourier frequency, in cycles a tile", least=1e-3, most=2**16
    )
    hidden: int = option(32, "units of each hidden layer of the network", least=1, most=MOST_WIDTH)
    layers: int = option(2, "affine layers of the network", least=2, most=32)
    w0: float = option(7.0, "SIREN's frequency factor, which sets the first layer's range", least=1e-3, most=1000)
    c: float = option(0.5, "SIREN's constant, which sets the range of the later layers' weights", least=1e-6, most=100)
    spread: float = option(0.3, "the prior's initial std, as a share of each layer's range", least=1e-6, most=10)

    # RECOMBINER's additions (He et al., arXiv 2309.17182)
    linear_map: bool = option(False, "RECOMBINER's linear map from the coded values to each layer's weights")
    encodings: int = option(0, "channels of RECOMBINER's learned positional encodings; 0 for none", least=0, most=64)
    latents: int = option(32, "coded channels that make the encodings of 8 x 8 pixels", least=2, most=256)
    shared_lr: float = option(0.01, "peak learning rate of RECOMBINER's shared parameters, except its map", least=0)
    map_lr: float = option(3e-4, "peak learning rate of RECOMBINER's linear map", least=0)

    # Training
    beta: float = option(2e-6, "weight of the KL in the loss; with a rate, its initial value", least=1e-12)
    centre_lr: float = option(0.02, "peak learning rate of the mean of the prior", least=0)
    scale_lr: float = option(0.06, "peak learning rate of the log deviation of the prior", least=0)
    update_every: int = option(5, "steps between closed-form updates of the prior", least=1)
    pixel_share: float = option(1.0, "share of a tile's pixels that a step sees", least=1e-4, most=1)
    val_steps: int = option(300, "steps of fitting the held-out tiles in a validation", least=1, free=True)
    global_batch: int = option(1024, "tiles; each step sees them all", least=1, most=2**17, unsets="batch_per_rank")
    micro_batch: int | None = option(128, "most tiles in a forward pass; gradients accumulate", least=1, free=True)
    lr: float = option(0.25, "peak learning rate of the posteriors", least=0)


# For a network of many layers.
DEEP = {"w0": 30, "c": 6, "spread": 0.5, "lr": 0.05, "centre_lr": 1e-3, "scale_lr": 3e-3, "precision": "fp32"}

# Minutes on a CPU.
CPU = {"steps": 1200, "update_every": 2, "log_every": 20, "eval_every": 400, "save_every": 400}

# COMBINER with RECOMBINER's additions. The encodings carry the detail, so the network can be small.
RECOMBINER = {
    "linear_map": True,
    "encodings": 4,
    "features": 16,
    "frequencies": (0.5, 2),
    "hidden": 16,
    "w0": 2,
    "spread": 0.1,
}

# Seconds, for tests.
SMOKE = {"builtin_data": True, "global_batch": 12, "steps": 20, "log_every": 1, "eval_every": 10, "save_every": 5}

# Each is a --config, and lists only what differs from the defaults above.
PRESETS: dict[str, Mapping[str, Any]] = {
    "smoke": {
        **SMOKE,
        "tile": (16, 16),
        "features": 16,
        "frequencies": (0.5, 3),
        "hidden": 16,
        "bytes": 30,
        "block_bits": 8,
        "lr": 0.02,
        "centre_lr": 0.005,
        "scale_lr": 0.005,
        "val_steps": 10,
    },
    "demo": {**CPU, "builtin_data": True, "bpp": 0.5},
    "cifar10-cpu": {**CPU, "bytes": 128, "frequencies": (0.5, 8)},
    "cifar10": {
        "bytes": 128,
        "frequencies": (0.5, 8),
        "hidden": 64,
        "global_batch": 4096,
        "micro_batch": 4096,
        "steps": 20_000,
        "precision": "fp32",
    },
    "kodak": {  # the original's network and schedule
        **DEEP,
        "tile": (512, 768),
        "whole": True,
        "features": 64,
        "frequencies": (1, 1024),
        "hidden": 48,
        "layers": 6,
        "beta": 5e-7,
        "global_batch": 128,
        "micro_batch": 4,
        "steps": 19_400,
        "update_every": 200,
        "pixel_share": 0.25,
        "block_size": 25,
        "val_images": 2,
        "val_steps": 2000,
        "eval_every": 1600,
        "save_every": 1600,
    },
    "audio": {
        **CPU,
        "builtin_data": True,
        "axes": 1,
        "tile": (128,),
        "features": 128,
        "frequencies": (0.5, 48),
        "hidden": 4,
        "w0": 1,
        "bpp": 1,
    },
    "volume": {**CPU, "axes": 3, "tile": (8,), "frequencies": (0.25, 3), "features": 36, "hidden": 16, "bpp": 0.5},
    "recombiner-smoke": {
        **SMOKE,
        **RECOMBINER,
        "tile": (16, 16),
        "latents": 4,
        "bytes": 30,
        "block_bits": 8,
        "lr": 0.02,
        "centre_lr": 0.005,
        "scale_lr": 0.005,
        "shared_lr": 0.002,
        "val_steps": 10,
    },
    "recombiner-cifar10-cpu": {**CPU, **RECOMBINER, "bytes": 128, "micro_batch": 32},
}

# ----------------------------------------------------------------------------------------------------------------------
# The method
#
# A rank is one process, usually with one GPU. `world` has this rank's device, and `world.size` counts the ranks.
# DDP (DistributedDataParallel) averages their gradients.

# What every command takes from this script. The network exists in floats, `render`, and in integers, `draw`, so that a
# file decodes alike on every machine. To change it, copy both from models/inr/ to here, and edit them alike.
PARTS = Parts(render=render, draw=draw)

# Every training tile has a posterior of its own, and every step improves them all. They are over whitened weights u:
# the network's weights are centre + scale * u, where N(centre, scale^2) is the prior. So the prior of u is N(0, I).
#
# A step has four parts:
#   1. Sample each tile's u, and backpropagate its mean squared error.
#   2. Adam moves the prior.
#   3. The posteriors take an Adam step of their own, on the error + beta KL. The KL's gradient has a closed form.
#   4. Every --update-every steps the prior is also refitted in closed form, and beta is steered towards the rate.

BYTE = math.log(256)  # in nats


class Shard:
    """This rank's tiles' posteriors, and beta. They are saved by tile, so a run resumes on any number of ranks."""

    def __init__(self, cfg: Config, weights: int, world: World) -> None:
        self.world = world
        self.tiles = world.share(cfg.global_batch)  # their indices, a range
        self.q = Posteriors.start(len(self.tiles), log_std=torch.full((weights,), -2.0, device=world.device))
        self.beta = torch.tensor(cfg.beta, device=world.device)

    def state_dict(self) -> dict[str, Any]:
        """All ranks' posteriors, with the state of their Adam. All ranks must call it."""
        state = {}
        # Each is (2, tiles, weights), for the mean and the log std. Momentum and variance are Adam's two moments.
        for name in ("parameters", "momentum", "variance"):
            state[name] = torch.cat(self.world.gather(getattr(self.q, name).cpu()), dim=1)
        return state | {"steps": self.q.steps, "beta": self.beta.cpu()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take this rank's tiles out of a checkpoint."""
        for name in ("parameters", "momentum", "variance"):
            getattr(self.q, name).copy_(state[name][:, self.tiles.start : self.tiles.stop])
        self.q.steps = state["steps"]
        self.beta.copy_(state["beta"])


def sum_over_ranks(part: Tensor, world: World) -> Tensor:
    """The sum of every rank's `part`, in place. `world.sum` takes only CPU tensors; this one stays on the GPU."""
    if world.size > 1:
        torch.distributed.all_reduce(part)
    return part


@torch.no_grad()
def update_prior(net: PriorNet, q: Posteriors, tiles: int, world: World) -> None:
    """Give the prior the mean and variance of all `tiles` posteriors together, which minimises their mean KL."""
    sum_of_means = q.mean.sum(dim=0, dtype=torch.float64)
    sum_of_squares = (q.mean**2 + (2 * q.log_std).exp()).sum(dim=0, dtype=torch.float64)
    sums = sum_over_ranks(torch.stack([sum_of_means, sum_of_squares]), world)
    mean, mean_square = sums / tiles  # of u, each (weights,)
    deviation = (mean_square - mean**2).sqrt().float()
    mean = mean.float()

    net.centre.addcmul_(net.log_scale.exp(), mean)
    net.log_scale.add_(deviation.log())

    # Whiten the posteriors again, so that the weights which they stand for stay as they were.
    q.mean.sub_(mean).div_(deviation)
    q.log_std.sub_(deviation.log())


def steer_beta(shard: Shard, payload: int, cfg: Config, step: int, world: World) -> None:
    """Raise beta if the tiles' mean KL is above its target, and lower it if below, by at most a tenth."""
    cost = sum_over_ranks(shard.q.kl().sum(dtype=torch.float64), world) / cfg.global_batch / BYTE
    progress = step / cfg.steps
    allowance = max(2 - progress / 0.6, 1)  # the target falls from 2 x payload to payload bytes by 60% of the run
    overshoot = cost / payload / allowance
    shard.beta *= overshoot.sqrt().clamp(1 / 1.1, 1.1)


def build_network(arch: Architecture, cfg: Config) -> PriorNet:
    """For training: the map from whitened weights u to the picture that they draw. Its parameters are the prior."""
    if isinstance(arch, Extended):  # with --linear-map or --encodings
        return RecombinerNet(arch, cfg.w0, cfg.c, cfg.spread, PARTS.render)
    return PriorNet(arch, cfg.w0, cfg.c, cfg.spread, PARTS.render)


def make_optimizer(net: PriorNet, cfg: Config) -> tuple[torch.optim.Optimizer, list[float]]:
    """The prior's optimiser, and the peak learning rate of each of its groups."""
    peak_lrs = [cfg.centre_lr, cfg.scale_lr]
    if isinstance(net, RecombinerNet):  # it has more parameters, and brings its own optimiser
        optimizer, more_lrs = net.make_optimizer(cfg.shared_lr, cfg.map_lr)
        return optimizer, peak_lrs + more_lrs
    groups = [{"params": [net.centre]}, {"params": [net.log_scale]}]
    return torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-15, fused=True), peak_lrs


def lr_factor(cfg: Config, step: int) -> float:
    """The share of its peak that each learning rate has. A function of the step has no state to save."""
    remaining = 1 - step / cfg.steps
    decay = 0.05 + 1.9 * remaining  # from 1 at half of the run to 0.05 at its end
    return min(1, decay)


# ----------------------------------------------------------------------------------------------------------------------
# Training


def train(cfg: Config, world: World) -> None:
    """Learn a prior over the network's weights, for one rate. A tile's loss is its mean squared error + beta KL."""
    cfg, setup = set_up_combiner(cfg, world, PARTS)  # loads the tiles, and fills in the config's blanks
    arch = setup.arch
    tiles = setup.tiles

    net = build_network(arch, cfg).to(world.device)
    shard = Shard(cfg, arch.weights, world)
    optimizer, peak_lrs = make_optimizer(net, cfg)

    # Each keyword's state_dict() is saved, and restored on resume. If you add a network or an optimiser, add it here.
    # `linear` is a fitted linear codec. It is saved only so that `evaluate` can score it as a baseline.
    run = Run(cfg, world, setup.metadata, net=net, posteriors=shard, linear=setup.linear, optimizer=optimizer)
    model = run.data_parallel(net)

    q = shard.q
    mine = slice(shard.tiles.start, shard.tiles.stop)
    pixels = as_images(tiles.train[mine]).to(world.device)  # (B, channels, H, W), from 0 to 255; a sound has H = 1
    row_features, column_features = arch.grid_features(cfg.tile, world.device)  # (*, H) and (*, W)

    for step in run.steps():
        factor = lr_factor(cfg, step)
        for group, peak_lr in zip(optimizer.param_groups, peak_lrs, strict=True):
            name = "muon_lr" if "muon_lr" in group else "lr"  # RECOMBINER trains its kernels with Muon
            group[name] = peak_lr * factor

        # Tile i's noise is the window numbers[i : i + weights] of one random vector. Windows overlap, but each is
        # N(0, I). That is cheaper than tiles x weights numbers, and the same on any number of ranks.
        rng = generator(cfg.seed, "step", step)
        numbers = torch.randn(cfg.global_batch + arch.weights, generator=rng).to(world.device, non_blocking=True)
        noise = numbers.unfold(0, arch.weights, 1)[mine]  # (B, weights)
        grid = sample_grid(pixels.shape[2:], cfg.pixel_share, rng)  # the rows and columns that this step sees
        targets, rows, columns = on_grid(grid, pixels, row_features, column_features)

        # One backward gives the error's gradient for the prior, and for each tile's sample u.
        u_gradients = []
        for u, target in run.micro_batches(q.sample(noise), targets):
            u = u.detach().requires_grad_()
            with world.autocast():
                picture = model(u, rows, columns)  # plain `net` would skip DDP
            mse = F.mse_loss(picture, target / 255)
            run.backward(mse)
            run.log(mse=mse)
            u_gradients.append(run.sample_gradients(u))

        grad_norm = run.step(optimizer)  # the prior's

        # The posteriors' step. If the prior's gradient was not finite, their gradients and learning rate are set to 0.
        is_finite = grad_norm.isfinite()  # a tensor, since an `if` would wait for the GPU
        gradients = q.gradients(torch.cat(u_gradients), noise, shard.beta).masked_fill_(~is_finite, 0)
        lr = is_finite * cfg.lr * factor
        q.step(gradients, lr, most_bits=16)  # caps each weight's KL at 16 bits, a whole block's budget

        # Scaled so that its mean over the ranks, which run.log takes, is the mean KL of one tile.
        nats = q.total_kl() * world.size / cfg.global_batch
        run.log(loss=run.logged("mse") + shard.beta * nats, kl_bytes=nats / BYTE)
        if step % cfg.update_every == 0:
            update_prior(net, q, cfg.global_batch, world)
            if setup.payload:
                steer_beta(shard, setup.payload, cfg, step, world)
        run.log(beta=shard.beta.clone(), grad_norm=grad_norm)

        if cfg.due(step, cfg.eval_every):
            preview = cfg.preview_path(step)
            prior = setup.prior(net=net, posteriors=shard)
            run.log(**validate_combiner(prior, tiles.val, cfg, preview, world))
            run.log_image("samples", preview)

        run.save_if_due()  # in every step: after Ctrl-C or a signal, it saves and exits

    if not cfg.dry_run:  # also for a finished run, which may have been killed just before this
        write_prior(setup.prior(net=net, posteriors=shard), cfg, world)


# ----------------------------------------------------------------------------------------------------------------------
# The other commands. Their flags and files are in pipelines/inr/.


def encode(cfg: commands.EncodeConfig, world: World) -> None:
    """Compress images, sounds or arrays to .inr files. The same command goes on where it stopped."""
    commands.write_encoded(cfg, world, PARTS)


def decode(cfg: commands.DecodeConfig, world: World) -> None:
    """Turn .inr files into PNG, WAV or .npy files. That takes only the prior, and gives the same everywhere."""
    commands.write_decoded(cfg, world, PARTS)


def evaluate(cfg: commands.EvaluateConfig, world: World) -> None:
    """Encode images, decode the files, and score them beside the usual codecs and a linear model at equal size."""
    commands.write_scores(cfg, world, PARTS)


# The flag names and config files of the original code. Your own copy can leave them out.
OLD_FLAGS = commands.old_flags(PRESETS["kodak"])


def main() -> None:
    """Read the command line, and run the command that it names (else `train`) on every rank."""
    # Runs go to runs/CONFIG/inr. The name comes from this file's, so that a copy gets a folder of its own.
    run_name = Path(__file__).stem.removeprefix("run_").removesuffix("_compress")
    run_command([train, encode, decode, evaluate], PRESETS, OLD_FLAGS, run_name=run_name)


if __name__ == "__main__":
    main()
