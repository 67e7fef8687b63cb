"""The rule for a command's output files: it replaces only what its records prove that it wrote from the same input.

A command calls `claim` before its work. That checks the files which are there, and keeps other commands off them. It
then writes through the `Outputs` that it got, which makes sure that a file is still as it was, and records the new one.
"""

import atexit
import json
import os
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import IO

from common.config import Options
from common.errors import InputError
from common.runtime.files import atomic_write, digest_of, stamp_of, write_errors, write_json
from common.runtime.locks import LEAVING_SECONDS, Busy, exclusively
from common.runtime.output_records import RECORDS, Record, Sources, add_record, has_sources, read_records
from common.world import World

_command = ""
_reservations = ExitStack()


class Outputs:
    """The files that a command has claimed."""

    def __init__(self, plan: Mapping[Path, Sources], stamps: Mapping[Path, str]) -> None:
        self._sources = {path.absolute(): sources for path, sources in plan.items()}
        self._stamps = {path.absolute(): stamp for path, stamp in stamps.items()}  # of those that may be replaced

    def open(self, path: Path, durable: bool = True) -> AbstractContextManager[IO[bytes]]:
        """Open one to write bytes. It takes the place of any earlier file only once it is complete."""
        if path.absolute() not in self._sources:
            raise ValueError(f"{path} is not in the plan that `claim` was given")
        return atomic_write(path, durable, partial(self._record, path))

    def discard(self, paths: Iterable[Path]) -> None:
        """Delete those of these files that were there, so that an earlier result does not mix with the new one."""
        for path in paths:
            if self._stamps.get(path.absolute()):
                self._check_unchanged(path)
                with write_errors(path):
                    path.unlink(missing_ok=True)

    def _record(self, path: Path, finished: Path) -> None:
        """Before `finished` takes the place of `path`: after a kill between the two, it must not look foreign."""
        add_record(path, finished, _command, self._sources[path.absolute()])
        self._check_unchanged(path)
        self._stamps[path.absolute()] = stamp_of(finished)

    def _check_unchanged(self, path: Path) -> None:
        if stamp_of(path) not in ("", self._stamps.get(path.absolute())):
            problem = f"{path} was saved while this command ran, so it stays"
            raise InputError(f"{problem}. Move it, or choose another --output.")


def begin(command: str) -> None:
    """Say which command this process runs. `launch` does."""
    global _command
    _command = command


@atexit.register
def end() -> None:
    """Give up all claims. `launch` does."""
    _reservations.close()


def claim(plan: Mapping[Path, Sources], cfg: Options, world: World, folder: Path | None = None) -> Outputs:
    """Stop unless every file of the `plan` may be written from its sources. Call it on all ranks, before the work.

    `folder` is the command's output folder, if the files lie further down in it.
    """

    def check_and_reserve() -> dict[Path, str]:
        stamps = {path: stamp_of(path) for path in plan if os.path.lexists(path)}
        _check(list(stamps), plan, cfg.overwrite)
        if not cfg.dry_run:
            for top, paths in _by_top_folder(plan, folder).items():
                _reserve(paths, top)
        return stamps

    return Outputs(plan, world.from_main(check_and_reserve))


def written_from(sources: Sources, paths: Iterable[Path]) -> list[Path]:
    """Those of the files that this command wrote from these `sources`, and that nobody has changed since."""
    records_in = cache(partial(read_records, command=_command))
    existing = filter(Path.is_file, paths)
    return [path for path in existing if _problem_with(path, sources, records_in(path.parent)) is None]


def leftovers(paths: Iterable[Path]) -> list[Path]:
    """Files of an earlier result, which would pass for part of the new one: for the caller to claim and discard.

    Stops if this command cannot prove that it wrote them. Not even --overwrite deletes a file that gets no successor.
    """
    records_in = cache(partial(read_records, command=_command))
    paths = sorted(paths)
    unproven = [path for path in paths if not _intact_records(path, records_in(path.parent))]
    if unproven:
        files = f"{unproven[0]}" + (f" and {len(unproven) - 1:,} more" if len(unproven) > 1 else "")
        raise InputError(
            f"{files} would mix with the new files, and this command has no record of them as they are. Move them"
            " away, or choose another --output."
        )
    return paths


