"""Which scripts take which conformance test. tests/conftest.py says what the tiers are.

The template takes every test, though those marked `template_in_ci` only from that tier on. The five scripts take those
marked `each_script` from that mark's tier on, and all of them with --all. Their other networks take the marked ones a
tier later, or from the tier that the mark names as `others`. With --script, that file takes every test but those marked
`ours`, and no other script runs.
"""

import pytest

from tests.conformance.rules import SmokeRunFailed
from tests.conformance.scripts import LARGE_MODELS, OTHER_NETWORKS, RARELY_SHARDED, SCRIPTS, TEMPLATE, Script
from tests.samples import write_photos

TIER_MARKS = {"quick": [], "ci": [pytest.mark.ci], "all": [pytest.mark.slow]}


def pytest_generate_tests(metafunc):
    def mark(name):
        return metafunc.definition.get_closest_marker(name)

    if path := metafunc.config.getoption("--script"):
        options = metafunc.config.getoption
        copy = Script(
            str(path.absolute()), options("--preset"), options("--evaluate-flags"), options("--shard"), is_copy=True
        )
        marks = [pytest.mark.not_for_copies] if mark("ours") else []
        cases = [pytest.param(copy, marks=marks)]
    else:
        tier = mark("each_script").args[0] if mark("each_script") else "all"
        template = pytest.param(TEMPLATE, marks=TIER_MARKS["ci" if mark("template_in_ci") else "quick"])
        cases = [template, *(pytest.param(script, marks=TIER_MARKS[tier]) for script in SCRIPTS)]
        if mark("each_script"):
            later_tier = "ci" if tier == "quick" else "all"
            others_tier = mark("each_script").kwargs.get("others", later_tier)
            cases += [pytest.param(script, marks=TIER_MARKS[others_tier]) for script in OTHER_NETWORKS]
            cases += [pytest.param(script, marks=TIER_MARKS[later_tier]) for script in LARGE_MODELS]
            cases += [pytest.param(script, marks=TIER_MARKS["all"]) for script in RARELY_SHARDED]
    metafunc.parametrize("script", cases, ids=str)


@pytest.fixture(autouse=True)
def _a_copy_runs_at_all(request, script, unbroken):
    """If it does not, every test would fail and blame its own rule. So say that once, and stop."""
    if script.is_copy:
        try:
            unbroken(1)
        except SmokeRunFailed:
            request.session.shouldfail = "the smoke preset does not run"
            raise


@pytest.fixture
def micro_batches_allowed(script, unbroken):
    """A user's script may refuse them, by `WHOLE_BATCH = True` in its config or by calling world.all_gather."""
    if script.is_copy:
        try:
            unbroken(1, "--micro-batch", 5)
        except SmokeRunFailed as failure:
            if "since its config says WHOLE_BATCH" in str(failure) or "since it calls world.all_gather" in str(failure):
                pytest.skip("the script's loss needs the whole batch")


@pytest.fixture
def quick_data(script, jobs):
    """Flags for `evaluate` that name small photos, where a smoke run's own are large."""
    return ("--data-dir", write_photos(jobs.folder / "small", 4, seed=1)) if script.holds_out_whole_photos else ()


@pytest.fixture
def evaluate(script, jobs):
    """Starts the script's `evaluate`. A user's script need not have one."""

    def start(*flags, env=None):
        job = jobs.start(script.path, "evaluate", *flags, *script.scoring.split(), env=env)
        if script.is_copy and job.wait() == 2 and "unknown command 'evaluate'" in job.output:
            pytest.skip("the script has no evaluate command")
        return job

    return start
