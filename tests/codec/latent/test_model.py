"""The transform, the networks and their exact twins in the decoder, against closed forms and other libraries."""

from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import fft
from torch.distributions import Normal, kl_divergence

from common.errors import Failure
from models.codec.latent import decoder, layout, transform
from models.codec.latent.network import LatentNet, coefficient_nats, side_size
from models.codec.latent.prior import MOST_GAIN, LatentPrior
from models.codec.latent.transform import MEANS, Transform, across_patches, analyse, is_detail, synthesise
from models.muon import WEIGHT_DECAY, AdamAndMuon, orthogonalised


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def shaken(net, by=0.1):
    for parameter in net.requires_grad_(False).parameters():
        parameter += by * torch.randn_like(parameter)
    return net


def test_the_untrained_transform_is_a_block_dct():
    x = torch.randn(1, 3, 32, 64)
    blocks = fft.dctn(x.numpy().reshape(3, 4, 8, 8, 8), axes=(0, 2, 4), norm="ortho")
    means = blocks[:, :, 0, :, 0]
    means[...] = fft.dctn(means.reshape(3, 4, 2, 4), axes=(1, 3), norm="ortho").reshape(3, 4, 8)
    expected = blocks.transpose(0, 2, 4, 1, 3).reshape(1, 192, 4, 8)
    np.testing.assert_allclose(analyse(x, *Transform().requires_grad_(False)()), expected, atol=1e-5)


@pytest.mark.parametrize("size", [(32, 32), (64, 64), (64, 160)])
def test_any_transform_is_orthogonal(size):
    matrices, x = shaken(Transform())(), torch.randn(5, 3, *size)
    t = across_patches(analyse(x, *matrices))
    torch.testing.assert_close(t.flatten(1) @ t.flatten(1).T, x.flatten(1) @ x.flatten(1).T, rtol=1e-5, atol=1e-2)
    torch.testing.assert_close(synthesise(across_patches(t, inverse=True), *matrices), x, rtol=0, atol=1e-4)


def test_the_dense_shortcut_equals_the_stages(monkeypatch):
    matrices, x = shaken(Transform())(), torch.randn(2, 3, 64, 64)
    dense = analyse(x, *matrices)
    monkeypatch.setattr(transform, "DENSE_SIDE", 0)
    torch.testing.assert_close(analyse(x, *matrices), dense, rtol=0, atol=1e-5)


def test_a_flat_image_has_only_means_and_a_basis_function_crosses_patch_borders():
    matrices = shaken(Transform())()
    t = analyse(torch.rand(1, 3, 1, 1).expand(1, 3, 64, 96).contiguous(), *matrices)
    assert (t * is_detail(t)).abs().max() < 1e-4 < t[MEANS].abs().min()
    impulse = torch.zeros_like(t)
    impulse[0, 1, 3, 3] = 1  # in the last block of the first patch
    assert synthesise(impulse, *matrices)[..., 32:, :].square().sum() > 0.01


def test_the_cost_of_a_coefficient_is_the_kl_of_the_exact_posterior():
    t, log_scale = 5 * torch.randn(100).double(), 3 * torch.randn(100).double()
    precision = 1 + (a := log_scale.exp()) ** 2  # Bayes' rule for t = a u + noise
    nats, variance = coefficient_nats(t, log_scale)
    torch.testing.assert_close(nats, kl_divergence(Normal(a * t / precision, precision**-0.5), Normal(0.0, 1.0)))
    torch.testing.assert_close(variance, 1 / precision)


def test_without_filters_the_loss_is_the_gaussians_negative_log_likelihood():
    """With the exact posterior, the bound is tight. The patches' means add half a nat of noise each."""
    net, x = LatentNet(8, 1).requires_grad_(False), 3 * torch.randn(1, 3, 32, 32)
    noise = torch.randn(400, LatentNet.noise_size(32, 32))
    noise[:, x.numel() :] = 0
    decoded, nats = net(x.expand(400, -1, -1, -1), noise)
    t = analyse(x, *net.transform())
    mean, log_std = net.side(t)
    evidence = Normal(0, (1 + net.scales(mean, 4, 4)[0].exp() ** 2).sqrt()).log_prob(t) + np.log(2 * np.pi) / 2
    expected = kl_divergence(Normal(mean, log_std.exp()), Normal(0, 1)).sum() - (evidence * is_detail(t)).sum() + 1.5
    torch.testing.assert_close(((decoded - x).square().sum((1, 2, 3)) / 2 + nats).mean(), expected, rtol=1e-3, atol=0)


