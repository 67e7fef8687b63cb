"""Point clouds as scanners, spreadsheets and scripts save them."""

import math
import re
from array import array
from dataclasses import dataclass, replace
from itertools import count
from operator import itemgetter
from pathlib import Path

import numpy as np

from common.errors import InputError, first_line
from data import meshes
from data.array_files import choose_array, npz_keys, read_array, reading
from data.meshes import scanner_files
from data.meshes.scanner_files import IN_DEGREES, Points, colour_bytes
from data.tables import MISSING, MOST_TITLE_LINES, Table, find_columns, is_number, plain_name, read_table
from data.text_lines import count_in, open_text
from models.surface import EMPTY, Mesh

TEXT = (".xyz", ".csv", ".tsv", ".txt", ".pts", ".asc", ".xyzn", ".xyzrgb")
SUFFIXES = (".ply", *scanner_files.SUFFIXES, ".npy", ".npz", *TEXT)
KEYS = ("point_cloud", "points", "xyz", "vertices")  # of a .npz with several arrays
# Patterns for the names of x, y and z in a header, the plainest first.
AXES = (
    tuple(f"{axis}(_?(m|cm|mm|coord|coordinate|pos|position))?" for axis in "xyz"),
    tuple(f"(p|pos|position|points?|coords?|coordinates?|vertex)_?[{names}]" for names in ("x0", "y1", "z2")),
    ("(e|east|easting)(_m)?", "(n|north|northing)(_m)?", "(z|h|elev|elevation|height|level|rl|alt|altitude)(_m)?"),
    tuple(f"(?!normal).*_{axis}" for axis in "xyz"),
)
RGB = ("(colou?r_)?r(ed|f)?", "(colou?r_)?g(reen|f)?", "(colou?r_)?b(lue|f)?")
NORMAL = tuple(f"n(ormal)?_?{axis}" for axis in "xyz")
NOT_AXES = r"|id|index|red|green|blue|intensity|n[xyz]|class|classification|label|time|timestamp"
DEGREES = ("lat(itude)?(_.*)?", "(lon|long|lng|longitude)(_.*)?")
TOTALS = {"total", "totals", "grand total", "sum", "mean", "average", "median", "min", "max", "count", "summe"}
LEAST_FOR_A_SUM = 50  # points. Among fewer, one may be the others' sum or mean by chance.


@dataclass(frozen=True)
class Cloud:
    """The points in a file, and how many were dropped."""

    points: np.ndarray  # (N, 3) float64 in the file's frame: finite and distinct, in the file's order
    not_finite: int  # points that were dropped
    duplicates: int
    prepared: bool  # a data set's own input, which is in the unit frame already
    remarks: tuple[str, ...] = ()  # what the user should know about it
    colours: np.ndarray | None = None  # (N, 3) uint8
    sensors: np.ndarray | None = None  # (S, 3): where the scanner stood, if the format says
    z_is_up: bool = False  # if the format says so
    withheld: int = 0  # points that were dropped because the file marks them as deleted or as noise
    normals: np.ndarray | None = None  # (N, 3), of any length
    seen_from: np.ndarray | None = None  # (N,): each point's index into the sensors, or -1; None if there is just one
    coordinate_system: str = ""
    faces: Mesh = EMPTY  # if the file is a mesh, whose vertices the points are


def read_cloud(path: Path, columns: str | None = None, classes: str | None = None) -> Cloud:
    """Read a cloud. In a table, x, y and z are the `columns`, or those that its header names, or the first three.

    `classes` picks points of a LAS file, as in "ground,6".
    """
    suffix = path.suffix.lower()
    wanted = scanner_files.las_classes(classes)
    if wanted and suffix not in (".las", ".laz"):
        raise InputError(f"--classes is for LAS and LAZ files, and {path} is neither")
    prepared = False
    mesh = EMPTY
    remarks: tuple[str, ...] = ()
    if suffix in TEXT:
        with reading(path):
            found, remarks = _read_text(path, columns)
    elif suffix in scanner_files.SUFFIXES:
        with reading(path):
            found = scanner_files.read_scanner_file(path, meshes.MAX_ELEMENTS, wanted)
    elif suffix == ".ply":
        with reading(path):
            mesh, colours, normals = meshes.read_ply_scan(path)
        found = Points(mesh.vertices, None if colours is None else colour_bytes(colours), normals=normals)
    elif suffix == ".npy":
        found = _of_array(read_array(path, most_rows=meshes.MAX_ELEMENTS), path)
    elif suffix == ".npz":
        keys = npz_keys(path)
        key = choose_array(keys, KEYS)
        if key is None:
            raise InputError(f"{path} has the arrays {', '.join(keys[:10]) or '(none)'}: name the cloud 'points'")
        found = _of_array(read_array(path, key, most_rows=meshes.MAX_ELEMENTS), path)
        if "normals" in keys:
            normals = read_array(path, "normals", most_rows=meshes.MAX_ELEMENTS)
            found = found._replace(normals=_normals_among(normals) if normals.shape == found.points.shape else None)
        prepared = "compressed_occupancies" in keys
    elif suffix in meshes.SUFFIXES:
        mesh = meshes.read_geometry(path)
        found = Points(mesh.vertices)
    else:
        raise InputError(f"{path} is not a point cloud: use one of {', '.join(SUFFIXES)}")
    return replace(_usable(found, prepared), remarks=remarks, faces=mesh if len(mesh.triangles) else EMPTY)


