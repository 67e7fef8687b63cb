"""From a mesh with holes to a closed solid: every node of a lattice is put inside or outside, by one minimum cut.

Cutting between two nodes is free where the mesh lies between them, and elsewhere costs the area that it invents. Each
piece of the mesh also says which of its sides is the outside. Any such labelling gives a closed, manifold surface.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.sparse import coo_array, csgraph, diags_array
from scipy.sparse.linalg import splu
from scipy.spatial import KDTree

from models.gifs.clouds import merged, sparsest_spacing, suited_cell
from models.gifs.cubes import CORNERS, cut_edges
from models.gifs.evidence import Normals
from models.gifs.exact import Exact
from models.gifs.extraction import VOID
from models.gifs.topology import counts, is_closed, neighbour_mean, oriented, pieces
from models.surface import EMPTY, Mesh, unit

MOST_CUBES = 256  # along the longest side. The lattice is dense, so its memory grows with the cube of this.
LEAST_CUBES = 80
MARGIN = 3  # cubes round the mesh
BLOCK = 4  # cubes along the side of a block. Away from the mesh, each block is one node of the graph.
SAMPLES = 8  # on the area of a cube's face, to find the nodes near the mesh
RAYS = 6  # from each side of the surface, to see which is the more open
INVENTING = 8  # the cost of a cut with no surface. SciPy's flows are whole numbers.
EVIDENCE = 24  # the most that a crossing's two nodes pay for lying on its wrong sides
WALL = 0.6  # half the thickness that a sheet gets, in cubes
LEAST_BURIED = 0.002  # of the mesh. Less is not worth a second cut.
NARROW = 6  # cubes from its walls to its middle, of a hollow that may be a drilled hole
MOUTH = 3  # cubes round a buried wall,
SKIN = 0.25  # where the surface's evidence is cut to this share, so that it costs less than INVENTING
FEW_POINTS = 60  # which show no layer or sheet, so a solid may leave them behind and still be the whole object
MOST_LOST = (0.005, 0.04)  # but that is kept between these shares of the cloud
LEAST_TRIANGLES = 50  # that are not invented, in each piece
ANCHOR = 0.01  # how firmly an invented vertex keeps its place, or a film would sag through the surface behind it
NEAR_A_NODE = 0.02  # cubes. No vertex is nearer, so that none meet when they are rounded to float32.


class Solid(NamedTuple):
    """A closed mesh that faces outwards."""

    mesh: Mesh
    is_invented: np.ndarray  # (T,): the triangles that close openings
    is_thickened: np.ndarray  # (T,): those round a sheet, which had no inside


class Grid(NamedTuple):
    """A dense lattice. Its nodes are numbered as a C array's elements are."""

    origin: np.ndarray
    step: float
    shape: tuple[int, ...]

    @classmethod
    def round(cls, mesh: Mesh, cube: float) -> "Grid":
        """With cubes of this side, unless there would be too many or too few."""
        sides = np.ptp(mesh.vertices, axis=0)
        step = np.clip(cube, sides.max() / MOST_CUBES, sides.max() / LEAST_CUBES)
        blocks = np.ceil((sides / step + 2 * MARGIN + 1) / BLOCK).astype(int)
        # The odd fractions keep flat walls, and the mesh's own vertices, off the lattice's lines.
        origin = mesh.vertices.min(0) - (MARGIN - np.array([0.37, 0.43, 0.29])) * step
        return cls(origin, step, tuple((BLOCK * blocks).tolist()))

    @property
    def strides(self) -> np.ndarray:
        """What a step along each axis adds to a node's number."""
        return np.array([self.shape[1] * self.shape[2], self.shape[2], 1])

    def positions(self, nodes: np.ndarray) -> np.ndarray:
        """(N,) to (N, 3)."""
        return self.origin + self.step * np.stack(np.unravel_index(nodes, self.shape), axis=1)

    def nearest(self, points: np.ndarray) -> tuple[np.ndarray, ...]:
        """The three indices of each point's nearest node."""
        return tuple(np.round((points - self.origin) / self.step).astype(int).T)

    def near(self, points: np.ndarray, reach: int) -> np.ndarray:
        """For each node, whether a point's nearest node is within `reach` along every axis."""
        is_nearest = np.zeros(self.shape, bool)
        is_nearest[self.nearest(points)] = True
        return ndimage.maximum_filter(is_nearest, 2 * reach + 1)


