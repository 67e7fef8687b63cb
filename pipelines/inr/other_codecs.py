"""JPEG, WebP and AVIF through Pillow, at a given file size."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, features

from pipelines.inr.folders import score

SETTINGS: dict[str, dict[str, Any]] = {
    "JPEG": {"optimize": True},
    "WebP": {"method": 6},
    "AVIF": {"speed": 6, "max_threads": 1},
}
LONGEST_SIDE = {"JPEG": 65500, "WebP": 16383, "AVIF": 16384}


@dataclass(frozen=True)
class Point:
    """One file of another codec."""

    size: int  # bytes
    psnr: float
    decoded: np.ndarray


def available(codec: str, image: np.ndarray) -> bool:
    """Whether this Pillow has the codec, and the image is small enough for it."""
    built = codec == "JPEG" or (codec.lower() in features.get_supported_modules())
    return built and max(image.shape) <= LONGEST_SIDE[codec]


def sweep(codec: str, image: np.ndarray) -> Callable[[int], Point]:
    """A function from a quality, 0 to 100, to the file that the codec makes of an image (3, H, W)."""

    @cache
    def at(quality: int) -> Point:
        file = io.BytesIO()
        Image.fromarray(image.transpose(1, 2, 0)).save(file, codec, quality=quality, **SETTINGS[codec])
        decoded = np.array(Image.open(file).convert("RGB")).transpose(2, 0, 1)
        return Point(file.getbuffer().nbytes, score(decoded, image), decoded)

    return at


def at_size(at: Callable[[int], Point], size: int) -> tuple[float | None, Point]:
    """The PSNR at `size` bytes, between the two qualities round it, and the largest file that is not larger.

    If no file is that small, the PSNR is None and the file is the smallest.
    """
    low = 0
    high = 100
    if at(low).size > size:
        return None, at(low)
    while high - low > 1:
        middle = (low + high) // 2
        if at(middle).size <= size:
            low = middle
        else:
            high = middle

    below = at(low)
    above = at(high)
    if above.size <= size:
        return above.psnr, above
    gained = (above.psnr - below.psnr) * math.log(size / below.size) / math.log(above.size / below.size)
    return below.psnr + gained, below
