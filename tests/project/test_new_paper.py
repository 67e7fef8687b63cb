"""docs/new-paper.md, followed to the letter: its commands in a shell, and its edits in the copy."""

import json
import re
import shlex

import pytest

from tests.edits import blocks_of, edit_of, edited
from tests.jobs import ROOT, metrics, starts
from tests.venvs import copy_project, make_venv

BLOCKS = blocks_of(ROOT / "docs/new-paper.md")


def final_script():
    edits = [edit_of(text) for language, text in BLOCKS if language == "diff"]
    return edited((ROOT / "examples/train_template.py").read_text(), *edits)


def as_shell_script(folder):
    """The page's commands, but for sbatch. Each edit becomes a `cp` of the script as it is after that edit."""
    source = (ROOT / "examples/train_template.py").read_text()
    lines = ["set -ex"]
    for number, (language, text) in enumerate(BLOCKS):
        if language == "diff":
            source = edited(source, edit_of(text))
            (folder / f"edit{number}.txt").write_text(source)
            lines.append(f"cp {folder}/edit{number}.txt train_mine.py")
        elif language == "bash" and not text.startswith("sbatch"):
            lines.append(text)
    return "\n".join(lines)


def test_the_edits_fit_the_template_and_the_result_trains(jobs):
    (jobs.folder / "train_mine.py").write_text(final_script())
    jobs.start(jobs.folder / "train_mine.py", "--config", "smoke", "--steps", 2).succeeds()
    assert {"loss", "accuracy", "val_accuracy"} <= metrics(jobs.folder / "runs/smoke/mine")[-1].keys()


@pytest.mark.slow
def test_every_step_of_the_page_works(jobs):
    project = copy_project(jobs.folder / "quintet")
    make_venv(project / ".venv")
    env = {"PYTHONPATH": "", "PYTEST_ADDOPTS": f"--basetemp={jobs.folder}/conform"}
    job = jobs.start("env", "--chdir=quintet", "bash", "-c", as_shell_script(jobs.folder), env=env).succeeds(3000)
    runs = jobs.folder / "my-paper/runs"
    assert [(start["step"], start["world_size"]) for start in starts(runs / "first")] == [(0, 1), (20, 2)]
    assert json.loads((runs / "first/eval.json").read_text())["images"] == 100
    summary = job.output.strip().splitlines()[-1]  # of ./run conform
    assert int(re.findall(r"(\d+) passed", summary)[0]) >= 60, summary
    assert "what the script breaks" not in job.output, job.output[-3000:]  # not even advice


@pytest.mark.cluster
@pytest.mark.xdist_group("slurm")
@pytest.mark.slow
def test_the_pages_sbatch_line_trains_on_two_nodes(cluster, tmp_path):
    (tmp_path / "train_mine.py").write_text(final_script())
    (line,) = [text for _, text in BLOCKS if text.startswith("sbatch")]
    words = shlex.split(line.replace("\\\n", " ").replace("$QUINTET", str(ROOT)))[1:]
    small = ("--config", "smoke", "--device", "cpu")  # this cluster's GPUs are pretend
    log = cluster.wait(cluster.submit(tmp_path, "", *words, *small), tmp_path)
    assert [start["world_size"] for start in starts(tmp_path / "runs/big")] == [4], log
    assert metrics(tmp_path / "runs/big")[-1]["step"] == 20, log
