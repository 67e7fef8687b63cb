"""Decoding and resizing a split once, into a uint8 file that is memory-mapped when it is large.

An entry is KEY.u8, the raw N x H x W x C pixels, and KEY.json, which is written last and so marks it complete.
The key covers the sources' paths, sizes and times and all that shapes the pixels. Entries may be deleted at any time.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image, ImageOps

from common.errors import InputError, warn
from common.files import PARTIAL, atomic_write, write_json
from common.locks import exclusively
from common.progress import Progress
from data.array_files import Labelled
from data.images import open_rgb
from data.layouts import Source

VERSION = 1  # part of the key: raise it when the same source would give other pixels
MAP_ABOVE_BYTES = 64 * 2**20


class Prepare(Protocol):
    """Makes any image uint8 pixels of one shape. Its repr is part of the key."""

    @property
    def shape(self) -> tuple[int, ...]:
        """(H, W, C) of every result."""

    def __call__(self, image: Image.Image) -> np.ndarray:
        """The pixels of a decoded image."""

    def read(self, path: Path) -> np.ndarray:
        """The pixels of an image file."""


@dataclass(frozen=True)
class Preparation:
    """How any image becomes size x size x channels."""

    size: int
    channels: int
    crop: str = "center"  # or ddim: the face crop behind the DDIM paper's CelebA figures
    area_filter: bool = False  # instead of antialiased bilinear
    pad: bool = False  # 28 px digits keep their pixels at 32 px

    @property
    def shape(self) -> tuple[int, ...]:
        """(H, W, C) of every result."""
        return self.size, self.size, self.channels

    def __call__(self, image: Image.Image) -> np.ndarray:
        image = image.convert("L" if self.channels == 1 else "RGB")
        if self.crop == "ddim":
            if image.size != (178, 218):
                raise InputError(f"--crop ddim is for CelebA's 178 x 218 images, not {image.width} x {image.height}")
            image = image.crop((25, 57, 153, 185))
        if self.pad and image.size == (28, 28) and self.size == 32:
            image = ImageOps.expand(image, 2)
        side = min(image.size)
        left = (image.width - side) // 2
        top = (image.height - side) // 2
        resample = Image.Resampling.BOX if self.area_filter and side > self.size else Image.Resampling.BILINEAR
        square = image.crop((left, top, left + side, top + side)).resize((self.size, self.size), resample)
        return np.array(square).reshape(self.shape)

    def read(self, path: Path) -> np.ndarray:
        """The pixels of an image file. A large JPEG is decoded at a fraction of its size, which is faster."""
        return self(open_rgb(path, least_side=4 * self.size if self.crop == "center" else None))


@dataclass(frozen=True)
class Cached:
    """A split, decoded and resized."""

    pixels: np.ndarray  # (N, H, W, C) uint8
    labels: np.ndarray | None  # (N,)
    checksum: str  # of both, so it survives a move of the data or of the cache


def cache_folder(chosen: Path | None = None) -> Path:
    """The folder that --cache-dir names, or else the user's cache."""
    return chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quintet"


def load_cached(
    name: str, source: Source, prepare: Prepare, folder: Path, skip_unreadable: bool, in_memory: bool | None = None
) -> Cached:
    """The split's images, built if need be. Of several processes, one builds while the others wait."""
    entry = folder / f"{_key(name, source, prepare, skip_unreadable)}.u8"
    cached = _open(entry, prepare)
    while cached is None:
        with exclusively(entry.with_suffix(".lock")):
            if _open(entry, prepare) is None:  # else another process has built it meanwhile
                _build(entry, name, source, prepare, skip_unreadable)
        cached = _open(entry, prepare)
    if in_memory or (in_memory is None and cached.pixels.nbytes <= MAP_ABOVE_BYTES):
        return replace(cached, pixels=np.array(cached.pixels))
    return cached


def _key(name: str, source: Source, prepare: Prepare, skip_unreadable: bool) -> str:
    key = hashlib.blake2b(repr((VERSION, name, prepare, skip_unreadable, source.labels)).encode(), digest_size=12)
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
    return Cached(pixels, labels, index["checksum"])


def _build(entry: Path, name: str, source: Source, prepare: Prepare, skip_unreadable: bool) -> None:
    for leftover in entry.parent.glob(f".{entry.stem}*{PARTIAL}"):
        leftover.unlink(missing_ok=True)
    if source.read is None:
        images = _decode_files(source, prepare, skip_unreadable)
    else:
        images = _prepare_arrays(source.read(), prepare)
    checksum = hashlib.blake2b(digest_size=8)
    labels: list[Any] = []
    total = None if source.read else len(source.files)
    with atomic_write(entry) as file:
        for pixels, label in Progress(images, desc=f"caching {name}", total=total, unit="image", delay=2):
            file.write(pixels.tobytes())
            checksum.update(pixels.tobytes() + str(label).encode())
            labels.append(label)
        if not labels:
            raise InputError(f"no image could be read from {source.files[0]}")
    index = {"count": len(labels), "checksum": checksum.hexdigest(), "labels": None if None in labels else labels}
    write_json(entry.with_suffix(".json"), index)


def _prepare_arrays(images: Labelled, prepare: Prepare) -> Labelled:
    for pixels, label in images:
        is_grey = pixels.shape[2] == 1
        yield prepare(Image.fromarray(pixels.squeeze(2) if is_grey else pixels)), label


def _decode_files(source: Source, prepare: Prepare, skip_unreadable: bool) -> Labelled:
    def read(path: Path) -> np.ndarray | InputError:
        try:
            return prepare.read(path)
        except InputError as error:
            return error

    def results() -> Iterator[np.ndarray | InputError]:
        with ThreadPoolExecutor(max(torch.get_num_threads(), 2)) as pool:  # Pillow decodes outside the GIL
            for start in range(0, len(source.files), 64):  # in rounds, or the pool would queue every file
                yield from pool.map(read, source.files[start : start + 64])

    problems = []
    for index, result in enumerate(results()):
        if isinstance(result, InputError):
            problems.append(str(result))
            if skip_unreadable:
                warn(f"skipped: {result}")
        else:
            yield result, None if source.labels is None else source.labels[index]
    if problems and not skip_unreadable:
        listed = "".join(f"\n  {problem}" for problem in problems[:10])
        if len(problems) > 10:
            listed += "\n  ..."
        raise InputError(f"{len(problems)} of the images cannot be used; mend them, or pass --skip-unreadable:{listed}")
