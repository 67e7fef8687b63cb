"""What scanners write: real files against their published values, and made-up ones packed here by hand."""

import struct
from contextlib import nullcontext, suppress
from itertools import product

import laspy
import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from plyfile import PlyData, PlyElement
from scipy.spatial.transform import Rotation

from common.errors import InputError
from data.gifs.scans import scan_of
from data.meshes import read_mesh, write_mesh
from data.meshes.clouds import cloud_of, read_cloud
from data.meshes.scanner_files import read_scanner_file
from models.surface import EMPTY, Mesh
from tests.conformance.scripts import GIFS
from tests.gifs.helpers import sphere

SURVEY = np.array([412_000.0, 5_412_000, 300])
POINTS = np.random.default_rng(0).random((40, 3)).round(3)
COLOURS = np.random.default_rng(1).integers(256, size=(40, 3))

# Stored points, finite ones, the box, and the mean colour.
REAL = {
    "milk_cartoon_all_small_clorox.pcd": (
        *(307200, 241407, (-1.0608, -0.2197, -2.0630), (1.1525, 0.8692, -0.5010)),
        (75.4, 68.0, 61.5),
    ),
    "room_scan1.pcd": (112586, 112586, (-13.7998, -6.4928, -1.3517), (15.4471, 7.9796, 1.7091), None),
    "min_cut_segmentation_tutorial.pcd": (9311, 9311, (64.799, -22.189, -0.1), (72.799, -14.929, 1.68), None),
    "pumpAVisualReferenceImage.e57": (
        *(155201, 155201, (-2.9038, -5.3011, -1.8997), (1.7216, -0.7926, 1.8430)),
        (32.4, 38.0, 25.8),
    ),
    "autzen_trim.laz": (
        *(110000, 110000, (636001.76, 848935.20, 406.26), (637179.22, 849497.90, 520.51)),
        (111.4, 119.7, 99.4),
    ),
    "file_with_both_wkt_and_geotiff_vlrs.las": (
        *(25408, 25408, (2445180, 604300, 1353.72), (2445239.99, 604339.98, 1403.96)),  # without its noise class
        None,
    ),
}


@pytest.mark.parametrize("name", REAL)
def test_real_scans(outside_data, name):
    stored, finite, low, high, colour = REAL[name]
    cloud = read_cloud(outside_data("scans") / name)
    assert (cloud.sensors is not None) == name.startswith(("milk", "room", "pump"))  # these are in a scanner's frame
    assert (len(cloud.points) + cloud.duplicates + cloud.withheld, cloud.not_finite) == (finite, stored - finite)
    np.testing.assert_allclose([cloud.points.min(0), cloud.points.max(0)], [low, high], rtol=0, atol=6e-5)
    assert cloud.colours is None if colour is None else cloud.colours.mean(0) == pytest.approx(colour, abs=0.05)


def pcd(kind, version=".7", count=None):
    """With padding, a point that is missing, and opaque colours, some of which are NaN as floats."""
    rows = np.zeros(41, [("x", "<f4"), ("y", "<f4"), ("z", "<f4"), ("_", "<u4"), ("rgb", "<u4")])
    for axis, values in zip("xyz", POINTS.T, strict=True):
        rows[axis] = [*values, np.nan]
    rows["rgb"][:40] = COLOURS @ (2**16, 2**8, 1) + 0xFF000000
    colour_type = "U" if kind == "ascii" else "F"
    header = (
        f"# .PCD\nVERSION {version}\nFIELDS x y z _ rgb\nSIZE 4 4 4 4 4\nTYPE F F F U {colour_type}\n"
        f"COUNT 1 1 1 1 1\nWIDTH 41\nHEIGHT 1\n{'VIEWPOINT 1 2 3 1 0 0 0' * (version == '.7')}\n"
        f"POINTS {count or 41}\nDATA {kind}\n"
    )
    if kind == "ascii":
        body = "".join(" ".join(map(str, row)) + " \r\n" for row in rows.tolist()).encode()
    elif kind == "binary":
        body = rows.tobytes()
    else:  # field by field, as LZF's runs of literal bytes
        plain = b"".join(rows[name].tobytes() for name in rows.dtype.names)
        packed = b"".join(b"\x13" + plain[start : start + 20] for start in range(0, len(plain), 20))
        body = struct.pack("<II", len(packed), len(plain)) + packed
    return header.encode() + body


