"""Triangle meshes as arrays, and the unit frame that shapes are compared in."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np


class Mesh(NamedTuple):
    """Vertices, and three indices into them for each triangle."""

    vertices: np.ndarray  # (V, 3) float64
    triangles: np.ndarray  # (T, 3) int64

    def area_vectors(self) -> np.ndarray:
        """(T, 3): along each triangle's normal, and as long as its area."""
        a, b, c = (self.vertices[corner] for corner in self.triangles.T)
        return np.cross(b - a, c - a) / 2

    def areas(self) -> np.ndarray:
        """(T,): the area of each triangle."""
        return np.linalg.norm(self.area_vectors(), axis=1)

    def vertex_normals(self) -> np.ndarray:
        """(V, 3): the mean of the normals of the triangles round each vertex, by area."""
        vectors = self.area_vectors()
        sums = np.zeros_like(self.vertices)
        for corner in self.triangles.T:
            sums += np.stack([np.bincount(corner, axis, len(sums)) for axis in vectors.T], axis=1)
        sums[~sums.any(1)] = (0, 0, 1)  # two triangles back to back
        return unit(sums)

    def sample(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Points spread evenly by area, and the unit normal at each: two (count, 3)."""
        vectors = self.area_vectors()
        areas = np.linalg.norm(vectors, axis=1)
        chosen = rng.choice(len(areas), count, p=areas / areas.sum())
        weights = rng.dirichlet(np.ones(3), count)
        points = np.einsum("nc,ncx->nx", weights, self.vertices[self.triangles[chosen]])
        return points, vectors[chosen] / areas[chosen, None]

    def keeping(self, triangles: np.ndarray) -> "Mesh":
        """Only the triangles that this mask or index picks, and only their vertices."""
        used, renumbered = np.unique(self.triangles[triangles], return_inverse=True)
        return Mesh(self.vertices[used], renumbered.reshape(-1, 3))


EMPTY = Mesh(np.zeros((0, 3)), np.zeros((0, 3), np.int64))


def joined(meshes: list[Mesh]) -> Mesh:
    """Several meshes as one."""
    starts = np.cumsum([0, *(len(mesh.vertices) for mesh in meshes[:-1])])
    triangles = [mesh.triangles + start for mesh, start in zip(meshes, starts, strict=True)]
    return Mesh(np.concatenate([mesh.vertices for mesh in meshes]), np.concatenate(triangles))


def unit(vectors: np.ndarray) -> np.ndarray:
    """The vectors (..., 3) at length 1. A zero vector stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300)


@dataclass(frozen=True)
class Frame:
    """From a file's coordinates to the unit frame, where the bounding box is centred and its longest side is 1."""

    centre: tuple[float, ...] = (0.0, 0.0, 0.0)
    scale: float = 1.0

    @classmethod
    def around(cls, points: np.ndarray) -> Self:
        """The frame that fits these points (N, 3)."""
        low = points.min(0)
        high = points.max(0)
        return cls(tuple(((low + high) / 2).tolist()), float((high - low).max()))

    def to_unit(self, points: np.ndarray) -> np.ndarray:
        """From the file's coordinates to the unit frame."""
        return (points - self.centre) / self.scale

    def to_file(self, points: np.ndarray) -> np.ndarray:
        """From the unit frame back to the file's coordinates."""
        return points * self.scale + self.centre


def normalised(mesh: Mesh) -> tuple[Mesh, Frame]:
    """In the unit frame, without triangles of no area or unused vertices."""
    mesh = mesh.keeping(mesh.areas() > 0)
    frame = Frame.around(mesh.vertices)
    return Mesh(frame.to_unit(mesh.vertices), mesh.triangles), frame
