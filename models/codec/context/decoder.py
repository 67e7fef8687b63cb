"""A payload to pixels, identically on every machine.

payload:  the gain (1 byte) | of a tuned prior, 1 by eye or 0 (1 byte) | the regions, row by row
          | at high rates, remainder.py's code | zeros, to fill the file
region:   the spectra of the patches' means (3 bytes) | a packet for those means | a packet for each turn of each level

The networks are the encoder's, with the convolutions of exact.py. The transforms run on whole numbers in float64, where
every sum stays below 2^53. No rounding tie can then move a scale, and with it the meaning of the bytes that follow.
"""

import io
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import DTypeLike
from torch import Tensor

from models.codec.context import packets
from models.codec.context.exact import exact_type, make_exact
from models.codec.context.level import Received
from models.codec.context.network import ACROSS, ContextNet, Latents
from models.codec.context.prior import ContextPrior
from models.codec.context.regions import MARGIN, Region, one_at_a_time
from models.codec.context.remainder import add_remainder
from models.codec.context.tuning import Aim
from models.codec.latent import layout
from models.codec.latent.decoder import dct_matrix
from models.codec.latent.network import channels_last
from models.codec.latent.transform import BANDS, BLOCK

GREY = 128  # the level that is taken from every pixel
ONE = 2**8  # a coefficient of 1, in the transforms
MOST_COEFFICIENT = 2**18
WEIGHT_ONE = 2**16
MEAN_SURPRISE = 0.8  # of a standard normal's size, which stands in for that of a value too faint to code

# From the values that are wanted (None in the decoder) and their levels, each (n,), to the values received.
Carry = Callable[[np.ndarray | None, np.ndarray], np.ndarray]


class CodedChannel:
    """A `Channel` whose values go through packets."""

    def __init__(self, carry: Carry) -> None:
        self.carry = carry

    def __call__(self, wanted: Tensor | None, log_scale: Tensor, shift: Tensor, mask: Tensor) -> Received:
        """As `Channel`, for one image."""
        tables = packets.tables()
        levels, relative, left = split_turn(wanted, log_scale, shift, mask)
        a_u = self.carry(left, levels)

        deviation = packets.at_levels(tables.deviation, levels)
        values = relative * deviation + a_u
        relative = values / deviation
        surprise = packets.at_levels(MEAN_SURPRISE * tables.scale / tables.deviation, levels)
        sent = np.flatnonzero(a_u != 0)
        surprise[sent] = np.abs(a_u[sent]) / deviation[sent]

        shape = log_scale.permute(0, 2, 3, 1).shape
        return Received(*(torch.from_numpy(x).view(shape).permute(0, 3, 1, 2) for x in (values, relative, surprise)))


