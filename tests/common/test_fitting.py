"""Choosing a micro-batch, the estimates of --dry-run, running out of memory, --recompute, and the speed in the log."""

import copy
import json
import re

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from common import Run, RunConfig, World
from common.runtime import flops, memory, signals
from common.runtime.recompute import recompute_blocks
from common.runtime.rehearsal import MALLOC_GAPS
from examples import train_gpt
from tests.jobs import ROOT, assert_identical, metrics, starts

# A sample's activations take 3 x 4 MiB, and the batch's 1.5 GiB.
SCRIPT = """
import sys, torch
from torch import nn
from common import Run, RunConfig, run_command

def train(cfg: RunConfig, world):
    net = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), {layer}, nn.Linear(64, 1))
    optimizer = torch.optim.Adam(net.parameters())
    run = Run(cfg, world, net=net, optimizer=optimizer)
    model = run.data_parallel(net)
    world.print("set up")
    for step, micro_batches in run.batches(torch.randn(128, 2**14, 1)):
        for x in micro_batches:
            y = model(x)
            loss = {loss}
            run.backward(loss)
            run.log(loss=loss)
        run.step(optimizer)
        run.save_if_due()

run_command([train])
"""
SQUARES = "(y - x).square().mean()"


@pytest.fixture(autouse=True)
def _restore_signal_state(monkeypatch):
    monkeypatch.setattr(signals, "_deferred", False)


@pytest.fixture
def train(jobs):
    def start(*flags, layer="nn.Identity()", loss=SQUARES, steps=2):
        (jobs.folder / "wide.py").write_text(SCRIPT.format(layer=layer, loss=loss))
        return jobs.start("wide.py", "--steps", steps, "--log-every", 1, "--run-dir", "run", *flags)

    return start


@pytest.mark.ci
def test_a_batch_that_does_not_fit_is_split_and_the_run_keeps_that_choice(train, jobs):
    output = train("--max-memory", 1.5, "--procs", 2, layer="nn.Dropout(0.1)", steps=1).succeeds().output
    chosen = int(re.findall(r"with --micro-batch (\d+)", output)[0])
    assert chosen < 64 and output.count("set up") == 1 and "time: about" in output
    again = train("--max-memory", 1.5, "--procs", 2, layer="nn.Dropout(0.1)").succeeds().output
    assert "memory:" not in again and [start["micro_batch"] for start in starts(jobs.folder / "run")] == [chosen] * 2

    train("--micro-batch", chosen, "--procs", 2, "--run-dir", "given", layer="nn.Dropout(0.1)").succeeds()
    assert_identical(jobs.folder / "run", jobs.folder / "given")  # so the rehearsal left nothing behind


@pytest.mark.ci
@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ({"layer": "nn.BatchNorm1d(2**14)"}, ["batch norm", "Try --micro-batch"]),
        ({"loss": "(y - y.mean(0)).square().mean()"}, ["depends on how the batch is split", "Try --micro-batch"]),
        ({"loss": "world.all_gather(y).square().mean()"}, ["all_gather", "smaller --global-batch"]),
    ],
    ids=["batch norm", "coupled loss", "all_gather"],
)
def test_a_split_that_would_change_the_results_is_left_to_the_user(train, jobs, edit, words):
    train("--max-memory", 1.2, **edit).fails(2, "GiB", *words)
    assert not (jobs.folder / "run").exists()


@pytest.mark.ci
def test_a_loop_that_fails_on_a_few_samples_runs_all_the_same(train, jobs):
    loss = "(y - x).view(cfg.global_batch, -1).square().mean()"
    train("--max-memory", 3, "--global-batch", 9, loss=loss).succeeds()
    assert len(metrics(jobs.folder / "run")) == 2
    assert "there is no estimate" in train("--dry-run", "--global-batch", 9, loss=loss).succeeds().output


@pytest.mark.ci
def test_a_dry_runs_estimate_grows_by_the_activations_and_writes_nothing(train, jobs):
    outputs = [train("--dry-run", "--max-memory", 99, "--global-batch", size).succeeds().output for size in (24, 1048)]
    small, large = (float(re.findall(r"memory: about ([\d.]+) GiB", output)[0]) for output in outputs)
    assert large - small == pytest.approx(12 * MALLOC_GAPS, rel=0.05)  # tanh's output, its gradient, and its input's
    assert not (jobs.folder / "run").exists()


