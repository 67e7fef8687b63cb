"""Data sets of floats: .npy and .npz files, and the latents that EDM2's dataset_tool.py writes, a .npy for each."""

import io
import json
import struct
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import InputError
from data.array_files import MAX_CLASSES, array_type, choose_array, npz_keys, read_array, reading
from data.fingerprint import fingerprint
from data.image_sets.cache import Cached
from data.image_sets.dataset import ImageSet
from data.image_sets.file_names import LABEL_FILE, sorted_by_label_file
from data.image_sets.sources import split_named
from data.image_sets.values import Floats
from data.inputs import list_files, read_range
from data.remembered import Names, Scan, joined_names, remembered

ARRAY_NAMES = ("images", "latents", "x", "data", "arr_0")  # in a .npz
LABEL_NAMES = ("labels", "y", "arr_1")
MAX_SAMPLE_BYTES = 2**28
ZIP_HEADER_BYTES = 30  # before a member's name; its last four give the lengths of what follows


def float_splits(path: Path) -> dict[str, ImageSet] | None:
    """The splits in `path` by name, or None if it holds no floats."""
    if path.suffix.lower() == ".zip" or (path / LABEL_FILE).is_file():
        return _separate_samples(path)
    files = [path] if path.is_file() else sorted(path.glob("[!.]*.np[yz]"))
    named = {split_named(file.stem): file for file in files}
    if path.is_file() or (len(files) == 1 and len(list(path.glob("[!.]*"))) == 1):
        named = {"train": files[0]}
    if "train" not in named or not _holds_floats(named["train"]):
        return None

    splits = {split: _one_array(file) for split, file in named.items() if split}
    for split, images in splits.items():
        if images.values is None or images.clean_shape != splits["train"].clean_shape:
            raise InputError(f"{named[split]} does not hold floats of the shape that {named['train'].name} has")
    return splits


def _key_in(file: Path) -> str | None:
    return choose_array(npz_keys(file), ARRAY_NAMES) if file.suffix.lower() == ".npz" else None


def _holds_floats(file: Path) -> bool:
    key = _key_in(file)
    return (key is not None or file.suffix.lower() == ".npy") and array_type(file, key).kind == "f"


def _one_array(file: Path) -> ImageSet:
    """A .npy is read in place, at any size."""
    labels = None
    if file.suffix.lower() == ".npy":
        with reading(file):
            array = np.load(file, mmap_mode="r")
    else:
        array = read_array(file, _key_in(file))
        label_key = next((key for key in LABEL_NAMES if key in npz_keys(file)), None)
        labels = None if label_key is None else _classes(read_array(file, label_key), len(array), file)
    if array.ndim not in (3, 4) or 0 in array.shape:
        raise InputError(f"{file} has the shape {array.shape}, not N x C x H x W, N x H x W x C or N x H x W")
    return ImageSet.of(_channels_first(array), labels)


def _classes(labels: np.ndarray, count: int, file: Path) -> np.ndarray:
    is_whole = labels.dtype.kind in "iuf" and ((labels >= 0) & (labels < MAX_CLASSES) & (labels % 1 == 0)).all()
    if not is_whole or labels.size != count:
        raise InputError(f"{file} needs one label for each of {count} samples, a whole number in 0..{MAX_CLASSES - 1}")
    return labels.astype(np.int64).ravel()


def _channels_first(array: np.ndarray) -> np.ndarray:
    """Two equal sides tell where the channels are. With none, the channels are the shorter end."""
    if array.ndim == 3:
        return array[:, None]
    _, first, middle, last = array.shape
    is_last = middle != last and (first == middle or last < first)
    return array.transpose(0, 3, 1, 2) if is_last else array


# ----------------------------------------------------------------------------------------------------------------------
# A file for each sample


