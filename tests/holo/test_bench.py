"""Calibration, from the patterns to a hologram. Pictures are judged on the simulator, which shares no code with it."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from benchmarks.holo_bench import mapping_errors, true_psnr
from benchmarks.holo_network import MEMS_LEVELS
from common.errors import InputError
from common.seeding import generator
from common.world import World
from data.holo.bench_folder import BenchFolder
from data.images import open_rgb
from models.holo.bench import Band, Bench
from models.holo.camera import Camera
from models.holo.on_bench import BenchPropagator
from models.holo.optics import Optics
from models.holo.propagator import Propagator
from models.holo.scores import score, to_amplitude
from pipelines import holo
from pipelines.holo.bench.calibrate import calibration_loss
from pipelines.holo.bench.calibration import Rig, load_calibration
from pipelines.holo.bench.checks import checked_captures
from tests.holo.helpers import PHOTOS
from tests.jobs import ROOT, Jobs, assert_identical, metrics, saved_steps, wait_until

SCRIPT = ROOT / "train_holo.py"
FIXTURE = ROOT / "tests/fixtures/bench_v1"
DISPLAY = {"slm": (64, 80), "pitch": 8, "wavelength": 532}
FLAGS = ("--slm", 64, 80, "--pitch", 8, "--wavelength", 532)
SHORT = ("--steps", 200, "--micro-batch", 2)
PHOTO = open_rgb(PHOTOS[2])
SEED = 3
pytestmark = pytest.mark.xdist_group("holo bench")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A folder with bench/, whose captures are simulated."""
    with Jobs(tmp_path_factory.mktemp("lab")) as jobs:
        jobs.start(SCRIPT, "patterns", *FLAGS, "--count", 48).succeeds()
        jobs.start(SCRIPT, "simulate", "bench", "--seed", SEED).succeeds()
    return jobs.folder


@pytest.fixture(scope="module")
def run(lab):
    with Jobs(lab) as jobs:
        jobs.start(SCRIPT, "calibrate", "bench", *SHORT).succeeds()
    return lab / "runs/bench"


@pytest.fixture
def folder(lab, tmp_path):
    """A copy of the bench's folder, to spoil."""
    return BenchFolder.read(shutil.copytree(lab / "bench", tmp_path / "bench"))


def simulated(lab, **faults):
    return holo.SimulatedBench(BenchFolder.read(lab / "bench").setting.optics, **({"seed": SEED} | faults))


def capture_all(folder, bench, shown=lambda greys: greys):
    for name in folder.patterns:
        frame = bench.capture(shown(np.array(Image.open(folder.pattern_path(name)))))
        Image.fromarray(frame).save(folder.path / f"captures/{name}.png")


def rewrite(folder, change, suffix=".png"):
    """`change(frames, index)` gives each new frame from all the old ones, or None to leave it out."""
    files = list(folder.find_captures().values())
    frames = np.stack([np.array(Image.open(file)) for file in files]).astype(float)
    for index, file in enumerate(files):
        file.unlink()
        frame = change(frames, index)
        if frame is None:
            continue
        if suffix == ".npy":
            np.save(file.with_suffix(suffix), frame)
        elif suffix == ".tif":
            tifffile.imwrite(file.with_suffix(suffix), frame)
        else:
            frame = frame if frame.dtype == np.uint8 else frame.clip(0, 65535).astype(np.uint16)
            Image.fromarray(frame).save(file.with_suffix(suffix))


def first_mapping_error(folder, bench):
    captures = checked_captures(folder, False, World())
    with torch.no_grad():
        return mapping_errors(bench, Camera(folder.setting.optics.roi, captures.mapping, 0, 1)).mean(), captures


# ----------------------------------------------------------------------------------------------------------------------
# The model


def test_an_unfitted_bench_is_the_faultless_simulator():
    optics = Optics(532, (8, 6), 1.1, (37, 50), (30, 41), aperture=(0.8, 1.1, 0.1, 0))
    greys = torch.randint(256, optics.slm, generator=generator(0))
    expected = holo.SimulatedBench(optics, faults=0).picture(greys.numpy())
    bench = Bench(optics, torch.linspace(np.pi, -np.pi, 256)).requires_grad_(False)
    amplitude = BenchPropagator(bench, Propagator(optics)).amplitude(bench.response()[greys])
    assert score(amplitude[None], torch.from_numpy(expected).sqrt().float()[None])["psnr_amp"] > 60


