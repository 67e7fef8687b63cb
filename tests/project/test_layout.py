"""The layers: which may import which, and what is packaged."""

import ast
import importlib
import tomllib
from functools import cache

import pytest
import torch

import common
from tests.jobs import PACKAGES, ROOT

SCRIPTS = [*ROOT.glob("*.py"), *ROOT.glob("examples/train_*.py")]
MAY_IMPORT = {
    "common": {"common"},
    "models": {"common", "models"},
    "data": {"common", "data", "models"},  # but no network: see below
    "pipelines": {"common", "data", "models", "pipelines"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_go_one_way():
    watched = {*PACKAGES, *(path.stem for path in SCRIPTS), "tests", "benchmarks", "diffusers"}
    files = {path: MAY_IMPORT[package] for package in PACKAGES for path in (ROOT / package).rglob("*.py")}
    files |= dict.fromkeys(SCRIPTS, MAY_IMPORT["pipelines"])
    for path, allowed in files.items():
        imported = {name.partition(".")[0] for name in imports(path)}
        assert imported & watched <= allowed, path


def file_of(module):
    path = ROOT / module.replace(".", "/")
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@cache
def direct_imports(module):
    return {name for name in imports(file_of(module)) if file_of(name).exists()}


def our_imports(module):
    """The modules of ours that this one imports, directly or through others."""
    found = set()
    waiting = [module]
    while waiting:
        new = direct_imports(waiting.pop()) - found
        found |= new
        waiting += new
    return found


def test_no_script_imports_the_runtime():
    for script in SCRIPTS:
        assert not [name for name in imports(script) if name.startswith("common.runtime")], script


def networks_in(module):
    values = vars(importlib.import_module(module)).values()
    classes = [one for one in values if isinstance(one, type) and one.__module__ == module]
    return [one for one in classes if issubclass(one, torch.nn.Module)]


@pytest.mark.ci
def test_data_has_no_network_and_no_flag():
    assert [name for name in our_imports("pipelines.inr.training") if networks_in(name)]
    for path in (ROOT / "data").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        assert not [name for name in our_imports(module) if networks_in(name)], module
        assert "option(" not in path.read_text(), module


@pytest.mark.parametrize("method", ["ddpm", "gifs", "gvs", "holo", "inr"])
def test_each_pipeline_has_the_same_files_and_imports_no_other(method):
    files = {path.stem: path for path in (ROOT / "pipelines" / method).glob("*.py")}
    assert {"__init__", "options", "original", "model", "apply", "training", "commands", "evaluate"} <= files.keys()
    others = {"ddpm", "gifs", "gvs", "holo", "inr"} - {method}
    for path in files.values():
        assert not [name for name in imports(path) if name.startswith("pipelines.") and name.split(".")[1] in others]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_each_script_says_its_version(jobs, script):
    assert jobs.start(script, "--version").succeeds().output == f"Quintet {common.__version__}\n"


def test_the_package_lists_every_module():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    folders = [path.parent for name in (*PACKAGES, "examples") for path in (ROOT / name).rglob("__init__.py")]
    assert set(listed["packages"]) == {".".join(folder.relative_to(ROOT).parts) for folder in folders}
    assert set(listed["py-modules"]) == {path.stem for path in ROOT.glob("*.py")}
