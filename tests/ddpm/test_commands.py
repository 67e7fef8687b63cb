"""train_ddpm.py as users run it."""

import gzip
import json
import os
import shutil
import signal

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from data.image_sets.dataset import DataSpec
from pipelines.ddpm.model import load_model
from tests.ddpm.helpers import inputs
from tests.ddpm.original_unet import OriginalUNet
from tests.jobs import ROOT, Jobs, load_last, metrics, wait_until
from tests.samples import write_photos
from train_ddpm import Config, learning_rate

SCRIPT = ROOT / "train_ddpm.py"
pytestmark = [pytest.mark.ci, pytest.mark.xdist_group("ddpm commands")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A small conditional model of 100 diffusion steps, trained with dropout on dark and bright images."""
    folder = tmp_path_factory.mktemp("trained")
    for name, level in {"dark": 40, "très clair": 200}.items():
        (folder / "data" / name).mkdir(parents=True)
        for index, pixels in enumerate(np.random.default_rng(level).integers(-20, 20, (20, 8, 8, 3))):
            Image.fromarray((level + pixels).astype(np.uint8)).save(folder / "data" / name / f"{index}.png")
    flags = "--config smoke --data-dir data --run-dir run --conditional --steps 500 --lr 1e-2 --dropout 0.1"
    flags += " --timesteps 100 --schedule cosine --prediction v --eval-every 500 --save-every 500"
    with Jobs(folder) as jobs:
        jobs.start(SCRIPT, *flags.split()).succeeds()
    return folder / "run"


@pytest.fixture
def ddpm(jobs):
    return lambda *argv: jobs.start(SCRIPT, *argv)


def read(path):
    return np.asarray(Image.open(path)).astype(int)


def samples(folder):
    return np.stack([read(path) for path in sorted(folder.glob("0*.png"))])


def cells(path, rows, columns, side=8):
    """The images of an enlarged grid, at their own size."""
    sheet = read(path)[:-1, :-1]
    step = len(sheet) // rows
    enlarged = sheet.reshape(rows, step, columns, step, 3)[:, 1:, :, 1:].transpose(0, 2, 1, 3, 4)
    assert step > 64
    return enlarged[:, :, :: step // side, :: step // side]


def test_the_rate_is_logged_and_the_average_moves_but_lags(run):
    cfg = Config(**yaml.safe_load((run / "config.yaml").read_text()))
    assert [line["lr"] for line in metrics(run)] == [learning_rate(cfg, step) for step in range(1, 501)]
    state = load_last(run)["state"]
    assert state["optimizer"]["param_groups"][0]["lr"] == metrics(run)[-1]["lr"]
    raw, ema = (state[name]["head.2.weight"] for name in ("net", "ema"))
    assert 0 < (raw - ema).norm() < raw.norm() / 10  # it started at zero


@pytest.mark.parametrize("sampler", ["dpm++", "ddim", "ancestral"])
def test_sample_i_is_the_same_for_any_batch_count_and_ranks(ddpm, run, tmp_path, sampler):
    common = ["sample", "--checkpoint", run, "--sampler", sampler, "--steps", 10, "--output"]
    ddpm(*common, "a", "--count", 7).succeeds()
    ddpm(*common, "b", "--count", 5, "--batch-size", 1, "--procs", 3).succeeds()
    ddpm(*common, "c", "--count", 7, "--seed", 1).succeeds()
    a, b, c = (samples(tmp_path / name) for name in "abc")
    assert np.abs(a[:5] - b).max() <= 1 and (a[:5] != b).mean() < 0.005  # rounding
    assert len({image.tobytes() for image in [*a, *c]}) == 14
    assert np.array_equal(cells(tmp_path / "a/grid.png", 4, 2).reshape(8, 8, 8, 3)[:7], a)


def test_labels_decide_what_is_drawn(ddpm, run, tmp_path):
    ddpm("sample", "--checkpoint", run, "--count", 8, "--output", "each").succeeds()
    assert (samples(tmp_path / "each").mean((1, 2, 3)) > 120).tolist() == [False, True] * 4
    ddpm(
        "sample", "--checkpoint", run, "--count", 8, "--label", "très clair", "--guidance", 2, "--output", "one"
    ).succeeds()
    assert samples(tmp_path / "one").mean((1, 2, 3)).min() > 150


def test_the_gif_has_100_frames_and_ends_at_the_grid(ddpm, run, tmp_path):
    common = ["sample", "--model_params", run / "checkpoints/best.pt", "--img_size", 8, "--batch_size", 4]
    ddpm(*common, "--mode", "denoising_process", "--save_path", "new/folder/a.gif", "--procs", 2).succeeds()
    ddpm(*common, "--mode", "normal", "--save_path", "a.png", "--sampler", "ancestral").succeeds()
    assert not (run / "generated").exists()
    with Image.open(tmp_path / "new/folder/a.gif") as gif:
        first = np.asarray(gif.convert("RGB"))
        assert gif.n_frames == 100
        gif.seek(99)
        errors = [np.abs(frame - read(tmp_path / "a.png")).mean() for frame in (first, np.asarray(gif.convert("RGB")))]
    assert errors[0] > 40 and errors[1] < 2  # a GIF has only 256 colours


def test_interpolations(ddpm, run, tmp_path):
    test = DataSpec(run.parent / "data", val_images=16).load(8).test
    ends = test[[0, 7]].permute(0, 2, 3, 1).numpy()
    common = ["sample", "--checkpoint", run, "--image_idx1", 0, "--image_idx2", 7, "--n_points", 5, "--output", "."]
    ddpm(*common, "--mode", "coarse_to_fine", "--steps", 10, "--procs", 2).succeeds()
    rows = cells(tmp_path / "coarse_to_fine.png", 9, 7)
    assert (rows[:, 0] == ends[0]).all() and (rows[:, -1] == ends[1]).all()
    blend = np.linspace(ends[0], ends[1], 5)
    assert np.abs(rows[-1, 1:-1] - blend).max() <= 0.51
    assert np.abs(rows[0, 1] - rows[0, -2]).mean() < 1  # from pure noise, nothing of either image is left
    ddpm(*common, "--mode", "interpolation", "--interpolate_at", 5).succeeds()
    assert 0 < np.abs(cells(tmp_path / "interpolation.png", 1, 7)[0, [1, -2]] - ends).mean() < 15


def test_inpainting(ddpm, run, tmp_path):
    hole = np.zeros((8, 8), bool)
    hole[2:5, 3:6] = True
    Image.fromarray(hole.repeat(4, 0).repeat(4, 1)).save(tmp_path / "mask.png")
    known = read(run.parent / "data/dark/0.png")
    Image.fromarray(np.where(hole[..., None], 255, known).astype(np.uint8)).save(tmp_path / "holed.png")
    flags = ["--mode", "inpaint", "--image", "holed.png", "--mask", "mask.png", "--count", 4, "--output", "."]
    ddpm("sample", "--checkpoint", run, *flags).succeeds()
    filled = samples(tmp_path)
    assert (filled[:, ~hole] == known[~hole]).all()
    assert filled[:, hole].mean((1, 2)).max() < 100 and len({image.tobytes() for image in filled}) == 4


def test_evaluate(ddpm, run, tmp_path):
    output = (
        ddpm("evaluate", "--ckpt_path", run, "--n_eval_imgs", 20, "--padding", 1, "--output", "a $x$").succeeds().output
    )
    assert all(words in output for words in ("EMA weights", "dpm++", "mlp", "20 samples", "8 held-out", "gaussian"))
    assert "FID" not in output
    result = json.loads((tmp_path / "a $x$/eval.json").read_text())
    assert result["scores"]["real"]["novelty"] == 0 and result["scores"]["model"]["rarest_class"] == 0.5
    assert result["items"]["class"] == ["dark", "très clair"] * 10
    assert [row // 20 for row in result["items"]["nearest_training_image"]] == [0, 1] * 10
    stats = ["--stats", tmp_path / "a $x$/reference_stats.npz"]
    ddpm("evaluate", "--checkpoint", run, "--count", 20, *stats, "--output", "b").succeeds()
    assert json.loads((tmp_path / "b/eval.json").read_text())["scores"]["model"]["frechet"] == pytest.approx(
        result["scores"]["model"]["frechet"]
    )


def test_an_export_samples_alike_and_can_be_fine_tuned(ddpm, run, tmp_path):
    assert "passes no labels" in ddpm("export", "--checkpoint", run, "--output", "exported").succeeds().output
    for source, output in ((run, "ours"), ("exported", "theirs")):
        ddpm("sample", "--checkpoint", source, "--count", 4, "--output", output).succeeds()
    assert np.array_equal(samples(tmp_path / "ours"), samples(tmp_path / "theirs"))

    tune = ["--checkpoint", "exported", "--data-dir", write_photos(tmp_path / "photos"), "--global-batch", 4, "--lr", 0]
    assert "lacks 2 of --checkpoint's classes" in ddpm(*tune, "--run-dir", "tuned", "--steps", 2).succeeds().output
    shutil.rmtree(tmp_path / "exported")
    ddpm(*tune, "--run-dir", "tuned", "--steps", 3).succeeds()
    base, tuned = load_model(run), load_model(tmp_path / "tuned")
    assert tuned.process == base.process and tuned.arch.classes == ()
    x, t = inputs(base.arch)
    torch.testing.assert_close(*(model.network(torch.device("cpu"))(x, t % 100) for model in (base, tuned)))


def test_the_originals_weights_sample_and_gain_labels(ddpm, tmp_path):
    (original := OriginalUNet())(torch.zeros(1, 3, 8, 8), torch.tensor([0]))
    torch.save(original.state, tmp_path / "old.pth")
    ddpm("sample", "--model_params", "old.pth", "--img_size", 8, "--batch_size", 4, "--save_path", "a.jpg").succeeds()
    assert read(tmp_path / "a.jpg").shape == (195, 195, 3)  # 2 x 2 images, enlarged to 96 px, and their borders
    ddpm("--config", "smoke", "--checkpoint", "old.pth", "--conditional", "--steps", 2, "--run-dir", "run").succeeds()
    tuned = load_model(tmp_path / "run")
    assert (tuned.arch.downsample_padding, len(tuned.arch.classes)) == (1, 3) and tuned.weights["label.weight"].any()


def test_the_originals_training_command(ddpm, tmp_path):
    write_photos(tmp_path / "data", 10)
    old = "--data_dir data --save_dir out --n_epochs 1 --batch_size_per_gpu 2 --lr 0.0003 --num_workers 0"
    old += " --n_warmup_steps 1000 --img_size 16 --seed 223 --port 12345 --rank 0"
    assert "--port is ignored" in ddpm(*old.split(), "--procs", 2, "--widths", "32,32").succeeds().output
    saved = yaml.safe_load((tmp_path / "out/config.yaml").read_text())
    assert [saved[key] for key in ("global_batch", "steps", "lr_decay", "weight_decay")] == [4, 2, "cosine", 0.01]
    assert metrics(tmp_path / "out")[-1]["lr"] == 3e-4
    one_gpu = old.replace("--batch_size_per_gpu", "--batch_size").replace("--num_workers", "--n_cpus")
    assert (
        "35,746,307 parameters, 4 steps of 2"
        in ddpm(*one_gpu.replace("16", "32").split(), "--dry-run").succeeds().output
    )


def test_a_signal_ends_sampling_promptly(ddpm, run, jobs, tmp_path):
    job = ddpm("sample", "--checkpoint", run, "--count", 10**5, "--batch-size", 2, "--output", ".", "--procs", 2)
    wait_until((tmp_path / "000000.png").exists)
    os.kill(job.pid, signal.SIGTERM)
    assert job.wait(30) == 128 + signal.SIGTERM and "Traceback" not in job.output
    jobs.assert_none_left()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("sample --label darc", "did you mean dark"),
        ("sample --mode inpaint", "--mask"),
        ("sample --mask a.png", "--mode inpaint"),
        ("sample --mode interpolation --image-idx2 99", "no image 99"),
        ("sample --mode interpolation --interpolate-at 100", "below the model's 100"),
        ("sample --mode denoising_process --save-path a.png", ".gif"),
        ("sample --save-path grid", ".png"),
        ("sample --variance small", "--sampler dpm++ does not use --variance"),
        ("sample --steps 101", "100 diffusion steps"),
        ("sample --output job0.log", "job0.log"),
        ("evaluate --stats job0.log", "job0.log"),
    ],
)
def test_bad_input(ddpm, run, flags, words):
    ddpm(*flags.split(), "--checkpoint", run).fails(2, words)


def test_a_version_1_checkpoint_still_samples_and_resumes(ddpm, tmp_path):
    """The fixture is step 2 of this run; the picture is what it drew when it was written."""
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    fixture = gzip.decompress((ROOT / "tests/fixtures/ddpm_v1.pt.gz").read_bytes())
    (tmp_path / "run/checkpoints/step_00000002.pt").write_bytes(fixture)
    ddpm("sample", "--checkpoint", "run", "--count", 4, "--save-path", "grid.png").succeeds()
    then = read(ROOT / "tests/fixtures/ddpm_v1.png")[:-1, :-1].reshape(2, 5, 2, 5, 3)[:, 1:, :, 1:]
    assert np.abs(cells(tmp_path / "grid.png", 2, 2, side=4) - then.transpose(0, 2, 1, 3, 4)).max() <= 1
    ddpm(*V1_FLAGS.split(), "--run-dir", "run", "--steps", 4).succeeds()
    assert [line["step"] for line in metrics(tmp_path / "run")] == [4]


V1_FLAGS = "--builtin-data shapes --image-size 4 --widths 4 --blocks 1 --groups 2 --attention-at 4 --global-batch 4"
V1_FLAGS += " --conditional --prediction v --lr 0.05"
