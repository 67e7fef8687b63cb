"""One shape of a data set, and its prepared files. They have the original's names and keys:

    <stem>_scaled.off                                  the mesh in the unit frame
    voxelized_point_cloud_{res}res_{n}points.npz       point_cloud, compressed_occupancies, bb_min, bb_max, res
    labels_gifs.npz                                    pairs, grid_coords, df, labels

Ours also has prepared.json, written last: version 1, the source's size, time and hash, the centre and scale that lead
back to its frame, and the settings of the samples; or the error. Files without it are the original's, and are trusted.
"""

import hashlib
import json
import re
import zipfile
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import InputError
from common.runtime.files import atomic_write, remove_leftovers, write_json
from common.runtime.locks import exclusively
from common.seeding import key
from data.array_files import read_array, reading
from data.made_up.parts import procedural_part
from data.made_up.shapes import procedural_shape
from data.meshes import read_mesh, write_mesh
from models.gifs.samples import Pairs, labelled_pairs
from models.surface import Frame, Mesh, normalised

VERSION = 1
SCALED = "_scaled.off"
LABELS = "labels_gifs.npz"
RECORD = "prepared.json"
CLOUD = re.compile(r"voxelized_point_cloud_(\d+)res_(\d+)points\.npz")


@dataclass(frozen=True)
class Recipe:
    """What to prepare for each shape."""

    input_res: int
    num_points: int
    pairs: int  # 0 prepares none
    box: tuple[float, float] = (-0.5, 0.5)

    @property
    def bytes_a_shape(self) -> int:
        """Of its cloud and its pairs, in float32."""
        return 4 * (3 * self.num_points + 15 * self.pairs)


