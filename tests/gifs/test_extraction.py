"""The extractor and the scores, with exact distances and flags in place of a network."""

import math
from itertools import product

import numpy as np
import pytest
import trimesh

from benchmarks.plain_gifs import plain_extract
from models.gifs.cubes import CORNERS, LABELS, SEPARATES, TRIANGLES
from models.gifs.exact import Exact
from models.gifs.extraction import Extraction, extract, refined, triangulate
from models.gifs.labelling import own_labellings
from models.gifs.lattice import STRIDES, Lattice
from models.gifs.scores import score_cloud, score_mesh
from models.gifs.topology import cleaned, counts, oriented
from models.surface import EMPTY, Mesh, joined, unit
from tests.gifs.helpers import lopsided, real_mesh, sphere, volume

PAPER = {"agreement": False, "clean": False}
CLOSED = {"boundary_edges": 0, "non_manifold_edges": 0, "clashing_edges": 0}


def test_the_case_table_never_cracks():
    """Random signs inside a constant border. Each cube knows its labels only up to a flip."""
    signs = np.pad(np.random.default_rng(0).integers(0, 2, (11, 11, 11)), 1)
    places = np.array(list(product(range(12), repeat=3)))
    labels = signs[tuple((places[:, None] + CORNERS).transpose(2, 0, 1))]
    cases = (labels ^ labels[:, :1]) @ 2 ** np.arange(8) // 2
    assert len(set(cases)) == 128 and (TRIANGLES[..., 0] >= 0).sum() == 432
    mesh = oriented(triangulate(Lattice(12), places @ STRIDES, np.ones((len(places), 8)), cases))
    assert counts(mesh).items() >= CLOSED.items()


def test_a_labelling_is_the_cheapest_of_all():
    flags = np.random.default_rng(0).random((50, 28), np.float32)
    pairs = [(i, j) for i in range(8) for j in range(i + 1, 8)]

    def cost(labels, b):
        return sum(chance if labels[i] == labels[j] else 1 - chance for (i, j), chance in zip(pairs, b, strict=True))

    for case, b in zip(own_labellings(flags), flags.tolist(), strict=True):
        assert cost(LABELS[case], b) == pytest.approx(min(cost(labels, b) for labels in product((0, 1), repeat=8)))
    assert own_labellings(np.full((1, 28), 0.5, np.float32)) == 0 and own_labellings(SEPARATES).tolist() == [
        *range(128)
    ]


def test_a_cut_cube_with_distances_of_zero_keeps_its_triangles():
    mesh = triangulate(Lattice(12), np.array([0]), np.zeros((1, 8)), np.array([1]))
    assert len(mesh.triangles) == 1 and mesh.areas()[0] > 0


@pytest.mark.parametrize("settings", [PAPER, {}], ids=["paper", "default"])
def test_nested_spheres(settings):
    radii = np.array([0.2, 0.3, 0.4])
    mesh = extract(Exact(joined([sphere(radius, 5) for radius in radii])).field, Extraction(64, **settings))
    assert counts(mesh).items() >= (CLOSED | {"pieces": 3}).items()
    assert trimesh.Trimesh(*mesh, process=False).euler_number == 6
    assert mesh.areas().sum() == pytest.approx(4 * math.pi * (radii**2).sum(), rel=0.002)
    assert np.abs(np.linalg.norm(mesh.vertices, axis=1)[:, None] - radii).min(1).max() < 3e-4
    assert volume(mesh) == pytest.approx(4 / 3 * math.pi * (radii**3).sum(), rel=0.005)  # so all face outwards


def test_a_disc_stays_open():
    angles, u = np.linspace(0, 2 * math.pi, 200, endpoint=False), unit(np.array([2.0, -1, 0]))
    rim = 0.4 * (np.outer(np.cos(angles), u) + np.outer(np.sin(angles), np.cross(unit(np.array([1.0, 2, 3])), u)))
    exact = Exact(Mesh(np.vstack([rim, [0, 0, 0]]), np.array([(i, (i + 1) % 200, 200) for i in range(200)])))
    mesh = extract(exact.field, Extraction(64, **PAPER))
    assert counts(mesh)["pieces"] == 1 and counts(mesh)["boundary_edges"] > 100
    assert mesh.areas().sum() == pytest.approx(math.pi * 0.16, rel=0.02)
    assert exact.distances(mesh.vertices).max() < 0.6 * Lattice(64).step


def test_walls_in_the_lattices_planes_come_out_once():
    box = trimesh.creation.box()
    mesh = extract(Exact(Mesh(box.vertices, box.faces)).field, Extraction(60, **PAPER))
    assert mesh.areas().sum() == pytest.approx(6, rel=0.04)


@pytest.mark.parametrize(
    "name", ["beetle.obj", "lilium.obj", "camelhead.off", "chair_model.obj", "spot.obj", "truck.obj", "cornell_box.obj"]
)
def test_real_meshes_come_near_the_sampling_floor(outside_data, name):
    truth = real_mesh(outside_data, name)
    scores = score_mesh(extract(Exact(truth).field, Extraction(**PAPER)), truth)
    assert scores["chamfer"] <= 1.35 * score_mesh(truth, truth)["chamfer"]
    assert scores["non_manifold_edges"] == 0 and (name != "spot.obj" or scores["boundary_edges"] == 0)
    assert scores["clashing_edges"] < 0.02 * scores["triangles"]


