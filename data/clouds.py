"""Point clouds as scanners, spreadsheets and scripts save them."""

import math
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.errors import InputError
from data import meshes
from data.array_files import choose_array, npz_keys, read_array, reading
from data.text_lines import COMMENT, count_in, open_text, unquoted

TEXT = (".xyz", ".csv", ".tsv", ".txt", ".pts", ".asc", ".xyzn", ".xyzrgb")
SUFFIXES = (".ply", ".npy", ".npz", *TEXT)
KEYS = ("point_cloud", "points", "xyz", "vertices")  # of a .npz with several arrays
AXES = (("x", "y", "z"), ("easting", "northing", "elevation"), ("easting", "northing", "height"))
MOST_TITLE_LINES = 50


@dataclass(frozen=True)
class Cloud:
    """The points in a file, and how many were dropped."""

    points: np.ndarray  # (N, 3) float64 in the file's frame: finite and distinct, in the file's order
    not_finite: int  # points that were dropped
    duplicates: int
    prepared: bool  # a data set's own input, which is in the unit frame already


def read_cloud(path: Path) -> Cloud:
    """Read a cloud. Columns after the first three are left out, unless a header names others as x, y and z."""
    suffix = path.suffix.lower()
    prepared = False
    if suffix in TEXT:
        with reading(path):
            points = _read_text(path)
    elif suffix == ".npy":
        points = _of_array(read_array(path, most_rows=meshes.MAX_ELEMENTS), path)
    elif suffix == ".npz":
        keys = npz_keys(path)
        key = choose_array(keys, KEYS)
        if key is None:
            raise InputError(f"{path} has the arrays {', '.join(keys[:10]) or '(none)'}: name the cloud 'points'")
        points = _of_array(read_array(path, key, most_rows=meshes.MAX_ELEMENTS), path)
        prepared = "compressed_occupancies" in keys
    elif suffix in meshes.SUFFIXES:
        points = meshes.read_geometry(path).vertices
    else:
        raise InputError(f"{path} is not a point cloud: use one of {', '.join(SUFFIXES)}")
    return _usable(points, prepared)


def cloud_of(values: np.ndarray) -> Cloud:
    """What `read_cloud` would give if this array were a .npy file."""
    return _usable(_of_array(values, "the cloud"), prepared=False)


def _usable(points: np.ndarray, prepared: bool) -> Cloud:
    finite = np.ascontiguousarray(points[(np.abs(points) < 1e100).all(1)]) + 0.0  # -0.0 is 0.0
    _, first = np.unique(finite.view("V24"), return_index=True)  # as 24 bytes each, points sort much faster
    return Cloud(finite[np.sort(first)], len(points) - len(finite), len(finite) - len(first), prepared)


def _of_array(values: np.ndarray, name: Path | str) -> np.ndarray:
    """N x 3 or wider, 3 x N, an H x W x 3 range image, or records with fields x, y and z."""
    if {"x", "y", "z"} <= set(values.dtype.names or ()):
        values = np.stack([values[axis].ravel() for axis in "xyz"], axis=1)
    values = values.squeeze() if values.ndim > 2 else values
    if values.ndim == 2 and 3 <= len(values) <= 9 < values.shape[1]:
        values = values.T
    if values.dtype.kind not in "fiu" or values.ndim not in (2, 3) or values.shape[-1] < 3:
        raise InputError(f"{name} holds {values.dtype} of shape {values.shape}, not N x 3 numbers")
    return values[..., :3].reshape(-1, 3).astype(np.float64)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    if path.stat().st_size > meshes.MAX_BYTES:
        raise ValueError(f"it is over the limit of {meshes.MAX_BYTES // 2**30} GiB")
    if count_in(path, b"\n") > meshes.MAX_ELEMENTS + MOST_TITLE_LINES:
        raise ValueError(f"it is over the limit of {meshes.MAX_ELEMENTS:,} lines")
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            line = unquoted(line).strip("\n \0\x1a")
            if line.strip(",;\t"):  # not a row of empty cells
                yield number, line


@dataclass(frozen=True)
class _Dialect:
    separator: str | None  # None is any run of spaces

    @classmethod
    def of(cls, line: str) -> "_Dialect":
        """Commas part the columns only if nothing else does: they may be decimal commas."""
        if ";" in line:
            return cls(";")
        if line.count("\t") >= 2 and not re.search(r",\t|\t\t+\S+\t\t", line):
            return cls("\t")
        return cls("," if "," in line and (len(line.split()) < 3 or re.search(r",\s|\s,", line)) else None)

    def cells(self, line: str) -> list[str]:
        return (line if self.separator == "," else line.replace(",", ".")).split(self.separator)


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        if cell.strip().lower() in ("", "na", "n/a", "#n/a", "null", "none", "-nan(ind)"):
            return math.nan
        raise


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _columns(titles: list[str], cells: list[str], dialect: _Dialect) -> list[int]:
    """Of x, y and z, given the lines above the first point and that point's cells."""
    for title in reversed(titles):
        title = re.sub(r"\(.*?\)|\[.*?\]", "", title.lstrip("/# ").lower())  # units
        separator = dialect.separator if (dialect.separator or " ") in title else _Dialect.of(title).separator
        names = [re.split(r"[.:]", name.strip())[-1].removesuffix("_m") for name in title.split(separator)]
        for axes in AXES:
            if set(axes) <= set(names):
                unnamed = len(cells) == len(names) + 1 and cells[0].isdecimal() and bool(cells[-1].strip())
                return [names.index(axis) + unnamed for axis in axes]  # R writes no title above its row numbers
    numeric = [index for index, cell in enumerate(cells) if _is_number(cell)]
    if len(numeric) < 3 < len(cells):
        raise ValueError("its first point lacks a number: mend it, or add a header line that names the columns x, y, z")
    return numeric[:3] if len(numeric) >= 3 else [0, 1, 2]


def _read_text(path: Path) -> np.ndarray:
    titles: list[str] = []
    coordinates = array("d")
    columns = None
    for number, line in _lines(path):
        comment = line.lstrip().startswith("//") or COMMENT.match(line.lstrip())
        if columns is None:
            dialect = _Dialect.of(line)
            cells = dialect.cells(line)
            numbers = [cell for cell in cells if _is_number(cell)]
            damaged = len(numbers) == 2 < len(cells) and all("." in number for number in numbers)  # so it is no title
            if comment or (len(numbers) < 3 and not damaged):
                titles.append(line)
                if sum(not title.startswith(("#", "//")) for title in titles) > MOST_TITLE_LINES:
                    break
                continue
            columns = _columns(titles, cells, dialect)
            x, y, z = columns
        if not comment:
            cells = dialect.cells(line)
            try:
                coordinates.extend((_number(cells[x]), _number(cells[y]), _number(cells[z])))
            except (ValueError, IndexError):
                raise ValueError(f"line {number} is not a point like the others: {line[:60]!r}") from None
            if len(coordinates) > 3 * meshes.MAX_ELEMENTS:
                raise ValueError(f"it is over the limit of {meshes.MAX_ELEMENTS:,} points")
    if columns is None:
        raise ValueError("it has no lines of three or more numbers")
    points = np.array(coordinates).reshape(-1, 3)
    if len(points) > 2 and points[0, 0] in (0, 1) and (np.diff(points[:, 0]) == 1).all():
        raise ValueError("its first column counts the rows: add a header line that names the columns x, y and z")
    return points
