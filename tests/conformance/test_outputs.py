"""Guarantee 7 on every command: it replaces only what it wrote from the same input. And all bad inputs are named."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.conformance.rules import rule
from tests.conformance.scripts import TEMPLATE
from tests.jobs import ROOT, assert_identical, snapshot
from tests.samples import noise_images, write_input
from tests.smoke import INJECT

pytestmark = [rule("spares"), pytest.mark.each_script("ci")]


def visible_files(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return sorted(path for path in files if not any(part[0] == "." for part in path.relative_to(folder).parts))


@pytest.fixture
def commands(script, jobs, unbroken):
    """For each command that uses a model: a function of (its inputs, its output, more flags) that starts it."""

    names = [words.split()[0] for words, _ in script.commands]

    def starter(words, inputs):
        def start(source, output, *flags, run=None, fault=()):
            given = [source] if inputs else []
            model = [] if inputs in names else ["--checkpoint", run or unbroken(1)]
            folder = ["--output", output] if output else []
            return jobs.start(*fault, script.path, *words.split(), *given, *model, *folder, *flags)

        start.inputs = inputs
        return start

    return {words.split()[0]: starter(words, inputs) for words, inputs in script.commands}


def test_training_spares_a_folder_that_is_not_a_runs(smoke, unbroken):
    smoke.run.mkdir()
    for name in ("config.yaml", "metrics.jsonl", "run.json"):
        (smoke.run / name).write_text('{"mine": 1}')
        before = snapshot(smoke.run)
        smoke.start().fails(2, name, "--overwrite")
        assert snapshot(smoke.run) == before
        (smoke.run / name).rename(smoke.run / f".{name}.partial")

    before = snapshot(smoke.run)
    (smoke.run / "metrics.jsonl").write_text("mine\n")
    smoke.start("--overwrite").succeeds()
    assert before.items() <= snapshot(smoke.run).items()
    assert_identical(smoke.run, unbroken(1))


def check_each_file_is_spared(start, folder):
    """`start(flags)` has filled the folder. A user's file under any of those names, or an edited one, stops it."""
    start().succeeds()
    by_kind = {(path.suffix, path.stem.strip("0123456789")): path for path in visible_files(folder)}
    files = [path for path in by_kind.values() if path.suffix != ".safetensors" or "prior" not in path.name]
    for path in [path for path in files if path.name != "optics.json"]:
        ours = path.read_bytes()
        path.write_bytes(ours + b" edited")
        before = snapshot(folder)
        start().fails(2, path.name, "--overwrite")
        assert snapshot(folder) == before
        path.write_bytes(ours)

    for records in list(folder.rglob(".quintet")):  # nothing but a record proves that a file is the command's
        shutil.rmtree(records)
    before = snapshot(folder)
    start().fails(2, "no record", "--overwrite")
    assert snapshot(folder) == before

    foreign = folder.with_name("foreign")
    for path in files:
        (copy := foreign / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".png":
            Image.fromarray(noise_images(1, *Image.open(path).size[::-1], 3)[0]).save(copy)
        elif path.name != "optics.json":
            copy.write_text('{"mine": 1}')
    shutil.rmtree(folder)
    foreign.rename(folder)
    before = snapshot(folder)
    start().fails(2, "did not write", "--overwrite")
    assert snapshot(folder) == before
    start("--overwrite").succeeds()
    start("--dry-run").succeeds()


def check_no_path_is_kept(folder, *places):
    """Not even in a hidden record. Each of the `places` is a folder whose name would give a path away."""
    for path in filter(Path.is_file, folder.rglob("*")):
        assert not [place for place in places if f"{place}/".encode() in path.read_bytes()], path


def test_evaluate_spares_files_and_its_scores_on_other_data(script, jobs, evaluate, unbroken, quick_data):
    def start(*flags):
        return evaluate("--checkpoint", unbroken(1), "--output", "scores", *quick_data, *flags)

    check_each_file_is_spared(start, jobs.folder / "scores")
    if not script.is_copy:
        script.write_data(jobs.folder / "other", seed=0)
        start("--data-dir", "other").fails(2, "another input", "--overwrite")
        if script is not TEMPLATE:  # which has learned other classes
            start("--data-dir", jobs.folder / "other", "--overwrite").succeeds()
        check_no_path_is_kept(jobs.folder / "scores", jobs.folder.name, unbroken(1).parent.name, ROOT)


@pytest.mark.ours
def test_every_other_command_spares_files(commands, jobs):
    for name, start in commands.items():
        source = "a"
        if start.inputs in commands:  # it reads what that command wrote
            source = start.inputs
        elif start.inputs:
            write_input(jobs.folder / "a" / start.inputs, seed=0)
        check_each_file_is_spared(lambda *flags: start(source, name, *flags), jobs.folder / name)  # noqa: B023


@pytest.mark.ours
def test_a_default_folder_takes_one_command_at_a_time_holds_no_path_and_is_spared(commands, jobs, smoke, unbroken):
    run = shutil.copytree(unbroken(1), jobs.folder / "trained")
    written = {}
    for name, start in commands.items():
        source = jobs.folder / "a"
        if start.inputs in commands:
            source = written[start.inputs][0].parent
        elif start.inputs:
            write_input(source / start.inputs, seed=0)
        before = set(jobs.folder.rglob("*"))

        for signal_file in ("go", "paused.0"):
            (jobs.folder / signal_file).unlink(missing_ok=True)
        first = start(source, None, run=run, fault=(INJECT, "pause-write"))
        smoke.paused(1)
        start(source, None, "--overwrite", run=run).fails(2, "another command is writing")
        smoke.go()
        first.succeeds()

        new = [path for path in visible_files(jobs.folder) if path not in before and path.parent != jobs.folder]
        written[name] = new
        records = [record for folder in {file.parent for file in new} for record in folder.glob(".quintet/*")]
        for path in new + records:
            assert not [place for place in (jobs.folder, ROOT) if str(place).encode() in path.read_bytes()], path

        # A file with no record is the user's, though it be the very one that the command wrote.
        for folder in {path.parent for path in new}:
            shutil.rmtree(folder / ".quintet")
        before = snapshot(new[0].parent)
        start(source, None, run=run).fails(2, "no record", "--overwrite")
        assert snapshot(new[0].parent) == before


@pytest.mark.ours
def test_an_input_of_the_same_name_is_refused_and_outputs_are_never_inputs(commands, jobs):
    for start in (start for start in commands.values() if "." in start.inputs):
        for seed, folder in enumerate("ab"):
            write_input(jobs.folder / folder / start.inputs, seed)
        start("a", "a").succeeds()
        first = visible_files(jobs.folder / "a")
        start("a", "a").succeeds()
        assert visible_files(jobs.folder / "a") == first

        before = snapshot(jobs.folder / "a")
        start("b", "a").fails(2, "another input", "--overwrite")
        assert snapshot(jobs.folder / "a") == before
        (jobs.folder / "a").rename(jobs.folder / "moved")
        start("moved", "moved", "--dry-run").succeeds()


@pytest.mark.ours
@rule("refuses")
def test_all_bad_inputs_are_named_at_once_and_can_be_skipped(commands, jobs):
    for name, start in (item for item in commands.items() if item[1].inputs):
        folder = jobs.folder / (start.inputs if start.inputs in commands else "a")
        if start.inputs not in commands:
            write_input(folder / start.inputs, seed=0)
        good = next(path for path in visible_files(folder) if "recon" not in path.name and path.suffix != ".json")
        for word in ("first", "second"):
            good.with_name(f"{word}_{good.name}").write_bytes(b"")
        start(folder, name).fails(2, "first_", "second_", "--skip-unreadable")
        assert not (jobs.folder / name).exists()
        assert start(folder, name, "--skip-unreadable").succeeds().output.count("skipped:") == 2


@pytest.mark.ours
@rule("refuses")
def test_a_run_that_skipped_bad_files_can_be_evaluated(script, smoke, evaluate):
    data = smoke.jobs.folder / "data"
    script.write_data(data, seed=0)
    files = [path for path in visible_files(data) if path.suffix in (".png", ".jpg", ".obj", ".off", ".ply")]
    bad = [files[0], files[-1]]  # of a mesh set, the last is among those that are scored
    for path in bad:
        path.write_bytes(b"")
    job = smoke.start("--data-dir", data, "--steps", 2, "--run-dir", "strict")
    if job.wait() != 0:  # bad meshes are always left out, and the codec reads only the images that it cuts
        job.fails(2, "--skip-unreadable")
    smoke.start("--data-dir", data, "--steps", 2, "--skip-unreadable").succeeds()
    evaluate("--checkpoint", smoke.run).succeeds()
    everything = evaluate("--checkpoint", smoke.run, "--data-dir", data, "--output", "all", "--skip-unreadable")
    everything.succeeds()
