"""Quality on images that neither training nor tuning has seen."""

import json
import sys

import pytest

from data.inr.pictures import read_pixels
from pipelines.inr.other_codecs import at_size, sweep
from tests.jobs import ROOT

SCRIPT = [sys.executable, ROOT / "examples/train_photo_codec.py"]
pytestmark = pytest.mark.quality("latent")


def scored(jobs, *flags):
    jobs.start(*SCRIPT, "evaluate", "--checkpoint", "run", *flags).succeeds(900)
    return json.loads((jobs.folder / "run/eval.json").read_text())


def test_cifar10_at_128_bytes_after_a_fifth_of_the_presets_training(jobs, outside_data):
    data = ("--data-dir", outside_data("cifar10"))
    jobs.start(*SCRIPT, "--config", "latent-cifar10-cpu", *data, "--steps", 1400, "--run-dir", "run").succeeds(1800)
    result, unfitted = (scored(jobs, "--count", 32, *flags) for flags in ([], ["--fit-steps", 1]))
    assert all(item["bytes"] == 128 and item["psnr"]["latent"] > item["psnr"]["linear"] for item in result["items"])
    scores, without = (one["scores"]["own rate"]["psnr"] for one in (result, unfitted))
    assert scores["latent"] > max(scores["linear"] + 2, without["latent"])


def test_the_demos_prior_beats_webp_and_avifs_defaults_on_a_textured_photo(jobs, outside_data):
    jobs.start(*SCRIPT, "--config", "demo", "--run-dir", "run").succeeds(1800)
    photo = outside_data("kodak") / "kodim05.png"
    scores = scored(jobs, "--data-dir", photo, "--bpp", 0.3)["scores"]["0.3 bpp"]["psnr"]
    avif = sweep("AVIF", read_pixels(photo), speed=6, subsampling="4:2:0", advanced=None)
    assert scores["latent"] > max(scores["WebP"] + 1, at_size(avif, 14_745)[0])
