"""The images that the codec trains on; and those, or the other signals, that it encodes and is scored on."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from common.errors import InputError, warn
from common.seeding import generator, shuffled
from common.world import World
from data.image_sets.layouts import detect_layout
from data.image_sets.sources import Source
from data.images import SUFFIXES, check_images, open_rgb
from data.inputs import list_files, readable, unique_stems
from data.inr.bitstream import overhead
from data.inr.picture_files import has_location
from data.inr.signal_files import SOUNDS, Reading
from data.inr.signals import Kind, Signal
from data.inr.varied_crops import shrunken, varied_crop
from data.made_up.builtin import scikit_image_files

BUILTIN = {  # inside scikit-image's wheel
    "train": ["astronaut.png", "motorcycle_left.png", "ihc.png", "rocket.jpg", "camera.png", "coins.png"],
    "val": ["chelsea.png", "coffee.png"],
}


@dataclass(frozen=True)
class Picture:
    """An image or another signal to encode, which is read only when its turn comes. `source` names it in messages."""

    stem: str
    source: str
    size: tuple[int, ...]  # of its planes
    read: Callable[[], Signal]
    file: Path | None = None  # if it has one to itself
    extra_bytes: int = 0  # that its extras add to its file
    kind: Kind = "picture"

    @classmethod
    def of(cls, stem: str, source: Path | str, signal: Signal, read: Callable[[], Signal], channels: int) -> Self:
        """For a model of so many channels. `signal` is what `read` gives, and is not kept."""
        size = signal.planes(channels).shape[1:]
        extra_bytes = overhead(size, signal.extras()) - overhead(size)
        return cls(
            stem, str(source), size, read, source if isinstance(source, Path) else None, extra_bytes, signal.kind
        )

    @property
    def overhead(self) -> int:
        """Bytes of its file besides the payload."""
        return overhead(self.size) + self.extra_bytes

    @property
    def name(self) -> str:
        """For records, which hold no path."""
        return self.file.name if self.file else self.source

    @property
    def origin(self) -> Path | str:
        """What tells it from other inputs."""
        return self.file or self.source


@dataclass(frozen=True)
class Choice:
    """Which of the images in a --data-dir count."""

    dataset: str | None = None  # to take, if it holds several
    skip_unreadable: bool = False

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """From the plain values of a config, as a checkpoint holds them."""
        dataset = "cifar10" if config.get("bytes") else None  # a rate in bytes is for small images
        return cls(dataset, config.get("skip_unreadable", False))


def checked_tile(tile: Sequence[int], data_dir: Path | None, builtin_data: bool, axes: int = 2) -> tuple[int, ...]:
    """--tile with a number for each axis, if there is data to cut such tiles from."""
    if data_dir is None and not builtin_data:
        raise InputError("there is no data: give --data-dir (or try --config demo)")
    if len(tile) not in (1, axes):
        raise InputError(f"--tile takes one number, or one for each of the {axes} axes")
    return tuple(tile) * (axes // len(tile))


def natural_order(files: Sequence[Path]) -> list[Path]:
    """img2 before img10."""
    return sorted(files, key=lambda path: re.sub(r"[0-9]+", lambda number: number[0].zfill(30), str(path)))


def pictures_of(
    named: Sequence[tuple[Path, str]], reading: Reading, world: World, skip_unreadable: bool = False
) -> list[Picture]:
    """The pictures of (file, stem) pairs. Each is read once here, so that a bad one is found before the long work."""

    def look_at(pair: tuple[Path, str]) -> tuple[Picture, bool]:
        file, stem = pair
        signal = reading.signal_of(file)
        return Picture.of(stem, file, signal, partial(reading.signal_of, file), reading.channels), has_location(signal)

    found = [result for _, result in readable(named, look_at, world, skip_unreadable)]
    located = [picture.name for picture, is_located in found if is_located]
    if located and world.is_main:
        which = located[0] if len(located) == 1 else f"{len(located)} images, such as {located[0]},"
        warn(f"the metadata of {which} says where it was taken, and is kept; --strip leaves it out")
    return [picture for picture, _ in found]


def _splits(path: Path | None, choice: Choice) -> dict[str, Source]:
    if path is None:
        return {split: Source(scikit_image_files(names)) for split, names in BUILTIN.items()}
    if path.suffix.lower() in SUFFIXES:
        return {"train": Source([path])}
    try:
        splits = detect_layout(path, choice.dataset).splits
    except InputError as error:
        has_signals = path.is_dir() and any(file.suffix.lower() in (".npy", *SOUNDS) for file in list_files(path))
        advice = ". For sounds or arrays, see --config audio, --config volume and --axes" if has_signals else ""
        raise InputError(f"{error}{advice}") from None
    for name, source in splits.items():
        if choice.skip_unreadable:  # before any are held out, which goes by their number
            splits[name] = source.without_unreadable()
    return splits


def pictures_to_score(
    path: Path | None,
    count: int | None,
    reading: Reading,
    world: World,
    held_out: int | None = None,
    choice: Choice | None = None,
    skip_unreadable: bool = False,
) -> list[Picture]:
    """The first `count` of the test split, else the validation split, else all or those that training held out.

    `held_out` and `choice` are training's, and `skip_unreadable` is this command's.
    """
    splits = _splits(path, choice or Choice())
    source = splits.get("test") or splits.get("val") or splits["train"]
    if held_out and len(splits) == 1 and source.count() == 1:
        raise InputError(f"the prior was trained on the only image in {path}: give --data-dir, with other images")
    unseen = _hold_out(source, held_out)[1] if held_out and len(splits) == 1 else None
    if skip_unreadable and source.unpack:
        source = source.without_unreadable()
    if source.read is None:
        files = natural_order(source.files if unseen is None else [source.files[number] for number in unseen])[:count]
        named = list(zip(files, unique_stems(file.stem for file in files), strict=True))
        return pictures_of(named, reading, world, skip_unreadable)
    wanted = ((i, x) for i, (x, _) in enumerate(source.read()) if unseen is None or i in unseen)
    arrays = {i: np.broadcast_to(x, (*x.shape[:2], 3)).transpose(2, 0, 1) for i, x in islice(wanted, count)}
    return [
        Picture(f"{i:06d}", f"{source.files[0].name}, image {i}", x.shape[1:], partial(Signal, "picture", x.copy()))
        for i, x in arrays.items()
    ]


@dataclass(frozen=True)
class Tiles:
    """The tiles that a prior is trained and validated on: (N, channels, *tile), from 0 to 255."""

    name: str
    train: Tensor
    val: Tensor
    images: int  # that the training tiles were cut from
    noun: str = "images"

    def __str__(self) -> str:
        size = " x ".join(map(str, self.train.shape[2:]))
        sources = f"{self.images:,} {self.noun}"
        return f"{self.name}: {len(self.train):,} tiles of {size} from {sources}; {len(self.val)} held out"

    @property
    def metadata(self) -> dict[str, str]:
        """What tells this data from any other, wherever it lies. A resume must find it unchanged."""
        checksum = hashlib.blake2b(self.train.numpy().data, digest_size=8).hexdigest()
        return {"the checksum of the training tiles": checksum}


def load_tiles(
    path: Path | None,
    tile: tuple[int, ...],
    count: int,
    val_count: int,
    once: bool = False,
    choice: Choice | None = None,
    varied: bool = False,
) -> Tiles:
    """Tiles for validation come from the validation or test split, else from a fifth of the images at most.

    With `once`, no image gives more than one training tile. `varied` tiles are cut by `varied_crop`.
    """
    splits = _splits(path, choice or Choice())
    source = splits["train"]
    held_out = splits.get("val") or splits.get("test")
    if held_out:
        train_numbers = _shuffled(source)
        val_numbers = _shuffled(held_out)
    else:
        train_numbers, val_numbers = _hold_out(source, val_count)
    images = min(count, len(train_numbers))
    try:
        train = _cut(source, train_numbers, tile, images if once else count, varied)
        val = _cut(held_out or source, val_numbers, tile, val_count, varied)
    except InputError:  # name all bad files, not only the first
        check_images([file for split in splits.values() if split.read is None for file in split.files], World())
        raise
    return Tiles(str(path or "scikit-image's photos"), train, val, images)


def _hold_out(source: Source, most: int) -> tuple[list[int], list[int]]:
    numbers = _shuffled(source)
    kept = max(min(most, len(numbers) // 5), 1)
    return numbers[kept:] or numbers, numbers[:kept]


def _shuffled(source: Source) -> list[int]:
    count = source.count()
    if not count:
        raise InputError(f"{source.files[0]} holds no images")
    return shuffled(count, "hold-out").tolist()


def _cut(source: Source, numbers: list[int], tile: tuple[int, ...], count: int, varied: bool) -> Tensor:
    """Tile i is a random crop of image numbers[i mod n]. An image's later tiles are also mirrored at random."""
    tiles = np.empty((count, 3, *tile), np.uint8)
    places = {number: place for place, number in enumerate(numbers[:count])}
    if source.read is None:
        images = ((number, open_rgb(source.files[number])) for number in places)
    else:
        wanted = ((number, x) for number, (x, _) in enumerate(source.read()) if number in places)
        images = ((number, Image.fromarray(np.broadcast_to(x, (*x.shape[:2], 3)))) for number, x in wanted)
    for number, image in images:
        if (image.height - image.width) * (tile[0] - tile[1]) < 0:  # one is upright, and the other lies flat
            image = image.transpose(Image.Transpose.TRANSPOSE)
        if image.height < tile[0] or image.width < tile[1]:
            image = ImageOps.fit(image, (tile[1], tile[0]), Image.Resampling.LANCZOS)
        items = range(places[number], count, len(numbers))
        if varied:
            sizes = shrunken(image, tile)
            tiles[items] = [varied_crop(sizes, tile, generator("tile", item)) for item in items]
            continue
        pixels = np.asarray(image).transpose(2, 0, 1)
        for item in items:
            u_top, u_left, u_mirror = torch.rand(3, generator=generator("tile", item)).tolist()
            top = int(u_top * (image.height - tile[0] + 1))
            left = int(u_left * (image.width - tile[1] + 1))
            crop = pixels[:, top : top + tile[0], left : left + tile[1]]
            tiles[item] = crop[..., ::-1] if item >= len(numbers) and u_mirror < 0.5 else crop
    return torch.from_numpy(tiles)
