"""Label files, tables of classes, pose files and data layouts, as people save them."""

import json
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from common.errors import InputError
from common.world import World
from data.gvs.classes import KNOWN, parse_classes
from data.gvs.dataset import load_scenes
from data.gvs.maps import read_labels, refuse_train_ids, write_map
from data.gvs.poses import read_poses
from data.gvs.scenes import Reader, warped_labels
from models.gvs.paths import named_path
from pipelines.gvs.options import Data
from tests.jobs import ROOT
from tests.samples import write_street_scenes

CARLA = KNOWN["carla"]
IDS = np.arange(13 * 16, dtype=np.uint8).reshape(13, 16) % 13
COLOURS = np.array(CARLA.colours, np.uint8)[IDS]


def save(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(values)).save(path)
    return path


def scenes(folder, **settings):
    return load_scenes(Data(**{"data_dir": folder, "height": 8, "width": 16, "val_scenes": 0} | settings), World())


def with_palette(values, palette):
    (picture := Image.fromarray(values)).putpalette(np.array(palette, np.uint8).tobytes())
    return picture


@pytest.mark.parametrize(
    "picture",
    [
        Image.fromarray(IDS), Image.fromarray(IDS.astype(np.uint16)), Image.fromarray(IDS).convert("LA"),
        Image.fromarray(IDS).convert("RGB"), Image.fromarray(np.dstack([IDS, 0 * IDS, 0 * IDS, 0 * IDS + 255])),
        Image.fromarray(COLOURS), with_palette(IDS, CARLA.colours), with_palette(IDS, np.arange(39) * 5),
        with_palette(12 - IDS, CARLA.colours[::-1]), with_palette(IDS, [0] * 39),
    ],
    ids=["grey", "16-bit", "alpha", "grey RGB", "red", "colours", "palette", "other palette", "renumbered", "black"],
)  # fmt: skip
def test_each_kind_of_label_file(tmp_path, picture):
    picture.save(tmp_path / "a.png")
    assert np.array_equal(read_labels(tmp_path / "a.png", CARLA), IDS)


def test_real_label_files(outside_data):
    for path in (outside_data("street") / "carla_0.8/CameraSeg").iterdir():
        assert np.array_equal(read_labels(path, CARLA), np.array(Image.open(path))[..., 0])
    for path in (outside_data("street") / "carla_gvs_maps").iterdir():
        assert np.array_equal(read_labels(path, CARLA), np.array(Image.open(path)))


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("a.png", np.where(IDS == 7, 22, IDS), "a.png has the id 22 at row 0, column 7"),
        ("a.png", IDS.astype(np.uint16) * 300, "the id 300"),
        ("a.png", np.where(IDS[..., None] == 2, COLOURS + 1, COLOURS), r"colour \[191, 154, 154\]"),
        ("a.jpg", IDS, "lossless"),
        ("a.tif", IDS.astype(np.float32), "whole numbers"),
    ],
)
def test_a_wrong_value_is_named_with_its_file(tmp_path, name, values, words):
    with pytest.raises(InputError, match=words):
        read_labels(save(tmp_path / name, values), CARLA)


@pytest.mark.parametrize("name", KNOWN)
def test_written_labels_are_read_back(tmp_path, name):
    labels = np.arange(len(KNOWN[name]), dtype=np.uint8)[None]
    write_map(tmp_path / "a.png", labels, KNOWN[name])
    assert np.array_equal(read_labels(tmp_path / "a.png", KNOWN[name]), labels)


@pytest.mark.parametrize(
    "text",
    [
        "Category r g b\nsky 1 2 3\nroad line 4 5 6\n",
        'name,r,g,b\r\n"sky",1,2,3\r\n\r\nroad line,4,5,6',
        "1 2 3\tsky\n4 5 6\troad line",
        "b;g;r;name;note\n3;2;1;sky;blue\n6;5;4;road line;2 lanes",
        "id,label,red,green,blue\n0,sky,1,2,3\n1,road line,4,5,6",
        "# label:color_rgb:parts:actions\nsky:1,2,3::\nroad line:4,5,6::",
    ],
)
def test_tables_of_classes(text):
    classes = parse_classes(text, "t")
    assert (classes.names, classes.colours, classes.ids) == (("sky", "road line"), ((1, 2, 3), (4, 5, 6)), ((0,), (1,)))


