"""Encoding: find the gain that fills the bytes, fit each region's latents, and send them turn by turn."""

import io
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.seeding import generator
from models.codec.context import packets
from models.codec.context.decoder import Decoder, decode
from models.codec.context.fitting import SIDE_TOLERANCE, Autocast, Noise, Part
from models.codec.context.network import ContextNet, Latents, to_blocks
from models.codec.context.prior import ContextPrior
from models.codec.context.regions import Region, one_at_a_time, regions
from models.codec.context.remainder import gain_byte_within, write_remainder
from models.codec.context.tuning import Aim
from models.codec.latent import layout
from models.codec.latent.encoder import BYTE

FILL = 0.96  # the share of the bytes that the KL should take, before fitting
NEAR = 0.25  # in log cost. From so near to the budget, the next guess at the gain needs no check
MOST_TRIES = 6
MOST_SPARE = 1.2  # a packet gets at most this times the bytes that it needs
MOST_SHORTFALL = 1.5  # of the squared error, over a perfect coder's
RETRIES = 3

# The bytes of the gains, from 2 to 128 grey levels: the networks go wrong far beyond those that they were trained on.
# Finer detail is left to remainder.py.
GAIN_BYTES = range(60, 181)

Tick = Callable[[int], Any]  # gets the pixels of each finished region


@dataclass(frozen=True)
class Search:
    """How hard the encoder tries. Its repr is stored beside each file, to tell whether that must be made again."""

    fit_steps: int = 1
    beam: int = 256
    seed: int = 0


class Coded(NamedTuple):
    """An image's code, and how the coding went."""

    error: float  # squared, of the values sent
    shortfall: float  # that error over a perfect coder's
    code: bytes


def gain_byte_of(quality: int) -> int:
    """The gain for a quality from 0 to 100. Every 14 points halve it, which about doubles a photo's file."""
    return round(170 - 1.4 * quality)


