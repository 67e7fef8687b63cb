"""Scoring anyone's samples, ADM's files, the shipped model, and images that are not square."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from common.world import World
from data.image_sets.dataset import DataSpec
from data.made_up.pen_digits import pen_digits
from models.similarity import frechet_distance, statistics
from pipelines import ddpm as api
from pipelines.ddpm.features import load_feature_net
from pipelines.ddpm.memorisation import closest_pairs
from pipelines.ddpm.model import load_model
from tests.jobs import ROOT
from tests.samples import noise_images, write_photos

pytestmark = pytest.mark.ci


@pytest.fixture
def ddpm(jobs):
    return lambda *argv: jobs.start(ROOT / "train_ddpm.py", *argv)


def result_in(folder):
    return json.loads((folder / "eval.json").read_text())


def test_a_models_samples_score_alike_from_the_model_a_folder_and_an_npz(ddpm, tmp_path):
    """With no --checkpoint, so it is the shipped model: grey, with classes."""
    drawing = ["--count", 20, "--sample-steps", 4]
    assert "the shipped model, digits-v1" in ddpm("sample", *drawing).succeeds().output
    ddpm("sample", *drawing, "--npz", "--output", "packed", "--procs", 2, "--batch-size", 10).succeeds()
    folder = tmp_path / "runs/digits-v1/generated"
    files = np.stack([np.asarray(Image.open(file)) for file in sorted(folder.glob("0*.png"))])
    with np.load(tmp_path / "packed/samples.npz") as packed:
        assert packed["arr_0"].shape == (20, 28, 28, 3) and packed["arr_0"].dtype == np.uint8
        assert np.abs(packed["arr_0"].astype(int) - files[..., None]).max() <= 1
        assert packed["arr_1"].tolist() == [*range(10)] * 2
    assert not list(tmp_path.glob("packed/0*.png")) and (tmp_path / "packed/grid.png").exists()

    images, labels = zip(*pen_digits("test", 300), strict=True)
    np.savez(tmp_path / "real.npz", images=np.stack(images), labels=labels)
    scoring = ["evaluate", "--data-dir", "real.npz", "--features", "mlp,random-cnn"]
    ddpm(*scoring, "--samples", folder).succeeds()
    ddpm(*scoring, "--samples", "packed", "--output", "b", "--procs", 2).succeeds()
    ddpm("export", "--output", "exported").succeeds()  # it knows no training data, so none is made
    ddpm(*scoring, *drawing, "--checkpoint", "exported", "--output", "c", "--bound-steps", 3).succeeds()
    a, b, c = (result_in(tmp_path / name) for name in ("runs/scores/generated", "b", "c"))
    for other in (b, c):
        assert other["scores"]["model"] == pytest.approx(a["scores"]["model"], rel=0.01)
        assert other["other_networks"][0]["scores"]["model"] == pytest.approx(
            a["other_networks"][0]["scores"]["model"], rel=0.01
        )
    assert a["count"] == 20 and {"precision", "recall", "inception_score", "novelty"} <= a["scores"]["model"].keys()
    assert a["items"]["class"] == [*"0123456789"] * 2
    assert "likelihood" not in a and c["likelihood"]["given_the_class"]
    assert sorted(path.name for path in (tmp_path / "b").iterdir() if path.name != ".quintet") == [
        *("eval.json", "nearest.png", "reference_stats.npz", "report.png", "sample_stats.npz")
    ]


def test_the_bound_is_the_same_for_any_batch_and_ranks(ddpm, tmp_path):
    ddpm("--config", "smoke", "--run-dir", "run").succeeds()
    flags = ["evaluate", "--checkpoint", "run", "--only", "bound", "--variance", "large", "--output"]
    assert "20 of 1,000 steps, large variance" in ddpm(*flags, "a").succeeds().output
    ddpm(*flags, "b", "--batch-size", 3, "--procs", 3).succeeds()
    a, b = (result_in(tmp_path / name)["likelihood"] for name in "ab")
    bits = a["items"]["bits_per_dim"]
    assert b["items"]["bits_per_dim"] == pytest.approx(bits, rel=1e-4)
    assert a["scores"]["model"] == pytest.approx(
        {"bits_per_dim": sum(a["terms"].values()), "standard_error": np.std(bits, ddof=1) / 4}
    )


def test_a_reference_batch_gives_its_statistics_to_the_distance_and_its_images_to_precision(ddpm, tmp_path):
    samples, others = noise_images(30, 8, 8, 3), noise_images(50, 8, 8, 3, seed=1) // 2
    net = load_feature_net("random-cnn", None, DataSpec(builtin_data="shapes").load(8), World())
    ours, theirs = (statistics(net(torch.from_numpy(x).permute(0, 3, 1, 2))) for x in (samples, others))
    whole_set = {"mu": theirs[0].numpy(), "sigma": theirs[1].numpy()}
    np.savez(tmp_path / "samples.npz", samples)
    np.savez(tmp_path / "batch.npz", samples, **whole_set, mu_s=np.zeros(3), sigma_s=np.eye(3))
    np.savez(tmp_path / "stats.npz", **whole_set)

    for name in ("batch", "stats"):
        flags = ["--samples", "samples.npz", "--stats", f"{name}.npz", "--features", "random-cnn", "--output", name]
        assert "not comparable with papers" in ddpm("evaluate", *flags).succeeds().output
    batch, stats = (result_in(tmp_path / name)["scores"]["model"] for name in ("batch", "stats"))
    assert stats == {"count": 30, "frechet": pytest.approx(frechet_distance(ours, theirs), rel=1e-4)}
    assert (batch["frechet"], batch["precision"], batch["recall"]) == (stats["frechet"], 1, 1)


def test_copies_come_first_on_the_sheet_even_if_mirrored():
    seen = DataSpec(builtin_data="shapes").load(16).train
    samples = torch.from_numpy(noise_images(50, 3, 16, 16))
    samples[7], samples[30] = seen[[3]][0].flip(-1), seen[[5]][0]
    closest = closest_pairs(seen, samples, World())
    assert closest.distances[:2].tolist() == [0, 0] and closest.distances[2] > 50
    assert torch.equal(closest.samples[:2], samples[[7, 30]]) and torch.equal(closest.originals[:2], samples[[7, 30]])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--samples mixed", "--data-dir or --stats"),
        ("--samples nowhere --data-dir real.npy", "nowhere"),
        ("--samples mixed --data-dir real.npy --checkpoint run", "not both"),
        ("--samples mixed --data-dir real.npy", "2.png is 9 x 8, and the first is 8 x 8"),
        ("--samples mixed --data-dir real.npy --image-size 8 --count 4", "holds 3 samples"),
        ("--samples real.npy --data-dir real.npy --only bound", "needs a model"),
        ("--samples real.npy --stats large.npz", "images of 16 x 16, not 8 x 8"),
    ],
)
def test_bad_samples(ddpm, tmp_path, flags, words):
    (tmp_path / "mixed").mkdir()
    for index, width in enumerate([8, 8, 9]):
        Image.fromarray(noise_images(8, width, 3)).save(tmp_path / f"mixed/{index}.png")
    np.save(tmp_path / "real.npy", noise_images(20, 8, 8, 3))
    np.savez(tmp_path / "large.npz", noise_images(4, 16, 16, 3))
    ddpm("evaluate", *flags.split()).fails(2, words)
    assert not list(tmp_path.glob("runs/**/*.u8"))


def test_wide_images_train_sample_score_and_export(ddpm, tmp_path):
    from diffusers import DDPMPipeline

    photos = write_photos(tmp_path / "photos")
    ddpm("--config", "smoke", "--data-dir", photos, "--image-width", 16, "--run-dir", "run").succeeds()
    assert api.load(tmp_path / "run").sample(2, steps=2).shape == (2, 3, 8, 16)
    model = ["--checkpoint", "run", "--sample-steps", 2]
    ddpm("sample", *model, "--mode", "interpolation", "--image", next(photos.glob("*.*"))).succeeds()
    assert "8 x 16 x 3" in ddpm("evaluate", *model, "--count", 8).succeeds().output
    ddpm("export", "--checkpoint", "run").succeeds()
    pipeline = DDPMPipeline.from_pretrained(tmp_path / "run/diffusers")
    assert pipeline(num_inference_steps=2).images[0].size == (16, 8)
    assert load_model(tmp_path / "run/diffusers").arch.image_shape == (3, 8, 16)


def test_fine_tuning_keeps_the_classes_and_matches_them_by_name(ddpm, tmp_path):
    for name in ("3", "7", "x"):
        write_photos(tmp_path / "data" / name, 4)
    tune = ["--checkpoint", "digits-v1", "--data-dir", "data", "--global-batch", 2, "--lr", 0, "--steps", 1]
    assert "lacks 8 of --checkpoint's classes" in ddpm(*tune, "--run-dir", "kept").succeeds().output
    base, tuned = load_model("digits-v1"), load_model(tmp_path / "kept")
    assert tuned.arch.classes == ("3", "7", "x")
    assert torch.equal(tuned.weights["label.weight"], base.weights["label.weight"][[3, 7, 10, 10]])

    assert "lacks" not in ddpm(*tune, "--no-conditional", "--run-dir", "dropped").succeeds().output
    ddpm(*tune, "--steps", 2, "--run-dir", "dropped").succeeds()  # a run goes on as it began
    assert load_model(tmp_path / "dropped").arch.classes == ()


def test_the_shipped_models_digits_are_read_as_their_labels_by_a_judge_of_real_ones():
    judge = load_feature_net("mlp", None, DataSpec(builtin_data="digits").load(28), World())
    predicted = judge.classify(judge(api.load().sample(50))).argmax(1)
    assert (predicted == torch.arange(50) % 10).float().mean() >= 0.8
