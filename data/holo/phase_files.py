"""Phase maps as the 8-bit PNGs that an SLM shows, and the record that says how to read them.

Each PNG holds its record as JSON in a text chunk named "quintet". optics.json, in the same folder, holds the same
records by file name, for other programs and for files that an editor has stripped. A record has format version 2 if its
greys are codes, since a reader of version 1 would take them for phases. All others have version 1. A record names its
photo by `source` and `source_digest`, never by its path.
"""

import json
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from common.errors import InputError, first_line
from common.runtime.config_file import read_text
from common.runtime.files import Opener, atomic_write, write_json
from common.runtime.locks import exclusively
from data.array_files import reading
from data.images import MAX_PIXELS, list_images, open_rgb, opened, write_image
from data.inputs import find_inputs, unique_stems
from data.tables import is_number, read_table, without_notes
from models.holo.descent import nearest_level
from models.holo.optics import Optics, centred
from models.holo.propagator import unit_field

VERSION = 2
CONVENTION = (
    "q = ((phase + offset + pi) mod 2 pi) / (2 pi); level = round(255 (1 - q)) if inverted, else round(255 q);"
    " grey = lut[level]. The field is exp(i phase), and light gains phase as it travels. Pairs are (rows, columns)."
    " Wavelength in nm, pitch in micrometres, distance in cm. The SLM is centred in the file, and any border is"
    " taken as dark. If the encoding has codes, phase = codes[grey] instead. Planes, if any, are the distances at which"
    " the picture's parts are in focus. With a bench, the greys allow for the faults of the calibration of that digest."
)
OUR_NAME = re.compile(r"(.*)_phase_([rgb])(?:_(\d+)of(\d+))?", re.DOTALL)  # the last two: which of how many frames
LUT_COLUMNS = ("((phase|input)_)?(level|index)|input|in", "gr[ae]y(_?(level|value))?|output|out|value")  # patterns
MOST_FRAMES = 64
COLOURS = {"red": "r", "green": "g", "blue": "b"}


@dataclass(frozen=True)
class Encoding:
    """How a phase becomes the greys of a file."""

    inverted: bool = True  # as in Neural Holography and FlexMU
    lut: tuple[int, ...] | None = None  # the panel's grey for each of the 256 ideal levels
    panel: tuple[int, ...] | None = None  # the file's size, if it is not the SLM's
    codes: tuple[float, ...] | None = None  # the phase of each grey, for a panel that has only these

    def encode(self, phase: Tensor) -> Tensor:
        """Radians (..., H, W) to uint8, on the CPU."""
        if self.codes:
            grey = nearest_level(phase.cpu(), torch.tensor(self.codes)).byte()
        else:
            q = (phase.cpu().double() / (2 * math.pi) + 0.5) % 1  # as in CONVENTION
            levels = (255 * (1 - q if self.inverted else q)).round()
            grey = (torch.tensor(self.lut)[levels.long()] if self.lut else levels).byte()
        return centred(grey, self.panel) if self.panel else grey

    def decode(self, grey: Tensor, slm: tuple[int, ...]) -> Tensor:
        """The field that leaves the SLM: complex (..., *slm), dark where the file has no pixel."""
        if self.codes:
            if int(grey.max()) >= len(self.codes):
                raise InputError(f"a phase file has the grey {int(grey.max())}, but only {len(self.codes)} levels")
            return centred(unit_field(torch.tensor(self.codes))[grey.int()], slm)
        levels = torch.arange(256, dtype=torch.float64) / 255
        q = 1 - levels if self.inverted else levels
        fields = unit_field(2 * math.pi * (q - 0.5))  # of each grey
        if self.lut:  # each grey stands for the mean of the levels whose entry is nearest to it
            distance = (torch.arange(256)[:, None] - torch.tensor(self.lut)).abs()
            fields = ((distance == distance.amin(1, keepdim=True)) * fields).sum(1).sgn()
        return centred(fields.to(torch.complex64)[grey.int()], slm)