def test_the_exact_decoder_follows_the_network():
    net = shaken(LatentNet(8, 2), by=0.05)
    prior, h = LatentPrior.of(8, 2, net.state_dict(), 0.5), torch.randn(1, side_size(64, 96))
    log_scale, hint = net.scales(h, 8, 12)
    levels, exact_hint = decoder.levels_of(prior, layout.Head(0, b"", b"", 0), h[0].double().numpy(), (60, 90))
    assert ((8 * log_scale - torch.from_numpy(levels)) * is_detail(log_scale)).abs().max() < 0.52
    t = 5 * torch.randn_like(log_scale)
    y = decoder._synthesise(prior, np.rint(t[0].double().numpy() * decoder.ONE))
    expected = net.after(plain := synthesise(across_patches(t, inverse=True), *net.transform()), hint)
    assert (expected - plain).std() > 0.3
    np.testing.assert_allclose(decoder._filtered(prior, y, exact_hint) / decoder.ONE, expected[0], atol=0.01)


def test_the_decoders_sums_are_exact_at_the_limits_of_weights_and_activations(monkeypatch):
    monkeypatch.setattr(decoder, "_whole", lambda x: x)
    rng = np.random.default_rng(0)
    x = decoder.MOST_ACTIVATION - rng.integers(99, size=(1, 1, 48)).astype(float)
    kernel = (MOST_GAIN / 48 - rng.random((1, 48, 1, 1)) / 99).astype(np.float32)
    bias = np.array([MOST_GAIN - 0.3], np.float32)
    weights = [Fraction(round(Fraction(float(w)) * 2**20), 2**20) for w in (*kernel.ravel(), *bias)]
    exact = sum(w * int(value) for w, value in zip(weights, (*x.ravel(), decoder.ONE), strict=True))
    assert Fraction(decoder._convolve(x, kernel, bias).item()) == exact


def test_a_prior_beyond_those_limits_is_refused():
    state = LatentNet(8, 1).state_dict()
    state["after.layers.0.weight"].fill_(MOST_GAIN / 72)
    with pytest.raises(Failure, match="diverged"):
        LatentPrior.of(8, 1, state, 0.5)


def test_no_table_entry_is_near_a_rounding_tie():
    x = torch.arange(len(decoder.silu_table())).double()
    tables = [(decoder.silu_table(), (x - decoder.ONE * F.silu(x / decoder.ONE)).numpy())]
    for size in range(1, layout.REGION // 32 + 1):
        exact = fft.dct(np.eye(size), norm="ortho")
        tables.append((decoder.dct_matrix(size) * decoder.WEIGHT_ONE, exact * decoder.WEIGHT_ONE))
    for ours, exact in tables:
        assert (ours == exact.round()).all() and np.abs(exact % 1 - 0.5).min() > 1e-7
    assert decoder.silu_table()[-1] == 0  # so it may stand for all beyond


@pytest.mark.parametrize("shape", [(8, 72), (72, 8)])
def test_muon_keeps_the_singular_vectors_and_levels_the_values(shape):
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    core = u.T @ orthogonalised(u * torch.logspace(2, 1, 8) @ v) @ v.T
    assert 0.65 < core.diag().min() < core.diag().max() < 1.25
    torch.testing.assert_close(core, core.diag().diag(), rtol=0, atol=1e-4)


def test_muon_follows_torchs_and_the_other_groups_follow_adam():
    ours, theirs = ([torch.nn.Parameter(torch.ones(shape)) for shape in ((5,), (12, 6))] for _ in range(2))
    both = AdamAndMuon([ours[:1]], ours[1:])
    both.param_groups[0]["lr"], both.param_groups[1]["muon_lr"] = 0.01, 0.02
    adam = torch.optim.Adam(theirs[:1], 0.01, betas=(0.9, 0.98))
    muon = torch.optim.Muon(theirs[1:], 0.02, WEIGHT_DECAY, momentum=0.9, ns_steps=4)
    for _ in range(5):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn(a.shape)
        for optimizer in (both, adam, muon):
            optimizer.step()
    torch.testing.assert_close(ours[0], theirs[0])
    assert (ours[1] - theirs[1]).norm() < 0.03 * (theirs[1] - 1).norm()  # torch's works in bf16
