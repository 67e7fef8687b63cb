"""WebDataset's tar shards as an ordinary `Dataset`, read in place. Any sample is one read, so any order works.

The first use reads the tars' headers, and keeps where each sample lies in the cache: KEY.i64, three numbers a sample.
"""

import hashlib
import io
import os
import tarfile
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from torch.utils.data import Dataset

from common.errors import InputError
from common.runtime.files import atomic_write, must_exist, remove_leftovers, stamp_of
from common.runtime.locks import exclusively
from common.runtime.progress import Progress
from common.runtime.reading import settings
from data.array_files import reading
from data.fingerprint import add_files
from data.image_sets.archives import MAX_MEMBER_BYTES, TAR_SUFFIXES, files_in, is_plain_tar, sample_key
from data.inputs import list_files, read_range
from data.remembered import cache_folder

VERSION = 1  # part of the key


class TarShards(Dataset[dict[str, bytes]]):
    """`shards[i]` has sample i's files by their endings, as in {"jpg": ..., "txt": ...}, and its name as "__key__".

    `tars` is a tar, a folder of them, or a list. The files of a sample follow each other, and share their name up to
    its first dot.
    """

    def __init__(self, tars: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> None:
        self.tars = _find(tars)
        self._places = _index(self.tars)  # (samples, 3): the tar's number, the offset and the size
        if len(self._places) == 0:
            raise InputError(f"{self.tars[0]} holds no files")
        digest = hashlib.blake2b(digest_size=8)
        add_files(digest, self.tars)
        self.fingerprint = digest.hexdigest()  # `Run` refuses a resume with another

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> dict[str, bytes]:
        number, offset, size = self._places[index].tolist()
        stretch = read_range(self.tars[number], offset, size)  # a little tar of its own
        sample = {}
        with reading(self.tars[number]), tarfile.open(fileobj=io.BytesIO(stretch), mode="r:") as archive:
            for member in filter(_is_wanted, archive):
                member.name = member.name.removeprefix("./")
                key = sample_key(member)
                sample["__key__"] = os.fsencode(key)
                sample[member.name[len(key) + 1 :]] = stretch[member.offset_data : member.offset_data + member.size]
        return sample


def _find(tars: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> list[Path]:
    found = []
    for path in map(Path, [tars] if isinstance(tars, str | os.PathLike) else tars):
        must_exist(path)
        found += [file for file in list_files(path) if file.name.endswith(TAR_SUFFIXES)] if path.is_dir() else [path]
    if not found:
        raise InputError(f"no tar found in {tars}")
    return found


def _is_wanted(member: tarfile.TarInfo) -> bool:
    """Hidden files are not, such as the ._ twins that macOS's tar adds."""
    return member.isfile() and not member.name.rpartition("/")[2].startswith(".")


def _index(tars: list[Path]) -> np.ndarray:
    """Of several processes, one builds it while the others wait."""
    stamps = [(str(tar.absolute()), stamp_of(tar)) for tar in tars]
    key = hashlib.blake2b(repr((VERSION, stamps)).encode(), digest_size=12).hexdigest()
    entry = cache_folder(settings.cache_dir) / "shards" / f"{key}.i64"
    if not entry.exists():
        if settings.dry_run:
            return np.concatenate(list(_places_by_tar(tars)))
        with exclusively(entry.with_suffix(".lock")):
            if not entry.exists():
                remove_leftovers(entry.parent, entry.stem)
                with atomic_write(entry) as file:
                    for places in _places_by_tar(tars):
                        file.write(places.tobytes())
    if entry.stat().st_size == 0:
        return np.empty((0, 3), np.int64)
    return np.memmap(entry, "<i8", "r").reshape(-1, 3)


def _places_by_tar(tars: list[Path]) -> Iterator[np.ndarray]:
    for number, tar in enumerate(Progress(tars, "indexing shards", unit="tar", delay=2)):
        places = []
        with reading(tar), tarfile.open(tar) as archive:
            if not is_plain_tar(tar):
                raise ValueError("it is compressed, so it cannot be read in place: gunzip it")
            for key, group in groupby(filter(_is_wanted, files_in(archive)), sample_key):
                members = list(group)
                end = members[-1].offset_data + members[-1].size
                size = -(-(end - members[0].offset) // tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE
                if size > MAX_MEMBER_BYTES:
                    raise ValueError(f"its sample {key} has {size:,} bytes where the limit is {MAX_MEMBER_BYTES:,}")
                places.append((number, members[0].offset, size))
        yield np.array(places, "<i8").reshape(-1, 3)
