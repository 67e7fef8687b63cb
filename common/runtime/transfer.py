"""Moving a checkpoint's state between rank 0 and the others a tensor at a time, so that only rank 0 holds all of it."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import KeyPath, MappingKey, tree_flatten_with_path

from common.runtime.sharding import is_sharded, sharded_like, whole
from common.world import World

T = TypeVar("T")

LARGE = 2**14  # elements, from which a tensor travels by itself


def _replaced(nest: T, replace: Callable[[KeyPath, Tensor], Any]) -> T:
    """A deep copy with other tensors. Unlike tree_map, it keeps the versions that a module's state dict carries."""
    replacements: dict[int, Any] = {}
    for path, leaf in tree_flatten_with_path(nest)[0]:
        if isinstance(leaf, Tensor) and id(leaf) not in replacements:
            replacements[id(leaf)] = replace(path, leaf)
    return copy.deepcopy(nest, replacements)  # deepcopy takes from there what it holds


def _is_large(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.numel() >= LARGE


def outline_from_main(read: Callable[[], T], world: World) -> T:
    """What `read` gives on rank 0. In the other ranks' copies, large tensors are empty until they are `delivered`."""
    if world.size == 1:
        return read()
    contents: Any = read() if world.is_main else None

    def emptied(_path: KeyPath, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, device="meta") if _is_large(tensor) else tensor

    outline = world.from_main(lambda: _replaced(contents, emptied))
    return contents if world.is_main else outline


def delivered(state: T, item: Any, world: World, has_shards: bool) -> T:
    """A part of an outline with its values, in the form that `item` loads. All ranks must call it."""
    if world.size == 1:
        return state
    model_of = _sharded_models(item, has_shards)
    goes_to_device = isinstance(item, nn.Module | Optimizer)

    def deliver(path: KeyPath, tensor: Tensor) -> Tensor:
        is_large = _is_large(tensor)
        if is_large:
            tensor = _broadcast(tensor, world)
        model = model_of(path)
        if model is not None and model.shape == tensor.shape:
            return sharded_like(model, tensor)
        return tensor.to(world.device) if is_large and goes_to_device else tensor

    return _replaced(state, deliver)


def _broadcast(tensor: Tensor, world: World) -> Tensor:
    values = tensor.contiguous() if world.is_main else torch.empty(tensor.shape, dtype=tensor.dtype)
    dist.broadcast(values.view(-1).view(torch.uint8), 0)
    if world.is_main:
        return tensor
    return values if tensor.is_contiguous() else torch.empty_like(tensor, device="cpu").copy_(values)


def _sharded_models(item: Any, has_shards: bool) -> Callable[[KeyPath], Any]:
    """For a place in `item`'s state, the sharded tensor that a value there must be split like, if any."""
    models: dict[KeyPath, Any] = {}
    if isinstance(item, Optimizer):  # its state is still empty, and will be like the parameters
        parameters = [parameter for group in item.param_groups for parameter in group["params"]]
        for index, parameter in enumerate(parameters):
            if is_sharded(parameter):
                models[MappingKey("state"), MappingKey(index)] = parameter
        return lambda path: models.get(path[:2])
    if has_shards:
        models = {path: leaf for path, leaf in tree_flatten_with_path(item.state_dict())[0] if is_sharded(leaf)}
    return models.get


def host_copy(contents: T, world: World) -> T:
    """On rank 0, a deep copy with whole tensors on the CPU, which later steps cannot change. All ranks must call it."""
    is_on_gpu = False

    def copied(_path: KeyPath, tensor: Tensor) -> Tensor:
        nonlocal is_on_gpu
        tensor = whole(tensor.detach())
        if not world.is_main:
            return torch.empty(0)
        is_on_gpu |= tensor.is_cuda
        return tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)

    result = _replaced(contents, copied)
    if is_on_gpu:
        torch.cuda.synchronize()  # once, for all of the copies
    return result
