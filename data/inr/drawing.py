"""The drawn parts of a screenshot as bytes: flat areas, and the ink of text and lines on them.

A transform spends as many bits on the thousandth letter e as on the first. Here a pen goes along each line of text,
down one column of ink after another. So a letter is the same bytes each time, and bzip2 finds the repeats.

code:  the number of colours (2 bytes) | the length of the ground (4) | the colours (3 each) | the ground | the ink

The ground is an image of four planes: the flat colours, and 1 where a photo lies. It is stored as differences down and
then across, which leaves only the corners of rectangles, in raw LZMA2. The ink is the pen's tokens in bzip2: one byte
each if that is enough for the MOVES and the colours, else two. A colour's token paints a pixel and goes down one.
"""

import bz2
import lzma
import math
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
from PIL import Image
from scipy import ndimage

from common.errors import require

LEAST_FLAT_SHARE = 0.4  # of pixels like their neighbours. A photo has far fewer
GROUND_PIXELS = 256  # an area of one colour that is so large is ground, and all else is ink or photo
PHOTO_SIDE = 25  # a square of ink that is so large is part of a photo
WORD_GAP = 15  # pixels across which a line of text goes on
MOST_COLOURS = 2**15
LONGEST_SIDE = 2**16
MOST_TOKENS = 8  # bytes, for each pixel of the image
LZMA2 = [{"id": lzma.FILTER_LZMA2, "dict_size": 2**22, "lc": 0, "pb": 0}]

# (right, down). The first go to the next column, the next two groups are short, and the rest are powers of two.
FAR = [sign * 2**power for power in range(4, 12) for sign in (1, -1)]
MOVES = [(1, down) for down in range(-40, 24)]
MOVES += [(0, down) for down in range(1, 17)] + [(right, 0) for right in range(1, 17)]
MOVES += [(0, down) for down in FAR] + [(right, 0) for right in FAR]


@cache
def _route(right: int, down: int) -> tuple[int, ...]:
    """Tokens of MOVES that add up to this move."""
    if (right, down) == (0, 0):
        return ()
    if (right, down) in MOVES:
        return (MOVES.index((right, down)),)
    if right in range(2, 18):
        move = (right - 1, 0)
    elif right not in (0, 1):
        move = (min(FAR, key=lambda far: abs(right - far - 9)), 0)
    else:  # to within a short move's reach
        move = (0, min(FAR, key=lambda far: abs(down - far - 8)))
    return (MOVES.index(move), *_route(right - move[0], down - move[1]))


def _token_type(colours: int) -> str:
    return "u1" if len(MOVES) + colours <= 256 else ">u2"


def _packed(pixels: np.ndarray) -> np.ndarray:
    """(..., 3) to one number for each colour."""
    return pixels[..., 0].astype(np.int32) << 16 | pixels[..., 1].astype(np.int32) << 8 | pixels[..., 2]


@dataclass(frozen=True)
class Drawing:
    """An image in three layers."""

    ground: np.ndarray  # uint8 (H, W, 3), which goes on under the ink and the photos
    is_photo: np.ndarray  # (H, W)
    ink: np.ndarray  # uint8 (n, 3), in the pen's order
    tokens: np.ndarray  # the pen's moves, and -1 for each pixel of ink

    @classmethod
    def of(cls, image: np.ndarray) -> Self | None:
        """The layers of an image (3, H, W), or None if it does not look drawn."""
        pixels = image.transpose(1, 2, 0)
        colours = _packed(pixels)
        is_flat = (colours[1:, 1:] == colours[1:, :-1]) & (colours[1:, 1:] == colours[:-1, 1:])
        if is_flat.sum() <= LEAST_FLAT_SHARE * colours.size or max(colours.shape) > LONGEST_SIDE:
            return None

        areas = require("skimage.measure").label(colours, background=-1, connectivity=1)
        is_ground = (np.bincount(areas.ravel()) >= GROUND_PIXELS)[areas]
        well_inside = ndimage.minimum_filter(~is_ground, PHOTO_SIDE, mode="constant")
        is_photo = ndimage.maximum_filter(well_inside, PHOTO_SIDE)
        last_ground_row = np.maximum.accumulate(is_ground * np.arange(len(pixels))[:, None])
        ground = np.take_along_axis(pixels * is_ground[..., None], last_ground_row[..., None], axis=0)

        is_ink = ~is_ground & ~is_photo
        lines, _ = ndimage.label(ndimage.maximum_filter(is_ink, (1, WORD_GAP)))
        rows, columns = np.nonzero(is_ink)
        order = np.lexsort((rows, columns, lines[rows, columns]))
        rows, columns = rows[order], columns[order]
        tokens: list[int] = []
        rights, downs = np.diff(columns, prepend=0), np.diff(rows, prepend=-1) - 1
        for move in zip(rights.tolist(), downs.tolist(), strict=True):
            tokens += (*_route(*move), -1)
        return cls(ground, is_photo, pixels[rows, columns], np.array(tokens, np.int32))

    def to_bytes(self, most_colours: int) -> bytes:
        """Its code, with the ink in at most so many colours: up to 256, or else MOST_COLOURS."""
        distinct, first, indices = np.unique(_packed(self.ink), return_index=True, return_inverse=True)
        palette = self.ink[first]
        if len(distinct) > most_colours:
            row_of_ink = Image.fromarray(self.ink[None])
            fewer = row_of_ink.quantize(min(most_colours, 256), Image.Quantize.MAXCOVERAGE, kmeans=20)
            indices = np.asarray(fewer, np.int32)[0]
            palette = np.array(fewer.getpalette(), np.uint8).reshape(-1, 3)
        tokens = self.tokens.copy()
        tokens[tokens < 0] = len(MOVES) + indices
        ink = bz2.compress(tokens.astype(_token_type(len(palette))).tobytes())

        planes = np.dstack([self.ground, self.is_photo])
        corners = np.diff(np.diff(planes, axis=0, prepend=np.uint8(0)), axis=1, prepend=np.uint8(0))
        ground = lzma.compress(corners.tobytes(), lzma.FORMAT_RAW, filters=LZMA2)
        return len(palette).to_bytes(2) + len(ground).to_bytes(4) + palette.tobytes() + ground + ink


def read_drawing(code: bytes, size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, bytes]:
    """The image (3, H, W) without its photos, where those lie (H, W), and the bytes after the code.

    Raises ValueError if the code is not one of this size.
    """
    colours = int.from_bytes(code[:2])
    start = 6 + 3 * colours
    end = start + int.from_bytes(code[2:6])
    ink = bz2.BZ2Decompressor()
    try:
        corners = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=LZMA2).decompress(code[start:end], 4 * math.prod(size))
        tokens = np.frombuffer(ink.decompress(code[end:], MOST_TOKENS * math.prod(size)), _token_type(colours))
        planes = np.frombuffer(corners, np.uint8).reshape(*size, 4).cumsum(0, np.uint8).cumsum(1, np.uint8)

        right, down = np.array(MOVES + [(0, 1)] * colours, np.int32)[tokens].cumsum(0, np.int32).T
        paints = tokens >= len(MOVES)
        palette = np.frombuffer(code[6:start], np.uint8).reshape(colours, 3)
        planes[down[paints] - 1, right[paints], :3] = palette[tokens[paints] - len(MOVES)]
    except (lzma.LZMAError, OSError, EOFError, IndexError) as error:
        raise ValueError(str(error)) from None
    return planes[..., :3].transpose(2, 0, 1).copy(), planes[..., 3] > 0, ink.unused_data
