"""The network, the posteriors and the decoder, against the paper's plain formulas."""

import hashlib
import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from common.pixels import grid_coordinates
from common.world import World
from models.inr import decoder, encoder
from models.inr.blocks import Scheme
from models.inr.candidates import kl_bits
from models.inr.encoder import Effort, Fitting, adjusted, jobs_of
from models.inr.network import Architecture, PriorNet, geometric, render, sample_grid
from models.inr.posteriors import Posteriors
from models.inr.prior import Prior
from pipelines.inr.baselines import at_size, bd_rate, sweep
from pipelines.inr.files import score
from run_inr_compress import update_prior
from tests.samples import noise_images

CPU, SIZE = torch.device("cpu"), (9, 14)
ARCHS = [Architecture(geometric(0.5, 12, 3), 8, 2), Architecture(geometric(1, 1024, 4), 16, 4)]
each_arch = pytest.mark.parametrize("arch", ARCHS, ids=["shallow", "deep"])


def plain(arch, weights, size):
    """Pixel by pixel, in float64."""
    by_row, by_column, bias, *later = (
        piece.view(shape)
        for piece, shape in zip(weights.double().split([a * b for a, b in arch.shapes]), arch.shapes, strict=True)
    )
    centres = torch.stack(torch.meshgrid(*((2 * torch.arange(n).double() + 1) / n - 1 for n in size), indexing="ij"))
    row, column = math.pi * centres.flatten(1)[:, None] * torch.tensor(arch.frequencies).double()[:, None]
    x = torch.cat([by_row, by_column], 1) @ torch.cat([row.cos(), row.sin(), column.cos(), column.sin()]) + bias
    for matrix, bias in zip(later[::2], later[1::2], strict=True):
        x = matrix @ x.sin() + bias
    return x.view(3, *size)


def make_prior(arch, **changes):
    torch.manual_seed(0)
    net = PriorNet(arch, 7, 1.5, 0.5).requires_grad_(False)
    arrays = net.centre.numpy(), net.log_scale.exp().numpy()
    start = np.full(arch.weights, -1, np.float32)
    return replace(
        Prior(arch, *arrays, Scheme((100,) * arch.weights, 8), SIZE, False, 12, start, 1e-4, 0.1, 1.0), **changes
    )


def test_the_papers_kodak_network_has_its_weights():
    assert Architecture(geometric(1, 1024, 16), 48, 6).weights == 12_675
    assert geometric(1, 1024, 11) == tuple(2.0**i for i in range(11))


