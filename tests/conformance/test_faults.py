"""Guarantees 5 and 6: faults never destroy a good checkpoint or restart a run, and bad input gets one message."""

import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch

from tests.conformance.rules import rule
from tests.jobs import assert_identical, load_last, metrics, saved_steps, snapshot, starts


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_a_bit(path):
    """Inside a tensor, where torch.load would not notice."""
    with zipfile.ZipFile(path) as archive:
        tensor = max((archive.read(name) for name in archive.namelist() if "/data/" in name), key=len)
    contents = bytearray(path.read_bytes())
    contents[contents.index(tensor) + len(tensor) // 2] ^= 4
    path.write_bytes(contents)
    torch.load(path, weights_only=True)


@pytest.mark.parametrize("damage", [truncate, flip_a_bit])
@rule("survives")
def test_a_damaged_checkpoint_is_skipped_and_kept(interrupted, unbroken, damage):
    damage(newest := interrupted.run / "checkpoints/step_00000015.pt")
    (interrupted.run / "checkpoints/step_final.pt").write_text("a stray file")
    output = interrupted.start().succeeds().output
    (interrupted.run / "checkpoints/step_final.pt").unlink()
    assert "step_00000015.pt is damaged" in output
    assert starts(interrupted.run)[-1]["step"] == 10
    assert newest.with_suffix(".damaged").exists()
    assert_identical(interrupted.run, unbroken(1))


@rule("survives")
def test_only_damaged_checkpoints_never_restart_the_run(interrupted):
    for path in (interrupted.run / "checkpoints").iterdir():
        truncate(path)
    before = snapshot(interrupted.run)
    interrupted.start(ranks=2).fails(2, "no checkpoint", "damaged")
    assert snapshot(interrupted.run) == before


@pytest.mark.parametrize("gone", ["deleted", "empty mount point", "dangling link"])
@rule("survives")
def test_checkpoints_that_cannot_be_seen_never_restart_the_run(interrupted, unbroken, gone):
    folder = interrupted.run / "checkpoints"
    elsewhere = folder.rename(interrupted.jobs.folder / "disk")
    if gone == "empty mount point":
        folder.mkdir()
    elif gone == "dangling link":
        folder.symlink_to(interrupted.jobs.folder / "unmounted")
    before = snapshot(interrupted.run)
    interrupted.start().fails(2, "checkpoints", "disk")
    assert snapshot(interrupted.run) == before

    if gone == "deleted":
        assert "starts again" in interrupted.start("--overwrite").succeeds().output
    else:
        elsewhere.replace(folder.resolve())
        interrupted.start().succeeds()
    assert_identical(interrupted.run, unbroken(1))


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.ci), 2])
@rule("survives")
@pytest.mark.template_in_ci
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


@rule("survives")
def test_a_second_job_in_the_same_folder_is_refused(smoke, unbroken):
    first = smoke.start(fault="pause:7")
    smoke.paused(1)
    before = snapshot(smoke.run)
    smoke.start(ranks=2).fails(2, "another job", str(smoke.run))
    assert snapshot(smoke.run) == before
    smoke.go()
    first.succeeds()
    assert_identical(smoke.run, unbroken(1))


@pytest.mark.each_script("all")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@rule("survives")
def test_one_nan_on_one_rank_skips_the_step_on_all(script, smoke, precision):
    flags = ("--precision", precision, "--save-every", 1, "--keep", 20, "--steps", 9)
    smoke.start(*flags, ranks=2, fault="nan:7-7").succeeds()
    assert saved_steps(smoke.run) == [1, 2, 3, 4, 5, 6, 8, 9]
    if script.is_copy:  # it may log no gradient norm, and have any optimiser
        return
    assert [line["step"] for line in metrics(smoke.run) if line.get("non_finite_steps")] == [7]
    state = load_last(smoke.run)["state"]
    counts = {float(moments["step"]) for part in state.values() for moments in part.get("state", {}).values()}
    assert counts == {8}


@pytest.mark.parametrize("steps", [20, 40], ids=["to the end", "beyond patience"])
@rule("survives")
def test_lasting_nan_stops_the_run_and_spares_the_checkpoints(smoke, steps):
    smoke.start("--steps", steps, "--save-every", 1, ranks=2, fault="nan:7-99").fails(1, "non-finite", "step 7")
    assert saved_steps(smoke.run) == [4, 5, 6]


