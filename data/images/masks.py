"""Masks, as paint programs and scripts save them. A mask selects pixels, so it is not read as a photo is."""

from pathlib import Path

import numpy as np
from PIL import ImageOps

from data.images import FORMATS, MAX_PIXELS, opened


def read_mask(path: Path) -> np.ndarray:
    """bool (H, W): what is painted on a transparent layer, or else what is bright, be that 1, 255 or 65,535."""
    with opened(path, FORMATS, MAX_PIXELS, "an image: save the mask as a PNG") as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):
            grey = np.asarray(image)
            return grey > grey.max() / 2
        pixels = np.asarray(image.convert("RGBA"))

    grey = pixels[..., :3].max(axis=2)
    is_opaque = pixels[..., 3] >= 128
    if is_opaque.all():
        return grey > grey.max() / 2
    painted = grey[is_opaque]
    is_black_and_white = np.isin(painted, (0, 255)).mean() > 0.9 and np.ptp(painted) == 255 if painted.size else False
    return is_opaque & (grey > 127) if is_black_and_white else is_opaque
