"""A batch of posteriors q(u) = N(mean, std^2) over whitened weights, with the Adam that fits them."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from models.inr.candidates import kl_nats

MOST_MEAN = 3.5  # no candidate lies beyond 3.67


@dataclass
class Posteriors:
    """The tensors are (2, images, weights): for the mean, and for log std. No image's step depends on another image."""

    parameters: Tensor
    momentum: Tensor
    variance: Tensor
    steps: int = 0

    @classmethod
    def start(cls, images: int, log_std: Tensor) -> Self:
        """Posteriors for so many images, each at the prior's mean."""
        parameters = torch.stack([torch.zeros_like(log_std), log_std])[:, None].repeat(1, images, 1)
        return cls(parameters, torch.zeros_like(parameters), torch.zeros_like(parameters))

    @property
    def mean(self) -> Tensor:
        """(images, weights), a view."""
        return self.parameters[0]

    @property
    def log_std(self) -> Tensor:
        """(images, weights), a view."""
        return self.parameters[1]

    def __getitem__(self, part: tuple[slice, slice]) -> "Posteriors":
        """A view of some images and weights."""
        index = (slice(None), *part)
        return Posteriors(self.parameters[index], self.momentum[index], self.variance[index], self.steps)

    def kl(self) -> Tensor:
        """(images, weights): each weight's KL divergence from the prior, in nats."""
        return kl_nats(self.mean, self.log_std)

    def total_kl(self) -> Tensor:
        """`kl().sum()` from norms, in a third of the passes over memory."""
        squares = sum(torch.linalg.vector_norm(x, dim=1).square() for x in (self.mean, self.log_std.exp()))
        return ((squares - self.mean.shape[1]) / 2 - self.log_std.sum(1)).sum()

    def sample(self, noise: Tensor) -> Tensor:
        """Whitened weights (images, weights), from standard normal noise."""
        return torch.addcmul(self.mean, self.log_std.exp(), noise)

    def gradients(self, by_sample: Tensor, noise: Tensor, beta: Tensor) -> Tensor:
        """The gradients of distortion + beta KL, given the distortion's by `sample(noise)`. The KL's is exact."""
        std = self.log_std.exp()
        gradients = torch.empty_like(self.parameters)
        torch.addcmul(by_sample, beta, self.mean, out=gradients[0])
        torch.addcmul(by_sample * noise, beta, std, out=gradients[1]).mul_(std).sub_(beta)
        return gradients

    def step(self, gradients: Tensor, lr: float | Tensor, most_bits: float) -> None:
        """Adam (0.9, 0.99). No weight may come to cost more than `most_bits`, or no block could carry it."""
        self.steps += 1
        self.momentum.lerp_(gradients, 0.1)
        self.variance.lerp_(gradients.square_(), 0.01)
        update = torch.div(self.momentum, self.variance.sqrt().add_(1e-15), out=gradients)
        update[0] *= (self.log_std / 4).exp_()  # a narrow posterior moves in smaller steps
        self.parameters -= update.mul_(lr * math.sqrt(1 - 0.99**self.steps) / (1 - 0.9**self.steps))
        most = most_bits * math.log(2)
        reach = min(MOST_MEAN, math.sqrt(2 * most))
        self.mean.clamp_(-reach, reach)
        self.log_std.clamp_(min=self.mean.square().mul_(0.5).sub_(most)).clamp_(max=0)
