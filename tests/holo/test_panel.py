"""The default method, which is for a real panel that nobody has calibrated."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from benchmarks.holo_network import MEMS_LEVELS
from common.errors import InputError
from common.seeding import generator
from data.images import open_rgb
from models.holo.optics import Optics, centred, propagate, transfer_function
from models.holo.panel import Panel
from models.holo.scores import fitted_scale, score
from pipelines import holo
from pipelines.holo.display import Display
from tests.holo.helpers import PHOTOS
from tests.jobs import ROOT

SCRIPT = ROOT / "train_holo.py"
DISPLAY = {"slm": (135, 240), "pitch": 8, "wavelength": 532}
PHOTO = open_rgb(PHOTOS[2])


def seen(greys, optics, gain=0.93, sigma=0.35, stray=0.1j):
    """On the ordinary panel by default, with SciPy's blur and the plain propagation."""
    phase = ndimage.gaussian_filter(gain * 2 * np.pi * (0.5 - np.asarray(greys) / 255), sigma, mode="nearest")
    field = torch.from_numpy(np.exp(1j * phase) + stray)
    return centred(propagate(field, transfer_function(optics)), optics.roi).abs().float()[None]


def test_a_panels_blur_is_its_own_adjoint():
    panel = Panel(0.9, 0.05)
    u, v = torch.randn(2, 9, 13, dtype=torch.float64, generator=generator(0))
    torch.testing.assert_close((panel.blurred(u) * v).sum(), (u * panel.blurred(v)).sum())


@pytest.mark.parametrize("file", PHOTOS, ids=lambda file: file.stem)
def test_the_default_is_good_on_both_panels(file):
    model = holo.load(**DISPLAY)
    photo = open_rgb(file)
    ours, net, double = (model.generate(photo, method) for method in (None, "net", "double-phase"))
    for result in (ours, net, double):
        expected = score(seen(result.phase[0], model.optics), model.target(photo))["psnr_amp"]
        assert result.scores["psnr_ordinary"] == pytest.approx(expected, abs=0.02)
    assert ours.scores["psnr_ordinary"] > max(25, net.scores["psnr_ordinary"] + 5)
    assert ours.scores["psnr_amp"] > double.scores["psnr_amp"] + 2


@pytest.mark.parametrize("stray", [0.14, 0.14j, -0.14, -0.14j])
def test_stray_light_of_any_phase_makes_no_rings_on_a_plain_wall(stray):
    model = holo.load(**DISPLAY)
    wall = np.full((*model.optics.roi, 3), 150, np.uint8)
    target = model.target(wall)

    def broad_ripples(method):
        amplitude = seen(model.generate(wall, method).phase[0], model.optics, stray=stray)
        return ndimage.gaussian_filter((fitted_scale(amplitude, target) * amplitude / target)[0], 2).std()

    assert broad_ripples(None) < min(0.02, broad_ripples("net") / 3)


@pytest.mark.parametrize(
    "display",
    [
        {"slm": (240, 135)},
        {"slm": (135, 240), "distance": -2.5},
        {"slm": (135, 240), "distance": 1, "aperture": 0.7},
        {"slm": (135, 240), "distance": 1, "aperture": (0.45, 0.9, 0.5, 0)},
        {"slm": (135, 240), "dc_stop": 0.05},
        {"slm": (135, 240), "levels": 16},
        {"slm": (135, 240), "levels": 4, "frames": 3},
        {"slm": (135, 240), "levels": "mems"},
    ],
    ids=str,
)
def test_on_other_displays_it_beats_the_network_on_an_ordinary_panel(display, tmp_path):
    if display.get("levels") == "mems":
        np.savetxt(tmp_path / "levels.txt", MEMS_LEVELS)
        display = display | {"levels": tmp_path / "levels.txt"}
    model = holo.load(**display)
    ours, net = (model.generate(PHOTO, method).scores for method in (None, "net"))
    assert ours["psnr_ordinary"] > net["psnr_ordinary"] + 1


def test_depth_black_and_an_offset(capsys):
    model = holo.load(**DISPLAY)
    depth = np.where(np.arange(PHOTO.width) < PHOTO.width / 2, 1.0, 9.0)[None].repeat(PHOTO.height, 0)
    assert model.generate(PHOTO, depth=depth, planes=2).scores["psnr_ordinary"] > 25
    assert math.isfinite(model.generate(np.zeros((9, 9, 3), np.uint8)).scores["psnr_amp"])
    plain = model.generate(PHOTO).phase
    assert torch.equal(model.generate(PHOTO, offset=None).phase, plain) and not capsys.readouterr().err
    assert torch.equal(model.generate(PHOTO, offset=1).phase, plain) and "--offset" in capsys.readouterr().err


def test_ideal_and_a_named_network_mean_the_network():
    net = holo.load(**DISPLAY).generate(PHOTO, "net").phase
    assert torch.equal(holo.load(**DISPLAY, ideal=True).generate(PHOTO).phase, net)
    assert torch.equal(holo.load(holo.SHIPPED, **DISPLAY).generate(PHOTO).phase, net)
    with pytest.raises(InputError, match="leave out --ideal"):
        holo.load(**DISPLAY, ideal=True).generate(PHOTO, "robust")


def test_with_no_distance_one_is_chosen_that_suits_every_colour():
    assert Display().optics("g") == Optics()
    for slm, pitch in (((1080, 1920), 8), ((2160, 3840), 3.74), ((512, 512), 15), ((1272, 1024), 12.5), ((48, 64), 8)):
        colours = [Display(slm=slm, pitch=(pitch,)).optics(channel) for channel in "rgb"]
        assert len({optics.distance for optics in colours}) == 1
        assert not any(optics.check_distance() for optics in colours)
    assert Display(slm=(1080, 1920), wavelength=(1550,)).optics("r").check_distance() is None


@pytest.mark.ci
def test_the_commands_report_both_panels(jobs, tmp_path):
    flags = ("--slm", 96, 128)
    assert "ordinary" in jobs.start(SCRIPT, "generate", PHOTOS[0], *flags).succeeds().output
    (record,) = json.loads((tmp_path / "holograms/optics.json").read_text())["holograms"].values()
    greys = Image.open(tmp_path / "holograms/astronaut_phase_g.png")
    expected = score(seen(greys, Optics(**record["optics"])), holo.load(slm=(96, 128)).target(PHOTOS[0]))["psnr_amp"]
    assert record["method"] == "robust" and record["scores"]["psnr_ordinary"] == pytest.approx(expected, abs=0.02)

    jobs.start(SCRIPT, "evaluate", *flags, "--count", 2, "--output", "scores").succeeds()
    scores = json.loads((tmp_path / "scores/eval.json").read_text())["scores"]
    assert max(scores, key=lambda method: scores[method]["psnr_ordinary"]) == "robust"
    assert max(scores, key=lambda method: scores[method]["psnr_amp"]) == "sgd"


@pytest.mark.ci
def test_a_run_keeps_its_distance_when_the_flag_is_left_out(jobs, tmp_path):
    flags = ("--builtin-data", "--slm", 24, 32, "--model", "carrier", "--global-batch", 1, "--run-dir", "run")
    jobs.start(SCRIPT, *flags, "--steps", 1, "--distance", 0.6).succeeds()
    assert "0.6 cm" in jobs.start(SCRIPT, *flags, "--steps", 2).succeeds().output
