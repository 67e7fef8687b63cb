"""From distances and pair flags to a mesh (section 3.3 of the paper), all in the unit frame."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree

from models.gifs.clouds import remoteness
from models.gifs.cubes import CORNERS, PAIRS, cut_edges
from models.gifs.labelling import agreed_labellings, own_labellings
from models.gifs.lattice import CORNER_STEPS, STRIDES, Lattice
from models.gifs.octree import centres_of, leaves_of
from models.gifs.polish import polished
from models.gifs.topology import cleaned, oriented, trimmed, with_smooth_rims
from models.surface import EMPTY, Mesh, unit

# A field takes points (N, 3). It gives their distances to the surface (N,), and a function from two arrays of indices
# into those points to the chance that the surface lies between each two. So a network encodes each point once.
Flags = Callable[[np.ndarray, np.ndarray], np.ndarray]
Field = Callable[[np.ndarray], tuple[np.ndarray, Flags]]

CLAMP = 0.1  # the paper's network learns no distance above this
VOID = 2.5  # spacings. Chance leaves no place this far from all points, so the surface has a hole there.
CHUNK = 2**15  # cubes or points that a field is asked about at a time, which bounds the memory for their features
# The 28 pairs of a cube point in 13 directions, so a node and a direction name any pair of the lattice.
DIRECTIONS, PAIR_DIRECTIONS = np.unique(CORNERS[PAIRS[:, 1]] - CORNERS[PAIRS[:, 0]], axis=0, return_inverse=True)


@dataclass(frozen=True)
class Extraction:
    """The settings of `extract`."""

    resolution: float = 120  # cubes along a side
    reach: float = 1.5  # tau: a coarse cube is split if its centre is within this many sides. Exactly, 0.87 would do.
    agreement: bool = True  # whether neighbouring cubes agree on their common face
    clean: bool = True
    refine: int = 0  # steps
    adaptive: bool = False  # whether `extract_near` takes larger cubes where the cloud is sparse or flat
    polish: bool = False  # whether cleaning also opens voids, draws in rims and irons out ripples
    max_gap: float | None = None  # no surface is kept that is further than this from the cloud


def extract(field: Field, how: Extraction, cloud: np.ndarray | None = None) -> Mesh:
    """An oriented mesh; an empty one if the field has no surface. Cleaning trims rims that overshoot the `cloud`."""
    lattice = Lattice(how.resolution)
    cubes = cubes_near_surface(field, lattice, how.reach)
    if not len(cubes):
        return EMPTY
    parts = [read_cubes(field, lattice, part) for part in _chunks(cubes)]
    cubes, distances, flags = map(np.concatenate, zip(*parts, strict=True))
    labellings = agreed_labellings(cubes, flags) if how.agreement else own_labellings(flags)
    return finished(triangulate(lattice, cubes, distances, labellings), field, how, cloud)


def finished(mesh: Mesh, field: Field, how: Extraction, cloud: np.ndarray | None) -> Mesh:
    """The cubes' triangles after cleaning, orienting and refinement."""
    if how.clean:
        mesh = cleaned(mesh)
        if cloud is not None and len(mesh.triangles):
            gaps = remoteness(mesh.vertices[mesh.triangles].mean(1), cloud)
            mesh = cleaned(trimmed(mesh, gaps > 1, void=gaps > VOID if how.polish else None))
        mesh = with_smooth_rims(mesh)
    mesh = oriented(mesh)
    if how.clean and how.polish and cloud is not None and len(mesh.triangles):
        mesh = polished(mesh, cloud, Lattice(how.resolution).step)
    mesh = refined(mesh, field, how.refine, Lattice(how.resolution).step)
    return mesh if how.max_gap is None or cloud is None else within(mesh, cloud, how.max_gap)


