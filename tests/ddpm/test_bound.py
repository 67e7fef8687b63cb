"""Bits per dimension, against closed forms and against torch.distributions."""

import json
import math
from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import Normal, kl_divergence

from common.seeding import generators, rand, randn
from models.ddpm.bound import Bound, strata
from models.ddpm.diffusion import Process, to_pixels, to_unit
from tests.ddpm.helpers import random_model
from tests.jobs import ROOT

CPU = torch.device("cpu")
SPREAD = 0.2  # of the Gaussian data: five deviations lie inside [-1, 1]


def knowing(estimate, process):
    """A network whose estimate of the image is `estimate(x_t, alpha_bar)`."""

    def net(x, t, _labels):
        alpha_bar = process.alpha_bar()[t].view(-1, 1, 1, 1)
        x0 = estimate(x.double(), alpha_bar)
        noise = (x - alpha_bar.sqrt() * x0) / (1 - alpha_bar).sqrt()
        return noise if process.prediction == "noise" else alpha_bar.sqrt() * noise - (1 - alpha_bar).sqrt() * x0

    return net


def terms_of(net, process, pixels, steps, variance="small", seed=0):
    rngs = generators(range(len(pixels)), seed)
    return Bound(net, process, variance, CPU).terms(pixels, None, strata(process.timesteps, steps), rngs)


@given(st.integers(2, 5000), st.integers(2, 6000))
def test_the_runs_cover_each_step_once(timesteps, count):
    runs = strata(timesteps, count)
    assert list(chain(*runs)) == list(range(timesteps)) and all(runs)
    assert len(runs) == min(count, timesteps) and runs[0] == range(1)


@pytest.mark.parametrize(("variance", "expected"), [("small", 1.3054), ("large", 1.3054 + 0.4864)])
def test_a_network_that_knows_the_image_pays_only_for_the_decoder_and_its_variance(variance, expected):
    pixels = torch.full((1, 1, 2, 2), 128, dtype=torch.uint8)
    net = knowing(lambda x, _: to_unit(pixels.double()), Process())
    assert terms_of(net, Process(), pixels, 1000, variance).sum().item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("level", [0, 255])
def test_the_bins_of_black_and_white_are_open(level):
    pixels = torch.full((1, 1, 2, 2), level, dtype=torch.uint8)
    net = knowing(lambda x, _: 3 * to_unit(pixels.double()), Process())  # clipping brings it back
    expected = -math.log2(stats.norm.cdf(1 / 255 / math.sqrt(5.4532e-5)))
    assert terms_of(net, Process(), pixels, 2)[0, 0].item() == pytest.approx(expected, abs=1e-4)


def gaussian_closed_form(process, variance):
    """For N(0, SPREAD^2) data and the best denoiser, in the weights of Kingma et al.: differences of SNR."""
    alpha_bar = process.alpha_bar().numpy()
    snr = alpha_bar / (1 - alpha_bar)
    squared_error = 1 / (snr + SPREAD**-2)
    small = 1 - alpha_bar[1:] / alpha_bar[:-1]
    large, small = small, small * (1 - alpha_bar[:-1]) / (1 - alpha_bar[1:])
    ratio = small / large if variance == "large" else np.ones_like(small)
    steps = ((ratio * (snr[:-1] - snr[1:]) * squared_error[1:] + ratio - 1 - np.log(ratio)) / 2).sum()
    prior = (alpha_bar[-1] * (SPREAD**2 - 1) - np.log1p(-alpha_bar[-1])) / 2

    errors = stats.norm.ppf((np.arange(100_000) + 0.5) / 100_000) * squared_error[0] ** 0.5
    decoder = stats.norm(0, small[0] ** 0.5)
    mass = decoder.sf(abs(errors) - 1 / 255) - decoder.sf(abs(errors) + 1 / 255)
    return (prior + steps - np.log(mass).mean()) / math.log(2)


@pytest.mark.parametrize(
    ("process", "steps", "variance"),
    [
        (Process(), 20, "small"),
        (Process(), 20, "large"),
        (Process(100, "cosine", "v"), 100, "small"),
    ],
)
def test_the_bound_on_gaussian_data_is_the_closed_form(process, steps, variance):
    pixels = to_pixels(SPREAD * torch.randn(200, 1, 16, 16, generator=torch.Generator().manual_seed(0)))
    best = knowing(lambda x, a: a.sqrt() * SPREAD**2 * x / (a * SPREAD**2 + 1 - a), process)
    bits = terms_of(best, process, pixels, steps, variance).sum(1)
    error = bits.std().item() / len(bits) ** 0.5
    assert error < 0.02 and bits.mean().item() == pytest.approx(gaussian_closed_form(process, variance), abs=3 * error)
    assert bits.mean() > math.log2(127.5 * SPREAD * math.sqrt(2 * math.pi * math.e))  # the data's entropy


def test_a_real_networks_terms_are_the_kl_divergences_of_diffusers_steps():
    from diffusers import DDPMScheduler

    model = random_model(Process(30))
    net = model.network(CPU)
    pixels = torch.randint(256, (2, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    ours = terms_of(net, model.process, pixels, 30, "large")

    x0, rngs = to_unit(pixels), generators(range(2), 0)
    scheduler = DDPMScheduler(30, *model.process.linear_ends)
    for t in range(30):
        rand(rngs, 1)  # which step of the run
        noise = randn(rngs, 3, 8, 8)
        x_t = scheduler.add_noise(x0, noise, torch.tensor(t))
        # Both get the same fresh noise, so they differ as their means do.
        true, guessed = (
            scheduler.step(output, t, x_t, torch.Generator().manual_seed(0)).prev_sample
            for output in (noise, net(x_t, torch.full((2,), t)))
        )
        if t:
            posterior = Normal(true, scheduler._get_variance(t).sqrt())
            kl = kl_divergence(posterior, Normal(guessed, scheduler.betas[t].sqrt())).mean((1, 2, 3))
            torch.testing.assert_close(ours[:, t].float(), kl / math.log(2), rtol=1e-3, atol=1e-6)


@pytest.mark.quality("ddpm")
def test_the_published_model_has_the_papers_bits_per_dimension(jobs, outside_data):
    flags = ["--checkpoint", "google/ddpm-cifar10-32", "--data-dir", outside_data("cifar10"), "--only", "bound"]
    jobs.start(ROOT / "train_ddpm.py", "evaluate", *flags, "--output", ".").succeeds(3600)
    result = json.loads((jobs.folder / "eval.json").read_text())["likelihood"]
    assert result["variance"] == "large" and len(result["items"]["image"]) == 200
    assert result["scores"]["model"]["bits_per_dim"] == pytest.approx(3.75, abs=0.12)
