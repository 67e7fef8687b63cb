"""common/run.py and the loading of ordinary Datasets, beside plain PyTorch."""

import random
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.optim import lr_scheduler
from torchvision import transforms

from common.checkpoint_file import read_checkpoint
from common.config import RunConfig, option
from common.errors import Failure, InputError
from common.run import Run
from common.runtime import signals
from common.runtime.workers import to_device
from common.world import World
from tests.jobs import metrics, saved_steps, starts


@pytest.fixture(autouse=True)
def _restore_signal_state(monkeypatch):
    monkeypatch.setattr(signals, "_deferred", False)


class Noisy(torch.utils.data.Dataset):
    """Six items, each with a name, and a draw from every generator that augmentation uses."""

    crop = transforms.RandomResizedCrop(4)
    image = torch.rand(1, 200, 200, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return 6

    def __getitem__(self, index):
        draws = [torch.rand(()).item(), np.random.rand(), random.random(), self.crop(self.image).sum().item()]
        return {"name": f"item {index}", "draws": torch.tensor(draws)}


class Alone(World):
    """One rank of several, with nobody to talk to."""

    def gather(self, value):
        return [value]

    def from_main(self, work):
        return work()

    def max(self, *values):
        return list(values)


@pytest.fixture
def stream(tmp_path):
    """The (name, draws) of a rank's samples, step by step."""

    def read(folder, world=None, stop_after=None, **settings):
        cfg = RunConfig(run_dir=tmp_path / folder, steps=6, global_batch=4, save_every=1, **settings)
        run, steps = Run(cfg, world or World()), []
        for step, micro_batches in run.batches(Noisy()):
            steps.append([pair for x in micro_batches for pair in zip(x["name"], x["draws"].tolist(), strict=True)])
            run.save_if_due()
            if step == stop_after:
                break
        return steps

    return read


def test_draws_in_a_dataset_differ_between_samples_epochs_seeds_and_generators(stream):
    samples = [sample for seed in (0, 1) for step in stream(f"seed {seed}", seed=seed) for sample in step]
    assert sorted(name for name, _ in samples) == sorted([f"item {index}" for index in range(6)] * 8)
    draws = [round(draw, 6) for _, draws in samples for draw in draws]
    assert len(set(draws)) == len(draws) == 48 * 4


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_ranks_workers_micro_batches_and_a_resume_change_no_draw(stream, workers):
    whole = stream("whole")
    assert stream("cut", stop_after=2, workers=2) + stream("cut", workers=workers, micro_batch=3) == whole
    shares = [stream(f"rank {rank}", Alone(rank, 3), workers=workers) for rank in range(3)]
    assert [first + second + third for first, second, third in zip(*shares, strict=True)] == whole


def test_evaluation_gives_each_item_once_with_the_same_draws_every_time():
    def read(world, batch_size, workers):
        return [
            (x["name"], x["draws"].tolist())
            for batch in world.batches(Noisy(), batch_size, workers, list)
            for x in batch
        ]

    whole = read(World(), 4, 0)
    assert [name for name, _ in whole] == [f"item {index}" for index in range(6)]
    assert [item for rank in range(4) for item in read(World(rank, 4), 1, 2)] == whole
    assert [item for rank in range(7) for item in read(World(rank, 7), 2, 0)] == whole  # one rank has none


@pytest.mark.parametrize("workers", [0, 2])
def test_strings_tuples_and_a_collate_fn(tmp_path, workers):
    def pad(words):
        letters = [torch.tensor(list(word.encode())) for word in words]
        return nn.utils.rnn.pad_sequence(letters, batch_first=True), np.array(words), random.random()

    def first_batch(dataset, collate_fn=None):
        run = Run(RunConfig(run_dir=tmp_path, global_batch=3, workers=workers), World())
        _, (batch,) = next(run.batches(dataset, collate_fn))
        return batch

    words = ["a", "bcd", "ef"]
    assert sorted(first_batch(words)) == words
    numbers, names = first_batch([(len(word), word) for word in words])
    assert numbers.tolist() == [len(name) for name in names]
    letters, names, draw = first_batch(words, pad)
    assert isinstance(names, np.ndarray) and [bytes(row).rstrip(b"\0").decode() for row in letters.tolist()] == list(
        names
    )
    assert first_batch(words, pad)[2] == draw


def test_all_that_can_move_to_the_device_does():
    Pair = namedtuple("Pair", "image name")
    one = torch.ones(2)
    moved = to_device({"pairs": [Pair(one, "a")], "packed": pack_sequence([one]), "count": 3}, torch.device("meta"))
    assert moved["pairs"][0].image.is_meta and (moved["pairs"][0].name, moved["count"]) == ("a", 3)
    assert moved["packed"].data.is_meta and moved["packed"].batch_sizes.is_cpu  # as its own `to` has it


POINTS = list(
    zip(torch.randn(7, 3, generator=torch.Generator().manual_seed(0)), torch.arange(7.0)[:, None], strict=True)
)
SCHEDULERS = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 6),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6),
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 4]),
    "of numpy": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 5)),
    "in sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)], [4]
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_resumed_run_with_micro_batches_is_plain_pytorchs(tmp_path, schedule):
    """The batch is the whole data set, so the order of the samples plays no part."""

    def build():
        torch.manual_seed(0)
        net = nn.Linear(3, 1)
        optimizer = torch.optim.Adam(net.parameters(), 0.1)
        return net, optimizer, schedule(optimizer)

    plain, optimizer, scheduler = build()
    x, y = torch.utils.data.default_collate(POINTS)
    losses = []
    for _ in range(6):
        losses.append(F.mse_loss(plain(x), y))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 7)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    for stop_after in (3, 6):
        net, optimizer, scheduler = build()
        cfg = RunConfig(run_dir=tmp_path, steps=6, global_batch=7, micro_batch=3, log_every=1, save_every=1)
        run = Run(cfg, World(), net=net, optimizer=optimizer, scheduler=scheduler)
        for step, micro_batches in run.batches(POINTS):
            for x, y in micro_batches:
                loss = F.mse_loss(net(x), y)
                run.backward(loss)
                run.log(loss=loss, rate=np.float32(scheduler.get_last_lr()[0]))
            run.step(optimizer, max_norm=7)
            scheduler.step()
            run.save_if_due()
            if step == stop_after:
                break
    torch.testing.assert_close(net.state_dict(), plain.state_dict())
    assert [line["loss"] for line in metrics(tmp_path)] == pytest.approx([loss.item() for loss in losses], rel=1e-5)


