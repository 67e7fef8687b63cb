"""A script's sampling function, in the form that the diffusion pipeline takes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from models.ddpm.guidance import Network
from models.ddpm.sampler import Noise

# (net, noise, condition, steps, training config). After each step it yields the new z, and the image that it foresees.
Solver = Callable[[Network, Noise, Tensor | None, int, Any], Iterator[tuple[Tensor, Tensor]]]


@dataclass(frozen=True)
class FlowSampler:
    """Any guidance is already in `net`."""

    net: Network
    solver: Solver
    cfg: Any
    steps: int

    @property
    def name(self) -> str:
        """What a message calls it."""
        return self.solver.__name__

    @torch.no_grad()
    def trajectory(self, x: Tensor, noise: Noise, condition: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """As `Sampler`'s. `x` is the first noise that the solver gets."""
        waiting = [x]
        yield from self.solver(self.net, lambda: waiting.pop() if waiting else noise(), condition, self.steps, self.cfg)
