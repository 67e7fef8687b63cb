"""`./run compare OLD [NEW]`: do two commits give bit-identical smoke runs on this machine?

Each smoke preset trains on 1 rank and on 3, and is evaluated. The weights, optimisers, logs, previews and scores must
all be equal. Without NEW, the working tree is compared. A script that only one side has is named and left out.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from common.errors import InputError
from tests.commits import export
from tests.conformance.scripts import OTHER_NETWORKS, SCRIPTS, TEMPLATE, Script
from tests.jobs import ROOT, Jobs, assert_identical

KNOWN = {str(script): script for script in (TEMPLATE, *SCRIPTS, *OTHER_NETWORKS)}


def run_side_by_side(sides: list[Jobs], script: Script, *words: object) -> None:
    """One command in both trees. Each has a cache of its own, so that preparing the data is compared too."""
    jobs = []
    for side in sides:
        env = {"XDG_CACHE_HOME": str(side.folder / "cache")}
        jobs.append(side.start(side.root / script.file, *words, "--device", "cpu", env=env))
    for job in jobs:
        job.succeeds(1800)


def compare(sides: list[Jobs], script: Script) -> None:
    """Raises an AssertionError at the first difference."""
    for ranks in (1, 3):
        run = f"{script}-{ranks}"
        run_side_by_side(sides, script, "--config", script.preset, "--run-dir", run, "--procs", ranks)
        assert_identical(*(side.folder / run for side in sides))
    run_side_by_side(sides, script, "evaluate", "--checkpoint", run, *script.scoring.split())
    old, new = (json.loads((side.folder / run / "eval.json").read_text())["scores"] for side in sides)
    assert old == new, "the scores differ"


def all_identical(old: Path, new: Path, scripts: list[Script], folder: Path) -> bool:
    """Compare the source trees `old` and `new`, working in `folder`. Prints a line for each script."""
    for name in ("old-runs", "new-runs"):
        (folder / name).mkdir()
    verdicts = []
    with Jobs(folder / "old-runs", old) as old_jobs, Jobs(folder / "new-runs", new) as new_jobs:
        for script in scripts:
            if not ((old / script.file).exists() and (new / script.file).exists()):
                print(f"left out   {script}: only one side has {script.file}", flush=True)
                continue
            files = [side / script.file for side in (old, new)]
            if not all(file.exists() and f'"{script.preset}"' in file.read_text() for file in files):
                print(f"left out   {script}: only one side has that preset", flush=True)
                continue
            try:
                compare([old_jobs, new_jobs], script)
            except AssertionError as difference:
                print(f"DIFFERENT  {script}: {difference}", flush=True)
                verdicts.append(False)
            else:
                print(f"identical  {script}", flush=True)
                verdicts.append(True)
    return bool(verdicts) and all(verdicts)


def main() -> None:
    """Exit with status 0 if the two sides are identical, else 1."""
    parser = argparse.ArgumentParser(prog="./run compare", description=__doc__)
    parser.add_argument("old", metavar="OLD", help="a commit, branch or tag")
    parser.add_argument("new", metavar="NEW", nargs="?", help="another one (default: the working tree)")
    parser.add_argument("--only", choices=KNOWN, action="append", help="compare just this script; may be repeated")
    arguments = parser.parse_args()
    scripts = [KNOWN[name] for name in arguments.only or KNOWN]
    os.environ["OMP_NUM_THREADS"] = "1"  # the two sides run at once

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            old = export(arguments.old, folder / "old")
            new = export(arguments.new, folder / "new") if arguments.new else ROOT
        except InputError as error:
            parser.error(str(error))
        sys.exit(0 if all_identical(old, new, scripts, folder) else 1)


if __name__ == "__main__":
    main()
