"""Meshing scans with the shipped model: tiles, strays, noise, scale, and the command from a bare folder."""

import json
import signal

import numpy as np
import pytest
import torch
import trimesh
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from scipy.spatial import KDTree

from benchmarks.gifs_scans import SCANS, given_part, our_mesh, sampled
from benchmarks.meshing_peers import HeldOut
from common.errors import InputError
from data.made_up.scans import scanned_view
from data.meshes import read_mesh, write_mesh
from data.meshes.clouds import cloud_of, read_cloud
from models.gifs.clouds import merged, strays, suited_cube
from models.gifs.exact import Exact
from models.gifs.extraction import Extraction, extract
from models.gifs.network import CloudReader
from models.gifs.polish import polished
from models.gifs.scores import score_mesh
from models.gifs.tiles import extract_near
from models.gifs.topology import Edges, counts, facing
from models.surface import EMPTY, Mesh
from pipelines import gifs
from pipelines.gifs.model import LOADER
from tests.gifs.helpers import SCRIPT, lopsided, real_mesh, sphere, volume
from tests.smoke import INJECT

BALL = sphere(0.5)
# Screened Poisson at its best, from ./run bench gifs_scans.
POISSON_SPOT = {0: 0.0654, 0.0025: 0.0760}  # by the noise
POISSON_ROOM = 92.5


@pytest.fixture(scope="module")
def model():
    return gifs.load()


def points_on(mesh, count, noise=0.0):
    rng = np.random.default_rng(0)
    return mesh.sample(count, rng)[0] + noise * rng.standard_normal((count, 3))


class ExactReader:
    """A perfect network, whose features are the points."""

    def __init__(self, mesh):
        self.exact = Exact(mesh)

    def features(self, points):
        return torch.from_numpy(points)

    def distances(self, features):
        return self.exact.distances(features.numpy())

    def flags(self, _features, points, first, second):
        return self.exact.crosses(points[first], points[second])


def test_following_the_surface_finds_what_a_search_of_all_space_does():
    how = Extraction(60, clean=False)
    everywhere = extract(Exact(lopsided()).field, how)
    near = extract_near(ExactReader(lopsided()), points_on(lopsided(), 1500), how, tile_side=40)
    np.testing.assert_array_equal(near.triangles, everywhere.triangles)
    np.testing.assert_allclose(near.vertices, everywhere.vertices, atol=1e-5)


@pytest.mark.ci
def test_a_tiled_mesh_equals_the_untiled_one(model):
    points = points_on(lopsided(), 1500, noise=0.008)
    reader = CloudReader(model.model.net, merged(points, 0.01))
    how = Extraction(70, adaptive=True)
    tiles = []

    def counted(work, count, _label):
        tiles.append(count)
        return [work(index) for index in range(count)]

    tiled, whole = (extract_near(reader, points, how, counted, side) for side in (25, 192))
    assert min(tiles[:2]) >= 4 and tiles[2:] == [1, 1] and len(whole.triangles) > 5000
    np.testing.assert_array_equal(tiled.triangles, whole.triangles)
    np.testing.assert_allclose(tiled.vertices, whole.vertices, atol=1e-4)


def test_a_noisy_ball_is_closed_and_far_nearer_than_its_points_at_any_scale(model):
    points = points_on(BALL, 4000, noise=0.01)
    mesh = model.reconstruct(points, cube_size=0.03)
    assert counts(mesh)["boundary_edges"] == 0 and volume(mesh) == pytest.approx(volume(BALL), rel=0.02)
    assert Exact(BALL).distances(mesh.vertices).mean() < 0.4 * Exact(BALL).distances(points).mean()
    far_out = model.reconstruct(64 * points + 5e6, cube_size=64 * 0.03)
    assert Exact(mesh).distances((far_out.vertices - 5e6) / 64).max() < 0.002


def test_two_things_a_kilometre_apart_are_both_meshed_in_detail(model):
    points = points_on(BALL, 3000)
    mesh = model.reconstruct(np.vstack([points, points + np.array([1000, 0, 0])]))
    assert (counts(mesh)["pieces"], counts(mesh)["boundary_edges"]) == (2, 0)
    assert Exact(BALL).distances(mesh.vertices[mesh.vertices[:, 0] < 500]).max() < 0.005