@pytest.mark.parametrize("kind", ["ascii", "binary", "binary_compressed"])
def test_pcd(tmp_path, kind):
    (tmp_path / "a.PCD").write_bytes(pcd(kind))
    cloud = read_cloud(tmp_path / "a.PCD")
    np.testing.assert_allclose(cloud.points, POINTS, atol=1e-7)
    assert (cloud.colours.tolist(), cloud.not_finite, cloud.sensors.tolist()) == (COLOURS.tolist(), 1, [[1, 2, 3]])
    (tmp_path / "old.pcd").write_bytes(pcd(kind, version=".5"))
    np.testing.assert_array_equal(read_cloud(tmp_path / "old.pcd").points, cloud.points)
    for contents, words in ((pcd(kind)[:-60], "a.pcd"), (pcd(kind, count=10**9), "limit"), (b"x y z", "no PCD header")):
        (tmp_path / "a.pcd").write_bytes(contents)
        with pytest.raises(InputError, match=words):
            read_cloud(tmp_path / "a.pcd")


def test_a_text_pcd_keeps_its_digits_and_a_float_colour_is_bits(tmp_path):
    header = "VERSION 0.7\nFIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F F\nWIDTH 1\nHEIGHT 1\nPOINTS 1\nDATA ascii\n"
    (tmp_path / "a.pcd").write_text(header + "412345.678 5412345.125 3 4.2108e+06\n")
    cloud = read_cloud(tmp_path / "a.pcd")
    assert (cloud.points.tolist(), cloud.colours.tolist()) == ([[412345.678, 5412345.125, 3]], [[128, 128, 224]])


def write_las(path, brightness=256):
    file = laspy.create(point_format=3)
    file.header.offsets = SURVEY
    file.header.scales = [0.001] * 3
    file.x, file.y, file.z = (POINTS + SURVEY).T
    file.red, file.green, file.blue = (COLOURS * brightness).T
    file.write(path)
    return path


@pytest.mark.parametrize(("name", "brightness"), [("a.las", 256), ("a.laz", 257), ("a.las", 1), ("a.laz", 0)])
def test_las(tmp_path, name, brightness):
    cloud = read_cloud(write_las(tmp_path / name, brightness))
    np.testing.assert_allclose(cloud.points, POINTS + SURVEY, rtol=0, atol=1e-6)
    assert np.array_equal(cloud.colours, COLOURS) if brightness else cloud.colours is None
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[: -34 * 3])
    with pytest.raises(InputError, match=name):
        read_cloud(tmp_path / name)


def write_e57(path):
    """Two posed scans of half the points each. Each has a ray with no return."""
    pye57 = pytest.importorskip("pye57")
    with pye57.E57(str(path), "w") as file:
        for index, half in enumerate((slice(0, 20), slice(20, 40))):
            rotation = Rotation.from_rotvec([0.3, index, -1])
            place = SURVEY + index
            own = np.vstack([rotation.inv().apply(POINTS[half] + SURVEY - place), np.zeros(3)])
            colours = np.vstack([COLOURS[half], np.zeros(3)]).astype(np.uint8)
            fields = dict(zip(("cartesianX", "cartesianY", "cartesianZ"), own.T, strict=True))
            fields |= dict(zip(("colorRed", "colorGreen", "colorBlue"), colours.T, strict=True))
            fields["cartesianInvalidState"] = np.int8([0] * 20 + [2])
            file.write_scan_raw(fields, rotation=np.roll(rotation.as_quat(), 1), translation=place)
    return path


