"""The shipped prior's defaults beside Pillow's default AVIF, at that AVIF's sizes.

    python -m benchmarks.photos_by_eye FOLDER

It needs the ssimulacra2 package, and libjxl's butteraugli_main (Debian's libjxl-devtools).
"""

import io
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from data.images import list_images, open_rgb
from pipelines import inr
from pipelines.inr.files import score
from pipelines.inr.metrics import ssimulacra2

QUALITIES = (35, 50, 65)


def butteraugli(decoded: np.ndarray, image: np.ndarray) -> tuple[float, float]:
    """Of uint8 (3, H, W): the distance at the worst place, and its 3-norm over the picture. Lower is better."""
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/{name}.ppm" for name in ("image", "decoded")]
        for planes, file in zip((image, decoded), files, strict=True):
            Image.fromarray(planes.transpose(1, 2, 0)).save(file)
        command = ["butteraugli_main", *files, "--pnorm", "3"]
        words = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    return float(words[0]), float(words[-1])


def scores(decoded: np.ndarray, image: np.ndarray) -> list[float]:
    """SSIMULACRA 2, the two of butteraugli, and PSNR."""
    return [ssimulacra2(decoded, image), *butteraugli(decoded, image), score(decoded, image)]


def as_avif(image: np.ndarray, quality: int) -> tuple[int, np.ndarray]:
    """The file's size, and what it decodes to."""
    file = io.BytesIO()
    Image.fromarray(image.transpose(1, 2, 0)).save(file, "AVIF", quality=quality)
    return file.getbuffer().nbytes, np.array(Image.open(file).convert("RGB")).transpose(2, 0, 1)


def main(folder: Path) -> None:
    """Print a line for each photo and quality, and each quality's means."""
    codec = inr.load()
    print("bpp, then ours / AVIF's: SSIMULACRA 2, butteraugli at worst, its 3-norm, PSNR")

    def show(name: str, row: np.ndarray) -> None:
        pairs = (f"{ours:7.2f} /{theirs:6.2f}" for ours, theirs in row[1:].reshape(2, -1).T)
        print(f"{name[:24]:24} {row[0]:.2f}", *pairs, flush=True)

    for quality in QUALITIES:
        rows = []
        for path in list_images(folder):
            picture = open_rgb(path)
            image = np.array(picture).transpose(2, 0, 1)
            size, theirs = as_avif(image, quality)
            ours = codec.decode(codec.encode(np.array(picture), size=size)).numpy()
            rows.append(np.array([8 * size / image[0].size, *scores(ours, image), *scores(theirs, image)]))
            show(path.stem, rows[-1])
        show(f"mean at quality {quality}", np.mean(rows, axis=0))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
