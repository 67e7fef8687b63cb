"""Getting the source of a commit, to run beside the working tree."""

import io
import subprocess
import tarfile

from common.errors import InputError
from tests.jobs import ROOT


def export(commit, folder):
    """Write the commit's files to `folder`, and return that. The checkout is not touched."""
    result = subprocess.run(["git", "archive", "--end-of-options", commit], cwd=ROOT, capture_output=True)
    if result.returncode:
        raise InputError(f"git cannot read the commit {commit}: {result.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(result.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder
