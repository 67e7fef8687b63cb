"""Splitting and preparing, on real files."""

import os
import shutil
import signal
import sys

import numpy as np
import pytest
import trimesh

from common.errors import InputError
from data.gifs.dataset import split_shapes
from data.meshes import read_mesh, write_mesh
from models.gifs.exact import Exact
from models.surface import Mesh
from pipelines.gifs.options import Data
from tests.gifs.helpers import SCRIPT, lopsided
from tests.jobs import metrics, snapshot, wait_until
from tests.samples import write_meshes

SMALL = ("--pairs", 400, "--num-points", 500, "--input-res", 8)
CLOUD = "voxelized_point_cloud_8res_500points.npz"


def write_shapenet(folder, count=10):
    for index in range(count):
        write_mesh(folder / f"car {index}" / "model.obj", Mesh(3 * lopsided().vertices + index, lopsided().triangles))
    return folder


def names(splits):
    return [[shape.name for shape in shapes] for shapes in splits.values()]


def prepared(folder):
    return {path.relative_to(folder): dict(np.load(path)) for path in folder.rglob("*.npz")}


def test_prepared_files_are_the_originals(jobs):
    data = write_shapenet(jobs.folder / "my cars")
    flags = ("--data_dir", "my cars", "--input_data_glob", "/*/model.obj", "--split_file", "split.npz", *SMALL)
    jobs.start(SCRIPT, "prepare", *flags).succeeds()
    split = np.load(jobs.folder / "split.npz")
    assert [len(split[name]) for name in ("train", "val", "test")] == [7, 1, 2] and split["val"] == "my cars/car 7"

    scaled = trimesh.load_mesh(data / "car 4/model_scaled.off", process=False)
    np.testing.assert_allclose(scaled.triangles, lopsided().vertices[lopsided().triangles], atol=1e-7)
    cloud, labels, exact = np.load(data / "car 4" / CLOUD), np.load(data / "car 4/labels_gifs.npz"), Exact(lopsided())
    assert exact.distances(cloud["point_cloud"]).max() < 1e-6
    assert (cloud["bb_min"], cloud["bb_max"], cloud["res"]) == (-0.5, 0.5, 8)
    nodes = np.stack(np.meshgrid(*[np.linspace(-0.5, 0.5, 8)] * 3, indexing="ij"), -1).reshape(-1, 1, 3)
    nearest = np.linalg.norm(nodes - cloud["point_cloud"], axis=2).argmin(0)
    assert np.unpackbits(cloud["compressed_occupancies"]).nonzero()[0].tolist() == sorted(set(nearest))
    assert [labels[key].shape[1] for key in ("pairs", "grid_coords", "df", "labels")] == [6, 6, 2, 1]
    assert np.array_equal(labels["grid_coords"], 2 * labels["pairs"][:, [2, 1, 0, 5, 4, 3]])
    np.testing.assert_allclose(labels["df"].ravel(), exact.distances(labels["pairs"].reshape(-1, 3)), atol=1e-6)

    before = snapshot(data)
    jobs.start(SCRIPT, "prepare", *flags).succeeds()
    assert snapshot(data) == before


@pytest.mark.ci
def test_chunks_workers_and_a_kill_give_the_same_files(jobs):
    whole, chunked, killed = (write_meshes(jobs.folder / name, 12) for name in ("whole", "chunked", "killed"))
    jobs.start(SCRIPT, "prepare", "--data-dir", whole, *SMALL).succeeds()
    for chunk in range(3):
        flags = ("--num_chunks", 3, "--current_chunk", chunk, "--num_cpus", 2, "--procs", 1 + chunk % 2)
        jobs.start(SCRIPT, "prepare", "--data-dir", chunked, *SMALL, *flags).succeeds()
        assert len(prepared(chunked)) == 2 * 4 * (chunk + 1)
    job = jobs.start(sys.executable, SCRIPT, "prepare", "--data-dir", killed, *SMALL, "--num-cpus", 2)
    wait_until(lambda: any(killed.glob("prepared/001*/*.off")))
    os.kill(job.pid, signal.SIGKILL)
    jobs.assert_none_left(30)
    jobs.start(SCRIPT, "prepare", "--data-dir", killed, *SMALL).succeeds()
    for other in (chunked, killed):
        np.testing.assert_equal(prepared(other), prepared(whole))


@pytest.mark.ci
def test_jobs_that_start_together_share_the_work_safely(jobs):
    data = write_meshes(jobs.folder / "data", 30)
    for job in [jobs.start(SCRIPT, "prepare", "--data-dir", data, *SMALL) for _ in range(3)]:
        assert "30 shapes are ready" in job.succeeds().output
    assert len(prepared(data)) == 60


