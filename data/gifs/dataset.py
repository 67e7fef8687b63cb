"""Finding the shapes of a data set, splitting them, and preparing what is missing."""

import glob
import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common.config import Options, option
from common.errors import InputError, warn
from common.files import atomic_write, must_exist
from common.world import World
from data import meshes
from data.array_files import npz_keys, read_array
from data.gifs.shapes import CLOUD, RECORD, SCALED, VERSION, Recipe, Shape
from data.image_cache import cache_folder
from data.inputs import list_files
from data.parallel import in_parallel

SPLITS = ("train", "val", "test")
Splits = dict[str, list[Shape]]
OWN_FOLDER = "prepared"


@dataclass(frozen=True, kw_only=True)
class Data(Options):
    """Which shapes there are, and how they are split and prepared."""

    data_dir: Path | None = option(None, "a folder of meshes, or of shapes that the original prepared", free=True)
    builtin_shapes: int = option(0, "without --data-dir, train on this many made-up shapes", least=0, most=10**5)
    input_data_glob: str | None = option(None, "the meshes below --data-dir, such as /*/model.obj", free=True)
    prepared_dir: Path | None = option(None, "for the prepared files (default: inside --data-dir)", free=True)
    split_file: Path | None = option(None, "an .npz of train, val and test; written if it is not there", free=True)
    class_folders: str | None = option(None, "split each of these folders by itself, such as /*/", free=True)
    r_val: float = option(0.1, "share of the shapes to validate on", least=0, most=1)
    r_test: float = option(0.2, "share to test on", least=0, most=1)
    n_val: int | None = option(None, "instead of --r-val", least=0)
    n_test: int | None = option(None, "instead of --r-test", least=0)
    num_points: int = option(10_000, "of a shape's input cloud", least=100, most=10**6)
    pairs: int = option(100_000, "labelled pairs to prepare for each shape", least=100, most=10**7)
    input_res: int = option(256, "voxels along a side of the grid encoder's input", least=2, most=1024)
    bb_min: float = option(-0.5, "where the first voxel lies")
    bb_max: float = option(0.5, "and the last")
    num_cpus: int = option(-1, "processes that prepare data on each rank; -1 is one a core", least=-1, free=True)
    cache_dir: Path | None = option(None, "for made-up shapes and cubes (default: ~/.cache/quintet)", free=True)

    def recipe(self, with_pairs: bool = True) -> Recipe:
        if self.bb_min >= self.bb_max:
            raise InputError("--bb-min must be below --bb-max")
        return Recipe(self.input_res, self.num_points, self.pairs * with_pairs, (self.bb_min, self.bb_max))

    @property
    def processes(self) -> int | None:
        return self.num_cpus if self.num_cpus > 0 else None


def find_shapes(data: Data) -> list[Shape]:
    """Sorted by name. A mesh that has a folder to itself is prepared there, as by the original; others in prepared/."""
    if (root := data.data_dir) is None:
        raise InputError("there is no data: give --data-dir (or try --config demo)")
    must_exist(root, "--data-dir")
    if not root.is_dir():
        raise InputError(f"--data-dir {root} is a file: give the folder that holds the meshes")
    files = _matches(root, data.input_data_glob) if data.input_data_glob else list_files(root)
    sources = [path for path in files if path.suffix.lower() in meshes.SUFFIXES and not path.name.endswith(SCALED)]
    per_folder, shapes = Counter(path.parent for path in sources), []
    for path in sources:
        alone = per_folder[path.parent] == 1 and path.parent != root
        name = Path(os.path.relpath(path.parent if alone else path, root)).as_posix()
        home = data.prepared_dir or (root if alone else root / OWN_FOLDER)
        shapes.append(Shape(name, home / name, path))
    # Prepared files count without their mesh, unless we prepared them and the mesh has since been taken out of the set.
    files = list_files(root) if data.input_data_glob and not shapes else files
    folders = {path.parent for path in files if CLOUD.fullmatch(path.name)} - per_folder.keys()
    shapes += [Shape(_name_of(one, root), one) for one in folders if not (sources and (one / RECORD).exists())]
    if not shapes:
        where = f"{root}{data.input_data_glob or ''}"
        raise InputError(f"no meshes ({', '.join(meshes.SUFFIXES)}) or prepared shapes found in {where}")
    return sorted(shapes, key=lambda shape: f"{shape.name}/")


def _name_of(folder: Path, root: Path) -> str:
    return folder.relative_to(root).as_posix().removeprefix(f"{OWN_FOLDER}/")


def _matches(root: Path, pattern: str) -> list[Path]:
    return sorted(root / name for name in glob.glob(pattern.lstrip("/"), root_dir=root, recursive=True))  # noqa: PTH207