@pytest.mark.ci
def test_weights_that_do_not_fit_name_shard(jobs):
    flags = ("--builtin-data", "--layers", 4, "--max-memory", 0.8)
    jobs.start(ROOT / "examples/train_gpt.py", *flags).fails(2, "weights and their optimiser", "--shard")
    assert "warning: the weights" in jobs.start(ROOT / "examples/train_gpt.py", *flags, "--dry-run").succeeds().output


@pytest.mark.ci
@pytest.mark.parametrize("ranks", [1, 2])
def test_running_out_of_memory_gets_one_message(train, ranks):
    job = train("--micro-batch", 8, "--procs", ranks, loss="torch.empty(2**50).sum()")
    job.fails(1, "out of memory", "--micro-batch 4", "--recompute")


def test_a_gpus_message_is_shortened():
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.50 GiB. GPU 0 has a total capacity of")
    assert memory.is_out_of_memory(error) and not memory.is_out_of_memory(RuntimeError("shapes differ"))
    assert "2.50 GiB more. Try --micro-batch 16," in str(memory.out_of_memory(error, RunConfig(), ranks=4))


@pytest.mark.parametrize(
    ("line", "files"), [("0::/job/step", "memory.max anon"), ("4:memory:/job/step", "memory.limit_in_bytes total_rss")]
)
def test_a_jobs_own_limit_counts(tmp_path, monkeypatch, line, files):
    limit, used = files.split()
    job = tmp_path / line.split(":")[1] / "job"
    (job / "step").mkdir(parents=True)
    for folder, most in ((job, "5000"), (job / "step", "max")):
        (folder / limit).write_text(most)
        (folder / "memory.stat").write_text(f"{used} 1200\nfile 3000\n")
    (tmp_path / "own").write_text(f"1:cpu:/other\n{line}\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "used_bytes", lambda device: 1000)
    assert memory.budget_bytes(RunConfig(), World()) == 1000 + 5000 - 1200


def test_recomputing_changes_nothing_but_the_memory():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 8)) for _ in range(6)]
    plain = nn.Sequential(*blocks)
    recomputed = copy.deepcopy(plain)
    assert recompute_blocks(recomputed) == 6
    peaks = []
    for net in (plain, recomputed):
        torch.manual_seed(1)
        allocations = memory.Allocations(torch.device("cpu"))
        with allocations.watching():
            net(torch.randn(1000, 8)).square().sum().backward()
        peaks.append(max(allocations.curve))
    gradients = [[parameter.grad for parameter in net.parameters()] for net in (plain, recomputed)]
    torch.testing.assert_close(
        (recomputed.state_dict(), gradients[1]), (plain.state_dict(), gradients[0]), rtol=0, atol=0
    )
    assert peaks[1] < peaks[0] / 2


def test_the_gpts_operations_are_six_a_weight_and_token_plus_attention():
    cfg = train_gpt.Config(vocab_size=50, context=16, width=24, layers=3, heads=2)
    count = flops.FlopCount()
    with count.counting():
        train_gpt.GPT(cfg)(torch.zeros(5, 16, dtype=torch.long)).sum().backward()
    matrices = 3 * 12 * 24**2 + 50 * 24
    attention = 3 * 14 * 16 * 24  # forward 4 L d, and backward 10
    assert count.total == 5 * 16 * (6 * matrices + attention)


def test_the_log_has_the_time_and_the_speed_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr("common.logger.peak_tflops", lambda device, precision: 2.0)
    net = nn.Conv2d(3, 8, 3)
    with FlopCounterMode(display=False) as oracle:
        net(torch.ones(4, 3, 9, 9)).sum().backward()
    for steps in (2, 4):
        run = Run(RunConfig(run_dir=tmp_path, steps=steps, global_batch=4, micro_batch=2, log_every=1), World())
        for _, micro_batches in run.batches(torch.ones(4, 3, 9, 9)):
            for x in micro_batches:
                run.backward(net(x).sum())
            run.log_sum(steps=1)
            run.save_if_due()
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["wall_seconds"] for line in lines] == sorted(line["wall_seconds"] for line in lines)
    for line in lines:
        assert 1e12 * line["tflops"] / line["steps_per_second"] == pytest.approx(oracle.get_total_flops(), rel=2e-3)
        assert line["share_of_peak"] == pytest.approx(line["tflops"] / 2, rel=2e-3)


@pytest.mark.parametrize(
    ("card", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_known_cards(monkeypatch, card, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: card)
    assert flops.peak_tflops(torch.device("cuda"), "bf16") == peak
