"""Watching a script's sampler at work on a stand-in for the network, to see which flags and conditions it uses."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from common.errors import InputError

Kind = tuple[bool, int]  # of a network's input: whether it is of floats, and its number of axes
LABELS: Kind = (False, 1)


@dataclass(frozen=True)
class Trial:
    """What a sampler did for one sample."""

    steps: int
    settings_read: set[str]
    channels: set[int]  # of the x that it gave to the network
    conditions: set[Kind]  # all else that it gave, besides t


def trial_of(sampler: Any, shape: tuple[int, ...], condition: Tensor | None) -> Trial | None:
    """None for a sampler that needs more of its network than an answer."""
    settings_read: set[str] = set()
    channels: set[int] = set()
    conditions: set[Kind] = set()

    def stand_in(x: Tensor, _t: Tensor, *more: Any, **named: Any) -> Tensor:
        channels.add(x.shape[1])
        conditions.update(_kinds([*more, *named.values()]))
        return torch.zeros(len(x), *shape, device="cpu")

    def noise() -> Tensor:
        return torch.zeros(1, *shape, device="cpu")

    class Watched(type(sampler)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            settings_read.add(name)
            return super().__getattribute__(name)

    watched = copy.copy(sampler)
    object.__setattr__(watched, "net", stand_in)  # a sampler is frozen
    object.__setattr__(watched, "__class__", Watched)
    try:
        with torch.random.fork_rng(devices=[]):
            steps = sum(1 for _ in watched.trajectory(noise(), noise, None if condition is None else condition.cpu()))
    except (AttributeError, RuntimeError, ValueError, TypeError):  # if it is a bug, the real network will show it
        return None
    return Trial(steps, settings_read, channels, conditions)


def _kinds(inputs: Iterable[Any]) -> list[Kind]:
    kinds = []
    for item in inputs:
        if isinstance(item, Tensor):
            kinds.append((item.is_floating_point(), item.ndim))
        elif isinstance(item, dict | list | tuple):
            kinds += _kinds(item.values() if isinstance(item, dict) else item)
    return kinds


def refuse_other_inputs(net: nn.Module, trial: Trial) -> None:
    """Stop at the first step in which `net` gets something that it would not get in sampling."""
    channels = tuple(trial.channels)
    given = (*trial.conditions, LABELS)  # a network with no classes ignores labels

    def check(_net: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
        if inputs and channels and inputs[0].shape[1] not in channels:
            raise InputError(
                f"the network trains on {inputs[0].shape[1]} channels, and would be sampled with {channels[0]}. Pass a"
                " second image as its condition, or latents as the data: see docs/flow.md."
            )
        for kind in _kinds([*inputs[2:], *(named.values() if len(inputs) >= 2 else ())]):
            if kind not in given:
                raise InputError(
                    f"the network trains with a condition of {kind[1]} axes, and would be sampled without it. Give"
                    " PARTS a `condition` that makes it, and let the sampler pass that on: see docs/flow.md."
                )

    net.register_forward_pre_hook(check, with_kwargs=True)
