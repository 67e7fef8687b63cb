"""Guarantees 5 and 6: faults never destroy a good checkpoint or restart a run, and bad input gets one message."""

import shlex
import shutil
import subprocess
import sys

import pytest
import torch

from tests.conformance.conftest import once
from tests.jobs import assert_identical, load_last, metrics, saved_steps, snapshot, starts


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_a_bit(path):
    """Inside a tensor, where torch.load would not notice."""
    state = next(iter(torch.load(path, weights_only=True)["state"].values()))
    tensor = max(state.values(), key=torch.numel)
    contents = bytearray(path.read_bytes())
    contents[contents.index(bytes(tensor.untyped_storage())) + 1] ^= 4
    path.write_bytes(contents)
    torch.load(path, weights_only=True)


@pytest.mark.parametrize("damage", [truncate, once(flip_a_bit)])
def test_a_damaged_checkpoint_is_skipped_and_kept(interrupted, unbroken, damage):
    damage(newest := interrupted.run / "checkpoints/step_00000015.pt")
    (interrupted.run / "checkpoints/step_final.pt").write_text("a stray file")
    output = interrupted.start().succeeds().output
    (interrupted.run / "checkpoints/step_final.pt").unlink()
    assert "step_00000015.pt is damaged" in output
    assert starts(interrupted.run)[-1]["step"] == 10
    assert newest.with_suffix(".damaged").exists()
    assert_identical(interrupted.run, unbroken(1))


def test_only_damaged_checkpoints_never_restart_the_run(interrupted):
    for path in (interrupted.run / "checkpoints").iterdir():
        truncate(path)
    before = snapshot(interrupted.run)
    interrupted.start(ranks=2).fails(2, "no checkpoint", "damaged")
    assert snapshot(interrupted.run) == before


@pytest.mark.parametrize("ranks", [once(1), 2])
def test_a_full_disk_keeps_the_old_checkpoints(interrupted, unbroken, ranks):
    """On a real file system, with room for the log but for only half a checkpoint."""
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    folder, run = interrupted.jobs.folder, interrupted.run
    if not shutil.which("unshare") or subprocess.run([*unshare, f"mount -t tmpfs none {folder}"]).returncode:
        pytest.skip("this user may not mount a tmpfs")
    run.rename(folder / "before")
    run.mkdir()
    before = {path.name: path.read_bytes() for path in (folder / "before/checkpoints").iterdir()}
    spare = len(before["step_00000015.pt"]) // 2
    shrink = f"mount -o remount,size=$(($(df --output=used -B1 run | tail -1) + {spare})) run"
    train = shlex.join(map(str, [sys.executable, *interrupted.command("--procs", ranks)]))
    steps = f"mount -t tmpfs none run && cp -r before/. run && {shrink} && {train}; s=$?; cp -r run after; exit $s"
    interrupted.jobs.start(*unshare, steps).fails(1, "No space left", "checkpoints")
    assert {path.name: path.read_bytes() for path in (folder / "after/checkpoints").iterdir()} == before

    (folder / "after").replace(run)
    interrupted.start().succeeds()
    assert_identical(run, unbroken(1))


def test_a_second_job_in_the_same_folder_is_refused(smoke, unbroken):
    first = smoke.start(fault="pause:7")
    smoke.paused(1)
    before = snapshot(smoke.run)
    smoke.start(ranks=2).fails(2, "another job", str(smoke.run))
    assert snapshot(smoke.run) == before
    smoke.go()
    first.succeeds()
    assert_identical(smoke.run, unbroken(1))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_one_nan_on_one_rank_skips_the_step_on_all(smoke, precision):
    flags = ("--precision", precision, "--save-every", 1, "--keep", 20, "--steps", 9)
    smoke.start(*flags, ranks=2, fault="nan:7-7").succeeds()
    assert [line["step"] for line in metrics(smoke.run) if line.get("non_finite_steps")] == [7]
    assert saved_steps(smoke.run) == [1, 2, 3, 4, 5, 6, 8, 9]
    state = load_last(smoke.run)["state"]
    counts = {float(moments["step"]) for part in state.values() for moments in part.get("state", {}).values()}
    assert counts == {8}


