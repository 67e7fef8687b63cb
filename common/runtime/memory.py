"""How much memory a rank has and uses, and what to say when it runs out."""

import os
import re
import resource
import socket
import sys
import weakref
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from common.config import Options, RunConfig
from common.errors import Failure
from common.runtime.devices import release_freed_memory
from common.runtime.flops import Observer
from common.world import World

GIB = 2**30
CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def peak_bytes(device: torch.device) -> int:
    """The most that torch has held on this GPU; or without one, the most that this process has had in RAM."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def used_bytes(device: torch.device) -> int:
    """Like `peak_bytes`, now."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    release_freed_memory()
    return _kibibytes("/proc/self/status", "VmRSS") or peak_bytes(device)


def budget_bytes(cfg: RunConfig, world: World) -> int:
    """What the poorest rank may use in all: what it has, and its share of what is free. All ranks must call it."""
    if cfg.max_memory:
        return round(cfg.max_memory * GIB)
    device = world.device
    if device.type == "cuda":
        place = str(torch.cuda.get_device_properties(device).uuid)
        held = torch.cuda.memory_reserved(device)
        free = torch.cuda.mem_get_info(device)[0]
    else:
        place = socket.gethostname()
        held = used_bytes(device)
        free = _free_ram()
    neighbours = world.gather(place).count(place)
    return min(world.gather(held + free // neighbours))


def _free_ram() -> int:
    free = _kibibytes("/proc/meminfo", "MemAvailable") or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([free, *_free_in_cgroups()])


def _free_in_cgroups() -> list[int]:
    """SLURM and containers limit a job below what the machine has. Files' cached pages do not count as used."""
    found = []
    with suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            limit, used = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
            for folder in (Path(group), *Path(group).parents):
                folder = CGROUPS / controllers / folder.relative_to("/")
                with suppress(OSError, ValueError, KeyError):  # no limit is the word max
                    counts = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                    found.append(int((folder / limit).read_text()) - int(counts[used]))
    return found


def _kibibytes(file: str, name: str) -> int | None:
    """An entry of one of Linux's tables, in bytes."""
    with suppress(OSError, IndexError):
        return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path(file).read_text())[0])
    return None


class Allocations:
    """`curve` has, after each operation, the bytes of all tensors that were made while `watching` and still live."""

    def __init__(self, device: torch.device) -> None:
        self.curve: list[int] = []
        self._device_type = device.type
        self._live: dict[int, int] = {}  # bytes, by the storage's id
        self._births: dict[int, int] = {}  # their places in the curve

    def watching(self) -> Observer:
        """A context."""
        return Observer(self._add)

    def _add(self, _operation: Any, args: Any, kwargs: Any, result: Any) -> None:
        given = {id(storage) for storage in self._storages((args, kwargs))}  # a view or a change makes nothing new
        for storage in self._storages(result):
            if id(storage) not in given and id(storage) not in self._live:
                self._live[id(storage)] = storage.nbytes()
                self._births[id(storage)] = len(self.curve)
                weakref.finalize(storage, self._live.pop, id(storage))
        self.curve.append(sum(list(self._live.values())))

    def curve_of(self, tensors: list[Tensor]) -> list[int]:
        """The part of `curve` that these tensors, which still live, make up."""
        steps = [0] * len(self.curve)
        for storage in {id(storage) for storage in self._storages(tensors)} & self._live.keys():
            steps[self._births[storage]] += self._live[storage]
        return list(accumulate(steps))

    def _storages(self, nest: Any) -> list[Any]:
        tensors = [leaf for leaf in tree_leaves(nest) if type(leaf) in (Tensor, torch.nn.Parameter)]
        tensors = [tensor for tensor in tensors if tensor.layout == torch.strided]
        return [tensor.untyped_storage() for tensor in tensors if tensor.device.type == self._device_type]


def is_out_of_memory(error: BaseException) -> bool:
    """On a GPU, or in RAM."""
    signs = ("DefaultCPUAllocator", "CUDA error: out of memory", "_ALLOC_FAILED", "backend out of memory")
    has_sign = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return has_sign or isinstance(error, torch.OutOfMemoryError | MemoryError)


def out_of_memory(error: BaseException, cfg: Options, ranks: int) -> Failure:
    """One message in the place of torch's page."""
    asked = re.search(r"(?i)(?:tried|unable) to allocate ([\d.]+ \w+)", str(error))
    problem = f"out of memory, on asking for {asked[1]} more" if asked else "out of memory"
    if not isinstance(cfg, RunConfig):
        remedy = "lower --batch-size" if hasattr(cfg, "batch_size") else "give a smaller input or smaller sizes"
        return Failure(f"{problem}: {remedy}, or free what other programs hold.")
    samples = cfg.micro_batch or cfg.batch_per_rank or -(-cfg.global_batch // ranks)
    remedies = [f"--micro-batch {samples // 2}"] if samples > 1 and not cfg.WHOLE_BATCH else []
    return Failure(f"{problem}. Try {ways_to_save_memory(cfg, remedies)}. Any checkpoints are intact.")


def ways_to_save_memory(cfg: RunConfig, first: list[str]) -> str:
    """In words: the `first` ones, and the flags that are still off."""
    ways = list(first)
    if not cfg.recompute:
        ways.append("--recompute")
    ways.append("more ranks" if cfg.shard else "--shard on several ranks")
    return ", ".join(ways) + ", or a smaller network"
