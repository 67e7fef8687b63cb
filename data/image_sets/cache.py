"""Decoding and resizing a split once, into a uint8 file that is memory-mapped when it is large.

An entry is KEY.u8, the raw N x H x W x C pixels, and KEY.json, which is written last and so marks it complete.
The key covers the sources' paths, sizes and times and all that shapes the pixels. Entries may be deleted at any time.
"""

import hashlib
import io
import json
import math
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
import torch
from PIL import Image, ImageOps

from common.errors import InputError, warn_once
from common.runtime.files import atomic_write, remove_leftovers, require_space, write_json
from common.runtime.locks import exclusively
from common.runtime.progress import Progress
from common.runtime.reading import settings
from data.array_files import Labelled
from data.image_sets.sources import Source
from data.images import ImageFile, open_rgb
from data.images.deep import SLIVER
from data.inputs import report_unreadable

VERSION = 1  # part of the key: raise it when the same source would give other pixels
MAP_ABOVE_BYTES = 64 * 2**20
DRY_RUN_IMAGES = 500  # that a dry run decodes of a large set
UNCHECKED = "not computed"  # the checksum of such a set

Place = tuple[float, float | None, float | None]  # of a crop, each in [0, 1): how much smaller, its top, and its left
CENTRE: Place = (0, None, None)


class Prepare(Protocol):
    """Makes any image uint8 pixels of one shape. Its repr is part of the key."""

    @property
    def shape(self) -> tuple[int, ...]:
        """(H, W, C) of every result."""

    def __call__(self, image: Image.Image) -> np.ndarray:
        """The pixels of a decoded image."""

    def read(self, path: ImageFile) -> np.ndarray:
        """The pixels of an image file."""


@dataclass(frozen=True)
class Preparation:
    """How any image becomes size x size x channels, or size x width x channels."""

    size: int
    channels: int
    crop: str = "center"  # or random, in training; or ddim: the face crop behind the DDIM paper's CelebA figures
    area_filter: bool = False  # instead of antialiased bilinear
    pad: bool = False  # 28 px digits keep their pixels at 32 px
    width: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """(H, W, C) of every result."""
        return self.size, self.width or self.size, self.channels

    def __call__(self, image: Image.Image, place: Place = CENTRE) -> np.ndarray:
        image = image.convert("L" if self.channels == 1 else "RGB")
        if self.crop == "ddim":
            if image.size != (178, 218):
                raise InputError(f"--crop ddim is for CelebA's 178 x 218 images, not {image.width} x {image.height}")
            image = image.crop((25, 57, 153, 185))
        if self.pad and image.size == (28, 28) and self.size == 32:
            image = ImageOps.expand(image, 2)

        # The largest part that has the result's proportions, or up to a fifth less, as ADM's random crops are.
        u_smaller, u_top, u_left = place
        height, width, _ = self.shape
        zoom = min(image.height / height, image.width / width)
        zoom = max(zoom * (1 - u_smaller / 5), min(zoom, 1))
        part_height = max(round(height * zoom), 1)
        part_width = max(round(width * zoom), 1)
        left = _offset(u_left, image.width - part_width)
        top = _offset(u_top, image.height - part_height)
        part = image.crop((left, top, left + part_width, top + part_height))

        resample = Image.Resampling.BOX if self.area_filter and zoom > 1 else Image.Resampling.BILINEAR
        return np.array(part.resize((width, height), resample)).reshape(self.shape)

    def read(self, path: ImageFile, place: Place = CENTRE) -> np.ndarray:
        """The pixels of an image file. A large JPEG is decoded at a fraction of its size, which is faster."""
        return self(open_rgb(path, least_side=None if self.crop == "ddim" else 4 * max(self.shape[:2])), place)


def _offset(u: float | None, spare: int) -> int:
    return spare // 2 if u is None else int(u * (spare + 1))


@dataclass(frozen=True)
class Cached:
    """A split, decoded and resized."""

    pixels: Any  # (N, H, W, C) uint8: an array or its like, such as `InPlace`; None for floats
    labels: np.ndarray | None  # (N,)
    checksum: str  # of both, so it survives a move of the data or of the cache
    entry: Path | None = None  # its file in the cache


def load_cached(
    name: str, source: Source, prepare: Prepare, folder: Path, skip_unreadable: bool, in_memory: bool | None = None
) -> Cached:
    """The split's images, built if need be. Of several processes, one builds while the others wait."""
    entry = folder / f"{_key(name, source, prepare, skip_unreadable)}.u8"
    cached = _open(entry, prepare)
    if cached is None and settings.dry_run:
        return _preview(name, source, prepare, folder, skip_unreadable)
    while cached is None:
        with exclusively(entry.with_suffix(".lock")):
            if _open(entry, prepare) is None:  # else another process has built it meanwhile
                _build(entry, name, source, prepare, skip_unreadable)
        cached = _open(entry, prepare)
    return _ready(cached, name, in_memory)


def reopen_cached(name: str, entry: Path, prepare: Prepare) -> Cached | None:
    """The `entry` of an earlier `load_cached`, without a look at its sources. None if it has been deleted."""
    cached = _open(entry, prepare)
    return cached and _ready(cached, name, in_memory=None)


def _ready(cached: Cached, name: str, in_memory: bool | None) -> Cached:
    _warn_if_all_but_black(cached, name)
    if in_memory or (in_memory is None and cached.pixels.nbytes <= MAP_ABOVE_BYTES):
        return replace(cached, pixels=np.array(cached.pixels))
    return cached


