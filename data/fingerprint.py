"""A short name for a data set's contents, for `Run`'s metadata, so that a resume on other data is refused."""

import hashlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.runtime.files import must_exist
from data.inputs import list_files, read_range

WHOLE_BYTES = 2**26  # of more, only samples are read
SAMPLES = 256
SAMPLE_BYTES = 2**16
MOST_FILES = 256  # that are read, of a folder's


def fingerprint(*data: str | os.PathLike[str] | np.ndarray | Tensor) -> str:
    """Of files, folders, arrays and tensors, wherever they lie. It takes about a tenth of a second at any size.

    Up to 64 MiB, every byte counts. Of more it reads 256 evenly spread pieces, so a small edit may go unseen.
    """
    digest = hashlib.blake2b(digest_size=8)
    for item in data:
        if isinstance(item, np.ndarray | Tensor):
            _add_array(digest, item)
            continue
        path = Path(item)
        must_exist(path)
        files = list_files(path) if path.is_dir() else [path]
        digest.update(os.fsencode("\0".join("/".join(file.parts[len(path.parts) :]) for file in files)))
        add_files(digest, files)
    return digest.hexdigest()


def add_files(digest: Any, files: list[Path]) -> None:
    """Add their contents to a hashlib digest, but not their names."""
    digest.update(f"{len(files)} files".encode())
    if len(files) > 16 * MOST_FILES:
        files = _spread(files, MOST_FILES)
    sizes = [file.stat().st_size for file in files]
    digest.update(repr(sizes).encode())
    is_whole = sum(sizes) <= WHOLE_BYTES
    pairs = list(zip(files, sizes, strict=True))
    chosen = pairs if is_whole else _spread(pairs, MOST_FILES)
    for file, size in chosen:
        _add_pieces(digest, partial(read_range, file), size, None if is_whole else SAMPLES // len(chosen), SAMPLE_BYTES)


def _add_array(digest: Any, array: np.ndarray | Tensor) -> None:
    digest.update(f"{tuple(array.shape)} {str(array.dtype).removeprefix('torch.')}".encode())
    flat = array.reshape(-1)

    def read(start: int, count: int) -> bytes:
        piece = flat[start : start + count]
        if isinstance(piece, Tensor):
            return piece.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes()
        return repr(piece.tolist()).encode() if piece.dtype == object else piece.tobytes()

    _add_pieces(digest, read, len(flat), None if flat.nbytes <= WHOLE_BYTES else SAMPLES, SAMPLE_BYTES // flat.itemsize)


def _add_pieces(digest: Any, read: Callable[[int, int], bytes], size: int, pieces: int | None, length: int) -> None:
    """All of it, or so many `pieces` of this `length`, from its first to its last."""
    if pieces is None or size <= pieces * length:
        digest.update(read(0, size))
        return
    for piece in range(pieces):
        digest.update(read((size - length) * piece // max(pieces - 1, 1), length))


def _spread(items: list[Any], most: int) -> list[Any]:
    return items if len(items) <= most else [items[len(items) * index // most] for index in range(most)]