def own_outputs(folder: Path) -> set[str]:
    """The names of the files in `folder` that the running command wrote, and so must not take as its inputs."""
    names = set()
    for name, records in read_records(folder, _command).items():
        with suppress(OSError):
            size = (folder / name).stat().st_size
            if any(record["bytes"] == size for record in records):
                names.add(name)
    return names


def refusal(problems: Sequence[str], flag: str) -> InputError:
    """The message for files that are in the way. `flag` chooses another place."""
    others = f" {len(problems) - 1:,} more files are in the way." if len(problems) > 1 else ""
    return InputError(f"{problems[0]}.{others} Choose another {flag}, or pass --overwrite.")


# ----------------------------------------------------------------------------------------------------------------------
# Files that are there already


def _check(existing: list[Path], plan: Mapping[Path, Sources], overwrite: bool) -> None:
    all_sources = {source for sources in set(plan.values()) for source in sources}
    inputs = {source.resolve() for source in all_sources if isinstance(source, Path)} if existing else set()
    records_in = cache(partial(read_records, command=_command))

    problems = []
    for path in existing:
        if path.resolve() in inputs:
            raise InputError(f"{path} is an input, and would be replaced by an output: choose another --output")
        problem = None if overwrite else _problem_with(path, plan[path], records_in(path.parent))
        if problem:
            problems.append(f"{path} {problem}")
    if problems:
        raise refusal(problems, "--output")


def _problem_with(path: Path, sources: Sources, records: Mapping[str, list[Record]]) -> str | None:
    if path.name not in records:
        return "exists, and this command did not write it or has no record of that"
    intact = _intact_records(path, records)
    if not intact:
        return "has changed since this command wrote it"
    if any(has_sources(record, sources, path.parent) for record in intact):
        return None
    described = ", ".join(source["name"] for source in intact[-1]["sources"])
    return f"was made from another input ({described})"


def _intact_records(path: Path, records: Mapping[str, list[Record]]) -> list[Record]:
    digest = digest_of(path) if path.name in records else None
    return [record for record in records.get(path.name, []) if record["digest"] == digest]


# ----------------------------------------------------------------------------------------------------------------------
# Other commands at the same time
#
# Jobs may share a folder, as those of `encode --shard` do. So each lists its own files there, in ID.running, and holds
# the lock ID.lock until it ends.


def _by_top_folder(paths: Iterable[Path], output: Path | None) -> dict[Path, list[Path]]:
    """Each file under the highest folder above it that gets a file too, or that is the `output`."""
    by_folder = defaultdict(list)
    for path in map(Path.absolute, paths):
        by_folder[path.parent].append(path)
    folders = {*by_folder, output and output.absolute()}
    by_top: dict[Path, list[Path]] = defaultdict(list)
    for folder, own in by_folder.items():
        top = next(above for above in (*reversed(folder.parents), folder) if above in folders)
        by_top[top] += own
    return by_top


def _reserve(paths: list[Path], folder: Path) -> None:
    prefix = f"{folder}/"
    names = [str(path).removeprefix(prefix) for path in paths]  # relative_to takes long for a million samples
    with exclusively(folder / RECORDS / "lock"):
        for listing in (folder / RECORDS).glob("*.running"):
            with suppress(FileNotFoundError):  # that command has just ended
                shared = set(json.loads(listing.read_bytes())).intersection(names)
                if shared and _is_running(listing):
                    problem = f"another command is writing {os.path.relpath(folder / min(shared))}"
                    raise InputError(f"{problem}: wait for it, or choose another --output")

        own = folder / RECORDS / f"{uuid.uuid4().hex[:12]}.running"
        _reservations.callback(_remove_listing, own)
        _reservations.enter_context(exclusively(own.with_suffix(".lock")))
        write_json(own, names)


def _is_running(listing: Path) -> bool:
    """If not, its command was killed, and its files are removed."""
    try:
        with exclusively(listing.with_suffix(".lock"), LEAVING_SECONDS):
            _remove_listing(listing)
    except Busy:
        return True
    return False


def _remove_listing(listing: Path) -> None:
    with suppress(OSError):
        listing.unlink(missing_ok=True)
        listing.with_suffix(".lock").unlink()
