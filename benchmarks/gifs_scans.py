"""The shipped mesher against Open3D's screened Poisson and ball pivoting: on noisy shapes, and on real scans."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.measure import Row
from benchmarks.meshing_peers import HeldOut, Tuned, best_ball_pivoting, best_poisson
from data.gifs.scans import scan_of, with_faces_sampled
from data.made_up.shapes import procedural_shape
from data.meshes import read_mesh
from data.meshes.clouds import Cloud, cloud_of, read_cloud
from models.gifs.clouds import spacing
from models.gifs.scores import score_mesh
from models.gifs.solid import volume
from models.surface import Mesh, normalised
from pipelines import gifs
from pipelines.gifs.apply import made_solid
from tests.jobs import outside_path

SHAPES = ("spot.obj", "camelhead.off", "beetle.obj", "lilium.obj", "truck.obj", "chair_model.obj")
CLOSED = ("spot.obj", "featuretype.STL")
OPEN = ("camelhead.off", "beetle.obj", "lilium.obj")
EARLY = 4  # times a scan's distance, by which a ray must stop short to count as blocked
NOISES = (0, 0.0025, 0.005)
# The distance that each is scored at, in metres: about the gap to the next point that nine points in ten are within.
SCANS = {"milk_cartoon_all_small_clorox.pcd": 0.003, "room_scan1.pcd": 0.05, "pumpAVisualReferenceImage.e57": 0.01}


def scored_shapes() -> dict[str, Mesh]:
    """The six real models in the unit frame, or made-up ones where there is no outside data."""
    folder = outside_path("meshes")
    if folder is None:
        return {f"made-up shape {index}": procedural_shape(f"test-{index:05d}") for index in range(3)}
    return {name: normalised(read_mesh(folder / name))[0] for name in SHAPES}


def sampled(truth: Mesh, noise: float = 0, strays: int = 0) -> np.ndarray:
    """10,000 points with Gaussian noise, and stray ones anywhere in the unit box."""
    rng = np.random.default_rng(0)
    points = truth.sample(10_000, rng)[0]
    return np.concatenate([points + noise * rng.standard_normal(points.shape), rng.uniform(-0.5, 0.5, (strays, 3))])


def our_mesh(model: gifs.Pipeline, cloud: Cloud, max_gap: float | None = None) -> Mesh:
    """What `generate` makes of the cloud."""
    scan = scan_of(cloud, None, "the cloud")
    mesh = model.mesh_in_unit_frame(scan, model.extraction(scan, max_gap=max_gap))
    return Mesh(scan.frame.to_file(mesh.vertices), mesh.triangles)


def poisson_of_shape(truth: Mesh, noise: float) -> Tuned:
    """With the truth in hand, to choose its settings by."""
    points = sampled(truth, noise)
    reaches = [spacing(points) * times for times in (1, 1.5, 2.5)] + [np.inf]
    neighbours = (20, 40) if noise else (10, 20)
    return best_poisson(
        points, None, lambda mesh: -score_mesh(mesh, truth)["chamfer"], neighbours, range(5, 9), reaches
    )


def peers_of_scan(path: Path, distance: float) -> dict[str, Tuned]:
    """Each with normals that face the scanner, and the settings that score best on this very scan."""
    cloud = read_cloud(path)
    split = HeldOut(cloud.points)
    sensor = None if cloud.sensors is None else cloud.sensors[0]

    def f_score(mesh: Mesh) -> float:
        return split.scores(mesh, distance)["f"]

    reaches = [distance * times for times in (0.75, 1, 1.25, 1.5, 2)]
    radii = [[distance / 2 * 2**index for index in range(count)] for count in (2, 3, 4)]
    return {
        "Poisson": best_poisson(split.given, sensor, f_score, (10, 30), (9, 10, 11), reaches),
        "ball pivoting": best_ball_pivoting(split.given, sensor, f_score, radii),
    }


def quality(scores: dict[str, float]) -> str:
    """A mesh's main scores, in words."""
    return f"Chamfer {scores['chamfer']:.4f}, F {scores['f_0.005']:.1f}, {scores['boundary_edges']:,} boundary edges"


def shape_rows(name: str, truth: Mesh, model: gifs.Pipeline) -> Iterator[Row]:
    """One shape at each noise, and then clean but for stray points."""
    ours = {noise: score_mesh(our_mesh(model, cloud_of(sampled(truth, noise))), truth) for noise in NOISES}
    for noise, scores in ours.items():
        peer = poisson_of_shape(truth, noise)
        theirs = score_mesh(peer.mesh, truth)
        baseline = f"{quality(theirs)}, Poisson at depth {peer.settings['depth']}"
        yield Row(f"{name}, noise {noise}", quality(scores), baseline, f"{scores['chamfer'] / theirs['chamfer']:.2f}x")
    stray = score_mesh(our_mesh(model, cloud_of(sampled(truth, strays=100))), truth)
    ratio = f"{stray['chamfer'] / ours[0]['chamfer']:.2f}x"
    yield Row(f"{name}, 1% stray points", quality(stray), f"{quality(ours[0])}, with none", ratio)


