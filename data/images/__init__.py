"""Reading and writing photographs, and finding them in folders."""

import importlib.util
import io
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from common.errors import InputError, counted, first_line, require, warn
from common.runtime.files import Opener, atomic_write
from common.runtime.reading import settings
from common.world import World
from data.images.colour_profiles import in_srgb, profile_of
from data.images.deep import deep_colour, deep_grey, is_deep_colour, is_deep_grey
from data.inputs import list_files, read_range, readable

MAX_PIXELS = 100_000_000
FORMATS = {  # Pillow's name: suffixes. No other decoder is tried, whatever a file claims to be.
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png",),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
}
HEIC = {".heic", ".heif", ".hif"}  # read through an extra
HAS_HEIC = importlib.util.find_spec("pillow_heif") is not None
SUFFIXES = {suffix for suffixes in FORMATS.values() for suffix in suffixes} | (HEIC if HAS_HEIC else set())
UNSUPPORTED = {".jxl", ".jp2", ".tga", ".exr", ".psd", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".pfm"}

# The presets' built-in photos. Their results and their runs are of the pixels as they are stored.
READ_AS_STORED: set[Path] = set()

# A file, or pixels: (3, H, W) or (H, W, 3) as each library has it; uint8, or floats in [0, 1].
Photo = Tensor | np.ndarray | Image.Image | str | Path

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit here


@dataclass(frozen=True)
class Packed:
    """An image file that lay inside another file, such as a zip."""

    name: str  # for messages
    contents: bytes
    damage: str = ""  # why the contents could not be had

    def __str__(self) -> str:
        return self.name

    @property
    def suffix(self) -> str:
        """Like a Path's."""
        return self.name[self.name.rfind(".") :]

    def read_bytes(self) -> bytes:
        """Like a Path's."""
        if self.damage:
            raise InputError(f"cannot read {self.name}: {self.damage}")
        return self.contents


@dataclass(frozen=True, order=True)
class Member:
    """An image file that is read where it lies, inside an uncompressed tar. It stands in for a Path."""

    archive: Path
    offset: int
    size: int
    inner_path: str

    def __str__(self) -> str:
        return f"{self.archive}/{self.inner_path}"

    @property
    def name(self) -> str:
        """Like a Path's."""
        return self.inner_path.rpartition("/")[2]

    @property
    def parent(self) -> Path:
        """Like a Path's."""
        return Path(str(self)).parent

    @property
    def suffix(self) -> str:
        """Like a Path's."""
        return self.name[self.name.rfind(".") :]

    def read_bytes(self) -> bytes:
        """Like a Path's."""
        return read_range(self.archive, self.offset, self.size)


ImageFile = Path | Packed | Member


def read_image(path: str | os.PathLike[str], image_bits: int | None = None) -> Tensor:
    """A photograph as float RGB (3, H, W) in [0, 1]: its first frame, upright, in sRGB, over white.

    `image_bits` is the flag --image-bits. Gamma chunks are ignored. Label and depth maps need another reader.
    """
    decoded = _decode(Path(path), bits=image_bits, is_rounded=False)
    pixels = decoded if isinstance(decoded, np.ndarray) else _over_white(decoded)
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous()


def open_rgb(path: ImageFile, least_side: int | None = None, as_stored: bool = False) -> Image.Image:
    """`read_image` rounded to 8 bits. A JPEG may come at a half, quarter or eighth size, down to `least_side`.

    With `as_stored` its colour profile is ignored, for a picture whose values are not colours.
    """
    return _in_8_bits(_decode(path, least_side, as_stored))


def as_rgb(photo: Photo) -> Image.Image:
    """A picture from a notebook, or its path, as `open_rgb` gives it from a file."""
    if isinstance(photo, str | Path):
        return open_rgb(Path(photo).expanduser())
    if isinstance(photo, Image.Image):
        return _in_8_bits(_upright_colours(photo, "the picture", settings.image_bits, as_stored=False))

    if isinstance(photo, Tensor):
        shape = tuple(photo.shape)
        tensor = photo.detach().cpu()
        if tensor.is_floating_point():
            tensor = tensor.float()  # numpy has no bf16
        pixels = (tensor.movedim(0, -1) if tensor.ndim == 3 else tensor).numpy()
    else:
        pixels = np.asarray(photo)
        shape = pixels.shape

    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3) or pixels.size == 0:
        raise InputError(f"a picture is a tensor (3, H, W), an array (H, W, 3) or a PIL image; this has shape {shape}")
    if pixels.dtype != np.uint8:
        if pixels.dtype.kind != "f" or not ((pixels >= 0) & (pixels <= 1)).all():
            raise InputError(f"a picture's values are uint8, or floats from 0 to 1; these {pixels.dtype} ones are not")
        pixels = (pixels * 255).round().astype(np.uint8)
    if pixels.shape[2] == 1:
        pixels = pixels.repeat(3, axis=2)
    return Image.fromarray(pixels)


def _in_8_bits(decoded: Image.Image | np.ndarray) -> Image.Image:
    if isinstance(decoded, Image.Image) and decoded.mode == "RGB":
        return decoded
    pixels = decoded if isinstance(decoded, np.ndarray) else _over_white(decoded)
    return Image.fromarray((pixels * 255).round().astype(np.uint8))