def test_strays_are_dropped_but_not_the_sparse_far_parts():
    rng = np.random.default_rng(0)
    ranges, angles = np.meshgrid(1.5 * np.tan(np.linspace(0.1, 1.5, 80)), np.linspace(0, 6.28, 200))  # to 21 m
    floor = np.stack([ranges * np.cos(angles), ranges * np.sin(angles), 0 * ranges], axis=2).reshape(-1, 3)
    found = strays(np.vstack([floor, rng.uniform((-3, -3, 0.5), (3, 3, 3), (60, 3))]))
    assert found[len(floor) :].mean() > 0.9 and found[: len(floor)].sum() == 0


def test_the_cube_follows_the_spacing_and_the_noise():
    flat = np.random.default_rng(0).uniform(-0.5, 0.5, (200_000, 3)) * (1, 1, 0)
    assert suited_cube(flat[:50_000]) == pytest.approx(2 * suited_cube(flat), rel=0.05)
    assert suited_cube(flat + np.random.default_rng(1).normal(0, 0.0045, flat.shape)) > 0.006


def test_max_gap_leaves_a_gap_open_that_is_otherwise_bridged(model):
    points = np.random.default_rng(0).random((3000, 3)) * (1, 1, 0)
    points = points[np.abs(points[:, :2] - 0.5).max(1) > 0.05]
    middle = np.array([[0.5, 0.5, 0]])
    assert Exact(model.reconstruct(points, cube_size=0.025)).distances(middle) < 0.003
    mesh = model.reconstruct(points, cube_size=0.025, max_gap=0.03)
    assert Exact(mesh).distances(middle) > 0.015 and KDTree(points).query(mesh.vertices)[0].max() < 0.0301
    with pytest.raises(InputError, match="--cube-size from"):
        model.reconstruct(points, cube_size=1e-6)


def test_polishing_irons_out_a_noisy_clouds_ripples_and_draws_in_a_rim():
    rng = np.random.default_rng(0)
    rippled = Mesh(BALL.vertices * (1 + 0.004 * rng.standard_normal((len(BALL.vertices), 1))), BALL.triangles)

    def ripple(mesh):
        return np.linalg.norm(mesh.vertices, axis=1).std()

    assert ripple(polished(rippled, points_on(BALL, 4000, noise=0.01), 0.03)) < 0.6 * ripple(rippled)
    np.testing.assert_array_equal(polished(rippled, points_on(BALL, 4000), 0.03).vertices, rippled.vertices)

    heights = BALL.vertices[BALL.triangles, 2].max(1)
    points = points_on(BALL.keeping(heights < 0), 4000)
    overshooting = BALL.keeping(heights < 0.05)
    rim = np.unique(Edges(overshooting).starts[Edges(overshooting).rims])
    gaps = KDTree(points).query(polished(overshooting, points, 0.03).vertices[rim])[0]
    assert KDTree(points).query(overshooting.vertices[rim])[0].max() > 0.03 and gaps.max() < 0.015


def test_an_open_room_faces_its_scanner_and_a_closed_shape_still_faces_out():
    bowl = BALL.keeping(BALL.vertices[BALL.triangles[:, 0], 2] < 0.1)
    inside = np.zeros((1, 3))
    assert volume(facing(bowl, inside)) < 0 < volume(facing(BALL, inside))


def test_a_made_up_scanner_sees_one_side_with_noise_along_its_rays():
    views = [scanned_view(BALL, np.random.default_rng(seed)) for seed in range(6)]
    assert min(view.seen.areas().sum() for view in views) < 0.5 * BALL.areas().sum()
    for view in views:
        assert 0 < np.median(Exact(view.seen).distances(view.points)) < 0.015


def test_generate_needs_no_checkpoint_and_keeps_colours_and_survey_coordinates(jobs):
    points = points_on(BALL, 4000)
    offset = np.array([412_000, 5_412_000, 300])
    colours = np.where(points[:, :1] > 0, [200, 30, 30], [30, 30, 200]).astype(np.uint8)
    write_mesh(jobs.folder / "ball.ply", Mesh(points + offset, EMPTY.triangles), colours=colours)
    output = jobs.start(SCRIPT, "generate", "ball.ply", "--cube-size", 0.04).succeeds().output
    assert "scans-v2.safetensors" in output and "--cube-size 0.04" in output
    theirs = trimesh.load_mesh(jobs.folder / "generated/ball.obj", process=False, maintain_order=True)
    vertices = theirs.vertices - offset
    assert np.abs(np.linalg.norm(vertices, axis=1) - 0.5).max() < 0.005
    clear = np.abs(vertices[:, 0]) > 0.1
    np.testing.assert_array_equal(theirs.visual.vertex_colors[clear, 0], np.where(vertices[clear, 0] > 0, 200, 30))


