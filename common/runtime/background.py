"""Writing a checkpoint in a thread while training goes on. At most one such write is under way."""

import copy
import threading
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

T = TypeVar("T")

_thread: threading.Thread | None = None
_errors: list[Exception] = []


def snapshot(contents: T) -> T:
    """A deep copy with its tensors on the CPU, which later steps cannot change."""
    tensors = [leaf for leaf in tree_leaves(contents) if isinstance(leaf, Tensor)]
    copies = {id(tensor): tensor.detach().to("cpu", non_blocking=tensor.is_cuda, copy=True) for tensor in tensors}
    if any(tensor.is_cuda for tensor in tensors):
        torch.cuda.synchronize()  # once, for all of the copies
    return copy.deepcopy(contents, copies)  # deepcopy takes from `copies` what is already there


def start(write: Callable[[], None]) -> None:
    """Call `write` in a thread, once the write before it has ended."""
    global _thread

    def attempt() -> None:
        try:
            write()
        except Exception as error:
            _errors.append(error)

    wait()
    _thread = threading.Thread(target=attempt, name="checkpoint writer")  # not a daemon: Python waits for it
    _thread.start()


def check() -> None:
    """Raise the error of a write that has failed. Never waits."""
    if _errors:
        raise _errors.pop()


def wait() -> None:
    """Return when no write is under way, or raise the error of the last."""
    if _thread is not None:
        _thread.join()
    check()
