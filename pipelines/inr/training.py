"""What the two codec scripts need round their loops: their tiles, previews that are really coded, and the prior file.

`cfg` is the script's `Config` throughout.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.config import RunConfig
from common.errors import InputError
from common.world import World
from data.images import write_image
from data.images.grids import grid
from data.inr.bitstream import Stream, overhead
from data.inr.pictures import Choice, Tiles, checked_tile, load_tiles
from data.inr.signal_sets import load_signal_tiles
from data.inr.signals import as_picture, in_grey_levels
from models.codec.context import encoder as context
from models.codec.context.network import ContextNet
from models.codec.context.prior import ContextPrior
from models.codec.latent.encoder import Encoder, Search
from models.codec.latent.layout import REGION
from models.codec.latent.network import LatentNet
from models.codec.latent.prior import LatentPrior
from models.codec.latent.transform import PATCH
from models.inr import decoder
from models.inr.encoder import Effort, Fitting, jobs_of
from models.inr.linear import LinearModel
from models.inr.network import Architecture, geometric
from models.inr.prior import Prior
from models.inr.recombiner import CELL, Extended
from pipelines.inr.files import decode_planes
from pipelines.inr.model import NAME, Parts, PriorFile, load_prior, prior_of
from pipelines.inr.two_scripts import with_stored_runs
from pipelines.loading import Config

SHOWN = 8  # tiles in a preview


@dataclass(frozen=True)
class Setup:
    """What a run of either script starts from."""

    tiles: Tiles  # `train` and `val` are (N, channels, *tile), from 0 to 255
    linear: LinearModel  # a baseline, which `evaluate` scores beside us. Give it to `Run`, so that it is saved.
    metadata: dict[str, Any]  # for `Run`
    cfg: RunConfig
    parts: Parts

    def prior(self, **objects: Any) -> PriorFile:
        """The prior that these objects amount to now: `net`, and COMBINER's `posteriors`. All ranks must call it."""
        state = {name: item.state_dict() for name, item in {**objects, "linear": self.linear}.items()}
        return prior_of(self.cfg.to_dict(), self.metadata, state, self.parts)


def write_prior(file: PriorFile, cfg: RunConfig, world: World) -> None:
    """Write a finished run's prior into its folder. All ranks must call it."""
    path = cfg.run_dir / NAME
    world.from_main(lambda: replace(file, script=world.script).write(path))
    world.print(f"{path}: fingerprint {file.prior.fingerprint.hex()[:12]}")


def _refuse_shard(cfg: RunConfig) -> None:
    if cfg.shard:
        raise InputError("a prior is tiny, and its training works on whole matrices between steps: leave out --shard")


def _write_preview(path: Path, tiles: Tensor, decoded: Tensor) -> None:
    pictures = [as_picture(planes.byte().numpy()) for planes in (*tiles, *decoded)]
    write_image(path, grid(torch.from_numpy(np.stack(pictures)), columns=len(tiles)))


# ----------------------------------------------------------------------------------------------------------------------
# COMBINER


@dataclass(frozen=True)
class CombinerSetup(Setup):
    """With the network's sizes, and the rate."""

    arch: Architecture
    payload: int | None  # bytes that a tile may cost. With no rate it is None, and --beta decides.


