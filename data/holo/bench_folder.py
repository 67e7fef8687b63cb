"""A bench's folder: the patterns to show, the camera's frames of them, and bench.json, which says what they are.

Version 1 of bench.json has "version", "optics" and "encoding" as in a phase PNG's record, and these:

    channel          r, g or b
    greys, phases    the panel's levels: each one's grey, and the phase that it is meant to give
    patterns         each pattern's kind, by name: chart, clouds or speckle. The charts are one pattern, shown twice.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from common.errors import InputError, first_line, require
from common.runtime.files import must_exist
from data.array_files import read_array, reading
from data.holo.levels import Levels
from data.holo.phase_files import Encoding, Hologram, read_hologram
from data.images import MAX_PIXELS, opened
from models.holo.optics import Optics, centred, size_text

VERSION = 1
PLAN = "bench.json"
SUFFIXES = (".png", ".tif", ".tiff", ".npy", ".bmp", ".pgm")
LOSSY = (".jpg", ".jpeg", ".webp")


@dataclass(frozen=True)
class Setting:
    """One colour of a display, as the lab states it."""

    optics: Optics
    channel: str
    encoding: Encoding
    greys: tuple[int, ...]
    phases: tuple[float, ...]

    @classmethod
    def of(cls, optics: Optics, channel: str, inverted: bool, levels: Levels | None) -> Self:
        """With no `levels`, the panel has all 256 greys."""
        encoding = Encoding(inverted, codes=levels.phases if levels and levels.are_codes else None)
        if levels:
            greys = encoding.encode(torch.tensor(levels.phases)).tolist()
            return cls(optics, channel, encoding, tuple(greys), levels.phases)
        greys = list(range(256))
        phases = np.linspace(-np.pi, np.pi, 256).tolist()
        return cls(optics, channel, encoding, tuple(greys[::-1] if inverted else greys), tuple(phases))

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """The reverse of `asdict`. A damaged record raises a LookupError, TypeError or ValueError."""
        codes = tuple(map(float, record["encoding"]["codes"] or ())) or None
        encoding = Encoding(bool(record["encoding"]["inverted"]), codes=codes)
        greys = tuple(bytes(list(record["greys"])))  # which refuses what is not from 0 to 255
        phases = tuple(map(float, record["phases"]))
        if record["channel"] not in ("r", "g", "b") or not 2 <= len(set(greys)) == len(greys) == len(phases):
            raise ValueError("its channel or its levels make no sense")
        return cls(Optics(**record["optics"]), record["channel"], encoding, greys, phases)

    def indices_of(self, levels: Levels | None) -> list[int]:
        """Which of this panel's levels --levels allows."""
        if levels is None:
            return list(range(len(self.greys)))
        wanted = self.of(self.optics, self.channel, self.encoding.inverted, levels)
        if wanted.encoding != self.encoding or not set(wanted.greys) <= set(self.greys):
            raise InputError(
                "this bench was not calibrated on these --levels: give them to `patterns`, or leave them out"
            )
        return [self.greys.index(grey) for grey in wanted.greys]

    def read_greys(self, path: Path) -> tuple[Tensor, Hologram | None]:
        """`read_hologram`, without any border round the SLM. A file for another SLM is refused."""
        grey, recorded = read_hologram(path, self.channel)
        if recorded and recorded.encoding.panel:
            grey = centred(grey, recorded.optics.slm)
        self.levels_of(grey, path)
        return grey, recorded

    def levels_of(self, grey: Tensor, name: object) -> Tensor:
        """A file's greys (..., *slm) as indices into the levels."""
        if grey.shape[-2:] != self.optics.slm:
            raise InputError(f"{name} is {size_text(grey.shape[-2:])}, and the SLM {size_text(self.optics.slm)}")
        table = torch.full((256,), -1, device="cpu")
        table[list(self.greys)] = torch.arange(len(self.greys), device="cpu")
        levels = table[grey.int()]
        if levels.min() < 0:
            raise InputError(f"{name} has the grey {int(grey[levels < 0][0])}, which is none of this bench's levels")
        return levels


@dataclass(frozen=True)
class BenchFolder:
    """What `patterns` wrote."""

    path: Path
    setting: Setting
    patterns: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> Self:
        """`path` is the folder with bench.json."""
        must_exist(path, "the bench's folder")
        if not (path / PLAN).is_file():
            raise InputError(f"{path} has no {PLAN}: give the folder that `patterns` wrote")
        try:
            record = json.loads((path / PLAN).read_bytes())
            if record["version"] > VERSION:
                raise InputError(f"{path / PLAN} has format version {record['version']}: upgrade Quintet")
            patterns = {Path(name).name: str(kind) for name, kind in record["patterns"].items()}
            return cls(path, Setting.from_record(record), patterns)
        except (OSError, LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"{path / PLAN} is damaged ({first_line(error)}): run `patterns` again") from None

    def record(self) -> dict[str, Any]:
        """The contents of bench.json."""
        return {"version": VERSION, **asdict(self.setting), "patterns": self.patterns}

    def pattern_path(self, name: str) -> Path:
        """Where a pattern lies."""
        return self.path / "patterns" / f"{name}.png"

    def levels(self, name: str) -> Tensor:
        """A pattern, as indices into the levels: (*slm)."""
        path = self.pattern_path(name)
        return self.setting.levels_of(read_hologram(path, self.setting.channel)[0], path)

    def find_captures(self) -> dict[str, Path]:
        """The frame of each pattern that has one."""
        found: dict[str, Path] = {}
        for file in sorted((self.path / "captures").glob("*")):
            if file.stem not in self.patterns:
                continue
            if file.suffix.lower() in SUFFIXES:
                if file.stem in found:
                    raise InputError(f"{found[file.stem]} and {file.name} are frames of one pattern: keep one")
                found[file.stem] = file
            elif file.suffix.lower() in LOSSY and not any(file.with_suffix(other).exists() for other in SUFFIXES):
                raise InputError(f"{file} is compressed, and most likely gamma-encoded: save raw PNG, TIFF or .npy")
        return found


def read_capture(path: Path, channel: str) -> Tensor:
    """A camera's counts as they are stored, with no gamma, profile or rotation: float32 (H, W)."""
    if path.suffix.lower() == ".npy":
        return as_frame(read_array(path, most_bytes=8 * MAX_PIXELS), channel, path)
    with opened(path, ("PNG", "TIFF", "BMP", "PPM"), MAX_PIXELS, "a PNG, TIFF or BMP file") as image:
        if image.format != "TIFF":
            return as_frame(np.asarray(image.convert("RGB") if image.mode == "P" else image), channel, path)
    with reading(path):  # Pillow would keep 8 of a colour TIFF's 16 bits
        return as_frame(require("tifffile").imread(path), channel, path)


def as_frame(values: Any, channel: str, name: object) -> Tensor:
    """An array (H, W), or (H, W, 3) of which the laser's channel is taken, as float32 (H, W)."""
    values = np.squeeze(values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values))
    if values.ndim == 3 and values.shape[2] in (3, 4):
        values = values[..., "rgb".index(channel)]
    if values.ndim != 2 or values.dtype.kind not in "uif":
        raise InputError(f"{name} holds {values.dtype} of shape {values.shape}: give one frame, or the mean of several")
    if not np.isfinite(values).all():
        raise InputError(f"{name} holds NaN or infinity")
    return torch.from_numpy(values.astype(np.float32))
