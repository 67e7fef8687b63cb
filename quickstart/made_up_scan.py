"""A noisy scan to mesh, so that the quickstart needs no download."""

from pathlib import Path

import numpy as np

from common.runtime.files import atomic_write
from data.made_up import town_things as things
from data.made_up.solids import Solids
from data.made_up.towns import CARS, COATS, LEAVES, ROOFS, WALLS
from models.surface import Mesh

POINTS = 40_000
NOISE = 0.004  # metres


def write_scan(path: Path) -> None:
    """Points on a cyclist from the made-up towns, as lines of x y z red green blue."""
    rng = np.random.default_rng(0)
    solids = Solids()
    solids.stand_at(0, 0, heading=np.pi / 2)
    things.rider(solids, things.Palette(*np.array([WALLS[0], ROOFS[0], LEAVES[0], CARS[0], COATS[1]])), rng)
    triangles = solids.triangles()

    vertices = triangles.corners.reshape(-1, 3)
    areas = Mesh(vertices, np.arange(len(vertices)).reshape(-1, 3)).areas()
    chosen = rng.choice(len(areas), POINTS, p=areas / areas.sum())
    points = np.einsum("nc,ncx->nx", rng.dirichlet(np.ones(3), POINTS), triangles.corners[chosen])
    rows = np.column_stack([points + rng.normal(0, NOISE, points.shape), 255 * triangles.colours[chosen]])
    with atomic_write(path) as file:
        np.savetxt(file, rows, fmt="%.4f %.4f %.4f %d %d %d", header="x y z red green blue", comments="")
