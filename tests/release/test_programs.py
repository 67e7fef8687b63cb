"""A program that follows a release's docs keeps working: its imports, its flags, and its copy of the template."""

import importlib
import inspect
import json
from dataclasses import replace
from functools import reduce

import pytest

from tests.conformance.scripts import OTHER_NETWORKS, SCRIPTS, TEMPLATE
from tests.jobs import metrics
from tests.release import documented
from tests.release.conftest import RELEASES, each_release
from tests.smoke import Smoke

# The changelog's upgrade steps.
SPLIT = {"run_inr_compress": ["run_inr_compress", "examples.train_photo_codec"]}
RENAMED_PRESETS = {"latent-demo": "demo"}
RENAMED_RUNS = {"run_inr_compress-latent": "train_photo_codec", "run_inr_compress-context": "train_photo_codec-context"}


def released(release, part):
    return json.loads((release / "documented.json").read_text())[part]


def broken_call(then, now):
    """Why a call that suited the parameters `then` (as documented.py writes them) fails on the function `now`."""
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


@each_release
def test_every_documented_name_imports_and_takes_the_same_arguments(release):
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


@each_release
def test_every_documented_command_flag_and_preset_is_still_there(release):
    for name, then in released(release, "flags").items():
        scripts = [importlib.import_module(one) for one in SPLIT.get(name, [name])]
        now = [documented.flags(script) for script in scripts]
        for command, flags in then.items():
            assert set(flags.split()) <= {flag for one in now for flag in one[command].split()}, f"{name} {command}"
        presets = {RENAMED_PRESETS.get(preset, preset) for preset in released(release, "presets")[name].split()}
        assert presets <= {preset for script in scripts for preset in script.PRESETS}


def released_losses(release):
    losses = json.loads((release / "losses.json").read_text())
    return {RENAMED_RUNS.get(name, name): values for name, values in losses.items()}


@pytest.mark.parametrize("script", SCRIPTS + OTHER_NETWORKS, ids=str)
@pytest.mark.ci
def test_each_smoke_preset_has_the_released_losses(script, unbroken):
    releases = [release for release in RELEASES if str(script) in released_losses(release)]
    if not releases:
        pytest.skip("no release has this preset")
    for release in releases:
        assert_released_losses(release, script, unbroken(1))


def assert_released_losses(release, script, run):
    """As closely as two processors agree. `./run compare` shows bit-identity on one machine."""
    then = released_losses(release)[str(script)]
    now = [line["loss"] for line in metrics(run)]
    assert now[0] == pytest.approx(then[0], rel=1e-5)
    assert now == pytest.approx(then, rel=5e-3 if script.kinked else 1e-4)


@pytest.mark.parametrize("release", [one for one in RELEASES if (one / "train_template.py").exists()])
def test_a_copy_of_a_released_template_trains_as_it_did_and_evaluates(release, jobs):
    smoke = Smoke(replace(TEMPLATE, file=release / "train_template.py"), jobs)
    jobs.start(smoke.script.path, "--config", "smoke", "--run-dir", smoke.run, "--procs", 2).succeeds()
    assert_released_losses(release, TEMPLATE, smoke.run)
    jobs.start(smoke.script.path, "evaluate", "--checkpoint", smoke.run).succeeds()
    assert 0 < json.loads((smoke.run / "eval.json").read_text())["scores"]["accuracy"] <= 1
