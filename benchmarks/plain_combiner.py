"""The baseline for benchmarks/inr.py: COMBINER as its paper describes it, one image at a time.

It keeps its Fourier features, and never reads a value back in a step.
"""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from common.pixels import grid_coordinates
from models.inr.network import Architecture


class BayesianLayer(nn.Module):
    """A linear layer with a Gaussian posterior over each weight."""

    def __init__(self, inputs: int, outputs: int, reach: float) -> None:
        super().__init__()
        self.mu = nn.Parameter(torch.empty(inputs + 1, outputs).uniform_(-reach, reach))  # the last row is the bias
        self.rho = nn.Parameter(torch.full((inputs + 1, outputs), -10.0))
        self.prior_std = reach / 2

    def forward(self, x: Tensor) -> Tensor:
        """The local reparameterisation: pre-activations are sampled, not weights."""
        variance = F.softplus(self.rho) ** 2
        mean = x @ self.mu[:-1] + self.mu[-1]
        spread = (x**2 @ variance[:-1] + variance[-1]).sqrt()
        return mean + spread * torch.randn_like(mean)

    def kl(self) -> Tensor:
        """Each weight's KL divergence from the prior."""
        q = Normal(self.mu, F.softplus(self.rho), validate_args=False)
        return kl_divergence(q, Normal(0.0, self.prior_std, validate_args=False))


class PlainFit:
    """One image's posterior, and its optimiser."""

    def __init__(self, arch: Architecture, image: Tensor, pixel_share: float) -> None:
        angles = math.pi * grid_coordinates(*image.shape[1:]).view(-1, 2, 1) * torch.tensor(arch.frequencies)
        self.features = torch.cat([angles.cos(), angles.sin()], dim=1).flatten(1).to(image.device)
        self.colours = image.flatten(1).T / 255
        self.share = pixel_share
        sizes = [self.features.shape[1], *[arch.hidden] * (arch.layers - 1), 3]
        reaches = [1 / sizes[0], *[math.sqrt(6 / arch.hidden) / 30] * (arch.layers - 1)]
        layers = [BayesianLayer(*size, reach) for size, reach in zip(pairwise(sizes), reaches, strict=True)]
        self.layers = [layer.to(image.device) for layer in layers]
        self.betas = [torch.full_like(layer.mu, 5e-7) for layer in self.layers]
        self.optimizer = torch.optim.Adam(nn.ModuleList(self.layers).parameters(), 1e-4)

    def step(self) -> None:
        """One step on the error plus the weighted KL."""
        x = self.features
        colours = self.colours
        if self.share < 1:
            some = torch.randperm(len(x), device=x.device)[: int(self.share * len(x))]
            x = x[some]
            colours = colours[some]
        for layer in self.layers[:-1]:
            x = torch.sin(30 * layer(x))
        rate = sum((beta * layer.kl()).sum() for beta, layer in zip(self.betas, self.layers, strict=True))
        self.optimizer.zero_grad()
        (F.mse_loss(self.layers[-1](x), colours) + rate).backward()
        self.optimizer.step()


def a_star(q: Normal, p: Normal, bits: int, seed: int) -> Tensor:
    """One block: draw the candidates from the seed, and weigh each."""
    rng = torch.Generator(q.loc.device).manual_seed(seed)
    candidates = p.loc + p.scale * torch.randn(2**bits, len(q.loc), generator=rng, device=q.loc.device)
    times = candidates.new_empty(2**bits).exponential_().cumsum(0)
    return ((q.log_prob(candidates) - p.log_prob(candidates)).sum(1) - times.log()).argmax()
