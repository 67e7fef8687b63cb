"""Losses and loops beyond a classifier's, on real ranks, beside plain PyTorch on the whole batch."""

import copy
import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from common import InputError, Run, RunConfig, World
from common.runtime import signals
from tests.common import loops
from tests.common.loops import SAMPLES, STEPS, Parts
from tests.jobs import NCCL_RULES, metrics, saved_steps

SPLITS = {
    "one rank": "--procs 1",
    "micro-batches": "--procs 1 --micro-batch 2",
    "three ranks": "--procs 3",
    "three ranks and micro-batches": "--procs 3 --micro-batch 1",  # they make 2, 2 and 3
    "sharded": "--procs 3 --shard",
    "sharded, recomputed micro-batches": "--procs 3 --shard --recompute --micro-batch 2",
}
WHOLE = [name for name, flags in SPLITS.items() if "--micro-batch" not in flags]
CUT = [name for name in SPLITS if name not in WHOLE]
SHARDED = [name for name, flags in SPLITS.items() if "--shard" in flags]
QUICK = ("three ranks", "three ranks and micro-batches")
each_split = pytest.mark.parametrize(
    "split", [name if name in QUICK else pytest.param(name, marks=pytest.mark.ci) for name in SPLITS]
)


@pytest.fixture(autouse=True)
def _restore_signal_state(monkeypatch):
    monkeypatch.setattr(signals, "_deferred", False)


@pytest.fixture
def folder(made_once):
    def make(split):
        flags = [*SPLITS[split].split(), "--timeout", 60]
        return made_once(("loops", split), lambda jobs: jobs.start(loops.__file__, *flags, env=NCCL_RULES).succeeds())

    return make


@pytest.fixture
def seen(folder):
    return lambda split, loop, rank=0: torch.load(folder(split) / f"seen.{rank}")[loop]


def token_loss(parts):
    inputs, targets = parts.tokens
    return F.cross_entropy(parts.net(inputs).flatten(0, 1), targets.flatten())


def contrastive_loss(parts):
    queries, keys = (F.normalize(parts.net(view)) for view in parts.views)
    return F.cross_entropy(queries @ keys.T / 0.1, torch.arange(SAMPLES))


def disc_loss(parts):
    real, noise = parts.images
    return F.softplus(-parts.disc(real)).mean() + F.softplus(parts.disc(parts.gen(noise))).mean()


def gen_loss(parts):
    return F.softplus(-parts.disc(parts.gen(parts.images[1]))).mean()


def squared_error(parts):
    return F.mse_loss(parts.net(parts.points[0]), parts.points[1])


def by_plain_pytorch(*losses):
    """The gradients and the losses of each optimiser step."""
    parts, values = Parts(), []
    optimizers = {disc_loss: parts.disc_optimizer, gen_loss: parts.gen_optimizer}
    for loss in losses * STEPS:
        optimizer = optimizers.get(loss, parts.optimizer)
        optimizer.zero_grad()
        values.append(loss(parts))
        values[-1].backward()
        optimizer.step()
    return parts.gradients, [value.item() for value in values]


def assert_gradients(found, *losses):
    assert not isinstance(found, str), found
    for ours, expected in zip(found, by_plain_pytorch(*losses)[0], strict=True):
        assert (ours - expected).norm() <= 1e-5 * expected.norm()


@each_split
def test_a_mean_over_tokens_and_its_log(seen, folder, split):
    assert_gradients(seen(split, "tokens"), token_loss)
    lines = metrics(folder(split) / "tokens")
    assert [line["loss"] for line in lines] == pytest.approx(by_plain_pytorch(token_loss)[1], rel=1e-5)
    assert [line["tokens"] for line in lines] == [17] * STEPS


@each_split
@pytest.mark.parametrize("loop", ["contrastive", "same loss on all ranks"])
def test_a_contrastive_loss_is_right_or_refused(seen, split, loop):
    if split in WHOLE:
        assert_gradients(seen(split, loop), contrastive_loss)
    else:
        assert "world.all_gather" in seen(split, loop) and "Leave out --micro-batch" in seen(split, loop)


