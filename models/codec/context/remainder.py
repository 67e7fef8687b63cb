"""What the networks leave at their finest gain, coded pixel by pixel. It is much like white noise.

code:  the gain (1 byte, not 0) | for each region, a level (1 byte, signed) and a packet of its pixels' values
"""

import io
import math
from bisect import bisect_left

import numpy as np

from models.codec.context import packets
from models.codec.context.regions import regions
from models.codec.latent.layout import gain_of

GAIN_BYTES = range(1, 256)
FILL = 0.95  # the share of the bytes that Shannon's bound may take
BYTES_AROUND = 5  # each region's code


def _parts(errors: np.ndarray) -> list[np.ndarray]:
    return [region.pixels(errors) for region in regions(errors.shape[1:])]


def _bytes_needed(variance: float, count: int, gain_byte: int) -> int:
    """For so many Gaussian values, to bring their error down to the gain."""
    return int(count * math.log2(max(variance / (255 * gain_of(gain_byte)) ** 2, 1)) / 16 / FILL)


def gain_byte_within(errors: np.ndarray, length: int) -> int:
    """The finest gain at which the errors (3, H, W), in grey levels, take at most `length` bytes."""
    parts = [(float(np.square(part, dtype=np.float32).mean()), part.size) for part in _parts(errors)]

    def fits(gain_byte: int) -> bool:
        return 1 + sum(BYTES_AROUND + _bytes_needed(*part, gain_byte) for part in parts) <= length

    return GAIN_BYTES[bisect_left(GAIN_BYTES[:-1], True, key=fits)]


def write_remainder(errors: np.ndarray, gain_byte: int, beam: int) -> bytes:
    """The code of the errors (3, H, W) at this gain."""
    code = bytes([gain_byte])
    for part in _parts(errors):
        variance = float(np.square(part, dtype=np.float32).mean())
        length = _bytes_needed(variance, part.size, gain_byte)
        wanted = part.astype(np.float32).ravel() / (255 * gain_of(gain_byte))
        level = round(4 * math.log(max(np.square(wanted).mean() - 1, 1e-6)))  # 8 log a, where 1 + a^2 is the variance
        code += level.to_bytes(signed=True)
        code += packets.write_packet(wanted, np.full(part.size, level), length, length + BYTES_AROUND - 1, beam)
    return code


def add_remainder(image: np.ndarray, source: io.BytesIO) -> None:
    """Read a code, if one comes next, and add it to the image (3, H, W) in place."""
    white = np.iinfo(image.dtype).max
    gain_byte = int.from_bytes(source.read(1))
    for part in _parts(image) if gain_byte else []:
        level = int.from_bytes(source.read(1), signed=True)
        values = packets.read_packet(source, np.full(part.size, level)).reshape(part.shape)
        part[:] = (part + np.rint(values * np.float32(white * gain_of(gain_byte)))).clip(0, white)