def test_two_posed_e57_scans_far_out_come_back_as_one_cloud(tmp_path):
    cloud = read_cloud(write_e57(tmp_path / "a.e57"))
    np.testing.assert_allclose(cloud.points, POINTS + SURVEY, rtol=0, atol=1e-5)
    np.testing.assert_array_equal(cloud.sensors, [SURVEY, SURVEY + 1])
    assert np.array_equal(cloud.colours, COLOURS) and cloud.not_finite == 2
    with pytest.raises(ValueError, match="claims 42 points"):
        read_scanner_file(tmp_path / "a.e57", 41)
    (tmp_path / "a.e57").write_bytes((tmp_path / "a.e57").read_bytes()[:-100])
    with pytest.raises(InputError, match="damaged"):
        read_cloud(tmp_path / "a.e57")
    assert (tmp_path / "a.e57").exists()


@given(st.sampled_from(["ascii", "binary", "binary_compressed"]), st.integers(0, 400), st.binary(max_size=4))
def test_a_damaged_pcd_is_read_or_refused(tmp_path, kind, place, damage):
    contents = pcd(kind)
    (tmp_path / "a.pcd").write_bytes(contents[:place] + damage + contents[place + 2 :])
    with suppress(InputError):
        assert np.isfinite(read_cloud(tmp_path / "a.pcd").points).all()


@pytest.mark.parametrize(
    ("name", "header", "row", "is_coloured"),
    [
        ("a.xyz", "", "{x} {y} {z} {r} {g} {b}", True),
        ("a.pts", "40\n", "{x} {y} {z} 17 {r} {g} {b}", True),
        ("a.txt", "", "{x} {y} {z} -1042 {r} {g} {b}", True),
        ("a.asc", "", "{x} {y} {z} {r} {g} {b} 0.6 0 -0.8", True),
        ("a.csv", "Blue;Green;Red;X;Y;Z\n", "{b};{g};{r};{x};{y};{z}", True),
        ("a.xyzrgb", "", "{x} {y} {z} {r_share} {g_share} {b_share}", True),
        ("a.xyz", "", "{x} {y} {z} 0 1 0", False),  # normals
        ("a.xyz", "", "{x} {y} {z} {r} {g} {b} 17", False),  # the intensity may be first or last
        ("a.csv", "x,y,z,r,g,b\n", "{x},{y},{z},red,,", False),
    ],
)
def test_colours_in_text(tmp_path, name, header, row, is_coloured):
    lines = [
        row.format(x=x, y=y, z=z, r=r, g=g, b=b, r_share=r / 255, g_share=g / 255, b_share=b / 255)
        for (x, y, z), (r, g, b) in zip(POINTS, COLOURS, strict=True)
    ]
    (tmp_path / name).write_text(header + "\n".join([lines[0], *lines]))
    cloud = read_cloud(tmp_path / name)
    np.testing.assert_array_equal(cloud.points, POINTS)
    assert np.array_equal(cloud.colours, COLOURS) if is_coloured else cloud.colours is None


@pytest.mark.parametrize("is_text", [False, True])
@pytest.mark.parametrize(("prefix", "kind", "scale"), [("", "u1", 1), ("diffuse_", "u2", 257), ("", "f4", 1 / 255)])
def test_colours_in_ply(tmp_path, is_text, prefix, kind, scale):
    fields = [(axis, "f8") for axis in "xyz"] + [(prefix + name, kind) for name in ("red", "green", "blue")]
    rows = np.array(list(map(tuple, np.hstack([POINTS, COLOURS * scale]))), fields)
    PlyData([PlyElement.describe(rows, "vertex")], text=is_text).write(tmp_path / "a.ply")
    np.testing.assert_array_equal(read_cloud(tmp_path / "a.ply").colours, COLOURS)


