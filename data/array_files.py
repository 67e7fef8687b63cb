"""Readers of files that hold many small images: .npy and .npz, MNIST's idx, and CIFAR's pickles.

Each yields uint8 images (H, W, C) with their labels one at a time, so a header's claims allocate nothing.
"""

import gzip
import io
import math
import pickle
import re
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from common.errors import InputError, first_line
from common.runtime.reading import settings
from data.images import MAX_PIXELS

Labelled = Iterator[tuple[np.ndarray, int | None]]  # (image, label) pairs

MAX_CLASSES = 100_000
MAX_WHOLE_BYTES = 2**31  # for what cannot be streamed: labels, a pickle, an array in Fortran order
IDX_LABELS = 0x801  # the first number of an idx file; its last byte counts the dimensions
IDX_IMAGES = 0x803
IMAGENET_FILE = r"(train_data_batch_\d+|val_data)\.npz"  # of the downsampled ImageNet sets
DAMAGE = (EOFError, ValueError, zlib.error, zipfile.BadZipFile, tarfile.TarError, struct.error, RuntimeError)


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Blame `path` for whatever its parser raises."""
    try:
        yield
    except (OSError, *DAMAGE) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or first_line(error, 600)}") from None


def _read(file: IO[bytes], size: int) -> bytes:
    if not 0 <= size <= MAX_WHOLE_BYTES:
        raise ValueError(f"it claims {size:,} bytes where the limit is {MAX_WHOLE_BYTES:,}")
    parts = []
    while size:
        part = file.read(min(size, 2**24))  # in pieces: read(n) allocates n bytes first
        if not part:
            raise EOFError("it ends early; copy or download it again")
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def _image_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """(H, W, C) of a stack of images; or (C, H, W), if it is stored as planes."""
    image = (*shape[1:], 1) if len(shape) == 3 else shape[1:]
    if len(shape) == 2 and 3 * math.isqrt(shape[1] // 3) ** 2 == shape[1]:  # flat, as ImageNet32 and CIFAR-10 are
        side = math.isqrt(shape[1] // 3)
        image = (3, side, side)
    if len(image) != 3 or not {image[0], image[2]} & {1, 3} or min(shape) < 1:
        raise ValueError(f"its images have shape {shape}, not N x H x W, N x H x W x 3 or N x 3 x H x W")
    if math.prod(image) > (3 if 3 in image else 1) * MAX_PIXELS:
        raise ValueError(f"its images are over the limit of {MAX_PIXELS:,} pixels")
    return image


def _stream(file: IO[bytes], shape: tuple[int, ...], labels: np.ndarray | None) -> Labelled:
    image = _image_shape(shape)
    if labels is not None:
        whole = labels.dtype.kind in "iuf" and bool(((labels >= 0) & (labels < MAX_CLASSES) & (labels % 1 == 0)).all())
        if not whole or labels.size != shape[0]:
            raise ValueError(
                f"it needs one label for each of {shape[0]} images, a whole number in 0..{MAX_CLASSES - 1}"
            )
    for index in range(shape[0]):
        pixels = np.frombuffer(_read(file, math.prod(image)), np.uint8).reshape(image)
        if image[2] not in (1, 3):
            pixels = pixels.transpose(1, 2, 0)
        yield pixels, None if labels is None else int(labels.flat[index])
    file.read(1)  # reaching the end makes gzip and zip verify their checksums


def _npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    version = np.lib.format.read_magic(file)
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    try:
        return read(file)
    except Exception as error:  # the header is Python source, and its parser raises all sorts
        raise ValueError(f"its header is damaged ({first_line(error)})") from None


def npz_keys(path: Path) -> list[str]:
    """The names of the arrays in a .npz file."""
    with reading(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def choose_array(keys: Sequence[str], usual_names: Sequence[str]) -> str | None:
    """The first of the `usual_names` among a file's `keys`, or else its only key."""
    for name in usual_names:
        if name in keys:
            return name
    return keys[0] if len(keys) == 1 else None


def read_array(
    path: Path, key: str | None = None, most_bytes: int = MAX_WHOLE_BYTES, most_rows: float = math.inf
) -> np.ndarray:
    """A .npy file, or one array of a .npz, whole. Nothing is unpickled. Its rows may lie along either end."""
    with reading(path), ExitStack() as stack:
        if key is None:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
        else:
            archive = stack.enter_context(zipfile.ZipFile(path))
            if f"{key}.npy" not in archive.namelist():
                raise ValueError(f"it has no array {key!r}")
            file = stack.enter_context(archive.open(f"{key}.npy"))
        shape, fortran_order, dtype = _npy_header(file)
        if dtype.hasobject:
            raise ValueError("it holds pickled objects: save plain numbers or text")
        if max([math.prod(shape[:-1]), *shape]) > most_rows:
            raise ValueError(f"its shape {shape} is over the limit of {most_rows:,} rows")
        size = math.prod(shape) * dtype.itemsize
        if size > most_bytes:
            raise ValueError(f"it claims {size:,} bytes where the limit is {most_bytes:,}")
        return np.ndarray(shape, dtype, _read(file, size), order="F" if fortran_order else "C")


