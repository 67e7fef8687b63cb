"""What a painted map and a photo with depth have in common: both can be seen from a path of cameras."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data.gvs.classes import Classes
from data.gvs.poses import checked_poses, load_path, path_through_photo
from models.gvs.model import Frame
from models.gvs.paths import DEFAULTS
from pipelines.gvs.options import RenderConfig

Camera = tuple[float, ...]  # fx / W, fy / H, cx / W and cy / H


class Scene(NamedTuple):
    """One input, ready to be seen."""

    frames: Callable[[Tensor], Iterator[Frame]]  # from poses [R | t] (N, 3, 4)
    planes: Callable[[], tuple[Tensor, Tensor]]  # uint8 RGBA (D, 4, H, W) from near to far, and their inverse depths
    camera: Camera
    baseline: float  # metres between the two cameras that its disparity is written for
    nearest: float | None  # metres to its nearest things; None if it is flat
    classes: Classes | None  # None for a photo
    sets_amplitude: bool = False  # whether a named path is scaled to `nearest`, since its depths may be in any range


class Views(NamedTuple):
    """What N cameras see, on the CPU."""

    photos: Tensor | None  # (N, 3, H, W) in [0, 1]; None from a model that has only had stage 1
    labels: Tensor | None  # uint8 (N, H, W); None for a moved photo
    inverse_depth: Tensor  # (N, H, W), per metre
    seen: Tensor  # (N, H, W): 1 where the input's camera saw the point


def camera_of(size: tuple[int, ...], fov: float) -> Camera:
    """Square pixels, for a picture of these rows and columns that spans `fov` degrees from left to right."""
    fx = round(0.5 / math.tan(math.radians(fov) / 2), 12)
    return fx, fx * size[1] / size[0], 0.5, 0.5


def poses_for(scene: Scene, path: str | Path | Tensor | np.ndarray, cfg: RenderConfig) -> Tensor:
    """The poses [R | t] (N, 3, 4) of a named path, a pose file, or the poses themselves."""
    if not isinstance(path, str | Path):
        return checked_poses(path)
    if scene.classes is None and path in DEFAULTS:
        nearest = scene.nearest if scene.sets_amplitude else None
        return path_through_photo(str(path), cfg.amplitude, cfg.frames, scene.camera, nearest)
    return load_path(str(path), cfg.amplitude, cfg.frames, cfg.columns)


def views_of(scene: Scene, poses: Tensor) -> Views:
    """All frames at once."""
    photos, labels, inverse_depths, seen = [], [], [], []
    for frame in scene.frames(poses):
        if frame.photo is not None:
            photos.append(frame.photo)
        if frame.chances is not None:
            labels.append(frame.chances.max(0).indices.byte())
        inverse_depths.append(frame.inverse_depth)
        seen.append(frame.seen)
    return Views(
        photos=torch.stack(photos) if photos else None,
        labels=torch.stack(labels) if labels else None,
        inverse_depth=torch.stack(inverse_depths),
        seen=torch.stack(seen),
    )
