"""--vae: the cache of latents, other people's latents, and float arrays as their users save them."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from PIL import Image

from common import InputError, World, generators
from common.runtime.reading import settings
from data.image_sets.float_arrays import float_splits
from examples.train_flow import PARTS, PRESETS, Config, load_data
from pipelines import flow
from pipelines.ddpm.decoding import decoder_for
from pipelines.flow import latents
from pipelines.flow.vae import VAE, load_vae
from tests.conformance.scripts import FLOW
from tests.jobs import assert_identical
from tests.samples import write_photos

CPU = torch.device("cpu")
REAL_VAE = "stabilityai/sd-vae-ft-mse"


@pytest.fixture
def script():
    return FLOW


@pytest.fixture
def tiny_vae(tmp_path):
    """Random weights; it halves the sides."""
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    AutoencoderKL(block_out_channels=[8, 8], norm_num_groups=2, **blocks).save_pretrained(tmp_path / "vae")
    return str(tmp_path / "vae")


@pytest.fixture
def in_training(monkeypatch):
    monkeypatch.setattr(settings, "start_id", "test")


def test_the_cache_holds_diffusers_posterior_and_goes_on_after_a_stop(tiny_vae, tmp_path, in_training, monkeypatch):
    cfg = Config(**PRESETS["smoke"], data_dir=write_photos(tmp_path / "photos"), vae=tiny_vae, cache_dir=tmp_path)
    monkeypatch.setattr(latents, "CHUNK_PIXELS", 8 * 8 * 8)
    images = load_data(cfg, World()).train
    files = sorted(tmp_path.glob("latents/*/*.npy"))
    assert len(files) == 4

    encoded = []
    monkeypatch.setattr(VAE, "encode", lambda vae, x, encode=VAE.encode: encoded.append(len(x)) or encode(vae, x))
    before = files[3].read_bytes()
    files[3].unlink()
    load_data(cfg, World())
    assert encoded == [6, 6] and files[3].read_bytes() == before  # the last chunk, and its mirror images

    theirs = AutoencoderKL.from_pretrained(tiny_vae).requires_grad_(False)
    x = images[[5]] / 127.5 - 1
    plain, mirrored = (theirs.encode(view).latent_dist for view in (x, x.flip(-1)))
    torch.testing.assert_close(images.clean([5]), 0.18215 * plain.mean, rtol=1e-3, atol=1e-5)
    drawn = images.clean([5] * 4000, generators(range(4000), "test"), torch.arange(4000) % 2 == 1) / 0.18215
    torch.testing.assert_close(drawn.mean(0), (plain.mean + mirrored.mean)[0] / 2, rtol=0, atol=0.1)
    variance = (plain.var + mirrored.var) / 2 + (plain.mean - mirrored.mean) ** 2 / 4
    torch.testing.assert_close(drawn.var(0), variance[0], rtol=0.12, atol=0)


@pytest.mark.ci
def test_a_latent_run_resumes_exactly_and_every_command_gives_pictures(tiny_vae, jobs, smoke):
    flags = ("--vae", "vae", "--patch", 2, "--cache-dir", "cache")
    assert "8 x 8 x 3 as 4 x 4 x 4 floats" in smoke.start(*flags, "--dry-run").succeeds().output
    assert not (jobs.folder / "cache/latents").exists()
    smoke.start(*flags, "--run-dir", "whole", ranks=2).succeeds()
    smoke.start(*flags, "--steps", 10, ranks=2).succeeds()
    smoke.start(*flags, ranks=2).succeeds()
    assert_identical(smoke.run, jobs.folder / "whole")

    jobs.start(FLOW.path, "sample", "--checkpoint", "run", "--count", 3, "--npz").succeeds()
    drawn = np.load(smoke.run / "generated/samples.npz")["arr_0"]
    assert drawn.shape == (3, 8, 8, 3) and drawn.dtype == np.uint8
    assert np.array_equal(flow.load(smoke.run, parts=PARTS).sample(3).permute(0, 2, 3, 1), drawn)
    jobs.start(FLOW.path, "evaluate", "--checkpoint", "run", "--count", 8).succeeds()

    jobs.start(FLOW.path, "export", "--checkpoint", "run").succeeds()
    assert str(jobs.folder).encode() not in (smoke.run / "model.safetensors").read_bytes()
    (jobs.folder / "vae").rename(jobs.folder / "moved")
    words = (FLOW.path, "sample", "--checkpoint", "run/model.safetensors", "--count", 1, "-o", "exported")
    jobs.start(*words).fails(2, "--vae")
    jobs.start(*words, "--vae", "moved").succeeds()
    assert Image.open(jobs.folder / "exported/000000.png").size == (8, 8)


def write_edm2_zip(path, samples, labels, compression=zipfile.ZIP_STORED):
    names = [f"{index // 10:05d}/img-mean-std-{index:08d}.npy" for index in range(len(samples))]
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, sample in zip(names, samples, strict=True):
            with archive.open(name, "w") as member:
                np.save(member, sample)
        archive.writestr("dataset.json", json.dumps({"labels": labels and list(zip(names, labels, strict=True))}))
    return path


@pytest.mark.parametrize("form", ["stored", "deflated", "unpacked"])
@pytest.mark.parametrize("labels", [None, [index % 3 for index in range(25)]], ids=["no labels", "labels"])
def test_edm2s_latents_are_read_in_place_and_scaled(tiny_vae, tmp_path, form, labels):
    raw = np.random.default_rng(0).normal(0, 5, (25, 8, 4, 4)).astype(np.float32)
    path = write_edm2_zip(tmp_path / "a.zip", raw, labels, 8 * (form == "deflated"))
    if form == "unpacked":
        zipfile.ZipFile(path).extractall(path := tmp_path / "folder")
    data = load_data(Config(data_dir=path, vae=tiny_vae, val_images=0), World())
    np.testing.assert_allclose(data.train.clean(range(25)), 0.18215 * raw[:, :4], rtol=1e-6)
    assert data.train.labels(range(25)).tolist() == (labels or [-1] * 25)

    np.save(tmp_path / "scaled.npy", 0.18215 * raw[:, :4])  # as DiT's tools save them
    data = load_data(Config(data_dir=tmp_path / "scaled.npy", vae=tiny_vae, val_images=0), World())
    np.testing.assert_allclose(data.train.clean(range(25)), 0.18215 * raw[:, :4], rtol=1e-6)


def test_a_damaged_zip_gives_the_right_values_or_a_message(tmp_path):
    raw = np.random.default_rng(0).random((3, 2, 2, 2), np.float32)
    whole = write_edm2_zip(tmp_path / "a.zip", raw, [0, 1, 0]).read_bytes()
    refused = 0
    for place in np.random.default_rng(0).choice(len(whole), 200, replace=False):
        (tmp_path / "b.zip").write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            splits = float_splits(tmp_path / "b.zip")
            values = splits["train"].clean(range(len(splits["train"]))) if splits else []
        except InputError:
            refused += 1
        else:
            assert all(any(np.array_equal(sample, one) for one in raw) for sample in values)
    assert refused > 100


@pytest.mark.parametrize(
    ("stored", "order"), [((5, 3, 6, 7), (0, 1, 2, 3)), ((5, 6, 7, 3), (0, 3, 1, 2)), ((5, 8, 4, 4), (0, 1, 2, 3))]
)
def test_the_channels_are_found_at_either_end(tmp_path, stored, order):
    array = np.random.default_rng(0).random(stored)
    np.savez(tmp_path / "a.npz", images=array, labels=np.arange(5))
    images = float_splits(tmp_path / "a.npz")["train"]
    np.testing.assert_allclose(images.clean(range(5)), array.transpose(order), rtol=1e-6)
    assert images.labels(range(5)).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("black", "white"), [(0, 1), (-1, 1), (0, 255)])
def test_pictures_that_were_saved_as_floats_get_their_pixels_back(tmp_path, black, white):
    pixels = np.random.default_rng(0).integers(10, 240, (6, 3, 5, 5))
    np.save(tmp_path / "a.npy", black + pixels / 255 * (white - black))
    data = load_data(Config(data_dir=tmp_path / "a.npy", val_images=0), World())
    assert np.array_equal(decoder_for(data, None, CPU).applied_to(data).train[range(6)], pixels)


def test_a_value_that_is_not_finite_is_named(tmp_path):
    np.save(tmp_path / "a.npy", np.array([0, 1, np.nan]).reshape(3, 1, 1))
    with pytest.raises(InputError, match="sample 2"):
        float_splits(tmp_path / "a.npy")["train"].clean(range(3))


@pytest.mark.quality("flow")
def test_the_real_vaes_cached_latents_decode_to_diffusers_round_trip(outside_data, tmp_path, in_training):
    cfg = Config(data_dir=outside_data("kodak"), image_size=64, vae=REAL_VAE, val_images=0, cache_dir=tmp_path)
    data = load_data(cfg, World())
    assert list(tmp_path.glob("latents/*/*.npy"))
    decode = load_vae(REAL_VAE, CPU).decode
    ours = decoder_for(data, decode, CPU)(data.train.clean(range(8)))
    theirs = AutoencoderKL.from_pretrained(REAL_VAE).requires_grad_(False)
    pixels = data.train[range(8)]
    round_trip = (theirs(pixels / 127.5 - 1).sample.clamp(-1, 1) + 1) * 127.5
    assert (ours - round_trip).abs().max() < 1.5

    for black in (0, -1):  # as EDM2 encodes them, and as REPA does
        posterior = theirs.encode(black + pixels / 255 * (1 - black)).latent_dist
        round_trip = (theirs.decode(posterior.mean).sample.clamp(black, 1) - black) / (1 - black) * 255
        path = write_edm2_zip(tmp_path / f"{black}.zip", torch.cat([posterior.mean, posterior.std], 1).numpy(), None)
        given = load_data(replace(cfg, data_dir=path), World())
        decoded = decoder_for(given, decode, CPU).applied_to(given).train[range(8)]
        assert (decoded - round_trip).abs().max() < 1.5
