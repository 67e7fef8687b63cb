"""wandb and TensorBoard, for real but offline."""

import json
import os
import signal
import struct
import sys
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from common.config import RunConfig
from common.trackers import WANDB_SECONDS, Trackers
from tests.conformance.scripts import SCRIPTS, TEMPLATE
from tests.jobs import assert_identical, loopback_only, metrics
from tests.smoke import free_port


def wandb_history(path):
    """The rows in an offline run's file: LevelDB's log format, in 32 KiB blocks, of wandb's protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pieces, rows = path.read_bytes(), 7, b"", []
    while position + 7 <= len(data):
        position += -position % 32768 if -position % 32768 < 7 else 0
        length, kind = struct.unpack_from("<HB", data, position + 4)
        pieces, position = pieces + data[position + 7 : position + 7 + length], position + 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            record, pieces = Record.FromString(pieces), b""
            rows.append({".".join(item.nested_key) or item.key: item.value_json for item in record.history.item})
    return [row for row in rows if row]


@pytest.fixture
def start_isolated(smoke):
    """With no network and no login. Without a namespace, the server's address is a closed port on loopback."""
    home = str(smoke.jobs.folder)
    base = {"HOME": home, "NETRC": f"{home}/.netrc", "WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}"}

    def start(*flags, fault=None, **env):
        return smoke.jobs.start(*loopback_only(), sys.executable, *smoke.command(*flags, fault=fault), env=base | env)

    return start


@pytest.mark.ci
def test_wandb_without_a_login_goes_offline_and_a_resume_continues_the_run(smoke, start_isolated, unbroken):
    job = start_isolated("--wandb", "--procs", 2, fault="pause:7", WANDB_MODE="")
    smoke.paused(2)
    os.killpg(job.pid, signal.SIGTERM)
    smoke.go()
    assert job.wait() == 128 + signal.SIGTERM
    assert "logs offline (nobody is logged in)" in job.output
    start_isolated("--wandb", "--procs", 2, WANDB_MODE="offline").succeeds()
    smoke.jobs.assert_none_left()

    files = sorted(smoke.run.glob("wandb/offline-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{json.loads((smoke.run / 'run.json').read_text())['id']}.wandb"] * 2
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


def test_a_server_that_does_not_answer_means_offline(monkeypatch, tmp_path, capsys):
    calls, rows = [], []

    def init(mode, settings, id, resume, **_):
        calls.append((mode, id, resume))
        if mode == "online":
            raise TimeoutError(f"no answer in {settings['init_timeout']} s")
        return SimpleNamespace(define_metric=lambda *_, **__: None, log=rows.append)

    monkeypatch.setattr("common.trackers.require", lambda _: SimpleNamespace(init=init, Settings=dict))
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_API_KEY", "made up")
    Trackers(RunConfig(wandb=True, run_dir=tmp_path), "id", 0).scalars(1, {"step": 1})
    assert calls == [("online", "id", "allow"), ("offline", "id", None)] and rows == [{"step": 1}]
    assert f"logs offline (no answer in {WANDB_SECONDS} s)" in capsys.readouterr().err
