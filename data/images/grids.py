"""Grids and animations of uint8 images."""

import importlib.util
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from common.errors import require
from common.runtime.files import Opener, atomic_write

VISIBLE_SIDE = 96  # pixels
WIDEST_ENLARGED = 1024


def grid(images: Tensor, columns: int | None = None) -> Tensor:
    """(N, C, H, W) as one picture with 1 px white borders, in floor(sqrt N) columns unless told."""
    count, channels, height, width = images.shape
    columns = columns or math.isqrt(count)
    rows = math.ceil(count / columns)
    # A border above and left of each image, and white images to fill the last row.
    cells = F.pad(images, (1, 0, 1, 0, 0, 0, 0, rows * columns - count), value=255)
    sheet = cells.reshape(rows, columns, channels, height + 1, width + 1).permute(2, 0, 3, 1, 4)
    return F.pad(sheet.reshape(channels, rows * (height + 1), -1), (0, 1, 0, 1), value=255)


def enlarged_grid(images: Tensor, columns: int | None = None) -> Tensor:
    """Like `grid`, but a small image's pixels are repeated until it can be seen."""
    count, _, height, width = images.shape
    most = WIDEST_ENLARGED // ((columns or math.isqrt(count)) * width)
    factor = max(min(math.ceil(VISIBLE_SIDE / max(height, width)), most), 1)
    return grid(images.repeat_interleave(factor, dim=2).repeat_interleave(factor, dim=3), columns)


def write_gif(
    path: Path, frames: Tensor, open_file: Opener = atomic_write, seconds: float = 5.0, is_loop: bool = False
) -> None:
    """Play frames (F, C, H, W) over about `seconds`, and then rest on the last.

    A loop through one scene does not rest. Its frames share a palette, which is far faster and does not flicker.
    """
    hundredths = max(round(100 * seconds / len(frames)), 2)  # GIF's unit; viewers slow a shorter frame down
    milliseconds = [10 * hundredths] * len(frames)
    pictures = [Image.fromarray(frame.numpy()) for frame in frames.expand(-1, 3, -1, -1).permute(0, 2, 3, 1)]
    if is_loop:
        palette = pictures[len(pictures) // 2].quantize()
        pictures = [picture.quantize(palette=palette, dither=Image.Dither.NONE) for picture in pictures]
    else:
        milliseconds[-1] = 2000
    duration = milliseconds if len(frames) > 1 else milliseconds[0]
    with open_file(path) as file:
        pictures[0].save(
            file, "GIF", save_all=True, append_images=pictures[1:], duration=duration, loop=0, optimize=False
        )


def can_write_mp4() -> bool:
    """Whether imageio has its ffmpeg, which `pip install imageio-ffmpeg` brings."""
    return importlib.util.find_spec("imageio_ffmpeg") is not None


def write_mp4(path: Path, frames: Sequence[Path], frame_rate: float, open_file: Opener = atomic_write) -> None:
    """Play image files of one size, as H.264. An odd width or height is made even, which players need."""
    imageio = require("imageio.v2")
    with tempfile.TemporaryDirectory() as folder:  # ffmpeg writes only to a path
        video = Path(folder) / "video.mp4"
        with imageio.get_writer(video, format="FFMPEG", fps=frame_rate, quality=8, macro_block_size=2) as writer:
            for frame in frames:
                pixels = imageio.imread(frame)
                height, width, _ = pixels.shape
                writer.append_data(np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge"))
        with open_file(path) as file:
            file.write(video.read_bytes())
