"""Planes of pixels stored exactly, by Pillow: transparency, and pictures that are so simple that this is smallest.

code:  its length (4 bytes) | a lossless WebP; or, of 16 bits or a huge size, a grey PNG with one plane under another
"""

import io

import numpy as np
from PIL import Image

LONGEST_WEBP = 16383


def packed(planes: np.ndarray) -> bytes:
    """Of uint8 or uint16 (1 or 3, H, W)."""
    if (planes == planes[:1]).all():
        planes = planes[:1]
    file = io.BytesIO()
    if planes.dtype == np.uint8 and max(planes.shape) <= LONGEST_WEBP:
        pixels = planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)
        Image.fromarray(pixels).save(file, "WEBP", lossless=True)
    else:
        Image.fromarray(np.concatenate(list(planes))).save(file, "PNG")
    return file.tell().to_bytes(4) + file.getvalue()


def unpacked(code: bytes, size: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """(3, *size), of which the planes may be equal. Raises ValueError if the code is not one of this size."""
    rows, columns = size
    try:
        with Image.open(io.BytesIO(code[4 : 4 + int.from_bytes(code[:4])]), formats=["WEBP", "PNG"]) as image:
            if image.size not in ((columns, rows), (columns, 3 * rows)):
                raise ValueError("it has another size")
            pixels = np.asarray(image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(str(error)) from None
    planes = pixels.transpose(2, 0, 1) if pixels.ndim == 3 else pixels.reshape(-1, rows, columns)
    return np.broadcast_to(planes, (3, *size)).astype(dtype)
