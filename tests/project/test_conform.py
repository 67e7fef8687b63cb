"""`./run conform` passes on right scripts, and fails on wrong ones, naming the rule."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.conformance.rules import RULES
from tests.conformance.scripts import SCRIPTS
from tests.edits import edited_template
from tests.jobs import ROOT

# name: (the rule that it breaks, the test that shows it, its edits of the template)
WRONG_EDITS = {
    "bypasses DDP": ("ranks", "each_step_on_three_ranks", [("logits = model(images)", "logits = net(images)")]),
    "leaves the optimiser out of the checkpoint": (
        "resumes",
        "sigkill_on_three_ranks",
        [
            ("optimizer=optimizer, ", ""),
            ("grad_norm = run.step(optimizer, max_norm=1.0)", "optimizer.step()\n        optimizer.zero_grad()"),
            ("grad_norm=grad_norm, ", ""),
        ],
    ),
    "draws unseeded noise": (
        "repeats",
        "the_saved_config_repeats_the_run",
        [
            ("import torch\n", "import numpy as np\nimport torch\n"),
            ("logits = model(images)", "logits = model(images + np.random.default_rng().normal(0, 0.01))"),
        ],
    ),
    "ignores the stop flag": (
        "stops",
        "a_signal_to_every_process",
        [("        run.save_if_due(", "        if cfg.due(step, cfg.save_every):\n            run.save_if_due(")],
    ),
    "averages a padded evaluation": (
        "counts",
        "three_ranks_validate",
        [
            ("import Dataset", "import DataLoader, Dataset, DistributedSampler"),
            (
                "world.batches(dataset, batch_size, workers)",
                "DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset, world.size, world.rank, False))",
            ),
        ],
    ),
}


@pytest.fixture
def conform(jobs):
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTEST_ADDOPTS": "-p no:cacheprovider"}

    def start(*words):
        return jobs.start(ROOT / "run", "conform", *words, f"--basetemp={jobs.folder}/tests", "-n0", env=env)

    return start


def named_rules(output):
    summary = output.partition("what the script breaks")[2]
    return {name for name, rule in RULES.items() if rule.title in summary}


IN_CI = ("averages a padded evaluation",)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.ci if name in IN_CI else pytest.mark.slow) for name in WRONG_EDITS]
)
def test_a_wrong_edit_of_the_template_is_caught(conform, jobs, name):
    rule, test, edits = WRONG_EDITS[name]
    job = conform(edited_template(jobs.folder, *edits).path, "-k", f"{test} or a_run_leaves_its_folder")
    assert job.wait(600) == 1 and "1 failed, 1 passed" in job.output, job.output
    assert named_rules(job.output) == {rule}


@pytest.mark.ci
def test_a_script_that_does_not_run_is_told_so_once(conform, jobs):
    job = conform(edited_template(jobs.folder, ("optimizer=optimizer, ", "")).path)
    assert job.wait(600) == 1 and "1 error" in job.output and "passed" not in job.output, job.output
    assert named_rules(job.output) == {"resumes"} and "a resume would lose its state" in job.output


@pytest.mark.slow
def test_what_is_only_slow_on_a_gpu_gets_advice_and_passes(conform, jobs):
    script = edited_template(jobs.folder, (", fused=True", ""))
    output = conform(script.path, "-k", "never_reads_a_value_back").succeeds(600).output
    assert named_rules(output) == {"gpu"}


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS, ids=str)
def test_a_copy_of_each_script_conforms(conform, jobs, script):
    copy = shutil.copy(script.path, jobs.folder / "train_mine.py")
    output = conform(copy, f"--preset={script.preset}").succeeds(3600).output
    assert int(re.findall(r"(\d+) passed", output)[-1]) > 60 and not named_rules(output)


def test_a_missing_script_is_refused(conform):
    conform("nowhere.py").fails(2, "give your script")


CONTRASTIVE = """logits = logits.float()
            similarities = logits @ world.all_gather(logits).T
            loss = F.cross_entropy(similarities, torch.tensor(world.share(cfg.global_batch), device=world.device))"""


@pytest.mark.slow
def test_a_right_contrastive_loss_conforms_without_micro_batches(conform, jobs):
    script = edited_template(jobs.folder, ("loss = F.cross_entropy(logits.float(), labels)", CONTRASTIVE))
    output = (
        conform(script.path, "-k", "each_step_on_three_ranks or micro_batches or accumulating").succeeds(600).output
    )
    assert "1 passed, 3 skipped" in output and "needs the whole batch" in output


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--shard"]], ids=["whole", "sharded"])
@pytest.mark.parametrize("name", ["train_gpt.py", "train_flow.py"])
def test_the_examples_of_large_models_conform(conform, name, flags):
    output = conform(ROOT / "examples" / name, *flags).succeeds(3600).output
    assert int(re.findall(r"(\d+) passed", output)[-1]) > 60 and not named_rules(output)
