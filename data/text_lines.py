"""Text files of numbers, as editors and spreadsheets write them."""

import json
import re
from functools import partial
from pathlib import Path
from typing import TextIO

COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # not a cell such as #N/A or #DIV/0!


def open_text(path: Path) -> TextIO:
    """Open UTF-8 or UTF-16 text. Bytes of another encoding, as in a name or a comment, become U+FFFD."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return path.open(encoding=encoding, errors="replace")


def count_in(path: Path, text: bytes) -> int:
    """A lower bound on how often `text` occurs. It refuses a huge file in a second, where parsing takes a minute."""
    with path.open("rb") as file:
        return sum(part.count(text) for part in iter(partial(file.read, 2**22), b""))


def unquoted(line: str) -> str:
    """Without quotes, and without the commas that they protect. Raises ValueError if one could mean two things."""

    def cell(quoted: re.Match[str]) -> str:
        text = quoted[1]
        if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text) and not re.search("[;\t]", line):
            raise ValueError(f'"{text}" may have a decimal comma or a thousands comma: save plain numbers')
        if re.fullmatch(r"-?\d+,\d+", text):
            return text.replace(",", ".")
        return text if quoted[0] == line.strip() else text.replace(",", "")

    plain = re.sub(r'"([^"]*)"', cell, line) if '"' in line else line
    return plain.replace("\N{MINUS SIGN}", "-")
