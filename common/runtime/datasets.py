"""Reading an ordinary map-style `Dataset` so that what is random in it can be repeated."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import default_collate

from common.seeding import key, seed_host

Collate = Callable[[list[Any]], Any]


def load_batch(dataset: Any, indices: Sequence[int], seeds: Sequence[int], collate_fn: Collate | None) -> Any:
    """Collate these items. Each is read after torch, numpy and `random` were seeded with its own seed.

    So an item's random crop is the same whichever rank or worker reads it, and whatever was read before.
    """
    items = []
    for index, seed in zip(indices, seeds, strict=True):
        seed_host(seed)
        items.append(dataset[index])
    return (collate_fn or default_collate)(items)


def load_evaluation_batch(dataset: Any, collate_fn: Collate | None, indices: range) -> Any:
    """Like `load_batch`, but an item has the same seed every time, so that scores can be compared."""
    seeds = [key("evaluation item", index) for index in indices]
    return load_batch(dataset, indices, seeds, collate_fn)
