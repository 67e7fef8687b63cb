"""A folder of images with a sub-folder for each class, as lists of files for an ordinary `Dataset` to read."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from common.errors import InputError
from common.runtime.files import write_text
from common.runtime.locks import exclusively
from common.seeding import shuffled
from data.image_sets.cache import Preparation, cache_folder, load_cached
from data.image_sets.layouts import detect_layout
from data.image_sets.sources import Source
from data.images import write_image
from data.made_up.builtin import SHAPES, drawn_shapes

Samples = list[tuple[Path, int]]  # (file, label)

MADE_UP_IMAGES = 500
THUMBNAIL = Preparation(size=4, channels=3)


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
    layout = detect_layout(folder)
    if layout.kind != "folder" or not layout.classes:
        raise InputError(f"{folder} needs a folder of images for each of two or more classes, as in cat/ and dog/")

    splits = {}
    checksum = hashlib.blake2b(digest_size=8)
    for name, source in sorted(layout.splits.items()):
        if source.labels is None:
            raise InputError(f"some {name} images in {folder} are not in the folder of a class that train has")
        splits[name], checksum_of_split = _checked(name, source, source.labels, skip_unreadable)
        if name != "test":
            checksum.update(checksum_of_split.encode())

    train = splits["train"]
    val = splits.get("val")
    if val is None:
        order = shuffled(len(train), "hold-out").tolist()  # the same for every --seed, so that runs can be compared
        count = math.ceil(len(train) / 5)
        val = [train[index] for index in sorted(order[:count])]
        train = [train[index] for index in sorted(order[count:])]
    return ImageFolder(layout.classes, train, val, splits.get("test", val), len(splits) > 1, checksum.hexdigest())


def _checked(name: str, source: Source, labels: list[int], skip_unreadable: bool) -> tuple[Samples, str]:
    """The readable files of a split, and their checksum. The image cache finds both, and remembers them."""
    numbered = Source(source.files, labels=list(range(len(source.files))))  # so that the cache says which it kept
    thumbnails = load_cached(name, numbered, THUMBNAIL, cache_folder(), skip_unreadable)
    assert thumbnails.labels is not None
    samples = [(source.files[index], labels[index]) for index in thumbnails.labels]
    return samples, f"{thumbnails.checksum} {labels}"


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
