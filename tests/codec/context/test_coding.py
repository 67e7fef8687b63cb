"""The tree code and the packets, which know no network."""

import io
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.codec.context import packets, tree
from models.codec.context.packets import read_packet, write_packet
from models.codec.context.tree import Tree
from models.codec.varints import read_varint, varint


def test_a_beam_that_drops_nothing_finds_what_brute_force_does():
    rng = np.random.default_rng(0)
    code = Tree.of(rng.integers(1, 9, 7), 2)  # two symbols, and four bits to spare
    wanted, scales = rng.normal(size=7), rng.random(7) + 0.5
    codes = [(number << 4).to_bytes(2) for number in range(2**12)]
    errors = [np.square(scales * code.decode(one) - wanted).sum() for one in codes]
    assert code.search(wanted, scales, 64) == codes[np.argmin(errors)]


@pytest.mark.parametrize("count", [5, 2**9, 2**14])
def test_the_shortcut_to_the_highest_scores_equals_a_sort(count):
    scores = np.random.default_rng(0).permutation(count).astype(np.float32)
    assert sorted(tree._highest(scores, 32)) == sorted(np.argsort(-scores)[:32])


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=300), st.integers(1, 60))
def test_every_value_is_in_one_run_and_the_runs_keep_pace_with_the_load(loads, length):
    loads = np.array(loads)
    code = Tree.of(loads, length)
    assert sorted(code.order) == list(range(len(loads)))
    due = loads[code.order].cumsum() / loads.sum() * code.symbols
    assert (np.abs(code.runs - due) <= 1 + loads[code.order] / loads.sum() * code.symbols).all()


@pytest.mark.parametrize(("level", "passes"), [(0, 1), (16, 1), (44, 2)], ids=["half a bit", "3 bits", "8 bits"])
def test_a_gaussian_source_comes_near_to_shannons_bound_and_never_beats_it(level, passes):
    variance = 1 + math.exp(level / 4)
    wanted = np.random.default_rng(0).normal(0, math.sqrt(variance), 1500).astype(np.float32)
    levels = np.full(len(wanted), level)
    length = round(len(wanted) * math.log2(variance) / 16)
    packet = write_packet(wanted, levels, length, 2 * length, 256)
    error = np.square(read_packet(io.BytesIO(packet), levels) - wanted).mean()
    bound = wanted.var() * 2 ** (-16 * len(packet) / len(wanted))
    assert 0 < 10 * math.log10(error / bound) < 1.5 * passes  # a scalar quantiser loses 1.53 dB at high rates


def test_a_value_that_the_prior_did_not_expect_is_corrected():
    wanted = np.random.default_rng(0).normal(size=4000).astype(np.float32)
    levels = np.where(np.arange(4000) % 2, -40, 0)
    wanted[[3, 500, 3999]] = [900, -70, 12]
    packet = write_packet(wanted, levels, 100, 120, 16)
    assert np.abs(read_packet(io.BytesIO(packet), levels) - wanted).max() < 6


@given(st.integers(0, 2**32), st.integers(0, 80), st.integers(1, 80))
def test_a_packet_keeps_within_its_room_and_ends_where_the_reader_stops(seed, length, most):
    rng = np.random.default_rng(seed)
    levels = rng.integers(packets.LEVELS.start, 81, 50)
    packet = write_packet(rng.standard_cauchy(50).astype(np.float32) * 30, levels, length, most, 4)
    source = io.BytesIO(packet + b"next")
    read_packet(source, levels)
    assert len(packet) <= most and source.read() == b"next"


@given(st.binary(max_size=200), st.lists(st.integers(-64, 127), min_size=1, max_size=40))
def test_any_bytes_are_a_packet(contents, levels):
    assert np.isfinite(read_packet(io.BytesIO(contents), np.array(levels))).all()


@given(st.integers(0, 2**35 - 1))
def test_numbers_go_there_and_back(number):
    assert read_varint(io.BytesIO(varint(number) + b"\xff")) == number


def test_numbers_are_leb128():
    assert varint(624485) == bytes([0xE5, 0x8E, 0x26])
