"""docs/new-paper.md, followed to the letter in a folder outside the checkout."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.jobs import ROOT


@pytest.fixture
def flow(tmp_path):
    source = (ROOT / "train_ddpm.py").read_text()
    for diff in re.findall(r"```diff\n(.*?)```", (ROOT / "docs/new-paper.md").read_text(), re.S):
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (path := tmp_path / "train_flow.py").write_text(source)
    return path


@pytest.fixture
def conform(jobs):
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTEST_ADDOPTS": "-p no:cacheprovider"}
    return lambda *words: jobs.start(ROOT / "run", "conform", *words, f"--basetemp={jobs.folder}/tests", env=env)


def test_the_copy_trains_in_a_folder_of_its_own_name_and_samples(flow, jobs):
    jobs.start(flow, "--config", "smoke").succeeds()
    jobs.start(flow, "sample", "--checkpoint", "runs/smoke/flow", "--count", 2).succeeds()
    assert (jobs.folder / "runs/smoke/flow/generated/000001.png").exists()
    jobs.start(flow, "export", "--checkpoint", "runs/smoke/flow").fails(2, "unknown command")


@pytest.mark.slow
def test_the_copy_learns_digits_better_than_a_gaussian(flow, jobs):
    jobs.start(flow, "--config", "demo", "--steps", 400).succeeds(900)
    jobs.start(flow, "evaluate", "--checkpoint", "runs/demo/flow", "--count", 500).succeeds()
    scores = json.loads((jobs.folder / "runs/demo/flow/eval.json").read_text())["scores"]
    assert scores["model"]["frechet"] < scores["gaussian"]["frechet"] / 2


@pytest.mark.slow
@pytest.mark.cluster
def test_the_copy_passes_the_conformance_suite(flow, conform):
    """Without the tests that only one script takes, because no script plays a part in them."""
    output = conform(flow.name, "--all", "-m", "not any_script", "--numprocesses=0", "-v").succeeds(3000).output
    assert "test_a_warned_job_requeues_itself_and_ends_identical[train_flow] PASSED" in output or "SLURM" in output
    assert "train_ddpm" not in output and int(re.findall(r"(\d+) passed", output)[-1]) > 50


@pytest.mark.slow
def test_the_suite_catches_a_copy_that_forgets_its_optimiser(flow, conform):
    flow.write_text(flow.read_text().replace("optimizer=optimizer, guard", "guard"))
    job = conform(flow.name, "-k", "test_sigkill_of_the_whole_job and 1-13", "--numprocesses=0")
    assert job.wait() == 1 and "1 failed" in job.output and "not equal" in job.output


def test_a_missing_script_is_refused(conform):
    conform("nowhere.py").fails(2, "give your script")
