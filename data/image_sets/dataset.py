"""A data set of small images of one size, ready to train on: detected, cached, and split."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Generator, Tensor

from common.errors import InputError
from common.runtime.files import name_of
from common.runtime.reading import settings
from common.seeding import rand, shuffled
from data.fingerprint import fingerprint
from data.image_sets.cache import Cached, Preparation, load_cached, reopen_cached
from data.image_sets.in_place import InPlace, Listing, can_read_in_place, list_split
from data.image_sets.layouts import detect_layout
from data.image_sets.sources import Layout, Source
from data.image_sets.values import Floats, Values, mirrored
from data.images import open_rgb
from data.made_up.builtin import builtin_layout
from data.remembered import Scan, cache_folder, remembered

Indices = Tensor | range | list[int]


@dataclass(frozen=True)
class ImageSet:
    """Some rows of a cached split. A network learns its `values` if it has any, and else its pixels."""

    cached: Cached
    rows: np.ndarray
    values: Values | None = None

    @classmethod
    def of(cls, array: np.ndarray | Tensor, labels: np.ndarray | Tensor | None = None) -> Self:
        """From (N, C, H, W): uint8 pixels, or floats of any meaning. `labels` are classes (N,), or vectors (N, D)."""
        array = array.numpy(force=True) if isinstance(array, Tensor) else array
        if array.ndim != 4 or not (array.dtype.kind == "f" or (array.dtype == np.uint8 and array.shape[1] in (1, 3))):
            raise InputError(f"ImageSet.of takes floats or uint8 as (N, C, H, W), not {array.dtype} as {array.shape}")
        checksum = fingerprint(array)
        if labels is not None:
            labels = labels.numpy(force=True) if isinstance(labels, Tensor) else np.asarray(labels)
            if len(labels) != len(array):
                raise InputError(f"there are {len(labels):,} labels for {len(array):,} samples")
            labels = labels.astype(np.float32 if labels.dtype.kind == "f" else np.int64)
            checksum += fingerprint(labels)
        rows = np.arange(len(array))
        if array.dtype == np.uint8:
            return cls(Cached(array.transpose(0, 2, 3, 1), labels, checksum), rows)
        return cls(Cached(None, labels, checksum), rows, Floats(array))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: Indices) -> Tensor:
        """(B, C, H, W) uint8."""
        return torch.from_numpy(np.asarray(self.cached.pixels[self._rows(indices)])).permute(0, 3, 1, 2)

    def _cropped(self, indices: Indices, rngs: Sequence[Generator]) -> Tensor:
        """Like indexing; but with --crop random, each image's generator chooses its crop."""
        pixels = self.cached.pixels
        if not (isinstance(pixels, InPlace) and pixels.prepare.crop == "random"):
            return self[indices]
        places = [tuple(place) for place in rand(rngs, 3).tolist()]
        return torch.from_numpy(pixels.crops(self._rows(indices), places)).permute(0, 3, 1, 2)

    def clean(self, indices: Indices, rngs: Sequence[Generator] | None = None, mirror: Tensor | None = None) -> Tensor:
        """What a network learns, float (B, C, H, W): the values, or else the pixels in [-1, 1].

        In training, each sample's generator chooses its crop and its latent. Where `mirror` (B,) is true the picture is
        mirrored, before any encoder: a mirrored latent is not the mirrored picture's.
        """
        is_mirrored = torch.zeros(len(indices), dtype=torch.bool, device="cpu") if mirror is None else mirror
        if self.values is not None:
            return self.values.draw(self._rows(indices), is_mirrored, rngs)
        pixels = self._cropped(indices, rngs) if rngs else self[indices]
        return mirrored(pixels, is_mirrored) / 127.5 - 1

    @property
    def clean_shape(self) -> tuple[int, int, int]:
        """(C, H, W) of what `clean` gives."""
        return self.image_shape if self.values is None else self.values.shape

    @property
    def has_pixels(self) -> bool:
        """Floats have none until a decoder gives them some."""
        return self.cached.pixels is not None

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """(C, H, W)."""
        _, height, width, channels = self.cached.pixels.shape
        return channels, height, width

    @property
    def has_labels(self) -> bool:
        """Whether every image has a class."""
        return self.cached.labels is not None

    def labels(self, indices: Indices) -> Tensor:
        """(B,), or -1s if there are none."""
        if self.cached.labels is None:
            return torch.full((len(indices),), -1)
        return torch.from_numpy(self.cached.labels[self._rows(indices)])

    def subset(self, count: int) -> "ImageSet":
        """At most `count` images, the same every time. Not the first ones: files often come sorted by class."""
        return replace(self, rows=np.sort(self.rows[shuffled(len(self), "subset").numpy()[:count]]))

    def chunks(self, size: int) -> Iterator[Tensor]:
        """All images in order, `size` at a time."""
        return (self[range(start, min(start + size, len(self)))] for start in range(0, len(self), size))

    def _rows(self, indices: Indices) -> np.ndarray:
        return self.rows[indices.numpy() if isinstance(indices, Tensor) else list(indices)]


