"""Schedules and samplers, against closed forms and against diffusers."""

import math

import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler, DPMSolverMultistepScheduler
from hypothesis import given
from hypothesis import strategies as st

from common.errors import InputError
from models.ddpm.diffusion import Diffusion, Process, to_pixels, to_unit
from models.ddpm.guidance import guided, unconditional
from models.ddpm.sampler import Sampler

BETA_SCHEDULES = {"linear": "linear", "cosine": "squaredcos_cap_v2"}
MEAN, STD = 0.3, 0.25


def ideal_network(process, mean=MEAN):
    """The best predictor when every pixel is N(mean, STD^2). With labels, label 1 has the opposite mean."""
    alpha_bar = process.alpha_bar()

    def net(x, t, labels):
        a, s = alpha_bar[t[0]].sqrt().item(), (1 - alpha_bar[t[0]]).sqrt().item()
        noise = s * (x - a * mean) / (a**2 * STD**2 + s**2)
        return noise if process.prediction == "noise" else (noise - s * x) / a

    return net


def noise_source(*shape, dtype=torch.float64):
    rng = torch.Generator().manual_seed(0)
    return lambda: torch.randn(shape, generator=rng, dtype=dtype)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("linear", [0.9999, 0.0785872, 4.03583e-5]), ("cosine", [0.9999587, 0.4938436, 2.42877e-9])],
)
def test_tables(schedule, expected):
    alpha_bar = Process(schedule=schedule).alpha_bar()
    assert alpha_bar[[0, 499, 999]].tolist() == pytest.approx(expected, rel=2e-6)
    theirs = DDPMScheduler(beta_schedule=BETA_SCHEDULES[schedule]).alphas_cumprod
    assert (alpha_bar - theirs).abs().max() < 1e-6


@pytest.mark.parametrize("timesteps", [50, 250, 4000])
def test_any_linear_schedule_ends_in_noise(timesteps):
    assert Process(timesteps).alpha_bar()[-1] < 5e-5


def test_noising_and_targets_match_diffusers():
    x0, noise, t = torch.randn(3, 1, 2, 2), torch.randn(3, 1, 2, 2), torch.tensor([5, 500, 999])
    diffusion, theirs = Diffusion(Process(prediction="v")), DDPMScheduler()
    torch.testing.assert_close(diffusion.noised(x0, t, noise), theirs.add_noise(x0, noise, t))
    torch.testing.assert_close(diffusion.target(x0, t, noise), theirs.get_velocity(x0, noise, t))
    assert Diffusion(Process()).target(x0, t, noise) is noise
    assert not diffusion.state_dict()


def test_pixels_survive_the_round_trip():
    pixels = torch.arange(256).byte()
    assert torch.equal(to_pixels(to_unit(pixels)), pixels) and to_pixels(torch.tensor([-3.0, 3.0])).tolist() == [0, 255]


@pytest.mark.parametrize(
    ("method", "spacing", "errors"),
    [
        ("ddim", "trailing", [0.111, 0.062, 0.033, 0.017]),
        ("ddim", "logsnr", [0.059, 0.030, 0.015, 0.008]),
        ("dpm++", "trailing", [0.105, 0.047, 0.013, 0.0014]),
        ("dpm++", "logsnr", [0.0059, 0.0036, 0.0008, 0.0001]),
    ],
)
@pytest.mark.parametrize("prediction", ["noise", "v"])
def test_solvers_converge_to_the_closed_form(method, spacing, errors, prediction):
    process = Process(prediction=prediction)
    start = torch.special.ndtri(torch.linspace(0.0005, 0.9995, 1000, dtype=torch.float64))[:, None]
    last = process.alpha_bar()[-1]
    exact = MEAN + STD * (start - last.sqrt() * MEAN) / (last * STD**2 + 1 - last).sqrt()
    for steps, expected in zip((10, 20, 40, 80), errors, strict=True):
        result = Sampler(ideal_network(process), process, method, steps, spacing, clip=False).denoise(start, None)
        assert (result - exact).square().mean().sqrt().item() == pytest.approx(expected, rel=0.06, abs=6e-5)


@pytest.mark.parametrize("variance", ["small", "large"])
def test_ancestral_sampling_gives_the_data_distribution(variance):
    noise = noise_source(20_000, 1)
    result = Sampler(ideal_network(Process()), Process(), "ancestral", variance=variance).denoise(noise(), noise)
    assert (result.mean().item(), result.std().item()) == pytest.approx((MEAN, STD), abs=0.01)


