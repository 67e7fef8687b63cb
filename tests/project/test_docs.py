"""The docs' commands still parse, and their links lead somewhere."""

import re
import runpy
import shlex
import sys
from unittest.mock import patch

import pytest

from tests.jobs import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("pipelines/*/weights/*.md")]
SCRIPTS = [*sorted(ROOT.glob("*.py")), *ROOT.glob("examples/train_*.py")]


def commands_of(script):
    """From the pages' shell blocks, and from the script's own first lines."""
    blocks = [block for page in PAGES for block in re.findall(r"```bash\n(.*?)```", page.read_text(), re.S)]
    text = "\n".join([*blocks, script.read_text().split('"""')[1]]).replace("\\\n", " ")
    lines = re.findall(rf"(?:python|sbatch|torchrun) .*?\b{script.name} (.*)", text.replace("$M", "--checkpoint m"))
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_every_command_parses(script):
    with patch("common.launch.launch") as launch:
        for words in commands_of(script):
            with patch.object(sys, "argv", [script.name, *words]):
                runpy.run_path(str(script), run_name="__main__")
    assert launch.call_count >= 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], link
