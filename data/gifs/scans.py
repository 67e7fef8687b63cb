"""A user's cloud on its way to a network."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.spatial import ConvexHull, KDTree, QhullError

from common.errors import InputError
from data.gifs.shapes import SCALED
from data.inputs import list_files
from data.meshes import clouds
from data.meshes.scanner_files import IN_DEGREES
from models.gifs.clouds import isolation, spacing, strays
from models.gifs.evidence import Normals, usable_normals
from models.surface import Frame, Mesh

LEAST_POINTS = 50
FAR = 200  # times the usual distance to its neighbours. Such a point is dropped even when strays are kept.
LEAST_SPACING = 2e-6  # in the unit frame: the lattice can be no finer
LEAST_FOOTING = 0.2
FACE_SAMPLES = 30_000  # on a whole mesh, of which those near a vertex are left out
FARTHEST_SENSOR = 5  # from the unit frame's centre. Further off, it is merely the origin of survey coordinates.


@dataclass(frozen=True)
class Scan:
    """A cloud in the unit frame, and the way back to its own."""

    points: np.ndarray  # in the unit frame
    frame: Frame
    remarks: tuple[str, ...] = ()  # what the user should know about it
    colours: np.ndarray | None = None  # (N, 3) uint8
    sensors: np.ndarray | None = None  # (S, 3) in the unit frame: where the scanner stood
    up: tuple[float, float, float] = (0, 1, 0)  # as far as it can be told
    seen_from: np.ndarray | None = None  # (N,): with sensors, each point's index into them, or -1
    normals: Normals | None = None  # the file's, if they say which side is the outside
    coordinate_system: str = ""


def list_clouds(folder: Path) -> list[Path]:
    """The clouds in a folder: not what else a data set holds, and not .txt files, which are mostly notes."""
    files = [path for path in list_files(folder) if path.suffix.lower() in set(clouds.SUFFIXES) - {".txt"}]
    return [path for path in files if not path.name.startswith(("labels_gifs", "split")) and SCALED not in path.name]


def stem_of(path: Path) -> str:
    """Prepared clouds all have one name, so their folder names them."""
    return path.absolute().parent.name if path.name.startswith("voxelized_point_cloud_") else path.stem


def read_scan(
    path: Path,
    outliers: float | None,
    columns: str | None = None,
    keep_strays: bool = False,
    classes: str | None = None,
) -> Scan:
    """A cloud file, cleaned and moved to the unit frame."""
    cloud = with_faces_sampled(clouds.read_cloud(path, columns, classes))
    return scan_of(cloud, outliers, str(path), keep_strays)


def with_faces_sampled(cloud: clouds.Cloud) -> clouds.Cloud:
    """A mesh's vertices, and more points on its large faces: a CAD model has vertices only at its edges."""
    vertices, triangles = cloud.faces
    usable = np.flatnonzero((np.abs(vertices) < 1e100).all(1))
    faces = Mesh(vertices, triangles[np.isin(triangles, usable).all(1)])
    area = faces.areas().sum()
    if not area:
        return cloud

    samples, directions = faces.sample(FACE_SAMPLES, np.random.default_rng(0))
    gaps, nearest = KDTree(cloud.points, balanced_tree=False).query(samples)
    is_new = gaps > math.sqrt(area / FACE_SAMPLES)
    if not is_new.any():
        return cloud
    directions = directions[is_new]
    nearest = nearest[is_new]

    colours = None if cloud.colours is None else np.concatenate([cloud.colours, cloud.colours[nearest]])
    normals = cloud.normals
    if normals is not None:
        sides = np.sign((directions * normals[nearest]).sum(1, keepdims=True))
        normals = np.concatenate([normals, sides * directions])
    points = np.concatenate([cloud.points, samples[is_new]])
    remarks = (*cloud.remarks, f"added {len(nearest):,} points on the mesh's large faces")
    return replace(cloud, points=points, colours=colours, normals=normals, remarks=remarks, duplicates=0)


