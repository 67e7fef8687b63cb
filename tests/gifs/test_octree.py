"""Cubes of several sizes: with perfect answers the mesh has no seam, and the shipped model needs fewer of them."""

import numpy as np
import pytest
import torch
import trimesh

from models.gifs.exact import Exact
from models.gifs.extraction import Extraction
from models.gifs.lattice import STRIDES, Lattice, indices
from models.gifs.octree import Coarsening, Octree, leaves_of
from models.gifs.tiles import extract_near
from models.gifs.topology import counts, is_closed
from models.surface import Mesh, unit
from pipelines import gifs
from tests.gifs.helpers import sphere, volume

BALL = sphere(0.5)


def thinning_out(mesh, count, seed, fold=300):
    """Its density falls `fold` times along a random direction."""
    rng = np.random.default_rng(seed)
    points = mesh.sample(count, rng)[0]
    along = points @ unit(rng.standard_normal(3))
    return points[rng.random(count) < fold ** -((along - along.min()) / np.ptp(along))]


def to_torus(points):
    """The signed distance."""
    return np.hypot(np.hypot(points[:, 0], points[:, 1]) - 0.33, points[:, 2]) - 0.15


class TorusReader:
    """A perfect network. Its flags come from an inside, so all cubes agree and any crack is the extractor's."""

    def features(self, points):
        return torch.from_numpy(to_torus(points))

    def distances(self, features):
        return features.abs().numpy()

    def flags(self, features, _points, first, second):
        return (features[first] * features[second] < 0).numpy()


@pytest.mark.parametrize("seed", range(4))
def test_a_torus_of_any_density_is_a_torus_in_any_tiles(seed):
    theirs = trimesh.creation.torus(0.33, 0.15, 64, 32)
    torus = Mesh(np.array(theirs.vertices), np.array(theirs.faces))
    points = thinning_out(torus, 15_000, seed)
    how = Extraction(120, clean=False, adaptive=True, agreement=seed % 2 == 0)
    tiled, whole = (extract_near(TorusReader(), points, how, tile_side=side) for side in (25, 192))
    np.testing.assert_array_equal(tiled.triangles, whole.triangles)

    judged = trimesh.Trimesh(*whole, process=False)
    assert judged.is_volume and judged.euler_number == 0 and np.abs(to_torus(whole.vertices)).max() < 0.01
    assert np.percentile(whole.areas(), 99.5) > 10 * np.median(whole.areas())


def test_all_nodes_of_a_leaf_agree_on_its_size():
    lattice = Lattice(64)
    octree = Octree(lattice, Coarsening(thinning_out(BALL, 20_000, 0), lattice.step))
    nodes = np.indices((64, 64, 64)).reshape(3, -1).T @ STRIDES
    sizes = octree.sizes_at(nodes)
    leaves, first, members = np.unique(leaves_of(nodes, sizes), return_index=True, return_counts=True)
    assert set(sizes) == {1, 2, 4, 8} and not (indices(leaves) % sizes[first, None]).any()
    np.testing.assert_array_equal(members, sizes[first].astype(int) ** 3)


def test_a_ball_that_thins_out_a_hundredfold_is_closed_and_keeps_its_size():
    mesh = gifs.load().reconstruct(thinning_out(BALL, 40_000, 0, fold=100), cube_size=0.0125)
    assert is_closed(counts(mesh)) and volume(mesh) == pytest.approx(volume(BALL), rel=0.01)


def test_a_wall_gets_large_triangles_but_its_rim_and_a_bump_on_it_small_ones():
    points = np.random.default_rng(0).uniform(-0.5, 0.5, (15_000, 3))
    points[:, 2] = 0.06 * np.exp(-np.square(points[:, :2] / 0.06).sum(1))
    mesh = gifs.load().reconstruct(points, cube_size=0.0125)
    outwards = np.abs(mesh.vertices[mesh.triangles].mean(1)[:, :2]).max(1)
    bump, wall, rim = (
        np.median(mesh.areas()[(low < outwards) & (outwards < high)])
        for low, high in ((0, 0.06), (0.2, 0.4), (0.492, 1))
    )
    assert wall > 2.5 * max(bump, rim) and Exact(mesh).distances(points).max() < 0.01
