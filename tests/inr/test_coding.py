"""Candidates, the block coder, the partition and the bitstream."""

import hashlib
import math
import struct
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import Normal, kl_divergence

from data.inr.bitstream import Stream, overhead, pack, parse, unpack
from models.inr.blocks import Patching, Plan, Scheme, deal
from models.inr.candidates import (
    candidate,
    candidate_table,
    choose,
    kl_nats,
    log_arrival_times,
    log_ratio_terms,
    quantiles,
    split_mix,
)
from models.inr.linear import LinearModel
from models.inr.sharing import Rows
from pipelines.inr.files import score

CPU = torch.device("cpu")


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def test_the_generator_is_splitmix64_and_never_changes():
    assert split_mix(0, np.arange(2)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    assert (4096 * candidate(22, np.array([0, 1, 65535]), np.array([0, 0, 24]))).tolist() == [3182, 272, 646]
    exact = 4096 * stats.norm.ppf((np.arange(4096) + 0.5) / 4096)
    assert (quantiles() == exact.round()).all() and np.abs(exact % 1 - 0.5).min() > 1e-4
    assert hashlib.sha256(quantiles().astype("<i2").tobytes()).hexdigest().startswith("588bef1101842acd")


def test_candidates_are_independent_standard_normals():
    z = candidate_table(22, 16, 25, CPU)[..., 0].T.double()
    assert z.mean(1).abs().max() < 0.01 and (z.var(1) - 1).abs().max() < 0.02
    assert (z.corrcoef() - torch.eye(25)).abs().max() < 0.013


def test_kl_and_scores_against_the_densities(monkeypatch):
    monkeypatch.setattr("models.inr.candidates.CPU_SCORES", 2**12)  # several chunks, of several runs
    mean, log_std = torch.randn(22, 18, generator=rng()) / 2, -torch.rand(22, 18, generator=rng(1))
    expected = kl_divergence(Normal(mean.double(), log_std.double().exp()), Normal(0.0, 1.0))
    torch.testing.assert_close(kl_nats(mean.double(), log_std.double()), expected, rtol=0, atol=1e-14)
    table = candidate_table(22, 12, 20, CPU)
    z = table[:, :18, 0].double().numpy()
    exact = (stats.norm.logpdf(z, mean[:, None], log_std.exp()[:, None]) - stats.norm.logpdf(z)).sum(2)
    constant = -(log_std + mean**2 / (2 * (2 * log_std).exp())).sum(1, keepdim=True)
    np.testing.assert_allclose(log_ratio_terms(mean, log_std) @ table[:, :18].flatten(1).T + constant, exact, atol=1e-4)
    widths = [12] * 20 + [9, 0]
    expected = [row[: 2**width].argmax() for row, width in zip(exact, widths, strict=True)]
    assert choose(mean, log_std, torch.tensor(widths), table).tolist() == expected


def test_a_star_draws_from_the_posterior():
    mean, std, draws = torch.tensor([[0.8, -0.5]]), torch.tensor([[0.4, 0.6]]), []
    for seed in range(500):
        table = candidate_table(seed, 12, 2, CPU)
        (index,) = choose(mean, std.log(), torch.tensor([12]), table, log_arrival_times(12, rng(seed)))
        draws.append(table[index, :, 0])
    for values, m, s in zip(torch.stack(draws).T.numpy(), mean[0].tolist(), std[0].tolist(), strict=True):
        assert stats.kstest(values, stats.norm(m, s).cdf).statistic < 0.08


def test_dealing_by_hand():
    assert [block.tolist() for block in deal((5, 0, 9, 5, 1, 3), 2, 9)] == [[2, 5], [0, 3, 4]]
    assert [block.tolist() for block in deal((5, 0, 9, 5, 1, 3), 2, 2)] == [[2, 5], [0, 3]]


@given(
    st.lists(st.integers(0, 9000), min_size=1, max_size=60).filter(any),
    st.integers(1, 1100),
    st.integers(1, 9),
    st.integers(4, 16),
    st.data(),
)
def test_a_plan_spends_the_payload_exactly_and_codes_each_value_once(loads, patches, each, kappa, data):
    payload = patches * each + data.draw(st.integers(0, patches))
    plan = Plan(Scheme(tuple(loads), kappa, 64), patches, payload)
    assert plan.bits.sum() == 8 * payload and plan.bits.max() <= kappa and np.ptp(plan.bits) <= 2
    assert sorted(plan.coded) == [value for value, load in enumerate(loads) if load]
    assert sorted(np.concatenate(plan.groups)) == list(range(patches)) and max(map(len, plan.groups)) <= 512
    size = len(plan.groups[0])
    assert (np.sort(plan.sources(size), axis=0) == np.arange(size)[:, None]).all()
    indices = np.random.default_rng(0).integers(0, 2**plan.bits)
    packed = pack(indices, plan.bits)
    assert len(packed) == payload
    np.testing.assert_array_equal(unpack(packed, plan.bits), indices)


def test_the_encoders_rows_are_the_decoders():
    scheme = Scheme(tuple(range(1, 31)), 6)
    groups = [(plan, plan.groups[0]) for plan in (Plan(scheme, 5, 14), Plan(scheme, 3, 9))]
    rows, mean = Rows(groups, CPU), torch.randn(8, 30, generator=rng())
    starts = np.cumsum([0, *map(len, rows.plan.blocks)])[:-1]
    indices, values = zip(
        *(rows.code(k, mean[:, at:], 0 * mean[:, at:] - 1, None) for k, at in enumerate(starts)), strict=True
    )
    parts = torch.stack(indices, 1).split([5, 3])
    decoded = np.concatenate([plan.values(part.numpy()) for (plan, _), part in zip(groups, parts, strict=True)])
    np.testing.assert_array_equal(decoded[:, rows.plan.coded], torch.cat(values, 1))
    numbers = torch.arange(32.0).view(8, 4)
    sizes = torch.tensor([len(block) for block in rows.plan.blocks])
    assert torch.equal(rows.sum_by_block(rows.spread(numbers, 30)), numbers * sizes)


@given(st.tuples(st.integers(1, 40), st.integers(1, 40)), st.tuples(st.integers(1, 9), st.integers(1, 9)))
def test_patches_cover_any_image(size, patch):
    image, patching = np.random.default_rng(0).integers(1, 256, (3, *size)), Patching(size, patch)
    patches, inside = patching.cut(image, numbers := np.arange(len(patching)))
    patching.paste(again := np.zeros_like(image), numbers, patches)
    assert (again == image).all() and inside.prod(1).sum() == math.prod(size)


def test_the_file_to_the_byte():
    payload = pack(np.array([[0x1234, 0xABCD]]), np.array([[16, 16]]))
    assert payload == struct.pack("<HH", 0x1234, 0xABCD) and pack(np.array([5, 1, 9]), np.array([3, 1, 4])) == b"\x9d"
    body = b"\x01\x20\xac\x02" + payload
    assert Stream((32, 300), payload).to_bytes(b"prior") == body + hashlib.sha256(b"prior" + body).digest()[:3]
    assert overhead((32, 32)) == 6


STREAMS = st.builds(Stream, st.tuples(st.integers(1, 20_000), st.integers(1, 5000)), st.binary(min_size=1, max_size=40))


def accepted(contents):
    with suppress(ValueError):
        return parse(contents).to_bytes(b"prior") == contents
    return False


@given(STREAMS, st.data())
def test_a_stream_comes_back_and_damage_does_not(stream, data):
    contents = stream.to_bytes(b"prior")
    assert parse(contents) == stream and accepted(contents) and not accepted(stream.to_bytes(b"other"))
    flipped = bytearray(contents)
    flipped[data.draw(st.integers(0, len(contents) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert not any(map(accepted, (bytes(flipped), contents + b"\0", *(contents[:end] for end in range(len(contents))))))


@given(st.binary(max_size=20))
def test_any_bytes_parse_within_the_limits_or_are_refused(tail):
    with suppress(ValueError):
        stream = parse(b"\x01" + tail)
        assert stream.payload and 0 < math.prod(stream.size) <= 10**8


@pytest.mark.quality("inr")
def test_the_linear_model_reaches_its_known_figures(outside_data):
    """The coder with no optimiser, at 61 blocks. The figures are from an independent prototype."""
    train, test = (
        np.load(outside_data("cifar10") / f"{name}.npz")["images"].transpose(0, 3, 1, 2) for name in ("train", "test")
    )
    model = LinearModel((32, 32)).fit(torch.from_numpy(train))
    penalties = None, log_arrival_times(16, rng())
    means = [np.mean([score(model.transmit(x, 122, penalty), x) for x in test]) for penalty in penalties]
    assert means == pytest.approx([26.97, 26.71], abs=0.1)  # greedy, A*
