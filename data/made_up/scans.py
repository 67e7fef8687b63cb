"""Made-up scans of a mesh in the unit frame, with the faults of real ones. The scan network learns from them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from models.gifs.exact import Exact
from models.gifs.samples import log_uniform
from models.surface import Mesh, unit

Rng = np.random.Generator
MOST_RAYS = 120_000
LEAST_POINTS = 400


class View(NamedTuple):
    """One cloud of a shape."""

    points: np.ndarray  # (N, 3)
    seen: Mesh  # the part of the shape that they show, which is all that a network can be asked for
    cube: float  # a side that suits the points' spacing


def random_view(mesh: Mesh, rng: Rng, hard: bool = False) -> View:
    """A scanner's cloud or an even one; or with `hard`, one of any of the kinds below."""
    kinds: dict[Callable[[Mesh, Rng], View | None], float]
    kinds = {scanned_view: 0.25, even_view: 0.27, merged_view: 0.28, sparse_view: 0.1, uneven_view: 0.1}
    noisy_share, stray_share = 0.35, 0.25
    if not hard:
        kinds = {scanned_view: 0.5, even_view: 0.5}
        noisy_share, stray_share = 0.5, 0.3
    kind = list(kinds)[rng.choice(len(kinds), p=list(kinds.values()))]
    view = None if kind is even_view else kind(mesh, rng)
    points, seen, cube = view or even_view(mesh, rng, noisy_share)
    if rng.random() < stray_share:  # stray points that are too near the surface for a filter to tell
        near = points[rng.random(len(points)) < log_uniform(rng, 0.002, 0.03)]
        points = np.concatenate([points, near + rng.normal(0, 3 * cube, near.shape)])
    return View(points, seen, cube)


def even_view(mesh: Mesh, rng: Rng, noisy_share: float = 0.0) -> View:
    """Random points all over the shape, as samples of meshes are. That share of these views has Gaussian noise."""
    area = mesh.areas().sum()
    spacing = np.clip(log_uniform(rng, 0.006, 0.026), math.sqrt(area / 60_000), math.sqrt(area / 500))
    points = mesh.sample(round(area / spacing**2), rng)[0]
    noise = rng.uniform(0, 0.9) * min(spacing, 0.012) if rng.random() < noisy_share else 0
    cube = np.clip(log_uniform(rng, 0.006, 0.014), 0.45 * spacing, 2 * spacing)
    return View(points + noise * rng.standard_normal(points.shape), mesh, cube)


def sparse_view(mesh: Mesh, rng: Rng) -> View:
    """A few hundred or thousand points, so that a neighbourhood holds much of the shape."""
    count = round(log_uniform(rng, 300, 3000))
    spacing = math.sqrt(mesh.areas().sum() / count)
    noise = rng.uniform(0, 0.3) * spacing if rng.random() < 0.3 else 0
    points = mesh.sample(count, rng)[0] + noise * rng.standard_normal((count, 3))
    return View(points, mesh, spacing * log_uniform(rng, 0.3, 0.7))


def uneven_view(mesh: Mesh, rng: Rng) -> View:
    """Dense at edges and where the shape bends, and thin on flat faces, as a mesh's own vertices are."""
    points, normals = mesh.sample(30_000, rng)
    nearest = KDTree(points).query(points, 6)[1]
    bending = np.sqrt(1 - np.abs(np.einsum("nx,nkx->nk", normals, normals[nearest])).min(1).clip(max=1))
    weights = np.minimum(bending / 0.3, 1) + log_uniform(rng, 0.01, 0.2)
    count = round(log_uniform(rng, 1000, 8000))
    kept = rng.choice(len(points), count, replace=False, p=weights / weights.sum())
    return View(points[kept], mesh, log_uniform(rng, 0.008, 0.02))


