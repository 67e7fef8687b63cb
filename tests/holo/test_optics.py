"""Propagation against closed forms, a direct sum and torchoptics. Fields are not square, and pitches are unequal."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.errors import InputError
from models.holo import propagator as fast
from models.holo.optics import Optics, centred, propagate, transfer_function
from models.holo.propagator import Propagator

WAVELENGTH = 520e-9
BASE = Optics(pitch=(8, 6.4), slm=(128, 192), roi=(128, 192))
PERIODIC = replace(BASE, padding=False, band_limit=False)


@pytest.fixture(params=["plain", "fast"])
def move(request):
    def run(field, optics, metres):
        optics, field = replace(optics, distance=100 * metres), field.to(torch.complex64)
        return propagate(field, transfer_function(optics)) if request.param == "plain" else Propagator(optics)(field)

    return run


def positions(optics):
    """In metres, with 0 on a pixel."""
    axes = [(torch.arange(n).double() - n // 2) * p * 1e-6 for n, p in zip(optics.slm, optics.pitch, strict=True)]
    return torch.meshgrid(*axes, indexing="ij")


def noise(*shape, seed=0):
    return torch.randn(shape, dtype=torch.complex64, generator=torch.Generator().manual_seed(seed))


def error(ours, expected):
    return float(torch.linalg.vector_norm(ours - expected) / torch.linalg.vector_norm(expected))


@pytest.mark.parametrize("ranges", [1, 2])
def test_a_gaussian_beam(move, ranges):
    (y, x), waist = positions(BASE), 8 * 6.4e-6
    beam = torch.exp(-(x**2 + y**2) / waist**2)
    field = move(beam, BASE, ranges * math.pi * waist**2 / WAVELENGTH)
    power = field.abs().double() ** 2
    assert power.sum() == pytest.approx(float((beam**2).sum()), rel=1e-5)
    assert field[64, 96].angle() == pytest.approx(-math.atan(ranges), abs=1e-4)  # the Gouy phase fixes the sign
    for axis in (y, x):
        assert 2 * ((power * axis**2).sum() / power.sum()).sqrt() == pytest.approx(
            waist * math.hypot(1, ranges), rel=1e-4
        )
        assert abs((power * axis).sum() / power.sum()) < 0.01 * 6.4e-6  # a grid half a bin off moves it 0.4 px


@pytest.mark.parametrize("axis", [0, 1])
def test_the_talbot_effect(move, axis):
    period = 16 * BASE.pitch[axis] * 1e-6
    grating = (1 + torch.cos(2 * math.pi * positions(BASE)[axis] / period)) / 2
    talbot = WAVELENGTH / (1 - math.sqrt(1 - (WAVELENGTH / period) ** 2))
    assert error(move(grating, PERIODIC, talbot), grating) < 1e-5
    assert error(move(grating, PERIODIC, talbot / 2), grating.roll(8, axis)) < 1e-5


def test_a_plane_wave_keeps_its_phase_over_20_cm(move):
    (y, x), fy, fx = positions(BASE), 37 / (128 * 8e-6), -81 / (192 * 6.4e-6)
    wave = torch.exp(2j * math.pi * (fy * y + fx * x))
    delay = 2 * math.pi * 0.2 * (math.sqrt(WAVELENGTH**-2 - fx**2 - fy**2) - 1 / WAVELENGTH)
    assert error(move(wave, PERIODIC, 0.2), wave * complex(math.cos(delay), math.sin(delay))) < 1e-5


def test_a_periodic_field_keeps_its_norm_and_comes_back(move):
    field = noise(128, 192).sgn()
    there = move(field, PERIODIC, 0.02)
    assert error(there, field) > 1
    assert there.abs().double().square().mean() == pytest.approx(1, rel=1e-5)
    assert error(move(there, PERIODIC, -0.02), field) < 1e-5


@pytest.mark.parametrize("z", [0.01, 0.02])
def test_the_rayleigh_sommerfeld_sum(move, z):
    optics = replace(BASE, slm=(56, 72), roi=(56, 72))
    y, x = positions(optics)
    source = torch.exp(
        -(((y - 16e-6) / 44e-6) ** 2) - ((x + 20e-6) / 45e-6) ** 2 + 2j * math.pi * (1500 * y - 2500 * x)
    )
    k, picked = 2 * math.pi / WAVELENGTH, (slice(None, None, 3),) * 2
    r = ((y[picked][..., None, None] - y) ** 2 + (x[picked][..., None, None] - x) ** 2 + z**2).sqrt()
    terms = source * 8e-6 * 6.4e-6 * z / (2 * math.pi * r**2) * (1 / r - 1j * k) * torch.exp(1j * k * (r - z))
    assert error(move(source, optics, z)[picked], terms.sum((-2, -1))) < 1e-5


def test_torchoptics_agrees(move):
    torchoptics = pytest.importorskip("torchoptics")
    field = noise(128, 192).sgn()
    theirs = torchoptics.Field(field.to(torch.complex128), wavelength=WAVELENGTH, spacing=(8e-6, 6.4e-6))
    theirs = theirs.propagate_to_z(0.01, propagation_method="ASM", asm_pad=(64, 96)).data
    ours = move(field, replace(BASE, band_limit=False), 0.01)
    assert error(ours * (theirs * ours.conj()).sum().sgn(), theirs) < 1e-5  # up to a constant phase


def test_each_axis_has_its_own_band_limit():
    """Light passes if it moves sideways by less than the SLM's side: 128 x 8 um down, 192 x 6.4 um across."""
    passed = transfer_function(BASE).abs() > 0.5
    for line, size, pitch in ((passed[:, 0], 256, 8e-6), (passed[0], 384, 6.4e-6)):
        sideways = 0.2 * (WAVELENGTH * torch.fft.fftfreq(size, pitch, dtype=torch.float64)).asin().tan()
        assert torch.equal(line, sideways.abs() < size * pitch / 2)
    shares = [float(passed[:, 0].float().mean()), float(passed[0].float().mean())]
    assert shares == pytest.approx(BASE.passed_band, abs=0.01)


