"""Ancestral, DDIM and DPM-Solver++ sampling: one loop over a descending list of steps."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from common.errors import InputError
from models.ddpm.diffusion import Process
from models.ddpm.guidance import Network

Noise = Callable[[], Tensor]  # each call: fresh standard normal noise, shaped like x

DEFAULT_STEPS = {"dpm++": 20, "ddim": 50}  # ancestral sampling takes every step
LOWEST_LOG_SNR = -5.06  # where the linear schedule ends; the cosine one dives to -9.9, and steps spent there are wasted


@dataclass(frozen=True)
class Sampler:
    """Turns noise into images. For another sampler, subclass it and override `trajectory`: all else uses that."""

    net: Network  # (x_t, t, labels) to noise or v, with any guidance already in it
    process: Process
    method: str = "dpm++"  # or ddim, ancestral
    steps: int | None = None  # default: 20 for dpm++, 50 for ddim, all for ancestral
    spacing: str | None = None  # logsnr (the default for dpm++) or trailing
    eta: float = 0.0  # DDIM's share of fresh noise
    variance: str = "small"  # ancestral: the posterior's, or "large", beta
    clip: bool = True

    def __post_init__(self) -> None:
        total = self.process.timesteps
        if self.steps is not None and not 1 <= self.steps <= total:
            raise InputError(f"this model has {total} diffusion steps, so it cannot sample in {self.steps}")
        if self.variance == "large" and (self.method != "ancestral" or len(self.step_list()) < total):
            raise InputError(f"--variance large leaves noisy images unless --sampler ancestral takes all {total} steps")
        if self.eta and self.method != "ddim":
            raise InputError("--eta belongs to --sampler ddim")

    @property
    def name(self) -> str:
        """What a message calls it."""
        return f"--sampler {self.method}" if type(self) is Sampler else type(self).__name__

    def __str__(self) -> str:
        """What logs and eval.json call it."""
        steps = f"{len(self.step_list())} steps"
        if self.method == "ddim":
            return f"ddim, {steps}, eta {self.eta}"
        if self.method == "ancestral":
            return f"ancestral, {steps}, {self.variance} variance"
        return f"{self.method}, {steps}"

    @cached_property
    def alpha_bar(self) -> list[float]:
        """As Python numbers: they are float64, and there is no device to wait for."""
        return self.process.alpha_bar().tolist()

    def levels(self, t: int) -> tuple[float, float]:
        """The signal and noise levels at step t."""
        return math.sqrt(self.alpha_bar[t]), math.sqrt(1 - self.alpha_bar[t])

    def log_snr(self, t: int) -> float:
        """The log of signal over noise at step t: DPM-Solver's lambda."""
        signal, noise = self.levels(t)
        return math.log(signal / noise)

    def step_list(self, start: int | None = None) -> list[int]:
        """The steps to visit, from `start` (default: the noisiest) down."""
        span = self.process.timesteps if start is None else start + 1
        count = min(self.steps or DEFAULT_STEPS.get(self.method, span), span)
        spacing = self.spacing or ("logsnr" if self.method == "dpm++" else "trailing")
        if spacing == "trailing":
            return [round(span - i * span / count) - 1 for i in range(count)]

        # Even in log-SNR, each rounded to the nearest step.
        table = torch.tensor([self.log_snr(t) for t in range(span)], dtype=torch.float64)
        wanted = torch.linspace(max(table[-1].item(), LOWEST_LOG_SNR), table[0].item(), count, dtype=torch.float64)
        nearest = (table[None] - wanted[:, None]).abs().argmin(1).tolist()
        if start is not None:
            nearest[0] = start  # an image that was noised to `start` is at that level, not near it
        return sorted(set(nearest), reverse=True)

    def estimate(self, x: Tensor, t: int, labels: Tensor | None) -> Tensor:
        """The clean image that the network sees in x_t (eq. 15)."""
        times = torch.full((len(x),), t, device=x.device)
        output = self.net(x, times, labels).to(x.dtype)
        signal, noise = self.levels(t)
        predicts_noise = self.process.prediction == "noise"  # or v
        x0 = (x - noise * output) / signal if predicts_noise else signal * x - noise * output
        return x0.clamp(-1, 1) if self.clip and self.process.clip else x0

    @torch.no_grad()
    def trajectory(
        self,
        x: Tensor,
        noise: Noise,
        labels: Tensor | None = None,
        start: int | None = None,
        constrain: Callable[[Tensor], Tensor] | None = None,
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Denoise x, which is at step `start`. After each network call, yield the new x and the estimate of the image.

        `constrain` may correct each estimate, which is all that inpainting needs.
        """
        steps = self.step_list(start)
        previous: tuple[Tensor, float] | None = None  # DPM-Solver++'s last estimate and step size
        for t, p in zip(steps, [*steps[1:], None], strict=True):  # from t to the next listed step, not to t - 1
            x0 = self.estimate(x, t, labels)
            if constrain:
                x0 = constrain(x0)

            if p is None:
                x = x0
            elif self.method == "dpm++":  # the multistep second-order solver (arXiv 2211.01095, algorithm 2)
                h = self.log_snr(p) - self.log_snr(t)
                extrapolated = x0
                if previous is not None:
                    previous_x0, previous_h = previous
                    extrapolated = x0 + h / (2 * previous_h) * (x0 - previous_x0)
                _, noise_t = self.levels(t)
                signal_p, noise_p = self.levels(p)
                x = noise_p / noise_t * x - signal_p * math.expm1(-h) * extrapolated
                previous = x0, h
            else:
                x = self._first_order_step(x, x0, t, p, noise)
            yield x, x0

    def _first_order_step(self, x: Tensor, x0: Tensor, t: int, p: int, noise: Noise) -> Tensor:
        signal_t, noise_t = self.levels(t)
        signal_p, noise_p = self.levels(p)
        beta = 1 - self.alpha_bar[t] / self.alpha_bar[p]
        posterior_variance = beta * noise_p**2 / noise_t**2  # eq. 7
        if self.method == "ancestral":
            mean = (signal_p * beta * x0 + math.sqrt(1 - beta) * noise_p**2 * x) / noise_t**2  # eq. 7
            variance = beta if self.variance == "large" else posterior_variance
        else:  # DDIM (arXiv 2010.02502, eq. 12), with the noise that agrees with the clipped estimate
            variance = self.eta**2 * posterior_variance
            mean = signal_p * x0 + math.sqrt(max(noise_p**2 - variance, 0)) * (x - signal_t * x0) / noise_t
        return mean + math.sqrt(variance) * noise() if variance else mean

    def denoise(
        self,
        x: Tensor,
        noise: Noise,
        labels: Tensor | None = None,
        start: int | None = None,
        constrain: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """The end of `trajectory`."""
        for state, _estimate in self.trajectory(x, noise, labels, start, constrain):
            x = state
        return x

    def inpaint(self, image: Tensor, hole: Tensor, noise: Noise, labels: Tensor | None = None) -> Tensor:
        """Fill `image` where `hole` is true. Each estimate gets the known pixels back (DDNM, arXiv 2212.00490)."""
        is_used = False

        def constrain(x0: Tensor) -> Tensor:
            nonlocal is_used
            is_used = True
            return torch.where(hole, x0, image)

        filled = self.denoise(noise(), noise, labels, constrain=constrain)
        if not is_used:
            raise InputError(f"{type(self).__name__} cannot inpaint: its trajectory never calls `constrain`")
        return filled

    def interpolate(
        self, pair: Tensor, points: int, t: int, noise: Noise, labels: Tensor | None = None, shared: bool = True
    ) -> Tensor:
        """Noise two images (2, C, H, W) to step t, mix them at `points` weights and denoise (the paper's section 4.4).

        At t = -1 this is the pixel blend. `noise` gives one image's worth, which every point uses, so that they differ
        only by their weight. Without `shared` each image gets its own first draw, as in the paper; but half of each of
        two draws is only 0.71 of the noise that the network expects.
        """
        weights = torch.linspace(0, 1, points, dtype=pair.dtype, device=pair.device).view(-1, 1, 1, 1)
        if t < 0:
            return pair[0].lerp(pair[1], weights)
        signal, level = self.levels(t)
        first_noise = noise() if shared else torch.cat([noise(), noise()])
        noised = signal * pair + level * first_noise
        return self.denoise(noised[0].lerp(noised[1], weights), noise, labels, start=t)
