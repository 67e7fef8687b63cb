"""JPEG, WebP and AVIF through Pillow, and JPEG XL through imagecodecs, at a given file size."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from PIL import Image, features

from common.errors import require
from pipelines.inr.folders import score

AVIF_SPEED = 3
SETTINGS: dict[str, dict[str, Any]] = {
    "JPEG": {"optimize": True},
    "WebP": {"method": 6},
    # At its best for PSNR. Pillow's defaults halve the colour's resolution and tune for the eye, which costs 0.5 dB.
    "AVIF": {"speed": AVIF_SPEED, "subsampling": "4:4:4", "advanced": {"tune": "psnr"}, "max_threads": 1},
    "JPEG XL": {"effort": 7, "numthreads": 1},  # tuned for the eye, and imagecodecs has no other way
}
LONGEST_SIDE = {"JPEG": 65500, "WebP": 16383, "AVIF": 16384, "JPEG XL": 2**18}


@dataclass(frozen=True)
class Point:
    """One file of another codec."""

    size: int  # bytes
    psnr: float
    decoded: np.ndarray


def available(codec: str, image: np.ndarray) -> bool:
    """Whether the codec is installed, and the image is small enough for it."""
    if codec == "JPEG XL":
        built = find_spec("imagecodecs") is not None
    else:
        built = codec == "JPEG" or (codec.lower() in features.get_supported_modules())
    return built and max(image.shape) <= LONGEST_SIDE[codec]


def sweep(codec: str, image: np.ndarray, **settings: Any) -> Callable[[int], Point]:
    """A function from a quality, 0 to 100, to the file that the codec makes of an image (3, H, W)."""
    pixels = np.ascontiguousarray(image.transpose(1, 2, 0))
    settings = SETTINGS[codec] | settings

    @cache
    def at(quality: int) -> Point:
        if codec == "JPEG XL":
            imagecodecs = require("imagecodecs")
            distance = 25 * 0.01 ** (quality / 100)  # 25 is the largest that it takes
            contents = imagecodecs.jpegxl_encode(pixels, distance=distance, **settings)
            decoded = imagecodecs.jpegxl_decode(contents)
        else:
            file = io.BytesIO()
            Image.fromarray(pixels).save(file, codec, quality=quality, **settings)
            contents = file.getvalue()
            decoded = np.array(Image.open(file).convert("RGB"))
        decoded = decoded.transpose(2, 0, 1)
        return Point(len(contents), score(decoded, image), decoded)

    return at


def at_size(at: Callable[[int], Point], size: int, gap: int = 1) -> tuple[float | None, Point]:
    """The PSNR at `size` bytes, between two qualities at most `gap` apart, and the file of the lower one.

    If no file is that small, the PSNR is None and the file is the smallest.
    """
    low = 0
    high = 100
    if at(low).size > size:
        return None, at(low)
    while high - low > gap:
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
