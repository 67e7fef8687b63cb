"""Point clouds as scanners, spreadsheets and scripts save them."""

import re
from array import array
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from common.errors import InputError, first_line
from data import meshes
from data.array_files import choose_array, npz_keys, read_array, reading
from data.tables import MISSING, MOST_TITLE_LINES, Table, find_columns, is_number, plain_name, read_table
from data.text_lines import count_in, open_text

TEXT = (".xyz", ".csv", ".tsv", ".txt", ".pts", ".asc", ".xyzn", ".xyzrgb")
SUFFIXES = (".ply", ".npy", ".npz", *TEXT)
KEYS = ("point_cloud", "points", "xyz", "vertices")  # of a .npz with several arrays
# Patterns for the names of x, y and z in a header, the plainest first.
AXES = (
    tuple(f"{axis}(_?(m|cm|mm|coord|coordinate|pos|position))?" for axis in "xyz"),
    tuple(f"(p|pos|position|points?|coords?|coordinates?|vertex)_?[{names}]" for names in ("x0", "y1", "z2")),
    ("(e|east|easting)(_m)?", "(n|north|northing)(_m)?", "(z|h|elev|elevation|height|level|rl|alt|altitude)(_m)?"),
    tuple(f"(?!normal).*_{axis}" for axis in "xyz"),
)
NOT_AXES = r"|id|index|red|green|blue|intensity|n[xyz]|class|classification|label|time|timestamp"
DEGREES = ("lat(itude)?(_.*)?", "(lon|long|lng|longitude)(_.*)?")
IN_DEGREES = "latitude and longitude are degrees, not lengths: project them to metres first, or the shape is distorted"


@dataclass(frozen=True)
class Cloud:
    """The points in a file, and how many were dropped."""

    points: np.ndarray  # (N, 3) float64 in the file's frame: finite and distinct, in the file's order
    not_finite: int  # points that were dropped
    duplicates: int
    prepared: bool  # a data set's own input, which is in the unit frame already
    remarks: tuple[str, ...] = ()  # what the user should know about it


def read_cloud(path: Path, columns: str | None = None) -> Cloud:
    """Read a cloud. In a table, x, y and z are the `columns`, or those that its header names, or the first three."""
    suffix = path.suffix.lower()
    prepared = False
    remarks: tuple[str, ...] = ()
    if suffix in TEXT:
        with reading(path):
            points, remarks = _read_text(path, columns)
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
    return replace(_usable(points, prepared), remarks=remarks)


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


def _read_text(path: Path, columns: str | None) -> tuple[np.ndarray, tuple[str, ...]]:
    """The points, and remarks on them."""
    if path.stat().st_size > meshes.MAX_BYTES:
        raise ValueError(f"it is over the limit of {meshes.MAX_BYTES // 2**30} GiB")
    if count_in(path, b"\n") > meshes.MAX_ELEMENTS + MOST_TITLE_LINES:
        raise ValueError(f"it is over the limit of {meshes.MAX_ELEMENTS:,} lines")

    coordinates = array("d")
    with open_text(path) as file:
        is_pts = path.suffix.lower() == ".pts"  # each of its scans begins with a line that counts its points
        table = read_table(("" if is_pts and line.strip().isdecimal() else line for line in file), 3, AXES)
        named = table.named(columns) if columns else next(filter(None, map(table.find, AXES)), None)
        if named is not None and len(named) != 3:
            raise ValueError(f"--columns must name three, as in --columns 2,3,4; {table.describe_columns()}")
        x, y, z = named or _unnamed_axes(table)
        for number, cells in table.rows:
            try:
                coordinates.extend((table.number(cells[x]), table.number(cells[y]), table.number(cells[z])))
            except (ValueError, IndexError) as error:
                why = first_line(error) if isinstance(error, ValueError) else "it has too few columns"
                raise ValueError(f"line {number} is not a point like the others: {why}") from None
            if len(coordinates) > 3 * meshes.MAX_ELEMENTS:
                raise ValueError(f"it is over the limit of {meshes.MAX_ELEMENTS:,} points")

    points = np.array(coordinates).reshape(-1, 3)
    counts_rows = len(points) > 2 and (np.diff(points[:, 0]) > 0).all() and not (points[:, 0] % 1).any()
    if named is None and counts_rows and sum(map(is_number, table.first_row)) > 3:
        raise ValueError("its first column counts the rows: say which are x, y and z, as in --columns 2,3,4")
    titles = [title for index, title in enumerate(table.header) if index in (x, y, z)]
    return points, (IN_DEGREES,) if find_columns(titles, DEGREES) else ()


def _unnamed_axes(table: Table) -> list[int]:
    """The first three columns of numbers, if nothing suggests that others are meant."""
    numeric = [index for index, cell in enumerate(table.first_row) if is_number(cell)]
    if len(numeric) < 3:
        numeric = [index for index, cell in enumerate(table.first_row) if is_number(cell) or cell.lower() in MISSING]
    if table.header:
        colours = table.find(("r", "g", "b")) or []
        others = [index for index, title in enumerate(table.header) if re.fullmatch(NOT_AXES, plain_name(title))]
        numeric = [index for index in numeric if index not in colours + others]
    is_in_degrees = table.find(DEGREES) is not None
    if len(numeric) < 3 or (table.header and (len(numeric) > 3 or (is_in_degrees and len(table.header) > 3))):
        remark = f". Note that {IN_DEGREES}" if is_in_degrees else ""
        raise ValueError(f"{table.describe_columns()}: say which are x, y and z, as in --columns 2,3,4{remark}")
    return numeric[:3]
