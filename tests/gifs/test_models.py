"""The networks and their samples, against torch's own operations and point-cloud-utils."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation

from common.errors import InputError
from data.gifs.batches import PairSamples
from data.made_up.shapes import procedural_shape
from models.gifs.clouds import isolation, spacing, thinned
from models.gifs.exact import Exact
from models.gifs.grid_net import GridArchitecture, GridNet, sampled, voxelised
from models.gifs.nearest_net import NearestArchitecture, NearestNet
from models.gifs.neighbourhoods import Neighbourhoods
from models.gifs.samples import labelled_cubes, labelled_pairs, unpack_cubes
from models.surface import Mesh, joined, unit
from pipelines.gifs.model import load_model
from pipelines.gifs.options import Data
from tests.gifs.helpers import lopsided, original_checkpoint, sphere
from train_gifs import PRESETS, Config, shape_losses

CLOUD = lopsided().sample(2000, np.random.default_rng(0))[0]
POINTS = CLOUD[:64] + np.random.default_rng(1).normal(0, 0.02, (64, 3))
FIRST, SECOND = np.arange(32), np.arange(32, 64)


def test_the_papers_size():
    cfg = Config(**PRESETS["shapenet-cars"])
    assert (cfg.encoder, cfg.input_res, cfg.widths, cfg.hidden) == ("grid", 256, None, None)
    assert sum(parameter.numel() for parameter in GridNet(GridArchitecture()).parameters()) == 3_682_146


def test_sampling_is_grid_sample_inside_and_outside():
    torch.manual_seed(0)
    volume, places = torch.randn(2, 3, 5, 5, 5, requires_grad=True), 1.6 * torch.rand(2, 200, 3) - 0.3
    theirs = F.grid_sample(volume, (2 * places.flip(-1) - 1)[:, None, None], align_corners=True)[:, :, 0, 0].mT
    ours, upstream = sampled(volume, places), torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(values, volume, upstream) for values in (ours, theirs)))


@pytest.mark.parametrize(("name", "count"), [("car1", 9569), ("garment1", 8965)])
def test_voxels_equal_the_originals_bit_for_bit(outside_data, name, count):
    (path,) = (outside_data("meshes") / "demo_category" / name).glob("*.npz")
    file = np.load(path)
    volume = voxelised(torch.from_numpy(file["point_cloud"])[None] + 0.5, 256, splat=False)
    assert volume.sum() == count
    assert np.array_equal(np.packbits(volume.numpy().astype(bool)), file["compressed_occupancies"])


def original_forward(weights, occupancy, p, q):
    """The paper's network from its description, with grid_sample and 1x1 convolutions, in its grid frame."""

    def layer(name):
        return weights[f"module.{name}.weight"], weights[f"module.{name}.bias"]

    stages = [(["conv_in"], "conv_in_bn"), *(([f"conv_{i}", f"conv_{i}_1"], f"conv{i}_1_bn") for i in range(5))]
    volumes = [x := occupancy]
    for convolutions, norm in stages:
        for name in convolutions:
            x = F.conv3d(x, *layer(name), padding=1).relu()
        statistics = (weights[f"module.{norm}.running_{name}"] for name in ("mean", "var"))
        volumes.append(F.batch_norm(x, *statistics, *layer(norm)))
        x = F.max_pool3d(volumes[-1], 2)

    def z(g):
        samples = [F.grid_sample(volume, g[None, None, None], align_corners=True)[0, :, 0, 0] for volume in volumes]
        return torch.cat([*samples, g.T])

    def head(name, h):
        for index in range(4):
            h = F.conv1d(h, *layer(f"{name}_{index}")).relu() + (h if index >= 2 else 0)
        return F.conv1d(h, *layer(f"{name}_out")).relu()[0]

    return head("fc", z(p)), head("gifs_fc", torch.maximum(z(p), z(q)))


def test_the_originals_checkpoint_gives_its_outputs(tmp_path):
    weights = original_checkpoint(tmp_path / "checkpoints/checkpoint_10h:0m:0s_36000.5.tar")
    (tmp_path / "checkpoints/checkpoint_2h:0m:0s_7200.0.tar").write_text("older")
    (tmp_path / "checkpoints/notes.txt").touch()
    occupancy = torch.zeros(1, 1, 64, 64, 64)
    occupancy[0, 0][tuple(np.rint((CLOUD + 0.5) * 63).astype(int).T)] = 1
    in_grid = torch.from_numpy(2 * POINTS[:, ::-1]).float()
    u, b = original_forward(weights, occupancy, in_grid[:32], in_grid[32:])
    assert u.std() > 0.01 and b.std() > 0.01

    distances, flags = load_model(tmp_path, data=Data(input_res=64)).net.field(CLOUD)(POINTS)
    np.testing.assert_allclose(distances[:32], u, atol=2e-5)
    np.testing.assert_allclose(flags(FIRST, SECOND), b, atol=2e-5)


@pytest.mark.parametrize("side", [16, 32, 100])
def test_a_grid_too_small_for_its_stages_is_refused(side):
    with pytest.raises(InputError, match="at least 64"):
        GridArchitecture(side)


