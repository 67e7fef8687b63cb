"""Running a study: moved runs, milestones, branches, named folders, the batch log and the profiler."""

import json
import re
import shutil

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from common.checkpoint_file import open_checkpoint
from common.cli import parse
from common.config import RunConfig
from common.errors import InputError
from common.runtime.run_folder import with_fields
from tests.conformance.scripts import HOLO, SCRIPTS, TEMPLATE
from tests.edits import edited
from tests.jobs import assert_same_state, load_last, metrics, saved_steps, snapshot, starts
from tests.samples import write_classes

EACH_SCRIPT = [TEMPLATE, *(pytest.param(one, marks=pytest.mark.ci) for one in SCRIPTS)]


def config_of(*words):
    def train(cfg: RunConfig, world):
        pass

    return parse([train], {"small": {"seed": 4}}, argv=list(map(str, words)), run_name="x")[1]


def test_the_config_of_a_copied_run_trains_the_copy(smoke, jobs):
    write_classes(smoke.run / "data")
    smoke.start("--data-dir", smoke.run / "data").succeeds()
    copy = shutil.copytree(smoke.run, jobs.folder / "copy")
    original = snapshot(smoke.run)
    jobs.start(TEMPLATE.path, "--config", "copy/config.yaml", "--steps", 40).succeeds()
    assert snapshot(smoke.run) == original
    assert saved_steps(copy) == [30, 35, 40]
    assert yaml.safe_load((copy / "config.yaml").read_text())["data_dir"] == str(copy / "data")


def test_a_moved_run_finds_the_data_inside_it(smoke, jobs):
    write_classes(smoke.run / "data")
    smoke.start("--data-dir", smoke.run / "data").succeeds()
    moved = smoke.run.rename(jobs.folder / "moved")
    jobs.start(TEMPLATE.path, "evaluate", "--config", "moved/config.yaml").succeeds()
    assert (moved / "eval.json").exists() and not smoke.run.exists()
    assert open_checkpoint(moved).config["run_dir"] == str(moved)


def test_a_users_own_config_yaml_keeps_its_run_dir(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "config.yaml").write_text(f"run_dir: {tmp_path}/elsewhere")
    assert config_of("--config", tmp_path / "config.yaml").run_dir == tmp_path / "elsewhere"


def test_milestones_stay_even_when_a_resume_forgets_the_flag(smoke):
    smoke.start("--keep-every", 4, "--keep", 2, "--steps", 15).succeeds()
    assert saved_steps(smoke.run) == [4, 8, 12, 15]
    smoke.start("--keep", 2, "--steps", 30).succeeds()
    assert saved_steps(smoke.run) == [4, 8, 12, 25, 30]


@pytest.mark.parametrize("folder", ["branch", "{lr}"])
def test_a_branch_resumes_after_its_parent_has_moved(jobs, unbroken, folder):
    def branch(parent, steps):
        flags = ("--branch-from", f"{parent}/checkpoints/step_00000010.pt", "--lr", "1e-3", "--run-dir", folder)
        return jobs.start(TEMPLATE.path, *flags, "--steps", steps)

    for name in ("parent", "other"):
        shutil.copytree(unbroken(1), jobs.folder / name)
    branch("parent", 11).succeeds()
    branch("other", 12).fails(2, "--branch-from was")
    (jobs.folder / "parent").rename(jobs.folder / "moved")
    branch("parent", 12).succeeds()
    branch("moved", 13).succeeds()
    run = jobs.folder / folder.format(lr=0.001)
    assert [start["step"] for start in starts(run)] == [10, 11, 12] and len(metrics(run)) == 13


