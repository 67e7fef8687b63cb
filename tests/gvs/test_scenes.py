"""The made-up town, frames at the map's own size, and the GLB and MP4 files."""

import io
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import trimesh
from PIL import Image

from common.world import World
from data.gvs.classes import KNOWN
from data.gvs.dataset import load_scenes
from data.gvs.plane_files import planes_glb
from data.gvs.scenes import warped_labels
from data.images.grids import write_mp4
from data.made_up.street_camera import SKY_METRES
from data.made_up.streets import LINE, PEDESTRIAN, ROAD, VEHICLE
from data.made_up.town_camera import TownCamera
from data.made_up.towns import make_town
from models.gvs.architecture import Architecture
from models.gvs.enlarging import Enlarger
from models.gvs.model import GVS
from models.gvs.paths import poses_at
from models.gvs.renderer import MPI, View
from pipelines.gvs import Pipeline
from pipelines.gvs.model import Model
from pipelines.gvs.options import Data
from tests.ddpm.helpers import randomise
from tests.jobs import ROOT

CAMERA = (0.5, 0.67, 0.45, 0.55)
DISC = np.where(np.hypot(*(np.mgrid[:72, :96] - 40.3)) < 21, 10, 7).astype(np.uint8)


def test_a_towns_depth_and_labels_are_what_another_ray_caster_finds():
    import igl

    town = make_town("a")
    position = np.array([0.54, 0, 0])
    depth, labels = TownCamera(town, sideways=False).depth_and_labels(position, (24, 32))
    rows, columns = np.mgrid[:24, :32] + 0.5
    rays = np.stack([(columns - 16) / 16, (rows - 12) / 16, np.ones_like(rows)], -1).reshape(-1, 3) @ town.axes.T
    lengths = np.linalg.norm(rays, axis=1)
    vertices = town.triangles.corners.reshape(-1, 3)
    faces = np.arange(len(vertices)).reshape(-1, 3)
    tree = igl.AABB()
    tree.init(vertices, faces)
    origins = np.tile(town.place + town.axes @ position, (len(rays), 1))
    hit, distance, _ = tree.intersect_ray_first(vertices, faces, origins, rays / lengths[:, None])
    hit = hit.ravel()
    expected = np.where(hit < 0, SKY_METRES, distance.ravel() / lengths)
    assert np.isclose(depth.ravel(), expected, rtol=1e-3).mean() > 0.99
    assert (
        np.where(labels == LINE, ROAD, labels).ravel() == np.where(hit < 0, 0, town.triangles.labels[hit])
    ).mean() > 0.99
    assert (labels[:3] == 0).any() and np.isin(labels[-1], [ROAD, LINE]).mean() > 0.5  # it stands upright


@pytest.mark.ci
def test_towns_have_every_class_and_near_traffic_and_their_files_agree_between_cameras(tmp_path):
    settings = Data(
        scenery="town", builtin_scenes=24, test_scenes=1, val_scenes=0, height=64, width=64, cache_dir=tmp_path
    )
    data = load_scenes(settings, World())
    pairs = [data.reader.sample(scene, (2, 3)) for scene in data.train]
    assert torch.cat([pair.labels for pair in pairs]).unique().tolist() == list(range(13))
    near = [
        torch.isin(pair.labels[pair.inverse_depth > 1 / 5], torch.tensor([VEHICLE, PEDESTRIAN])).any() for pair in pairs
    ]
    assert sum(near) >= len(pairs) / 4
    assert max(pair.inverse_depth.max() for pair in pairs) < 1

    errors = {"moved": [], "copied": []}
    for pair in pairs:
        if pair.t[0]:  # a sideways step
            moved = warped_labels(pair.labels.numpy(), (32 * pair.t[0] * pair.inverse_depth).numpy())
            errors["moved"].append((moved != pair.target_labels.numpy())[moved < 13].mean())
            errors["copied"].append((pair.labels != pair.target_labels).float().mean())
    assert np.mean(errors["moved"]) < np.mean(errors["copied"]) / 2


def test_enlarging_keeps_each_classs_values_to_itself_and_is_bilinear_within_one():
    large = torch.from_numpy(DISC)
    small = large[2::4, 2::4]
    assert (Enlarger(small, large)(small[None].float())[0] - large).abs().max() < 0.1
    assert (F.interpolate(small[None, None].float(), large.shape, mode="bilinear") - large).abs().max() > 1

    ramp = torch.arange(24.0).expand(2, 18, 24)
    expected = F.interpolate(ramp[None], (72, 96), mode="bilinear")[0]
    torch.testing.assert_close(Enlarger(0 * small, 0 * large)(ramp), expected, rtol=0, atol=0.03)


@pytest.fixture
def pipeline():
    small = {"sun": "small", "sun_widths": (4, 8), "modulation": "light", "decoder": "shallow", "spade_norm": "none"}
    arch = Architecture(18, 24, num_planes=5, ngf=2, z_dim=4, crop_size=8, num_upsampling_layers="few", **small)
    torch.manual_seed(0)
    net = GVS(arch).eval().requires_grad_(False)
    randomise(net.generator.decoder).out.weight *= 2  # for contrast
    rig = {"camera": CAMERA, "baseline": 0.54, "reach": 2.16}
    source = {"origin": "random", "path": Path(), "run_dir": None, "training": {}}
    return Pipeline(Model(net=net, classes=KNOWN["carla"], paints=True, **rig, **source), World())


