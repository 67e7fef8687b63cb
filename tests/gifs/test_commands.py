"""`generate` and `evaluate`, as real processes."""

import gzip
import json
import shutil

import numpy as np
import pytest
import torch
import trimesh

from data.meshes import read_mesh, write_mesh
from models.gifs.exact import Exact
from models.gifs.topology import counts
from models.surface import Mesh
from pipelines.gifs.model import load_model
from tests.gifs.helpers import SCRIPT, lopsided, original_checkpoint, volume
from tests.jobs import ROOT, Jobs, load_last, metrics

FIXTURES = ROOT / "tests/fixtures"
SCALE, OFFSET = 37.0, np.array([412_345.0, 5_412_345, 250])
CLOUD = lopsided().sample(3000, np.random.default_rng(0))[0]
pytestmark = [pytest.mark.ci, pytest.mark.xdist_group("gifs commands")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with Jobs(tmp_path_factory.mktemp("gifs")) as jobs:
        flags = ("--steps", 250, "--cubes", 6000, "--eval-every", 250, "--save-every", 250, "--lr-decay", "linear")
        jobs.start(SCRIPT, "--config", "smoke", *flags, "--lr", 0.01, "--run-dir", "run").succeeds()
    return jobs.folder / "run"


@pytest.fixture
def generate(jobs, model):
    return lambda *flags: jobs.start(
        SCRIPT, "generate", "--checkpoint", model, "--output", "out", "--resolution", 60, *flags
    )


@pytest.mark.parametrize("kind", ["obj", "ply"])
def test_a_survey_scan_comes_back_oriented_in_its_own_frame(jobs, generate, kind):
    rows = np.vstack([SCALE * CLOUD + OFFSET, SCALE * CLOUD[:5] + OFFSET, np.full((2, 3), np.nan), np.zeros(3)])
    np.savetxt(jobs.folder / "my scan.csv", rows, "%.4f", ",", "\r\n", header="x,y,z", comments="")
    output = generate("my scan.csv", "--format", kind, "--refine", 2 * (kind == "ply")).succeeds().output
    assert "dropped 2 not finite, 5 duplicates, 1 stray" in output and "0 non manifold edges" in output
    theirs = trimesh.load_mesh(jobs.folder / f"out/my scan.{kind}", process=False)
    mesh = Mesh((theirs.vertices - OFFSET) / SCALE, theirs.faces)
    assert Exact(lopsided()).distances(mesh.vertices).mean() < 0.002 and Exact(mesh).distances(CLOUD).mean() < 0.002
    assert volume(mesh) == pytest.approx(volume(lopsided()), rel=0.05)
    assert (jobs.folder / "out/my scan_preview.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("flags", "words"), [((), "dropped 6 stray"), (("--outliers", 2), "outliers")])
def test_stray_points_are_dropped_and_counted(jobs, generate, flags, words):
    np.save(jobs.folder / "a.npy", np.vstack([CLOUD, np.random.default_rng(0).uniform(2, 5, (6, 3))]))
    assert "dropped" not in generate("a.npy", "--keep-strays").succeeds().output
    assert words in generate("a.npy", *flags).succeeds().output
    assert Exact(lopsided()).distances(read_mesh(jobs.folder / "out/a.obj").vertices).max() < 0.03


def test_a_dense_scan_is_thinned_and_a_prepared_one_keeps_its_frame(jobs, generate):
    np.save(jobs.folder / "dense.npy", lopsided().sample(200_000, np.random.default_rng(0))[0])
    (jobs.folder / "shirt").mkdir()
    arrays = {"point_cloud": 0.8 * CLOUD + 0.05, "compressed_occupancies": np.zeros(1, np.uint8)}
    np.savez(jobs.folder / "shirt/voxelized_point_cloud_256res_3000points.npz", **arrays)
    generate("dense.npy", "shirt").succeeds()
    dense, shirt = (read_mesh(jobs.folder / f"out/{name}.obj") for name in ("dense", "shirt"))
    for vertices in (dense.vertices, (shirt.vertices - 0.05) / 0.8):
        assert Exact(lopsided()).distances(vertices).mean() < 0.002
    assert counts(dense)["pieces"] == 2


def test_no_file_is_overwritten_but_our_own(jobs, generate):
    np.save(jobs.folder / "a.npy", CLOUD)
    trimesh.PointCloud(CLOUD).export(jobs.folder / "a.ply")
    for _ in range(2):
        generate("a.npy", "a.ply", "--procs", 3).succeeds()
    assert sorted(path.name for path in jobs.folder.glob("out/*.obj")) == ["a-2.obj", "a.obj"]
    generate("a.ply", "--format", "ply", "--output", ".").fails(2, "a.ply", "is an input")


def test_bad_clouds_are_refused_before_any_work(jobs, generate):
    np.save(jobs.folder / "good.npy", CLOUD)
    np.save(jobs.folder / "same.npy", np.ones((500, 3)))
    generate("good.npy", "same.npy").fails(2, "same.npy", "1 usable points")
    generate("nowhere.xyz").fails(2, "nowhere.xyz")
    assert not (jobs.folder / "out").exists()
    jobs.start(SCRIPT, "generate", "good.npy", "--checkpoint", ".").fails(2, "holds no checkpoint")


@pytest.mark.parametrize("flat", [(1, 1, 0), (1, 0, 0)], ids=["plane", "line"])
def test_a_degenerate_cloud_does_not_crash(jobs, generate, flat):
    np.save(jobs.folder / "a.npy", np.random.default_rng(0).random((2000, 3)) * flat)
    generate("a.npy").succeeds()
    if sum(flat) == 2:
        assert Exact(read_mesh(jobs.folder / "out/a.obj")).distances(np.load(jobs.folder / "a.npy")).mean() < 0.002


def test_the_test_split_is_shared_among_ranks(jobs, generate):
    generate("--procs", 2).succeeds()
    generate("--output", "alone").succeeds()
    two, one = (
        {path.name: path.read_bytes() for path in jobs.folder.glob(f"{name}/[!.]*")} for name in ("out", "alone")
    )
    assert len(one) == 6 and two == one


def test_evaluate_on_a_users_meshes(jobs, model):
    write_mesh(jobs.folder / "mine/$a$.obj", Mesh(SCALE * lopsided().vertices + OFFSET, lopsided().triangles))
    (jobs.folder / "mine/broken.off").write_text("OFF\n1")
    (jobs.folder / "mine/!first.obj").touch()
    flags = ("--data-dir", "mine", "--num-points", 3000, "--resolution", 60, "--score-samples", 30_000, "--output", ".")
    assert "broken.off" in jobs.start(SCRIPT, "evaluate", "--checkpoint", model, *flags).succeeds().output
    result = json.loads((jobs.folder / "eval.json").read_text())
    mesh, cloud, floor = (result["scores"][name]["chamfer"] for name in ("mesh", "input cloud", "floor"))
    assert floor == pytest.approx(1e4 * lopsided().areas().sum() / (np.pi * 30_000), rel=0.05)
    assert floor < mesh < cloud / 2 and result["settings"]["samples"] == 30_000 and "chamfer" in result["conventions"]
    assert not (jobs.folder / "mine/prepared").exists()


def test_a_dead_head_is_reported_and_so_is_its_empty_mesh(jobs):
    job = jobs.start(SCRIPT, "--config", "grid-smoke", "--heads", "relu", "--lr", 0.3, "--run-dir", "run").succeeds()
    assert "head is dead" in job.output
    np.save(jobs.folder / "a.npy", CLOUD)
    job = jobs.start(SCRIPT, "generate", "a.npy", "--checkpoint", "run", "--resolution", 12).succeeds()
    assert "is empty" in job.output


def test_training_goes_on_from_the_originals_experiment(jobs):
    weights = original_checkpoint(jobs.folder / "experiments/cars/checkpoints/checkpoint_0h:1m:0s_60.0.tar")
    flags = ("--config", "grid-smoke", "--exp_name", "cars", "--input_res", 64, "--global-batch", 1, "--n-val", 1)
    assert "3,682,146" in jobs.start(SCRIPT, *flags, "--steps", 1, "--lr", 0).succeeds().output
    ours = load_last(jobs.folder / "experiments/cars")["state"]["net"]
    assert torch.equal(ours["stages.2.0.weight"], weights["module.conv_1.weight"])


@pytest.mark.parametrize("preset", ["smoke", "grid-smoke"])
def test_version_1_checkpoints_still_predict_and_resume(jobs, preset):
    (path := jobs.folder / "run/checkpoints/step_00000020.pt").parent.mkdir(parents=True)
    path.write_bytes(gzip.decompress((FIXTURES / f"gifs_v1_{preset}.pt.gz").read_bytes()))
    then = np.load(FIXTURES / "gifs_v1_outputs.npz")
    distances, flags = load_model(path).net.field(then["cloud"])(then["points"])
    np.testing.assert_allclose([distances[:8], flags(np.arange(8), np.arange(8, 16))], then[preset], atol=1e-5)
    shutil.copytree(FIXTURES / "gifs_v1_prepared", jobs.folder / "data")
    flags = ("--data-dir", "data", "--n-val", 0, "--n-test", 0, "--num-points", 100, "--pairs", 100, "--steps", 21)
    jobs.start(SCRIPT, "--config", preset, "--run-dir", "run", *flags).succeeds()
    assert [line["step"] for line in metrics(jobs.folder / "run")] == [21]
