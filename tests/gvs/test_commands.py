"""The commands, as real processes."""

import gzip
import json
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from data.gvs.classes import KNOWN
from data.gvs.maps import read_labels
from pipelines.gvs.model import load_model
from tests.jobs import ROOT, Jobs, assert_identical, load_last, metrics, snapshot
from tests.samples import write_street_scenes

SCRIPT, FIXTURES = ROOT / "train_gvs.py", ROOT / "tests/fixtures"
SMOKE = (SCRIPT, "--config", "smoke")
STREET = np.repeat(np.uint8([0, 1, 7]), 10)[:, None].repeat(50, 1)  # sky, houses and road
STREET[12:24, 20:30] = 10
pytestmark = [pytest.mark.ci, pytest.mark.xdist_group("gvs commands")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """With the paper's kinds of network, whose batch norm differs between training and use."""
    with Jobs(tmp_path_factory.mktemp("gvs")) as jobs:
        write_street_scenes(jobs.folder / "data")
        jobs.start(
            SCRIPT, "--config", "spade-smoke", "--data-dir", "data", "--gen-lr", 0.01, "--run-dir", "run"
        ).succeeds()
    return jobs.folder / "run"


@pytest.fixture
def render(jobs, run):
    Image.fromarray(STREET).save(jobs.folder / "map.png")
    return lambda *flags: jobs.start(SCRIPT, "render", "--checkpoint", run, "--output", "out", *flags)


def pixels(path):
    return np.array(Image.open(path)).astype(int)


def test_a_map_of_any_size_gives_frames_and_a_gif(jobs, render):
    render("map.png", "--path", "lateral").succeeds()
    assert len(list(jobs.folder.glob("out/map/color_*.png"))) == 18
    assert "smears" in render("map.png", "--path", "forward", "--frames", 3, "--amplitude", 5).succeeds().output
    folder = jobs.folder / "out/map"
    assert len(list(folder.glob("*.png"))) == 4 * 3 and Image.open(folder / "animation.gif").n_frames == 3
    assert pixels(folder / "color_0002.png").shape == (30, 50, 3)
    assert (read_labels(folder / "labels_0000.png", KNOWN["carla"]) == STREET).mean() > 0.9
    rig, disparity = json.loads((folder / "cameras.json").read_text()), Image.open(folder / "disparity_0000.png")
    assert disparity.mode == "I;16" and 0 < np.max(disparity) / 256 <= rig["fx"] * rig["baseline"] / 1.5 == 9


def test_a_turned_camera_sees_the_map_move_the_other_way(jobs, render):
    (jobs.folder / "poses.csv").write_text("x,y,z,yaw,pitch,roll\n0,0,0,0,0,0\n0,0,0,20,0,0\n0,0,0,180,0,0")
    render("map.png", "--path", "poses.csv").succeeds()
    ahead, turned = ((pixels(jobs.folder / f"out/map/labels_000{i}.png") == 10).nonzero()[1].mean() for i in (0, 1))
    assert ahead - turned == pytest.approx(25 * np.tan(np.radians(20)), abs=1.5)
    assert [pixels(jobs.folder / f"out/map/valid_000{i}.png").mean() for i in (0, 2)] == [255, 0]


def test_styles_change_the_photo_and_blend(jobs, render):
    for name, grey in (("dark", 10), ("light", 250)):
        Image.new("RGB", (9, 7), (grey,) * 3).save(jobs.folder / f"{name}.jpg")

    def photo(*flags):
        render("map.png", "--frames", 1, *flags).succeeds()
        return pixels(jobs.folder / "out/map/color_0000.png").tobytes()

    both = ("--style", "dark.jpg", "--style", "light.jpg")
    dark, light = photo("--style", "dark.jpg"), photo("--style", "light.jpg")
    assert len({dark, light, photo(*both), photo("--style-seed", 1), photo()}) == 5
    assert photo(*both, "--blend", 0) == dark and photo("--style-seed", 1) == photo("--seed", 1)


def test_a_reloaded_checkpoint_repeats_the_preview_and_the_scores(jobs, run):
    flags = ("--checkpoint", run, "--output", ".", "--split", "val", "--features", "none")
    jobs.start(SCRIPT, "evaluate", *flags).succeeds()
    result = json.loads((jobs.folder / "eval.json").read_text())
    assert {f"val_{name}": value for name, value in result["scores"]["ours"].items()}.items() <= metrics(run)[
        -1
    ].items()
    assert result["scores"].keys() == {"ours", "other style", "class colours", "no warp", "copy", "median"}

    rig, frame = result["items"][0]["scene"].rsplit("/", 1)
    step = {"Horiz": "0.54 0 0", "Forwa": "0 0 0.54", "SideC": "-0.54 0 0"}[rig.split("/")[-1][:5]]
    (jobs.folder / "pose.txt").write_text(step)
    source = run.parent / f"data/{rig}_00/semantic_segmentation/{frame}.png"  # its photo is the style
    jobs.start(SCRIPT, "render", source, "--checkpoint", run, "--output", ".", "--path", "pose.txt").succeeds()
    in_preview = pixels(run / "samples/step_00000020.png")[1:13, 4 * 17 + 1 : 5 * 17]
    assert np.abs(pixels(jobs.folder / frame / "color_0000.png") - in_preview).max() <= 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["wrong.png"], ["wrong.png", "id 40"]), (["map.png", "--path", "spiral"], ["spiral", "circle"]),
        (["map.png", "--style", "gone.jpg"], ["gone.jpg"]), (["map.png", "--style-seed", 1, 2, 3], ["two styles"]),
        (["map.png", "--classes", "kitti"], ["kitti", "camvid"]), ([], ["no label maps"]),
    ],
)  # fmt: skip
def test_bad_input_is_refused_before_any_frame(jobs, render, flags, words):
    Image.fromarray(4 * STREET[12:13, 25:26]).save(jobs.folder / "wrong.png")
    render(*flags).fails(2, *words)
    assert not (jobs.folder / "out").exists()


