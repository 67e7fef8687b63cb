"""The files and folders that a command is given, and a name for each one's output."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from common.errors import InputError
from common.files import must_exist

MAX_STEM_BYTES = 200  # leaves room for what outputs add, within a file name's 255


def list_files(folder: Path) -> list[Path]:
    """The files in and below `folder`, in an order that is the same on every system.

    Hidden files and folders are left out, and with them macOS's `._photo.jpg`, which is no photo. Links are followed.
    """
    found: list[Path] = []

    def visit(directory: Path, above: frozenset[Path]) -> None:
        real = directory.resolve()
        if real in above:  # a link back up
            return
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: unicodedata.normalize("NFC", entry.name))
        except OSError as error:
            raise InputError(f"cannot read {directory}: {error.strerror}") from None
        for entry in entries:
            if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
                continue
            if entry.is_dir():
                visit(directory / entry.name, above | {real})
            else:
                found.append(directory / entry.name)

    visit(folder, frozenset())
    return found


def find_inputs(paths: Sequence[Path], search: Callable[[Path], list[Path]], kind: str) -> list[Path]:
    """Each file once, in the order given. `search` lists a folder's; `kind` names them in messages."""
    if not paths:
        raise InputError(f"no {kind} given: name files or folders after the command")
    files: dict[Path, Path] = {}
    for path in paths:
        must_exist(path)
        if (path / "checkpoints").is_dir():
            raise InputError(f"{path} is a run's folder, not {kind}: put --checkpoint before each run")
        found = search(path) if path.is_dir() else [path]
        if not found:
            raise InputError(f"no {kind} found in {path}")
        for file in found:
            files.setdefault(file.absolute(), file)
    return list(files.values())


def unique_stems(stems: Iterable[str]) -> list[str]:
    """a, a, A become a, a-2, A-3: distinct even where the file system ignores case and the form of accents."""
    wanted = [os.fsdecode(os.fsencode(stem)[:MAX_STEM_BYTES]) for stem in stems]
    reserved = {_folded(stem) for stem in wanted}  # a numbered name must not take a later input's own
    taken = set()
    names = []
    numbers: dict[str, int] = {}  # the last one given to each stem
    for stem in wanted:
        name = stem
        while _folded(name) in taken or (name != stem and _folded(name) in reserved):
            numbers[_folded(stem)] = numbers.get(_folded(stem), 1) + 1
            name = f"{stem}-{numbers[_folded(stem)]}"
        taken.add(_folded(name))
        names.append(name)
    return names


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
