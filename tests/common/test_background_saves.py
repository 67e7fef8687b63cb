"""A save that training does not wait for keeps the guarantees of one that it does."""

import errno
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

from common.checkpoint_file import read_checkpoint, write_checkpoint
from common.checkpoints import Checkpoints
from common.config import RunConfig
from common.errors import Failure
from common.runtime import background, signals
from common.runtime.signals import Stopped
from common.world import World
from tests.jobs import saved_steps


@pytest.fixture
def slow_disk(monkeypatch):
    """A write in a thread goes on only once the returned event is set."""
    release = threading.Event()
    save = torch.save

    def waiting_save(*args, **kwargs):
        assert threading.current_thread() is threading.main_thread() or release.wait(60)
        save(*args, **kwargs)

    monkeypatch.setattr(torch, "save", waiting_save)
    yield release
    release.set()
    background.wait()


class Counts:
    def __init__(self):
        self.seen = [1]

    def state_dict(self):
        return {"seen": self.seen}


def test_later_steps_do_not_reach_a_file_that_is_still_being_written(tmp_path, slow_disk):
    net = nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2)).to(memory_format=torch.channels_last)
    counts = Counts()
    weight = net[0].weight.detach().clone()
    Checkpoints(RunConfig(run_dir=tmp_path, save_every=1), World(), {}, net=net, counts=counts).save_if_due(
        1, wait=False
    )
    assert saved_steps(tmp_path) == []
    nn.init.zeros_(net[0].weight)
    counts.seen.append(2)
    slow_disk.set()
    background.wait()

    state = read_checkpoint(tmp_path / "checkpoints/step_00000001.pt")["state"]
    assert torch.equal(state["net"]["0.weight"], weight) and state["counts"] == {"seen": [1]}
    assert state["net"]["0.weight"].stride() == weight.stride()
    assert state["net"]._metadata == net.state_dict()._metadata


@pytest.mark.parametrize("stop", [0, 15], ids=["the last step", "a signal"])
def test_a_run_ends_only_when_all_its_files_are_written(tmp_path, slow_disk, monkeypatch, stop):
    cfg = RunConfig(run_dir=tmp_path, save_every=1, steps=9 if stop else 2)
    checkpoints = Checkpoints(cfg, World(), {}, net=nn.Linear(1, 1))
    checkpoints.save_if_due(1, wait=False)
    monkeypatch.setattr(signals, "_received", stop)
    threading.Timer(0.1, slow_disk.set).start()
    try:
        checkpoints.save_if_due(2, wait=False)
    except Stopped:
        assert stop
    assert saved_steps(tmp_path) == [1, 2]


@pytest.mark.parametrize("fault", ["No space left", "non-finite"])
def test_a_write_that_fails_ends_the_run_at_the_next_step_and_spares_the_old_files(tmp_path, monkeypatch, fault):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    net = nn.Linear(1, 1)
    checkpoints = Checkpoints(RunConfig(run_dir=tmp_path, save_every=2, keep=2), World(), {}, net=net)
    for step in (2, 4):
        checkpoints.save_if_due(step)
    if fault == "non-finite":
        nn.init.constant_(net.weight, torch.nan)
    else:
        monkeypatch.setattr(torch, "save", full_disk)
    checkpoints.save_if_due(6, wait=False)
    background._thread.join()
    with pytest.raises(Failure, match=fault):
        checkpoints.save_if_due(7, wait=False)
    assert saved_steps(tmp_path) == [2, 4] and not list(tmp_path.rglob("*.partial"))


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_a_checkpoint_is_read_from_the_disk_once(tmp_path):
    write_checkpoint(path := tmp_path / "c.pt", {"state": torch.ones(5_000_000)})
    read_checkpoint(path)  # this one also reads what torch imports
    before = bytes_read()
    read_checkpoint(path)
    assert 1 <= (bytes_read() - before) / path.stat().st_size < 1.1


OPENS = """
import runpy, sys
def note(event, arguments):
    if event == "open" and str(arguments[0]).endswith("step_00000015.pt"):
        print("opened the checkpoint", flush=True)
sys.addaudithook(note)
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.ci
def test_of_three_ranks_that_resume_one_reads_the_file(interrupted):
    (interrupted.jobs.folder / "opens.py").write_text(OPENS)
    output = interrupted.jobs.start("opens.py", *interrupted.command("--procs", 3)).succeeds().output
    assert output.count("opened the checkpoint") == 1