@dataclass(frozen=True)
class ImageData:
    """A data set's splits, and the names of its classes."""

    name: str
    train: ImageSet
    held_out: ImageSet  # to validate on: the validation split, else a seeded part of the training split
    test: ImageSet  # the test split, else `held_out`
    classes: tuple[str, ...]
    channels: int
    has_test_split: bool = False

    @classmethod
    def of(
        cls, name: str, train: ImageSet, held_out: ImageSet, test: ImageSet | None = None, classes: Sequence[str] = ()
    ) -> Self:
        """From a script's own splits. `classes` are the names of the labels 0, 1 and so on."""
        channels = train.clean_shape[0]
        return cls(
            name, train, held_out, held_out if test is None else test, tuple(classes), channels, test is not None
        )

    def mapped(self, change: Callable[[ImageSet], ImageSet]) -> Self:
        """With each split changed."""
        held_out = change(self.held_out)
        test = held_out if self.test is self.held_out else change(self.test)
        return replace(self, train=change(self.train), held_out=held_out, test=test)

    @property
    def test_name(self) -> str:
        """What the images in `test` are, for a report."""
        return "test" if self.has_test_split else "held-out"

    @property
    def validates_on_test(self) -> bool:
        """True only under data version 1."""
        return self.has_test_split and self.held_out is self.test

    def __str__(self) -> str:
        channels, height, width = self.train.image_shape if self.train.has_pixels else self.train.clean_shape
        size = f"{height} x {width} x {channels}"
        if self.train.clean_shape != (channels, height, width):
            channels, height, width = self.train.clean_shape
            size += f" as {height} x {width} x {channels} floats"
        counts = f"{len(self.train):,} to train on and {len(self.held_out):,} held out"
        if self.has_test_split and not self.validates_on_test:
            counts += f", with {len(self.test):,} to test on"
        return f"{self.name}: {counts}, {size}, {len(self.classes) or 'no'} classes"

    @property
    def metadata(self) -> dict[str, int | str]:
        """What tells this data from any other, wherever it lies. A resume must find it unchanged."""
        return {
            "the number of training images": len(self.train),
            "the checksum of the training images": self.train.cached.checksum,
            "the checksum of the held-out images": self.held_out.cached.checksum,
        }


