"""The rules that the conformance suite checks, and the summary that says which of them a script broke."""

from typing import NamedTuple

import pytest

from tests.jobs import RunsDiffer


class Rule(NamedTuple):
    title: str
    usual_cause: str


RULES = {
    "runs": Rule(
        "Rule 1: the script runs alone, with --procs and under torchrun and srun",
        "It needs a preset named smoke that trains in seconds, with no other flag. The job's own message is above.",
    ),
    "repeats": Rule(
        "Rule 2: the same command gives the same run, bit for bit",
        "Something draws unseeded random numbers, such as np.random.default_rng(), or logs the time.",
    ),
    "resumes": Rule(
        "Rule 2: after a kill, the same command ends bit-identical to an unbroken run",
        "Something that training changes (an optimiser, a scheduler, an average, a counter) is not in the checkpoint,"
        " or something draws unseeded random numbers.",
    ),
    "ranks": Rule(
        "Rule 3: N ranks take the step that one rank takes",
        "A training forward bypasses the DDP wrapper, the loss is not a mean over samples, batch norm is not"
        " synchronised, or the smoke preset has dropout or other noise that is not drawn in the Dataset.",
    ),
    "counts": Rule(
        "Rule 3: validation and evaluation count each item once, on any number of ranks",
        "A DistributedSampler pads the data, or means of unequal parts are averaged. Use world.batches and"
        " world.concat.",
    ),
    "stops": Rule(
        "Rule 4: a stop signal saves the step in progress",
        "save_if_due must be called last in every step, on every rank: it is what looks at the stop flag.",
    ),
    "ends": Rule(
        "Rule 4: a failing rank ends the job with its own error, and no process is left",
        "The script catches the error, or starts processes of its own.",
    ),
    "survives": Rule(
        "Rule 5: no fault destroys a good checkpoint or restarts training silently",
        "The script saves, loads or steps its optimiser by itself, not through Run (or Checkpoints and StepGuard).",
    ),
    "refuses": Rule(
        "Rule 6: bad input gets one message and exit status 2, before the work",
        "Check the input before the loop, and raise common.errors.InputError with the cause and the remedy.",
    ),
    "spares": Rule(
        "Rule 7: a command replaces only what it wrote itself from the same input, one command at a time",
        "Name each file to common.outputs.claim before the work. cfg.load_checkpoint does that for eval.json.",
    ),
    "folder": Rule(
        "The run folder: it holds the config, the starts, a log line with step and loss, and checkpoints",
        "Log a value named loss in every step, and write nothing in a finished run or a --dry-run.",
    ),
    "gpu": Rule(
        "Advice for GPUs: a step keeps to one device, never waits for it, and runs in bf16 and as one compiled graph",
        "Look for .item() or an if on a tensor, an optimiser without fused=True, or a forward outside world.autocast.",
    ),
}


def rule(name):
    """Marks a test as a check of this rule."""
    return pytest.mark.rule(RULES[name])


class SmokeRunFailed(AssertionError):
    """A run that nothing disturbed has failed. That breaks the first rule, whichever test needed the run."""

    def __init__(self, ranks, output):
        super().__init__(f"the smoke preset fails on {ranks} rank(s):\n{output}")


def broken_by(error, checked):
    """The rule that a test `checked`, unless it failed for a reason that belongs to another."""
    if "the ranks hold different weights" in str(error):
        return RULES["ranks"]
    if "is not in the checkpoint" in str(error):
        return RULES["resumes"]
    if isinstance(error, RunsDiffer):  # most tests end with that comparison
        return RULES["repeats" if checked in (RULES["runs"], RULES["repeats"]) else "resumes"]
    return RULES["runs"] if isinstance(error, SmokeRunFailed) else checked


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    mark = item.get_closest_marker("rule")
    if mark and call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
        broken = broken_by(call.excinfo.value, mark.args[0])
        report.user_properties.append(("rule", tuple(broken)))
        report.sections.append(("broken", f"{broken.title}\n{broken.usual_cause}"))
        if broken == RULES["gpu"] and item.config.getoption("--script"):  # speed, not correctness: it fails nothing
            report.outcome = "skipped"
            report.wasxfail = call.excinfo.exconly().splitlines()[0][:200]
    return report


def name_of(report):
    """Advice has no traceback above the summary, so its line says what was seen."""
    return f"{report.head_line}: {report.wasxfail}" if hasattr(report, "wasxfail") else report.head_line


def pytest_terminal_summary(terminalreporter):
    """Each broken rule once, with its tests. For a user's script the GPU advice is an expected failure."""
    tests = {}
    for outcome in ("failed", "error", "xfailed"):
        for report in terminalreporter.stats.get(outcome, []):
            broken = dict(getattr(report, "user_properties", [])).get("rule")
            if broken:
                tests.setdefault(Rule(*broken), []).append(name_of(report))
    if not tests:
        return
    terminalreporter.section("what the script breaks")
    if len(tests) > 1:
        terminalreporter.line("One mistake can break several rules. Start with the first.")
    for broken in sorted(tests, key=list(RULES.values()).index):
        terminalreporter.line(broken.title, bold=True)
        terminalreporter.line(f"    Usual cause: {broken.usual_cause}")
        for name in sorted(tests[broken]):
            terminalreporter.line(f"    - {name}")