def test_ddim_with_eta_1_is_ancestral():
    results = []
    for settings in ({"method": "ddim", "eta": 1}, {"method": "ancestral"}):
        noise, process = noise_source(100, 1), Process()
        results.append(Sampler(ideal_network(process, 0.9), process, steps=37, **settings).denoise(noise(), noise))
    assert (results[0] - results[1]).abs().max() < 1e-9


@pytest.mark.parametrize("method", ["ddim", "dpm++"])
@pytest.mark.parametrize(("schedule", "prediction"), [("linear", "noise"), ("cosine", "v")])
def test_twenty_steps_match_diffusers(method, schedule, prediction):
    process = Process(schedule=schedule, prediction=prediction)
    net, start = ideal_network(process, mean=0.9), noise_source(50, 1, 1, 1, dtype=torch.float32)()  # so that it clips
    scheduler = (DDIMScheduler if method == "ddim" else DPMSolverMultistepScheduler)(
        beta_schedule=BETA_SCHEDULES[schedule],
        prediction_type={"noise": "epsilon", "v": "v_prediction"}[prediction],
        timestep_spacing="trailing",
    )
    scheduler.set_timesteps(20)
    x, extra = start, {"use_clipped_model_output": True} if method == "ddim" else {}
    for t in scheduler.timesteps:
        x = scheduler.step(net(x, t[None], None), t, x, **extra).prev_sample
    ours = Sampler(net, process, method, 20, "trailing", clip=method == "ddim").denoise(start, None)
    assert (ours - x).abs().max() < 1e-5


@given(st.sampled_from(["linear", "cosine"]), st.sampled_from(["trailing", "logsnr"]), st.integers(1, 1000), st.data())
def test_step_lists_descend_from_the_noisy_end(schedule, spacing, count, data):
    sampler = Sampler(None, Process(schedule=schedule), "ddim", count, spacing)
    start = data.draw(st.none() | st.integers(0, 999))
    steps = sampler.step_list(start)
    assert steps == sorted(set(steps), reverse=True) and steps[-1] >= 0 and len(steps) <= count
    if start is None and (schedule, spacing) == ("cosine", "logsnr"):
        assert sampler.log_snr(steps[0]) == pytest.approx(-5.06, abs=0.15)
    else:
        assert steps[0] == (999 if start is None else start)
    assert spacing == "logsnr" or len(steps) == min(count, steps[0] + 1)


@pytest.mark.parametrize(
    "settings", [{"method": "ancestral", "steps": 50, "variance": "large"}, {"steps": 1001}, {"eta": 0.5}]
)
def test_settings_that_ruin_samples_are_refused(settings):
    with pytest.raises(InputError):
        Sampler(None, Process(), **settings)


def test_guidance_extrapolates_from_the_unconditional_model():
    """For Gaussians of one width, guidance w moves the mean to m_none + w (m_label - m_none)."""
    process = Process()
    nets = {True: ideal_network(process, 0.1), False: ideal_network(process, 0.3)}

    def net(x, t, labels):
        return nets[labels is None](x, t, labels)

    for guidance, mean in [(0, 0.1), (1, 0.3), (2.5, 0.6)]:
        sampler = Sampler(guided(net, unconditional(net, takes_classes=True), guidance), process, steps=80)
        assert sampler.denoise(torch.zeros(1, 1), None, torch.tensor([0])).item() == pytest.approx(mean, abs=2e-3)


def test_inpainting_keeps_the_known_pixels_and_agrees_with_them():
    """Images are flat, either all +0.5 or all -0.5, so the known half decides the hole."""
    alpha_bar = Process().alpha_bar()

    def net(x, t, _):
        a, s = math.sqrt(alpha_bar[t[0]]), math.sqrt(1 - alpha_bar[t[0]])
        return (x - a * 0.5 * torch.tanh(a * 0.5 * x.sum(1, keepdim=True) / s**2)) / s

    hole, image = torch.arange(16) < 4, torch.full((16,), -0.5, dtype=torch.float64)
    filled = Sampler(net, Process(), "ancestral").inpaint(image, hole, noise_source(200, 16))
    assert (filled[:, ~hole] == -0.5).all() and (filled[:, hole] < -0.49).double().mean() > 0.95


@pytest.mark.parametrize(("shared", "level"), [(True, 1), (False, 0.5**0.5)])
def test_the_noise_level_halfway_through_an_interpolation(shared, level):
    seen = []
    sampler = Sampler(lambda x, t, y: seen.append((x, t)) or x, Process(), "ddim", 1)
    sampler.interpolate(torch.zeros(2, 1, 100, 100).double(), 3, 600, noise_source(1, 1, 100, 100), shared=shared)
    ((x, t),) = seen
    assert t.tolist() == [600] * 3 and x[1].std().item() == pytest.approx(level * sampler.levels(600)[1], rel=0.03)
