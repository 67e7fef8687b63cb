"""All that the latent codec's encoder and decoder share."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from common.errors import Failure
from models.codec.latent import layout
from models.codec.latent.network import LatentNet
from models.codec.latent.transform import PATCH

MATRICES = ("colour", "fine", "coarse")
MOST_GAIN = 1024  # of a layer: within it the decoder's sums are exact

Net = TypeVar("Net")
BuildNetwork = Callable[[int, int], LatentNet]  # from (width, depth)


@dataclass(frozen=True, eq=False)
class LatentPrior:
    """The trained networks, as plain arrays."""

    width: int
    depth: int
    # float32: the network's state, and what the decoder must not derive from it, because that would round. Those are
    # the transform's MATRICES and `edge_kernel`.
    arrays: Mapping[str, np.ndarray]
    bpp: float  # its own rate, without the header
    # Not in its file: the networks' code, from the script. The default `decode_region` is decoder.py's.
    build_network: BuildNetwork = LatentNet
    decode_region: Callable[["LatentPrior", Sequence[int], bytes], np.ndarray] | None = None

    def __post_init__(self) -> None:
        arrays = [np.atleast_1d(array) for array in self.arrays.values()]
        if not all(np.abs(x).reshape(len(x), -1).sum(1).max() < MOST_GAIN for x in arrays):
            raise Failure("the prior has huge weights: its training diverged. Lower the learning rates.")

    @classmethod
    @torch.no_grad()
    def of(
        cls, width: int, depth: int, state: Mapping[str, Tensor], bpp: float, build_network: BuildNetwork = LatentNet
    ) -> Self:
        """The prior that a network's state dict amounts to."""
        net = blank_network(build_network, width, depth)
        net.load_state_dict(state)
        derived = dict(zip(MATRICES, net.transform(), strict=True)) | {"edge_kernel": net.after.edge_kernel()}
        arrays = {name: x.numpy().copy() for name, x in (net.state_dict() | derived).items()}
        return cls(width, depth, arrays, bpp, build_network)

    def network(self, device: torch.device) -> LatentNet:
        """Its networks on `device`, frozen, for the encoder."""
        derived = (*MATRICES, "edge_kernel")
        state = {name: torch.from_numpy(x) for name, x in self.arrays.items() if name not in derived}
        net = blank_network(self.build_network, self.width, self.depth)
        net.load_state_dict(state)
        return net.requires_grad_(False).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @cached_property
    def fingerprint(self) -> bytes:
        """What tells it from any other prior."""
        return fingerprint_of(["latent", self.width, self.depth, self.bpp], self.arrays)

    def payloads(self, size: Sequence[int]) -> tuple[int, int, int]:
        """The least, the usual and the most bytes for an image."""
        parts = [(rows.stop - rows.start, columns.stop - columns.start) for rows, columns in layout.regions(size)]
        least = sum(map(layout.least_bytes, parts)) + layout.LENGTH_BYTES * (len(parts) - 1)
        most = layout.patch_count(size) * PATCH**2
        at_own_rate = round(self.bpp * math.prod(size) / 8)
        return least, min(max(at_own_rate, 2 * least), most), most


def fingerprint_of(settings: list[Any], arrays: Mapping[str, np.ndarray]) -> bytes:
    """SHA-256 of a prior's settings and all its arrays."""
    names = sorted(arrays)
    described = [*settings, [(name, arrays[name].shape) for name in names]]
    values = (arrays[name].astype("<f4").tobytes() for name in names)
    return hashlib.sha256(json.dumps(described).encode() + b"".join(values)).digest()


def blank_network(build: Callable[[int, int], Net], width: int, depth: int) -> Net:
    """A network to load a state into. Its first weights are thrown away, and must not disturb a run's random stream."""
    with torch.random.fork_rng(devices=[]):
        return build(width, depth)
