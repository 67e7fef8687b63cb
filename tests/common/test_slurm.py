"""The wrappers in slurm/ on a real SLURM. No script plays a part in these tests, so the template stands for all."""

import json
import re
import shutil
import sys
import time
from pathlib import Path

import pytest

from common.runtime.slurm import first_host
from tests.cluster import read_log, signal_when_paused, warn_and_compare
from tests.jobs import ROOT, assert_identical, saved_steps, starts, wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("slurm")]
SLOW = pytest.mark.slow  # for a variant of a case that CI has


@pytest.mark.parametrize(
    ("wrapper", "options", "ranks", "scancel"),
    [
        pytest.param("train.sbatch", "--nodes=2 --gpus-per-node=2 --cpus-per-gpu=1", 4, "--signal=USR1", marks=SLOW),
        ("torchrun.sbatch", "--nodes=2 --gpus-per-node=1", 2, "--signal=USR1"),
    ],
)
def test_each_wrapper_requeues(cluster, submit, smoke, unbroken, wrapper, options, ranks, scancel):
    warn_and_compare(cluster, submit, smoke, unbroken, wrapper, options, ranks, scancel)


@pytest.mark.slow
def test_a_job_that_a_more_urgent_one_displaces_ends_identical(cluster, submit, smoke, unbroken):
    job = submit("train.sbatch", "--nodes=2", "--workers", 1, fault="pause:7")
    urgent = ["sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true"]
    smoke.paused(2, lambda: read_log(smoke.jobs.folder))
    cluster(*urgent)
    wait_until(lambda: "PREEMPTION" in read_log(smoke.jobs.folder))
    time.sleep(2)
    smoke.go()
    log = cluster.wait(job, smoke.jobs.folder)
    assert cluster.field(job, "JobState") + cluster.field(job, "Restarts") == ["COMPLETED", "1"], log
    assert [start["step"] for start in starts(smoke.run)] == [0, 7]
    assert_identical(smoke.run, unbroken(2))


@pytest.mark.parametrize("scancel", ["", pytest.param("--signal=INT", marks=SLOW)], ids=["TERM", "INT"])
def test_a_cancelled_job_saves_and_stays_cancelled(cluster, submit, smoke, scancel):
    job = submit("train.sbatch", "--nodes=2", "--workers", 1, fault="pause:7")
    signal_when_paused(cluster, smoke, 2, "scancel", *scancel.split(), job)
    log = cluster.wait(job, smoke.jobs.folder)
    assert cluster.field(job, "Restarts") == ["0"] and cluster.field(job, "JobState") != ["COMPLETED"]
    smoke.jobs.assert_none_left()
    assert saved_steps(smoke.run)[-1] == 7, log


def test_a_refused_requeue_says_how_to_go_on(cluster, submit, smoke):
    job = submit("train.sbatch", "--no-requeue", fault="pause:7")
    signal_when_paused(cluster, smoke, 1, "scancel", "--signal=USR1", job)
    assert "Submit the same command again" in cluster.wait(job, smoke.jobs.folder)
    assert saved_steps(smoke.run)[-1] == 7


@pytest.mark.slow
def test_a_warning_during_start_up_requeues_too(cluster, submit, smoke):
    job = submit("train.sbatch", "", fault="pause:7")

    def importing():
        commands = [Path(f"/proc/{pid}/cmdline") for pid in smoke.jobs.processes()]
        return any(b"".join(path.read_bytes().split(b"\0")[1:2]).endswith(b"inject.py") for path in commands)

    wait_until(lambda: _quietly(importing))
    cluster("scancel", "--signal=USR1", job)
    wait_until(lambda: "stopped by SIGUSR1" in read_log(smoke.jobs.folder))
    smoke.go()
    log = cluster.wait(job, smoke.jobs.folder)
    assert cluster.field(job, "JobState") + cluster.field(job, "Restarts") == ["COMPLETED", "1"], log


def _quietly(look):
    try:
        return look()
    except OSError:  # the process has just ended
        return False


def test_a_rank_that_raises_fails_the_job(cluster, submit, smoke):
    job = submit("train.sbatch", "--nodes=2", fault="raise:7")
    log = cluster.wait(job, smoke.jobs.folder)
    assert cluster.field(job, "JobState") == ["FAILED"]
    assert log.count("Traceback") == 1 and "the injected fault" in log, log


