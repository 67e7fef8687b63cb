"""Reading and writing triangle meshes.

OBJ, OFF and PLY have our own readers, because each library tried misreads some valid file. trimesh reads the rest.
"""

import io
import os
import re
import struct
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import InputError, first_line, require
from common.runtime.files import Opener, atomic_write
from data.meshes.glb import glb_bytes
from data.meshes.ply import TYPES, read_ply
from data.text_lines import count_in, open_text
from models.surface import EMPTY, Mesh, joined, unit

SUFFIXES = (".obj", ".off", ".ply", ".stl", ".glb", ".gltf")
MAX_BYTES = 2**31
HEADER_BYTES = 2**22  # read first, to check what a file claims
MAX_ELEMENTS = 20_000_000  # vertices, points or triangles
PLY_COLOURS = (("red", "green", "blue"), ("diffuse_red", "diffuse_green", "diffuse_blue"), ("r", "g", "b"))
NORMALS = (("nx", "ny", "nz"), ("normal_x", "normal_y", "normal_z"))
SPLAT_COLOURS = ("f_dc_0", "f_dc_1", "f_dc_2")  # a Gaussian splat's: the constant term of its spherical harmonics
FARTHEST_STL = 30  # times its own size from the origin
FIRST_HARMONIC = 0.28209479  # 1 / (2 sqrt(pi))


def read_mesh(path: str | os.PathLike[str]) -> Mesh:
    """(vertices, triangles) in the file's own frame: (V, 3) float64 and (T, 3) int64. Polygons become fans."""
    mesh = read_geometry(Path(path))
    if not len(mesh.triangles):
        raise InputError(f"{path} has no triangles")
    if not np.isfinite(mesh.vertices).all(1)[mesh.triangles].all():
        raise InputError(f"{path} has a vertex that is not a finite number")
    return mesh


def read_geometry(path: Path) -> Mesh:
    """Like `read_mesh`, but there may be only vertices, and they may be NaN."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path} is not a mesh file: use one of {', '.join(SUFFIXES)}")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES // 2**30} GiB")
        if suffix == ".obj":
            vertices, triangles = _read_obj(path)
        elif suffix == ".off":
            vertices, triangles = _read_off(path)
        elif suffix == ".ply":
            (vertices, triangles), _, _ = read_ply_scan(path)
        else:
            vertices, triangles = _read_with_trimesh(path)
        _check_count(max(len(vertices), len(triangles)))
        if triangles.size and not 0 <= triangles.min() <= triangles.max() < len(vertices):
            raise ValueError(f"a face names a vertex beyond its {len(vertices):,}")
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}") from None
    return Mesh(vertices, triangles)


def _check_count(count: int) -> None:
    if not 0 <= count <= MAX_ELEMENTS:
        raise ValueError(f"it claims {count:,} vertices or faces, and the limit is {MAX_ELEMENTS:,}")


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and words, without comments. Names in the file may be in any encoding."""
    with open_text(path) as file:
        words: list[str] = []
        for number, line in enumerate(file, 1):
            words += line.partition("#")[0].split()
            if words and words[-1] == "\\":  # the record goes on in the next line
                words.pop()
            elif words:
                yield number, words
                words = []


def _fan(polygon: Sequence[int]) -> list[int]:
    """The corners of triangles that cover a polygon and share its first corner."""
    corners: list[int] = []
    for index in range(2, len(polygon)):
        corners += (polygon[0], polygon[index - 1], polygon[index])
    return corners


def _mesh(coordinates: Sequence[float], corners: Sequence[int]) -> Mesh:
    return Mesh(np.array(coordinates, np.float64).reshape(-1, 3), np.array(corners, np.int64).reshape(-1, 3))


