"""Remembering what a scan of a data set found, so that one rank scans, and a restart does not.

An entry is KEY.npz in the cache's folder `scans`, and may be deleted at any time. It is trusted while all of the data's
folders, and a sample of its files, have their sizes and times. A new run scans again, and so sees any file's change.
"""

import hashlib
import json
import math
import os
import time
import zipfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common.runtime.files import atomic_write, remove_leftovers
from common.runtime.locks import exclusively
from common.runtime.reading import settings

VERSION = 2  # part of the key
WATCHED_FILES = 2000
SETTLED_SECONDS = 2  # a file system's clock may be this coarse, and then a later change could leave the same time


def cache_folder(chosen: Path | None = None) -> Path:
    """The folder that --cache-dir names, or else the user's cache."""
    return chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quintet"


@dataclass(frozen=True)
class Scan:
    """What a scan found, and what it rests on."""

    found: dict[str, Any]  # arrays, and values that JSON can hold
    files: Sequence[Path]
    folders: Iterable[Path] = ()  # besides those that lead to the files
    is_exact: bool = False  # nothing but these files' contents decides it, so a new run may trust it too


def remembered(
    root: Path, how: str, scan: Callable[[], Scan], is_usable: Callable[[dict[str, Any]], bool] = bool
) -> dict[str, Any]:
    """What `scan` finds in `root`. `how` is all else that decides that. Only training remembers."""
    if settings.start_id is None:
        return scan().found
    key = hashlib.blake2b(repr((VERSION, str(root.absolute()), how, settings.cache_key)).encode(), digest_size=12)
    entry = cache_folder(settings.cache_dir) / "scans" / f"{key.hexdigest()}.npz"

    found = _recall(entry)
    if found is not None and is_usable(found):
        return found
    if settings.dry_run or not _can_write(entry.parent):
        return scan().found
    with exclusively(entry.with_suffix(".lock")):
        found = _recall(entry)  # another rank may have scanned meanwhile
        if found is not None and is_usable(found):
            return found
        began = time.time()
        result = scan()
        _store(entry, root, result, began)
    return result.found


def _can_write(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


def _stamp(path: str) -> list[int] | None:
    with suppress(OSError):
        status = os.stat(path)  # noqa: PTH116 (Path is slow, and there are thousands)
        return [status.st_size, status.st_mtime_ns]
    return None


def _store(entry: Path, root: Path, scan: Scan, began: float) -> None:
    parents = {Path(folder) for folder in {os.path.dirname(file) for file in scan.files}}  # noqa: PTH120
    above = {folder for parent in parents for folder in (parent, *parent.parents) if folder.is_relative_to(root)}
    if scan.is_exact and root.is_dir():  # a new file in any folder would count
        above |= set(root.rglob("*/"))
    files = scan.files[:: max(math.ceil(len(scan.files) / WATCHED_FILES), 1)]
    stamps = {str(path.absolute()): _stamp(str(path)) for path in {root, *above, *scan.folders, *files}}
    if any(stamp and abs(stamp[1] / 1e9 - began) < SETTLED_SECONDS for stamp in stamps.values()):
        return

    arrays: dict[str, Any] = {name: value for name, value in scan.found.items() if isinstance(value, np.ndarray)}
    plain = {name: value for name, value in scan.found.items() if name not in arrays}
    is_exact = scan.is_exact and len(files) == len(scan.files)
    header = {"start": settings.start_id, "is_exact": is_exact, "stamps": stamps, "plain": plain}
    remove_leftovers(entry.parent, entry.stem)
    with atomic_write(entry, durable=False) as file:
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


def _recall(entry: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(entry) as stored:
        header = json.loads(stored["header"].tobytes())
        may_trust = settings.is_restart or header["is_exact"] or header["start"] == settings.start_id
        if may_trust and all(_stamp(path) == stamp for path, stamp in header["stamps"].items()):
            return header["plain"] | {name: stored[name] for name in stored.files if name != "header"}
    return None


def joined_names(names: Iterable[str]) -> np.ndarray:
    """Many names as one array of bytes, each ended by a zero."""
    return np.frombuffer(os.fsencode("".join(f"{name}\0" for name in names)), np.uint8)


class Names(Sequence[str]):
    """The names in a result of `joined_names`, decoded only when they are asked for."""

    def __init__(self, joined: np.ndarray) -> None:
        self._joined = joined
        self._ends = np.flatnonzero(joined == 0)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        start = self._ends[index - 1] + 1 if index else 0
        return os.fsdecode(self._joined[start : self._ends[index]].tobytes())
