"""--recompute: activation checkpointing. A block keeps only its input, and runs again in the backward pass."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from common.runtime.blocks import blocks_of, has_layers


def recompute_blocks(net: nn.Module) -> int:
    """Change `net` in place, and return how many blocks it has. Its parameters keep their names."""
    blocks = [block for block in blocks_of(net) if has_layers(block)]
    for block in blocks:
        if "forward" not in vars(block):
            block.forward = partial(_forward, block, block.forward)
    return len(blocks)


def _forward(block: nn.Module, forward: Callable[..., Any], /, *inputs: Any, **named_inputs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **named_inputs)
    options: dict[str, Any] = {}
    if list(block.buffers()) and not torch.compiler.is_compiling():
        options["context_fn"] = partial(_contexts, block)
    return checkpoint(partial(forward, **named_inputs), *inputs, use_reentrant=False, **options)


def _contexts(block: nn.Module) -> tuple[Any, Any]:
    """For the first run and for the second."""
    return nullcontext(), _EarlierBuffers(block)


class _EarlierBuffers:
    """The second run gets copies of the buffers that the first began with, so batch norm counts its batch once."""

    def __init__(self, block: nn.Module) -> None:
        self.earlier = {module: _copies(module._buffers) for module in block.modules() if module._buffers}

    def __enter__(self) -> None:
        self.present = {module: module._buffers for module in self.earlier}
        for module, buffers in self.earlier.items():
            module._buffers = _copies(buffers)

    def __exit__(self, *_: object) -> None:
        for module, buffers in self.present.items():
            module._buffers = buffers


def _copies(buffers: dict[str, Any]) -> dict[str, Any]:
    return {name: None if buffer is None else buffer.clone() for name, buffer in buffers.items()}
