"""train_holo.py as a user runs it."""

import gzip
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from data.holo.photos import Fit
from models.holo.generators import DEFAULTS
from models.holo.optics import Optics, centred, propagate, transfer_function
from models.holo.scores import score, to_amplitude
from tests.holo.helpers import PHOTOS
from tests.jobs import ROOT, Jobs, assert_identical, load_last, metrics
from tests.samples import write_photos

SCRIPT, FIXTURES, PHOTO = ROOT / "train_holo.py", ROOT / "tests/fixtures", PHOTOS[0]
SMOKE = ("--config", "smoke")
pytestmark = [pytest.mark.ci, pytest.mark.xdist_group("holo commands")]


@pytest.fixture
def holo(jobs):
    return lambda *words: jobs.start(SCRIPT, *words)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A smoke run for each colour."""
    with Jobs(tmp_path_factory.mktemp("holo")) as jobs:
        for channel in "rgb":
            jobs.start(SCRIPT, *SMOKE, "--channel", channel, "--run-dir", channel).succeeds()
    return {channel: jobs.folder / channel for channel in "rgb"}


def pixels(path):
    return np.asarray(Image.open(path)).astype(int)


def records(folder):
    return json.loads((folder / "optics.json").read_text())["holograms"]


@pytest.mark.parametrize("method", ["net", "net+sgd", "double-phase", "gs", "sgd"])
def test_the_score_is_that_of_the_file(holo, runs, tmp_path, method):
    """Decoded as optics.json says, and propagated by the plain path."""
    holo("generate", PHOTO, "--checkpoint", runs["g"], "--method", method, "--output", "out").succeeds()
    record = records(tmp_path / "out")["astronaut_phase_g.png"]
    assert Image.open(tmp_path / "out/astronaut_phase_g.png").mode == "L"
    phase = torch.from_numpy(2 * np.pi * (1 - pixels(tmp_path / "out/astronaut_phase_g.png") / 255) - np.pi)
    optics = Optics(**record["optics"])
    amplitude = centred(propagate(torch.exp(1j * phase), transfer_function(optics)).abs(), optics.roi)
    expected = score(amplitude[None], to_amplitude(Fit(optics.roi, channels="g").pixels(PHOTO).double() / 255))
    assert {name: record["scores"][name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_three_networks_make_a_colour_picture_that_reconstructs(holo, runs, tmp_path):
    checkpoints = [word for channel in "bgr" for word in ("--checkpoint", runs[channel])]
    job = holo(
        "generate", *checkpoints, "--method", "net+sgd", "--iterations", 200, PHOTO, "--output", "out"
    ).succeeds()
    assert "other optics" not in job.output
    assert {name[-5]: record["optics"]["wavelength"] for name, record in records(tmp_path / "out").items()} == {
        "r": 638,
        "g": 520,
        "b": 450,
    }
    shown = pixels(tmp_path / "out/astronaut_recon.png")
    assert np.abs(shown - Fit((18, 26)).read(PHOTO)).mean() < 8
    holo("reconstruct", "out", "--output", "again").succeeds()
    np.testing.assert_array_equal(pixels(tmp_path / "again/astronaut_recon.png"), shown)


def test_a_network_warns_of_other_optics(holo, runs, tmp_path):
    assert (
        "other optics"
        in holo("generate", PHOTO, "--checkpoint", runs["g"], "--channel", "rgb", "--output", "a").succeeds().output
    )
    job = holo(
        "generate", "--checkpoint", runs["g"], "--slm", 41, 50, PHOTO, "--distance", 0.6, "--output", "b"
    ).succeeds()
    assert "other optics" in job.output and pixels(tmp_path / "b/astronaut_phase_g.png").shape == (41, 50)


def test_panel_settings_change_the_file_but_not_the_picture(holo, tmp_path):
    (tmp_path / "lut.csv").write_text("".join(f"{level},{(level + 100) % 256}\r\n" for level in range(256)))
    common = ("generate", *SMOKE, "--method", "double-phase")
    holo(*common, PHOTO, "--output", "plain", "--offset", 3).succeeds()
    holo(
        *common, "--invert", "no", "--lut", "lut.csv", "--offset", "auto", "--panel", 30, 40, PHOTO, "--output", "panel"
    ).succeeds()
    plain, panel = (records(tmp_path / name)["astronaut_phase_g.png"]["scores"] for name in ("plain", "panel"))
    assert pixels(tmp_path / "panel/astronaut_phase_g.png").shape == (30, 40)
    assert panel["psnr_amp"] == pytest.approx(plain["psnr_amp"], abs=0.05) and panel["jumps"] < plain["jumps"] / 2

    stripped = tmp_path / "panel/astronaut_phase_g.png"  # optics.json stands in for the text chunk
    Image.fromarray(np.array(Image.open(stripped))).save(stripped)
    holo("reconstruct", stripped, "--output", "again").succeeds()
    np.testing.assert_array_equal(*(pixels(tmp_path / name / "astronaut_recon.png") for name in ("panel", "again")))
    assert "crops" in holo(*common, PHOTO, "--panel", 20, 40).succeeds().output


def test_a_foreign_file_needs_flags_and_is_sharpest_at_its_distance(holo, tmp_path):
    holo("generate", PHOTO, *SMOKE, "--method", "sgd", "--output", "out").succeeds()
    Image.fromarray(np.array(Image.open(tmp_path / "out/astronaut_phase_g.png"))).save(tmp_path / "7.bmp")
    holo("reconstruct", "7.bmp").fails(2, "7.bmp", "--distance")
    holo(
        "reconstruct", "7.bmp", "--distance", 0.4, "--roi", 18, 26, "--focus", 0.3, 0.4, 0.5, "--output", "stack"
    ).succeeds()
    photo = Fit((18, 26), channels="g").read(PHOTO).ravel()
    near, sharp, far = (
        np.corrcoef(pixels(tmp_path / f"stack/7_recon_{cm}cm.png").ravel(), photo)[0, 1] for cm in (0.3, 0.4, 0.5)
    )
    assert sharp > 0.98 and max(near, far) < 0.8


def test_folders_are_split_over_ranks_and_nothing_is_overwritten(holo, runs, tmp_path):
    write_photos(tmp_path / "my photos/a", 2), write_photos(tmp_path / "my photos/b", 2, seed=1)
    for ranks in (1, 3):
        holo("generate", "my photos", "--checkpoint", runs["g"], "--output", ranks, "--procs", ranks).succeeds()
    files = [{path.name: path.read_bytes() for path in (tmp_path / ranks).glob("[!.]*")} for ranks in "13"]
    assert files[0] == files[1] and len({record["source_digest"] for record in records(tmp_path / "1").values()}) == 4
    holo("generate", PHOTO, "--checkpoint", runs["r"], "--output", 1).succeeds()
    assert len(records(tmp_path / "1")) == 5


def test_evaluate_scores_every_photo_of_a_folder_and_agrees_with_validation(holo, runs, tmp_path):
    holo("evaluate", "--checkpoint", runs["g"], "--output", "own").succeeds()
    result = json.loads((tmp_path / "own/eval.json").read_text())
    assert (
        list(result["scores"]) == list(result["seconds"]) == ["net", "net+sgd", "double-phase", "gs", "sgd", "robust"]
    )
    assert result["scores"]["net"]["psnr_amp"] == pytest.approx(metrics(runs["g"])[-1]["val_psnr"], abs=0.02)

    old = ("--weight", runs["g"], "--data", write_photos(tmp_path / "$p$", 6), "--project", "val", "--name", "x")
    holo("evaluate", *old, "--save-all-poh", "--save-all-recon", "--methods", "net").succeeds()
    assert len(json.loads((tmp_path / "val/x/eval.json").read_text())["items"]) == 6
    assert len(list(tmp_path.glob("val/x/net/*.png"))) == 12


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["generate", "--method", "sgd"], ["no photos"]),
        (["generate", PHOTO, *SMOKE, "--levels", 1], ["--levels", "2 to 256"]),
        (["generate", PHOTO, *SMOKE, "--levels", 4, "--offset", "auto"], ["--offset", "--levels"]),
        (["generate", PHOTO, *SMOKE, "--depth", PHOTO], ["astronaut.png", "false colours"]),
        (["generate", "gone.png", "--method", "gs"], ["gone.png", "does not exist"]),
        (["generate", PHOTO, "bad.png", *SMOKE, "--method", "gs"], ["bad.png"]),
        (["generate", PHOTO, "--method", "gs", "--slm", 64, "--roi", 80], ["--roi 80 x 80", "--slm 64 x 64"]),
        (["generate", PHOTO, "--method", "gs", "--slm", 8000], ["limit"]),
        (["generate", PHOTO, "--method", "gs", "--wavelength", "520e-9"], ["--wavelength", "at least"]),
        (["generate", PHOTO, "--method", "gs", "--channel", "rgb", "--wavelength", 532], ["three"]),
        (["generate", PHOTO, "--checkpoint", "foreign.pt"], ["foreign.pt", "another propagation kernel"]),
        ([*SMOKE, "--distance", 2000], ["--distance 0.378"]),
        ([*SMOKE, "--channel", "rgb"], ["one wavelength"]),
        ([*SMOKE, "--depth", 9], ["at most 5"]),
        ([*SMOKE, "--model", "holonet", "--global-batch", 5, "--micro-batch", 1, "--procs", 2], ["batch norm"]),
        ([], ["--data-dir"]),
    ],
    ids=lambda value: " ".join(str(word)[-14:] for word in value),
)
def test_bad_input_gets_one_message_before_any_work(holo, tmp_path, words, message):
    (tmp_path / "bad.png").write_bytes(PHOTO.read_bytes()[:5000])
    torch.save({"epoch": 3, "model": {}}, tmp_path / "foreign.pt")
    holo(*words).fails(2, *message)
    assert not (tmp_path / "holograms").exists() and not (tmp_path / "runs").exists()


def test_the_plateau_lowers_the_rate_alike_on_all_ranks(holo, tmp_path):
    """A rank with another rate would hold other weights, which the save refuses."""
    for ranks in (1, 2):
        holo(*SMOKE, "--lr", 1e-6, "--steps", 40, "--run-dir", ranks, "--procs", ranks).succeeds()
    lines = metrics(tmp_path / "2")
    epochs = np.reshape([line["loss"] for line in lines], (10, 4)).mean(1)
    stalls = [epoch > 0 and epochs[epoch] >= epochs[:epoch].min() * (1 - 1e-4) for epoch in range(9)]
    assert any(stalls)
    assert [line["lr"] for line in lines[4::4]] == pytest.approx(1e-6 * 0.8 ** np.cumsum(stalls), rel=1e-6, abs=0)
    assert [line["lr"] for line in lines] == [line["lr"] for line in metrics(tmp_path / "1")]


def test_batch_norm_follows_one_rank_and_resumes_exactly(holo, tmp_path):
    flags = (*SMOKE, "--model", "holonet", "--lr", 1e-4, "--global-batch", 7)
    for name, ranks, budgets in (("one", 1, [10]), ("three", 3, [10]), ("resumed", 3, [10, 10])):
        for steps in budgets:
            for file in ("best.pt", "step_00000010.pt"):
                (tmp_path / name / "checkpoints" / file).unlink(missing_ok=True)
            holo(*flags, "--steps", steps, "--run-dir", name, "--procs", ranks).succeeds()
    assert_identical(tmp_path / "resumed", tmp_path / "three")
    one, three = ([line["loss"] for line in metrics(tmp_path / name)] for name in ("one", "three"))
    assert three == pytest.approx(one, rel=1e-4)


def test_the_cache_on_disk_trains_the_same_model(holo, runs, tmp_path):
    holo(*SMOKE, "--cache", "disk", "--run-dir", "run").succeeds()
    assert_identical(tmp_path / "run", runs["g"])


def test_pretrained_weights_are_the_start_and_not_needed_again(holo, runs, tmp_path):
    shutil.copytree(runs["g"], tmp_path / "base")
    flags = (*SMOKE, "--pretrained-weight", "base", "--model", "unet", "--channel", "r", "--lr", 0, "--run-dir", "run")
    holo(*flags, "--steps", 2).succeeds()
    shutil.rmtree(tmp_path / "base")
    holo(*flags, "--steps", 4).succeeds()
    torch.testing.assert_close(load_last(tmp_path / "run")["state"]["net"], load_last(runs["g"])["state"]["net"])


@pytest.mark.quality("holo")
@pytest.mark.parametrize("model", DEFAULTS)
def test_each_model_learns(holo, tmp_path, model):
    size = ("--slm", 32, "--roi", 26, "--distance", 0.5, "--width", 8, "--depth", 3, "--global-batch", 2)
    rate = ("--lr", 5e-4 if model == "nhvc" else 3e-3, "--lr-decay", "linear", "--steps", 500)
    holo(*SMOKE, *size, *rate, "--model", model, "--eval-every", 10, "--save-every", 500, "--run-dir", "run").succeeds(
        600
    )
    scores = [line["val_psnr"] for line in metrics(tmp_path / "run") if "val_psnr" in line]
    print(f"{model}: {scores[0]:.1f} to {scores[-1]:.1f} dB")
    assert scores[-1] > scores[0] + 1, scores


@pytest.mark.parametrize("colour", ["red", "green", "blue"])
def test_the_1080p_presets_pass_a_dry_run(holo, colour):
    """With no memory for the trial of a step, which would take minutes. That gives the only warning."""
    output = holo("--config", f"1080p-{colour}", "--builtin-data", "--max-memory", 0.1, "--dry-run").succeeds().output
    assert {"red": "638", "green": "520", "blue": "450"}[
        colour
    ] + " nm, 20 cm, 6.4 um, SLM 1088 x 1920, ROI 880 x 1600" in output
    assert "2,868,466 parameters" in output and output.count("warning") == output.count("--max-memory") == 1


def test_version_1_files_still_open(holo, tmp_path):
    (tmp_path / "old.pt").write_bytes(gzip.decompress((FIXTURES / "holo_v1.pt.gz").read_bytes()))
    holo("generate", PHOTO, "--checkpoint", "old.pt", "--output", "new").succeeds()
    holo("reconstruct", FIXTURES / "holo_v1_phase_g.png", "--output", "old").succeeds()
    for file in ("new/astronaut_recon.png", "old/holo_v1_recon.png"):
        assert np.abs(pixels(tmp_path / file) - pixels(FIXTURES / "holo_v1_recon.png")).max() <= 1
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    (tmp_path / "old.pt").rename(tmp_path / "run/checkpoints/step_00000020.pt")
    (tmp_path / "old.yaml").write_text(json.dumps(load_last(tmp_path / "run")["config"]))
    assert "resumes (step 20" in holo("--config", "old.yaml", "--run-dir", "run", "--steps", 22).succeeds().output