def test_stopping_after_stage_1_and_going_on_equals_one_run(jobs):
    flags = (*SMOKE, "--sun-steps", 7, "--log-every", 4)
    jobs.start(*flags, "--run-dir", "whole").succeeds()
    jobs.start(*flags, "--run-dir", "run", "--stop-after-sun").succeeds()
    assert [(line["step"], "val_miou" in line) for line in metrics(jobs.folder / "run")] == [(4, False), (7, True)]
    Image.fromarray(STREET).save(jobs.folder / "map.png")
    assert "no photos" in jobs.start(SCRIPT, "render", "map.png", "--checkpoint", "run").succeeds().output
    assert not list(jobs.folder.glob("run/rendered/map/color*")) and list(jobs.folder.glob("run/rendered/map/disp*"))
    jobs.start(SCRIPT, "evaluate", "--checkpoint", "run").succeeds()
    jobs.start(*flags, "--run-dir", "run").succeeds()
    assert_identical(jobs.folder / "run", jobs.folder / "whole")


def test_the_originals_three_commands(jobs):
    write_street_scenes(jobs.folder / "carla")
    usual = (*SMOKE, "--dataset=carla", "--mode=train", "--stereo_baseline=0.54", "--batch_size=1", "--data_path=carla")
    jobs.start(*usual, "--num_epochs=2", "--logging_path=sun", "--near_plane", 2.5, "--gpu_id", -1).succeeds()
    assert [line["stage"] for line in metrics(jobs.folder / "sun")] == [1] * 8
    flags = ("--num_epochs=8", "--logging_path=gan", "--pre_trained_sun=sun/models/model_epoch_1.pt", "--use_vae")
    jobs.start(
        *usual, *flags, "--no_vgg_loss", "--no_ganFeat_loss", "--num_D", 1, "--norm_G", "x", "--slurm"
    ).succeeds()
    lines, (first, second) = metrics(jobs.folder / "gan"), (load_last(jobs.folder / name) for name in ("sun", "gan"))
    assert [line["stage"] for line in lines] == [2] * 32 and min(line["lr"] for line in lines) > 0
    assert [second["config"][name] for name in ("near_plane", "vae", "lambda_feat")] == [2.5, False, 0]
    assert all(
        torch.equal(x, second["state"]["model"][name])
        for name, x in first["state"]["model"].items()
        if name.startswith("sun.")
    )

    (jobs.folder / "samples").mkdir()
    Image.fromarray(STREET).save(jobs.folder / "samples/a_semantics.png")
    Image.new("RGB", (5, 5), "teal").save(jobs.folder / "samples/a_color.png")
    flags = (
        "--dataset=carla_samples",
        "--mode=demo",
        "--data_path=samples",
        "--pre_trained_gvsnet=gan",
        "--height=256",
    )
    jobs.start(SCRIPT, "render", *flags, "--movement_type=horizontal", "--output_path=out").succeeds()
    assert [path.name for path in (jobs.folder / "out").glob("[!.]*")] == ["a_semantics"]