@each_split
def test_gans(seen, split):
    assert_gradients(seen(split, "gan"), disc_loss, gen_loss)
    assert_gradients(seen(split, "careless gan"), disc_loss, gen_loss)
    assert_gradients(seen(split, "generator first"), gen_loss, disc_loss)
    if split in SHARDED:
        assert "only=" in seen(split, "frozen gan")
    else:
        assert_gradients(seen(split, "frozen gan"), disc_loss, gen_loss)


@each_split
def test_loops_that_need_the_batch_in_one_piece(seen, folder, split):
    assert_gradients(seen(split, "ddp options"), squared_error)
    for loop, words in {"listed": "no list", "step inside": "run.step inside", "left early": "early"}.items():
        if split in WHOLE:
            assert_gradients(seen(split, loop), squared_error)
        else:
            assert words in seen(split, loop) and not saved_steps(folder(split) / loop)
    if split in WHOLE:
        losses = [line["loss"] for line in metrics(folder(split) / "listed")]
        assert losses == pytest.approx(by_plain_pytorch(squared_error)[1], rel=1e-5)


@pytest.mark.ci
def test_mistakes_that_would_give_a_wrong_gradient_or_a_hang(seen):
    assert "world.all_gather" in seen("three ranks", "pickled gather")
    assert "only backward" in seen("three ranks", "mixed losses")
    assert "run.gather_weights()" in seen("sharded", "bare forward")


@pytest.mark.ci
@pytest.mark.parametrize("split", ["three ranks", *SHARDED])
def test_each_rank_gets_its_own_state_back_and_averages_are_one_ranks(seen, folder, split):
    unbroken = [seen(split, "own state", rank) for rank in range(3)]
    assert len({state[0].item() for state in unbroken}) == 3
    for rank in range(3):
        torch.testing.assert_close(seen(split, "own state, resumed", rank), unbroken[rank], rtol=0, atol=0)
    torch.testing.assert_close(unbroken[2][2:], seen("one rank", "own state")[2:])
    validated = [metrics(folder(name) / "own state")[1]["val_sum"] for name in (split, "one rank")]
    assert validated[0] == pytest.approx(validated[1], rel=1e-5)


def test_state_that_differs_by_rank_is_refused_on_another_number(folder, tmp_path):
    shutil.copytree(folder("three ranks") / "own state", tmp_path / "run")
    stored = torch.load(tmp_path / "run/checkpoints/step_00000003.pt", weights_only=True)
    assert stored["by_rank"].keys() == {"queue", "bank"}
    with pytest.raises(InputError, match=r"only with 3 ranks.*world\.gather"):
        loops.with_own_state(loops.Config(run_dir=tmp_path / "run"), World(), Parts())

    for name, (first, *_) in stored["by_rank"].items():
        stored["by_rank"][name] = [{key: first[key] * (1 + 1e-7 * rank) for key in first} for rank in range(3)]
    torch.save(stored, tmp_path / "run/checkpoints/step_00000003.pt")
    loops.with_own_state(loops.Config(run_dir=tmp_path / "run"), World(), Parts())  # rounding is no obstacle


def train_beside(tmp_path, change, steps=4, **settings):
    """`change(step, net, spare, scheduler)` ends each step. `Run` knows only the network and its optimiser."""
    net = nn.Sequential(nn.Linear(1, 1))
    spare = nn.ModuleDict({"copy": copy.deepcopy(net), "norm": nn.BatchNorm1d(1)})
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    run = Run(RunConfig(run_dir=tmp_path, steps=steps, **settings), World(), net=net, optimizer=optimizer)
    for step in run.steps():
        run.backward(net(torch.ones(1)).sum())
        run.step(optimizer)
        change(step, net, spare, scheduler)
        run.save_if_due()


def average_from(first_step):
    def change(step, net, spare, _scheduler):
        if step >= first_step:
            spare["copy"][0].bias.data.lerp_(net[0].bias.data, 0.1)

    return change


