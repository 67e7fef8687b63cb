"""The layers: which may import which, what is packaged, and the import paths that have moved."""

import ast
import importlib
import sys
import tomllib

import pytest
import torch

import common
from pipelines.moved import MOVED
from tests.jobs import PACKAGES, ROOT

SCRIPTS = [*ROOT.glob("*.py"), *ROOT.glob("examples/*.py")]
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
    files[ROOT / "pipelines/moved.py"] = set()  # which is why any layer may import it
    for path, allowed in files.items():
        imported = {name.partition(".")[0] for name in imports(path) if name != "pipelines.moved"}
        assert imported & watched <= allowed, path


def our_imports(module):
    """The modules of ours that this one imports, directly or through others."""
    found = set()
    waiting = [module]
    while waiting:
        for name in imports(ROOT / f"{waiting.pop().replace('.', '/')}.py"):
            if name not in found and name != "pipelines.moved" and (ROOT / f"{name.replace('.', '/')}.py").exists():
                found.add(name)
                waiting.append(name)
    return found


def networks_in(module):
    values = vars(importlib.import_module(module)).values()
    classes = [one for one in values if isinstance(one, type) and one.__module__ == module]
    return [one for one in classes if issubclass(one, torch.nn.Module)]


def test_data_has_no_network_and_no_flag():
    assert "models.latent.network" in our_imports("pipelines.inr.crops") and networks_in("models.latent.network")
    for path in (ROOT / "data").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        assert not [name for name in our_imports(module) if networks_in(name)], module
        assert "option(" not in path.read_text(), module


@pytest.mark.parametrize("method", ["ddpm", "gifs", "gvs", "holo", "inr"])
def test_each_pipeline_has_the_same_files_and_imports_no_other(method):
    files = {path.stem: path for path in (ROOT / "pipelines" / method).glob("*.py")}
    assert {"__init__", "options", "original", "checkpoint", "apply", "evaluate", "report"} <= files.keys()
    others = {"ddpm", "gifs", "gvs", "holo", "inr"} - {method}
    for path in files.values():
        assert not [name for name in imports(path) if name.startswith("pipelines.") and name.split(".")[1] in others]


def test_a_renamed_function_or_attribute_works_by_its_old_names():
    from data.holo.display import Display
    from data.holo.original import translate

    from models.holo.optics import Optics

    assert translate(layer={"data.homography_res": "8"}, settled={})["fit"] == "crop"
    assert "fit" not in translate({"data.homography_res": "8"}, settled={"fit": "cover"})
    assert Display().settled("g", Optics(532.0))["wavelength"] == (638, 532, 450)


def test_no_source_uses_a_path_that_is_gone():
    gone = {name for name in MOVED if not (ROOT / f"{name.replace('.', '/')}.py").exists()}
    for path in [*SCRIPTS, *(path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))]:
        assert not gone & set(imports(path)), path


@pytest.mark.ci
@pytest.mark.parametrize("first", ["train_ddpm", "data.images"])
def test_old_paths_give_the_very_same_objects_whatever_is_imported_first(jobs, first):
    program = f"""
import {first}, inspect
from train_ddpm import draw_samples
from data.ddpm.model_files import *
import data.ddpm.evaluation, train_ddpm
from pipelines.ddpm import apply, checkpoint, scoring
assert draw_samples is apply.draw_samples and data.ddpm.evaluation.Scorer is scoring.Scorer
assert Model is checkpoint.Model and model_facts is checkpoint.model_metadata
assert not hasattr(train_ddpm, "never_there") and "def train(" in inspect.getsource(train_ddpm)
"""
    jobs.start(sys.executable, "-c", program).succeeds()


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_each_script_says_its_version(jobs, script):
    assert jobs.start(script, "--version").succeeds().output == f"Quintet {common.__version__}\n"


def test_the_package_lists_every_module():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    folders = [path.parent for name in PACKAGES for path in (ROOT / name).rglob("__init__.py")]
    assert set(listed["packages"]) == {".".join(folder.relative_to(ROOT).parts) for folder in folders}
    assert set(listed["py-modules"]) == {path.stem for path in ROOT.glob("*.py")}
