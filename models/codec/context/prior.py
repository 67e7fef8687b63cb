"""All that the context codec's encoder and decoder share."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from common.errors import Failure
from models.codec.context.chains import Chain
from models.codec.context.exact import snapped
from models.codec.context.layers import Edges
from models.codec.context.network import ContextNet
from models.codec.context.regions import regions
from models.codec.latent.layout import patch_count
from models.codec.latent.prior import MATRICES, blank_network, fingerprint_of
from models.codec.latent.transform import PATCH

MOST_WEIGHT = 1024

BuildNetwork = Callable[[int, int], ContextNet]  # from (width, depth)


@dataclass(frozen=True, eq=False)
class ContextPrior:
    """The trained networks, as plain arrays."""

    width: int
    depth: int
    # float32: the network's state, with its convolutions' weights `snapped`; and the transform's MATRICES, which the
    # decoder must not derive from that state, because that would round.
    arrays: Mapping[str, np.ndarray]
    bpp: float  # its own rate, without the header
    build_network: BuildNetwork = ContextNet  # not in its file: the networks' code, from the script

    def __post_init__(self) -> None:
        if not all(np.abs(x).max() < MOST_WEIGHT for x in self.arrays.values()):
            raise Failure("the prior has huge weights: its training diverged. Lower the learning rates.")

    @property
    def tuned(self) -> bool:
        """Whether it is a `TunedNet`'s, which can also code for the eye."""
        return "by_colour" in self.arrays

    @classmethod
    @torch.no_grad()
    def of(
        cls, width: int, depth: int, state: Mapping[str, Tensor], bpp: float, build_network: BuildNetwork = ContextNet
    ) -> Self:
        """The prior that a network's state dict amounts to."""
        net = blank_network(build_network, width, depth)
        net.load_state_dict(state)
        in_chains = {conv for chain in net.modules() if isinstance(chain, Chain) for conv in chain.convs}
        for conv in set(_plain_convolutions(net)) - in_chains:  # a chain rounds its own
            assert conv.bias is not None
            conv.weight.data, conv.bias.data = snapped(conv.weight, conv.bias)
        tensors = net.state_dict() | dict(zip(MATRICES, net.transform(), strict=True))
        return cls(width, depth, {name: x.numpy().copy() for name, x in tensors.items()}, bpp, build_network)

    def network(self, device: torch.device) -> ContextNet:
        """Its networks on `device`, frozen."""
        net = blank_network(self.build_network, self.width, self.depth)
        _plain_convolutions(net)
        net.load_state_dict({name: torch.from_numpy(x) for name, x in self.arrays.items() if name not in MATRICES})
        return net.requires_grad_(False).eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def trainable(self) -> ContextNet:
        """Its networks as training has them, for another run to start from."""
        net = blank_network(self.build_network, self.width, self.depth)
        state = {name: torch.from_numpy(x) for name, x in self.arrays.items() if name not in MATRICES}
        for name, module in net.named_modules():
            if isinstance(module, Edges):
                kernel = state.pop(f"{name}.conv.weight")
                state[f"{name}.conv.parametrizations.weight.original"] = kernel / (module.unit / 4)
        net.load_state_dict(state)
        return net

    @cached_property
    def fingerprint(self) -> bytes:
        """What tells it from any other prior."""
        return fingerprint_of(["context", self.width, self.depth, self.bpp], self.arrays)

    def fewest_bytes(self, size: Sequence[int]) -> int:
        """Fewer than any payload of this size has, even a blank image's. So a tiny file cannot ask for much work."""
        return 16 * len(regions(size))

    def payloads(self, size: Sequence[int]) -> tuple[int, int, int]:
        """The least, the usual and the most bytes that may be asked for an image."""
        least = (24 if self.tuned else 16) + patch_count(size)  # 24 leave a tiny image room for its mean colour
        most = patch_count(size) * PATCH**2
        at_own_rate = round(self.bpp * math.prod(size) / 8)
        return least, min(max(at_own_rate, 4 * least), most), most


def _plain_convolutions(net: nn.Module) -> list[nn.Conv2d]:
    """The network's convolutions, after any kernel that is computed from a parameter has become one itself."""
    convolutions = [module for module in net.modules() if isinstance(module, nn.Conv2d)]
    for conv in convolutions:
        if parametrize.is_parametrized(conv):
            parametrize.remove_parametrizations(conv, "weight")
    return convolutions
