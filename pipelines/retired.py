"""Released functions and classes that no script uses any more. pipelines/moved.py gives them their old names."""

from typing import Any

import torch
from torch import Tensor

from common.world import World
from pipelines.holo.plateau import Plateau


class HoloSchedule(Plateau):
    """Both of train_holo.py's learning-rate schedules in one object."""

    def __init__(self, optimizer: torch.optim.Optimizer, cfg: Any, epoch: int, world: World) -> None:
        super().__init__(optimizer, cfg.patience, epoch, world)
        self.group = optimizer.param_groups[0]
        self.cfg = cfg

    def start(self, step: int) -> float:
        """Set this step's learning rate, and return it."""
        if self.cfg.lr_decay == "linear":
            progress = (step - 0.5) / self.cfg.steps
            self.group["lr"] = self.cfg.lr * min(progress / 0.03, 1, (1 - progress) / 0.6)
        return self.group["lr"]

    def finish(self, step: int, loss: Tensor) -> None:
        """Note this step's loss."""
        if self.cfg.lr_decay == "plateau":
            self.step(step, loss)


def gvs_learning_rate(peak: float, step: int, before: int, last: int) -> float:
    """Constant for half of the steps after `before`, then falling to 0 just after the `last`."""
    return peak * min(1, 2 - 2 * (step - before - 0.5) / (last - before))
