"""What the networks share: a feature for each point, a distance from one feature, and a flag from two."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from models.gifs.extraction import Field, Flags

Autocast = Callable[[], AbstractContextManager[Any]]


class Prediction(NamedTuple):
    """A network's answers for B shapes, with G groups of n points each."""

    flags: Tensor  # (B, G, pairs), as `PairNet.flag` gives them
    distances: Tensor  # (B, G, n)


class PairNet(nn.Module):
    """A training sample is a group of n points with all their pairs. Points and distances are in the unit frame."""

    arch: Any  # the sizes that it was built with
    pairs: Tensor
    reach: float  # `Extraction.reach` that suits this network's distances
    at_a_time: int  # points that it is best asked about at a time on a CPU

    def __init__(self, group: int) -> None:
        super().__init__()
        self.register_buffer("pairs", torch.tensor(list(combinations(range(group), 2))).T, persistent=False)

    def features(self, context: Tensor, points: Tensor) -> Tensor:
        """(B, P, F) for points (B, P, 3). `context` is what the network knows of each shape's cloud."""
        raise NotImplementedError

    def features_near(self, cloud: np.ndarray) -> Callable[[np.ndarray], Tensor]:
        """Take in one cloud, and return the map from points (P, 3) to their features (P, F)."""
        raise NotImplementedError

    def distance(self, features: Tensor) -> Tensor:
        """(..., F) to (...), float32. It may have a sign, which the extractor ignores."""
        raise NotImplementedError

    def flag(self, one: Tensor, other: Tensor, offset: Tensor) -> Tensor:
        """For the features of two points and the vector from the first to the second: (...), float32, symmetric."""
        raise NotImplementedError

    def chance(self, flags: Tensor) -> Tensor:
        """The chance that the surface lies between a pair, from its `flag`."""
        return flags.sigmoid()

    def forward(self, context: Tensor, points: Tensor) -> Prediction:
        """points: (B, G, n, 3)."""
        features = self.features(context, points.flatten(1, 2)).unflatten(1, points.shape[1:3])
        one, other = self._ends(features)
        p, q = self._ends(points)
        return Prediction(self.flag(one, other, q - p), self.distance(features))

    def _ends(self, values: Tensor) -> list[Tensor]:
        """The values (B, G, n, *) at the first and at the second point of every pair."""
        if values.shape[2] == 2:
            return list(values.split(1, dim=2))
        return [values.index_select(2, end) for end in self.pairs]

    def field(self, cloud: np.ndarray, autocast: Autocast = nullcontext) -> Field:
        """The network's view of the surface that this cloud came from, for the extractor."""
        reader = CloudReader(self, cloud, autocast)

        def at(points: np.ndarray) -> tuple[np.ndarray, Flags]:
            features = reader.features(points)
            return reader.distances(features), partial(reader.flags, features, points)

        return at


class CloudReader:
    """Asks a network about one cloud, in batches that suit its device. It is a `Reader` (tiles.py)."""

    @torch.no_grad()
    def __init__(self, net: PairNet, cloud: np.ndarray, autocast: Autocast = nullcontext) -> None:
        self.net = net
        self.autocast = autocast
        self.device = net.pairs.device
        self.size = net.at_a_time if self.device.type == "cpu" else 2**16  # a CPU is fastest within its cache
        with autocast():
            self.features_of = net.features_near(cloud)

    @torch.no_grad()
    def features(self, points: np.ndarray) -> Tensor:
        """(P, 3) to (P, F)."""
        with self.autocast():
            starts = range(0, len(points), self.size)
            return torch.cat([self.features_of(points[start : start + self.size]) for start in starts])

    @torch.no_grad()
    def distances(self, features: Tensor) -> np.ndarray:
        """(P,): to the surface."""
        with self.autocast():
            return torch.cat([self.net.distance(part).abs() for part in features.split(self.size)]).cpu().numpy()

    @torch.no_grad()
    def flags(self, features: Tensor, points: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The chance that the surface lies between each two points, which are given by their indices."""
        # In float64, since the nodes of a large scene differ only in their last digits.
        offsets = torch.from_numpy(points[second] - points[first]).float().to(self.device)
        ends = torch.from_numpy(np.stack([first, second])).to(self.device)
        size = max(self.size, 4096)  # a pair is less work than a point
        answers = []
        for (i, j), offset in zip(ends.split(size, dim=1), offsets.split(size), strict=True):
            with self.autocast():
                answers.append(self.net.flag(features.index_select(0, i), features.index_select(0, j), offset))
        return self.net.chance(torch.cat(answers)).cpu().numpy()
