"""Files as other programs really write them, each against the result that its source gives."""

import json
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from PIL import Image

from common.errors import InputError
from common.world import World
from data.depth_maps import nearness_of, read_map
from data.gifs.scans import scan_of
from data.gvs.classes import read_classes
from data.gvs.dataset import load_scenes
from data.gvs.poses import read_poses
from data.image_sets.dataset import DataSpec
from data.images import read_image
from data.images.masks import read_mask
from data.meshes import read_mesh
from data.meshes.clouds import cloud_of, read_cloud
from models.holo.layers import plane_of_each_pixel
from pipelines.gvs.options import Data
from tests.conformance.scripts import DDPM, GVS, HOLO
from tests.data.test_images import display_p3
from tests.jobs import load_last, saved_steps
from tests.samples import noise_images

CLOUDS = (
    *("points3D.txt", "paraview.csv", "survey.csv", "stamped.csv", "labelled.csv", "two_scans.pts"),
    *("no_face_property.ply", "vertex_lists.ply"),
)


@pytest.mark.parametrize("name", CLOUDS)
def test_clouds(outside_data, name):
    folder = outside_data("user_files")
    np.testing.assert_allclose(read_cloud(folder / name).points, np.loadtxt(folder / "truth.xyz"), rtol=1e-7)


def test_the_others(outside_data):
    folder = outside_data("user_files")
    for name, (triangles, area) in {"quad_and_triangle.ply": (3, 1.5), "texcoords.ply": (2, 1)}.items():
        mesh = read_mesh(folder / name)
        assert (len(mesh.triangles), mesh.areas().sum()) == (triangles, area)
    classes = read_classes(folder / "classes.csv")
    assert (classes.names[0], classes.colours[0], classes.ids[0]) == ("sky", (70, 130, 180), (0,))
    assert read_classes(folder / "labelmap.txt").names == ("background", "barn")
    masks = [read_mask(folder / name) for name in ("mask_on_transparent.png", "mask_0_1.png")]
    assert masks[0].sum() == 16 and np.array_equal(*masks)
    with pytest.raises(InputError, match=r"RelativeTime, Latitude, Longitude, Elevation.*--columns.*degrees"):
        read_cloud(folder / "unknown_header.csv")
    with pytest.raises(InputError, match=r"rx, ry, rz.*--columns"):
        read_poses(folder / "poses_named.csv")


def test_a_row_of_zeros_among_survey_coordinates_is_dropped_and_counted():
    points = np.random.default_rng(0).random((500, 3)) + np.array([4e5, 5e6, 300])
    scan = scan_of(cloud_of(np.vstack([points, [0, 0, 0]])), None, "a")
    np.testing.assert_allclose(scan.frame.to_file(scan.points), points, rtol=0, atol=1e-6)
    assert scan.remarks == ("dropped 1 stray (--keep-strays keeps them)",)
    scan = scan_of(cloud_of(np.vstack([points, [0, 0, 0]])), None, "a", keep_strays=True)
    assert scan.remarks == ("dropped 1 far from all others",)
    with pytest.raises(InputError, match="two frames"):
        scan_of(cloud_of(np.vstack([points, points[:20] - points[0]])), None, "a")


@pytest.mark.ci
@pytest.mark.parametrize("script", [DDPM], ids=str)
@pytest.mark.parametrize("value", [0, 255])
def test_a_mask_of_all_or_nothing_is_refused(script, jobs, unbroken, value):
    Image.new("L", (8, 8), value).save(jobs.folder / "mask.png")
    flags = ("--mode", "inpaint", "--mask", "mask.png", "--checkpoint", unbroken(1), "--output", "out")
    jobs.start(script.path, "sample", *flags).fails(2, "mask.png selects", "every" if value else "no pixel")


@pytest.mark.ci
@pytest.mark.parametrize("script", [HOLO], ids=str)
def test_another_photos_colours_never_join_a_hologram_and_an_input_is_never_replaced(script, jobs):
    def generate(*words):
        return jobs.start(
            script.path, "generate", "--method", "double-phase", "--slm", 24, 32, "--distance", 0.4, *words
        )

    for folder, pixels in zip("ab", noise_images(2, 16, 16, 3), strict=True):
        (jobs.folder / folder).mkdir()
        Image.fromarray(pixels).save(jobs.folder / folder / "photo.png")
    generate("a", "--channel", "r", "--output", "out").succeeds()
    (jobs.folder / "out/photo_recon.png").unlink()
    generate("b", "--channel", "g", "--output", "out").fails(2, "photo_phase_r.png", "another input")
    generate("b", "--channel", "g", "--output", "out", "--overwrite").succeeds()
    assert [path.name for path in jobs.folder.glob("out/*phase*")] == ["photo_phase_g.png"]

    (jobs.folder / "b/photo.png").rename(jobs.folder / "a/photo_recon.png")
    generate("a", "--output", "a", "--overwrite").fails(2, "photo_recon.png is an input")


@pytest.mark.ci
@pytest.mark.parametrize("script", [DDPM], ids=str)
def test_a_run_from_before_colour_profiles_goes_on_with_its_own_pixels(smoke):
    (data := smoke.jobs.folder / "data").mkdir()
    for index, pixels in enumerate(noise_images(10, 8, 8, 3)):
        Image.fromarray(pixels).save(data / f"{index}.png", icc_profile=display_p3())
    smoke.start("--data-dir", data, "--steps", 2, "--no-colour-profiles").succeeds()
    config = smoke.run / "config.yaml"
    config.write_text(config.read_text().replace("colour_profiles: false\n", ""))
    for steps in (3, 4):
        smoke.start("--data-dir", data, "--steps", steps).succeeds()
    assert saved_steps(smoke.run) == [2, 3, 4] and load_last(smoke.run)["config"]["colour_profiles"] is False
    smoke.start("--data-dir", data, "--colour-profiles").fails(2, "checksum")