def _read_obj(path: Path) -> Mesh:
    _check_count(max(count_in(path, start) for start in (b"\nv ", b"\nf ")))
    coordinates = array("d")
    corners = array("q")
    for number, (kind, *words) in _lines(path):
        try:
            if kind == "v":
                x, y, z = words[:3]
                coordinates.extend((float(x), float(y), float(z)))
            elif kind == "f":  # counted from 1, or back from the last vertex so far
                named = [int(word.partition("/")[0]) for word in words]
                corners.extend(_fan([index - 1 if index >= 0 else index + len(coordinates) // 3 for index in named]))
        except ValueError:
            raise ValueError(f"line {number} is not a valid {'vertex' if kind == 'v' else 'face'}") from None
    return _mesh(coordinates, corners)


def _read_off(path: Path) -> Mesh:
    lines = (words for _, words in _lines(path))
    pending: list[str] = []

    def take(count: int, ends_line: bool = True) -> list[str]:
        """A record may span lines. What is left of its last line is a colour or a normal."""
        while len(pending) < count:
            words = next(lines, None)
            if words is None:
                raise ValueError("it ends before all the vertices and faces that its header counts")
            pending.extend(words)
        taken = pending[:count]
        if ends_line:
            pending.clear()
        else:
            del pending[:count]
        return taken

    (first_word,) = take(1, ends_line=False)
    magic = re.fullmatch(r"(?:ST)?C?N?OFF(\d*)", first_word)
    if not magic:
        raise ValueError("it does not start with OFF")
    if magic[1]:  # ModelNet's files have no space between OFF and the first count
        pending.insert(0, magic[1])
    vertices, faces = map(int, take(2))
    _check_count(vertices)
    _check_count(faces)
    coordinates = array("d")
    corners = array("q")
    for _ in range(vertices):
        coordinates.extend(map(float, take(3)))
    for _ in range(faces):
        sides = int(take(1, ends_line=False)[0])
        _check_count(sides)
        corners.extend(_fan(list(map(int, take(sides)))))
    return _mesh(coordinates, corners)


def read_ply_scan(path: Path) -> tuple[Mesh, np.ndarray | None, np.ndarray | None]:
    """The mesh, and its vertices' colours (in the file's own range) and normals, if it has any. Raises ValueError."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES // 2**30} GiB")
    try:
        with path.open("rb") as file:
            elements = read_ply(file, MAX_ELEMENTS)
    except struct.error:
        raise ValueError("it ends before all the vertices and faces that its header counts") from None
    except LookupError as error:
        raise ValueError(f"its header is damaged ({error})") from None
    columns = {
        name.lower(): values for name, values in elements.get("vertex", dict.fromkeys("xyz", np.empty(0))).items()
    }
    if not {"x", "y", "z"} <= columns.keys():
        raise ValueError(f"its vertices have {', '.join(columns)}, but not x, y and z")
    vertices = np.stack([np.asarray(columns[axis], np.float64).ravel() for axis in "xyz"], axis=1)

    faces = elements.get("face", {})
    polygons: Any = faces.get("vertex_indices", faces.get("vertex_index", []))
    if isinstance(polygons, np.ndarray):  # all have the same number of corners
        corners = polygons[:, _fan(range(polygons.shape[1]))]
    else:
        corners = np.array([corner for polygon in polygons for corner in _fan(polygon)])
    mesh = Mesh(vertices, np.nan_to_num(corners, nan=-1).astype(np.int64).reshape(-1, 3))

    def first_of(*choices: Sequence[str]) -> np.ndarray | None:
        names = next((names for names in choices if columns.keys() >= set(names)), None)
        return np.stack([np.asarray(columns[name]).ravel() for name in names], axis=1) if names else None

    colours = first_of(*PLY_COLOURS)
    harmonics = first_of(SPLAT_COLOURS)
    if colours is None and harmonics is not None:
        colours = np.nan_to_num(0.5 + FIRST_HARMONIC * harmonics).clip(0, 1)
    return mesh, colours, first_of(*NORMALS)


def _read_with_trimesh(path: Path) -> Mesh:
    trimesh = require("trimesh")
    kind = path.suffix.lower().removeprefix(".")
    with path.open("rb") as file:
        contents = file.read(HEADER_BYTES)
        if kind == "stl" and len(contents) >= 84 and b"facet" not in contents[:1000]:
            # Binary: an 80-byte title, the count, and 50 bytes for each triangle.
            (count,) = struct.unpack_from("<I", contents, 80)
            if path.stat().st_size != 84 + 50 * count:
                raise ValueError(f"its size does not fit the {count:,} triangles that its header counts")
            _check_count(count)
        contents += file.read()
    compression = re.search(rb'"(KHR_draco_mesh_compression|(?:EXT|KHR)_meshopt_compression)"', contents)
    if compression and kind != "stl":  # trimesh would give zeros
        raise ValueError(f"it is compressed with {compression[1].decode()}: export it without Draco or meshopt")
    try:
        near = trimesh.resolvers.FilePathResolver(str(path))  # a .gltf keeps its numbers in a file beside it
        scene = trimesh.load_scene(io.BytesIO(contents), kind, resolver=near, process=False, skip_materials=True)
        placed = [(scene.geometry[name], matrix) for matrix, name in map(scene.graph.get, scene.graph.nodes_geometry)]
    except MemoryError:
        raise
    except Exception as error:  # what a damaged file raises depends on where the damage is
        raise ValueError(f"it is damaged, or not a {kind.upper()} file ({first_line(error)})") from None
    _check_count(sum(max(len(part.vertices), len(getattr(part, "faces", ()))) for part, _ in placed))
    return joined([EMPTY, *(_placed(part, matrix) for part, matrix in placed)])


def _placed(part: Any, matrix: np.ndarray) -> Mesh:
    """A part of a scene, moved to its place by the 4 x 4 `matrix`."""
    vertices = np.asarray(part.vertices, np.float64)
    triangles = np.asarray(getattr(part, "faces", ()), np.int64)  # a point cloud has none
    return Mesh(vertices @ matrix[:3, :3].T + matrix[:3, 3], triangles.reshape(-1, 3))


def write_mesh(
    path: Path,
    mesh: Mesh,
    note: str = "",
    normals: np.ndarray | None = None,
    colours: np.ndarray | None = None,
    up: tuple[float, float, float] = (0, 1, 0),
    open_file: Opener = atomic_write,
) -> None:
    """As OBJ, OFF, binary PLY, GLB or STL, by the suffix, and to a tiny share of the mesh's size.

    All but OFF start with the `note`, which is one line, and hold the vertices' `normals` and uint8 `colours`, (V, 3).
    An STL has no room for those two, and may be moved: see `stl_origin`. Only a GLB has an `up`.
    """
    vertices, triangles = mesh
    digits = _digits_needed(vertices)
    point = f"%.{digits}g %.{digits}g %.{digits}g"
    with open_file(path, durable=False) as file:
        if path.suffix == ".ply":
            file.writelines(_binary_ply(mesh, note, normals, colours))
        elif path.suffix == ".glb":
            file.write(glb_bytes(mesh, note, normals, colours, up))
        elif path.suffix == ".stl":
            file.writelines(_binary_stl(mesh, note))
        elif path.suffix == ".off":
            file.write(f"OFF\n{len(vertices)} {len(triangles)} 0\n".encode())
            file.writelines(_rows(f"{point}\n", vertices))
            file.writelines(_rows("3 %d %d %d\n", triangles))
        else:
            file.write(f"# {note}\n".encode())
            file.writelines(_obj_lines(mesh, point, normals, colours))


def stl_origin(vertices: np.ndarray) -> np.ndarray:
    """What is taken off the coordinates in an STL. It is 0, unless they are so far out that float32 would blur them."""
    if not len(vertices) or np.abs(vertices).max() < FARTHEST_STL * np.ptp(vertices, axis=0).max():
        return np.zeros(3)
    digits = -int(np.floor(np.log10(np.ptp(vertices, axis=0).max())))
    return vertices.min(0).round(digits)


def _binary_stl(mesh: Mesh, note: str) -> list[bytes]:
    origin = stl_origin(mesh.vertices)
    if origin.any():
        note = "{}: add {:.12g} {:.12g} {:.12g}".format(note.partition(":")[0], *origin)
    facets = np.zeros(len(mesh.triangles), [("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])
    facets["normal"] = unit(mesh.area_vectors())
    facets["corners"] = (mesh.vertices - origin)[mesh.triangles]
    return [note.encode()[:80].ljust(80), struct.pack("<I", len(facets)), facets.tobytes()]


def _obj_lines(mesh: Mesh, point: str, normals: np.ndarray | None, colours: np.ndarray | None) -> Iterator[bytes]:
    """`point` is the format of a vertex. Its colour follows on the same line, as MeshLab and Blender expect."""
    if colours is None:
        yield from _rows(f"v {point}\n", mesh.vertices)
    else:
        yield from _rows(f"v {point} %.4f %.4f %.4f\n", np.hstack([mesh.vertices, colours / 255]))
    if normals is None:
        yield from _rows("f %d %d %d\n", mesh.triangles + 1)
    else:
        yield from _rows("vn %.4f %.4f %.4f\n", normals)
        yield from _rows("f %d//%d %d//%d %d//%d\n", (mesh.triangles + 1).repeat(2, axis=1))


def _digits_needed(vertices: np.ndarray) -> int:
    size = np.ptp(vertices, axis=0).max() if len(vertices) else 0
    if not size:
        return 17  # all that a float64 has
    sizes_from_origin = max(np.abs(vertices).max() / size, 1)
    return min(9 + int(np.log10(sizes_from_origin) + 1), 17)


def _binary_ply(mesh: Mesh, note: str, normals: np.ndarray | None, colours: np.ndarray | None) -> list[bytes]:
    groups = [
        (("x", "y", "z"), "double", mesh.vertices),
        (("nx", "ny", "nz"), "float", normals),
        (("red", "green", "blue"), "uchar", colours),
    ]
    columns = [
        (name, kind, values[:, index])
        for names, kind, values in groups
        if values is not None
        for index, name in enumerate(names)
    ]
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"comment {note}",
        f"element vertex {len(mesh.vertices)}",
        *(f"property {kind} {name}" for name, kind, _ in columns),
        f"element face {len(mesh.triangles)}",
        "property list uchar int vertex_indices",
        "end_header\n",
    ]
    vertices = np.empty(len(mesh.vertices), [(name, f"<{TYPES[kind]}") for name, kind, _ in columns])
    for name, _, values in columns:
        vertices[name] = values
    faces = np.empty(len(mesh.triangles), [("sides", "u1"), ("corners", "<i4", 3)])
    faces["sides"] = 3
    faces["corners"] = mesh.triangles
    return ["\n".join(header).encode(), vertices.tobytes(), faces.tobytes()]


def _rows(line: str, rows: np.ndarray) -> Iterator[bytes]:
    """Each row in the format `line`. One % for a whole block is several times faster than one for each row."""
    for start in range(0, len(rows), 2**16):
        block = rows[start : start + 2**16]
        yield (line * len(block) % tuple(block.ravel().tolist())).encode()
