"""A scene is one moment seen by a rig of parallel cameras. This reads its views at the networks' size."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Generator, Tensor

from data.gvs.classes import IGNORED, Classes
from data.gvs.maps import nearest, read_inverse_depth, read_labels
from data.images import open_rgb

KEPT_PIXELS = 2**25  # of decoded files: all of a small data set, where decoding would be a fifth of a step


class Shot(NamedTuple):
    """One camera's files, as strings, because a large set has a million."""

    photo: str
    labels: str | None
    depth: str | None = None
    position: tuple[float, float, float] = (0.0, 0.0, 0.0)  # metres: right, down and forward


class Scene(NamedTuple):
    name: str
    shots: tuple[Shot, ...]  # the first has labels
    camera: tuple[float, ...] = (0.5, 0.5, 0.5, 0.5)  # fx / W, fy / H, cx / W, cy / H
    baseline: float = 0.54  # between neighbouring cameras, in metres
    weather: str = ""
    encoding: str = "carla"  # of its depth files

    def random_pair(self, rng: Generator) -> tuple[int, int]:
        """Source and target differ if they can, and the source has labels of its own."""
        shots = range(len(self.shots))
        pairs = [(a, b) for a in shots for b in shots if a != b and self.shots[a].labels] or [(0, 0)]
        return pairs[torch.randint(len(pairs), (1,), generator=rng).tolist()[0]]

    @property
    def fixed_pair(self) -> tuple[int, int]:
        return 0, min(len(self.shots) - 1, 1)


class Sample(NamedTuple):
    """A pair of views, or a batch of them. What a stage does not need is left empty."""

    labels: Tensor  # uint8 (H, W)
    target_labels: Tensor
    camera: Tensor  # (4,)
    t: Tensor  # (3,): X_target = X_source + t
    disparity_scale: Tensor  # fx b / W, so that disparity in pixels is this times the width and the inverse depth
    inverse_depth: Tensor  # (H, W) of the source; NaN where it is unknown
    photo: Tensor  # uint8 (3, H, W)
    target_photo: Tensor

    def mirrored(self) -> "Sample":
        """One pair, with left and right swapped."""
        camera = self.camera * torch.tensor([1, 1, -1, 1]) + torch.tensor([0, 0, 1, 0])
        flipped = Sample(*(part.flip(-1) if part.ndim > 1 else part for part in self))
        return flipped._replace(camera=camera, t=self.t * torch.tensor([-1, 1, 1]))


def read_photo(path: str | Path, size: tuple[int, int]) -> Tensor:
    picture = open_rgb(Path(path), 2 * max(size)).resize(size[::-1], Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)


@dataclass(frozen=True)
class Reader:
    classes: Classes
    size: tuple[int, int]
    _kept: dict[str, np.ndarray] = field(default_factory=dict, compare=False, repr=False)

    def sample(self, scene: Scene, pair: tuple[int, int], depth: bool = True, photos: bool = True) -> Sample:
        (source, target), scale = (scene.shots[index] for index in pair), scene.camera[0] * scene.baseline
        t = np.subtract(source.position, target.position)
        labels, rho = self.labels(source), np.full(self.size, np.nan, np.float32)
        if source.depth and (depth or not target.labels):
            rho = self._once(
                source.depth, lambda path: nearest(read_inverse_depth(path, scene.encoding, scale), self.size)
            )
            if "sky" in self.classes.names:  # where stereo matching finds nothing, or nonsense
                rho[labels == self.classes.names.index("sky")] = 0
        shifts = self.size[1] * scene.camera[0] * t[0] * rho
        target_labels = self.labels(target) if target.labels else warped_labels(labels, shifts)
        pictures = (self.photo(shot) if photos else torch.empty(0) for shot in (source, target))
        numbers = (torch.tensor(np.array(x, np.float32)) for x in (scene.camera, t, scale, rho[: None if depth else 0]))
        return Sample(torch.from_numpy(labels), torch.from_numpy(target_labels), *numbers, *pictures)

    def labels(self, shot: Shot) -> np.ndarray:
        return self._once(str(shot.labels), lambda path: nearest(read_labels(path, self.classes), self.size))

    def photo(self, shot: Shot) -> Tensor:
        return torch.from_numpy(self._once(shot.photo, lambda path: read_photo(path, self.size).numpy()))

    def _once(self, file: str, read: Callable[[Path], np.ndarray]) -> np.ndarray:
        if file not in self._kept and len(self._kept) < KEPT_PIXELS / math.prod(self.size):
            self._kept[file] = read(Path(file))
        return self._kept[file].copy() if file in self._kept else read(Path(file))


def warped_labels(labels: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Each pixel moved along its row. The nearer one, which moves further, wins; where none lands is IGNORED."""
    landing = np.rint(np.arange(labels.shape[1]) + shifts)
    lands = (landing >= 0) & (landing < labels.shape[1])
    ranks = (256 * np.abs(shifts[lands])).astype(np.int64) << 8 | labels[lands]
    winners = np.full(labels.shape, -1, np.int64)
    np.maximum.at(winners, (lands.nonzero()[0], landing[lands].astype(int)), ranks)
    return np.where(winners < 0, IGNORED, winners & 255).astype(np.uint8)


def stacked(samples: list[Sample]) -> Sample:
    return Sample(*map(torch.stack, zip(*samples, strict=True)))
