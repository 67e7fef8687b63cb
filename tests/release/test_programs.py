"""A program written against a release keeps working: its imports, its flags, and its copy of a script."""

import importlib
import inspect
import json
from dataclasses import replace
from functools import reduce

import pytest

from tests.conformance.scripts import OTHER_NETWORKS, SCRIPTS
from tests.jobs import metrics
from tests.release import commands, interface
from tests.smoke import Smoke


def released(release, part):
    return json.loads((release / "interface.json").read_text())[part]


def broken_call(then, now):
    """Why a call that suited the parameters `then` (as interface.py writes them) fails on the function `now`."""
    positional, _, keyword_only = then.partition("*")
    positional = [word for word in positional.split(", ") if word]
    named = positional + [word for word in keyword_only.split(", ")[1:] if not word.startswith("*")]
    signature = inspect.signature(now)
    try:
        by_place = signature.bind_partial(*positional).arguments
        for word in positional:
            if by_place.get(word.rstrip("=")) != word:
                return f"{word.rstrip('=')} has moved"
        signature.bind(**{word.rstrip("="): None for word in named})
        signature.bind(**{word: None for word in named if not word.endswith("=")})
    except TypeError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("now", "is_broken"),
    [
        (lambda a, b=0, *, c=0: 0, False),
        (lambda a, b=0, new=0, *, c=0, d=0: 0, False),
        (lambda a=0, b=0, c=0: 0, False),
        (lambda a, renamed=0, *, c=0: 0, True),
        (lambda a, new=0, b=0, *, c=0: 0, True),
        (lambda a, b, *, c=0: 0, True),
        (lambda a, *, b=0, c=0: 0, True),
        (lambda a, b=0: 0, True),
        (lambda a, b=0, *, c=0, needed: 0, True),
    ],
)
def test_the_check_of_parameters(now, is_broken):
    assert bool(broken_call("a, b=, *, c=", now)) == is_broken


def test_every_released_name_imports_and_takes_the_same_arguments(release):
    problems = {}
    for module, names in released(release, "names").items():
        for name, parameters in names.items():
            try:
                found = reduce(getattr, name.split("."), importlib.import_module(module))
            except (ImportError, AttributeError) as error:
                problems[f"{module}.{name}"] = str(error)
                continue
            if parameters is not None and (problem := broken_call(parameters, found)):
                problems[f"{module}.{name}"] = problem
    assert problems == {}


def test_every_released_command_flag_and_preset_is_still_there(release):
    for name, then in released(release, "flags").items():
        script = importlib.import_module(name)
        now = interface.flags(script)
        for command, flags in then.items():
            assert set(flags.split()) <= set(now[command].split()), f"{name} {command}"
        assert set(released(release, "presets")[name].split()) <= script.PRESETS.keys()


@pytest.mark.parametrize("script", SCRIPTS + OTHER_NETWORKS, ids=str)
def test_each_smoke_preset_has_the_released_losses(release, script, unbroken):
    skip_if_newer(release, script)
    assert_released_losses(release, script, unbroken(1))


def skip_if_newer(release, script):
    if script.preset not in released(release, "presets")[script.path.stem].split():
        pytest.skip("this release has no such preset")


def assert_released_losses(release, script, run):
    """As closely as two processors agree. `./run compare` shows bit-identity on one machine."""
    then = json.loads((release / "losses.json").read_text())[str(script)]
    now = [line["loss"] for line in metrics(run)]
    assert now[0] == pytest.approx(then[0], rel=1e-5)
    assert now == pytest.approx(then, rel=5e-3 if script.kinked else 1e-4)


@pytest.mark.ci
@pytest.mark.parametrize("script", SCRIPTS + OTHER_NETWORKS, ids=str)
def test_a_copy_of_a_released_script_trains_as_it_did(release, script, jobs):
    skip_if_newer(release, script)
    smoke = Smoke(replace(script, file=release / "scripts" / script.file), jobs)
    smoke.start("--workers", 1, ranks=2).succeeds()
    assert_released_losses(release, script, smoke.run)


@pytest.mark.parametrize("name", commands.TRAINING)
@pytest.mark.ci
def test_a_copy_of_a_released_script_trains_and_evaluates(release, stored, jobs, name):
    scripts = release / "scripts"
    commands.start(jobs, scripts, commands.TRAINING[name], *commands.BUDGET.split(), "--run-dir", "new").succeeds()
    assert metrics(stored / "new")[0] == pytest.approx(metrics(stored / "runs" / name)[0], rel=1e-4)
    commands.start(jobs, scripts, commands.EVALUATING[name], "--checkpoint", "new").succeeds()
    scores = [json.loads((stored / folder / "eval.json").read_text())["scores"] for folder in ("new", f"scores/{name}")]
    assert scores[0].keys() == scores[1].keys()


@pytest.mark.ci
@pytest.mark.parametrize("name", commands.USING)
def test_a_copy_of_a_released_script_runs_its_other_commands(release, stored, jobs, name):
    commands.start(jobs, release / "scripts", commands.USING[name], "--output", "new").succeeds()
    then = {file.relative_to(stored / "out" / name) for file in (stored / "out" / name).rglob("*")}
    assert then and then <= {file.relative_to(stored / "new") for file in (stored / "new").rglob("*")}