def read_lut(path: Path) -> tuple[int, ...]:
    """256 greys, for the levels 0 to 255: as a list, or as lines of "level grey". Titles and comments are skipped."""
    lines = without_notes(read_text(path, "look-up table").replace("'", ""))
    with reading(path):
        table = read_table(lines, 1, [LUT_COLUMNS], is_value=lambda cell: "," not in cell and is_number(cell))
        columns = table.find(LUT_COLUMNS) if len(table.first_row) > 1 else None  # the levels may be left out
        rows = []
        for number, cells in table.rows:
            words = [(cells + [""] * len(table.header))[index] for index in columns] if columns else filter(None, cells)
            values = [table.number(word) if is_number(word) else math.nan for word in words]
            if not all(value.is_integer() and value >= 0 for value in values):
                raise ValueError(f"line {number}: expected whole numbers from 0 to 255, not {' '.join(cells)[:60]!r}")
            rows.append([int(value) for value in values])
    paired = all(len(row) == 2 for row in rows) and sorted(row[0] for row in rows) == list(range(256))
    greys = [row[1] for row in sorted(rows)] if paired else [grey for row in rows for grey in row]
    if len(greys) != 256 or max(greys) > 255 or len(set(greys)) < 2:
        found = f"{len(greys)} numbers from {min(greys, default=0)} to {max(greys, default=0)}"
        raise InputError(f"{path} has {found}; a look-up table gives a grey from 0 to 255 for each of 256 levels")
    return tuple(greys)


@dataclass(frozen=True)
class Hologram:
    """One colour's file, or its files if several frames are shown in turn."""

    grey: Tensor  # uint8 (rows, columns), or (frames, rows, columns)
    optics: Optics
    encoding: Encoding
    scale: float = 0.0  # s*, which gives the reconstruction the photo's exposure; 0 if it is not known
    planes: tuple[float, ...] = ()  # in cm, for a picture in depth
    bench: str = ""  # the digest of the calibration that it was made for

    def field(self) -> Tensor:
        """The light that leaves the SLM: complex (*slm), or (frames, *slm)."""
        return self.encoding.decode(self.grey, self.optics.slm)

    def write(self, path: Path, open_file: Opener = atomic_write, **notes: Any) -> dict[str, Any]:
        """Write one frame's PNG, and return its record for `add_records`. The `notes` become further keys of it."""
        record = {"optics": asdict(self.optics), "encoding": asdict(self.encoding), "scale": self.scale, **notes}
        if self.planes:
            record["planes"] = self.planes
        if self.bench:
            record["bench"] = self.bench
        write_image(path, self.grey[None], open_file, note=json.dumps({"version": _version_of([record]), **record}))
        return record

    def frames(self) -> list[Self]:
        """Each frame as a hologram of its own."""
        return [replace(self, grey=grey) for grey in self.grey.reshape(-1, *self.grey.shape[-2:])]


def phase_names(stem: str, channel: str, frames: int = 1) -> list[str]:
    """The names of one colour's files."""
    if frames == 1:
        return [f"{stem}_phase_{channel}.png"]
    digits = len(str(frames))
    return [f"{stem}_phase_{channel}_{frame + 1:0{digits}}of{frames}.png" for frame in range(frames)]


def _version_of(records: Iterable[Any]) -> int:
    """The oldest that can hold them."""
    return 2 if any(record["encoding"].get("codes") for record in records) else 1


def embedded_record(path: Path) -> dict[str, Any] | None:
    """The record inside a phase PNG of ours, without decoding it. None for any other file."""
    with suppress(InputError, LookupError, TypeError, ValueError), opened(path, ["PNG"], MAX_PIXELS, "a PNG") as image:
        record = _versioned(image.info["quintet"], path)
        return record if isinstance(record["optics"], dict) else None
    return None


