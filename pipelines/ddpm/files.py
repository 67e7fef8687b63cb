"""Recognising the pictures that the first release's `sample` wrote. It kept no records, and they have no marks."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image


def is_released_sample(side: int, in_run_folder: bool, path: Path) -> bool:
    """A grid of images of this `side`, or a numbered image that is in the grid beside it."""
    if not path.stem.isdecimal():
        return _cells_of_grid(path, side) is not None
    with Image.open(path) as image:
        if image.size != (side, side) or image.info:
            return False
        pixels = np.asarray(image.convert("RGB"))
    grid = path.with_name("grid.png")
    if not grid.exists():  # the command was stopped before its end
        return in_run_folder
    cells = _cells_of_grid(grid, side)
    if cells is None:
        return False
    is_in_grid = int(path.stem) < len(cells) and cells[int(path.stem)].min() < 255  # white cells fill the last row
    return not is_in_grid or np.array_equal(cells[int(path.stem)], pixels)


@lru_cache(maxsize=1)
def _cells_of_grid(path: Path, side: int) -> np.ndarray | None:
    """(N, side, side, 3), if the picture has white lines of 1 px round cells of that size."""
    with Image.open(path) as image:
        pixels = np.asarray(image.convert("RGB"))
    rows, columns = ((length - 1) / (side + 1) for length in pixels.shape[:2])
    lines = np.concatenate([pixels[:: side + 1].ravel(), pixels[:, :: side + 1].ravel()])
    if rows % 1 or columns % 1 or not rows * columns or lines.mean() < 200:  # JPEG and GIF do not keep them pure
        return None
    cells = pixels[:-1, :-1].reshape(int(rows), side + 1, int(columns), side + 1, 3)[:, 1:, :, 1:]
    return cells.swapaxes(1, 2).reshape(-1, side, side, 3)
