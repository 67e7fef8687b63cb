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

from common.checkpoint_file import read_weights
from common.config import Options
from common.errors import InputError
from common.runtime import reading, slurm
from common.runtime.files import atomic_write, recording_writes, stamp_of
from common.world import World

Work = TypeVar("Work", bound=Callable[[Any], Any])
Once = Callable[[Work], Work]

PACKAGES = ("common", "data", "models", "pipelines")


def every_time(work: Work) -> Work:
    """A `Once` that keeps nothing, for a caller with no output folder."""
    return work


@contextmanager
def journal(
    output: Path, cfg: Options, world: World, *depends_on: Any, before_starting: Callable[[], None] = lambda: None
) -> Iterator[Once]:
    """Yield `once`, which wraps the work of one `world.map` or `world.map_items` so that no part is done twice.

    The work takes an index or a range, and returns tensors and plain values. Files that it writes are checked before
    its part is skipped. `depends_on` is nests of state dicts, input paths and plain values. All ranks must enter.
    Rank 0 calls `before_starting`, unless the command goes on after a stop.
    """

    def begin() -> str:
        name = f".unfinished-{_fingerprint(cfg, world, depends_on)}"
        if (output / name).is_dir():
            world.print("going on where the same command stopped")
        else:
            before_starting()
        return name

    folder = output / world.from_main(begin)
    yield lambda work: partial(_do_once, work, folder)
    if world.is_main:
        shutil.rmtree(folder, ignore_errors=True)


def _do_once(work: Callable[[Any], Any], folder: Path, part: int | range) -> Any:
    path = folder / (f"{part.start}-{part.stop}.pt" if isinstance(part, range) else f"{part}.pt")
    with suppress(InputError):  # it is missing, or damaged
        entry = read_weights(path)
        if all(stamp_of(folder / name) == stamp for name, stamp in entry["files"].items()):
            return entry["result"]

    with recording_writes() as written:
        result = tree_map_only(np.generic, np.generic.item, work(part))
    files = {os.path.relpath(file, folder): stamp_of(file) for file in written}
    with atomic_write(path, durable=False) as file:
        torch.save({"result": result, "files": files}, file)
    slurm.note_progress()
    return result


def _fingerprint(cfg: Options, world: World, depends_on: Any) -> str:
    settings = {spec.name: getattr(cfg, spec.name) for spec in fields(cfg) if not spec.metadata.get("free")}
    settings |= {"reading": reading.settings.cache_key, "skip_unreadable": cfg.skip_unreadable}
    digest = hashlib.blake2b(digest_size=8)
    for leaf in tree_leaves([type(cfg).__name__, settings, world.device.type, world.precision, depends_on]):
        if isinstance(leaf, Tensor):
            digest.update(leaf.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        elif isinstance(leaf, Path):
            digest.update(repr((str(leaf.absolute()), stamp_of(leaf))).encode())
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
