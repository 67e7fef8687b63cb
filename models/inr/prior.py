"""All that an encoder and a decoder share."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property

import numpy as np
import torch

from common.errors import Failure
from models.inr.blocks import Patching, Plan, Scheme
from models.inr.network import Architecture, Render, render
from models.inr.recombiner import Extended, additions_of

RATE_RANGE = 2  # a prior serves from its own rate over this to its own rate times this
# Within these the decoder's sums are exact.
MOST_WEIGHT = 512
MOST_WIDTH = 2048


@dataclass(frozen=True, eq=False)
class Prior:
    """The Gaussian N(centre, scale^2) over a network's weights, and how samples of it are coded."""

    arch: Architecture
    centre: np.ndarray  # (n,) float32
    scale: np.ndarray
    scheme: Scheme
    tile: tuple[int, ...]  # the size that it was trained on
    whole: bool  # one network draws a whole image of any size, instead of one tile
    payload: int  # bytes for a tile at its own rate
    # Only the encoder needs these.
    log_std: np.ndarray  # where posteriors start
    beta: float
    lr: float
    pixel_share: float
    # Not in its file: the network's code, from the script. `draw` is `render` in whole numbers (default: decoder.py's).
    render: Render = render
    draw: Callable[[Architecture, np.ndarray, tuple[int, ...]], np.ndarray] | None = None
    shared: Mapping[str, np.ndarray] = field(default_factory=dict)  # the state of RECOMBINER's additions, if it has any

    def __post_init__(self) -> None:
        if {len(part) for part in (self.centre, self.scale, self.log_std, self.scheme.loads)} != {self.arch.weights}:
            raise ValueError("its arrays do not fit its network")
        # A map multiplies from the right, so its sums run down its columns. A kernel's run over all but its first axis.
        shared = [x.T if name.startswith("maps") else x for name, x in self.shared.items()]
        sums = [np.abs(x).reshape(len(x), -1).sum(1) for x in shared]
        if not all((x < MOST_WEIGHT).all() for x in [np.abs(self.centre) + 4 * np.abs(self.scale), *sums]):
            raise Failure(
                f"the prior has weights beyond {MOST_WEIGHT}: its training diverged. Lower the learning rates."
            )
        width = max(self.arch.hidden, 2 * self.arch.axes * len(self.arch.frequencies))
        if width > MOST_WIDTH or not 1 <= self.scheme.block_bits <= 20:
            raise ValueError("its network or its blocks are too wide")

    @cached_property
    def fingerprint(self) -> bytes:
        """SHA-256 of all that decides the pixels."""
        settings = [*self.arch.settings().values(), *asdict(self.scheme).values(), self.tile, self.whole, self.payload]
        shared = (self.shared[name] for name in sorted(self.shared))
        arrays = (array.astype("<f4").tobytes() for array in (self.centre, self.scale, *shared))
        return hashlib.sha256(json.dumps(settings).encode() + b"".join(arrays)).digest()

    def renderer(self, device: torch.device) -> Render:
        """From coded values to a picture, on this device: `render`, with RECOMBINER's additions if it has any."""
        if isinstance(self.arch, Extended):
            return additions_of(self.arch, self.shared, self.render).to(device)
        return self.render

    def is_transposed(self, size: tuple[int, ...]) -> bool:
        """Whether an image is coded transposed, to lie as the training images did."""
        return self.whole and (size[0] - size[1]) * (self.tile[0] - self.tile[1]) < 0

    def patching(self, size: tuple[int, ...]) -> Patching:
        """How an image of this size is cut into the patches that each get a network."""
        size = size[::-1] if self.is_transposed(size) else size
        return Patching(size, size if self.whole else self.tile)

    def plan(self, size: tuple[int, ...], payload: int) -> Plan:
        """How `payload` bytes are spent on an image of this size."""
        return Plan(self.scheme, len(self.patching(size)), payload)

    def payloads(self, size: tuple[int, ...]) -> tuple[int, int, int]:
        """The least, the usual and the most bytes for an image. Patches that are mostly outside it need fewer."""
        patches = len(self.patching(size))
        area = math.prod(self.tile)
        filled = min(math.prod(size), patches * area)
        by_pixels = max(self.payload * filled // area, min(self.payload, 8))
        by_patches = self.payload * patches
        return max(by_pixels // RATE_RANGE, patches), (by_pixels + by_patches) // 2, by_patches * RATE_RANGE
