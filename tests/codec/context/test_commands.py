"""The shipped prior, as a user runs it; and the aims that are not sizes."""

import gzip
import json
import shutil
import sys

import numpy as np
import pytest
import torch
from skimage import data
from skimage.metrics import peak_signal_noise_ratio

from common.errors import InputError
from common.world import World
from pipelines import inr as api
from pipelines.inr.published import read_published
from pipelines.inr.rate_control import WINDOW_DB
from tests.conformance.scripts import LATENT
from tests.inr.test_commands import FIXTURES, SCRIPT, photo, pixels, record

PHOTO = data.coffee()[64:192, 192:320]
GOLDEN = ("context_v1_photo", "context_v1_strip", "context_v1_screen", "tuned_v1_eye", "tuned_v1_psnr")


@pytest.fixture
def inr(jobs):
    return lambda *words: jobs.start(SCRIPT, *words)


def psnr_of(codec, contents):
    return peak_signal_noise_ratio(PHOTO, codec.decode(contents).permute(1, 2, 0).numpy())


def test_the_shipped_priors_never_change():
    assert api.load("photo-v1").prior.fingerprint.hex()[:24] == "3821c05d30f3d0126dd0d0f7"
    assert api.load("photo-v2").prior.fingerprint.hex()[:24] == "160597dbc7207e0114cfdb5b"


def test_the_golden_files_decode_to_the_golden_pixels():
    """A photo; two regions, with coarse passes and corrections; a drawing round a photo; and photo-v2's aims."""
    for name in GOLDEN:
        decoded = api.load().decode((FIXTURES / f"{name}.inr").read_bytes())
        np.testing.assert_array_equal(decoded.permute(1, 2, 0), pixels(FIXTURES / f"{name}.png"))