@pytest.fixture
def more(outside_data):
    return outside_data("user_files/more")


def test_image_sets(more):
    def load(name, size=8):
        return DataSpec(more / name, val_images=0).load(size)

    hub = load("hub_splits")
    assert len(hub.train) == 40 and len(hub.held_out) + len(hub.test) == 21 and hub.held_out is not hub.test
    animals = load("with_metadata")
    assert animals.classes == ("cat", "dog", "fox") and np.bincount(animals.train.cached.labels).tolist() == [8] * 3
    upright = np.load(more / "emnist_upright.npy")
    emnist = load("emnist", 28)
    found = np.concatenate([emnist.train.cached.pixels, emnist.test.cached.pixels])[: len(upright)]
    assert np.array_equal(found.squeeze(), upright.squeeze()[: len(found)])
    assert len(load("dotslash.zip").train) == sum(".png" in name for name in ZipFile(more / "dotslash.zip").namelist())


def test_our_statistics_serve_only_their_own_size(more, jobs):
    def evaluate(output, *flags):
        return jobs.start(DDPM.path, "evaluate", "--samples", more / "images_32.npy", "--output", output, *flags)

    evaluate("small", "--data-dir", more / "images_32.npy", "--image-size", 16).succeeds()
    evaluate("large", "--stats", "small/sample_stats.npz").fails(2, "16 x 16", "32 x 32", "--image-size")
    evaluate("same", "--stats", "small/sample_stats.npz", "--image-size", 16).succeeds()
    assert json.loads((jobs.folder / "same/eval.json").read_text())["scores"]["model"]["frechet"] < 1e-3


@pytest.mark.parametrize(("name", "classes"), [("mmseg", None), ("pix2pixhd", "cityscapes")])
def test_folders_of_labels_and_photos(more, name, classes):
    data = load_scenes(Data(data_dir=more / name, classes=classes), World())
    assert (len(data.train) + len(data.val), len(data.test)) == (14, 4)
    assert all(Path(scene.shots[0].labels).parts[-2].startswith("val") for scene in data.test)


def test_photos(more):
    truth = read_image(more / "photo_truth.png")
    assert (read_image(more / "adobe_by_exif.jpg") - truth).abs().mean() < 3 / 255
    assert (read_image(more / "white_is_zero.tif") - truth.mean(0)).abs().max() < 1 / 255
    assert (read_image(more / "twelve_bit_rgb.tif", image_bits=12) - truth).abs().max() < 1e-6
    for name, words in {"hdr_pq.avif": "HDR", "twelve_bit_rgb.tif": "--image-bits"}.items():
        with pytest.raises(InputError, match=words):
            read_image(more / name)


def test_a_relative_depth_map_is_refused_and_then_spread_over_the_planes(more):
    values = read_map(more / "relative_depth_16bit.png")
    for same in (values, values / 65535, (values // 257).astype(np.uint8)):
        with pytest.raises(InputError, match=r"relative map.*--depth-kind"):
            nearness_of(same, None, "a")
        near, far = (torch.from_numpy(nearness_of(same, kind, "a")) for kind in ("disparity", "depth"))
        assert plane_of_each_pixel(near, 5).flatten().bincount().max() < 0.4 * values.size
        assert (plane_of_each_pixel(near, 5) + plane_of_each_pixel(far, 5) == 4).float().mean() > 0.99


def test_real_depth_is_not_taken_for_a_relative_map(outside_data):
    for file in outside_data("rgbd").glob("*/disp0GT.pfm"):
        millimetres = np.nan_to_num(1e5 / read_map(file), posinf=0).astype(np.uint16)
        millimetres[0, :9] = 65535
        np.testing.assert_array_equal(nearness_of(millimetres, None, "a"), nearness_of(millimetres, "depth", "a"))


def test_scans(more):
    cloud = read_cloud(more / "withheld.laz")
    assert cloud.withheld == 500 and cloud.points[:, 2].max() < 35
    assert "500 withheld" in scan_of(cloud, None, "a").remarks[0]
    splat = read_cloud(more / "splat.ply")
    expected = np.where(splat.points[:, 1:2] > 0, (0.9, 0.1, 0.1), (0.1, 0.2, 0.8))
    np.testing.assert_allclose(splat.colours / 255, expected, atol=0.003)
    refusals = {"degrees.laz": "geographic", "m305.e57": "300 .* 305", "vlr.las": "damaged", "rec.las": "too short"}
    for name, words in refusals.items():
        with pytest.raises(InputError, match=words):
            read_cloud(more / name)


@pytest.mark.parametrize("text", ["name,id,r,g,b\nsky,0,,130,180\n", "# classes\nsky,,130,180,4\n"])
def test_an_empty_cell_does_not_shift_a_classs_colour(tmp_path, text):
    (tmp_path / "classes.csv").write_text(text + "road,1,128,64,128\n")
    with pytest.raises(InputError, match=r"line 2: .*empty"):
        read_classes(tmp_path / "classes.csv")


@pytest.mark.ci
def test_train_ids_stop_training(jobs):
    for index in range(5):
        for kind, name in {"train_label": "gtFine_labelIds", "train_img": "leftImg8bit"}.items():
            (jobs.folder / "data" / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8([[0, 2, 13]] * 3)).save(jobs.folder / f"data/{kind}/a_{index}_{name}.png")
    train = (GVS.path, "--config", "smoke", "--data-dir", "data", "--classes", "cityscapes", "--dry-run")
    jobs.start(*train).fails(2, "--train-ids")
    jobs.start(*train, "--train-ids").succeeds()
