"""Closed meshes: sparse and noisy clouds, --watertight, what a file knows, STL and decimation. trimesh is the judge."""

import math
import struct

import laspy
import numpy as np
import pytest
import trimesh
from PIL import Image

from common.errors import InputError
from data.gifs.scans import read_scan, scan_of
from data.made_up.parts import procedural_part
from data.meshes import read_mesh, write_mesh
from data.meshes.clouds import cloud_of, read_cloud
from models.gifs.clouds import noise
from models.gifs.decimation import decimated
from models.gifs.evidence import Normals, seen_through
from models.gifs.exact import Exact
from models.gifs.scores import score_mesh
from models.gifs.solid import solid_of
from models.gifs.topology import counts
from models.surface import EMPTY, Mesh, joined, normalised, unit
from pipelines import gifs
from tests.gifs.helpers import SCRIPT, real_mesh, sphere, volume

BALL = sphere(0.5)
SURVEY = np.array([412_000.0, 5_412_000, 300])


@pytest.fixture(scope="module")
def model():
    return gifs.load()


def of_trimesh(theirs):
    return Mesh(np.array(theirs.vertices), np.array(theirs.faces))


def judged(mesh):
    """As a slicer gets it: in float32, with equal vertices made one."""
    theirs = trimesh.Trimesh(mesh.vertices.astype(np.float32), mesh.triangles)
    assert theirs.is_watertight and theirs.is_winding_consistent and theirs.volume > 0
    return theirs


def sampled(mesh, count, sigma=0.0):
    rng = np.random.default_rng(0)
    points, normals = mesh.sample(count, rng)
    return points + sigma * rng.standard_normal(points.shape), normals


def heights(mesh):
    return mesh.vertices[mesh.triangles, 2].mean(1)


def sheet(side, cells=30, height=0.0):
    x, y = np.meshgrid(*[np.linspace(-side / 2, side / 2, cells + 1)] * 2, indexing="ij")
    corner = np.arange(x.size).reshape(x.shape)[:-1, :-1].ravel()
    triangles = np.stack(
        [corner, corner + cells + 1, corner + 1, corner + 1, corner + cells + 1, corner + cells + 2], 1
    )
    return Mesh(np.stack([x.ravel(), y.ravel(), np.full(x.size, height)], 1), triangles.reshape(-1, 3))


# ----------------------------------------------------------------------------------------------------------------------
# The minimum cut


@pytest.mark.parametrize("seed", range(4))
def test_any_spoiled_torus_becomes_a_torus(seed):
    rng = np.random.default_rng(seed)
    torus = of_trimesh(trimesh.creation.torus(0.35, 0.13, 96, 40))
    centres = torus.vertices[torus.triangles].mean(1)
    holes = centres[rng.integers(len(centres), size=8)]
    vertices, triangles = torus.keeping(np.linalg.norm(centres[:, None] - holes, axis=2).min(1) > 0.05)
    triangles = np.where(rng.random((len(triangles), 1)) < 0.5, triangles, triangles[:, ::-1])
    scrap = sheet(0.08, 4)
    spoiled = joined([Mesh(vertices, triangles), Mesh(scrap.vertices + np.array([0.35, 0, 0]), scrap.triangles)])
    theirs = judged(solid_of(spoiled, 0.012).mesh)
    assert theirs.euler_number == 0 and theirs.volume == pytest.approx(volume(torus), rel=0.01)


@pytest.mark.parametrize("seed", range(4))
def test_a_heap_of_random_triangles_still_gives_a_manifold(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-0.3, 0.3, (60, 1, 3)) + rng.normal(0, 0.15, (60, 3, 3))
    judged(solid_of(Mesh(corners.reshape(-1, 3), np.arange(180).reshape(-1, 3)), 0.02).mesh)


def test_a_dome_gets_a_floor_and_a_sheet_a_thickness():
    dome = solid_of(BALL.keeping(heights(BALL) > 0), 0.012)
    areas = dome.mesh.areas()
    assert judged(dome.mesh).volume == pytest.approx(2 / 3 * math.pi * 0.5**3, rel=0.04)
    assert areas[dome.is_invented].sum() / areas.sum() == pytest.approx(1 / 3, abs=0.04)

    slab = solid_of(sheet(1), 0.01)
    assert judged(slab.mesh).volume == pytest.approx(0.012, rel=0.1) and slab.is_thickened.all()


