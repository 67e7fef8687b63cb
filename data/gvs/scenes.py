"""A scene is one moment seen by a rig of parallel cameras. This reads its views at the networks' size."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Generator, Tensor

from data.gvs.classes import IGNORED, Classes
from data.gvs.maps import nearest, read_inverse_depth, read_labels
from data.gvs.resized_cache import ResizedCache
from data.images import open_rgb

KEPT_PIXELS = 2**25  # of decoded files: all of a small data set, where decoding would be a fifth of a step


class Shot(NamedTuple):
    """One camera's files, as strings, because a large set has a million."""

    photo: str
    labels: str | None
    depth: str | None = None
    position: tuple[float, float, float] = (0.0, 0.0, 0.0)  # metres: right, down and forward

    @property
    def files(self) -> list[str]:
        """Those that it has."""
        return [name for name in (self.photo, self.labels, self.depth) if name]


class Scene(NamedTuple):
    """One moment, seen by each camera of a rig."""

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
        """The pair that is scored: camera 0 to camera 1, or a single view to itself."""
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
    """A photo file at this size: uint8 (3, H, W)."""
    return photo_at(open_rgb(Path(path), least_side=2 * max(size)), size)


def photo_at(image: Image.Image, size: tuple[int, int]) -> Tensor:
    """An RGB image at this size: uint8 (3, H, W)."""
    picture = image.resize(size[::-1], Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)


@dataclass(frozen=True)
class Reader:
    """Reads scenes as `Sample`s of one `size`. It keeps the first files in memory, and all in its `cache`, if any."""

    classes: Classes
    size: tuple[int, int]
    _kept: dict[str, np.ndarray] = field(default_factory=dict, compare=False, repr=False)
    cache: ResizedCache | None = field(default=None, compare=False, repr=False)

    def sample(self, scene: Scene, pair: tuple[int, int], depth: bool = True, photos: bool = True) -> Sample:
        """The views numbered `pair`, as source and target. Without `depth` or `photos`, those are left empty."""
        source = scene.shots[pair[0]]
        target = scene.shots[pair[1]]
        t = np.subtract(source.position, target.position)
        scale = scene.camera[0] * scene.baseline
        labels = self.labels(source)

        rho = np.full(self.size, np.nan, np.float32)
        if source.depth and (depth or not target.labels):
            rho = self.inverse_depth(source, scene)
            if "sky" in self.classes.names:  # where stereo matching finds nothing, or nonsense
                rho[labels == self.classes.names.index("sky")] = 0

        if target.labels:
            target_labels = self.labels(target)
        else:  # Cityscapes labels only its left view
            target_labels = warped_labels(labels, self.size[1] * scene.camera[0] * t[0] * rho)

        return Sample(
            labels=torch.from_numpy(labels),
            target_labels=torch.from_numpy(target_labels),
            camera=_float_tensor(scene.camera),
            t=_float_tensor(t),
            disparity_scale=_float_tensor(scale),
            inverse_depth=_float_tensor(rho if depth else rho[:0]),
            photo=self.photo(source) if photos else torch.empty(0),
            target_photo=self.photo(target) if photos else torch.empty(0),
        )

    def labels(self, shot: Shot) -> np.ndarray:
        """A view's label map: uint8 (H, W)."""

        def decode(path: Path) -> np.ndarray:
            return nearest(read_labels(path, self.classes), self.size)

        return self._once(str(shot.labels), decode, self.classes)

    def photo(self, shot: Shot) -> Tensor:
        """A view's photo: uint8 (3, H, W)."""
        return torch.from_numpy(self._once(shot.photo, lambda path: read_photo(path, self.size).numpy(), "photo"))

    def inverse_depth(self, shot: Shot, scene: Scene) -> np.ndarray:
        """A view's inverse depth: float32 (H, W)."""
        scale = scene.camera[0] * scene.baseline

        def decode(path: Path) -> np.ndarray:
            return nearest(read_inverse_depth(path, scene.encoding, scale), self.size)

        return self._once(str(shot.depth), decode, (scene.encoding, scale))

    def _once(self, file: str, decode: Callable[[Path], np.ndarray], settings: object) -> np.ndarray:
        """`decode(file)`. Besides the file and the size, it depends only on `settings`."""
        if file in self._kept:
            return self._kept[file].copy()
        values = self.cache.read(Path(file), decode, (self.size, settings)) if self.cache else decode(Path(file))
        values = np.ascontiguousarray(values)  # one layout wherever it came from, since rounding depends on it
        if len(self._kept) < KEPT_PIXELS / math.prod(self.size):
            self._kept[file] = values.copy()
        return values


def _float_tensor(values: ArrayLike) -> Tensor:
    return torch.tensor(np.array(values, np.float32))


def warped_labels(labels: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Each pixel moved along its row. The nearer one, which moves further, wins; where none lands is IGNORED."""
    landing = np.rint(np.arange(labels.shape[1]) + shifts)
    lands = (landing >= 0) & (landing < labels.shape[1])
    # The shift above the label in one number, so that a maximum picks the winner's label.
    ranks = (256 * np.abs(shifts[lands])).astype(np.int64) << 8 | labels[lands]
    winners = np.full(labels.shape, -1, np.int64)
    np.maximum.at(winners, (lands.nonzero()[0], landing[lands].astype(int)), ranks)
    return np.where(winners < 0, IGNORED, winners & 255).astype(np.uint8)


def stacked(samples: list[Sample]) -> Sample:
    """Several samples as a batch."""
    return Sample(*map(torch.stack, zip(*samples, strict=True)))
