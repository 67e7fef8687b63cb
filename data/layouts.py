"""Recognising a data set from its files: image folders and archives, CelebA, CIFAR, LSUN, idx, arrays and parquet."""

import re
from functools import partial
from itertools import chain
from pathlib import Path

from common.config_file import read_text
from common.errors import InputError, warn
from common.files import must_exist
from data import lsun
from data.archives import TAR_SUFFIXES, first_names, shard_layout, tar_layout, zip_layout
from data.array_files import (
    IMAGENET_FILE,
    choose_array,
    cifar100_classes,
    count_numpy,
    npz_keys,
    read_cifar,
    read_cifar_archive,
    read_idx,
    read_numpy,
    reading,
)
from data.image_trees import LABEL_FILE, sorted_by_folder, sorted_by_label_file
from data.images import SUFFIXES, list_images
from data.inputs import list_files
from data.parquet import parquet_layout
from data.sources import SPLIT_NAMES as SPLIT_NAMES
from data.sources import Layout as Layout
from data.sources import Source as Source
from data.tables import is_number, read_table

CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
CIFAR100_FOLDER = "cifar-100-python"
CELEBA_SPLITS = {"0": "train", "1": "val", "2": "test"}


def detect_layout(path: Path, prefer: str | None = None) -> Layout:
    """Find the splits in a file or folder, without decoding any image. Of several data sets in it, take `prefer`."""
    must_exist(path, "--data-dir")
    with reading(path):
        found = _detect_file(path) if path.is_file() else _detect_folder(path, prefer)
    if found is None or not found.splits:
        advice = "give a folder, zip or tars of images, parquet files, CelebA, CIFAR, LSUN, idx or arrays"
        for archive in _visible(path, "*.tar*"):
            advice = f"unpack {archive.name}"
        for archive in _visible(path, "*.zip"):
            advice = f"unpack {archive.name}, or give that file itself"
        raise InputError(f"no images found in {path}: {advice}")
    if "train" not in found.splits:  # a lone test file, say: it is all there is to train on
        splits = dict(found.splits)
        splits["train"] = splits.pop(min(splits))
        return Layout(found.kind, splits, found.classes)
    return found


def _detect_file(path: Path) -> Layout | None:
    name = path.name.lower()
    if name.endswith((".npz", ".npy")):
        return Layout("numpy", _numpy_splits(path, "train"))
    if name.endswith(".zip"):
        return zip_layout(path)
    if name.endswith(".parquet"):
        return parquet_layout([path])
    if name.endswith(TAR_SUFFIXES):
        inside = [Path(member) for member in first_names(path)]
        if any(member.name.startswith(("data_batch_", "test_batch")) for member in inside):
            return _cifar_archive(path)
        if any(member.parent.name == CIFAR100_FOLDER for member in inside):
            return _cifar100_archive(path)
        return tar_layout(path)
    return Layout("idx", {"train": _idx_source(path)}) if "idx3" in name else None


def _detect_folder(path: Path, prefer: str | None) -> Layout | None:
    detectors = {"celeba": _celeba, "cifar10": _cifar, "mnist": _idx, "lsun": _lsun, "imagenet32": _imagenet}
    by_name = detectors | {"cifar100": _cifar100, "folder": lambda path: _image_folder(path, use_label_file=False)}
    preferred = by_name[prefer](path) if prefer in by_name else None
    if preferred:
        return preferred
    layouts = {name: detect(path) for name, detect in detectors.items()}
    known = {name: layout for name, layout in layouts.items() if layout}
    if len(known) > 1:
        raise InputError(f"{path} holds {' and '.join(known)}: give the folder of one, or use that data set's preset")
    if known:
        return known.popitem()[1]

    arrays = [file for file in _visible(path, "*") if file.suffix.lower() in (".npz", ".npy")]
    named = [file for file in arrays if file.stem.lower() in SPLIT_NAMES]
    if not named:  # an array of another name among pictures is a stray file
        found = _image_folder(path)
        if not found and not arrays:
            found = _cifar100(path) or _packed_files(path)
        if found:
            return found
    if len(arrays) > 1 and not named:
        raise InputError(f"{path} holds several arrays: name one of them, or call them train.npz and val.npz")
    splits: dict[str, Source] = {}
    for file in named or arrays:
        splits |= _numpy_splits(file, SPLIT_NAMES.get(file.stem.lower(), "train"))
    return Layout("numpy", splits)


