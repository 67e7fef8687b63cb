"""DistributedDataParallel, made to resume exactly and to take any network. Importing this loads torch's compiler."""

import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


class FreezableDDP(DistributedDataParallel):
    """Stands aside while its whole network is frozen, as a GAN's discriminator is in the generator's pass."""

    @torch.compiler.disable(recursive=False)  # DDP's own forward is not compiled either, only the network in it
    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        """The network's forward."""
        if any(parameter.requires_grad for parameter in self.module.parameters()):
            return super().forward(*inputs, **named_inputs)
        return self.module(*inputs, **named_inputs)


def wrapped(net: nn.Module, device: torch.device, options: dict[str, Any]) -> FreezableDDP:
    """`net` in DDP. `options` are DDP's own, and overrule ours."""
    ours: dict[str, Any] = {
        "gradient_as_bucket_view": True,  # gradients lie in DDP's buckets, which saves their memory and a copy
        "find_unused_parameters": not options.get("static_graph"),
    }
    # Sending buffers would make every forward a collective. torch 2.13 renamed the switch.
    if not {"forward_sync_buffers", "broadcast_buffers"} & options.keys():
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        ours["forward_sync_buffers" if renamed else "broadcast_buffers"] = False
    options = ours | options
    if options["find_unused_parameters"]:
        _silence_unused_parameter_warning(device)
    return FreezableDDP(net, **options)


def _silence_unused_parameter_warning(device: torch.device) -> None:
    """If DDP finds no unused parameter, each rank advises turning the search off, which would break exact resume.

    It says so once a process, from C++, where no Python filter reaches. So let it say so here, to nobody.
    """
    one = torch.ones(1, device=device)
    decoy = DistributedDataParallel(nn.PReLU(device=device), find_unused_parameters=True)
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            decoy(one)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def throw_away_backward(output: Any) -> None:
    """A backward pass from every tensor in a network's output."""
    torch.stack([part.float().mean() for part in _tensors(output)]).sum().backward()


def _tensors(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, dict):
        yield from _tensors(list(output.values()))
    elif isinstance(output, list | tuple):
        for part in output:
            yield from _tensors(part)
