"""Image data sets in parquet files, as the Hugging Face hub holds them. A column has each image's encoded bytes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from common.errors import InputError, require
from data.array_files import reading
from data.image_sets.file_names import class_number
from data.image_sets.sources import Encoded, Layout, Source, by_split
from data.images import Packed

LABEL_COLUMNS = ("label", "labels", "fine_label")  # the last is CIFAR-100's
NO_LABEL = (None, -1)  # the hub's test splits often have -1
ROWS_AT_A_TIME = 64


def parquet_layout(files: list[Path]) -> Layout:
    """The files' names give the splits, and their metadata the names of the classes."""
    splits = by_split(files)
    for split, shards in splits.items():
        folders = sorted({str(shard.parent) for shard in shards})
        if len(folders) > 1:  # such as two configurations of a data set
            raise InputError(f"{folders[0]} and {folders[1]} both hold parquet files for {split}: give one of them")

    with _opened(files[0]) as file:
        schema = file.schema_arrow
        about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        _, label_column = _columns(schema)
    classes = about.get("info", {}).get("features", {}).get(label_column, {}).get("names", ())
    sources = {
        split: Source.packed(shards, partial(_unpack, shards, len(classes)), partial(_count, shards))
        for split, shards in splits.items()
    }
    return Layout("parquet", sources, tuple(map(str, classes)))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    parquet = require("pyarrow.parquet", "pyarrow")
    with reading(path), parquet.ParquetFile(path) as file:
        yield file


def holds_images(path: Path) -> bool:
    """False for a table of captions or other metadata."""
    with _opened(path) as file:
        return bool(_image_columns(file.schema_arrow))


def _image_columns(schema: Any) -> list[str]:
    types = require("pyarrow").types
    structs = [column.name for column in schema if types.is_struct(column.type) and "bytes" in column.type.names]
    plain = [column.name for column in schema if types.is_binary(column.type) or types.is_large_binary(column.type)]
    return structs + plain


def _columns(schema: Any) -> tuple[str, str | None]:
    """The names of the first column of images, and of the column of labels if there is one."""
    types = require("pyarrow").types
    images = _image_columns(schema)
    if not images:
        raise ValueError(f"none of its columns ({', '.join(schema.names)}) holds the bytes of image files")
    numbers = [column.name for column in schema if types.is_integer(column.type)]
    return images[0], next((name for name in LABEL_COLUMNS if name in numbers), None)


def _count(shards: list[Path]) -> int:
    count = 0
    for path in shards:
        with _opened(path) as file:
            count += file.metadata.num_rows
    return count


def _unpack(shards: list[Path], named_classes: int) -> Encoded:
    for path in shards:
        with _opened(path) as file:
            image_column, label_column = _columns(file.schema_arrow)
            batches = file.iter_batches(ROWS_AT_A_TIME, columns=list(filter(None, [image_column, label_column])))
            for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                cell = row[image_column]
                contents = cell["bytes"] if isinstance(cell, dict) else cell
                damage = "it holds no image, at most the path of one" if contents is None else ""
                stored = row.get(label_column)
                label = None if stored in NO_LABEL else class_number(stored, f"row {number}")
                if label is not None and 0 < named_classes <= label:
                    raise ValueError(f"row {number} has the label {label}, and there are {named_classes} classes")
                yield Packed(f"{path}, row {number}", contents or b"", damage), label
