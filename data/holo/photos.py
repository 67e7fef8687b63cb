"""Finding a run's photos, and fitting a photo to the region that shows it."""

import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from common.errors import InputError
from common.runtime.files import must_exist
from common.runtime.reading import settings
from common.seeding import shuffled
from data.holo.data_file import read_data_file
from data.image_sets.cache import Cached, load_cached
from data.image_sets.file_names import depth_of_splits
from data.image_sets.sources import Source, split_named
from data.images import MAX_PIXELS, ImageFile, list_images, open_rgb
from data.made_up.builtin import scikit_image_files
from data.remembered import cache_folder
from models.holo.optics import centred
from models.holo.scores import to_amplitude

BUILTIN = {  # inside scikit-image's wheel
    "train": [
        "rocket.jpg",
        "motorcycle_left.png",
        "ihc.png",
        "hubble_deep_field.jpg",
        "retina.jpg",
        "brick.png",
        "grass.png",
        "gravel.png",
        "coins.png",
        "moon.png",
    ],
    "val": ["astronaut.png", "camera.png", "chelsea.png", "coffee.png"],
}


@dataclass(frozen=True)
class Fit:
    """How any photo becomes rows x columns x channels, in 8 bits."""

    size: tuple[int, ...]
    mode: str = "cover"  # resize and crop; contain: resize and add black; crop: keep the pixels, if there are enough
    channels: str = "rgb"

    @property
    def shape(self) -> tuple[int, ...]:
        """(rows, columns, channels) of every result."""
        return (*self.size, len(self.channels))

    def __call__(self, image: Image.Image) -> np.ndarray:
        pixels = np.asarray(self.placed(image))
        return pixels[..., ["rgb".index(channel) for channel in self.channels]]

    def placed(self, image: Image.Image, resampling: Image.Resampling = Image.Resampling.LANCZOS) -> Image.Image:
        """An image of any mode, at this size."""
        rows, columns = self.size
        if self.mode == "contain":
            shrink = min(columns / image.width, rows / image.height)
            image = image.resize([max(round(side * shrink), 1) for side in image.size], resampling)
        elif self.mode == "cover" or image.width < columns or image.height < rows:
            image = ImageOps.fit(image, (columns, rows), resampling)
        left = int((image.width - columns) / 2)
        top = int((image.height - rows) / 2)
        return image.crop((left, top, left + columns, top + rows))  # black beyond the edges

    def read(self, path: ImageFile) -> np.ndarray:
        """An image file, fitted: uint8 (rows, columns, channels)."""
        return self(open_rgb(path))

    def pixels(self, path: Path) -> Tensor:
        """The same as a tensor: uint8 (channels, rows, columns)."""
        return torch.from_numpy(self.read(path)).permute(2, 0, 1)


def amplitude_of(pixels: Tensor) -> Tensor:
    """uint8 sRGB to the target amplitude, on the pixels' device."""
    return _amplitudes(pixels.device)[pixels.int()]


@cache
def _amplitudes(device: torch.device) -> Tensor:
    return to_amplitude(torch.arange(256, dtype=torch.float64) / 255).float().to(device)


def find_photos(path: Path | None) -> dict[str, list[Path]]:
    """The files of "train" and, where the data has such splits, "val" and "test". None means the built-in photos."""
    if path is None:
        return {split: scikit_image_files(names) for split, names in BUILTIN.items()}
    must_exist(path, "--data-dir")
    if path.is_file():
        return read_data_file(path) if path.suffix.lower() in (".yaml", ".yml") else {"train": [path]}
    files = list_images(path)
    depth = depth_of_splits([file.relative_to(path).parts[:-1] for file in files]) or 0
    root = path.joinpath(*files[0].relative_to(path).parts[:depth]) if files else path
    folders = {}
    for entry in root.glob("*/"):
        split_name = split_named(entry.name)
        if split_name:
            folders[split_name] = entry
    if "train" not in folders:
        folders = {"train": path}
    elif "test" in folders and settings.data_version == 1:  # it validated on the test photos, or else ignored them
        folders.setdefault("val", folders.pop("test"))
    splits = {split: [file for file in files if file.is_relative_to(folder)] for split, folder in folders.items()}
    for split, files in splits.items():
        if not files:
            raise InputError(f"no images found in {folders[split]}: give a folder of photos, or a data YAML")
    return splits


