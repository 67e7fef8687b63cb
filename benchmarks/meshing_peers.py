"""Open3D's screened Poisson and ball pivoting, each at the best of many settings, and the score for a real scan."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree

from common.errors import require
from models.gifs.clouds import thinned
from models.gifs.exact import Exact
from models.surface import Mesh


class Tuned(NamedTuple):
    """A peer's best mesh, and the settings that gave it."""

    mesh: Mesh
    settings: dict[str, Any]


def with_normals(points: np.ndarray, neighbours: int, sensor: np.ndarray | None) -> Any:
    """An Open3D cloud. Its normals face the `sensor`, or without one are made to agree with each other."""
    o3d = require("open3d", "open3d-cpu")
    cloud = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points))
    cloud.estimate_normals(o3d.geometry.KDTreeSearchParamKNN(neighbours))
    if sensor is None:
        cloud.orient_normals_consistent_tangent_plane(min(neighbours, 20))
    else:
        cloud.orient_normals_towards_camera_location(sensor)
    return cloud


def poisson(cloud: Any, depth: int, scale: float = 1.1) -> Mesh:
    """Untrimmed, so it closes every opening. Its 2^depth cells span `scale` times the cloud's longest side."""
    create = require("open3d", "open3d-cpu").geometry.TriangleMesh.create_from_point_cloud_poisson
    return _mesh(create(cloud, depth, scale=scale, n_threads=torch.get_num_threads())[0])


def _mesh(theirs: Any) -> Mesh:
    return Mesh(np.array(theirs.vertices), np.array(theirs.triangles, np.int64))


def trimmed(mesh: Mesh, points: np.ndarray, reaches: Sequence[float]) -> list[Mesh]:
    """For each reach, the triangles whose corners are all that near to a point."""
    tree = KDTree(points, balanced_tree=False)
    gaps = tree.query(mesh.vertices, distance_upper_bound=max(reaches), workers=torch.get_num_threads())[0]
    return [mesh.keeping(gaps[mesh.triangles].max(1) <= reach) for reach in reaches]


def best_poisson(
    points: np.ndarray,
    sensor: np.ndarray | None,
    score: Callable[[Mesh], float],
    neighbours: Sequence[int],
    depths: Sequence[int],
    reaches: Sequence[float],
) -> Tuned:
    """The highest `score` over all these settings. It is the very score that is reported, which favours the peer."""
    best = (-np.inf, Tuned(Mesh(points[:0], np.zeros((0, 3), np.int64)), {}))
    for count in neighbours:
        cloud = with_normals(points, count, sensor)
        for depth in depths:
            for reach, mesh in zip(reaches, trimmed(poisson(cloud, depth), points, reaches), strict=True):
                if len(mesh.triangles):
                    tuned = Tuned(mesh, {"neighbours": count, "depth": depth, "reach": reach})
                    best = max(best, (score(mesh), tuned), key=lambda scored: scored[0])
    return best[1]


def best_ball_pivoting(
    points: np.ndarray, sensor: np.ndarray | None, score: Callable[[Mesh], float], radii: Sequence[Sequence[float]]
) -> Tuned:
    """The highest `score` over these lists of radii.

    Points closer than half the smallest radius are merged first. In a scan's densest parts it would not end otherwise.
    """
    o3d = require("open3d", "open3d-cpu")
    create = o3d.geometry.TriangleMesh.create_from_point_cloud_ball_pivoting
    cloud = with_normals(thinned(points, np.min([min(balls) for balls in radii]) / 2), 20, sensor)
    tried = [Tuned(_mesh(create(cloud, o3d.utility.DoubleVector(balls))), {"radii": tuple(balls)}) for balls in radii]
    return max(tried, key=lambda tuned: score(tuned.mesh))


class HeldOut:
    """Scores meshes of a real scan, which has no true surface. A tenth of its points are kept from the mesher."""

    def __init__(self, points: np.ndarray) -> None:
        self.is_given = np.random.default_rng(0).random(len(points)) >= 0.1
        self.given = points[self.is_given]
        self.held_out = points[~self.is_given]
        self.all_points = KDTree(points, balanced_tree=False)

    def scores(self, mesh: Mesh, distance: float) -> dict[str, float]:
        """In percent: the held-out points near the mesh, the mesh's area near any point, and the F-score of the two."""
        complete = np.mean(Exact(mesh).distances(self.held_out) <= distance)
        samples = mesh.sample(100_000, np.random.default_rng(1))[0]
        supported = np.mean(np.isfinite(self.all_points.query(samples, distance_upper_bound=distance)[0]))
        f_score = 2 * complete * supported / (complete + supported)
        return {"complete": 100 * float(complete), "supported": 100 * float(supported), "f": 100 * float(f_score)}

    def blocked(self, mesh: Mesh, sensor: np.ndarray, margin: float) -> float:
        """In percent: the held-out points' rays that the mesh stops at least `margin` too early."""
        ranges = np.linalg.norm(self.held_out - sensor, axis=1)
        rays = (self.held_out - sensor) / ranges[:, None]
        triangles, lengths = Exact(mesh).first_hits(np.tile(sensor, (len(rays), 1)), rays)
        return 100 * float(np.mean((triangles >= 0) & (lengths < ranges - margin)))
