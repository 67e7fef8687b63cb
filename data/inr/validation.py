"""What training shows of held-out tiles. The figures are the posteriors' estimates; the preview is really coded."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common.world import World
from data.images import write_image
from data.inr.crops import Crops
from data.pictures import grid
from models.inr import decoder
from models.inr.encoder import Effort, Fitting, jobs_of
from models.inr.prior import Prior
from models.latent import decoder as latent_decoder
from models.latent.encoder import Encoder, Search
from models.latent.prior import LatentPrior

SHOWN = 8


def validate_combiner(
    prior: Prior, tiles: np.ndarray, effort: Effort, at_once: int | None, preview: Path, world: World
) -> dict[str, float]:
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
    return dict(zip(("val_psnr_estimate", "val_kl_bytes"), estimates.double().mean(0).tolist(), strict=True))


def validate_latent(prior: LatentPrior, crops: Crops, preview: Path, world: World) -> dict[str, float]:
    encoder, size = Encoder(prior, Search(0, 0, 16), world.device, world.autocast), crops.tiles.shape[2:]

    def measure(indices: range) -> Tensor:
        x, gains, noise = (part.to(world.device) for part in crops.unvaried(indices))
        with world.autocast():
            decoded, nats = encoder.net(x, noise)
        error, nats = (decoded - x).square().mean((1, 2, 3)), nats / math.prod(size)
        psnr = -10 * (error * gains**2).clamp(min=1e-10).log10()
        return torch.stack([1.5 * error + nats, psnr, nats / math.log(2)], dim=1).cpu()

    estimates = torch.cat(world.map(measure, len(crops.tiles), 16))
    if world.is_main:
        codes = (encoder.encode(tile.numpy(), prior.payloads(size)[1]).payload for tile in crops.tiles[:SHOWN])
        decoded = np.stack([latent_decoder.decode(prior, size, code) for code in codes])
        _write_preview(preview, crops.tiles[:SHOWN], torch.from_numpy(decoded))
    return dict(zip(("val_loss", "val_psnr_estimate", "val_kl_bpp"), estimates.double().mean(0).tolist(), strict=True))


def _write_preview(path: Path, tiles: Tensor, decoded: Tensor) -> None:
    write_image(path, grid(torch.cat([tiles, decoded]), columns=len(tiles)))