@pytest.mark.ci
def test_ranks_share_one_scans_tiles_and_a_stopped_command_goes_on(jobs):
    np.save(jobs.folder / "strip.npy", np.random.default_rng(0).random((12_000, 3)) * (1, 0.05, 0))
    command = (SCRIPT, "generate", "strip.npy", "--format", "glb", "--cube-size", 0.003)
    tiles = jobs.start(INJECT, "parts:0", *command, "--output", "one").succeeds().output.count("finished a part")
    assert "finding surfaces" in jobs.start(*command, "--output", "three", "--procs", 3).succeeds().output
    assert jobs.start(INJECT, "parts:2", *command, "--output", "stopped").wait() == 128 + signal.SIGUSR1
    output = jobs.start(INJECT, "parts:0", *command, "--output", "stopped").succeeds().output
    assert output.count("finished a part") == tiles - 2
    assert len({(jobs.folder / name / "strip.glb").read_bytes() for name in ("one", "three", "stopped")}) == 1
    assert counts(read_mesh(jobs.folder / "one/strip.glb"))["pieces"] == 1
    assert not list(jobs.folder.glob("*/.unfinished*"))


@pytest.mark.ci
def test_the_shipped_model_can_be_fine_tuned_and_exported_without_paths(jobs):
    flags = ("--config", "scans-smoke", "--checkpoint", gifs.SHIPPED, "--steps", 2, "--lr", 1e-5)
    jobs.start(SCRIPT, *flags, "--run-dir", "run", "--cache-dir", "private").succeeds()
    jobs.start(SCRIPT, "export", "--checkpoint", "run").succeeds()
    exported = jobs.folder / "run/model.safetensors"
    assert b"private" not in exported.read_bytes() and str(jobs.folder).encode() not in exported.read_bytes()
    trained, loaded, shipped = (gifs.load(name).model.net for name in (jobs.folder / "run", exported, gifs.SHIPPED))
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(loaded.state_dict(), shipped.state_dict(), rtol=0, atol=1e-4)


def test_weights_that_are_foreign_damaged_or_from_the_future_are_refused(tmp_path):
    shipped = LOADER.shipped_files()[gifs.SHIPPED]
    with safe_open(shipped, "pt") as file:
        about = json.loads(file.metadata()["quintet"])
    assert about["version"] == 1 and shipped.stat().st_size < 4e6
    save_file(load_file(shipped), tmp_path / "foreign.safetensors")
    save_file(load_file(shipped), tmp_path / "future.safetensors", {"quintet": json.dumps(about | {"version": 2})})
    (tmp_path / "cut.safetensors").write_bytes(shipped.read_bytes()[:-9])
    for name, words in {"foreign": "other weights", "future": "upgrade", "cut": "damaged"}.items():
        with pytest.raises(InputError, match=words):
            gifs.load(tmp_path / f"{name}.safetensors")


@pytest.mark.slow
def test_spot_is_closed_and_ahead_of_poisson_with_some_noise_and_strays_change_little(model, outside_data):
    spot = real_mesh(outside_data, "spot.obj")
    scores = {noise: score_mesh(our_mesh(model, cloud_of(sampled(spot, noise))), spot) for noise in POISSON_SPOT}
    for noise, poisson in POISSON_SPOT.items():
        assert scores[noise]["chamfer"] < poisson and scores[noise]["boundary_edges"] == 0
    stray = score_mesh(our_mesh(model, cloud_of(sampled(spot, strays=100))), spot)
    assert stray["chamfer"] < 1.1 * scores[0]["chamfer"]


@pytest.mark.slow
def test_the_room_is_ahead_of_poisson(model, outside_data):
    cloud = read_cloud(outside_data("scans") / "room_scan1.pcd")
    split = HeldOut(cloud.points)
    distance = SCANS["room_scan1.pcd"]
    mesh = our_mesh(model, given_part(cloud, split), distance)
    assert split.scores(mesh, distance)["f"] > POISSON_ROOM
