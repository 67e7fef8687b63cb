"""The classes of a data set: their names, their colours, and the ids that its label files use for each."""

import colorsys
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from itertools import dropwhile, groupby
from pathlib import Path
from typing import Any

from common.errors import InputError
from common.runtime.config_file import read_text
from data.array_files import reading
from data.tables import Table, is_number, read_table, without_notes

IGNORED = 255  # a pixel with no label
MOST_CLASSES = 255

# Patterns for the names in a header.
RGB = ("(colou?r_)?r(ed)?", "(colou?r_)?g(reen)?", "(colou?r_)?b(lue)?")
NAME = "((class|label|category)_?)?name|class|label|category"
ID = "((class|label|category)_?)?(ids?|index|value)"

# Colours that mean no class, and that a picture of labels may hold: VOC's outlines, and what Cityscapes does not score.
VOC_OUTLINE = (224, 224, 192)
CITYSCAPES_VOID = (
    *((111, 74, 0), (81, 0, 81), (250, 170, 160), (230, 150, 140), (180, 165, 180)),
    *((150, 100, 100), (150, 120, 90), (0, 0, 90), (0, 0, 110)),
)


@dataclass(frozen=True)
class Classes:
    """For each class, in the order of the network's channels: its name, its colour and its ids."""

    names: tuple[str, ...]
    colours: tuple[tuple[int, ...], ...]
    ids: tuple[tuple[int, ...], ...]  # in files

    def __len__(self) -> int:
        return len(self.names)

    def with_train_ids(self) -> "Classes":
        """For files that number the classes by their place, as Cityscapes' train ids do."""
        return replace(self, ids=tuple((index,) for index in range(len(self))))

    def by_colour(self) -> dict[tuple[int, ...], int]:
        """The label of every colour that a picture of labels may hold."""
        labels: dict[tuple[int, ...], int] = {VOC_OUTLINE: IGNORED}
        if self.colours == KNOWN["cityscapes"].colours:
            labels |= dict.fromkeys(CITYSCAPES_VOID, len(self) - 1)
        return labels | {colour: index for index, colour in enumerate(self.colours)}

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
    """A row for each class. Without a header: `name r g b`, then its ids in files unless that is its place."""
    # CVAT's labelmap.txt has lines of name:r,g,b:parts:actions.
    lines = [re.sub(r"^([^:#]+):(\d+,\d+,\d+)(:.*)?$", r'"\1",\2', line) for line in without_notes(text)]
    names: list[str] = []
    colours = []
    ids = []
    with reading(origin):
        table = read_table(lines, 3, [RGB])
        for number, cells in table.rows:
            try:
                name, colour, own_ids = _class_in(cells, table)
            except (ValueError, IndexError) as error:
                why = error if isinstance(error, ValueError) else "it has too few columns"
                raise ValueError(f"line {number}: {why}") from None
            ids.append(own_ids or (len(names),))
            colours.append(colour)
            names.append(unicodedata.normalize("NFC", name))  # macOS writes an accent apart from its letter
        counts_rows = len(names) > 2 and [colour[0] for colour in colours] == list(range(len(names)))
        if counts_rows and not table.header and sum(map(is_number, table.first_row)) > 3:
            raise ValueError("its first number counts the rows: add a header such as name,id,r,g,b")
    if not 2 <= len(names) <= MOST_CLASSES:
        raise InputError(f"{origin} must list 2 to {MOST_CLASSES} classes as `name r g b`, and has {len(names)}")
    for kind, taken in (("colour", colours), ("id", [one for own in ids for one in own])):
        twice = [value for value, count in Counter[Any](taken).items() if count > 1]
        if twice:
            raise InputError(f"{origin} gives the {kind} {twice[0]} to two classes")
    return Classes(tuple(names), tuple(colours), tuple(ids))


def _class_in(cells: list[str], table: Table) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
    """A row's name, colour and ids."""
    cells = [cell.strip() for cell in cells]
    if table.separator == " ":  # a name may have several words
        runs = groupby(cells, is_number)
        cells = [cell for are_numbers, run in runs for cell in (run if are_numbers else [" ".join(run)])]
    words = [cell for cell in cells if cell and not is_number(cell)]
    rgb = table.find(RGB)
    if rgb:
        name_column = table.find([NAME])
        id_column = table.find([ID]) or []
        words = [cells[name_column[0]]] if name_column else words[:1]
        more_ids = cells[len(table.header) :]
        numbers = [cells[index] for index in rgb + id_column] + more_ids
    else:
        numbers = [cell for cell in cells if is_number(cell)]
        if len(words) > 1 or (is_number(cells[0]) and len(numbers) > 3):
            raise ValueError("put the name first, then the colour, then the ids; or name the columns in a header")

    colour_cells = [cells[index] for index in rgb] if rgb else list(dropwhile(lambda cell: not cell, cells))[1:4]
    if "" in colour_cells:  # the numbers after it would move up
        raise ValueError("a cell of its colour is empty")
    values = [table.number(cell) for cell in " ".join(numbers).split()]
    are_whole = all(value.is_integer() and 0 <= value < 2**16 for value in values)
    if len(values) < 3 or not any(words) or not are_whole or max(values[:3]) > 255:
        raise ValueError("a class is a name, and red, green and blue from 0 to 255")
    return words[0], tuple(map(int, values[:3])), tuple(map(int, values[3:]))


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
