"""A picture with all that its file holds: grey or colour, 8 or 16 bits, transparency, profile, EXIF and resolution."""

import io
import re
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.PngImagePlugin import putchunk

from common.errors import InputError, require
from common.runtime.reading import settings
from data.images import FORMATS, MAX_PIXELS, opened
from data.images.colour_profiles import first_bytes, is_srgb, profile_of
from data.images.deep import WHITE_IS_ZERO, all_bits, is_deep_colour, is_deep_grey
from data.inr.signals import MOST_NOTE, TOP, Signal

Tag = ExifTags.Base
AS_RGB = "--as-rgb codes it as 8-bit sRGB"
DESCRIPTIVE = (Tag.ImageDescription, Tag.Make, Tag.Model, Tag.Software, Tag.DateTime, Tag.Artist, Tag.Copyright)
# The orientation's entry in either byte order, up to its value. Patching that leaves a maker's notes where they are.
EXIF_ORIENTATION = re.compile(rb"(\x12\x01\x03\0\x01\0\0\0|\x01\x12\0\x03\0\0\0\x01\0)[\x02-\x08]")
XMP_ORIENTATION = re.compile(rb"""(tiff:Orientation(?:=["']|>))[2-8]""")
AVIF_BITS = re.compile(rb"pixi\0\0\0\0.(.)", re.DOTALL)
END_OF_PNG_HEADER = 33
INCH = 0.0254  # metres


def read_picture(path: Path, frame: int | None = None) -> Signal:
    """The file's only picture, or its `frame`, counted from 1. What cannot be kept is refused."""
    with opened(path, FORMATS, MAX_PIXELS, "an image that can be read: convert it to PNG or JPEG") as image:
        seek_frame(image, frame, path)
        if _bits_that_pillow_drops(image):
            raise InputError(f"{path} has over 8 bits, which are read only from PNG, TIFF and PGM; {AS_RGB}")
        if not is_deep_colour(image):
            return picture_of(image, path)

        profile = _profile(image, path)
        pixels = _upright(all_bits(path.read_bytes(), image.format, image.tell()), _orientation(image))
        colours = pixels[..., : 1 if pixels.shape[2] < 3 else 3]
        alpha = pixels[..., -1] if image.has_transparency_data else None
        if alpha is not None and image.getexif().get(Tag.ExtraSamples) in (1, (1,)):  # a TIFF's, multiplied by alpha
            colours = np.rint(colours * (TOP / np.maximum(alpha[..., None], 1))).clip(max=TOP).astype(np.uint16)
        return _signal(colours, alpha, _notes(image, profile))


def picture_of(image: Image.Image, name: object) -> Signal:
    """All that Pillow has of an image."""
    if image.mode in ("CMYK", "LAB", "HSV", "F"):
        raise InputError(f"{name} holds {'floats' if image.mode == 'F' else image.mode}, which a PNG cannot; {AS_RGB}")
    notes = _notes(image, _profile(image, name))
    upright = ImageOps.exif_transpose(image)
    if is_deep_grey(image):
        return _deep_grey(image, np.asarray(upright), notes, name)

    is_grey = image.mode in ("1", "L", "LA", "La")
    mode = ("L" if is_grey else "RGB") + ("A" if image.has_transparency_data else "")
    pixels = np.atleast_3d(np.asarray(upright.convert(mode)))
    alpha = pixels[..., -1] if image.has_transparency_data else None
    return _signal(pixels[..., : 1 if is_grey else 3], alpha, notes)


def seek_frame(image: Image.Image, frame: int | None, path: Path) -> None:
    """Go to this page or frame, counted from 1. With None the file must have just one."""
    frames = _frames_of(image)
    if frame is None and len(frames) > 1:
        raise InputError(f"{path} has {len(frames)} pages or frames, and an .inr file holds one: see --frame")
    if frame is not None and frame > len(frames):
        raise InputError(f"--frame {frame}: {path} has only {len(frames)}")
    image.seek(frames[(frame or 1) - 1])


def _frames_of(image: Image.Image) -> list[int]:
    """The numbers of a file's pages or frames. A camera's and a scanner's previews are none."""
    frames = list(range(getattr(image, "n_frames", 1)))
    if image.format == "MPO":
        return [0]

    def is_preview(number: int) -> bool:
        image.seek(number)
        return bool(image.getexif().get(Tag.NewSubfileType, 0) & 1)

    return [number for number in frames if image.format != "TIFF" or not is_preview(number)] or [0]


def _signal(colours: np.ndarray, alpha: np.ndarray | None, notes: dict[str, bytes]) -> Signal:
    if notes.get("icc", b"")[16:20] != (b"GRAY" if colours.shape[2] == 1 else b"RGB "):
        notes.pop("icc", None)  # an editor changed the mode, and left the old profile in
    return Signal("picture", np.ascontiguousarray(colours.transpose(2, 0, 1)), alpha, notes)