def _visible(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _numpy_splits(path: Path, split: str) -> dict[str, Source]:
    if path.suffix.lower() == ".npy":
        return {split: Source([path], read=partial(read_numpy, path), quick_count=partial(count_numpy, path))}
    keys = npz_keys(path)

    def source(images: str, *label_keys: str) -> Source:
        labels = next((key for key in label_keys if key in keys), None)
        return Source([path], None, partial(read_numpy, path, images, labels), partial(count_numpy, path, images))

    if "x_train" in keys:  # as Keras saves them
        return {name: source(f"x_{name}", f"y_{name}") for name in ("train", "val", "test") if f"x_{name}" in keys}
    images = choose_array(keys, ("images", "x", "data", "arr_0"))
    if images is None:
        raise InputError(f"{path} holds {', '.join(keys) or 'no array'}: call the array of images 'images'")
    return {split: source(images, "labels", "y", "arr_1")}


def _imagenet(path: Path) -> Layout | None:
    """The downsampled ImageNet sets, whose splits are folders of flat arrays."""
    candidates = [file for pattern in ("*.npz", "[Ii]mage[Nn]et*/*.npz") for file in _visible(path, pattern)]
    files = [file for file in candidates if re.fullmatch(IMAGENET_FILE, file.name)]
    if len({file.name for file in files}) < len(files):
        raise InputError(f"{path} holds ImageNet in several sizes: give a folder with one size's train and val")

    def source(batches: list[Path]) -> Source:
        parts = [_numpy_splits(file, "part")["part"] for file in batches]
        return Source(
            batches,
            read=lambda: chain.from_iterable(part.read() for part in parts if part.read),
            quick_count=lambda: sum(part.count() for part in parts),
        )

    splits = {split: [file for file in files if file.name.startswith(split)] for split in ("train", "val")}
    return Layout("imagenet32", {name: source(files) for name, files in splits.items() if files}) if files else None


def _lsun(path: Path) -> Layout | None:
    """Folders such as bedroom_train_lmdb. If there are several categories, they are the classes."""
    patterns = (lsun.DATABASE, f"*_lmdb/{lsun.DATABASE}", f"lsun/*_lmdb/{lsun.DATABASE}")
    databases = [file for pattern in patterns for file in _visible(path, pattern)]
    splits: dict[str, dict[str, Path]] = {}
    for database in databases:
        category, _, split = database.absolute().parent.name.removesuffix("_lmdb").rpartition("_")
        if split not in ("train", "val", "test"):
            category, split = (f"{category}_{split}".strip("_"), "train")
        splits.setdefault(split, {})[category] = database
    if not splits:
        return None

    categories = sorted(splits.get("train", {}))
    classes = tuple(categories) if len(categories) > 1 else ()
    sources = {}
    for split, by_category in splits.items():
        files = list(by_category.values())
        labels = [classes.index(category) if category in classes else None for category in by_category]
        sources[split] = Source(files, None, partial(lsun.read_lsun, files, labels), partial(lsun.count_images, files))
    return Layout("lsun", sources, classes)


def _idx_source(images: Path) -> Source:
    pattern = re.sub(r"images.idx3.*", "labels?idx1*", images.name)
    labels = next((file for file in _visible(images.parent, pattern) if file != images and file.is_file()), None)
    files = [images, labels] if labels else [images]
    return Source(files, read=partial(read_idx, images, labels))


def _idx(path: Path) -> Layout | None:
    for folder in (path, path / "raw", *_visible(path, "*/raw")):
        splits: dict[str, Source] = {}
        for file in _visible(folder, "*images?idx3-ubyte*"):
            if file.is_file():  # the unzipped twin sorts first
                splits.setdefault("train" if "train" in file.name else "test", _idx_source(file))
        if splits:
            return Layout("idx", splits)
    return None


def _cifar_archive(path: Path) -> Layout:
    prefixes = {"train": "data_batch_", "test": "test_batch"}
    splits = {name: Source([path], read=partial(read_cifar_archive, path, start)) for name, start in prefixes.items()}
    return Layout("cifar10", splits, CIFAR_CLASSES)


def _cifar(path: Path) -> Layout | None:
    for folder in (path, path / "cifar-10-batches-py"):
        batches = {"train": _visible(folder, "data_batch_[1-5]"), "test": _visible(folder, "test_batch")}
        splits = {name: Source(files, read=partial(read_cifar, files)) for name, files in batches.items() if files}
        if splits:
            if len(batches["train"]) < 5:
                warn(f"{folder} has {len(batches['train'])} of CIFAR-10's 5 training batches")
            return Layout("cifar10", splits, CIFAR_CLASSES)
    archive = path / "cifar-10-python.tar.gz"
    return _cifar_archive(archive) if archive.is_file() else None


def _cifar100_archive(path: Path) -> Layout:
    splits = {name: Source([path], read=partial(read_cifar_archive, path, name)) for name in ("train", "test")}
    return Layout("cifar100", splits, cifar100_classes(path))


def _cifar100(path: Path) -> Layout | None:
    for folder in (path, path / CIFAR100_FOLDER):
        files = {name: folder / name for name in ("train", "test") if (folder / name).is_file()}
        if files and (folder / "meta").is_file():
            splits = {name: Source([file], read=partial(read_cifar, [file])) for name, file in files.items()}
            return Layout("cifar100", splits, cifar100_classes(folder / "meta"))
    archive = path / f"{CIFAR100_FOLDER}.tar.gz"
    return _cifar100_archive(archive) if archive.is_file() else None


def _celeba(path: Path) -> Layout | None:
    path = path.absolute()
    homes = [path / "celeba", path / "CelebA", path]
    candidates = [home / inside / "img_align_celeba" for home in homes for inside in ("", "Img")] + [path]
    folder = next((folder for folder in candidates if folder.name == "img_align_celeba" and folder.is_dir()), None)
    if folder is None:
        return None
    files = {file.name: file for file in list_images(folder)}
    places = [parent / inside for parent in folder.parents[:2] for inside in ("", "Eval")]
    lists = [file for place in places for file in _visible(place, "list_eval_partition.[tc][xs][tv]")]
    if not lists:
        warn(f"list_eval_partition.txt is not beside {folder}, so a seeded part of the images is held out instead")
        return Layout("celeba", {"train": Source(list(files.values()))} if files else {})
    partition = _read_partition(lists[0])
    if partition.keys() != files.keys():
        missing = len(partition.keys() - files.keys())
        unlisted = len(files.keys() - partition.keys())
        warn(f"{missing} images of {lists[0].name} are missing from {folder}; {unlisted} are not listed, so left out")
    splits: dict[str, Source] = {}
    for name, file in files.items():
        if name in partition:
            splits.setdefault(partition[name], Source([])).files.append(file)
    return Layout("celeba", splits)


def _read_partition(path: Path) -> dict[str, str]:
    """Lines of "name split", or Kaggle's CSV of the same with a header."""

    def is_name(cell: str) -> bool:
        return re.fullmatch(r"[^,;\s]+\.\w+", cell) is not None and cell[cell.rindex(".") :].lower() in SUFFIXES

    def split_in(cell: str) -> str | None:
        return CELEBA_SPLITS.get(f"{float(cell):g}") if is_number(cell) and "," not in cell else None

    lines = read_text(path, "split list", 2**25).splitlines()
    partition = {}
    with reading(path):
        table = read_table(lines, 2, is_value=lambda cell: is_name(cell) or split_in(cell) is not None)
        for number, cells in table.rows:
            names = [cell.strip() for cell in cells if is_name(cell.strip())]
            splits = list(filter(None, map(split_in, cells)))
            if not len(names) == len(splits) == 1:
                raise ValueError(f"line {number}: expected a file name and 0, 1 or 2, not {' '.join(cells)[:60]!r}")
            partition[names[0]] = splits[0]
    return partition


def _image_folder(path: Path, use_label_file: bool = True) -> Layout | None:
    """Any tree of images."""
    files = {"/".join(file.parts[len(path.parts) :]): file for file in list_images(path)}
    if not files:
        return None
    tree = None
    label_file = path / LABEL_FILE
    if use_label_file and label_file.is_file():
        tree = sorted_by_label_file(list(files), label_file.read_bytes(), str(label_file))
    tree = tree or sorted_by_folder(list(files), path)

    splits = {}
    for split, label_of in tree.splits.items():
        known = [label for label in label_of.values() if label is not None]
        splits[split] = Source([files[name] for name in label_of], known if len(known) == len(label_of) else None)
    return Layout("folder", splits, tree.classes)


def _packed_files(path: Path) -> Layout | None:
    """Parquet files or tar shards, in the folder or below it."""
    files = list_files(path)
    tables = [file for file in files if file.suffix.lower() == ".parquet"]
    shards = [file for file in files if file.name.lower().endswith(TAR_SUFFIXES)]
    if tables:
        return parquet_layout(tables)
    if len(shards) == 1:
        return _detect_file(shards[0])
    return shard_layout(shards) if shards else None