@pytest.mark.ci
@pytest.mark.parametrize(
    "env",
    [
        {"OMP_NUM_THREADS": "3"},
        {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4"},
    ],
    ids=["3 threads", "no AVX"],
)
def test_they_do_in_a_fresh_process_that_is_told_of_no_prior(jobs, tmp_path, env):
    for name in GOLDEN:
        shutil.copy(FIXTURES / f"{name}.inr", tmp_path)
    jobs.start(sys.executable, SCRIPT, "decode", ".", "--output", ".", env=env).succeeds()
    for name in GOLDEN:
        np.testing.assert_array_equal(pixels(tmp_path / f"{name}.png"), pixels(FIXTURES / f"{name}.png"))


@pytest.mark.ci
def test_a_photo_goes_there_and_back_with_no_training(inr, tmp_path):
    file = photo(tmp_path / "photo.jpg", 70, 100)
    assert "using the shipped prior" in inr("encode", file, "--bpp", 0.8).succeeds().output
    coded = tmp_path / "encoded/photo.inr"
    assert coded.stat().st_size == 700 and not list(coded.parent.glob("*.safetensors"))
    inr("decode", coded).succeeds()
    psnr = peak_signal_noise_ratio(pixels(file), pixels(tmp_path / "decoded/photo.png"))
    assert record(coded)["psnr"] == pytest.approx(psnr)

    inr("encode", file, "--psnr", 30, "--effort", "fast", "--checkpoint", "photo-v1").succeeds()  # another aim
    assert 30 <= record(coded)["psnr"] < 30.5 < psnr


@pytest.mark.parametrize("prior", ["photo-v1", FIXTURES / "latent_v1_prior.safetensors"], ids=["context", "latent"])
@pytest.mark.ci
def test_a_psnr_is_reached_and_little_more(prior):
    codec = api.load(prior)
    assert 31 <= psnr_of(codec, codec.encode(PHOTO, psnr=31, effort="fast")) < 31 + 3 * WINDOW_DB


def test_a_psnr_out_of_reach_gives_the_best_file_and_a_warning(capsys):
    codec = api.load()
    noise = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    contents = codec.encode(noise, psnr=99, effort="fast")
    assert codec.decode(contents).shape == (3, 32, 32) and "reaches only" in capsys.readouterr().err


def test_a_higher_quality_gives_a_larger_and_better_file():
    codec = api.load()
    low, high = (codec.encode(PHOTO, quality=quality, effort="fast") for quality in (30, 58))
    assert len(high) > 1.5 * len(low) and psnr_of(codec, high) > psnr_of(codec, low) + 4


@pytest.mark.ci
def test_evaluate_at_fixed_qualities_draws_only_published_curves_of_the_same_images(inr, tmp_path):
    for name, top in (("a", 0), ("b", 150)):
        photo(tmp_path / f"in/{name}.png", 64, 96, top)
    curve = {"bpp": [0.5, 1], "psnr": [30, 33]}
    published = {"$\\same": {**curve, "images": ["b", "a"]}, "more": {**curve, "images": ["a", "b", "c"]}, "any": curve}
    (tmp_path / "curves.json").write_text(json.dumps(published))
    flags = ("--quality", 30, 50, "--published", "curves.json", "--effort", "fast", "--avif-speed", 9)
    assert "more, any" in inr("evaluate", "--data-dir", "in", *flags, "--output", "out").succeeds().output
    result = json.loads((tmp_path / "out/eval.json").read_text())
    sizes = [file.stat().st_size for file in tmp_path.glob("out/files/quality_50/*.inr")]
    assert list(result["published"]) == ["$\\same"] and len(set(sizes)) == 2
    assert result["scores"]["quality 50"]["bpp"] == pytest.approx(8 * np.mean(sizes) / (64 * 96))


def test_the_result_files_of_cool_chic_and_compressai_are_read_as_they_are(tmp_path):
    rows = ["lmbda seq_name n_pixels loss psnr_db rate_bpp", "0.001 kodim01 9 1 32 0.8", "0.02 kodim01 9 5 24 0.1"]
    rows += ["0.001 kodim02 9 1 34 0.2", "0.02 kodim02 9 2 30 0.04", "0.001 kodim03 9 1 40 0.1"]
    (tmp_path / "image-kodak.tsv").write_text("\n".join(rows).replace(" ", "\t"))
    for name, key in (("VTM", "psnr"), ("hyperprior", "psnr-rgb")):
        results = {key: [26.1, 28.5], "bpp": [0.05, 0.11], "encoding_time": [18, 39]}
        (tmp_path / f"{name}.json").write_text(json.dumps({"name": name, "description": "", "results": results}))
    two = read_published(tmp_path, ["kodim01", "kodim02"], World())
    assert two == {"Cool-Chic": [pytest.approx((0.07, 27)), pytest.approx((0.5, 33))]}
    kodak = read_published(tmp_path, [f"kodim{number:02d}" for number in range(1, 25)], World())
    assert kodak == dict.fromkeys(["VTM", "hyperprior"], [(0.05, 26.1), (0.11, 28.5)])  # noqa: RUF024


@pytest.mark.parametrize("text", ["", "[1]", '{"a": {"bpp": [1]}}', '{"a": {"bpp": [1], "psnr": [1, 2]}}'])
def test_a_bad_file_of_curves_gets_a_message(tmp_path, text):
    (tmp_path / "curves.json").write_text(text)
    with pytest.raises(InputError, match="must be JSON"):
        read_published(tmp_path / "curves.json", ["a"], World())


@pytest.mark.ci
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--psnr", 30, "--bpp", 1], ["--bpp or --psnr"]),
        (["--quality", 30, "--checkpoint", FIXTURES / "latent_v1_prior.safetensors"], ["--quality", "context"]),
        (["--side-steps", 3], ["--side-steps", "context"]),
    ],
    ids=["two aims", "quality", "another model's flag"],
)
def test_bad_input_gets_one_message(inr, tmp_path, words, message):
    inr("encode", photo(tmp_path / "a.png", 16, 16), *words).fails(2, *message)


@pytest.mark.ci
def test_a_version_1_checkpoint_resumes(jobs, tmp_path):
    (path := tmp_path / "run/checkpoints/step_00000020.pt").parent.mkdir(parents=True)
    path.write_bytes(gzip.decompress((FIXTURES / "context_v1.pt.gz").read_bytes()))
    (tmp_path / "old.yaml").write_text(json.dumps(torch.load(path)["config"]))
    job = jobs.start(LATENT.path, "--config", "old.yaml", "--run-dir", "run", "--steps", 21)
    assert "resumes (step 20" in job.succeeds().output


@pytest.mark.ci
def test_a_repeating_pattern_does_not_throw_the_context_off():
    """With a correction for every error that seems worth one, the bricks lose 1 dB."""
    bricks = np.dstack([data.brick()[:384, :384]] * 3)
    codec = api.load()
    decoded = codec.decode(codec.encode(bricks, bpp=0.25, tune="psnr", effort="normal")).permute(1, 2, 0).numpy()
    assert peak_signal_noise_ratio(bricks, decoded) > 39.6


@pytest.mark.ci
def test_fitting_does_no_harm_along_sharp_edges():
    cup = data.coffee()[:384, :384]
    codec = api.load()
    fast, normal = (
        codec.decode(codec.encode(cup, bpp=0.25, tune="psnr", effort=effort)) for effort in ("fast", "normal")
    )
    assert peak_signal_noise_ratio(cup, normal.permute(1, 2, 0).numpy()) > peak_signal_noise_ratio(
        cup, fast.permute(1, 2, 0).numpy()
    )
