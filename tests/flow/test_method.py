"""JiT's loss, sampler and network, against closed forms and plainer code."""

import math

import pytest
import torch
import torch.nn.functional as F

from common import World, generators
from examples.train_flow import PRESETS, Config, build_network, flow_loss, heun, make_batch
from models.ddpm.guidance import dropped, guided, unconditional
from models.flow.jit import JiT, Shapes

NO_FLOOR = Config(least_gap=1e-6)


def ideal_network(sigma, mean=0.0):
    """E[x | z] for x ~ N(mean, sigma^2), with noise of deviation 1."""

    def net(z, t, _condition=None):
        t = t.view(-1, 1, 1, 1).to(z.dtype)
        return mean + t * sigma**2 * (z - t * mean) / (t**2 * sigma**2 + (1 - t) ** 2)

    return net


def end_of(net, start, steps, cfg=NO_FLOOR, condition=None):
    *_, (z, _) = heun(net, lambda: start, condition, steps, cfg)
    return z


def one(value=1.0):
    return torch.full((1, 1, 1, 1), value, dtype=torch.float64)


@pytest.mark.parametrize("sigma", [0.3, 1.0, 2.0])
def test_the_ideal_network_gives_the_datas_variance(sigma):
    noise = torch.randn(40_000, 1, 1, 1, generator=torch.Generator().manual_seed(0))
    assert end_of(ideal_network(sigma), noise, 50).var() == pytest.approx(sigma**2, rel=0.03)


def test_heuns_error_falls_with_the_square_of_the_step():
    """The exact flow takes a noise of 1 to sigma."""
    errors = [abs(float(end_of(ideal_network(0.5), one(), steps)) - 0.5) for steps in (32, 64, 128)]
    assert [math.log2(errors[index] / errors[index + 1]) for index in (0, 1)] == pytest.approx([2, 2], abs=0.1)


def test_the_loss_is_the_papers_and_is_least_for_the_ideal_network():
    cfg = Config(noise_scale=2)
    x = 0.5 * torch.randn(20_000, 1, 1, 1, generator=torch.Generator().manual_seed(0))
    batch = make_batch(x, torch.zeros(len(x), dtype=torch.long), generators(range(len(x)), "test"), 0.1, cfg)
    _, condition, t, noise = batch
    assert [float(t.logit().mean()), float(t.logit().std())] == pytest.approx([-0.8, 0.8], abs=0.02)
    assert (condition == -1).float().mean() == pytest.approx(0.1, abs=0.01)

    z = t * x.flatten() + (1 - t) * 2 * noise.flatten()
    expected = ((0.3 * z - x.flatten()) / (1 - t).clamp(min=0.05)) ** 2
    torch.testing.assert_close(flow_loss(lambda z, *_: 0.3 * z, batch, cfg, World()), expected, rtol=1e-3, atol=1e-5)
    ideal, *others = (flow_loss(ideal_network(sigma), batch, Config(), World()).mean() for sigma in (0.5, 0.4, 0.6))
    assert ideal < min(others)


def two_classes(z, t, labels):
    return ideal_network(0.5, 0.1 if labels is None else 0.3)(z, t)


@pytest.mark.parametrize(("weight", "mean"), [(0, 0.1), (1, 0.3), (2.5, 0.6)])
def test_guidance_moves_the_mean_in_proportion(weight, mean):
    net = guided(two_classes, unconditional(two_classes, takes_classes=True), weight)
    assert float(end_of(net, one(0.0), 100, condition=torch.tensor([0]))) == pytest.approx(mean, abs=1e-3)


def test_guidance_acts_only_inside_its_interval():
    t = torch.tensor([0.0, 0.1, 0.11, 0.7, 0.71])
    for interval, expected in {(0.1, 0.7): [1, 1, 3, 3, 1], (0, 0.7): [3, 3, 3, 3, 1], (): [3] * 5}.items():
        net = guided(lambda z, *_: z + 1, lambda z, *_: z, 3, interval)
        assert net(torch.zeros(5, 1, 1, 1), t).flatten().tolist() == expected


def test_guidance_moves_away_from_the_null_condition_of_training():
    images = torch.rand(2, 1, 2, 2)
    null = unconditional(lambda _z, _t, condition: condition, takes_classes=False)(None, None, images)
    assert torch.equal(null, dropped(images, torch.tensor([True, True]))) and not null.any()
    assert torch.equal(dropped(images, torch.tensor([False, True]))[0], images[0])