@pytest.mark.parametrize(("heads", "alive"), [("sound", True), ("relu", False)])
@pytest.mark.parametrize("bias", [-5.0, -0.5])
def test_only_the_originals_heads_can_die(heads, alive, bias):
    torch.manual_seed(0)
    net = GridNet(GridArchitecture(8, (4, 4), 8, heads))
    with torch.no_grad():
        for head in (net.distance_head, net.flag_head):
            head.out.weight.mul_(0.01), head.out.bias.fill_(bias)
    pairs = labelled_pairs(lopsided(), 100, np.random.default_rng(0))
    batch = [torch.tensor(values[None], dtype=torch.float32) for values in (CLOUD, *pairs)]
    shape_losses(net, net(*batch[:2]), batch, Config(heads=heads)).sum().backward()
    assert [bool(head.out.bias.grad != 0) for head in (net.distance_head, net.flag_head)] == [alive, alive]


@pytest.mark.parametrize("encoder", ["grid", "nearest"])
def test_flags_are_symmetric_and_extraction_sees_what_training_does(encoder):
    torch.manual_seed(0)
    net = GridNet(GridArchitecture(8, (4, 4), 8)) if encoder == "grid" else NearestNet(NearestArchitecture())
    distances, flags = net.eval().field(CLOUD)(POINTS)
    assert np.array_equal(flags(FIRST, SECOND), flags(SECOND, FIRST))
    group = int(net.pairs.max()) + 1
    context = torch.tensor(CLOUD).float() if encoder == "grid" else Neighbourhoods(CLOUD)(POINTS)
    with torch.no_grad():
        prediction = net(context[None], torch.tensor(POINTS).float().view(1, -1, group, 3))
    np.testing.assert_allclose(prediction.distances.flatten(), distances, atol=1e-6)
    np.testing.assert_allclose(net.chance(prediction.flags)[0, 0], flags(*net.pairs.numpy()), atol=1e-6)


def test_the_nearest_encoder_ignores_rotation_reflection_and_scale():
    torch.manual_seed(0)
    net, matrix = NearestNet(NearestArchitecture()), -0.5 * Rotation.random(random_state=0).as_matrix()
    (u, flags), (moved_u, moved_flags) = net.field(CLOUD)(POINTS), net.field(CLOUD @ matrix)(POINTS @ matrix)
    np.testing.assert_allclose(2 * moved_u, u, atol=1e-5)
    np.testing.assert_allclose(moved_flags(FIRST, SECOND), flags(FIRST, SECOND), atol=1e-4)


@pytest.mark.parametrize("caster", ["embree", "libigl"])
def test_pairs_agree_with_point_cloud_utils(monkeypatch, caster):
    pcu = pytest.importorskip("point_cloud_utils")
    if caster == "libigl":
        monkeypatch.setattr(Exact, "_scene", None)
    mesh = procedural_shape("open and layered")
    points, distances, labels = labelled_pairs(mesh, 5000, np.random.default_rng(0))
    assert points.shape == (5000, 2, 3) and labels.mean() == 0.5
    theirs = pcu.closest_points_on_mesh(points.reshape(-1, 3), *mesh)[0]
    np.testing.assert_allclose(distances.ravel(), theirs, atol=1e-9)
    offsets = points[:, 1] - points[:, 0]
    faces, _, lengths = pcu.ray_mesh_intersection(*mesh, points[:, 0].copy(), unit(offsets))
    assert (labels[:, 0] != ((faces >= 0) & (lengths <= np.linalg.norm(offsets, axis=1)))).sum() <= 1


def test_a_flag_is_any_hit_and_none_leaks_through_a_vertex():
    exact = Exact(joined([sphere(0.3), sphere(0.4)]))
    outwards = sphere(1).vertices
    assert exact.crosses(0.2 * outwards, 0.35 * outwards).all() and exact.crosses(0.2 * outwards, outwards).all()
    assert not exact.crosses(0.31 * outwards, 0.39 * outwards).any()


def test_cubes_of_a_plane_have_its_distances_and_sides():
    plane = Mesh(np.array([[-1.0, -1, 0], [1, -1, 0], [0, 1, 0]]), np.array([[0, 1, 2]]))
    rows = torch.from_numpy(labelled_cubes(plane, 200, np.random.default_rng(0)))
    _, corners, distances, labels = unpack_cubes(rows)
    side, cut = corners[:, 1, 2] - corners[:, 0, 2], labels[:, 0] > 0  # the first pair differs in z
    assert 0.3 < cut.float().mean() < 0.7
    torch.testing.assert_close((distances[:, 0] + distances[:, 1])[cut], side[cut], atol=2e-5, rtol=0)


def test_augmentation_moves_clouds_and_pairs_alike():
    clouds = torch.tensor(CLOUD[:20]).expand(300, -1, -1)
    moved, pairs = PairSamples([], 0).turned(
        clouds, clouds.view(300, 10, 2, 3), [torch.Generator().manual_seed(i) for i in range(300)]
    )
    assert torch.equal(pairs.flatten(1, 2), moved) and len(moved.unique(dim=0)) == 48
    torch.testing.assert_close(torch.cdist(moved, moved), torch.cdist(clouds, clouds))


def test_density_thinning_and_outliers():
    rng, ball = np.random.default_rng(0), sphere(0.4, 5)
    points = ball.sample(50_000, rng)[0]
    assert spacing(points) == pytest.approx((ball.areas().sum() / len(points)) ** 0.5, rel=0.03)
    noisy = points + rng.normal(0, 0.002, points.shape)
    assert np.linalg.norm(thinned(noisy, 0.03), axis=1).std() < 0.0015
    apart = isolation(np.vstack([points, 1.2 * points[:100]]))
    assert (apart[-100:] > 2).all() and (apart[:-100] > 2).mean() < 1e-3
