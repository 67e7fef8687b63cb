"""Keeping large frames on disk at the networks' size. Decoding a Cityscapes pair takes far longer than a GPU's step.

An entry is one file's array, made when it is first read. Its name covers the file's path, size and time, and all that
shapes the array. Entries may be deleted at any time.
"""

import hashlib
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from common.errors import Failure, warn
from common.runtime import reading
from common.runtime.files import atomic_write

VERSION = 1  # part of each name: raise it when the same file would give another array


class ResizedCache:
    """Any number of processes may share its `folder`: two that make one entry write the same bytes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.is_writable = True

    def read(self, file: Path, decode: Callable[[Path], np.ndarray], settings: object) -> np.ndarray:
        """`decode(file)`, from the cache if it is there. `settings` is all else that the result depends on."""
        try:
            status = file.stat()
        except OSError:
            return decode(file)  # which says what is wrong
        identity = (
            VERSION,
            str(file.absolute()),
            status.st_size,
            status.st_mtime_ns,
            settings,
            reading.settings.cache_key,
        )
        name = hashlib.blake2b(repr(identity).encode(), digest_size=12).hexdigest()
        entry = self.folder / name[:2] / f"{name}.npz"  # a zip, so that damage is noticed
        with suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile), np.load(entry) as stored:
            return stored["values"]

        values = decode(file)
        if self.is_writable and not reading.settings.dry_run:
            try:
                with atomic_write(entry, durable=False) as stored:
                    np.savez(stored, values=values)
            except Failure as error:
                warn(f"{error} Frames are now decoded every time, which is slow: see --cache-dir.")
                self.is_writable = False
        return values
