"""What a launcher may leave in the environment. No script plays a part, so the template stands for all."""

import shlex
import subprocess
import sys

import pytest

from common.runtime.rendezvous import external_placement
from tests.jobs import ROOT, TORCHRUN, assert_identical, loopback_only, starts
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


STEP = {
    "SLURM_PTY_PORT": "4000",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_STEP_TASKS_PER_NODE": "2,1",
    "SLURM_LOCALID": "0",
    "SLURM_GTIDS": "0,1",
}


@pytest.mark.parametrize(
    ("changes", "terminal", "tasks"),
    [({}, True, 1), ({}, False, 3), ({"SLURM_STEP_TASKS_PER_NODE": "3", "SLURM_GTIDS": "0"}, False, 1)],
    ids=["typed into srun --pty", "a task of a job submitted from there", "that job's batch shell"],
)
@pytest.mark.ci
def test_only_real_tasks_have_peers(changes, terminal, tasks):
    program = (
        f"import os; os.environ.update({STEP | changes}); from common.runtime import slurm; print(slurm.step_tasks())"
    )
    command = [sys.executable, "-c", program]
    if terminal:
        command = [sys.executable, "-c", f"import pty; pty.spawn({command})"]
    result = subprocess.run(command, cwd=ROOT, start_new_session=True, capture_output=True, stdin=subprocess.DEVNULL)
    assert int(result.stdout) == tasks, result.stderr


def test_each_node_knows_its_own_number_of_tasks_and_the_first_node_without_scontrol(monkeypatch):
    step = {"SLURM_PROCID": "2", "SLURM_GTIDS": "2", "SLURM_STEP_NODELIST": "gpu[07-08]", "PATH": ""}
    for name, value in (STEP | step).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("SLURM_PTY_PORT")
    placement = external_placement()
    assert (placement.rank, placement.size, placement.local_size) == (2, 3, 1)
    assert placement.url.startswith("tcp://gpu07:")


ON_CORES = """
import os, sys, torch
from common.config import Options
from common.launch import launch
from common import launch as launcher

run_local_rank = launcher._run_local_rank

def on_pretend_cores(*arguments):
    rank = arguments[-2]
    cores = list(range(8 * rank, 8 * rank + 8)) if sys.argv[1] == "bound" else list(range(16))
    os.sched_getaffinity = lambda _: cores
    torch.set_num_threads(len(cores))  # as torch does by itself
    run_local_rank(*arguments)

del os.environ["OMP_NUM_THREADS"]
launcher._run_local_rank = on_pretend_cores
launch(lambda cfg, world: world.print(world.gather(torch.get_num_threads())), Options(procs=2, device="cpu"))
"""


@pytest.mark.parametrize("binding", ["bound", "shared"])
def test_two_ranks_on_sixteen_cores_get_eight_threads_each(jobs, binding):
    (jobs.folder / "cores.py").write_text(ON_CORES)
    assert "[8, 8]" in jobs.start("cores.py", binding).succeeds().output


UNEVEN = """
import sys, time
from common.config import Options
from common.launch import launch

def work(cfg, world):
    world.max(0)
    late = lambda *_: time.sleep(4 * (world.rank == 0))
    if sys.argv[1] == "a step":
        late()
        world.max(0)
    world.map_items(late, range(2)) if sys.argv[1] == "shares" else world.from_main(late)

launch(work, Options(procs=2, device="cpu", timeout=2))
"""


@pytest.mark.ci
def test_only_a_training_step_times_out(jobs):
    (jobs.folder / "uneven.py").write_text(UNEVEN)
    started = {work: jobs.start("uneven.py", work) for work in ("shares", "rank 0's work", "a step")}
    assert {work: job.wait() for work, job in started.items()} == {"shares": 0, "rank 0's work": 0, "a step": 1}
    assert "imed out" in started["a step"].output


def in_one_network(jobs, script, env=None):
    """Run shell lines in a network namespace that has only loopback."""
    if not loopback_only():
        pytest.skip("needs Linux namespaces")
    return jobs.start(*loopback_only(), "bash", "-c", script, env=env)


@pytest.mark.ci
def test_torchrun_on_two_nodes_recovers_when_only_one_counts_the_restart(smoke, unbroken):
    """The second node's rank fails, once. The first node is restarted without a failure of its own."""
    options = f"--nnodes=2 --max-restarts=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{free_port()} --rdzv-id=a"
    words = [*TORCHRUN[:3], *options.split(), "--local-addr=127.0.0.1", *smoke.command(fault="restart:13")]
    agent = shlex.join(map(str, words))
    in_one_network(smoke.jobs, f"{agent} & first=$!; {agent} && wait $first").succeeds(400)
    assert [start["step"] for start in starts(smoke.run)] == [0, 10]
    assert_identical(smoke.run, unbroken(2))


TWO_HOSTS = """
import os, socket
from common.config import Options
from common.launch import launch

socket.gethostname = lambda: f"127.0.1.{int(os.environ['RANK']) + 1}"  # two names that resolve to loopback
del os.environ["GLOO_SOCKET_IFNAME"]
launch(lambda cfg, world: world.print(world.gather(os.environ["GLOO_SOCKET_IFNAME"])), Options(device="cpu"))
"""


@pytest.mark.ci
@pytest.mark.parametrize("master", ["127.0.0.1", "192.0.2.1"])
def test_a_host_name_on_loopback_gets_the_right_interface_or_a_message(jobs, master):
    """192.0.2.1 is this namespace's own address, on a bridge with no ports, so all traffic stays on loopback."""
    (jobs.folder / "hosts.py").write_text(TWO_HOSTS)
    bridge = "PATH=$PATH:/usr/sbin; ip link add nodes0 type bridge && ip address add 192.0.2.1/24 dev nodes0 || exit 77"
    ranks = f"RANK=1 {sys.executable} hosts.py & RANK=0 {sys.executable} hosts.py; status=$?; wait; exit $status"
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": master, "MASTER_PORT": str(free_port())}
    job = in_one_network(jobs, f"{bridge}; ip link set nodes0 up; {ranks}", env)
    if job.wait() == 77:
        pytest.skip("this kernel has no bridges")
    if master == "127.0.0.1":
        job.fails(2, "resolves to loopback", "GLOO_SOCKET_IFNAME", "nodes0")
    else:
        assert "['nodes0', 'nodes0']" in job.succeeds().output
