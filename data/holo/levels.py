"""The few phases that a panel can show: --levels as a count, or as a file."""

import math
from dataclasses import dataclass
from pathlib import Path

from common.errors import InputError
from common.runtime.config_file import read_text
from data.array_files import reading
from data.tables import read_table, without_notes

MOST_LEVELS = 256


@dataclass(frozen=True)
class Levels:
    """One colour's levels."""

    phases: tuple[float, ...]  # radians
    are_codes: bool  # whether a file's grey is the level's index. Otherwise greys mean what they always do.


def levels_of(text: str, channel: str) -> Levels:
    """What --levels says, for the laser of this channel."""
    if not text.lstrip("-").isdecimal():
        return Levels(read_levels(Path(text).expanduser(), channel), are_codes=True)
    count = int(text)
    if not 2 <= count <= MOST_LEVELS:
        raise InputError(f"--levels takes a count from 2 to {MOST_LEVELS}, or a file; not {count}")
    # Each lies in the middle of its share of the greys, so a panel that keeps only a grey's top bits gets it right.
    greys = [round(255 * (index + 0.5) / count) for index in range(count)]
    return Levels(tuple(2 * math.pi * (grey / 255 - 0.5) for grey in greys), are_codes=False)


def read_levels(path: Path, channel: str) -> tuple[float, ...]:
    """A line for each code: its phase in radians, or its phases for r, g and b. The code itself may come first."""
    lines = without_notes(read_text(path, "--levels file"))
    with reading(path):
        table = read_table(lines, 1)
        rows = [[table.number(cell) for cell in cells if cell] for _, cells in table.rows]
        if len(rows) == 1:  # all on one line
            rows = [[value] for value in rows[0]]
        widths = {len(row) for row in rows}
        if len(widths) > 1 or max(widths) > 4:
            raise ValueError("give a line for each level, all with one phase or all with three")
        if max(widths) % 2 == 0:
            rows.sort()
            if [row[0] for row in rows] != list(range(len(rows))):
                raise ValueError(f"its first column should be the codes 0 to {len(rows) - 1}")
            rows = [row[1:] for row in rows]

        phases = tuple(row["rgb".index(channel) if len(row) == 3 else 0] for row in rows)
        if not 2 <= len(phases) <= MOST_LEVELS or not all(map(math.isfinite, phases)):
            raise ValueError(f"it needs 2 to {MOST_LEVELS} phases, each a number")
        span = max(phases) - min(phases)
        if not 1 < span < 6 * math.pi:
            raise ValueError(f"its phases span {span:g}: give radians, not degrees, per cent or shares of a wave")
    return phases
