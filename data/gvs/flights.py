"""The files of `render`: finding label maps and their photos, and writing the frames of a fly-through."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import warn
from common.files import write_json
from data.gvs import maps
from data.gvs.evaluation import coloured, shaded
from data.gvs.layouts import LABEL_WORD
from data.gvs.model_files import Model
from data.gvs.scenes import Reader
from data.images import write_image
from data.inputs import list_files
from data.pictures import write_gif
from models.gvs.model import Frame

GIF_HEIGHT, FRAME_RATE = 256, 12
KINDS = ("color", "labels", "disparity", "valid")


def list_maps(folder: Path) -> list[Path]:
    """If some names say that they are labels, only those."""
    files = [path for path in list_files(folder) if path.suffix.lower() in maps.SUFFIXES]
    return [path for path in files if re.search(LABEL_WORD, str(path.relative_to(folder)).lower())] or files


def own_photo(path: Path) -> Path | None:
    """Where CARLA and the original's samples keep it."""
    if path.name.endswith("semantics.png"):
        photo = path.with_name(path.name.removesuffix("semantics.png") + "color.png")
    elif path.absolute().parent.name == "semantic_segmentation":
        photo = path.absolute().parent.with_name("rgb") / path.name
    else:
        return None
    return photo if photo.is_file() else None


def _resized(picture: Tensor, size: tuple[int, ...], mode: str = "bilinear") -> Tensor:
    return F.interpolate(picture[None], size, mode=mode, antialias=size[1] < picture.shape[2])[0]


def _likeliest(chances: Tensor, size: tuple[int, ...]) -> Tensor:
    """A class at a time, so that a large map needs little memory."""
    best, labels = torch.zeros(size), torch.zeros(size, dtype=torch.uint8)
    for index, chance in enumerate(chances):
        chance = _resized(chance[None], size)[0]
        labels[chance > best], best = index, best.maximum(chance)
    return labels


def write_flight(folder: Path, frames: Iterable[Frame], poses: Tensor, size: tuple[int, ...], model: Model) -> None:
    """Frames of `size`. The GIF shows photo, labels and disparity side by side."""
    arch, panels, clipped = model.net.arch, [], False
    small = GIF_HEIGHT, min(max(round(GIF_HEIGHT * size[1] / size[0]), 1), 2 * GIF_HEIGHT)
    for outdated in (path for kind in KINDS for path in folder.glob(f"{kind}_[0-9][0-9][0-9][0-9].png")):
        outdated.unlink()
    for index, (photo, chances, inverse_depth, seen) in enumerate(frames):
        paths = {kind: folder / f"{kind}_{index:04d}.png" for kind in KINDS}
        row = [coloured(_likeliest(chances, small), Reader(model.classes, arch.size))]
        maps.write_map(paths["labels"], _likeliest(chances, size).numpy(), model.classes)
        if photo is not None:
            write_image(paths["color"], _resized(photo, size, "bicubic"))
            row.insert(0, _resized(photo, small, "bicubic"))
        if not arch.flat:
            steps = 256 * size[1] * model.camera[0] * model.baseline * _resized(inverse_depth[None], size)[0].numpy()
            clipped |= bool(steps.max() > 65_535)
            maps.write_map(paths["disparity"], np.rint(steps).clip(0, 65_535).astype(np.uint16))
            write_image(paths["valid"], _resized(seen[None], size))
            row.append(_resized(shaded(inverse_depth, arch.near_plane), small))
        panels.append((255 * torch.cat(row, dim=2).clamp(0, 1)).round().byte())
    if clipped:
        warn(f"{folder}: disparities above 256 pixels do not fit 16 bits and are clipped; a smaller --size keeps them")
    write_gif(folder / "animation.gif", torch.stack(panels), len(panels) / FRAME_RATE, rest=False)
    fx, fy, cx, cy = (part * side for part, side in zip(model.camera, 2 * size[::-1], strict=True))
    rig = {"fx": fx, "fy": fy, "cx": cx, "cy": cy, "baseline": model.baseline}
    write_json(folder / "cameras.json", {"version": 1, "weights": model.origin, **rig, "poses": poses.tolist()})
