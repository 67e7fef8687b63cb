"""Where a data set's images are, before any is decoded."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from common.errors import InputError
from common.runtime.reading import settings
from common.world import World
from data.array_files import Labelled
from data.images import Member, Packed, check_images, open_rgb
from data.inputs import report_unreadable

Encoded = Iterator[tuple[Packed | Member, int | None]]  # (image file, label) pairs
Members = Callable[[], Iterator[tuple[Member, int | None]]]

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
HUB_SPLIT_NAMES = {"dev": "val", "eval": "test", "evaluation": "test"}  # Hugging Face's further ones


def split_named(word: str) -> str | None:
    """train, val or test, if that is what a folder's or a file's name stands for."""
    names = SPLIT_NAMES if settings.data_version == 1 else SPLIT_NAMES | HUB_SPLIT_NAMES
    return names.get(word.lower())


@dataclass(frozen=True)
class Source:
    """One split, not decoded yet: image files with their labels, or whatever `read` finds in `files`."""

    files: list[Path]
    labels: list[int] | None = None
    read: Callable[[], Labelled] | None = None
    quick_count: Callable[[], int] | None = None  # of what `read` gives, from the files' headers
    unpack: Callable[[], Encoded] | None = None  # what `read` decodes, so that several threads can do that
    members: Members | None = None  # the same images, if they can be read where they lie

    @classmethod
    def packed(
        cls, files: list[Path], unpack: Callable[[], Encoded], count: Callable[[], int], members: Members | None = None
    ) -> Self:
        """A split of image files that lie inside other `files`, such as archives."""

        def read() -> Labelled:
            for file, label in unpack():
                yield np.asarray(open_rgb(file)), label

        return cls(files, None, read, count, unpack, members)

    def count(self) -> int:
        """How many images there are."""
        if self.read is None:
            return len(self.files)
        return self.quick_count() if self.quick_count else sum(1 for _ in self.read())

    def without_unreadable(self) -> "Source":
        """For --skip-unreadable: a warning names each bad image. Loose files lose their labels."""
        unpack = self.unpack
        if unpack is None:
            return self if self.read else Source(check_images(self.files, World(), skip_unreadable=True))
        problems = {}
        for number, (file, _) in enumerate(unpack()):
            try:
                open_rgb(file, least_side=1)
            except InputError as error:
                problems[number] = str(error)
        total = self.count()
        report_unreadable(list(problems.values()), total, skip_unreadable=True)

        def unpack_the_rest() -> Encoded:
            return (pair for number, pair in enumerate(unpack()) if number not in problems)

        return Source.packed(self.files, unpack_the_rest, lambda: total - len(problems))


@dataclass(frozen=True)
class Layout:
    """Where a data set's images are. `kind` is its format, such as cifar10 or folder."""

    kind: str
    splits: dict[str, Source] = field(default_factory=dict)  # "train", and perhaps "val" and "test"
    classes: tuple[str, ...] = ()  # empty if labels are bare numbers, or absent


def by_split(shards: list[Path]) -> dict[str, list[Path]]:
    """Files such as train-00003.tar or test/0000.parquet, by the split that they name.

    Those that name none are the training split, if there is no other and they are all called alike.
    """
    splits: dict[str, list[Path]] = {}
    unnamed: dict[str, Path] = {}  # an example of each way that they are called
    has_train = False
    for shard in shards:
        words = [*re.findall(r"[^\W\d_]+", shard.name), shard.parent.name]
        split = next(filter(None, map(split_named, words)), None)
        splits.setdefault(split or "train", []).append(shard)
        has_train = has_train or split == "train"
        if split is None:
            unnamed.setdefault(_without_numbers(f"{shard.parent.name}/{shard.name}"), shard)
    if settings.data_version > 1 and len(unnamed) + has_train > 1:
        examples = " and ".join(map(str, list(unnamed.values())[:2]))
        raise InputError(
            f"which split is in {examples}? Put train, val or test in the names of such files or of their folder, or"
            " give a --data-dir without them."
        )
    return splits


def _without_numbers(name: str) -> str:
    """What the shards of one set share: they differ in a count or a hash."""
    words = re.findall(r"[^\W_]+", name.lower())
    return " ".join(re.sub(r"\d+", "", word) for word in words if not re.fullmatch(r"[0-9a-f]{4,}|\d+", word))