@pytest.mark.parametrize(
    ("change", "kind"),
    [(average_from(1), "ModuleDict"), (average_from(3), "ModuleDict"), (lambda *given: given[-1].step(), "LambdaLR")],
)
def test_what_changes_and_is_left_out_stops_the_run_before_it_saves(tmp_path, change, kind):
    with pytest.raises(InputError, match=f"changes a {kind} that is not in the checkpoint.*pass it to Run"):
        train_beside(tmp_path, change)
    assert saved_steps(tmp_path) == []


def test_a_run_that_has_checkpoints_only_gets_a_warning(tmp_path, capsys):
    train_beside(tmp_path, average_from(3), steps=2)
    train_beside(tmp_path, average_from(3), steps=5)
    assert "not in the checkpoint" in capsys.readouterr().err and saved_steps(tmp_path) == [2, 5]


def test_a_validations_own_copy_and_an_idle_batch_norm_may_change(tmp_path, capsys):
    def change(step, net, spare, _scheduler):
        spare["norm"](torch.randn(4, 1))
        if step % 2 == 0:
            spare["copy"].load_state_dict(net.state_dict())

    train_beside(tmp_path, change, steps=6, eval_every=2, save_every=1)
    assert "warning" not in capsys.readouterr().err


def test_only_a_dataset_that_can_be_indexed_is_taken(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __len__(self):
            return 5

        def __iter__(self):
            return iter(range(5))

    run = Run(RunConfig(run_dir=tmp_path), World())
    for dataset in (Stream(), iter([1])):
        with pytest.raises(InputError, match=r"__getitem__.*TarShards"):
            run.batches(dataset)
    with pytest.raises(InputError, match="not a DataLoader"):
        next(World().batches(torch.utils.data.DataLoader([1]), 1))


def test_sums_ratios_and_text_span_a_lines_steps_and_a_resume(tmp_path):
    text = "=1+1 <b>\n\x1b[2J é"
    for stop_after in (2, 4):
        run = Run(RunConfig(run_dir=tmp_path, steps=4, log_every=4, save_every=1), World())
        for step in run.steps():
            run.log_sum(tokens=2**40 + step, halves=torch.tensor(256.5))
            run.log_ratio(accuracy=(torch.tensor(step), step**2), of_nothing=(0, 0))
            run.log(sample=text)
            run.save_if_due(highest="accuracy")
            if step == stop_after:
                break
    expected = {"step": 4, "tokens": 2**42 + 10, "halves": 1026, "accuracy": 10 / 30, "of_nothing": None}
    assert metrics(tmp_path) == [expected | {"sample": text}]
    line = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert line["tokens_per_second"] / line["halves_per_second"] == pytest.approx(2**40 / 256.5, rel=1e-2)
    assert torch.load(tmp_path / "checkpoints/best.pt")["step"] == 1


BREAKS_NCCLS_RULES = {
    "dist.all_reduce(torch.zeros((2, 3) if world.rank else 6))": "collectives differ",
    "dist.all_reduce(torch.zeros(1, dtype=torch.int32 if world.rank else torch.float32))": "collectives differ",
    "dist.all_reduce(torch.zeros(2, 3).T)": "not contiguous",
    "world.sum(torch.nn.Linear(1, 1).weight)": "a device tensor on gloo",
}


@pytest.mark.ci
@pytest.mark.parametrize("line", BREAKS_NCCLS_RULES)
def test_the_check_of_nccls_rules_can_fail(jobs, line):
    imports = "import torch, torch.distributed as dist\nfrom common import RunConfig, run_command\n"
    (jobs.folder / "a.py").write_text(f"{imports}def train(cfg: RunConfig, world):\n    {line}\nrun_command([train])")
    job = jobs.start("a.py", "--procs", 2, "--timeout", 20, env=NCCL_RULES)
    assert job.wait() == 1 and BREAKS_NCCLS_RULES[line] in job.output, job.output
