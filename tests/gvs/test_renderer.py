"""Geometry and compositing, against closed forms, kornia, a plain renderer, made-up streets and real stereo."""

import numpy as np
import pytest
import torch
from kornia.geometry import warp_perspective
from PIL import Image
from scipy.ndimage import distance_transform_edt
from scipy.spatial.transform import Rotation
from skimage.data import stereo_motorcycle

from benchmarks.plain_gvs import homographies, plain_render
from common.pixels import psnr
from common.world import World
from data.gvs.dataset import load_scenes
from data.images import read_image
from data.made_up.street_camera import cast
from data.made_up.streets import LINE, ROAD, make_street
from models.gvs.layers import one_hot
from models.gvs.renderer import MPI, View, blend_weights, source_inverse_depth
from models.gvs.surfaces import mpi_of_surfaces
from models.gvs.warps import Shift, Turn
from pipelines.gvs.options import Data

CAMERA, STRAIGHT = torch.full((1, 4), 0.5), torch.eye(3)[None]
ODD_CAMERA = torch.tensor([[0.55, 0.8, 0.45, 0.52]])
TURN = torch.tensor(Rotation.from_euler("xyz", [4, -7, 10], degrees=True).as_matrix()).float()[None]
RHO = torch.linspace(1 / 1.5, 1 / 20_000, 32)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def warp_of(kind, camera, t, rho, size):
    t = torch.tensor([t], dtype=torch.float32)
    return Shift(camera, t, rho, size) if kind is Shift else Turn(camera, STRAIGHT, t, rho, size)


def moved(image, warp):
    """(C, H, W) on the warp's only plane."""
    return warp(image.transpose(0, 1).contiguous()[None, None])[0, 0].transpose(0, 1)


def random_mpi(batch=1, planes=32, size=(24, 40)):
    layers, association = (torch.randn(batch, *axes, *size).softmax(2) for axes in ((3, 5), (planes, 3)))
    return MPI(*(part.requires_grad_() for part in (layers, 0.3 * torch.rand(batch, planes, *size), association)))


