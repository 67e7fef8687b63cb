"""Writing files so that a crash or a full disk never damages what was there, and telling files apart."""

import errno
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

from common.errors import Failure, InputError

PARTIAL = ".partial"  # the suffix of a file that is still being written

# `atomic_write`, or the `open` of a command's claimed outputs.
Opener = Callable[..., AbstractContextManager[IO[bytes]]]

_written: ContextVar[list[Path] | None] = ContextVar("written", default=None)


def must_exist(path: Path, flag: str = "") -> None:
    """Raise an InputError that names `flag`, unless there is a file or folder at `path`."""
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an over-long name)
        raise InputError(f"{flag} {path} does not exist".lstrip())


def make_folder(folder: Path) -> None:
    """Make `folder` and its parents, or say why that is not possible."""
    with write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write `path` into a message."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save reports a full disk as "unexpected pos", with the real cause as its context.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        problem = f"cannot write {path}: {cause.strerror or cause}."
        if cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
            raise Failure(f"{problem} Earlier files are intact: free some space and rerun the command.") from None
        raise InputError(f"{problem} Choose another place.") from None


@contextmanager
def atomic_write(
    path: Path, durable: bool = True, before_replacing: Callable[[Path], None] | None = None
) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once it is complete. If `durable`, it survives a power cut.

    `before_replacing` is called with the complete file.
    """
    make_folder(path.parent)
    partial = path.with_name(f".{path.name[:60]}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        with write_errors(path):
            with partial.open("wb") as file:
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            if before_replacing is not None:
                before_replacing(partial)
            partial.replace(path)
        if durable:
            _sync_folder(path.parent)
        written = _written.get()
        if written is not None:
            written.append(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def remove_leftovers(folder: Path, name: str = "") -> None:
    """Delete what a killed `atomic_write` left of files whose names begin with `name`. Nobody may be writing them."""
    for file in folder.glob(f".*{PARTIAL}"):
        if file.name.startswith(f".{name}") and re.search(r"\.[0-9a-f]{8}$", file.stem):
            file.unlink(missing_ok=True)


def require_space(folder: Path, size: int, what: str) -> None:
    """Refuse to begin a cache of `size` bytes that the disk cannot hold."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if size > free:
        raise InputError(
            f"the cache of {what} needs {size / 1e9:,.1f} GB, and the disk of {folder} has {free / 1e9:,.1f} GB free:"
            " choose another --cache-dir, or less data"
        )


@contextmanager
def recording_writes() -> Iterator[list[Path]]:
    """Yield a list that gets the path of each file that `atomic_write` finishes meanwhile."""
    written: list[Path] = []
    token = _written.set(written)
    try:
        yield written
    finally:
        _written.reset(token)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text, atomically."""
    with atomic_write(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any, open_file: Opener = atomic_write) -> None:
    """Write indented JSON, atomically."""
    with open_file(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def name_of(path: Path) -> str:
    """A file's or folder's own name. Outputs are for sharing, so they hold this and never the path."""
    return Path(os.path.abspath(path)).name  # noqa: PTH100 (Path.resolve would follow links)


def digest_of(path: Path) -> str | None:
    """The first half of the SHA-256 of a file's contents. None if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    return None


def stamp_of(path: Path) -> str:
    """It changes when a file does. Empty for a folder, or if there is nothing."""
    with suppress(OSError):
        if path.is_file():
            status = path.stat()
            return f"{status.st_size} {status.st_mtime_ns}"
    return ""
