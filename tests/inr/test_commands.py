"""run_inr_compress.py as a user runs it."""

import gzip
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data
from skimage.metrics import peak_signal_noise_ratio

from data.inr.bitstream import Stream
from pipelines.inr.model import load_prior, read_prior
from tests.jobs import ROOT, Jobs, load_last, metrics, wait_until
from tests.samples import write_photos

SCRIPT, FIXTURES = ROOT / "run_inr_compress.py", ROOT / "tests/fixtures"
QUICK = ("--fit-steps", 100, "--refine-steps", 2)
MACHINES = pytest.mark.parametrize(
    "env",
    [
        {"OMP_NUM_THREADS": "1"},
        {"OMP_NUM_THREADS": "2"},
        {"OPENBLAS_CORETYPE": "Nehalem", "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4"},
    ],
    ids=["1 thread", "2 threads", "no AVX"],
)
pytestmark = [pytest.mark.ci, pytest.mark.xdist_group("inr commands")]


@pytest.fixture
def inr(jobs):
    return lambda *words, **how: jobs.start(SCRIPT, *words, **how)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A small prior for tiles of 16 x 16 at 24 bytes, trained for long enough to be of use."""
    with Jobs(tmp_path_factory.mktemp("inr")) as jobs:
        rates = ("--lr", 0.25, "--centre-lr", 0.02, "--scale-lr", 0.06, "--eval-every", 300, "--save-every", 300)
        jobs.start(
            SCRIPT, "--config", "smoke", "--global-batch", 128, "--steps", 300, *rates, "--run-dir", "run"
        ).succeeds()
    return jobs.folder / "run"


def photo(path, rows, columns, top=60):
    path.parent.mkdir(exist_ok=True, parents=True)
    Image.fromarray(data.coffee()[top : top + rows, 200 : 200 + columns]).save(path)
    return path


def pixels(path):
    return np.array(Image.open(path))


def record(path):
    return json.loads(Path(f"{path}.json").read_text())


def test_training_reaches_its_rate(run):
    assert metrics(run)[-1]["kl_bytes"] == pytest.approx(24, rel=0.05)
    assert sum(read_prior(run / "prior.safetensors").prior.scheme.loads) / 1024 / 8 == pytest.approx(24, rel=0.05)


def test_any_size_goes_there_and_back_with_the_logged_psnr(inr, run, tmp_path):
    sizes = [(1, 1), (1, 40), (16, 16), (17, 33), (50, 21)]
    files = [photo(tmp_path / f"in/{rows}x{columns}.png", rows, columns) for rows, columns in sizes]
    inr("encode", "in", "--checkpoint", run, "--output", "coded", "--effort", "fast").succeeds()
    inr("decode", "coded", "--output", "out").succeeds()  # the folder is all that it needs
    for file in files:
        decoded, logged = pixels(tmp_path / "out" / file.name), record(tmp_path / f"coded/{file.stem}.inr")
        assert (
            decoded.shape == pixels(file).shape
            and logged["bytes"] == (tmp_path / f"coded/{file.stem}.inr").stat().st_size
        )
        with np.errstate(divide="ignore"):
            assert logged["psnr"] == pytest.approx(min(peak_signal_noise_ratio(pixels(file), decoded), 100))
        assert logged["psnr"] > 22


def test_sizes_are_exact_and_more_bytes_are_better(inr, run, tmp_path):
    file, scores = photo(tmp_path / "a.png", 48, 40, top=20), []
    for flag, value, size in (("--bytes", 101, 101), ("--bpp", 0.8, 192), ("--bytes", 397, 397)):
        inr("encode", file, flag, value, "--checkpoint", run, "--output", ".", "--effort", "fast").succeeds()
        assert (tmp_path / "a.inr").stat().st_size == size
        scores.append(record(tmp_path / "a.inr")["psnr"])
    assert min(np.diff(scores)) > 0.5
    inr("encode", file, "--bpp", 4, "--checkpoint", run).fails(2, "960 bytes", "96 to 438 bytes", "0.4 to 1.825 bpp")


def test_refinement_and_the_greedy_index_each_help(inr, run, tmp_path):
    file, scores = photo(tmp_path / "a.png", 96, 96, top=20), []
    for flags in (["--refine-steps", 0, "--a-star"], ["--refine-steps", 0], ["--refine-steps", 10]):
        inr("encode", file, "--fit-steps", 400, *flags, "--checkpoint", run, "--output", ".").succeeds()
        scores.append(record(tmp_path / "a.inr")["psnr"])
    assert min(np.diff(scores)) > 0.1, scores


def test_more_patches_than_one_group(inr, run, tmp_path):
    file = photo(tmp_path / "a.png", 340, 390, top=0)  # 550 patches
    inr("encode", file, *QUICK, "--checkpoint", run, "--output", ".").succeeds()
    assert record(tmp_path / "a.inr")["psnr"] > 22


def test_one_network_codes_a_whole_image_either_way_up(inr, tmp_path):
    flags = ("--tile", 12, 16, "--whole", "--layers", 3, "--pixel-share", 0.5, "--bytes", "none", "--beta", 1e-5)
    inr("--config", "smoke", *flags, "--run-dir", "run").succeeds()
    Image.open(photo(tmp_path / "in/wide.png", 20, 31)).transpose(Image.Transpose.TRANSPOSE).save(
        tmp_path / "in/tall.png"
    )
    inr("encode", "in", *QUICK, "--checkpoint", "run").succeeds()
    inr("decode", "run/encoded", "--checkpoint", "run").succeeds()
    wide, tall = (pixels(tmp_path / f"run/decoded/{name}.png") for name in ("wide", "tall"))
    assert wide.shape == (20, 31, 3) and (wide == tall.transpose(1, 0, 2)).all()


def test_any_prior_keeps_grey_alpha_and_16_bits(inr, run, tmp_path):
    (tmp_path / "in").mkdir()
    image = Image.fromarray(data.coffee()[:16, :16])
    for mode in ("L", "P", "RGBA", "I;16", "RGB"):
        deep = Image.fromarray(np.array(image)[..., 0].astype(np.uint16) * 257)
        (deep if mode == "I;16" else image.convert(mode)).save(tmp_path / f"in/{mode[0]}{len(mode)}.png")
    inr("encode", "in", *QUICK, "--checkpoint", run, "--output", "out").succeeds()
    inr("decode", "out").succeeds()
    modes = {file.stem: Image.open(file).mode for file in tmp_path.glob("decoded/*.png")}
    assert modes == {"L1": "L", "P1": "RGB", "R4": "RGBA", "I4": "I;16", "R3": "RGB"}


def test_ranks_and_array_tasks_write_the_same_files(inr, run, tmp_path):
    flags = (write_photos(tmp_path / "in", 7), *QUICK, "--checkpoint", run, "--batch-size", 1, "--output")
    inr("encode", *flags, "one").succeeds()
    inr("encode", *flags, "ranks", "--procs", 3).succeeds()
    for job in [inr("encode", *flags, "tasks", "--shard", f"{task}/3") for task in range(3)]:
        job.succeeds()
    one, ranks, tasks = (
        {file.name: file.read_bytes() for file in tmp_path.glob(f"{name}/*.inr")} for name in ("one", "ranks", "tasks")
    )
    assert len(one) == 7 and one == ranks == tasks


def test_a_folder_goes_on_where_it_stopped(inr, run, tmp_path):
    command = (
        "encode",
        write_photos(tmp_path / "in", 12),
        "--fit-steps",
        200,
        "--checkpoint",
        run,
        "--batch-size",
        1,
        "--output",
        "out",
    )
    job = inr(*command)
    wait_until((tmp_path / "out/002.inr.json").exists)
    os.kill(job.pid, signal.SIGKILL)
    job.wait()
    assert not (tmp_path / "out/011.inr").exists()
    photo(tmp_path / "in/001.png", 12, 10)
    (tmp_path / "out/002.inr").write_bytes(b"damaged")
    inr(*command).fails(2, "002.inr", "has changed")
    (tmp_path / "out/002.inr").unlink()
    before = [(tmp_path / f"out/00{i}.inr").stat().st_mtime_ns for i in range(2)]
    inr(*command).succeeds()
    assert [(tmp_path / f"out/00{i}.inr").stat().st_mtime_ns == before[i] for i in range(2)] == [True, False]
    assert len(list(tmp_path.glob("out/*.inr"))) == 12


def test_damage_and_a_wrong_prior_are_refused_before_any_output(inr, run, tmp_path):
    inr("encode", photo(tmp_path / "a.png", 16, 16), *QUICK, "--checkpoint", run, "--output", "coded").succeeds()
    good, fingerprint = (tmp_path / "coded/a.inr").read_bytes(), load_prior(run).prior.fingerprint
    cases = {
        good[:9] + bytes([good[9] ^ 4]) + good[10:]: "damaged",
        good[:-1]: "cut short",
        good[:3]: "only 3 bytes",
        b"\x03" + good[1:]: "version 3",
        Stream((2**31, 2**31), good).to_bytes(fingerprint): "limit",
        Stream((9000, 9000), good).to_bytes(fingerprint): "9000 x 9000",
    }
    for contents, words in cases.items():
        (tmp_path / "coded/b.inr").write_bytes(contents)
        inr("decode", "coded", "--output", "out").fails(2, "b.inr", words)
    inr("decode", "coded/a.inr", "--checkpoint", FIXTURES / "inr_v1_whole_prior.safetensors", "--output", "out").fails(
        2, "another prior"
    )
    prior = bytearray((run / "prior.safetensors").read_bytes())
    prior[prior.index(load_prior(run).prior.centre.tobytes())] ^= 1
    (tmp_path / "bad.safetensors").write_bytes(prior)
    inr("decode", "coded/a.inr", "--checkpoint", "bad.safetensors", "--output", "out").fails(
        2, "bad.safetensors", "fingerprint"
    )
    assert not (tmp_path / "out").exists()


def test_decoding_never_overwrites_the_original(inr, run, tmp_path):
    before = photo(tmp_path / "a.png", 16, 16).read_bytes()
    inr("encode", "a.png", *QUICK, "--checkpoint", run, "--output", ".").succeeds()
    inr("decode", "a.inr", "--output", ".").fails(2, "a.png", "did not write it")
    assert (tmp_path / "a.png").read_bytes() == before
    for _ in range(2):
        inr("decode", "a.inr", "--output", "out").succeeds()


def test_extending_a_run_keeps_the_prior_of_older_files(inr, tmp_path):
    inr("--config", "smoke", "--run-dir", "run").succeeds()
    inr("encode", photo(tmp_path / "a.png", 16, 16), *QUICK, "--checkpoint", "run", "--output", "coded").succeeds()
    shutil.copy(tmp_path / "coded/a.inr", tmp_path)
    first = load_prior(tmp_path / "run").prior.fingerprint
    assert first == load_prior(tmp_path / "run/checkpoints/step_00000020.pt").prior.fingerprint
    (tmp_path / "run/prior.safetensors").unlink()  # as if killed after the last checkpoint
    inr("--config", "smoke", "--run-dir", "run").succeeds()
    inr("--config", "smoke", "--run-dir", "run", "--steps", 23).succeeds()
    assert load_prior(tmp_path / "run").prior.fingerprint != first
    inr("decode", "a.inr", "--checkpoint", "run").succeeds()


def test_evaluate_scores_files_on_disk_beside_the_baselines(inr, run, tmp_path):
    files = [photo(tmp_path / f"in/img{number}.png", 64, 80, top=number) for number in (10, 2, 100)]
    job = inr(
        "evaluate", "--checkpoint", run, "--data-dir", "in", "--count", 2, "--bpp", 0.5, 1.2, *QUICK, "--output", "out"
    )
    assert "WebP" in job.succeeds().output
    result = json.loads((tmp_path / "out/eval.json").read_text())
    assert [(Path(item["source"]).name, item["bytes"]) for item in result["items"]] == [
        ("img2.png", 320), ("img2.png", 768), ("img10.png", 320), ("img10.png", 768)
    ]  # fmt: skip
    decoded = pixels(tmp_path / "out/files/1.2_bpp/img10.png")
    assert result["items"][3]["psnr"]["COMBINER"] == pytest.approx(peak_signal_noise_ratio(pixels(files[0]), decoded))
    assert set(result["scores"]["1.2 bpp"]["psnr"]) == {"COMBINER", "linear", "JPEG", "WebP", "AVIF", "JPEG XL"}
    assert len(result["bd_rate"]["WebP"]["images"]) == 2 and "BD-rate of COMBINER by PSNR against" in job.output
    assert result["prior"]["bytes"] == (run / "prior.safetensors").stat().st_size


SHARED = """
dim_in: 2\ndim_out: 3\ndim_emb: 8\ndim_hid: 6\nnum_layers: 3\nw0: 20.0\nc: 6.0\nweight_kl: 5e-7\nstd_init: -10.0
init_std_scale: 0.5\ntrain_dir: clic\nnum_training: 4\nlearning_rate: 0.0001\nnum_epoch: 3
"""
CODING = """
beta_adjust_interval: 5\nseed_rec: 7\nkl2_budget: 10\nbuffer_range: 0.2\nadjust_beta_coef: 1.1\nmax_group_size: 25
"""


def test_the_originals_configs_and_flags(inr, tmp_path):
    write_photos(tmp_path / "clic", 6)
    for number in (1, 2, 3):
        photo(tmp_path / f"kodak/kodim0{number}.png", 32, 32, top=50 * number)
    (tmp_path / "prior.yaml").write_text(SHARED + "num_iters: 4\nsave_interval: 2\n")
    (tmp_path / "posterior.yaml").write_text(SHARED + CODING + "test_dir: kodak\nnum_test: 2\nnum_iters: 30\n")
    assert (
        "learning_rate is ignored"
        in inr("-c", "prior.yaml", "--dataset", "cifar", "-p", 1, "--seed", 22, "--val-steps", 5).succeeds().output
    )
    config = load_last(tmp_path / "log_cifar_num3_emd8_lat6_beta5e-07")["config"]
    assert [config[key] for key in ("steps", "update_every", "w0", "beta", "global_batch", "tile")] == [
        16,
        4,
        20,
        5e-7,
        4,
        [32, 32],
    ]
    inr("-c", "posterior.yaml").fails(2, "encode")
    inr("encode", "--config_path", "posterior.yaml", "--dataset", "cifar", "--refine-steps", 0).succeeds()
    inr("decode", "-c", "posterior.yaml", "--dataset", "cifar", "--image_id", 2).succeeds()
    saved = tmp_path / "save_cifar_num3_emd8_lat6_beta5e-07"
    assert sorted(path.name for path in saved.glob("*.[ip]n?")) == ["kodim01.inr", "kodim02.inr", "kodim02.png"]
    scheme = read_prior(next(saved.glob("prior-*"))).prior.scheme
    assert (scheme.block_bits, scheme.block_size, scheme.seed) == (10, 25, 7)


def test_the_kodak_preset_passes_a_dry_run(inr):
    output = inr("--config", "kodak", "--builtin-data", "--global-batch", 2, "--dry-run").succeeds().output
    assert "512 x 768" in output and "12,675 weights at beta 5e-07" in output and "19,400 steps" in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["encode", "--checkpoint", "PRIOR"], ["no images"]),
        (["encode", "a.png", "bad.png", "--checkpoint", "PRIOR"], ["bad.png"]),
        (["encode", "a.png", "--checkpoint", "a.png"], ["not a prior"]),
        (["encode", "a.png", "--checkpoint", "PRIOR", "--shard", "2/2"], ["--shard"]),
        (["encode", "a.png", "--checkpoint", "PRIOR", "--bytes", 30, "--bpp", 1], ["not both"]),
        (["decode", "a.png", "--checkpoint", "PRIOR"], ["not an .inr file"]),
        (["evaluate", "--checkpoint", "PRIOR"], ["--data-dir"]),
        (["--config", "smoke", "--bpp", 50], ["323 bytes a tile"]),
        (["--config", "cifar10-cpu"], ["--data-dir"]),
    ],
    ids=lambda value: " ".join(map(str, value)),
)
def test_bad_input_gets_one_message(inr, tmp_path, words, message):
    (tmp_path / "bad.png").write_bytes(photo(tmp_path / "a.png", 16, 16).read_bytes()[:200])
    inr(*(FIXTURES / "inr_v1_prior.safetensors" if word == "PRIOR" else word for word in words)).fails(2, *message)
    assert not (tmp_path / "encoded").exists()


@MACHINES
def test_the_golden_files_decode_to_the_golden_pixels_in_a_fresh_process(jobs, tmp_path, env):
    priors = [FIXTURES / f"inr_v1_{name}.safetensors" for name in ("prior", "whole_prior")]
    for name, prior in zip(("inr_v1", "inr_v1_whole"), priors, strict=True):
        shutil.copy(prior, tmp_path / f"prior-{name}.safetensors")
        shutil.copy(FIXTURES / f"{name}.inr", tmp_path)
    jobs.start(sys.executable, SCRIPT, "decode", ".", "--output", ".", env=env).succeeds()
    for name in ("inr_v1.png", "inr_v1_whole.png"):
        np.testing.assert_array_equal(pixels(tmp_path / name), pixels(FIXTURES / name))


def test_a_version_1_checkpoint_resumes(inr, tmp_path):
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    (path := tmp_path / "run/checkpoints/step_00000020.pt").write_bytes(
        gzip.decompress((FIXTURES / "inr_v1.pt.gz").read_bytes())
    )
    (tmp_path / "old.yaml").write_text(json.dumps(torch.load(path)["config"]))
    assert "resumes (step 20" in inr("--config", "old.yaml", "--run-dir", "run", "--steps", 22).succeeds().output