def read_numpy(path: Path, images_key: str | None = None, labels_key: str | None = None) -> Labelled:
    """A .npy file, or the named arrays of a .npz."""
    with reading(path), ExitStack() as stack:
        labels = None
        if images_key is None:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
        else:
            archive = stack.enter_context(zipfile.ZipFile(path))
            if labels_key is not None:
                file = stack.enter_context(archive.open(f"{labels_key}.npy"))
                shape, _, dtype = _npy_header(file)
                labels = np.frombuffer(_read(file, math.prod(shape) * dtype.itemsize), dtype)
            file = stack.enter_context(archive.open(f"{images_key}.npy"))
        shape, fortran_order, dtype = _npy_header(file)
        if dtype != np.uint8:
            raise ValueError(f"its images are {dtype}: save them as uint8, 0 to 255. train_flow.py takes floats.")
        if fortran_order:
            whole = np.frombuffer(_read(file, math.prod(shape)), dtype).reshape(shape, order="F")
            file = io.BytesIO(whole.tobytes())
        if labels is not None and len(shape) == 2 and re.fullmatch(IMAGENET_FILE, path.name):
            labels = labels - 1  # its classes count from 1
        yield from _stream(file, shape, labels)


def count_numpy(path: Path, key: str | None = None) -> int:
    """How many images a .npy file, or an array of a .npz, claims to hold."""
    with reading(path), ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path)) if key else None
        file = stack.enter_context(archive.open(f"{key}.npy") if archive else path.open("rb"))
        shape, _, _ = _npy_header(file)
        held = archive.getinfo(f"{key}.npy").file_size if archive else path.stat().st_size
        return min(shape[0], held // max(math.prod(shape[1:]), 1)) if shape else 0  # reading reports a false claim


def array_type(path: Path, key: str | None = None) -> np.dtype:
    """Of a .npy file, or of an array of a .npz, from its header alone."""
    with reading(path), ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path)) if key else None
        file = stack.enter_context(archive.open(f"{key}.npy") if archive else path.open("rb"))
        return _npy_header(file)[2]


def _open_idx(path: Path, magic: int, stack: ExitStack) -> tuple[IO[bytes], tuple[int, ...]]:
    file: IO[bytes] = stack.enter_context(path.open("rb"))
    zipped = file.read(2) == b"\x1f\x8b"  # browsers unzip a download and keep its name
    file.seek(0)
    if zipped:
        file = cast(IO[bytes], stack.enter_context(gzip.GzipFile(fileobj=file)))
    if struct.unpack(">I", _read(file, 4)) != (magic,):
        raise ValueError(f"an idx file of this name must start with the number {magic}")
    dimensions = magic & 0xFF
    return file, struct.unpack(f">{dimensions}I", _read(file, 4 * dimensions))


def read_idx(images: Path, labels: Path | None) -> Labelled:
    """MNIST's format: a file of images and perhaps one of labels, gzipped or not. EMNIST's lie on their side."""
    with ExitStack() as stack:
        values = None
        if labels is not None:
            with reading(labels):
                file, (count,) = _open_idx(labels, IDX_LABELS, stack)
                values = np.frombuffer(_read(file, count), np.uint8)
                file.read(1)  # verifies gzip's checksum
        with reading(images):
            file, shape = _open_idx(images, IDX_IMAGES, stack)
            is_transposed = images.name.lower().startswith("emnist") and settings.data_version > 1
            for pixels, label in _stream(file, shape, values):
                yield pixels.swapaxes(0, 1) if is_transposed else pixels, label


class _ArrayUnpickler(pickle.Unpickler):
    """Builds plain values and numpy arrays. A pickle can otherwise call any function."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): lambda *arguments: np.dtype("u1" if arguments[0] == "u1" else "i8").newbyteorder("="),
            ("numpy.core.multiarray", "_reconstruct"): lambda *_: np.empty(0, np.uint8),
            ("numpy.core.numeric", "_frombuffer"): lambda data, dtype, shape, order: np.ndarray(
                shape, dtype, data, order=order
            ),
            ("_codecs", "encode"): lambda text, _encoding: text.encode("latin1"),
        }
        try:
            return allowed[module.replace("._core", ".core"), name]
        except KeyError:
            raise ValueError(f"it asks for {module}.{name}, which a CIFAR batch never does") from None


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _unpickled(file: IO[bytes]) -> dict[str, Any]:
    return {_text(key): value for key, value in _ArrayUnpickler(file, encoding="latin1").load().items()}


def cifar100_classes(path: Path) -> tuple[str, ...]:
    """From CIFAR-100's file `meta`, or from the archive that holds it."""
    with reading(path), ExitStack() as stack:
        file: IO[bytes] | None = stack.enter_context(path.open("rb"))
        if path.name != "meta":
            archive = stack.enter_context(tarfile.open(fileobj=file))
            file = next((archive.extractfile(member) for member in archive if Path(member.name).name == "meta"), None)
        if file is None:
            raise ValueError("it lacks CIFAR-100's file meta")
        try:
            return tuple(map(_text, _unpickled(file)["fine_label_names"]))
        except Exception as error:
            raise ValueError(f"not CIFAR-100's names of classes ({first_line(error)})") from None


def _cifar_batch(file: IO[bytes]) -> Labelled:
    try:
        batch = _unpickled(file)
        images = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)  # stored as planes
        labels = np.array(batch["fine_labels"] if "fine_labels" in batch else batch["labels"])
    except Exception as error:
        raise ValueError(f"not a CIFAR batch ({first_line(error)})") from None
    if images.dtype != np.uint8:
        raise ValueError("its images are not uint8")
    return _stream(io.BytesIO(images.tobytes()), images.shape, labels)


def read_cifar(batches: list[Path]) -> Labelled:
    """CIFAR's unpacked batches, in the order given."""
    for path in batches:
        with reading(path), path.open("rb") as file:
            yield from _cifar_batch(file)


def read_cifar_archive(path: Path, prefix: str) -> Labelled:
    """The batches whose names start with `prefix`, in the order of their names. Nothing is extracted."""
    with reading(path), tarfile.open(path) as archive:
        members = [member for member in archive if member.isfile() and Path(member.name).name.startswith(prefix)]
        for member in sorted(members, key=lambda member: member.name):
            yield from _cifar_batch(cast(IO[bytes], archive.extractfile(member)))