@pytest.mark.parametrize("backwards", ["one for both", "one each"])
def test_two_optimisers_share_a_loss_scale_that_grows(tmp_path, backwards):
    weights = [nn.Parameter(torch.zeros(())) for _ in range(2)]
    first, second = (torch.optim.SGD([weight], lr=1) for weight in weights)
    run = Run(
        RunConfig(run_dir=tmp_path, steps=3, global_batch=2, micro_batch=1), World(precision="fp16"), a=first, b=second
    )
    run._scaler.set_growth_interval(1)
    for _, micro_batches in run.batches([0, 1]):
        for _ in micro_batches:
            run.backward(weights[0] + weights[1] if backwards == "one for both" else weights[0])
        run.step(first)
        for _ in micro_batches if backwards == "one each" else ():
            run.backward(weights[1])
        run.step(second)
        run.save_if_due()
    assert [weight.item() for weight in weights] == [-3, -3] and run._scaler.get_scale() > 2**10


@pytest.mark.parametrize(("keep", "best_step"), [("highest", 2), ("lowest", 6)])
def test_best_is_the_highest_or_the_lowest_across_a_resume(tmp_path, keep, best_step):
    scores = {1: float("nan"), 2: np.float32(0.9), 3: 0.5, 5: torch.tensor(0.7), 6: 0.1, 7: 0.8}
    for steps in (4, 7):
        run = Run(RunConfig(run_dir=tmp_path, steps=steps), World(), net=nn.Linear(1, 1))
        for step, _ in run.batches([0]):
            if step in scores:
                run.log(score=scores[step])
            run.save_if_due(**{keep: "score"})
    best = read_checkpoint(tmp_path / "checkpoints/best.pt")
    assert (best["step"], best["best"]) == (best_step, pytest.approx(scores[best_step]))


def two_stages(cfg, poisoned=range(0)):
    """Stage 1 moves one weight for 3 steps, and stage 2 another. Returns the weights, and who took each step."""
    nets = [nn.Linear(1, 1, bias=False) for _ in range(2)]
    for net in nets:
        nn.init.zeros_(net.weight)
    first, second = (torch.optim.SGD(net.parameters(), lr=1) for net in nets)
    run = Run(cfg, World(), a=nets[0], b=nets[1], first=first, second=second)
    taken = []
    for stage, (net, optimizer, until) in enumerate([(nets[0], first, 3), (nets[1], second, None)], start=1):
        for step in run.steps(until):
            run.backward(net.weight.sum() * (torch.nan if step in poisoned else 1))
            run.step(optimizer)
            run.log(stage=stage)
            taken.append((step, stage))
            run.save_if_due()
    return [net.weight.item() for net in nets], taken


