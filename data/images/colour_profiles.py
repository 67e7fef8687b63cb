"""Converting a photo from its own colour space, such as a phone's Display P3, to sRGB. Little CMS does the work."""

import io
import re
import struct
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from common.errors import InputError, first_line, require, warn
from common.runtime.reading import settings

MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # of each kind of profile
SAME_WITHIN = 2  # levels of 255. sRGB has many slightly different profiles, which all count as one.

# AVIF, HEIF and PNG may name their colour space by the numbers of ITU-T H.273, in place of a profile.
CODES = re.compile(rb"colrnclx\0(.)\0(.)|\0\0\0\x04cICP(.)(.)", re.DOTALL)
MOST_HEADER_BYTES = 2**16
SRGB_PRIMARIES = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))  # (x, y) of red, green and blue
PRIMARIES = {
    1: SRGB_PRIMARIES,
    2: SRGB_PRIMARIES,  # unspecified
    5: ((0.64, 0.33), (0.29, 0.60), (0.15, 0.06)),  # PAL
    6: ((0.63, 0.34), (0.31, 0.595), (0.155, 0.07)),  # NTSC
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    12: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06)),  # Display P3
}
# The gamma of each transfer curve. None is sRGB's curve, which viewers also take for video's.
GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0} | dict.fromkeys((1, 2, 6, 13, 14, 15))
HDR_CURVES = {16: "PQ", 18: "HLG"}
ADOBE_RGB = (((0.64, 0.33), (0.21, 0.71), (0.15, 0.06)), 563 / 256)

D65 = (0.3127, 0.3290)  # the white of all of these
D65_TO_D50 = np.array(  # Bradford's adaptation of XYZ, since a profile's white is D50
    [[1.047886, 0.022919, -0.050216], [0.029582, 0.990484, -0.017079], [-0.009252, 0.015073, 0.751678]]
)


def profile_of(image: Image.Image, name: object) -> bytes | None:
    """The ICC profile that a file holds, or one for the colour space that it names. Call it before decoding."""
    embedded = image.info.get("icc_profile")
    embedded = embedded if isinstance(embedded, bytes) and embedded else None
    if settings.data_version == 1:
        return None if embedded and _is_called_srgb(embedded) else embedded

    codes = _colour_codes(image)
    if codes is not None and (embedded is None or image.format == "PNG"):  # there, the codes overrule a profile
        return _profile_for_codes(*codes, name)
    if embedded is None and _exif_says_adobe_rgb(image):
        return _matrix_profile(*ADOBE_RGB)
    return embedded


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """An 8-bit image as RGB or RGBA in sRGB. With no profile, it is taken to be in sRGB already."""
    plain = image.convert("RGBA" if image.has_transparency_data else "RGB")
    transform = _transform(profile) if profile else None
    if transform is None or (settings.data_version > 1 and _changes_nothing(transform)):
        return plain

    own_mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    if transform.input_mode != own_mode:  # an editor changed the mode, and left the old profile in
        return plain
    converted = transform.apply((image if own_mode == "CMYK" else plain).convert(own_mode))
    if plain.mode == "RGBA":
        converted.putalpha(plain.getchannel("A"))
    return converted


def is_srgb(profile: bytes) -> bool:
    """Whether converting from it would change next to nothing."""
    transform = _transform(profile)
    return transform is not None and _changes_nothing(transform)


@lru_cache(maxsize=32)
def _transform(profile: bytes) -> Any:
    """None if the profile cannot be used."""
    cms = require("PIL.ImageCms", "Pillow")
    try:
        source = cms.ImageCmsProfile(io.BytesIO(profile))
        mode = MODES[source.profile.xcolor_space.strip()]
        for_threads = cms.Flags.NOCACHE
        return cms.buildTransform(source, cms.createProfile("sRGB"), mode, "RGB", flags=for_threads)
    except (cms.PyCMSError, OSError, KeyError) as error:
        warn(f"an image's colour profile cannot be used ({first_line(error)}), so its colours are taken as sRGB")
        return None


