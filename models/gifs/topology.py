"""How a mesh's triangles join: counting its rims and pieces, cleaning it up, and turning its triangles one way."""

from typing import Any

import numpy as np
from scipy.sparse import coo_array, csgraph, diags_array
from scipy.spatial import KDTree

from models.surface import Mesh, unit

LEAST_TRIANGLES = 8  # of a piece. More would erase thin rods.
MOST_HOLE_EDGES = 16
RIM_ROUNDS = 4


class Edges:
    """The three directed edges of each triangle, sorted so that those between the same two vertices are adjacent."""

    def __init__(self, mesh: Mesh) -> None:
        starts = mesh.triangles.ravel()
        ends = mesh.triangles[:, [1, 2, 0]].ravel()
        names = np.minimum(starts, ends) * len(mesh.vertices) + np.maximum(starts, ends)
        order = np.argsort(names, kind="stable")
        self.starts = starts[order]
        self.ends = ends[order]
        self.triangles = order // 3
        self.first = np.flatnonzero(np.diff(names[order], prepend=-1))  # of each undirected edge
        self.uses = np.diff(self.first, append=len(order))  # by how many triangles
        self.rims = self.first[self.uses == 1]
        self.shared = self.first[self.uses == 2]  # the other direction, or triangle, is the next entry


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
    triangles = merged[mesh.triangles]
    a, b, c = triangles.T
    return Mesh(mesh.vertices[first], triangles[(a != b) & (b != c) & (c != a)])


def counts(mesh: Mesh) -> dict[str, int]:
    """How many triangles and pieces a mesh has, and how many edges of each faulty kind."""
    edges = Edges(mesh)
    shared = edges.shared
    return {
        "triangles": len(mesh.triangles),
        "pieces": len(np.unique(pieces(mesh))),
        "boundary_edges": len(edges.rims),
        "non_manifold_edges": int((edges.uses > 2).sum()),
        "clashing_edges": int((edges.starts[shared] == edges.starts[shared + 1]).sum()),  # of opposite windings
    }


def is_closed(tally: dict[str, int]) -> bool:
    """Whether the mesh with these `counts` has triangles, and no faulty edge."""
    return tally["triangles"] > 0 and not any(count for name, count in tally.items() if name.endswith("edges"))


def without_specks(mesh: Mesh) -> Mesh:
    """Without its tiny pieces."""
    piece = pieces(mesh)
    return mesh.keeping(np.bincount(piece)[piece] >= LEAST_TRIANGLES)


def cleaned(mesh: Mesh) -> Mesh:
    """Without tiny pieces, and with each small hole that has a simple rim closed by a fan about its centre."""
    mesh = without_specks(mesh)
    edges = Edges(mesh)
    count = len(mesh.vertices)
    starts = edges.starts[edges.rims]
    ends = edges.ends[edges.rims]
    rims = _components(count, starts, ends)[starts]  # for each boundary edge, the number of its rim
    degrees = np.bincount(np.concatenate([starts, ends]), minlength=count)
    branches = np.bincount(rims, (degrees[starts] != 2) | (degrees[ends] != 2))
    small = ((np.bincount(rims) <= MOST_HOLE_EDGES) & (branches == 0))[rims]

    starts = starts[small]
    ends = ends[small]
    _, holes = np.unique(rims[small], return_inverse=True)
    sizes = np.bincount(holes)
    centres = np.zeros((len(sizes), 3))
    np.add.at(centres, holes, (mesh.vertices[starts] + mesh.vertices[ends]) / (2 * sizes[holes, None]))
    fans = np.stack([ends, starts, count + holes], axis=1)
    return Mesh(np.concatenate([mesh.vertices, centres]), np.concatenate([mesh.triangles, fans]))


def trimmed(mesh: Mesh, loose: np.ndarray, void: np.ndarray | None = None) -> Mesh:
    """Without the `loose` triangles that join a rim, or a `void` triangle, through other loose ones."""
    edges = Edges(mesh)
    one = edges.triangles[edges.shared]
    other = edges.triangles[edges.shared + 1]
    both_loose = loose[one] & loose[other]
    patches = _components(len(loose), one[both_loose], other[both_loose])
    reaches_rim = np.isin(patches, patches[edges.triangles[edges.rims]])
    reaches_void = False if void is None else np.isin(patches, patches[void])
    return mesh.keeping(~(loose & (reaches_rim | reaches_void)))


