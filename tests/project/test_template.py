"""examples/train_template.py, and what a researcher puts into a copy of it. The conformance suite checks the rest."""

import ast
import json
import os
import shlex
import shutil
import signal
import sys

import pytest
import torch
from PIL import Image

from tests.conformance.scripts import TEMPLATE
from tests.edits import edited_template
from tests.jobs import assert_identical, load_last, metrics, starts
from tests.samples import write_classes, write_photos
from tests.smoke import Smoke

NETWORK = "    return nn.Sequential(*layers, *head)\n"
LOSS = "            run.backward(loss)\n"
PLAIN_BATCH_NORM = ("sync_batch_norm(net).to(", "net.to(")
# One head is never used. Another is used in some steps only, on some ranks.
SPARE_HEADS = (
    NETWORK,
    """    class Net(nn.Sequential):
        def forward(self, x):
            *body, sometimes, _never = self
            logits = nn.Sequential(*body)(x)
            return sometimes(logits) if self.training and torch.rand(()) < 0.3 else logits

    return Net(*layers, *head, nn.Linear(num_classes, num_classes), nn.Linear(1, 1))
""",
)


def assert_resumes_exactly(script, jobs, *flags, then=()):
    """Killed in step 13 on three ranks, and resumed with the further flags `then`."""
    smoke = Smoke(script, jobs)
    smoke.start(*flags, "--run-dir", "unbroken", ranks=3).succeeds()
    job = smoke.start(*flags, ranks=3, fault="pause:13")
    smoke.paused(3)
    os.killpg(job.pid, signal.SIGKILL)
    jobs.assert_none_left()
    output = smoke.start(*flags, *then, ranks=3).succeeds().output
    assert [start["step"] for start in starts(smoke.run)] == [0, 10]
    assert_identical(smoke.run, jobs.folder / "unbroken")
    assert "warning" not in output.lower()
    return smoke.run


def scores(jobs, script, *flags):
    jobs.start(script.path, "evaluate", "--checkpoint", "run", "--output", "scores", *flags).succeeds()
    return json.loads((jobs.folder / "scores/eval.json").read_text())


def test_it_needs_six_names_from_common():
    imports = [node for node in ast.walk(ast.parse(TEMPLATE.path.read_text())) if isinstance(node, ast.ImportFrom)]
    assert 0 < sum(len(node.names) for node in imports if node.module.startswith("common")) <= 6


@pytest.mark.ci
def test_with_no_flags_it_learns_the_shapes_in_a_checkout_that_is_not_installed(jobs):
    jobs.start(sys.executable, TEMPLATE.path, env={"PYTHONPATH": ""}).succeeds(600)
    jobs.start(TEMPLATE.path, "evaluate", "--checkpoint", "runs/default/template").succeeds()
    result = json.loads((jobs.folder / "runs/default/template/eval.json").read_text())
    assert result["scores"]["accuracy"] >= 0.9 and result["scores"]["commonest class"] < 0.45


@pytest.mark.parametrize("then", [pytest.param(2, marks=pytest.mark.slow), 0], ids=["two workers", "then none"])
@pytest.mark.ci
def test_random_crops_dropout_and_two_workers_resume_exactly_on_three_ranks(jobs, unbroken, then):
    assert "RandomResizedCrop" in TEMPLATE.path.read_text()
    run = assert_resumes_exactly(TEMPLATE, jobs, "--dropout", 0.5, "--workers", 2, then=("--workers", then))
    assert metrics(run)[0]["loss"] != metrics(unbroken(3))[0]["loss"]  # the dropout is real


@pytest.mark.ci
def test_plain_batch_norm_and_unused_parameters_resume_and_log_the_checkpoints_score(jobs):
    script = edited_template(jobs.folder, PLAIN_BATCH_NORM, SPARE_HEADS)
    run = assert_resumes_exactly(script, jobs, "--lr", 0.05, "--eval-every", 1, "--keep", 9)
    state = load_last(run)["state"]
    assert len(state["optimizer"]["state"]) == len(state["optimizer"]["param_groups"][0]["params"]) - 2

    logged = [line["val_accuracy"] for line in metrics(run)]
    for step in (5, 20):
        assert (
            scores(jobs, script, "--checkpoint", run / f"checkpoints/step_{step:08d}.pt")["scores"]["accuracy"]
            == logged[step - 1]
        )
    assert scores(jobs, script)["scores"]["accuracy"] == max(logged) > min(logged)  # best.pt


@pytest.mark.slow
def test_a_timm_network_resumes_exactly_and_its_first_step_is_one_ranks(jobs):
    """Its batch norms hold their activations, which torch's own conversion to SyncBatchNorm drops."""
    build = '    import timm\n\n    return timm.create_model("test_efficientnet", num_classes=num_classes)\n'
    script = edited_template(jobs.folder, (NETWORK, build))
    run = assert_resumes_exactly(script, jobs, "--image-size", 32)
    (jobs.folder / "plain").mkdir()
    plain = Smoke(edited_template(jobs.folder / "plain", (NETWORK, build), PLAIN_BATCH_NORM), jobs)
    plain.start("--image-size", 32, "--steps", 1, "--run-dir", "one").succeeds()
    for name in ("loss", "grad_norm"):
        assert metrics(run)[0][name] == pytest.approx(metrics(jobs.folder / "one")[0][name], rel=1e-4)


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (1, 1), (2, 1)])
@pytest.mark.ci
def test_an_error_in_the_users_dataset_shows_its_line(jobs, ranks, workers):
    script = edited_template(jobs.folder, ("self.samples[index]", "self.samples[index] + {}['my mistake']"))
    job = Smoke(script, jobs).start("--workers", workers, ranks=ranks)
    assert job.wait() == 1
    assert f'File "{script.path}", line' in job.output and "in __getitem__" in job.output
    assert "KeyError: 'my mistake'" in job.output
    jobs.assert_none_left()


