"""Where a data set's images are, before any is decoded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from data.array_files import Labelled
from data.images import Packed, open_rgb

Encoded = Iterator[tuple[Packed, int | None]]  # (image file, label) pairs

DIV2K = {"div2k_train_hr": "train", "div2k_valid_hr": "val"}
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "t10k": "test",
    **DIV2K,
}


@dataclass(frozen=True)
class Source:
    """One split, not decoded yet: image files with their labels, or whatever `read` finds in `files`."""

    files: list[Path]
    labels: list[int] | None = None
    read: Callable[[], Labelled] | None = None
    quick_count: Callable[[], int] | None = None  # of what `read` gives, from the files' headers
    unpack: Callable[[], Encoded] | None = None  # what `read` decodes, so that several threads can do that

    @classmethod
    def packed(cls, files: list[Path], unpack: Callable[[], Encoded], count: Callable[[], int]) -> Self:
        """A split of image files that lie inside other `files`, such as archives."""

        def read() -> Labelled:
            for file, label in unpack():
                yield np.asarray(open_rgb(file)), label

        return cls(files, None, read, count, unpack)

    def count(self) -> int:
        """How many images there are."""
        if self.read is None:
            return len(self.files)
        return self.quick_count() if self.quick_count else sum(1 for _ in self.read())


@dataclass(frozen=True)
class Layout:
    """Where a data set's images are. `kind` is its format, such as cifar10 or folder."""

    kind: str
    splits: dict[str, Source] = field(default_factory=dict)  # "train", and perhaps "val" and "test"
    classes: tuple[str, ...] = ()  # empty if labels are bare numbers, or absent


def by_split(shards: list[Path]) -> dict[str, list[Path]]:
    """Files such as train-00003.tar or test/0000.parquet, by the split that they name. Naming none means train."""
    splits: dict[str, list[Path]] = {}
    for shard in shards:
        letters = "".join(letter if letter.isalpha() else " " for letter in shard.name.lower())
        words = [*letters.split(), shard.parent.name.lower()]
        split = next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), "train")
        splits.setdefault(split, []).append(shard)
    return splits