def test_a_table_remaps_ids(tmp_path):
    classes = parse_classes("none 0 0 0 0 11\nvehicle 0 0 255 14 15 16", "t")
    assert read_labels(save(tmp_path / "a.png", np.uint8([[11, 15, 0, 255]])), classes).tolist() == [[0, 1, 0, 255]]
    for text in (
        "a 0 0 0\nb 0 0 0",
        "a 0 0 0 1\nb 1 1 1",
        "a 0 0 0\nb 1 1",
        "0 a 0 0 0\n1 b 1 1 1",
        "a 0 0 0\nb 0 0 256",
        "a nan 0 0\nb 1 1 1\nc 2 2 2",
        "a 0 0 0 checked\nb 1 1 1 checked",
        "a,0,5,5,5\nb,1,6,6,6\nc,2,7,7,7",
    ):
        with pytest.raises(InputError):
            parse_classes(text, "t")


@pytest.mark.parametrize(
    "text",
    [
        "0.5 -1 2\n0 0 0.25", "x,y,z\r\n0.5,-1,2\r\n\r\n0, 0, 0.25\r\n", "\ufeffMy path\nx;y;z\n0,5;-1;2\n0;0;0,25\n;;",
        "# metres\n0,5\t-1\t2 # there\n0\t0\t0,25", "0.5 -1 2 0 0 0\n0 0 .25 0 0 0",
        '"0,5","-1,0","2,0"\n0,0,"0,25"',
        "frame,z,x,y\n0,2,0.5,-1\n1,0.25,0,0",
        "1 0 0 0.5\n0 1 0 -1\n0 0 1 2\n0 0 0 1\n\n1 0 0 0\n0 1 0 0\n0 0 1 .25\n0 0 0 1",
        "# timestamp tx ty tz qx qy qz qw\n1305031102.1 0.5 -1 2 0 0 0 1\n1305031102.2 0 0 0.25 0 0 0 1",
        "1305031102.1 0.5 -1 2 0 0 0 1\n1305031102.2 0 0 0.25 0 0 0 1",
        "qw,qx,qy,qz,x,y,z\n1,0,0,0,0.5,-1,2\n1,0,0,0,0,0,0.25",
        "1 0 0 0.5 0 1 0 -1 0 0 1 2\n1 0 0 0 0 1 0 0 0 0 1 0.25",
        "[1,0,0,0.5,0,1,0,-1,0,0,1,2,0,0,0,1],\n[1,0,0,0,0,1,0,0,0,0,1,0.25,0,0,0,1]",
    ],
)  # fmt: skip
def test_pose_files(tmp_path, text):
    (tmp_path / "p.txt").write_bytes(text.encode())
    poses = read_poses(tmp_path / "p.txt")
    assert poses[:, :, 3].tolist() == [[-0.5, 1, -2], [0, 0, -0.25]] and (poses[:, :, :3] == torch.eye(3)).all()


def test_angles_turn_right_up_and_clockwise(tmp_path):
    (tmp_path / "p.txt").write_text("1 0 0 90 0 0\n0 0 0 0 90 0\n0 0 0 0 0 90")
    right, up, rolled = read_poses(tmp_path / "p.txt")
    seen = [
        pose @ torch.tensor([*point, 1.0])
        for pose, point in ((right, (4, 0, 0)), (up, (0, -3, 0)), (rolled, (0, 3, 0)))
    ]
    torch.testing.assert_close(torch.stack(seen), torch.tensor([[0.0, 0, 3], [0, 0, 3], [3, 0, 0]]))


