"""Guidance, as a network round a network, so that it serves any sampler."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Network = Callable[..., Tensor]  # (x_t, t, condition) to noise, a velocity or the clean image


def dropped(condition: Tensor, is_dropped: Tensor) -> Tensor:
    """The condition (B, ...), with "none" in the rows where `is_dropped` (B,): -1 for a class, and 0 for floats."""
    rows = is_dropped.view(-1, *[1] * (condition.ndim - 1))
    return condition.masked_fill(rows, 0 if condition.is_floating_point() else -1)


def unconditional(net: Network, takes_classes: bool) -> Network:
    """What classifier-free guidance (arXiv 2207.12598) moves away from. For no class, a network gets None."""

    def network(x: Tensor, t: Tensor, condition: Tensor | None = None, *more: Any, **named: Any) -> Tensor:
        if takes_classes or condition is None:
            return net(x, t, None, *more, **named)
        everywhere = torch.ones(len(condition), dtype=torch.bool, device=condition.device)
        return net(x, t, dropped(condition, everywhere), *more, **named)

    return network


def guided(net: Network, weak: Network, weight: float, interval: tuple[float, ...] = ()) -> Network:
    """`weight` times as far from the `weak` network's answer as `net` is. With a smaller model it is autoguidance.

    Given an `interval` (low, high), only where low < t <= high (arXiv 2404.07724). A low of 0 includes t = 0.
    """

    def network(x: Tensor, t: Tensor, *more: Any, **named: Any) -> Tensor:
        plain = net(x, t, *more, **named).to(x.dtype)
        low, high = interval or (0, math.inf)
        is_inside = (t <= high) & (t > low) if low else t <= high
        if interval and not is_inside.any():  # waiting for the device costs less than a pass of `weak`
            return plain
        pushed = weak(x, t, *more, **named).to(x.dtype).lerp(plain, weight)
        return torch.where(is_inside.view(-1, *[1] * (x.ndim - 1)), pushed, plain)

    return network