def test_a_plain_loop_over_cubes_gives_the_same_mesh():
    exact, asked = Exact(lopsided()), []

    def field(points):
        distances, flags = exact.field(points)
        return distances, lambda p, q: asked.extend(map(bytes, points[p] + 1j * points[q])) or flags(p, q)

    ours, plain = extract(field, Extraction(24, **PAPER)), plain_extract(exact.field, 24)
    centres = [np.unique(mesh.vertices[mesh.triangles].mean(1).round(5), axis=0) for mesh in (ours, plain)]
    np.testing.assert_allclose(*centres, atol=2e-5)
    assert len(set(asked)) == len(asked) > 0  # and no pair was asked about twice


def test_agreement_mends_noisy_flags():
    exact, rng = Exact(sphere(0.4)), np.random.default_rng(0)

    def field(points):
        distances, flags = exact.field(points)
        return distances, lambda p, q: (0.3 + 0.4 * flags(p, q) + rng.normal(0, 0.3, len(p))).clip(0, 1)

    alone, agreed = (counts(extract(field, Extraction(32, agreement=on, clean=False))) for on in (False, True))
    assert alone["boundary_edges"] > 500 and agreed["boundary_edges"] < alone["boundary_edges"] / 10


def test_agreement_spares_a_wire_thinner_than_a_cube():
    rod = trimesh.creation.cylinder(0.004, segment=[[-0.45, -0.3, -0.2], [0.45, 0.35, 0.1]])
    truth = Mesh(np.array(rod.vertices), np.array(rod.faces))
    alone, agreed = (extract(Exact(truth).field, Extraction(agreement=on, clean=False)) for on in (False, True))
    assert Exact(agreed).distances(alone.vertices).max() < 3 * Lattice(120).step  # two cubes, and one across


def test_no_surface_gives_an_empty_mesh():
    for distance in (1.0, 0.0):
        mesh = extract(lambda x, u=distance: (np.full(len(x), u), lambda p, _: 0.0 * p), Extraction(16, refine=2))
        assert mesh.triangles.shape == (0, 3)


def test_cleaning_closes_pinholes_and_drops_crumbs_but_keeps_rims():
    ball = sphere(0.4)
    centres = ball.vertices[ball.triangles].mean(1)
    bowl = ball.keeping(centres[:, 2] < 0.3)
    holed = bowl.keeping(np.arange(len(bowl.triangles)) != bowl.vertices[bowl.triangles, 2].sum(1).argmin())
    crumb = Mesh(np.eye(3) * 0.001 + (0, 0, -0.405), np.array([[0, 1, 2]]))
    mended = counts(cleaned(joined([holed, crumb])))
    assert (mended["pieces"], mended["boundary_edges"]) == (1, counts(bowl)["boundary_edges"])


def test_trimming_takes_rims_back_to_the_cloud_and_spares_gaps_and_sparse_parts():
    ball, rng = sphere(0.4), np.random.default_rng(0)
    bowl = Exact(ball.keeping(ball.vertices[ball.triangles, 2].mean(1) < 0.2))
    x, _, z = (cloud := ball.sample(40_000, rng)[0]).T
    cloud = cloud[(z < 0.1) & (z > -0.39) & ((x > -0.2) | (rng.random(len(x)) < 0.1))]
    mesh = extract(bowl.field, Extraction(), cloud)
    assert mesh.vertices[mesh.vertices[:, 0] > 0, 2].max() < 0.115 and mesh.vertices[:, 2].min() < -0.399
    assert Exact(mesh).distances(ball.vertices[ball.vertices[:, 2] < 0.03]).max() < 0.002


def test_orienting_undoes_random_flips():
    ball = lopsided()
    flips = np.random.default_rng(0).random((len(ball.triangles), 1)) < 0.5
    mesh = oriented(Mesh(ball.vertices, np.where(flips, ball.triangles[:, ::-1], ball.triangles)))
    assert np.array_equal(mesh.triangles, ball.triangles)


def test_refinement_moves_a_mesh_onto_the_surface():
    exact, start = Exact(sphere(0.4, 5)), sphere(0.403)
    assert exact.distances(refined(start, exact.field, 10, 0.01).vertices).mean() < 3e-4


def test_scores_follow_the_sampling_formulas():
    truth = sphere(0.4)
    area, floor = truth.areas().sum(), score_mesh(truth, truth)
    assert floor["chamfer"] == pytest.approx(1e4 * area / (math.pi * 1e5), rel=0.02)
    assert floor["f_0.005"] == pytest.approx(100 * (1 - math.exp(-math.pi * 0.005**2 * 1e5 / area)), abs=0.3)
    assert floor["normal_consistency"] > 0.998
    cloud = score_cloud(truth.sample(10_000, np.random.default_rng(1))[0], truth)
    assert cloud["chamfer"] == pytest.approx(1e4 * area / math.pi * (1e-4 + 1e-5) / 2, rel=0.03)
    larger = score_mesh(sphere(0.42), truth)  # which is not rescaled
    assert larger["chamfer"] == pytest.approx(1e4 * 0.02**2 + floor["chamfer"], rel=0.01) and larger["f_0.01"] == 0
    assert score_mesh(EMPTY, truth)["chamfer"] == pytest.approx(1e4 * 0.4**2, rel=0.01)
