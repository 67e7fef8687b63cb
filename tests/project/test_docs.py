"""The docs' commands still parse, their links lead somewhere, and they show all that the scripts import."""

import ast
import re
import runpy
import shlex
import sys
from unittest.mock import patch

import pytest

from tests.jobs import PACKAGES, ROOT
from tests.release import documented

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


@pytest.fixture(scope="module")
def docs():
    return documented.user_docs(ROOT)


@pytest.fixture(scope="module")
def shown(docs):
    return documented.names(docs)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_the_docs_show_every_name_that_a_script_takes_from_quintet(script, docs, shown):
    """So a release pins them all, and a user's copy of the script keeps working."""
    members = docs_with_dots(docs)
    code = script.read_text()
    missing = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in PACKAGES:
            for name in (alias.name for alias in node.names):
                module, used = node.module, [name]
                if name == "commands":
                    module, used = f"{module}.commands", re.findall(r"\bcommands\.(\w+)", code)
                missing += [f"{module}.{one}" for one in used if one not in shown.get(module, {})]
    missing += [use for use in re.findall(r"\b(?:setup|run|world)\.[a-z_]+", code) if use not in members]
    assert not missing


def docs_with_dots(docs):
    """Each `owner.member` that the docs show. In a table's row, `.member` belongs to the owner before it."""
    found = set()
    for line in docs.splitlines():
        last_owner = ""
        for owner, member in re.findall(r"(\w*)\.([a-z_]+)", line):
            last_owner = owner or last_owner
            found.add(f"{last_owner}.{member}")
    return found
