"""The tuned prior: its 8-bit convolutions, its two aims, and the loss by eye."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import spearmanr
from skimage import data

from common.errors import InputError
from common.world import World
from models.codec.context import chains, exact
from models.codec.context.chains import Chain, ExactChain, FastChain, has_fast_chains
from models.codec.context.decoder import decode, exact_network
from models.codec.context.encoder import Encoder, Search
from models.codec.context.network import ContextNet, TunedNet
from models.codec.context.prior import ContextPrior
from models.codec.context.tuning import Aim, about_exp
from models.codec.eye import eye_distance
from models.codec.latent.network import conv
from pipelines import inr as api
from pipelines.inr.files import score
from pipelines.inr.metrics import ssimulacra2
from pipelines.inr.model import load_prior
from pipelines.inr.options import EncodeConfig

PHOTO = data.coffee()[64:192, 128:320].transpose(2, 0, 1)
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def untuned():
    return load_prior(Path("photo-v1")).prior


@pytest.fixture(scope="module")
def prior(untuned):
    """Not trained further, but by eye it has half the steps in brightness's lowest bands, and its filter acts."""
    torch.manual_seed(0)
    net = TunedNet(untuned.width, untuned.depth)
    net.start_from(untuned.trainable())
    for level in (net.coarse, net.fine):
        level.tuning.to_steps.bias.data.view(2, -1)[1, 0] = -1
    net.quick.last.weight.data.normal_(0, 0.002)
    return ContextPrior.of(untuned.width, untuned.depth, net.state_dict(), untuned.bpp, TunedNet)


@settings(max_examples=15)
@given(st.integers(0, 2**31), st.sampled_from([2, 33, 170]), st.sampled_from([1e-5, 1, 30]))
@torch.no_grad()
def test_a_chain_gives_the_same_in_training_in_floats_and_in_bytes(seed, width, size):
    torch.manual_seed(seed)
    chain = Chain([conv(width, width, 3, start=size), conv(width, 5, start=size)])
    chain.convs[0].weight[0] = size  # the largest sums
    x = (4 * torch.randn(1, 7, 9, width) + 3).permute(0, 3, 1, 2)
    expected = ExactChain(chain, torch.float64)(x)
    assert torch.equal(ExactChain(chain, torch.float32)(x), expected) and torch.equal(chain(x), expected)
    assert not has_fast_chains() or torch.equal(FastChain(chain)(x), expected)


@torch.no_grad()
def test_a_chain_is_near_to_its_plain_convolutions():
    torch.manual_seed(0)
    first, second = conv(16, 32, 3, start=2), conv(32, 8, start=2)
    x = torch.randn(1, 16, 9, 9)
    expected = second(F.relu(first(x)))
    assert (Chain([first, second])(x) - expected).norm() < 0.04 * expected.norm()


def test_kernels_that_round_otherwise_are_not_used(monkeypatch):
    monkeypatch.setattr(chains.FastChain, "forward", lambda self, x, right=FastChain.forward: right(self, x + 1e-3))
    assert not has_fast_chains.__wrapped__()


def test_the_steps_are_about_an_exponential():
    z = torch.linspace(-2, 2, 41)
    torch.testing.assert_close(about_exp(z), z.exp(), rtol=0.05, atol=0)


@torch.no_grad()
def test_a_tuned_network_starts_as_the_prior_that_it_is_given(untuned, prior):
    x = (torch.tensor(PHOTO)[None] / 255 - 0.5) / 0.04
    noise = torch.randn(1, ContextNet.noise_size(128, 192), generator=torch.manual_seed(0))
    (theirs, their_nats), (ours, nats) = (one.network(CPU)(x, noise, Aim.of(0.04, False)) for one in (untuned, prior))
    assert float(nats) == pytest.approx(float(their_nats), rel=0.01)
    assert float((ours - x).square().mean()) == pytest.approx(float((theirs - x).square().mean()), rel=0.02)


def test_every_parameter_gets_a_gradient():
    net = TunedNet(6, 2)
    aim = Aim(torch.full((2, 1, 1, 1), 0.05), for_psnr=1)
    decoded, nats = net(torch.randn(2, 3, 32, 64), torch.randn(2, ContextNet.noise_size(32, 64)), aim)
    (decoded.sum() + nats.sum()).backward()
    assert all(parameter.grad is not None for parameter in net.parameters())


@pytest.mark.parametrize("by_eye", [False, True])
def test_a_file_decodes_alike_without_8_bit_kernels(prior, monkeypatch, by_eye):
    code = Encoder(prior, Search(1, 16), CPU, by_eye=by_eye).encode(PHOTO, 1500)
    expected = decode(prior, PHOTO.shape[1:], code)
    assert len(code) == 1500 and score(expected, PHOTO) > 28
    monkeypatch.setattr(exact, "has_fast_chains", lambda: False)
    exact_network.cache_clear()
    np.testing.assert_array_equal(decode(prior, PHOTO.shape[1:], code), expected)
    exact_network.cache_clear()


def test_the_eye_is_the_default_but_not_for_a_psnr_or_16_bits(prior, untuned):
    codec = api.Pipeline(prior, World())
    small = torch.tensor(PHOTO[:, :32, :48])
    deep = (small.int() * 257).to(torch.uint16)

    def tuned_for(image, **aim):
        plain = codec.encode(image, effort="fast", **aim)
        return [tune for tune in ("eye", "psnr") if codec.encode(image, effort="fast", tune=tune, **aim) == plain]

    assert tuned_for(small) == ["eye"] and tuned_for(deep) == tuned_for(small, psnr=30) == ["psnr"]
    with pytest.raises(InputError, match="--tuned"):
        api.Pipeline(untuned, World()).encode(small, tune="eye")


def test_the_loss_by_eye_ranks_damage_as_ssimulacra_does():
    ours, theirs = [], []
    for photo in (data.astronaut()[:192, 128:320], data.chelsea()[64:256, 128:320]):
        for codec, quality in [("JPEG", 10), ("JPEG", 35), ("JPEG", 80), ("WEBP", 5), ("WEBP", 50)]:
            Image.fromarray(photo).save(file := io.BytesIO(), codec, quality=quality)
            pair = [np.array(x).transpose(2, 0, 1) for x in (photo, Image.open(file))]
            ours.append(float(eye_distance(*(torch.tensor(x)[None] / 255 for x in pair))))
            theirs.append(ssimulacra2(*pair[::-1]))
    assert spearmanr(ours, theirs).statistic < -0.9


def test_asking_for_psnr_raises_the_effort_unless_that_is_given():
    settings = [{}, {"psnr": 30}, {"tune": "psnr"}, {"tune": "psnr", "effort": "fast"}]
    assert [EncodeConfig(**flags).chosen_effort for flags in settings] == ["normal", "normal", "high", "fast"]
