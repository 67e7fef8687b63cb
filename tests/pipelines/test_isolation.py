"""The Python APIs give the same results under a notebook's global settings, and leave those as they were."""

import random
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from common.errors import InputError
from data.made_up.shapes import procedural_shape
from pipelines import ddpm, gifs, gvs, holo, inr
from tests.conformance.scripts import COMBINER, LATENT
from tests.samples import noise_images

PHOTO = noise_images(1, 4, 4, 3)[0].repeat(8, 0).repeat(8, 1)
POINTS, _ = procedural_shape("test").sample(400, np.random.default_rng(0))
LABELS = np.repeat([1, 7], 8)[:, None].repeat(16, 1)
DISPLAY = {"slm": (32, 32), "distance": 0.6}


def round_trip(*checkpoint):
    codec = inr.load(*checkpoint)
    contents = codec.encode(PHOTO, bpp=0.7, effort="fast")
    return np.append(codec.decode(contents).numpy(), list(contents))


USES = {
    "ddpm": lambda: ddpm.load().sample(1, steps=2).numpy(),
    "gifs": lambda: gifs.load().reconstruct(POINTS, resolution=12).vertices,
    "gvs": lambda: gvs.load().render(LABELS, PHOTO, path=torch.eye(4, device="cpu")[None, :3]).photos.numpy(),
    "holo": lambda: holo.load(**DISPLAY, frames=2).generate(PHOTO, "net+sgd", depth=1 + LABELS).phase.numpy(),
    "inr": round_trip,
}


@contextmanager
def a_notebooks_settings():
    torch.set_default_dtype(torch.float64)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
            yield
            assert torch.is_inference_mode_enabled() and torch.is_autocast_enabled("cpu")
            assert (torch.empty(1).dtype, torch.empty(1).device.type) == (torch.float64, "meta")
            assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.set_default_dtype(torch.float32)
        torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


def random_states():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        random.getstate(),
    )


def check_isolated(use):
    before = random_states()
    with a_notebooks_settings():
        result = use()
    np.testing.assert_array_equal(result, use())
    assert result.size and random_states() == before


@pytest.mark.parametrize("name", USES)
def test_each_shipped_model(name):
    check_isolated(USES[name])


@pytest.mark.ci
@pytest.mark.parametrize("script", [COMBINER, LATENT], ids=str)
def test_the_codecs_that_fit_by_gradient(unbroken):
    run = unbroken(1)
    check_isolated(lambda: round_trip(run))


@pytest.mark.ci
def test_settings_from_before_the_import(jobs):
    program = """
import sys, numpy as np, torch
if sys.argv[1] == "odd":
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.backends.fp32_precision = "tf32"
from tests.pipelines.test_isolation import USES
np.savez(sys.argv[1], **{name: use() for name, use in USES.items()})
"""
    started = [jobs.start(sys.executable, "-c", program, name) for name in ("odd", "plain")]
    assert all(job.succeeds() for job in started)
    for name in USES:
        np.testing.assert_array_equal(*(np.load(jobs.folder / file)[name] for file in ("odd.npz", "plain.npz")))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: gvs.load().render(LABELS, path=torch.full((1, 3, 4), torch.nan)), "finite"),
        (lambda: gvs.load().render(LABELS, path=np.zeros((1, 3, 4))), "rotation"),
        (lambda: gvs.load().render(LABELS, amplitude=float("nan")), "amplitude"),
        (lambda: gvs.load().render(LABELS, size=(-4, 8)), "size must be at least 1"),
        (lambda: gvs.load().render(LABELS, size=64), "rows and columns"),
        (lambda: gvs.load().render(LABELS, frames=0), "frames must be at least 1"),
        (lambda: gifs.load().reconstruct(POINTS, cube_size=0), "cube-size must be at least"),
        (lambda: gifs.load().reconstruct(POINTS, max_gap=-1), "max-gap must be at least"),
        (lambda: gifs.load().reconstruct(POINTS, outliers=float("nan")), "outliers"),
        (lambda: holo.load(**DISPLAY).generate(PHOTO, depth=LABELS, planes=0), "planes must be at least 2"),
        (lambda: holo.load(**DISPLAY).generate(PHOTO, offset=float("inf")), "offset"),
        (lambda: holo.load(**DISPLAY).generate(PHOTO, iterations=-1), "iterations"),
        (lambda: holo.load(slm=(-32, 32)), "slm must be at least"),
        (lambda: holo.load(distanse=3), "did you mean distance"),
        (lambda: holo.load(slm=(1080, 1920), frames=64), r"--frames 64 would need .* at most 32"),
        (lambda: inr.load().encode(PHOTO, size=-5), "-5 bytes"),
        (lambda: inr.load().encode(PHOTO, bpp=float("nan")), "bpp"),
        (lambda: inr.load().decode(7), "bytes"),
        (lambda: inr.load().decode("absent.inr"), "absent.inr"),
        (lambda: ddpm.load().sample(1.5), "count"),
        (lambda: ddpm.load().sample(1, batch_size=0), "batch-size"),
        (lambda: ddpm.load(image_size=-8), "image-size"),
        (lambda: ddpm.load(device="gpu"), "device"),
        (lambda: gifs.load(device="cuda:99"), "GPU"),
    ],
    ids=lambda value: "" if callable(value) else value,
)
def test_bad_arguments_are_refused_by_name(call, words):
    with pytest.raises(InputError, match=words):
        call()
