"""What a launcher may leave in the environment. No script plays a part, so the template stands for all."""

import sys

import pytest

from tests.jobs import loopback_only, starts
from tests.smoke import free_port


@pytest.mark.parametrize(
    "env",
    [
        {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_NTASKS_PER_NODE": "2"},
        {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "4000"},
        {"WORLD_SIZE": "4"},
    ],
    ids=["batch shell", "srun --pty", "stray WORLD_SIZE"],
)
def test_a_task_count_without_peers_does_not_hang(smoke, env):
    smoke.start("--steps", 2, env=env).succeeds()
    assert starts(smoke.run)[0]["world_size"] == 1


def test_task_counts_that_disagree_are_refused(smoke):
    env = {"RANK": "0", "WORLD_SIZE": "8", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}
    smoke.start(env=env).fails(2, "WORLD_SIZE=8")


@pytest.mark.ci
def test_a_peer_that_never_comes_is_reported(smoke):
    env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job = smoke.jobs.start(*loopback_only(), sys.executable, *smoke.command("--timeout", 2), env=env)
    job.fails(1, "could not meet")
