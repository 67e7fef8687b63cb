"""The forward process, and what the network's output says about the clean image.

Steps run t = 0 .. T-1. With alpha_bar_t the product of (1 - beta_i) up to t, the signal level is sqrt(alpha_bar_t) and
the noise level is sqrt(1 - alpha_bar_t). Equation numbers are the paper's.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from common.errors import InputError


@dataclass(frozen=True)
class Process:
    """The settings of the forward process, and what the network is asked to predict."""

    timesteps: int = 1000
    schedule: str = "linear"  # or cosine (arXiv 2102.09672)
    prediction: str = "noise"  # or v (arXiv 2202.00512)
    beta_range: tuple[float, float] | None = None  # of an imported linear schedule
    clip: bool = True  # whether an estimate of the image is clipped to [-1, 1]; an imported model may say no
    variance: str = "small"  # of a reverse step, unless a flag says otherwise; an imported model may say large

    @property
    def linear_ends(self) -> tuple[float, float]:
        """The paper's, scaled so that the last step is pure noise for any T."""
        return self.beta_range or (0.1 / self.timesteps, 20 / self.timesteps)

    def __post_init__(self) -> None:
        if self.schedule == "linear" and not 0 < self.linear_ends[0] <= self.linear_ends[1] < 1:
            raise InputError("a linear schedule needs betas between 0 and 1, so --timesteps above 20")

    def alpha_bar(self) -> Tensor:
        """(T,) in float64: in float32, 1 - alpha_bar keeps three digits at the first steps."""
        if self.schedule == "linear":
            beta = torch.linspace(*self.linear_ends, self.timesteps, dtype=torch.float64, device="cpu")
        else:
            u = torch.linspace(0, 1, self.timesteps + 1, dtype=torch.float64, device="cpu")
            f = torch.cos((u + 0.008) / 1.008 * math.pi / 2) ** 2
            beta = (1 - f[1:] / f[:-1]).clamp(max=0.999)
        return (1 - beta).cumprod(0)


class Diffusion(nn.Module):
    """A process's tables on a device, for training, where each image has a step of its own."""

    signal: Tensor
    noise: Tensor

    def __init__(self, process: Process) -> None:
        super().__init__()
        self.process = process
        alpha_bar = process.alpha_bar().view(-1, 1, 1, 1)
        self.register_buffer("signal", alpha_bar.sqrt().float(), persistent=False)
        self.register_buffer("noise", (1 - alpha_bar).sqrt().float(), persistent=False)

    def noised(self, x0: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        """x_t (eq. 4). x0 and noise: (B, C, H, W); t: (B,)."""
        return self.signal[t] * x0 + self.noise[t] * noise

    def target(self, x0: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        """What the network should answer at x_t."""
        if self.process.prediction == "noise":
            return noise
        return self.signal[t] * noise - self.noise[t] * x0  # v


def to_unit(pixels: Tensor) -> Tensor:
    """uint8 to [-1, 1]."""
    return pixels / 127.5 - 1


def to_pixels(x: Tensor) -> Tensor:
    """[-1, 1] to uint8 on the CPU."""
    return ((x.clamp(-1, 1) + 1) * 127.5).round().to("cpu", torch.uint8)
