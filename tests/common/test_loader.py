import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.config import RunConfig
from common.loader import Steps, batches
from common.seeding import key, rand, seed_torch
from common.world import World, micro_batches


def load(draw):
    return draw.items, rand(draw.rngs)


def stream(count, batch, steps, world=None, done=0, workers=0, seed=0):
    cfg = RunConfig(global_batch=batch, steps=steps, workers=workers, seed=seed)
    return [batch for _, batch in batches(load, count, cfg, world or World(), done)]


@given(count=st.integers(1, 40), batch=st.integers(1, 17))
def test_each_epoch_holds_each_item_once(count, batch):
    items = torch.cat([items for items, _ in stream(count, batch, steps=-(-3 * count // batch))])
    assert items[: 3 * count].view(3, count).sort().values.tolist() == [list(range(count))] * 3


@given(count=st.integers(1, 40), batch=st.integers(5, 17), ranks=st.integers(1, 5), done=st.integers(0, 8))
def test_ranks_that_resume_see_exactly_what_was_left(count, batch, ranks, done):
    shares = [stream(count, batch, 9, World(rank, ranks), done) for rank in range(ranks)]
    joined = [tuple(map(torch.cat, zip(*parts, strict=True))) for parts in zip(*shares, strict=True)]
    torch.testing.assert_close(joined, stream(count, batch, 9)[done:], rtol=0, atol=0)


def test_epochs_seeds_and_samples_differ():
    (first, draws), (second, later_draws) = stream(50, 50, 2)
    assert not torch.equal(first, second) and not torch.equal(first, stream(50, 50, 1, seed=1)[0][0])
    assert len({*draws.tolist(), *later_draws.tolist()}) == 100


def global_draws():
    return torch.tensor([torch.rand(()).item(), np.random.rand(), random.random()])


def test_the_global_generators_follow_the_step_and_the_rank_in_loading_and_in_the_loop():
    def draws(rank=0, done=0, workers=0):
        cfg = RunConfig(global_batch=6, steps=8, workers=workers)
        loaded = batches(lambda draw: (draw.items, global_draws()), 20, cfg, World(rank, 2), done)
        return [(items, torch.cat([in_loading, global_draws()])) for _, (items, in_loading) in loaded]

    torch.testing.assert_close(draws(workers=2), draws(), rtol=0, atol=0)
    torch.testing.assert_close(draws(done=3, workers=2), draws()[3:], rtol=0, atol=0)
    every_draw = torch.cat([values for rank in (0, 1) for _, values in draws(rank, workers=2)])
    assert len(every_draw.unique()) == 2 * 8 * 6


def test_a_late_step_needs_no_replay():
    calls = []
    Steps(calls.append, count=100, batch=8, seed=0, slots=range(8))[10**12]
    assert len(calls) == 1


def test_keys():
    assert key(0, "order", 1) == key(np.int64(0), "order", 1)
    assert len({key(1, 2), key(2, 1), key(1, 2, 0), key(12), key("1", 2)}) == 5
    draws = [(seed_torch(*counters), torch.rand(()).item())[1] for counters in [(0, 1), (0, 1), (1, 0)]]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize(("size", "expected"), [(None, [(5, True)]), (2, [(2, False), (2, False), (1, True)])])
def test_only_the_last_micro_batch_is_synchronised(size, expected):
    class Wrapper:
        require_backward_grad_sync = True
        no_sync = torch.nn.parallel.DistributedDataParallel.no_sync

    model = Wrapper()
    seen = [(len(part), model.require_backward_grad_sync) for (part,) in micro_batches(model, (torch.ones(5),), size)]
    assert seen == expected