def test_frames_at_the_maps_size_have_its_edges_and_the_small_frames_contents(pipeline):
    poses = poses_at(torch.tensor([[0.0, 0, 0], [0.4, 0, 0]]))
    small, large = (pipeline.render(DISC, path=poses, size=size) for size in (None, DISC.shape))
    assert np.array_equal(large.labels[0], DISC)
    assert not np.array_equal(F.interpolate(small.labels[:1, None], DISC.shape)[0, 0], DISC)
    assert (F.avg_pool2d(large.inverse_depth, 4) - small.inverse_depth).abs().mean() < 0.02
    assert (large.labels[1, 2::4, 2::4] == small.labels[1]).float().mean() > 0.95


def view_of_glb(path, position, size):
    """Cast each pixel's ray at each plane of the file, and blend them from the back. `position` is in glTF's axes."""
    fx, fy, cx, cy = CAMERA
    rows, columns = ((np.arange(side) + 0.5) / side for side in size)
    rays = np.stack(np.broadcast_arrays((columns - cx) / fx, (cy - rows[:, None]) / fy, -1), -1)
    picture = torch.zeros(3, *size)
    for plane in sorted(trimesh.load(path).dump(), key=lambda plane: plane.vertices[0, 2]):
        points = position + rays * (position[2] - plane.vertices[0, 2])
        to_uv, *_ = np.linalg.lstsq(np.c_[plane.vertices[:, :2], np.ones(len(plane.vertices))], plane.visual.uv)
        uv = np.concatenate([points[..., :2], np.ones((*size, 1))], -1) @ to_uv  # trimesh's v points up
        texture = torch.from_numpy(np.array(plane.visual.material.baseColorTexture)).permute(2, 0, 1) / 255
        grid = torch.from_numpy((2 * uv - 1) * [1, -1]).float()
        rgba = F.grid_sample(texture[None], grid[None], padding_mode="border", align_corners=False)[0]
        picture = picture.lerp(rgba[:3], rgba[3:])
    return picture


def test_the_glbs_planes_blend_to_the_frame_and_move_as_our_renderer_moves_them(pipeline, tmp_path):
    pixels, rho = pipeline.scene(DISC, pipeline.random_style(0), CAMERA, DISC.shape).planes()
    (tmp_path / "scene.glb").write_bytes(planes_glb(pixels.permute(0, 2, 3, 1).numpy(), (1 / rho).tolist(), CAMERA))
    planes = pixels / 255
    frame = pipeline.render(DISC, seed=0, path=poses_at(torch.zeros(1, 3)), size=DISC.shape).photos[0]
    assert frame.std((1, 2)).min() > 0.03
    assert (view_of_glb(tmp_path / "scene.glb", np.zeros(3), DISC.shape) - frame).abs().mean() < 0.5 / 255

    warp = pipeline.model.net.warp(torch.tensor(CAMERA), poses_at(torch.tensor([[0.5, -0.1, 0.2]]))[0], DISC.shape)
    own_layer = torch.eye(5)[None, :, :, None, None].expand(-1, -1, -1, *DISC.shape)
    moved = View(MPI(planes[None, :, :3], planes[None, :, 3], own_layer), warp).of(planes[None, :, :3])[0]
    assert (moved - frame).abs().mean() > 5 / 255
    assert (view_of_glb(tmp_path / "scene.glb", np.array([0.5, 0.1, -0.2]), DISC.shape) - moved).abs().mean() < 1 / 255


def test_an_mp4_of_odd_size_plays_its_frames(tmp_path):
    files = [tmp_path / f"{index}.png" for index in range(3)]
    for file, colour in zip(files, ("red", "lime", "blue"), strict=True):
        Image.new("RGB", (33, 21), colour).save(file)
    write_mp4(tmp_path / "a $(b).mp4", files, 12)
    frames = np.stack(imageio.mimread(io.BytesIO((tmp_path / "a $(b).mp4").read_bytes()), format="mp4"))
    assert frames.shape == (3, 22, 34, 3) and np.abs(frames.mean((1, 2)) - 255 * np.eye(3)).max() < 6


@pytest.mark.ci
def test_render_writes_both_and_leaves_no_outdated_one(jobs):
    script = ROOT / "train_gvs.py"
    jobs.start(script, "--config", "smoke", "--run-dir", "run").succeeds()
    Image.fromarray(DISC).save(jobs.folder / "map.png")
    folder = jobs.folder / "run/rendered/map"
    render = [script, "render", "map.png", "--checkpoint", "run", "--path", "forward"]
    jobs.start(*render, "--frames", 3, "--glb").succeeds()
    assert len(trimesh.load(folder / "scene.glb").geometry) == 4 and len(imageio.mimread(folder / "animation.mp4")) == 3
    jobs.start(*render, "--frames", 1).succeeds()
    assert not (folder / "scene.glb").exists() and not (folder / "animation.mp4").exists()