@pytest.mark.parametrize("script", EACH_SCRIPT, ids=str)
def test_a_branch_with_no_change_ends_as_its_parent(script, jobs, unbroken):
    parent = shutil.copytree(unbroken(1), jobs.folder / "parent")
    before = snapshot(parent)
    branch = ("--branch-from", "parent/checkpoints/step_00000010.pt", "--run-dir", "branch")
    jobs.start(script.path, *branch).succeeds()
    assert snapshot(parent) == before
    assert [start["step"] for start in starts(jobs.folder / "branch")] == [10]
    assert_same_state(load_last(jobs.folder / "branch")["state"], load_last(parent)["state"])
    assert metrics(jobs.folder / "branch") == metrics(parent)

    shutil.rmtree(parent / "checkpoints")
    assert "is finished" in jobs.start(script.path, *branch).succeeds().output


@pytest.mark.parametrize("script", [TEMPLATE, pytest.param(HOLO, marks=pytest.mark.ci)], ids=["scheduler", "plateau"])
def test_a_branch_takes_its_own_learning_rate_and_its_parents_moments(script, jobs, unbroken):
    parent = unbroken(1)
    lr = yaml.safe_load((parent / "config.yaml").read_text())["lr"]
    flags = ("--branch-from", parent / "checkpoints/step_00000015.pt", "--lr", lr / 4, "--keep", 9, "--procs", 2)
    output = jobs.start(script.path, *flags, "--run-dir", "branch").succeeds().output
    assert f"--lr was {lr}, is now {lr / 4}" in output
    assert metrics(jobs.folder / "branch")[15]["lr"] == pytest.approx(metrics(parent)[15]["lr"] / 4)
    first, theirs = (torch.load(run / "checkpoints/step_00000015.pt") for run in (jobs.folder / "branch", parent))
    assert_same_state(first["state"]["optimizer"]["state"], theirs["state"]["optimizer"]["state"])


@pytest.mark.parametrize(("flags", "expected"), [(["--pace", 0.002], 0.002), (["--blur", 0.003], 0.003)])
def test_a_branch_finds_its_constant_learning_rate_under_any_name(jobs, flags, expected):
    fields = '    pace: float = option(3e-3, "rate")\n    blur: float = option(1.0, "idle")\n    lr: float'
    source = edited(
        TEMPLATE.path.read_text(),
        ("    lr: float", fields),
        ("cfg.lr, fused=True", "cfg.pace, fused=True"),
        ("    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, cosine_decay)\n", ""),
        (", scheduler=scheduler", ""),
        ("        scheduler.step()\n", ""),
    )
    (jobs.folder / "mine.py").write_text(source)
    jobs.start("mine.py", "--config", "smoke", "--steps", 2, "--run-dir", "parent").succeeds()
    jobs.start("mine.py", "--branch-from", "parent", "--steps", 3, *flags, "--run-dir", "branch").succeeds()
    assert metrics(jobs.folder / "branch")[-1]["lr"] == pytest.approx(expected)


def test_a_branch_takes_its_own_optimiser_settings(jobs, unbroken):
    source = edited(TEMPLATE.path.read_text(), ("cfg.lr, fused=True", "cfg.lr, weight_decay=0.5, fused=True"))
    (jobs.folder / "train_template.py").write_text(source)
    jobs.start("train_template.py", "--branch-from", unbroken(1), "--steps", 21, "--run-dir", "branch").succeeds()
    assert load_last(jobs.folder / "branch")["state"]["optimizer"]["param_groups"][0]["weight_decay"] == 0.5


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], ["step 20", "more --steps"]),
        (["--steps", 30, "--width", 5], ["does not fit", "parent's networks"]),
        (["--branch-from", "nowhere"], ["--branch-from nowhere does not exist"]),
    ],
)
def test_a_branch_that_cannot_be_says_why(jobs, unbroken, flags, words):
    jobs.start(TEMPLATE.path, "--branch-from", unbroken(1), "--run-dir", "branch", *flags).fails(2, *words)
    assert not saved_steps(jobs.folder / "branch")


def test_a_branch_never_trains_in_its_parents_folder(jobs, unbroken):
    parent = shutil.copytree(unbroken(1), jobs.folder / "parent")
    flags = ("--config", "parent/config.yaml", "--branch-from", "parent", "--steps", 30)
    jobs.start(TEMPLATE.path, *flags).fails(2, "different run", "another --run-dir")
    assert saved_steps(parent) == saved_steps(unbroken(1))


