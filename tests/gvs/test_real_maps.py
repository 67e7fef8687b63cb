"""Label maps as street sets and drawing programs save them."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw

from common.errors import InputError
from data.gvs.any_maps import legend_named, read_any_map
from data.gvs.classes import KNOWN, numbered_classes
from data.gvs.legends import LEGENDS, closest_class
from pipelines import gvs
from tests.jobs import ROOT

CARLA = KNOWN["carla"]
SCRIPT = ROOT / "train_gvs.py"

# One street, as rows of this table. The numbers are from each set's own documentation.
THINGS = ("none", "building", "road", "sidewalk", "vehicle", "pedestrian", "vegetation")
IDS = {
    "cityscapes": (23, 11, 7, 8, 26, 25, 22),  # a rider, and terrain
    "cityscapes-train-ids": (10, 2, 0, 1, 15, 11, 8),  # a bus
    "camvid": (0, 1, 3, 4, 8, 10, 5),
    "carla": (13, 1, 7, 8, 10, 4, 22),
    "carla-0.9.14": (11, 3, 1, 2, 14, 12, 9),
}
COLOURS = {
    "cityscapes": "4682b4 464646 804080 f423e8 00008e ff0000 98fb98",
    "camvid": "808080 800000 804080 0000c0 4080c0 c08040 c0c000",
    "carla": "4682b4 464646 804080 f423e8 00008e dc143c 91aa64",
}
STREET = np.repeat([0, 1, 2], 16)[:, None].repeat(96, 1)
STREET[32:, 80:] = 3
STREET[26:38, 30:50] = 4
STREET[24:36, 84:88] = 5
STREET[10:30, :12] = 6
EXPECTED = np.uint8([CARLA.names.index(name) for name in THINGS])[STREET]


def palette_of(name):
    return np.uint8([list(bytes.fromhex(colour)) for colour in COLOURS[name].split()])


def save(path, values):
    Image.fromarray(np.uint8(values)).save(path)
    return path


@pytest.mark.parametrize("name", COLOURS)
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_colours_tell_their_set(tmp_path, name, mode):
    picture = Image.fromarray(palette_of(name)[STREET])
    (picture.quantize(16) if mode == "P" else picture.convert(mode)).save(tmp_path / "a.png")
    read = read_any_map(tmp_path / "a.png", CARLA)
    assert read.legend.title == name and np.array_equal(read.labels, EXPECTED)


@pytest.mark.parametrize("name", IDS)
def test_ids_are_refused_until_classes_names_their_set(tmp_path, name):
    path = save(tmp_path / "a.png", np.array(IDS[name])[STREET])
    with pytest.raises(InputError, match=rf"--classes\. .* --classes {name}" if name != "carla" else "--classes"):
        read_any_map(path, CARLA)
    assert np.array_equal(read_any_map(path, CARLA, legend_named(name, CARLA)).labels, EXPECTED)


@pytest.mark.parametrize(
    ("name", "file"), [("cityscapes", "a_gtFine_labelIds.png"), ("cityscapes-train-ids", "a_gtFine_labelTrainIds.png")]
)
def test_cityscapes_names_its_files(tmp_path, name, file):
    read = read_any_map(save(tmp_path / file, np.array(IDS[name])[STREET]), CARLA)
    assert read.legend.title == name and np.array_equal(read.labels, EXPECTED)


def test_train_ids_are_not_taken_for_label_ids(tmp_path):
    path = save(tmp_path / "a.png", np.array(IDS["cityscapes-train-ids"])[STREET])
    with pytest.raises(InputError, match="--classes cityscapes-train-ids"):
        read_any_map(path, CARLA, legend_named("cityscapes", CARLA))
    assert np.array_equal(read_any_map(path, CARLA, legend_named(None, CARLA, train_ids=True)).labels, EXPECTED)


@pytest.mark.parametrize("ids", [IDS["carla"], IDS["carla-0.9.14"], (0, 1, 7, 8, 10, 4, 9)])
def test_in_carlas_red_channel_the_road_tells_the_release(tmp_path, ids):
    path = save(tmp_path / "a.png", np.array(ids)[STREET][..., None] * [1, 0, 0])
    assert np.array_equal(read_any_map(path, CARLA).labels, EXPECTED)


def test_the_models_own_ids_need_no_flag(tmp_path):
    assert np.array_equal(read_any_map(save(tmp_path / "a.png", EXPECTED), CARLA).labels, EXPECTED)
    assert np.array_equal(read_any_map(save(tmp_path / "b.png", STREET), numbered_classes(7)).labels, STREET)


def test_a_cars_own_bonnet_becomes_road(tmp_path):
    ids = np.array(IDS["cityscapes"])[STREET]
    ids[-4:, 20:60] = 1
    assert np.array_equal(read_any_map(save(tmp_path / "a_gtFine_labelIds.png", ids), CARLA).labels, EXPECTED)


@pytest.mark.parametrize("model", KNOWN.values(), ids=KNOWN)
def test_every_class_of_every_set_has_a_place_in_every_street_model(model):
    for legend in LEGENDS.values():
        for name in {*legend.by_id.values(), *legend.by_colour.values()}:
            assert closest_class(name, model.names) is not None, name


def test_a_file_of_classes_is_matched_by_name_or_else_by_row(tmp_path):
    path = save(tmp_path / "a.png", STREET.clip(max=2))
    (table := tmp_path / "classes.txt").write_text("Sky 1 1 1\nTrafficLight 2 2 2\nroad_line 3 3 3")
    assert np.unique(read_any_map(path, CARLA, legend_named(table, CARLA)).labels).tolist() == [0, 6, 12]
    three = numbered_classes(3)
    assert np.array_equal(read_any_map(path, three, legend_named(table, three)).labels, STREET.clip(max=2))
    table.write_text("sky 1 1 1\nsofa 2 2 2\nroad 3 3 3")
    with pytest.raises(InputError, match=r"class sofa .* the model only none, building"):
        read_any_map(path, CARLA, legend_named(table, CARLA))


@pytest.mark.parametrize("seed", range(6))
def test_smooth_edges_snap_to_a_class_beside_them(tmp_path, seed):
    rng = np.random.default_rng(seed)
    large = Image.new("P", (512, 384), 7)
    large.putpalette(np.ravel(CARLA.colours).tolist())
    for label in rng.integers(13, size=6):
        corner = rng.uniform(0, 300, 2)
        ImageDraw.Draw(large).ellipse([*corner, *corner + rng.uniform(60, 200, 2)], fill=int(label))
    smooth = large.convert("RGB").resize((128, 96), Image.Resampling.LANCZOS if seed % 2 else Image.Resampling.BOX)
    smooth.save(tmp_path / "a.png")

    true = np.array(large)[2::4, 2::4]
    labels = read_any_map(tmp_path / "a.png", CARLA).labels
    assert (np.array(CARLA.colours)[true] != np.array(smooth)).any(2).mean() > 0.02
    assert (labels != true).mean() < 0.015 and set(np.unique(labels)) <= set(np.unique(true))


def test_an_unknown_colour_and_a_photo_are_named(tmp_path):
    colours = np.array(CARLA.colours)[EXPECTED]
    colours[5:12, 40:50] = (1, 200, 3)
    with pytest.raises(InputError, match=r"colour \[1, 200, 3\] at row 6, column 41"):
        read_any_map(save(tmp_path / "a.png", colours), CARLA)
    with pytest.raises(InputError, match="looks like a photo: give its --depth"):
        read_any_map(save(tmp_path / "b.png", np.random.default_rng(0).integers(256, size=(40, 40, 3))), CARLA)


def test_real_maps(outside_data):
    street = outside_data("street")
    for path in (street / "carla_0.8/CameraSeg").iterdir():
        assert np.array_equal(read_any_map(path, CARLA).labels, np.array(Image.open(path))[..., 0])
    for path in (street / "carla_gvs_maps").iterdir():
        assert np.array_equal(read_any_map(path, CARLA).labels, np.array(Image.open(path)))
    for path in street.glob("CamVid/*annot/*.png"):
        with pytest.raises(InputError, match="--classes camvid"):
            read_any_map(path, CARLA)
        pavement = np.array(Image.open(path)) == 4
        assert (read_any_map(path, CARLA, LEGENDS["camvid"]).labels[pavement] == CARLA.names.index("sidewalk")).all()


def test_the_default_style_is_daylight():
    sky = gvs.load().render(EXPECTED, frames=1).photos[0, :, :20, 40:].mean((1, 2))
    assert sky[2] > 0.75 and sky[2] > sky[0] + 0.15


@pytest.mark.ci
def test_render_takes_a_cityscapes_map_as_it_is(jobs):
    save(jobs.folder / "ulm_gtFine_labelIds.png", np.array(IDS["cityscapes"])[STREET])
    save(jobs.folder / "drawn.png", np.array(CARLA.colours)[EXPECTED][:, :70])
    output = jobs.start(SCRIPT, "render", "ulm_gtFine_labelIds.png", "drawn.png", "--frames", 1).succeeds().output
    assert "read as cityscapes" in output and "rider (as pedestrian)" in output

    for name, columns, fov in (("ulm_gtFine_labelIds", 96, 49), ("drawn", 70, 90)):
        cameras = json.loads((jobs.folder / f"rendered/{name}/cameras.json").read_text())
        focal = columns / 2 / np.tan(np.radians(fov / 2))
        assert [cameras["fx"], cameras["fy"]] == pytest.approx([focal, focal])
