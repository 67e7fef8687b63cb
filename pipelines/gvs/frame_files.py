"""The files of one fly-through."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import warn
from common.outputs import Outputs, leftovers, written_from
from common.runtime.files import write_json
from data.gvs.maps import nearest, write_map
from data.gvs.plane_files import planes_glb
from data.images import write_image
from data.images.grids import can_write_mp4, write_gif, write_mp4
from models.gvs.model import Frame
from pipelines.gvs.scenes import Scene
from pipelines.gvs.scoring import coloured, shaded

GIF_HEIGHT = 256
FRAME_RATE = 12
KINDS = ("color", "labels", "disparity", "valid")  # the files of a frame
MP4 = "animation.mp4"
GLB = "scene.glb"


def names_to_write(frames: int, has_photos: bool, glb: bool) -> list[str]:
    """In each input's folder."""
    names = [f"{kind}_{index:04d}.png" for kind in KINDS for index in range(frames)]
    names += ["animation.gif", "cameras.json"]
    names += [MP4] if has_photos and _has_video(frames) else []
    return names + ([GLB] if glb else [])


def files_to_replace(folder: Path, names: list[str], source: Path) -> list[Path]:
    """Those `names`, and the rest of an earlier fly-through."""
    files = [folder / name for name in names]
    frames = {file for kind in KINDS for file in folder.glob(f"{kind}_[0-9][0-9][0-9][0-9].png")}
    extras = written_from((source,), {folder / MP4, folder / GLB}.difference(files))
    return files + leftovers(frames.difference(files)) + extras


def _has_video(frames: int) -> bool:
    return frames > 1 and can_write_mp4()


def write_frames(folder: Path, scene: Scene, poses: Tensor, size: tuple[int, ...], outputs: Outputs) -> None:
    """Write the frames at `size`, a GIF with photo, labels and disparity side by side, and an MP4."""
    _, columns = size
    panels = []
    photos = []
    clipped = False
    for index, frame in enumerate(scene.frames(poses)):
        paths = {kind: folder / f"{kind}_{index:04d}.png" for kind in KINDS}
        labels = None
        if frame.chances is not None:
            labels = _likeliest(frame.chances, size).numpy()
            write_map(paths["labels"], labels, scene.classes, outputs.open)
        if frame.photo is not None:
            write_image(paths["color"], _resized(frame.photo, size, "bicubic"), outputs.open)
            photos.append(paths["color"])
        if scene.nearest is not None:
            inverse_depth = _resized(frame.inverse_depth[None], size)[0].numpy()
            steps = 256 * columns * scene.camera[0] * scene.baseline * inverse_depth  # 256ths of a pixel
            clipped |= bool(steps.max() > 65_535)
            write_map(paths["disparity"], np.rint(steps).clip(0, 65_535).astype(np.uint16), open_file=outputs.open)
            write_image(paths["valid"], _resized(frame.seen[None], size), outputs.open)
        panels.append(_gif_frame(frame, labels, size, scene))
    if clipped:
        warn(f"{folder}: disparities above 256 pixels do not fit 16 bits and are clipped; a smaller --size keeps them")
    write_gif(folder / "animation.gif", torch.stack(panels), outputs.open, len(panels) / FRAME_RATE, is_loop=True)
    if _has_video(len(photos)):
        write_mp4(folder / MP4, photos, FRAME_RATE, outputs.open)


def write_cameras(
    path: Path, scene: Scene, poses: Tensor, size: tuple[int, ...], weights: Mapping[str, object], outputs: Outputs
) -> None:
    """The frames' intrinsics in pixels and their poses, with the `weights` that made them."""
    rows, columns = size
    fx, fy, cx, cy = scene.camera
    cameras = {
        "version": 1,
        **weights,
        "fx": fx * columns,
        "fy": fy * rows,
        "cx": cx * columns,
        "cy": cy * rows,
        "baseline": scene.baseline,
        "poses": poses.tolist(),
    }
    write_json(path, cameras, outputs.open)


def write_planes(path: Path, scene: Scene, outputs: Outputs) -> None:
    """The scene's planes as a GLB file."""
    planes, inverse_depths = scene.planes()
    depths = 1 / inverse_depths.clamp(min=1e-4 * float(inverse_depths.max()) + 1e-9)  # a disparity of 0 is the sky's
    with outputs.open(path) as file:
        file.write(planes_glb(planes.permute(0, 2, 3, 1).numpy(), depths.tolist(), scene.camera))


def _gif_frame(frame: Frame, labels: np.ndarray | None, size: tuple[int, ...], scene: Scene) -> Tensor:
    width = round(GIF_HEIGHT * size[1] / size[0])
    small = (GIF_HEIGHT, min(max(width, 1), 4 * GIF_HEIGHT))
    pictures = []
    if frame.photo is not None:
        pictures.append(_resized(frame.photo, small, "bicubic"))
    if labels is not None and scene.classes is not None:
        pictures.append(coloured(torch.from_numpy(nearest(labels, small)), scene.classes))
    if scene.nearest is not None:
        pictures.append(shaded(_resized(frame.inverse_depth[None], small)[0], scene.nearest))
    return (255 * torch.cat(pictures, dim=2).clamp(0, 1)).round().byte()


def _resized(picture: Tensor, size: tuple[int, ...], mode: str = "bilinear") -> Tensor:
    if picture.shape[1:] == tuple(size):
        return picture
    return F.interpolate(picture[None], size, mode=mode, antialias=size[1] < picture.shape[2])[0]


def _likeliest(chances: Tensor, size: tuple[int, ...]) -> Tensor:
    """The argmax after resizing. A class at a time, so that a large map needs little memory."""
    best = torch.zeros(size)
    labels = torch.zeros(size, dtype=torch.uint8)
    for index, chance in enumerate(chances.contiguous()):
        chance = _resized(chance[None], size)[0]
        labels.masked_fill_(chance > best, index)
        best = best.maximum(chance)
    return labels
