"""English text that needs no download: the language reference that comes with Python, for `help()`."""

import sys
from pathlib import Path
from pydoc_data.topics import topics

from common.runtime.files import write_text
from common.seeding import shuffled
from data.remembered import cache_folder


def python_manual() -> Path:
    """A file of about 300 kB, written once into the cache. Each version of Python has its own."""
    path = cache_folder() / f"python-{sys.version.split()[0]}-manual.txt"
    if not path.exists():
        # Topics quote each other, and a paragraph that came twice could be both trained on and held out.
        paragraphs = list(dict.fromkeys(part.strip("\n") for text in topics.values() for part in text.split("\n\n")))
        order = shuffled(len(paragraphs), "manual").tolist()  # so that its end is like the rest
        write_text(path, "\n\n".join(paragraphs[index] for index in order))
    return path
