"""Recognising a data set from its files: image folders, CelebA, CIFAR-10, idx and numpy arrays."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from common.config_file import read_text
from common.errors import InputError, warn
from common.files import must_exist
from data.array_files import (
    Labelled,
    choose_array,
    npz_keys,
    read_cifar,
    read_cifar_archive,
    read_idx,
    read_numpy,
    reading,
)
from data.images import SUFFIXES, list_images

CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "t10k": "test",
}
CELEBA_SPLITS = {"0": "train", "1": "val", "2": "test"}


@dataclass(frozen=True)
class Source:
    """One split, not decoded yet: image files with their labels, or whatever `read` finds in `files`."""

    files: list[Path]
    labels: list[int] | None = None
    read: Callable[[], Labelled] | None = None


@dataclass(frozen=True)
class Layout:
    """Where a data set's images are. `kind` is its format, such as cifar10 or folder."""

    kind: str
    splits: dict[str, Source] = field(default_factory=dict)  # "train", and perhaps "val" and "test"
    classes: tuple[str, ...] = ()  # empty if labels are bare numbers, or absent


def detect_layout(path: Path) -> Layout:
    """Find the splits in a file or folder, without decoding any image."""
    must_exist(path, "--data-dir")
    with reading(path):
        found = _detect_file(path) if path.is_file() else _detect_folder(path)
    if found is None or not found.splits:
        archives = [file.name for pattern in ("*.zip", "*.tar*") for file in path.glob(pattern)]
        advice = f"unpack {archives[0]}" if archives else "give a folder of images, CelebA, CIFAR-10, idx, .npz or .npy"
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


def _detect_folder(path: Path) -> Layout | None:
    for detect in (_celeba, _cifar, _idx):
        found = detect(path)
        if found:
            return found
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
        return {split: Source([path], read=partial(read_numpy, path))}
    keys = npz_keys(path)

    def source(images: str, *label_keys: str) -> Source:
        labels = next((key for key in label_keys if key in keys), None)
        return Source([path], read=partial(read_numpy, path, images, labels))

    if "x_train" in keys:  # as Keras saves them
        return {name: source(f"x_{name}", f"y_{name}") for name in ("train", "val", "test") if f"x_{name}" in keys}
    images = choose_array(keys, ("images", "x", "data", "arr_0"))
    if images is None:
        raise InputError(f"{path} holds {', '.join(keys) or 'no array'}: call the array of images 'images'")
    return {split: source(images, "labels", "y", "arr_1")}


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
    candidates = (path / "celeba" / "img_align_celeba", path / "img_align_celeba", path)
    folder = next((folder for folder in candidates if folder.name == "img_align_celeba" and folder.is_dir()), None)
    if folder is None:
        return None
    files = {file.name: file for file in list_images(folder)}
    lists = [file for parent in folder.parents[:2] for file in _visible(parent, "list_eval_partition.[tc][xs][tv]")]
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
    partition: dict[str, str] = {}
    for number, line in enumerate(read_text(path, "split list", 2**25).splitlines(), 1):
        words = re.findall(r'[^\s,;"]+', line)
        names = [word for word in words if Path(word).suffix.lower() in SUFFIXES]
        splits = [CELEBA_SPLITS[word] for word in words if word in CELEBA_SPLITS]
        if len(names) == len(splits) == 1:
            partition[names[0]] = splits[0]
        elif words and (partition or names):  # else a title, above the first
            raise InputError(f"{path}, line {number}: expected a file name and 0, 1 or 2, not {line[:60]!r}")
    if not partition:
        raise InputError(f"{path} lists no image: it needs lines of a file name and 0, 1 or 2")
    return partition


def _image_folder(path: Path) -> Layout | None:
    """Any tree of images. Top folders named train, val and test are splits; the folders below a split are classes."""
    files = list_images(path)
    folders_of = {file: file.relative_to(path).parts[:-1] for file in files}
    top_folders = {folders[0].lower() for folders in folders_of.values() if folders}
    has_splits = any(SPLIT_NAMES.get(name) == "train" for name in top_folders)

    class_of: dict[str, dict[Path, str]] = {}  # for each split, the class of each file; "" for none
    for file, folders in folders_of.items():
        split = "train"
        if has_splits:
            if not folders or folders[0].lower() not in SPLIT_NAMES:
                continue
            split = SPLIT_NAMES[folders[0].lower()]
            folders = folders[1:]
        class_of.setdefault(split, {})[file] = folders[0] if folders else ""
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
