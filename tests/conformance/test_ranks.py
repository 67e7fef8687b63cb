"""Guarantee 3: N ranks take the step that one rank takes, and count each item once."""

import json
import shutil

import pytest
import torch

from tests.conformance.rules import SmokeRunFailed, rule
from tests.jobs import NCCL_RULES, assert_same_state, load_last, metrics, saved_steps, starts
from tests.smoke import Smoke

TOLERANCE = 1e-5
COPYS_GRADIENT_TOLERANCE = 1e-3  # a user's network may be deep enough to round worse. A mistake is far above this.


class Following:
    """Runs in which every step starts from the weights that one rank had there: see `follow` in inject.py.

    So rounding cannot pile up, and each of the 20 steps is held to the tolerance of the first.
    """

    def __init__(self, script, unbroken, made_once):
        self.script = script
        self.unbroken = unbroken
        self.made_once = made_once

    def run(self, ranks, *flags, both=(), resume_at=None):
        """Its folder, and that of the one rank. `both` are flags for both. It may start at the other's checkpoint."""
        twin = self.unbroken(1, *both)

        def make(jobs):
            smoke = Smoke(self.script, jobs)
            if resume_at:
                name = f"checkpoints/step_{resume_at:08d}.pt"
                shutil.copytree(twin, smoke.run, ignore=shutil.ignore_patterns("*.pt"))
                shutil.copy(twin / name, smoke.run / name)
            job = smoke.start(*both, *flags, ranks=ranks, fault=f"follow:{twin.parent / 'gradients'}", env=NCCL_RULES)
            if job.wait() != 0:
                raise SmokeRunFailed(ranks, job.output)

        return self.made_once((self.script, ranks, flags, both, resume_at), make) / "run", twin

    def assert_same_steps(self, ranks, *flags, resume_at=None):
        differing = self._differing_steps(*self.run(ranks, *flags, resume_at=resume_at))
        if differing and (self.script.kinked or self.script.is_copy):
            # In about one step of a hundred, rounding flips a ReLU and the gradient jumps, though the loss does not.
            # Unlike a mistake, that does not come back in the same step with another seed.
            again = self._differing_steps(*self.run(ranks, *flags, both=("--seed", 1), resume_at=resume_at))
            differing = {step: error for step, error in differing.items() if step in again}
        assert not differing, "the gradients of these steps differ from one rank's"

    def _differing_steps(self, run, twin):
        """The steps whose gradient differs, each with its error. Whatever else differs is a failure at once."""
        names = {"loss"} if self.script.is_copy else training_names(twin)
        differing = {}
        for line, expected in zip(logged_numbers(run), logged_numbers(twin), strict=True):
            for name in names & expected.keys():
                agrees = line[name] == pytest.approx(expected[name], rel=TOLERANCE)
                problem = f"{name} is {line[name]} in step {line['step']}, and {expected[name]} on one rank"
                assert agrees or name.endswith("grad_norm"), problem
                if not agrees:
                    differing[line["step"]] = problem

        errors = [json.loads(line) for line in (run.parent / "errors.jsonl").read_text().splitlines()]
        assert {error["step"] for error in errors} >= set(range(16, 21)), "no optimiser took a step"
        tolerance = COPYS_GRADIENT_TOLERANCE if self.script.is_copy else TOLERANCE
        return differing | {error["step"]: error["error"] for error in errors if not error["error"] <= tolerance}

    def assert_same_validation(self, ranks, both=()):
        run, twin = self.run(ranks, both=both)
        scores = [
            {
                (line["step"], name): line[name]
                for line in logged_numbers(folder)
                for name in line.keys() - training_names(twin)
            }
            for folder in (run, twin)
        ]
        if not scores[1] and self.script.is_copy:
            pytest.skip("the script logs no validation scores")
        assert scores[1] and scores[0] == pytest.approx(scores[1], rel=TOLERANCE)


@pytest.fixture
def following(script, unbroken, made_once):
    return Following(script, unbroken, made_once)


def logged_numbers(run):
    """A logged text, such as a sample, has no tolerance: rounding may change it altogether."""
    return [{name: value for name, value in line.items() if not isinstance(value, str)} for line in metrics(run)]


def training_names(run):
    """What is logged in the steps that do not validate."""
    return {name for line in logged_numbers(run) if line["step"] % 10 for name in line}


def has_batch_norm(run):
    return any("running_mean" in str(key) for state in load_last(run)["state"].values() for key in state)


@pytest.mark.each_script("quick")
@rule("ranks")
def test_each_step_on_three_ranks_is_one_ranks(following):
    following.assert_same_steps(3)


@pytest.mark.each_script("quick")
@rule("counts")
def test_three_ranks_validate_as_one_does(following):
    following.assert_same_validation(3)


