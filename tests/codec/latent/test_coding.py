"""The beam coder, the payload's layout and the encoder, with the fixture's small prior."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage import data

from models.codec.latent import beam, layout
from models.codec.latent.beam import MOST_VALUES, Blocks, deal
from models.codec.latent.decoder import decode
from models.codec.latent.encoder import RETRIES, SHORTFALL_DB, Encoder, Search
from models.codec.latent.layout import Head
from models.inr.candidates import split_mix
from pipelines.inr.files import score
from pipelines.inr.model import read_prior
from tests.jobs import ROOT
from tests.samples import hard_images

FILE = read_prior(ROOT / "tests/fixtures/latent_v1_prior.safetensors")
PHOTO = data.coffee().transpose(2, 0, 1)
SIZES = st.tuples(st.integers(1, 70), st.integers(1, 70))


@pytest.fixture(scope="module")
def encoder():
    return Encoder(FILE.prior, Search(20, 2, 32), torch.device("cpu"))


def there_and_back(encoder, image, payload):
    coded = encoder.encode(image, payload)
    assert len(coded.payload) == payload
    return score(decode(FILE.prior, image.shape[1:], coded.payload), image)


@given(st.integers(0, 2**64 - 1), st.integers(0, 255))
def test_the_decoders_state_is_the_searchs(state, byte):
    assert beam._next_state(state, byte) == split_mix(state, np.array([byte]))[0]


@pytest.mark.ci
def test_a_beam_that_drops_nothing_finds_what_brute_force_does():
    blocks, rng = deal(np.ones(7, int), 2), np.random.default_rng(0)
    linear, square = rng.normal(size=7), -rng.random(7)
    codes = [bytes([first, second]) for first in range(256) for second in range(256)]
    z = np.stack([blocks.decode(code) for code in codes])
    best = np.argsort(-(linear * z + square * z**2).sum(1))[:5]
    assert blocks.search(linear, square, 256, keep=5) == [codes[i] for i in best]


@pytest.mark.parametrize("count", [5, 2**12, 2**16, 2**16 + 256])
def test_the_shortcut_to_the_highest_scores_equals_a_sort(count):
    scores = np.random.default_rng(0).permutation(count).astype(np.float32)
    assert sorted(beam._highest(scores, 32)) == sorted(np.argsort(-scores)[:32])


def test_a_wider_beam_nears_shannons_bound_for_a_gaussian():
    """At one bit a value, no code has an error below a quarter of the variance."""
    t, blocks = np.random.default_rng(0).normal(size=4000), deal(np.ones(4000, int), 500)
    a = 0.75**0.5
    errors = [
        ((a * blocks.decode(blocks.search(a * t, 0 * t - a * a / 2, width)[0]) - t) ** 2).mean() for width in (1, 256)
    ]
    greedy, wide = 10 * np.log10(np.array(errors) / (t.var() / 4))
    codebooks = a * np.random.default_rng(1).normal(size=(500, 256, 8))  # without a beam, each block is on its own
    alone = np.square(codebooks - t.reshape(500, 1, 8)).mean(2).min(1).mean()
    assert errors[0] == pytest.approx(alone, rel=0.05)
    assert 0 < wide < min(greedy / 3, 0.5)  # dB above the bound


@pytest.mark.parametrize("level", [layout.HEAVY, 60, 90])
def test_coefficients_of_far_more_than_a_byte_arrive_within_the_noise(level):
    levels = np.array([level] * 40 + [8] * 400)
    missing = np.random.default_rng(0).normal(size=440) * layout.scale_of(levels)
    for part in layout.passes(levels, length := round(1.1 * np.log2(1 + layout.scale_of(levels) ** 2).sum() / 16)):
        a, wanted = part.scales / part.left, missing[part.numbers] / part.left
        missing[part.numbers] -= part.scales * part.blocks.decode(part.blocks.search(a * wanted, -a * a / 2, 256)[0])
        length -= len(part)
    assert length == 0 and np.square(missing[:40]).mean() < 1.5


@given(st.lists(st.integers(0, 9000), max_size=400), st.integers(0, 12))
def test_dealing_places_each_value_once_and_drops_only_the_lightest(loads, count):
    loads = np.array(loads, int)
    members = deal(loads, count).members
    placed = members[members >= 0]
    assert len(set(placed)) == len(placed) == min(np.count_nonzero(loads), count * MOST_VALUES)
    assert np.delete(loads, placed).max(initial=0) <= loads[placed].min(initial=9000)


def test_dealing_evens_out_the_loads():
    loads = np.random.default_rng(0).exponential(500, 3000).astype(int)
    totals = np.append(loads, 0)[deal(loads, 180).members].sum(1)
    assert totals / totals.mean() == pytest.approx([0.6, *[1] * 178, 1.4], abs=0.02)


@given(st.tuples(st.integers(1, 1024), st.integers(1, 1024)), st.integers(60, 2**17), st.data())
def test_a_head_goes_there_and_back(size, length, data):
    numbers, spectra = st.integers(0, 3 * 1024 * layout.patch_count(size) - 1), 3 * (layout.patch_count(size) > 1)
    head = Head(
        data.draw(st.integers(0, 255)),
        data.draw(st.binary(min_size=3, max_size=3)),
        data.draw(st.binary(min_size=spectra, max_size=spectra)),
        data.draw(st.integers(0, length // 2)),
        tuple(data.draw(st.lists(st.tuples(numbers, st.integers(0, layout.LEVELS - 1)), max_size=5))),
    )
    written = head.to_bytes(size, length)
    assert Head.read(written + (rest := b"\xff" * (length - len(written))), size) == (head, rest)


@given(st.lists(st.binary(max_size=300), min_size=1, max_size=5))
def test_regions_codes_go_there_and_back(codes):
    assert layout.split(layout.join(codes), len(codes)) == codes


@given(st.integers(1, 5000), st.integers(1, 5000))
def test_regions_cover_an_image_once(rows, columns):
    parts = layout.regions((rows, columns))
    for axis, side in enumerate((rows, columns)):
        spans = sorted({(part[axis].start, part[axis].stop) for part in parts})
        assert [*(start for start, _ in spans), side] == [0, *(stop for _, stop in spans)]
        assert all(0 < stop - start <= layout.REGION and start % 32 == 0 for start, stop in spans)


@settings(max_examples=60)
@given(SIZES, st.binary(max_size=300))
@pytest.mark.filterwarnings("error")
def test_any_bytes_decode(size, payload):
    assert decode(FILE.prior, size, payload).shape == (3, *size)


@settings(max_examples=12)
@given(SIZES, st.floats(0, 1))
@pytest.mark.ci
def test_any_size_and_any_rate_within_the_range_is_met_exactly(encoder, size, share):
    least, _, most = FILE.prior.payloads(size)
    image = PHOTO[:, 60 : 60 + size[0], 200 : 200 + size[1]]
    mean_colour = np.broadcast_to(image.mean((1, 2), keepdims=True).round().astype(np.uint8), image.shape)
    assert there_and_back(encoder, image, round(least * (most / least) ** share)) > score(mean_colour, image) - 0.5


@pytest.mark.ci
def test_more_bytes_are_better_from_the_least_to_the_most_and_beat_the_linear_model(encoder):
    image = PHOTO[:, 100:196, 200:296]
    payloads = (115, 300, 600, 1150, 3000, 9216)  # 0.1 to 8 bpp
    ours = [there_and_back(encoder, image, payload) for payload in payloads]
    assert min(np.diff(ours)) > 2
    assert all(db > score(FILE.linear.transmit(image, n), image) + 1 for db, n in zip(ours[:4], payloads, strict=False))


def test_noise_gains_what_it_can(encoder):
    """Each bit a value is worth 6 dB at the most."""
    image = hard_images(96)["noise"]
    gained = there_and_back(encoder, image, 3 * 96 * 96 // 8) - score(np.full_like(image, 128), image)
    assert 3 < gained < 7.6  # the bound for uniform values is 1.53 dB above that for Gaussian ones


@pytest.mark.parametrize("name", [name for name in hard_images() if name != "noise"])
@pytest.mark.ci
def test_pictures_unlike_photos_gain_from_more_bytes_and_beat_the_linear_model(encoder, name):
    image = hard_images(96)[name]
    low, high = (there_and_back(encoder, image, payload) for payload in (576, 2304))  # 0.5 and 2 bpp
    assert high > low + 1 or low > 60
    assert low > score(FILE.linear.transmit(image, 576), image)


def test_regions_share_the_bytes_so_that_their_quality_is_alike(encoder):
    strip = np.tile(PHOTO[:, 200:232, :544], 2)
    strip[..., 544:] //= 3
    coded = encoder.encode(strip, 3000).payload
    hard, easy = map(len, layout.split(coded, 2))
    decoded = decode(FILE.prior, strip.shape[1:], coded)
    scores = [score(decoded[..., part], strip[..., part]) for part in (slice(544), slice(544, None))]
    assert len(coded) == 3000 and hard > 2 * easy and abs(scores[0] - scores[1]) < 4


@pytest.mark.ci
def test_the_beam_and_the_side_latents_fit_each_help(encoder):
    image, search = PHOTO[:, 60:188, 200:328], Search(0, 0, 4)
    scores = [there_and_back(Encoder(FILE.prior, search, encoder.device), image, 1000)]
    for more in ({"beam": 256}, {"side_steps": 60}):
        scores.append(
            there_and_back(Encoder(FILE.prior, search := replace(search, **more), encoder.device), image, 1000)
        )
    assert min(np.diff(scores)) > 0.2, scores


@pytest.mark.parametrize("failures", [0, 1, 99])
def test_a_search_that_fails_is_caught_by_decoding_and_tried_again(encoder, monkeypatch, failures):
    image, search, tries = PHOTO[:, 60:124, 200:264], Blocks.search, itertools.count()

    def failing(self, *args, **kwargs):
        codes = search(self, *args, **kwargs)
        return [bytes(len(codes[0]))] if len(codes[0]) > 100 and next(tries) < failures else codes  # the last pass

    monkeypatch.setattr(Blocks, "search", failing)
    coded = encoder.encode(image, 256)
    assert coded.retries == min(failures, RETRIES)
    assert (coded.shortfall > SHORTFALL_DB) == (score(decode(FILE.prior, (64, 64), coded.payload), image) < 25)
    assert (coded.shortfall > SHORTFALL_DB) == (failures > RETRIES)
