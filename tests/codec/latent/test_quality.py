"""Quality on images that neither training nor tuning has seen."""

import json
import sys

import pytest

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


def test_the_demos_prior_beats_webp_and_stays_near_avif_on_a_textured_photo(jobs, outside_data):
    """Against AVIF at its best this is a regression floor."""
    jobs.start(*SCRIPT, "--config", "demo", "--run-dir", "run").succeeds(1800)
    photo = outside_data("kodak") / "kodim05.png"
    scores = scored(jobs, "--data-dir", photo, "--bpp", 0.3)["scores"]["0.3 bpp"]["psnr"]
    assert scores["latent"] > max(scores["WebP"] + 1, scores["AVIF"] - 0.3)


def test_the_shipped_prior_beats_avif_at_its_best_on_kodaks_photos(jobs, outside_data):
    """On average, at equal file size."""
    flags = ("--data-dir", outside_data("kodak"), "--bpp", 0.3, "--output", "scores", "--procs", 2)
    jobs.start(*SCRIPT, "evaluate", *flags).succeeds(3000)
    result = json.loads((jobs.folder / "scores/eval.json").read_text())
    scores = result["scores"]["0.3 bpp"]["psnr"]
    assert len(result["items"]) >= 8 and scores["context"] > scores["AVIF"]
