"""The checks in benchmarks/ run, and can fail. Nothing here is timed."""

import json
import re
import shutil
import signal
import sys
import time

import pytest

from benchmarks import presets
from benchmarks.compare import all_identical
from benchmarks.demos import HEAVY
from benchmarks.gpu_check import PAPER_SIZE, Runs, follows, lanes, passes
from benchmarks.gpu_results import PASSED_ON_A_GPU, Results
from benchmarks.measure import probe
from benchmarks.soak import soak
from tests.conformance.scripts import TEMPLATE
from tests.edits import edited
from tests.in_process import meta_step
from tests.jobs import PACKAGES, ROOT

GPU_CHECK = (sys.executable, "-m", "benchmarks.gpu_check", "--device", "cpu", "--results", "results.json")


@pytest.mark.slow
def test_the_gpu_check_passes_on_the_cpu(jobs):
    job = jobs.start(*GPU_CHECK, "--no-compile", "--minutes", 20).succeeds(1300)
    assert job.output.count("resume: bit-identical") == len(PAPER_SIZE) and "FAILED" not in job.output


@pytest.mark.slow
def test_the_gpu_check_compiles_with_torchs_own_compiler(jobs):
    """One small network stands for all: each takes a minute on a CPU."""
    output = jobs.start(*GPU_CHECK, "run_inr_compress.py").succeeds(900).output
    assert "--compile: losses within" in output and "speed in bf16, compiled" in output


@pytest.mark.ci
def test_the_gpu_check_passes_on_the_cpu_for_one_script_and_goes_on_where_it_stopped(jobs):
    job = jobs.start(*GPU_CHECK, "template", "--no-compile", "--minutes", 60).succeeds(3600)
    assert job.output.count("resume: bit-identical") == 1 and "FAILED" not in job.output

    record = json.loads((jobs.folder / "results.json").read_text())
    del record["passes"]["template, bf16"]
    record["passes"]["template, evaluate"]["code"] = "other code"
    (jobs.folder / "results.json").write_text(json.dumps(record))
    again = jobs.start(*GPU_CHECK, "template", "--no-compile", "--minutes", 0)
    assert again.wait() == 1
    assert sorted(re.findall(r"FAILED  template, (.*): out of time", again.output)) == ["bf16", "evaluate"]
    assert again.output.count("(from before)") == len(record["passes"]) - 1


@pytest.mark.slow
def test_the_checks_for_several_cards_pass_on_two_cpu_ranks_and_leave_a_report(jobs):
    job = jobs.start(*GPU_CHECK, "gpt", "--cards", 2, "--no-compile", "--minutes", 60).succeeds(3600)
    report = (jobs.folder / "results.txt").read_text()
    assert "FAILED" not in job.output and report.count("ok      gpt, 2 ") == 8 and "times one's throughput" in report
    assert str(ROOT) not in report and str(jobs.folder) not in report


def test_checks_that_never_passed_on_a_gpu_come_first(tmp_path):
    results = Results(tmp_path / "results.json", "a card")
    results.add("latent", "evaluate", "from other code")
    order = [(script, *checks) for script, checks in lanes(list(PAPER_SIZE), "cuda", True, results)]
    last = order[-9:]
    assert {script for script, *_ in last} == {*PASSED_ON_A_GPU, "latent"}
    assert {check for _, check, *_ in last} == {"resume", "evaluate"}


@pytest.mark.ci
def test_the_gpu_check_catches_a_wrong_backward_that_the_losses_do_not_show(jobs, tmp_path):
    """As on torch 2.11's CUDA: the discriminator's pooling is right forwards, and its gradient lies a pixel off."""
    for folder in PACKAGES:
        shutil.copytree(ROOT / folder, tmp_path / "tree" / folder)
    file = tmp_path / "tree/models/gvs/discriminator.py"
    wrong = "    x.register_hook(lambda gradient: gradient.roll((1, 1), (2, 3)))\n    x = F.avg_pool2d"
    file.write_text(edited(file.read_text(), ("    x = F.avg_pool2d", "    x = x.clone().requires_grad_()\n" + wrong)))
    runs = Runs(jobs, "train_gvs.py", "cpu", time.time() + 600)
    both = "--sun-steps 1 --lambda-l1 0"
    assert "gradients within" in follows("--procs 2", runs, both)
    jobs.root = tmp_path / "tree"
    with pytest.raises(AssertionError, match="gradients differ, such as gen_optimizer"):
        follows("--procs 1", runs, both)


