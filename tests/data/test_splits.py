"""No test image reaches training, or the choice of best.pt."""

import json

import numpy as np
import pytest
from PIL import Image

from common.errors import InputError
from common.runtime import reading
from common.world import World
from data.gvs.dataset import load_scenes
from data.gvs.scenes import Scene
from data.gvs.splits import hold_out_videos
from data.holo.photos import split_photos
from data.image_sets.dataset import DataSpec
from data.image_sets.layouts import detect_layout
from pipelines.gvs.options import Data
from tests.conformance.scripts import COMBINER, DDPM, HOLO
from tests.data.test_archives import shard, write
from tests.jobs import metrics
from tests.samples import write_photos


@pytest.fixture
def split(tmp_path):
    write_photos(tmp_path / "data/train", 20)
    write_photos(tmp_path / "data/test", 6, seed=1)
    return tmp_path / "data"


def images_of(images):
    return {image.numpy().tobytes() for image in images[range(len(images))]}


def test_diffusion_validates_on_a_part_of_the_training_images(split, monkeypatch):
    data = DataSpec(split).load(8)
    train, val, test = map(images_of, (data.train, data.held_out, data.test))
    assert (len(train), len(val), len(test), len(train | val | test)) == (16, 4, 6, 26)
    assert len(DataSpec(split, only_to_score=True).load(8).train) == 20  # FID's reference is the whole split
    monkeypatch.setattr(reading.settings, "data_version", 1)
    assert images_of(DataSpec(split).load(8).held_out) == test


@pytest.mark.parametrize("script", [DDPM], ids=str)
def test_a_run_that_trains_on_all_has_no_best_and_is_scored_on_the_test_split(smoke, jobs, split):
    smoke.start("--data-dir", split, "--no-hold-out", "--steps", 2).succeeds()
    assert not (smoke.run / "checkpoints/best.pt").exists() and "val_loss" not in metrics(smoke.run)[-1]
    jobs.start(DDPM.path, "evaluate", "--checkpoint", smoke.run, *DDPM.scoring.split()).succeeds()
    result = json.loads((smoke.run / "eval.json").read_text())
    assert result["reference"] == result["likelihood"]["images"] == "6 test images of data"


def test_the_papers_presets_train_on_all():
    from train_ddpm import PRESETS

    assert [name for name, preset in PRESETS.items() if not preset.get("hold_out", True)] == ["cifar10", "lsun"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train-0 dev-0 eval-0", {"train": 1, "val": 1, "test": 1}),
        ("train/0 dev/0 evaluation/0", {"train": 1, "val": 1, "test": 1}),
        ("00000 00001 val-0", {"train": 2, "val": 1}),
        ("part-0-9f3ab2 part-1-acdcbe", {"train": 2}),
        ("val-0 val-1 test-0", {"train": 2, "test": 1}),
        ("train-0 holdout-0", "holdout-0.tar"),
        ("train/0 extra/0", "extra/0.tar"),
        ("x-main-0 x-hidden-0", "x-hidden-0.tar and .*x-main-0.tar"),
    ],
)
def test_shards_of_an_unknown_split_never_join_the_training_set(tmp_path, names, expected):
    for name in names.split():
        write(tmp_path / "shards" / f"{name}.tar", shard([0]))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=f"which split is in .*{expected}.*--data-dir"):
            detect_layout(tmp_path / "shards")
    else:
        assert {name: one.count() for name, one in detect_layout(tmp_path / "shards").splits.items()} == expected


def test_holograms_validate_on_neither_the_test_nor_the_training_photos(split):
    splits = split_photos(split, 100)
    assert {name: len(files) for name, files in splits.items()} == {"train": 16, "val": 4, "test": 6}
    assert {file.parent.name for file in splits["val"]} == {"train"} and not {*splits["val"]} & {*splits["train"]}
    (split / "data.yaml").write_text("train: train\nval: train\n")
    assert split_photos(split / "data.yaml", 100) == {"train": splits["train"], "val": splits["val"]}


@pytest.mark.parametrize("script", [HOLO, COMBINER], ids=str)
def test_a_lone_training_photo_is_never_scored_as_unseen(script, smoke, jobs):
    data = write_photos(jobs.folder / "data", 1)
    smoke.start("--data-dir", data, "--steps", 2).succeeds()
    assert not (smoke.run / "checkpoints/best.pt").exists()
    for flags in ((), ("--data-dir", "data")):
        jobs.start(script.path, "evaluate", "--checkpoint", smoke.run, *flags).fails(2, "trained on", "--data-dir")


def names(scenes):
    return [scene.name for scene in scenes]


@pytest.mark.parametrize(
    ("layout", "pattern", "video"),
    [
        ("carla", "train/Town01/weather_{video:02d}/{view}Cameras/{frame:06d}", 2),
        ("vkitti", "Scene{video:02d}/{view}/{frame:05d}", 0),
        ("cityscapes", "train/city{video}/city_{frame:06d}_{view}", 1),
    ],
)
def test_views_validate_on_a_video_of_their_own(layout, pattern, video):
    every = [(number, view, frame) for number in range(12) for view in ("Side", "Forward") for frame in range(20)]
    scenes = [Scene(pattern.format(video=number, view=view, frame=frame), ()) for number, view, frame in every]
    train, val = hold_out_videos(scenes, 24, layout)
    videos = [{name.split("/")[video] for name in names(part)} for part in (train, val)]
    assert (len(train), len(val), len(videos[0]), len(videos[1])) == (440, 24, 11, 1) and not videos[0] & videos[1]


def test_of_a_video_too_long_to_spare_every_view_of_the_last_frames_is_held_out():
    scenes = [Scene(f"Scene01/{variant}/{frame:05d}", ()) for variant in ("fog", "rain") for frame in range(50)]
    train, val = hold_out_videos(scenes, 5, "vkitti")
    assert {name[-2:] for name in names(val)} == {"47", "48", "49"} and max(name[-2:] for name in names(train)) == "46"


def write_frames(folder, frames):
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
        for frame in frames:
            Image.fromarray(np.eye(8, dtype=np.uint8)).save(folder / kind / f"clip_{frame}.png")


def test_a_folder_of_frames_is_cut_in_time_and_a_validation_folder_is_not_trained_on(tmp_path):
    def frames(root):
        data = load_scenes(Data(data_dir=root, val_scenes=4), World())
        return [sorted(int(name.split("/")[-1]) for name in names(part)) for part in (data.train, data.val, data.test)]

    write_frames(tmp_path / "plain", range(30))
    assert frames(tmp_path / "plain") == [[*range(23)], [23, 24, 25, 26], [27, 28, 29]]
    for name, numbers in {"train": range(10), "val": [10, 11], "test": [12]}.items():
        write_frames(tmp_path / "split" / name, numbers)
    assert frames(tmp_path / "split") == [[*range(10)], [10, 11], [12]]
