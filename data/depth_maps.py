"""Depth and disparity maps, as nearness: 1 / depth, in any unit."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import ImageOps

from common.errors import InputError
from common.filling import from_nearest
from common.runtime.files import must_exist
from data.array_files import read_array
from data.images import MAX_PIXELS, opened
from data.inputs import list_files

Kind = Literal["depth", "disparity"]
SUFFIXES = (".png", ".pfm", ".npy", ".tif", ".tiff", ".pgm", ".jpg", ".jpeg")


def find_partners(path: Path, files: Sequence[Path], flag: str = "--depth") -> list[Path]:
    """Each file's partner, such as a photo's map: `path` itself, or in that folder the one with the file's name."""
    must_exist(path, flag)
    if path.is_file():
        if len(files) > 1:
            raise InputError(f"{flag} is one file for {len(files)} inputs: give a folder of files, named like them")
        return [path]
    by_stem: dict[str, list[Path]] = {}
    own = {file.resolve() for file in files}
    for partner in list_files(path):
        if partner.suffix.lower() in SUFFIXES and partner.resolve() not in own:
            by_stem.setdefault(_frame_name(partner), []).append(partner)
    for file in files:
        found = by_stem.get(_frame_name(file), [])
        if len(found) != 1:
            raise InputError(f"{flag} {path} has {len(found)} files named {file.stem}, and {file} needs one")
    return [by_stem[_frame_name(file)][0] for file in files]


def _frame_name(path: Path) -> str:
    """Its stem, without the ending by which Cityscapes or CamVid tell a frame's files apart."""
    return re.sub(r"_(gtFine_\w+|leftImg8bit|disparity|L)$", "", path.stem)


def kind_by_name(path: Path) -> Kind | None:
    """A file cannot say which it is, but data sets name their disparities."""
    return "disparity" if "disp" in f"{path.absolute().parent.name}/{path.name}".lower() else None


def read_map(path: Path) -> np.ndarray:
    """The numbers of a grey picture, a PFM or an .npy file."""
    if path.suffix.lower() == ".npy":
        return read_array(path)
    with opened(path, ("PNG", "PPM", "TIFF", "JPEG"), MAX_PIXELS, "a PNG, PFM, TIFF or .npy file") as stored:
        image = ImageOps.exif_transpose(stored)
        return np.asarray(image if image.mode.startswith(("I", "F")) else image.convert("RGB"))


def nearness_of(values: np.ndarray, kind: Kind | None, name: Path | str) -> np.ndarray:
    """float32 (H, W). A pixel whose value is unknown takes that of the nearest known one.

    With no `kind` it must be depth in some unit of length.
    """
    values = np.squeeze(values)
    if values.ndim == 3 and values.shape[2] == 3:
        if np.ptp(values, axis=2).any():
            raise InputError(f"{name} is in false colours: give the depths themselves, as a grey picture or an array")
        values = values[..., 0]
    if values.ndim != 2 or values.dtype.kind not in "uif":
        raise InputError(f"{name} holds {values.dtype} of shape {values.shape}, not a number for each pixel")

    top = _top_of(values)
    stretched = is_stretched(values)
    values = values.astype(np.float32)
    known = np.isfinite(values) & (values > 0)
    if not known.any():
        raise InputError(f"{name} has no {kind or 'depth'} above 0")
    if kind is None and (stretched or _reaches_zero(values[known])):
        raise InputError(
            f"{name} looks like a relative map, as networks give: pass --depth-kind disparity if larger is nearer"
            " (MiDaS, Depth Anything), or --depth-kind depth if larger is farther"
        )
    if kind == "depth" and stretched:
        # Its 0 is the nearest point and not the camera, so 1 / depth would squash nearly all into one plane.
        return top - from_nearest(values, values >= 0)

    # Stereo matchers write 0 where they fail. A network's disparities go smoothly down to 0, which is the sky.
    if kind == "disparity" and values[known].min() < 0.02 * values[known].max():
        known |= values == 0
    if kind == "disparity":
        return from_nearest(values, known)
    return 1 / from_nearest(values, known | (values == np.inf))  # as renderers write the sky


def is_stretched(values: np.ndarray) -> bool:
    """Whether a map was scaled to fill its type's range, as depth networks' scripts save theirs."""
    top = _top_of(values)
    return bool((values == 0).any() and values.max() == top and ((values > top / 2) & (values < top)).any())


def _top_of(values: np.ndarray) -> int:
    return np.iinfo(values.dtype).max if values.dtype.kind == "u" else 1


def check_proportions(depth: tuple[int, ...], photo: tuple[int, ...], name: object) -> None:
    """Both are (width, height). A map may have another resolution than its photo, but must show the same view."""
    if abs(depth[0] * photo[1] / (depth[1] * photo[0]) - 1) > 0.03:
        sizes = "{} x {} pixels, and its photo {} x {}".format(*depth, *photo)
        raise InputError(f"{name} is {sizes}: they must show the same view")


def _reaches_zero(depths: np.ndarray) -> bool:
    """Whether more than a few wrong pixels are 50 times nearer than the scene's middle. No camera sees that."""
    below_the_sky = depths[depths < depths.max()]
    return below_the_sky.size > 100 and np.percentile(below_the_sky, 0.5) < 0.02 * np.median(below_the_sky)
