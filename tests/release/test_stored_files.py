"""What a user stored with a release opens whole. Between them, these tests run each command of each script once."""

import json

import numpy as np
import pytest
from PIL import Image
from scipy.spatial import KDTree
from torch.utils._pytree import keystr, tree_flatten_with_path

from data.meshes import read_mesh
from tests.jobs import ROOT, metrics, snapshot, starts
from tests.release import commands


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


@pytest.mark.parametrize("name", commands.TRAINING)
def test_a_run_folder_resumes_from_its_own_config(stored, jobs, name):
    run = stored / "runs" / name
    then, first_start = metrics(run), starts(run)[0]
    script, *words = commands.TRAINING[name].split()
    data = words[words.index("--data-dir") + 1]  # the folder has moved since
    jobs.start(ROOT / script, "--config", run / "config.yaml", "--run-dir", run, "--data-dir", data).succeeds()
    assert starts(run)[0] == first_start and [start["step"] for start in starts(run)] == [0, 2]
    assert metrics(run)[:2] == then[:2]
    # Step 4 follows an update, so it also shows that the optimiser's state was read.
    assert [line["loss"] for line in metrics(run)] == pytest.approx([line["loss"] for line in then], rel=1e-4)


@pytest.mark.parametrize("name", commands.EVALUATING)
def test_a_checkpoint_gets_the_scores_that_it_got(stored, jobs, name):
    commands.start(jobs, ROOT, commands.EVALUATING[name], "--checkpoint", f"runs/{name}", "--output", "new").succeeds()
    assert_same_json(stored / "new/eval.json", stored / f"scores/{name}/eval.json", rel=0.05)
    assert (stored / "new/report.png").read_bytes().startswith(b"\x89PNG")


AGAIN = {
    **{f"scores/{name}": f"{command} --checkpoint runs/{name}" for name, command in commands.EVALUATING.items()},
    **{f"out/{name}": command for name, command in commands.USING.items()},
}


@pytest.mark.ci
@pytest.mark.parametrize("output", AGAIN)
def test_a_command_runs_again_into_the_folder_that_the_release_wrote(stored, jobs, output):
    commands.start(jobs, ROOT, AGAIN[output], "--output", output).succeeds()


@pytest.mark.ci
@pytest.mark.parametrize("name", ["holograms", "latent"])
def test_another_photo_of_the_same_name_does_not_replace_what_the_release_wrote(stored, jobs, name):
    (stored / "other").mkdir()
    (stored / "photos/1.png").rename(stored / "other/0.png")
    command = commands.USING[name].replace("photos/0.png", "other/0.png")
    commands.start(jobs, ROOT, command, "--output", f"out/{name}").fails(2, "--overwrite")


@pytest.mark.parametrize("name", commands.PREPARING)
def test_prepared_data_is_complete_as_it_is(stored, jobs, name):
    def data():
        files = snapshot(stored / {"gifs": "meshes", "gvs": "streets"}[name])
        return {path: contents for path, (_, contents) in files.items()}

    before = data()
    commands.start(jobs, ROOT, commands.PREPARING[name]).succeeds()
    assert len(before) > 10 and data() == before


@pytest.mark.parametrize("name", commands.USING)
def test_a_command_writes_what_it_wrote(stored, jobs, name):
    """From stored checkpoints, priors, .inr files, phase maps and optics.json."""
    commands.start(jobs, ROOT, commands.USING[name], "--output", "new").succeeds()
    files = [file for file in (stored / "out" / name).rglob("*") if file.is_file() and file.name[0] != "."]
    assert files
    for then in files:
        now = stored / "new" / then.relative_to(stored / "out" / name)
        if name.endswith("decoded"):
            np.testing.assert_array_equal(pixels(now), pixels(then))
        elif then.name.endswith("_preview.png"):  # a mesh's picture is for the eye, and is drawn anew
            assert pixels(now).std() > 0
        elif then.suffix == ".png":  # another processor may round a pixel the other way
            assert np.mean(pixels(now) == pixels(then)) > 0.97, then.name
        elif then.suffix == ".json":
            assert_same_json(now, then, rel=0.05)
        elif then.suffix == ".inr":  # its search may end elsewhere; its record has the PSNR
            assert now.stat().st_size == then.stat().st_size
        elif then.suffix == ".obj":  # or label a cube the other way
            distances, _ = KDTree(read_mesh(now).vertices).query(read_mesh(then).vertices)
            assert np.mean(distances < 1e-3) > 0.9
        else:
            assert now.read_bytes() == then.read_bytes(), then.name