@pytest.mark.parametrize("stop", [2, 3, 4])
def test_stages_resume_wherever_they_stopped(tmp_path, stop):
    _, before = two_stages(RunConfig(run_dir=tmp_path, steps=stop, log_every=1))
    weights, after = two_stages(RunConfig(run_dir=tmp_path, steps=5, log_every=1))
    assert weights == [-3, -2] and before + after == [(1, 1), (2, 1), (3, 1), (4, 2), (5, 2)]
    assert [(line["step"], line["stage"]) for line in metrics(tmp_path)] == before + after
    assert [start["step"] for start in starts(tmp_path)] == [0, stop]


def test_a_divergence_is_counted_across_stages_and_forgotten_once_it_ends(tmp_path):
    with pytest.raises(Failure, match="from step 2 to 21"):
        two_stages(RunConfig(run_dir=tmp_path / "bad", steps=30, log_every=1), poisoned=range(2, 31))
    two_stages(RunConfig(run_dir=tmp_path / "good", steps=6, save_every=1, keep=9), poisoned=[3])
    assert saved_steps(tmp_path / "good") == [1, 2, 4, 5, 6]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_each_sample_gets_the_gradient_of_its_own_loss(tmp_path, precision):
    run = Run(RunConfig(run_dir=tmp_path, steps=1, global_batch=5, micro_batch=2), World(precision=precision))
    values, found = torch.arange(5.0), []
    for _ in run.steps():
        for (x,) in run.micro_batches(values):
            x = x.clone().requires_grad_()
            run.backward(x.square().mean())
            run.log(loss=x.square().mean())
            found += run.sample_gradients(x).tolist()
        assert run.logged("loss").item() == pytest.approx(6)
    assert found == pytest.approx((2 * values).tolist())


def test_a_loss_goes_only_to_the_network_that_is_named(tmp_path):
    one, other = nn.Linear(1, 1), nn.Linear(1, 1)
    run = Run(RunConfig(run_dir=tmp_path, steps=1, global_batch=4), World())
    for _, micro_batches in run.batches_from(lambda draw: (draw.items[:, None].float(),), 4):
        for (x,) in micro_batches:
            run.backward(other(one(x)).mean(), only=one)
    assert other.weight.grad is None
    assert one.weight.grad.item() == pytest.approx(1.5 * other.weight.item())  # the items 0 to 3 have the mean 1.5


def test_mistakes_in_a_script_are_named(tmp_path):
    cfg = RunConfig(run_dir=tmp_path, steps=1)
    with pytest.raises(ValueError, match=r"cfg\.resolved"):
        Run(RunConfig(epochs=2), World())
    with pytest.raises(InputError, match="empty"):
        next(Run(cfg, World()).batches([]))
    with pytest.raises(InputError, match="equally many micro-batches"):
        next(Run(RunConfig(global_batch=5, micro_batch=1), World(0, 2), net=nn.BatchNorm1d(1)).batches([0]))
    run = Run(cfg, World())
    for _ in run.batches([0]):
        with pytest.raises(ValueError, match="not in the checkpoint"):
            run.step(torch.optim.SGD([torch.zeros(1)]))
        with pytest.raises(ValueError, match="a row for each of this rank's 128 samples"):
            run.micro_batches(torch.zeros(128), torch.zeros(256))
        run.log(accuracy=1)
        with pytest.raises(ValueError, match=r"'acc'.*accuracy"):
            run.save_if_due(highest="acc")
        with pytest.raises(ValueError, match="before"):
            run.log(late=1)


def test_a_training_set_of_another_size_is_refused(tmp_path):
    run = Run(RunConfig(run_dir=tmp_path, steps=1), World())
    for _ in run.batches([0, 1]):
        run.save_if_due()
    with pytest.raises(InputError, match="the number of training samples was 2, is now 3"):
        next(Run(RunConfig(run_dir=tmp_path, steps=2), World()).batches([0, 1, 2]))


def test_a_new_default_keeps_the_settings_help_and_limits():
    @dataclass(frozen=True, kw_only=True)
    class Config(RunConfig):
        steps: int = 7
        keep: int = option(1, "its own", least=1)

    steps, before = (config.__dataclass_fields__["steps"] for config in (Config, RunConfig))
    assert (Config().steps, Config().keep, RunConfig().steps) == (7, 1, 100_000)
    assert steps.metadata == before.metadata and steps.metadata["free"]
    with pytest.raises(InputError, match="at least 1"):
        Config(steps=0)
