"""The Python API, as in a notebook. Each page's first lines are run, and must give what the command gives.

tests/ddpm/test_api.py does the same for diffusion.
"""

import shutil
from contextlib import chdir

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image

from common.errors import InputError
from data.images import as_rgb, read_image
from data.made_up.shapes import procedural_shape
from data.meshes import read_mesh
from pipelines import gifs, gvs, holo, inr
from tests.conformance.scripts import COMBINER, GIFS, GVS, HOLO, LATENT
from tests.edits import blocks_of
from tests.jobs import ROOT
from tests.samples import noise_images


def run_first_lines(page, folder):
    code = next(code for language, code in blocks_of(ROOT / "docs" / page) if language == "python")
    names = {}
    with chdir(folder):
        exec(code, names)
    assert not dist.is_initialized()
    return names


def pixels_of(path):
    return (255 * read_image(path)).round().byte()


@pytest.fixture
def photo(jobs):
    """A smooth one, which a codec can do something with."""
    path = jobs.folder / "photo.png"
    Image.fromarray(noise_images(1, 4, 4, 3)[0]).resize((48, 32), Image.Resampling.BICUBIC).save(path)
    return path


@pytest.mark.ci
def test_holograms(jobs, photo):
    names = run_first_lines("holo.md", jobs.folder)
    jobs.start(HOLO.path, "generate", photo, "--slm", 600, 800, "--pitch", 8, "--distance", 18).succeeds()
    assert torch.equal(names["result"].phase, pixels_of(jobs.folder / "holograms/photo_phase_g.png")[:1])
    assert names["refined"].scores["psnr_amp"] > names["result"].scores["psnr_amp"]


@pytest.mark.ci
def test_the_shipped_codec(jobs, photo):
    names = run_first_lines("inr_photos.md", jobs.folder)
    jobs.start(LATENT.path, "encode", photo, "--bpp", 0.5).succeeds()
    jobs.start(LATENT.path, "decode", "encoded/photo.inr").succeeds()
    assert names["contents"] == (jobs.folder / "encoded/photo.inr").read_bytes()
    assert torch.equal(names["decoded"], pixels_of(jobs.folder / "decoded/photo.png"))


@pytest.mark.ci
@pytest.mark.parametrize(
    ("script", "page", "folder"),
    [(COMBINER, "inr_compress.md", "runs/demo/inr"), (LATENT, "inr_compress.md", "runs/demo/inr")],
    ids=["combiner", "latent"],
)
def test_compression(script, page, folder, jobs, unbroken, photo):
    run = shutil.copytree(unbroken(1), jobs.folder / folder)
    names = run_first_lines(page, jobs.folder)
    jobs.start(script.path, "encode", photo, "--checkpoint", run, "--bpp", 0.5, "--output", "coded").succeeds()
    jobs.start(script.path, "decode", "coded", "--output", "decoded").succeeds()
    assert names["contents"] == (jobs.folder / "coded/photo.inr").read_bytes() and len(names["contents"]) == 96
    assert torch.equal(names["decoded"], pixels_of(jobs.folder / "decoded/photo.png"))


@pytest.mark.ci
@pytest.mark.parametrize("script", [GIFS], ids=str)
def test_meshes(script, jobs, unbroken):
    points, _ = procedural_shape("test").sample(2000, np.random.default_rng(0))
    np.savetxt(jobs.folder / "scan.xyz", 30 * points + (500, -20, 7))
    names = run_first_lines("gifs.md", jobs.folder)
    shutil.copytree(unbroken(1), jobs.folder / "runs/demo/gifs")  # the shipped model is the default all the same
    jobs.start(script.path, "generate", "scan.xyz").succeeds()
    written = read_mesh(jobs.folder / "generated/scan.obj")
    np.testing.assert_array_equal(names["triangles"], written.triangles)
    np.testing.assert_allclose(names["vertices"], written.vertices, rtol=0, atol=1e-6)


