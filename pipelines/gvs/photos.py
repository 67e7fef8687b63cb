"""A photo and its depth to new views. `render --depth` and the Python API both come through here."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from data.depth_maps import Kind, check_proportions, kind_by_name, read_map
from data.gvs.layouts import CARLA_BASELINE
from data.gvs.photo_depth import inverse_depth_of
from data.images import Photo, as_rgb
from models.gvs.photo_layers import cut_into_slabs, slabs_as_planes, views_of_slabs
from pipelines.gvs.options import RenderConfig
from pipelines.gvs.scenes import Camera, Scene, Views, camera_of, poses_for, views_of
from pipelines.isolation import isolated

PHOTO_FOV = 60  # degrees: about a phone's
MOST_PHOTO_PIXELS = 2**21  # unless a size is given. 1080p fits.


@isolated
def render_photo(
    photo: Photo,
    depth: np.ndarray | Tensor | str | Path,
    *,
    depth_kind: Kind | None = None,
    depth_scale: float | None = None,
    baseline: float = CARLA_BASELINE,
    fov: float | None = None,
    path: str | Path | Tensor | np.ndarray = "circle",
    amplitude: float | None = None,
    frames: int | None = None,
    size: tuple[int, int] | None = None,
) -> Views:
    """See a photo from each camera of a path. `depth` is a file or (H, W); the rest are as the flags of `render`."""
    cfg = RenderConfig(
        depth=Path("depth"),  # the flags' checks want one
        depth_kind=depth_kind,
        depth_scale=depth_scale,
        baseline=baseline,
        fov=fov,
        amplitude=amplitude,
        frames=frames,
        size=size or (),
    )
    picture = as_rgb(photo)
    camera = photo_camera(picture.size, cfg)
    scene = photo_scene(picture, read_depth(depth, picture.size, cfg), camera, cfg.baseline, cfg.size)
    return views_of(scene, poses_for(scene, path, cfg))


def photo_camera(sides: tuple[int, int], cfg: RenderConfig) -> Camera:
    """Of a photo of this width and height."""
    return camera_of(sides[::-1], cfg.fov or PHOTO_FOV)


def read_depth(depth: np.ndarray | Tensor | str | Path, sides: tuple[int, int], cfg: RenderConfig) -> Tensor:
    """The inverse depth (h, w) per metre, for a photo of this width and height."""
    kind = cfg.depth_kind
    name: Path | str = "the depth map"
    if isinstance(depth, str | Path):
        name = Path(depth).expanduser()
        kind = kind or kind_by_name(name)
        depth = read_map(name)
    elif isinstance(depth, Tensor):
        depth = (depth.float() if depth.is_floating_point() else depth).numpy(force=True)

    disparity_scale = photo_camera(sides, cfg)[0] * cfg.baseline
    inverse_depth = inverse_depth_of(np.asarray(depth), kind, cfg.depth_scale, disparity_scale, name)
    check_proportions(inverse_depth.shape[::-1], sides, name)
    return torch.from_numpy(inverse_depth)


def photo_size(picture: Image.Image, size: tuple[int, ...]) -> tuple[int, ...]:
    """The frames' rows and columns: `size`, or else the photo's own, scaled down to MOST_PHOTO_PIXELS."""
    shrink = min(math.sqrt(MOST_PHOTO_PIXELS / (picture.width * picture.height)), 1)
    return size or (max(int(picture.height * shrink), 1), max(int(picture.width * shrink), 1))


def photo_scene(
    picture: Image.Image, inverse_depth: Tensor, camera: Camera, baseline: float, size: tuple[int, ...]
) -> Scene:
    """An RGB picture with its inverse depth, which may have another resolution."""
    size = photo_size(picture, size)
    pixels = torch.from_numpy(np.array(picture.resize((size[1], size[0]), Image.Resampling.LANCZOS)))
    # Blending turns each edge into a ramp, which the slabs make a step again. That is smoother than repeating pixels.
    mode = "bilinear" if inverse_depth.shape[1] < size[1] else "nearest-exact"
    inverse_depth = F.interpolate(inverse_depth[None, None].float(), size, mode=mode)[0, 0]

    slabs = cut_into_slabs(pixels.permute(2, 0, 1).contiguous() / 255, inverse_depth)
    nearest = 1 / max(float(np.percentile(inverse_depth, 98)), float(inverse_depth.max()) / 10, 1e-9)
    frames = partial(views_of_slabs, slabs, torch.tensor(camera), size=size)
    planes = partial(slabs_as_planes, slabs, size)
    return Scene(frames, planes, camera, baseline, nearest, classes=None, sets_amplitude=True)