def check_images(files: Sequence[Path], world: World, skip_unreadable: bool = False) -> list[Path]:
    """The files that can be read. Any others are named at once, before long work starts."""
    checked = readable(files, lambda file: open_rgb(file, least_side=1).close(), world, skip_unreadable)
    return [file for file, _ in checked]


def upright_size(path: Path) -> tuple[int, int]:
    """(width, height) after the file's EXIF rotation. Of most formats only the header is read."""
    with opened(path, FORMATS, MAX_PIXELS, "an image") as image:
        has_exif = image.format != "PNG" or "exif" in image.info  # or Pillow would decode it to look further
        is_on_its_side = has_exif and image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) >= 5
        return (image.height, image.width) if is_on_its_side else image.size


@contextmanager
def opened(path: ImageFile, formats: Iterable[str], most_pixels: int, wanted: str) -> Iterator[Image.Image]:
    """An image that is not decoded yet. What goes wrong with it becomes a message, which says what is `wanted`."""
    if formats is FORMATS and path.suffix.lower() in HEIC:
        if not HAS_HEIC:
            raise InputError(f"{path} is a HEIC file, which needs an extra: pip install pillow-heif")
        require("pillow_heif", "pillow-heif").register_heif_opener()
        formats = [*FORMATS, "HEIF"]
    Image.init()
    file = io.BytesIO(path.read_bytes()) if isinstance(path, Packed | Member) else path
    try:
        with Image.open(file, formats=[name for name in formats if name in Image.OPEN]) as image:
            if image.width * image.height > most_pixels:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{path} is over the limit of {most_pixels:,} pixels: shrink it") from None
    except UnidentifiedImageError:
        raise InputError(f"{path} is not {wanted}") from None
    except (InputError, MemoryError):
        raise
    except Exception as error:  # decoders raise all sorts on a damaged file
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}") from None


def _decode(
    path: ImageFile,
    least_side: int | None = None,
    as_stored: bool = False,
    bits: int | None = None,
    is_rounded: bool = True,
) -> Image.Image | np.ndarray:
    wanted = "an image that can be read: convert it to PNG (8 or 16 bits) or JPEG"
    with opened(path, FORMATS, MAX_PIXELS, wanted) as image:
        if least_side:
            image.draft(None, (least_side, least_side))
        as_stored = as_stored or (isinstance(path, Path) and path in READ_AS_STORED)
        return _upright_colours(image, path, bits or settings.image_bits, as_stored, is_rounded)


def _upright_colours(
    image: Image.Image, source: ImageFile | str, bits: int | None, as_stored: bool, is_rounded: bool = True
) -> Image.Image | np.ndarray:
    """An RGB or RGBA image; or, for grey of more than 8 bits, float (H, W, 3). A `source` in words is no file."""
    if is_deep_grey(image):
        return deep_grey(image, ImageOps.exif_transpose(image), bits, source, is_rounded)
    profile = profile_of(image, source) if settings.colour_profiles and not as_stored else None
    if is_deep_colour(image) and not isinstance(source, str):
        image = deep_colour(image, source.read_bytes, bits, source)
    return in_srgb(ImageOps.exif_transpose(image), profile)


def _over_white(image: Image.Image) -> np.ndarray:
    pixels = np.asarray(image, dtype=np.float32) / 255
    if image.mode == "RGB":
        return pixels
    colour = pixels[..., :3]
    alpha = pixels[..., 3:]
    return np.minimum(colour * alpha + (1 - alpha), 1)


def write_image(path: Path, image: Tensor, open_file: Opener = atomic_write, note: str | None = None) -> None:
    """Write (1 or 3, H, W), uint8 or float in [0, 1], in the format that the suffix names.

    A PNG keeps the `note` in a text chunk, which Pillow gives back as `info["quintet"]`.
    """
    text = PngInfo()
    if note is not None:
        text.add_text("quintet", note)
    if image.is_floating_point():
        image = (image.detach().clamp(0, 1) * 255).round().byte()
    picture = Image.fromarray(image.cpu().permute(1, 2, 0).squeeze(2).numpy())
    with open_file(path, durable=False) as file:
        picture.save(file, format=format_of(path), quality=95, pnginfo=text)


def format_of(path: Path) -> str:
    """Pillow's name of the format that the suffix stands for."""
    for name, suffixes in FORMATS.items():
        if path.suffix.lower() in suffixes:
            return name
    raise InputError(f"{path} does not name an image format: end it in .png or .jpg")


def list_images(folder: Path) -> list[Path]:
    """The images in and below `folder`, in the order of `list_files`."""
    return images_among(list_files(folder), folder)


def images_among(files: Sequence[Path], folder: Path) -> list[Path]:
    """Those of a folder's files that can be read as images. A warning counts pictures of other formats."""
    found = [path for path in files if path.suffix.lower() in SUFFIXES]
    skipped = [path.name for path in files if path.suffix.lower() in UNSUPPORTED]
    if skipped:
        warn(f"left out {counted(len(skipped), 'image')} in {folder}, such as {skipped[0]}: convert to PNG or JPEG")
    phones = [] if HAS_HEIC else [path.name for path in files if path.suffix.lower() in HEIC]
    if phones:
        warn(f"left out {len(phones)} HEIC images in {folder}, such as {phones[0]}: pip install pillow-heif")
    return found
