import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.distance import cdist
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric
from torch_fidelity.metric_isc import isc_features_to_metric
from torch_fidelity.metric_kid import kid_features_to_metric
from torch_fidelity.metric_prc import prc_features_to_metric

from common.errors import InputError
from common.world import World
from data.image_sets.dataset import DataSpec
from models.ddpm.scores import (
    fit_gaussian,
    inception_score,
    kernel_distance,
    nearest,
    radii,
    share_covered,
)
from models.similarity import frechet_distance, statistics
from pipelines.ddpm.features import INCEPTION_FILE, cached_features, load_feature_net
from tests.samples import noise_images, write_photos


def features(count, seed):
    rng = torch.Generator().manual_seed(seed)
    return (torch.randn(count, 24, generator=rng) @ torch.randn(24, 24, generator=rng) / 4 + seed / 4).double()


@pytest.mark.parametrize("count", [300, 10], ids=["full rank", "fewer samples than features"])
def test_frechet_distance_matches_torch_fidelity(count):
    a, b = features(count, 1), features(200, 2)
    theirs = fid_statistics_to_metric(fid_features_to_statistics(a), fid_features_to_statistics(b), verbose=False)
    assert frechet_distance(statistics(a), statistics(b)) == pytest.approx(
        theirs["frechet_inception_distance"], rel=1e-5
    )


def test_kid_matches_torch_fidelity():
    a, b = features(200, 1), features(200, 2)
    theirs = kid_features_to_metric(a, b, kid_subsets=1, kid_subset_size=200, verbose=False)
    assert kernel_distance(a, b) == pytest.approx(theirs["kernel_inception_distance_mean"], abs=1e-9)
    assert kernel_distance(a, b, size=100) == pytest.approx(kernel_distance(a, b), rel=0.05)  # unbiased


def test_nearest_matches_scipy_across_chunks():
    candidates = torch.from_numpy(noise_images(50, 3, 4, 4))
    queries = torch.cat([torch.from_numpy(noise_images(40, 3, 4, 4, seed=1)), candidates[33:34]])
    expected = cdist(queries.flatten(1), candidates.flatten(1))
    distances, indices = nearest(queries, candidates.split(7))
    assert indices.tolist() == expected.argmin(1).tolist() and distances[-1] == 0
    assert np.allclose(distances, expected.min(1) / 48**0.5)


def test_the_gaussian_baseline_has_the_datas_moments():
    images = (128 + 10 * features(100, 1)[:, :4]).round().byte().view(100, 1, 2, 2)
    drawn = fit_gaussian(images)(range(5000))
    torch.testing.assert_close(statistics(drawn.flatten(1)), statistics(images.flatten(1)), rtol=0.05, atol=6)


@pytest.fixture
def shapes():
    return DataSpec(builtin_data="shapes").load(16)


