import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.jobs import Jobs, outside_path

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=100,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked slow or cluster")
    parser.addoption("--script", type=Path, help="run the conformance suite on this copy of a script instead")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if not config.getoption("--all") and {"slow", "cluster"} & {mark.name for mark in item.iter_markers()}:
            item.add_marker(pytest.mark.skip(reason="runs with --all"))
        if item.get_closest_marker("gpu") and not torch.cuda.device_count():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def _quiet_environment(tmp_path_factory):
    """One thread (tests run side by side), a cache of our own, no tracker traffic, and no launcher's leftovers."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SLURM_", "WANDB_")) or name == "RANK"]:
            patch.delenv(name)
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        for name, folder in {"HF_HOME": "huggingface", "MPLCONFIGDIR": "matplotlib"}.items():  # slow to fill
            patch.setenv(name, os.environ.get(name, str(Path.home() / ".cache" / folder)))
        patch.setenv("WANDB_MODE", "disabled")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        torch.set_num_threads(1)
        yield


@pytest.fixture
def jobs(tmp_path):
    with Jobs(tmp_path) as started:
        yield started


@pytest.fixture(scope="session")
def outside_data():
    return lambda name: outside_path(name) or pytest.skip(f"set QUINTET_TEST_DATA to a folder that holds {name}")
