"""A command replaces only what its records prove that it wrote, and an earlier result never mixes with a new one."""

import json
import os
import shutil
import signal
from contextlib import nullcontext

import numpy as np
import pytest
from PIL import Image

from common import outputs
from common.config import Options
from common.errors import InputError
from common.outputs import claim
from common.runtime.files import digest_of, write_json
from common.world import World
from tests.conformance.scripts import DDPM, GIFS, GVS, HOLO
from tests.jobs import ROOT, metrics, snapshot
from tests.samples import write_input, write_meshes
from tests.smoke import INJECT


@pytest.fixture
def command():
    outputs.begin("encode")
    yield
    outputs.end()
    outputs.begin("")


@pytest.mark.parametrize("version", [1, 2])
def test_stored_records_still_count_after_a_move(tmp_path, command, version):
    folder = shutil.copytree(ROOT / f"tests/fixtures/outputs_v{version}", tmp_path / "moved")
    (folder / "photo.txt").write_text("edited, but where it was beside the output")
    (folder / "other.txt").write_text("another photo")
    with pytest.raises(InputError, match=r"made from another input \(photo.txt, words\)"):
        claim({folder / "out/result.txt": (folder / "other.txt", "words")}, Options(), World())
    claim({folder / "out/result.txt": (folder / "photo.txt", "words")}, Options(), World())


@pytest.mark.parametrize("was_there", [False, True])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_file_that_is_saved_during_the_work_stays(tmp_path, command, was_there, overwrite):
    path = tmp_path / "result.txt"
    if was_there:
        write_json(path, "first", claim({path: ("words",)}, Options(), World()).open)
        outputs.end()
    claimed = claim({path: ("words",)}, Options(overwrite=overwrite), World())
    path.write_text("the user's")
    refused = pytest.raises(InputError, match="was saved while this command ran")
    with refused if was_there else nullcontext():  # a file that was not there is none to discard
        claimed.discard([path])
    with pytest.raises(InputError, match="was saved while this command ran"):
        write_json(path, "ours", claimed.open)
    assert path.read_text() == "the user's" and not list(tmp_path.glob(".*partial"))


def names_in(folder, pattern="[!.]*"):
    return sorted(path.name for path in folder.glob(pattern))


def sample(jobs, *flags, fault=()):
    return jobs.start(*fault, DDPM.path, "sample", "--sample-steps", 1, *flags)


def test_a_new_set_of_samples_takes_the_place_of_the_whole_old_one(jobs):
    folder = jobs.folder / "runs/digits-v1/generated"
    sample(jobs, "--label", 7, "--count", 5).succeeds()
    (folder / "notes.png").write_text("mine")
    sample(jobs, "--label", 3, "--count", 2).succeeds()
    assert names_in(folder) == ["000000.png", "000001.png", "grid.png", "notes.png"]
    sample(jobs, "--count", 2, "--npz").succeeds()
    assert names_in(folder) == ["grid.png", "notes.png", "samples.npz"]

    sample(jobs, "--label", 7, "--count", 3).succeeds()
    stopped = sample(jobs, "--label", 3, "--count", 3, "--batch-size", 1, fault=(INJECT, "parts:1"))
    assert stopped.wait() == 128 + signal.SIGUSR1 and names_in(folder) == ["000000.png", "notes.png"]


def test_a_users_picture_is_never_taken_for_a_sample(jobs):
    Image.new("RGB", (59, 59), "white").save(jobs.folder / "logo.png")  # the size of a grid of four digits
    (folder := jobs.folder / "runs/digits-v1/generated").mkdir(parents=True)
    Image.new("L", (28, 28)).save(folder / "000009.png")
    before = snapshot(folder), (jobs.folder / "logo.png").read_bytes()
    sample(jobs, "--count", 4, "--save-path", "logo.png").fails(2, "logo.png", "--overwrite")
    sample(jobs, "--count", 4, "--overwrite").fails(2, "000009.png", "would mix")
    assert (snapshot(folder), (jobs.folder / "logo.png").read_bytes()) == before


@pytest.mark.ci
def test_render_removes_its_own_old_files_and_no_others(jobs):
    write_input(jobs.folder / "map.png", seed=0)
    folder = jobs.folder / "rendered/map"

    def render(*flags):
        return jobs.start(GVS.path, "render", "map.png", *flags)

    render("--frames", 2, "--glb").succeeds()
    render("--frames", 1).succeeds()
    assert names_in(folder, "[acs]*") == ["animation.gif", "cameras.json", "color_0000.png"]
    cameras = json.loads((folder / "cameras.json").read_text())
    weights = ROOT / "pipelines/gvs/weights/towns-v2.safetensors"
    assert cameras["weights"].startswith(f"{weights.name}, step") and cameras["weights_digest"] == digest_of(weights)

    for name in ("scene.glb", "animation.mp4"):
        (folder / name).write_text("mine")
    render("--frames", 1, "--overwrite").succeeds()
    assert (folder / "scene.glb").read_text() == (folder / "animation.mp4").read_text() == "mine"
    render("--frames", 1, "--glb").fails(2, "scene.glb")
    shutil.copy(folder / "color_0000.png", folder / "color_0050.png")
    render("--frames", 1, "--overwrite").fails(2, "color_0050.png", "would mix")