def test_holograms_are_made_through_the_model_that_was_fitted():
    optics = Optics(532, (8, 8), 1.1, (40, 50), (31, 40))
    bench = Bench(optics, torch.linspace(-3, 3, 256)).requires_grad_(False)
    for index, parameter in enumerate(bench.parameters()):
        parameter += 0.03 * torch.randn(parameter.shape, generator=generator(index))
    bench.refocus.fill_(1.5)
    levels = torch.randint(256, (1, *optics.slm), generator=generator(0))
    fitted = bench(levels, Band.of(optics))
    used = BenchPropagator(bench, Propagator(bench.optics)).intensity(bench.response()[levels])
    assert score(used.sqrt(), fitted.sqrt())["psnr_amp"] > 80


# ----------------------------------------------------------------------------------------------------------------------
# The patterns and their frames


def test_one_exposure_suits_all_patterns_and_they_use_every_grey(lab):
    folder = BenchFolder.read(lab / "bench")
    patterns = np.stack([np.array(Image.open(folder.pattern_path(name))) for name in folder.patterns])
    bench = simulated(lab)
    peaks = np.array([np.quantile(bench.picture(pattern), 0.999) for pattern in patterns])
    assert peaks.min() / np.median(peaks) > 0.55 and peaks.max() / np.median(peaks) < 1 / 0.55
    assert len(np.unique(patterns)) == 256 and np.array_equal(patterns[0], patterns[-1])
    assert "calibrate bench --run-dir" in (lab / "bench/instructions.html").read_text()


@pytest.mark.ci
@pytest.mark.parametrize("seed", range(20, 28))
def test_the_roi_is_found_in_any_camera(lab, folder, seed):
    bench = simulated(lab, seed=seed, faults=1.5)
    capture_all(folder, bench)
    assert first_mapping_error(folder, bench)[0] < 1


@pytest.mark.ci
@pytest.mark.parametrize("gain", [0.65, -1.6])
def test_a_panel_of_another_range_or_sign_is_calibrated(lab, folder, jobs, gain):
    bench = simulated(lab, phases=gain * np.linspace(np.pi, -np.pi, 256))
    capture_all(folder, bench)
    output = jobs.start(SCRIPT, "calibrate", "bench", *SHORT).succeeds().output
    assert ("runs the other way" in output) == (gain < 0)
    assert true_psnr(bench, holo.load(bench=jobs.folder / "runs/bench"), PHOTO) > 28


@pytest.mark.ci
@pytest.mark.parametrize(
    ("change", "suffix"),
    [
        (lambda frames, i: (frames[i] / 257).round().astype(np.uint8), ".png"),
        (lambda frames, i: (frames[i] / 16).astype(np.uint16), ".tif"),
        (lambda frames, i: (frames[i, :, :, None] * [0.1, 1, 0.2]).astype(np.uint16), ".tif"),
        (lambda frames, i: (frames[i, :, :, None] / 257 * [0.1, 1, 0.2]).astype(np.uint8), ".bmp"),
        (lambda frames, i: frames[i] / 65535 - 0.05, ".npy"),
        (lambda frames, i: frames[i] * (1 - 0.1 * np.sin(i)), ".npy"),
    ],
    ids=["8 bits", "12 bits", "colour of 16 bits", "colour of 8 bits", "floats less a dark frame", "a drifting laser"],
)
def test_frames_as_labs_save_them(lab, folder, change, suffix, capsys):
    rewrite(folder, change, suffix)
    assert first_mapping_error(folder, simulated(lab))[0] < 1
    assert not capsys.readouterr().err


def srgb(frames):
    return 65535 * (1.055 * (frames / 65535) ** (1 / 2.4) - 0.055)


def mosaic(frame):
    rows, columns = np.indices(frame.shape)
    return frame * np.where((rows + columns) % 2, 1, 0.2)