def split_turn(
    wanted: Tensor | None, log_scale: Tensor, shift: Tensor, mask: Tensor
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """A turn's levels, its shifts, and `wanted` less its means: flat, channels last, and blank outside the mask."""

    def flat(x: Tensor) -> np.ndarray:
        return x.permute(0, 2, 3, 1).flatten().cpu().numpy()

    lowest = packets.LEVELS.start
    levels = flat((8 * log_scale).round_().sub_(lowest).mul_(mask).add_(lowest)).astype(np.int64)
    shifts = flat(shift * mask)
    if wanted is None:
        return levels, shifts, None
    return levels, shifts, flat(wanted * mask) - shifts * packets.at_levels(packets.tables().deviation, levels)


@lru_cache(maxsize=2)
def exact_network(prior: ContextPrior, dtype: torch.dtype) -> ContextNet:
    """The prior's networks with exact convolutions, on the CPU."""
    net = prior.network(torch.device("cpu"))
    make_exact(net, dtype)
    return net


def _whole(x: Tensor) -> Tensor:
    """Coefficients as whole numbers in float64."""
    return (x.clamp(-MOST_COEFFICIENT, MOST_COEFFICIENT) * ONE).round_().double()


def _on_grid(matrix: np.ndarray) -> Tensor:
    return torch.from_numpy(np.rint(matrix.astype(np.float64) * WEIGHT_ONE) / WEIGHT_ONE)


def _unlapped(t: Tensor, stages: np.ndarray) -> Tensor:
    """As `lapped` with `inverse`, in whole numbers: the blocks' coefficients (1, 3 n², rows, columns) to (3, H, W).

    It goes a plane at a time, which fits a processor's cache. In memory, the result has columns where rows would be.
    """
    n = stages.shape[-1]
    rows, columns = t.shape[2:]
    matrices = _on_grid(stages).flip(0)

    def unlap_down(plane: Tensor) -> None:
        for number, matrix in enumerate(matrices):
            blocks = (plane[n // 2 : -(n // 2)] if number % 2 else plane).view(-1, n, plane.shape[1])
            torch.round(matrix @ blocks, out=blocks)  # this keeps the next stage's sums exact

    turned = torch.empty(3, n * columns, n * rows, dtype=torch.float64)
    for bands, result in zip(t.reshape(3, n, n, rows, columns), turned, strict=True):
        plane = _whole(bands.permute(2, 0, 1, 3).contiguous()).view(n * rows, n * columns)  # its columns by band
        unlap_down(plane)
        result.view(columns, n, -1).copy_(plane.view(-1, n, columns).permute(2, 1, 0))
        unlap_down(result)
    return turned.mT


class Decoder:
    """A prior's exact networks. The encoder runs them too, to know what the decoder will."""

    def __init__(self, prior: ContextPrior) -> None:
        self.prior = prior
        with torch.autocast("cpu", enabled=False):
            self.net = exact_network(prior, exact_type())

    def margin(self, aim: Aim) -> int:
        """Pixels round a region that its own depend on. For PSNR, a tuned prior has two filters in a row."""
        return 2 * MARGIN if self.prior.tuned and aim.for_psnr else MARGIN

    @torch.inference_mode()
    @torch.autocast("cpu", enabled=False)
    def send(
        self, region: Region, spectra: bytes, carry: Carry, means: np.ndarray | None, wanted: Latents, aim: Aim
    ) -> tuple[Tensor, Tensor]:
        """A region's coefficients as received, and its features. `means` is the wanted DCT of the patches' means."""
        levels = layout.mean_levels(spectra, *region.patches)
        levels[:, 0, 0] = packets.LEVELS.start  # the mean of all is left to a correction
        spectrum = _whole(torch.from_numpy(carry(means, levels.ravel()))).view(levels.shape)
        down, across = (torch.from_numpy(dct_matrix(side)) for side in region.patches)
        received = ((down @ spectrum).round() @ across.T).round()[None].float() / ONE

        def to_block_means(planes: Tensor) -> Tensor:
            coefficients = F.pixel_unshuffle(planes, ACROSS)
            block_means = _unlapped(coefficients, self.prior.arrays["coarse"])
            return block_means[None].float().contiguous() / ONE

        sent = self.net.send(received, wanted, CodedChannel(carry), to_block_means, aim)
        return sent.blocks, sent.features

    @torch.inference_mode()
    @torch.autocast("cpu", enabled=False)
    def draw(self, t: Tensor, features: Tensor, gain: float, aim: Aim, white: int) -> Tensor:
        """The pixels of received coefficients (3, H, W): whole numbers up to `white`, in float32."""
        turned = _unlapped(t, self.prior.arrays["fine"]).mT  # (3, W, H)
        colours = _on_grid(self.prior.arrays["colour"]) / ONE @ turned.flatten(1)
        y = channels_last(colours.float().view(1, *turned.shape).mT)
        x = self.net.filtered(y, features, aim)[0]
        return x.mul_(white * gain).round_().add_(GREY * white // 255).clamp_(0, white)


def decode(prior: ContextPrior, size: Sequence[int], payload: bytes, dtype: DTypeLike = np.uint8) -> np.ndarray:
    """A payload to its image (3, *size), in uint8 or uint16."""
    decoder = Decoder(prior)
    source = io.BytesIO(payload)
    gain = layout.gain_of(int.from_bytes(source.read(1)))
    aim = Aim.of(gain, by_eye=prior.tuned and source.read(1) == b"\1")

    def read(_wanted: np.ndarray | None, levels: np.ndarray) -> np.ndarray:
        return packets.read_packet(source, levels)

    rows, columns = layout.padded(size)
    t = torch.empty(1, BANDS, rows // BLOCK, columns // BLOCK)
    features = torch.empty(1, prior.width, *t.shape[2:], memory_format=torch.channels_last)
    for region in one_at_a_time(size):
        spectra = source.read(3).ljust(3, b"\0")
        region.blocks(t)[:], region.blocks(features)[:] = decoder.send(region, spectra, read, None, Latents(), aim)

    image = np.empty((3, rows, columns), dtype)
    for region in one_at_a_time(size):
        outer = region.with_margin(size, decoder.margin(aim))
        drawn = decoder.draw(outer.blocks(t), outer.blocks(features), gain, aim, np.iinfo(image.dtype).max)
        region.pixels(image)[:] = region.within(outer).pixels(drawn).numpy()
    pixels = np.ascontiguousarray(image[:, : size[0], : size[1]])
    add_remainder(pixels, source)
    return pixels
