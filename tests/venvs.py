"""Copies of the project, and venvs to install them in. A venv borrows the dependencies of this Python."""

import os
import shutil
import site
import subprocess
import sys

from tests.jobs import ROOT


def call(*words, folder=None):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, words)), cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_project(folder):
    return shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "runs", "datasets", "build", "*.egg-info"))


def make_venv(folder):
    """Returns its bin folder."""
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin"
