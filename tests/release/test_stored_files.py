"""What a user stored with a release opens whole. Between them, these tests run each command of each script once."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file
from scipy.spatial import KDTree
from torch.utils._pytree import keystr, tree_flatten_with_path

from data.meshes import read_mesh
from tests.conformance.scripts import LATENT
from tests.jobs import ROOT, assert_same_state, metrics, snapshot, starts
from tests.release import commands
from tests.release.conftest import RELEASES, commands_of, each


def leaves(file):
    """A JSON file's values, by their paths."""
    return {keystr(path): value for path, value in tree_flatten_with_path(json.loads(file.read_text()))[0]}


def assert_same_json(now, then, rel):
    """Every key is still there, and every number but a time is the same. Texts may be reworded.

    AVIF's figures are left out: the first release ran it at settings that understated it.
    """
    now, then = leaves(now), leaves(then)
    assert then.keys() <= now.keys()
    numbers = {key: value for key, value in then.items() if isinstance(value, int | float) and "seconds" not in key}
    numbers = {key: value for key, value in numbers.items() if "AVIF" not in key}
    assert {key: now[key] for key in numbers} == pytest.approx(numbers, rel=rel, abs=1e-6)


def pixels(file):
    return np.asarray(Image.open(file)).astype(int)


def enlarged(grid):
    """Up to 1f62456 a grid held its 8 px images as they were. Now each has 96 px, between the same borders."""
    if grid.shape[1] > 96:
        return grid
    for axis in (0, 1):
        is_border = np.arange(grid.shape[axis]) % 9 == 0
        grid = grid.repeat(np.where(is_border, 1, 12), axis)
    return grid


@each("training")
def test_a_run_folder_resumes_from_its_own_config(stored, jobs, name, command):
    run = stored / "runs" / name
    then, first_start = metrics(run), starts(run)[0]
    script, *words = command.split()
    if "latent-smoke" in words:  # the changelog's upgrade step
        jobs.start(ROOT / script, "--config", run / "config.yaml").fails(2, LATENT.file)
        script = LATENT.file
    data = words[words.index("--data-dir") + 1]  # the folder has moved since
    jobs.start(ROOT / script, "--config", run / "config.yaml", "--run-dir", run, "--data-dir", data).succeeds()
    assert starts(run)[0] == first_start and [start["step"] for start in starts(run)] == [0, 2]
    assert metrics(run)[:2] == then[:2]
    # Step 4 follows an update, so it also shows that the optimiser's state was read.
    assert [line["loss"] for line in metrics(run)] == pytest.approx([line["loss"] for line in then], rel=1e-4)


@each("evaluating")
@pytest.mark.ci
def test_a_checkpoint_gets_the_scores_that_it_got(stored, jobs, name, command):
    commands.start(jobs, ROOT, command, "--checkpoint", f"runs/{name}", "--output", "new").succeeds()
    assert_same_json(stored / "new/eval.json", stored / f"scores/{name}/eval.json", rel=0.05)
    assert (stored / "new/report.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.ci
@pytest.mark.parametrize("name", ["samples", "exported", "holograms", "latent", "meshes", "views", "shipped-decoded"])
@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda folder: folder.name)
def test_a_releases_records_still_prove_what_it_wrote(release, stored, jobs, name):
    commands.start(jobs, ROOT, commands_of(release)["using"][name], "--output", f"out/{name}").succeeds()


@pytest.mark.parametrize("name", ["samples", "exported", "holograms", "latent", "meshes", "views", "inr-decoded"])
@pytest.mark.parametrize("release", RELEASES[:1], ids=lambda folder: folder.name)
def test_outputs_with_no_record_are_the_users(release, stored, jobs, name):
    before = snapshot(stored / "out")
    commands.start(jobs, ROOT, commands_of(release)["using"][name], "--output", f"out/{name}").fails(2, "--overwrite")
    assert snapshot(stored / "out") == before


@each("preparing")
def test_prepared_data_is_complete_as_it_is(stored, jobs, name, command):
    def data():
        files = snapshot(stored / {"gifs": "meshes", "gvs": "streets"}[name])
        return {path: contents for path, (_, contents) in files.items()}

    before = data()
    commands.start(jobs, ROOT, command).succeeds()
    assert len(before) > 10 and data() == before


@each("using")
@pytest.mark.ci
def test_a_command_writes_what_it_wrote(stored, jobs, name, command):
    """From stored checkpoints, priors, .inr files, phase maps and optics.json."""
    commands.start(jobs, ROOT, command, "--output", "new").succeeds()
    files = [
        file
        for file in (stored / "out" / name).rglob("*")
        if file.is_file() and "/." not in str(file.relative_to(stored))
    ]
    assert files
    for then in files:
        now = stored / "new" / then.relative_to(stored / "out" / name)
        if name.endswith("decoded"):
            np.testing.assert_array_equal(pixels(now), pixels(then))
        elif then.name.endswith("_preview.png"):  # a mesh's picture is for the eye, and is drawn anew
            assert pixels(now).std() > 0
        elif then.name == "grid.png":
            assert np.mean(pixels(now) == enlarged(pixels(then))) > 0.97
        elif then.suffix == ".png":  # another processor may round a pixel the other way
            assert np.mean(pixels(now) == pixels(then)) > 0.97, then.name
        elif then.suffix == ".json":
            assert_same_json(now, then, rel=0.05)
        elif then.suffix == ".inr":  # its search may end elsewhere; its record has the PSNR
            assert now.stat().st_size == then.stat().st_size
        elif then.suffix == ".obj":  # or label a cube the other way
            distances, _ = KDTree(read_mesh(now).vertices).query(read_mesh(then).vertices)
            assert np.mean(distances < 1e-3) > 0.9
        elif then.name == "model.safetensors":  # its config gains today's settings
            assert_same_state(load_file(now), load_file(then))
        else:
            assert now.read_bytes() == then.read_bytes(), then.name
