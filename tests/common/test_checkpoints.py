import copy
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from common.checkpoint_file import DamagedCheckpoint, open_checkpoint, read_checkpoint, write_checkpoint
from common.checkpoints import Checkpoints
from common.config import RunConfig
from common.errors import Failure, InputError
from common.guard import StepGuard
from common.logger import Logger, trim_metrics
from common.runtime import signals
from common.runtime.files import atomic_write
from common.world import World
from tests.jobs import metrics


@pytest.fixture(autouse=True)
def _restore_signal_state(monkeypatch):
    monkeypatch.setattr(signals, "_deferred", False)


def test_no_flipped_bit_or_cut_changes_a_checkpoint_unnoticed(tmp_path):
    path, state = tmp_path / "c.pt", {"w": torch.arange(1.0, 9.0)}
    write_checkpoint(path, {"step": 7, "state": state})
    intact, noticed = path.read_bytes(), 0
    flips = [intact[:i] + bytes([intact[i] ^ bit]) + intact[i + 1 :] for i in range(len(intact)) for bit in (1, 16)]
    for damaged in flips + [intact[:length] for length in range(0, len(intact), 7)]:
        path.write_bytes(damaged)
        try:
            loaded = read_checkpoint(path)
        except DamagedCheckpoint:
            noticed += 1
        else:  # padding, or a time stamp
            assert loaded["step"] == 7 and torch.equal(loaded["state"]["w"], state["w"])
    assert noticed > len(intact) / 2


def test_a_newer_format_is_not_taken_for_damage(tmp_path):
    write_checkpoint(tmp_path / "checkpoints/step_00000002.pt", {"version": 99})
    with pytest.raises(InputError, match="upgrade Quintet"):
        Checkpoints(RunConfig(run_dir=tmp_path), World(), {}).resume()


def test_a_checkpoint_written_on_a_gpu_loads_on_the_cpu(tmp_path):
    """The only trace of the device in a file is its storages' location tag."""
    write_checkpoint(path := tmp_path / "c.pt", {"state": torch.ones(3)})
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:7"))
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(path)
    assert read_checkpoint(path)["state"].tolist() == [1, 1, 1]


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_best_is_the_lowest_score_across_resumes(tmp_path):
    for scores in ([3.0, 1.0, None, 2.0], [1.5, float("nan"), 4.0, 5.0]):
        checkpoints = Checkpoints(RunConfig(run_dir=tmp_path, save_every=4), World(), {}, net=nn.Linear(1, 1))
        for step, score in enumerate(scores, checkpoints.resume() + 1):
            checkpoints.save_if_due(step, score)
    assert step == 8 and read_checkpoint(tmp_path / "checkpoints/best.pt")["step"] == 2


class Counts:
    """A user's own stateful object, with a bug in its loading."""

    def __init__(self, counts):
        self.counts = counts

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["cuonts"]


@pytest.mark.parametrize(("counts", "warns"), [([np.int64(1)], False), (np.ones(2), True)])
def test_state_that_would_not_load_is_named_when_it_is_saved(tmp_path, capsys, counts, warns):
    Checkpoints(RunConfig(run_dir=tmp_path, steps=1), World(), {}, counts=Counts(counts)).save_if_due(1)
    assert ("cannot be resumed from, because it holds a numpy" in capsys.readouterr().err) == warns
    if not warns:
        assert read_checkpoint(tmp_path / "checkpoints/step_00000001.pt")["state"]["counts"] == {"counts": [1]}


def test_a_bug_in_a_users_loading_is_not_taken_for_another_scripts_checkpoint(tmp_path):
    cfg = RunConfig(run_dir=tmp_path, steps=1)
    Checkpoints(cfg, World(), {}, counts=Counts([1]), net=nn.Linear(1, 1)).save_if_due(1)
    with pytest.raises(KeyError, match="cuonts"):
        Checkpoints(cfg, World(), {}, counts=Counts([])).resume()
    for objects in ({"other": Counts([])}, {"net": nn.Linear(2, 1)}):
        with pytest.raises(InputError, match="does not fit this script's"):
            Checkpoints(cfg, World(), {}, **objects).resume()


