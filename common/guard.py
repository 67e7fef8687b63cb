"""An optimiser step that a non-finite gradient cannot poison."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from common.config import RunConfig
from common.errors import Failure
from common.runtime.sharding import whole
from common.world import World

PATIENCE = 20  # skipped steps in a row that end the run; fp16 needs a few to find its scale


def make_scaler(world: World) -> torch.amp.GradScaler:
    """A loss scale for fp16. In any other precision it does nothing."""
    # From torch's first scale of 2^16, a loss above 1 overflows for several steps, which looks like divergence.
    return torch.amp.GradScaler(world.device.type, 2.0**10, enabled=world.precision == "fp16")


class StepGuard:
    """Used like GradScaler, in any precision: scales an fp16 loss, clips, and skips a step with a non-finite gradient.

    The gradient is already averaged, so all ranks skip together. With a fused optimiser the host never waits for it.
    A `scaler` may be shared with other guards; whoever passes one calls its `update`.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, cfg: RunConfig, world: World, scaler: torch.amp.GradScaler | None = None
    ) -> None:
        self.optimizer = optimizer
        self.cfg = cfg
        self.world = world
        self.scaler = scaler or make_scaler(world)
        self._owns_scaler = scaler is None
        self.skipped_in_a_row = torch.zeros((), device=world.device)

    @property
    def parameters(self) -> list[Tensor]:
        """The optimiser's, which --shard replaces."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def scale(self, loss: Tensor) -> Tensor:
        """The loss to call `backward` on: scaled up in fp16, else unchanged."""
        return self.scaler.scale(loss)

    def step(self, step: int, max_norm: float = 0.0) -> Tensor:
        """Step, clear the gradients and return their norm before clipping. A `max_norm` of 0 does not clip."""
        self.scaler.unscale_(self.optimizer)
        norm = whole(torch.nn.utils.clip_grad_norm_(self.parameters, max_norm or math.inf))
        bad = (~norm.isfinite()).float()
        if self.scaler.is_enabled():
            self.scaler.step(self.optimizer)
            if self._owns_scaler:
                self.scaler.update()
        elif self.optimizer.defaults.get("fused"):
            self.optimizer.found_inf = bad  # type: ignore[attr-defined]  # how GradScaler tells the kernel to skip
            self.optimizer.step()
        elif not bad:
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.world.broadcast_buffers(self.parameters)
        self.skipped_in_a_row = (self.skipped_in_a_row + 1) * bad  # an `if` would wait for the device
        if self.cfg.due(step, self.cfg.log_every):  # the logger is about to wait for the device anyway
            self._check(step)
        return norm

    def take_over_from(self, guards: Iterable["StepGuard"]) -> None:
        """Count the steps that these guards have just skipped as this one's."""
        for other in guards:
            if other is not self:
                self.skipped_in_a_row = torch.maximum(self.skipped_in_a_row, other.skipped_in_a_row)
                other.skipped_in_a_row.zero_()

    def _check(self, step: int) -> None:
        skipped = int(self.skipped_in_a_row)
        if skipped >= (2 if step == self.cfg.steps else PATIENCE):
            other_remedy = ", or with --precision bf16 or fp32" if self.scaler.is_enabled() else ""
            raise Failure(
                f"training diverged: the loss or its gradient has been non-finite from step {step - skipped + 1} to"
                f" {step}. Earlier checkpoints are intact. Start a new --run-dir with a lower learning rate"
                f"{other_remedy}."
            )

    def state_dict(self) -> dict[str, Any]:
        """The loss scale, and how many steps in a row were skipped."""
        return {"scaler": self.scaler.state_dict(), "skipped_in_a_row": int(self.skipped_in_a_row)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint."""
        if state["scaler"]:  # empty if it was saved in another precision
            self.scaler.load_state_dict(state["scaler"])
        self.skipped_in_a_row.fill_(state["skipped_in_a_row"])
