"""`--scenery drives`, `--sun rays` and `--modulation textures`, against the geometry of ray-cast towns."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from common.errors import InputError
from common.world import World
from data.gvs.dataset import load_scenes
from data.gvs.layouts import carla
from data.made_up.mounts import WINDSCREEN
from data.made_up.streets import BUILDING, LINE, ROAD, SIDEWALK, VEGETATION
from data.made_up.town_camera import TownCamera
from data.made_up.towns import make_town
from models.gvs.architecture import Architecture
from models.gvs.flats import ground_plane, local_planes
from models.gvs.layers import one_hot
from models.gvs.model import GVS
from models.gvs.palette_generator import PaletteEncoder
from models.gvs.paths import poses_at
from models.gvs.patterns import stripes, texture
from models.gvs.renderer import View
from models.gvs.scores import contrast_error
from models.gvs.surfaces import mpi_of_surfaces
from models.gvs.textures import shape_and_patterns
from models.gvs.warps import Shift, pixel_rays
from pipelines import gvs
from pipelines.gvs.options import Data
from tests.jobs import ROOT

CAMERA = torch.tensor([[0.6, 0.9, 0.45, 0.5]])


def rays_of(camera, size):
    return torch.cat([pixel_rays(camera, size), torch.ones(1, 1, *size)], dim=1)


@pytest.mark.parametrize("size", [(64, 64), (40, 52)])
def test_fitted_planes_remove_noise_and_keep_classes_apart(size):
    torch.manual_seed(0)
    rays = rays_of(CAMERA, size)
    ground, wall = (torch.einsum("c,bchw->bhw", torch.tensor(n), rays) for n in ([0, 1 / 1.5, 0], [0.1, 0, 0.12]))
    true = torch.maximum(ground, wall)
    classes = one_hot((wall > ground).long(), 2)
    planes = local_planes(true + 0.01 * torch.randn_like(true), classes, rays, is_wall=torch.zeros(2).bool())
    assert ((planes * rays).sum(1) - true).std() < 0.002
    torch.testing.assert_close(ground_plane(planes, rays)[0], torch.tensor([0, 1 / 1.5, 0]), atol=0.01, rtol=0)


def test_a_wall_whose_depth_leans_gets_the_upright_plane_through_its_middle():
    rays = rays_of(CAMERA, (64, 64))
    leaning = torch.einsum("c,bchw->bhw", torch.tensor([0.1, 0.03, 0.12]), rays)
    planes = local_planes(leaning, torch.ones(1, 1, 64, 64), rays, is_wall=torch.tensor([True]))
    expected = torch.tensor([0.1, 0, 0.12])[None, :, None, None].expand_as(planes)
    torch.testing.assert_close(planes, expected, atol=1e-3, rtol=0)


def test_the_ground_gives_back_the_cameras_height_and_dip():
    size = (96, 96)
    town = make_town("a", WINDSCREEN)
    depth, labels = map(torch.from_numpy, TownCamera(town, sideways=False).depth_and_labels(np.zeros(3), size))
    assert LINE not in labels and ROAD in labels
    rays = rays_of(torch.tensor([WINDSCREEN.camera(size)]), size)
    planes = local_planes(1 / depth[None].float(), one_hot(labels[None], 13), rays, torch.arange(13) == BUILDING)
    normal = ground_plane(planes, rays)[0]
    assert 1 / normal.norm() == pytest.approx(WINDSCREEN.height, abs=0.15)  # the sidewalk is 0.14 m higher
    assert normal[2] / normal[1] == pytest.approx(-town.axes[1, 2], abs=0.01)


@pytest.mark.parametrize("metres_a_pixel", [0.03, 0.4, 5.0])
def test_stripes_are_what_many_samples_of_each_pixel_find(metres_a_pixel):
    metres = metres_a_pixel * (torch.arange(60.0) - 20).expand(1, 2, 60)
    samples = metres[..., None].double() + metres_a_pixel * torch.linspace(-0.5, 0.5, 4001)
    expected = (((samples + 1.5) % 3 - 1.5).abs() < 0.35).double().mean(-1)
    torch.testing.assert_close(stripes(metres, 3, 0.7).double(), expected, atol=2e-3, rtol=0)


def test_a_walls_panes_are_at_their_height_above_the_ground():
    size = (200, 200)
    wall = torch.tensor([0, 0, 1 / 8])[None, :, None, None].expand(1, 3, *size)
    _, patterns = shape_and_patterns(torch.zeros(1, *size).long(), wall, torch.tensor([[0, 1 / 1.5, 0]]), CAMERA)
    heights = 1.5 - 8 * rays_of(CAMERA, size)[0, 1, :, 90]  # the column at x = 0
    lowest = heights[(patterns[0, 0, :, 90] > 0.25) & (heights > 0) & (heights < 3)]
    assert [lowest.min(), lowest.max()] == pytest.approx([1, 2.5], abs=0.05)


@pytest.mark.parametrize(("weather", "are_lit"), [(0, False), (1, False), (2, False), (3, True)])
def test_panes_are_lit_in_the_weather_where_a_towns_are(weather, are_lit):
    camera = TownCamera(make_town("a"), sideways=False)
    labels = camera.depth_and_labels(np.zeros(3), (48, 48))[1]
    photo = camera.photograph(np.zeros(3), (48, 48), weather) / 127.5 - 1
    palette = torch.tensor(np.concatenate([photo[labels == label].mean(0) for label in np.unique(labels)]))
    pane = torch.tensor([1.0, 0, 0, 0]).view(1, 4, 1, 1)
    change = texture(pane, torch.ones(1, 3, 1, 1), torch.full((1, 3, 1, 1), -0.5), palette[None])
    assert (change > 0.1).all() if are_lit else (change < -0.1).all()


def test_each_pattern_shows_only_on_the_class_that_has_its_name(jobs):
    jobs.start(ROOT / "train_gvs.py", "--config", "drives-smoke", "--steps", 11, "--run-dir", "run").succeeds()
    net = gvs.load(jobs.folder / "run").model.net
    labels = (torch.arange(12 * 16) % 13).view(1, 12, 16)
    shown = net.generator.painter(net.sun(labels, CAMERA), torch.zeros(1, 39), CAMERA).shown[0]
    assert torch.equal(shown > 0, labels == torch.tensor([BUILDING, SIDEWALK, VEGETATION])[:, None, None])


def test_a_painter_trains_on_the_mean_colour_of_each_class_that_its_photo_shows():
    torch.manual_seed(0)
    encoder = PaletteEncoder(Architecture(height=16, width=16, crop_size=16, num_classes=4))
    photo = 2 * torch.rand(1, 3, 16, 16) - 1
    labels = torch.randint(3, (1, 16, 16))
    styles, _, palette = encoder.styles_and_loss(photo, one_hot(labels, 4))
    shown = [photo[0][:, labels[0] == label].mean(1) for label in range(3)]
    torch.testing.assert_close(palette[0], torch.cat([*shown, styles[0, 0, 9:]]))


def test_contrast_counts_lines_wherever_they_are_and_knows_dark_from_light():
    lines = (torch.arange(66) % 8 == 2).float().expand(1, 3, 66, 66)
    classes = torch.ones(1, 1, 66, 66)
    assert contrast_error(lines.roll(3, -1), lines, classes) == pytest.approx(0, abs=1e-6)
    assert contrast_error(0 * lines, lines, classes) > 0.2
    # In 8 pixels a line bends once by 2 and twice by -1. The other sign swaps those, in two of the four measures.
    assert contrast_error(-lines, lines, classes) == pytest.approx(((4 / 8) ** 0.25 - (2 / 8) ** 0.25) / 2, rel=1e-3)


def test_a_larger_frame_is_the_same_picture():
    torch.manual_seed(0)
    settings = {"sun": "rays", "sun_widths": (4, 8), "modulation": "textures", "num_layers": 2, "ngf": 8, "z_dim": 39}
    model = GVS(Architecture(height=48, width=48, **settings)).eval()
    model.generator.painter.give_roles([BUILDING, SIDEWALK, VEGETATION, None])
    large = torch.from_numpy(TownCamera(make_town("a"), False).depth_and_labels(np.zeros(3), (48, 48))[1])
    z, poses = torch.rand(39) - 0.5, poses_at(torch.zeros(1, 3))
    (small,) = model.frames(large, z, CAMERA[0], poses)
    (enlarged,) = model.frames(large, z, CAMERA[0], poses, detail=large.repeat_interleave(3, 0).repeat_interleave(3, 1))
    assert small.photo.std() > 0.05 and (F.avg_pool2d(enlarged.photo, 3) - small.photo).abs().mean() < 0.01


def test_each_drive_has_the_camera_and_baseline_that_its_pictures_show(tmp_path):
    spec = Data(
        scenery="drives", builtin_scenes=5, test_scenes=1, val_scenes=0, height=64, width=80, cache_dir=tmp_path
    )
    data = load_scenes(spec, World())
    assert len({scene.camera for scene in data.train}) == 4 and data.train[0].camera == (0.5, 0.625, 0.5, 0.5)
    rho = torch.linspace(0.5, 0, 96)
    for scene in data.train:
        pair = data.reader.sample(scene, (0, 3))
        layers = one_hot(pair.labels[None], 13)[:, None]
        mpi = mpi_of_surfaces(layers, (2 * pair.inverse_depth).clamp(max=1)[None, None], torch.zeros(1, 0, 64, 80), 96)

        def wrong(scale, pair=pair, mpi=mpi):
            view = View(mpi, Shift(pair.camera[None], scale * pair.t[None], rho, (64, 80)))
            return (view.of(mpi.layers)[0].argmax(0) != pair.target_labels).float().mean()

        assert wrong(1) < min(wrong(0.7), wrong(1.4)), scene.name

    root = spec.streets()[1]
    listed = json.loads((root / "intrinsics.json").read_text())
    for damaged in (listed | {"version": 2}, {"version": 1, "scenes": {"a": {"camera": [1, 1], "baseline": 1}}}, []):
        (root / "intrinsics.json").write_text(json.dumps(damaged))
        with pytest.raises(InputError, match=r"intrinsics\.json is not a list of cameras"):
            carla(root)
