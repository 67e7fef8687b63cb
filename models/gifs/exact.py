"""The true answers to what the networks are asked. They hold for open and non-manifold meshes too."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from common.errors import require
from models.gifs.extraction import Flags
from models.surface import Mesh, unit


class Exact:
    """libigl measures distances. Embree casts rays, several times faster than libigl, which stands in without it."""

    def __init__(self, mesh: Mesh) -> None:
        self.vertices = np.ascontiguousarray(mesh.vertices, np.float64)
        self.triangles = np.ascontiguousarray(mesh.triangles, np.int64)

    @cached_property
    def _tree(self) -> Any:
        tree = require("igl", "libigl").AABB()
        tree.init(self.vertices, self.triangles)
        return tree

    @cached_property
    def _scene(self) -> Any:
        with suppress(ImportError):  # it has no wheel for Linux on ARM
            from embreex import mesh_construction, rtcore_scene

            scene = rtcore_scene.EmbreeScene(robust=True)  # or rays slip through edges and vertices
            mesh_construction.TriangleMesh(scene, self.vertices.astype(np.float32), self.triangles.astype(np.int32))
            return scene
        return None

    def distances(self, points: np.ndarray) -> np.ndarray:
        """(N,): from each point (N, 3) to the nearest place on the mesh."""
        squares = self._tree.squared_distance(self.vertices, self.triangles, np.ascontiguousarray(points, np.float64))
        return np.sqrt(squares[0]).ravel()

    def closest(self, points: np.ndarray) -> np.ndarray:
        """(N, 3): the nearest place on the mesh to each point."""
        return self._tree.squared_distance(self.vertices, self.triangles, np.ascontiguousarray(points, np.float64))[2]

    def first_hits(self, starts: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The triangle that each ray meets first, or -1, and how far away. libigl needs directions of length 1."""
        if self._scene is not None:
            hits = self._scene.run(starts.astype(np.float32), directions.astype(np.float32), output=1)
            return hits["primID"], hits["tfar"]
        rays = (np.ascontiguousarray(part, np.float64) for part in (starts, directions))
        triangles, lengths, _ = self._tree.intersect_ray_first(self.vertices, self.triangles, *rays)
        return triangles.ravel(), lengths.ravel()

    def crosses(self, p: np.ndarray, q: np.ndarray) -> np.ndarray:
        """Whether each segment touches any triangle. Not a parity: two layers count as much as one."""
        triangles, lengths = self.first_hits(p, unit(q - p))
        return (triangles >= 0) & (lengths <= np.linalg.norm(q - p, axis=1))

    def field(self, points: np.ndarray) -> tuple[np.ndarray, Flags]:
        """What a perfect network would tell the extractor."""
        return self.distances(points), lambda first, second: self.crosses(points[first], points[second])
