"""The one reader of tables in text: clouds, poses, classes, look-up tables and lists of files.

It finds a table's header and separator once, from its first lines, and the csv module reads the rows. Every line below
the header is a row, unless it is empty or a comment. Errors are ValueErrors, for `reading` to add the file's name to.
"""

import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from data.text_lines import COMMENT

MOST_TITLE_LINES = 50  # above the first row, besides comments
SAMPLED_ROWS = 20  # that decide the separator
SEPARATORS = (";", "\t", ",", " ")  # Commas come late, since they may be decimal commas.
MISSING = ("", "na", "n/a", "#n/a", "null", "none", "-nan(ind)")

Line = tuple[int, str]  # with its number in the file
Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    """A table whose rows have not been read yet."""

    header: list[str]  # as it is written; empty if there is none
    separator: str
    first_row: list[str]
    rows: Iterator[Row]  # all of them, with their lines' numbers

    def find(self, patterns: Sequence[str]) -> list[int] | None:
        """The column that each pattern names, if each names exactly one."""
        return find_columns(self.header, patterns)

    def named(self, columns: str) -> list[int]:
        """The columns that the user's --columns gives, by name or counted from 1."""
        indices = []
        for word in (word.strip() for word in columns.split(",")):
            found = self.find([re.escape(plain_name(word))])
            if not found and not (word.isdecimal() and 1 <= int(word) <= len(self.first_row)):
                raise ValueError(f"--columns names {word!r}, but {self.describe_columns()}")
            indices += found or [int(word) - 1]
        return indices

    def describe_columns(self) -> str:
        """For a message."""
        return f"its columns are {', '.join(self.header)}" if self.header else f"it has {len(self.first_row)} columns"

    def number(self, cell: str) -> float:
        """A cell's value, which is NaN if it is missing. Raises ValueError if it is no number, or could be two."""
        try:
            return float(cell)
        except ValueError:
            if self.separator == "," and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell):
                raise ValueError(f'"{cell}" may have a decimal comma or a thousands comma') from None
            return math.nan if cell.strip().lower() in MISSING else float(_with_point(cell))


def _with_point(cell: str) -> str:
    """1,5 and 1.234,5 and 1,234.5, as Python writes numbers."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"\s*-?\d{1,3}(\.\d{3})+,\d+\s*", cell):
        cell = cell.replace(".", "")
    elif re.fullmatch(r"\s*-?\d{1,3}(,\d{3})+\.\d+\s*|\s*-?\d{1,3}(,\d{3}){2,}\s*", cell):
        cell = cell.replace(",", "")
    return cell.replace(",", ".")


def is_number(cell: str) -> bool:
    """In any of the spellings that `Table.number` takes, but not missing."""
    try:
        float(_with_point(cell))
    except ValueError:
        return False
    return True


def plain_name(title: str) -> str:
    """A column's title without its unit, case and punctuation: "Points:0 [m]" is points_0."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"\(.*?\)|\[.*?\]", "", title).lower()))


def find_columns(header: Sequence[str], patterns: Sequence[str]) -> list[int] | None:
    """The column that each pattern names, if each names exactly one."""
    names = [plain_name(title) for title in header]
    matches = [[index for index, name in enumerate(names) if re.fullmatch(pattern, name)] for pattern in patterns]
    return [found[0] for found in matches] if all(len(found) == 1 for found in matches) else None


def read_table(
    lines: Iterable[str],
    least_values: int,
    known_headers: Sequence[Sequence[str]] = (),
    is_value: Callable[[str], bool] = is_number,
) -> Table:
    """Rows begin below one of the `known_headers`, which are patterns, or else at the first with `least_values`."""
    numbered = _filled_lines(lines)
    head = _first_lines(numbered)

    def values_in(line: str, separator: str) -> int:
        return sum(map(is_value, _cells(line, separator)))

    def is_row(line: str) -> bool:
        if _is_comment(line):
            return False
        for cells in (_cells(line, separator) for separator in SEPARATORS):
            values = sum(map(is_value, cells))
            has_no_words = all(is_value(cell) or cell.lower() in MISSING for cell in cells)
            lacks_at_most_one = len(cells) >= least_values and values >= max(least_values - 1, 1)
            if 1 < least_values <= values or (has_no_words and lacks_at_most_one):  # a title may hold one number
                return True
        return False

    start = next((index for index, (_, line) in enumerate(head) if is_row(line)), len(head))
    header: list[str] = []
    for index, (_, line) in enumerate(head[: start + 5]):  # a title may hold numbers too
        cells = next((cells for cells in _readings(line) if any(find_columns(cells, k) for k in known_headers)), None)
        if cells and not (header and index > start):
            header = cells
            start = index + 1
            if not _is_comment(line):
                break
    body = [line for line in head[start:] if not _is_comment(line[1])]
    if header and body and _holds_units(body[0][1], is_value):
        del body[0]
    if not body:
        raise ValueError(f"it has no lines of {least_values} or more values")
    above = head[: head.index(body[0])]
    if above and above[-1][1].count('"') == 1 == body[0][1].count('"'):
        raise ValueError(f"line {above[-1][0]} ends inside quotes: take the line break out of that cell")

    def fit(separator: str) -> tuple[int, bool]:
        values = sum(values_in(line, separator) for _, line in body[:SAMPLED_ROWS])
        return values, len(_cells(body[0][1], separator)) == len(header)

    separator = max(SEPARATORS, key=fit)
    first_row = _cells(body[0][1], separator)
    if not header and start > 0:
        header = _unknown_header(head[start - 1], separator, first_row, is_value)
    if _has_row_numbers(header, [_cells(line, separator) for _, line in body[:SAMPLED_ROWS]]):
        header = ["", *header]
    rest = (line for line in numbered if not _is_comment(line[1]))
    return Table(header, separator, first_row, _rows(chain(body, rest), separator))


