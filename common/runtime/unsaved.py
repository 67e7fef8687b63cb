"""Noticing state that a checkpoint would miss: a network left out of `Run`, or one that differs between the ranks."""

import gc
import hashlib
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves

from common.runtime.blocks import held_by
from common.runtime.sharding import is_sharded, local
from common.world import World

HASHED_ELEMENTS = 2**16  # a larger tensor is only summed, on its device


def checksum(tensor: Tensor) -> Tensor:
    """The sum of its bits as integers. Those add up alike in any order, so ranks with other thread counts agree."""
    values = tensor.detach()
    if values.element_size() == 4:
        return values.view(torch.int32).sum(dtype=torch.int32)  # it may wrap round
    return values.flatten().contiguous().view(torch.uint8).sum(dtype=torch.int32)


class Bystanders:
    """The networks and schedulers in this process that a run's `objects` do not hold. Training must not change them."""

    def __init__(self, objects: Iterable[Any]) -> None:
        held = list(held_by(objects))
        held_ids = {id(item) for item in held}
        self._saved_tensors = {id(one) for item in held if isinstance(item, nn.Module) for one in _tensors_of(item)}
        kinds = (nn.Module, LRScheduler)
        others = [item for item in gc.get_objects() if issubclass(type(item), kinds) and id(item) not in held_ids]
        self._others = [weakref.ref(item) for item in others]
        self.look()

    def look(self) -> None:
        """Take their present values as the ones to keep."""
        self._seen = self._signatures()

    def changed(self) -> str | None:
        """The type of one that has changed since `look`. Of nested networks it is the outermost."""
        now = self._signatures()
        changed = [self._others[index]() for index in now if now[index] != self._seen.get(index, now[index])]
        if not changed:
            return None
        others = [reference() for reference in self._others]
        nets = [item for item in others if isinstance(item, nn.Module) and item._modules]
        owners = [net for net in nets if changed[0] in list(net.modules()) and not hasattr(net, "no_sync")]
        outermost = max(owners, key=lambda net: len(list(net.modules())), default=changed[0])
        return type(outermost).__name__

    def _signatures(self) -> dict[int, Any]:
        signatures: dict[int, Any] = {}
        for index, reference in enumerate(self._others):
            item = reference()
            if isinstance(item, nn.Module):
                unsaved = [local(tensor) for tensor in _tensors_of(item) if id(tensor) not in self._saved_tensors]
                signatures[index] = [int(checksum(tensor)) for tensor in unsaved if _has_values(tensor)]
            elif item is not None:
                signatures[index] = getattr(item, "last_epoch", None)
        return signatures


def _tensors_of(module: nn.Module) -> list[Tensor]:
    """Its own, of those that a state dict holds. A batch norm's running statistics play no part in training."""
    tensors = dict(vars(module).get("_parameters", {}).items())
    if not isinstance(module, _BatchNorm):
        passing = vars(module).get("_non_persistent_buffers_set", ())
        tensors |= {name: one for name, one in vars(module).get("_buffers", {}).items() if name not in passing}
    return [tensor for tensor in tensors.values() if tensor is not None]


def _has_values(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not tensor.is_meta and not tensor.is_quantized


def names_that_differ(objects: Mapping[str, Any], states: Mapping[str, Any], world: World) -> list[str]:
    """The objects whose `states` are not the same on all ranks. Of a network, only the buffers count."""
    replicated = {id(buffer) for buffer in world.replicated_buffers()}  # rank 0's stand for all
    digests = {}
    for name, item in objects.items():
        if isinstance(item, nn.Module):
            buffers = [one for module in item.modules() for one in _tensors_of(module) if type(one) is Tensor]
            digests[name] = _digest([buffer for buffer in buffers if id(buffer) not in replicated])
        elif not isinstance(item, Optimizer):
            digests[name] = _digest(states[name])
    by_rank = world.gather(digests)
    return [name for name in digests if any(theirs[name] != digests[name] for theirs in by_rank)]


def _digest(state: Any) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for leaf in tree_leaves(state):
        if isinstance(leaf, Tensor):
            if is_sharded(leaf) or not _has_values(leaf):
                continue
            leaf = leaf.tolist() if leaf.numel() <= HASHED_ELEMENTS else int(checksum(leaf))
        digest.update(repr(sorted(map(repr, leaf)) if isinstance(leaf, set) else leaf).encode())
    return digest.hexdigest()