def test_a_long_drilled_hole_stays_open_even_with_a_skin_over_its_mouths():
    drilled = of_trimesh(trimesh.creation.annulus(0.05, 0.3, 1, sections=48).subdivide_to_size(0.03))
    skins = [sheet(0.12, 6, height) for height in (-0.499, 0.499)]
    theirs = judged(solid_of(joined([drilled, *skins]), 0.0125).mesh)
    assert theirs.euler_number == 0 and theirs.volume == pytest.approx(volume(drilled), rel=0.01)


def test_a_narrow_hole_that_is_sealed_still_counts():
    hole = of_trimesh(trimesh.creation.capsule(0.8, 0.04).subdivide_to_size(0.03))
    assert judged(solid_of(joined([BALL, hole]), 0.0125).mesh).volume == pytest.approx(
        volume(BALL) - volume(hole), abs=0.3 * volume(hole)
    )


def test_overlapping_parts_become_their_union():
    small = sphere(0.3)
    pair = joined([Mesh(small.vertices + np.array([shift, 0, 0]), small.triangles) for shift in (-0.15, 0.15)])
    lens = math.pi * (4 * 0.3 + 0.3) * 0.3**2 / 12
    assert judged(solid_of(pair, 0.0125).mesh).volume == pytest.approx(2 * volume(small) - lens, rel=0.01)


def test_a_sealed_hollow_is_filled_unless_normals_show_it():
    inner = sphere(0.3)
    shell = joined([BALL, Mesh(inner.vertices, inner.triangles[:, ::-1])])
    assert judged(solid_of(shell, 0.012).mesh).volume == pytest.approx(volume(BALL), rel=0.01)
    assert judged(solid_of(shell, 0.012, Normals(*sampled(shell, 5000))).mesh).volume == pytest.approx(
        volume(shell), rel=0.01
    )


# ----------------------------------------------------------------------------------------------------------------------
# With no flag


@pytest.mark.parametrize("count", [400, 1024, 3000])
def test_a_sparse_ball_is_closed(model, count):
    assert judged(model.reconstruct(sampled(BALL, count)[0])).volume == pytest.approx(volume(BALL), rel=0.01)


@pytest.mark.ci
@pytest.mark.parametrize(("count", "sigma"), [(2000, 0), (10_000, 0.02)])
def test_a_closed_part_is_closed_and_an_opened_one_stays_open(model, count, sigma):
    part = procedural_part("test-solid")
    judged(model.reconstruct(sampled(part, count, sigma)[0]))
    bowl = model.reconstruct(sampled(BALL.keeping(heights(BALL) < 0.4), count, sigma)[0])
    assert Exact(bowl).distances(np.array([[0, 0, 0.42]])) > 0.15


@pytest.mark.parametrize("sigma", [0, 0.004, 0.015, 0.03])
def test_the_noise_is_found_even_on_a_thin_plate(sigma):
    plate = of_trimesh(trimesh.creation.box((1, 0.6, 0.05)))
    assert 0.6 * sigma <= noise(sampled(plate, 10_000, sigma)[0]) <= 2 * sigma + 1e-6


# ----------------------------------------------------------------------------------------------------------------------
# What the file knows


@pytest.mark.parametrize("suffix", [".stl", ".ply"])
def test_a_box_of_eight_vertices_is_found_from_its_faces(model, tmp_path, suffix):
    box = trimesh.creation.box((4, 2, 1))
    box.visual.vertex_colors = (200, 30, 30)
    box.export(tmp_path / f"box{suffix}", **({"vertex_normal": True} if suffix == ".ply" else {}))
    assert judged(model.reconstruct(tmp_path / f"box{suffix}", cube_size=0.06)).volume == pytest.approx(8, rel=0.01)


def test_a_damaged_face_does_not_spoil_a_cloud(tmp_path):
    write_mesh(tmp_path / "a.ply", Mesh(sampled(BALL, 500)[0], np.array([[0, 1, 900]])))
    assert len(read_scan(tmp_path / "a.ply", None, keep_strays=True).points) == 500