class Crossings(NamedTuple):
    """The lattice's edges that the mesh crosses."""

    low: np.ndarray  # (N,): the node at each one's lower end
    axis: np.ndarray
    along: np.ndarray  # where the mesh crosses it, from 0 to 1
    normals: np.ndarray  # (N, 3): the mesh's there, on the side of the upper end


def solid_of(mesh: Mesh, cube: float, normals: Normals | None = None, thicken: bool = True) -> Solid:
    """The solid whose surface follows the `mesh` best. Wide sealed hollows are filled, unless `normals` show them.

    Sheets that enclose nothing become thin walls, or without `thicken` are left out.
    """
    grid = Grid.round(mesh, cube)
    exact = Exact(mesh)
    count = round(SAMPLES * mesh.areas().sum() / grid.step**2)
    rng = np.random.default_rng(0)
    samples, _ = mesh.sample(count, rng)
    is_near = grid.near(np.concatenate([mesh.vertices, samples]), 1)
    crossings = _crossings(grid, exact, mesh, np.flatnonzero(is_near))
    outwards = _outwards_by_sight(grid, exact, crossings) if normals is None else _outwards_by(normals, grid, crossings)
    inside = _minimum_cut(grid, is_near, crossings, outwards)
    walls = _walls(grid, exact, crossings, inside) if thicken else np.zeros_like(inside)
    if normals is None:
        inside &= ~_tunnels(grid, mesh, is_near, crossings, outwards, inside)
    if not (inside.any() or walls.any()):
        return Solid(EMPTY, np.zeros(0, bool), np.zeros(0, bool))
    return _surface(grid, exact, crossings, inside, walls)