@each_arch
@pytest.mark.parametrize(("batch", "as_on_a_gpu"), [(1, False), (3, False), (3, True)])
def test_the_separable_network_is_the_plain_one(arch, batch, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr("models.inr.network.by_rows", lambda *_: as_on_a_gpu)
    weights = (torch.randn(batch, arch.weights, generator=torch.Generator().manual_seed(0)) * 0.3).requires_grad_()
    ours, expected = (
        render(arch, weights, *map(arch.features, SIZE)),
        torch.stack([plain(arch, w, SIZE) for w in weights]),
    )
    torch.testing.assert_close(ours, expected.float(), rtol=0, atol=2e-5)
    torch.testing.assert_close(*(torch.autograd.grad(x.square().mean(), weights)[0] for x in (ours, expected)))


@each_arch
@pytest.mark.parametrize("size", [(1, 1), SIZE, (700, 13), (3, 4500)])
def test_the_decoder_rounds_the_plain_network(arch, size):
    weights = torch.from_numpy(make_prior(arch).centre)
    exact = (255 * plain(arch, weights, size)).clamp(0, 255).numpy()
    error = decoder.draw(arch, weights.double().numpy(), size) - exact
    assert np.abs(error).max() < 0.55 and (error.size < 999 or abs(error.mean()) < 0.02)  # truncating would give -0.5


def test_the_decoders_sines_are_the_same_everywhere():
    exact = np.array([2**15 * math.sin(2 * math.pi * k / 2**16) for k in range(2**16)])
    assert (decoder.sines() == exact.round()).all() and np.abs(exact % 1 - 0.5).min() > 1e-6
    assert hashlib.sha256(decoder.sines().astype("<i4").tobytes()).hexdigest().startswith("0ea9bbe283fd4b1b")


def test_the_closed_form_gradient_is_autograds():
    q, noise, beta = Posteriors.start(2, torch.zeros(5)), torch.randn(2, 5), torch.rand(2, 5)
    q.parameters.normal_()
    leaf = replace(q, parameters=q.parameters.clone().requires_grad_())
    (leaf.sample(noise).sin().sum() + (beta * leaf.kl()).sum()).backward()
    torch.testing.assert_close(q.gradients(q.sample(noise).cos(), noise, beta), leaf.parameters.grad)


def test_no_weight_outgrows_a_block():
    q = Posteriors.start(1, torch.zeros(3))
    for _ in range(300):
        q.step(torch.tensor([[[1.0, -1, 0]], [[1, 1, 1]]]), 0.3, 8)
    assert kl_bits(q.mean, q.log_std).max() == pytest.approx(8) and kl_bits(q.mean, q.log_std).min() > 7


def test_the_priors_update_is_the_papers_and_moves_no_posterior():
    net, q = PriorNet(ARCHS[0], 7, 1.5, 0.5).requires_grad_(False), Posteriors.start(6, torch.zeros(ARCHS[0].weights))
    q.parameters.normal_()

    def raw():
        return net.centre + net.log_scale.exp() * q.mean, (net.log_scale + q.log_std).exp()

    mu, sigma = raw()
    update_prior(net, q, 6, World())
    torch.testing.assert_close(raw(), (mu, sigma))
    torch.testing.assert_close(net.centre, mu.mean(0))
    torch.testing.assert_close((2 * net.log_scale).exp(), (sigma**2 + (mu - mu.mean(0)) ** 2).mean(0))


def test_adjusting_beta_equals_the_loop():
    cost, effort = 16 * torch.rand(4, 50).add(0.5), Effort(adjust_most=1.1, slack=0.2)
    ours = adjusted(torch.zeros(4, 50), cost, torch.full((4, 50), 16), effort).exp()
    for row, block in product(range(4), range(50)):
        bits = float(cost[row, block])
        expected = 1 if abs(bits - 16) <= 0.2 else min(max((bits / 16) ** 0.3, 1 / 1.1), 1.1)
        assert ours[row, block] == pytest.approx(expected, rel=1e-6)


@each_arch
def test_an_images_gradient_is_its_own_in_any_batch_and_any_chunks(arch, monkeypatch):
    prior, images = make_prior(arch), noise_images(3, 3, 7, 11)  # smaller than the tile, so the rest is masked
    monkeypatch.setattr(encoder, "CPU_PIXELS", 3)
    fitting = Fitting(prior, [job for image in images for job in jobs_of(prior, image, 12)], Effort(), CPU)
    gradients, errors = fitting.distortion(None)
    for image, gradient, error in zip(images, gradients, errors, strict=True):
        weights = torch.from_numpy(prior.centre).requires_grad_()
        loss = F.mse_loss(plain(arch, weights, SIZE)[:, :7, :11], torch.from_numpy(image).double() / 255) * 77 / 126
        torch.testing.assert_close((gradient, error), (torch.autograd.grad(loss, weights)[0], loss.float()))


def test_fitting_brings_each_block_to_its_bits():
    prior = make_prior(ARCHS[0])
    image = (127 + 100 * grid_coordinates(18, 28).movedim(2, 0)[[0, 1, 0]]).byte().numpy()
    fitting = Fitting(prior, list(jobs_of(prior, image, 45)), Effort(600, lr=0.1), CPU)
    fitting.fit()
    cost = fitting.rows.sum_by_block(kl_bits(fitting.q.mean, fitting.q.log_std))
    assert (cost - fitting.rows.bits).abs().mean() < 0.6


def test_each_step_sees_other_pixels():
    rng = torch.Generator().manual_seed(0)
    first, second = (sample_grid((512, 768), 0.25, rng) for _ in range(2))
    assert [len(set(side.tolist())) for side in first] == [256, 384] and set(first[0].tolist()) != set(
        second[0].tolist()
    )
    assert sample_grid((512, 768), 1, rng) is None and math.prod(map(len, sample_grid((3000, 4000), 1, rng))) < 530_000


def test_psnr_is_of_the_8_bit_pixels():
    a, b = noise_images(2, 3, 600, 7)
    assert score(a, b) == pytest.approx(10 * math.log10(255**2 / ((a.astype(float) - b) ** 2).mean()))
    assert score(a, a) == 100


@pytest.mark.parametrize("codec", ["JPEG", "WebP", "AVIF", "JPEG XL"])
def test_other_codecs_are_read_at_our_size(codec):
    from skimage import data

    at = sweep(codec, data.astronaut()[:128, 150:278].transpose(2, 0, 1))
    assert at_size(at, at(40).size)[0] == pytest.approx(at(40).psnr, abs=0.2)
    psnr, point = at_size(at, size := (at(20).size + at(60).size) // 2)
    assert at(20).psnr < psnr < at(60).psnr and point.size <= size
    assert at_size(at, 20)[0] is None


def test_bd_rate():
    anchor = [(9487.76, 40.037), (4593.60, 38.615), (2486.44, 36.845), (1358.24, 34.851)]
    test = [(9787.80, 40.121), (4469.00, 38.651), (2451.52, 36.970), (1356.24, 34.987)]
    assert bd_rate(test, anchor) == pytest.approx(-4.4175, abs=1e-3)  # the example of the bjontegaard package
    halved = [(rate / 2, psnr) for rate, psnr in anchor]
    assert bd_rate([*halved, (9000, 36)], anchor) == pytest.approx(-50)  # the last is larger and worse
    assert bd_rate([(rate, psnr + 10) for rate, psnr in anchor], anchor) is None is bd_rate(test[:1], anchor)
