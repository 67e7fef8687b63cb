"""The .inr file, version 1. It knows no model: the payload is opaque, and the checksum names the prior.

version (1 byte) | height, width (LEB128 varints) | payload | 3 bytes of SHA-256(prior's fingerprint + all before)
"""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.errors import InputError
from data.images import MAX_PIXELS

VERSION = 1
CHECK_BYTES = 3
MAX_BYTES = 2**26


@dataclass(frozen=True)
class Stream:
    """The contents of a file: the image's rows and columns, and the codec's bytes."""

    size: tuple[int, ...]
    payload: bytes

    def to_bytes(self, fingerprint: bytes) -> bytes:
        """The whole file, for the prior with this fingerprint."""
        body = bytes([VERSION]) + b"".join(map(_varint, self.size)) + self.payload
        return body + hashlib.sha256(fingerprint + body).digest()[:CHECK_BYTES]


def overhead(size: tuple[int, ...]) -> int:
    """Bytes of a file besides its payload."""
    return len(Stream(size, b"").to_bytes(b""))


def _varint(number: int) -> bytes:
    """Seven bits to a byte, the lowest first. The eighth says that another byte follows."""
    if number < 128:
        return bytes([number])
    return bytes([(number & 127) | 128]) + _varint(number >> 7)


def parse(contents: bytes) -> Stream:
    """Raises ValueError with the cause. The file is whole and of a prior only if `to_bytes` gives it back."""
    if len(contents) <= overhead((1, 1)):
        raise ValueError(f"it has only {len(contents)} bytes; copy it again")
    if contents[0] != VERSION:
        raise ValueError(f"it is not an .inr file, or one of version {contents[0]}, which needs a newer Quintet")
    size = []
    position = 1
    for _ in range(2):
        digits = contents[position : position + 5]
        length = next((count for count, digit in enumerate(digits, 1) if digit < 128), len(contents))
        size.append(sum((digit & 127) << (7 * place) for place, digit in enumerate(digits[:length])))
        position += length
    if position >= len(contents) - CHECK_BYTES:
        raise ValueError("its header is damaged, or it ends early")
    if not 0 < math.prod(size) <= MAX_PIXELS:
        raise ValueError(f"its header claims {size[0]} x {size[1]} pixels, and the limit is {MAX_PIXELS:,}")
    return Stream(tuple(size), contents[position:-CHECK_BYTES])


def read_stream(path: Path) -> tuple[bytes, Stream]:
    """A file's bytes, and what they hold."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES // 2**20} MiB")
        contents = path.read_bytes()
        return contents, parse(contents)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot decode {path}: {getattr(error, 'strerror', None) or error}") from None


def pack(indices: np.ndarray, widths: np.ndarray) -> bytes:
    """Each index in its own number of bits, least significant first. At 16 bits that is little-endian uint16."""
    bits = np.unpackbits(indices.astype("<u4").reshape(-1, 1).view(np.uint8), axis=1, bitorder="little")
    return np.packbits(bits[np.arange(32) < widths.reshape(-1, 1)], bitorder="little").tobytes()


def unpack(payload: bytes, widths: np.ndarray) -> np.ndarray:
    """The inverse of `pack`: indices in the shape of `widths`."""
    bits = np.zeros((widths.size, 32), np.uint8)
    bits[np.arange(32) < widths.reshape(-1, 1)] = np.unpackbits(np.frombuffer(payload, np.uint8), bitorder="little")
    return np.packbits(bits, axis=1, bitorder="little").view("<u4").reshape(widths.shape).astype(np.int64)
