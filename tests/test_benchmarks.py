"""The checks in benchmarks/ run, and can fail. Nothing here is timed."""

import sys

import pytest

from benchmarks.soak import soak
from tests.jobs import ROOT


@pytest.mark.slow
def test_the_gpu_check_passes_on_the_cpu(jobs):
    job = jobs.start(sys.executable, "-m", "benchmarks.gpu_check", "--device", "cpu", "--no-compile").succeeds(900)
    assert "train_ddpm.py, resume: bit-identical" in job.output and "FAILED" not in job.output


def test_the_gpu_check_never_passes_without_a_gpu(jobs):
    jobs.start(ROOT / "benchmarks/gpu_check.py").fails(2, "no GPU")


@pytest.mark.slow
def test_a_short_soak_passes(jobs):
    assert soak("train_ddpm.py", 6, 0, jobs)["kills"] == 6


@pytest.mark.slow
def test_the_soak_catches_a_script_that_forgets_its_optimiser(jobs, tmp_path):
    source = (ROOT / "train_ddpm.py").read_text()
    (tmp_path / "forgetful.py").write_text(source.replace("optimizer=optimizer, guard", "guard"))
    with pytest.raises(AssertionError, match="not equal"):
        soak(tmp_path / "forgetful.py", 6, 0, jobs)
