"""Extraction as the paper describes it, one cube at a time. It gives the same mesh, and is the tests' oracle too."""

import numpy as np

from models.gifs.cubes import CORNERS, EDGES, PAIRS, SEPARATES, TRIANGLES
from models.gifs.extraction import CLAMP, Field
from models.gifs.lattice import SHIFT, SIDE
from models.surface import Mesh

BATCH = 1024  # cubes in one call of the field: a network is never asked about a single cube


def plain_extract(field: Field, resolution: int, levels: int = 3, reach: float = 2.0) -> Mesh:
    """With the paper's pruning threshold of two sides. Each cube asks about both ends of each of its 28 pairs."""
    step = SIDE / resolution

    def position(index: np.ndarray) -> np.ndarray:
        return index * step - SIDE / 2 + SHIFT

    cubes = np.argwhere(np.ones([resolution >> levels] * 3)) << levels
    for size in (2**level for level in range(levels, 0, -1)):
        limit = reach * size * step
        near = field(position(cubes + size / 2))[0] < (limit if limit < CLAMP else np.inf)
        cubes = (cubes[near, None] + CORNERS * size // 2).reshape(-1, 3)

    vertices: list[np.ndarray] = []
    numbers: dict[tuple[int, ...], int] = {}
    triangles = []
    for batch in np.split(cubes, range(BATCH, len(cubes), BATCH)):
        corners = position(batch[:, None] + CORNERS)
        distances = field(corners.reshape(-1, 3))[0].reshape(-1, 8)
        near = distances.min(1) < min(step, 0.99 * CLAMP)
        if not near.any():
            continue
        ends = corners[near][:, PAIRS].reshape(-1, 3)
        flags = field(ends)[1](np.arange(0, len(ends), 2), np.arange(1, len(ends), 2)).reshape(-1, 28)
        for cube, u, b in zip(batch[near], distances[near] + 1e-4 * step, flags, strict=True):
            case = np.where(SEPARATES, 1 - b, b).sum(1).argmin()
            for triangle in TRIANGLES[case]:
                for i, j in (EDGES[edge] for edge in triangle if edge >= 0):
                    p = cube + CORNERS[i]
                    q = cube + CORNERS[j]
                    name = (*p, *q)
                    if name not in numbers:
                        numbers[name] = len(vertices)
                        vertices.append(position(p + (q - p) * u[i] / (u[i] + u[j])))
                    triangles.append(numbers[name])
    return Mesh(np.array(vertices), np.array(triangles).reshape(-1, 3))
