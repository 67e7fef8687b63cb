"""How a mesh's triangles join: counting its rims and pieces, cleaning it up, and turning its triangles one way."""

from typing import Any

import numpy as np
from scipy.sparse import coo_array, csgraph

from models.gifs.surface import Mesh, unit

LEAST_TRIANGLES = 8  # of a piece. More would erase thin rods.
MOST_HOLE_EDGES = 16
RIM_ROUNDS = 4


class Edges:
    """The three directed edges of each triangle, sorted so that those between the same two vertices are adjacent."""

    def __init__(self, mesh: Mesh) -> None:
        starts, ends = mesh.triangles.ravel(), mesh.triangles[:, [1, 2, 0]].ravel()
        names = np.minimum(starts, ends) * len(mesh.vertices) + np.maximum(starts, ends)
        order = np.argsort(names, kind="stable")
        self.starts, self.ends, self.triangles = starts[order], ends[order], order // 3
        self.first = np.flatnonzero(np.diff(names[order], prepend=-1))  # of each undirected edge
        self.uses = np.diff(self.first, append=len(order))


def _graph(count: int, starts: np.ndarray, ends: np.ndarray, weights: np.ndarray | None = None) -> Any:
    nodes = starts.astype(np.int32), ends.astype(np.int32)
    return coo_array((np.ones(len(starts)) if weights is None else weights, nodes), shape=(count, count)).tocsr()


def _components(count: int, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    return csgraph.connected_components(_graph(count, starts, ends), directed=False)[1]


def pieces(mesh: Mesh) -> np.ndarray:
    """(T,): a number for each triangle, equal within a connected piece."""
    first = mesh.triangles[:, 0]
    return _components(len(mesh.vertices), first.repeat(2), mesh.triangles[:, 1:].ravel())[first]


def welded(mesh: Mesh) -> Mesh:
    """With equal vertices made one: many files repeat a vertex for each of its triangles."""
    vertices = np.ascontiguousarray(mesh.vertices.round(9) + 0.0)
    _, first, merged = np.unique(vertices.view("V24").ravel(), return_index=True, return_inverse=True)
    a, b, c = (triangles := merged[mesh.triangles]).T
    return Mesh(mesh.vertices[first], triangles[(a != b) & (b != c) & (c != a)])


def counts(mesh: Mesh) -> dict[str, int]:
    edges = Edges(mesh)
    shared = edges.first[edges.uses == 2]
    return {
        "triangles": len(mesh.triangles),
        "pieces": len(np.unique(pieces(mesh))),
        "boundary_edges": int((edges.uses == 1).sum()),
        "non_manifold_edges": int((edges.uses > 2).sum()),
        "clashing_edges": int((edges.starts[shared] == edges.starts[shared + 1]).sum()),  # of opposite windings
    }


def cleaned(mesh: Mesh) -> Mesh:
    """Without tiny pieces, and with each small hole that has a simple rim closed by a fan about its centre."""
    piece = pieces(mesh)
    mesh = mesh.keeping(np.bincount(piece)[piece] >= LEAST_TRIANGLES)
    edges, count = Edges(mesh), len(mesh.vertices)
    starts, ends = (vertices[edges.first[edges.uses == 1]] for vertices in (edges.starts, edges.ends))
    rims = _components(count, starts, ends)[starts]
    degrees = np.bincount(np.concatenate([starts, ends]), minlength=count)
    branches = np.bincount(rims, (degrees[starts] != 2) | (degrees[ends] != 2))
    small = ((np.bincount(rims) <= MOST_HOLE_EDGES) & (branches == 0))[rims]
    starts, ends, holes = starts[small], ends[small], np.unique(rims[small], return_inverse=True)[1]
    sizes = np.bincount(holes)
    centres = np.zeros((len(sizes), 3))
    np.add.at(centres, holes, (mesh.vertices[starts] + mesh.vertices[ends]) / (2 * sizes[holes, None]))
    fans = np.stack([ends, starts, count + holes], axis=1)
    return Mesh(np.concatenate([mesh.vertices, centres]), np.concatenate([mesh.triangles, fans]))


def trimmed(mesh: Mesh, loose: np.ndarray) -> Mesh:
    """Without the `loose` triangles that join a rim through other loose ones. So it opens no new hole."""
    edges = Edges(mesh)
    one, other = (edges.triangles[edges.first[edges.uses == 2] + side] for side in (0, 1))
    patches = _components(len(loose), one[both := loose[one] & loose[other]], other[both])
    return mesh.keeping(~(loose & np.isin(patches, patches[edges.triangles[edges.first[edges.uses == 1]]])))


def with_smooth_rims(mesh: Mesh) -> Mesh:
    """Rims come out as staircases of the lattice. Each of their vertices moves towards its two neighbours there."""
    edges, vertices = Edges(mesh), mesh.vertices
    starts, ends = (ends[edges.first[edges.uses == 1]] for ends in (edges.starts, edges.ends))
    rim = _graph(len(vertices), np.concatenate([starts, ends]), np.concatenate([ends, starts]))
    on_a_path = rim.sum(1)[:, None] == 2
    for _ in range(RIM_ROUNDS):
        vertices = np.where(on_a_path, vertices / 2 + rim @ vertices / 4, vertices)
    return Mesh(vertices, mesh.triangles)


def oriented(mesh: Mesh) -> Mesh:
    """With neighbours wound alike, and each piece facing mostly outwards.

    The winding spreads along the flattest spanning tree. One twist at a rim can make a piece non-orientable, and this
    leaves the clash at a crease.
    """
    count = len(mesh.triangles)
    if not count:
        return mesh
    edges, vectors = Edges(mesh), mesh.area_vectors()
    shared, normals = edges.first[edges.uses == 2], unit(vectors)
    one, other = edges.triangles[shared], edges.triangles[shared + 1]
    clash = edges.starts[shared] == edges.starts[shared + 1]
    cosines = np.einsum("ex,ex->e", normals[one], normals[other]) * np.where(clash, -1, 1)
    tree = csgraph.minimum_spanning_tree(_graph(count, one, other, 2 - cosines)).tocoo()
    rows, columns = tree.row.astype(np.int64), tree.col.astype(np.int64)
    in_tree = np.isin(one * count + other, np.minimum(rows, columns) * count + np.maximum(rows, columns))
    one, other, clash = one[in_tree], other[in_tree], clash[in_tree]

    # Node t is triangle t as it is, and count + t the same turned over. Each piece falls into its two orientations.
    starts, ends = np.concatenate([one, one + count]), np.concatenate([other + count * clash, other + count * ~clash])
    kept, turned = _components(2 * count, starts, ends).reshape(2, count)
    piece, signs = np.unique(np.minimum(kept, turned), return_inverse=True)[1], np.where(kept > turned, -1, 1)
    centres = mesh.vertices[mesh.triangles].mean(1)
    middles = np.stack([np.bincount(piece, axis) for axis in centres.T], axis=1) / np.bincount(piece)[:, None]
    volumes = np.bincount(piece, signs * np.einsum("tx,tx->t", vectors, centres - middles[piece]))
    turn = (signs < 0) != (volumes[piece] < 0)
    return Mesh(mesh.vertices, np.where(turn[:, None], mesh.triangles[:, ::-1], mesh.triangles))
