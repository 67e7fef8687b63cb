"""The whole PLY format: any elements, and lists of any length in any of them.

trimesh takes only part of it, and the libraries that take all of it are copyleft, or round coordinates to float32.
"""

import re
import struct
from typing import IO, NamedTuple

import numpy as np

MOST_HEADER_BYTES = 2**22

# struct's and numpy's code for each of PLY's types.
TYPES = {
    **{"char": "b", "uchar": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I", "float": "f", "double": "d"},
    **{"int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I", "int64": "q"},
    **{"uint64": "Q", "float32": "f", "float64": "d"},
}
Columns = dict[str, np.ndarray | list[tuple[float, ...]]]  # by property. Lists of unequal lengths stay Python's.


class Property(NamedTuple):
    """A column of an element. Its types have their byte order in front, as in <f."""

    name: str
    kind: str
    length_kind: str | None  # if it is a list


def read_ply(file: IO[bytes], most_rows: int) -> dict[str, Columns]:
    """Each element's columns, by its name. Raises ValueError for a damaged file."""
    parts = re.split(
        rb"(?m)^end_header[ \t]*\r?\n", file.read(MOST_HEADER_BYTES).removeprefix(b"\xef\xbb\xbf"), maxsplit=1
    )
    if len(parts) != 2 or parts[0][:3].lower() != b"ply":
        raise ValueError("it has no PLY header")
    header, body = parts
    is_text = re.search(rb"(?m)^format\s+ascii", header) is not None
    order = ">" if re.search(rb"(?m)^format\s+binary_big", header) else "<"

    elements: list[tuple[str, int, list[Property]]] = []
    for keyword, *words in filter(None, (line.split() for line in header.decode("latin-1").splitlines())):
        if keyword == "element":
            elements.append((words[0], int(words[1]), []))
            if not 0 <= int(words[1]) <= most_rows:
                raise ValueError(f"it claims {int(words[1]):,} of {words[0]}, and the limit is {most_rows:,}")
        elif keyword == "property":
            # Text has all its digits, whatever the header says: survey coordinates need them.
            kinds = ["=d" if is_text else order + TYPES[word] for word in words[:-1] if word != "list"]
            elements[-1][2].append(Property(words[-1], kinds[-1], kinds[0] if words[0] == "list" else None))
    body += file.read()
    if is_text:  # from here on it is a binary file of doubles
        body = np.fromstring(body.strip(b" \t\r\n\0\x1a"), sep=" ").tobytes()

    columns = {}
    offset = 0
    for name, count, properties in elements:
        if count and properties:
            columns[name], offset = _read_element(body, offset, count, properties)
    if is_text and offset != len(body):
        raise ValueError("it has more numbers than its header describes")
    return columns


def _read_row(body: bytes, offset: int, properties: list[Property]) -> tuple[list[tuple[float, ...]], int]:
    row = []
    for _, kind, length_kind in properties:
        length = 1
        if length_kind:
            length = int(struct.unpack_from(length_kind, body, offset)[0])
            offset += struct.calcsize(length_kind)
        row.append(struct.unpack_from(f"{kind[0]}{length}{kind[1]}", body, offset))
        offset += length * struct.calcsize(kind)
    return row, offset


def _read_element(body: bytes, offset: int, count: int, properties: list[Property]) -> tuple[Columns, int]:
    """All at once if every row's lists are as long as the first row's, else row by row."""
    first, _ = _read_row(body, offset, properties)
    fields: list[tuple[str, str, tuple[int, ...]]] = []
    lengths = {}
    for (name, kind, length_kind), values in zip(properties, first, strict=True):
        if length_kind:
            fields.append((f"length of {name}", length_kind, ()))
            lengths[f"length of {name}"] = len(values)
        fields.append((name, kind, (len(values),)))
    end = offset + count * np.dtype(fields).itemsize
    if end <= len(body):
        table = np.frombuffer(body, fields, count, offset)
        if all((table[name] == length).all() for name, length in lengths.items()):
            return {name: table[name] for name, _, _ in properties}, end

    rows = []
    for _ in range(count):
        row, offset = _read_row(body, offset, properties)
        rows.append(row)
    return {name: [row[index] for row in rows] for index, (name, _, _) in enumerate(properties)}, offset
