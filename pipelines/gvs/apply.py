"""A label map to new views. `render` and the Python API both come through here."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import InputError, warn
from common.filling import from_nearest
from common.seeding import generator
from common.world import World
from data.depth_maps import check_proportions
from data.gvs.any_maps import legend_named, map_of_ids, read_any_map
from data.gvs.classes import IGNORED
from data.gvs.maps import nearest
from data.gvs.scenes import photo_at
from data.images import Photo, as_rgb
from models.gvs.authors import AuthorsGVS
from models.gvs.model import Frame
from models.gvs.renderer import source_inverse_depth
from pipelines.gvs.model import Model
from pipelines.gvs.options import RenderConfig
from pipelines.gvs.photos import photo_scene, photo_size
from pipelines.gvs.scenes import Camera, Scene, Views, camera_of, poses_for, views_of
from pipelines.isolation import isolated

MOST_PIXELS = 2**20  # that frames are computed at. Each takes about 2 kB with the paper's networks.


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
        seed: int | None = None,
        path: str | Path | Tensor | np.ndarray = "circle",
        amplitude: float | None = None,
        frames: int | None = None,
        size: tuple[int, int] | None = None,
        classes: str | Path | None = None,
        fov: float | None = None,
        photo: Photo | None = None,
    ) -> Views:
        """See a map, a file or class numbers (H, W), from each camera of a path, in the style of a photo or of `seed`.

        `path` is lateral, circle, forward, a pose file, or the poses [R | t] themselves: (N, 3, 4). The views have the
        size that the model was trained at, or a larger `size` such as the map's, up to a megapixel. With the map's
        `photo`, that is moved instead, at its own size. `classes` and `fov` are as the flags.
        """
        cfg = RenderConfig(seed=seed or 0, amplitude=amplitude, frames=frames, size=size or (), fov=fov)
        if photo is not None and (style is not None or seed is not None):
            raise InputError("a photo keeps its own colours, so it takes no style or seed")
        labels, usual_fov = self._read(labels, classes)
        camera = self.camera_for(labels.shape, cfg.fov or usual_fov)

        if photo is not None:
            scene = self.photo_scene(labels, photo, camera, cfg.size)
            return views_of(scene, poses_for(scene, path, cfg))

        if style is not None:
            z = self.style_of(style)
        elif seed is not None:
            z = self.random_style(cfg.seed)
        else:
            z = self.model.net.daylight_style()
        scene = self.scene(labels, z, camera, cfg.size)
        return views_of(scene, self.possible_poses(poses_for(scene, path, cfg)))

    def _read(
        self, labels: np.ndarray | Tensor | str | Path, classes: str | Path | None
    ) -> tuple[np.ndarray, float | None]:
        """uint8 (H, W) in the model's classes, and the field of view of the set that they are from."""
        legend = legend_named(classes, self.model.classes)
        if isinstance(labels, str | Path):
            read = read_any_map(Path(labels).expanduser(), self.model.classes, legend)
            return read.labels, read.legend.fov

        labels = labels.cpu().numpy() if isinstance(labels, Tensor) else np.asarray(labels)
        if labels.ndim != 2 or labels.size == 0 or labels.dtype.kind not in "iu":
            raise InputError(f"labels must be whole numbers of shape (H, W), not {labels.dtype} of {labels.shape}")
        if legend:
            return map_of_ids(labels, legend, self.model.classes, "the map").labels, legend.fov
        if ((labels < 0) | ((labels >= len(self.classes)) & (labels != IGNORED))).any():
            raise InputError(f"labels must lie in 0..{len(self.classes) - 1}, or be {IGNORED} for no label")
        if (labels == IGNORED).all():
            raise InputError(f"labels are all {IGNORED}, so no pixel has a class")
        return from_nearest(labels.astype(np.uint8), labels != IGNORED), None  # as in a file

    def camera_for(self, size: tuple[int, ...], fov: float | None) -> Camera:
        """Square pixels for a map of this size, with the training data's field of view unless `fov` is given."""
        fx, fy, _, _ = self.model.camera
        has_training_proportions = math.isclose(size[1] / size[0], fy / fx, rel_tol=0.02)
        if fov is None and (has_training_proportions or isinstance(self.model.net, AuthorsGVS)):
            return self.model.camera
        return camera_of(size, fov or math.degrees(2 * math.atan(0.5 / fx)))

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
        self, labels: np.ndarray, z: Tensor, poses: Tensor, size: tuple[int, ...] = (), camera: Camera | None = None
    ) -> Iterator[Frame]:
        """One frame at a time, from a uint8 map of any size and a style. `size` is as in `render`."""
        small, detail = self._maps(labels, size)
        intrinsics = torch.tensor(camera or self.camera_for(labels.shape, None))
        style = z if self.model.paints else None
        return self.model.net.frames(small, style, intrinsics, poses, self.world.autocast, detail)

    def scene(self, labels: np.ndarray, z: Tensor, camera: Camera, size: tuple[int, ...] = ()) -> Scene:
        """A uint8 map of any size, painted in a style. `size` is as in `render`."""
        net = self.model.net

        def planes() -> tuple[Tensor, Tensor]:
            small, detail = self._maps(labels, size)
            rgba = net.planes(small, z, torch.tensor(camera), self.world.autocast, detail)
            return (255 * rgba).round().byte(), net.arch.inverse_depths(torch.device("cpu"))

        frames = partial(self.frames, labels, z, size=size, camera=camera)
        nearest_plane = None if net.arch.flat else net.arch.near_plane
        return Scene(frames, planes, camera, self.model.baseline, nearest_plane, self.model.classes)

    def require_depths(self) -> None:
        """Stop unless the model can move a photo."""
        if self.model.net.arch.flat:
            raise InputError(f"{self.model.origin} learned from single views, so it has no depths to move a photo by")

    def photo_scene(self, labels: np.ndarray, photo: Photo, camera: Camera, size: tuple[int, ...] = ()) -> Scene:
        """A map's own photo, at the depths that the uplifting network gives the map."""
        self.require_depths()
        net = self.model.net
        picture = as_rgb(photo)
        check_proportions(labels.shape[::-1], picture.size, "the label map")
        small, detail = self._maps(labels, photo_size(picture, size))
        mpi, _ = net.lift(small, None, torch.tensor(camera), self.world.autocast, detail)
        inverse_depth = source_inverse_depth(mpi, net.arch.inverse_depths(mpi.alpha.device))[0]
        scene = photo_scene(picture, inverse_depth.cpu(), camera, self.model.baseline, size)
        return scene._replace(nearest=net.arch.near_plane, sets_amplitude=False)

    def _maps(self, labels: np.ndarray, size: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
        """The map at the networks' size; and at the size to compute frames at, if that is larger."""
        own_size = self.model.net.arch.size
        if isinstance(self.model.net, AuthorsGVS):  # as their code, which takes each pixel's corner, not its centre
            return F.interpolate(torch.tensor(labels)[None, None], own_size, mode="nearest")[0, 0], None

        small = torch.from_numpy(nearest(labels, own_size))
        if not size or math.prod(size) <= math.prod(own_size):
            return small, None
        shrink = min(math.sqrt(MOST_PIXELS / math.prod(size)), 1)
        rows, columns = (max(int(side * shrink), 2) for side in size)
        return small, torch.from_numpy(nearest(labels, (rows, columns)))
