"""The checkpoint format: writing a file, verifying it, and opening one by its path or by its run's.

Version 1 is a `torch.save` of plain containers and tensors, so it loads with `weights_only=True`:

    format, version   "quintet", 1
    script            the name of the script that made it, such as train_ddpm; None or absent if that is not known
    step              optimiser steps done
    best              the best validation score so far, or None
    milestones        the steps whose checkpoints --keep-every keeps; absent means none
    config            the resolved config
    facts             metadata that a resume must find unchanged, such as the architecture and a checksum of the data
    state             a state dict for each named object: bare networks, optimisers, ...
    by_rank           for each object whose state differs between the ranks, a list of their states; absent means none
"""

import io
import pickle
import re
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from common.errors import InputError, first_line, warn
from common.runtime.files import atomic_write, must_exist, name_of
from common.runtime.run_folder import moved_to

FORMAT = "quintet"
VERSION = 1
FOLDER_ATTRIBUTE = 0x10  # of an entry in a zip file
MAPPED_ABOVE_BYTES = 2**28
Checkpoint = dict[str, Any]


class DamagedCheckpoint(InputError):
    """The file cannot be read as a checkpoint. In a run folder, an older one may still do."""


class ForeignWeights(DamagedCheckpoint):
    """The file is intact, but other code wrote it. A pipeline that can import such `contents` catches this."""

    def __init__(self, path: Path, contents: Any) -> None:
        super().__init__(f"{path} is not a Quintet checkpoint")
        self.contents = contents


@dataclass(frozen=True)
class SavedCheckpoint:
    """A checkpoint that was opened to use its model."""

    path: Path
    script: str | None  # that made it, if that is known
    step: int
    config: dict[str, Any]
    metadata: dict[str, Any]
    state: dict[str, Any]  # a state dict for each object

    @property
    def origin(self) -> str:
        """Which weights these are, in words that may go into a shared file."""
        return f"{checkpoint_name(self.path)}, step {self.step}"


def open_checkpoint(path: Path) -> SavedCheckpoint:
    """Open a checkpoint file, or a run folder's best checkpoint, else its last. Every command that uses one does.

    A large file is mapped, not loaded: each rank opens it, and needs only the weights in it.
    """
    must_exist(path, "--checkpoint")
    if not path.is_dir():
        contents = read_checkpoint(path, may_map=True)
    elif run_checkpoints(path):
        path, contents = read_first_intact(run_checkpoints(path), may_map=True)
    else:
        raise InputError(f"{path} holds no checkpoint: give the folder of a run that has saved one")
    script = contents.get("script")
    return SavedCheckpoint(path, script, contents["step"], contents["config"], contents["facts"], contents["state"])


def newest_checkpoint(path: Path, flag: str) -> tuple[Path, Checkpoint]:
    """A checkpoint file, or a run folder's newest, with its contents. `flag` is the one that gave `path`."""
    must_exist(path, flag)
    if not path.is_dir():
        return path, read_checkpoint(path)
    newest_first = sorted(run_checkpoints(path), key=lambda file: file.name == "best.pt")
    if not newest_first:
        raise InputError(f"{flag} {path} holds no checkpoint: give the folder of a run that has saved one")
    return read_first_intact(newest_first)


def write_checkpoint(path: Path, contents: Checkpoint) -> None:
    """Save `contents` under the format's name and version. A crash leaves what was at `path` before."""
    with atomic_write(path) as file:
        torch.save({"format": FORMAT, "version": VERSION, **contents}, file)


def _numpy_number(_dtype: Any, _bytes: Any) -> None:
    """Other projects save their best loss as one. Nothing here needs its value, so numpy never sees the bytes."""


NUMPY_NUMBERS: list[Any] = [
    (_numpy_number, "numpy.core.multiarray.scalar"),
    (_numpy_number, "numpy._core.multiarray.scalar"),
    np.dtype,
    np.dtypes.Float64DType,
    np.dtypes.Float32DType,
    np.dtypes.Int64DType,
]


