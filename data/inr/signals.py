"""All that a file holds, and its two parts: the planes that a model codes, and the extras that need no learning.

extras:  chunks, each a tag (1 byte: its place in TAGS) | its length (LEB128) | its contents

    form     the kind and the samples' type (1 byte each: their places in KINDS and TYPES) | the channels (LEB128)
    ranges   float64 pairs, little-endian: the values of a plane's 0 and of its top. One for all channels, or one each
    alpha    as lossless.py stores it
    a note   as it is, or deflated if it is one of DEFLATED

A picture in 8-bit RGB and nothing else has no extras.
"""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from common.pixels import MOST_DB
from data.inr import lossless
from models.codec.varints import varint, varint_at

Kind = Literal["picture", "sound", "array"]
KINDS: tuple[Kind, ...] = ("picture", "sound", "array")
TYPES = ("u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "b1")
TAGS = ("form", "ranges", "alpha", "icc", "exif", "xmp", "dpi", "rate", "subtype", "channels_last")
DEFLATED = ("icc", "exif", "xmp")
MOST_NOTE = 2**24  # bytes
TOP = 2**16 - 1  # of a deep plane


@dataclass(frozen=True)
class Signal:
    """A picture, a sound or an array, as its file has it."""

    kind: Kind
    samples: np.ndarray  # (channels, *size), in the file's own type. A picture has 1 or 3 channels, and is upright.
    alpha: np.ndarray | None = None  # (H, W) of a picture, in the same type
    notes: Mapping[str, bytes] = field(default_factory=dict)  # by the later TAGS

    @property
    def is_deep(self) -> bool:
        """Whether its planes have 16 bits, which span the values that it uses. Only an 8-bit picture's do not."""
        return self.kind != "picture" or self.samples.dtype != np.uint8

    def ranges(self) -> np.ndarray:
        """(1 or channels, 2), float64. An array's channels may be in different units, so each has its own."""
        if not self.is_deep:
            return np.array([[0.0, 255.0]])
        by_channel = self.samples.reshape(len(self.samples) if self.kind == "array" else 1, -1)
        low = by_channel.min(1).astype(float)
        high = by_channel.max(1).astype(float)
        if self.kind == "sound":  # so that silence is always in the middle
            high = np.maximum(high, -low)
            low = -high
        return np.stack([low, high], axis=1)

    def planes(self, channels: int = 3, ranges: np.ndarray | None = None) -> np.ndarray:
        """For a model of so many channels: uint8, or uint16 if it is deep.

        Grey is repeated. For a model of one channel, several follow each other along the first axis.
        """
        planes = self.samples
        if self.is_deep:
            low, high = _for_each_channel(self.ranges() if ranges is None else ranges, planes.ndim)
            shares = (planes - low) / np.where(high > low, high - low, 1)
            planes = np.rint(shares * TOP).clip(0, TOP).astype(np.uint16)
        if self.kind == "picture" and len(planes) == 1:
            return planes.repeat(3, axis=0)
        return planes.reshape(channels, -1, *planes.shape[2:])

    def extras(self) -> bytes:
        """All but the planes."""
        chunks = {name: zlib.compress(note, 9) if name in DEFLATED else note for name, note in self.notes.items()}
        if self.is_deep or len(self.samples) != 3:
            form = bytes([KINDS.index(self.kind), TYPES.index(self.samples.dtype.str[1:])])
            chunks["form"] = form + varint(len(self.samples))
        if self.is_deep:
            chunks["ranges"] = self.ranges().astype("<f8").tobytes()
        if self.alpha is not None:
            chunks["alpha"] = lossless.packed(self.alpha[None])
        return b"".join(bytes([TAGS.index(name)]) + varint(len(chunk)) + chunk for name, chunk in chunks.items())

    def without(self, *names: str) -> "Signal":
        """Without these notes."""
        return replace(self, notes={name: note for name, note in self.notes.items() if name not in names})


def _for_each_channel(ranges: np.ndarray, dimensions: int) -> np.ndarray:
    """The lows and the highs, each shaped to go with samples of so many dimensions."""
    return ranges.T.reshape(2, -1, *[1] * (dimensions - 1))


def _chunks(extras: bytes) -> dict[str, bytes]:
    chunks = {}
    position = 0
    while position < len(extras):
        if extras[position] >= len(TAGS):
            raise ValueError("it holds something that needs a newer Quintet")
        name = TAGS[extras[position]]
        length, position = varint_at(extras, position + 1)
        chunks[name] = extras[position : position + length]
        position += length
    return chunks


def form_of(extras: bytes) -> tuple[Kind, np.dtype, int]:
    """The kind, the samples' type and the channels. Raises ValueError if no encoder wrote these extras."""
    form = _chunks(extras).get("form", b"\0\0\3")
    if len(form) < 3 or form[0] >= len(KINDS) or form[1] >= len(TYPES):
        raise ValueError("it holds a kind of signal that needs a newer Quintet")
    return KINDS[form[0]], np.dtype(TYPES[form[1]]), varint_at(form, 2)[0]


def plane_type(extras: bytes) -> type[np.uint8 | np.uint16]:
    """That of the planes which these extras go with."""
    return np.uint16 if "ranges" in _chunks(extras) else np.uint8


def rebuilt(planes: np.ndarray, extras: bytes) -> Signal:
    """The inverse of `planes` and `extras`, by single IEEE operations. Raises ValueError if the two do not fit."""
    kind, dtype, channels = form_of(extras)
    chunks = _chunks(extras)
    top = np.iinfo(planes.dtype).max
    if kind == "picture" and channels == 1:
        planes = ((planes.sum(0, np.uint32, keepdims=True) + 1) // 3).astype(planes.dtype)
    samples = planes.reshape(channels, -1, *planes.shape[2:])
    if "ranges" in chunks:
        low, high = _for_each_channel(np.frombuffer(chunks["ranges"], "<f8").reshape(-1, 2), samples.ndim)
        values = low + samples * ((high - low) / top)
        if dtype.kind in "iu":  # a sound's range is symmetric, and its type is not
            values = values.clip(max=np.iinfo(dtype).max)
        samples = (values if dtype.kind == "f" else np.rint(values)).astype(dtype)

    alpha = lossless.unpacked(chunks["alpha"], samples.shape[1:], dtype)[0] if "alpha" in chunks else None
    notes = {name: chunks[name] for name in TAGS[3:] if name in chunks}
    try:
        notes |= {name: zlib.decompressobj().decompress(notes[name], MOST_NOTE) for name in DEFLATED if name in notes}
    except zlib.error as error:
        raise ValueError(str(error)) from None
    return Signal(kind, samples, alpha, notes)


def psnr(decoded: Signal, original: Signal, peak: float | None = None) -> float:
    """Over the samples; alpha is exact, and does not count. By default the peak is the original's `ranges`."""
    peaks = np.broadcast_to(peak or np.ptp(original.ranges(), axis=1), len(original.samples))
    total = 0.0
    for ours, theirs, unit in zip(decoded.samples, original.samples, peaks, strict=True):
        count = ours.size // 2**20 + 1  # so that a large photo is never held in 64 bits
        bands = zip(np.array_split(ours, count), np.array_split(theirs, count), strict=True)
        total += sum(float(np.square((one.astype(float) - other) / (unit or 1)).sum()) for one, other in bands)
    return min(10 * math.log10(original.samples.size / total), MOST_DB) if total else MOST_DB


def in_grey_levels(planes: np.ndarray) -> np.ndarray:
    """From 0 to 255: 8-bit planes as they are, and deep ones as float32."""
    return planes / np.float32(257) if planes.dtype == np.uint16 else planes


def in_8_bits(planes: np.ndarray) -> np.ndarray:
    """For a model or a codec that knows no more."""
    return np.rint(in_grey_levels(planes)).astype(np.uint8) if planes.dtype == np.uint16 else planes


def as_picture(planes: np.ndarray) -> np.ndarray:
    """uint8 (3, H, W), to look at: a wave, an image, or a volume's middle slice."""
    planes = in_8_bits(planes)
    if planes.ndim == 2:
        columns = np.array_split(planes[0] // 2, min(planes.shape[1], 384))
        heights = np.arange(128)[::-1]
        is_wave = np.stack([(column.min() <= heights) & (heights <= column.max()) for column in columns], axis=1)
        planes = np.where(is_wave, 0, 255).astype(np.uint8)[None]
    if planes.ndim == 4:
        planes = planes[:, planes.shape[1] // 2]
    return planes if len(planes) == 3 else planes[:1].repeat(3, axis=0)
