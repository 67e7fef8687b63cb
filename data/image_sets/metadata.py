"""Classes from a metadata.csv or .jsonl, as the Hugging Face hub's image folders have: `file_name` and `label`."""

import json
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator

from common.errors import InputError
from common.runtime.reading import settings
from data.array_files import reading
from data.image_sets.file_names import Tree
from data.images import SUFFIXES
from data.tables import find_columns, read_table

NAMES = ("metadata.csv", "metadata.jsonl")
COLUMNS = ("file_name", "labels?|class(_name)?|category")  # patterns


def with_listed_classes(tree: Tree, files: Iterable[str], read: Callable[[str], bytes], root: object) -> Tree:
    """The tree, with the classes that any metadata among its `files` gives in place of those of its folders."""
    listed: dict[str, str] = {}
    tables = [name for name in files if posixpath.basename(name).lower() in NAMES and "/." not in f"/{name}"]
    for table in tables if settings.data_version > 1 else []:
        with reading(f"{root}/{table}"):
            contents = read(table)
            lines = contents.decode(json.detect_encoding(contents)).splitlines()
            for image, label in _jsonl_rows(lines) if table.endswith("l") else _csv_rows(lines):
                path = posixpath.join(posixpath.dirname(table), image.strip().replace("\\", "/"))
                listed[_normal(path)] = unicodedata.normalize("NFC", label.strip())
    if not listed:
        return tree

    class_of = {name: listed.get(_normal(name)) for names in tree.splits.values() for name in names}
    training = tree.splits.get("train", {})
    for name in training:
        if not class_of[name]:
            raise InputError(f"{root}/{tables[0]} has no label for {name}: add one, or remove the image")
    names = {str(class_of[name]) for name in training}
    classes = tuple(sorted(names, key=lambda name: name.zfill(20) if name.isdecimal() else name))
    label_of: dict[str | None, int] = {name: label for label, name in enumerate(classes)}
    splits = {split: {name: label_of.get(class_of[name]) for name in names} for split, names in tree.splits.items()}
    return Tree(splits, classes)


def _normal(path: str) -> str:
    return unicodedata.normalize("NFC", posixpath.normpath(path))


def _csv_rows(lines: list[str]) -> Iterator[tuple[str, str]]:
    """No rows if it has no column of labels, as a table of captions has not."""
    header = next((line.lower() for line in lines if re.search("file.name", line.lower())), "")
    if not re.search(rf"\b({COLUMNS[1]})\b", header):
        return
    table = read_table(lines, 1, [COLUMNS], is_value=_names_an_image)
    columns = table.find(COLUMNS)
    if columns is None:
        return
    for number, cells in table.rows:
        if len(cells) <= max(columns):
            raise ValueError(f"line {number} has too few columns")
        yield cells[columns[0]], cells[columns[1]]


def _names_an_image(cell: str) -> bool:
    return posixpath.splitext(cell.strip())[1].lower() in SUFFIXES and not any(mark in cell for mark in ";,\t")


def _jsonl_rows(lines: list[str]) -> Iterator[tuple[str, str]]:
    for line in filter(str.strip, lines):
        row = json.loads(line)
        columns = find_columns(list(row), COLUMNS) if isinstance(row, dict) else None
        if columns is not None:
            image, label = (list(row.values())[column] for column in columns)
            if isinstance(label, str | int):  # a list is no class
                yield str(image), str(label)