def read_weights(path: Path, may_map: bool = False) -> Any:
    """`torch.load` of anyone's file: on the CPU, running no code from it, and checking the CRCs that torch skips."""
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"  # torch wrote bare pickles before 1.6
            file.seek(0)
            is_mapped = may_map and is_zip and path.stat().st_size > MAPPED_ABOVE_BYTES
            return _verified_load(file, path, is_zip, is_mapped)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _verified_load(file: IO[bytes], path: Path, is_zip: bool, is_mapped: bool) -> Any:
    try:
        if is_zip:
            if not any(name.endswith("/data.pkl") for name in zipfile.ZipFile(file).namelist()):
                raise zipfile.BadZipFile("torch did not write this archive")  # it may be a whole data set
            file.seek(0)
            if not is_mapped:
                file = io.BytesIO(file.read())  # one pass over a slow file system serves the check and the load
            with zipfile.ZipFile(file) as archive:
                # No CRC covers the attributes, and torch reads nothing from an entry that they mark as a folder.
                if archive.testzip() or any(entry.external_attr & FOLDER_ATTRIBUTE for entry in archive.infolist()):
                    raise zipfile.BadZipFile("a checksum is wrong")
        file.seek(0)
        with torch.serialization.safe_globals(NUMPY_NUMBERS):
            return torch.load(path if is_mapped else file, map_location="cpu", weights_only=True, mmap=is_mapped)
    except MemoryError:
        raise
    except pickle.UnpicklingError:
        raise DamagedCheckpoint(f"{path} is damaged, or holds more than tensors and plain values") from None
    except Exception as error:  # what a damaged file raises depends on where the damage is
        raise DamagedCheckpoint(f"{path} is damaged or not a checkpoint ({first_line(error)})") from None


def is_checkpoint(contents: Any, path: Path) -> bool:
    """Whether `contents` is in our format. Raises if it is, but in a version from the future."""
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        return False
    if contents["version"] > VERSION:
        raise InputError(f"{path} has format version {contents['version']}, above {VERSION}: upgrade Quintet")
    return True


def read_checkpoint(path: Path, may_map: bool = False) -> Checkpoint:
    """The verified contents of one of our checkpoint files."""
    contents = read_weights(path, may_map)
    if not is_checkpoint(contents, path):
        raise ForeignWeights(path, contents)
    run_dir = run_of(path)
    if run_dir is not None and "config" in contents:
        contents["config"] = moved_to(run_dir, contents["config"])
    return contents


def check_script(made_by: str | None, checkpoint: object, script: str | None, also: str | None) -> None:
    """Refuse a checkpoint of another script: a copy may give the same weights another meaning.

    `script` is the one that asks, and `also` is its --made-by. If either script is not known, anything goes.
    """
    running = Path(sys.argv[0]).stem  # it may have imported the asking command from another script
    if script is None or made_by in (None, script, running, also and Path(also).stem):
        return
    raise InputError(
        f"{checkpoint}: made by {made_by}.py, and this is {script}.py. Use that script; or, if this one is the same"
        f" under a new name, pass --made-by {made_by}"
    )


def step_files(folder: Path) -> list[Path]:
    """The numbered checkpoints in `folder`, newest first. Other files are none of our business."""
    files = [path for path in folder.glob("step_*.pt") if re.fullmatch(r"step_[0-9]+", path.stem)]
    return sorted(files, key=step_of, reverse=True)


def step_of(path: Path) -> int:
    """The step in a numbered checkpoint's name."""
    return int(path.stem.removeprefix("step_"))


def read_first_intact(paths: list[Path], may_map: bool = False) -> tuple[Path, Checkpoint]:
    """The first of `paths` that can be read, with its contents. Each one that is passed over gets a warning."""
    problems = []
    for path in paths:
        try:
            contents = read_checkpoint(path, may_map)
        except DamagedCheckpoint as error:
            problems.append(str(error))
            continue
        for problem in problems:
            warn(f"{problem}; using {path.name} instead")
        return path, contents
    raise InputError(
        f"no checkpoint in {paths[0].parent} can be read: {problems[0]}. Restore one from a backup, or choose another"
        " --run-dir to start again."
    )


def run_checkpoints(run_dir: Path) -> list[Path]:
    """A run's checkpoints in the order that a model is taken from them: the best, then the newest."""
    folder = run_dir / "checkpoints" if (run_dir / "checkpoints").is_dir() else run_dir
    return [*folder.glob("best.pt"), *step_files(folder)]


def run_of(checkpoint: Path) -> Path | None:
    """The run folder that a checkpoint lies in, if it still does."""
    folder = checkpoint.absolute().parent
    return folder.parent if folder.name == "checkpoints" else None


def checkpoint_name(path: Path) -> str:
    """RUN/checkpoints/best.pt, or the name of any other file: nothing of where it lies."""
    run_dir = run_of(path)
    return f"{name_of(run_dir)}/checkpoints/{path.name}" if run_dir else name_of(path)