def within(mesh: Mesh, cloud: np.ndarray, gap: float) -> Mesh:
    """The part of a mesh that is within `gap` of the cloud, as far as corners, centres and edges' middles show."""
    tree = KDTree(cloud, balanced_tree=False)

    def nearest_to(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return tree.query(places, workers=torch.get_num_threads())

    vertices, triangles = mesh.keeping(nearest_to(mesh.vertices[mesh.triangles].mean(1))[0] <= gap)

    # A corner that sticks out is drawn in, which saves most triangles at a rim.
    gaps, nearest = nearest_to(vertices)
    excess = 1 - gap / np.maximum(gaps, gap)
    vertices = vertices + excess[:, None] * (cloud[nearest] - vertices)

    is_near = np.ones(len(triangles), bool)
    for edge in ([0, 1], [1, 2], [2, 0]):
        is_near &= nearest_to(vertices[triangles[:, edge]].mean(1))[0] <= gap
    return Mesh(vertices, triangles).keeping(is_near)


def _chunks(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, math.ceil(len(rows) / CHUNK))


def _distances(field: Field, points: np.ndarray) -> np.ndarray:
    return np.concatenate([field(part)[0] for part in _chunks(points)])


def cubes_near_surface(field: Field, lattice: Lattice, reach: float) -> np.ndarray:
    """Coarse to fine, from the largest cubes that a distance below CLAMP can still rule out. Sorted."""
    size = 2 ** max(math.floor(math.log2(1.1 * CLAMP / lattice.step)), 0)
    starts = np.arange(0, math.ceil(lattice.resolution), size)
    cubes = np.stack(np.meshgrid(starts, starts, starts), axis=-1).reshape(-1, 3) @ STRIDES
    while size > 1 and len(cubes):
        side = size * lattice.step
        size //= 2
        near = _distances(field, lattice.positions(cubes) + side / 2) < min(reach * side, 0.99 * CLAMP)
        cubes = (cubes[near, None] + size * CORNER_STEPS).ravel()
        cubes = cubes[lattice.holds(cubes)]
    return np.sort(cubes)


def read_cubes(field: Field, lattice: Lattice, cubes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cubes with a corner near the surface, their distances (N, 8) and flags (N, 28). Nothing is asked twice."""
    nodes, corners = np.unique(cubes + CORNER_STEPS[:, None], return_inverse=True)
    corners = corners.reshape(8, -1).T
    distances, flags_between = field(lattice.positions(nodes))
    near = distances[corners].min(1) < min(lattice.step, 0.99 * CLAMP)
    cubes = cubes[near]
    corners = corners[near]

    pairs = corners[:, PAIRS[:, 0]] * len(DIRECTIONS) + PAIR_DIRECTIONS.ravel()  # (N, 28)
    other_end = np.full(len(nodes) * len(DIRECTIONS), -1)
    other_end[pairs] = corners[:, PAIRS[:, 1]]
    asked = np.flatnonzero(other_end >= 0)
    flags = np.zeros(len(other_end), np.float32)
    if len(asked):
        flags[asked] = flags_between(asked // len(DIRECTIONS), other_end[asked])
    return cubes, distances[corners], flags[pairs]


def triangulate(
    lattice: Lattice, cubes: np.ndarray, distances: np.ndarray, labellings: np.ndarray, sizes: np.ndarray | None = None
) -> Mesh:
    """A vertex on each edge that is cut, shared by the cubes around that edge. `sizes` are of leaves (octree.py)."""
    sizes = np.ones((len(cubes), 8), np.uint8) if sizes is None else sizes
    owners, low, high = cut_edges(labellings)

    # An edge is named by its smaller end and its direction from there, in which that has just one neighbour.
    from_high = sizes[owners, high] < sizes[owners, low]
    end = np.where(from_high, high, low)
    direction = np.where(from_high, 7 - (low ^ high), low ^ high)
    names = 8 * leaves_of(cubes[owners] + CORNER_STEPS[end], sizes[owners, end]) + direction
    _, first, triangles = np.unique(names, return_index=True, return_inverse=True)
    owners = owners[first]

    def at(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size = sizes[owners, corners]
        place = centres_of(lattice, leaves_of(cubes[owners] + CORNER_STEPS[corners], size), size)
        return place, distances[owners, corners] + 1e-4 * lattice.step  # so no vertex is on a node

    # The vertex divides its edge as the distances at the two ends do.
    p, u = at(low[first])
    q, v = at(high[first])
    mesh = Mesh(p + (q - p) * (u / (u + v))[:, None], triangles.reshape(-1, 3))
    a, b, c = mesh.triangles.T
    return mesh.keeping((a != b) & (b != c) & (c != a))  # where corners fell together, so did some vertices


def refined(mesh: Mesh, field: Field, steps: int, cube_side: float) -> Mesh:
    """Lower the mean of u^2 over random points of the triangles, by moving each along its normal.

    A central difference of u^2 is exact for a plane, so this needs no gradient and serves any field.
    """
    if not len(mesh.triangles):
        return mesh
    rng = np.random.default_rng(0)
    offset = cube_side / 4
    for step in range(steps):
        weights = rng.dirichlet(np.full(3, 0.5), len(mesh.triangles))  # (T, 3): a point's share of each corner
        normals = unit(mesh.area_vectors())
        points = np.einsum("tc,tcx->tx", weights, mesh.vertices[mesh.triangles])
        below = _distances(field, points - offset * normals)
        above = _distances(field, points + offset * normals)
        pulls = ((below**2 - above**2) / (4 * offset)).clip(-offset, offset)[:, None] * normals  # (T, 3)

        moves = np.zeros_like(mesh.vertices)
        totals = np.zeros(len(mesh.vertices))
        np.add.at(moves, mesh.triangles, weights[..., None] * pulls[:, None])
        np.add.at(totals, mesh.triangles, weights)
        mesh = Mesh(mesh.vertices + moves / (totals[:, None] + 0.5) * (1 - step / steps), mesh.triangles)
    return mesh
