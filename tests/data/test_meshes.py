"""Mesh files, against their published counts and against trimesh."""

from contextlib import suppress
from itertools import pairwise

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from plyfile import PlyData, PlyElement

from common.errors import InputError
from data.made_up.shapes import procedural_shape
from data.meshes import read_mesh, write_mesh
from models.surface import Mesh

# Triangles, and the area when the longest side is 1.
FILES = {
    "beetle.obj": (2053, 0.673), "spot.obj": (5856, 1.935), "suzanne.obj": (968, 1.668), "truck.obj": (4770, 2.559),
    "camelhead.off": (22704, 1.303), "lilium.obj": (6590, 1.199), "inspired_mesh_quads_Smooth.off": (3676, 0.618),
    "bunny.ply": (16301, 2.339), "suzanne.ply": (968, 1.667), "teapot.stl": (894, 1.238),
    "featuretype.STL": (3476, 2.153), "rabbit.obj": (1252, 1.692), "chair_model.obj": (12756, 2.958),
    "CesiumMilkTruck.glb": (3624, 2.734), "truck.ply": (9868, 4.078), "cornell_box.obj": (36, 6.363),
}  # fmt: skip
SQUARE = np.array([[0, 0, 0], [2, 0, 0], [2, 1, 0], [0, 1, 0]])
CORNERS = "0 0 0\n2 0 0\n2 1 0\n0 1 0\n"
VERTICES = "".join(f"v {line}\n" for line in CORNERS.splitlines())
PLY = "ply\nformat ascii 1.0\nelement vertex {}\n" + "".join(f"property float {axis}\n" for axis in "xyz")
PLY += "element face 1\nproperty list uchar int vertex_indices\nend_header\n"


@pytest.mark.parametrize("name", FILES)
def test_real_files_have_their_counts_and_areas(outside_data, name):
    mesh = read_mesh(outside_data("meshes") / name)
    assert len(mesh.triangles) == FILES[name][0]
    assert mesh.areas().sum() / np.ptp(mesh.vertices, axis=0).max() ** 2 == pytest.approx(FILES[name][1], rel=0.005)


@pytest.mark.parametrize("saved_as", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")], ids=str)
@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".obj", f"mtllib gone.mtl\no Würfel\n{VERTICES}vt 0 0\nvn 0 0 1\nf 1/1/1 2/1/1 3//1 4 # a quad"),
        (".obj", f"v 9 9 9\n{VERTICES}f -4 -3 \\\n -2 -1\nv 7 7 7\nl 1 2"),
        (".off", f"OFF4 1 0\n{CORNERS}4 0 1 2 3"),
        (".OFF", f"# made by hand\nOFF\n\n4 1 0\n{CORNERS}4\n0\n1\n2\n3\n"),
        (".off", "COFF\n4 2 0\n" + CORNERS.replace("\n", " 9 9 9 255\n") + "3 0 1 2 255 0 0\n3 0 2 3 255 0 0"),
    ],
    ids=["obj", "negative indices", "ModelNet", "an index a line", "colours"],
)
def test_one_square_in_many_spellings(tmp_path, suffix, text, saved_as):
    (path := tmp_path / f"a{suffix}").write_text(text, saved_as[0], newline=saved_as[1])
    vertices, triangles = read_mesh(path)
    assert vertices[triangles].tolist() == SQUARE[[[0, 1, 2], [0, 2, 3]]].tolist()


@pytest.mark.parametrize("suffix", [".obj", ".off", ".ply"])
def test_written_meshes_keep_survey_coordinates(tmp_path, suffix):
    vertices, triangles = procedural_shape("far")
    write_mesh(path := tmp_path / f"a{suffix}", Mesh(vertices := vertices + np.array([4e5, 5e6, 300]), triangles))
    other = trimesh.load_mesh(path, process=False)
    for read, faces in (read_mesh(path), (other.vertices, other.faces)):
        assert np.abs(read[faces] - vertices[triangles]).max() < 1e-8