def test_every_spelling_of_one_turn_gives_the_same_pose(tmp_path):
    half = np.radians(15)
    spellings = {
        "1 2 3 0 30 0": None,
        "roll,pitch,yaw,z,y,x\n0,30,0,3,2,1": None,
        f"x,y,z,yaw (rad),pitch (rad),roll (rad)\n1,2,3,0,{2 * half},0": None,
        "tx,ty,tz,rx,ry,rz\n1,2,3,30,0,0": "tx,ty,tz,ry,rx,rz",
        f"0.1 1 2 3 {np.sin(half)} 0 0 {np.cos(half)}": None,
        f"1 0 0 1\n0 {np.cos(2 * half)} -0.5 2\n0 0.5 {np.cos(2 * half)} 3": None,
    }
    poses = []
    for text, columns in spellings.items():
        (tmp_path / "p.txt").write_text(text)
        poses.append(read_poses(tmp_path / "p.txt", columns))
    torch.testing.assert_close(poses, poses[:1] * len(poses))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "1 2",
        "1 2 3\n1 2 3 4 5 6",
        "1 2 nan",
        "#N/A,2,3\n1,2,3",
        "1 2 3\nx 2 3",
        "1 2 o\n1 2 3",
        "tx,ty,tz,rx,ry,rz\n0,0,0,5,0,0",
        "1 2 3 4",
        "x,y,z,yaw,pitch\n1,2,3,4,5",
        "0 0 0 0 0 0 1",
        "2 " * 12,
    ],
)
def test_bad_pose_files_are_refused(tmp_path, text):
    (tmp_path / "p.txt").write_text(text)
    with pytest.raises(InputError, match=r"p\.txt"):
        read_poses(tmp_path / "p.txt")


@given(st.text('0123456789 ,;.\t\n-exyz#"²', max_size=50))
def test_any_text_is_read_or_refused(tmp_path, text):
    (tmp_path / "p.txt").write_text(text)
    with suppress(InputError):
        assert read_poses(tmp_path / "p.txt").isfinite().all()
    with suppress(InputError):
        assert len(parse_classes(text, "t")) >= 2


def test_named_paths():
    circle, lateral, forward = (-named_path(name)[:, :, 3] for name in ("circle", "lateral", "forward"))
    assert len(circle.round(decimals=4).unique(dim=0)) == 10
    torch.testing.assert_close(circle[0], torch.tensor([0.25, 0, 0.2]))
    assert len(lateral) == 18 and (lateral[:, 0].min(), lateral[:, 0].max()) == (-0.25, 0.25)
    assert forward[[0, -1]].tolist() == [[0, 0, 0], [0, 0, 1.5]]


def test_carla_is_scanned_not_assumed(tmp_path, capsys):
    root = write_street_scenes(tmp_path / "my rgb data")
    next(root.glob("train/*/*/ForwardCameras_04/rgb/*")).unlink()
    next(root.glob("train/*/*/SideCameras_00/depth/*")).unlink()
    pair = [f"Town02/weather_01/ForwardCameras_0{camera}/rgb/000000.png" for camera in (3, 1)]
    (root / "carla_test_frames.txt").write_text(f"source;target\r\n{';'.join(pair)}\r\n\r\n")
    data = scenes(root)
    assert "left out 1 file with no partner" in capsys.readouterr().err and data.reach() == pytest.approx(2.16)
    assert data.train[0].camera == (0.5, 0.5 * 16 / 12, 0.5, 0.5)  # fy does not follow fx through a resize
    steps = {one.name.split("/")[3]: data.reader.sample(one, (0, 1)).t.tolist() for one in data.train}
    expected = {"HorizontalCameras": [-0.54, 0, 0], "ForwardCameras": [0, 0, -0.54], "SideCameras": [0.54, 0, 0]}
    assert all(steps[rig] == pytest.approx(t) for rig, t in expected.items())
    (listed,) = data.test
    assert data.reader.sample(listed, listed.fixed_pair).t.tolist() == pytest.approx([0, 0, 1.08])
    (root / "carla_test_frames.txt").write_text(f"{pair[0]},Town09/a/b/rgb/0.png")
    with pytest.raises(InputError, match="line 1"):
        scenes(root)
    (root / "carla_test_frames.txt").write_text("source,target")
    with pytest.raises(InputError, match="no lines of 2"):
        scenes(root)


