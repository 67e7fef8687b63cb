"""Depth and disparity maps, as nearness: 1 / depth, in any unit."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import ImageOps
from scipy.ndimage import distance_transform_edt

from common.errors import InputError
from common.runtime.files import must_exist
from data.array_files import read_array
from data.images import MAX_PIXELS, opened
from data.inputs import list_files

Kind = Literal["depth", "disparity"]
SUFFIXES = (".png", ".pfm", ".npy", ".tif", ".tiff", ".pgm", ".jpg", ".jpeg")


def find_depth_maps(path: Path, photos: Sequence[Path]) -> list[Path]:
    """Each photo's map: `path` itself, or in that folder the one with the photo's name."""
    must_exist(path, "--depth")
    if path.is_file():
        if len(photos) > 1:
            raise InputError(f"--depth is one file for {len(photos)} photos: give a folder of maps, named like them")
        return [path]
    by_stem: dict[str, list[Path]] = {}
    own = {photo.resolve() for photo in photos}
    for file in list_files(path):
        if file.suffix.lower() in SUFFIXES and file.resolve() not in own:
            by_stem.setdefault(file.stem, []).append(file)
    for photo in photos:
        found = by_stem.get(photo.stem, [])
        if len(found) != 1:
            raise InputError(f"--depth {path} has {len(found)} maps named {photo.stem}, and {photo} needs one")
    return [by_stem[photo.stem][0] for photo in photos]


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

    top = np.iinfo(values.dtype).max if values.dtype.kind == "u" else 1
    values = values.astype(np.float32)
    known = np.isfinite(values) & (values > 0)
    if not known.any():
        raise InputError(f"{name} has no {kind or 'depth'} above 0")
    is_stretched = (values == 0).any() and values.max() == top and ((values > top / 2) & (values < top)).any()
    if kind is None and (is_stretched or _reaches_zero(values[known])):
        raise InputError(
            f"{name} looks like a relative map, as networks give: pass --depth-kind disparity if larger is nearer"
            " (MiDaS, Depth Anything), or --depth-kind depth if larger is farther"
        )
    if kind == "depth" and is_stretched:
        # Its 0 is the nearest point and not the camera, so 1 / depth would squash nearly all into one plane.
        return top - _filled(values, values >= 0)

    # Stereo matchers write 0 where they fail. A network's disparities go smoothly down to 0, which is the sky.
    if kind == "disparity" and values[known].min() < 0.02 * values[known].max():
        known |= values == 0
    if kind == "disparity":
        return _filled(values, known)
    return 1 / _filled(values, known | (values == np.inf))  # as renderers write the sky


def _reaches_zero(depths: np.ndarray) -> bool:
    """Whether more than a few wrong pixels are 50 times nearer than the scene's middle. No camera sees that."""
    below_the_sky = depths[depths < depths.max()]
    return below_the_sky.size > 100 and np.percentile(below_the_sky, 0.5) < 0.02 * np.median(below_the_sky)


def _filled(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    rows, columns = distance_transform_edt(~known, return_distances=False, return_indices=True)
    return values[rows, columns]