def test_normals_are_read_from_each_format_unless_their_signs_are_random(tmp_path):
    points, normals = sampled(BALL, 500)
    rows = np.hstack([points, normals])
    write_mesh(tmp_path / "a.ply", Mesh(points, EMPTY.triangles), normals=normals)
    np.save(tmp_path / "a.npy", rows)
    np.savez(tmp_path / "a.npz", points=points, normals=normals)
    np.savetxt(tmp_path / "a.xyz", rows)
    np.savetxt(tmp_path / "a.txt", np.hstack([points, np.full((500, 3), 90), normals]))
    np.savetxt(tmp_path / "a.csv", rows[:, ::-1], delimiter=",", header="Nz,Ny,Nx,Z,Y,X", comments="")
    header = "VERSION .7\nFIELDS x y z normal_x normal_y normal_z\nSIZE 4 4 4 4 4 4\nTYPE F F F F F F\nWIDTH 500\n"
    np.savetxt(tmp_path / "a.pcd", rows, header=f"{header}HEIGHT 1\nPOINTS 500\nDATA ascii", comments="")
    for file in tmp_path.glob("a.*"):
        np.testing.assert_allclose(read_cloud(file).normals, normals, atol=1e-6, err_msg=file.name)
        assert read_scan(file, None).normals is not None

    signs = np.random.default_rng(0).choice([-1, 1], (500, 1))
    for others in (signs * normals, np.random.default_rng(0).random((500, 3))):
        assert scan_of(cloud_of(np.hstack([points, others])), None, "").normals is None


@pytest.mark.parametrize("side", [1, -1])
def test_a_mesh_faces_as_its_normals_do(model, side):
    points, normals = sampled(BALL.keeping(heights(BALL) < 0), 600)
    assert side * volume(model.reconstruct(np.hstack([points, side * normals]))) > 0


def test_surface_that_a_ray_passed_through_is_ruled_out():
    sensor = np.array([[0, 0, 1.0]])
    frame = sheet(0.6, 30, height=0.3)
    is_window = np.abs(frame.vertices[frame.triangles].mean(1)[:, :2]).max(1) < 0.1
    wall = sheet(1.4, 40)
    rays = unit(sheet(0.8, 120).vertices - sensor)
    _, lengths = Exact(joined([frame.keeping(~is_window), wall])).first_hits(sensor.repeat(len(rays), 0), rays)
    points = sensor + lengths[:, None] * rays
    first = np.zeros(len(points), int)

    ruled_out = seen_through(joined([frame, wall]), points, sensor, first, cube=0.02)
    assert (
        ruled_out[: len(is_window)][is_window].mean() > 0.6
        and ruled_out.sum() == ruled_out[: len(is_window)][is_window].sum()
    )

    # A whole ball cannot have been seen from one place, so its rays say nothing.
    assert not seen_through(BALL, sampled(BALL, 3000)[0], sensor, first[:3000], cube=0.02).any()


@pytest.mark.parametrize("where", ["before the points", "after the points", "as a code"])
def test_classes_pick_the_ground_and_the_coordinate_system_goes_with_the_mesh(jobs, where):
    text = 'PROJCS["ETRS89 / UTM zone 32N",GEOGCS["ETRS89"],UNIT["metre",1]]'
    las = laspy.LasData(laspy.LasHeader(version="1.4", point_format=6))
    las.header.offsets, las.header.scales = SURVEY, np.full(3, 0.001)
    las.xyz = SURVEY + np.vstack([sampled(sheet(20), 400)[0], 6 * sampled(BALL, 400)[0] + [0, 0, 6]])
    las.classification = np.repeat([2, 5], 400)
    if where == "as a code":
        keys = struct.pack("<8H", 1, 1, 0, 1, 3072, 0, 1, 25832)
        las.vlrs.append(laspy.VLR("LASF_Projection", 34735, record_data=keys))
    else:
        las.evlrs = laspy.vlrs.vlrlist.VLRList()
        (las.vlrs if where == "before the points" else las.evlrs).append(laspy.vlrs.known.WktCoordinateSystemVlr(text))
    las.write(jobs.folder / "site.las")

    jobs.start(SCRIPT, "generate", "site.las", "--classes", "ground").succeeds()
    assert np.abs(read_mesh(jobs.folder / "generated/site.obj").vertices[:, 2] - 300).max() < 0.2
    assert (jobs.folder / "generated/site.prj").read_text() == ("EPSG:25832" if where == "as a code" else text)
    for classes, message in (("6", r"it has ground \(400\), high-vegetation \(400\)"), ("grund", "any of")):
        with pytest.raises(InputError, match=message):
            read_cloud(jobs.folder / "site.las", classes=classes)