def _deep_grey(image: Image.Image, values: np.ndarray, notes: dict[str, bytes], name: object) -> Signal:
    if values.min() < 0 or values.max() >= 2**16:
        raise InputError(f"the values of {name} do not fit 16 bits, as a PNG's must: shift or rescale them")
    alpha = None
    if "transparency" in image.info:
        alpha = np.where(values == image.info["transparency"], 0, 2**16 - 1).astype(np.uint16)
    tags = getattr(image, "tag_v2", {})
    if tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO:
        values = 2 ** min(tags[Tag.BitsPerSample][0], 16) - 1 - values
    return _signal(values.astype(np.uint16)[..., None], alpha, notes)


def _bits_that_pillow_drops(image: Any) -> bool:
    if image.format == "AVIF":
        found = AVIF_BITS.search(first_bytes(image))
        return found is not None and found[1][0] > 8
    if image.format == "PPM" and image.mode == "RGB":
        return image.tile[0].codec_name != "raw" and image.tile[0].args[-1] > 255
    return image.info.get("bit_depth", 8) > 8  # HEIC


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(Tag.Orientation, 1)


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """As `exif_transpose`, for (H, W, channels)."""
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    pixels = pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


def _profile(image: Image.Image, name: object) -> bytes | None:
    """The file's own; or one for the colour space that it names, unless that is sRGB."""
    profile = profile_of(image, name) if settings.colour_profiles else None
    is_needless = profile and profile != image.info.get("icc_profile") and is_srgb(profile)
    return None if is_needless else profile


def _notes(image: Image.Image, profile: bytes | None) -> dict[str, bytes]:
    """The picture is stored upright, so neither EXIF nor XMP may still turn it."""
    is_on_its_side = _orientation(image) in (5, 6, 7, 8)
    xmp = image.info.get("xmp") or b""
    notes = {
        "icc": profile or b"",
        "exif": EXIF_ORIENTATION.sub(b"\\1\x01", _exif(image), count=1),
        "xmp": XMP_ORIENTATION.sub(rb"\g<1>1", xmp.encode() if isinstance(xmp, str) else xmp),
    }
    dpi = [float(number) for number in image.info.get("dpi", (0, 0))]
    if all(1 < number < 10**7 for number in dpi):
        notes["dpi"] = struct.pack("<2f", *dpi[:: -1 if is_on_its_side else 1])
    if max(map(len, notes.values())) > MOST_NOTE:
        raise ValueError(f"its metadata is over the limit of {MOST_NOTE // 2**20} MiB; {AS_RGB}")
    return {name: note for name, note in notes.items() if note}


def _exif(image: Image.Image) -> bytes:
    if image.info.get("exif"):
        return image.info["exif"].removeprefix(b"Exif\0\0")

    # A TIFF mixes these with the tags of its own layout.
    theirs = image.getexif()
    ours = Image.Exif()
    ours.update({tag: theirs[tag] for tag in DESCRIPTIVE if tag in theirs})
    for folder in (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo):
        if theirs.get_ifd(folder):
            ours[folder] = {tag: x for tag, x in theirs.get_ifd(folder).items() if tag != ExifTags.IFD.Interop}
    return ours.tobytes().removeprefix(b"Exif\0\0") if ours else b""


def has_location(picture: Signal) -> bool:
    """Whether its metadata says where it was taken."""
    exif = Image.Exif()
    try:
        exif.load(picture.notes.get("exif", b""))
        in_exif = ExifTags.GPS.GPSLatitude in exif.get_ifd(ExifTags.IFD.GPSInfo)
    except (SyntaxError, ValueError, struct.error):
        in_exif = False
    return in_exif or b"GPSLatitude" in picture.notes.get("xmp", b"")


def stripped(picture: Signal) -> Signal:
    """Without EXIF and XMP, and without a profile that only says sRGB."""
    return picture.without("exif", "xmp", *["icc"] * ("icc" in picture.notes and is_srgb(picture.notes["icc"])))


def with_alpha(picture: Signal) -> np.ndarray:
    """(1 to 4, H, W): grey or RGB, and then alpha if it has any."""
    return picture.samples if picture.alpha is None else np.concatenate([picture.samples, picture.alpha[None]])


def png_of(picture: Signal) -> bytes:
    """A PNG file with all of it."""
    pixels = np.ascontiguousarray(with_alpha(picture).transpose(1, 2, 0))
    if pixels.dtype == np.uint16 and pixels.shape[2] > 1:  # which Pillow cannot write
        plain = bytes(require("imagecodecs").png_encode(pixels))
    else:
        file = io.BytesIO()
        Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels).save(file, "PNG")
        plain = file.getvalue()

    notes = picture.notes
    chunks = io.BytesIO()
    if "icc" in notes:
        putchunk(chunks, b"iCCP", b"ICC profile\0\0" + zlib.compress(notes["icc"]))
    if "exif" in notes:
        putchunk(chunks, b"eXIf", notes["exif"])
    if "xmp" in notes:
        putchunk(chunks, b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + notes["xmp"])
    if "dpi" in notes:
        per_metre = (round(dpi / INCH) for dpi in struct.unpack("<2f", notes["dpi"]))
        putchunk(chunks, b"pHYs", struct.pack(">IIB", *per_metre, 1))
    return plain[:END_OF_PNG_HEADER] + chunks.getvalue() + plain[END_OF_PNG_HEADER:]
