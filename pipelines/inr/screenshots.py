"""A context prior's payloads for pictures that are no photos: a screenshot's drawing, or all pixels exactly.

payload:  DRAWN | the drawing's code | the usual payload of the box round all photos, if any
      or  EXACT | the code of data/inr/lossless.py

Neither first byte is a gain's.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike
from PIL import Image

from data.inr import lossless
from data.inr.drawing import MOST_COLOURS, Drawing, read_drawing
from models.codec.context import decoder
from models.codec.context.prior import ContextPrior

DRAWN = b"\xff"
EXACT = b"\xfe"
FEW_COLOURS = 4096  # a picture with more is not tried as a lossless one, which takes a while
EXACT_BONUS = 64  # bytes that no loss at all is worth
FINER = 4  # at a quality, a drawing must have this many times less squared error than the networks: it is cheap
COLOURS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, MOST_COLOURS)  # of the ink, to choose from
FALL = 1.3  # a photo's squared error falls about with this power of its bytes

Encode = Callable[[np.ndarray, int], bytes]  # an image to a payload of that length


def decode(prior: ContextPrior, size: tuple[int, ...], payload: bytes, dtype: DTypeLike = np.uint8) -> np.ndarray:
    """Any kind of payload to its image (3, *size). Raises ValueError if no encoder wrote it."""
    if payload.startswith(EXACT):
        return lossless.unpacked(payload[1:], size, np.dtype(dtype))
    if not payload.startswith(DRAWN):
        return decoder.decode(prior, size, payload, dtype)
    image, is_photo, rest = read_drawing(payload[1:], size)
    if is_photo.any():
        box = _box(is_photo)
        np.copyto(image[:, *box], decoder.decode(prior, is_photo[box].shape, rest), where=is_photo[box])
    return image


def in_length(prior: ContextPrior, encode: Encode, image: np.ndarray, length: int) -> bytes:
    """The payload of this length that is nearest to the image."""
    exact = _exact(image)
    if exact and len(exact) <= length:
        return exact.ljust(length, b"\0")
    payload = encode(image, length)
    drawing = _drawing(image)
    drawn = drawing and _with_drawing(prior, encode, image, drawing, length)
    if not drawn:
        return payload
    return min(payload, drawn, key=lambda one: _squared_error(decode(prior, image.shape[1:], one), image))


def at_quality(prior: ContextPrior, encode: Callable[[np.ndarray], bytes], image: np.ndarray) -> bytes:
    """The shortest payload that is at least as good as what `encode` makes of the image."""
    payloads = [encode(image)]
    drawing = _drawing(image)
    if drawing:
        decoded = decoder.decode(prior, image.shape[1:], payloads[0])
        allowed = _squared_error(decoded, image, ~drawing.is_photo) / FINER
        errors = _drawn_codes(image, drawing, len(payloads[0]))
        code = min((code for code, error in errors.items() if error <= allowed), key=len, default=b"")
        payloads.append(code + encode(_photos(image, drawing)) if code and drawing.is_photo.any() else code)
    shortest = min(filter(None, payloads), key=len)
    exact = _exact(image)
    is_worth_it = exact and len(exact) <= len(shortest) + EXACT_BONUS
    return (exact if is_worth_it else shortest).ljust(prior.fewest_bytes(image.shape[1:]), b"\0")


def _exact(image: np.ndarray) -> bytes:
    """Its lossless payload, or nothing if that has no chance."""
    is_simple = image.dtype == np.uint16 or Image.fromarray(image.transpose(1, 2, 0)).getcolors(FEW_COLOURS)
    return EXACT + lossless.packed(image) if is_simple else b""


def _drawing(image: np.ndarray) -> Drawing | None:
    return Drawing.of(image) if image.dtype == np.uint8 else None


def _drawn_codes(image: np.ndarray, drawing: Drawing, length: int) -> dict[bytes, int]:
    """Its codes of at most this length, with more and more colours, and each one's error outside the photos."""
    errors: dict[bytes, int] = {}
    for colours in COLOURS:
        code = DRAWN + drawing.to_bytes(colours)
        if len(code) > length or code in errors:
            break
        errors[code] = _squared_error(read_drawing(code[1:], image.shape[1:])[0], image, ~drawing.is_photo)
    return errors


def _photos(image: np.ndarray, drawing: Drawing) -> np.ndarray:
    """The box round all photos, with only the ground between them."""
    box = _box(drawing.is_photo)
    return np.where(drawing.is_photo[box], image[:, *box], drawing.ground.transpose(2, 0, 1)[:, *box])


def _with_drawing(
    prior: ContextPrior, encode: Encode, image: np.ndarray, drawing: Drawing, length: int
) -> bytes | None:
    """The payload whose number of colours serves best, or None if not even the fewest fit."""
    errors = _drawn_codes(image, drawing, length)
    if not errors:
        return None
    if not drawing.is_photo.any():
        return min(errors, key=errors.__getitem__).ljust(length, b"\0")

    # The photos get the bytes that the drawing leaves. One trial says what their error would be with any other number.
    is_photo = drawing.is_photo[_box(drawing.is_photo)]
    photos = _photos(image, drawing)
    _, usual, most = prior.payloads(is_photo.shape)
    at_usual = _squared_error(decoder.decode(prior, is_photo.shape, encode(photos, usual)), photos, is_photo)

    def total_error(code: bytes) -> float:
        left = min(length - len(code), most)
        return errors[code] + at_usual * (usual / left) ** FALL if left else math.inf

    best = min(errors, key=total_error)
    return (best + encode(photos, min(length - len(best), most))).ljust(length, b"\0")


def _box(mask: np.ndarray) -> tuple[slice, slice]:
    """The rows and columns round all of the mask."""
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def _squared_error(decoded: np.ndarray, image: np.ndarray, where: np.ndarray | bool = True) -> int:
    squares = (np.square(ours.astype(np.int32) - theirs) for ours, theirs in zip(decoded, image, strict=True))
    return sum(int(plane.sum(dtype=np.int64, where=where)) for plane in squares)
