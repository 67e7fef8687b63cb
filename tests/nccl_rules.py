"""Holding ranks on gloo to NCCL's stricter rules, as far as a CPU can. gloo forgives what hangs or corrupts on GPUs.

- All ranks make the same collectives in the same order, on tensors of one shape and type.
- A tensor is dense, and of a type that NCCL has.
- The host's own group, which is gloo on GPUs too, takes only host tensors. Without a device, a network's parameters,
  buffers and gradients, and all that needs a gradient, stand for the others.
- The hosts run ahead, and read the stop flag a step late.
"""

import functools
import os
import pickle
import weakref
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch.nn.modules import module
from torch.utils._pytree import tree_leaves

COLLECTIVES = ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast", "reduce_scatter_tensor", "all_to_all")
NCCL_TYPES = "bool uint8 int8 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"

_on_device = weakref.WeakValueDictionary()  # by id


def _note(_module, _name, tensor):
    if tensor is not None:
        _on_device[id(tensor)] = tensor


def _is_networks(tensor):
    own = [one for held in list(_on_device.values()) if held.is_leaf for one in (held, held.grad)]
    return tensor.requires_grad or any(tensor is one for one in own)


def _checked(collective):
    @functools.wraps(collective)
    def call(*args, group=None, **options):
        is_host_group = group is not None and group is not dist.group.WORLD
        for tensor in (leaf for leaf in tree_leaves((args, options)) if isinstance(leaf, torch.Tensor)):
            name = collective.__name__
            assert tensor.is_contiguous(), f"NCCL's rules: {name} got a tensor that is not contiguous"
            assert str(tensor.dtype).removeprefix("torch.") in NCCL_TYPES.split(), f"NCCL's rules: no {tensor.dtype}"
            assert not (is_host_group and _is_networks(tensor)), f"NCCL's rules: {name} of a device tensor on gloo"
        return collective(*args, **options, **({} if group is None else {"group": group}))

    return call


def _comparing_first(destroy):
    """torch's flight recorder has seen every collective, DDP's and FSDP's too."""

    def compare_and_destroy():
        entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(True, False, False))["entries"]
        fields = ("profiling_name", "input_sizes", "input_dtypes", "output_sizes")
        mine = [[one[field] for field in fields] for one in entries if one["process_group"][1] == "default_pg"]
        by_rank = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, mine)
        assert entries, "NCCL's rules: nothing was recorded"
        for made in zip_longest(*by_rank):
            assert all(one == made[0] for one in made), f"NCCL's rules: the ranks' collectives differ: {made}"
        destroy()

    return compare_and_destroy


def enforce():
    """Call before the ranks are forked."""
    from common.world import World

    os.environ["TORCH_FR_BUFFER_SIZE"] = str(10**5)
    dist.destroy_process_group = _comparing_first(dist.destroy_process_group)
    World.runs_ahead = property(lambda world: world.size > 1)
    module.register_module_parameter_registration_hook(_note)
    module.register_module_buffer_registration_hook(_note)
    for name in COLLECTIVES:
        setattr(dist, name, _checked(getattr(dist, name)))