def test_evanescent_waves_are_dropped():
    transfer = transfer_function(replace(PERIODIC, pitch=(0.2, 0.2), distance=1e-4))
    assert transfer.isfinite().all()
    assert transfer.abs().mean() == pytest.approx(math.pi * (0.2 / 0.52) ** 2, abs=0.01)


def test_fourier_filters():
    def gain(**filters):
        return transfer_function(replace(PERIODIC, **filters)).abs()

    ring = gain(aperture=(0.5, 0.25, 0, 0), dc_stop=(0.1, 0.1, 0, 0))
    assert ring.mean() == pytest.approx(math.pi * (0.5 * 0.25 - 0.01) / 4, rel=0.02)
    assert ring[[0, 32, 33, 0, 0], [0, 0, 0, 24, 25]].tolist() == pytest.approx([0, 1, 0, 1, 0])
    assert gain(aperture=(0.1, 0.1, 0.5, -0.25))[[32, -32], [-24, 24]].tolist() == pytest.approx([1, 0])
    smooth = gain(aperture=(0.5, 0.25, 0, 0), dc_stop=(0.1, 0.1, 0, 0), smooth_mask=True)
    assert smooth.sum() == pytest.approx(float(ring.sum()), rel=1e-5) and 0.1 < smooth[33, 0] < 0.5
    with pytest.raises(InputError, match="no light"):
        gain(aperture=(0.1, 0.1, 0, 0), dc_stop=(0.5, 0.5, 0, 0))


@given(st.tuples(*[st.integers(8, 45)] * 2), st.tuples(*[st.integers(0, 7)] * 2), st.booleans(), st.booleans())
def test_the_fast_path_is_the_plain_one(slm, border, padding, filtered):
    roi = tuple(side - cut for side, cut in zip(slm, border, strict=True))
    optics = replace(BASE, slm=slm, roi=roi, distance=0.6, padding=padding, aperture=(0.7, 0.9, 0.1, 0) * filtered)
    propagator, transfer, u, v = Propagator(optics), transfer_function(optics), noise(3, *slm), noise(3, *roi, seed=1)
    assert error(propagator(u), centred(propagate(u, transfer), roi)) < 1e-5
    assert error(propagator.back(v), propagate(centred(v, slm), transfer.conj())) < 1e-5
    there, back = (propagator(u) * v.conj()).sum(), (u * propagator.back(v).conj()).sum()
    assert abs(there - back) < 1e-5 * math.sqrt(u.numel() * v.numel())


def test_the_blocked_path_is_too(monkeypatch):
    optics = replace(BASE, slm=(401, 530), roi=(333, 470), distance=8)
    calls, blocked = [], fast._convolve_in_blocks
    monkeypatch.setattr(fast, "_convolve_in_blocks", lambda *arguments: calls.append(1) or blocked(*arguments))
    propagator, transfer, u, v = Propagator(optics), transfer_function(optics), noise(2, 1, 401, 530), noise(333, 470)
    assert error(propagator(u), centred(propagate(u, transfer), optics.roi)) < 1e-5
    assert error(propagator.back(v), propagate(centred(v, optics.slm), transfer.conj())) < 1e-5
    assert len(calls) == 3


def test_the_adjoint_backward_is_autograds():
    optics = replace(BASE, slm=(21, 30), roi=(16, 23), distance=0.5)
    propagator, transfer = Propagator(optics), transfer_function(optics)
    for size, ours, plain in (
        (optics.slm, propagator, lambda u: centred(propagate(u, transfer), optics.roi)),
        (optics.roi, propagator.back, lambda v: propagate(centred(v, optics.slm), transfer.conj())),
    ):
        field = noise(*size).requires_grad_()
        gradients = [torch.autograd.grad((way(field) + 0.3j).abs().pow(3).sum(), field)[0] for way in (ours, plain)]
        assert error(*gradients) < 1e-5


def test_a_batch_of_three_is_three_single_calls(move):
    fields = noise(3, 1, 128, 192)
    assert error(move(fields, BASE, 0.02), torch.stack([move(field, BASE, 0.02) for field in fields])) < 1e-6


def test_the_usual_displays_get_no_warning():
    assert Optics().walk_off == pytest.approx((1269.5, 1269.5), abs=0.1)
    assert [Optics(nm).check_distance() for nm in (638, 520, 450)] == [None] * 3


@pytest.mark.parametrize(("distance", "words"), [(0.5, "--aperture"), (5, "blurred"), (-5, "blurred")])
def test_an_ill_matched_distance_names_one_that_works(distance, words):
    small = Optics(distance=distance, slm=(128, 128), roi=(104, 104))
    assert words in small.check_distance() and "--distance 2.02" in small.check_distance()
    assert replace(small, distance=2.02).check_distance() is None
    assert replace(small, distance=0.5, aperture=(0.7, 0.7, 0, 0)).check_distance() is None


@pytest.mark.parametrize("distance", [0, 200])
def test_an_impossible_distance_is_refused(distance):
    with pytest.raises(InputError, match=r"--distance 2\.02"):
        Optics(distance=distance, slm=(128, 128), roi=(104, 104)).check_distance()
