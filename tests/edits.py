"""Copies of a script with a user's edits."""

import re

from tests.conformance.scripts import TEMPLATE, Script


def edited(source, *edits):
    """Each edit is (old, new), and its old text must stand exactly once."""
    for old, new in edits:
        assert source.count(old) == 1, f"found {source.count(old)} times: {old}"
        source = source.replace(old, new)
    return source


def edited_template(folder, *edits):
    path = folder / "train_mine.py"
    path.write_text(edited(TEMPLATE.path.read_text(), *edits))
    return Script(str(path), is_copy=True)


def edit_of(diff):
    """The (old, new) of a page's diff block."""
    return tuple("".join(line[1:] or "\n" for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")


def blocks_of(page):
    """The (language, text) of each fenced block, in order."""
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.S)
