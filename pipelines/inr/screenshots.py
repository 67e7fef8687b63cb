"""A context prior's payload for a screenshot: its text and lines as a drawing, and only its photos by the networks.

payload:  DRAWN, which is no gain's byte | the drawing's code | the usual payload of the box round all photos, if any
"""

import math
from collections.abc import Callable

import numpy as np

from common.errors import InputError
from data.inr.drawing import MOST_COLOURS, Drawing, read_drawing
from models.codec.context import decoder
from models.codec.context.prior import ContextPrior

DRAWN = b"\xff"
COLOURS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, MOST_COLOURS)  # of the ink, to choose from
FALL = 1.3  # a photo's squared error falls about with this power of its bytes

Encode = Callable[[np.ndarray, int], bytes]  # an image to a payload of that length


def decode(prior: ContextPrior, size: tuple[int, ...], payload: bytes) -> np.ndarray:
    """Either kind of payload to its image: uint8 (3, *size)."""
    if not payload.startswith(DRAWN):
        return decoder.decode(prior, size, payload)
    try:
        image, is_photo, rest = read_drawing(payload[1:], size)
    except ValueError as error:
        raise InputError(f"the file's checksum is right, but no encoder wrote its drawing ({error})") from None
    if is_photo.any():
        box = _box(is_photo)
        np.copyto(image[:, *box], decoder.decode(prior, is_photo[box].shape, rest), where=is_photo[box])
    return image


def drawn_if_better(prior: ContextPrior, encode: Encode, image: np.ndarray, payload: bytes) -> bytes:
    """The `payload` of an image, or one of the same length with a drawing if that is nearer to the image."""
    drawing = Drawing.of(image)
    drawn = drawing and _with_drawing(prior, encode, image, drawing, len(payload))
    if not drawn:
        return payload
    return min(payload, drawn, key=lambda one: _squared_error(decode(prior, image.shape[1:], one), image))


def _with_drawing(
    prior: ContextPrior, encode: Encode, image: np.ndarray, drawing: Drawing, length: int
) -> bytes | None:
    """The payload whose number of colours serves best, or None if not even the fewest fit."""
    errors = {}  # outside the photos, by the code
    for colours in COLOURS:
        code = DRAWN + drawing.to_bytes(colours)
        if len(code) > length or code in errors:
            break
        errors[code] = _squared_error(read_drawing(code[1:], image.shape[1:])[0], image, ~drawing.is_photo)
    if not errors:
        return None
    if not drawing.is_photo.any():
        return min(errors, key=errors.__getitem__).ljust(length, b"\0")

    # The photos get the bytes that the drawing leaves. One trial says what their error would be with any other number.
    box = _box(drawing.is_photo)
    is_photo = drawing.is_photo[box]
    photos = np.where(is_photo, image[:, *box], drawing.ground.transpose(2, 0, 1)[:, *box])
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