SPOILED = {
    "none": (lambda frames, i: None, "all captures are missing"),
    "missing": (
        lambda frames, i: None if i in (7, 9) else frames[i],
        "007 is missing; 009 is missing.*--skip-unreadable",
    ),
    "clipped": (lambda frames, i: 4 * frames[i], "are clipped.*Lower the exposure"),
    "one clipped": (lambda frames, i: frames[i] * (8 if i == 6 else 1), "006 is clipped"),
    "dark": (lambda frames, i: (frames[i] / 4000).astype(np.uint8), "are dark.*Raise the exposure"),
    "one dark": (lambda frames, i: frames[i] * (0.03 if i == 6 else 1), "006 is dark"),
    "blank": (lambda frames, i: 0 * frames[i], "are blank"),
    "gamma": (lambda frames, i: 65535 * (frames[i] / 65535) ** (1 / 2.2), "gamma-encoded.*gamma to 1"),
    "sRGB": (lambda frames, i: (srgb(frames[i]) / 257).astype(np.uint8), "gamma-encoded"),
    "lagging": (lambda frames, i: frames[max(i - 1, 0)], "out of step: 002 shows pattern 001.*Wait"),
    "a dropped frame": (lambda frames, i: frames[i - (i > 21)], "out of step"),
    "one stale": (lambda frames, i: frames[i - (i == 13)], "013 is out of step, and shows pattern 012"),
    "swapped": (lambda frames, i: frames[{4: 5, 5: 4}.get(i, i)], "004 is out of step, and shows pattern 005; 005"),
    "unsettled": (lambda frames, i: 0.7 * frames[i] + 0.3 * frames[i - 1], "out of step.*pattern before"),
    "moved": (lambda frames, i: np.roll(frames[i], 4 * (i == 47), 0), "000.png and 047.png .* moved"),
    "mosaic": (lambda frames, i: mosaic(frames[i]), "raw mosaic"),
    "another size": (lambda frames, i: frames[i, : -1 - (i == 8)], "008 is [0-9]+ x"),
    "noise": (lambda frames, i: np.random.default_rng(i).random(frames[i].shape) * 9999, "cannot be found"),
}


@pytest.mark.ci
@pytest.mark.parametrize("case", SPOILED)
def test_spoiled_frames_are_named_with_the_remedy(folder, case):
    change, message = SPOILED[case]
    rewrite(folder, change)
    with pytest.raises(InputError, match=message):
        checked_captures(folder, False, World())


@pytest.mark.ci
def test_single_bad_frames_can_be_left_out(folder):
    rewrite(folder, lambda frames, i: None if i == 7 else frames[i - (i == 13)] * (0.03 if i == 6 else 1))
    (folder.path / "captures/021.png").write_bytes(b"cut short")
    assert folder.patterns.keys() - checked_captures(folder, True, World()).files.keys() == {"006", "007", "013", "021"}


def test_a_damaged_plan_or_bench_gives_a_message(tmp_path):
    rng = np.random.default_rng(0)
    for name, read in (("bench.json", BenchFolder.read), ("bench.safetensors", load_calibration)):
        contents = (FIXTURE / name).read_bytes()
        refused = 0
        for _ in range(150):
            damaged = bytearray(contents)
            damaged[rng.integers(min(len(contents), 700))] = rng.choice(list(b'019-"[]{},:.ex'))
            (tmp_path / name).write_bytes(damaged[: None if rng.random() < 0.9 else 500])
            try:
                read(tmp_path)
            except InputError:
                refused += 1
        assert refused > 75


def test_version_1_of_both_formats_opens():
    calibration = load_calibration(FIXTURE)
    assert calibration.setting == BenchFolder.read(FIXTURE).setting
    greys = torch.from_numpy(np.array(Image.open(FIXTURE / "chelsea_phase_g.png")))
    amplitude = calibration.propagator().amplitude(calibration.phase_of(greys, ""))
    stored = to_amplitude(torch.from_numpy(np.array(Image.open(FIXTURE / "chelsea_recon.png"))) / 255)
    assert score(amplitude[None], stored[None])["psnr_amp"] > 50


# ----------------------------------------------------------------------------------------------------------------------
# A calibrated bench


def test_calibration_gains_10_db_and_finds_each_fault(lab, run):
    bench = simulated(lab)
    model = holo.load(bench=run)
    assert true_psnr(bench, model, PHOTO) > max(30, true_psnr(bench, holo.load(**DISPLAY), PHOTO) + 10)
    assert mapping_errors(bench, model.colours[0].calibration.rig.camera).mean() < 0.2

    found = json.loads((run / "eval.json").read_text())["found"]
    assert found["distance_cm"] == pytest.approx(bench.distance, rel=3e-3)
    assert found["range_of_2_pi"] == pytest.approx(np.ptp(bench.response) / (2 * np.pi), abs=0.03)
    assert found["crosstalk_pixels"] == pytest.approx(bench.crosstalk, abs=0.1)
    assert found["aberration_rms_radians"] == pytest.approx(bench.aberration.std(), rel=0.15)
    assert found["camera_magnification"] == pytest.approx(bench.magnification, rel=0.05)
    assert found["camera_is_mirrored"] == bench.is_mirrored and found["camera_gamma"] == pytest.approx(1, abs=0.03)
    assert found["camera_dark_counts"] == pytest.approx(bench.dark * 65520, abs=100)