def test_an_object_with_a_flat_foot_stands_on_it():
    cone = of_trimesh(trimesh.creation.cone(0.5, 0.9))
    points = sampled(cone, 3000)[0]
    assert scan_of(cloud_of(points), None, "").up == (0, 0, 1)
    assert scan_of(cloud_of(points[:, [1, 2, 0]]), None, "").up == (0, 1, 0)


# ----------------------------------------------------------------------------------------------------------------------
# For printing


def test_decimation_keeps_a_solid_closed_and_a_rim_in_place():
    closed = decimated(BALL, 600)
    assert len(closed.triangles) == 600 and judged(closed).volume == pytest.approx(volume(BALL), rel=0.02)
    flat = sheet(1, 50)
    waves = Mesh(flat.vertices + np.outer(np.sin(6 * flat.vertices[:, 0]), (0, 0, 0.1)), flat.triangles)
    opened = decimated(waves, 500)
    assert 450 < len(opened.triangles) <= 520 and Exact(opened).distances(waves.vertices).max() < 0.01


@pytest.mark.parametrize("offset", [np.zeros(3), SURVEY], ids=["near", "far out"])
def test_watertight_writes_a_printable_stl_and_says_what_it_invented(jobs, offset):
    np.save(jobs.folder / "part.npy", offset + 40 * sampled(BALL.keeping(heights(BALL) > 0), 1500)[0])
    output = (
        jobs.start(SCRIPT, "generate", "part.npy", "--watertight", "--triangles", 3000, "-o", "part.stl")
        .succeeds()
        .output
    )
    theirs = trimesh.load_mesh(jobs.folder / "part.stl")
    assert theirs.is_volume and len(theirs.faces) == 3000
    assert theirs.volume == pytest.approx(2 / 3 * math.pi * 20**3, rel=0.05)
    assert float(output.split("volume ")[1].split(",")[0]) == pytest.approx(theirs.volume, rel=1e-3)
    assert "% of the solid's surface is invented" in output and ("was taken off" in output) == offset.any()
    if offset.any():
        moved = np.array((jobs.folder / "part.stl").read_bytes()[:80].split()[-3:], float)
        np.testing.assert_allclose(theirs.bounds[1] + moved, offset + 20, atol=0.3)


def test_the_preview_marks_rims_in_red(jobs):
    def red_pixels(name):
        red, green, _ = np.array(Image.open(jobs.folder / f"generated/{name}_preview.png")).astype(int).T
        return (red > green + 50).sum()

    np.save(jobs.folder / "ball.npy", sampled(BALL, 500)[0])
    np.save(jobs.folder / "dome.npy", sampled(BALL.keeping(heights(BALL) > 0), 500)[0])
    jobs.start(SCRIPT, "generate", "ball.npy", "dome.npy").succeeds()
    assert red_pixels("ball") == 0 and red_pixels("dome") > 500
    assert counts(read_mesh(jobs.folder / "generated/dome.obj"))["boundary_edges"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("part", "poisson"), [("74", 2.77), ("39", 3.15), ("98", 4.60), ("89", 1.02)])
def test_a_noisy_scan_of_a_part_becomes_a_solid_that_is_nearer_than_poissons(model, outside_data, part, poisson):
    """Poisson's Chamfer distances are those that come with the data."""
    truth, frame = normalised(read_mesh(outside_data("cad_scans") / f"000100{part}_truth.ply"))
    vertices, triangles = model.reconstruct(outside_data("cad_scans") / f"000100{part}_scan.ply", watertight=True)
    solid = Mesh(frame.to_unit(vertices), triangles)
    assert score_mesh(solid, truth)["chamfer"] < poisson and judged(solid).volume > 0.9 * abs(volume(truth))


@pytest.mark.slow
@pytest.mark.parametrize("count", [2000, 10_000])
def test_a_part_with_drilled_holes_is_closed_with_no_flag(model, outside_data, count):
    part = real_mesh(outside_data, "featuretype.STL")
    assert judged(model.reconstruct(sampled(part, count)[0])).volume == pytest.approx(volume(part), rel=0.03)
