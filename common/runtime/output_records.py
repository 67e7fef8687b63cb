"""The proof of which command wrote an output file, and from what. It lies in a hidden folder beside the file.

Format version 2: each process appends to a file of its own there, a JSON object a line:

    version   2
    name      of the file
    command   that wrote it, such as sample
    bytes     its size
    digest    of its contents, so that a file which was edited or replaced no longer counts as ours
    sources   what it was made from. Each has a `name`, which is words or a file's name. A file or folder also has the
              digests of its `place`, of its path `relative` to the output, and of its contents (`digest`, or null).

Outputs are for sharing, so a record holds no path. Version 1 had the paths themselves in `name` and `relative`.
"""

import hashlib
import json
import os
import uuid
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from common.runtime.files import digest_of, name_of, stamp_of

VERSION = 2
RECORDS = ".quintet"
MOST_HASHED_BYTES = 2**28  # of a source. A larger one is known only by its place.

Sources = tuple[Path | str, ...]
Record = dict[str, Any]


def add_record(path: Path, contents: Path, command: str, sources: Sources) -> None:
    """Note that `command` makes the file `path` from the `sources`. Its bytes are still in the file `contents`."""
    record = {
        "version": VERSION,
        "name": path.name,
        "command": command,
        "bytes": contents.stat().st_size,
        "digest": digest_of(contents),
        "sources": [_describe(source, path.parent) for source in sources],
    }
    folder = path.parent / RECORDS
    folder.mkdir(exist_ok=True)
    with (folder / _own_file_name(os.getpid())).open("a") as file:
        file.write(json.dumps(record) + "\n")


def read_records(folder: Path, command: str) -> dict[str, list[Record]]:
    """Those of `command`, by file name. A torn line is left out, and so is one of a later version."""
    records = defaultdict(list)
    for line in _lines_in(folder):
        with suppress(ValueError, LookupError, TypeError):
            record = json.loads(line)
            if record["version"] == 1:
                record["sources"] = [_from_version_1(source) for source in record["sources"]]
            is_whole = {"bytes", "digest", "sources"} <= record.keys()
            if is_whole and record["version"] <= VERSION and record["command"] == command:
                records[record["name"]].append(record)
    return dict(records)


def has_sources(record: Record, sources: Sources, folder: Path) -> bool:
    """A path is the same if it is in the same place, or has moved with the output, or has the same contents."""
    if len(record["sources"]) != len(sources):
        return False
    for then, source in zip(record["sources"], sources, strict=True):
        now = _describe(source, folder)
        keys = ["name"] if isinstance(source, str) else ["place", "relative", "digest"]
        if not any(now[key] and now[key] == then.get(key) for key in keys):
            return False
    return True


def _describe(source: Path | str, folder: Path) -> Record:
    if isinstance(source, str):
        return {"name": source}
    return _describe_path(source.absolute(), stamp_of(source), folder.absolute())


@lru_cache(maxsize=16)
def _describe_path(source: Path, _stamp: str, folder: Path) -> Record:
    path = source.resolve()
    is_hashed = path.is_file() and path.stat().st_size <= MOST_HASHED_BYTES
    return {
        "name": name_of(source),
        "place": _digest_of_text(str(path)),
        "relative": _digest_of_text(os.path.relpath(path, folder.resolve())),
        "digest": digest_of(path) if is_hashed else None,
    }


def _from_version_1(source: Record) -> Record:
    if "relative" not in source:
        return source
    digests = {"place": _digest_of_text(source["name"]), "relative": _digest_of_text(source["relative"])}
    return source | digests | {"name": Path(source["name"]).name}


def _digest_of_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


@lru_cache
def _own_file_name(_process: int) -> str:
    """Appends from several nodes to one file can overwrite each other."""
    return f"{uuid.uuid4().hex[:12]}.jsonl"


def _lines_in(folder: Path) -> Iterable[bytes]:
    for file in sorted((folder / RECORDS).glob("*.jsonl")):
        with suppress(OSError):
            yield from file.read_bytes().splitlines()
