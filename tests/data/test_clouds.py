"""Point clouds as people save them."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.errors import InputError
from data.meshes.clouds import read_cloud

POINTS = np.array([[412345.678, 5412345.125, -3.5], [412346.5, 5412344.875, 2], [412347.001, 5412340, 0.25]])


def lines(pattern):
    return "\n".join(pattern.format(*point, i=index) for index, point in enumerate(POINTS.tolist()))


@pytest.mark.parametrize("saved_as", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")])
@pytest.mark.parametrize(
    "text",
    [
        lines("{} {} {}"),
        "3\n" + lines("  {}   {} {} 255 0 0") + "\n\n",
        "//X,Y,Z,Intensity\n" + lines("{},{},{},0.5"),
        "Kirche Süd, Tag 2\n\nid;X [m];Y [m];Z [m]\n" + lines("{i};{};{};{}").replace(".", ",") + "\n;;;",
        "z\tlabel\tx\ty\n" + lines("{2}\ta wall\t{0}\t{1}"),
        '"x","y","z"\n' + lines('"{i}",{},{},{}'),
        "x,y,z,note\n" + lines('"{:,.3f}","{:,.3f}",{},"a, b"'),
        ",x,y,z\n" + lines("{i},{},{},{}"),
        "Point,Northing,Easting,Elevation\n" + lines("P{i}, {1}, {0}, {2}"),
        "# x y z\n" + lines("{:.9e} {:.9e} {:.9e}\n# between"),
        "# 3D point list\n#   POINT3D_ID, X, Y, Z, TRACK[] as (IMAGE_ID, IDX)\n" + lines("{i} {} {} {} 1 7") + " 2 9",
        '"Intensity","Points:0","Points:1","Points:2"\n' + lines("7,{},{},{}"),
        "Point,N,E,Elev,Desc\n" + lines("100{i},{1},{0},{2},top of kerb"),
        "x,y,z,time\n" + lines("{},{},{},3/4/2024 10:15:00 AM"),
        "Scan 12 of 3 4 2024\nX (m)  Y (m)  Z (m)\n" + lines("{}\t\t{}\t\t{}"),
        "intensity,normal.x,pos.x,pos.y,pos.z\n" + lines("1,0,{},{},{}"),
        "id;Rechts;Hoch;Tief\n" + lines("{i};{:_.3f};{:_.3f};{}").replace(".", ",").replace("_", "."),
        lines('"{},{},{}"'),
        "x,y,z\nm,m,m\n" + lines("{},{},{}"),
    ],
    ids=[
        *("xyz", "pts", "CloudCompare", "German", "reordered", "R", "thousands", "pandas", "survey", "comments"),
        *("COLMAP", "ParaView", "total station", "stamped", "aligned", "prefixes", "three left", "one cell", "units"),
    ],
)
def test_text(tmp_path, text, saved_as):
    (path := tmp_path / "a.csv").write_text(text, saved_as[0], newline=saved_as[1])
    assert read_cloud(path).points.tolist() == POINTS.tolist()


def test_columns_are_named_by_title_or_number_and_degrees_are_refused(tmp_path):
    (path := tmp_path / "a.csv").write_text("Time,Latitude,Longitude,Elevation\n" + lines("0.5,{1},{0},{2}"))
    with pytest.raises(InputError, match=r"Time, Latitude, Longitude, Elevation: .*--columns.*degrees, not lengths"):
        read_cloud(path)
    with pytest.raises(InputError, match="degrees, not lengths"):
        read_cloud(path, "3,2,4")
    path.write_text("Time,Ahead,Across,Elevation\n" + lines("0.5,{1},{0},{2}"))
    for columns in ("across, Ahead,ELEVATION", "3,2,4"):
        assert read_cloud(path, columns).points.tolist() == POINTS.tolist()
    for columns, words in {"a,b,c": "names 'a', but its columns are Time", "1,2": "three", "1,2,5": "'5'"}.items():
        with pytest.raises(InputError, match=words):
            read_cloud(path, columns)


def test_an_ascii_ply_keeps_all_its_digits(tmp_path):
    header = ["ply", "format ascii 1.0", "element vertex 3", *(f"property float {name}" for name in "xyzi")]
    (tmp_path / "a.ply").write_text("\n".join([*header, "end_header", lines("{} {} {} 7")]), newline="\r\n")
    assert read_cloud(tmp_path / "a.ply").points.tolist() == POINTS.tolist()


def test_arrays(tmp_path):
    points = np.random.default_rng(0).random((12, 3))
    records = np.rec.fromarrays([np.arange(12), *points.T], names="id,x,y,z")
    for values in (points, np.hstack([points, points]), points.T, points[None], points.reshape(3, 4, 3), records):
        np.save(tmp_path / "a.npy", values)
        np.savez(tmp_path / "a.npz", normals=-points, points=values)
        for name in ("a.npy", "a.npz"):
            assert read_cloud(tmp_path / name).points.tolist() == points.tolist()


def test_what_is_dropped_is_counted(tmp_path):
    (tmp_path / "a.csv").write_text("n/a,0.5,1.5\n1,2,0\nnan,1,1\n1,2,-0.0\n4,,6\n7,inf,9\n4,5,6\n1,2,0")
    cloud = read_cloud(tmp_path / "a.csv")
    assert (cloud.points.tolist(), cloud.not_finite, cloud.duplicates) == ([[1, 2, 0], [4, 5, 6]], 4, 2)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no lines"),
        ('"1,000",2,3', "thousands comma"),
        ("1 2\n3 4", "no lines"),
        ("1 2 3\n4 5", "line 2"),
        ('x,y,z,note\n1,2,3,"open\n4,5,6,a\n7,8,9,b', "quote"),
        ("1.5 2.5 oops\n4 5 6", "line 1"),
        ("a,b,c,d\n1,2,3,4", "columns are a, b, c, d: say which"),
        ("1001 1.5 2 3\n1002 2.5 2 3\n1007 0.5 2 3", "counts the rows"),
        ("x,y,z\nabout 1.5,2.5,3.5\n4,5,6", "line 2"),
        ("P1,#REF!,2.5,3.5\nP2,4,5,6", "line 1"),
        (lines("{i} {} {} {}"), "counts the rows"),
    ],
)
def test_bad_text_is_refused(tmp_path, text, words):
    (tmp_path / "a.xyz").write_text(text)
    with pytest.raises(InputError, match=words):
        read_cloud(tmp_path / "a.xyz")


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    with pytest.raises(InputError, match="pickled"):
        read_cloud(tmp_path / "a.npy")


@given(
    st.lists(st.tuples(*[st.floats(2, 1e9) | st.floats(-1e9, -1e-9)] * 3), min_size=1, max_size=5, unique=True),
    st.sampled_from([" ", "\t", ",", ", ", ";"]),
    st.booleans(),
)
def test_any_numbers_come_back_exactly(tmp_path, points, separator, titled):
    rows = ["xyz"] * titled + [map(repr, point) for point in points]
    (tmp_path / "a.xyz").write_text("\n".join(map(separator.join, rows)))
    assert read_cloud(tmp_path / "a.xyz").points.tolist() == [list(point) for point in points]


@given(st.text('0123456789 ,;.\t\n-exyz#"', max_size=60), st.sampled_from([".xyz", ".npy", ".npz", ".ply"]))
def test_any_text_gives_points_or_a_message(tmp_path, text, suffix):
    (path := tmp_path / f"a{suffix}").write_text(text)
    with suppress(InputError):
        assert np.isfinite(read_cloud(path).points).all()


@pytest.mark.parametrize(
    "header", ["#   POINT3D_ID, X, Y, Z, R, TRACK[]", "POINT3D_ID X Y Z R TRACK[]", "id x y z red track"]
)
def test_a_cell_more_than_the_header_names_is_the_last_one(tmp_path, header):
    (tmp_path / "a.txt").write_text(f"{header}\n" + lines("{i} {} {} {} 200 1 7"))
    assert read_cloud(tmp_path / "a.txt").points.tolist() == POINTS.tolist()


@pytest.mark.parametrize("offset", [0, 4e5])
@pytest.mark.parametrize(("label", "total"), [("Total", np.sum), ("", np.sum), ("", np.mean), ("Max:", np.max)])
def test_a_row_of_totals_is_no_point(tmp_path, offset, label, total):
    points = (np.random.default_rng(0).normal(size=(200, 3)) + offset).round(3)
    rows = [(f"P{index}", *point) for index, point in enumerate(points)]
    for last in ([], [(label, *total(points, axis=0).round(3))]):
        (tmp_path / "a.csv").write_text("name,x,y,z\n" + "\n".join(",".join(map(str, row)) for row in rows + last))
        cloud = read_cloud(tmp_path / "a.csv")
        assert cloud.points.tolist() == points.tolist() and len(cloud.remarks) == len(last)
