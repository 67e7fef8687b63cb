"""Every test here runs once for each release that has fixtures. pin.py says what they are."""

import tarfile

import pytest

from tests.jobs import ROOT

RELEASES = sorted((ROOT / "tests/fixtures/releases").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def stored(release, jobs):
    """The folder that the jobs run in, filled with what a user stored with the release."""
    with tarfile.open(release / "stored.tar.xz") as archive:
        archive.extractall(jobs.folder, filter="data")
    return jobs.folder