def test_version_1_streets_still_load():
    data = scenes(ROOT / "tests/fixtures/gvs_v1_streets", width=8)
    pair = data.reader.sample(data.train[0], (0, 1))
    assert float(1 / pair.inverse_depth[-1, 4]) == pytest.approx(4 * 1.5 / 3.5, abs=1e-4) and pair.labels[-1, 4] == 7


def test_the_nearer_label_wins_and_holes_are_ignored():
    warped = warped_labels(np.uint8([[9, 9, 9, 2, 2, 9, 5]]), np.array([[0, 0, 0, -2, -2, 0, np.nan]]))
    assert warped.tolist() == [[9, 2, 2, 255, 255, 9, 255]]


def test_cityscapes(tmp_path):
    ids, disparity = np.full((16, 32), 7, np.uint8), np.full((16, 32), 1, np.uint16)
    ids[:, 16:24], disparity[:, 16:24] = 26, 4 * 256 + 1  # a car, 4 pixels
    ids[:4], disparity[:4], disparity[-2:, :2] = 23, 0, 0  # sky, and a gap
    calibration = {"extrinsic": {"baseline": 0.2}, "intrinsic": {"fx": 40, "fy": 48, "u0": 15.5, "v0": 3.5}}
    for split in ("train", "val"):
        name = f"{split}/ulm/ulm_000001_000019"
        save(tmp_path / f"gtFine/{name}_gtFine_labelIds.png", ids)
        save(tmp_path / f"disparity/{name}_disparity.png", disparity)
        for kind in ("leftImg8bit", "rightImg8bit"):
            save(tmp_path / f"{kind}/{name}_{kind}.png", np.zeros((16, 32, 3), np.uint8))
        (camera := tmp_path / f"camera/{name}_camera.json").parent.mkdir(parents=True)
        camera.write_text(json.dumps(calibration))
    data = scenes(tmp_path)
    assert {data.train[0].random_pair(torch.Generator().manual_seed(i)) for i in range(9)} == {(0, 1)}
    pair = data.reader.sample(data.test[0], (0, 1))
    assert len(data.reader.classes) == 20 and pair.camera.tolist() == [1.25, 3, 0.5, 0.25] and pair.t[0] == -0.2
    assert pair.inverse_depth[4, 9] == 4 / (40 * 0.2) and pair.inverse_depth[-1, 0].isnan()
    assert (
        pair.target_labels[4].tolist() == [0] * 6 + [13] * 4 + [255] * 2 + [0] * 4
        and (pair.target_labels[0] == 10).all()
    )
    camera.write_text("{}")
    with pytest.raises(InputError, match=r"camera\.json"):
        scenes(tmp_path)


def test_cityscapes_colour_files_and_train_ids(tmp_path):
    classes = KNOWN["cityscapes"]
    colours = np.uint8([[(128, 64, 128, 255), (111, 74, 0, 255), (81, 0, 81, 255), (0, 0, 110, 255), (0, 0, 0, 255)]])
    assert read_labels(save(tmp_path / "a_color.png", colours), classes).tolist() == [[0, 19, 19, 19, 19]]
    assert read_labels(save(tmp_path / "a.png", np.uint8([[7, 11, 26, 1]])), classes).tolist() == [[0, 2, 13, 19]]

    train_ids = save(tmp_path / "b.png", np.uint8([[0, 2, 13, 255]]))
    assert read_labels(train_ids, classes.with_train_ids()).tolist() == [[0, 2, 13, 255]]
    refuse_train_ids([train_ids], classes.with_train_ids())
    refuse_train_ids([tmp_path / "a.png", tmp_path / "a_color.png", train_ids], classes)  # one odd map among good ones
    with pytest.raises(InputError, match=r"b\.png looks like .* pass --train-ids"):
        refuse_train_ids([train_ids], classes)
    with pytest.raises(InputError, match=r"id 26 .*--train-ids"):
        read_labels(tmp_path / "a.png", classes.with_train_ids())


