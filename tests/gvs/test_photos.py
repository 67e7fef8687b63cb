"""Moving a photo by its depth, against closed forms, ray-cast towns and real stereo pairs."""

import json

import numpy as np
import pytest
import torch
import trimesh
from kornia.geometry import warp_perspective
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

from benchmarks.gvs_photos import scores_of_pair
from benchmarks.plain_gvs import homographies
from common.errors import InputError
from common.pixels import psnr
from data.made_up.town_camera import TownCamera
from data.made_up.towns import make_town
from models.gvs.paths import poses_at
from pipelines import gvs
from tests.jobs import ROOT

SCRIPT = ROOT / "train_gvs.py"
TEXTURE = torch.rand(3, 48, 64, generator=torch.Generator().manual_seed(0)).mul(255).round() / 255


def at(x=0.0, y=0.0, z=0.0):
    return poses_at(torch.tensor([[x, y, z]]))


def test_standing_still_gives_the_photo_whatever_its_depth():
    depth = ndimage.zoom(np.random.default_rng(0).uniform(1, 9, (6, 8)), 8, order=0)
    views = gvs.render_photo(TEXTURE, depth, path=at())
    torch.testing.assert_close(views.photos[0], TEXTURE, atol=1e-3, rtol=0)
    assert views.labels is None and views.seen.min() > 0.999


def test_a_slope_moves_each_row_by_its_own_disparity():
    disparity = np.arange(1.0, 49)[:, None].repeat(64, 1) / 4  # a whole number in every fourth row
    views = gvs.render_photo(TEXTURE, disparity, depth_kind="disparity", baseline=0.2, path=at(0.2))
    for row in range(3, 44, 4):
        shift = (row + 1) // 4
        torch.testing.assert_close(views.photos[0, :, row, :-shift], TEXTURE[:, row, shift:], atol=2e-3, rtol=0)
        assert views.seen[0, row].round().tolist() == [1] * (64 - shift) + [0] * shift


def test_a_wall_turns_as_kornia_turns_it():
    photo = torch.nn.functional.interpolate(TEXTURE[None, :, :6, :8], scale_factor=12, mode="bilinear")[0]
    turn = torch.tensor(Rotation.from_euler("xyz", [3, -5, 8], degrees=True).as_matrix()).float()[None]
    t = torch.tensor([[0.3, -0.1, -0.6]])
    views = gvs.render_photo(photo, np.full((72, 96), 4.0), fov=90, path=torch.cat([turn, t[..., None]], 2))
    camera = torch.tensor([[0.5, 0.5 * 96 / 72, 0.5 - 0.5 / 96, 0.5 - 0.5 / 72]])
    theirs = warp_perspective(photo[None], homographies(camera, turn, t, torch.tensor([0.25]), (72, 96))[0], (72, 96))
    within = torch.from_numpy(ndimage.binary_erosion(views.seen[0] > 0.99, iterations=2))
    assert within.float().mean() > 0.6 and (views.photos - theirs)[..., within].abs().mean() < 0.005


@pytest.mark.parametrize("blur", [0, 1])
@pytest.mark.parametrize("way", [(1, 0), (-1, 0), (0, 1)])
def test_what_a_thing_hid_is_filled_from_behind_it(blur, way):
    """A red square before a blue wall. Its border pixels are half of each, as a camera gives them."""
    is_near = np.zeros((64, 64))
    is_near[24:40, 24:40] = 1
    red = np.maximum(is_near, 0.5 * ndimage.maximum_filter(is_near, 3))
    disparity = 2 + 10 * ndimage.gaussian_filter(is_near, blur)
    views = gvs.render_photo(
        np.dstack([red, 0 * red, 1 - red]), disparity, depth_kind="disparity", baseline=1, path=at(*way)
    )
    moved = np.roll(red, (-12 * way[1], -12 * way[0]), (0, 1))
    away = ndimage.maximum_filter(moved, 3) == 0
    assert views.photos[0, 0][away].max() < 0.02
    assert views.photos[0, 0][ndimage.minimum_filter(moved, 3) == 1].min() > 0.95
    assert views.seen[0, 32 + 3 * way[1], 32 + 3 * way[0]] == 0


