"""Every test here runs once for each release that has fixtures. pin.py says what they are."""

import json
import tarfile

import pytest

from tests.jobs import ROOT

RELEASES = [ROOT / "tests/fixtures/releases" / commit for commit in ("6432284", "1f62456")]  # oldest first


def commands_of(release):
    return json.loads((release / "commands.json").read_text())


def each(kind):
    """Runs a test on every command of this kind that a release stored. The quick tier takes the newest release's."""
    cases = []
    for release in RELEASES:
        marks = [] if release == RELEASES[-1] else [pytest.mark.ci]
        for name, command in commands_of(release)[kind].items():
            cases.append(pytest.param(release, name, command, id=f"{release.name}-{name}", marks=marks))
    return pytest.mark.parametrize(("release", "name", "command"), cases)


each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@pytest.fixture
def stored(release, jobs):
    """The folder that the jobs run in, filled with what a user stored with the release."""
    with tarfile.open(release / "stored.tar.xz") as archive:
        archive.extractall(jobs.folder, filter="data")
    return jobs.folder