@pytest.mark.parametrize("suffix", ["obj", "ply", "glb"])
def test_another_reader_finds_our_colours_normals_and_survey_coordinates(tmp_path, suffix):
    ball = sphere(1, 1)
    colours = np.random.default_rng(0).integers(256, size=ball.vertices.shape).astype(np.uint8)
    path = tmp_path / f"a.{suffix}"
    write_mesh(path, Mesh(ball.vertices + SURVEY, ball.triangles), "a note", ball.vertex_normals(), colours)
    np.testing.assert_allclose(read_mesh(path).vertices, ball.vertices + SURVEY, rtol=0, atol=1e-6)
    (theirs,) = trimesh.load_scene(path, process=False, maintain_order=True).geometry.values()
    np.testing.assert_array_equal(theirs.faces, ball.triangles)
    np.testing.assert_allclose(theirs._cache["vertex_normals"], ball.vertices, atol=0.02)  # as read, not worked out
    if suffix == "glb":  # in linear light
        linear = theirs.visual.vertex_attributes["color"][:, :3] / 65535
        np.testing.assert_allclose(linear, (colours / 255) ** 2.2, atol=0.01)
    else:
        np.testing.assert_array_equal(theirs.visual.vertex_colors[:, :3], colours)
    write_mesh(path, EMPTY, "a note", EMPTY.vertices, colours[:0])
    with pytest.raises(InputError, match="no triangles"):
        read_mesh(path)


def terrain(height=100.0):
    x, y = np.random.default_rng(0).uniform(-20, 20, (2, 3000))
    return np.column_stack([x, y, height + np.sin(x / 4)])


def tripod_scan_of_a_floor():
    rng = np.random.default_rng(0)
    around, down = rng.uniform(0, 2 * np.pi, 3000), rng.uniform(0.1, 1, 3000)
    return np.column_stack([np.cos(around) / np.tan(down), np.sin(around) / np.tan(down), -np.ones(3000)]) * 1.5


def write_unposed(path, points, width=None):
    if path.suffix == ".e57":
        with pytest.importorskip("pye57").E57(str(path), "w") as file:
            file.write_scan_raw(dict(zip(("cartesianX", "cartesianY", "cartesianZ"), points.T, strict=True)))
    else:
        size = f"WIDTH {width or len(points)}\nHEIGHT {len(points) // (width or len(points))}\nPOINTS {len(points)}"
        header = f"FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\n{size}\nVIEWPOINT 0 0 0 1 0 0 0\nDATA ascii"
        np.savetxt(path, points, header=header, comments="")
    return path


@pytest.mark.parametrize("name", ["a.pcd", "a.e57"])
def test_the_origin_is_a_scanner_only_if_the_points_show_it(tmp_path, name):
    for points in (terrain(), terrain(0), terrain(-30), tripod_scan_of_a_floor() + np.array([0, 0, 50])):
        assert read_cloud(write_unposed(tmp_path / name, points)).sensors is None
    assert read_cloud(write_unposed(tmp_path / name, tripod_scan_of_a_floor())).sensors.tolist() == [[0, 0, 0]]


def test_an_organised_pcd_may_be_a_cameras_frame_or_a_grid_of_heights(tmp_path):
    v, u = np.mgrid[-1:1:30j, -1:1:40j].reshape(2, -1)
    z = 3 + np.sin(3 * u + 2 * v) / 3
    assert read_cloud(write_unposed(tmp_path / "a.pcd", np.column_stack([u * z, v * z, z]), 40)).sensors is not None
    assert read_cloud(write_unposed(tmp_path / "a.pcd", np.column_stack([u, v, z]), 40)).sensors is None


def test_terrain_faces_up_and_stands_upright_in_a_glb(jobs):
    write_unposed(jobs.folder / "hills.pcd", terrain(20))
    jobs.start(GIFS.path, "generate", "hills.pcd", "--format", "glb", "--resolution", 24).succeeds()
    mesh = trimesh.load_scene(jobs.folder / "generated/hills.glb").to_mesh()
    upwards = np.average(mesh.face_normals[:, 1], weights=mesh.area_faces)
    assert upwards > 0.9 and mesh.vertices[:, 1].mean() == pytest.approx(20, abs=0.3)