@given(
    polygons=st.lists(st.lists(st.integers(0, 5), min_size=3, max_size=5), min_size=1, max_size=4),
    views=st.lists(st.integers(0, 3), min_size=6, max_size=6),
    kind=st.sampled_from(["f4", "f8", "i2"]),
    form=st.sampled_from([{"text": True}, {"byte_order": "<"}, {"byte_order": ">"}]),
)
def test_any_ply_that_plyfile_writes_is_read(tmp_path, polygons, views, kind, form):
    points = np.arange(18).reshape(6, 3)
    vertex = np.empty(6, [("z", kind), ("views", object), ("x", kind), ("y", kind), ("red", "u1")])
    vertex["x"], vertex["y"], vertex["z"], vertex["red"] = *points.T, 7
    face = np.empty(len(polygons), [("texcoord", object), ("vertex_indices", object)])
    for index, polygon in enumerate(polygons):
        face[index] = np.zeros(2 * len(polygon), "f4"), np.array(polygon, "i4")
    for index, count in enumerate(views):
        vertex["views"][index] = np.arange(count, dtype="u4")
    if form == {"byte_order": ">"}:  # plyfile writes a number beside a list in the machine's order
        vertex = vertex[["z", "x", "y", "red"]].astype([("z", kind), ("x", kind), ("y", kind), ("red", "u1")])
    elements = {"camera": np.ones(1, [("fov", "f4")]), "face": face, "vertex": vertex}
    PlyData([PlyElement.describe(rows, name) for name, rows in elements.items()], **form).write(tmp_path / "a.ply")

    mesh = read_mesh(tmp_path / "a.ply")
    assert mesh.vertices.tolist() == points.tolist()
    assert mesh.triangles.tolist() == [[one[0], *pair] for one in polygons for pair in pairwise(one[1:])]


def test_a_draco_glb_is_named_and_not_read_as_zeros(tmp_path):
    def add_extension(tree):
        tree["extensionsRequired"] = ["KHR_draco_mesh_compression"]

    glb = trimesh.exchange.gltf.export_glb(trimesh.Scene(trimesh.creation.box()), tree_postprocessor=add_extension)
    (tmp_path / "a.glb").write_bytes(glb)
    with pytest.raises(InputError, match="without Draco"):
        read_mesh(tmp_path / "a.glb")


def test_a_scene_keeps_its_transforms_and_instances(tmp_path):
    scene, moved = trimesh.Scene(), trimesh.transformations.translation_matrix([5, 0, 0]) @ np.diag([2, 2, 2, 1])
    scene.add_geometry(trimesh.creation.box(), geom_name="box")
    scene.graph.update(frame_to="twin", matrix=moved, geometry="box")
    scene.export(tmp_path / "a.glb")
    mesh = read_mesh(tmp_path / "a.glb")
    assert mesh.areas().sum() == pytest.approx(6 + 24) and mesh.vertices[:, 0].max() == 6


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.obj", VERTICES, "no triangles"),
        ("a.obj", f"{VERTICES}f 1 2 5", "beyond its 4"),
        ("a.obj", f"{VERTICES}f 0 1 2", "beyond its 4"),
        ("a.obj", "v 0,5 1 2", "line 1"),
        ("a.obj", f"v nan 0 0\n{VERTICES}f 1 2 3", "finite"),
        ("a.off", f"OFF\n4 2 0\n{CORNERS}3 0 1 2", "ends before"),
        ("a.off", "OFF\n4000000000 1 0\n", "limit"),
        ("a.ply", PLY.format(4_000_000_000), "limit"),
        ("a.ply", PLY.format(4) + CORNERS, "a.ply"),
        ("a.stl", "\0" * 80 + "\x7f" * 4, "does not fit"),
        ("a.fbx", "", "not a mesh file"),
    ],
)
def test_bad_files_are_refused(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=words):
        read_mesh(tmp_path / name)


@pytest.mark.parametrize("suffix", ["obj", "off", "ply", "stl", "glb"])
@given(start=st.floats(0, 1), length=st.integers(0, 30), junk=st.binary(max_size=6))
def test_damage_gives_a_valid_mesh_or_a_message(tmp_path, suffix, start, length, junk):
    whole = trimesh.creation.box().export(file_type=suffix)
    whole = whole.encode() if isinstance(whole, str) else whole
    at = int(start * len(whole))
    (path := tmp_path / f"a.{suffix}").write_bytes(whole[:at] + junk + whole[at + length :])
    with suppress(InputError):
        vertices, triangles = read_mesh(path)
        assert np.isfinite(vertices[triangles]).all()
