"""Labelled training samples of a mesh in the unit frame: the paper's pairs, and the nearest-point network's cubes."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from models.gifs import surroundings
from models.gifs.clouds import MERGED_CELL, merged, noise
from models.gifs.cubes import CORNERS, PAIRS
from models.gifs.exact import Exact
from models.gifs.neighbourhoods import WIDTHS, Neighbourhoods
from models.gifs.surroundings import Surrounding, Surroundings
from models.surface import Mesh

TRAINING_CELL = 1.1  # times the noise. A trained network does better still in the smaller cells of `suited_cell`.
CUBE_WIDTHS = (8 * sum(WIDTHS), 8 * 3, 8, len(PAIRS))  # neighbourhoods, corners, distances, labels
SCAN_CUBE_WIDTHS = (8 * sum(surroundings.WIDTHS), *CUBE_WIDTHS[1:])


class Pairs(NamedTuple):
    """Pairs of points, with each point's distance to the surface."""

    points: np.ndarray  # (N, 2, 3)
    distances: np.ndarray  # (N, 2)
    labels: np.ndarray  # (N, 1): 1 if the surface lies between the two


def labelled_pairs(mesh: Mesh, count: int, rng: np.random.Generator) -> Pairs:
    """Near the surface, in its box and in all space. Each group is drawn in excess, and cut to half of each label."""
    exact = Exact(mesh)
    low = mesh.vertices.min(0) - 0.075
    high = mesh.vertices.max(0) + 0.075

    def around(centres: np.ndarray, sigma: float) -> np.ndarray:
        return centres[:, None] + sigma * rng.standard_normal((len(centres), 2, 3))

    def in_box(number: int) -> np.ndarray:
        return rng.uniform(low, high, (number, 3))

    def in_space(number: int) -> np.ndarray:
        return rng.uniform(-0.65, 0.65, (number, 3))

    def balanced(candidates: np.ndarray, wanted: int) -> tuple[np.ndarray, np.ndarray]:
        labels = exact.crosses(candidates[:, 0], candidates[:, 1])
        kinds = [rows for rows in (np.flatnonzero(labels), np.flatnonzero(~labels)) if len(rows)]
        shares = [len(part) for part in np.array_split(np.arange(wanted), len(kinds))]
        kept = np.concatenate([rng.choice(rows, n, n > len(rows)) for rows, n in zip(kinds, shares, strict=True)])
        return candidates[kept], labels[kept]

    # 50%, 30% and 10% near the surface, 8% in the box and 2% in all space.
    ends = [round(count * share) for share in (0, 0.5, 0.8, 0.9, 0.98, 1)]
    *near, box, space = np.diff(ends).tolist()
    groups = [
        balanced(around(mesh.sample(4 * wanted, rng)[0], sigma), wanted)
        for wanted, sigma in zip(near, (0.005, 0.01, 0.03), strict=True)
    ]
    groups.append(balanced(around(in_box(6 * box), 0.07), box))
    long = np.stack([in_box(2 * space), in_space(2 * space)], axis=1)
    groups.append(balanced(np.concatenate([around(in_space(2 * space), 0.09), long]), space))
    points, labels = map(np.concatenate, zip(*groups, strict=True))
    return Pairs(points, exact.distances(points.reshape(-1, 3)).reshape(-1, 2), labels[:, None])


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """A random number whose logarithm is uniform."""
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def labelled_cubes(mesh: Mesh, count: int, rng: np.random.Generator) -> np.ndarray:
    """Cubes as the extractor asks about them, seen through one cloud of random density and noise.

    Returns float16 rows for `unpack_cubes`. The corners are relative to the cube's centre, so float16 will do.
    """
    area = mesh.areas().sum()
    spacing = max(min(log_uniform(rng, 0.0055, 0.028), math.sqrt(area / 500)), math.sqrt(area / 1e6))
    cloud = mesh.sample(round(area / spacing**2), rng)[0]
    if rng.random() < 0.4:
        cloud += rng.uniform(0, 0.6) * spacing * rng.standard_normal(cloud.shape)

    sides = np.exp(rng.uniform(math.log(0.007), math.log(0.014), count))
    kinds = rng.choice(3, count, p=(0.7, 0.25, 0.05))
    sigmas = np.choose(kinds, [0.6 * sides, 1.5 * spacing, 0.06])
    centres = mesh.sample(count, rng)[0] + sigmas[:, None] * rng.standard_normal((count, 3))
    offsets = (CORNERS - 0.5) * sides[:, None, None]  # (count, 8, 3)
    corners = centres[:, None] + offsets

    exact = Exact(mesh)
    points = corners.reshape(-1, 3)
    labels = exact.crosses(corners[:, PAIRS[:, 0]].reshape(-1, 3), corners[:, PAIRS[:, 1]].reshape(-1, 3))
    parts = Neighbourhoods(cloud)(points).numpy(), offsets, exact.distances(points), labels
    return np.concatenate([part.reshape(count, -1) for part in parts], axis=1).astype(np.float16)


def labelled_scan_cubes(
    points: np.ndarray, seen: Mesh, cube: float, count: int, rng: np.random.Generator, by_noise: bool = True
) -> np.ndarray:
    """Like `labelled_cubes`, for the scan network: cubes of this side, near the `points` that show the mesh `seen`.

    The distances have the sign of `ScanNet`'s heights. With `by_noise`, a noisy cloud is merged in larger cells.
    """
    cloud = merged(points, max(MERGED_CELL * cube, TRAINING_CELL * noise(points) if by_noise else 0))
    around = Surroundings(np.ascontiguousarray(cloud[:, :3]), cloud[:, 3])

    # The extractor starts with the cubes that hold points, and follows the surface a few cubes further.
    on_surface = seen.sample(2 * count, rng)[0]
    on_surface = on_surface[around.tree.query(on_surface)[0] < 4 * cube][: round(0.7 * count)]
    at_points = cloud[rng.integers(len(cloud), size=count - len(on_surface)), :3]
    centres = np.concatenate([on_surface, at_points]) + 0.45 * cube * rng.standard_normal((count, 3))
    offsets = np.tile((CORNERS - 0.5) * cube, (count, 1, 1))  # (count, 8, 3)
    corners = centres[:, None] + offsets

    exact = Exact(seen)
    labels = exact.crosses(corners[:, PAIRS[:, 0]].reshape(-1, 3), corners[:, PAIRS[:, 1]].reshape(-1, 3))
    queries = corners.reshape(-1, 3)
    context = around(queries)
    to_surface = exact.closest(queries) - queries
    z_axes = Surrounding.of(context).axes[:, 0].numpy()
    heights = np.copysign(np.linalg.norm(to_surface, axis=1), (to_surface * z_axes).sum(1))
    parts = context.numpy(), offsets, heights, labels
    return np.concatenate([part.reshape(count, -1) for part in parts], axis=1).astype(np.float16)


def unpack_cubes(rows: Tensor) -> tuple[Tensor, ...]:
    """(B, G, *) to neighbourhoods (B, G, 8, *), corners (B, G, 8, 3), distances (B, G, 8) and labels (B, G, 28)."""
    widths = (rows.shape[-1] - sum(CUBE_WIDTHS[1:]), *CUBE_WIDTHS[1:])  # each network has a context of its own
    context, corners, distances, labels = rows.to(torch.float32).split(widths, dim=-1)
    return context.unflatten(-1, (8, -1)), corners.unflatten(-1, (8, 3)), distances, labels
