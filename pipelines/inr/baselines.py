"""What `evaluate` sets our files beside: the usual codecs, published curves, and the BD-rate between two curves."""

import io
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, features
from scipy.interpolate import PchipInterpolator

from common.errors import InputError, first_line, require, warn
from common.runtime.files import must_exist
from common.world import World
from pipelines.inr.files import score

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


# ----------------------------------------------------------------------------------------------------------------------
# Other people's rate-distortion curves, for `evaluate --published`. The file is JSON:
#
# {"VTM": {"images": ["kodim01", "kodim02"], "bpp": [0.15, 0.3], "psnr": [29.4, 32.0]}, ...}
#
# `images` are the stems of the files that the means are over. Sets of photos differ by several dB, so a curve is drawn
# only beside scores on the very same ones.


def read_published(path: Path, stems: Sequence[str], world: World) -> dict[str, list[tuple[float, float]]]:
    """(bpp, PSNR) of each codec in the file that was measured on these images. The others get a warning."""
    must_exist(path, "--published")
    curves = {}
    left_out = []
    try:
        for codec, entry in json.loads(path.read_bytes()).items():
            points = [(float(bpp), float(psnr)) for bpp, psnr in zip(entry["bpp"], entry["psnr"], strict=True)]
            if points and sorted(entry.get("images", [])) == sorted(stems):
                curves[codec] = points
            else:
                left_out.append(codec)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        expected = 'JSON with "images", "bpp" and "psnr" for each codec'
        raise InputError(f"--published {path} must be {expected} ({first_line(error)})") from None
    if left_out and world.is_main:
        warn(f'not drawn, as their "images" are not the {len(stems)} that are scored: {", ".join(left_out)}')
    return curves


# ----------------------------------------------------------------------------------------------------------------------
# The Bjontegaard delta rate: how much larger one codec's files are than another's, at equal PSNR

Curve = Iterable[tuple[float, float]]  # (rate, PSNR), in any order


def bd_rate(test: Curve, anchor: Curve) -> float | None:
    """In per cent, over the PSNRs that both curves span; below 0 if `test` is better. None if they share none."""
    ours = _log_rate(test)
    theirs = _log_rate(anchor)
    if ours is None or theirs is None:
        return None
    low = max(ours.x[0], theirs.x[0])
    high = min(ours.x[-1], theirs.x[-1])
    if high <= low:
        return None
    mean_difference = (ours.integrate(low, high) - theirs.integrate(low, high)) / (high - low)
    return 100 * math.expm1(mean_difference)


def _log_rate(curve: Curve) -> Any:
    """ln(rate) as a function of PSNR, without the points that a smaller file matches. None if under two are left."""
    useful: list[tuple[float, float]] = []
    for rate, psnr in sorted(curve):
        if not useful or psnr > useful[-1][0]:
            useful.append((psnr, math.log(rate)))
    return PchipInterpolator(*zip(*useful, strict=True)) if len(useful) > 1 else None
