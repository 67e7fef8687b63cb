"""Screenshots, whose text and lines are coded as a drawing."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import data

from benchmarks import screenshots
from common.errors import InputError
from data.inr import drawing
from data.inr.bitstream import Stream
from data.inr.drawing import MOST_COLOURS, MOVES, Drawing, read_drawing
from pipelines import inr
from pipelines.inr.baselines import at_size, sweep
from pipelines.inr.files import score


def planes(picture):
    return np.array(picture).transpose(2, 0, 1)


@given(st.integers(-70_000, 70_000) | st.integers(-50, 50), st.integers(-70_000, 70_000) | st.integers(-50, 50))
def test_a_route_adds_up_to_its_move(right, down):
    assert np.array([(0, 0), *(MOVES[token] for token in drawing._route(right, down))]).sum(0).tolist() == [right, down]


@given(st.integers(0, 2**32), st.integers(0, 300))
def test_with_colours_enough_a_drawing_is_lossless(seed, dots):
    rng = np.random.default_rng(seed)
    image = np.empty((3, 50, 70), np.uint8)
    image[:] = rng.integers(0, 256, (3, 1, 1))
    image[:, rng.integers(50) :, rng.integers(70) :] = rng.integers(0, 256, (3, 1, 1))
    image[:, rng.integers(0, 50, dots), rng.integers(0, 70, dots)] = rng.integers(0, 256, (3, dots))
    decoded, is_photo, rest = read_drawing(Drawing.of(image).to_bytes(MOST_COLOURS) + b"rest", (50, 70))
    assert np.array_equal(decoded, image) and not is_photo.any() and rest == b"rest"


@given(st.integers(0, 10**6), st.integers(1, 255), st.booleans())
def test_a_damaged_drawing_is_refused_or_has_its_size(place, change, cut):
    image = np.full((3, 30, 40), 200, np.uint8)
    image[:, 5:9, 7:30:3] = 0
    code = bytearray(Drawing.of(image).to_bytes(4))
    code[place % len(code)] ^= change
    with suppress(ValueError):
        assert read_drawing(bytes(code[: place % len(code)] if cut else code), (30, 40))[0].shape == image.shape


def test_a_photo_is_no_drawing():
    assert Drawing.of(data.coffee().transpose(2, 0, 1)) is None


def test_a_page_with_a_photo_beats_avif_and_its_photo_is_found():
    page = screenshots.article().crop((200, 40, 648, 232))
    codec = inr.load()
    contents = codec.encode(page, size=5000, effort="fast")
    assert len(contents) == 5000
    assert Drawing.of(planes(page)).is_photo.sum() == (648 - 500) * (232 - 84)
    avif, _ = at_size(sweep("AVIF", planes(page), speed=6), 5000, gap=13)
    assert score(codec.decode(contents).numpy(), planes(page)) > avif


def test_a_file_with_a_right_checksum_and_no_drawing_gets_a_message():
    codec = inr.load()
    with pytest.raises(InputError, match="no encoder wrote"):
        codec.decode(Stream((8, 8), b"\xff" * 40).to_bytes(codec.prior.fingerprint))