class _Samples:
    """Stands in for an array (N, C, H, W). `contents(row)` is a .npy file's bytes."""

    def __init__(self, root: Path, names: Names, contents: Callable[[int], bytes]) -> None:
        self._root = root
        self._names = names
        self._contents = contents
        self.shape = (len(names), *self._read(0).shape)

    def _read(self, row: int) -> np.ndarray:
        with reading(self._root / self._names[row]):
            sample = np.load(io.BytesIO(self._contents(row)))
            if sample.ndim != 3 or sample.dtype.kind != "f":
                raise ValueError(f"it holds {sample.dtype} of the shape {sample.shape}, not floats as C x H x W")
        return sample

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        samples = [self._read(row) for row in rows.tolist()]
        for row, sample in zip(rows.tolist(), samples, strict=True):
            if sample.shape != self.shape[1:]:
                raise InputError(f"{self._root / self._names[row]} has the shape {sample.shape}, unlike the first")
        return np.stack(samples)


def _separate_samples(path: Path) -> dict[str, ImageSet] | None:
    found = remembered(path, "float samples", partial(_scan, path))
    names = Names(found["names"])
    if not names:
        return None

    def contents(row: int) -> bytes:
        if "places" in found:
            return _zip_member(path, *found["places"][row].tolist())
        return (path / names[row]).read_bytes()

    samples = _Samples(path, names, contents)
    labels = found.get("labels")
    some_rows = np.unique(np.linspace(0, len(names) - 1, 64).astype(int))
    checksum = fingerprint(found["names"], samples[some_rows], *([] if labels is None else [labels]))
    return {"train": ImageSet(Cached(None, labels, checksum), np.arange(len(names)), Floats(samples))}


def _scan(path: Path) -> Scan:
    found: dict[str, Any] = {}
    with reading(path):
        if path.is_dir():
            files = [file for file in list_files(path) if file.suffix == ".npy"]
            names = [file.relative_to(path).as_posix() for file in files]
            label_files = {LABEL_FILE: (path / LABEL_FILE).read_bytes()}
        else:
            files = [path]
            with zipfile.ZipFile(path) as archive:
                members = {one.filename: one for one in archive.infolist() if Path(one.filename).name[:1] != "."}
                label_files = {name: archive.read(name) for name in members if Path(name).name == LABEL_FILE}
            names = sorted(name for name in members if name.endswith(".npy")) if label_files else []
            found["places"] = np.array([_place_of(members[name]) for name in names], np.int64)
        for label_file, contents in label_files.items() if names else ():
            if json.loads(contents).get("labels") is not None:
                tree = sorted_by_label_file(names, contents, f"{path}/{label_file}", label_file[: -len(LABEL_FILE)])
                labels = list(tree.splits["train"].values()) if tree else [None]
                found |= {} if None in labels else {"labels": np.array(labels, np.int64)}
    return Scan(found | {"names": joined_names(names)}, files, is_exact=path.is_file())


def _place_of(member: zipfile.ZipInfo) -> tuple[int, int, bool, int]:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.file_size > MAX_SAMPLE_BYTES:
        raise ValueError(f"its {member.filename} is too large, or packed in a rare way: unpack the zip")
    return member.header_offset, member.compress_size, member.compress_type == zipfile.ZIP_DEFLATED, member.CRC


def _zip_member(path: Path, offset: int, size: int, is_deflated: bool, crc: int) -> bytes:
    """Read where it lies: zipfile would first read the list of a million members, in each loader worker."""
    name_bytes, extra_bytes = struct.unpack("<HH", read_range(path, offset, ZIP_HEADER_BYTES)[-4:])
    contents = read_range(path, offset + ZIP_HEADER_BYTES + name_bytes + extra_bytes, size)
    if is_deflated:
        contents = zlib.decompressobj(-zlib.MAX_WBITS).decompress(contents, MAX_SAMPLE_BYTES)
    if zlib.crc32(contents) != crc:
        raise ValueError("it is damaged; copy or download the zip again")
    return contents