class Encoder:
    """A prior's networks on a device, ready to encode images: uint8 or uint16."""

    def __init__(
        self,
        prior: ContextPrior,
        search: Search,
        device: torch.device,
        autocast: Autocast = nullcontext,
        by_eye: bool = False,
    ) -> None:
        self.prior = prior
        self.by_eye = by_eye  # which only a tuned prior can
        self.search = search
        self.device = device
        self.autocast = autocast
        self.net = prior.network(device)

    def encode(self, image: np.ndarray, payload: int, tick: Tick = lambda _: None) -> bytes:
        """An image (3, H, W) in exactly `payload` bytes."""
        pixels = _padded(image)
        gain_byte, costs = self.find_gain(pixels, FILL * payload * BYTE)
        tries = [self.send(pixels, gain_byte, payload, costs, tick)]

        # On a picture unlike any in training the bytes may run out early. Then try again, with room to spare.
        while tries[-1].shortfall > MOST_SHORTFALL and len(tries) <= RETRIES and gain_byte < GAIN_BYTES[-1]:
            gain_byte = min(gain_byte + 8 * len(tries), GAIN_BYTES[-1])
            tries.append(self.send(pixels, gain_byte, payload, costs, lambda _: None))
        code = min(tries).code

        if len(code) < 0.95 * payload:
            errors = self.errors(image, code)
            code += write_remainder(errors, gain_byte_within(errors, payload - len(code)), self.search.beam)
        return code[:payload].ljust(payload, b"\0")

    def encode_at(self, image: np.ndarray, quality: int, tick: Tick = lambda _: None) -> bytes:
        """An image (3, H, W) at the gain of this quality, in as many bytes as that takes."""
        gain_byte = gain_byte_of(quality)
        code = self.send(_padded(image), max(gain_byte, GAIN_BYTES[0]), None, [], tick).code
        if gain_byte < GAIN_BYTES[0]:
            code += write_remainder(self.errors(image, code), gain_byte, self.search.beam)
        _, _, most = self.prior.payloads(image.shape[1:])
        return code if len(code) <= most else self.encode(image, most)

    def errors(self, image: np.ndarray, code: bytes) -> np.ndarray:
        """The image less what its code decodes to, in grey levels."""
        errors = image.astype(np.float32) - decode(self.prior, image.shape[1:], code, image.dtype)
        return errors * np.float32(255 / np.iinfo(image.dtype).max)

    def send(self, pixels: Tensor, gain_byte: int, length: int | None, costs: Sequence[float], tick: Tick) -> Coded:
        """Fit and send each region. They share the `length` by their `costs`; with none, each gets what it needs."""
        gain = layout.gain_of(gain_byte)
        noise = self.noise_for(pixels)
        decoder = Decoder(self.prior)
        code = bytes([gain_byte, self.by_eye] if self.prior.tuned else [gain_byte])
        error = expected = 0.0
        for number, region in enumerate(one_at_a_time(pixels.shape[1:])):
            part = self.part(pixels, region, gain, noise)
            if self.search.fit_steps:
                part.fit(self.search.fit_steps)

            code += part.spectra
            room = None if length is None else round((length - len(code)) * costs[number] / sum(costs[number:]))
            sender = Sender(part.needs, part.tolerances, room, self.search.beam)
            wanted = Latents(*(latent.detach().cpu() for latent in part.wanted if latent is not None))
            decoder.send(region, part.spectra, sender, part.spectrum.ravel(), wanted, Aim.of(gain, self.by_eye))
            code += sender.code
            error += sender.error
            expected += part.error
            tick(region.pixels(pixels[0]).numel())
        return Coded(error * gain**2, error / expected, code)

    def part(self, pixels: Tensor, region: Region, gain: float, noise: Noise) -> Part:
        """A region's latents at this gain."""
        return Part(self.net, pixels, region, gain, self.by_eye, noise, self.autocast)

    def noise_for(self, pixels: Tensor) -> Noise:
        """Enough for the largest region of this image."""
        rng = generator(self.search.seed, "context")
        count = ContextNet.noise_size(*(min(side, layout.REGION) for side in pixels.shape[1:]))
        return Noise(torch.randn(2 * count, generator=rng).to(self.device), rng)

    def find_gain(self, pixels: Tensor, budget: float) -> tuple[int, list[float]]:
        """The byte of the gain at which the image costs about `budget` nats, and each region's cost near it.

        A formula without networks gives each guess, and the networks then say by what factor it is off.
        """
        parts = regions(pixels.shape[1:])
        noise = self.noise_for(pixels)
        colour, fine, _ = self.net.transform()
        every = 7 * len(parts) | 1  # the formula looks at one coefficient in so many
        plain = (to_blocks(region.pixels(pixels)[None].to(colour) / 255 - 0.5, colour, fine) for region in parts)
        power = torch.cat([t[:, 1:].flatten()[::every].square() for t in plain]).cpu().numpy()

        def rough_cost(byte: int) -> float:
            return every * float(np.log1p(power / layout.gain_of(byte) ** 2).sum()) / 2 + 1

        def guess(cost: float) -> int:
            return GAIN_BYTES[bisect_left(GAIN_BYTES[:-1], -cost, key=lambda byte: -rough_cost(byte))]

        byte = guess(budget)
        for _ in range(MOST_TRIES):
            gain = layout.gain_of(byte)
            costs = [sum(self.part(pixels, region, gain, noise).needs) for region in parts]
            tried = byte
            byte = guess(rough_cost(tried) * budget / sum(costs))
            if byte == tried or abs(math.log(sum(costs) / budget)) < NEAR:
                break
        return byte, costs


def _padded(image: np.ndarray) -> Tensor:
    """In grey levels, with its last row and column repeated up to whole patches."""
    image = image if image.dtype == np.uint8 else image / np.float32(257)
    rows, columns = layout.padded(image.shape[1:])
    return torch.from_numpy(np.pad(image, [(0, 0), (0, rows - image.shape[1]), (0, columns - image.shape[2])], "edge"))


class Sender:
    """A `Carry` that writes the packets. Each gets of the bytes still left in proportion to what it needs.

    With no `length`, each gets what it needs.
    """

    def __init__(self, needs: Sequence[float], tolerances: Sequence[float], length: int | None, beam: int) -> None:
        self.later = list(needs)
        self.tolerances = iter(tolerances)
        self.length = length
        self.beam = beam
        self.code = b""
        self.error = 0.0  # squared

    def __call__(self, wanted: np.ndarray | None, levels: np.ndarray) -> np.ndarray:
        """Write the next packet, and return the values that it holds."""
        assert wanted is not None
        del self.later[0]
        tolerance = next(self.tolerances)
        for_code, for_corrections = packets.needed_nats(wanted, levels, tolerance)
        if self.length is None:
            room = 8 * len(levels)
            spare = 1 / FILL
        else:
            room = max(self.length - len(self.code) - len(self.later), 1)  # even an empty packet has a byte
            spare = room * BYTE / (for_code + for_corrections + sum(self.later) + 1)
        length = round(for_code / BYTE * min(spare, MOST_SPARE if self.later else 4))
        packet = packets.write_packet(wanted, levels, length, room, self.beam, tolerance)
        values = packets.read_packet(io.BytesIO(packet), levels)
        self.code += packet
        if tolerance != SIDE_TOLERANCE:
            self.error += float(np.square(values - wanted).sum())
        return values
