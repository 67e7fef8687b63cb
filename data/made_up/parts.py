"""Made-up machined parts: closed solids of blocks, plates and cylinders, with pockets, slots and drilled holes."""

import numpy as np
from scipy.spatial.transform import Rotation

from common.errors import require
from common.seeding import key
from models.gifs.samples import log_uniform
from models.surface import Mesh, normalised

Rng = np.random.Generator
CELL = 0.0125  # of the grid that a part is meshed on, where its longest side is about 1


def procedural_part(name: str) -> Mesh:
    """The same mesh for the same name, in the unit frame."""
    rng = np.random.default_rng(key("part", name))
    half_sides = np.array([0.5, log_uniform(rng, 0.1, 0.5), log_uniform(rng, 0.015, 0.35)])
    reach = np.minimum(half_sides + 0.15, 0.55)
    axes = np.ix_(*(np.arange(-side, side, CELL, dtype=np.float32) for side in reach))

    distance = _solid(axes, np.zeros(3), half_sides, rng)  # below 0 inside
    for _ in range(rng.integers(1, 9)):
        centre = rng.uniform(-0.9, 0.9, 3) * half_sides
        sides = np.array([log_uniform(rng, 0.015, 0.3) for _ in range(3)])
        if rng.random() < 0.45:
            distance = np.minimum(distance, _solid(axes, centre, sides, rng))
        else:  # a cut from outside, so that it leaves no sealed hollow
            axis = int(rng.integers(3))
            sides = np.minimum(sides, 0.7 * half_sides.clip(min=0.05))
            centre[axis] += rng.choice([-1, 1]) * rng.choice([1, 1, 0])  # a pocket, or right through
            sides[axis] = 1
            cut = np.maximum(distance, -_solid(axes, centre, sides, rng, axis))
            distance = cut if (cut < 0).sum() > 0.3 * (distance < 0).sum() else distance

    marching_cubes = require("skimage.measure", "scikit-image").marching_cubes
    vertices, triangles, _, _ = marching_cubes(np.pad(distance, 1, constant_values=CELL), 0)
    turn = Rotation.from_quat(rng.standard_normal(4)) if rng.random() < 0.6 else Rotation.identity()
    return normalised(Mesh(turn.apply(vertices), triangles.astype(np.int64)))[0]


def _solid(
    axes: tuple[np.ndarray, ...], centre: np.ndarray, half_sides: np.ndarray, rng: Rng, axis: int | None = None
) -> np.ndarray:
    """About the signed distance to a block with rounded edges along one `axis`. Fully rounded, it is a cylinder."""
    axis = int(rng.integers(3)) if axis is None else axis
    beyond = [np.abs(axes[index] - float(centre[index])) - float(half_sides[index]) for index in range(3)]
    lengthwise = beyond.pop(axis)
    radius = float(np.delete(half_sides, axis).min() * rng.choice([0, 0, rng.random(), 1]))
    u, v = (side + radius for side in beyond)
    across = np.hypot(u.clip(min=0), v.clip(min=0)) + np.maximum(u, v).clip(max=0) - radius
    return np.maximum(across, lengthwise)
