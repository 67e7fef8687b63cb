"""The rule for a command's output files: it replaces only what it wrote itself from the same input.

A command calls `claim` before its work. From then on, each claimed file that `atomic_write` finishes is recorded in a
hidden folder beside it. Format version 1: each process appends to a file of its own there, a JSON object a line:

    version   1
    name      of the file
    command   that wrote it, such as sample
    bytes     its size
    digest    of its contents, so that a file which was edited or replaced no longer counts as ours
    sources   what it was made from: for each, words, or a path with all that tells it after a move
"""

import hashlib
import json
import os
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from common import files
from common.config import Options
from common.errors import InputError
from common.world import World

VERSION = 1
RECORDS = ".quintet"
MOST_HASHED_BYTES = 2**28  # of a source. A larger one is known only by its path.

Sources = tuple[Path | str, ...]
Record = dict[str, Any]

_command = ""
_claimed: dict[Path, Sources] = {}


def set_command(name: str) -> None:
    """Say which command this process runs. `launch` does."""
    global _command
    _command = name


def claim(
    plan: Mapping[Path, Sources],
    cfg: Options,
    world: World,
    is_from_release: Callable[[Path], bool] = lambda _path: False,
) -> list[Path]:
    """Stop unless every file of the `plan` may be written from its sources. Call it on all ranks, before the work.

    `is_from_release` recognises what this command wrote before there were records. Returns the files that only
    --overwrite allows.
    """
    _claimed.update({path.absolute(): sources for path, sources in plan.items()})
    files.before_replacing = _record
    return world.from_main(lambda: _check(plan, cfg.overwrite, is_from_release))


def own_outputs(folder: Path) -> set[str]:
    """The names of the files in `folder` that the running command wrote, and so must not take as its inputs."""
    names = set()
    for name, records in _read_records(folder).items():
        with suppress(OSError):
            size = (folder / name).stat().st_size
            if any(record["command"] == _command and record["bytes"] == size for record in records):
                names.add(name)
    return names


def refusal(problems: Sequence[str], flag: str) -> InputError:
    """The message for files that are in the way. `flag` chooses another place."""
    others = f" {len(problems) - 1:,} more files are in the way." if len(problems) > 1 else ""
    return InputError(f"{problems[0]}.{others} Choose another {flag}, or pass --overwrite.")


def _check(plan: Mapping[Path, Sources], overwrite: bool, is_from_release: Callable[[Path], bool]) -> list[Path]:
    existing = [path for path in plan if os.path.lexists(path)]
    all_sources = {source for sources in set(plan.values()) for source in sources}
    inputs = {source.resolve() for source in all_sources if isinstance(source, Path)} if existing else set()
    records_in = lru_cache(maxsize=None)(_read_records)

    problems = {}
    for path in existing:
        if path.resolve() in inputs:
            raise InputError(f"{path} is an input, and would be replaced by an output: choose another --output")
        problem = _problem_with(path, plan[path], records_in(path.parent).get(path.name, []), is_from_release)
        if problem:
            problems[path] = f"{path} {problem}"
    if problems and not overwrite:
        raise refusal(list(problems.values()), "--output")
    return list(problems)


def _problem_with(
    path: Path, sources: Sources, records: list[Record], is_from_release: Callable[[Path], bool]
) -> str | None:
    records = [record for record in records if record["command"] == _command]
    if not records:
        with suppress(InputError, OSError, ValueError, LookupError, TypeError):  # from a file of any other kind
            if is_from_release(path):
                return None
        return "exists, and this command did not write it"

    digest = _digest(path)
    intact = [record for record in records if record["digest"] == digest]
    if not intact:
        return "has changed since this command wrote it"
    if any(_same_sources(record["sources"], sources, path.parent) for record in intact):
        return None
    described = ", ".join(source["name"] for source in intact[-1]["sources"])
    return f"was made from another input ({described})"


def _same_sources(recorded: list[Record], sources: Sources, folder: Path) -> bool:
    """A path is the same if it is in the same place, or has moved with the output, or has the same contents."""
    if len(recorded) != len(sources):
        return False
    for then, source in zip(recorded, sources, strict=True):
        now = _describe(source, folder.absolute())
        if not any(now.get(key) and now.get(key) == then.get(key) for key in ("name", "relative", "digest")):
            return False
    return True


@lru_cache(maxsize=16)
def _describe(source: Path | str, folder: Path) -> Record:
    if isinstance(source, str):
        return {"name": source}
    path = source.resolve()
    is_hashed = path.is_file() and path.stat().st_size <= MOST_HASHED_BYTES
    relative = os.path.relpath(path, folder.resolve())
    return {"name": str(path), "relative": relative, "digest": _digest(path) if is_hashed else None}


def _digest(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    return None


def _record(path: Path, finished: Path) -> None:
    """Before `finished` takes the place of `path`: after a kill between the two, the file must not look foreign."""
    sources = _claimed.get(path.absolute())
    if sources is None:
        return
    record = {
        "version": VERSION,
        "name": path.name,
        "command": _command,
        "bytes": finished.stat().st_size,
        "digest": _digest(finished),
        "sources": [_describe(source, path.parent.absolute()) for source in sources],
    }
    folder = path.parent / RECORDS
    folder.mkdir(exist_ok=True)
    with (folder / _own_file_name(os.getpid())).open("a") as file:
        file.write(json.dumps(record) + "\n")


@lru_cache
def _own_file_name(_process: int) -> str:
    """Appends from several nodes to one file can overwrite each other."""
    return f"{uuid.uuid4().hex[:12]}.jsonl"


def _lines_in(folder: Path) -> Iterable[bytes]:
    for file in sorted((folder / RECORDS).glob("*.jsonl")):
        with suppress(OSError):
            yield from file.read_bytes().splitlines()


def _read_records(folder: Path) -> dict[str, list[Record]]:
    """By file name. A torn line is left out, and so is one of a later version: its file then counts as foreign."""
    records = defaultdict(list)
    for line in _lines_in(folder):
        with suppress(ValueError, LookupError, TypeError):
            record = json.loads(line)
            if record["version"] == VERSION and {"command", "bytes", "digest", "sources"} <= record.keys():
                records[record["name"]].append(record)
    return records
