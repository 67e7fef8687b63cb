"""Recognising a data set from its files: image folders and archives, CelebA, CIFAR, LSUN, idx, arrays and parquet."""

import re
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path

from common.errors import InputError, warn
from common.runtime.config_file import read_text
from common.runtime.files import must_exist
from common.runtime.reading import settings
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
from data.image_sets import archives, lsun, parquet
from data.image_sets.archives import TAR_SUFFIXES, first_names, shard_layout, tar_layout, zip_layout
from data.image_sets.file_names import LABEL_FILE, sorted_by_folder, sorted_by_label_file
from data.image_sets.metadata import with_listed_classes
from data.image_sets.parquet import parquet_layout
from data.image_sets.sources import Layout, Source, split_named
from data.images import SUFFIXES, images_among, list_images
from data.inputs import list_files
from data.tables import is_number, read_table

CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
CIFAR100_FOLDER = "cifar-100-python"
CELEBA_SPLITS = {"0": "train", "1": "val", "2": "test"}
FEW_PICTURES = 3  # beside a larger packed data set, so few are always taken for strays
MANY_PICTURES = 1000  # from here on, their bytes are compared first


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
        splits["train"] = splits.pop("val" if "val" in splits and settings.data_version > 1 else min(splits))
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
    by_name = detectors | {
        "cifar100": _cifar100,
        "folder": lambda path: _image_folder(path, list_files(path), use_label_files=False),
    }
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
    named = [file for file in arrays if split_named(file.stem)]
    if any(split_named(file.stem) == "train" or settings.data_version == 1 for file in named):
        return _arrays(path, named)
    arrays = named or arrays
    files = list_files(path)
    pictures = _image_folder(path, files)
    if pictures is None:
        return _arrays(path, arrays) if arrays else _cifar100(path) or _packed_files(files)
    return pictures if settings.data_version == 1 else _pictures_or_packed(path, pictures, files, arrays)


def _pictures_or_packed(path: Path, pictures: Layout, files: list[Path], arrays: list[Path]) -> Layout | None:
    """A photo folder may hold a stray archive or array, and a packed data set a preview. Their sizes tell."""
    loose_files = [file for source in pictures.splits.values() for file in source.files]
    loose = len(loose_files)
    packs = [file for file in files if file.name.lower().endswith((*TAR_SUFFIXES, ".parquet"))]
    if loose >= MANY_PICTURES and (not packs or _bytes_in(packs) < 3 * _bytes_in(loose_files)):
        return pictures  # perhaps unpacked from them; counting would take long
    packed = _packed_beside_pictures(path, files, arrays)
    inside = _count_up_to(packed, 10 * loose) if packed else 0
    if packed is None or inside <= loose:
        return pictures
    example = next(iter(packed.splits.values())).files[0]
    if loose > FEW_PICTURES and inside < 10 * loose:
        raise InputError(
            f"{path} holds {loose} pictures, and more images in {example.name}: give a --data-dir with only one of"
            " them. In train_ddpm.py, --dataset folder takes the pictures."
        )
    warn(f"{path} is read from files such as {example.name}, and the {loose} pictures beside them are left out")
    return packed


def _bytes_in(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.exists())


def _packed_beside_pictures(path: Path, files: list[Path], arrays: list[Path]) -> Layout | None:
    """Only what holds images counts here: not a table of captions, nor a tar of notes."""
    tars = [file for file in files if file.name.lower().endswith(TAR_SUFFIXES) and archives.holds_images(file)]
    tables = [file for file in _tables_among(files) if file.stem != "metadata" and parquet.holds_images(file)]
    found = _cifar100(path) or _packed_files(tars + tables)
    others = (_images_in(file) for file in arrays + _visible(path, "*.zip"))
    return found or next(filter(None, others), None)


def _images_in(file: Path) -> Layout | None:
    """None if the array or zip holds something else."""
    with suppress(InputError):
        layout = _detect_file(file)
        if layout and _count_up_to(layout, 1):
            return layout
    return None


def _count_up_to(layout: Layout, most: int) -> int:
    """Counting all of a large set of shards takes long."""
    streams = [source.unpack or source.read for source in layout.splits.values()]
    return sum(1 for _ in islice(chain.from_iterable(stream() for stream in streams if stream), most))


def _arrays(folder: Path, files: list[Path]) -> Layout:
    if len(files) > 1 and not split_named(files[0].stem):
        raise InputError(f"{folder} holds several arrays: name one of them, or call them train.npz and val.npz")
    splits: dict[str, Source] = {}
    for file in files:
        splits |= _numpy_splits(file, split_named(file.stem) or "train")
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
        files = [file for file in _visible(folder, "*images?idx3-ubyte*") if file.is_file()]
        sets = sorted({re.split("train|test|t10k", file.name)[0].strip("-_") for file in files})
        if len(sets) > 1 and settings.data_version > 1:  # as EMNIST comes
            raise InputError(f"{folder} holds {' and '.join(sets)}: give a --data-dir with the files of one")
        for file in files:  # the unzipped twin sorts first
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


def _image_folder(path: Path, all_files: list[Path], use_label_files: bool = True) -> Layout | None:
    """Any tree of images."""

    def name_of(file: Path) -> str:
        return "/".join(file.parts[len(path.parts) :])

    files = {name_of(file): file for file in images_among(all_files, path)}
    if not files:
        return None
    tree = None
    label_file = path / LABEL_FILE
    if use_label_files and label_file.is_file():
        tree = sorted_by_label_file(list(files), label_file.read_bytes(), str(label_file))
    if tree is None:
        others = map(name_of, all_files) if use_label_files else []
        tree = sorted_by_folder(list(files), path)
        tree = with_listed_classes(tree, others, lambda name: (path / name).read_bytes(), path)

    splits = {}
    for split, label_of in tree.splits.items():
        known = [label for label in label_of.values() if label is not None]
        splits[split] = Source([files[name] for name in label_of], known if len(known) == len(label_of) else None)
    return Layout("folder", splits, tree.classes)


def _tables_among(files: list[Path]) -> list[Path]:
    """The parquet files. One beside a tar of its name, as img2dataset writes them, only describes that tar."""
    tars = {file.with_suffix("") for file in files if file.suffix.lower() == ".tar"}
    return [file for file in files if file.suffix.lower() == ".parquet" and file.with_suffix("") not in tars]


def _packed_files(files: list[Path]) -> Layout | None:
    """The parquet files or tar shards among a folder's files."""
    tables = _tables_among(files)
    shards = [file for file in files if file.name.lower().endswith(TAR_SUFFIXES)]
    if tables:
        return parquet_layout(tables)
    if len(shards) == 1:
        return _detect_file(shards[0])
    return shard_layout(shards) if shards else None
