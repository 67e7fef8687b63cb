"""Scoring a source of images against real ones, beside two baselines: a fitted Gaussian, and other real images."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.errors import InputError
from common.journal import Once, every_time
from common.seeding import shuffled
from common.world import World
from data.image_sets import ImageData, ImageSet
from models.ddpm.scores import Statistics, fit_gaussian, frechet_distance, kernel_distance, nearest, statistics
from pipelines.ddpm.features import FeatureNet, cached_features, fitting_subset, pooled_statistics, read_statistics

NOVELTY_IMAGES = 1000  # of each source, whose nearest training image is looked up
SHOWN = 32  # of each source, in the report
CONVENTIONS = {
    "frechet": "Frechet distance between Gaussians fitted to the features; it is FID only with inception features",
    "kid": "unbiased MMD^2 with the kernel (x.y/d + 1)^3, mean of 100 subsets of up to 1000",
    "rarest_class": "share of the images that the classifier puts in the class that gets fewest",
    "confidence": "the classifier's mean top probability",
    "novelty": "median pixel distance to the nearest training image, over the same for held-out images; 0 is copying",
    "model": "the samples, rounded to uint8",
    "gaussian": "samples of a full-covariance Gaussian fitted to the training images' pixels, clipped and rounded",
    "real": "real images that are not in the reference set: about the best that this many samples can score",
}


@dataclass(frozen=True)
class Scored:
    """The result for one source of images: the model, or a baseline."""

    scores: dict[str, float]
    items: dict[str, list[Any]]  # for each of the first images
    images: Tensor  # the first few
    neighbours: Tensor  # their nearest training images
    statistics: Statistics


class Scorer:
    """Compares with `real`'s training or held-out split. `seen` is what the model was trained on. Use on all ranks."""

    def __init__(
        self,
        net: FeatureNet,
        real: ImageData,
        seen: ImageSet,
        against: str,
        stats: Path | None,
        cache: Path,
        batch: int,
        world: World,
    ) -> None:
        self.net = net
        self.real = real
        self.seen = seen
        self.batch = batch
        self.world = world
        reference = real.train if against == "train" else real.held_out
        self.others = real.held_out if against == "train" else real.train  # the "real" baseline

        self.dimensions = net(real.train[[0]]).shape[1]
        self.has_kid = stats is None  # it needs the real images' features, which a file of statistics lacks
        self.features: Tensor | None = None  # only on rank 0
        if stats is not None:
            self.statistics = read_statistics(stats, self.dimensions)
            self.description = f"the statistics in {stats}"
        else:
            if len(reference) < 2:
                raise InputError(f"{real.name} has {len(reference)} {against} images, too few: see --against")
            features = cached_features(net, reference, cache, batch, world)
            self.features = features
            self.statistics = world.from_main(lambda: statistics(features))  # type: ignore[arg-type]
            self.description = f"{len(reference):,} {against} images of {real.name}"

        # How far an image that was not trained on lies from the nearest one that was.
        self.typical_distance = 0.0
        unseen = real.held_out.subset(NOVELTY_IMAGES)
        if len(unseen):
            distances, _ = self._nearest(unseen[range(len(unseen))])
            self.typical_distance = float(distances.median())

    def baselines(self, count: int) -> dict[str, Scored]:
        """With as many images as the model gets, because a Frechet distance shrinks with the count."""
        training_images = fitting_subset(self.seen)
        draw_gaussian = fit_gaussian(training_images[range(len(training_images))])
        scored = {"gaussian": self.score(draw_gaussian, count)}
        others = self.others.subset(count)
        if len(others) > 1:
            order = shuffled(len(others), "baseline")  # not sorted by class
            scored["real"] = self.score(lambda indices: others[order[list(indices)]], len(others))
        return scored

    def score(
        self, draw: Callable[[range], Tensor], count: int, label: str | None = None, once: Once = every_time
    ) -> Scored:
        """Score the uint8 images that `draw` gives for the indices below `count`. `once` is a journal's."""
        world = self.world

        def measure(indices: range) -> tuple[Tensor, Tensor]:
            images = draw(indices)
            kept = max(NOVELTY_IMAGES - indices.start, 0)
            return self.net(images), images[:kept].clone()

        # FID's 50,000 features take 400 MB, so they stay on their rank. Only KID needs them together, on rank 0.
        batches = world.map_share(once(measure), count, self.batch, label)
        own_features = torch.cat([torch.empty(0, self.dimensions), *(features for features, _ in batches)])
        images = torch.cat(world.concat([images for _, images in batches]))
        own = pooled_statistics(own_features, count, world)
        all_features = world.concat_on_main([own_features]) if self.has_kid else []

        distances, neighbours = self._nearest(images)
        scores = {"count": count} | world.from_main(lambda: self._distances(own, all_features))
        items = {"nearest_training_image": self.seen.rows[neighbours.numpy()].tolist(), "distance": distances.tolist()}
        if self.net.classify is not None:
            logits = torch.cat(world.concat([self.net.classify(own_features).detach()]))
            confidence, predicted = logits.softmax(1).max(1)
            scores["rarest_class"] = int(predicted.bincount(minlength=len(self.real.classes)).min()) / count
            scores["confidence"] = float(confidence.mean())
            items["class"] = [self.real.classes[label] for label in predicted[: len(images)]]
        if self.typical_distance:
            scores["novelty"] = float(distances.median()) / self.typical_distance
        return Scored(scores, items, images[:SHOWN], self.seen[neighbours[:SHOWN]], own)

    def summary(self, scored: dict[str, Scored]) -> dict[str, Any]:
        """For eval.json."""
        return {
            "features": self.net.name,
            "classifier_accuracy": self._accuracy(),
            "count": scored["model"].scores["count"],
            "reference": self.description,
            "scores": {source: part.scores for source, part in scored.items()},
            "conventions": CONVENTIONS,
            "items": scored["model"].items,
        }

    def _accuracy(self) -> float | None:
        """Of the classifier on held-out images: how far its classes can be believed."""
        images = self.real.held_out.subset(2000)
        if self.net.classify is None or not images.has_labels or not len(images):
            return None
        features = torch.cat([self.net(chunk) for chunk in images.chunks(self.batch)])
        predicted = self.net.classify(features).argmax(1)
        return float((predicted == images.labels(range(len(images)))).float().mean())

    def _distances(self, own: Statistics, features: list[Tensor]) -> dict[str, float]:
        scores = {"frechet": frechet_distance(own, self.statistics)}
        if self.features is not None:
            scores["kid"] = kernel_distance(torch.cat(features), self.features)
        return scores

    def _nearest(self, images: Tensor) -> tuple[Tensor, Tensor]:
        chunk = max(2**24 // images[0].numel(), 1)  # bounds the memory at any image size

        def search(indices: range) -> tuple[Tensor, Tensor]:
            return nearest(images[list(indices)].to(self.world.device), self.seen.chunks(min(chunk, 4096)))

        return _concatenated(self.world.map(search, len(images), chunk))


def _concatenated(pairs: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Pairs of tensors, one for each batch, as one pair."""
    firsts, seconds = zip(*pairs, strict=True)
    return torch.cat(firsts), torch.cat(seconds)
