"""Images with more than 8 bits a sample, of which a camera may fill only 10 or 12."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from common.errors import InputError, require
from common.runtime.reading import settings

SLIVER = 1 / 16  # of its range, which a picture that is all but black stays within
WHITE_IS_ZERO = 0  # TIFF's PhotometricInterpretation


def is_deep_grey(image: Image.Image) -> bool:
    """Pillow's `convert` would clip such an image to white."""
    return image.mode.startswith(("I", "F"))


def is_deep_colour(image: Image.Image) -> bool:
    """Of a file that is not decoded yet. Pillow keeps only the upper 8 bits of its samples."""
    if image.format not in ("PNG", "TIFF") or image.mode not in ("RGB", "RGBA") or settings.data_version == 1:
        return False
    return ";16" in str(getattr(image, "tile", "")) or _tiff_tag(image, ExifTags.Base.BitsPerSample, (8,))[0] == 16


def deep_grey(
    stored: Image.Image, upright: Image.Image, bits: int | None, name: object, is_rounded: bool
) -> np.ndarray:
    """float (H, W, 3) in [0, 1]. `bits` are those in use, if the user says. `is_rounded` to 8 bits afterwards."""
    raw = np.asarray(upright)
    stored_bits = _tiff_tag(stored, ExifTags.Base.BitsPerSample, (16,))[0]
    grey = raw.astype(np.float32) / (1 if upright.mode == "F" else 2 ** min(bits or stored_bits, stored_bits) - 1)
    if not ((grey >= 0) & (grey <= 1)).all():
        remedy = "see --image-bits" if bits else "rescale it to 8 or 16 bits"
        raise InputError(f"the values of {name} lie outside black to white; {remedy}")
    if settings.data_version > 1:
        if is_rounded and upright.mode != "F" and bits is None and stored_bits == 16:
            _refuse_sliver(int(raw.max()), name)
        if _tiff_tag(stored, ExifTags.Base.PhotometricInterpretation, None) == WHITE_IS_ZERO:
            grey = 1 - grey  # Pillow does that only up to 8 bits
    if "transparency" in upright.info:
        grey[raw == upright.info["transparency"]] = 1
    return np.repeat(grey[..., None], 3, axis=2)


def deep_colour(image: Image.Image, contents: Callable[[], bytes], bits: int | None, name: object) -> Image.Image:
    """A 16-bit file in 8 bits. `contents` gives the file's bytes, in case its lower bits are needed."""
    if bits is None:
        upper_bits = int(np.asarray(image.convert("RGB")).max())
        _refuse_sliver(256 * upper_bits + 255, name)
    if bits is None or bits == 16:
        return image
    samples = all_bits(contents(), image.format)  # (H, W, 2 to 4), where the last of 2 or 4 is alpha
    colour = samples[..., :3] if samples.shape[2] > 2 else samples[..., [0, 0, 0]]
    if colour.max() >= 2**bits:
        raise InputError(f"the values of {name} lie outside black to white; see --image-bits")

    shallow = Image.fromarray(np.rint(colour * (255 / (2**bits - 1))).astype(np.uint8))
    if image.has_transparency_data and samples.shape[2] in (2, 4):
        opaque = 2**bits - 1 if samples[..., -1].max() < 2**bits else 2**16 - 1
        shallow.putalpha(Image.fromarray(np.rint(samples[..., -1] * (255 / opaque)).astype(np.uint8)))
    shallow.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return shallow


def all_bits(contents: bytes, kind: str | None, page_number: int = 0) -> np.ndarray:
    """The samples of a PNG or a TIFF file, as they are stored: (H, W, channels)."""
    if kind == "PNG":
        return require("imagecodecs").png_decode(contents)
    with require("tifffile").TiffFile(io.BytesIO(contents)) as file:
        page = file.pages[page_number]
        return np.moveaxis(page.asarray(), page.axes.index("S"), -1)


def _refuse_sliver(brightest: int, name: object) -> None:
    if 0 < brightest < 2**16 * SLIVER:
        used = brightest.bit_length()
        raise InputError(
            f"{name} uses {used} of its 16 bits, so it would read as nearly black. Pass --image-bits with the camera's"
            f" bits, such as {used + used % 2}; or with 16, if it is meant to be so dark."
        )


def _tiff_tag(image: Image.Image, tag: int, default: Any) -> Any:
    return getattr(image, "tag_v2", {}).get(tag, default)