def cloud_of(values: np.ndarray) -> Cloud:
    """What `read_cloud` would give if this array were a .npy file."""
    return _usable(_of_array(values, "the cloud"), prepared=False)


def _usable(found: Points, prepared: bool) -> Cloud:
    finite = np.flatnonzero((np.abs(found.points) < 1e100).all(1))
    points = np.ascontiguousarray(found.points[finite]) + 0.0  # -0.0 is 0.0
    first = np.sort(np.unique(points.view("V24"), return_index=True)[1])  # as 24 bytes each, points sort much faster
    return Cloud(
        points[first],
        not_finite=len(found.points) - len(finite),
        duplicates=len(finite) - len(first),
        prepared=prepared,
        colours=None if found.colours is None else found.colours[finite[first]],
        sensors=found.sensors,
        z_is_up=found.z_is_up,
        withheld=found.withheld,
        normals=None if found.normals is None else found.normals[finite[first]].astype(np.float64),
        seen_from=None if found.seen_from is None else found.seen_from[finite[first]],
        coordinate_system=found.coordinate_system,
    )


def _of_array(values: np.ndarray, name: Path | str) -> Points:
    """N x 3 or wider, 3 x N, an H x W x 3 range image, or records with fields x, y and z."""
    if {"x", "y", "z"} <= set(values.dtype.names or ()):
        values = np.stack([values[axis].ravel() for axis in "xyz"], axis=1)
    values = values.squeeze() if values.ndim > 2 else values
    if values.ndim == 2 and 3 <= len(values) <= 9 < values.shape[1]:
        values = values.T
    if values.dtype.kind not in "fiu" or values.ndim not in (2, 3) or values.shape[-1] < 3:
        raise InputError(f"{name} holds {values.dtype} of shape {values.shape}, not N x 3 numbers")
    rows = values.reshape(-1, values.shape[-1])
    return Points(rows[:, :3].astype(np.float64), normals=_normals_among(rows[:, 3:9]))


