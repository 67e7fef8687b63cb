"""The context model's networks, their exact form, and images through the shipped prior."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage import data
from torch.distributions import Normal, kl_divergence

from models.codec.context import exact
from models.codec.context.decoder import GREY, Decoder, decode, exact_network
from models.codec.context.encoder import Encoder, Search
from models.codec.context.network import ContextNet, NoisyChannel, to_blocks, to_picture
from models.codec.context.regions import regions
from models.codec.context.tuning import Aim
from models.codec.latent import layout
from pipelines.inr.files import score
from pipelines.inr.model import SHIPPED, load_prior

PHOTO = data.coffee().transpose(2, 0, 1)
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def prior():
    return load_prior(Path(SHIPPED)).prior


def there_and_back(prior, image, payload, fit_steps=0):
    code = Encoder(prior, Search(fit_steps, beam=32), CPU).encode(image, payload)
    assert len(code) == payload
    return decode(prior, image.shape[1:], code)


def test_the_channel_charges_the_kl_of_the_posterior_that_it_samples():
    wanted, log_scale, shift, noise = torch.randn(4, 1, 1, 5, 5, generator=torch.manual_seed(0)).double()
    channel = NoisyChannel(noise.flatten(1))
    received = channel(wanted, log_scale, shift, torch.ones_like(wanted))
    a = log_scale.exp()
    mu = shift * (1 + a**2).sqrt()
    q = Normal(a * (wanted - mu) / (1 + a**2), (1 + a**2).rsqrt())
    torch.testing.assert_close(channel.nats[0], kl_divergence(q, Normal(0, 1)).sum())
    torch.testing.assert_close(received.values, mu + a * (q.loc + q.scale * noise))


def test_every_coefficient_is_sent_exactly_once():
    net = ContextNet(6, 1)
    for level in (net.coarse, net.fine):
        times = [torch.zeros(size, 2, 2) for size in level.sizes]
        for pair in level.pairs():
            for total, part in zip(
                times[pair], level.mask(pair, torch.eye(2))[0].split(level.sizes[pair]), strict=True
            ):
                total += part
        assert (torch.cat(times) == 1).all()
        t = torch.randn(1, len(level.order), 2, 2)
        assert torch.equal(level.joined(t[:, :: len(level.order) // 3], level.details(t)), t)


def test_every_parameter_gets_a_gradient():
    net = ContextNet(6, 2)
    decoded, nats = net(torch.randn(1, 3, 32, 64), torch.randn(1, ContextNet.noise_size(32, 64)))
    (decoded.sum() + nats.sum()).backward()
    assert all(parameter.grad is not None for parameter in net.parameters())


@pytest.mark.parametrize("name", ["photo-v1", "photo-v2"])
def test_the_shipped_convolutions_are_exact_in_float32_on_their_worst_input(name):
    for layer in exact_network(load_prior(Path(name)).prior, torch.float32).modules():
        if isinstance(layer, exact.ExactConv):  # the others are in chains, which have a test of their own
            conv = layer.conv
            x = conv.weight.sign() * (exact.MOST - exact.STEP)  # one input for each output, whose sum it makes largest
            in_64 = F.conv2d(x.double(), conv.weight.double(), conv.bias.double())
            assert torch.equal(F.conv2d(x, conv.weight, conv.bias).double(), in_64)


def test_snapping_moves_weights_little_and_keeps_a_kernel_that_adds_up_to_0():
    kernel = torch.randn(8, 3, 6, 6, generator=torch.manual_seed(0))
    kernel -= kernel.mean((2, 3), keepdim=True)
    snapped, _ = exact.snapped(kernel, torch.zeros(8))
    assert not snapped.sum((2, 3)).any() and 0 < (snapped - kernel).norm() < 0.01 * kernel.norm()


def test_a_machine_that_drops_digits_decodes_alike_in_float64(prior, monkeypatch):
    code = Encoder(prior, Search(0, 8), CPU).encode(PHOTO[:, :64, :96], 400)
    expected = decode(prior, (64, 96), code)
    conv2d = F.conv2d

    def with_a_shortcut(x, kernel, *rest):
        if x.dtype == torch.float32:
            x, kernel = x.bfloat16().float(), kernel.bfloat16().float()
        return conv2d(x, kernel, *rest)

    assert exact.exact_type() == torch.float32
    monkeypatch.setattr(F, "conv2d", with_a_shortcut)
    assert exact.exact_type() == torch.float64
    np.testing.assert_array_equal(decode(prior, (64, 96), code), expected)


@torch.no_grad()
def test_the_exact_filter_draws_what_the_floating_one_does(prior):
    net, gain = prior.network(CPU), 0.05
    colour, fine, _ = net.transform()
    t = to_blocks((torch.tensor(PHOTO[None, :, 96:160, 192:288]).float() - GREY) / (255 * gain), colour, fine)
    features = torch.randn(1, prior.width, 8, 12, generator=torch.manual_seed(0))
    expected = (net.filtered(to_picture(t, colour, fine), features, Aim.of(gain, False))[0] * 255 * gain + GREY).clamp(
        0, 255
    )
    assert (Decoder(prior).draw(t, features, gain, Aim.of(gain, False), 255) - expected).square().mean() < 0.5


@torch.no_grad()
def test_a_file_is_nearly_as_good_as_a_sample_of_the_posterior(prior):
    image = PHOTO[:, 64:192, 128:320]
    code = Encoder(prior, Search(0, 256), CPU).encode(image, 1500)
    step = 255 * layout.gain_of(code[0])
    noise = torch.randn(1, ContextNet.noise_size(128, 192), generator=torch.manual_seed(0))
    aim = Aim.of(step / 255, by_eye=False)  # a tuned network is told the gain
    sample, nats = prior.network(CPU)((torch.tensor(image)[None].float() - GREY) / step, noise, aim)
    expected = score((sample[0] * step + GREY).round().clamp(0, 255).byte().numpy(), image)
    assert 0.8 < float(nats) / np.log(256) / 1500 < 1.05
    assert score(decode(prior, (128, 192), code), image) > expected - 0.6


def test_fitting_gains(prior):
    image = PHOTO[:, 64:192, 128:320]
    unfitted, fitted = (score(there_and_back(prior, image, 1000, steps), image) for steps in (0, 12))
    assert fitted > unfitted + 0.05


def test_regions_leave_no_seam(prior, monkeypatch):
    monkeypatch.setattr(layout, "REGION", 64)
    image = np.ascontiguousarray(data.rocket().transpose(2, 0, 1)[:, 16:144, 96:288])  # mostly smooth sky
    assert len(regions(image.shape[1:])) == 6
    error = there_and_back(prior, image, 420).astype(float) - image
    jumps = np.square(np.diff(error, axis=2)).mean((0, 1))
    assert jumps[[63, 127]].mean() < 1.5 * jumps[[31, 95, 159]].mean()  # than at other borders of patches


@torch.no_grad()
@pytest.mark.parametrize("by_eye", [False, True])
def test_a_region_with_its_margin_is_drawn_as_in_the_whole_image(prior, monkeypatch, by_eye):
    monkeypatch.setattr(layout, "REGION", 64)
    rng = torch.manual_seed(0)
    t, features = torch.randn(1, 192, 8, 24, generator=rng), torch.randn(1, prior.width, 8, 24, generator=rng)
    aim = Aim.of(0.1, by_eye)
    region = regions((64, 192))[0]
    outer = region.with_margin((64, 192), Decoder(prior).margin(aim))
    by_itself = Decoder(prior).draw(outer.blocks(t), outer.blocks(features), 0.1, aim, 255)
    assert torch.equal(region.pixels(by_itself), region.pixels(Decoder(prior).draw(t, features, 0.1, aim, 255)))


@settings(max_examples=8)
@given(st.tuples(st.integers(1, 70), st.integers(1, 70)), st.binary(max_size=300))
def test_any_bytes_decode_to_an_image(prior, size, payload):
    assert decode(prior, size, payload).shape == (3, *size)


@pytest.mark.parametrize("size", [(1, 1), (1, 40), (33, 31)])
def test_any_size_goes_there_and_back_in_the_least_and_the_most_bytes(prior, size):
    image = PHOTO[:, 100 : 100 + size[0], 200 : 200 + size[1]]
    least, _, most = prior.payloads(size)
    assert score(there_and_back(prior, image, least), image) > 12
    assert score(there_and_back(prior, image, most), image) > 45