def test_non_finite_weights_are_never_saved(tmp_path):
    net = nn.Linear(1, 1)
    nn.init.constant_(net.weight, torch.inf)
    with pytest.raises(Failure, match="non-finite"):
        Checkpoints(RunConfig(run_dir=tmp_path, steps=1), World(), {}, net=net).save_if_due(1)
    assert not list(tmp_path.rglob("*.pt"))


def test_optimiser_state_follows_a_change_of_memory_format(tmp_path):
    def step(net, optimizer):
        net(torch.arange(50.0).view(1, 2, 5, 5).sin()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    cfg, net = RunConfig(run_dir=tmp_path, steps=1), nn.Conv2d(2, 4, 3)
    other = copy.deepcopy(net).to(memory_format=torch.channels_last)
    pairs = [{"net": n, "optimizer": torch.optim.Adam(n.parameters(), 0.1, fused=True)} for n in (net, other)]
    step(**pairs[0])
    Checkpoints(cfg, World(), {}, **pairs[0]).save_if_due(1)
    Checkpoints(cfg, World(), {}, **pairs[1]).resume()
    for pair in pairs:
        step(**pair)
    torch.testing.assert_close(other.weight, net.weight)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("fused", [False, True])
def test_the_guard_clips_the_unscaled_gradient_and_skips_a_bad_one(precision, fused):
    weight = nn.Parameter(torch.zeros(2))
    guard = StepGuard(torch.optim.SGD([weight], lr=1, fused=fused), RunConfig(), World(precision=precision))
    guard.scale(weight @ torch.tensor([3.0, torch.inf])).backward()
    guard.step(1, max_norm=1)
    assert weight.tolist() == [0, 0]
    guard.scale(weight @ torch.tensor([3.0, 4.0])).backward()
    assert guard.step(2, max_norm=1).item() == 5
    assert weight.tolist() == pytest.approx([-0.6, -0.8], abs=1e-6)
    guard.scale(weight @ torch.tensor([3.0, 4.0])).backward()
    guard.step(3)
    assert weight.tolist() == pytest.approx([-3.6, -4.8], abs=1e-6)


def test_a_log_line_is_the_mean_of_its_finite_steps(tmp_path):
    log = Logger(RunConfig(run_dir=tmp_path, steps=7, log_every=3), World())
    with log.recording(0):
        for step, loss in enumerate([1.0, 2.0, 6.0, 4.0, torch.nan, 5.0, torch.inf], 1):
            log.add(step, loss=torch.tensor(loss), lr=step / 10)
    assert metrics(tmp_path) == [
        {"step": 3, "loss": 3.0, "lr": 0.3},
        {"step": 6, "loss": 4.5, "lr": 0.6, "non_finite_steps": 1},
        {"step": 7, "loss": None, "lr": 0.7, "non_finite_steps": 1},
    ]


@given(cut=st.integers(0, 130), done=st.integers(0, 22))
def test_trimming_keeps_exactly_the_whole_lines_up_to_the_step(tmp_path, cut, done):
    text = "".join(json.dumps({"step": step}) + "\n" for step in range(2, 22, 2))[:cut]
    (path := tmp_path / "metrics.jsonl").write_text(text)
    trim_metrics(path, done)
    assert path.read_text() == "".join(text.splitlines(keepends=True)[: min(text.count("\n"), done // 2)])


def test_a_large_checkpoint_is_mapped_for_use_and_still_verified(tmp_path, monkeypatch):
    monkeypatch.setattr("common.checkpoint_file.MAPPED_ABOVE_BYTES", 0)
    weights = torch.arange(1000.0)
    write_checkpoint(path := tmp_path / "large.pt", {"step": 1, "config": {}, "facts": {}, "state": {"w": weights}})
    saved = open_checkpoint(path)
    assert torch.equal(saved.state["w"], weights) and str(path) in Path("/proc/self/maps").read_text()
    contents = bytearray(path.read_bytes())
    contents[contents.index(weights.numpy().tobytes()) + 500] ^= 1
    (tmp_path / "damaged.pt").write_bytes(contents)
    with pytest.raises(InputError, match="damaged"):
        open_checkpoint(tmp_path / "damaged.pt")