def with_smooth_rims(mesh: Mesh) -> Mesh:
    """Rims come out as staircases of the lattice. Each of their vertices moves towards its two neighbours there."""
    edges = Edges(mesh)
    vertices = mesh.vertices
    starts = edges.starts[edges.rims]
    ends = edges.ends[edges.rims]
    rim = _graph(len(vertices), np.concatenate([starts, ends]), np.concatenate([ends, starts]))
    on_a_path = rim.sum(1)[:, None] == 2
    for _ in range(RIM_ROUNDS):
        vertices = np.where(on_a_path, vertices / 2 + rim @ vertices / 4, vertices)
    return Mesh(vertices, mesh.triangles)


def neighbour_mean(mesh: Mesh) -> Any:
    """A sparse (V, V) matrix that takes the mean of a value over each vertex's triangles."""
    starts = mesh.triangles.ravel()
    ends = mesh.triangles[:, [1, 2, 0]].ravel()
    graph = _graph(len(mesh.vertices), starts, ends, np.ones(len(starts), np.float32))
    graph = graph + graph.T
    return diags_array(1 / graph.sum(1)) @ graph


def oriented(mesh: Mesh) -> Mesh:
    """With neighbours wound alike, and each piece facing mostly outwards.

    The winding spreads along the flattest spanning tree. One twist at a rim can make a piece non-orientable, and this
    leaves the clash at a crease.
    """
    count = len(mesh.triangles)
    if not count:
        return mesh
    edges = Edges(mesh)
    vectors = mesh.area_vectors()
    normals = unit(vectors)
    one = edges.triangles[edges.shared]
    other = edges.triangles[edges.shared + 1]
    clash = edges.starts[edges.shared] == edges.starts[edges.shared + 1]  # the two are wound opposite ways

    cosines = np.einsum("ex,ex->e", normals[one], normals[other]) * np.where(clash, -1, 1)
    tree = csgraph.minimum_spanning_tree(_graph(count, one, other, 2 - cosines)).tocoo()
    rows = tree.row.astype(np.int64)
    columns = tree.col.astype(np.int64)
    in_tree = np.isin(one * count + other, np.minimum(rows, columns) * count + np.maximum(rows, columns))
    one = one[in_tree]
    other = other[in_tree]
    clash = clash[in_tree]

    # Node t is triangle t as it is, and count + t the same turned over. Each piece falls into its two orientations.
    starts = np.concatenate([one, one + count])
    ends = np.concatenate([other + count * clash, other + count * ~clash])
    kept, turned = _components(2 * count, starts, ends).reshape(2, count)
    _, piece = np.unique(np.minimum(kept, turned), return_inverse=True)
    signs = np.where(kept > turned, -1, 1)

    # A piece faces outwards if its signed volume about its own middle is positive.
    centres = mesh.vertices[mesh.triangles].mean(1)
    middles = np.stack([np.bincount(piece, axis) for axis in centres.T], axis=1) / np.bincount(piece)[:, None]
    volumes = np.bincount(piece, signs * np.einsum("tx,tx->t", vectors, centres - middles[piece]))
    turn = (signs < 0) != (volumes[piece] < 0)
    return Mesh(mesh.vertices, np.where(turn[:, None], mesh.triangles[:, ::-1], mesh.triangles))


def facing(mesh: Mesh, sensors: np.ndarray) -> Mesh:
    """An oriented mesh, with each open piece turned towards the nearest of the `sensors` (S, 3)."""
    if not len(mesh.triangles):
        return mesh
    piece = pieces(mesh)
    places = mesh.vertices[mesh.triangles[:, 0]]
    towards = unit(sensors[KDTree(sensors).query(places)[1]] - places)
    seen = np.einsum("tx,tx->t", mesh.area_vectors(), towards)

    edges = Edges(mesh)
    sizes = np.bincount(piece)
    is_open = np.bincount(piece[edges.triangles[edges.rims]], minlength=len(sizes)) > np.sqrt(sizes)
    turn = (is_open & (np.bincount(piece, seen) < 0))[piece]
    return Mesh(mesh.vertices, np.where(turn[:, None], mesh.triangles[:, ::-1], mesh.triangles))