def scan_rows(path: Path, distance: float, model: gifs.Pipeline) -> Iterator[Row]:
    """Ours with no flag, beside each peer."""
    cloud = read_cloud(path)
    split = HeldOut(cloud.points)
    assert cloud.sensors is not None
    sensor = cloud.sensors[0]

    def scored(mesh: Mesh) -> str:
        reached = split.scores(mesh, distance)["complete"]
        blocked = split.blocked(mesh, sensor, EARLY * distance)
        return f"reached {reached:.1f}%, blocked {blocked:.2f}%, {len(mesh.triangles):,} triangles"

    ours = scored(our_mesh(model, given_part(cloud, split)))
    for peer, tuned in peers_of_scan(path, distance).items():
        yield Row(f"{path.name} at {distance} m", ours, f"{scored(tuned.mesh)}, {peer} {tuned.settings}", "")


def given_part(cloud: Cloud, split: HeldOut) -> Cloud:
    """The cloud without its held-out points."""
    seen_from = None if cloud.seen_from is None else cloud.seen_from[split.is_given]
    return replace(cloud, points=split.given, colours=None, seen_from=seen_from)


def closing_rows(folder: Path, model: gifs.Pipeline) -> Iterator[Row]:
    """Whether closed shapes come out closed and open ones open, from few points and from their own vertices."""
    for name in (*CLOSED, *OPEN):
        truth, frame = normalised(read_mesh(folder / name))
        clouds = {f"{count:,} points": truth.sample(count, np.random.default_rng(0))[0] for count in (2000, 10_000)}
        clouds["its file"] = frame.to_unit(with_faces_sampled(read_cloud(folder / name)).points)
        for title, points in (clouds | {"its bare vertices": truth.vertices}).items():
            plain, solid = with_solid(model, points)
            ratio = f"volume {volume(solid) / volume(truth):.3f}x" if name in CLOSED else ""
            baseline = f"{'closed' if name in CLOSED else 'open'} in truth"
            yield Row(f"{name}, {title}", quality(score_mesh(plain, truth)), baseline, ratio)


def with_solid(model: gifs.Pipeline, points: np.ndarray) -> tuple[Mesh, Mesh]:
    """What `generate` makes with no flag, and with --watertight."""
    scan = scan_of(cloud_of(points), None, "the cloud")
    how = model.extraction(scan)
    plain = model.mesh_in_unit_frame(scan, how)
    solid = made_solid(plain, scan, how, "the cloud")
    return Mesh(scan.frame.to_file(plain.vertices), plain.triangles), Mesh(
        scan.frame.to_file(solid.vertices), solid.triangles
    )


def cad_rows(folder: Path, model: gifs.Pipeline) -> Iterator[Row]:
    """Noisy scans of machined parts, beside Poisson at its best on each."""
    for path in sorted(folder.glob("*_scan.ply")):
        truth, frame = normalised(read_mesh(path.with_name(path.name.replace("scan", "truth"))))
        points = frame.to_unit(read_cloud(path).points)

        def closeness(mesh: Mesh, truth: Mesh = truth) -> float:
            return -score_mesh(mesh, truth)["chamfer"]

        theirs = score_mesh(best_poisson(points, None, closeness, (30, 60, 120), (5, 6), [0.03]).mesh, truth)
        for flags, mesh in zip(("no flag", "--watertight"), with_solid(model, points), strict=True):
            ours = score_mesh(mesh, truth)
            ratio = f"{ours['chamfer'] / theirs['chamfer']:.2f}x"
            yield Row(f"{path.stem}, {flags}", quality(ours), f"{quality(theirs)}, Poisson", ratio)


def run(device: torch.device) -> Iterator[Row]:
    """This benchmark's rows of the table."""
    model = gifs.load(device=device)
    for name, truth in scored_shapes().items():
        yield from shape_rows(name, truth, model)
    for name, rows in (("meshes", closing_rows), ("cad_scans", cad_rows)):
        folder = outside_path(name)
        if folder is not None:
            yield from rows(folder, model)
    folder = outside_path("scans")
    if folder is not None:
        for name, distance in SCANS.items():
            yield from scan_rows(folder / name, distance, model)
