"""The tiers of tests, and the fixtures that all share. Marks alone decide a test's tier, never the clock.

quick   ./run test          no mark
CI      ./run test --ci     marked ci or cluster, or uses outside_data
all     ./run test --all    marked slow, or quality(METHOD); --quality METHOD runs those alone
"""

import gc
import os
import re
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.jobs import Jobs, outside_path, preload_the_project

pytest_plugins = ["tests.conformance.rules", "tests.smoke", "tests.cluster"]

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=100,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


METHODS = ("ddpm", "flow", "holo", "inr", "latent", "gifs", "gvs")
QUICK, CI, ALL = range(3)


def pytest_addoption(parser):
    parser.addoption("--ci", action="store_true", help="also run the second tier: SLURM, installing, outside data")
    parser.addoption("--all", action="store_true", help="run every test, on every script, and the quality bars")
    parser.addoption("--quality", choices=METHODS, action="append", help="run only this method's quality bars")
    parser.addoption("--script", type=Path, help="run the conformance suite on this file instead")
    parser.addoption("--preset", default="smoke", help="with --script: its preset that trains in seconds")
    parser.addoption("--shard", action="store_true", help="with --script: give every run --shard")
    parser.addoption("--evaluate-flags", default="", help="with --script: flags that keep its evaluate short")


def tier_of(item):
    marks = {mark.name for mark in item.iter_markers()}
    if marks & {"slow", "quality"}:
        return ALL
    if marks & {"ci", "cluster"} or "outside_data" in item.fixturenames:
        return CI
    return QUICK


def is_wanted(item, option):
    if item.get_closest_marker("not_for_copies"):
        return False
    if option("--quality"):
        return any(mark.args[0] in option("--quality") for mark in item.iter_markers("quality"))
    return tier_of(item) <= (ALL if option("--all") else CI if option("--ci") else QUICK)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item, config.getoption)])
    items[:] = [item for item in items if is_wanted(item, config.getoption)]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.device_count():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def libraries_of(script):
    """What a user's script imports at its top. Its own modules, which lie beside it, are left to each job."""
    if script is None:
        return []
    own = {path.stem for path in script.absolute().parent.iterdir()}
    names = re.findall(r"(?m)^(?:import|from) ([\w.]+)", script.read_text())
    return [name for name in names if name.partition(".")[0] not in own]


@pytest.fixture(scope="session", autouse=True)
def _quiet_environment(request, shared_folder):
    """One thread (tests run side by side), a cache of our own, no tracker traffic, and no launcher's leftovers."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SLURM_", "WANDB_")) or name == "RANK"]:
            patch.delenv(name)
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("XDG_CACHE_HOME", str(shared_folder / "cache"))
        for name, folder in {"HF_HOME": "huggingface", "MPLCONFIGDIR": "matplotlib"}.items():  # slow to fill
            patch.setenv(name, os.environ.get(name, str(Path.home() / ".cache" / folder)))
        patch.setenv("WANDB_MODE", "disabled")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        torch.set_num_threads(1)
        gc.freeze()  # or every collection walks through all that the test files imported
        preload_the_project(*libraries_of(request.config.getoption("--script")))
        yield


@pytest.fixture
def jobs(tmp_path):
    with Jobs(tmp_path) as started:
        yield started


@pytest.fixture(scope="session")
def outside_data():
    return lambda name: outside_path(name) or pytest.skip(f"set QUINTET_TEST_DATA to a folder that holds {name}")
