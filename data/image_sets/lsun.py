"""LSUN as it is downloaded: an LMDB database of encoded images for each category and split."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common.errors import InputError, first_line, require
from data.array_files import Labelled
from data.images import as_rgb

DATABASE = "data.mdb"  # the file in each LMDB folder


def _open(database: Path) -> Any:
    lmdb = require("lmdb")
    try:
        return lmdb.open(str(database.parent), readonly=True, lock=False)
    except lmdb.Error as error:
        raise InputError(f"cannot read {database}: {first_line(error)}") from None


def count_images(databases: Sequence[Path]) -> int:
    """From the databases' headers."""
    count = 0
    for database in databases:
        with _open(database) as environment:
            count += environment.stat()["entries"]
    return count


def read_lsun(databases: Sequence[Path], labels: Sequence[int | None]) -> Labelled:
    """Every image of each database, with that database's label."""
    for database, label in zip(databases, labels, strict=True):
        with _open(database) as environment, environment.begin() as transaction:
            for key, encoded in transaction.cursor():
                try:
                    with Image.open(io.BytesIO(encoded), formats=["JPEG", "WEBP", "PNG"]) as image:
                        pixels = np.asarray(as_rgb(image))
                except (OSError, ValueError, Image.DecompressionBombError):
                    raise InputError(f"{database}: its entry {key[:60]!r} is not an image, as LSUN's are") from None
                yield pixels, label
