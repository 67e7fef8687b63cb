"""`python -m tests.release.pin COMMIT` makes a release's fixtures, with that commit's own code. Run it once a release.

scripts/         its scripts, which stand for a user's copies
interface.json   its public names, their parameters, and its flags
losses.json      the losses of each smoke preset
stored.tar.xz    a user's folder after the commands of commands.py: a file of every stored format
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.commits import export
from tests.conformance.scripts import OTHER_NETWORKS, SCRIPTS
from tests.jobs import ROOT, Jobs, metrics
from tests.release import commands


def pin_losses(jobs, fixtures):
    losses = {}
    for script in SCRIPTS + OTHER_NETWORKS:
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


def pin(commit):
    fixtures = ROOT / "tests/fixtures/releases" / commit
    (fixtures / "scripts").mkdir(parents=True)  # fails if it exists: a release's fixtures are never made again
    with tempfile.TemporaryDirectory(prefix="quintet-") as name:
        folder = Path(name)
        os.environ.update(OMP_NUM_THREADS="1", XDG_CACHE_HOME=str(folder / "cache"))
        tree = export(commit, folder / "tree")
        for script in tree.glob("*.py"):
            shutil.copy(script, fixtures / "scripts")
        for work in ("smoke", "user"):
            (folder / work).mkdir()
        with Jobs(folder / "smoke", tree) as jobs:
            jobs.start(Path(__file__).with_name("interface.py"), tree, fixtures / "interface.json").succeeds()
            pin_losses(jobs, fixtures)
        with Jobs(folder / "user", tree) as jobs:
            pin_stored_files(jobs, fixtures)


if __name__ == "__main__":
    pin(sys.argv[1])