@pytest.mark.parametrize("kind", [Shift, Turn])
@pytest.mark.parametrize("size", [(256, 256), (150, 250)])
def test_standing_still_returns_the_input(kind, size):
    image = torch.rand(3, *size)
    torch.testing.assert_close(
        moved(image, warp_of(kind, ODD_CAMERA, (0, 0, 0), RHO[:1], size)), image, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("kind", [Shift, Turn])
def test_a_step_to_the_right_shifts_by_the_disparity(kind):
    image, warp = torch.rand(3, 256, 256), warp_of(kind, CAMERA, (-0.54, 0, 0), torch.tensor([1 / 8.64]), (256, 256))
    torch.testing.assert_close(moved(image, warp)[..., :-8], image[..., 8:], atol=1e-4, rtol=0)
    torch.testing.assert_close(moved(image, warp)[..., -8:], image[..., -1:].expand(-1, -1, 8), atol=1e-4, rtol=0)
    assert warp.inside()[0, 0, 9].tolist() == [True] * 248 + [False] * 8


def test_a_turning_camera_agrees_with_kornia():
    image, t, rho = torch.rand(3, 96, 160), torch.tensor([[0.3, -0.2, 0.4]]), torch.tensor([0.25])
    whole_centres = ODD_CAMERA - torch.tensor([0, 0, 0.5 / 160, 0.5 / 96])
    theirs = warp_perspective(image[None], homographies(whole_centres, TURN, t, rho, (96, 160))[0], (96, 160))[0]
    warp = Turn(ODD_CAMERA, TURN, t, rho, (96, 160))
    within = (warp.grid[0, 0].abs() < 0.98).all(-1)
    assert within.float().mean() > 0.5
    torch.testing.assert_close(moved(image, warp)[:, within], theirs[:, within], atol=2e-4, rtol=0)


@pytest.mark.parametrize("turning", [False, True])
def test_values_and_gradients_equal_the_plain_renderers(turning, monkeypatch):
    monkeypatch.setattr("models.gvs.renderer.CPU_VALUES", 40_000)  # several planes at a time, and a last few
    mpi, features = random_mpi(2), torch.randn(2, 3, 4, 24, 40, requires_grad=True)
    camera, t = torch.cat([ODD_CAMERA, CAMERA]), torch.tensor([[0.3, -0.2, 0.4], [-0.5, 0, -2.0]])  # through planes
    rotation = (TURN if turning else STRAIGHT).expand(2, 3, 3)
    warp = Turn(camera, rotation, t, RHO, (24, 40)) if turning else Shift(camera, t, RHO, (24, 40))
    ours, upstream = View(mpi, warp).of(features), torch.randn(2, 4, 24, 40)
    theirs = plain_render(MPI(*(x.double() for x in mpi)), *(x.double() for x in (features, camera, rotation, t, RHO)))
    torch.testing.assert_close(ours, theirs.float(), atol=2e-4, rtol=0)
    gradients = (torch.autograd.grad(out, (features, *mpi[1:]), upstream) for out in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("turning", [False, True])
def test_skipping_unseen_planes_changes_neither_values_nor_gradients(turning):
    leaves = [torch.randn(2, *axes, 24, 40, requires_grad=True) for axes in ((2, 5), (2,), (1,))]
    mpi = mpi_of_surfaces(leaves[0].softmax(2), leaves[1].sigmoid(), leaves[2], planes=32)
    camera, t = torch.cat([ODD_CAMERA, CAMERA]), torch.tensor([[0.1, -0.05, 0.2], [-0.1, 0, -0.1]])
    rotation = (TURN if turning else STRAIGHT).expand(2, 3, 3)
    view = View(mpi, Turn(camera, rotation, t, RHO, (24, 40)) if turning else Shift(camera, t, RHO, (24, 40)))
    view.weights = view.weights * (view.weights > 0.05)  # so that few planes are seen
    assert view._hits is not None

    dense = view.of(mpi.layers)
    with torch.no_grad():
        torch.testing.assert_close(view.of(mpi.layers), dense)
    if not turning:
        labels = torch.randint(5, (2, 24, 40), dtype=torch.uint8)
        results = view.chance_of(labels), dense.gather(1, labels[:, None].long())[:, 0]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(x.sum(), leaves, retain_graph=True) for x in results))


def test_the_true_class_gather_equals_warping_all_classes():
    mpi, labels = random_mpi(2), torch.randint(5, (2, 24, 40), dtype=torch.uint8)
    view = View(mpi, Shift(ODD_CAMERA.expand(2, 4), torch.tensor([[0.3, -0.2, 0.4], [-0.5, 0, -2.0]]), RHO, (24, 40)))
    results = view.chance_of(labels), view.of(mpi.layers).gather(1, labels[:, None].long())[:, 0]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(x.log().mean(), mpi, retain_graph=True) for x in results))


def test_weights_are_the_cumulative_product_and_survive_opaque_planes():
    alpha = torch.rand(1, 32, 9, 9)
    alpha[:, 5, :4], alpha[:, 2, 2:] = 1, 0
    weights = blend_weights(alpha.requires_grad_())
    torch.testing.assert_close(weights[:, 1:-1], alpha[:, 1:-1] * (1 - alpha[:, :-2]).cumprod(1))
    torch.testing.assert_close(weights.sum(1), torch.ones(1, 9, 9), atol=1e-5, rtol=0)
    assert torch.autograd.grad((weights * RHO[:, None, None]).sum(), alpha)[0].isfinite().all()


@pytest.mark.parametrize("kind", [Shift, Turn])
@pytest.mark.parametrize(("forward", "behind"), [(1.62, 3), (2.16, 10)])
def test_planes_behind_the_camera_are_not_drawn(kind, forward, behind):
    opaque = random_mpi()._replace(alpha=torch.ones(1, 32, 24, 40))
    view = View(opaque, warp_of(kind, CAMERA, (0, 0, -forward), RHO, (24, 40)))
    assert (view.weights.argmax(1) == behind).all()
    torch.testing.assert_close(
        view.inverse_depth(), 1 / (1 / RHO[behind] - forward).expand(1, 24, 40), rtol=1e-3, atol=0
    )


