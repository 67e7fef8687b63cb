"""The classical methods, the generators and the scores."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from skimage.color import rgb2xyz
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from common.world import World
from data.holo.photos import amplitude_of
from models.holo.ccnn import ComplexConv
from models.holo.classical import double_phase, gerchberg_saxton, phase_gradient, sgd
from models.holo.generators import DEFAULTS, Activation, Architecture, Generator
from models.holo.nhvc import GDN, Deformable
from models.holo.optics import Optics, centred, propagate, transfer_function
from models.holo.propagator import Propagator, unit_field
from models.holo.reflection import Reflect
from models.holo.scores import jump_shares, score, to_amplitude, to_srgb
from tests.holo.helpers import DEMO, SMALL, mean_psnr, targets
from train_holo import hologram_loss, shown_amplitude


def count(net):
    return sum(parameter.numel() for parameter in net.parameters())


def build(model, optics=SMALL, width=2):
    torch.manual_seed(0)
    return Generator(Architecture.default(model, optics.slm, width))


def test_pixels_become_the_root_of_linear_light():
    assert amplitude_of(torch.tensor([10, 128, 188])).tolist() == pytest.approx([0.0551, 0.4646, 0.7091], abs=1e-4)
    greys = torch.arange(256.0) / 255
    luminance = rgb2xyz(greys[None, :, None].expand(1, 256, 3).numpy())[0, :, 1]
    np.testing.assert_allclose(to_amplitude(greys) ** 2, luminance, atol=1e-5)
    torch.testing.assert_close(to_srgb(to_amplitude(greys)), greys)


def test_scores_against_scikit_image():
    target = targets(SMALL)[:3, 0]
    gains = torch.tensor([0.5, 1, 2]).view(3, 1, 1)
    seen = gains * (target + 0.1 * torch.randn(target.shape, generator=torch.Generator().manual_seed(0))).abs()
    scales = np.array(
        [np.linalg.lstsq(r.reshape(-1, 1), a.ravel())[0] for r, a in zip(seen.numpy(), target.numpy(), strict=True)]
    )
    a, r = target.numpy(), scales[..., None] * seen.numpy()
    shown = [to_srgb(torch.from_numpy(image)).numpy() for image in (a, r)]
    expected = {
        "psnr_amp": peak_signal_noise_ratio(a, r, data_range=1),
        "psnr_lin": peak_signal_noise_ratio(a**2, r**2, data_range=1),
        "psnr_srgb": peak_signal_noise_ratio(*shown, data_range=1),
        "ssim": structural_similarity(*shown, data_range=1, channel_axis=0),
        "scale": scales.mean(),
        "brightness": (scales**-2).mean(),
    }
    assert score(seen, target) == pytest.approx(expected, rel=1e-4)


def test_a_bright_picture_is_no_perfect_black():
    assert score(torch.ones(1, 8, 8), torch.zeros(1, 8, 8))["psnr_amp"] == 0


def test_jump_shares_against_counting():
    rng = torch.Generator().manual_seed(0)
    bins = (torch.randn(20, 30, generator=rng) * 25 + 240).long() % 256
    shares = jump_shares((bins + 0.5) / 256 * 2 * math.pi - math.pi)
    for offset in range(256):
        shifted = (bins + offset) % 256
        steps = torch.cat([shifted.diff(dim=axis).flatten() for axis in (0, 1)]).abs()
        assert shares[offset] == pytest.approx(float((steps > 128).float().mean()))
    assert shares.min() == 0 < shares[0]


@pytest.mark.parametrize("scale", [None, 0.8])
def test_the_hand_derived_gradient_is_autograds(scale):
    target = targets(SMALL)[0, 0]
    phase = torch.randn(SMALL.slm, generator=torch.Generator().manual_seed(0), requires_grad=True)
    amplitude = centred(propagate(torch.exp(1j * phase), transfer_function(SMALL)), SMALL.roi).abs()
    s = torch.tensor(scale, requires_grad=True) if scale else (amplitude * target).sum() / amplitude.square().sum()
    by_phase, by_scale = torch.autograd.grad(F.mse_loss(s * amplitude, target), [phase, s])
    ours = phase_gradient(phase.detach(), target, Propagator(SMALL), scale and s.detach())
    torch.testing.assert_close(ours[0], by_phase, rtol=0, atol=1e-4 * by_phase.abs().max())
    torch.testing.assert_close(ours[1].squeeze(), by_scale)


def test_double_phase_pairs_average_to_the_field():
    optics = replace(SMALL, distance=0, roi=SMALL.slm)
    ramp = torch.linspace(0.2, 0.8, 54).expand(43, 54)
    field = unit_field(double_phase(ramp, Propagator(optics), quantile=1))
    torch.testing.assert_close(((field[1:] + field[:-1]) / 2).abs(), ramp[1:] / 0.8)


def test_the_methods_rank_as_published():
    propagator, target = Propagator(DEMO), targets(DEMO)
    start = double_phase(target, propagator)
    noise = torch.rand(start.shape, generator=torch.Generator().manual_seed(0)) - 0.5
    phases = {
        "flat": 0 * start,
        "plain gs": gerchberg_saxton(target, propagator, noise, 50, tuned=False),
        "double phase": start,
        "gs": gerchberg_saxton(target, propagator, start, 50),
        "sgd": sgd(target, propagator, start, 100),
    }
    scores = [mean_psnr(phase, target, propagator) for phase in phases.values()]
    assert min(np.diff(scores)) > 1, scores
    assert mean_psnr(sgd(target, propagator, noise, 200, tuned=False), target, propagator) > scores[0] + 5


@pytest.mark.parametrize("method", [None, gerchberg_saxton, sgd])
def test_a_photo_does_not_depend_on_its_batch_and_black_is_finite(method):
    def run(target):
        phase = double_phase(target, propagator)
        return unit_field(method(target, propagator, phase, 2) if method else phase)

    propagator, target = Propagator(SMALL), targets(SMALL)[:3] * torch.tensor([1, 0.2, 0]).view(3, 1, 1, 1)
    together = run(target)
    assert together.isfinite().all()
    torch.testing.assert_close(together[:2], torch.stack([run(one) for one in target[:2]]), rtol=0, atol=1e-2)


def test_parameter_counts_are_the_published_networks():
    with torch.device("meta"):
        holonet, unet, ccnn = (
            Generator(Architecture.default(name, (1024, 2048))) for name in ("holonet", "unet", "ccnn")
        )
    assert (count(holonet.first), count(holonet.second)) == (1_434_161, 1_434_305)
    assert (count(unet), count(ccnn)) == (369_107_553, 42_260)


@pytest.mark.parametrize("model", DEFAULTS)
def test_a_step_at_1080p_runs_on_the_meta_device(model):
    optics = Optics(slm=(1080, 1920))  # 16 does not divide it
    propagator = Propagator(replace(SMALL), "meta")
    propagator.slm, propagator.roi = optics.slm, optics.roi
    propagator.kernel = propagator.adjoint = torch.empty(3600, 2000, dtype=torch.complex64, device="meta")
    with torch.device("meta"):
        net = Generator(Architecture.default(model, optics.slm))
    pixels = torch.empty(2, 1, *optics.roi, dtype=torch.uint8, device="meta")
    loss_of(net, pixels, propagator, World()).sum().backward()
    assert all(parameter.grad is not None for parameter in net.parameters())  # no layer is built and never run


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("model", DEFAULTS)
def test_any_size_and_a_black_photo_give_finite_gradients(model, precision):
    for optics in (SMALL, replace(SMALL, slm=(8, 9), roi=(7, 7), distance=0.12)):
        net, world, propagator = build(model, optics), World(precision=precision), Propagator(optics)
        black = torch.zeros(1, 1, *optics.roi, dtype=torch.uint8)
        loss_of(net, black, propagator, world).sum().backward()
        assert all(parameter.grad.isfinite().all() for parameter in net.parameters())
        with world.autocast():
            phase = net(targets(optics), propagator)
        assert (phase.shape, phase.dtype) == ((4, 1, *optics.slm), torch.float32)


@pytest.mark.parametrize("model", DEFAULTS)
@pytest.mark.slow
def test_each_model_compiles_to_one_graph(model):
    torch._dynamo.reset()
    net, inputs = build(model), (targets(SMALL), Propagator(SMALL))
    torch.testing.assert_close(torch.compile(net, backend="eager", fullgraph=True)(*inputs), net(*inputs))


def test_the_residual_starts_at_double_phase():
    propagator, target = Propagator(DEMO), targets(DEMO)
    with torch.no_grad():
        untrained = mean_psnr(build("residual")(target, propagator), target, propagator)
    assert untrained == pytest.approx(mean_psnr(double_phase(target, propagator), target, propagator), abs=1)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_real_convolution_is_the_complex_one(transposed):
    layer, x = ComplexConv(3, 5, transposed), torch.randn(2, 6, 8, 10)
    weight, bias, field = (
        torch.complex(*layer.weight.chunk(2)),
        torch.complex(*layer.bias.chunk(2)),
        torch.complex(*x.chunk(2, 1)),
    )
    expected = (F.conv_transpose2d if transposed else F.conv2d)(field, weight, bias, stride=2, padding=1)
    torch.testing.assert_close(torch.complex(*layer(x).chunk(2, 1)), expected)


def test_nhvcs_blocks_start_as_their_closed_forms():
    x, block = torch.randn(2, 4, 6, 7), Deformable(4)
    torch.testing.assert_close(GDN(4, inverse=False)(x), x / (1 + 0.1 * x**2).sqrt())
    torch.testing.assert_close(GDN(4, inverse=True)(x), x * (1 + 0.1 * x**2).sqrt())
    plain = F.conv2d(x, block.deform.weight, block.deform.bias, padding=1)
    torch.testing.assert_close(block(x), x + F.leaky_relu(block.second(F.leaky_relu(plain))))


def test_a_diverged_nhvc_gives_nan_not_a_crash():
    assert Deformable(4)(torch.full((1, 4, 6, 7), math.nan)).isnan().all()


def test_activations():
    x = torch.linspace(-3.1, 3.1, 101)
    assert Activation("tanh")(torch.tensor([-9, 1, 9.0])).tolist() == pytest.approx([-math.pi, 1, math.pi])
    assert torch.equal(Activation("identity")(3 * x), 3 * x)
    assert (Activation("flexmu")(x) - x).abs().max() < 0.007  # at its defaults it is phase wrapping
    curved = Activation("flexmu", alpha=0.9, beta=0.5)
    assert float(curved(torch.tensor(1.0))) == pytest.approx(math.pi * math.atanh(0.45) / math.atanh(0.9))
    torch.testing.assert_close(curved(x + 4), curved(x), rtol=0, atol=1e-4)
    assert torch.equal(Activation("flexmu", alpha=0)(x), Activation("flexmu", alpha=0.1)(x))


@pytest.mark.parametrize(("border", "size"), [(1, (2, 5)), (3, (4, 9))])
def test_the_gpus_reflection_is_torchs(border, size):
    x = torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0), requires_grad=True)
    ours, theirs = Reflect.apply(x, border), F.pad(x, [border] * 4, "reflect")
    assert torch.equal(ours, theirs) and ours.is_contiguous(memory_format=torch.channels_last)
    upstream = torch.arange(float(ours.numel())).view(ours.shape)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, upstream) for y in (ours, theirs)))


def loss_of(net, pixels, propagator, world):
    target = amplitude_of(pixels)
    with world.autocast():
        phase = net(target, propagator)
    return hologram_loss(shown_amplitude(phase, propagator), target, 0.95)