def test_run_dir_takes_fields(tmp_path, capsys):
    cfg = config_of("--config", "small", "--run-dir", "runs/{config}-{global-batch}-{seed:03d}", "--global-batch", 7)
    assert str(cfg.run_dir) == "runs/small-7-004"
    (tmp_path / "{seed}").mkdir()
    assert config_of("--run-dir", tmp_path / "{seed}").run_dir == tmp_path / "{seed}"
    assert str(config_of("--run-dir", "a{quux}{}").run_dir) == "a{quux}{}" and "stays" in capsys.readouterr().err
    for run_dir, message in {"{sede}": "did you mean seed", "{seed:s}": "cannot be written as"}.items():
        with pytest.raises(SystemExit):
            config_of("--run-dir", run_dir)
        assert message in capsys.readouterr().err


@given(value=st.text("./a{}", min_size=1), template=st.text("{}:x.0"))
def test_a_fields_value_never_leaves_its_folder(tmp_path, value, template):
    run_dir = with_fields(tmp_path / "{x}", {"x": value})
    assert run_dir.parent == tmp_path and run_dir.name != ".."
    try:
        assert with_fields(tmp_path / f"a{template}", {"x": (1, 2)}).parent == tmp_path
    except InputError as error:
        assert "--run-dir" in str(error)


def test_each_run_of_a_sweep_agent_has_its_own_folder(monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "abc")
    assert str(config_of("--run-dir", "runs/a").run_dir) == "runs/a"
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    assert str(config_of().run_dir) == "runs/default/x/abc"
    assert str(config_of("--run-dir", "runs/a").run_dir) == "runs/a/abc"
    assert str(config_of("--run-dir", "runs/a/abc").run_dir) == "runs/a/abc"


def test_a_batch_log_shows_scores_saves_and_where_the_time_goes(jobs):
    """Each sample takes 20 ms to load, so the wait for data must show, however slow this machine is."""
    slow = ("        file, label = self.samples[index]\n", "        __import__('time').sleep(0.02)\n")
    (jobs.folder / "slow.py").write_text(edited(TEMPLATE.path.read_text(), (slow[0], slow[1] + slow[0])))
    output = jobs.start("slow.py", "--config", "smoke", "--steps", 2, "--log-every", 1, "--run-dir", "run")
    lines = re.findall(r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d  (.*)", output.succeeds().output)
    assert lines[2:] == ["saved step 2 as run/checkpoints/best.pt", "saved run/checkpoints/step_00000002.pt"]
    assert lines[1].startswith("step 2/2")
    assert f"val_accuracy {metrics(jobs.folder / 'run')[-1]['val_accuracy']:.4g}" in lines[1]

    pattern = r"(\S+) step/s  (\S+) samples/s  data wait (\d+)%  peak memory ([\d,]+) MiB"
    steps, samples, wait, memory = (float(text.replace(",", "")) for text in re.search(pattern, lines[0]).groups())
    assert samples == pytest.approx(12 * steps, rel=0.01, abs=0.1)
    assert 100 * 12 * 0.02 * steps - 2 <= wait <= 100
    assert 50 < memory < 5000


@pytest.mark.parametrize(("steps", "first", "count"), [(2, 1, 2), pytest.param(20, 11, 5, marks=pytest.mark.ci)])
def test_profile_writes_a_trace_prints_the_top_operations_and_changes_nothing(smoke, unbroken, steps, first, count):
    output = smoke.start("--profile", "--steps", steps).succeeds().output
    assert "aten::convolution_backward" in output and "ERROR" not in output
    events = json.loads((smoke.run / f"profile/step_{first:08d}.json").read_text())["traceEvents"]
    assert sum(event.get("name", "").startswith("Optimizer.step") for event in events) == count
    assert any(event.get("name") == "wait for data" for event in events)
    assert steps == 2 or metrics(smoke.run) == metrics(unbroken(1))
