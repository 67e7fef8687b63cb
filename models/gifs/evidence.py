"""What a file may know beyond its points: their normals, and where the scanner stood."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree

from models.gifs.topology import pieces
from models.surface import Mesh, unit

LEAST_AGREEING = 0.9  # of neighbouring normals. Tools that estimate normals often leave their signs to chance.
MEASURED = 0.4  # cubes. A triangle with a point so near to its centre always stays.
PASSED = 1.5  # cubes by which the nearest ray must end behind a triangle's plane
MOST_CONTRADICTED = 0.1  # of the surface at the points themselves


class Normals(NamedTuple):
    """Places on the surface, and the direction of the outside at each."""

    points: np.ndarray
    directions: np.ndarray

    def at(self, places: np.ndarray) -> np.ndarray:
        """The nearest one's direction: (N, 3)."""
        tree = KDTree(self.points, balanced_tree=False)
        return self.directions[tree.query(places, workers=torch.get_num_threads())[1]]


def usable_normals(points: np.ndarray, directions: np.ndarray | None) -> Normals | None:
    """A file's normals, if most points have one and neighbours agree on the outside."""
    if directions is None:
        return None
    is_known = np.isfinite(directions).all(1) & directions.any(1)
    if is_known.mean() < 0.5:
        return None
    normals = Normals(points[is_known], unit(directions[is_known]))
    probes = np.arange(0, len(normals.points), max(len(normals.points) // 2000, 1))
    neighbours = KDTree(normals.points, balanced_tree=False).query(normals.points[probes], 2)[1][:, 1]
    cosines = (normals.directions[probes] * normals.directions[neighbours]).sum(1)
    return normals if np.mean(cosines > -0.5) >= LEAST_AGREEING else None


def facing_like(mesh: Mesh, normals: Normals) -> Mesh:
    """An oriented mesh, with each piece turned to agree with the cloud's normals."""
    if not len(mesh.triangles):
        return mesh
    piece = pieces(mesh)
    agreement = (mesh.area_vectors() * normals.at(mesh.vertices[mesh.triangles[:, 0]])).sum(1)
    turn = np.bincount(piece, agreement)[piece] < 0
    return Mesh(mesh.vertices, np.where(turn[:, None], mesh.triangles[:, ::-1], mesh.triangles))


def seen_through(mesh: Mesh, points: np.ndarray, sensors: np.ndarray, seen_from: np.ndarray, cube: float) -> np.ndarray:
    """(T,): the triangles with no point on them, which the scanner's rays passed through to reach something behind.

    `seen_from` (N,) is each point's index into the `sensors`, or -1.
    """
    workers = torch.get_num_threads()
    centres = mesh.vertices[mesh.triangles].mean(1)
    normals = unit(mesh.area_vectors())
    gaps = KDTree(points, balanced_tree=False).query(centres, distance_upper_bound=cube, workers=workers)[0]
    is_near_a_point = np.isfinite(gaps)

    is_passed = np.zeros(len(centres), bool)
    for index, sensor in enumerate(sensors):
        ends = points[seen_from == index]
        if len(ends) < 10:
            continue
        rays = KDTree(unit(ends - sensor), balanced_tree=False)
        to_centres = centres - sensor
        directions = unit(to_centres)
        angles, nearest = rays.query(directions, workers=workers)
        away = normals * np.sign((to_centres * normals).sum(1, keepdims=True))
        behind = ((ends[nearest] - centres) * away).sum(1)
        is_on_a_ray = angles * np.linalg.norm(to_centres, axis=1) < cube
        passes = is_on_a_ray & (behind > PASSED * cube)

        # A cloud that was merged from several places may name just one, from which its own points hide each other.
        if (passes & is_near_a_point).sum() <= MOST_CONTRADICTED * is_near_a_point.sum():
            is_passed |= passes
    return is_passed & (gaps > MEASURED * cube)
