"""What `evaluate` sets our files beside: the usual codecs, and the BD-rate between two curves."""

import io
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from PIL import Image, features
from scipy.interpolate import PchipInterpolator

from common.errors import require
from data.inr.signal_files import rate_of
from data.inr.signals import Signal
from pipelines.inr.files import score

AVIF_SPEED = 3
SETTINGS: dict[str, dict[str, Any]] = {
    "JPEG": {"optimize": True},
    "WebP": {"method": 6},
    # At its best for PSNR. Pillow's defaults halve the colour's resolution and tune for the eye, which costs 0.5 dB.
    "AVIF": {"speed": AVIF_SPEED, "subsampling": "4:4:4", "advanced": {"tune": "psnr"}, "max_threads": 1},
    "JPEG XL": {"effort": 7, "numthreads": 1},  # tuned for the eye, and imagecodecs has no other way
}
AVIF_BY_EYE = {"tune": "iq"}  # libaom's tuning for photos, which is made for SSIMULACRA 2 and the eye
SOUND_FORMATS = {"Opus": ("OGG", "OPUS"), "MP3": ("MP3", "MPEG_LAYER_III")}  # as libsndfile names them
SOUND_RATES = {
    "Opus": (8000, 12_000, 16_000, 24_000, 48_000),
    "MP3": (8000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000),
}
LONGEST_SIDE = {"JPEG": 65500, "WebP": 16383, "AVIF": 16384, "JPEG XL": 2**18}


@dataclass(frozen=True)
class Point:
    """One file of another codec."""

    size: int  # bytes
    psnr: float
    decoded: np.ndarray  # planes


def available(codec: str, image: np.ndarray) -> bool:
    """Whether the codec is installed, and the image is small enough for it."""
    built = codec.startswith("JPEG") or codec.lower() in features.get_supported_modules()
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


def sound_sweeps(sound: Signal) -> dict[str, Callable[[int], Point]]:
    """As `sweep`, for each codec that takes this sound."""
    soundfile = require("soundfile")
    planes = sound.planes(1)

    def at(codec: str, quality: int) -> Point:
        container, subtype = SOUND_FORMATS[codec]
        level = min(1 - (quality / 100) ** 2, 0.9999)  # it is linear in the bit rate, and MP3 refuses 1
        mode = "AVERAGE" if codec == "MP3" else None
        file = io.BytesIO()
        settings = {"format": container, "compression_level": level, "bitrate_mode": mode}
        soundfile.write(file, sound.samples.T, rate_of(sound), subtype, **settings)
        contents = file.getvalue()

        length = sound.samples.shape[1]  # what a codec adds at the end is cut off, and what it drops is silence
        values, _rate = soundfile.read(io.BytesIO(contents), length, fill_value=0, always_2d=True)
        values *= 2**15 if sound.samples.dtype == np.int16 else 1
        decoded = replace(sound, samples=values.T).planes(1, sound.ranges())
        return Point(len(contents), score(decoded, planes), decoded)

    codecs = [codec for codec, rates in SOUND_RATES.items() if rate_of(sound) in rates and len(sound.samples) <= 2]
    return {codec: cache(partial(at, codec)) for codec in codecs}


def bracket(at: Callable[[int], Point], size: int, gap: int = 1) -> list[tuple[float, Point]]:
    """The files on either side of `size` bytes, at most `gap` qualities apart, with their weights in log size.

    There are none if no file is that small.
    """
    low = 0
    high = 100
    if at(low).size > size:
        return []
    while high - low > gap:
        middle = (low + high) // 2
        if at(middle).size <= size:
            low = middle
        else:
            high = middle

    below = at(low)
    above = at(high)
    if above.size <= size:
        return [(1, above)]
    share = math.log(size / below.size) / math.log(above.size / below.size)
    return [(1 - share, below), (share, above)]


def at_size(at: Callable[[int], Point], size: int, gap: int = 1) -> tuple[float | None, Point]:
    """The PSNR at `size` bytes, and the file just below. If there is none, None and the smallest file."""
    points = bracket(at, size, gap)
    if not points:
        return None, at(0)
    _, below = points[0]
    return sum(weight * point.psnr for weight, point in points), below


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