def _has_row_numbers(header: list[str], rows: list[list[str]]) -> bool:
    """R writes no title above its row numbers. In other tables, a cell too many is the last, as in COLMAP's TRACK[]."""
    if not header or any("[]" in title for title in header) or not rows[0][-1]:
        return False
    if len(rows[0]) != len(header) + 1 or not rows[0][0].isdecimal():
        return False
    if re.fullmatch(r"(.*_)?(id|index)", plain_name(header[0])) and is_number(rows[0][1]):
        return rows[0][1].isdecimal()  # or else the first cell is that id
    return len({row[0] for row in rows}) == len(rows)


def _filled_lines(lines: Iterable[str]) -> Iterator[Line]:
    for number, line in enumerate(lines, 1):
        line = line.strip("\r\n \0\x1a\ufeff")
        if line.strip(',;\t "'):  # not a row of empty cells
            is_one_cell = line[0] == line[-1] == '"' and line.count('"') == 2  # as Excel saves a pasted line
            yield number, line[1:-1] if is_one_cell else line


def _first_lines(lines: Iterator[Line]) -> list[Line]:
    head = []
    wanted = MOST_TITLE_LINES + SAMPLED_ROWS
    for line in lines:
        head.append(line)
        wanted -= not _is_comment(line[1])
        if wanted == 0:
            break
    return head


def _is_comment(line: str) -> bool:
    return line[0] in "#/\t" and (line.lstrip().startswith("//") or COMMENT.match(line.lstrip()) is not None)


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = " ".join(line.split())
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return [line]


def _readings(title: str) -> list[list[str]]:
    """A line above the rows, as a header. Its separator need not be theirs."""
    title = title.lstrip("/# ")
    without_units = re.sub(r"\s+(?=[(\[])", "", title)  # or a space would part them from their names
    return [_cells(without_units if separator == " " else title, separator) for separator in SEPARATORS]


def _holds_units(line: str, is_value: Callable[[str], bool]) -> bool:
    """Whether the line below a header is a second one, such as m,m,m: it has no digit and no missing value."""
    cells = [cell for separator in SEPARATORS for cell in _cells(line, separator) if cell]
    return not re.search(r"\d", line) and not any(is_value(cell) or cell.lower() in MISSING for cell in cells)


def _unknown_header(above: Line, separator: str, first_row: list[str], is_value: Callable[[str], bool]) -> list[str]:
    """The line above the first row is a header if it has a word for each column, and otherwise a title."""
    number, line = above
    cells = _readings(line)[SEPARATORS.index(separator)]
    if len(cells) != len(first_row) or not all(cells[1:]):
        return []
    if not _is_comment(line) and sum(map(is_value, cells)) >= max(sum(map(is_value, first_row)) / 2, 1):
        raise ValueError(f"line {number} is neither a title nor a row like the others: {line[:60]!r}")
    return cells


def _rows(lines: Iterator[Line], separator: str) -> Iterator[Row]:
    number = 0

    def texts() -> Iterator[str]:
        nonlocal number
        for number, line in lines:  # noqa: B007 (the rows report it)
            yield " ".join(line.split()) if separator == " " else line

    try:
        # Strict, because an open quote would otherwise swallow the rows after it.
        for cells in csv.reader(texts(), delimiter=separator, skipinitialspace=True, strict=True):
            yield number, cells
    except csv.Error as error:
        raise ValueError(f"line {number} has a stray quote, or a quote before it is not closed ({error})") from None


def without_notes(text: str) -> list[str]:
    """A small file's lines, without the comments after its rows, and without the brackets of Python or JSON."""
    lines = [line if _is_comment(line + " ") else re.split(r"\s#\s", line + " ")[0] for line in text.splitlines()]
    return [
        re.sub(r"^[\s\[]+|\]?\s*[\],]\s*$", "", line) if re.match(r"\s*\[|.*\d\s*\]", line) else line for line in lines
    ]
