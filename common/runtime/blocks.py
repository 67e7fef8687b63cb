"""Finding things in a script's objects: the networks that they hold, and the repeated blocks of a network."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

DEPTH = 4  # of attributes and containers that are searched
MOST_ITEMS = 100  # a longer list is data
LEAST_SHARE = 0.01  # of a network's parameters, for a lone layer to count as a block


def held_by(objects: Iterable[Any], depth: int = DEPTH) -> Iterator[Any]:
    """The objects, all submodules of those that are networks, and whatever the others have as attributes."""
    for item in objects:
        if isinstance(item, nn.Module):
            yield from item.modules()
            continue
        yield item
        if depth == 0 or isinstance(item, Tensor):
            continue
        inside = item if isinstance(item, dict | list | tuple) else getattr(item, "__dict__", {})
        if len(inside) <= MOST_ITEMS:
            yield from held_by(inside.values() if isinstance(inside, dict) else inside, depth - 1)


def blocks_of(net: nn.Module) -> list[nn.Module]:
    """The outermost members of its ModuleLists and Sequentials that share no parameter with the rest of it."""
    uses: dict[int, int] = {}
    for _, parameter in net.named_parameters(remove_duplicate=False):
        uses[id(parameter)] = uses.get(id(parameter), 0) + 1
    least = LEAST_SHARE * _size(net)

    def is_block(module: nn.Module) -> bool:
        if type(module).forward is nn.Module.forward:  # a container, which is never called
            return False
        own_uses = len(list(module.named_parameters(remove_duplicate=False)))
        is_separate = own_uses == sum(uses[id(parameter)] for parameter in module.parameters())
        return is_separate and own_uses > 0 and (has_layers(module) or _size(module) >= least)

    def search(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if isinstance(module, nn.ModuleList | nn.Sequential) and is_block(child):
                yield child
            else:
                yield from search(child)

    return list(search(net))


def has_layers(module: nn.Module) -> bool:
    """Whether it has submodules."""
    return next(module.children(), None) is not None


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
