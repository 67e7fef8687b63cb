"""Images that are decoded when they are needed, from loose files or from inside tars, with no decoded copy."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from data.image_sets.cache import CENTRE, UNCHECKED, Place, Preparation, load_cached
from data.image_sets.sources import Source
from data.images import Member
from data.remembered import Names, joined_names

THUMBNAIL = Preparation(size=4, channels=3)


def can_read_in_place(source: Source) -> bool:
    """True for loose files and uncompressed tars."""
    return source.read is None or source.members is not None


def list_split(split: str, source: Source, root: Path, cache: Path, skip_unreadable: bool) -> dict[str, Any]:
    """A split's readable images, in the form that `remembered` stores and `Listing` reads.

    Each image is decoded once, to refuse a bad one early, and for the checksum. The image cache remembers that.
    """
    members = list(source.members()) if source.members else []
    labels: Any = [label for _, label in members] if source.members else source.labels
    # The images are labelled with their numbers, so that the cache says which it kept.
    if source.members:
        numbered = [(member, number) for number, (member, _) in enumerate(members)]
        every = Source.packed(source.files, lambda: iter(numbered), lambda: len(numbered))
        thumbnails = load_cached(f"{split} in place", every, THUMBNAIL, cache, skip_unreadable)
    else:
        every = Source(source.files, labels=list(range(len(source.files))))
        thumbnails = load_cached(split, every, THUMBNAIL, cache, skip_unreadable)
    kept = range(len(thumbnails.pixels)) if thumbnails.checksum == UNCHECKED else np.asarray(thumbnails.labels).tolist()

    labels = None if labels is None or None in labels else np.array(labels, np.int64)
    found: dict[str, Any] = {"description": f"{thumbnails.checksum} {None if labels is None else labels.tolist()}"}
    if labels is not None:
        found["labels"] = labels[kept]
    if source.members:
        tars = {tar: index for index, tar in enumerate(source.files)}
        own = [members[number][0] for number in kept]
        found["tars"] = [_below(root, tar) for tar in tars]
        found["places"] = np.array([(tars[member.archive], member.offset, member.size) for member in own], np.int64)
        found["names"] = joined_names(member.inner_path for member in own)
    else:
        found["names"] = joined_names(_below(root, source.files[number]) for number in kept)
    return {f"{split}: {name}": value for name, value in found.items()}


def _below(root: Path, file: Path) -> str:
    """So that `root / result` is the file, however a later command spells `root`."""
    depth = len(root.parts)
    return "/".join(file.parts[depth:]) if file.parts[:depth] == root.parts else str(file.absolute())


class Listing(Sequence[Path | Member]):
    """A split's image files. Each is made when it is asked for, so a million are ready at once."""

    def __init__(self, found: Mapping[str, Any], split: str, root: Path) -> None:
        self.labels: np.ndarray | None = found.get(f"{split}: labels")
        self._root = root
        self._names = Names(found[f"{split}: names"])
        self._tars = [root / name for name in found.get(f"{split}: tars", [])]
        self._places = found.get(f"{split}: places")
        self.description: str = found[f"{split}: description"]  # of the pixels and labels, for a checksum

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: Any) -> Any:
        if self._places is None:
            return self._root / self._names[index]
        tar, offset, size = self._places[index].tolist()
        return Member(self._tars[tar], offset, size, self._names[index])


@dataclass(frozen=True)
class InPlace:
    """Stands in for an array of pixels, (N, H, W, C) uint8."""

    files: Listing
    prepare: Preparation

    def __len__(self) -> int:
        return len(self.files)

    @property
    def shape(self) -> tuple[int, ...]:
        """Like an array's."""
        return len(self), *self.prepare.shape

    @property
    def checksum(self) -> str:
        """Of the images, their labels and their preparation."""
        return hashlib.blake2b(f"{self.files.description} {self.prepare}".encode(), digest_size=8).hexdigest()

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.crops(rows, [CENTRE] * len(rows))

    def crops(self, rows: np.ndarray, places: Sequence[Place]) -> np.ndarray:
        """Those rows, each cropped at its place."""
        pixels = np.empty((len(rows), *self.prepare.shape), np.uint8)
        for index, (row, place) in enumerate(zip(rows.tolist(), places, strict=True)):
            pixels[index] = self.prepare.read(self.files[row], place)
        return pixels
