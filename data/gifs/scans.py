"""A user's cloud on its way to a network."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.errors import InputError
from data import clouds
from data.gifs.shapes import SCALED
from data.inputs import list_files
from models.gifs.clouds import isolation
from models.surface import Frame

LEAST_POINTS = 50
STRAY = 6  # times the usual distance to its neighbours
FAR = 200  # times that distance. Such a point would shrink all the others to a speck, so it is always dropped.


@dataclass(frozen=True)
class Scan:
    """A cloud in the unit frame, and the way back to its own."""

    points: np.ndarray  # in the unit frame
    frame: Frame
    remarks: tuple[str, ...] = ()  # what the user should know about it


def list_clouds(folder: Path) -> list[Path]:
    """The clouds in a folder: not what else a data set holds, and not .txt files, which are mostly notes."""
    files = [path for path in list_files(folder) if path.suffix.lower() in set(clouds.SUFFIXES) - {".txt"}]
    return [path for path in files if not path.name.startswith(("labels_gifs", "split")) and SCALED not in path.name]


def stem_of(path: Path) -> str:
    """Prepared clouds all have one name, so their folder names them."""
    return path.absolute().parent.name if path.name.startswith("voxelized_point_cloud_") else path.stem


def read_scan(path: Path, outliers: float | None, columns: str | None = None) -> Scan:
    """A cloud file, cleaned and moved to the unit frame."""
    return scan_of(clouds.read_cloud(path, columns), outliers, str(path))


def scan_of(cloud: clouds.Cloud, outliers: float | None, name: str) -> Scan:
    """Drop the points that are more than `outliers` times as lonely as usual, and move the rest to the unit frame."""
    points = cloud.points
    dropped = {"not finite": cloud.not_finite, "duplicates": cloud.duplicates}
    remarks = list(cloud.remarks)
    if len(points) >= LEAST_POINTS:
        apart = isolation(points)
        strays = int(((apart > STRAY) & (apart <= FAR)).sum())
        if not outliers:
            points = points[apart <= FAR]
            dropped["far from all others"] = int((apart > FAR).sum())
        if outliers:
            points = points[apart <= outliers]
            dropped["outliers"] = int((apart > outliers).sum())
        elif strays:
            remarks.append(f"{strays:,} points lie far from all others and may grow surfaces; --outliers 2 drops them")
    if len(points) < LEAST_POINTS:
        raise InputError(f"{name} has {len(points)} usable points, and a surface needs at least {LEAST_POINTS}")
    if any(dropped.values()):
        remarks.insert(0, "dropped " + ", ".join(f"{count:,} {why}" for why, count in dropped.items() if count))

    frame = Frame() if cloud.prepared else Frame.around(points)
    points = frame.to_unit(points)
    if len(np.unique((points * 100).astype(int) @ (1, 2**8, 2**16))) < LEAST_POINTS // 5:
        raise InputError(f"{name} is a few specks far apart, as when coordinates in two frames are mixed: split it")
    outside = int((np.abs(points) > 0.501).any(1).sum())
    if outside:
        remarks.append(f"{outside:,} points lie outside the unit box, where a prepared cloud should be")
    return Scan(points, frame, tuple(remarks))