@pytest.mark.ci
def test_the_gpu_check_with_no_time_fails_and_names_every_check(jobs):
    job = jobs.start(*GPU_CHECK, "train_holo.py", "--minutes", 0)
    assert job.wait() == 1 and job.output.count("train_holo.py, ") == job.output.count("out of time") == 11


def test_a_check_that_would_never_end_is_ended_at_the_deadline(tmp_path, capsys):
    started = []

    def endless(runs):
        started.append(runs.jobs)
        runs.jobs.start("sleep", "infinity").wait(runs.deadline - time.time())

    assert not passes(
        "cpu", time.time(), Results(tmp_path / "results.json", "a card"), ("script", {"endless": endless})
    )
    assert "FAILED  script, endless: out of time" in capsys.readouterr().out
    assert started[0].started[0].wait() == -signal.SIGKILL


def test_the_gpu_check_never_passes_without_a_gpu(jobs):
    jobs.start(ROOT / "benchmarks/gpu_check.py").fails(2, "no GPU")


@pytest.mark.slow
def test_a_short_soak_passes(jobs):
    assert soak("train_ddpm.py", 6, 0, jobs)["kills"] == 6


@pytest.mark.slow
def test_the_soak_catches_a_script_that_forgets_its_optimiser(jobs, tmp_path):
    wrap = "    model = run.data_parallel(net)\n"
    forget = "    optimizer.load_state_dict = lambda state: None\n"
    (tmp_path / "forgetful.py").write_text(edited((ROOT / "train_ddpm.py").read_text(), (wrap, forget + wrap)))
    with pytest.raises(AssertionError, match="not equal"):
        soak(tmp_path / "forgetful.py", 6, 0, jobs)


@pytest.mark.parametrize("script", presets.PRESETS)
@pytest.mark.slow
def test_each_paper_preset_passes_a_dry_run_and_a_meta_step_at_the_size_that_the_docs_give(script):
    page = (ROOT / "docs/speed.md").read_text()
    for preset in presets.PRESETS[script][0].split():
        for row in presets.sizes(script, preset):
            assert f"| {' | '.join(row)} |" in page


def test_operations_are_counted_as_by_hand(tmp_path):
    """COMBINER's 12 tiles of 16 x 16 have 8 features an axis and 16 units. No gradient goes to the features."""
    by_axis, by_pixel = 2 * (12 * 16) * 8 * 16, 2 * 12 * (3 * 16) * (2 * 16) * 16
    step = meta_step(ROOT / "run_inr_compress.py", "--config", "smoke", "--run-dir", tmp_path)
    assert step.operations == 2 * 2 * by_axis + 3 * by_pixel


@pytest.mark.ci
def test_the_shares_of_a_step_add_up_to_no_more_than_the_step(jobs):
    shares = probe(jobs, "train_ddpm.py", "--config", "smoke", "--device", "cpu", profile=2, last_step=8)["shares"]
    assert 0 < sum(share for name, share in shares.items() if HEAVY.match(name)) < sum(shares.values()) <= 1


@pytest.mark.ci
def test_a_peer_that_does_not_load_is_named_and_stops_no_other_benchmark(jobs, tmp_path):
    for peer in ("odak", "diffusers"):
        (tmp_path / f"{peer}.py").write_text("raise ImportError('libpeer.so: cannot open shared object file')")
    job = jobs.start(sys.executable, "-m", "benchmarks", "holo", "ddpm", env={"PYTHONPATH": f"{tmp_path}:{ROOT}"})
    assert job.wait() == 1 and "Traceback" not in job.output and "pip install" not in job.output
    assert "holo did not finish: odak is installed, but does not load: libpeer.so" in job.output
    assert "ddpm did not finish" in job.output


@pytest.mark.ci
@pytest.mark.parametrize(
    ("edits", "verdict"),
    [([], "identical"), ([("squares / count - mean**2", "(squares - total * mean) / count + 1e-9")], "DIFFERENT")],
    ids=["a copy", "rounds otherwise"],
)
def test_compare_notices_a_change_in_the_last_bits_of_a_package(tmp_path, capsys, edits, verdict):
    for folder in (*PACKAGES, "examples"):
        shutil.copytree(ROOT / folder, tmp_path / "tree" / folder)
    file = tmp_path / "tree/models/batch_norm.py"
    file.write_text(edited(file.read_text(), *edits))
    assert all_identical(ROOT, tmp_path / "tree", [TEMPLATE], tmp_path) == (verdict == "identical")
    assert capsys.readouterr().out.startswith(verdict)


def test_compare_names_a_commit_that_does_not_exist(jobs):
    jobs.start(ROOT / "benchmarks/compare.py", "no-such-commit").fails(2, "no-such-commit")
