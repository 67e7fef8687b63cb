"""Trained models on scenes that neither training nor tuning has seen."""

import json
import sys

import numpy as np
import pytest
from PIL import Image

from tests.jobs import ROOT

SCRIPT = [sys.executable, ROOT / "train_gvs.py"]
pytestmark = pytest.mark.quality("gvs")


def scores_of(jobs, *flags):
    jobs.start(*SCRIPT, *flags, "--run-dir", "run").succeeds(3000)
    jobs.start(*SCRIPT, "evaluate", "--checkpoint", "run", "--features", "none").succeeds(600)
    return json.loads((jobs.folder / "run/eval.json").read_text())["scores"]


def test_the_demo(jobs, outside_data):
    maps, scores = outside_data("street") / "carla_gvs_maps", scores_of(jobs, "--config", "demo")
    psnr = {method: row.get("psnr") for method, row in scores.items()}
    assert scores["ours"]["miou"] >= 0.76 and scores["ours"]["disparity_px"] < scores["median"]["disparity_px"] / 2
    assert psnr["ours"] >= max(25, psnr["no warp"] + 1, psnr["other style"] + 6, psnr["class colours"])

    jobs.start(*SCRIPT, "render", maps, "--checkpoint", "run", "--path", "forward", "--frames", 1).succeeds(600)
    for path in maps.iterdir():  # the authors' own: the road recedes, and the sky is far
        labels, disparity = map(
            np.array, map(Image.open, (path, jobs.folder / f"run/rendered/{path.stem}/disparity_0000.png"))
        )
        assert np.corrcoef((labels == 7).nonzero()[0], disparity[labels == 7])[0, 1] > 0.98
        assert np.median(disparity[labels == 0]) < 256


def test_camvid(jobs, outside_data):
    scores = scores_of(jobs, "--config", "camvid", "--data-dir", outside_data("street") / "CamVid")
    assert scores["ours"]["psnr"] >= max(19, scores["other style"]["psnr"] + 3)


def test_the_papers_networks_take_a_step_of_each_stage(jobs):
    flags = "--builtin-scenes 2 --test-scenes 1 --sun-steps 1 --steps 2 --global-batch 1 --perceptual resnet18.a1_in1k"
    jobs.start(*SCRIPT, "--config", "carla", *flags.split(), "--run-dir", "run").succeeds(900)
    lines = [json.loads(line) for line in (jobs.folder / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["stage"] for line in lines if line["grad_norm"] > 0] == [1, 2] and lines[1]["perceptual"] > 0
    (jobs.folder / "run/checkpoints/step_00000002.pt").unlink()  # 2 GB