def exactly_rendered(image, inverse_depth, camera, t, rho):
    """Through the MPI that this depth implies: every plane carries the image."""
    plane = (rho[0] - inverse_depth) / (rho[0] - rho[1])
    alpha = (torch.arange(len(rho))[:, None, None] - plane + 1).clamp(0, 1)[None]
    mpi = MPI(image[None, None], alpha, torch.ones_like(alpha)[:, :, None])
    torch.testing.assert_close(
        source_inverse_depth(mpi, rho)[0], inverse_depth.clamp(rho[-1], rho[0]), rtol=0, atol=1e-4
    )
    return View(mpi, Shift(camera[None], t[None], rho, image.shape[1:])).of(mpi.layers)[0]


@pytest.mark.ci
def test_the_written_streets_have_the_geometry_that_the_loader_claims(tmp_path):
    data = load_scenes(
        Data(builtin_scenes=12, test_scenes=1, val_scenes=0, height=96, width=128, cache_dir=tmp_path), World()
    )
    for rig in ("Horizontal", "Forward", "Side"):
        accuracies = []
        for pair in (data.reader.sample(scene, (0, 1)) for scene in data.train if rig in scene.name):
            classes = one_hot(pair.labels[None], 13)[0]
            views = (exactly_rendered(classes, pair.inverse_depth, pair.camera, k * pair.t, RHO) for k in (1, 0, -1))
            accuracies.append([(view.argmax(0) == pair.target_labels).float().mean() for view in views])
        right, copied, flipped = torch.tensor(accuracies).mean(0)
        assert 1 - right < 0.6 * (1 - copied) and copied > flipped, rig

    pair = pair._replace(camera=ODD_CAMERA[0], t=torch.tensor([0.3, 0.1, 0.2]))
    plain, mirrored = (
        exactly_rendered(x.photo / 255, x.inverse_depth, x.camera, x.t, RHO) for x in (pair, pair.mirrored())
    )
    torch.testing.assert_close(mirrored.flip(2), plain, atol=1e-4, rtol=0)

    # The road's depth is fy * 1.5 / (row + 0.5 - cy), and survives its 24-bit file.
    pair = data.reader.sample(data.train[0], (0, 1))
    road, depth = pair.labels == ROAD, (64 * 1.5 / (torch.arange(96) + 0.5 - 48))[:, None].expand(96, 128)
    torch.testing.assert_close(1 / pair.inverse_depth[road], depth[road], atol=1e-4, rtol=0)


def test_the_streets_show_every_class_and_lines_only_on_the_road():
    hits = [cast(make_street(str(index)), np.zeros(3), False, (64, 64)) for index in range(10)]
    assert np.unique([one.labels for one in hits]).tolist() == list(range(13))
    assert all(np.allclose(one.points[one.labels == LINE, 1], 1.5) for one in hits)


@pytest.mark.parametrize("source", ["motorcycle", "kitti"])
def test_real_stereo(source, outside_data):
    if source == "kitti":
        files = [outside_data("street") / f"kitti2015/{kind}/000001_10.png" for kind in ("left", "right", "gt_disp")]
        left, right, disparity = (
            *(read_image(file)[:, 125:] for file in files[:2]),
            np.array(Image.open(files[2]))[125:] / 256,
        )
    else:
        *photos, disparity = stereo_motorcycle()
        left, right = (torch.from_numpy(photo).permute(2, 0, 1) / 255 for photo in photos)
    holes = ~np.isfinite(disparity) | (disparity == 0)
    disparity = torch.tensor(disparity[tuple(distance_transform_edt(holes, return_indices=True)[1])]).float()
    rho = disparity / left.shape[2]  # with fx = W and a baseline of 1
    planes, seen = torch.linspace(rho.max(), rho.min(), 32), slice(-int(disparity.max()) - 1)
    ours = exactly_rendered(left, rho, torch.tensor([1, 1, 0.5, 0.5]), torch.tensor([-1.0, 0, 0]), planes)
    assert psnr(ours[..., seen], right[..., seen]) > psnr(left[..., seen], right[..., seen]) + 6
