"""Recognising a data set from its files: image folders, CelebA, CIFAR-10, LSUN, ImageNet32, idx and arrays."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

from common.config_file import read_text
from common.errors import InputError, warn
from common.files import must_exist
from data import lsun
from data.array_files import (
    IMAGENET_FILE,
    Labelled,
    choose_array,
    count_numpy,
    npz_keys,
    read_cifar,
    read_cifar_archive,
    read_idx,
    read_numpy,
    reading,
)
from data.images import SUFFIXES, list_images
from data.tables import is_number, read_table

CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
DIV2K = {"div2k_train_hr": "train", "div2k_valid_hr": "val"}
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "t10k": "test",
    **DIV2K,
}
CELEBA_SPLITS = {"0": "train", "1": "val", "2": "test"}


@dataclass(frozen=True)
class Source:
    """One split, not decoded yet: image files with their labels, or whatever `read` finds in `files`."""

    files: list[Path]
    labels: list[int] | None = None
    read: Callable[[], Labelled] | None = None
    quick_count: Callable[[], int] | None = None  # of what `read` gives, from the files' headers

    def count(self) -> int:
        """How many images there are."""
        if self.read is None:
            return len(self.files)
        return self.quick_count() if self.quick_count else sum(1 for _ in self.read())


@dataclass(frozen=True)
class Layout:
    """Where a data set's images are. `kind` is its format, such as cifar10 or folder."""

    kind: str
    splits: dict[str, Source] = field(default_factory=dict)  # "train", and perhaps "val" and "test"
    classes: tuple[str, ...] = ()  # empty if labels are bare numbers, or absent


def detect_layout(path: Path, prefer: str | None = None) -> Layout:
    """Find the splits in a file or folder, without decoding any image. Of several data sets in it, take `prefer`."""
    must_exist(path, "--data-dir")
    with reading(path):
        found = _detect_file(path) if path.is_file() else _detect_folder(path, prefer)
    if found is None or not found.splits:
        archives = [file.name for pattern in ("*.zip", "*.tar*") for file in path.glob(pattern)]
        advice = (
            f"unpack {archives[0]}" if archives else "give a folder of images, CelebA, CIFAR-10, LSUN, idx or arrays"
        )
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
    if name.endswith((".tar.gz", ".tgz", ".tar")):
        return _cifar_archive(path)
    return Layout("idx", {"train": _idx_source(path)}) if "idx3" in name else None


def _detect_folder(path: Path, prefer: str | None) -> Layout | None:
    detectors = {"celeba": _celeba, "cifar10": _cifar, "mnist": _idx, "lsun": _lsun, "imagenet32": _imagenet}
    preferred = detectors[prefer](path) if prefer in detectors else None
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


def depth_of_splits(folders_of_files: list[tuple[str, ...]]) -> int | None:
    """How many folders, each an only child as an archive leaves them, lie above a train folder; None without one."""
    for depth in range(4):
        names = {folders[depth].lower() if len(folders) > depth else "" for folders in folders_of_files}
        if any(SPLIT_NAMES.get(name) == "train" for name in names):
            return depth
        if len(names) != 1:
            break
    return None


def _image_folder(path: Path) -> Layout | None:
    """Any tree of images. Top folders named train, val and test are splits; the folders below a split are classes."""
    files = list_images(path)
    folders_of = {file: file.relative_to(path).parts[:-1] for file in files}
    depth = depth_of_splits(list(folders_of.values()))
    has_splits = depth is not None
    folders_of = {file: folders[depth:] for file, folders in folders_of.items()}

    class_of: dict[str, dict[Path, str]] = {}  # for each split, the class of each file; "" for none
    for file, folders in folders_of.items():
        split = "train"
        if has_splits:
            if not folders or folders[0].lower() not in SPLIT_NAMES:
                continue
            split = SPLIT_NAMES[folders[0].lower()]
            folders = folders[1:]
        is_hash_tree = len(folders) > 2 and file.stem.startswith("".join(folders))  # as LSUN's export writes a/b/c/abc…
        class_of.setdefault(split, {})[file] = folders[0] if folders and not is_hash_tree else ""
    if not class_of:
        return None
    outside = len(files) - sum(len(members) for members in class_of.values())
    if outside:
        warn(f"left out {outside} images in {path} that are outside its train, val and test folders")

    classes = tuple(dict.fromkeys(class_of["train"].values()))
    if len(classes) == 1 or "" in classes:
        classes = ()
    label_of = {name: label for label, name in enumerate(classes)}
    splits = {}
    for split, members in class_of.items():
        all_known = all(name in label_of for name in members.values())
        labels = [label_of[name] for name in members.values()] if all_known else None
        splits[split] = Source(list(members), labels)
    return Layout("folder", splits, classes)