def merged_view(mesh: Mesh, rng: Rng) -> View | None:
    """Range images from all round, with noise of up to 3% of the shape's size. None if they see too little."""
    exact = Exact(mesh)
    noise = rng.uniform(0.004, 0.032)  # across the surface; along a ray it is half as much again
    scanners = rng.uniform(1.5, 4) * unit(rng.standard_normal((rng.integers(5, 25), 3)))
    count = round(log_uniform(rng, 4000, 30_000))

    # Rays go to random places on the shape, as often as a scanner's even rays would.
    targets, normals = mesh.sample(4 * count, rng)
    starts = scanners[rng.integers(len(scanners), size=len(targets))]
    rays = unit(targets - starts)
    _, ranges = exact.first_hits(starts, rays)
    is_seen = np.abs(ranges - np.linalg.norm(targets - starts, axis=1)) < 1e-3
    kept = np.flatnonzero(is_seen & (rng.random(len(rays)) < np.abs((rays * normals).sum(1))))[:count]
    if len(kept) < LEAST_POINTS:
        return None
    errors = rng.standard_normal((len(kept), 3))
    errors = errors if rng.random() < 0.3 else 1.5 * errors[:, :1] * rays[kept]

    centres = mesh.vertices[mesh.triangles].mean(1)
    seen = np.zeros(len(centres), bool)
    for scanner in scanners:
        hidden = np.flatnonzero(~seen)
        seen[hidden] = (
            exact.first_hits(np.tile(scanner, (len(hidden), 1)), unit(centres[hidden] - scanner))[0] == hidden
        )
    cube = max(noise, 0.009) * log_uniform(rng, 0.7, 1.4)
    return View(targets[kept] + noise * errors, mesh.keeping(seen), cube) if seen.any() else None


def scanned_view(mesh: Mesh, rng: Rng) -> View | None:
    """What one to three scanners see, from close by or far off. None if they see too little."""
    exact = Exact(mesh)
    spacing = log_uniform(rng, 0.004, 0.014)  # at the scanners' usual range
    noise = spacing * log_uniform(rng, 0.03, 1.0)
    lines = log_uniform(rng, 1, 12) if rng.random() < 0.5 else 1  # the gap between scan lines, over that along them
    is_stepped = rng.random() < 0.25  # a depth camera measures in steps

    centres = mesh.vertices[mesh.triangles].mean(1)
    seen = np.zeros(len(centres), bool)
    clouds = []
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        distance = log_uniform(rng, 0.2, 2.5)
        scanner = distance * unit(rng.standard_normal(3))
        usual_range = float(np.median(np.linalg.norm(centres - scanner, axis=1)))
        rays = _rays(scanner, spacing / usual_range, lines, rng)
        triangles, ranges = exact.first_hits(np.tile(scanner, (len(rays), 1)), rays)
        returns = (triangles >= 0) & (rng.random(len(rays)) < rng.choice([1, 1, 0.9, 0.6]))
        ranges = ranges[returns]

        sigmas = noise * np.minimum(ranges / usual_range, 1.5) ** rng.integers(3)  # constant, or growing with range
        if is_stepped:
            ranges = _stepped(ranges + 0.3 * sigmas * rng.standard_normal(len(ranges)), 3 * noise, usual_range)
        else:
            ranges = ranges + sigmas * rng.standard_normal(len(ranges))
        clouds.append(scanner + ranges[:, None] * rays[returns])

        seen[triangles[returns]] = True
        in_sight = exact.first_hits(np.tile(scanner, (len(centres), 1)), unit(centres - scanner))[0]
        seen |= in_sight == np.arange(len(centres))

    points = np.concatenate(clouds)
    if len(points) < LEAST_POINTS:
        return None
    return View(points, mesh.keeping(seen), spacing * log_uniform(rng, 0.7, 2.8))


def _rays(scanner: np.ndarray, step: float, lines: float, rng: Rng) -> np.ndarray:
    """(N, 3) directions on a grid of angles, about `step` radians apart, that covers the unit box."""
    distance = np.linalg.norm(scanner)
    half_angle = min(math.asin(min(0.6 / distance, 1)), step * math.sqrt(MOST_RAYS) / 2)
    along = np.arange(-half_angle, half_angle, step / math.sqrt(lines))
    across = np.arange(-half_angle, half_angle, step * math.sqrt(lines))
    azimuths, elevations = (angles.ravel() for angles in np.meshgrid(across, along))
    jitter = rng.choice([0.02, 0.2]) * step / math.sqrt(lines)
    azimuths = azimuths + jitter * rng.standard_normal(len(azimuths))
    elevations = elevations + jitter * rng.standard_normal(len(elevations))

    rays = np.stack([np.cos(elevations) * np.cos(azimuths), np.cos(elevations) * np.sin(azimuths), np.sin(elevations)])
    roll = Rotation.from_euler("x", rng.uniform(0, 2 * math.pi))
    towards_centre = Rotation.align_vectors(-scanner, [1, 0, 0])[0]
    return rays.T @ (towards_centre * roll).as_matrix().T


def _stepped(ranges: np.ndarray, step: float, usual_range: float) -> np.ndarray:
    """Rounded in 1 / range, so that the steps are `step` long at the usual range, and grow with its square."""
    quantum = step / usual_range**2
    return 1 / (np.maximum(np.round(1 / (np.maximum(ranges, 1e-3) * quantum)), 1) * quantum)
