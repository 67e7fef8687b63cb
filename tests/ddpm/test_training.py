"""The parts of train_ddpm.py's loop, in this process."""

import copy

import pytest
import torch
from timm.scheduler import CosineLRScheduler

import train_ddpm
from common.cli import parse
from common.errors import InputError
from common.loader import Steps
from common.world import World
from data.image_sets.dataset import DataSpec
from models.ddpm.diffusion import Diffusion, Process
from models.ema import update_ema
from pipelines.ddpm.commands import OLD_FLAGS
from pipelines.ddpm.training import set_up
from tests.ddpm.helpers import random_model
from tests.samples import write_photos
from train_ddpm import PARTS, PRESETS, Config, learning_rate, training_batch, validate


def config(*argv):
    return parse([train_ddpm.train], PRESETS, OLD_FLAGS, [str(word) for word in argv])[1]


@pytest.mark.parametrize(
    ("preset", "parameters"), [("cifar10", 35_746_307), ("celeba", 35_746_307), ("lsun", 113_673_219)]
)
def test_the_papers_presets(tmp_path, preset, parameters):
    cfg = config("--config", preset, "--data-dir", write_photos(tmp_path, 2))
    with torch.device("meta"):
        cfg, setup = set_up(cfg, World(device=torch.device("meta")), PARTS)
        net = setup.net
        x = torch.zeros(1, *setup.arch.image_shape)
        assert net(x, torch.zeros(1, dtype=torch.long)).shape == x.shape
    assert sum(parameter.numel() for parameter in net.parameters()) == parameters
    assert cfg.attention_at == (16,) and cfg.flip


def test_the_cosine_rate_is_what_the_original_meant():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=3e-4)
    timm = CosineLRScheduler(optimizer, 80, warmup_t=20, warmup_lr_init=3e-5, warmup_prefix=True, t_in_epochs=False)
    for done in range(100):
        timm.step_update(done)
        assert learning_rate(Config(lr=3e-4, steps=100, warmup_steps=20), done + 1) == pytest.approx(
            optimizer.param_groups[0]["lr"]
        )


def test_the_papers_rate_and_a_short_runs():
    assert [learning_rate(config("--config", "cifar10"), step) for step in (1, 2501, 5001, 800_000)] == [
        0,
        1e-4,
        2e-4,
        2e-4,
    ]
    assert learning_rate(Config(steps=10), 6) == learning_rate(Config(steps=1), 1) == Config.lr


def test_the_average_follows_its_formula():
    net = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    ema, expected = copy.deepcopy(net), net.weight.item()
    for step in range(1, 120):
        net.weight.fill_(step)
        update_ema(ema, net, step, 0.9)
        expected += (1 - min(0.9, (1 + step) / (10 + step))) * (step - expected)
    assert ema.weight.item() == pytest.approx(expected, rel=1e-5)


def test_what_is_random_in_a_batch(tmp_path):
    images = DataSpec(builtin_data="shapes").load(16).train
    cfg, draws = Config(global_batch=2000, flip=True), []
    batch = Steps(
        lambda draw: draws.append(draw) or training_batch(draw, images, cfg, 3), len(images), 2000, 0, range(2000)
    )
    x0, t, noise, labels = batch[1]
    plain = images[draws[0].items] / 127.5 - 1
    same, mirrored = ((x0 == candidate).flatten(1).all(1) for candidate in (plain, plain.flip(-1)))
    assert (same | mirrored).all() and (mirrored & ~same).sum() / (mirrored ^ same).sum() == pytest.approx(
        0.5, abs=0.04
    )
    assert t.bincount().tolist() == [2] * 1000
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 1), abs=0.01)
    assert (labels == 3).float().mean().item() == pytest.approx(0.1, abs=0.02)
    assert torch.equal(labels[labels != 3], images.labels(draws[0].items)[labels != 3])


def test_validation_is_fixed_and_a_silent_network_scores_one():
    images, model = DataSpec(builtin_data="shapes").load(8).train, random_model(dropout=0.5)
    net, diffusion = model.network(torch.device("cpu")), Diffusion(Process())
    first, second = (validate(net, diffusion, images, 0, Config(global_batch=batch), World()) for batch in (7, 50))
    assert first == pytest.approx(second, rel=1e-6)
    net.head[2].weight.zero_()
    net.head[2].bias.zero_()
    assert validate(net, diffusion, images, 0, Config(), World())["val_loss"] == pytest.approx(1, abs=0.03)


def test_digits_are_not_flipped():
    cfg = set_up(config("--config", "demo"), World(), PARTS)[0]
    assert (cfg.flip, cfg.channels) == (False, 1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--image-size 28 --widths 8,8,8,8", "multiple of 8: use 32"),
        ("--groups 3", "multiples of --groups"),
        ("--channels 2", "1 or 3"),
        ("--timesteps 10", "above 20"),
        ("--builtin-data none", "--data-dir"),
        ("--crop ddim", "178 x 218"),
        ("--conditional --data-dir {photos}", "needs labels"),
    ],
)
def test_impossible_settings_say_what_would_work(tmp_path, flags, words):
    with pytest.raises(InputError, match=words):
        set_up(config("--config", "smoke", *flags.format(photos=write_photos(tmp_path, 3)).split()), World(), PARTS)