@pytest.mark.ci
def test_auto_needs_no_download(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    assert load_feature_net("auto", None, shapes, World()).name == "mlp"
    assert load_feature_net("auto", None, DataSpec(write_photos(tmp_path / "a")).load(8), World()).name == "random-cnn"
    with pytest.raises(InputError, match=INCEPTION_FILE):
        load_feature_net("inception", None, shapes, World())


def test_the_random_network_tells_noise_from_other_real_images(shapes):
    net, images = load_feature_net("random-cnn", None, shapes, World()), shapes.train[range(96)]
    other, gaussian = (
        frechet_distance(statistics(net(x)), statistics(net(images[:48])))
        for x in (images[48:], fit_gaussian(images)(range(48)))
    )
    assert other < gaussian / 2


@pytest.mark.ci
def test_inception_features_are_torch_fidelitys(shapes, tmp_path, monkeypatch):
    """With made-up weights, so this checks the wiring, not the published FID."""
    from torch_fidelity import feature_extractor_inceptionv3 as module

    with monkeypatch.context() as patch:
        patch.setattr(module, "load_state_dict_from_url", lambda *_, **__: None)
        patch.setattr(module.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        theirs = module.FeatureExtractorInceptionV3("inception", ["2048", "logits_unbiased"])
    for parameter in theirs.parameters():
        if parameter.ndim == 4:
            torch.nn.init.kaiming_normal_(parameter)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(theirs.state_dict(), tmp_path / "hub/checkpoints" / INCEPTION_FILE)
    net, grey = load_feature_net("auto", None, shapes, World()), shapes.train[[0, 1]][:, :1]
    assert net.name == "inception" and net(grey).std() > 0.01
    torch.testing.assert_close((net(grey), net.imagenet_logits(net(grey))), theirs(grey.repeat(1, 3, 1, 1)))
    torch.save({"other": torch.ones(1)}, tmp_path / "other.pth")
    with pytest.raises(InputError, match="other Inception weights"):
        load_feature_net("inception", tmp_path / "other.pth", shapes, World())


def test_timm_features_from_a_file_follow_timms_own_preprocessing(shapes, tmp_path):
    import timm

    theirs = timm.create_model("test_resnet").eval()
    torch.save(theirs.state_dict(), tmp_path / "weights.pth")
    config = timm.data.resolve_model_data_config(theirs) | {"crop_pct": 1.0, "interpolation": "bilinear"}
    images = shapes.train[[0, 1]]
    expected = theirs.forward_head(theirs.forward_features(timm.data.create_transform(**config)(images / 255)), True)
    torch.testing.assert_close(
        load_feature_net("test_resnet", tmp_path / "weights.pth", shapes, World())(images), expected
    )
    with pytest.raises(InputError, match="no_such_net"):
        load_feature_net("no_such_net", None, shapes, World())


POOLED = """
import torch
from common.config import Options
from common.launch import launch
from pipelines.ddpm.features import pooled_statistics

def check(cfg, world):
    features = 100 + torch.randn(9, 4, generator=torch.Generator().manual_seed(0))
    mine = features[[slice(0, 0), slice(0, 1), slice(1, 4), slice(4, 9)][world.rank]]
    expected = features.double().mean(0), features.double().T.cov()
    torch.testing.assert_close(pooled_statistics(mine, 9, world), expected, rtol=1e-12, atol=1e-12)
    assert torch.equal(torch.cat([features[:0], *world.concat_on_main([mine])]), features[: 9 * world.is_main])

launch(check, Options(procs=4, device="cpu"))
"""


def test_ranks_with_any_shares_pool_their_statistics_and_only_rank_0_gets_features(jobs):
    (jobs.folder / "pooled.py").write_text(POOLED)
    jobs.start("pooled.py").succeeds()


def test_real_features_are_cached_by_split(shapes, tmp_path):
    net = load_feature_net("random-cnn", None, shapes, World())
    first = cached_features(net, shapes.train, tmp_path, 50, World())
    assert len(cached_features(net, shapes.held_out, tmp_path, 50, World())) == len(shapes.held_out)
    net.extract.forward = None  # so computing them again would raise
    assert torch.equal(cached_features(net, shapes.train, tmp_path, 50, World()), first)


def precision_and_recall(drawn, real):
    return share_covered(drawn, radii(drawn), real, radii(real))


def test_precision_and_recall_match_torch_fidelity_across_tiles():
    torch.manual_seed(0)
    drawn, real = torch.randn(2500, 24), 1.1 * torch.randn(2200, 24) + 0.1
    theirs = prc_features_to_metric(drawn, real, verbose=False)
    assert 0.1 < theirs["recall"] < theirs["precision"] < 1
    assert precision_and_recall(drawn, real) == pytest.approx((theirs["precision"], theirs["recall"]), abs=1e-6)


def test_a_point_on_the_radius_is_inside():
    real = torch.arange(4.0)[:, None]
    assert radii(real).tolist() == [3, 2, 2, 3]
    assert precision_and_recall(torch.tensor([[6], [6.01], [50], [60]]), real)[0] == 1 / 4


def test_the_inception_score_matches_torch_fidelity_and_counts_classes():
    logits = 3 * features(1234, 1).float()
    theirs = isc_features_to_metric(logits)
    assert inception_score(logits) == pytest.approx((theirs["inception_score_mean"], theirs["inception_score_std"]))
    assert inception_score(logits[:1].expand(50, -1)) == pytest.approx((1, 0))
    assert inception_score(1e4 * torch.eye(7), splits=1) == pytest.approx((7, 0))


def test_statistics_in_chunks_are_numpys():
    values = 100 + features(5000, 1).float()
    mean, covariance = statistics(values)
    assert np.allclose(mean, values.double().mean(0)) and np.allclose(covariance, np.cov(values.numpy().T), rtol=1e-10)


@pytest.mark.ci
def test_dinov2_features_follow_the_reference_recipe(shapes, tmp_path):
    """Against a plain ViT, with made-up weights."""
    import timm
    from torchvision import transforms

    weights = timm.create_model("vit_small_patch14_dinov2", init_values=0.3).state_dict()
    weights["pos_embed"].normal_(0, 0.5)
    torch.save(weights, tmp_path / "weights.pth")
    net, images = load_feature_net("dinov2-small", tmp_path / "weights.pth", shapes, World()), shapes.train[[0, 1]]
    images = images[..., :12, :]

    def layer(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def norm(name, x):
        return F.layer_norm(x, (384,), *layer(name), 1e-6)

    steps = [transforms.ToPILImage(), transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC)]
    steps += [
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
    x = F.conv2d(torch.stack([transforms.Compose(steps)(image) for image in images]), *layer("patch_embed.proj"), 14)
    positions = weights["pos_embed"][0, 1:].T.reshape(1, 384, 37, 37)
    x = (x + F.interpolate(positions, scale_factor=16.1 / 37, mode="bicubic")).flatten(2).mT
    x = torch.cat([(weights["cls_token"] + weights["pos_embed"][:, :1]).expand(2, 1, 384), x], 1)
    for block in (f"blocks.{index}" for index in range(12)):
        qkv = F.linear(norm(f"{block}.norm1", x), *layer(f"{block}.attn.qkv")).view(2, 257, 3, 6, 64)
        mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
        x = x + 0.3 * F.linear(mixed, *layer(f"{block}.attn.proj"))
        hidden = F.gelu(F.linear(norm(f"{block}.norm2", x), *layer(f"{block}.mlp.fc1")))
        x = x + 0.3 * F.linear(hidden, *layer(f"{block}.mlp.fc2"))
    torch.testing.assert_close(net(images), norm("norm", x)[:, 0], rtol=0, atol=1e-4)
    assert not net.as_in_papers and net.description == "vit_small_patch14_dinov2.lvd142m"