def test_requeueing_the_last_array_task_leaves_the_other_alone(cluster, submit, smoke, unbroken):
    """The last task's SLURM_JOB_ID is the array's own."""
    folder = smoke.jobs.folder
    (folder / "sweep.txt").write_bytes("\ufeff# ranks\r\n--procs 1\r\n\r\n--procs 2\r\n".encode())
    command = smoke.command("--device", "cpu", "--run-dir", "run{task}", fault="pause:7")
    job = cluster.submit(folder, "--array=0-1", ROOT / "slurm/array.sbatch", "--sweep", "sweep.txt", *command)
    logs = [folder / f"run{task}/metrics.jsonl" for task in (0, 1)]
    wait_until(
        lambda: all(log.exists() and log.read_text().count("\n") == 7 for log in logs), 180, lambda: read_log(folder)
    )
    signal_when_paused(cluster, smoke, 2, "scancel", "--signal=USR1", f"{job}_1")
    log = cluster.wait(job, folder)
    assert cluster.field(job, "JobState") == ["COMPLETED"] * 2, log
    assert [[start["step"] for start in starts(folder / f"run{task}")] for task in (0, 1)] == [[0], [0, 7]]
    assert_identical(folder / "run1", unbroken(2))


def test_a_batch_shell_without_srun_runs_one_rank(cluster, smoke, unbroken):
    command = " ".join(map(str, [sys.executable, *smoke.command("--device", "cpu")]))
    job = cluster.submit(smoke.jobs.folder, "--nodes=2 --ntasks=4", f"--wrap={command}")
    assert "without srun only the first is used" in cluster.wait(job, smoke.jobs.folder)
    assert_identical(smoke.run, unbroken(1))


# The real launcher under the real srun. Only CUDA is pretend: it counts the GPUs that SLURM made visible.
GPU_PROBE = """
import common.launch, os, types, torch, torch.distributed as dist
from common.config import Options
from common.launch import launch

visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
identity = lambda device: f"node {os.environ['SLURM_NODEID']} gpu {visible[device.index]}"
torch.cuda.device_count = lambda: len(visible)
torch.cuda.set_device = identity
common.launch.why_unusable = lambda gpus: None
torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(uuid=identity(device))
start = dist.init_process_group
dist.init_process_group = lambda backend, **rest: start("gloo", **rest)
launch(lambda cfg, world: world.print(world.gather(identity(world.device))), Options(precision="fp32"))
"""


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--gpus-per-node=2", "['node 0 gpu 0', 'node 0 gpu 1']"),
        ("--ntasks=2 --gpus-per-task=1", "['node 0 gpu 0', 'node 0 gpu 1']"),
        ("--ntasks=2 --gpus-per-node=1", "error: several tasks got the same GPU"),
        ("--ntasks=3 --gpus-per-node=2", "error: more ranks than GPUs"),
    ],
)
def test_each_rank_gets_its_own_gpu_or_a_message(cluster, tmp_path, options, expected):
    (tmp_path / "probe.py").write_text(GPU_PROBE)
    log = cluster.wait(
        cluster.submit(tmp_path, f"--nodes=1 {options}", ROOT / "slurm/train.sbatch", "probe.py"), tmp_path
    )
    assert log.count(expected) == 1 and "Traceback" not in log, log


@pytest.mark.parametrize("has_venv", [False, True])
def test_array_flags_stay_text_and_the_projects_python_is_used(cluster, tmp_path, has_venv):
    project = tmp_path / "my project"
    (project / ".venv/bin").mkdir(parents=True)
    if has_venv:
        (project / ".venv/bin/python").symlink_to(sys.executable)
    (project / "echo.py").write_text(
        "import json, sys; json.dump([sys.executable, *sys.argv[1:]], open(sys.argv[1], 'w'))"
    )
    (tmp_path / "sweep.txt").write_text("--a 'two words' $(touch hacked) *\n--b={task}\n")
    command = [ROOT / "slurm/array.sbatch", "--sweep", "sweep.txt", project / "echo.py", "{task}-of-{tasks}"]
    log = cluster.wait(cluster.submit(tmp_path, "--array=0-1", *command), tmp_path)
    assert (tmp_path / "1-of-2").exists(), log
    first, second = (json.loads((tmp_path / f"{task}-of-2").read_text()) for task in (0, 1))
    assert Path(first[0]).parent == (project / ".venv/bin" if has_venv else Path(sys.executable).parent)
    assert (first[2:], second[2:]) == (["--a", "two words", "$(touch", "hacked)", "*"], ["--b=1"])


