"""pipelines.ddpm, as in a notebook."""

import shutil
from contextlib import chdir

import pytest
import torch

from common.errors import InputError
from data.images import read_image
from pipelines import ddpm
from tests.conformance.scripts import DDPM
from tests.edits import blocks_of
from tests.jobs import ROOT


@pytest.fixture
def script():
    return DDPM


def test_the_pages_first_lines_draw_the_commands_images(jobs, unbroken):
    run = shutil.copytree(unbroken(1), jobs.folder / "runs/demo/ddpm")
    language, code = blocks_of(ROOT / "docs/ddpm.md")[0]
    names = {}
    with chdir(jobs.folder):
        exec(code, names)
    jobs.start(DDPM.path, "sample", "--checkpoint", run, "--count", 16).succeeds()
    written = torch.stack([255 * read_image(file) for file in sorted(run.glob("generated/0*.png"))])
    assert language == "python" and torch.equal(names["images"], written.round().byte())
    assert names["slower"].shape == (4, 3, 8, 8) and not torch.equal(names["slower"], names["images"][:4])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"count": 0}, "at least 1"), ({"label": "cat"}, "conditional"), ({"sampler": "euler"}, "one of dpm")],
)
def test_bad_arguments_are_named(unbroken, arguments, words):
    with pytest.raises(InputError, match=words):
        ddpm.load(unbroken(1)).sample(**arguments)