def set_up_combiner(cfg: Config, world: World, parts: Parts) -> tuple[Config, CombinerSetup]:
    """Load the tiles, and work out the network's sizes. The config comes back with no blanks."""
    _refuse_shard(cfg)
    flags: Any = cfg
    axes = flags.to_dict().get("axes")
    flags = replace(flags, tile=checked_tile(flags.tile, flags.data_dir, flags.builtin_data, axes or 2))

    # Training is full-batch: an epoch is one step, and the size of the data set is the global batch.
    flags = replace(flags, steps=math.ceil(cfg.epochs or cfg.steps), epochs=None)
    flags = flags.resolved(flags.global_batch, world.size)
    arch = _architecture(flags, axes)
    if axes:
        tiles = load_signal_tiles(flags.data_dir, flags.tile, flags.global_batch, flags.val_images)
        arch = replace(arch, channels=tiles.train.shape[1])
        payload = _payload(flags, arch)
        linear = LinearModel(flags.tile, arch.channels)
    else:
        payload = _payload(flags, arch)
        choice = Choice.of(flags.to_dict())
        tiles = load_tiles(flags.data_dir, flags.tile, flags.global_batch, flags.val_images, choice=choice)
        linear = LinearModel([min(32, *flags.tile)] * 2)
    rate = f"{payload} bytes a tile" if payload else f"beta {flags.beta:g}"
    world.print(f"{tiles}\n{arch.weights:,} weights at {rate}")

    metadata = tiles.metadata | {"architecture": arch.settings(), "payload": payload}
    return flags, CombinerSetup(tiles, linear.fit(tiles.train), metadata, flags, parts, arch, payload)


