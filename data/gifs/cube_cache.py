"""The local networks' training cubes, labelled once into a memory-mapped file. It may be deleted any time."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common.runtime.files import atomic_write, remove_leftovers, require_space
from common.runtime.locks import exclusively
from common.seeding import key
from data.gifs.shapes import Shape
from data.made_up.scans import random_view
from data.parallel import in_parallel
from models.gifs.samples import CUBE_WIDTHS, SCAN_CUBE_WIDTHS, labelled_cubes, labelled_scan_cubes

VERSION = 1  # part of the name: raise it when the same shapes would give other cubes
CUBES_A_VIEW = 250  # a view is one cloud of a shape, with its own density and noise


def cached_cubes(
    shapes: Sequence[Shape],
    checksum: str,
    count: int,
    folder: Path,
    procs: int | None,
    scans: bool = False,
    hard: bool = False,
) -> np.ndarray:
    """(shapes, count, *) float16; with `scans`, for the scan network. One process builds it while the others wait."""
    kind = "scan-cubes" if scans else "cubes"
    kind = f"hard-{kind}" if scans and hard else kind
    path = folder / f"{kind}-{key(VERSION, checksum, count, *(shape.name for shape in shapes)):016x}.f16"
    size = len(shapes), count, sum(SCAN_CUBE_WIDTHS if scans else CUBE_WIDTHS)

    def complete() -> bool:
        return path.exists() and path.stat().st_size == 2 * math.prod(size)

    def cubes_of(shape: Shape) -> bytes:
        mesh, _ = shape.mesh()
        rng = np.random.default_rng(key("cubes", shape.name))
        views = [min(CUBES_A_VIEW, count - start) for start in range(0, count, CUBES_A_VIEW)]
        if scans:
            return b"".join(
                labelled_scan_cubes(*random_view(mesh, rng, hard), cubes, rng, hard).tobytes() for cubes in views
            )
        return b"".join(labelled_cubes(mesh, cubes, rng).tobytes() for cubes in views)

    if not complete():
        with exclusively(path.with_suffix(".lock")):
            if not complete():
                remove_leftovers(folder, path.name)
                require_space(folder, 2 * math.prod(size), "the labelled cubes")
                with atomic_write(path) as file:
                    file.writelines(in_parallel(cubes_of, shapes, "labelling cubes", procs))
    return np.memmap(path, np.float16, "r", shape=size)
