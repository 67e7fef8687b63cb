"""A mesh from a cloud against Open3D's screened Poisson, the extractor against a plain one, and a large scan."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.measure import Row, demo_run, duration, interleaved, probe, ratio, speed_up
from benchmarks.plain_gifs import plain_extract
from common.errors import require
from common.world import World
from data.gifs.procedural import procedural_shape
from data.meshes import read_mesh
from models.gifs.extraction import Extraction, extract
from models.gifs.scores import score_mesh
from models.surface import Mesh, normalised
from pipelines.gifs.apply import mesh_of
from pipelines.gifs.checkpoint import Net, load_model
from pipelines.gifs.options import Data, ModelOptions
from tests.jobs import Jobs, outside_path

REAL = ("spot.obj", "camelhead.off", "beetle.obj", "lilium.obj", "truck.obj", "chair_model.obj")


def poisson(points: np.ndarray, neighbours: int) -> Mesh:
    """At depth 7, on normals that it estimates and orients, and trimmed where no point is near, so it can be open."""
    o3d = require("open3d", "open3d-cpu")
    cloud = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points))
    cloud.estimate_normals(o3d.geometry.KDTreeSearchParamKNN(neighbours))
    cloud.orient_normals_consistent_tangent_plane(neighbours)
    mesh = o3d.geometry.TriangleMesh.create_from_point_cloud_poisson(cloud, 7, n_threads=torch.get_num_threads())[0]
    distances = np.asarray(o3d.geometry.PointCloud(mesh.vertices).compute_point_cloud_distance(cloud))
    mesh.remove_vertices_by_mask(distances > 3 * np.mean(cloud.compute_nearest_neighbor_distance()))
    return Mesh(np.array(mesh.vertices), np.array(mesh.triangles, np.int64))


def quality(mesh: Mesh, truth: Mesh) -> str:
    """A mesh's main scores, in words."""
    scores = score_mesh(mesh, truth)
    return f"Chamfer {scores['chamfer']:.3f}, F {scores['f_0.005']:.1f}, {scores['boundary_edges']:,} boundary edges"


def against_poisson(name: str, truth: Mesh, net: Net, world: World) -> Row:
    """Poisson gets the better of two neighbourhoods, chosen with the truth in hand and outside its time."""
    cloud = truth.sample(10_000, np.random.default_rng(0))[0]
    neighbours = min((10, 20), key=lambda count: score_mesh(poisson(cloud, count), truth)["chamfer"])
    ways: list[Callable[[], Mesh]] = [
        lambda: mesh_of(net, cloud, ModelOptions().extraction(net, cloud), world),
        partial(poisson, cloud, neighbours),
    ]
    seconds = interleaved({"ours": ways[0], "Poisson": ways[1]}, 3, world.device).values()
    ours, theirs = (f"{duration(time)}, {quality(way(), truth)}" for way, time in zip(ways, seconds, strict=True))
    return Row(f"A mesh from 10,000 points of {name}", ours, f"{theirs}, Poisson", f"{ratio(*seconds):.2f}x the time")


def against_plain(name: str, truth: Mesh, net: Net, world: World) -> Row:
    """Our extractor beside one that takes a cube at a time, on the same network."""
    field = net.field(truth.sample(10_000, np.random.default_rng(0))[0])
    ours = partial(extract, field, Extraction(reach=net.reach, agreement=False, clean=False))
    plain = partial(plain_extract, field, 120)
    areas: list[float] = []
    ways = {
        "ours": lambda: areas.append(ours().areas().sum()),
        "a cube at a time": lambda: areas.append(plain().areas().sum()),
    }
    seconds = interleaved(ways, 1, world.device)
    np.testing.assert_allclose(areas, areas[0], rtol=0.01)
    return speed_up(f"Extraction from the network, {name}", seconds, "ours", "a cube at a time")


def large_scan(name: str, truth: Mesh, run: Path, jobs: Jobs, device: torch.device) -> Row:
    """The whole `generate` command, from a text file."""
    results = []
    for count in (10**6, 10**5):
        np.savetxt(jobs.folder / "scan.xyz", truth.sample(count, np.random.default_rng(0))[0], "%.6f")
        flags = ("--checkpoint", run, "--output", ".", "--device", device.type)
        results.append(probe(jobs, "train_gifs.py", "generate", "scan.xyz", *flags))
        results[-1]["chamfer"] = score_mesh(read_mesh(jobs.folder / "scan.obj"), truth)["chamfer"]
    large, small = ("{seconds:.1f} s, {mib:,.0f} MiB, Chamfer {chamfer:.3f}".format(**seen) for seen in results)
    memory = f"{results[0]['mib'] / results[1]['mib']:.2f}x the memory"
    return Row(f"A million points of {name}", large, f"{small}, a tenth of them", memory)


def run(device: torch.device) -> Iterator[Row]:
    """This benchmark's rows of the table."""
    folder = outside_path("meshes")
    shapes = {name: normalised(read_mesh(folder / name))[0] for name in REAL} if folder else {}
    shapes = shapes or {f"made-up shape {index}": procedural_shape(f"test-{index:05d}") for index in range(3)}
    with tempfile.TemporaryDirectory() as scratch, Jobs(Path(scratch)) as jobs:
        trained = demo_run("train_gifs.py", "demo", "gifs")
        net = load_model(trained, Data(), device).net
        world = World(device=device)
        for name, truth in shapes.items():
            yield against_poisson(name, truth, net, world)
        name, truth = next(iter(shapes.items()))
        yield against_plain(name, truth, net, world)
        yield large_scan(name, truth, trained, jobs, device)