def _architecture(cfg: Any, axes: int | None) -> Architecture:
    """The network that the flags ask for, if it had three channels."""
    pair = 2 * (axes or 2)  # a sine and a cosine of each axis
    if cfg.features % pair or len(cfg.frequencies) != 2:
        raise InputError(f"--features must be a multiple of {pair}, and --frequencies two numbers")
    frequencies = geometric(min(cfg.frequencies), max(cfg.frequencies), cfg.features // pair)
    is_extended = cfg.linear_map or cfg.encodings
    if axes:
        if is_extended or cfg.whole:
            raise InputError("--linear-map, --encodings and --whole are for images, not for signals with --axes")
        return Architecture(frequencies, cfg.hidden, cfg.layers, axes=axes, for_signals=True)
    if not is_extended:
        return Architecture(frequencies, cfg.hidden, cfg.layers)
    if cfg.whole or cfg.tile[0] % CELL or cfg.tile[1] % CELL:
        raise InputError(f"--linear-map and --encodings need a --tile that is a multiple of {CELL}, and no --whole")
    return Extended(frequencies, cfg.hidden, cfg.layers, cfg.linear_map, cfg.encodings, cfg.latents, cfg.tile)


def _payload(cfg: Any, arch: Architecture) -> int | None:
    """The bytes that a tile may cost, or None with no rate."""
    if cfg.bpp is not None:
        payload = round(cfg.bpp * math.prod(cfg.tile) / 8)
    elif cfg.bytes:
        payload = cfg.bytes - overhead(cfg.tile)
    else:
        return None
    if not 2 <= payload <= arch.weights:
        problem = f"this network can carry 2 to {arch.weights} bytes a tile, not {payload}"
        raise InputError(f"{problem}: see --bpp and --hidden")
    return payload


def validate_combiner(file: PriorFile, tiles: Tensor, cfg: Any, preview: Path, world: World) -> dict[str, float]:
    """Fit and code the held-out tiles, and draw the first at `preview`. The scores are the posteriors' estimates."""
    prior = file.prior
    assert isinstance(prior, Prior)
    effort = Effort(fit_steps=cfg.val_steps, refine_steps=0, lr=cfg.lr)

    def measure(indices: range) -> tuple[Tensor, Tensor]:
        jobs = [job for index in indices for job in jobs_of(prior, tiles[index].numpy(), prior.payload)]
        fitting = Fitting(prior, jobs, effort, world.device, world.autocast)
        fitting.fit()
        estimates = torch.stack([-10 * fitting.errors.log10(), fitting.q.kl().sum(1) / math.log(256)], dim=1).cpu()
        decoded = [decoder.decode(prior, prior.tile, prior.payload, row[None]) for row in fitting.code()]
        return estimates, torch.from_numpy(in_grey_levels(np.stack(decoded)))

    batches = world.map(measure, len(tiles), cfg.micro_batch or len(tiles))
    estimates, decoded = map(torch.cat, zip(*batches, strict=True))
    if world.is_main:
        _write_preview(preview, tiles[:SHOWN], decoded[:SHOWN])
    psnr, kl_bytes = estimates.double().mean(0).tolist()
    return {"val_psnr_estimate": psnr, "val_kl_bytes": kl_bytes}


# ----------------------------------------------------------------------------------------------------------------------
# The photo codec


@dataclass(frozen=True)
class PhotoSetup(Setup):
    """With the rate."""

    bpp: float  # bits per pixel, without a file's header

    def network(self) -> LatentNet | ContextNet:
        """The network that the flags ask for, to be trained."""
        cfg: Any = self.cfg
        if (cfg.tuned and not cfg.context) or (cfg.checkpoint and not cfg.tuned):
            raise InputError("--checkpoint needs --tuned, and that needs --context")
        if not cfg.tuned:
            build_network = self.parts.build_context_network if cfg.context else self.parts.build_latent_network
            return build_network(cfg.width, cfg.depth)
        net: Any = self.parts.build_tuned_network(cfg.width, cfg.depth)
        if cfg.checkpoint:
            start = load_prior(cfg.checkpoint, self.parts).prior
            if not isinstance(start, ContextPrior) or (start.width, start.depth) != (cfg.width, cfg.depth):
                raise InputError(f"--checkpoint {cfg.checkpoint} is no context prior of this --width and --depth")
            net.start_from(start.trainable())
        return net


def set_up_photo_codec(cfg: Config, world: World, parts: Parts) -> tuple[Config, PhotoSetup]:
    """Load the tiles, and work out the rate. The config comes back with no blanks."""
    _refuse_shard(cfg)
    flags: Any = with_stored_runs(cfg, world)
    flags = replace(flags, tile=checked_tile(flags.tile, flags.data_dir, flags.builtin_data))
    bpp = _rate_of(flags)
    whole_images = flags.bytes is not None
    choice = Choice.of(flags.to_dict())
    tiles = load_tiles(flags.data_dir, flags.tile, flags.tiles, flags.val_images, whole_images, choice, flags.context)
    flags = flags.resolved(len(tiles.train), world.size)
    world.print(f"{tiles}\nrates around {bpp:.3g} bpp")

    linear = LinearModel((PATCH, PATCH)).fit(tiles.train)
    return flags, PhotoSetup(tiles, linear, tiles.metadata | {"bpp": bpp}, flags, parts, bpp)


def _rate_of(cfg: Any) -> float:
    """The bits per pixel that the flags ask for, without a file's header."""
    if cfg.tile[0] % PATCH or cfg.tile[1] % PATCH or max(cfg.tile) > REGION:
        raise InputError(f"this codec needs a --tile that is a multiple of {PATCH}, up to {REGION}")
    bpp = 8 * (cfg.bytes - overhead(cfg.tile)) / math.prod(cfg.tile) if cfg.bytes else cfg.bpp
    if bpp is None or not 0.03 <= bpp <= 8:
        raise InputError("this codec needs a rate from 0.03 to 8 bits per pixel: see --bpp and --bytes")
    return bpp


def write_coded_preview(prior: LatentPrior | ContextPrior, tiles: Tensor, path: Path, world: World) -> None:
    """Draw the first tiles above what a hasty encoding at the prior's own rate makes of them."""
    if world.is_main:
        decoded = np.stack([_coded(prior, tile.numpy(), world) for tile in tiles[:SHOWN]])
        _write_preview(path, tiles[:SHOWN], torch.from_numpy(decoded))


def _coded(prior: LatentPrior | ContextPrior, tile: np.ndarray, world: World) -> np.ndarray:
    size = tile.shape[1:]
    payload = prior.payloads(size)[1]
    if isinstance(prior, ContextPrior):
        coder = context.Encoder(prior, context.Search(fit_steps=0, beam=16), world.device, world.autocast)
        return decode_planes(prior, Stream(size, coder.encode(tile, payload)))
    encoder = Encoder(prior, Search(side_steps=0, fit_steps=0, beam=16), world.device, world.autocast)
    return decode_planes(prior, Stream(size, encoder.encode(tile, payload).payload))