def _key(name: str, source: Source, prepare: Prepare, skip_unreadable: bool) -> str:
    key = hashlib.blake2b(repr((VERSION, name, prepare, skip_unreadable, source.labels)).encode(), digest_size=12)
    key.update(settings.cache_key.encode())
    for file in source.files:
        key.update(os.fsencode(file.absolute()))
        with suppress(OSError):  # a broken link is reported with the other unreadable files
            status = file.stat()
            key.update(f" {status.st_size} {status.st_mtime_ns} ".encode())
    return key.hexdigest()


def _open(entry: Path, prepare: Prepare) -> Cached | None:
    """None if the entry is missing or incomplete."""
    try:
        index = json.loads(entry.with_suffix(".json").read_bytes())
        pixels = np.memmap(entry, np.uint8, "r", shape=(index["count"], *prepare.shape))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    except OSError as error:
        raise InputError(f"cannot read {entry}: {error.strerror}. Choose another --cache-dir.") from None
    labels = None if index["labels"] is None else np.array(index["labels"], np.int64)
    return Cached(pixels, labels, index["checksum"], entry)


def _build(entry: Path, name: str, source: Source, prepare: Prepare, skip_unreadable: bool) -> None:
    remove_leftovers(entry.parent, entry.stem)
    count = source.count()
    require_space(entry.parent, count * math.prod(prepare.shape), name)
    images = Progress(_images(source, prepare, skip_unreadable), f"caching {name}", count, unit="image", delay=2)
    with atomic_write(entry) as file:
        index = _write_pixels(images, file, source)
    write_json(entry.with_suffix(".json"), index)


def _write_pixels(images: Iterable[tuple[np.ndarray, int | None]], file: IO[bytes], source: Source) -> dict[str, Any]:
    """Returns their index."""
    checksum = hashlib.blake2b(digest_size=8)
    labels = []
    for pixels, label in images:
        file.write(pixels.tobytes())
        checksum.update(pixels.tobytes() + str(label).encode())
        labels.append(label)
    if not labels:
        raise InputError(f"no image could be read from {source.files[0]}")
    return {"count": len(labels), "checksum": checksum.hexdigest(), "labels": None if None in labels else labels}


def _preview(name: str, source: Source, prepare: Prepare, folder: Path, skip_unreadable: bool) -> Cached:
    """For --dry-run, which writes no cache. A small set is decoded into memory; of a large one, a few are checked."""
    count = source.count()
    size = count * math.prod(prepare.shape)
    size_text = f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
    print(f"{name}: {count:,} images would take {size_text} in {folder}", flush=True)
    require_space(folder, size, name)

    is_quick_to_read = (source.read and not source.unpack) or count <= 10 * DRY_RUN_IMAGES
    if size <= MAP_ABOVE_BYTES and is_quick_to_read:
        memory = io.BytesIO()
        index = _write_pixels(_images(source, prepare, skip_unreadable), memory, source)
        pixels = np.frombuffer(memory.getbuffer(), np.uint8).reshape(-1, *prepare.shape)
        cached = Cached(pixels, None if index["labels"] is None else np.array(index["labels"]), index["checksum"])
        _warn_if_all_but_black(cached, name)
        return cached

    some = source if source.read else Source(source.files[:: math.ceil(count / DRY_RUN_IMAGES)])
    images = _images(some, prepare, skip_unreadable)
    first_labels = [label for _, label in (islice(images, DRY_RUN_IMAGES) if source.read else images)]
    labels = source.labels or (None if None in first_labels else np.resize(np.array(first_labels), count))
    blank = np.broadcast_to(np.uint8(0), (count, *prepare.shape))  # takes no memory
    return Cached(blank, None if labels is None else np.array(labels), UNCHECKED)


def _warn_if_all_but_black(cached: Cached, name: str) -> None:
    brightest = int(cached.pixels[:: max(len(cached.pixels) // 20, 1)].max())
    if brightest <= 256 * SLIVER:
        problem = f"the images of {name} reach only {brightest} of 255, so they are nearly black"
        warn_once("sliver", f"{problem}. If that is not meant, rescale them, or see --image-bits.")


def _images(source: Source, prepare: Prepare, skip_unreadable: bool) -> Labelled:
    if source.unpack is not None:
        return _decode_files(source.unpack(), prepare, skip_unreadable)
    if source.read is not None:
        return _prepare_arrays(source.read(), prepare)
    return _decode_files(zip_longest(source.files, source.labels or []), prepare, skip_unreadable)


def _prepare_arrays(images: Labelled, prepare: Prepare) -> Labelled:
    for pixels, label in images:
        is_grey = pixels.shape[2] == 1
        yield prepare(Image.fromarray(pixels.squeeze(2) if is_grey else pixels)), label


def _decode_files(files: Iterator[tuple[ImageFile, int | None]], prepare: Prepare, skip_unreadable: bool) -> Labelled:
    def read(file: ImageFile) -> np.ndarray | InputError:
        try:
            return prepare.read(file)
        except InputError as error:
            return error

    problems = []
    total = 0
    with ThreadPoolExecutor(max(torch.get_num_threads(), 2)) as pool:  # Pillow decodes outside the GIL
        while some := list(islice(files, 64)):  # in rounds, or the pool would queue every file
            total += len(some)
            results = pool.map(read, [file for file, _ in some])
            for result, (_, label) in zip(results, some, strict=True):
                if isinstance(result, InputError):
                    problems.append(str(result))
                else:
                    yield result, label
    report_unreadable(problems, total, skip_unreadable)
