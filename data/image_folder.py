"""Images in classes, in a folder for each or in tar shards, as lists of files for an ordinary `Dataset` to read."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.errors import InputError
from common.runtime.files import write_text
from common.runtime.locks import exclusively
from common.seeding import shuffled
from data.image_sets.in_place import Listing, list_split
from data.image_sets.layouts import detect_layout
from data.images import write_image
from data.made_up.builtin import SHAPES, drawn_shapes
from data.remembered import Scan, cache_folder, remembered

Samples = list[tuple[Path, int]]  # (file, label). A file in a tar is a `Member`, and a long list a `_LongSamples`.

MADE_UP_IMAGES = 500
LONG = 100_000  # samples, from which making their list would delay a start


class _LongSamples(Sequence[tuple[Path, int]]):
    """Some rows of a listing. It can be read like a list, and `list(samples)` makes it one."""

    def __init__(self, listing: Listing, rows: np.ndarray) -> None:
        self._listing = listing
        self._labels = np.asarray(listing.labels)
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(_LongSamples(self._listing, self._rows[index]))
        row = int(self._rows[index])
        return self._listing[row], int(self._labels[row])

    def __add__(self, other: Samples) -> Samples:
        return [*self, *other]

    def __radd__(self, other: Samples) -> Samples:
        return [*other, *self]


def _samples(listing: Listing, rows: np.ndarray | None = None) -> Samples:
    samples: Any = _LongSamples(listing, np.arange(len(listing)) if rows is None else np.sort(rows))
    return samples if len(samples) >= LONG else list(samples)


@dataclass(frozen=True)
class ImageFolder:
    """A folder of images in classes, split for training and validation."""

    classes: tuple[str, ...]
    train: Samples
    val: Samples  # the folder named val, else a seeded fifth of the training images
    test: Samples  # the folder named test, else `val`
    has_splits: bool  # whether there is a folder named val or test
    checksum: str  # of the images and labels of `train` and `val`, wherever they lie

    @property
    def metadata(self) -> dict[str, Any]:
        """What a checkpoint should remember of this data."""
        return {"classes": list(self.classes), "the checksum of the images": self.checksum}

    def samples_to_score(self, trained_on: Mapping[str, Any]) -> Samples:
        """The images for a model with this `metadata`, labelled with its classes. Other data counts whole."""
        classes = trained_on.get("classes", [])
        unknown = [name for name in self.classes if name not in classes]
        if unknown:
            raise InputError(f"the model knows no class {unknown[0]!r}: give a --data-dir with the classes it learned")
        is_training_data = trained_on["the checksum of the images"] == self.checksum
        samples = self.test if self.has_splits or is_training_data else sorted(self.train + self.val)
        labels = [classes.index(name) for name in self.classes]
        return [(file, labels[label]) for file, label in samples]


def read_image_folder(folder: Path | None, skip_unreadable: bool = False) -> ImageFolder:
    """List `folder`, or made-up shapes if it is None. The first call decodes every file, to refuse a bad one early."""
    folder = folder or _write_made_up_images()
    found = remembered(folder, f"classes {skip_unreadable}", partial(_scan, folder, skip_unreadable))
    listings = {split: Listing(found, split, folder) for split in found["splits"]}
    checksum = hashlib.blake2b(digest_size=8)
    for split in sorted(listings.keys() - {"test"}):
        checksum.update(listings[split].description.encode())

    if "val" in listings:
        train = _samples(listings["train"])
        val = _samples(listings["val"])
    else:
        order = shuffled(len(listings["train"]), "hold-out").numpy()  # the same for every --seed, to compare runs
        count = math.ceil(len(order) / 5)
        train = _samples(listings["train"], order[count:])
        val = _samples(listings["train"], order[:count])
    test = _samples(listings["test"]) if "test" in listings else val
    return ImageFolder(tuple(found["classes"]), train, val, test, len(listings) > 1, checksum.hexdigest())


def _scan(folder: Path, skip_unreadable: bool) -> Scan:
    layout = detect_layout(folder)
    sources = layout.splits.values()
    is_tars = all(source.members for source in sources)
    if layout.kind in ("tar", "shards") and not is_tars:
        raise InputError(f"the tars of {folder} are compressed, so they cannot be read in place: gunzip them")
    no_classes = InputError(
        f"{folder} needs a folder of images for each of two or more classes, as in cat/ and dog/, or tar shards with"
        " a .cls file for each image"
    )
    if not is_tars and (layout.kind != "folder" or not layout.classes):
        raise no_classes

    found: dict[str, Any] = {"splits": sorted(layout.splits)}
    for split, source in sorted(layout.splits.items()):
        if is_tars or source.labels is not None:
            found |= list_split(split, source, folder, cache_folder(), skip_unreadable)
        if f"{split}: labels" not in found:
            if not layout.classes:
                raise no_classes
            raise InputError(f"some {split} images in {folder} are not in the folder of a class that train has")
    largest = max(int(found[f"{split}: labels"].max()) for split in layout.splits)
    found["classes"] = layout.classes or [str(label) for label in range(largest + 1)]  # numbers are their own names
    return Scan(found, [file for source in sources for file in source.files], is_exact=is_tars)


def _write_made_up_images() -> Path:
    """Once, into the cache. Of several ranks, one writes while the others wait."""
    folder = cache_folder() / "shapes"
    with exclusively(folder / ".lock"):
        if not (folder / ".complete").exists():
            for index, (pixels, label) in enumerate(drawn_shapes(MADE_UP_IMAGES)):
                assert label is not None
                write_image(folder / SHAPES[label] / f"{index:03d}.png", torch.from_numpy(pixels).permute(2, 0, 1))
            write_text(folder / ".complete", "")
    return folder