@pytest.mark.ci
def test_views(jobs):
    names = run_first_lines("gvs.md", jobs.folder)
    Image.fromarray(names["labels"].astype(np.uint8)).save(jobs.folder / "map.png")
    jobs.start(GVS.path, "render", "map.png", "--path", "lateral").succeeds()
    views = names["views"]
    photos = torch.stack([pixels_of(file) for file in sorted(jobs.folder.glob("rendered/map/color_*.png"))])
    labels = np.stack([Image.open(file) for file in sorted(jobs.folder.glob("rendered/map/labels_*.png"))])
    assert len(photos) == 18 and torch.equal(photos, (255 * views.photos).round().byte())
    np.testing.assert_array_equal(labels, views.labels)


def test_a_picture_is_the_same_from_each_library():
    pixels = noise_images(1, 5, 7, 3)[0]
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    for picture in (pixels, pixels / 255, tensor, tensor / 255, (tensor / 255).double(), Image.fromarray(pixels)):
        np.testing.assert_array_equal(as_rgb(picture), pixels)
    for grey in (pixels[..., 0], pixels[..., :1], tensor[0], tensor[:1]):
        np.testing.assert_array_equal(as_rgb(grey), pixels[..., [0, 0, 0]])


def test_a_pil_image_is_read_as_its_file_would_be(tmp_path):
    """`convert("RGB")` would drop the transparency, and clip 16-bit grey to white."""
    clear = Image.fromarray(noise_images(1, 5, 7, 4)[0])
    deep = Image.fromarray(noise_images(1, 5, 7)[0].astype(np.uint16) * 257)
    for image in (clear, deep):
        image.save(tmp_path / "a.png")
        np.testing.assert_array_equal(as_rgb(image), pixels_of(tmp_path / "a.png").permute(1, 2, 0))


ZEROS = np.zeros((32, 32, 3), np.uint8)


@pytest.mark.parametrize(
    ("script", "call", "words"),
    [
        (HOLO, lambda run: holo.load(run).generate(torch.zeros(8, 8, 3)), r"tensor \(3, H, W\).*\(8, 8, 3\)"),
        (HOLO, lambda run: holo.load(run).generate(ZEROS + 200.0), "from 0 to 1"),
        (HOLO, lambda run: holo.load(run).generate(ZEROS, "newton"), "one of net"),
        (HOLO, gvs.load, "not a checkpoint of train_gvs.py: it was made by train_holo.py"),
        (COMBINER, lambda run: inr.load(run).encode(ZEROS, size=9), "cannot code the image in 9 bytes"),
        (COMBINER, lambda run: inr.load(run).encode(ZEROS, size=90, bpp=1), "not both"),
        (COMBINER, lambda run: inr.load(run).decode(b"\x01\x20\x20" + bytes(90)), "damaged"),
        (GIFS, lambda run: gifs.load(run).reconstruct(np.zeros((100, 2))), "not N x 3"),
        (GIFS, lambda run: gifs.load(run).reconstruct(torch.rand(10, 3)), "10 usable points"),
        (GVS, lambda run: gvs.load(run).render(np.full((8, 8), 13)), r"in 0\.\.12"),
        (GVS, lambda run: gvs.load(run).render(np.zeros((8, 8))), "whole numbers"),
        (GVS, lambda run: gvs.load(run).render(ZEROS[..., 0], path=torch.eye(4)[None]), r"\(N, 3, 4\)"),
    ],
    ids=lambda value: "" if callable(value) else str(value),
)
def test_bad_arguments_are_named(script, call, words, unbroken):
    with pytest.raises(InputError, match=words):
        call(unbroken(1))


@pytest.mark.parametrize(
    ("script", "pipeline"), [(HOLO, holo), (LATENT, inr), (GIFS, gifs), (GVS, gvs)], ids=["holo", "inr", "gifs", "gvs"]
)
def test_loading_prints_nothing_and_leaves_the_random_stream_alone(script, pipeline, unbroken, capsys):
    run = unbroken(1)
    before = torch.get_rng_state()
    pipeline.load(str(run))
    assert torch.equal(torch.get_rng_state(), before) and capsys.readouterr() == ("", "")