@dataclass(frozen=True)
class Shape:
    """Where a shape's mesh and its prepared files are. Nothing is read until it is asked for."""

    name: str  # its place in the data set, with / between folders
    folder: Path  # of its prepared files
    source: Path | None = None  # None if it is procedural, or only its prepared files are there
    procedural: bool = False

    @property
    def stem(self) -> str:
        """The name of its output files."""
        name = self.name.removesuffix(self.source.suffix) if self.source else self.name
        return name.replace("/", "_").lstrip(".") or "shape"

    def record(self) -> dict[str, Any] | None:
        """Its prepared.json. None if the files are not ours; empty if they are of another mesh than the source."""
        try:
            record = dict(json.loads((self.folder / RECORD).read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, TypeError):
            return {}
        if "version" not in record:
            raise InputError(f"{self.folder / RECORD} exists, and train_gifs.py did not write it.")
        if record["version"] > VERSION:
            raise InputError(
                f"{self.folder / RECORD} has version {record['version']}, above {VERSION}: upgrade Quintet"
            )
        if self.source and record.get("stamp") != self._stamp() and record.get("hash") != self._hash():
            return {}
        return record if "scale" in record or "error" in record else {}

    def _stamp(self) -> list[int] | None:
        if self.source:
            with suppress(OSError):
                status = self.source.stat()
                return [status.st_size, status.st_mtime_ns]
        return None

    def _hash(self) -> str | None:
        if self.source:
            with suppress(OSError), self.source.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        return None

    def _files(self, pattern: str) -> list[Path]:
        """Prepared files that are still of this mesh."""
        record = self.record()
        return sorted(self.folder.glob(pattern)) if record is None or "scale" in record else []

    def _cloud_file(self, count: int) -> Path | None:
        """Any resolution will do: the voxels are made from the points."""
        large_enough = {}
        for path in self._files("vox*.npz"):
            name = CLOUD.fullmatch(path.name)
            if name and int(name[2]) >= count:
                large_enough[path] = int(name[2])
        return min(large_enough, key=lambda path: large_enough[path], default=None)

    def mesh(self) -> tuple[Mesh, Frame]:
        """The mesh in the unit frame, and the way back to the source's."""
        if self.procedural:
            return (procedural_part if self.name.endswith("-part") else procedural_shape)(self.name), Frame()
        if self.record() is None or self.source is None:
            scaled = self._files(f"*{SCALED}")
            if scaled:
                return read_mesh(scaled[0]), self.frame()
        if self.source is None:
            raise InputError(f"{self.folder} has no mesh, and no *{SCALED}")
        mesh = read_mesh(self.source)
        with np.errstate(over="ignore", invalid="ignore"):
            if not 0 < mesh.areas().sum() < np.inf:
                raise InputError(f"{self.source} has no triangle with an area")
        return normalised(mesh)

    def frame(self) -> Frame:
        """The way back to the source's frame, if that is known."""
        record = self.record() or {}
        if "scale" in record:
            return Frame(tuple(record["centre"]), record["scale"])
        return normalised(read_mesh(self.source))[1] if self.source else Frame()

    def has_mesh(self) -> bool:
        """Whether there is a true surface to sample and to score against."""
        return bool(self.procedural or self.source or self._files(f"*{SCALED}"))

    def cloud(self, count: int) -> np.ndarray:
        """(count, 3) in the unit frame: the prepared cloud, or the one that `prepare` would write."""
        path = self._cloud_file(count)
        if path:
            return _numbers(path, "point_cloud", 3, least=count)[:count].astype(np.float64)
        if not self.has_mesh():
            raise InputError(f"{self.folder} has no cloud of --num-points {count}, and no mesh to sample one from")
        return self._sampled(self.mesh()[0], count).astype(np.float64)

    def _sampled(self, mesh: Mesh, count: int) -> np.ndarray:
        return mesh.sample(count, np.random.default_rng(key("cloud", self.name)))[0].astype(np.float32)

    def pairs(self) -> Pairs:
        """Its labelled pairs, from the prepared file."""
        path = self.folder / LABELS
        points = _numbers(path, "pairs", 6)
        distances = _numbers(path, "df", 2)
        labels = _numbers(path, "labels", 1)
        if not len(points) == len(distances) == len(labels):
            raise InputError(f"{path}: pairs, df and labels differ in length")
        return Pairs(points.reshape(-1, 2, 3), distances, labels)

    def checksum(self, recipe: Recipe) -> str:
        """Of what training reads, from the archives' own checksums. It checks that their keys are there, too."""
        if self.procedural:
            return self.name
        wanted = {self._cloud_file(recipe.num_points): ["point_cloud"]}
        if recipe.pairs:
            wanted[self.folder / LABELS] = ["pairs", "df", "labels"]
        sums = []
        for path, keys in wanted.items():
            with reading(path or self.folder), zipfile.ZipFile(path or self.folder) as archive:
                missing = [name for name in keys if f"{name}.npy" not in archive.namelist()]
                if missing:
                    raise ValueError(f"it has no array {missing[0]!r}. Delete it, and it is prepared again.")
                sums += [archive.getinfo(f"{name}.npy").CRC for name in keys]
        return str(sums)

    def is_prepared(self, recipe: Recipe) -> bool:
        """Whether all that the recipe asks for is there and up to date."""
        return bool(self._cloud_file(recipe.num_points)) and self._has_pairs(recipe)

    def _has_pairs(self, recipe: Recipe) -> bool:
        enough = (self.record() or {}).get("pairs", recipe.pairs) >= recipe.pairs
        return not recipe.pairs or (enough and bool(self._files(LABELS)))

    def prepared_in(self, folder: Path) -> "Shape":
        """The same shape, with its prepared files in another folder."""
        scaled = self._files(f"*{SCALED}") if self.record() is None or self.source is None else []  # as in `mesh`
        return replace(self, folder=folder, source=scaled[0] if scaled else self.source)

    def prepare(self, recipe: Recipe) -> str | None:
        """Write what is missing or out of date. Returns what is wrong with the mesh, if anything."""
        if not self.has_mesh():
            return f"{self.folder} lacks some prepared files, and has no mesh and no *{SCALED} to make them from"
        # Jobs of a sweep may all find it missing. The lock ends with the process.
        with exclusively(self.folder / ".lock"):
            return self._prepare(recipe)

    def _prepare(self, recipe: Recipe) -> str | None:
        record = self.record()
        source = {"version": VERSION, "stamp": self._stamp(), "hash": self._hash()}
        foreign = record is None and any(self._files(name) for name in (LABELS, "vox*.npz", f"*{SCALED}"))
        try:
            mesh, frame = self.mesh()
        except InputError as error:
            if self.source and not foreign:
                write_json(
                    self.folder / RECORD, source | {"error": str(error).replace(str(self.source), self.source.name)}
                )
            return str(error)

        if not foreign and "scale" not in (record or {}):
            write_json(self.folder / RECORD, {"version": VERSION})  # from here on, the files in the folder are ours
            for pattern in (LABELS, "voxelized_point_cloud_*res_*points.npz"):
                for outdated in self.folder.glob(pattern):
                    outdated.unlink()
            write_mesh(self.folder / f"{self.source.stem if self.source else 'shape'}{SCALED}", mesh)
            record = source | asdict(frame) | {"pairs": 0}
            write_json(self.folder / RECORD, record)
        remove_leftovers(self.folder)

        if not self._cloud_file(recipe.num_points):
            name = f"voxelized_point_cloud_{recipe.input_res}res_{recipe.num_points}points.npz"
            with atomic_write(self.folder / name) as file:
                np.savez_compressed(file, **_cloud_arrays(self._sampled(mesh, recipe.num_points), recipe))
        if not self._has_pairs(recipe):
            pairs = labelled_pairs(mesh, recipe.pairs, np.random.default_rng(key("pairs", self.name)))
            if not np.isfinite(pairs.distances).all():
                return f"{self.source or self.folder}: a distance to it is not a finite number"
            with atomic_write(self.folder / LABELS) as file:
                np.savez(file, **_pair_arrays(pairs))
            if record:
                write_json(self.folder / RECORD, record | {"pairs": recipe.pairs})
        return None


def _pair_arrays(pairs: Pairs) -> dict[str, Any]:
    grid_coords = 2 * pairs.points[..., ::-1]  # (z, y, x) in [-1, 1], for the original's grid_sample
    arrays = {"pairs": pairs.points, "grid_coords": grid_coords, "df": pairs.distances, "labels": pairs.labels}
    return {name: rows.reshape(len(rows), -1).astype(np.float32) for name, rows in arrays.items()}


def _cloud_arrays(cloud: np.ndarray, recipe: Recipe) -> dict[str, Any]:
    low, high = recipe.box
    side = recipe.input_res
    occupied = np.zeros((side, side, side), bool)
    voxels = np.rint((cloud.astype(np.float64) - low) / (high - low) * (side - 1)).clip(0, side - 1).astype(int)
    occupied[tuple(voxels.T)] = True
    return {
        "point_cloud": cloud,
        "compressed_occupancies": np.packbits(occupied),
        "bb_min": low,
        "bb_max": high,
        "res": side,
    }


def _numbers(path: Path, name: str, width: int, least: int = 1) -> np.ndarray:
    rows = read_array(path, name)
    rows = rows[:, None] if rows.ndim == 1 else rows
    if rows.dtype.kind not in "fiub" or rows.shape[1:] != (width,) or len(rows) < least or not np.isfinite(rows).all():
        raise InputError(f"{path}: {name} must be at least {least} rows of {width} finite numbers. Delete the file.")
    return rows