@pytest.mark.parametrize("tool", ["VOC", "CVAT"])
def test_voc_and_cvat_exports(tmp_path, tool):
    ids = np.zeros((8, 16), np.uint8)
    ids[:, 8:] = 1
    ids[0] = 255 if tool == "VOC" else 0
    palette = np.zeros((256, 3), np.uint8)
    palette[[1, 255]] = (176, 112, 32), (224, 224, 192)
    for name in ("a", "b", "c"):
        save(tmp_path / f"JPEGImages/{name}.jpg", palette[ids])
        for kind in ("Class", "Object"):
            save(path := tmp_path / f"Segmentation{kind}/{name}.png", palette[ids])
            if tool == "VOC":
                with_palette(ids, palette).save(path)
    (tmp_path / "ImageSets/Segmentation").mkdir(parents=True)
    (tmp_path / "ImageSets/Segmentation/val.txt").write_text("b\n")
    if tool == "CVAT":
        (tmp_path / "labelmap.txt").write_text("# label:color_rgb:parts:actions\nbackground:0,0,0::\nbarn:176,112,32::")
    data = scenes(tmp_path)
    assert [[scene.name for scene in split] for split in (data.train, data.test)] == [["a", "c"], ["b"]]
    assert np.array_equal(data.reader.labels(data.test[0].shots[0]), ids) and len(data.reader.classes) == 2


def test_plain_folders_name_turned_photos_and_empty_classes(tmp_path, capsys):
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in "abcd":
        save(tmp_path / f"masks/{name}.png", 255 * np.eye(8, 16, dtype=np.uint8))
        save(photo := tmp_path / f"images/{name}.jpg", np.zeros((8, 16, 3), np.uint8))
        if name in "bd":
            Image.open(photo).copy().save(photo, exif=exif)
    with pytest.raises(InputError, match=r"(?s)b\.jpg is 8 x 16 when upright.*EXIF.*d\.jpg"):
        scenes(tmp_path)
    assert [scene.name for scene in scenes(tmp_path, skip_unreadable=True).train] == ["a", "c"]
    assert "has the class class 1. 255 means unlabelled" in capsys.readouterr().err

    (tmp_path / "classes.txt").write_text("background 0 0 0 0\nobject 255 0 0 255")
    data = scenes(tmp_path, skip_unreadable=True)
    assert data.reader.labels(data.train[0].shots[0]).sum() == 8 and "no pixel" not in capsys.readouterr().err


def test_large_frames_are_decoded_once_and_again_when_they_change(tmp_path, monkeypatch, capsys):
    folder = write_street_scenes(tmp_path / "streets", seed=1)  # 24 x 32

    def read(cache="cache", height=12, **settings):
        data = load_scenes(
            Data(data_dir=folder, height=height, width=16, cache_dir=tmp_path / cache, **settings), World()
        )
        return data, data.reader.sample(data.train[0], (0, 1))

    data, first = read()
    plain = Reader(data.reader.classes, (12, 16)).sample(data.train[0], (0, 1))
    with monkeypatch.context() as patch:
        for name in ("read_photo", "read_labels", "read_inverse_depth"):
            patch.delattr(f"data.gvs.scenes.{name}")
        torch.testing.assert_close([first, read()[1]], [plain, plain], rtol=0, atol=0, equal_nan=True)

    assert read(height=8)[1].photo.shape == (3, 8, 16)
    for entry in (tmp_path / "cache").rglob("*.npz"):
        entry.write_bytes(entry.read_bytes()[:-30])
    assert torch.equal(read()[1].photo, plain.photo)
    Image.new("RGB", (32, 24), "white").save(data.train[0].shots[0].photo)
    assert read()[1].photo.min() == 255

    (tmp_path / "a file").touch()
    assert torch.equal(read("a file")[1].labels, plain.labels)
    assert capsys.readouterr().err.count("decoded every time") == 1