@pytest.mark.slow
def test_single_views_train_only_the_painter(jobs):
    for index in range(12):
        for kind, values in (("photos", np.dstack([20 * STREET + index] * 3)), ("labels", STREET)):
            (jobs.folder / "data" / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(jobs.folder / f"data/{kind}/{index}.png")
    torch.save(timm.create_model("resnet10t").state_dict(), jobs.folder / "net.pt")
    flags = (*SMOKE, "--data-dir", "data", "--steps", 2, "--lambda-vgg", 1, "--procs", 2, "--run-dir", "run")
    jobs.start(*flags, "--perceptual", "no_such_net").fails(2, "no_such_net", "--lambda-vgg 0")
    jobs.start(*flags, "--perceptual", "resnet10t", "--perceptual-weights", "net.pt").succeeds()
    assert [(line["stage"], line["perceptual"] > 0) for line in metrics(jobs.folder / "run")] == [(2, True)] * 2
    assert "cannot move" in jobs.start(SCRIPT, "render", "data/labels/0.png", "--checkpoint", "run").succeeds().output
    flags = ("--checkpoint", "run", "--photo", "data/photos/0.png", "--dry-run")
    jobs.start(SCRIPT, "render", "data/labels/0.png", *flags).fails(2, "no depths")
    flags = ("--checkpoint", "run", "--split", "val", "--features", "resnet10t", "--feature-weights", "net.pt")
    jobs.start(SCRIPT, "evaluate", *flags).succeeds()
    scores = json.loads((jobs.folder / "run/eval.json").read_text())["scores"]
    assert scores["class colours"]["frechet_resnet10t"] < scores["ours"]["frechet_resnet10t"]


def test_a_bad_file_met_by_a_loader_process_gets_one_message(jobs):
    data = write_street_scenes(jobs.folder / "data")
    for path in data.glob("train/*/*/*_04/semantic_segmentation/*"):  # the first check reads only cameras 0 and 1
        Image.new("L", (16, 12), 99).save(path)
    jobs.start(*SMOKE, "--data-dir", data, "--workers", 1).fails(2, "_04/semantic_segmentation", "id 99")


def test_prepare_resumes_and_spares_other_files(jobs):
    prepare = (SCRIPT, "prepare", "--config", "smoke", "--builtin-scenes", 3, "--data-dir")
    jobs.start(*prepare, "whole").succeeds()
    shutil.rmtree(shutil.copytree(jobs.folder / "whole", jobs.folder / "cut") / "test")
    (manifest := jobs.folder / "cut/streets.json").write_text(manifest.read_text().replace("true", "false"))
    jobs.start(*SMOKE, "--data-dir", "cut").fails(2, "partly written")
    jobs.start(*prepare, "cut", "--procs", 2).succeeds()
    assert sorted(x for _, x in snapshot(jobs.folder / "cut").values()) == sorted(
        x for _, x in snapshot(jobs.folder / "whole").values()
    )
    jobs.start(*prepare, "whole/train").fails(2, "other files")
    jobs.start(*prepare, "whole", "--height", 20).fails(2, "other files")


def test_a_version_1_checkpoint_still_renders_and_resumes(jobs):
    (path := jobs.folder / "run/checkpoints/step_00000020.pt").parent.mkdir(parents=True)
    path.write_bytes(gzip.decompress((FIXTURES / "gvs_v1.pt.gz").read_bytes()))
    streets = FIXTURES / "gvs_v1_streets"
    jobs.start(SCRIPT, "render", next(streets.glob("train/*/*/*_00/sem*/*")), "--checkpoint", "run").succeeds()
    assert (
        np.abs(pixels(jobs.folder / "run/rendered/000000/color_0003.png") - pixels(FIXTURES / "gvs_v1.png")).max() <= 1
    )
    jobs.start(*SMOKE, "--data-dir", streets, "--run-dir", "run", "--steps", 21).succeeds()
    assert load_model(jobs.folder / "run").origin.endswith("step 21")
