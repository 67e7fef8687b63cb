"""A Fréchet distance during training."""

from functools import partial
from typing import Any

import torch

from common.errors import InputError
from common.world import World
from data.image_sets.cache import cache_folder
from data.image_sets.dataset import ImageData
from models.ddpm.sampler import Sampler
from models.ddpm.unet import Architecture
from models.similarity import frechet_distance, statistics
from pipelines.ddpm.apply import draw_samples
from pipelines.ddpm.features import cached_features, load_feature_net, own_features, pooled_statistics

SEED = -1  # the same noise every time, and not the noise that `evaluate` then reports on


class FrechetWatch:
    """Scores --frechet-samples samples against the held-out images. With none it does nothing. Use on all ranks."""

    def __init__(self, cfg: Any, data: ImageData, world: World) -> None:
        self.count = cfg.frechet_samples
        self.batch = cfg.micro_batch or 64
        self.world = world
        self.metadata: dict[str, str] = {}  # a resumed run's scores must mean what its earlier ones did
        if not self.count or cfg.dry_run:
            return
        if len(data.held_out) < 2:
            raise InputError(f"--frechet-samples needs held-out images, and there are {len(data.held_out)}")

        with torch.random.fork_rng(devices=[]):
            self.net = load_feature_net(cfg.features, cfg.feature_weights, data, world)
        features = cached_features(self.net, data.held_out, cache_folder(cfg.cache_dir), self.batch, world)
        self.reference = world.from_main(lambda: statistics(features))  # type: ignore[arg-type]
        self.metadata = {"the network of the Frechet distance": self.net.name}

    def scores(self, sampler: Sampler, arch: Architecture) -> dict[str, float]:
        """For the log."""
        if not self.count:
            return {}
        draw = partial(draw_samples, sampler, arch, SEED, self.world)
        dimensions = len(self.reference[0])
        features = own_features(lambda indices: self.net(draw(indices)), self.count, dimensions, self.batch, self.world)
        drawn = pooled_statistics(features, self.count, self.world)
        return {"val_frechet": self.world.from_main(lambda: frechet_distance(drawn, self.reference))}
