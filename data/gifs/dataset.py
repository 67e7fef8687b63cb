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

from common.errors import InputError, warn
from common.runtime import slurm
from common.runtime.files import atomic_write, must_exist, require_space
from common.seeding import key
from common.world import World
from data import meshes
from data.array_files import npz_keys, read_array
from data.gifs.shapes import CLOUD, RECORD, SCALED, VERSION, Recipe, Shape
from data.inputs import list_files
from data.parallel import in_parallel
from data.remembered import cache_folder

SPLITS = ("train", "val", "test")
Splits = dict[str, list[Shape]]
OWN_FOLDER = "prepared"
MADE_UP_HELD_OUT = 12  # shapes each in val and test


@dataclass(frozen=True, kw_only=True)
class DataSpec:
    """Which shapes there are, and how they are split and prepared. pipelines/gifs/options.py explains each field."""

    data_dir: Path | None
    builtin_shapes: int
    builtin_parts: float
    hard_clouds: bool
    input_data_glob: str | None
    prepared_dir: Path | None
    split_file: Path | None
    class_folders: str | None
    r_val: float
    r_test: float
    n_val: int | None
    n_test: int | None
    num_points: int
    pairs: int
    input_res: int
    bb_min: float
    bb_max: float
    num_cpus: int
    cache_dir: Path | None

    def recipe(self, with_pairs: bool = True) -> Recipe:
        """What to prepare for each shape."""
        if self.bb_min >= self.bb_max:
            raise InputError("--bb-min must be below --bb-max")
        pairs = self.pairs if with_pairs else 0
        return Recipe(self.input_res, self.num_points, pairs, (self.bb_min, self.bb_max))

    @property
    def processes(self) -> int | None:
        """How many processes prepare shapes on each rank. None is one for each core."""
        return self.num_cpus if self.num_cpus > 0 else None


def find_shapes(data: DataSpec) -> list[Shape]:
    """Sorted by name. A mesh that has a folder to itself is prepared there, as by the original; others in prepared/."""
    root = data.data_dir
    if root is None:
        raise InputError("there is no data: give --data-dir (or try --config demo)")
    must_exist(root, "--data-dir")
    if not root.is_dir():
        raise InputError(f"--data-dir {root} is a file: give the folder that holds the meshes")

    files = _matches(root, data.input_data_glob) if data.input_data_glob else list_files(root)
    sources = [path for path in files if path.suffix.lower() in meshes.SUFFIXES and not path.name.endswith(SCALED)]
    per_folder = Counter(path.parent for path in sources)
    shapes = []
    for path in sources:
        alone = per_folder[path.parent] == 1 and path.parent != root
        name = Path(os.path.relpath(path.parent if alone else path, root)).as_posix()
        home = data.prepared_dir or (root if alone else root / OWN_FOLDER)
        shapes.append(Shape(name, home / name, path))

    # Prepared files count without their mesh, unless we prepared them and the mesh has since been taken out of the set.
    if data.input_data_glob and not shapes:
        files = list_files(root)
    for folder in {path.parent for path in files if CLOUD.fullmatch(path.name)} - per_folder.keys():
        taken_out = sources and (folder / RECORD).exists()
        if not taken_out:
            shapes.append(Shape(_name_of(folder, root), folder))
    if not shapes:
        where = f"{root}{data.input_data_glob or ''}"
        raise InputError(f"no meshes ({', '.join(meshes.SUFFIXES)}) or prepared shapes found in {where}")
    return sorted(shapes, key=lambda shape: f"{shape.name}/")


def _name_of(folder: Path, root: Path) -> str:
    return folder.relative_to(root).as_posix().removeprefix(f"{OWN_FOLDER}/")


def _matches(root: Path, pattern: str) -> list[Path]:
    return sorted(root / name for name in glob.glob(pattern.lstrip("/"), root_dir=root, recursive=True))  # noqa: PTH207


def split_shapes(data: DataSpec, speak: bool = True) -> Splits:
    """As --split-file says. Otherwise in order, with no shuffle: first train, then val, then test."""
    if data.data_dir is None and data.builtin_shapes:
        return _made_up_splits(data)
    shapes = find_shapes(data)
    if data.split_file and data.split_file.exists():
        return _read_split(data.split_file, shapes, speak)

    splits: Splits = {split: [] for split in SPLITS}
    for group in _by_class(shapes, data):
        val = int(data.r_val * len(group)) if data.n_val is None else data.n_val
        test = int(data.r_test * len(group)) if data.n_test is None else data.n_test
        train = len(group) - val - test
        if train < 0:
            raise InputError(f"{val} validation and {test} test shapes are more than the {len(group)} there are")
        splits["train"] += group[:train]
        splits["val"] += group[train : train + val]
        splits["test"] += group[train + val :]
    return splits


def _made_up_splits(data: DataSpec) -> Splits:
    folder = cache_folder(data.cache_dir) / f"shapes-{VERSION}"
    sizes = {
        "train": data.builtin_shapes,
        "val": MADE_UP_HELD_OUT if data.n_val is None else data.n_val,
        "test": MADE_UP_HELD_OUT if data.n_test is None else data.n_test,
    }
    splits = {}
    for split, size in sizes.items():
        parts = round(data.builtin_parts * size)
        names = [f"{split}-{index:05d}{'-part' if index < parts else ''}" for index in range(size)]  # a name seeds it
        splits[split] = [Shape(name, folder / name, procedural=True) for name in names]
    return splits


