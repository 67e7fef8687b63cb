"""All that the latent codec's encoder and decoder share."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from common.errors import Failure
from models.latent import layout
from models.latent.network import LatentNet
from models.latent.transform import PATCH

MATRICES = ("colour", "fine", "coarse")
MOST_GAIN = 1024  # of a layer: within it the decoder's sums are exact


@dataclass(frozen=True, eq=False)
class LatentPrior:
    width: int
    depth: int
    # float32: the network's state, and what the decoder must not derive from it, because that would round. Those are
    # the transform's MATRICES and `edge_kernel`.
    arrays: Mapping[str, np.ndarray]
    bpp: float  # its own rate, without the header

    def __post_init__(self) -> None:
        if not all(np.abs(x).reshape(len(x), -1).sum(1).max() < MOST_GAIN for x in self.arrays.values()):
            raise Failure("the prior has huge weights: its training diverged. Lower the learning rates.")

    @classmethod
    @torch.no_grad()
    def of(cls, width: int, depth: int, state: Mapping[str, Tensor], bpp: float) -> Self:
        net = _network(width, depth, state)
        derived = dict(zip(MATRICES, net.transform(), strict=True)) | {"edge_kernel": net.after.edge_kernel()}
        return cls(width, depth, {name: x.numpy().copy() for name, x in (net.state_dict() | derived).items()}, bpp)

    def network(self, device: torch.device) -> LatentNet:
        state = {name: torch.from_numpy(x) for name, x in self.arrays.items() if "." in name}
        net = _network(self.width, self.depth, state).requires_grad_(False)
        return net.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @cached_property
    def fingerprint(self) -> bytes:
        """SHA-256 of its settings and all its arrays."""
        names = sorted(self.arrays)
        settings = ["latent", self.width, self.depth, self.bpp, [(name, self.arrays[name].shape) for name in names]]
        arrays = (self.arrays[name].astype("<f4").tobytes() for name in names)
        return hashlib.sha256(json.dumps(settings).encode() + b"".join(arrays)).digest()

    def payloads(self, size: Sequence[int]) -> tuple[int, int, int]:
        """The least, the usual and the most bytes for an image."""
        parts = [(rows.stop - rows.start, columns.stop - columns.start) for rows, columns in layout.regions(size)]
        least = sum(map(layout.least_bytes, parts)) + layout.LENGTH_BYTES * (len(parts) - 1)
        most = layout.patch_count(size) * PATCH**2
        return least, min(max(round(self.bpp * math.prod(size) / 8), 2 * least), most), most


def _network(width: int, depth: int, state: Mapping[str, Tensor]) -> LatentNet:
    with torch.random.fork_rng(devices=[]):  # its first weights are thrown away, and must not disturb a run
        net = LatentNet(width, depth)
    net.load_state_dict(state)
    return net
