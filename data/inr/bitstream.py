"""The .inr file. It knows no model: the payload and the extras are opaque, and the checksum names the prior.

version 1:  1 | height, width | payload | checksum
version 2:  2 | the number of axes (1 byte) | each one's length | the length of the extras | extras | payload | checksum

Lengths are LEB128 varints. The checksum is 3 bytes of SHA-256(prior's fingerprint + all before). A picture with no
extras (signals.py) is written as version 1, which is two bytes shorter.
"""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.errors import InputError
from data.images import MAX_PIXELS
from models.codec.varints import varint, varint_at

CHECK_BYTES = 3
MAX_BYTES = 2**26


@dataclass(frozen=True)
class Stream:
    """The contents of a file: the size of its planes, the model's bytes, and all else."""

    size: tuple[int, ...]
    payload: bytes
    extras: bytes = b""

    def to_bytes(self, fingerprint: bytes) -> bytes:
        """The whole file, for the prior with this fingerprint."""
        sides = b"".join(map(varint, self.size))
        if self.extras:
            body = bytes([2, len(self.size)]) + sides + varint(len(self.extras)) + self.extras + self.payload
        else:
            body = bytes([1]) + sides + self.payload
        return body + hashlib.sha256(fingerprint + body).digest()[:CHECK_BYTES]


def overhead(size: tuple[int, ...], extras: bytes = b"") -> int:
    """Bytes of a file besides its payload."""
    return len(Stream(size, b"", extras).to_bytes(b""))


def parse(contents: bytes) -> Stream:
    """Raises ValueError with the cause. The file is whole and of a prior only if `to_bytes` gives it back."""
    if len(contents) <= overhead((1, 1)):
        raise ValueError(f"it has only {len(contents)} bytes; copy it again")
    version = contents[0]
    if version not in (1, 2):
        raise ValueError(f"it is not an .inr file, or one of version {version}, which needs a newer Quintet")
    axes, position = (2, 1) if version == 1 else (contents[1], 2)
    size = []
    for _ in range(min(axes, 3)):
        side, position = varint_at(contents, position)
        size.append(side)
    length, position = (0, position) if version == 1 else varint_at(contents, position)
    end = position + length
    if not 1 <= axes <= 3 or end >= len(contents) - CHECK_BYTES:
        raise ValueError("its header is damaged, or it ends early")
    if not 0 < math.prod(size) <= MAX_PIXELS:
        raise ValueError(f"its header claims {' x '.join(map(str, size))} pixels, and the limit is {MAX_PIXELS:,}")
    return Stream(tuple(size), contents[end:-CHECK_BYTES], contents[position:end])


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
