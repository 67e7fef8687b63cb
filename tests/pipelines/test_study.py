"""`./run study`, on real runs."""

import csv
import json
import os
import shutil
import statistics
from signal import SIGKILL

import pytest
import torch
import yaml

from tests.conformance.scripts import TEMPLATE
from tests.jobs import ROOT, metrics
from tests.smoke import Smoke

pytestmark = pytest.mark.ci

STUDY = ROOT / "pipelines/study.py"


@pytest.fixture
def study(jobs):
    return lambda *words: jobs.start(STUDY, *words)


@pytest.fixture
def sweep(jobs, made_once):
    def make(jobs):
        for lr, seed in ((0.01, 0), (0.01, 1), (0.03, 0)):
            Smoke(TEMPLATE, jobs).start("--lr", lr, "--seed", seed, "--run-dir", "sweep/{lr}/{seed}").succeeds()

    return shutil.copytree(made_once("sweep", make) / "sweep", jobs.folder / "sweep")


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_it_shows_the_best_scores_the_settings_that_differ_and_the_mean_over_seeds(study, sweep):
    output = study(sweep, "--csv").succeeds().output
    rows = rows_of(sweep / "study.csv")
    assert list(rows[0]) == ["run", "state", "step", "of_steps", "seconds_left", "seed", "lr", "val_accuracy", "loss"]
    assert [(row["run"], row["state"], row["step"]) for row in rows] == [
        (name, "done", "20") for name in ("0.01/0", "0.01/1", "0.03/0")
    ]
    for row in rows:
        assert float(row["val_accuracy"]) == torch.load(sweep / row["run"] / "checkpoints/best.pt")["best"]
    losses = [metrics(sweep / name)[-1]["loss"] for name in ("0.01/0", "0.01/1")]
    assert f"{statistics.mean(losses):.4g} ± {statistics.stdev(losses):.2g}" in output
    assert (sweep / "study.png").read_bytes().startswith(b"\x89PNG")

    study(sweep, "--csv").succeeds()
    (sweep / "study.csv").write_text("my notes")
    study(sweep, "--csv").fails(2, "study.csv", "--overwrite")
    study(sweep, "--score", "los").fails(2, "did you mean loss")


def test_it_tells_a_running_job_from_a_killed_one_and_a_run_keeps_its_script(study, smoke, jobs):
    job = smoke.start(fault="pause:7")
    smoke.paused(1)
    states = []
    for _ in range(2):
        study(smoke.run, "--csv", "state.csv").succeeds()
        (row,) = rows_of(jobs.folder / "state.csv")
        states.append((row["state"], row["step"], float(row["seconds_left"]) > 0))
        if job.poll() is None:
            os.killpg(job.pid, SIGKILL)
            job.wait()
    assert states == [("running", "7", True), ("stopped", "7", True)]

    edited = jobs.folder / "train_template.py"
    edited.write_text(TEMPLATE.path.read_text() + "# edited\n")
    for steps in (8, 9):
        jobs.start(edited, *smoke.command("--steps", steps)[1:]).succeeds()
    copies = {path.parent.name: path.read_text() for path in smoke.run.glob("scripts/*/train_template.py")}
    assert copies == {"step_00000000": TEMPLATE.path.read_text(), "step_00000005": edited.read_text()}


def test_odd_names_stay_text_and_odd_runs_are_left_out(study, sweep):
    odd = (sweep / "0.03").rename(sweep / "=cmd $\\frac$")
    config = yaml.safe_load((odd / "0/config.yaml").read_text())
    (odd / "0/config.yaml").write_text(yaml.safe_dump(config | {"lr": "$\\oops$\x1b[2J"}))
    with (odd / "0/metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 21, "loss": None, "val_note": "text"}) + '\n{"step": 2')
    (sweep / "0.01/1/config.yaml").write_text("[")
    output = study(sweep, "--csv").succeeds().output
    assert "\x1b" not in output and "left out" in output
    assert [row["run"] for row in rows_of(sweep / "study.csv")] == ["0.01/0", "'=cmd $\\frac$/0"]
    study(sweep / "0.01/0/checkpoints").fails(2, "no run found")
