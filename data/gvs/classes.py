"""The classes of a data set: their names, their colours, and the ids that its label files use for each."""

import colorsys
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.config_file import read_text
from common.errors import InputError
from data.text_lines import COMMENT

IGNORED = 255  # a pixel with no label
MOST_CLASSES = 255


@dataclass(frozen=True)
class Classes:
    """For each class, in the order of the network's channels: its name, its colour and its ids."""

    names: tuple[str, ...]
    colours: tuple[tuple[int, ...], ...]
    ids: tuple[tuple[int, ...], ...]  # in files

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def of(cls, plain: dict[str, Any]) -> "Classes":
        """From the plain values that a checkpoint holds."""
        colours = tuple(tuple(colour) for colour in plain["colours"])
        ids = tuple(tuple(own) for own in plain["ids"])
        return cls(tuple(plain["names"]), colours, ids)


def numbered_classes(count: int) -> Classes:
    """Classes with no names, in colours that are easy to tell apart."""
    hues = (colorsys.hsv_to_rgb(0.618 * index % 1, 0.7, 0.95 - 0.2 * (index % 3)) for index in range(count))
    colours = tuple(tuple(round(255 * part) for part in colour) for colour in hues)
    return Classes(tuple(f"class {index}" for index in range(count)), colours, tuple((i,) for i in range(count)))


def parse_classes(text: str, origin: str | Path) -> Classes:
    """A line for each class: `name r g b`, then its ids in files unless that is its place; or `r g b name`."""
    names: list[str] = []
    colours = []
    ids = []
    for number, line in enumerate(text.splitlines(), 1):
        cells = re.findall(r"[^\s,;\"]+", COMMENT.split(line)[0])
        values = [int(cell) for cell in cells if cell.isdecimal()]
        name = " ".join(cell for cell in cells if not cell.isdecimal())
        if not cells or (not names and len(values) < 2):  # a title
            if re.search(r"\b(b|blue|g|green)\b.*\b(r|red)\b", line.lower()):
                raise InputError(f"{origin}, line {number}: the colour's columns must be red, green and blue")
            continue
        if len(values) < 3 or max(values[:3]) > 255 or max(values) > 65_535 or not name:
            raise InputError(f"{origin}, line {number}: a class is a name, then red, green and blue from 0 to 255")
        if cells[0].isdecimal() and len(values) > 3:
            raise InputError(f"{origin}, line {number}: put the name first, then the colour, then the ids")
        if not cells[0].isdecimal() and not cells[-1].isdecimal():
            raise InputError(f"{origin}, line {number}: words stand on both sides of the colour; start notes with #")
        ids.append(tuple(values[3:]) or (len(names),))
        colours.append(tuple(values[:3]))
        names.append(name)
    if not 2 <= len(names) <= MOST_CLASSES:
        raise InputError(f"{origin} must list 2 to {MOST_CLASSES} classes as `name r g b`, and has {len(names)}")
    for kind, taken in (("colour", colours), ("id", [one for own in ids for one in own])):
        twice = [value for value, count in Counter[Any](taken).items() if count > 1]
        if twice:
            raise InputError(f"{origin} gives the {kind} {twice[0]} to two classes")
    return Classes(tuple(names), tuple(colours), tuple(ids))


# Each as a file of classes would have it.
_TABLES = {
    "carla": """
        none 0 0 0
        building 70 70 70
        fence 190 153 153
        other 72 0 90
        pedestrian 220 20 60
        pole 153 153 153
        road line 157 234 50
        road 128 64 128
        sidewalk 244 35 232
        vegetation 107 142 35
        vehicle 0 0 255
        wall 102 102 156
        traffic sign 220 220 0
    """,
    "cityscapes": """
        road 128 64 128 7
        sidewalk 244 35 232 8
        building 70 70 70 11
        wall 102 102 156 12
        fence 190 153 153 13
        pole 153 153 153 17
        traffic light 250 170 30 19
        traffic sign 220 220 0 20
        vegetation 107 142 35 21
        terrain 152 251 152 22
        sky 70 130 180 23
        person 220 20 60 24
        rider 255 0 0 25
        car 0 0 142 26
        truck 0 0 70 27
        bus 0 60 100 28
        train 0 80 100 31
        motorcycle 0 0 230 32
        bicycle 119 11 32 33
        void 0 0 0 0 1 2 3 4 5 6 9 10 14 15 16 18 29 30
    """,
    "camvid": """
        sky 128 128 128
        building 128 0 0
        pole 192 192 128
        road 128 64 128
        pavement 60 40 222
        tree 128 128 0
        sign 192 128 128
        fence 64 64 128
        car 64 0 128
        pedestrian 64 64 0
        cyclist 0 128 192
        unlabelled 0 0 0
    """,
}
KNOWN = {name: parse_classes(table, name) for name, table in _TABLES.items()}


def read_classes(source: str | Path) -> Classes:
    """A known set by name, or a file."""
    if source in KNOWN:
        return KNOWN[str(source)]
    if not Path(source).is_file():
        raise InputError(f"--classes {source} is neither a file nor one of {', '.join(KNOWN)}")
    return parse_classes(read_text(Path(source), "table of classes"), source)