def at_the_keyboard(jobs, script, keys, *flags, debugger=""):
    command = shlex.join(map(str, Smoke(script, jobs).command(*flags)))
    return jobs.start("sh", "-c", f"printf {shlex.quote(keys)} | {sys.executable} {debugger} {command}")


@pytest.mark.ci
@pytest.mark.parametrize(
    ("ranks", "condition", "stopped"),
    [(1, "True", 0), pytest.param(2, "True", 0, marks=pytest.mark.slow), (2, "world.rank == 1", 1)],
)
def test_breakpoint_stops_one_rank_and_the_run_goes_on_unchanged(jobs, unbroken, ranks, condition, stopped):
    script = edited_template(
        jobs.folder, (LOSS, f"            if step in (3, 4) and {condition}:\n                breakpoint()\n{LOSS}")
    )
    keys = "p ('at', step, world.rank)\\nc\\n" * 2
    output = at_the_keyboard(jobs, script, keys, "--procs", ranks).succeeds().output
    assert f"('at', 3, {stopped})" in output and f"('at', 4, {stopped})" in output
    assert output.count(f"> {script.path}(") == 2
    assert metrics(jobs.folder / "run") == metrics(unbroken(ranks))


@pytest.mark.ci
def test_pdb_catches_an_error_in_the_loop(jobs):
    script = edited_template(jobs.folder, (LOSS, f"            1 / (step - 3)\n{LOSS}"))
    output = at_the_keyboard(jobs, script, "c\\np ('at', step)\\nq\\nq\\n", debugger="-m pdb").succeeds().output
    assert "ZeroDivisionError" in output and "('at', 3)" in output


def test_a_users_folder_with_splits_and_other_data_to_score(smoke, jobs):
    for split, count in {"train": 6, "val": 2, "test": 3}.items():
        write_classes(jobs.folder / "pets" / split, count, seed=count)
    assert "12 training samples" in smoke.start("--data-dir", "pets", "--steps", 2).succeeds().output
    result = scores(jobs, TEMPLATE)
    assert result["images"] == 6 and len(result["mistakes"]) == round(6 * (1 - result["scores"]["accuracy"]))
    assert all((jobs.folder / "pets/test" / file).exists() for file in result["mistakes"])

    write_photos(write_classes(jobs.folder / "others", 4) / "dog", 12)
    result = scores(jobs, TEMPLATE, "--data-dir", "others", "--overwrite")
    assert (result["images"], result["scores"]["commonest class"]) == (16, 0.75)
    write_photos(jobs.folder / "others/ant", 1)
    jobs.start(TEMPLATE.path, "evaluate", "--checkpoint", "run", "--data-dir", "others").fails(2, "no class 'ant'")


def test_held_out_images_are_never_trained_on_and_stay_held_out_when_moved(smoke, jobs):
    write_classes(jobs.folder / "pets", 10)
    Image.new("LA", (1, 900)).save(jobs.folder / "pets/cat/000.png")  # any mode and shape
    assert "16 training samples" in smoke.start("--data-dir", "pets", "--steps", 2).succeeds().output
    shutil.move(jobs.folder / "pets", jobs.folder / "moved")
    assert scores(jobs, TEMPLATE, "--data-dir", "moved")["images"] == 4


def test_bad_data_is_refused_before_training(smoke, jobs):
    write_photos(jobs.folder / "flat", 3)
    smoke.start("--data-dir", "flat").fails(2, "two or more classes")
    damaged = write_classes(jobs.folder / "pets", 5) / "dog/003.png"
    damaged.write_bytes(damaged.read_bytes()[:100])
    smoke.start("--data-dir", "pets", ranks=2).fails(2, "003.png", "--skip-unreadable")
    assert not smoke.run.exists()
    assert "7 training samples" in smoke.start("--data-dir", "pets", "--skip-unreadable").succeeds().output


def test_evaluate_refuses_what_is_not_its_checkpoint(jobs, unbroken):
    def evaluate(*flags):
        return jobs.start(TEMPLATE.path, "evaluate", *flags)

    contents = load_last(unbroken(1))
    torch.save(contents | {"config": contents["config"] | {"timesteps": 1000}}, jobs.folder / "other.pt")
    evaluate("--checkpoint", "other.pt").fails(2, "other.pt", "timesteps")
    evaluate().fails(2, "--checkpoint")
    evaluate("--checkpoint", ".").fails(2, "holds no checkpoint")
    evaluate("--checkpoint", unbroken(1), "--output", "other.pt/scores").fails(2, "other.pt/scores")
    evaluate("--checkpoint", unbroken(1), "--output", "dry", "--dry-run").succeeds()
    assert not (jobs.folder / "dry").exists()
