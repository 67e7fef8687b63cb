"""Made-up shapes: scenes of sheets, boxes, balls, cylinders and tori, some warped, cut open, layered or thin."""

import math

import numpy as np
from scipy.spatial.transform import Rotation

from common.seeding import key
from models.gifs.samples import log_uniform
from models.surface import Mesh, joined, normalised, unit

Rng = np.random.Generator
KINDS = {"sheet": 0.2, "box": 0.25, "ball": 0.3, "cylinder": 0.15, "torus": 0.1}


def procedural_shape(name: str) -> Mesh:
    """The same mesh for the same name, in the unit frame."""
    rng = np.random.default_rng(key("shape", name))
    square = rng.random() < 0.4  # parts keep to each other's axes, as in most things that people make
    parts: list[Mesh] = []
    for index in range(rng.integers(1, 9)):
        vertices, triangles = _part(log_uniform(rng, 0.06, 0.4) if index else 0.5, rng)
        vertices = np.roll(vertices, rng.integers(3), axis=1) if square else vertices @ _rotation(rng)
        if parts:
            vertices += parts[rng.integers(index)].sample(1, rng)[0] + rng.normal(0, 0.03, 3)
        parts.append(Mesh(vertices, triangles))
    scene = joined(parts)
    return normalised(Mesh(scene.vertices @ _rotation(rng), scene.triangles))[0]


def _rotation(rng: Rng) -> np.ndarray:
    return Rotation.from_quat(rng.standard_normal(4)).as_matrix()


def _part(size: float, rng: Rng) -> Mesh:
    kind = rng.choice(list(KINDS), p=list(KINDS.values()))
    axes = size * np.array([1, log_uniform(rng, 0.3, 1), log_uniform(rng, 0.3, 1)])
    if kind not in ("sheet", "torus"):
        axes = _perhaps_thin(axes, size, rng)
    gap = log_uniform(rng, 0.008, 0.06)
    is_layered = rng.random() < 0.25
    inner_layers = rng.choice([1, 1, 2])
    depths = gap * np.arange(1 + inner_layers if is_layered else 1)  # of its layers

    if kind == "sheet":
        u, v = _square(32, 32)
        layers = [_surface(axes[0] * u, axes[1] * v, 0 * u + depth) for depth in depths]
    elif kind == "torus":
        ratio = log_uniform(rng, 0.05, 0.5)  # of the tube's radius to the ring's
        ring = size / (1 + ratio)
        layers = [_torus(ring, ring * ratio + depth) for depth in depths]
    else:
        solid = _solid(kind, rng)
        layers = [Mesh(solid.vertices * np.maximum(axes - depth, 0.2 * axes), solid.triangles) for depth in depths]
    vertices, triangles = joined(layers)

    if rng.random() < 0.5:  # from one wide opening to many windows
        heights = _wave(vertices[triangles].mean(1), log_uniform(rng, 3, 20) / size, rng)[:, 0]
        triangles = triangles[heights <= np.quantile(heights, rng.uniform(0.6, 0.95))]
    if rng.random() < (0.4 if kind in ("box", "cylinder") else 0.85):
        for frequency, most in ((2, 0.3), (7, 0.2)):
            vertices = vertices + rng.uniform(0, most) * _wave(vertices, frequency / size, rng)
    return Mesh(vertices, triangles)


def _perhaps_thin(axes: np.ndarray, size: float, rng: Rng) -> np.ndarray:
    """A solid's half-axes: those of a plate in 20% of cases, and of a rod in 15%."""
    choice = rng.random()
    if choice >= 0.35:
        return axes
    thickness = log_uniform(rng, 0.003, 0.03)
    if choice < 0.2:
        return np.array([axes[0], axes[1], thickness])
    return np.array([log_uniform(rng, 0.006, 0.04), log_uniform(rng, 0.006, 0.04), size])


def _solid(kind: str, rng: Rng) -> Mesh:
    if kind == "cylinder":
        return _cylinder(rng)
    if kind == "box":
        return _box(10)
    return _ball(rng.choice([2, 2, 4]))


def _wave(points: np.ndarray, frequency: float, rng: Rng) -> np.ndarray:
    """A smooth random vector field whose slope is about 1."""
    angles = frequency * points @ unit(rng.standard_normal((4, 3))).T + rng.uniform(0, 2 * math.pi, 4)
    return np.sin(angles) @ rng.standard_normal((4, 3)) / frequency


def _square(rows: int, columns: int) -> tuple[np.ndarray, ...]:
    return tuple(np.meshgrid(np.linspace(-1, 1, rows + 1), np.linspace(-1, 1, columns + 1), indexing="ij"))


def _surface(*coordinates: np.ndarray) -> Mesh:
    """From x, y and z on a grid."""
    numbers = np.arange(coordinates[0].size).reshape(coordinates[0].shape)
    a = numbers[:-1, :-1]  # a, b, c and d go round each cell
    b = numbers[1:, :-1]
    c = numbers[1:, 1:]
    d = numbers[:-1, 1:]
    return Mesh(np.stack(coordinates, axis=-1).reshape(-1, 3), np.stack([a, b, c, a, c, d], axis=-1).reshape(-1, 3))


def _box(cells: int) -> Mesh:
    u, v = _square(cells, cells)
    return joined([_surface(*np.roll([u, v, 0 * u + side], axis, axis=0)) for axis in range(3) for side in (-1, 1)])


def _ball(norm: int) -> Mesh:
    vertices, triangles = _box(14)
    return Mesh(vertices / np.linalg.norm(vertices, norm, axis=1, keepdims=True), triangles)


def _cylinder(rng: Rng) -> Mesh:
    def turned(radius: np.ndarray, angle: np.ndarray, height: np.ndarray) -> Mesh:
        return _surface(radius * np.cos(math.pi * angle), radius * np.sin(math.pi * angle), height)

    top = rng.random() if rng.random() < 0.5 else 1  # its radius there: below 1, a cone
    angle, height = _square(32, 20)
    wall = turned(1 + (top - 1) * (height + 1) / 2, angle, height)
    angle, out = _square(32, 6)
    caps = [turned(radius * (out + 1) / 2, angle, 0 * out + z) for radius, z in ((1, -1), (top, 1))]
    return wall if rng.random() < 0.4 else joined([wall, *caps])


def _torus(ring: float, tube: float) -> Mesh:
    around, across = (math.pi * part for part in _square(48, 16))
    radius = ring + tube * np.cos(across)
    return _surface(radius * np.cos(around), radius * np.sin(around), tube * np.sin(across))