@pytest.mark.parametrize(
    ("field", "limits", "scale", "start"),
    [
        ((0, 65535), (0, 65535), 257, 0),
        ((0, 65535), None, 257, 0),
        ((0, 65535), (0, 4080), 16, 0),
        ((0, 2000), (1000, 1255), 1, 1000),
        ((0, 65535), (0, 255), 257, 0),  # limits that the values do not keep to
        (None, (0.0, 1.0), 1 / 255, 0),
        (None, None, 1, 0),
    ],
)
@pytest.mark.parametrize("colours", [COLOURS, COLOURS // 8], ids=["bright", "dark"])
def test_e57s_colours_lie_between_its_limits(tmp_path, field, limits, scale, start, colours):
    e57 = pytest.importorskip("pye57").libe57
    channels = ("colorRed", "colorGreen", "colorBlue")
    columns = dict(zip(("cartesianX", "cartesianY", "cartesianZ"), POINTS.T.copy(), strict=True))
    columns |= dict(zip(channels, (start + scale * colours).T.astype(float, order="C"), strict=True))
    with pytest.importorskip("pye57").E57(str(tmp_path / "a.e57"), "w") as writer:
        file = writer.image_file
        scan, prototype, bounds = (e57.StructureNode(file) for _ in range(3))
        for name in columns:
            is_whole = field and name in channels
            prototype.set(name, e57.IntegerNode(file, field[0], *field) if is_whole else e57.FloatNode(file, 0.0))
        for name, (end, value) in product(channels, zip(("Minimum", "Maximum"), limits or (), strict=False)):
            bounds.set(name + end, e57.ScaledIntegerNode(file, int(2 * value), 0, 2**20, 0.5))
        scan.set("colorLimits", bounds)
        scan.set("points", points := e57.CompressedVectorNode(file, prototype, e57.VectorNode(file, True)))
        writer.data3d.append(scan)
        buffers = e57.VectorSourceDestBuffer()
        for name, column in columns.items():
            buffers.append(e57.SourceDestBuffer(file, name, column, len(column), True, True))
        stream = points.writer(buffers)
        stream.write(len(POINTS))
        stream.close()
    np.testing.assert_array_equal(read_cloud(tmp_path / "a.e57").colours, colours)


@pytest.mark.parametrize("point_format", [3, 6])
def test_withheld_points_and_noise_are_counted_and_dropped(tmp_path, point_format):
    file = laspy.create(point_format=point_format)
    file.header.scales = [0.001] * 3
    file.x, file.y, file.z = POINTS.T
    file.withheld = np.arange(40) < 2
    file.classification = [2, 2, 7, 18] + [2] * 36
    file.write(tmp_path / "a.laz")
    cloud = read_cloud(tmp_path / "a.laz")
    assert cloud.withheld == 4 and cloud.points.round(3).tolist() == POINTS[4:].tolist()


@pytest.mark.parametrize(
    ("number", "record", "is_refused"),
    [
        (2112, b'COMPD_CS["a",GEOGCS["NAD83"],VERT_CS["b"]]\0', True),
        (2112, b'GEOGCRS["WGS 84"]\0', True),
        (2112, b'PROJCS["UTM",GEOGCS["WGS 84"]]\0', False),
        (34735, struct.pack("<8H", 1, 1, 0, 1, 1024, 0, 1, 2), True),
        (34735, struct.pack("<8H", 1, 1, 0, 1, 1024, 0, 1, 1), False),
    ],
)
def test_a_geographic_coordinate_system_is_refused(tmp_path, number, record, is_refused):
    file = laspy.read(write_las(tmp_path / "a.las"))
    file.vlrs.append(laspy.VLR("LASF_Projection", number, record_data=record))
    file.write(tmp_path / "a.las")
    with pytest.raises(InputError, match="geographic") if is_refused else nullcontext():
        assert len(read_cloud(tmp_path / "a.las").points) == 40


def test_degrees_are_refused_in_a_file_that_does_not_name_them():
    with pytest.raises(InputError, match="degrees"):
        scan_of(cloud_of(terrain() * (1e-5, 1e-5, 1) + (11.2, 47.3, 0)), None, "a")


@given(st.sampled_from([94, 96, 100, 104, 105, 107]), st.binary(min_size=1, max_size=4))
def test_a_las_file_with_a_damaged_header_is_read_or_refused(tmp_path, place, damage):
    contents = write_las(tmp_path / "a.las").read_bytes()
    (tmp_path / "a.las").write_bytes(contents[:place] + damage + contents[place + len(damage) :])
    with suppress(InputError):
        assert len(read_cloud(tmp_path / "a.las").points) <= 68
