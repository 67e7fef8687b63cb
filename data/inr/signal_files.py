"""Reading and writing any file that can be coded: a picture, a sound or an array."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from common.errors import InputError, first_line, require
from data.array_files import read_array
from data.images import FORMATS, MAX_PIXELS, Photo, as_rgb, list_images, opened
from data.inputs import list_files
from data.inr.picture_files import picture_of, png_of, read_picture, seek_frame, stripped
from data.inr.signals import TYPES, Kind, Signal

SOUNDS = (".wav", ".flac")
SUFFIX_OF: dict[Kind, str] = {"picture": ".png", "sound": ".wav", "array": ".npy"}  # of a decoded file
SUBTYPES = ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")  # that a sound keeps; any other becomes PCM_16
MOST_CHANNELS = 64


@dataclass(frozen=True)
class Reading:
    """How files are read for one prior."""

    axes: int | None = None  # of the signals that it codes; None for pictures
    channels: int = 3  # of its network
    frame: int | None = None
    strip: bool = False
    as_rgb: bool = False
    for_scores: bool = False  # with no metadata at all, as the other codecs' files have none

    def files_in(self, folder: Path) -> list[Path]:
        """Those in and below the folder that are of this prior's kind."""
        if self.axes is None:
            return list_images(folder)
        suffixes = (".npy", *SOUNDS) if self.axes == 1 else (".npy",)
        return [path for path in list_files(folder) if path.suffix.lower() in suffixes]

    def signal_of(self, source: Photo) -> Signal:
        """Of a file, or of what a notebook has."""
        path = Path(source).expanduser() if isinstance(source, str | Path) else None
        is_signal = path is not None and path.suffix.lower() in (".npy", *SOUNDS)
        if self.axes is None and is_signal:
            preset = "volume" if path and path.suffix.lower() == ".npy" else "audio"
            raise InputError(
                f"{path} is no image, and this prior is for images. Train one with --config {preset}, and name its run"
                " with --checkpoint."
            )
        if self.axes is None:
            return self._picture(path or source)
        if path is not None and not is_signal:
            raise InputError(f"{path} is neither a .npy array nor a sound ({', '.join(SOUNDS)}), as this prior needs")

        if path is None:
            values = source.detach().cpu().numpy() if isinstance(source, torch.Tensor) else np.asarray(source)
            signal = _array(values, self.axes, "the array")
        elif path.suffix.lower() == ".npy":
            signal = _array(read_array(path), self.axes, path)
        else:
            signal = _sound(path)
        _check(signal, self, path or "the array")
        return signal

    def _picture(self, source: Photo) -> Signal:
        if self.as_rgb:
            return Signal("picture", np.array(_in_srgb(source, self.frame)).transpose(2, 0, 1))
        if isinstance(source, Path):
            picture = read_picture(source, self.frame)
        elif isinstance(source, Image.Image):
            picture = picture_of(source, "the picture")
        else:
            picture = _picture_of_pixels(source)
        if self.for_scores:
            return picture.without(*picture.notes)
        return stripped(picture) if self.strip else picture


def _in_srgb(source: Photo, frame: int | None) -> Image.Image:
    if frame is None or not isinstance(source, Path):
        return as_rgb(source)
    with opened(source, FORMATS, MAX_PIXELS, "an image") as image:
        seek_frame(image, frame, source)
        return as_rgb(image).copy()


