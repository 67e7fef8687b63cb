"""`python -m tests.release.pin COMMIT` makes a release's fixtures, with that commit's own code. Run it once a release,
and add the commit to conftest.py.

train_template.py   its template, which stands for a user's copy
documented.json     the names, commands, flags and presets that its docs show
losses.json         the losses of each smoke preset
stored.tar.xz       a user's folder after the commands of commands.py: a file of every stored format
commands.json       those commands
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.commits import export
from tests.conformance.scripts import FLOW, GPT, OTHER_NETWORKS, SCRIPTS, TEMPLATE
from tests.jobs import ROOT, Jobs, metrics
from tests.release import commands


def pin_losses(jobs, fixtures):
    losses = {}
    for script in [TEMPLATE, GPT, FLOW, *SCRIPTS, *OTHER_NETWORKS]:
        jobs.start(jobs.root / script.file, "--config", script.preset, "--run-dir", script).succeeds()
        losses[str(script)] = [line["loss"] for line in metrics(jobs.folder / str(script))]
    (fixtures / "losses.json").write_text(json.dumps(losses, indent=1) + "\n")


def pin_stored_files(jobs, fixtures):
    def run(command, *flags):
        commands.start(jobs, jobs.root, command, *flags).succeeds()

    commands.write_inputs(jobs.folder)
    for command in commands.PREPARING.values():
        run(command)
    for name, command in commands.TRAINING.items():
        run(command, *commands.BUDGET.split(), "--run-dir", f"runs/{name}")
        for file in ("step_00000004.pt", "best.pt"):
            (jobs.folder / "runs" / name / "checkpoints" / file).unlink(missing_ok=True)
    for name, command in commands.EVALUATING.items():
        run(command, "--checkpoint", f"runs/{name}", "--output", f"scores/{name}")
    for name, command in commands.USING.items():
        run(command, "--output", f"out/{name}")

    def wanted(entry):
        """No job's log, and none of the large files that nothing reads back."""
        unwanted = entry.name.endswith((".log", "report.png", "_stats.npz", "_preview.png", ".gif"))
        return None if unwanted else entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(fixtures / "stored.tar.xz", "w:xz") as archive:
        archive.add(jobs.folder, ".", filter=wanted)
    (fixtures / "commands.json").write_text(json.dumps(commands.as_json(), indent=1) + "\n")


def pin(commit):
    fixtures = ROOT / "tests/fixtures/releases" / commit
    fixtures.mkdir()  # fails if it exists: a release's fixtures are never made again
    with tempfile.TemporaryDirectory(prefix="quintet-") as name:
        folder = Path(name)
        os.environ.update(OMP_NUM_THREADS="1", XDG_CACHE_HOME=str(folder / "cache"))
        tree = export(commit, folder / "tree")
        shutil.copy(tree / TEMPLATE.file, fixtures)
        for work in ("smoke", "user"):
            (folder / work).mkdir()
        with Jobs(folder / "smoke", tree) as jobs:
            jobs.start(Path(__file__).with_name("documented.py"), tree, fixtures / "documented.json").succeeds()
            pin_losses(jobs, fixtures)
        with Jobs(folder / "user", tree) as jobs:
            pin_stored_files(jobs, fixtures)


if __name__ == "__main__":
    pin(sys.argv[1])
