"""Letting a long command go on where it stopped, by keeping the result of each part that it has finished.

The parts lie in a hidden folder inside the output folder, which is removed at the end. Its name is a hash of all that
the results depend on, so nothing is reused after a change of flags, weights, inputs or code.
"""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from common import requeue
from common.checkpoint_file import read_weights
from common.config import Options
from common.errors import InputError
from common.files import atomic_write, recording_writes
from common.world import World

Work = TypeVar("Work", bound=Callable[[Any], Any])
Once = Callable[[Work], Work]

PACKAGES = ("common", "data", "models", "pipelines")


def every_time(work: Work) -> Work:
    """A `Once` that keeps nothing, for a caller with no output folder."""
    return work


@contextmanager
def journal(output: Path, cfg: Options, world: World, *depends_on: Any) -> Iterator[Once]:
    """Yield `once`, which wraps the work of one `world.map` or `world.map_items` so that no part is done twice.

    The work takes an index or a range, and returns tensors and plain values. Files that it writes are checked before
    its part is skipped. `depends_on` is nests of state dicts, input paths and plain values. All ranks must enter.
    """
    folder = output / world.from_main(lambda: f".unfinished-{_fingerprint(cfg, world, depends_on)}")
    if world.is_main and folder.is_dir():
        world.print("going on where the same command stopped")
    yield lambda work: partial(_do_once, work, folder)
    if world.is_main:
        shutil.rmtree(folder, ignore_errors=True)


def _do_once(work: Callable[[Any], Any], folder: Path, part: int | range) -> Any:
    path = folder / (f"{part.start}-{part.stop}.pt" if isinstance(part, range) else f"{part}.pt")
    with suppress(InputError):  # it is missing, or damaged
        entry = read_weights(path)
        if all(_stamp(folder / name) == stamp for name, stamp in entry["files"].items()):
            return entry["result"]

    with recording_writes() as written:
        result = tree_map_only(np.generic, np.generic.item, work(part))
    files = {os.path.relpath(file, folder): _stamp(file) for file in written}
    with atomic_write(path, durable=False) as file:
        torch.save({"result": result, "files": files}, file)
    requeue.note_progress()
    return result


def _stamp(path: Path) -> str:
    """It changes when a file does. A folder has none."""
    with suppress(OSError):
        if path.is_file():
            status = path.stat()
            return f"{status.st_size} {status.st_mtime_ns}"
    return ""


def _fingerprint(cfg: Options, world: World, depends_on: Any) -> str:
    settings = {spec.name: getattr(cfg, spec.name) for spec in fields(cfg) if not spec.metadata.get("free")}
    digest = hashlib.blake2b(digest_size=8)
    for leaf in tree_leaves([type(cfg).__name__, settings, world.device.type, world.precision, depends_on]):
        if isinstance(leaf, Tensor):
            digest.update(leaf.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        elif isinstance(leaf, Path):
            digest.update(repr((str(leaf.absolute()), _stamp(leaf))).encode())
        else:
            digest.update(repr(leaf).encode())
    for source in _source_files():
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _source_files() -> list[Path]:
    """The script, the modules beside it, and Quintet's packages."""
    root = Path(__file__).parent.parent
    own = sorted(Path(sys.argv[0]).parent.glob("*.py"))
    ours = [file for package in PACKAGES for file in sorted((root / package).rglob("*.py"))]
    return [file for file in own + ours if file.is_file()]
