"""Running a script's own `train` inside this process, where it can be watched."""

import math
import runpy
import sys
from contextlib import ExitStack, suppress
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.utils.flop_counter import FlopCounterMode

from common.guard import StepGuard
from common.logger import Logger
from common.runtime import signals
from common.world import World


def run_here(path, world, *words):
    with (
        patch("common.launch.launch", lambda command, cfg: command(cfg, world)),
        patch.object(signals, "_deferred", False),
        patch.object(sys, "argv", [path.name, *map(str, words)]),
        patch.object(sys, "path", [str(path.parent), *sys.path]),
    ):
        runpy.run_path(str(path), run_name="__main__")


class Step(NamedTuple):
    loss: torch.Tensor
    gradients: list  # of all that the step would have changed
    operations: int  # in convolutions, matrix products and FFTs, forward and backward; a multiply-add is two
    batch: int


class FirstStepDone(Exception):
    pass


def fft_operations(shape, axes, *_, **__):
    """The customary 5 N log2 N."""
    return round(5 * math.prod(shape) * sum(math.log2(shape[axis]) for axis in axes))


def meta_step(path, *words):
    """The first step on the meta device, whose tensors raise on meeting a CPU tensor, or if their values are needed."""
    gradients, steps, recording = [], [], Logger.recording
    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten._fft_c2c: fft_operations})

    def counting(self, done):
        stack.enter_context(counter)
        return recording(self, done)

    def step(self, *_, **__):  # the fused kernels have no meta version
        gradients.extend(parameter.grad for parameter in self.parameters)
        return torch.zeros((), device="meta")

    def add(self, step, loss, **_):
        steps.append(Step(getattr(loss, "amount", loss), gradients, counter.get_total_flops(), self.cfg.global_batch))
        raise FirstStepDone

    with ExitStack() as stack, suppress(FirstStepDone):
        stack.enter_context(patch.object(StepGuard, "step", step))
        stack.enter_context(patch.multiple(Logger, add=add, recording=counting))
        run_here(path, World(device=torch.device("meta")), *words)
    return steps[0]