@lru_cache(maxsize=32)
def _changes_nothing(transform: Any) -> bool:
    """A profile's name does not tell: some phones call P3 sRGB."""
    if transform.input_mode == "CMYK":
        return False
    colours = np.array([list(product(range(30, 256, 32), repeat=3))], np.uint8)
    probe = Image.fromarray(colours).convert(transform.input_mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return bool(np.abs(change).max() <= SAME_WITHIN)


@lru_cache(maxsize=32)
def _is_called_srgb(profile: bytes) -> bool:
    cms = require("PIL.ImageCms", "Pillow")
    try:
        name = cms.getProfileDescription(io.BytesIO(profile)).lower()
    except (cms.PyCMSError, OSError):
        return False
    return "srgb" in name and not any(word in name for word in ("linear", "g10", "transfer"))


def _exif_says_adobe_rgb(image: Image.Image) -> bool:
    """Cameras embed no profile for it. They call the space uncalibrated, with the interoperability index R03."""
    if image.format not in ("JPEG", "MPO", "TIFF") and "exif" not in image.info:
        return False
    exif = image.getexif()
    details = exif.get_ifd(ExifTags.IFD.Exif)
    if details.get(ExifTags.Base.ColorSpace) == 2:  # not in the standard, but some write it
        return True
    if details.get(ExifTags.Base.ColorSpace) != 0xFFFF or ExifTags.IFD.Interop not in details:
        return False
    return exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) == "R03"


def _colour_codes(image: Image.Image) -> tuple[int, int] | None:
    """(primaries, transfer curve). Pillow reports them neither for AVIF nor for PNG."""
    if "nclx_profile" in image.info:  # from pillow-heif
        return image.info["nclx_profile"]["color_primaries"], image.info["nclx_profile"]["transfer_characteristics"]
    found = CODES.search(first_bytes(image)) if image.format in ("AVIF", "PNG") else None
    if found is None:
        return None
    primaries, curve = b"".join(found.groups(b""))
    return primaries, curve


def first_bytes(image: Any) -> bytes:
    """The header of an image's file, which is not decoded yet."""
    if isinstance(image.fp, io.BytesIO):
        return image.fp.getvalue()[:MOST_HEADER_BYTES]
    if not Path(image.filename).is_file():  # a notebook's, from elsewhere
        return b""
    with Path(image.filename).open("rb") as file:
        return file.read(MOST_HEADER_BYTES)


def _profile_for_codes(primaries: int, curve: int, name: object) -> bytes:
    if primaries in PRIMARIES and curve in GAMMAS:
        return _matrix_profile(PRIMARIES[primaries], GAMMAS[curve])
    kind = f"HDR ({HDR_CURVES[curve]})" if curve in HDR_CURVES else f"in a rare colour space ({primaries}/{curve})"
    raise InputError(
        f"{name} is {kind}: export it as sRGB, or pass --no-colour-profiles to take its values as they are"
    )


@cache
def _matrix_profile(primaries: tuple[tuple[float, float], ...], gamma: float | None) -> bytes:
    """Little CMS's profile of sRGB, with these primaries and perhaps this gamma written over its own."""
    cms = require("PIL.ImageCms", "Pillow")
    profile = bytearray(cms.ImageCmsProfile(cms.createProfile("sRGB")).tobytes())

    def write(tag: bytes, start: int, values: Any) -> None:
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(f">{len(values)}i", profile, offset + start, *(round(value * 2**16) for value in values))

    *corners, white = (np.array([x, y, 1 - x - y]) / y for x, y in (*primaries, D65))  # each in XYZ
    to_xyz = np.column_stack(corners) * np.linalg.solve(np.column_stack(corners), white)
    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), (D65_TO_D50 @ to_xyz).T, strict=True):
        write(tag, 8, xyz)
    if gamma is not None:
        for tag in (b"rTRC", b"gTRC", b"bTRC"):
            write(tag, 12, (gamma, 1, 0, 0, 0))  # (a x + b) ^ gamma from d on, and c x below: gamma, a, b, c, d
    return bytes(profile)