def test_the_live_loop_mends_dust_that_the_model_cannot_express(lab, run):
    bench = simulated(lab, dust=6)
    model = holo.load(bench=run)
    shown = []

    def capture(greys):
        shown.append(greys)
        return bench.capture(greys)

    before = true_psnr(bench, model, PHOTO, iterations=60)
    assert true_psnr(bench, model, PHOTO, iterations=60, capture=capture, captures=30) > before + 2
    assert len(shown) == 30 and shown[0].dtype == np.uint8 and shown[0].shape == DISPLAY["slm"]

    for wrong, message in ((lambda x: bench.capture(x) // 16, "same units"), (lambda x: x, "a frame of 64 x 80")):
        with pytest.raises(InputError, match=message):
            model.generate(PHOTO, iterations=1, capture=wrong)
    with pytest.raises(InputError, match="run `calibrate`"):
        holo.load(**DISPLAY).generate(PHOTO, capture=capture)


@pytest.mark.ci
def test_depth_levels_and_frames_on_a_bench(lab, run):
    bench = simulated(lab)
    model = holo.load(bench=run)

    def psnr(intensity):
        return score(torch.from_numpy(intensity).sqrt().float()[None], target)["psnr_amp"]

    is_near = np.indices(model.optics.roi)[1] < 32
    photo = PHOTO.resize(model.optics.roi[::-1])
    target = model.target(photo)
    deep = model.generate(photo, depth=np.where(is_near, 1.0, 9.0), planes=2, depth_range=0.3, iterations=60)
    far, near = (bench.picture(deep.phase[0].numpy(), further) for further in (0, 0.3))
    assert psnr(np.where(is_near, near, far)) > max(28, psnr(far) + 3)

    few = holo.load(bench=run, levels=8).generate(photo, iterations=60).phase[0].numpy()
    several = holo.load(bench=run, levels=8, frames=3).generate(photo, iterations=60).phase[0].numpy()
    assert len(np.unique(few)) == 8 and psnr(bench.picture(few)) > 24
    assert psnr(np.mean([bench.picture(frame) for frame in several], axis=0)) > psnr(bench.picture(few)) + 2


def test_a_bench_brings_its_optics(run):
    assert holo.load(bench=run, **DISPLAY).optics == holo.load(bench=run / "bench.safetensors").optics
    wrong = {"own --slm": {"slm": (64, 64)}, "--invert": {"invert": False}, "channel r": {"channel": "rgb"}}
    wrong |= {"leave out --ideal": {"ideal": True}, "give it as --bench": {"checkpoint": run}}
    for message, flags in wrong.items():
        with pytest.raises(InputError, match=message):
            holo.load(bench=run, **flags)
    with pytest.raises(InputError, match="run `calibrate"):
        holo.load(bench=run.parent.parent / "bench")


@pytest.mark.ci
def test_every_command_takes_the_bench(lab, run, jobs, tmp_path):
    def holo_command(*words):
        return jobs.start(SCRIPT, *words)

    def grey_picture(path):
        return to_amplitude(torch.from_numpy(np.array(Image.open(tmp_path / path))) / 255)[None]

    holo_command("generate", PHOTOS[2], "--bench", run, "--panel", 70, 90).succeeds()
    holo_command("reconstruct", "holograms").fails(2, "give that as --bench")
    holo_command("reconstruct", "holograms", "--bench", run, "--output", "again").succeeds()
    holo_command("simulate", lab / "bench", "--seed", SEED, "--show", "holograms", "--output", "seen").succeeds()
    promised = grey_picture("holograms/chelsea_recon.png")
    assert score(grey_picture("again/chelsea_recon.png"), promised)["psnr_amp"] > 60
    assert score(grey_picture("seen/chelsea_seen.png"), promised)["psnr_amp"] > 35

    network = ("--builtin-data", "--model", "unrolled", "--scale", "none", "--lr", 3e-3, "--global-batch", 1)
    network += ("--steps", 100, "--run-dir", "net")
    holo_command(*network, "--bench", run).succeeds()
    holo_command("evaluate", "--checkpoint", "net", "--methods", "net", "double-phase").succeeds()
    scores = json.loads((tmp_path / "net/eval.json").read_text())["scores"]
    trained = true_psnr(simulated(lab), holo.load(tmp_path / "net"), PHOTO)
    assert scores["net"]["psnr_amp"] > scores["double-phase"]["psnr_amp"] + 4
    assert trained > true_psnr(simulated(lab), holo.load(**DISPLAY, ideal=True), PHOTO) + 6
    holo_command("export", "--checkpoint", "net").succeeds()
    holo_command("generate", PHOTOS[2], "--checkpoint", "net/model.safetensors").fails(2, "give that as --bench")


@pytest.mark.ci
def test_a_killed_calibration_resumes_exactly_and_ranks_follow_one(lab, jobs, tmp_path):
    flags = ("calibrate", lab / "bench", "--steps", 40, "--save-every", 10, "--log-every", 1, "--run-dir")
    jobs.start(SCRIPT, *flags, "whole").succeeds()
    job = jobs.start(SCRIPT, *flags, "killed")
    wait_until(lambda: saved_steps(tmp_path / "killed"))
    os.kill(job.pid, signal.SIGKILL)
    job.wait()
    jobs.start(SCRIPT, *flags, "killed").succeeds()
    assert_identical(tmp_path / "whole", tmp_path / "killed")
    assert load_calibration(tmp_path / "whole").digest == load_calibration(tmp_path / "killed").digest

    jobs.start(SCRIPT, *flags, "two", "--procs", 2).succeeds()
    one, two = ([line["loss"] for line in metrics(tmp_path / name)][:10] for name in ("whole", "two"))
    assert two == pytest.approx(one, rel=1e-3)


@pytest.mark.ci
def test_colours_of_a_panel_with_few_levels_are_calibrated_apart_and_shown_together(jobs, tmp_path):
    np.savetxt(tmp_path / "mems.txt", MEMS_LEVELS)
    for channel in "rb":
        display = ("--slm", 48, 64, "--channel", channel, "--levels", "mems.txt", "--count", 32)
        jobs.start(SCRIPT, "patterns", *display, "--output", channel).succeeds()
        jobs.start(SCRIPT, "simulate", channel, "--faults", 0.7).succeeds()
        jobs.start(SCRIPT, "calibrate", channel, *SHORT, "--run-dir", f"runs/{channel}").succeeds()
    jobs.start(SCRIPT, "generate", PHOTOS[2], "--bench", "runs/r", "--bench", "runs/b").succeeds()
    for channel in "rb":
        model = holo.load(bench=tmp_path / "runs" / channel)
        codes = np.array(Image.open(tmp_path / f"holograms/chelsea_phase_{channel}.png"))
        seen = holo.SimulatedBench(model.stated_optics, faults=0.7, phases=MEMS_LEVELS).picture(codes)
        assert score(torch.from_numpy(seen).sqrt().float()[None], model.target(PHOTO))["psnr_amp"] > 26


@pytest.mark.ci
def test_other_patterns_never_take_the_place_of_those_that_were_captured(folder, jobs):
    jobs.start(SCRIPT, "patterns", *FLAGS, "--count", 48).succeeds()
    jobs.start(SCRIPT, "patterns", *FLAGS, "--count", 48, "--distance", 2.2).fails(2, "another input")
    rewrite(folder, lambda frames, i: frames[i] + 1)
    jobs.start(SCRIPT, "simulate", "bench").fails(2, "has changed")


def test_a_calibration_step_never_waits_for_the_device():
    camera = Camera((26, 32), load_calibration(FIXTURE).rig.camera.first_mapping, black=0, white=1)
    setting = BenchFolder.read(FIXTURE).setting
    assert camera.magnification > 1
    rig = Rig(Bench(setting.optics, torch.tensor(setting.phases)), camera).to("meta")
    levels = torch.zeros(2, 32, 40, dtype=torch.long, device="meta")
    pictures = rig(levels, torch.zeros(2, 70, 60, device="meta"), Band.of(setting.optics, "meta"))
    calibration_loss(*pictures, cell=2).backward()
    assert all(parameter.grad is not None for parameter in rig.parameters())
