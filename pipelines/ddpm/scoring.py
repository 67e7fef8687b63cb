"""Scoring a source of images against real ones, beside two baselines: a fitted Gaussian, and other real images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.errors import InputError
from common.journal import Once, every_time
from common.runtime.devices import full_fp32
from common.seeding import shuffled
from common.world import World
from data.image_sets.dataset import ImageData, ImageSet
from models.ddpm.scores import (
    NEIGHBOURS,
    fit_gaussian,
    inception_score,
    kernel_distance,
    radii,
    share_covered,
)
from models.similarity import Statistics, frechet_distance, statistics
from pipelines.ddpm.features import (
    FeatureNet,
    cached_features,
    fitting_subset,
    joined_on_main,
    own_features,
    pooled_statistics,
    read_statistics,
)
from pipelines.ddpm.memorisation import nearest_in

NOVELTY_IMAGES = 1000  # of each source, whose nearest training image is looked up
SHOWN = 32  # of each source, in the report
CONVENTIONS = {
    "frechet": "Frechet distance between Gaussians fitted to the features; it is FID only with inception features",
    "kid": "unbiased MMD^2 with the kernel (x.y/d + 1)^3, mean of 100 subsets of up to 1000",
    "precision": "share of the images within some real image's radius, which reaches its 3rd nearest real neighbour",
    "recall": "the same with the two sets swapped",
    "inception_score": "exp(mean KL(p(y|x) || p(y))) with the named network's classes, mean of 10 shuffled splits",
    "inception_score_std": "over those splits",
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
    neighbours: Tensor  # their nearest training images, if those were looked up
    statistics: Statistics
    first_images: Tensor | None = None  # all that `items` describes


class Scorer:
    """Compares with `real`'s training or held-out split. `seen` is what the model was trained on. Use on all ranks.

    A file of `stats` takes that split's place, with the `stats_images` that it may hold. Then `real` may be empty.
    Without `novelty`, no nearest training image is looked up.
    """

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
        stats_images: ImageSet | None = None,
        novelty: bool = True,
    ) -> None:
        self.net = net
        self.real = real
        self.seen = seen
        self.batch = batch
        self.world = world
        self.novelty = novelty and len(seen) > 0
        self.others = real.test if against == "train" else real.train  # the "real" baseline
        self.image_size = real.train.image_shape[1:]
        self.dimensions = net(torch.zeros(1, *real.train.image_shape, dtype=torch.uint8)).shape[1]

        reference = stats_images
        if stats is None:
            reference = real.train if against == "train" else real.test
            if len(reference) < 2:
                raise InputError(f"{real.name} has {len(reference)} {against} images, too few: see --against")
            split = "train" if against == "train" else real.test_name
            self.description = f"{len(reference):,} {split} images of {real.name}"
        else:
            self.statistics = read_statistics(stats, net, self.image_size, self.dimensions)
            self.description = f"the statistics in {stats.name}"
            if stats_images is not None:
                self.description += f", and its {len(stats_images):,} images"

        # KID, precision and recall need the real images' features, which stay on rank 0.
        self.features = None if reference is None else cached_features(net, reference, cache, batch, world)
        self._real_radii: Tensor | None = None
        if stats is None:
            self.statistics = world.from_main(lambda: statistics(self.features))  # type: ignore[arg-type]

        # How far an image that was not trained on lies from the nearest one that was.
        self.unseen_distances = torch.empty(0)
        self.typical_distance = 0.0
        unseen = real.test.subset(NOVELTY_IMAGES)
        if self.novelty and len(unseen):
            self.unseen_distances, _ = nearest_in(seen, unseen[range(len(unseen))], world)
            self.typical_distance = float(self.unseen_distances.median())

    def baselines(self, count: int) -> dict[str, Scored]:
        """With as many images as the model gets, because a Frechet distance shrinks with the count."""
        scored = {}
        if len(self.seen):
            training_images = fitting_subset(self.seen)
            scored["gaussian"] = self.score(fit_gaussian(training_images[range(len(training_images))]), count)
        others = self.others.subset(count)
        if len(others) > 1:
            order = shuffled(len(others), "baseline")  # not sorted by class
            scored["real"] = self.score(lambda indices: others[order[list(indices)]], len(others))
        return {source: replace(part, first_images=None) for source, part in scored.items()}

    def score(
        self, draw: Callable[[range], Tensor], count: int, label: str | None = None, once: Once = every_time
    ) -> Scored:
        """Score the uint8 images that `draw` gives for the indices below `count`. `once` is a journal's."""
        world = self.world
        first_batches = []

        @once
        def measure(indices: range) -> tuple[Tensor, Tensor]:
            images = draw(indices)
            kept = max(NOVELTY_IMAGES - indices.start, 0)
            return self.net(images), images[:kept].clone()

        def features_of(indices: range) -> Tensor:
            features, images = measure(indices)
            first_batches.append(images)
            return features

        features = own_features(features_of, count, self.dimensions, self.batch, world, label)
        images = torch.cat(world.concat(first_batches))
        own = pooled_statistics(features, count, world)
        features = joined_on_main(features, world)
        scores, classes = world.from_main(lambda: self._compare(own, features))

        items: dict[str, list[Any]] = {"class": classes} if classes else {}
        shown_neighbours = images[:0]
        if self.novelty:
            distances, neighbours = nearest_in(self.seen, images, world)
            items["nearest_training_image"] = self.seen.rows[neighbours.numpy()].tolist()
            items["distance"] = distances.tolist()
            shown_neighbours = self.seen[neighbours[:SHOWN]]
            if self.typical_distance:
                scores["novelty"] = float(distances.median()) / self.typical_distance
        return Scored(scores, items, images[:SHOWN].clone(), shown_neighbours, own, images)

    def summary(self, scored: dict[str, Scored]) -> dict[str, Any]:
        """For eval.json."""
        return {
            "features": self.net.name,
            "network": f"{self.net.description or self.net.name}, {self.dimensions} features",
            "as_in_papers": self.net.as_in_papers,
            "classifier_accuracy": self._accuracy(),
            "count": scored["model"].scores["count"],
            "reference": self.description,
            "scores": {source: part.scores for source, part in scored.items()},
            "conventions": CONVENTIONS,
            "items": scored["model"].items,
        }

    def _accuracy(self) -> float | None:
        """Of the classifier on held-out images: how far its classes can be believed."""
        images = self.real.test.subset(2000)
        if self.net.classify is None or not images.has_labels or not len(images):
            return None
        features = torch.cat([self.net(chunk) for chunk in images.chunks(self.batch)])
        predicted = self.net.classify(features).argmax(1)
        return float((predicted == images.labels(range(len(images)))).float().mean())

    @torch.no_grad()
    def _compare(self, own: Statistics, features: Tensor) -> tuple[dict[str, float], list[str]]:
        """On rank 0: the scores of these features (N, D), and the classes of the first images if they can be told."""
        scores = {"count": len(features), "frechet": frechet_distance(own, self.statistics)}
        if self.features is not None:
            scores["kid"] = kernel_distance(features, self.features)
            if min(len(features), len(self.features)) > NEIGHBOURS:
                scores |= self._precision_and_recall(features, self.features)

        to_logits = self.net.classify or self.net.imagenet_logits
        if to_logits is not None:
            scores["inception_score"], scores["inception_score_std"] = inception_score(to_logits(features))
        if self.net.classify is None:
            return scores, []
        confidence, predicted = self.net.classify(features).softmax(1).max(1)
        scores["rarest_class"] = int(predicted.bincount(minlength=len(self.real.classes)).min()) / len(features)
        scores["confidence"] = float(confidence.mean())
        return scores, [self.real.classes[label] for label in predicted[:NOVELTY_IMAGES]]

    def _precision_and_recall(self, drawn: Tensor, real: Tensor) -> dict[str, float]:
        drawn = drawn.to(self.world.device)
        real = real.to(self.world.device)
        with full_fp32(self.world.device):
            if self._real_radii is None:
                self._real_radii = radii(real)
            precision, recall = share_covered(drawn, radii(drawn), real, self._real_radii)
        return {"precision": precision, "recall": recall}