def split_shapes(data: Data, speak: bool = True) -> Splits:
    """As --split-file says. Otherwise in order, with no shuffle: first train, then val, then test."""
    if data.data_dir is None and data.builtin_shapes:
        folder = cache_folder(data.cache_dir) / f"shapes-{VERSION}"
        sizes = data.builtin_shapes, *(12 if count is None else count for count in (data.n_val, data.n_test))
        names = {split: [f"{split}-{i:05d}" for i in range(size)] for split, size in zip(SPLITS, sizes, strict=True)}
        return {split: [Shape(name, folder / name, procedural=True) for name in names[split]] for split in SPLITS}
    shapes = find_shapes(data)
    if data.split_file and data.split_file.exists():
        return _read_split(data.split_file, shapes, speak)
    groups = [shapes]
    if data.class_folders and data.data_dir:
        classes = [f"{_name_of(folder, data.data_dir)}/" for folder in _matches(data.data_dir, data.class_folders)]
        groups = [group for name in classes if (group := [one for one in shapes if one.name.startswith(name)])]
        if not groups:
            raise InputError(f"--class-folders {data.class_folders} matches no folder of shapes in {data.data_dir}")
    splits: Splits = {split: [] for split in SPLITS}
    for group in groups:
        val = int(data.r_val * len(group)) if data.n_val is None else data.n_val
        test = int(data.r_test * len(group)) if data.n_test is None else data.n_test
        if (train := len(group) - val - test) < 0:
            raise InputError(f"{val} validation and {test} test shapes are more than the {len(group)} there are")
        for split, part in zip(SPLITS, (group[:train], group[train : train + val], group[train + val :]), strict=True):
            splits[split] += part
    return splits


def _read_split(path: Path, shapes: list[Shape], speak: bool) -> Splits:
    """Its entries are folders, relative to wherever it was made, so a shape is the one whose name ends the entry."""
    by_name, keys, missing = {shape.name: shape for shape in shapes}, npz_keys(path), []
    if not set(keys) & set(SPLITS):
        raise InputError(f"--split-file {path} has none of the arrays {', '.join(SPLITS)}")
    splits: Splits = {split: [] for split in SPLITS}
    for split in filter(keys.__contains__, SPLITS):
        entries = read_array(path, split, most_bytes=2**28).ravel()
        for entry in map(os.fsdecode, entries.tolist() if entries.dtype.kind in "SU" else map(str, entries)):
            parts = Path(entry.replace("\\", "/")).parts
            endings = ("/".join(parts[start:]) for start in range(len(parts)))
            if shape := next((by_name[name] for name in endings if name in by_name), None):
                splits[split].append(shape)
            else:
                missing.append(entry)
    if missing and not any(splits.values()):
        raise InputError(f"no shape of --split-file {path} is in --data-dir; the first is {missing[0]}")
    if missing and speak:
        warn(f"{len(missing)} shapes of {path} are not in --data-dir and are left out, such as {missing[0]}")
    return splits


def write_split(path: Path, splits: Splits) -> None:
    folders: dict[str, Any] = {
        split: np.array([str(shape.folder) for shape in splits[split] if not failed(shape)], str) for split in SPLITS
    }
    with atomic_write(path) as file:
        np.savez(file, **folders)


def failed(shape: Shape) -> bool:
    return "error" in (shape.record() or {})


def prepare_shapes(shapes: Sequence[Shape], recipe: Recipe, world: World, procs: int | None = None) -> set[str]:
    """Each rank takes its share. Lists the shapes that cannot be prepared, and returns their names."""
    missing = [shape for shape in shapes[world.rank :: world.size] if not shape.is_prepared(recipe)]
    try:
        errors = list(in_parallel(partial(Shape.prepare, recipe=recipe), missing, "preparing", procs))
    except InputError as error:
        raise InputError(f"{error} --prepared-dir keeps the prepared files apart from the meshes.") from None
    mine = {shape.name: error for shape, error in zip(missing, errors, strict=True) if error}
    problems = {name: error for theirs in world.gather(mine) for name, error in theirs.items()}
    for name in sorted(problems) if world.is_main else ():
        warn(f"left out: {problems[name]}")
    return set(problems)


def without(splits: Splits, names: set[str]) -> Splits:
    return {split: [shape for shape in shapes if shape.name not in names] for split, shapes in splits.items()}


def checksum(shapes: Sequence[Shape], recipe: Recipe, world: World) -> str:
    """It survives a move of the data."""
    sums = world.map(lambda part: [shapes[index].checksum(recipe) for index in part], len(shapes), 1)
    return hashlib.blake2b(repr(sums).encode(), digest_size=8).hexdigest()


def describe(splits: Splits) -> str:
    return ", ".join(f"{len(splits[split]):,} {split}" for split in SPLITS) + " shapes"
