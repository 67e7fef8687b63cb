"""A label map to new views. `render` and the Python API both come through here."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.errors import InputError, warn
from common.seeding import generator
from common.world import World
from data.gvs.classes import IGNORED
from data.gvs.maps import nearest
from data.gvs.poses import MOST_FRAMES, load_path
from data.gvs.scenes import photo_at
from data.images import Photo, as_rgb
from models.gvs.model import Frame
from pipelines.gvs.checkpoint import Model


class Views(NamedTuple):
    """What N cameras see, on the CPU and at the size that the model was trained at."""

    photos: Tensor | None  # (N, 3, H, W) in [0, 1]; None from a model that has only had stage 1
    labels: Tensor  # uint8 (N, H, W)
    inverse_depth: Tensor  # (N, H, W), per metre
    seen: Tensor  # (N, H, W): 1 where the map's camera saw the point


class Pipeline:
    """A trained model on a device. `pipelines.gvs.load` makes one."""

    def __init__(self, model: Model, world: World) -> None:
        self.model = model
        self.world = world
        self.classes = model.classes.names  # a label is an index into these

    def render(
        self,
        labels: np.ndarray | Tensor,
        style: Photo | None = None,
        *,
        seed: int = 0,
        path: str | Tensor = "circle",
        amplitude: float | None = None,
        frames: int | None = None,
    ) -> Views:
        """See a map of class numbers (H, W) from each camera of a path, in the style of a photo or else of `seed`.

        `path` is lateral, circle, forward, a pose file, or the poses [R | t] themselves: (N, 3, 4).
        """
        labels = labels.cpu().numpy() if isinstance(labels, Tensor) else np.asarray(labels)
        if labels.ndim != 2 or labels.size == 0 or labels.dtype.kind not in "iu":
            raise InputError(f"labels must be whole numbers of shape (H, W), not {labels.dtype} of {labels.shape}")
        if ((labels < 0) | ((labels >= len(self.classes)) & (labels != IGNORED))).any():
            raise InputError(f"labels must lie in 0..{len(self.classes) - 1}, or be {IGNORED} for no label")
        if frames is not None and frames < 1:
            raise InputError(f"frames must be at least 1, not {frames}")
        poses = path.cpu().float() if isinstance(path, Tensor) else load_path(path, amplitude, frames)
        if poses.shape[1:] != (3, 4) or not 0 < len(poses) <= MOST_FRAMES:
            raise InputError(f"a path is 1 to {MOST_FRAMES:,} poses (N, 3, 4), not {tuple(poses.shape)}")

        z = self.random_style(seed) if style is None else self.style_of(style)
        views = list(self.frames(labels.astype(np.uint8), z, self.possible_poses(poses)))
        photos = [view.photo for view in views if view.photo is not None]
        return Views(
            photos=torch.stack(photos) if photos else None,
            labels=torch.stack([view.chances.argmax(0) for view in views]).byte(),
            inverse_depth=torch.stack([view.inverse_depth for view in views]),
            seen=torch.stack([view.seen for view in views]),
        )

    def style_of(self, photo: Photo) -> Tensor:
        """A photo's style: (z_dim,)."""
        pixels = photo_at(as_rgb(photo), self.model.net.arch.size)
        with self.world.autocast():
            mean, _ = self.model.net.style_of(pixels[None])[0]
        return mean

    def random_style(self, seed: int) -> Tensor:
        """A style near that of some training photo: (z_dim,)."""
        return self.model.net.random_style(generator("style", seed))

    def possible_poses(self, poses: Tensor) -> Tensor:
        """The poses that this model can render. It says so if they are fewer, or further than it has learned."""
        if self.model.net.arch.flat:
            self.world.print("this model learned from single views, so it paints a map but cannot move the camera")
            return torch.eye(3, 4)[None]
        furthest = float(poses[:, :, 3].norm(dim=1).max())
        reach = self.model.reach
        if furthest > reach > 0 and self.world.is_main:
            warn(f"the path goes {furthest:.2f} m away, and training went only {reach:.2f} m: expect smears")
        return poses

    def frames(self, labels: np.ndarray, z: Tensor, poses: Tensor) -> Iterator[Frame]:
        """One frame at a time, from a uint8 map of any size and a style."""
        net = self.model.net
        small = torch.from_numpy(nearest(labels, net.arch.size))
        camera = torch.tensor(self.model.camera)
        return net.frames(small, z if self.model.paints else None, camera, poses, self.world.autocast)