def _by_class(shapes: list[Shape], data: DataSpec) -> list[list[Shape]]:
    """The groups that are split each by itself."""
    if not (data.class_folders and data.data_dir):
        return [shapes]
    groups = []
    for folder in _matches(data.data_dir, data.class_folders):
        prefix = f"{_name_of(folder, data.data_dir)}/"
        group = [shape for shape in shapes if shape.name.startswith(prefix)]
        if group:
            groups.append(group)
    if not groups:
        raise InputError(f"--class-folders {data.class_folders} matches no folder of shapes in {data.data_dir}")
    return groups


def _read_split(path: Path, shapes: list[Shape], speak: bool) -> Splits:
    keys = npz_keys(path)
    present = [split for split in SPLITS if split in keys]
    if not present:
        raise InputError(f"--split-file {path} has none of the arrays {', '.join(SPLITS)}")

    by_name = {shape.name: shape for shape in shapes}
    splits: Splits = {split: [] for split in SPLITS}
    missing = []
    for split in present:
        entries = read_array(path, split, most_bytes=2**28).ravel()
        texts = entries.tolist() if entries.dtype.kind in "SU" else [str(entry) for entry in entries]
        for entry in map(os.fsdecode, texts):
            shape = _shape_of_entry(entry, by_name)
            if shape:
                splits[split].append(shape)
            else:
                missing.append(entry)
    if missing and not any(splits.values()):
        raise InputError(f"no shape of --split-file {path} is in --data-dir; the first is {missing[0]}")
    if missing and speak:
        warn(f"{len(missing)} shapes of {path} are not in --data-dir and are left out, such as {missing[0]}")
    return splits


def _shape_of_entry(entry: str, by_name: dict[str, Shape]) -> Shape | None:
    """An entry is a folder, relative to wherever the file was made. So its shape is the one whose name ends it."""
    parts = Path(entry.replace("\\", "/")).parts
    for start in range(len(parts)):
        name = "/".join(parts[start:])
        if name in by_name:
            return by_name[name]
    return None


def write_split(path: Path, splits: Splits) -> None:
    """Write a split file as the original does: an array of folders for each split."""
    folders: dict[str, Any] = {}
    for split in SPLITS:
        folders[split] = np.array([str(shape.folder) for shape in splits[split] if not failed(shape)], str)
    with atomic_write(path) as file:
        np.savez(file, **folders)


def failed(shape: Shape) -> bool:
    """Whether an earlier try to prepare it found the mesh unusable."""
    return "error" in (shape.record() or {})


def prepare_shapes(shapes: Sequence[Shape], recipe: Recipe, world: World, procs: int | None = None) -> set[str]:
    """Each rank takes its share. Lists the shapes that cannot be prepared, and returns their names."""
    # The ranks take shapes in turn, not in blocks, because those that an interrupted job left undone lie together.
    missing = [shape for shape in shapes[world.rank :: world.size] if not shape.is_prepared(recipe)]
    errors = []
    try:
        for problem in in_parallel(partial(Shape.prepare, recipe=recipe), missing, "preparing", procs):
            errors.append(problem)
            if problem is None:
                slurm.note_progress()
    except InputError as error:
        raise InputError(f"{error} --prepared-dir keeps the prepared files apart from the meshes.") from None
    mine = [(shape.name, problem) for shape, problem in zip(missing, errors, strict=True) if problem]
    problems = dict(world.concat(mine))
    if world.is_main:
        for name in sorted(problems):
            warn(f"left out: {problems[name]}")
    return set(problems)


def sparing_the_data_set(splits: Splits, data: DataSpec, recipe: Recipe, world: World) -> Splits:
    """For training: a shape that is not prepared where it lies is prepared in the cache, or else in --prepared-dir."""
    if data.data_dir is None:
        return splits
    cache = cache_folder(data.cache_dir)

    def placed(shape: Shape) -> Shape:
        is_apart = data.prepared_dir is not None and shape.folder.is_relative_to(data.prepared_dir)
        if is_apart or shape.is_prepared(recipe) or not shape.has_mesh():
            return shape
        return shape.prepared_in(cache / "meshes" / f"{key(str(shape.folder.resolve())):016x}")

    splits = splits | {split: world.map_items(placed, splits[split]) for split in ("train", "val")}
    new = [shape for shape in splits["train"] + splits["val"] if not shape.folder.exists()]
    if data.prepared_dir is None:
        require_space(cache, len(new) * recipe.bytes_a_shape, "the prepared shapes")
    return splits


def without(splits: Splits, names: set[str]) -> Splits:
    """The splits, less the shapes with these names."""
    return {split: [shape for shape in shapes if shape.name not in names] for split, shapes in splits.items()}


def checksum(shapes: Sequence[Shape], recipe: Recipe, world: World) -> str:
    """A checksum of what training reads of these shapes. It survives a move of the data."""
    sums = world.map_items(lambda shape: [shape.checksum(recipe)], shapes)  # stored checksums are of these lists
    return hashlib.blake2b(repr(sums).encode(), digest_size=8).hexdigest()


def describe(splits: Splits) -> str:
    """The sizes of the splits, for a message."""
    return ", ".join(f"{len(splits[split]):,} {split}" for split in SPLITS) + " shapes"
