"""The latent model, as a user trains and runs it. What the models share is tested in tests/inr."""

import gzip
import json
import shutil
import sys

import numpy as np
import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio

from common.world import World
from models.codec.latent.beam import Blocks
from models.codec.latent.encoder import Search
from pipelines.inr.apply import latent_coder
from pipelines.inr.files import Task
from pipelines.inr.model import load_prior
from tests.conformance.scripts import LATENT
from tests.inr.test_commands import FIXTURES, MACHINES, SCRIPT, photo, pixels, record
from tests.jobs import load_last

PRIOR, COMBINER = FIXTURES / "latent_v1_prior.safetensors", FIXTURES / "inr_v1_prior.safetensors"
pytestmark = pytest.mark.ci


@pytest.fixture
def inr(jobs):
    return lambda *words: jobs.start(SCRIPT, *words)


def test_any_size_goes_there_and_back_and_the_prior_says_which_model(inr, tmp_path):
    sizes = [(1, 1), (1, 40), (33, 31), (70, 100)]
    files = [photo(tmp_path / f"in/{rows}x{columns}.png", rows, columns) for rows, columns in sizes]
    inr("encode", "in", "--checkpoint", PRIOR, "--bytes", 301, "--output", "coded", "--effort", "fast").succeeds()
    other = photo(tmp_path / "other.png", 16, 16)
    inr("encode", other, "--checkpoint", COMBINER, "--fit-steps", 5, "--output", "coded").succeeds()
    inr("decode", "coded", "--output", "out").succeeds()
    assert pixels(tmp_path / "out/other.png").shape == (16, 16, 3)
    for file in files:
        coded = tmp_path / f"coded/{file.stem}.inr"
        with np.errstate(divide="ignore"):
            psnr = peak_signal_noise_ratio(pixels(file), pixels(tmp_path / "out" / file.name))
        assert coded.stat().st_size == 301 and record(coded)["psnr"] == pytest.approx(min(psnr, 100)) and psnr > 27


def test_evaluate_scores_both_models_at_one_size(inr, tmp_path):
    file = photo(tmp_path / "in/a.png", 64, 80)
    flags = ("--data-dir", "in", "--bpp", 0.8, "--effort", "fast", "--output", "out")
    output = inr("evaluate", "--checkpoint", PRIOR, "--beside", COMBINER, *flags).succeeds().output
    assert "latent COMBINER" in " ".join(output.split())  # the table's heading
    scores = json.loads((tmp_path / "out/eval.json").read_text())["scores"]["0.8 bpp"]["psnr"]
    for model, stem in (("latent", "a"), ("COMBINER", "COMBINER/a")):
        assert (coded := tmp_path / f"out/files/0.8_bpp/{stem}.inr").stat().st_size == 512
        assert scores[model] == pytest.approx(peak_signal_noise_ratio(pixels(file), pixels(coded.with_suffix(".png"))))
    assert scores["latent"] > scores["WebP"]


def test_the_photo_codec_trains_with_no_preset_and_both_scripts_take_its_prior(jobs, inr, tmp_path):
    flags = ("--steps", 2, "--tiles", 8, "--val-images", 1, "--width", 4, "--run-dir", "run")
    jobs.start(LATENT.path, *flags).succeeds()
    config = load_last(tmp_path / "run")["config"]
    assert [config[name] for name in ("steps", "width", "tile", "bpp", "lr")] == [2, 4, [64, 64], 0.5, 3e-3]
    inr(
        "encode", photo(tmp_path / "a.png", 32, 32), "--checkpoint", "run", "--effort", "fast", "--output", "a"
    ).succeeds()
    jobs.start(LATENT.path, "decode", "a", "--output", "b").succeeds()
    assert pixels(tmp_path / "b/a.png").shape == (32, 32, 3)
    from_checkpoint = load_prior(tmp_path / "run/checkpoints/step_00000002.pt")
    assert from_checkpoint.prior.fingerprint == load_prior(tmp_path / "run").prior.fingerprint


def test_a_file_that_stays_bad_gets_a_warning(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(Blocks, "search", lambda self, *_, **__: [bytes(len(self.members))])
    code = latent_coder(load_prior(PRIOR).prior, Search(0, 0, 1), World())
    code([Task(None, 200, "a.inr")], [pixels(photo(tmp_path / "a.png", 64, 64)).transpose(2, 0, 1)], print)
    assert "worse than expected" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--model", "latent"], ["examples/train_photo_codec.py"]),
        (["encode", "a.png", "--checkpoint", PRIOR, "--bytes", 12], ["21 to 1030 bytes"]),
        (["encode", "a.png", "--checkpoint", PRIOR, "--a-star"], ["--a-star", "latent"]),
        (["encode", "a.png", "--checkpoint", COMBINER, "--beam", 8], ["--beam", "COMBINER"]),
    ],
    ids=lambda value: " ".join(str(word) for word in value if word not in (PRIOR, COMBINER)),
)
def test_bad_input_gets_one_message(inr, tmp_path, words, message):
    photo(tmp_path / "a.png", 16, 16)
    inr(*words).fails(2, *message)


@MACHINES
def test_the_golden_files_decode_to_the_golden_pixels_in_a_fresh_process(jobs, tmp_path, env):
    """One patch; and two regions, with escapes and coarse passes."""
    names = ("latent_v1_patch", "latent_v1_strip")
    for name in names:
        shutil.copy(FIXTURES / f"{name}.inr", tmp_path)
    jobs.start(sys.executable, SCRIPT, "decode", ".", "--checkpoint", PRIOR, "--output", ".", env=env).succeeds()
    for name in names:
        np.testing.assert_array_equal(pixels(tmp_path / f"{name}.png"), pixels(FIXTURES / f"{name}.png"))


def test_a_version_1_checkpoint_resumes(jobs, tmp_path):
    (path := tmp_path / "run/checkpoints/step_00000020.pt").parent.mkdir(parents=True)
    path.write_bytes(gzip.decompress((FIXTURES / "latent_v1.pt.gz").read_bytes()))
    (tmp_path / "old.yaml").write_text(json.dumps(torch.load(path)["config"]))
    job = jobs.start(LATENT.path, "--config", "old.yaml", "--run-dir", "run", "--steps", 22)
    assert "resumes (step 20" in job.succeeds().output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config smoke --tile 48", "multiple of 32"),
        ("--config smoke --bpp 50", "0.03 to 8"),
        ("--config smoke --hidden 8", "--hidden"),
        ("--config latent-cifar10-cpu", "--data-dir"),
        ("--model combiner", "run_inr_compress.py"),
    ],
)
def test_bad_training_flags_get_one_message(jobs, flags, message):
    jobs.start(LATENT.path, *flags.split()).fails(2, message)
