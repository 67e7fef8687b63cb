"""wandb and TensorBoard, for real but offline."""

import json
import os
import re
import signal
import struct
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from common.runtime.trackers import WANDB_SECONDS
from tests.conformance.scripts import SCRIPTS, TEMPLATE
from tests.jobs import assert_identical, loopback_only, metrics
from tests.smoke import free_port


def wandb_records(path):
    """Those of an offline run's file: LevelDB's log format, in 32 KiB blocks, of wandb's protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pieces = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        position += -position % 32768 if -position % 32768 < 7 else 0
        length, kind = struct.unpack_from("<HB", data, position + 4)
        pieces, position = pieces + data[position + 7 : position + 7 + length], position + 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pieces)
            pieces = b""


def wandb_history(path):
    rows = [record.history.item for record in wandb_records(path)]
    return [{".".join(item.nested_key) or item.key: item.value_json for item in row} for row in rows if row]


def run_id(run):
    return json.loads((run / "run.json").read_text())["id"]


@pytest.fixture
def isolated(smoke):
    """Python with no network and no login. Without a namespace, the server's address is a closed port on loopback."""
    home = str(smoke.jobs.folder)
    base = {"HOME": home, "XDG_CONFIG_HOME": f"{home}/.config", "WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}"}
    base["NETRC"] = f"{home}/.netrc"
    return lambda *words, **env: smoke.jobs.start(*loopback_only(), sys.executable, *words, env=base | env)


@pytest.fixture
def start_isolated(smoke, isolated):
    return lambda *flags, fault=None, **env: isolated(*smoke.command(*flags, fault=fault), **env)


@pytest.mark.ci
def test_wandb_without_a_login_goes_offline_and_a_resume_joins_the_same_group(smoke, start_isolated, unbroken):
    job = start_isolated("--wandb", "--procs", 2, fault="pause:7", WANDB_MODE="")
    smoke.paused(2)
    os.killpg(job.pid, signal.SIGTERM)
    smoke.go()
    assert job.wait() == 128 + signal.SIGTERM
    assert "logs offline (nobody is logged in)" in job.output
    start_isolated("--wandb", "--procs", 2, WANDB_MODE="offline").succeeds()
    smoke.jobs.assert_none_left()

    files = sorted(smoke.run.glob("wandb/offline-*/*.wandb"))
    runs = [next(record.run for record in wandb_records(file) if record.HasField("run")) for file in files]
    assert len({run.run_id for run in runs}) == 2  # or the second would replace the first on sync
    assert [run.run_group for run in runs] == [run_id(smoke.run)] * 2
    logged = [(int(row["step"]), float(row["loss"])) for file in files for row in wandb_history(file) if "loss" in row]
    assert logged == [(line["step"], line["loss"]) for line in metrics(smoke.run)]
    assert_identical(smoke.run, unbroken(2))


@pytest.mark.ci
def test_a_broken_wandb_does_not_end_the_run(smoke, start_isolated, unbroken):
    assert "wandb failed" in start_isolated("--wandb", WANDB_MODE="no-such-mode").succeeds().output
    assert_identical(smoke.run, unbroken(1))


@pytest.mark.parametrize("script", [TEMPLATE, *(pytest.param(one, marks=pytest.mark.ci) for one in SCRIPTS)], ids=str)
def test_tensorboard_shows_each_step_once_after_a_kill(script, smoke):
    job = smoke.start("--tensorboard", fault="pause:13")
    smoke.paused(1)
    os.killpg(job.pid, signal.SIGKILL)
    smoke.start("--tensorboard").succeeds()
    events = EventAccumulator(str(smoke.run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 21))
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([m["loss"] for m in metrics(smoke.run)])
    assert bool(events.Tags()["images"]) == script.has_pictures


# The real wandb, offline. Only its attempt to connect is replaced, by the error that a time-out raises.
NO_SERVER = """
import runpy, sys, wandb
init = wandb.init

def init_without_network(mode, id, resume, settings, **rest):
    print("init", mode, id, resume, flush=True)
    if mode == "online":
        raise wandb.errors.CommError(f"no answer in {settings.init_timeout:g} s")
    return init(mode=mode, id=id, resume=resume, settings=settings, **rest)

wandb.init = init_without_network
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.ci
@pytest.mark.parametrize(
    ("command", "modes"),
    [
        ("login", ["online", "offline"]),
        ("offline", ["offline"]),
        pytest.param("disabled", ["disabled"], marks=pytest.mark.slow),
    ],
)
def test_what_wandbs_own_commands_set_is_followed(smoke, isolated, command, modes):
    (smoke.jobs.folder / "no_server.py").write_text(NO_SERVER)
    env = {"WANDB_MODE": ""}
    for words in (["login", "--no-verify", "a" * 40], *([[command]] if command != "login" else [])):
        isolated(
            "-c", "import os; del os.environ['WANDB_MODE']; from wandb.cli.cli import cli; cli()", *words
        ).succeeds()
    output = isolated("no_server.py", *smoke.command("--wandb", "--steps", 2), **env).succeeds().output
    assert re.findall(r"init (\w+)", output) == modes, output
    if command == "login":
        assert f"init online {run_id(smoke.run)} allow" in output
        assert f"logs offline (no answer in {WANDB_SECONDS} s)" in output


@pytest.mark.ci
def test_a_run_of_a_sweep_has_the_agents_id_and_a_folder_of_its_own(smoke, start_isolated):
    start_isolated("--wandb", "--steps", 2, WANDB_MODE="offline", WANDB_SWEEP_ID="s", WANDB_RUN_ID="first").succeeds()
    assert list(smoke.run.glob("first/wandb/offline-*/run-first.wandb"))
