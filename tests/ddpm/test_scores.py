import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric
from torch_fidelity.metric_kid import kid_features_to_metric

from common.errors import InputError
from common.world import World
from data.image_sets import DataSpec
from models.ddpm.scores import fit_gaussian, frechet_distance, kernel_distance, nearest, statistics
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


def test_inception_features_are_torch_fidelitys(shapes, tmp_path, monkeypatch):
    """With made-up weights, so this checks the wiring, not the published FID."""
    from torch_fidelity import feature_extractor_inceptionv3 as module

    with monkeypatch.context() as patch:
        patch.setattr(module, "load_state_dict_from_url", lambda *_, **__: None)
        patch.setattr(module.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        theirs = module.FeatureExtractorInceptionV3("inception", ["2048"])
    for parameter in theirs.parameters():
        if parameter.ndim == 4:
            torch.nn.init.kaiming_normal_(parameter)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(theirs.state_dict(), tmp_path / "hub/checkpoints" / INCEPTION_FILE)
    net, grey = load_feature_net("auto", None, shapes, World()), shapes.train[[0, 1]][:, :1]
    assert net.name == "inception" and net(grey).std() > 0.01
    torch.testing.assert_close(net(grey), theirs(grey.repeat(1, 3, 1, 1))[0])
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
