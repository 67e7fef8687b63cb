"""Looking for copies: each sample's nearest training image, by the distance between their pixels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from common.world import World
from data.image_sets.dataset import ImageSet
from models.ddpm.scores import nearest

PAIRS = 40  # on the sheet


@dataclass(frozen=True)
class Closest:
    """The samples that lie closest to a training image, the closest first."""

    samples: Tensor  # uint8 (N, C, H, W)
    originals: Tensor  # each one's training image, mirrored if the match is
    distances: Tensor  # (N,), RMS in grey levels


def nearest_in(seen: ImageSet, images: Tensor, world: World) -> tuple[Tensor, Tensor]:
    """For each image, the distance to its nearest in `seen`, and that one's index. The ranks share the work."""
    chunk = max(2**24 // images[0].numel(), 1)  # bounds the memory at any image size

    def search(indices: range) -> tuple[Tensor, Tensor]:
        return nearest(images[list(indices)].to(world.device), seen.chunks(min(chunk, 4096)))

    distances, indices = zip(*world.map(search, len(images), chunk), strict=True)
    return torch.cat(distances), torch.cat(indices)


def closest_pairs(seen: ImageSet, samples: Tensor, world: World) -> Closest:
    """Mirror images count too, because training flips its images."""
    count = len(samples)
    distances, neighbours = nearest_in(seen, torch.cat([samples, samples.flip(-1)]), world)
    best, is_mirrored = distances.view(2, count).min(0)

    shown = best.argsort(stable=True)[:PAIRS]
    originals = seen[neighbours.view(2, count)[is_mirrored[shown], shown]]
    originals = torch.where(is_mirrored[shown].view(-1, 1, 1, 1).bool(), originals.flip(-1), originals)
    return Closest(samples[shown], originals, best[shown])
