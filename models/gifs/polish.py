"""The last touches to a scan's mesh. They move vertices by a fraction of a cube, and change no triangle."""

import numpy as np
from scipy.spatial import KDTree

from models.gifs.clouds import drawn_in
from models.gifs.topology import Edges, neighbour_mean
from models.surface import Mesh

RIM_REACH = 0.5  # spacings: about how far a sheet goes on beyond its last points
ROUNDS = 4  # of a blur, so ripples are a few cubes long
CALM = 30  # per cent of a surface is taken to have no detail, so that its ripples are all noise
CLEAN = 0.1  # cubes. A cloud with less `scatter` than this has too little noise to cause ripples.


def polished(mesh: Mesh, cloud: np.ndarray, cube: float) -> Mesh:
    """An oriented mesh with tight rims and, if its cloud is noisy, with fewer ripples."""
    mesh = with_tight_rims(mesh, cloud)
    return mesh if scatter(mesh, cloud) < CLEAN * cube else without_ripples(mesh)


def scatter(mesh: Mesh, cloud: np.ndarray) -> float:
    """The median distance of the points from the mesh, taken along the nearest vertex's normal."""
    probes = cloud[:: max(len(cloud) // 2000, 1)]
    nearest = KDTree(mesh.vertices, balanced_tree=False).query(probes)[1]
    heights = np.einsum("px,px->p", probes - mesh.vertices[nearest], mesh.vertex_normals()[nearest])
    return float(np.median(np.abs(heights)))


def with_tight_rims(mesh: Mesh, cloud: np.ndarray) -> Mesh:
    """A network that bridges gaps also overshoots the end of a sheet. This draws such rims back to the cloud."""
    edges = Edges(mesh)
    on_rim = np.unique(edges.starts[edges.rims])
    vertices = mesh.vertices.copy()
    vertices[on_rim] = drawn_in(vertices[on_rim], cloud, RIM_REACH)
    return Mesh(vertices, mesh.triangles)


def without_ripples(mesh: Mesh) -> Mesh:
    """A Wiener filter on an oriented mesh: it removes ripples where they are as weak as noise, so edges stay."""
    mean = neighbour_mean(mesh)

    def blurred(values: np.ndarray) -> np.ndarray:
        for _ in range(ROUNDS):
            values = 0.3 * values + 0.7 * (mean @ values)
        return values

    smooth = blurred(mesh.vertices)
    normals = Mesh(smooth, mesh.triangles).vertex_normals()
    heights = np.einsum("vx,vx->v", mesh.vertices - smooth, normals)
    ripples = heights - blurred(heights)  # what is left is the shrinking of any curved surface
    energy = blurred(ripples**2)
    noise = np.percentile(energy, CALM) + 1e-30
    share = 2 * noise / np.maximum(energy, 2 * noise)
    return Mesh(mesh.vertices - (share * ripples)[:, None] * normals, mesh.triangles)