@pytest.mark.parametrize("steps", [20, once(40)], ids=["to the end", "beyond patience"])
def test_lasting_nan_stops_the_run_and_spares_the_checkpoints(smoke, steps):
    smoke.start("--steps", steps, "--save-every", 1, ranks=2, fault="nan:7-99").fails(1, "non-finite", "step 7")
    assert saved_steps(smoke.run) == [4, 5, 6]


def test_a_changed_setting_is_named(interrupted):
    before = snapshot(interrupted.run)
    interrupted.start("--seed", 5, "--global-batch", 7, ranks=2).fails(2, "--seed was 0, is now 5", "--global-batch")
    assert snapshot(interrupted.run) == before


def test_a_batch_per_rank_cannot_change_the_global_batch(smoke):
    smoke.start("--batch-per-rank", 6, "--steps", 2, ranks=2).succeeds()
    smoke.start("--batch-per-rank", 6, ranks=3).fails(2, "--global-batch was 12, is now 18")


def test_changed_data_is_named_and_moved_data_is_not(script, smoke):
    data, moved = smoke.jobs.folder / "data", smoke.jobs.folder / "moved"
    script.write_data(data, seed=0)
    smoke.start("--data-dir", data, "--steps", 2).succeeds()
    data.rename(moved)
    smoke.start("--data-dir", moved, "--steps", 4).succeeds()
    script.write_data(moved, seed=1)
    smoke.start("--data-dir", moved).fails(2, "checksum", "the data that it began with")


def test_more_steps_extend_a_run(smoke, unbroken):
    shutil.copytree(unbroken(1), smoke.run)
    smoke.start("--steps", 25).succeeds()
    assert metrics(smoke.run)[:20] == metrics(unbroken(1))
    assert [line["step"] for line in metrics(smoke.run)] == list(range(1, 26))


@pytest.mark.parametrize(("first", "second"), [("fp32", "fp16"), ("fp16", "fp32")])
def test_resumes_in_another_precision(smoke, first, second):
    """As after a move between a CPU and a GPU: only one side has a loss scale."""
    smoke.start("--precision", first, "--steps", 2).succeeds()
    smoke.start("--precision", second, "--steps", 4).succeeds()
    assert [start["step"] for start in starts(smoke.run)] == [0, 2]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--stepz", 3], ["--stepz", "did you mean --steps"]),
        once(["--ste", 3], ["--ste"]),
        once(["--steps", "many"], ["--steps", "whole number"]),
        once(["--steps", 0], ["--steps", "at least 1"]),
        once(["--set", "kep=1"], ["kep", "did you mean keep"]),
        (["--config", "smoek"], ["smoek", "smoke"]),
        (["--data-dir", "nowhere"], ["nowhere", "does not exist"]),
        once(["--data-dir", ""], ["--data-dir", "no value"]),
        once(["--device", "cuda"], ["0 GPUs", "--device cpu"]),
        (["--global-batch", 1], ["--global-batch", "2 ranks"]),
        (["--run-dir", "job0.log/run"], ["job0.log/run"]),
    ],
    ids=lambda value: " ".join(map(str, value)),
)
def test_bad_input_gets_one_message(smoke, flags, words):
    smoke.start(*flags, ranks=2).fails(2, *words)
    assert not smoke.run.exists()


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_a_checkpoint_cannot_run_code(script, jobs):
    torch.save({"format": "quintet", "state": Trap()}, jobs.folder / "trap.pt")
    jobs.start(script.path, "evaluate", "--checkpoint", "trap.pt").fails(2, "trap.pt")
    assert not (jobs.folder / "unpickled").exists()
