"""The variational bound on an image's code length (the paper's eq. 5), in bits per dimension.

It has a term for the last step, a KL divergence for each step t >= 1, and a decoder for step 0. The conventions are
those of openai/improved-diffusion, but the decoder uses the Gaussian's exact CDF.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from common.seeding import rand, randn
from models.ddpm.diffusion import Process, to_unit
from models.ddpm.sampler import Network

HALF_BIN = 1 / 255  # of a grey level, in [-1, 1]
LEAST_MASS = 1e-12


def strata(timesteps: int, count: int) -> list[range]:
    """Split the steps into `count` runs, or into single steps. Step 0 is alone.

    The first steps hold most of the bits and differ most, so the runs grow geometrically.
    """
    count = min(count, timesteps)
    edges = [0, 1]
    for runs_left in range(count - 1, 0, -1):
        growth = (timesteps / edges[-1]) ** (1 / runs_left)
        edges.append(max(round(edges[-1] * growth), edges[-1] + 1))
    return [range(start, stop) for start, stop in pairwise(edges)]


class Bound:
    """The bound of one network. `variance` is that of its reverse steps: small (beta tilde) or large (beta)."""

    def __init__(self, net: Network, process: Process, variance: str, device: torch.device) -> None:
        self.net = net
        self.process = process
        self.device = device

        # Tables (T, 1, 1, 1) in float64.
        self.alpha_bar = process.alpha_bar().view(-1, 1, 1, 1)
        alpha_bar_before = torch.cat([torch.ones_like(self.alpha_bar[:1]), self.alpha_bar[:-1]])
        beta = 1 - self.alpha_bar / alpha_bar_before
        self.posterior_variance = beta * (1 - alpha_bar_before) / (1 - self.alpha_bar)  # eq. 7; it is 0 at step 0
        self.share_of_x0 = beta * alpha_bar_before.sqrt() / (1 - self.alpha_bar)  # in the posterior's mean, eq. 7
        self.model_variance = beta if variance == "large" else self.posterior_variance

    @torch.no_grad()
    def terms(
        self, pixels: Tensor, labels: Tensor | None, runs: list[range], rngs: Sequence[torch.Generator]
    ) -> Tensor:
        """The bits per dimension of uint8 (B, C, H, W): (B, len(runs) + 1), for each run of steps and then the prior.

        Each image draws one step from each run, which stands for the whole run. So the sum of a row is an unbiased
        estimate of the image's bound, at one network call a run.
        """
        x0 = to_unit(pixels.double())
        nats = []
        for run in runs:
            t = run.start + (rand(rngs, 1)[:, 0].double() * len(run)).long()  # (B,)
            estimate = self._estimate(x0, t, randn(rngs, *x0.shape[1:]), labels)
            term = self._decoder(pixels, estimate) if run.start == 0 else self._step(x0, estimate, t)
            nats.append(len(run) * term.mean(dim=(1, 2, 3)))
        nats.append(self._prior(x0).mean(dim=(1, 2, 3)))
        return torch.stack(nats, dim=1) / math.log(2)

    def _estimate(self, x0: Tensor, t: Tensor, noise: Tensor, labels: Tensor | None) -> Tensor:
        """The clean image that the network sees in x_t (eq. 15). Only the network runs on the device."""
        signal = self.alpha_bar[t].sqrt()
        level = (1 - self.alpha_bar[t]).sqrt()
        x_t = signal * x0 + level * noise  # eq. 4
        if labels is not None:
            labels = labels.to(self.device)
        output = self.net(x_t.float().to(self.device), t.to(self.device), labels).cpu().double()

        predicts_noise = self.process.prediction == "noise"  # or v
        estimate = (x_t - level * output) / signal if predicts_noise else signal * x_t - level * output
        return estimate.clamp(-1, 1) if self.process.clip else estimate

    def _prior(self, x0: Tensor) -> Tensor:
        """L_T: the KL divergence from q(x_T | x0) to the standard normal."""
        last = self.alpha_bar[-1]
        return (last * x0**2 - last - torch.log1p(-last)) / 2

    def _step(self, x0: Tensor, estimate: Tensor, t: Tensor) -> Tensor:
        """L_{t-1}: the KL divergence from the true posterior to the model's step. Both are Gaussian."""
        ratio = self.posterior_variance[t] / self.model_variance[t]
        gap_of_means = self.share_of_x0[t] * (x0 - estimate)
        return (ratio - 1 - ratio.log() + gap_of_means**2 / self.model_variance[t]) / 2

    def _decoder(self, pixels: Tensor, estimate: Tensor) -> Tensor:
        """L_0 (eq. 13): minus the log of the mass in each grey level's bin. Black's and white's are open-ended."""
        deviation = self.posterior_variance[1].sqrt()  # step 0's own is 0
        error = to_unit(pixels.double()) - estimate
        below_top = torch.special.ndtr((error + HALF_BIN) / deviation).masked_fill(pixels == 255, 1)
        below_bottom = torch.special.ndtr((error - HALF_BIN) / deviation).masked_fill(pixels == 0, 0)
        return -(below_top - below_bottom).clamp(min=LEAST_MASS).log()