def read_hologram(path: Path, channel: str) -> tuple[Tensor, Hologram | None]:
    """The greys of a file, and the hologram that its record describes, if it has one."""
    image = open_rgb(path, as_stored=True)
    grey = torch.from_numpy(np.array(image.getchannel(channel.upper())))
    try:
        embedded = image.info.get("quintet")
        record = _versioned(embedded, path) if embedded else read_records(path.parent).get(path.name)
        if record is None:
            return grey, None
        lut = _whole_numbers(record["encoding"]["lut"])
        panel = _whole_numbers(record["encoding"]["panel"])
        if lut and len(lut) != 256:
            raise ValueError("a look-up table has 256 entries")
        codes = tuple(map(float, record["encoding"].get("codes") or ())) or None
        encoding = Encoding(bool(record["encoding"]["inverted"]), lut, panel, codes)
        planes = tuple(map(float, record.get("planes", ())))
        optics = Optics(**record["optics"])
        return grey, Hologram(grey, optics, encoding, float(record["scale"]), planes, str(record.get("bench", "")))
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"the record of {path} is damaged ({type(error).__name__}: {first_line(error)})") from None


def _whole_numbers(values: Any) -> tuple[int, ...] | None:
    return tuple(int(value) for value in values) if values else None


def read_records(folder: Path) -> dict[str, Any]:
    """The records in a folder's optics.json, by file name."""
    path = folder / "optics.json"
    try:
        records = dict(_versioned(path.read_bytes(), path)["holograms"]) if path.exists() else {}
        _version_of(records.values())  # fails on what is no record
    except (OSError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged or not Quintet's ({first_line(error)}): move it away") from None
    return records


def add_records(folder: Path, records: dict[str, Any]) -> None:
    """Add to a folder's optics.json. It keeps the records of the holograms that are still there."""
    with exclusively(folder / ".lock"):
        kept = {name: record for name, record in read_records(folder).items() if (folder / name).exists()}
        for record in kept.values():
            if "source" in record:  # it may be a path
                record["source"] = Path(str(record["source"])).name
        merged = dict(sorted((kept | records).items()))
        version = _version_of(merged.values())
        write_json(folder / "optics.json", {"version": version, "convention": CONVENTION, "holograms": merged})


def _versioned(text: str | bytes, path: Path) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if record["version"] > VERSION:
        raise InputError(f"{path} has format version {record['version']}, above {VERSION}: upgrade Quintet")
    return record


def find_holograms(paths: Sequence[Path], channels: str) -> list[tuple[str, dict[str, Path]]]:
    """Pictures, each a name and a file by channel: `x_phase_r.png` and so on, or `red/x.png` and so on.

    Any other file is a picture of its own, in `channels`. Of several frames this is the first: see `frames_with`.
    """

    def search(folder: Path) -> list[Path]:
        files = list_images(folder)
        return [file for file in files if OUR_NAME.fullmatch(file.stem)] or files  # not their reconstructions

    groups: dict[tuple[Path, str], dict[str, Path]] = {}
    for file in find_inputs(paths, search, "phase maps"):
        place, name, its_channels = _picture_of(file, channels)
        named = OUR_NAME.fullmatch(file.stem)
        if named and named[4]:
            place /= named[4]  # another number of frames is another picture
            groups.setdefault((place, name), {}).setdefault(its_channels, file)
            continue
        if its_channels[0] in groups.get((place, name), {}):  # the same name with another suffix
            place = file
        for channel in its_channels:
            groups.setdefault((place, name), {})[channel] = file
    names = unique_stems(name for _, name in groups)
    return list(zip(names, groups.values(), strict=True))


def frames_with(file: Path) -> list[Path]:
    """All the frames that this file is one of."""
    named = OUR_NAME.fullmatch(file.stem)
    if not named or not named[4]:
        return [file]
    if not 1 < int(named[4]) <= MOST_FRAMES:
        raise InputError(f"{file} is named as one of {named[4]} frames, and there may be 2 to {MOST_FRAMES}")
    return [file.with_name(name).with_suffix(file.suffix) for name in phase_names(named[1], named[2], int(named[4]))]


def _picture_of(file: Path, default_channels: str) -> tuple[Path, str, str]:
    """The place and the name that the files of one picture share, and which of its channels this file holds."""
    named = OUR_NAME.fullmatch(file.stem)
    if named:
        return file.parent, named[1], named[2]
    folder = file.absolute().parent
    if folder.name.lower() in COLOURS:
        return folder.parent, file.stem, COLOURS[folder.name.lower()]
    return file, file.stem, default_channels
