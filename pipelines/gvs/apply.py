"""A label map to new views. `render` and the Python API both come through here."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import InputError, warn
from common.seeding import generator
from common.world import World
from data.gvs.classes import IGNORED
from data.gvs.maps import nearest, read_labels, refuse_train_ids
from data.gvs.poses import checked_poses, load_path
from data.gvs.scenes import photo_at
from data.images import Photo, as_rgb
from models.gvs.authors import AuthorsGVS
from models.gvs.model import Frame
from pipelines.gvs.model import Model
from pipelines.gvs.options import RenderConfig
from pipelines.isolation import isolated

MOST_PIXELS = 2**20  # that frames are computed at. Each takes about 2 kB with the paper's networks.


class Views(NamedTuple):
    """What N cameras see, on the CPU."""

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

    @isolated
    def render(
        self,
        labels: np.ndarray | Tensor | str | Path,
        style: Photo | None = None,
        *,
        seed: int = 0,
        path: str | Path | Tensor | np.ndarray = "circle",
        amplitude: float | None = None,
        frames: int | None = None,
        size: tuple[int, int] | None = None,
    ) -> Views:
        """See a map, a file or class numbers (H, W), from each camera of a path, in the style of a photo or of `seed`.

        `path` is lateral, circle, forward, a pose file, or the poses [R | t] themselves: (N, 3, 4). The views have the
        size that the model was trained at, or a larger `size` such as the map's, up to a megapixel.
        """
        if isinstance(labels, str | Path):
            file = Path(labels).expanduser()
            labels = read_labels(file, self.model.classes)
            refuse_train_ids([file], self.model.classes)
        labels = labels.cpu().numpy() if isinstance(labels, Tensor) else np.asarray(labels)
        if labels.ndim != 2 or labels.size == 0 or labels.dtype.kind not in "iu":
            raise InputError(f"labels must be whole numbers of shape (H, W), not {labels.dtype} of {labels.shape}")
        if ((labels < 0) | ((labels >= len(self.classes)) & (labels != IGNORED))).any():
            raise InputError(f"labels must lie in 0..{len(self.classes) - 1}, or be {IGNORED} for no label")
        cfg = RenderConfig(seed=seed, amplitude=amplitude, frames=frames, size=size or ())  # refuses as the flags do
        poses = load_path(str(path), cfg.amplitude, cfg.frames) if isinstance(path, str | Path) else checked_poses(path)

        z = self.random_style(cfg.seed) if style is None else self.style_of(style)
        views = list(self.frames(labels.astype(np.uint8), z, self.possible_poses(poses), cfg.size or None))
        photos = [view.photo for view in views if view.photo is not None]
        return Views(
            photos=torch.stack(photos) if photos else None,
            labels=torch.stack([view.chances.argmax(0) for view in views]).byte(),
            inverse_depth=torch.stack([view.inverse_depth for view in views]),
            seen=torch.stack([view.seen for view in views]),
        )

    def style_of(self, photo: Photo) -> Tensor:
        """A photo's style: (z_dim,)."""
        size = self.model.net.arch.size
        if isinstance(self.model.net, AuthorsGVS):  # their code does not blur a photo before it shrinks it
            pixels = torch.from_numpy(np.array(as_rgb(photo))).permute(2, 0, 1)
            pixels = F.interpolate(pixels[None].float(), size, mode="bilinear")[0].round()
        else:
            pixels = photo_at(as_rgb(photo), size)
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

    def frames(
        self, labels: np.ndarray, z: Tensor, poses: Tensor, size: tuple[int, ...] | None = None
    ) -> Iterator[Frame]:
        """One frame at a time, from a uint8 map of any size and a style. `size` is as in `render`."""
        small, detail = self._maps(labels, size)
        camera = torch.tensor(self.model.camera)
        return self.model.net.frames(
            small, z if self.model.paints else None, camera, poses, self.world.autocast, detail
        )

    def planes(self, labels: np.ndarray, z: Tensor, size: tuple[int, ...] | None = None) -> Tensor:
        """The same scene as RGBA planes (D, 4, H, W), from near to far."""
        small, detail = self._maps(labels, size)
        return self.model.net.planes(small, z, torch.tensor(self.model.camera), self.world.autocast, detail)

    def _maps(self, labels: np.ndarray, size: tuple[int, ...] | None) -> tuple[Tensor, Tensor | None]:
        """The map at the networks' size; and at the size to compute frames at, if that is larger."""
        own_size = self.model.net.arch.size
        if isinstance(self.model.net, AuthorsGVS):  # as their code, which takes each pixel's corner, not its centre
            return F.interpolate(torch.tensor(labels)[None, None], own_size, mode="nearest")[0, 0], None

        small = torch.from_numpy(nearest(labels, own_size))
        if size is None or math.prod(size) <= math.prod(own_size):
            return small, None
        shrink = min(math.sqrt(MOST_PIXELS / math.prod(size)), 1)
        rows, columns = (max(int(side * shrink), 2) for side in size)
        return small, torch.from_numpy(nearest(labels, (rows, columns)))
