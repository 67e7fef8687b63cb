"""Guarantee 1, and the run folder: any launcher trains the same model. For srun see test_resume.py."""

import shlex
import shutil
import sys
from itertools import groupby

import pytest
import torch
import yaml

from tests.conformance.rules import rule
from tests.jobs import assert_identical, load_last, loopback_only, metrics, saved_steps, snapshot, starts


@pytest.mark.each_script("all")
@rule("repeats")
@pytest.mark.template_in_ci
def test_a_new_python_process_repeats_the_run(smoke, unbroken):
    """The other tests fork their jobs, to save the imports."""
    twin = unbroken(1)
    output = smoke.jobs.start(sys.executable, *smoke.command()).succeeds().output
    assert "20/20" in output and "step/s" in output.replace("s/step", "step/s")
    assert_identical(smoke.run, twin)


@pytest.mark.each_script("quick")
@rule("folder")
def test_a_run_leaves_its_folder(unbroken):
    run = unbroken(1)
    assert yaml.safe_load((run / "config.yaml").read_text())["steps"] == 20
    (start,) = starts(run)
    assert (start["world_size"], start["torch"], start["device"]) == (1, torch.__version__, "cpu")
    assert [line["step"] for line in metrics(run) if "loss" in line] == list(range(1, 21))
    assert saved_steps(run) == [10, 15, 20]
    assert load_last(run)["version"] == 1


@pytest.mark.ours
@pytest.mark.each_script("quick")
@rule("folder")
def test_the_smoke_preset_learns_and_shows_it(script, unbroken):
    for _, lines in groupby(metrics(unbroken(1)), lambda line: line.get("stage")):
        losses = [line["loss"] for line in lines]
        assert sum(losses[-5:]) < sum(losses[:5])
    assert bool(list(unbroken(1).glob("samples/*.png"))) == script.has_pictures


@pytest.mark.each_script("all")
@rule("runs")
@pytest.mark.template_in_ci
def test_torchrun_equals_procs_and_leaves_no_threads(smoke, unbroken):
    """A thread of gloo's that is still there when Python shuts down aborts the process, now and then."""
    twin = unbroken(2)
    output = smoke.start(ranks=2, torchrun=True, fault="census").succeeds().output
    assert_identical(smoke.run, twin)
    assert output.count("gloo's threads in training: True, after it: False") == 2, output


@pytest.mark.each_script("ci")
@rule("repeats")
def test_the_saved_config_repeats_the_run(script, jobs, unbroken):
    jobs.start(script.path, "--config", unbroken(1) / "config.yaml", "--run-dir", "again").succeeds()
    assert_identical(jobs.folder / "again", unbroken(1))


@pytest.mark.each_script("all")
@rule("repeats")
def test_another_seed_is_another_run(unbroken):
    assert metrics(unbroken(1, "--seed", 1))[0]["loss"] != metrics(unbroken(1))[0]["loss"]


@pytest.mark.each_script("ci")
@rule("folder")
def test_a_finished_run_does_nothing(smoke, unbroken):
    shutil.copytree(unbroken(1), smoke.run)
    before = snapshot(smoke.run)
    assert "finished" in smoke.start(ranks=2).succeeds().output
    assert snapshot(smoke.run) == before


@pytest.mark.each_script("ci")
@rule("folder")
def test_dry_run_writes_no_run(script, smoke):
    output = smoke.start("--dry-run").succeeds().output
    assert not smoke.run.exists()
    assert script.is_copy or ("20 steps" in output and "memory: about" in output and "time: about" in output)


MPI_VARIABLES = {
    "MPICH": "PMI_RANK={0} PMI_SIZE=2 MPI_LOCALRANKID={0} MPI_LOCALNRANKS=2",
    "Open MPI": "OMPI_COMM_WORLD_RANK={0} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK={0} PMIX_NAMESPACE=job7",
}


@pytest.mark.ci
@pytest.mark.parametrize("mpi", ["Open MPI", pytest.param("MPICH", marks=pytest.mark.slow)])
@rule("repeats")
def test_mpiruns_processes_are_one_job(smoke, unbroken, mpi):
    command = shlex.join(map(str, [sys.executable, *smoke.command()]))
    first, second = (f"{MPI_VARIABLES[mpi].format(rank)} {command}" for rank in range(2))
    smoke.jobs.start(*loopback_only(), "sh", "-c", f"{first} & {second} && wait $!").succeeds()
    assert starts(smoke.run)[0]["world_size"] == 2
    assert_identical(smoke.run, unbroken(2))