@pytest.mark.each_script("all")
@rule("ranks")
@pytest.mark.template_in_ci
def test_each_step_on_seven_ranks_is_one_ranks(following):
    """Seven divides neither the batch nor, most likely, the validation set."""
    following.assert_same_steps(7)


@pytest.mark.each_script("all")
@rule("counts")
@pytest.mark.template_in_ci
def test_seven_ranks_validate_as_one_does(following):
    following.assert_same_validation(7)


@pytest.mark.each_script("ci")
@pytest.mark.parametrize("step", [10, 15])
@rule("ranks")
def test_one_ranks_checkpoint_resumes_on_three(following, step):
    run, _ = following.run(3, resume_at=step)
    assert [(start["step"], start["world_size"]) for start in starts(run)] == [(0, 1), (step, 3)]
    following.assert_same_steps(3, resume_at=step)


@pytest.mark.ours
@pytest.mark.each_script("quick", others="all")
@rule("ranks")
def test_left_alone_three_ranks_follow_one_ranks_curve(script, unbroken):
    """With nothing holding them together. A kinked network's runs may part after the first step."""
    steps = 1 if script.kinked else 20
    for line, expected in zip(logged_numbers(unbroken(3))[:steps], logged_numbers(unbroken(1))[:steps], strict=True):
        assert line == pytest.approx(expected, rel=TOLERANCE)


@pytest.mark.each_script("ci")
@rule("ranks")
def test_micro_batches_add_up_to_the_batch(following, micro_batches_allowed):
    assert_accumulates(following, ranks=2, micro_batch=4)


@pytest.mark.each_script("all")
@rule("ranks")
@pytest.mark.template_in_ci
def test_unequal_shares_of_micro_batches_leave_no_rank_waiting(
    script, smoke, following, unbroken, micro_batches_allowed
):
    """Five ranks have 2 or 3 samples. Batch norm talks in each micro-batch, so it needs equally many on all."""
    needs_equal_passes = script.shard or has_batch_norm(unbroken(1))
    if needs_equal_passes and not script.is_copy:
        smoke.start("--micro-batch", 1, "--dry-run", ranks=5).fails(2, "equally many micro-batches")
    assert_accumulates(following, ranks=5, micro_batch=2 if needs_equal_passes or script.is_copy else 1)


def assert_accumulates(following, ranks, micro_batch):
    flags = ("--micro-batch", micro_batch, "--timeout", 60)
    run, twin = following.run(ranks, *flags)
    assert saved_steps(run)[-1] == 20
    if not has_batch_norm(twin):  # whose statistics are a micro-batch's, so that it trains another model
        following.assert_same_steps(ranks, *flags)


@pytest.mark.each_script("ci")
@rule("ranks")
def test_ranks_hold_equal_weights_and_buffers(smoke):
    smoke.start(ranks=3, fault="dump").succeeds()
    first, *others = (torch.load(smoke.jobs.folder / f"weights.{rank}") for rank in range(3))
    assert first, "no network is in the checkpoint"
    for other in others:
        assert_same_state(other, first)


@rule("ranks")
def test_a_forward_that_skips_ddp_is_caught(smoke):
    if smoke.script.shard:
        pytest.skip("a sharded network has no forward that skips the other ranks")
    smoke.start(ranks=2, fault="bypass").fails(1, "different weights", "DDP")
    assert saved_steps(smoke.run) == []


@pytest.mark.ours
@pytest.mark.each_script("all")
@rule("counts")
def test_fewer_validation_items_than_ranks(script, following, made_once):
    flags = script.two_validation_items.split()
    if not flags:  # a fifth of 10 images
        flags = ["--data-dir", made_once("ten", lambda jobs: script.write_data(jobs.folder / "data", 5)) / "data"]
    following.assert_same_validation(3, both=tuple(flags))


@pytest.mark.each_script("ci")
@rule("counts")
def test_evaluation_counts_each_item_once(script, evaluate, jobs, unbroken, quick_data):
    results = []
    for ranks in (1, 7 if script.is_copy else 3):  # 3 divides none of our counts
        output = jobs.folder / f"on{ranks}"
        flags = ("--checkpoint", unbroken(1), "--output", output, "--procs", ranks, *quick_data)
        evaluate(*flags, env=NCCL_RULES).succeeds(1800)
        if script.has_pictures and not script.is_copy:
            assert (output / "report.png").read_bytes().startswith(b"\x89PNG")
        results.append(json.loads((output / "eval.json").read_text())["scores"])
    assert results[0]
    # Another batch size rounds a few pixels the other way.
    torch.testing.assert_close(results[1], results[0], rtol=1e-3, atol=0)