def scan_of(cloud: clouds.Cloud, outliers: float | None, name: str, keep_strays: bool = False) -> Scan:
    """Drop stray points, and move the rest to the unit frame.

    With `outliers`, a stray is any point that is that many times as lonely as is usual in the whole cloud.
    """
    kept = np.ones(len(cloud.points), bool)
    dropped = {
        "withheld or classed as noise": cloud.withheld,
        "not finite": cloud.not_finite,
        "duplicates": cloud.duplicates,
    }
    if len(cloud.points) >= LEAST_POINTS:
        if outliers:
            why = "outliers"
            kept = isolation(cloud.points) <= outliers
        elif keep_strays:
            why = "far from all others"
            kept = isolation(cloud.points) <= FAR
        else:
            why = "stray (--keep-strays keeps them)"
            kept = ~strays(cloud.points)
        dropped[why] = int((~kept).sum())
    points = cloud.points[kept]
    if len(points) < LEAST_POINTS:
        raise InputError(f"{name} has {len(points)} usable points, and a surface needs at least {LEAST_POINTS}")
    if _looks_like_degrees(points):
        raise InputError(f"{name} is far higher than it is wide, as when x and y are a place on Earth: {IN_DEGREES}")
    remarks = list(cloud.remarks)
    if any(dropped.values()):
        remarks.insert(0, "dropped " + ", ".join(f"{count:,} {why}" for why, count in dropped.items() if count))

    frame = Frame() if cloud.prepared else Frame.around(points)
    points = frame.to_unit(points)
    if spacing(points) < LEAST_SPACING:
        raise InputError(f"{name} is a few specks far apart, as when coordinates in two frames are mixed: split it")
    outside = int((np.abs(points) > 0.501).any(1).sum())
    if outside:
        remarks.append(f"{outside:,} points lie outside the unit box, where a prepared cloud should be")

    colours = None if cloud.colours is None else cloud.colours[kept]
    sensors = None if cloud.sensors is None else frame.to_unit(cloud.sensors)
    if sensors is not None and np.abs(sensors).max() > FARTHEST_SENSOR:
        sensors = None
    seen_from = None if cloud.seen_from is None else cloud.seen_from[kept]
    normals = usable_normals(points, None if cloud.normals is None else cloud.normals[kept])
    up = _up(points, sensors, cloud.z_is_up)
    return Scan(points, frame, tuple(remarks), colours, sensors, up, seen_from, normals, cloud.coordinate_system)


def _looks_like_degrees(points: np.ndarray) -> bool:
    """A degree is about 100 km, so terrain with its heights in metres becomes a needle."""
    *widths, height = np.ptp(points, axis=0)
    return max(widths) < np.abs(points[:, :2]).max() <= 360 and height > 200 * max(widths)


def _up(points: np.ndarray, sensors: np.ndarray | None, z_is_up: bool) -> tuple[float, float, float]:
    """Surveys and rooms have z up, and are flat. A camera has y up unless it looks along +z.

    An object has y up, unless it would stand much better with z up.
    """
    if z_is_up:
        return (0, 0, 1)
    if sensors is not None:
        x, y, z = (points - sensors[0]).T
        for side in (1, -1):
            if (np.hypot(x, y) < 2 * side * z).all():  # within a camera's field of view
                return (0, -side, 0)
    extents = np.diff(np.percentile(points, [1, 99], axis=0), axis=0)[0]
    if extents[2] == extents.min() < 0.5 * extents.max():
        return (0, 0, 1)
    return (0, 0, 1) if _footing(points, 2) > max(2 * _footing(points, 1), LEAST_FOOTING) else (0, 1, 0)


def _footing(points: np.ndarray, axis: int) -> float:
    """The area that its lowest points span with this axis up, as a share of its whole outline's."""
    some = points[:: len(points) // 20_000 + 1]
    heights = some[:, axis]
    level = np.delete(some, axis, axis=1)
    low, high = np.percentile(heights, [0.5, 99.5])
    try:
        return ConvexHull(level[heights < low + 0.02 * (high - low)]).volume / ConvexHull(level).volume
    except (QhullError, ValueError):  # too few points, or all on a line
        return 0.0
