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
