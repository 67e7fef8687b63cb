"""--shard: torch's FSDP2, which gives each rank a part of every parameter, its gradient and its optimiser state.

A forward through a sharded network is a collective, so a validation in which the ranks do unequal work would hang.
For that the weights are gathered, and the networks are plain modules until they next train.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from common.errors import InputError
from common.runtime.blocks import blocks_of, held_by
from common.runtime.devices import release_freed_memory
from common.world import World

HOOKS = ("_forward_pre_hooks", "_forward_hooks")  # where a module keeps them


def is_sharded(tensor: Any) -> bool:
    """Whether it is a DTensor. Their module is slow to import, and there are none until it has been."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's part of a sharded tensor, or any other as it is."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """All of a sharded tensor, for which all ranks must call it, or any other as it is."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def sharded_like(model: Any, tensor: Tensor) -> Tensor:
    """This rank's part of a whole `tensor`, in the form of the sharded `model`. No rank talks to another."""
    from torch.distributed.tensor import DTensor

    part = _own_rows(tensor).to(model.device, memory_format=torch.contiguous_format, copy=True)
    return DTensor.from_local(part, model.device_mesh, model.placements, shape=model.shape, stride=model.stride())


def _own_rows(tensor: Tensor) -> Tensor:
    """FSDP splits the first axis as torch.chunk does, so the last ranks may get less, or nothing."""
    rows = -(-len(tensor) // dist.get_world_size())
    return tensor[rows * dist.get_rank() :][:rows]


class Shards:
    """The sharded networks among a run's `objects`. `may_forward()` says whether all ranks are now in step."""

    def __init__(self, world: World, objects: Iterable[Any], may_forward: Callable[[], bool]) -> None:
        self.world = world
        self.objects = list(objects)
        self.nets: list[nn.Module] = []
        self._may_forward = may_forward
        self._is_in_wrapper = False
        self._shards_of: dict[nn.Module, list[nn.Parameter]] = {}  # a net shows whole ones during its passes
        self._units: list[Any] = []  # the modules that FSDP gathers one at a time
        self._own_hooks: dict[tuple[nn.Module, str], set[int]] = {}  # the ids of FSDP's, and of our check
        self._hidden_hooks: list[tuple[nn.Module, str, Any]] = []  # while the weights are whole: the full tables
        self._hidden_shards: list[tuple[nn.Module, str, nn.Parameter]] = []

    def add(self, net: nn.Module) -> None:
        """Shard `net` in place, with its optimisers and any copies of it, which are its averages."""
        self.split()
        if net in self.nets:
            return
        copies = [item for item in held_by(self.objects) if item is not net and _is_copy(item, net)]
        for one in dict.fromkeys([net, *copies]):
            self._shard(one)

    @cached_property
    def _mesh(self) -> Any:
        from torch.distributed.device_mesh import DeviceMesh

        mesh = DeviceMesh.from_group(dist.group.WORLD, self.world.device.type)  # type: ignore[arg-type]
        # torch's caches keep the mesh for ever, and it the group, whose threads could abort the process at its end.
        self.world.loop.at_the_end.append(getattr(mesh, "_pg_registry", {}).clear)
        return mesh

    def _shard(self, net: nn.Module) -> None:
        from torch.distributed.fsdp import fully_shard

        before = dict(net.named_parameters())
        for name, parameter in before.items():
            if parameter.ndim == 0:
                raise InputError(
                    f"--shard cannot split the parameter {name}, which has no axis: give it the shape (1,)"
                )
            if is_sharded(parameter):
                raise InputError(f"--shard: the parameter {name} is in two networks. Wrap one module that holds both.")
            parameter.data = parameter.data.contiguous()  # FSDP takes no channels_last
        for tensor in net.state_dict().values():  # as DDP does, in case the ranks built other weights
            copy = tensor.contiguous()
            dist.broadcast(copy, 0)
            tensor.copy_(copy)

        for unit in [*blocks_of(net), net]:
            users_hooks = {table: set(getattr(unit, table)) for table in HOOKS}
            unit.register_forward_hook(_without_views)
            fully_shard(unit, mesh=self._mesh)
            if unit is net:
                net.register_forward_pre_hook(torch.compiler.disable(self._check_forward), prepend=True)
            for table in HOOKS:
                self._own_hooks[unit, table] = set(getattr(unit, table)) - users_hooks[table]
            self._units.append(unit)
        self.nets.append(net)

        after = dict(net.named_parameters())
        self._shards_of[net] = list(after.values())
        successors = {before[name]: after[name] for name in before}
        for optimizer in self.objects:
            if isinstance(optimizer, Optimizer):
                _hand_over(optimizer, successors)
        for parameter in before.values():  # whoever still holds one gets an error, not a stale value
            parameter.data = parameter.new_empty(0)
        self.world.replicate_buffers(net)

    def _check_forward(self, *_: Any) -> None:
        if not (self._is_in_wrapper or self._may_forward()):
            raise ValueError(
                "with --shard, the bare network can be used only after run.step in a step that validates"
                " (cfg.due(step, cfg.eval_every)). Anywhere else, first call run.gather_weights() on all ranks."
            )

    @property
    def are_whole(self) -> bool:
        """Between `gather` and `split`."""
        return bool(self._hidden_shards)

    @torch.no_grad()
    def gather(self) -> None:
        """Make the networks plain modules with whole weights. All ranks must call it."""
        if self.are_whole:
            return
        self.split()
        if self.nets and self.world.device.type == "cpu":
            release_freed_memory()  # this is a rank's peak
        gathered: dict[nn.Parameter, nn.Parameter] = {}  # tied weights stay tied
        for module in (module for net in self.nets for module in net.modules()):
            for name, shard in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if shard not in gathered:
                    gathered[shard] = nn.Parameter(whole(shard), shard.requires_grad)
                self._hidden_shards.append((module, name, shard))
                module._parameters[name] = gathered[shard]
        for (unit, table), ids in self._own_hooks.items():
            hooks = getattr(unit, table)
            self._hidden_hooks.append((unit, table, hooks))
            setattr(unit, table, type(hooks)({key: hook for key, hook in hooks.items() if key not in ids}))

    @torch.no_grad()
    def split(self) -> None:
        """Leave each rank only its parts. They keep what was changed while whole, as an average is."""
        for module, name, shard in self._hidden_shards:
            local(shard).copy_(_own_rows(module.get_parameter(name)))
            module._parameters[name] = shard
        for unit, table, hooks in self._hidden_hooks:
            setattr(unit, table, hooks)
        self._hidden_shards = []
        self._hidden_hooks = []
        for unit in self._units:  # a forward with no backward leaves weights behind, which a step would make stale
            unit.reshard()

    @contextmanager
    def sparing_all_but(self, net: nn.Module) -> Iterator[None]:
        """A backward in here leaves all other networks' gradients as they were. FSDP has no `backward(inputs=)`."""
        own = set(net.modules())
        spared = [shard for other, shards in self._shards_of.items() if other not in own for shard in shards]
        before = [shard.grad for shard in spared]
        for shard in spared:
            shard.grad = None
        yield
        for shard, gradient in zip(spared, before, strict=True):
            shard.grad = gradient

    @contextmanager
    def training_forward(self) -> Iterator[None]:
        """Encloses a forward through the wrapper."""
        if self.are_whole and torch.is_grad_enabled():
            self.split()
        self._is_in_wrapper = True
        try:
            yield
        finally:
            self._is_in_wrapper = False


class Sharded(nn.Module):
    """What a script trains through, in the place of DDP. `call` is `module`, or its compiled form."""

    def __init__(self, module: nn.Module, call: Callable[..., Any], shards: Shards) -> None:
        super().__init__()
        self.module = module
        self._call = [call]  # in a list, so that it is no second submodule
        self._shards = shards
        self._trainable = _count_trainable(module)

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        """The network's forward."""
        if _count_trainable(self.module) != self._trainable:
            raise InputError(
                "--shard cannot follow a network that is frozen and thawed in training. Leave it trainable, and send"
                " the other loss past it with run.backward(loss, only=other_net)."
            )
        with self._shards.training_forward():
            return self._call[0](*inputs, **named_inputs)


def _without_views(_module: nn.Module, _inputs: Any, output: Any) -> Any:
    """FSDP hooks an output's gradient. If that output is a view, changing it in place would silently drop the hook."""

    def is_view(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.requires_grad and leaf._base is not None

    return tree_map_only(is_view, torch.clone, output) if any(map(is_view, tree_leaves(output))) else None


def _count_trainable(net: nn.Module) -> int:
    return sum(parameter.requires_grad for parameter in net.parameters())


def _is_copy(item: Any, net: nn.Module) -> bool:
    """A deep copy has its type and its shapes."""
    if type(item) is not type(net):
        return False
    shapes, own_shapes = ([parameter.shape for parameter in one.parameters()] for one in (item, net))
    return shapes == own_shapes


def _hand_over(optimizer: Optimizer, successors: dict[Any, nn.Parameter]) -> None:
    """Scripts build their optimisers first, and FSDP replaces the parameters."""
    for group in optimizer.param_groups:
        group["params"] = [successors.get(parameter, parameter) for parameter in group["params"]]
    for old in [parameter for parameter in optimizer.state if parameter in successors]:  # in one order on all ranks
        state = optimizer.state.pop(old)
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == old.shape:
                state[name] = sharded_like(successors[old], value)
        optimizer.state[successors[old]] = state
