"""torch.compile, as --compile and --compile-mode ask for it."""

from typing import Any

import torch
from torch import nn

from common.config import RunConfig


def compiled(model: nn.Module, cfg: RunConfig) -> Any:
    """`model`, compiled if the flags say so. Give it the DDP wrapper, and call the result only in training."""
    if not cfg.compile:
        return model
    if cfg.compile_mode == "default":
        return torch.compile(model)
    return torch.compile(model, mode=cfg.compile_mode)


def begin_step(cfg: RunConfig) -> None:
    """A CUDA graph overwrites its outputs in each new step, so it must be told where a step begins.

    Left to guess, it takes a second micro-batch for a new step, and overwrites the first one's gradients.
    """
    if cfg.compile_mode != "default":
        torch.compiler.cudagraph_mark_step_begin()