@dataclass(frozen=True)
class DataSpec:
    """All that decides which pixels a run sees. The names are those of the script's flags."""

    data_dir: Path | None = None
    builtin_data: str | None = None
    crop: str = "center"
    val_images: int = 1000
    skip_unreadable: bool = False
    cache_dir: Path | None = None
    cache_shards: bool = False
    dataset: str | None = None
    hold_out: bool = True
    only_to_score: bool = False  # no model was trained on it, so with a test split nothing need be held out

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """From the plain values of a config, as a checkpoint holds them."""
        given = {spec.name: config[spec.name] for spec in fields(cls) if config.get(spec.name) is not None}
        for name in ("data_dir", "cache_dir"):
            if config.get(name):
                given[name] = Path(given[name])
        return cls(**given)

    def load(self, size: int, channels: int | None = None, width: int | None = None) -> ImageData:
        """`channels` defaults to those of an array, and to 3 for image files. With a `width`, `size` is the height."""
        if self.data_dir is None and self.builtin_data is None:
            raise InputError("there is no data: give --data-dir (or try --config demo)")
        found, splits = self._splits(size, channels, width)
        sets = {split: ImageSet(cached, np.arange(len(cached.pixels))) for split, cached in splits.items()}
        return self.split(name_of(self.data_dir) if self.data_dir else found["kind"], sets, tuple(found["classes"]))

    def split(self, name: str, sets: Mapping[str, ImageSet], classes: tuple[str, ...] = ()) -> ImageData:
        """`sets` are "train", and perhaps "val" and "test"."""
        train = sets["train"]
        held_out = sets.get("val")
        if held_out is None and settings.data_version == 1:
            held_out = sets.get("test")
        if held_out is None:
            train, held_out = _hold_out(train, min(self.val_images, len(train) // 5) if self._holds_out(sets) else 0)

        if train.has_labels and not classes:  # bare numbers are their own names
            largest = max(int(split.cached.labels.max()) for split in sets.values() if split.cached.labels is not None)
            classes = tuple(str(label) for label in range(largest + 1))
        return ImageData.of(name, train, held_out, sets.get("test"), classes)

    def _splits(self, size: int, channels: int | None, width: int | None) -> tuple[dict[str, Any], dict[str, Cached]]:
        """What the scan found, and each split's images."""
        cache = cache_folder(self.cache_dir)
        splits: dict[str, Cached] = {}

        def scan() -> Scan:
            layout = detect_layout(root, self.dataset) if root else builtin_layout(str(self.builtin_data))
            is_digits = layout.kind in ("idx", "digits")
            is_celeba = layout.kind == "celeba"
            prepare = Preparation(size, channels or _own_channels(layout), self.crop, is_celeba, is_digits, width)
            found: dict[str, Any] = {"kind": layout.kind, "classes": layout.classes, "prepare": asdict(prepare)}
            for split, source in layout.splits.items():
                if root and self._reads_in_place(source):
                    found |= list_split(split, source, root, cache, self.skip_unreadable)
                    splits[split] = _in_place(found, split, root)
                else:
                    splits[split] = load_cached(f"{layout.kind} {split}", source, prepare, cache, self.skip_unreadable)
            found["entries"] = {split: cached.entry and cached.entry.name for split, cached in splits.items()}
            sources = layout.splits.values()
            files = [file for source in sources for file in source.files]
            return Scan(found, files, is_exact=all(source.members for source in sources))

        def reopen(found: dict[str, Any]) -> bool:
            for split, entry in found["entries"].items():
                name = f"{found['kind']} {split}"
                prepare = Preparation(**found["prepare"])
                cached = reopen_cached(name, cache / entry, prepare) if entry else _in_place(found, split, root)
                if cached is None:
                    return False
                splits[split] = cached
            return True

        root: Any = self.data_dir
        if root is None:
            if self.crop == "random":
                raise InputError("--crop random needs a --data-dir")
            return scan().found, splits
        how = repr(("images", size, channels, width, self.crop, self.dataset, self.skip_unreadable, self.cache_shards))
        return remembered(root, how, scan, reopen), splits

    def _reads_in_place(self, source: Source) -> bool:
        if self.crop != "random":
            return source.members is not None and settings.data_version > 1 and not self.cache_shards
        if not can_read_in_place(source):
            raise InputError("--crop random needs image files, in folders or in uncompressed tars: unpack the data")
        return True

    def _holds_out(self, splits: Mapping[str, ImageSet]) -> bool:
        if self.only_to_score:
            return "test" not in splits
        return self.hold_out or settings.data_version == 1


def _in_place(found: Mapping[str, Any], split: str, root: Path) -> Cached:
    pixels = InPlace(Listing(found, split, root), Preparation(**found["prepare"]))
    return Cached(pixels, pixels.files.labels, pixels.checksum)


def _hold_out(images: ImageSet, count: int) -> tuple[ImageSet, ImageSet]:
    """(the rest, `count` images). They are the same for every --seed, so that runs can be compared."""
    order = shuffled(len(images), "hold-out").numpy()
    rest = replace(images, rows=np.sort(order[count:]))
    held_out = replace(images, rows=np.sort(order[:count]))
    return rest, held_out


def starts_grey(source: Source) -> bool:
    """Whether its first 64 images have no colour. One that cannot be read is reported later, with the others."""
    decoded = (np.asarray(open_rgb(file, least_side=1)) for file in source.files)
    images = (pixels for pixels, _ in source.read()) if source.read else decoded
    with suppress(InputError):
        return all((pixels == pixels[..., :1]).all() for pixels in islice(images, 64))
    return False


def _own_channels(layout: Layout) -> int:
    read = layout.splits["train"].read
    if read is None or layout.kind in ("cifar10", "cifar100", "lsun", "zip", "tar", "shards"):
        return 3
    if layout.kind == "parquet":  # as the hub holds MNIST
        return 1 if starts_grey(layout.splits["train"]) else 3
    if layout.kind in ("idx", "digits"):
        return 1
    first_image, _ = next(read())
    return first_image.shape[2]