def _picture_of_pixels(source: Photo) -> Signal:
    """A tensor (C, H, W), or an array (H, W, C) or (H, W). The second of two channels, or the fourth, is alpha."""
    if isinstance(source, torch.Tensor):
        tensor = source.detach().cpu()
        planes = (tensor.float() if tensor.is_floating_point() else tensor).numpy()  # numpy has no bf16
    else:
        planes = np.asarray(source)
        planes = np.moveaxis(planes, -1, 0) if planes.ndim == 3 else planes
    planes = planes[None] if planes.ndim == 2 else planes
    if planes.ndim != 3 or not 1 <= len(planes) <= 4 or not planes.size:
        shape = tuple(getattr(source, "shape", planes.shape))
        raise InputError(f"a picture is a tensor (3, H, W), an array (H, W, 3) or a PIL image; this has shape {shape}")
    if planes.dtype not in (np.uint8, np.uint16):
        if planes.dtype.kind != "f" or not ((planes >= 0) & (planes <= 1)).all():
            raise InputError(f"a picture's values are uint8, uint16, or floats from 0 to 1; not these {planes.dtype}")
        planes = np.rint(planes * 255).astype(np.uint8)
    return Signal("picture", planes) if len(planes) % 2 else Signal("picture", planes[:-1], planes[-1])


def _array(values: np.ndarray, axes: int, name: object) -> Signal:
    if values.dtype.str[1:] not in TYPES:
        raise InputError(f"{name} holds {values.dtype}, not real numbers")
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if values.ndim == axes:
        return Signal("array", values[None])
    if values.ndim == axes + 1 and values.shape[-1] <= MOST_CHANNELS:
        return Signal("array", np.moveaxis(values, -1, 0), notes={"channels_last": b""})
    raise InputError(
        f"{name} has shape {values.shape}, and with --axes {axes} one more axis may follow, of at most"
        f" {MOST_CHANNELS} channels"
    )


def _sound(path: Path) -> Signal:
    try:
        with require("soundfile").SoundFile(io.BytesIO(path.read_bytes())) as file:
            if file.frames * file.channels > MAX_PIXELS:
                raise InputError(f"{path} is over the limit of {MAX_PIXELS:,} samples: cut it into parts")
            subtype = file.subtype if file.subtype in SUBTYPES else "PCM_16"
            samples = file.read(dtype="int16" if subtype == "PCM_16" else "float64", always_2d=True).T
            return sound_of(samples, file.samplerate, subtype)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "error_string", None) or getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"cannot read {path}: {cause}") from None


def sound_of(samples: np.ndarray, rate: int, subtype: str = "PCM_16") -> Signal:
    """Samples (channels, length), at so many a second."""
    return Signal("sound", samples, notes={"rate": rate.to_bytes(4), "subtype": bytes([SUBTYPES.index(subtype)])})


def rate_of(sound: Signal) -> int:
    """Its samples a second."""
    return int.from_bytes(sound.notes["rate"])


def _check(signal: Signal, reading: Reading, name: object) -> None:
    samples = signal.samples
    if samples.ndim - 1 != reading.axes:
        raise InputError(f"{name} is a sound, and this prior is for arrays of {reading.axes} axes")
    if not 0 < samples.size <= MAX_PIXELS:
        raise InputError(f"{name} has {samples.size:,} values, and may have 1 to {MAX_PIXELS:,}")
    if not np.isfinite(np.ptp(signal.ranges())):
        raise InputError(f"{name} holds NaN or infinity, which cannot be coded: fill those places in first")
    if reading.channels not in (1, len(samples)):
        raise InputError(f"{name} has {len(samples)} channels, and this prior is for {reading.channels}")


def as_in_file(signal: Signal) -> np.ndarray:
    """A sound's or an array's values, with any channels last."""
    has_channels = len(signal.samples) > 1 or "channels_last" in signal.notes
    return np.ascontiguousarray(np.moveaxis(signal.samples, 0, -1) if has_channels else signal.samples[0])


def file_of(signal: Signal) -> bytes:
    """The contents of a PNG, a WAV or a .npy file."""
    if signal.kind == "picture":
        return png_of(signal)
    file = io.BytesIO()
    if signal.kind == "array":
        np.save(file, as_in_file(signal))
    else:
        subtype = SUBTYPES[signal.notes["subtype"][0]]
        require("soundfile").write(file, as_in_file(signal), rate_of(signal), subtype, format="WAV")
    return file.getvalue()
