"""Sets of samples as files: reading anyone's folder or array, and writing ADM's .npz."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from common.errors import InputError
from common.runtime.files import Opener, atomic_write, must_exist
from data.image_sets.cache import Prepare, load_cached
from data.image_sets.dataset import ImageSet
from data.image_sets.layouts import detect_layout
from data.image_sets.sources import Source
from data.images import ImageFile, open_rgb, upright_size
from pipelines.ddpm.options import NPZ, PICTURES

NOT_SAMPLES = {*PICTURES.values(), "report.png", "nearest.png"}  # what our own commands write beside samples


@dataclass(frozen=True)
class AsTheyAre:
    """Takes images of one size and no other, since resizing would change their scores unnoticed."""

    shape: tuple[int, ...]  # (H, W, C)

    def __call__(self, image: Image.Image, name: object = "a sample") -> np.ndarray:
        height, width, channels = self.shape
        if image.size != (width, height):
            raise InputError(
                f"{name} is {image.width} x {image.height}, and the first is {width} x {height}: remove it, or resize"
                " them all with --image-size"
            )
        return np.array(image.convert("L" if channels == 1 else "RGB")).reshape(self.shape)

    def read(self, path: ImageFile) -> np.ndarray:
        """The pixels of an image file."""
        return self(open_rgb(path), path)


def find_samples(path: Path) -> Source:
    """The images in anything that --data-dir could name. The grid that `sample` writes beside them is not one."""
    must_exist(path, "--samples")
    splits = detect_layout(path).splits
    if len(splits) > 1:
        raise InputError(f"--samples {path} holds the splits {' and '.join(splits)}: give the file or folder of one")
    source = splits["train"]
    if source.read is None:
        source = Source([file for file in source.files if file.name not in NOT_SAMPLES])
        if not source.files and (path / NPZ).is_file():
            return find_samples(path / NPZ)
    if source.count() < 2:
        raise InputError(f"--samples {path} holds {source.count()} samples, and a score needs at least 2")
    return source


def first_size(source: Source) -> tuple[int, int]:
    """(height, width)."""
    if source.read is None:
        width, height = upright_size(source.files[0])
        return height, width
    pixels, _ = next(source.read())
    return pixels.shape[0], pixels.shape[1]


def load_images(name: str, source: Source, prepare: Prepare, folder: Path, skip_unreadable: bool) -> ImageSet:
    """All of them, decoded into the cache `folder`."""
    cached = load_cached(name, source, prepare, folder, skip_unreadable)
    return ImageSet(cached, np.arange(len(cached.pixels)))


def write_npz(path: Path, batches: Sequence[Tensor], labels: Tensor | None, open_file: Opener = atomic_write) -> None:
    """`arr_0` is the `batches` (B, C, H, W), and `arr_1` the labels, if any.

    Pixels are in ADM's layout, uint8 (N, H, W, 3). Floats stay as they are, (N, C, H, W).
    """

    def stored(batch: Tensor) -> np.ndarray:
        return (batch if batch.is_floating_point() else batch.expand(-1, 3, -1, -1).permute(0, 2, 3, 1)).numpy()

    count = sum(len(batch) for batch in batches)
    first = stored(batches[0])
    header = {"descr": first.dtype.str, "fortran_order": False, "shape": (count, *first.shape[1:])}
    with open_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        # A batch at a time: np.savez would need a second copy of them all, which may be 10 GB.
        with archive.open("arr_0.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, header)
            for batch in batches:
                member.write(stored(batch).tobytes())
        if labels is not None:
            with archive.open("arr_1.npy", "w") as member:
                np.save(member, labels.cpu().numpy())