@pytest.mark.parametrize("apart", [False, True], ids=["one tree", "side by side"])
def test_virtual_kitti(tmp_path, apart):
    def tree(kind):
        return tmp_path / f"vkitti_2.0.3_{kind}" if apart else tmp_path

    for variant in ("Scene01/clone", "Scene01/fog", "Scene20/clone"):
        for camera in ("Camera_0", "Camera_1"):
            frames = f"{variant}/frames/{{}}/{camera}"
            save(tree("rgb") / frames.format("rgb") / "rgb_00000.jpg", np.zeros((10, 20, 3), np.uint8))
            save(tree("depth") / frames.format("depth") / "depth_00000.png", np.full((10, 20), 400, np.uint16))
            colours = np.full((10, 20, 3), (100, 60, 100), np.uint8)
            save(tree("classSegmentation") / frames.format("classSegmentation") / "classgt_00000.png", colours)
        (texts := tree("textgt") / variant).mkdir(parents=True, exist_ok=True)
        (texts / "colors.txt").write_text("Category r g b\nTerrain 210 0 200\nRoad 100 60 100\nUndefined 0 0 0\n")
        (texts / "intrinsic.txt").write_text("frame cameraID K[0,0] K[1,1] K[0,2] K[1,2]\n0 0 12 12 9.5 4.5\n")
    data = scenes(tmp_path)
    assert [scene.weather for scene in data.train] == ["clone", "fog"] and data.test[0].name == "Scene20/clone/00000"
    pair = data.reader.sample(data.train[0], (1, 0))
    assert [*pair.camera.tolist(), float(pair.t[0])] == pytest.approx([0.6, 1.2, 0.5, 0.5, 0.532725])
    assert (pair.target_labels == 1).all() and (pair.inverse_depth == 0.25).all()


@pytest.mark.parametrize(
    ("photo", "labels"),
    [
        ("{split}/{n}.png", "{split}annot/{n}.png"), ("images/{split}/{n}.jpg", "labels/{split}/{n}.png"),
        ("{split}_img/{n}.jpg", "{split}_label/{n}.png"), ("{split}/{n}_color.png", "{split}/{n}_semantics.png"),
        ("{split}/CameraRGB/{n}.png", "{split}/CameraSeg/{n}.png"), ("{split}/{n}.png", "{split}_labels/{n}_L.png"),
    ],
)  # fmt: skip
def test_plain_folders_pair_by_name_not_by_order(tmp_path, photo, labels):
    for split, numbers in (("train", (1, 2, 10)), ("test", (2, 7))):
        for n in numbers:
            save(tmp_path / labels.format(split=split, n=n), np.full((4, 4), n, np.uint8))
            save(tmp_path / photo.format(split=split, n=n), np.full((4, 4, 3), 20 * n, np.uint8))
    save(tmp_path / photo.format(split="train", n=0), np.zeros((4, 4, 3), np.uint8))
    data = scenes(tmp_path)
    assert (len(data.train), len(data.test), len(data.reader.classes), data.stereo) == (3, 2, 11, False)
    for pair in (data.reader.sample(scene, scene.fixed_pair) for scene in data.train + data.test):
        assert pair.photo[0, 0, 0] == 20 * pair.labels[0, 0]


def test_accents_read_alike_in_either_form_and_a_broken_cell_is_refused():
    assert parse_classes("cafe\u0301,1,2,3\nroad,4,5,6", "t").names == ("caf\xe9", "road")
    for header in ("", "name,r,g,b\n"):
        with pytest.raises(InputError, match="line break"):
            parse_classes(header + '"sky\nabove",1,2,3\nroad,4,5,6\ncar,7,8,9', "t")