def closed_if_whole(mesh: Mesh, cloud: np.ndarray, cube: float, normals: Normals | None = None) -> Mesh:
    """The mesh's solid, if the cloud shows all of that and nothing else. So only faults of the mesh are mended.

    Otherwise the mesh as it is: its openings, sheets and inner layers are real.
    """
    if not len(mesh.triangles) or np.ptp(mesh.vertices, axis=0).max() > MOST_CUBES * cube:
        return mesh
    if is_closed(counts(mesh)):
        return mesh
    solid = solid_of(mesh, cube, normals, thicken=False)
    if not len(solid.mesh.triangles):
        return mesh

    probes = cloud[:: max(len(cloud) // 20_000, 1)]
    further = Exact(solid.mesh).distances(probes) - Exact(mesh).distances(probes)
    few = FEW_POINTS / len(merged(cloud, suited_cell(cloud, cube)))
    loses_surface = np.mean(further > 1.5 * cube) > np.clip(few, *MOST_LOST)
    invented = solid.mesh.vertices[solid.mesh.triangles[solid.is_invented]].mean(1)
    spans_opening = KDTree(cloud).query(invented)[0].max(initial=0) > VOID * sparsest_spacing(cloud) + cube / 2
    return mesh if loses_surface or spans_opening else solid.mesh


def volume(mesh: Mesh) -> float:
    """Of a closed mesh that faces outwards."""
    corners = mesh.vertices[mesh.triangles[:, 0]] - mesh.vertices[:1]  # about one of its own, to keep the digits
    return float(np.sum(corners * mesh.area_vectors()) / 3)


def _crossings(grid: Grid, exact: Exact, mesh: Mesh, nodes: np.ndarray) -> Crossings:
    low = np.tile(nodes, 3)
    axis = np.arange(3).repeat(len(nodes))
    directions = np.eye(3)[axis]
    starts = grid.positions(low)
    triangles, lengths = exact.first_hits(starts, directions)
    crosses = (triangles >= 0) & (lengths < grid.step)
    normals = unit(mesh.area_vectors())[triangles[crosses]]
    normals *= np.sign((normals * directions[crosses]).sum(1, keepdims=True))
    return Crossings(low[crosses], axis[crosses], lengths[crosses] / grid.step, normals)


def _places(grid: Grid, crossings: Crossings) -> np.ndarray:
    return grid.positions(crossings.low) + np.eye(3)[crossings.axis] * grid.step * crossings.along[:, None]


def _outwards_by_sight(grid: Grid, exact: Exact, crossings: Crossings) -> np.ndarray:
    """From -1 to 1: how sure it is that each crossing's upper end is the outside, since more rays escape from there."""
    places = _places(grid, crossings)
    rng = np.random.default_rng(0)
    total = np.zeros(len(places))
    for _ in range(RAYS):
        directions = unit(crossings.normals + 0.99 * unit(rng.standard_normal(places.shape)))
        for side in (1, -1):
            starts = places + side * 0.1 * grid.step * crossings.normals
            total += side * (exact.first_hits(starts, side * directions)[0] < 0)
    return total / RAYS


def _outwards_by(normals: Normals, grid: Grid, crossings: Crossings) -> np.ndarray:
    """The same, from the nearest of the cloud's own normals."""
    return (normals.at(_places(grid, crossings)) * crossings.normals).sum(1)


def _minimum_cut(grid: Grid, is_near: np.ndarray, crossings: Crossings, outwards: np.ndarray) -> np.ndarray:
    """Whether each node of the lattice is inside."""
    outside, inside = 0, 1  # the graph's source and sink
    blocks = tuple(side // BLOCK for side in grid.shape)
    names = 2 + np.arange(np.prod(blocks), dtype=np.int32).reshape(blocks)
    for axis in range(3):
        names = names.repeat(BLOCK, axis)
    names[is_near] = 2 + np.prod(blocks) + np.arange(is_near.sum())
    count = int(names.max()) + 1
    for axis in range(3):
        np.moveaxis(names, axis, 0)[[0, -1]] = outside
    flat = names.ravel()

    starts, ends, costs = [], [], []
    for axis, stride in enumerate(grid.strides):
        is_edge = flat[:-stride] != flat[stride:]  # where this wraps round, both ends are on the border
        is_edge[crossings.low[crossings.axis == axis]] = False
        one = flat[:-stride][is_edge]
        other = flat[stride:][is_edge]
        starts += [one, other]
        ends += [other, one]
        costs += [np.full(len(one), INVENTING)] * 2

    lower = flat[crossings.low]
    upper = flat[crossings.low + grid.strides[crossings.axis]]
    sureness = np.round(EVIDENCE * np.abs(outwards))
    starts += [np.full(len(lower), outside), np.where(outwards > 0, lower, upper)]
    ends += [np.where(outwards > 0, upper, lower), np.full(len(lower), inside)]
    costs += [sureness, sureness]

    pairs = np.concatenate(starts).astype(np.int32), np.concatenate(ends).astype(np.int32)
    graph = coo_array((np.concatenate(costs).astype(np.int32), pairs), shape=(count, count)).tocsr()
    left = graph - csgraph.maximum_flow(graph, outside, inside).flow
    left.eliminate_zeros()

    # Inside is all that the outside cannot reach once the flow is at its most. So a sealed hollow is inside too.
    is_inside = np.ones(count, bool)
    is_inside[csgraph.breadth_first_order(left, outside, return_predecessors=False)] = False
    return is_inside[names]


def _tunnels(
    grid: Grid, mesh: Mesh, is_near: np.ndarray, crossings: Crossings, outwards: np.ndarray, inside: np.ndarray
) -> np.ndarray:
    """The nodes of drilled holes and pockets that the first cut filled, because no ray escapes from their walls.

    Those walls are looked at with all else taken away: the side that they enclose is air. Then comes a second cut.
    """
    is_deep = ndimage.binary_erosion(inside, np.ones((3, 3, 3)))
    is_buried = is_deep.ravel()[crossings.low]
    buried_mesh = mesh.keeping(is_deep[grid.nearest(mesh.vertices[mesh.triangles].mean(1))])
    if is_buried.mean() < LEAST_BURIED or not len(buried_mesh.triangles):
        return np.zeros_like(inside)
    buried = Crossings(*(values[is_buried] for values in crossings))

    # The mesh may have a skin over a hole's mouth, which must give way.
    is_at_a_mouth = grid.near(_places(grid, buried), MOUTH).ravel()[crossings.low]
    outwards = np.where(is_at_a_mouth, SKIN * outwards, outwards)
    outwards[is_buried] = -_outwards_by_sight(grid, Exact(buried_mesh), buried)
    air = ~_minimum_cut(grid, is_near, crossings, outwards)

    # A sparse cloud's mesh seals a narrow hole. A wide hollow that at most a crack leads into is where parts overlap.
    hollows, _ = ndimage.label(air & inside)
    passages, _ = ndimage.label(ndimage.binary_erosion(air, border_value=1), np.ones((3, 3, 3)))
    entered = hollows[passages == passages[0, 0, 0]]
    wide = hollows[ndimage.binary_erosion(hollows > 0, iterations=NARROW)]
    return (hollows > 0) & ~np.isin(hollows, np.setdiff1d(wide, entered))


def _walls(grid: Grid, exact: Exact, crossings: Crossings, inside: np.ndarray) -> np.ndarray:
    """The nodes close to those parts of the mesh that are well away from the solid."""
    is_apart = ~ndimage.maximum_filter(inside, 5).ravel()[crossings.low]
    near = np.flatnonzero(grid.near(_places(grid, crossings)[is_apart], 3) & ~inside)
    walls = np.zeros(grid.shape, bool)
    if len(near):
        walls.ravel()[near] = exact.distances(grid.positions(near)) < WALL * grid.step
    return walls


def _surface(grid: Grid, exact: Exact, crossings: Crossings, inside: np.ndarray, walls: np.ndarray) -> Solid:
    """Marching cubes, with each vertex where the mesh crosses its edge."""
    filled = inside | walls
    corner_steps = CORNERS @ grid.strides
    is_cut = ndimage.maximum_filter(filled, 2, origin=-1) != ndimage.minimum_filter(filled, 2, origin=-1)
    cubes = np.flatnonzero(is_cut)
    labels = filled.ravel()[cubes[:, None] + corner_steps]
    labellings = (labels[:, 1:] != labels[:, :1]) @ 2 ** np.arange(7)  # as cubes.py numbers them

    owners, low, high = cut_edges(labellings)
    edges = 3 * (cubes[owners] + corner_steps[low]) + 2 - np.log2(low ^ high).astype(int)
    edges, triangles = np.unique(edges, return_inverse=True)  # an edge is its lower node and its axis
    lower, axis = np.divmod(edges, 3)
    upper = lower + grid.strides[axis]

    along = np.full(len(edges), 0.5)
    _, crossed, crossing = np.intersect1d(edges, 3 * crossings.low + crossings.axis, return_indices=True)
    along[crossed] = crossings.along[crossing]
    on_wall = walls.ravel()[lower] | walls.ravel()[upper]
    if on_wall.any():
        first, second = (exact.distances(grid.positions(ends[on_wall])) / grid.step for ends in (lower, upper))
        # Where the sheet lies on this edge, the wall's node is on its other side.
        is_beyond = np.isin(np.flatnonzero(on_wall), crossed)
        is_first_inside = filled.ravel()[lower[on_wall]]
        first = np.where(is_beyond & is_first_inside, -first, first) - WALL
        second = np.where(is_beyond & ~is_first_inside, -second, second) - WALL
        along[on_wall] = np.abs(first) / (np.abs(first) + np.abs(second) + 1e-12)
    is_free = ~on_wall
    is_free[crossed] = False

    vertices = grid.positions(lower) + np.eye(3)[axis] * grid.step * along.clip(NEAR_A_NODE, 1 - NEAR_A_NODE)[:, None]
    # The table's loops run either way. Each vertex lies on an edge whose outer end is known, which tells the way.
    triangles = triangles.reshape(-1, 3)
    outwards = np.eye(3)[axis] * np.where(filled.ravel()[lower], 1, -1)[:, None]
    mesh = oriented(Mesh(vertices, triangles))
    piece = pieces(mesh)
    agreement = np.bincount(piece, (mesh.area_vectors() * outwards[mesh.triangles].sum(1)).sum(1))
    mesh = Mesh(vertices, np.where(agreement[piece, None] < 0, mesh.triangles[:, ::-1], mesh.triangles))

    is_real = np.bincount(piece, ~is_free[mesh.triangles].all(1))[piece] >= LEAST_TRIANGLES
    mesh = Mesh(_stretched(mesh, is_free & np.isin(np.arange(len(edges)), mesh.triangles[is_real])), mesh.triangles)
    is_invented = is_free[mesh.triangles].all(1)
    return Solid(mesh.keeping(is_real), is_invented[is_real], on_wall[mesh.triangles].all(1)[is_real])


def _stretched(mesh: Mesh, is_free: np.ndarray) -> np.ndarray:
    """The vertices, with each free one in the middle of its neighbours, as in a soap film. The cut left steps."""
    vertices = mesh.vertices.copy()
    if is_free.any():
        mean = neighbour_mean(mesh).tocsr().astype(np.float64)[is_free]
        system = diags_array(np.full(is_free.sum(), 1 + ANCHOR)) - mean[:, is_free]
        pulls = mean[:, ~is_free] @ vertices[~is_free] + ANCHOR * vertices[is_free]
        vertices[is_free] = splu(system.tocsc()).solve(pulls)
    return vertices