def split_photos(path: Path | None, val_images: int) -> dict[str, list[Path]]:
    """As `find_photos`, always with at most `val_images` to validate on. Every seed has the same, to compare runs."""
    splits = find_photos(path)
    if settings.data_version > 1:  # a data YAML may list a photo twice
        trained_on = {file.resolve() for file in splits["train"]}
        for split in splits.keys() - {"train"}:
            splits[split] = [file for file in splits[split] if file.resolve() not in trained_on]
    train = splits["train"]
    if splits.get("val"):
        return splits | {"val": _some(splits["val"], val_images)}
    if len(train) == 1:
        return splits | {"val": train if settings.data_version == 1 else []}
    a_fifth = max(len(train) // 5, 1)
    val = _some(train, min(val_images, a_fifth))
    held_out = set(val)
    return splits | {"train": [file for file in train if file not in held_out], "val": val}


def _some(files: list[Path], count: int) -> list[Path]:
    return [files[index] for index in sorted(shuffled(len(files), "hold-out")[:count])]


@dataclass(frozen=True)
class Photos:
    """A run's photos, decoded. Each photo at each zoom is one training item."""

    name: str
    train: list[Cached]  # for each zoom: (photos, rows, columns, channels)
    val: Cached
    picture: tuple[int, ...]
    roi: tuple[int, ...]
    has_validation: bool  # if not, `val` is the one training photo, for previews

    def __len__(self) -> int:
        return len(self.train) * len(self.train[0].pixels)

    def __str__(self) -> str:
        zooms = f" at {len(self.train)} sizes" if len(self.train) > 1 else ""
        held_out = f"{len(self.val.pixels):,} held out" if self.has_validation else "none held out, so no best.pt"
        return f"{self.name}: {len(self.train[0].pixels):,} to train on{zooms}, and {held_out}"

    @property
    def metadata(self) -> dict[str, str]:
        """What tells this data from any other, wherever it lies."""
        return {
            "the checksum of the training photos": self.train[0].checksum,
            "the checksum of the held-out photos": self.val.checksum,
        }

    def crop(self, item: int, *places: float) -> Tensor:
        """uint8 (*picture), at the top, left and channel that three numbers in [0, 1) choose."""
        index, zoom = divmod(item, len(self.train))
        photo = self.train[zoom].pixels[index]
        u_top, u_left, u_channel = places
        rows, columns = self.picture
        top = int(u_top * (photo.shape[0] - rows + 1))
        left = int(u_left * (photo.shape[1] - columns + 1))
        channel = int(u_channel * photo.shape[2])
        return torch.from_numpy(np.array(photo[top : top + rows, left : left + columns, channel]))

    def held_out(self, index: int) -> Tensor:
        """A validation photo, with black round it if it is smaller than the ROI: uint8 (1, *roi)."""
        return centred(torch.from_numpy(np.array(self.val.pixels[index, None, ..., 0])), self.roi)


def load_photos(cfg: Any, channel: str, roi: tuple[int, ...]) -> Photos:
    """Decode a run's photos, as the data settings in `cfg` say. Only the channel in use is cached."""
    if not cfg.zooms:
        raise InputError("--zooms needs at least one number")
    wanted = cfg.pair("picture") or roi
    picture = (min(wanted[0], roi[0]), min(wanted[1], roi[1]))
    splits = split_photos(cfg.data_dir, cfg.val_images)
    train, val = splits["train"], splits["val"]
    folder = cache_folder(cfg.cache_dir)
    in_memory = None if cfg.cache is None else cfg.cache == "ram"

    def cached(files: list[Path], zoom: float, channels: str) -> Cached:
        fit = Fit(tuple(round(side * zoom) for side in picture), cfg.fit, channels)
        if math.prod(fit.size) > MAX_PIXELS:
            raise InputError(f"--zooms {zoom:g} is over the limit of {MAX_PIXELS:,} pixels a photo")
        return load_cached("photos", Source(files), fit, folder, cfg.skip_unreadable, in_memory)

    zooms = [cached(train, zoom, "rgb" if cfg.any_channel else channel) for zoom in cfg.zooms]
    name = str(cfg.data_dir or "scikit-image's photos")
    return Photos(name, zooms, cached(val or train, 1, channel), picture, roi, has_validation=bool(val))
