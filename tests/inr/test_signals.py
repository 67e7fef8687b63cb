"""COMBINER on sounds and arrays. SciPy reads and writes the WAV files."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from scipy.io import wavfile

from common.errors import InputError
from data.inr.pictures import load_tiles
from data.inr.signal_files import Reading, as_in_file, file_of
from data.inr.signals import rebuilt
from data.made_up.speech import RATE, made_up_speech
from models.inr.blocks import Patching
from models.inr.decoder import draw
from models.inr.network import Architecture, geometric, render
from pipelines import inr as api
from tests.inr.test_commands import FIXTURES, SCRIPT, record

QUICK = ("--global-batch", 64, "--steps", 150, "--block-bits", 8, "--val-steps", 10, "--val-images", 2)
PRIOR = FIXTURES / "sound_v1_prior.safetensors"


def waves(seed, shape=(10, 12, 20)):
    """A volume with two channels, in very different units."""
    rng = np.random.default_rng(seed)
    phase = np.tensordot(rng.normal(0, 0.25, 3), np.indices(shape), 1) + rng.uniform(0, 6)
    return np.stack([np.sin(phase), 1e5 + 300 * np.cos(phase)], axis=-1).astype(np.float32)


@pytest.mark.parametrize("layers", [2, 3])
@pytest.mark.parametrize(("size", "channels"), [((37,), 1), ((5, 9), 2), ((3, 4, 6), 5)])
def test_both_networks_are_the_plain_one_on_any_grid(size, channels, layers):
    arch = Architecture(geometric(0.5, 3, 3), 6, layers, axes=len(size), channels=channels, for_signals=True)
    weights = 0.1 * torch.randn(2, arch.weights, generator=torch.Generator().manual_seed(0))
    weights[:, -channels:] = 0.5

    pieces = weights[0].double().split([a * b for a, b in arch.shapes])
    by_row, by_column, bias, *later = (x.view(shape).numpy() for x, shape in zip(pieces, arch.shapes, strict=True))
    features = []
    for places, side in zip(np.indices(size), size, strict=True):
        angles = np.pi * np.outer(arch.frequencies, (2 * places.ravel() + 1) / side - 1)
        features += [np.cos(angles), np.sin(angles)]
    x = np.hstack([by_row, by_column]) @ np.vstack(features) + bias
    for matrix, bias in zip(later[::2], later[1::2], strict=True):
        x = matrix @ np.sin(x) + bias

    expected = x.reshape(channels, *size)
    np.testing.assert_allclose(
        render(arch, weights, *arch.grid_features(size))[0].view(expected.shape), expected, atol=1e-5
    )
    np.testing.assert_allclose(draw(arch, weights[0].double().numpy(), size) / 65535, expected.clip(0, 1), atol=2e-4)


@pytest.mark.parametrize(("size", "patch"), [((10,), (4,)), ((5, 6, 7), (2, 8, 3))])
def test_patches_cover_a_signal_once(size, patch):
    signal = np.arange(2 * np.prod(size)).reshape(2, *size)
    patching = Patching(size, patch)
    numbers = np.arange(len(patching))
    patches, inside = patching.cut(signal, numbers)
    patching.paste(back := np.zeros_like(signal), numbers, patches)
    assert np.array_equal(back, signal) and inside.prod(1).sum() == np.prod(size)


@pytest.mark.parametrize("dtype", ["u1", "i2", ">i4", "f2", "f8", "b1"])
@pytest.mark.parametrize("shape", [(7, 5), (7, 5, 1), (7, 5, 4)])
def test_an_array_survives_its_planes(shape, dtype):
    values = (
        np.random.default_rng(0).integers(0, 200, shape) * (np.arange(5) > 0).reshape(5, *[1] * (len(shape) - 2))
    ).astype(dtype)
    signal = Reading(2, channels=1).signal_of(values)
    back = as_in_file(rebuilt(signal.planes(1), signal.extras()))
    assert back.shape == shape and back.dtype == values.dtype.newbyteorder("=")
    np.testing.assert_allclose(back, values, atol=2e-3)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.float32])
def test_a_stereo_wav_survives_its_planes(tmp_path, dtype):
    top = 1 if dtype == np.float32 else np.iinfo(dtype).max
    low = -1 if dtype == np.float32 else np.iinfo(dtype).min
    values = np.linspace(low, top, 600).astype(dtype).reshape(-1, 2)
    wavfile.write(tmp_path / "a.wav", 44_100, values)
    signal = Reading(1, channels=1).signal_of(tmp_path / "a.wav")
    (tmp_path / "b.wav").write_bytes(file_of(rebuilt(signal.planes(1), signal.extras())))
    rate, back = wavfile.read(tmp_path / "b.wav")
    assert (rate, back.dtype) == (44_100, dtype)
    np.testing.assert_allclose(back.astype(float), values, atol=max((top - low) / 60_000, dtype == np.uint8))


def test_a_file_of_the_wrong_kind_gets_a_message(tmp_path):
    (tmp_path / "text.wav").write_text("not a sound")
    wavfile.write(tmp_path / "a.wav", RATE, np.zeros(50, np.int16))
    wavfile.write(tmp_path / "empty.wav", RATE, np.zeros(0, np.int16))
    cases = [
        (Reading(), tmp_path / "a.wav", "--config audio"),
        (Reading(1, 1), tmp_path / "text.wav", "cannot read"),
        (Reading(1, 1), tmp_path / "empty.wav", "0 values"),
        (Reading(1, 1), tmp_path / "a.png", "neither"),
        (Reading(3, 1), tmp_path / "a.wav", "is a sound"),
        (Reading(1, 1), np.array([1, np.nan]), "NaN"),
        (Reading(1, 1), np.zeros(4, complex), "real numbers"),
        (Reading(1, 1), np.zeros((2, 500)), "at most 64 channels"),
        (Reading(2, 3), np.zeros((9, 9, 2)), "2 channels"),
    ]
    for reading, source, words in cases:
        with pytest.raises(InputError, match=words):
            reading.signal_of(source)


def test_training_on_sounds_as_if_they_were_images_names_the_preset(tmp_path):
    wavfile.write(tmp_path / "a.wav", RATE, np.zeros(50, np.int16))
    with pytest.raises(InputError, match="--config audio"):
        load_tiles(tmp_path, (32, 32), 4, 1)


def test_silence_comes_back_silent():
    codec = api.load(PRIOR)
    assert not codec.decode(codec.encode(np.zeros(300, np.int16), effort="fast")).any()


@pytest.mark.ci
@pytest.mark.parametrize("threads", ["1", "3"])
def test_the_golden_sound_decodes_alike_on_any_threads(jobs, tmp_path, threads):
    shutil.copy(FIXTURES / "sound_v2.inr", tmp_path)
    command = (SCRIPT, "decode", "sound_v2.inr", "--checkpoint", PRIOR, "--output", "a.wav")
    jobs.start(sys.executable, *command, env={"OMP_NUM_THREADS": threads}).succeeds()
    np.testing.assert_array_equal(wavfile.read(tmp_path / "a.wav")[1], wavfile.read(FIXTURES / "sound_v2.wav")[1])


@pytest.mark.ci
def test_a_sound_is_coded_in_an_exact_size_and_beats_the_linear_model(jobs, tmp_path):
    speech = made_up_speech("test")[:4000]
    wavfile.write(tmp_path / "a.wav", RATE, speech)
    coding = ("--checkpoint", PRIOR, "--bytes", 600, "--effort", "fast")
    jobs.start(SCRIPT, "encode", "a.wav", *coding, "--output", "coded").succeeds()
    jobs.start(SCRIPT, "decode", "coded").succeeds()
    error = np.square(wavfile.read(tmp_path / "decoded/a.wav")[1] - speech.astype(float)).mean()
    psnr = 10 * np.log10((2.0 * np.abs(speech).max()) ** 2 / error)
    assert (tmp_path / "coded/a.inr").stat().st_size == 600
    assert record(tmp_path / "coded/a.inr")["psnr"] == pytest.approx(psnr)

    output = jobs.start(SCRIPT, "evaluate", "--data-dir", "a.wav", *coding, "--output", "out").succeeds().output
    scores = json.loads((tmp_path / "out/eval.json").read_text())["scores"]["600 bytes"]
    assert scores["kbps"] == pytest.approx(19.2) and scores["psnr"]["COMBINER"] > scores["psnr"]["linear"]
    assert "Opus" in output and "JPEG" not in output


@pytest.mark.ci
def test_volumes_train_on_two_ranks_and_come_back_in_their_units(jobs, tmp_path):
    (tmp_path / "in").mkdir()
    for seed in range(6):
        np.save(tmp_path / f"in/{seed}.npy", waves(seed))
    flags = ("--config", "volume", "--data-dir", "in", "--tile", 4, 4, 8, "--bpp", 1, "--procs", 2)
    jobs.start(SCRIPT, *flags, *QUICK, "--run-dir", "run").succeeds()
    assert "1 array" in jobs.start(SCRIPT, "evaluate", "--checkpoint", "run", "--effort", "fast").succeeds().output
    codec = api.load(tmp_path / "run")
    volume = waves(9, (7, 9, 20))
    back = codec.decode(codec.encode(volume, effort="fast")).numpy()
    assert back.dtype == np.float32 and ((back - volume).std((0, 1, 2)) < 0.3 * volume.std((0, 1, 2))).all()
