"""RECOMBINER's additions to COMBINER."""

import json
import math
from dataclasses import asdict

import numpy as np
import pytest
import torch

from models.inr.blocks import Scheme
from models.inr.decoder import draw_extended
from models.inr.network import PriorNet, geometric
from models.inr.prior import Prior
from models.inr.recombiner import Extended, RecombinerNet, architecture_of
from pipelines import inr
from tests.inr.test_commands import FIXTURES, SCRIPT, pixels

OPTIONS = pytest.mark.parametrize(("linear_map", "encodings"), [(True, 0), (False, 3), (True, 3)])
TILE = (16, 24)


def trained_looking(linear_map, encodings, layers=3):
    torch.manual_seed(0)
    net = RecombinerNet(Extended(geometric(0.5, 2, 2), 5, layers, linear_map, encodings, 4, TILE), 2, 0.5, 0.3)
    for matrix in net.render.maps:
        matrix.data.normal_(std=0.1)
    return net.requires_grad_(False), [net.arch.features(side) for side in TILE]


@OPTIONS
def test_it_is_the_papers_network_written_pixel_by_pixel(linear_map, encodings):
    net, features = trained_looking(linear_map, encodings)
    arch, additions = net.arch, net.render
    h = torch.randn(arch.weights)
    rest = arch.weights - sum(map(len, additions.maps))
    a = torch.eye(arch.weights) + torch.block_diag(*additions.maps, torch.zeros(rest, rest))
    pieces = (additions.base + additions.reach * (h @ a)).split([math.prod(shape) for shape in arch.shapes])
    w = [piece.view(shape) for piece, shape in zip(pieces, arch.shapes, strict=True)]

    row, column = 5, 17
    first = torch.cat(w[:2], 1)
    x = torch.cat([arch.plain.features(TILE[0])[:, row], arch.plain.features(TILE[1])[:, column]])
    if encodings:  # they are further inputs of layer 1
        first = torch.cat([first, w[7]], 1)
        x = torch.cat([x, additions.upsampler(w[8].view(1, 4, 2, 3), lambda x: x)[0, :, row, column]])
    x = w[3] @ (first @ x + w[2][:, 0]).sin() + w[4][:, 0]
    expected = w[5] @ x.sin() + w[6][:, 0]
    torch.testing.assert_close(additions(arch, h[None], *features)[0, :, row, column], expected)

    some = additions(arch, h[None], features[0][:, [9, row]], features[1][:, [column, 0, 3]])
    torch.testing.assert_close(some[0, :, 1, 0], expected)


def test_the_linear_map_starts_as_plain_combiner():
    arch = Extended(geometric(0.5, 2, 2), 5, 2, True, 0, 4, TILE)
    u = torch.randn(2, arch.weights)
    pictures = []
    for build, own in ((RecombinerNet, arch), (PriorNet, arch.plain)):
        torch.manual_seed(0)
        pictures.append(build(own, 2, 0.5, 0.3)(u, *(own.features(side) for side in TILE)))
    torch.testing.assert_close(*pictures)
    assert architecture_of(asdict(arch)) == arch and architecture_of(asdict(arch.plain)) == arch.plain


@OPTIONS
def test_the_decoder_in_whole_numbers_draws_the_same(linear_map, encodings):
    net, features = trained_looking(linear_map, encodings, layers=2)
    ones = np.ones(net.arch.weights, np.float32)
    shared = {name: x.numpy() for name, x in net.render.state_dict().items()}
    prior = Prior(net.arch, ones, ones, Scheme((1,) * len(ones)), TILE, False, 9, ones, 1, 1, 1, shared=shared)
    h = torch.randn(2, net.arch.weights) / 3
    expected = (255 * net.render(net.arch, h, *features)).clamp(0, 255).numpy()
    assert np.abs(np.stack(draw_extended(prior, net.arch, h.double().numpy())) - expected).max() < 0.6
    assert expected.std() > 10


def test_the_golden_file_decodes_to_the_golden_pixels():
    codec = inr.load(FIXTURES / "recombiner_v1_prior.safetensors")
    decoded = codec.decode((FIXTURES / "recombiner_v1.inr").read_bytes())
    np.testing.assert_array_equal(decoded.permute(1, 2, 0), pixels(FIXTURES / "recombiner_v1.png"))


@pytest.mark.ci
def test_a_tile_that_is_no_multiple_of_a_cell_is_refused(jobs):
    jobs.start(SCRIPT, "--config", "recombiner-smoke", "--tile", 12).fails(2, "--encodings", "multiple of 8")


@pytest.mark.quality("inr")
def test_it_beats_the_linear_model_on_cifar10_after_a_sixth_of_the_presets_training(jobs, outside_data):
    flags = ("--data-dir", outside_data("cifar10"), "--global-batch", 512, "--steps", 400, "--run-dir", "run")
    jobs.start(SCRIPT, "--config", "recombiner-cifar10-cpu", *flags).succeeds(1800)
    jobs.start(SCRIPT, "evaluate", "--checkpoint", "run", "--count", 32).succeeds(900)
    scores = json.loads((jobs.folder / "run/eval.json").read_text())["scores"]["own rate"]["psnr"]
    assert scores["COMBINER"] > scores["linear"] + 0.5
