"""Train a photo codec like the shipped one. It is Quintet's own experiment, and from no paper.

    python examples/train_photo_codec.py --config demo             # under a minute on a CPU; the same command resumes
    python examples/train_photo_codec.py --config context-photo --data-dir photos   # one like the shipped prior
    python examples/train_photo_codec.py encode photo.jpg --checkpoint runs/demo/photo_codec --bpp 0.3
    python examples/train_photo_codec.py decode runs/demo/photo_codec/encoded
    python examples/train_photo_codec.py evaluate --checkpoint runs/demo/photo_codec

Like COMBINER (run_inr_compress.py), it sends one sample of a Gaussian posterior by relative entropy coding. But the
sample is of latents, under networks that all images share, and those networks are the prior that is trained here.

A learned orthogonal transform turns each PATCH x PATCH square into coefficients, as JPEG's DCT does. Side latents say
how large those will be, and a small network turns their noisy samples back into the picture. With --context, the
coefficients go in turns, and each turn is predicted from those before. The equations are in the two network.py
files of models/codec/. The manual is docs/inr_photos.md.
"""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parent.parent))  # finds Quintet from examples/; not needed once installed

from common.config import RunConfig, option
from common.errors import InputError
from common.launch import run_command
from common.run import Run
from common.world import World
from data.inr.bitstream import overhead
from data.inr.pictures import Choice, checked_tile, load_tiles
from models.codec.context.network import ContextNet, noise_size
from models.codec.latent.decoder import decode_region
from models.codec.latent.layout import REGION
from models.codec.latent.network import LatentNet
from models.codec.latent.transform import PATCH
from models.inr.linear import LinearModel
from models.muon import AdamAndMuon
from pipelines.inr.checkpoint import Parts, prior_of, write_prior
from pipelines.inr.crops import Crops
from pipelines.inr.decode import write_decoded
from pipelines.inr.encode import write_encoded
from pipelines.inr.evaluate import write_scores
from pipelines.inr.options import DecodeConfig, EncodeConfig, EvaluateConfig
from pipelines.inr.two_scripts import PHOTO_CODEC_FLAGS, with_stored_runs
from pipelines.inr.validation import validate_latent

# ----------------------------------------------------------------------------------------------------------------------
# Settings


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """The flags of `train`. A resumed run may change only the `free` ones."""

    # Data
    data_dir: Path | None = option(None, "a folder of images, CIFAR-10, or a .npz file", free=True)
    builtin_data: bool = option(True, "use scikit-image's photos if there is no --data-dir", free=True)
    tile: tuple[int, ...] = option((64, 64), "rows and columns of a training tile", least=2, most=4096)
    tiles: int = option(4096, "most tiles to train on; they stay in memory", least=1, most=2**22)
    val_images: int = option(32, "tiles to validate on", least=1, most=4096)

    # Rate
    bpp: float | None = option(0.5, "the rate in bits per pixel", unsets="bytes")
    bytes: int | None = option(None, "the rate, as the bytes of one small image's whole file", least=10, unsets="bpp")
    gain_spread: float = option(3.5, "vary each gain by up to this factor, to serve many rates", least=1, most=20)

    # Network
    context: bool = option(False, "predict each coefficient from those before: better for photos, and slower")
    width: int = option(48, "channels of the networks", least=2, most=256)
    depth: int = option(3, "residual layers of the last filter", least=0, most=16)

    # Optimiser
    lr: float = option(3e-3, "peak learning rate of Adam", least=0)
    muon_lr: float = option(0.015, "peak learning rate of Muon, which trains the kernels", least=0)

    # New defaults for settings that every script has.
    steps: int = 7000
    global_batch: int = 4
    micro_batch: int | None = 128
    eval_every: int = 2000
    save_every: int = 1000


# Seconds, for tests.
SMOKE = {
    "tile": (32, 32),
    "tiles": 12,
    "val_images": 4,
    "gain_spread": 1.1,
    "depth": 1,
    "steps": 20,
    "global_batch": 12,
    "log_every": 1,
    "eval_every": 10,
    "save_every": 5,
}