def _normals_among(columns: np.ndarray) -> np.ndarray | None:
    """The first three neighbouring columns in which most rows have length 1."""
    for start in range(columns.shape[1] - 2 if columns.dtype.kind == "f" and len(columns) else 0):
        run = columns[:, start : start + 3]
        if np.mean(np.abs(np.linalg.norm(run[:: len(run) // 1000 + 1].clip(-2, 2), axis=1) - 1) < 0.02) > 0.9:
            return run.astype(np.float64)
    return None


def _read_text(path: Path, columns: str | None) -> tuple[Points, tuple[str, ...]]:
    """The points, and remarks on them."""
    if path.stat().st_size > meshes.MAX_BYTES:
        raise ValueError(f"it is over the limit of {meshes.MAX_BYTES // 2**30} GiB")
    if count_in(path, b"\n") > meshes.MAX_ELEMENTS + MOST_TITLE_LINES:
        raise ValueError(f"it is over the limit of {meshes.MAX_ELEMENTS:,} lines")

    values = array("d")
    with open_text(path) as file:
        is_pts = path.suffix.lower() == ".pts"  # each of its scans begins with a line that counts its points
        table = read_table(("" if is_pts and line.strip().isdecimal() else line for line in file), 3, AXES)
        named = table.named(columns) if columns else next(filter(None, map(table.find, AXES)), None)
        if named is not None and len(named) != 3:
            raise ValueError(f"--columns must name three, as in --columns 2,3,4; {table.describe_columns()}")
        axes = named or _unnamed_axes(table)
        colour_columns = _perhaps_colours(table, axes, path.suffix.lower())
        others = colour_columns + _perhaps_normals(table, axes)
        if find_columns([title for index, title in enumerate(table.header) if index in axes], DEGREES):
            raise ValueError(IN_DEGREES)
        label = next(index for index in count() if index not in axes)  # the column that would name a row of totals
        totals = 0
        pick = itemgetter(*axes, *others)
        width = 3 + len(others)
        for number, cells in table.rows:
            if label < len(cells) and cells[label].strip(": ").lower() in TOTALS:
                totals += 1
                continue
            try:
                row = tuple(map(float, pick(cells)))  # the usual row, at a third of the cost
            except (ValueError, IndexError):
                row = _unusual_row(table, number, cells, axes, others)
            values.extend(row)
            if len(values) > width * meshes.MAX_ELEMENTS:
                raise ValueError(f"it is over the limit of {meshes.MAX_ELEMENTS:,} points")

    rows = np.frombuffer(values).reshape(-1, width)
    if _ends_in_totals(rows[:, :3]):
        rows = rows[:-1]
        totals += 1
    points, rest = np.hsplit(rows, [3])
    counts_rows = len(points) > 2 and (np.diff(points[:, 0]) > 0).all() and not (points[:, 0] % 1).any()
    if named is None and counts_rows and sum(map(is_number, table.first_row)) > 3:
        raise ValueError("its first column counts the rows: say which are x, y and z, as in --columns 2,3,4")
    remarks = (f"left out the totals in {totals} of its rows",) if totals else ()
    rest = np.where(np.isfinite(points).all(1, keepdims=True), rest, 0)  # a missing point may have no colour
    is_named = bool(table.header) or path.suffix.lower() == ".xyzrgb"
    colours, normals = np.hsplit(rest, [len(colour_columns)])
    return Points(points, _colours_among(colours, is_named), normals=_normals_among(normals)), remarks


def _ends_in_totals(points: np.ndarray) -> bool:
    """Whether the last row is the sum or the mean of the others, as a spreadsheet adds it."""
    others = points[:-1][(np.abs(points[:-1]) < 1e100).all(1)]
    if len(others) < LEAST_FOR_A_SUM:
        return False
    rounding = 1e-3 * np.ptp(others, axis=0).max()
    is_sum = np.allclose(points[-1], others.sum(0), rtol=1e-3, atol=10 * rounding)
    return is_sum or np.allclose(points[-1], others.mean(0), rtol=0, atol=rounding)


def _unusual_row(table: Table, number: int, cells: list[str], axes: list[int], others: list[int]) -> tuple[float, ...]:
    """A row with decimal commas or missing values. Its point must be readable, and its colour need not be."""
    try:
        point = [table.number(cells[index]) for index in axes]
    except (ValueError, IndexError) as error:
        why = first_line(error) if isinstance(error, ValueError) else "it has too few columns"
        raise ValueError(f"line {number} is not a point like the others: {why}") from None
    try:
        return (*point, *(table.number(cells[index]) for index in others))
    except (ValueError, IndexError):
        return (*point, *(math.nan for _ in others))


def _perhaps_colours(table: Table, axes: list[int], suffix: str) -> list[int]:
    """The columns that a header names as colours. Without one: the three or four that follow x, y and z."""
    if table.header:
        return table.find(RGB) or []
    if axes != [0, 1, 2] or suffix == ".xyzn" or len(table.first_row) < 6:
        return []
    if len(table.first_row) == 7:
        return [4, 5, 6] if suffix == ".pts" else [3, 4, 5, 6]  # an intensity comes before them or after
    return [3, 4, 5]


def _perhaps_normals(table: Table, axes: list[int]) -> list[int]:
    """The columns that a header names as normals. Without one: the last three of six or more."""
    if table.header:
        return table.find(NORMAL) or []
    width = len(table.first_row)
    return list(range(width - 3, width)) if axes == [0, 1, 2] and width >= 6 else []


def _colours_among(columns: np.ndarray, is_named: bool) -> np.ndarray | None:
    """Unnamed columns could be normals too. They are colours if just one run of three is whole numbers up to 255."""
    runs = [columns[:, start : start + 3] for start in range(columns.shape[1] - 2)]
    if not is_named:
        runs = [run for run in runs if run.min() >= 0 and 1 < run.max() <= 255 and not (run % 1).any()]
    return colour_bytes(runs[0]) if len(runs) == 1 else None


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
