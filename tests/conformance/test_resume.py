"""Guarantees 2 and 4: kills, signals and failing ranks lose nothing and leave nothing running."""

import os
import time
from operator import attrgetter
from signal import SIGINT, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2

import pytest

from tests.cluster import warn_and_compare
from tests.conformance.rules import rule
from tests.jobs import assert_identical, metrics, saved_steps, starts, wait_until


def finish(smoke, unbroken, ranks, resumes_at, *flags):
    smoke.jobs.assert_none_left()
    smoke.start(*flags, ranks=ranks).succeeds()
    assert starts(smoke.run)[-1]["step"] == resumes_at
    assert_identical(smoke.run, unbroken(ranks, *flags))
    assert not list(smoke.run.rglob("*.partial"))


def kill_and_finish(smoke, unbroken, ranks, step, *flags):
    job = smoke.start(*flags, ranks=ranks, fault=f"pause:{step}")
    smoke.paused(ranks)
    os.killpg(job.pid, SIGKILL)
    finish(smoke, unbroken, ranks, step // 5 * 5, *flags)


@pytest.mark.each_script("quick", others="all")
@rule("resumes")
def test_sigkill_on_three_ranks(smoke, unbroken):
    """Three, because two addends commute: a change in the order of DDP's sum shows only with more."""
    kill_and_finish(smoke, unbroken, 3, 17)


@pytest.mark.each_script("ci", others="ci")
@rule("resumes")
def test_sigkill_on_one_rank(smoke, unbroken):
    """A script with two stages has just begun the second."""
    kill_and_finish(smoke, unbroken, 1, 13)


@pytest.mark.each_script("all")
@pytest.mark.parametrize("step", [3, 7], ids=["before a save", "first stage"])
@rule("resumes")
def test_an_early_sigkill_on_one_rank(smoke, unbroken, step):
    kill_and_finish(smoke, unbroken, 1, step)


@pytest.mark.each_script("all")
@pytest.mark.parametrize(
    "flags",
    [("--log-every", 4), ("--precision", "bf16"), ("--precision", "fp16"), ("--micro-batch", 5)],
    ids=["between log lines", "bf16", "fp16", "accumulating"],
)
@rule("resumes")
def test_sigkill_with(smoke, unbroken, flags, request):
    if "--micro-batch" in flags:
        request.getfixturevalue("micro_batches_allowed")
    kill_and_finish(smoke, unbroken, 1, 17, *flags)


@pytest.mark.each_script("all")
@rule("resumes")
def test_the_global_generators_resume_with_no_call_in_the_script(smoke):
    """So dropout does, wherever a user adds it."""
    smoke.start("--eval-every", 20, fault="draw").succeeds()
    whole = metrics(smoke.run)
    for name in ("step_00000015.pt", "step_00000020.pt", "best.pt"):
        (smoke.run / "checkpoints" / name).unlink(missing_ok=True)
    smoke.start("--eval-every", 20, fault="draw").succeeds()
    assert starts(smoke.run)[-1]["step"] == 10 and metrics(smoke.run) == whole
    assert len({line[name] for line in whole for name in ("torch", "numpy", "random")}) == 3 * 20


@pytest.mark.parametrize(("ranks", "save", "resumes_at"), [(1, 1, 0), (3, 2, 5)])
@rule("resumes")
def test_sigkill_in_the_middle_of_a_save(smoke, unbroken, ranks, save, resumes_at):
    job = smoke.start(ranks=ranks, fault=f"pause-save:{save}")
    smoke.paused(1)
    assert list(smoke.run.rglob("*.partial"))
    os.killpg(job.pid, SIGKILL)
    finish(smoke, unbroken, ranks, resumes_at)


@pytest.mark.parametrize("victim", [0, 2])
@rule("ends")
def test_sigkill_of_a_rank(smoke, unbroken, victim):
    job = smoke.start("--workers", 1, ranks=3, fault="pause:13")
    os.kill(smoke.paused(3)[victim], SIGKILL)
    smoke.go()
    assert job.wait(30) == 1
    assert f"rank {victim} was killed by SIGKILL" in job.output
    finish(smoke, unbroken, 3, resumes_at=10)


@pytest.mark.parametrize("ranks", [1, 3])
@rule("ends")
def test_sigkill_of_the_launcher(smoke, unbroken, ranks):
    job = smoke.start("--workers", 1, ranks=ranks, fault="pause:13")
    smoke.paused(ranks)
    has_loader = smoke.script.has_loader and not smoke.script.is_copy
    assert len(smoke.jobs.processes()) >= (1 + has_loader) * ranks
    os.kill(job.pid, SIGKILL)
    finish(smoke, unbroken, ranks, resumes_at=10)


@pytest.mark.ci
@rule("ends")
def test_sigkill_of_torchrun(smoke, unbroken):
    job = smoke.start("--workers", 1, ranks=2, torchrun=True, fault="pause:13")
    smoke.paused(2)
    os.kill(job.pid, SIGKILL)
    time.sleep(1)  # the ranks notice, and save on their way out
    smoke.go()
    finish(smoke, unbroken, 2, resumes_at=13)


@pytest.mark.ci
@rule("ends")
def test_sigkill_of_torchrun_while_its_ranks_start(smoke):
    job = smoke.start(ranks=2, torchrun=True)
    # Each rank has a session of its own.
    wait_until(lambda: sum(os.getsid(pid) != job.pid for pid in smoke.jobs.processes()) == 2)
    os.kill(job.pid, SIGKILL)
    smoke.jobs.assert_none_left(90)
    assert not smoke.run.exists()


@pytest.mark.parametrize("number", [SIGUSR1, SIGUSR2, SIGTERM, SIGINT], ids=attrgetter("name"))
@pytest.mark.parametrize(("ranks", "send"), [(1, os.killpg), (2, os.kill)], ids=["one rank", "the launcher"])
@rule("stops")
@pytest.mark.template_in_ci
def test_a_signal_loses_no_step(smoke, unbroken, number, ranks, send):
    stop_and_finish(smoke, unbroken, number, ranks, send)


@pytest.mark.each_script("all")
@rule("stops")
def test_a_signal_to_every_process_loses_no_step(smoke, unbroken):
    stop_and_finish(smoke, unbroken, SIGTERM, 2, os.killpg)


def stop_and_finish(smoke, unbroken, number, ranks, send):
    job = smoke.start("--workers", 2, ranks=ranks, fault="pause:7")
    smoke.paused(ranks)
    send(job.pid, number)
    time.sleep(0.5)  # for the launcher to pass it on, and for workers to die of it if they would
    smoke.go()
    assert job.wait() == 128 + number, job.output
    assert job.output.count(f"stopped by {number.name}") == 1 and "Traceback" not in job.output
    assert saved_steps(smoke.run)[-1] == metrics(smoke.run)[-1]["step"] == 7, "it did not stop in the signal's step"
    finish(smoke, unbroken, ranks, resumes_at=7)


@pytest.mark.ci
@pytest.mark.parametrize(
    "number",
    [SIGUSR1, SIGTERM, *(pytest.param(number, marks=pytest.mark.slow) for number in (SIGUSR2, SIGINT))],
    ids=attrgetter("name"),
)
@rule("stops")
def test_a_signal_to_torchrun_loses_no_step(smoke, unbroken, number):
    job = smoke.start("--workers", 1, ranks=2, torchrun=True, fault="pause:7")
    smoke.paused(2)
    os.kill(job.pid, number)
    time.sleep(2)
    smoke.go()
    assert job.wait() != 0
    finish(smoke, unbroken, 2, resumes_at=7)


@rule("stops")
def test_a_signal_to_one_rank_stops_all(smoke, unbroken):
    job = smoke.start(ranks=3, fault="pause:7")
    os.kill(smoke.paused(3)[1], SIGTERM)
    smoke.go()
    assert job.wait() == 128 + SIGTERM
    finish(smoke, unbroken, 3, resumes_at=7)


@rule("stops")
def test_a_signal_in_the_last_step_is_no_failure(smoke):
    job = smoke.start(fault="pause:20")
    os.kill(smoke.paused(1)[0], SIGUSR1)
    smoke.go()
    assert "stopped" not in job.succeeds().output
    assert saved_steps(smoke.run)[-1] == 20


@pytest.mark.parametrize("ranks", [1, 2])
@rule("stops")
def test_a_second_interrupt_exits_at_once(smoke, ranks):
    job = smoke.start("--workers", 1, ranks=ranks, fault="pause:7")
    smoke.paused(ranks)
    os.killpg(job.pid, SIGINT)
    time.sleep(1)
    assert job.poll() is None
    os.killpg(job.pid, SIGINT)
    assert job.wait(30) == 128 + SIGINT
    smoke.jobs.assert_none_left()


@pytest.mark.parametrize(
    ("ranks", "torchrun"),
    [
        (1, False),
        (3, False),
        pytest.param(2, True, marks=pytest.mark.ci),
    ],
)
@rule("ends")
def test_a_rank_that_raises_ends_the_job_with_its_error(smoke, unbroken, ranks, torchrun):
    job = smoke.start("--workers", 1, ranks=ranks, torchrun=torchrun, fault="raise:13")
    assert job.wait() == 1
    assert job.output.count("ZeroDivisionError: the injected fault") == 1, job.output
    assert torchrun or job.output.count("Traceback") == 1, job.output
    finish(smoke, unbroken, ranks, resumes_at=10)


@rule("stops")
def test_saves_by_the_clock(smoke):
    smoke.start("--save-minutes", 0, "--steps", 4, "--keep", 9, ranks=2).succeeds()
    assert saved_steps(smoke.run) == [1, 2, 3, 4]


@pytest.mark.cluster
@pytest.mark.xdist_group("slurm")
@rule("stops")
def test_a_job_that_slurm_warns_requeues_itself_and_ends_identical(cluster, submit, smoke, unbroken):
    warn_and_compare(cluster, submit, smoke, unbroken, "train.sbatch", "--nodes=2 --ntasks=3", 3, "-s USR2 --batch")