@pytest.mark.parametrize("script", [DDPM], ids=str)
@pytest.mark.ci
def test_an_evaluation_leaves_none_of_an_earlier_ones_files_but_those_that_it_reads(jobs, unbroken):
    def evaluate(*flags):
        words = ("--checkpoint", unbroken(1), "--output", "scores", *DDPM.scoring.split())
        return jobs.start(DDPM.path, "evaluate", *words, *flags)

    evaluate().succeeds()
    evaluate("--stats", "scores/sample_stats.npz").fails(2, "would be replaced")
    evaluate("--stats", "scores/reference_stats.npz").succeeds()
    evaluate("--only", "bound").succeeds()
    assert names_in(jobs.folder / "scores") == ["eval.json", "report.png"]


def generate(jobs, *flags, fault=()):
    display = ("--method", "double-phase", "--slm", 24, 32, "--distance", 0.4, "--settle", 0)
    return jobs.start(*fault, HOLO.path, "generate", *display, *flags)


def test_a_holograms_old_colours_and_frames_go_and_one_command_for_each_colour_adds_up(jobs):
    write_input(jobs.folder / "a.png", seed=0)
    folder = jobs.folder / "holograms"

    def phases_after(*flags):
        generate(jobs, "a.png", *flags).succeeds()
        assert sorted(json.loads((folder / "optics.json").read_text())["holograms"]) == names_in(folder, "*phase*")
        return [name.removeprefix("a_phase_").removesuffix(".png") for name in names_in(folder, "*phase*")]

    assert len(phases_after("--channel", "rgb", "--frames", 2)) == 6
    assert phases_after("--channel", "rgb") == ["b", "g", "r"]
    assert phases_after("--channel", "g") == ["g"]
    assert phases_after("--channel", "r", "--no-invert") == ["g", "r"]
    for flags, cause in {("--distance", 0.5): "distance", ("--frames", 2): "frames"}.items():
        generate(jobs, "a.png", "--channel", "b", *flags).fails(2, "a_phase_", cause, "--overwrite")
    write_input(jobs.folder / "a.png", seed=1)
    generate(jobs, "a.png", "--channel", "b").fails(2, "source")
    assert phases_after("--channel", "b", "--overwrite") == ["b"]

    for distances in ((0.3, 0.4), (0.5,)):
        jobs.start(HOLO.path, "reconstruct", folder, "--output", "seen", "--focus", *distances).succeeds()
    assert names_in(jobs.folder / "seen") == ["a_recon_0.5cm.png"]


def test_a_stopped_command_does_not_go_on_with_other_image_bits(jobs):
    (jobs.folder / "photos").mkdir()
    for name in "ab":
        Image.fromarray(np.arange(0, 1024, 4, np.uint16).reshape(16, 16)).save(jobs.folder / f"photos/{name}.png")
    assert generate(jobs, "photos", "--image-bits", 12, fault=(INJECT, "parts:1")).wait() == 128 + signal.SIGUSR1
    generate(jobs, "photos", "--image-bits", 10).succeeds()
    first, second = (np.array(Image.open(jobs.folder / f"holograms/{name}_recon.png")) for name in "ab")
    assert np.array_equal(first, second)


def test_jobs_that_write_other_files_share_a_folder_and_a_killed_one_keeps_nobody_out(jobs, smoke):
    for name in "ab":
        write_input(jobs.folder / f"{name}.png", seed=0)
    first = generate(jobs, "a.png", fault=(INJECT, "pause-write"))
    (pid,) = smoke.paused(1)
    generate(jobs, "b.png").succeeds()
    os.kill(pid, signal.SIGKILL)
    first.wait()
    generate(jobs, "a.png").succeeds()
    assert names_in(jobs.folder / "holograms", "*phase*") == ["a_phase_g.png", "b_phase_g.png"]
    assert not list(jobs.folder.glob("holograms/.quintet/*.running"))


@pytest.mark.parametrize("script", [GIFS], ids=str)
def test_training_leaves_a_set_of_meshes_alone_and_reads_prepared_files_where_they_lie(smoke, jobs):
    data = write_meshes(jobs.folder / "meshes", count=3)
    flags = ("--data-dir", data, "--n-val", 1, "--n-test", 0, "--num-points", 200, "--pairs", 100)

    def train(name):
        before = snapshot(data)
        smoke.start(*flags, "--steps", 1, "--cache-dir", f"{name}-cache", "--run-dir", name).succeeds()
        assert snapshot(data) == before
        return metrics(jobs.folder / name), list(jobs.folder.glob(f"{name}-cache/meshes/*"))

    log, cached = train("first")
    assert len(cached) == 3
    jobs.start(GIFS.path, "prepare", *flags).succeeds()
    assert train("second") == (log, [])