# The shipped prior's: hours on a CPU.
CONTEXT = {
    "context": True,
    "width": 96,
    "depth": 2,
    "tile": (128, 128),
    "tiles": 24_000,
    "val_images": 2,
    "bpp": 0.7,
    "global_batch": 3,
    "steps": 30_000,
    "muon_lr": 0.008,
}

# Each is a --config, and lists only what differs from the defaults above.
PRESETS: dict[str, Mapping[str, Any]] = {
    "smoke": {**SMOKE, "width": 8, "lr": 0.01},
    "demo": {"steps": 800},
    "latent-photo": {},
    "latent-cifar10-cpu": {
        "builtin_data": False,
        "tile": (32, 32),
        "tiles": 50_000,
        "bytes": 128,
        "gain_spread": 1.2,
        "global_batch": 16,
    },
    "context-smoke": {**CONTEXT, **SMOKE, "width": 6},
    "context-photo": CONTEXT,
}

# ----------------------------------------------------------------------------------------------------------------------
# The method: its networks, loss and optimiser

# What every command takes from this script. The latent model's decoder exists in floats, `LatentNet`, and in integers,
# `decode_region`, so that a file decodes alike on every machine. If you change one, change the other. `ContextNet` is
# its own exact form: models/codec/context/layers.py says what its layers may do.
PARTS = Parts(build_latent_network=LatentNet, decode_region=decode_region, build_context_network=ContextNet)


def distortion_and_rate(x: Tensor, decoded: Tensor, nats: Tensor) -> tuple[Tensor, Tensor]:
    """The two terms of each image's loss, per pixel and each (B,): half its squared error, and its KL in nats.

    There is no beta. Each image x (B, 3, H, W) was divided by a gain, which acts like a quantiser's step: a larger one
    costs less.
    """
    pixels = x.shape[2] * x.shape[3]
    squared_error = (decoded - x).square().sum(dim=(1, 2, 3))
    return squared_error / (2 * pixels), nats / pixels


def make_optimizer(net: LatentNet | ContextNet) -> AdamAndMuon:
    """Three groups: Adam for most parameters, Adam for the learned transform, and Muon for the convolutions' kernels.

    Muon (Jordan et al. 2024) is momentum, orthogonalised. Its group reads `muon_lr`, and the other two read `lr`.
    """
    rotations = list(net.transform.parameters())
    kernels = net.kernels()
    special = {*rotations, *kernels}
    others = [parameter for parameter in net.parameters() if parameter not in special]
    return AdamAndMuon([others, rotations], kernels)


def lr_factor(cfg: Config, step: int) -> float:
    """The share of its peak that each learning rate has. A function of the step has no state to save."""
    remaining = 1 - step / cfg.steps
    warmup = step / 20
    decay = 0.01 + remaining / 0.62  # from 1 at 39% of the run to 0.01 at its end
    return min(warmup, 1, decay)


# ----------------------------------------------------------------------------------------------------------------------
# Training