def test_each_way_to_give_a_depth_moves_the_photo_alike(tmp_path):
    metres = np.full((48, 64), 4.0, np.float32)
    metres[10:30, 20:40] = 2
    pixels = 32 * 0.5 / metres  # a 90 degree field, and cameras 0.5 m apart
    Image.fromarray((1000 * metres).astype(np.uint16)).save(tmp_path / "depth.png")
    Image.fromarray((256 * pixels).astype(np.uint16)).save(tmp_path / "disp.png")
    ways = [
        (tmp_path / "depth.png", {}),
        (tmp_path / "disp.png", {"baseline": 0.5}),
        (torch.tensor(100 * metres), {"depth_scale": 0.01}),
        (pixels.repeat(2, 0).repeat(2, 1), {"depth_kind": "disparity", "baseline": 0.25}),
    ]
    expected = gvs.render_photo(TEXTURE, metres, fov=90, path=at(0.25))
    for depth, flags in ways:
        views = gvs.render_photo(TEXTURE, depth, fov=90, path=at(0.25), **flags)
        torch.testing.assert_close(views.photos, expected.photos, atol=1e-3, rtol=0)
        torch.testing.assert_close(views.inverse_depth, expected.inverse_depth, atol=1e-4, rtol=0)


def test_the_default_path_suits_any_unit_and_never_leaves_the_photo():
    depth = 1 / np.linspace(0.2, 0.5, 48)[:, None].repeat(64, 1)
    small, large = (gvs.render_photo(TEXTURE, depth * unit, frames=4) for unit in (0.01, 100))
    torch.testing.assert_close(small.photos, large.photos, atol=0.01, rtol=0)
    assert small.seen.min() > 0.99 and (small.photos[0] - small.photos[2]).abs().mean() > 0.1


def test_a_towns_photo_moves_by_its_map_alone():
    step, model, gains = np.array([0.54, 0, 0]), gvs.load(), []
    for index in range(3):
        camera = TownCamera(make_town(f"unseen {index}"), sideways=False)
        photo, target = (camera.photograph(place, (160, 160), 0) for place in (0 * step, step))
        views = model.render(camera.depth_and_labels(0 * step, (160, 160))[1], photo=photo, path=at(0.54))
        photo, target = (torch.from_numpy(pixels).permute(2, 0, 1) / 255 for pixels in (photo, target))
        gains.append(psnr(views.photos[0], target) - psnr(photo, target))
    assert np.mean(gains) > 3


def test_real_stereo_pairs(outside_data):
    rows = [
        scores_of_pair(scene / "im0.png", scene / "im1.png", scene / "disp0GT.pfm")
        for scene in sorted(outside_data("rgbd").glob("*/"))
    ]
    assert len(rows) == 4 and np.mean([row["ours"] - row["plain warp"] for row in rows]) > 0.5
    kitti = outside_data("street") / "kitti2015"
    row = scores_of_pair(*(kitti / kind / "000001_10.png" for kind in ("left", "right", "gt_disp")))
    assert row["ours"] > row["unmoved"] + 4


@pytest.mark.parametrize(
    ("depth", "words"), [(np.ones((64, 48)), "same view"), (np.zeros((48, 64)), "no depth above 0")]
)
def test_a_wrong_map_is_refused(depth, words):
    with pytest.raises(InputError, match=words):
        gvs.render_photo(TEXTURE, depth)


@pytest.mark.ci
def test_the_command_moves_photos_by_a_depth_or_by_a_map(jobs):
    labels = np.repeat(np.uint8([0, 1, 7]), 16)[:, None].repeat(64, 1)
    for folder in ("photos", "depths", "labels"):
        (jobs.folder / folder).mkdir()
    for name in "ab":
        Image.fromarray((255 * TEXTURE).byte().permute(1, 2, 0).numpy()).save(jobs.folder / f"photos/{name}.jpg")
        Image.fromarray(labels).save(jobs.folder / f"labels/{name}.png")
        np.save(jobs.folder / f"depths/{name}.npy", 10.0 - labels)

    jobs.start(SCRIPT, "render", "photos/a.jpg").fails(2, "lossless", "--depth")
    jobs.start(SCRIPT, "render", "photos", "--depth", "depths", "--style-seed", 1).fails(2, "no style")
    output = jobs.start(SCRIPT, "render", "photos", "--depth", "depths", "--frames", 2, "--glb").succeeds().output
    assert "3 m at the nearest" in output and "shipped model" not in output
    folder = jobs.folder / "rendered/b"
    kinds = {path.name.split("_")[0] for path in folder.glob("[!.]*")}
    assert kinds == {"color", "disparity", "valid", "animation.gif", "animation.mp4", "cameras.json", "scene.glb"}
    assert sorted(-plane.vertices[0, 2] for plane in trimesh.load(folder / "scene.glb").dump()) == pytest.approx(
        [3, 9, 10]
    )
    assert json.loads((folder / "cameras.json").read_text())["weights"] is None

    path = ("--path", "forward", "--frames", 2, "--amplitude", 2.5)  # further than a painted map may go
    output = jobs.start(SCRIPT, "render", "labels", "--photo", "photos", *path, "-o", "out").succeeds().output
    assert "smears" not in output
    first, photo = (np.array(Image.open(jobs.folder / name)) for name in ("out/a/color_0000.png", "photos/a.jpg"))
    assert np.abs(first.astype(int) - photo).max() <= 1
