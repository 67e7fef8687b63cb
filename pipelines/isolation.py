"""Keeping a notebook's global settings of torch out of the Python APIs, and theirs out of the notebook."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

from common.runtime.devices import full_fp32

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def isolated(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The function runs as in a new process, whatever its caller has set, and leaves the random state alone."""

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))  # which turns gradients on: the encoders need them
            stack.enter_context(torch.random.fork_rng(devices=[]))
            stack.enter_context(full_fp32(torch.device("cpu")))
            for device_type in filter(torch.is_autocast_enabled, ("cuda", "mps")):
                stack.enter_context(torch.autocast(device_type, enabled=False))
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            return function(*args, **kwargs)

    return call
