"""FlexMU's learning-rate schedule, for any number of ranks."""

import math
from typing import Any

import torch
from torch import Tensor

from common.world import World


class Plateau:
    """Takes 0.8 of the learning rate after `patience` epochs without a better loss. `epoch` is a number of steps.

    It judges an epoch by its mean loss over all ranks, so that they decide alike.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, patience: int, epoch: int, world: World) -> None:
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=patience)
        self.epoch = epoch
        self.world = world
        self.on_device: list[Tensor] = []  # this rank's newest losses; fetching each would wait for the GPU
        self.losses: list[float] = []  # of this epoch so far

    def step(self, step: int, loss: Tensor) -> None:
        """Call after each optimiser step, on all ranks."""
        self.on_device.append(loss)
        if step % self.epoch == 0:
            self._fetch()
            self.plateau.step(sum(self.losses) / len(self.losses) if self.losses else math.inf)
            self.losses = []

    def _fetch(self) -> None:
        if not self.on_device:
            return
        by_rank = self.world.gather(torch.stack(self.on_device).tolist())
        self.on_device = []
        for one_step in zip(*by_rank, strict=True):
            mean = sum(one_step) / len(one_step)
            if math.isfinite(mean):
                self.losses.append(mean)

    def state_dict(self) -> dict[str, Any]:
        """All ranks must call it. The learning rate itself is in the optimiser's state."""
        self._fetch()
        return {"losses": self.losses, "best": self.plateau.best, "bad_epochs": self.plateau.num_bad_epochs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint."""
        self.losses = state["losses"]
        self.plateau.best = state["best"]
        self.plateau.num_bad_epochs = state["bad_epochs"]