@pytest.mark.parametrize("nodes", ["gpu07", "gpu[07-09,12],fat1", "a,b[1-2]", "r[1-2]n[003,5]", "127.0.0.[1-2]"])
def test_the_first_node_is_the_one_that_scontrol_names(cluster, nodes):
    assert first_host(nodes) == cluster("scontrol", "show", "hostnames", nodes).split()[0]


# SLURM 23.11's srun, as far as it matters here: it dies if the two variables differ.
NEWER_SRUN = """#!/bin/bash
if [[ ${SLURM_TRES_PER_TASK:-} =~ cpu[=:]([0-9]+) && ${BASH_REMATCH[1]} != "$SLURM_CPUS_PER_TASK" ]]; then
    echo "srun: fatal: cpus-per-task set by two different environment variables"; exit 1
fi
exec SRUN "$@"
"""
REPORT = "import os; print('task', os.environ['SLURM_PROCID'], 'of', os.environ['SLURM_STEP_NUM_TASKS'])"


def test_cpus_per_task_works_with_the_variables_of_newer_slurm(cluster, tmp_path):
    (tmp_path / "srun").write_text(NEWER_SRUN.replace("SRUN", shutil.which("srun")))
    (tmp_path / "srun").chmod(0o755)
    (tmp_path / "site.sh").write_text(f"PATH={tmp_path}:$PATH; export SLURM_TRES_PER_TASK=cpu=4")
    (tmp_path / "report.py").write_text(REPORT)
    options = "--nodes=1 --gpus-per-node=2 --cpus-per-task=4 --export=ALL,QUINTET_SITE=site.sh"
    log = cluster.wait(cluster.submit(tmp_path, options, ROOT / "slurm/train.sbatch", "report.py"), tmp_path)
    assert "task 0 of 2" in log and "task 1 of 2" in log, log


WORLD = """
from common.config import Options
from common.launch import launch
launch(lambda cfg, world: world.print(f"ranks: {world.gather(world.rank)}"), Options(device="cpu"))
"""


@pytest.mark.parametrize(
    "job",
    [
        f"--nodes=1 --gpus-per-node=2 --cpus-per-gpu=1 {ROOT}/slurm/train.sbatch world.py",
        "--nodes=1 --ntasks=2 --wrap='exec srun python world.py'",
    ],
    ids=["our wrapper", "a user's own"],
)
def test_a_job_submitted_from_an_interactive_shell_is_one_job(cluster, tmp_path, job):
    (tmp_path / "world.py").write_text(WORLD)
    shell = ["srun", "--ntasks=1", "--pty", "bash", "-c", f"sbatch --parsable --output=slurm.log {job} >id"]
    cluster(sys.executable, "-c", f"import pty; pty.spawn({shell})", folder=tmp_path)
    log = cluster.wait((tmp_path / "id").read_text().strip(), tmp_path)
    assert re.findall("ranks: .*", log) == ["ranks: [0, 1]"], log


@pytest.mark.parametrize(
    ("wrapper", "expected"), [("torchrun.sbatch", "ranks: [0, 1, 2]"), ("train.sbatch", "use slurm/torchrun.sbatch")]
)
def test_nodes_with_different_numbers_of_gpus_work_or_get_advice(cluster, tmp_path, wrapper, expected):
    (tmp_path / "world.py").write_text(WORLD)
    log = cluster.wait(cluster.submit(tmp_path, "--nodes=2 --gpus=3", ROOT / "slurm" / wrapper, "world.py"), tmp_path)
    assert expected in log, log


def container_site(folder):
    """A site file whose "container" has Python, but no scontrol."""
    (folder / "site.sh").write_text(f"container=(env PATH={Path(sys.executable).parent})")
    return "--export=ALL,QUINTET_SITE=site.sh"