@rule("survives")
def test_a_changed_setting_is_named(interrupted):
    before = snapshot(interrupted.run)
    interrupted.start("--seed", 5, "--global-batch", 7, ranks=2).fails(2, "--seed was 0, is now 5", "--global-batch")
    assert snapshot(interrupted.run) == before


@rule("survives")
def test_a_batch_per_rank_cannot_change_the_global_batch(smoke):
    smoke.start("--set", "batch_per_rank=6", "--steps", 2, ranks=2).succeeds()
    smoke.start("--set", "batch_per_rank=6", ranks=3).fails(2, "--global-batch was 12, is now 18")


@pytest.mark.ours
@pytest.mark.each_script("ci")
@rule("survives")
def test_changed_data_is_named_and_moved_data_is_not(script, smoke):
    data, moved = smoke.jobs.folder / "data", smoke.jobs.folder / "moved"
    script.write_data(data, seed=0)
    smoke.start("--data-dir", data, "--steps", 2).succeeds()
    data.rename(moved)
    smoke.start("--data-dir", moved, "--steps", 4).succeeds()
    script.write_data(moved, seed=1)
    smoke.start("--data-dir", moved).fails(2, "checksum", "the data that it began with")


@pytest.mark.ours
@pytest.mark.each_script("ci")
@rule("folder")
def test_more_steps_extend_a_run(smoke, unbroken):
    """Not asked of a user's script, whose schedule may have a fixed length."""
    shutil.copytree(unbroken(1), smoke.run)
    smoke.start("--steps", 25).succeeds()
    assert metrics(smoke.run)[:20] == metrics(unbroken(1))
    assert [line["step"] for line in metrics(smoke.run)] == list(range(1, 26))


@pytest.mark.parametrize(("first", "second"), [("fp32", "fp16"), ("fp16", "fp32")])
@rule("folder")
def test_resumes_in_another_precision(smoke, first, second):
    """As after a move between a CPU and a GPU: only one side has a loss scale."""
    smoke.start("--precision", first, "--steps", 4, "--save-every", 2).succeeds()
    (smoke.run / "checkpoints/step_00000004.pt").unlink()
    smoke.start("--precision", second, "--steps", 4).succeeds()
    assert [start["step"] for start in starts(smoke.run)] == [0, 2]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--stepz", 3], ["--stepz", "did you mean --steps"]),
        (["--ste", 3], ["--ste"]),
        (["--steps", "many"], ["--steps", "whole number"]),
        (["--steps", 0], ["--steps", "at least 1"]),
        (["--set", "kep=1"], ["kep", "did you mean keep"]),
        (["--config", "smoek"], ["smoek", "smoke"]),
        (["--run-dir", ""], ["--run-dir", "no value"]),
        (["--device", "cuda"], ["0 GPUs", "--device cpu"]),
        (["--global-batch", 1], ["--global-batch", "2 ranks"]),
        (["--run-dir", "job0.log/run"], ["job0.log/run"]),
    ],
    ids=lambda value: " ".join(map(str, value)),
)
@rule("refuses")
def test_bad_input_gets_one_message(smoke, flags, words):
    smoke.start(*flags, ranks=2).fails(2, *words)
    assert not smoke.run.exists()


@pytest.mark.each_script("ci")
@rule("refuses")
def test_missing_data_gets_one_message(script, smoke):
    job = smoke.start("--data-dir", "nowhere", ranks=2)
    if script.is_copy and job.wait() == 2 and "unknown argument --data-dir" in job.output:
        pytest.skip("the script has no --data-dir")
    job.fails(2, "nowhere")
    assert not smoke.run.exists()


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.each_script("ci")
@rule("refuses")
def test_a_checkpoint_cannot_run_code(evaluate, jobs):
    torch.save({"format": "quintet", "state": Trap()}, jobs.folder / "trap.pt")
    evaluate("--checkpoint", "trap.pt").fails(2, "trap.pt")
    assert not (jobs.folder / "unpickled").exists()