def test_b16_has_the_papers_size_and_takes_a_step_on_the_meta_device():
    cfg = Config(**PRESETS["b16"])
    with torch.device("meta"):
        net = build_network(Shapes(256, 3, tuple(map(str, range(1000)))), cfg)
        x = torch.empty(2, 3, 256, 256)
        batch = x, torch.empty(2, dtype=torch.long), torch.empty(2), x
    assert round(sum(parameter.numel() for parameter in net.parameters()) / 1e6) == 131
    flow_loss(net, batch, cfg, World()).mean().backward()
    assert all(parameter.grad is not None for parameter in net.parameters())
    torch.optim.AdamW(net.parameters()).step()


def plain_forward(net, z, t, labels, heads):
    """The same weights, with torch's own norm, a convolution for the patches, and complex numbers for the turns."""
    patch, width, count = net.patch, net.widen.out_features, len(net.class_positions)
    rows, columns = z.shape[2] // patch, z.shape[3] // patch

    def norm(x, module):
        return F.rms_norm(x, x.shape[-1:], module.weight, 1e-6)

    def angles(features):
        rates = 10_000 ** -(torch.arange(features // 4) / (features // 4))
        return torch.stack(
            [torch.cat([row * rates, column * rates]) for row in range(rows) for column in range(columns)]
        )

    def turned(x):  # (B, heads, T, d); only the patches have a place
        patches = torch.complex(*x[:, :, -rows * columns :].chunk(2, -1)) * torch.exp(1j * angles(x.shape[-1]))
        return torch.cat([x[:, :, : -rows * columns], torch.cat([patches.real, patches.imag], -1)], 2)

    phases = t[:, None] * 10_000 ** -(torch.arange(128) / 128)
    label = net.label.weight[labels]
    condition = F.silu(net.time_out(F.silu(net.time_in(torch.cat([phases.cos(), phases.sin()], 1)))) + label)[:, None]
    x = F.conv2d(z, net.narrow.weight.view(-1, z.shape[1], patch, patch), stride=patch).flatten(2).transpose(1, 2)
    x = net.widen(x) + torch.cat([angles(width).sin(), angles(width).cos()], 1)
    for index, block in enumerate(net.blocks):
        if index == 1:
            x = torch.cat([label[:, None] + net.class_positions, x], 1)
        a_shift, a_scale, a_gate, shift, scale, gate = block.modulation(condition).chunk(6, 2)
        qkv = block.qkv(norm(x, block.attention_norm) * (1 + a_scale) + a_shift)
        q, k, v = qkv.view(*x.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4)
        scores = turned(norm(q, block.q_norm)) @ turned(norm(k, block.k_norm)).mT / math.sqrt(width / heads)
        x = x + a_gate * block.attention_out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        h = norm(x, block.mlp_norm) * (1 + scale) + shift
        x = x + gate * block.mlp_out(F.silu(block.mlp_gate(h)) * block.mlp_in(h))
    shift, scale = net.modulation(condition).chunk(2, 2)
    patches = net.head(norm(x[:, count:], net.norm) * (1 + scale) + shift)
    return F.fold(patches.transpose(1, 2), z.shape[2:], patch, stride=patch)


def test_the_network_is_the_plain_one_and_starts_at_zero():
    torch.manual_seed(0)
    net = JiT(Shapes(4, 2, ("a", "b"), 6), patch=2, width=32, depth=3, heads=2, bottleneck=5, class_tokens=3)
    inputs = torch.randn(3, 2, 4, 6), torch.rand(3), torch.tensor([0, 1, -1])
    assert not net(*inputs).any()
    for parameter in net.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    torch.testing.assert_close(net(*inputs), plain_forward(net, *inputs, heads=2), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(net(*inputs[:2])[2], net(*inputs)[2])  # None is no class


def test_the_weak_network_rests_outside_the_guidance_interval():
    asked = []

    def weak(z, t):
        asked.append(t.tolist())
        return z

    net = guided(lambda z, t: z + 1, weak, 3, (0.25, 0.75))
    for t in (0.125, 0.5, 1.0):
        net(torch.zeros(1, 1, 2, 2), torch.tensor([t]))
    assert asked == [[0.5]]