@pytest.mark.parametrize("in_container", [pytest.param(False, marks=SLOW), True], ids=["plain", "in a container"])
def test_a_job_that_is_preempted_with_a_grace_time_is_requeued(cluster, submit, smoke, unbroken, in_container):
    site = container_site(smoke.jobs.folder) if in_container else ""
    job = submit("train.sbatch", f"--nodes=2 --partition=graceful {site}", fault="pause:7")
    urgent = ["sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true"]
    smoke.paused(2, lambda: read_log(smoke.jobs.folder))
    cluster(*urgent)
    wait_until(lambda: cluster.field(job, "PreemptTime") != ["None"])
    time.sleep(2)
    smoke.go()
    log = cluster.wait(job, smoke.jobs.folder)
    assert cluster.field(job, "JobState") + cluster.field(job, "Restarts") == ["COMPLETED", "1"], log
    assert [start["step"] for start in starts(smoke.run)] == [0, 7]
    assert_identical(smoke.run, unbroken(2))


WAITS = """
import os, time
from pathlib import Path
from common.runtime import slurm
from common.config import Options
from common.launch import launch
from helper import VERSION

def command(cfg, world):
    start = os.environ.get("SLURM_RESTART_COUNT", "0")
    beside = Path(__file__).with_name("a.txt").read_text()
    world.print(f"start {start} runs the old script and the {VERSION} helper, with {beside}")
    if start == "0" and world.rank == 1:
        slurm.note_progress()
    world.max(0)
    Path(f"waiting.{start}").touch()
    time.sleep(300)

launch(command, Options(device="cpu"))
"""


@pytest.mark.parametrize("in_container", [False, pytest.param(True, marks=SLOW)], ids=["plain", "in a container"])
def test_a_job_runs_its_own_copy_of_the_code_and_requeues_only_after_progress(cluster, tmp_path, in_container):
    (tmp_path / "waits.py").write_text(WAITS)
    (tmp_path / "helper.py").write_text("VERSION = 'old'")
    (tmp_path / "a.txt").write_text("its data")
    options = ["--nodes=2", "--output=slurm.log", *([container_site(tmp_path)] if in_container else [])]
    if in_container:  # sbatch itself: the copy is made at the first start
        job = cluster.submit(tmp_path, " ".join(options), ROOT / "slurm/train.sbatch", "waits.py")
        wait_until((tmp_path / "waiting.0").exists, explain=lambda: read_log(tmp_path))
    else:
        words = (*options, "--begin=now+3", ROOT / "slurm/train.sbatch", "waits.py")
        job = cluster(ROOT / "slurm/submit", *words, folder=tmp_path).split()[-1]
    (tmp_path / "waits.py").write_text(WAITS.replace("old script", "new script"))
    (tmp_path / "helper.py").write_text("VERSION = 'newer'")

    for start in (0, 1):
        wait_until((tmp_path / f"waiting.{start}").exists, explain=lambda: read_log(tmp_path))
        cluster("scancel", "--signal=USR1", job)
    log = cluster.wait(job, tmp_path)
    assert log.count("runs the old script and the old helper, with its data") == 2, log
    assert cluster.field(job, "Restarts") == ["1"] and "saved no work" in log, log


def test_part_of_an_array_keeps_its_shards(cluster, tmp_path):
    (tmp_path / "touch.py").write_text("import sys; open(sys.argv[1], 'w')")

    def shards(array, *flags):
        for old in tmp_path.glob("*-of-*"):
            old.unlink()
        command = [ROOT / "slurm/array.sbatch", *flags, "touch.py", "{task}-of-{tasks}"]
        cluster.wait(cluster.submit(tmp_path, f"--array={array}", *command), tmp_path)
        return sorted(path.name for path in tmp_path.glob("*-of-*"))

    assert shards("1,3") == [] and "--tasks N" in read_log(tmp_path)
    assert shards("0-3") == [f"{task}-of-4" for task in range(4)]
    assert shards("0,2") == ["0-of-4", "2-of-4"]
    assert shards("0") == ["0-of-4"]
    assert shards("1", "--tasks", 2) == ["1-of-2"]
