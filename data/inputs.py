"""The files and folders that a command is given, and a name for each one's output."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from common.errors import InputError, warn
from common.outputs import own_outputs
from common.runtime.files import must_exist
from common.runtime.output_records import RECORDS
from common.runtime.reading import settings
from common.world import World
from data.remembered import Names, Scan, joined_names, remembered

MAX_STEM_BYTES = 200  # leaves room for what outputs add, within a file name's 255
MOST_LISTED = 200  # bad files in one message

T = TypeVar("T")
Item = TypeVar("Item")


def list_files(folder: Path) -> list[Path]:
    """The files in and below `folder`, in an order that is the same on every system.

    Hidden files and folders are left out, and with them macOS's `._photo.jpg`, which is no photo. Links are followed.
    Also left out are what the running command wrote there earlier, and any run's folder below `folder`.
    """
    listed: list[list[Path]] = []

    def scan() -> Scan:
        files, folders = _walk(folder)
        listed.append(files)
        depth = len(folder.parts)
        names = joined_names("/".join(file.parts[depth:]) for file in files) if settings.start_id else None
        return Scan({"names": names}, files=[], folders=folders)

    names = remembered(folder, "list", scan)["names"]
    return listed[0] if listed else [folder / name for name in Names(names)]


def _walk(folder: Path) -> tuple[list[Path], list[Path]]:
    """Its files, and the folders that were looked into."""
    found: list[Path] = []
    folders: list[Path] = []

    def visit(directory: Path, above: frozenset[Path]) -> None:
        real = directory.resolve()
        if real in above:  # a link back up
            return
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: unicodedata.normalize("NFC", entry.name))
        except OSError as error:
            raise InputError(f"cannot read {directory}: {error.strerror}") from None
        names = {entry.name for entry in entries}
        if above and {"run.json", "config.yaml", "metrics.jsonl"} <= names:
            return
        folders.append(directory)
        outputs = own_outputs(directory) if RECORDS in names else set()
        for entry in entries:
            if entry.name.startswith(".") or entry.name in outputs or entry.name in ("__MACOSX", "@eaDir"):
                continue
            if entry.is_dir():
                visit(directory / entry.name, above | {real})
            else:
                found.append(directory / entry.name)

    visit(folder, frozenset())
    return found, folders


def read_range(path: Path, offset: int, size: int) -> bytes:
    """Those bytes of a file. It is opened each time, so that forked loader workers share no position in it."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            contents = file.read(size)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(contents) < size:
        raise InputError(f"{path} has become shorter since it was opened: restore it")
    return contents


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


def readable(
    items: Sequence[Item], read: Callable[[Item], T], world: World, skip_unreadable: bool
) -> list[tuple[Item, T]]:
    """Each item with what `read` gives for it, before long work starts. The ranks share the reading.

    All that raise an InputError are named at once. With `skip_unreadable` they are left out, unless none would be left.
    """

    def attempt(item: Item) -> T | InputError:
        try:
            return read(item)
        except InputError as error:
            return error

    results = list(zip(items, world.map_items(attempt, items), strict=True))
    problems = [str(result) for _, result in results if isinstance(result, InputError)]
    report_unreadable(problems, len(items), skip_unreadable, speak=world.is_main)
    return [(item, result) for item, result in results if not isinstance(result, InputError)]


def report_unreadable(problems: Sequence[str], total: int, skip_unreadable: bool, speak: bool = True) -> None:
    """The one rule for bad files among `total` inputs: raise with all of them, or warn of each that is skipped."""
    if not problems:
        return
    if skip_unreadable and len(problems) < total:
        for problem in problems if speak else []:
            warn(f"skipped: {problem}")
        return
    if total == 1:
        raise InputError(problems[0])
    remedy = "mend them, or pass --skip-unreadable" if len(problems) < total else "mend them"
    listed = "".join(f"\n  {problem}" for problem in problems[:MOST_LISTED])
    if len(problems) > MOST_LISTED:
        listed += f"\n  and {len(problems) - MOST_LISTED:,} more"
    raise InputError(f"{len(problems):,} of the {total:,} inputs cannot be used; {remedy}:{listed}")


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
