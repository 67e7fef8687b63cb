"""The shipped mesher on large scenes: how time and memory grow, and its time beside screened Poisson's."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.gifs_scans import our_mesh
from benchmarks.measure import Row, duration, interleaved, probe, ratio
from benchmarks.meshing_peers import poisson, trimmed, with_normals
from data.meshes import write_mesh
from data.meshes.clouds import Cloud, cloud_of, read_cloud
from models.gifs.clouds import suited_cube
from models.surface import EMPTY, Frame, Mesh, unit
from pipelines import gifs
from tests.jobs import Jobs, outside_path

DENSITY = 10_000  # points on a square metre
NOISE = 0.002  # metres


def scene(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Points and their colours: hilly ground with a ball above each square metre. More points cover more ground."""
    rng = np.random.default_rng(0)
    radius = 0.25
    ball_area = 4 * math.pi * radius**2
    side = math.ceil(math.sqrt(count / DENSITY / (1 + ball_area)))
    on_balls = round(count * ball_area / (1 + ball_area))

    def on_ground(places: np.ndarray) -> np.ndarray:
        return np.column_stack([places, 0.15 * np.sin(2 * places[:, 0]) * np.cos(3 * places[:, 1])])

    ground = on_ground(rng.uniform(0, side, (count - on_balls, 2)))
    centres = on_ground(rng.integers(side, size=(on_balls, 2)) + 0.5) + np.array([0, 0, 2 * radius])
    points = np.concatenate([ground, centres + radius * unit(rng.standard_normal((on_balls, 3)))])
    points += NOISE * rng.standard_normal(points.shape)
    return points, (127.5 + 127 * np.sin(5 * points)).astype(np.uint8)


def growth(device: torch.device) -> Row:
    """The whole `generate` command in one process, from a coloured PLY to another."""
    results = []
    with tempfile.TemporaryDirectory() as scratch, Jobs(Path(scratch)) as jobs:
        for count in (5_000_000, 500_000):
            points, colours = scene(count)
            write_mesh(jobs.folder / f"{count}.ply", Mesh(points, EMPTY.triangles), colours=colours)
            flags = ("--checkpoint", gifs.SHIPPED, "--format", "ply", "--output", "out", "--device", device.type)
            results.append(probe(jobs, "train_gifs.py", "generate", f"{count}.ply", *flags, "--procs", 1))
    large, small = ("{seconds:.0f} s, {mib:,.0f} MiB".format(**seen) for seen in results)
    times = f"{results[0]['seconds'] / results[1]['seconds']:.1f}x the time"
    return Row("A coloured scene of 5 million points", large, f"{small}, a tenth of it", times)


def against_poisson(title: str, cloud: Cloud, sensor: np.ndarray, rounds: int, device: torch.device) -> Iterator[Row]:
    """Poisson's cells are exactly as large as our smallest cubes. Its time includes its normals and its trimming."""
    points = cloud.points
    frame = Frame.around(points)
    cube = suited_cube(frame.to_unit(points))
    depth = math.ceil(math.log2(1.1 / cube))
    model = gifs.load(device=device)

    def with_poisson(facing: np.ndarray | None) -> list[Mesh]:
        mesh = poisson(with_normals(points, 20, facing), depth, cube * 2**depth)
        return trimmed(mesh, points, [cube * frame.scale])

    ways = {
        "ours": lambda: our_mesh(model, cloud),
        "made to agree": lambda: with_poisson(None),
        "that face a known scanner": lambda: with_poisson(sensor),
    }
    seconds = interleaved(ways, rounds, device)
    ours = seconds.pop("ours")
    for normals, theirs in seconds.items():
        baseline = f"{duration(theirs)}, Poisson with normals {normals}"
        yield Row(f"Meshing {title}", duration(ours), baseline, f"{ratio(ours, theirs):.2f}x the time")


def run(device: torch.device) -> Iterator[Row]:
    """This benchmark's rows of the table."""
    room = outside_path("scans/room_scan1.pcd")
    if room is not None:
        cloud = read_cloud(room)
        assert cloud.sensors is not None
        yield from against_poisson("a real room", cloud, cloud.sensors[0], 3, device)
    yield from against_poisson("100,000 made-up points", cloud_of(scene(100_000)[0]), np.array([0, 0, 9.0]), 1, device)
    yield growth(device)
