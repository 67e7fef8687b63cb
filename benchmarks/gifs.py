"""A small shape's mesh: its time beside Open3D's screened Poisson, and the extractor's beside a plain one."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.gifs_scans import our_mesh, sampled, scored_shapes
from benchmarks.measure import Row, demo_run, duration, interleaved, ratio, speed_up
from benchmarks.meshing_peers import poisson, with_normals
from benchmarks.plain_gifs import plain_extract
from data.meshes.clouds import cloud_of
from models.gifs.extraction import Extraction, extract
from models.gifs.network import PairNet
from pipelines import gifs


def against_poisson(name: str, points: np.ndarray, model: gifs.Pipeline) -> Row:
    """At depth 7, whose cells are about the size of our cubes. Its time includes its normals."""
    ways = {
        "ours": lambda: our_mesh(model, cloud_of(points)),
        "Poisson": lambda: poisson(with_normals(points, 20, None), 7),
    }
    ours, theirs = interleaved(ways, 3, model.world.device).values()
    times = f"{ratio(ours, theirs):.2f}x the time"
    return Row(f"A mesh from 10,000 points of {name}", duration(ours), f"{duration(theirs)}, Poisson", times)


def against_plain(name: str, points: np.ndarray, net: PairNet, device: torch.device) -> Row:
    """The paper's coarse-to-fine extractor beside one that takes a cube at a time, on the same network."""
    field = net.field(points)
    ours = partial(extract, field, Extraction(60, reach=net.reach, agreement=False, clean=False))
    plain = partial(plain_extract, field, 60)
    areas: list[float] = []
    ways = {
        "ours": lambda: areas.append(ours().areas().sum()),
        "a cube at a time": lambda: areas.append(plain().areas().sum()),
    }
    seconds = interleaved(ways, 1, device)
    np.testing.assert_allclose(areas, areas[0], rtol=0.01)
    return speed_up(f"Extraction from the network, {name}", seconds, "ours", "a cube at a time")


def run(device: torch.device) -> Iterator[Row]:
    """This benchmark's rows of the table."""
    model = gifs.load(device=device)
    clouds = {name: sampled(truth) for name, truth in scored_shapes().items()}
    for name, points in clouds.items():
        yield against_poisson(name, points, model)
    demo = gifs.load(demo_run("train_gifs.py", "demo", "gifs"), device)  # the shipped one sees only near points
    yield against_plain(*next(iter(clouds.items())), demo.model.net, device)