def train(cfg: Config, world: World) -> None:
    """Learn the networks end to end, or go on learning them."""
    cfg = with_stored_runs(cfg, world)
    cfg = replace(cfg, tile=checked_tile(cfg.tile, cfg.data_dir, cfg.builtin_data))
    bpp = rate_of(cfg)
    whole_images = cfg.bytes is not None  # a size in bytes is for small images, such as CIFAR-10's, not crops of photos
    choice = Choice.of(cfg.to_dict())
    tiles = load_tiles(cfg.data_dir, cfg.tile, cfg.tiles, cfg.val_images, whole_images, choice, varied=cfg.context)
    crops = Crops.of(tiles.train, bpp, cfg.gain_spread, from_photos=not whole_images)
    held_out = Crops.of(tiles.val, bpp, cfg.gain_spread, from_photos=not whole_images)
    if cfg.context:  # it predicts a tile's colours from its brightness, so it must mostly see true colours
        crops = replace(crops, recolour=0.4, noise_size=noise_size)
        held_out = replace(held_out, noise_size=noise_size)
    cfg = cfg.resolved(len(tiles.train), world.size)  # turns --epochs into steps
    world.print(f"{tiles}\nrates around {bpp:.3g} bpp")

    build_network = PARTS.build_context_network if cfg.context else PARTS.build_latent_network
    net: Any = build_network(cfg.width, cfg.depth)
    net.to(world.device, memory_format=torch.channels_last)
    linear = LinearModel(PATCH).fit(tiles.train)  # a baseline, which `evaluate` scores beside us
    optimizer = make_optimizer(net)

    # Each keyword's state_dict() is saved, and restored on resume. If you add a network or an optimiser, add it here.
    metadata = tiles.metadata | {"bpp": bpp}
    run = Run(cfg, world, metadata, net=net, linear=linear, optimizer=optimizer)
    model = run.data_parallel(net)

    def current_prior() -> Any:
        return prior_of(cfg.to_dict(), metadata, {"net": net.state_dict(), "linear": linear.state_dict()}, PARTS)

    for step, micro_batches in run.batches_from(crops, len(tiles.train)):
        factor = lr_factor(cfg, step)
        others, rotations, kernels = optimizer.param_groups
        others["lr"] = cfg.lr * factor
        rotations["lr"] = 2 * cfg.lr * factor
        kernels["muon_lr"] = cfg.muon_lr * factor

        for x, gain, noise in micro_batches:  # just one, unless --micro-batch splits the batch
            with world.autocast():
                decoded, nats = model(x, noise)  # (B, 3, H, W) and (B,); plain `net` would skip DDP
            distortion, rate = distortion_and_rate(x, decoded, nats)
            # An image's loss is about inverse to its gain. This weight makes low rates count as much as high ones.
            weight = gain / 0.05 if cfg.context else 1
            loss = (weight * (distortion + rate)).mean()
            run.backward(loss)
            run.log(loss=loss, kl_bpp=(weight * rate).mean() / math.log(2))

        grad_norm = run.step(optimizer, max_norm=1)
        run.log(grad_norm=grad_norm)

        if cfg.due(step, cfg.eval_every):
            preview = cfg.preview_path(step)
            run.log(**validate_latent(current_prior().prior, held_out, distortion_and_rate, preview, world))
            run.log_image("samples", preview)

        run.save_if_due()  # in every step: after Ctrl-C or a signal, it saves and exits

    if not cfg.dry_run:  # also for a finished run, which may have been killed just before this
        write_prior(current_prior(), cfg, world)


def rate_of(cfg: Config) -> float:
    """The bits per pixel that the flags ask for, without a file's header."""
    if cfg.tile[0] % PATCH or cfg.tile[1] % PATCH or max(cfg.tile) > REGION:
        raise InputError(f"this codec needs a --tile that is a multiple of {PATCH}, up to {REGION}")
    bpp = 8 * (cfg.bytes - overhead(cfg.tile)) / math.prod(cfg.tile) if cfg.bytes else cfg.bpp
    if bpp is None or not 0.03 <= bpp <= 8:
        raise InputError("this codec needs a rate from 0.03 to 8 bits per pixel: see --bpp and --bytes")
    return bpp


# ----------------------------------------------------------------------------------------------------------------------
# The other commands. They are those of run_inr_compress.py, with this script's networks.


def encode(cfg: EncodeConfig, world: World) -> None:
    """Compress images to .inr files of an exact size. The same command goes on where it stopped."""
    write_encoded(cfg, world, PARTS)


def decode(cfg: DecodeConfig, world: World) -> None:
    """Turn .inr files into PNGs. That takes the prior and nothing else, and gives the same pixels everywhere."""
    write_decoded(cfg, world, PARTS)


def evaluate(cfg: EvaluateConfig, world: World) -> None:
    """Encode images, decode the files, and score them beside the usual codecs and a linear model at equal size."""
    write_scores(cfg, world, PARTS)


def main() -> None:
    """Read the command line, and run the command that it names (else `train`) on every rank."""
    run_command([train, encode, decode, evaluate], PRESETS, PHOTO_CODEC_FLAGS)


if __name__ == "__main__":
    main()
