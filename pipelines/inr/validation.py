"""What training shows of held-out tiles. The figures are the posteriors' estimates; the preview is really coded."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common.world import World
from data.images import write_image
from data.images.grids import grid
from data.inr.bitstream import Stream
from models.codec.context import encoder as context
from models.codec.context.prior import ContextPrior
from models.codec.latent.encoder import Encoder, Search
from models.codec.latent.prior import LatentPrior
from models.inr import decoder
from models.inr.encoder import Effort, Fitting, jobs_of
from models.inr.prior import Prior
from pipelines.inr.crops import Crops
from pipelines.inr.folders import decode_stream

SHOWN = 8  # tiles in a preview
LossTerms = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # (x, decoded, nats) to (distortion, rate)


def validate_combiner(
    prior: Prior, tiles: np.ndarray, effort: Effort, at_once: int | None, preview: Path, world: World
) -> dict[str, float]:
    """Fit and code the held-out tiles, `at_once` at a time, and draw the first beside their decoded selves."""

    def measure(indices: range) -> tuple[Tensor, Tensor]:
        jobs = [job for index in indices for job in jobs_of(prior, tiles[index], prior.payload)]
        fitting = Fitting(prior, jobs, effort, world.device, world.autocast)
        fitting.fit()
        estimates = torch.stack([-10 * fitting.errors.log10(), fitting.q.kl().sum(1) / math.log(256)], dim=1).cpu()
        decoded = [decoder.decode(prior, prior.tile, prior.payload, row[None]) for row in fitting.code()]
        return estimates, torch.from_numpy(np.stack(decoded))

    estimates, decoded = map(torch.cat, zip(*world.map(measure, len(tiles), at_once or len(tiles)), strict=True))
    if world.is_main:
        _write_preview(preview, torch.from_numpy(tiles[:SHOWN]), decoded[:SHOWN])
    psnr, kl_bytes = estimates.double().mean(0).tolist()
    return {"val_psnr_estimate": psnr, "val_kl_bytes": kl_bytes}


def validate_latent(
    prior: LatentPrior | ContextPrior, crops: Crops, loss_terms: LossTerms, preview: Path, world: World
) -> dict[str, float]:
    """The loss on the held-out tiles. The first are also coded, and drawn beside their decoded selves."""
    net = prior.network(world.device)

    def measure(indices: range) -> Tensor:
        x, gains, noise = (part.to(world.device) for part in crops.unvaried(indices))
        with world.autocast():
            decoded, nats = net(x, noise)
        error = (decoded - x).square().mean((1, 2, 3))
        distortion, rate = loss_terms(x, decoded, nats)
        psnr = -10 * (error * gains**2).clamp(min=1e-10).log10()
        return torch.stack([distortion + rate, psnr, rate / math.log(2)], dim=1).cpu()

    estimates = torch.cat(world.map(measure, len(crops.tiles), 16))
    if world.is_main:
        decoded = np.stack([_coded(prior, tile.numpy(), world) for tile in crops.tiles[:SHOWN]])
        _write_preview(preview, crops.tiles[:SHOWN], torch.from_numpy(decoded))
    loss, psnr, kl_bpp = estimates.double().mean(0).tolist()
    return {"val_loss": loss, "val_psnr_estimate": psnr, "val_kl_bpp": kl_bpp}


def _coded(prior: LatentPrior | ContextPrior, tile: np.ndarray, world: World) -> np.ndarray:
    """The tile after a hasty encoding at the prior's own rate."""
    size = tile.shape[1:]
    payload = prior.payloads(size)[1]
    if isinstance(prior, ContextPrior):
        coder = context.Encoder(prior, context.Search(fit_steps=0, beam=16), world.device, world.autocast)
        return decode_stream(prior, Stream(size, coder.encode(tile, payload)))
    encoder = Encoder(prior, Search(side_steps=0, fit_steps=0, beam=16), world.device, world.autocast)
    return decode_stream(prior, Stream(size, encoder.encode(tile, payload).payload))


def _write_preview(path: Path, tiles: Tensor, decoded: Tensor) -> None:
    write_image(path, grid(torch.cat([tiles, decoded]), columns=len(tiles)))
