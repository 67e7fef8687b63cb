"""Guarantees 1 and 3: any launcher, and any number of ranks, trains the same model. For srun see test_slurm.py."""

import json
import os
import signal
import sys
from itertools import groupby

import pytest
import torch
import yaml

from tests.conformance.conftest import free_port
from tests.jobs import assert_identical, load_last, loopback_only, metrics, saved_steps, snapshot, starts


def assert_same_curve(script, run, twin):
    ours, theirs = metrics(run), metrics(twin)
    assert [line["step"] for line in ours] == list(range(1, 21))
    for line, expected in zip(ours, theirs, strict=True):
        if script.kinked and line["step"] > 1:
            smooth = {name: value for name, value in expected.items() if not name.endswith("grad_norm")}
            assert {name: line[name] for name in smooth} == pytest.approx(smooth, rel=5e-3)
        else:
            assert line == pytest.approx(expected, rel=1e-5)


@pytest.mark.each_network
def test_one_process_leaves_a_run_folder(smoke, unbroken):
    output = smoke.jobs.start(sys.executable, *smoke.command()).succeeds().output
    assert "20/20" in output and "step/s" in output.replace("s/step", "step/s")
    assert yaml.safe_load((smoke.run / "config.yaml").read_text())["steps"] == 20
    (start,) = starts(smoke.run)
    assert (start["world_size"], start["torch"], start["device"]) == (1, torch.__version__, "cpu")
    for _, lines in groupby(metrics(smoke.run), lambda line: line.get("stage")):
        losses = [line["loss"] for line in lines]
        assert sum(losses[-5:]) < sum(losses[:5])
    assert saved_steps(smoke.run) == [10, 15, 20]
    assert load_last(smoke.run)["version"] == 1
    assert list(smoke.run.glob("samples/*.png"))
    assert_identical(smoke.run, unbroken(1))


@pytest.mark.parametrize("ranks", [2, 3, 5])  # 5 does not divide the batch
@pytest.mark.each_network
def test_ranks_follow_one_rank(script, unbroken, ranks):
    assert starts(unbroken(ranks))[0]["world_size"] == ranks
    assert_same_curve(script, unbroken(ranks), unbroken(1))


@pytest.mark.each_network
def test_a_later_stage_starts_alike_on_two_ranks(script, unbroken):
    flags = (*(script.later_stage.split() or pytest.skip("it has one stage")), "--steps", 1)
    assert metrics(unbroken(2, *flags))[0] == pytest.approx(metrics(unbroken(1, *flags))[0], rel=1e-5)


def test_accumulation_follows_one_batch(script, unbroken):
    assert_same_curve(script, unbroken(2, "--micro-batch", 4), unbroken(1))


@pytest.mark.each_network
def test_unequal_numbers_of_micro_batches_run_or_are_refused(smoke):
    """They must not leave a rank waiting for a collective that the other never makes."""
    job = smoke.start("--global-batch", 5, "--micro-batch", 2, "--steps", 12, "--timeout", 60, ranks=2)
    if job.wait():
        job.fails(2, "equally many micro-batches")


@pytest.mark.each_network
def test_torchrun_equals_procs_and_leaves_no_threads(smoke, unbroken):
    """A thread of gloo's that is still there when Python shuts down aborts the process, now and then."""
    output = smoke.start(ranks=2, torchrun=True, fault="census").succeeds().output
    assert_identical(smoke.run, unbroken(2))
    if sys.platform == "linux":
        assert output.count("gloo's threads in training: True, after it: False") == 2, output


def test_ranks_hold_equal_weights(smoke):
    smoke.start(ranks=3, fault="dump").succeeds()
    first, *others = (torch.load(smoke.jobs.folder / f"weights.{rank}") for rank in range(3))
    assert first
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_a_forward_that_skips_ddp_is_caught(smoke):
    smoke.start(ranks=2, fault="bypass").fails(1, "different weights", "DDP")
    assert saved_steps(smoke.run) == []


def test_resumes_on_another_number_of_ranks(script, smoke, unbroken):
    job = smoke.start(ranks=2, fault="pause:13")
    smoke.paused(2)
    os.killpg(job.pid, signal.SIGKILL)
    smoke.start(ranks=3).succeeds()
    assert [(start["step"], start["world_size"]) for start in starts(smoke.run)] == [(0, 2), (10, 3)]
    assert_same_curve(script, smoke.run, unbroken(1))


def test_fewer_validation_items_than_ranks(script, unbroken):
    flags = script.two_validation_items.split()
    assert_same_curve(script, unbroken(3, *flags), unbroken(1, *flags))


@pytest.mark.each_network
def test_evaluation_counts_each_item_once(script, jobs, unbroken):
    results = []
    for ranks in (1, 3):
        output = jobs.folder / f"on{ranks}"
        flags = ("--checkpoint", unbroken(1), "--output", output, "--procs", ranks, *script.scoring.split())
        jobs.start(script.path, "evaluate", *flags).succeeds()
        assert (output / "report.png").read_bytes().startswith(b"\x89PNG")
        results.append(json.loads((output / "eval.json").read_text())["scores"])
    assert results[0]
    # Another batch size rounds a few pixels the other way.
    torch.testing.assert_close(results[1], results[0], rtol=1e-3, atol=0)


def test_the_saved_config_repeats_the_run(script, jobs, unbroken):
    jobs.start(script.path, "--config", unbroken(1) / "config.yaml", "--run-dir", "again").succeeds()
    assert_identical(jobs.folder / "again", unbroken(1))


def test_another_seed_is_another_run(unbroken):
    assert metrics(unbroken(1, "--seed", 1))[0]["loss"] != metrics(unbroken(1))[0]["loss"]


def test_a_finished_run_does_nothing(smoke):
    smoke.start().succeeds()
    before = snapshot(smoke.run)
    assert "finished" in smoke.start(ranks=2).succeeds().output
    assert snapshot(smoke.run) == before


def test_dry_run_writes_no_run(smoke):
    assert "20 steps" in smoke.start("--dry-run").succeeds().output
    assert not smoke.run.exists()


@pytest.mark.parametrize(
    "env",
    [
        {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_NTASKS_PER_NODE": "2"},
        {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "4000"},
        {"WORLD_SIZE": "4"},
    ],
    ids=["batch shell", "srun --pty", "stray WORLD_SIZE"],
)
@pytest.mark.any_script
def test_a_task_count_without_peers_does_not_hang(smoke, env):
    smoke.start("--steps", 2, env=env).succeeds()
    assert starts(smoke.run)[0]["world_size"] == 1


@pytest.mark.any_script
def test_task_counts_that_disagree_are_refused(smoke):
    env = {"RANK": "0", "WORLD_SIZE": "8", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}
    smoke.start(env=env).fails(2, "WORLD_SIZE=8")


@pytest.mark.any_script
def test_a_peer_that_never_comes_is_reported(smoke):
    env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job = smoke.jobs.start(*loopback_only(), sys.executable, *smoke.command("--timeout", 2), env=env)
    job.fails(1, "could not meet")
