"""A user's cloud on its way to a network, and its mesh on the way back."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.errors import InputError
from data import clouds
from data.gifs.preview import draw_result
from data.gifs.shapes import SCALED
from data.images import write_image
from data.inputs import list_files
from data.meshes import write_mesh
from models.gifs.clouds import isolation
from models.gifs.surface import Frame, Mesh
from models.gifs.topology import counts

LEAST_POINTS = 50
MARK = "made by train_gifs.py"
STRAY = 6  # times the usual distance to its neighbours


@dataclass(frozen=True)
class Scan:
    points: np.ndarray  # in the unit frame
    frame: Frame
    remarks: tuple[str, ...] = ()  # what the user should know about it


def list_clouds(folder: Path) -> list[Path]:
    """Not what else a data set's folders hold, and not .txt files, which are mostly notes."""
    files = [path for path in list_files(folder) if path.suffix.lower() in set(clouds.SUFFIXES) - {".txt"}]
    return [path for path in files if not path.name.startswith(("labels_gifs", "split")) and SCALED not in path.name]


def stem_of(path: Path) -> str:
    """Prepared clouds all have one name, so their folder names them."""
    return path.absolute().parent.name if path.name.startswith("voxelized_point_cloud_") else path.stem


def read_scan(path: Path, outliers: float | None) -> Scan:
    cloud = clouds.read_cloud(path)
    points, dropped = cloud.points, {"not finite": cloud.not_finite, "duplicates": cloud.duplicates}
    remarks = []
    if len(points) >= LEAST_POINTS:
        apart = isolation(points)
        if outliers:
            points, dropped["outliers"] = points[apart <= outliers], int((apart > outliers).sum())
        elif strays := int((apart > STRAY).sum()):
            remarks.append(f"{strays:,} points lie far from all others and may grow surfaces; --outliers 2 drops them")
    if len(points) < LEAST_POINTS:
        raise InputError(f"{path} has {len(points)} usable points, and a surface needs at least {LEAST_POINTS}")
    if any(dropped.values()):
        remarks.insert(0, "dropped " + ", ".join(f"{count:,} {why}" for why, count in dropped.items() if count))
    frame = Frame() if cloud.prepared else Frame.around(points)
    points = frame.to_unit(points)
    if outside := int((np.abs(points) > 0.501).any(1).sum()):
        remarks.append(f"{outside:,} points lie outside the unit box, where a prepared cloud should be")
    return Scan(points, frame, tuple(remarks))


def check_outputs(paths: list[Path]) -> None:
    """A mesh may replace only one of ours: a scan or a model with the same name is not to be lost."""
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            if MARK.encode() not in file.read(200):
                raise InputError(f"{path} is there, and train_gifs.py did not write it: choose another --output")


def write_result(path: Path, scan: Scan, mesh: Mesh) -> str:
    """The mesh in the scan's own frame, and its preview. Returns a description."""
    described = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts(mesh).items())
    write_mesh(path, Mesh(scan.frame.to_file(mesh.vertices), mesh.triangles), note=f"{MARK}: {described}")
    write_image(path.with_name(f"{path.stem}_preview.png"), draw_result(scan.points, mesh))
    return described