@pytest.mark.ci
def test_a_bad_mesh_is_listed_and_left_out_until_it_is_mended(jobs):
    data = write_meshes(jobs.folder / "data", 5)
    (data / "000.obj").write_text("v 0 0 0\nv 1 1 1\nv 2 2 2\nf 1 2 3")  # shares its stem with 000.ply
    (data / "001.stl").write_bytes(b"\1" * 200)
    output = jobs.start(SCRIPT, "prepare", "--data-dir", data, "--split-file", "split.npz", *SMALL).succeeds().output
    assert "000.obj has no triangle with an area" in output and "001.stl" in output and "no shape is in val" in output
    assert sum(map(len, np.load(jobs.folder / "split.npz").values())) == 5
    train = (SCRIPT, "--config", "smoke", "--data-dir", data, "--steps", 1, "--n-val", 1, "--n-test", 0)
    assert "4 train" in jobs.start(*train).succeeds().output
    write_mesh(data / "000.obj", lopsided())
    assert "5 train" in jobs.start(*train, "--run-dir", "mended").succeeds().output
    jobs.start(SCRIPT, "prepare", "--data-dir", data, *SMALL).succeeds()
    assert len(read_mesh(data / "prepared/000.obj/000_scaled.off").triangles) == len(lopsided().triangles)


def test_the_split_is_in_order_and_by_class(tmp_path):
    for name, count in (("b", 5), ("a", 10)):
        write_shapenet(tmp_path / name, count)
    train, val, test = names(split_shapes(Data(data_dir=tmp_path, class_folders="/*/", r_val=0.2, r_test=0.1)))
    assert (len(train), val, test) == (11, ["a/car 7", "a/car 8", "b/car 4"], ["a/car 9"])
    with pytest.raises(InputError, match="more than the 15"):
        split_shapes(Data(data_dir=tmp_path, n_val=10, n_test=10))


def test_a_split_made_elsewhere_finds_its_shapes(tmp_path):
    data = write_shapenet(tmp_path / "cars", 3)
    np.savez(
        tmp_path / "split.npz", train=["datasets/shapenet/car 2/", r"C:\x\car 0"], val=np.array([]), test=["car 1"]
    )
    splits = split_shapes(Data(data_dir=data, split_file=tmp_path / "split.npz"))
    assert names(splits) == [["car 2", "car 0"], [], ["car 1"]]


@pytest.fixture
def theirs(jobs):
    """As the original leaves a data set: float64, at another resolution, and with no record of ours."""
    data = write_shapenet(jobs.folder / "datasets/cars", 4)
    jobs.start(SCRIPT, "prepare", "--data-dir", data, *SMALL, "--input-res", 16).succeeds()
    for path in data.rglob("*.npz"):
        np.savez(path, **{key: x.astype("f8") if x.dtype == "f4" else x for key, x in np.load(path).items()})
    for record in data.rglob("prepared.json"):
        record.unlink()
    return data


@pytest.mark.parametrize("with_meshes", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.ci
def test_the_originals_data_config_and_commands(jobs, theirs, with_meshes):
    for mesh in [] if with_meshes else theirs.rglob("model.obj"):
        mesh.unlink()
    np.savez(jobs.folder / "split.npz", **{
        name: [f"datasets/cars/car {index}" for index in indices]
        for name, indices in (("train", (0, 1)), ("val", (2,)), ("test", (3,)))
    })  # fmt: skip
    (jobs.folder / "cars.txt").write_text(
        "exp_name = cars\ndata_dir = datasets/cars/\nsplit_file = split.npz\ninput_data_glob = /*/model.obj\n"
        "sample_std_dev = [0.08, 0.02, 0.003]\nsample_ratio = [0.7, 0.2, 0.1]\nbatch_size = 2\n"
        "input_res = 8\nnum_points = 500\nnum_sample_points_generation = 50000\n"
    )
    before, config = snapshot(theirs), ("--config", "cars.txt")
    jobs.start(SCRIPT, "prepare", *config).succeeds()
    flags = ("--num_epochs", 3, "--optimizer", "RMSprop", "--lr", "1e-5", "--num_sample_points_training", 50)
    job = jobs.start(SCRIPT, *config, *flags, "--widths", 4, 4, "--val-resolution", 12).succeeds()
    assert "sample_ratio in cars.txt is ignored" in job.output
    assert [(line["step"], line["lr"]) for line in metrics(jobs.folder / "experiments/cars")] == [(3, 1e-5)]
    jobs.start(SCRIPT, "generate", *config, "--resolution", 12).succeeds()
    assert (jobs.folder / "experiments/cars/generated/car 3.obj").exists()
    assert snapshot(theirs) == before


def test_a_missing_key_is_named_with_its_file(jobs, theirs):
    np.savez(theirs / "car 1/labels_gifs.npz", pairs=np.zeros((5, 6)), df=np.zeros((5, 2)))
    flags = ("--config", "grid-smoke", "--data-dir", theirs, "--n-val", 1, "--n-test", 0)
    jobs.start(SCRIPT, *flags).fails(2, "car 1/labels_gifs.npz", "'labels'")


@pytest.mark.ci
def test_prepared_files_can_stay_apart_and_serve_alone(jobs):
    data = write_meshes(jobs.folder / "data", 8)
    before = snapshot(data)
    train = (SCRIPT, "--config", "grid-smoke", "--steps", 2)
    jobs.start(*train, "--data-dir", data, "--prepared-dir", "apart", "--run-dir", "first").succeeds()
    assert snapshot(data) == before
    shutil.rmtree(data)
    jobs.start(*train, "--data-dir", "apart", "--n-test", 0, "--run-dir", "second").succeeds()
    assert metrics(jobs.folder / "second") == metrics(jobs.folder / "first")
