"""Encoding: find the gain that fills the bytes, fit and code h, fit and code u, then decode the result to check it."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from common.pixels import ceil_div
from common.seeding import generator
from models.codec.latent import decoder, layout
from models.codec.latent.layout import Head, gain_byte, gain_of
from models.codec.latent.network import channels_last, coefficient_nats
from models.codec.latent.prior import LatentPrior
from models.codec.latent.transform import MEANS, across_patches, analyse, is_detail, synthesise
from models.inr.candidates import kl_nats

BYTE = math.log(256)  # in nats
SMALL = 2**13  # pixels. A smaller image gets a wider beam and more samples, which then cost next to nothing
REACH = 3.3  # deviations up to which there are candidates enough
SHORTFALL_DB = 1.0  # a code that is this much worse than expected is tried again
RETRIES = 3
SIDE_LR = 0.07
FIT_LR = 0.7
FIT_MOMENTUM = 0.5


@dataclass(frozen=True)
class Search:
    """How hard the encoder tries. Its repr is stored beside each file, to tell whether that must be made again."""

    side_steps: int = 60  # of fitting q(h)
    fit_steps: int = 8  # of fitting q(u) through S
    beam: int = 256
    seed: int = 0


class Coded(NamedTuple):
    """An image's code, and how the coding went."""

    payload: bytes
    shortfall: float  # dB below a true sample of the posterior, in the worst region
    retries: int


class Encoder:
    """A prior's networks on a device, ready to encode images."""

    def __init__(
        self,
        prior: LatentPrior,
        search: Search,
        device: torch.device,
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.prior = prior
        self.search = search
        self.device = device
        self.autocast = autocast
        self.net = prior.network(device)
        self.matrices = self.net.transform()

    def encode(self, image: np.ndarray, payload: int, tick: Callable[[int], Any] = lambda _: None) -> Coded:
        """An image (3, H, W) in exactly `payload` bytes. `tick` gets the pixels of each finished region."""
        parts = [image[:, rows, columns] for rows, columns in layout.regions(image.shape[1:])]
        lengths = self.share(parts, payload - layout.LENGTH_BYTES * (len(parts) - 1))
        results = []
        for part, length in zip(parts, lengths, strict=True):
            results.append(self.checked(part, length))
            tick(part[0].size)
        codes, shortfalls, retries = zip(*results, strict=True)
        return Coded(layout.join(codes), max(shortfalls), sum(retries))

    def share(self, parts: Sequence[np.ndarray], total: int) -> list[int]:
        """Bytes for each region, such that all have about the same gain, and so the same quality."""
        if len(parts) == 1:
            return [total]
        log_gains = np.linspace(-7, 0, 8)
        costs = np.empty((len(parts), len(log_gains)))
        for number, part in enumerate(parts):
            region = Region(self, part)
            costs[number] = [region.cost(math.exp(log_gain)) for log_gain in log_gains]

        # The gain at which all regions together cost the total, and what each costs there.
        wanted = np.interp(-math.log(total * BYTE), -np.log(costs.sum(0)), log_gains)
        needs = np.array([math.exp(np.interp(wanted, log_gains, np.log(own))) / BYTE for own in costs])

        # Each gets the least that it must have, and of the rest in proportion to what it needs beyond that.
        least = np.array([layout.least_bytes(part.shape[1:]) for part in parts])
        beyond = np.concatenate([[0], np.maximum(needs - least, 1).cumsum()])
        return (least + np.diff(np.rint(beyond / beyond[-1] * (total - least.sum())).astype(int))).tolist()

    def checked(self, pixels: np.ndarray, length: int) -> Coded:
        """Code a region and decode it. If the beam ran dry and left it poor, try again with room to spare."""
        region = Region(self, pixels)
        decode_region = self.prior.decode_region or decoder.decode_region
        tries = []
        for attempt in range(1 + RETRIES):
            code, expected = region.code(length, 0.85**attempt, generator(self.search.seed, "latent", attempt))
            error = squared_error(decode_region(self.prior, pixels.shape[1:], code), pixels)
            tries.append((error, expected, code))
            if decibels(error, expected) <= SHORTFALL_DB:
                break
        error, expected, code = min(tries)
        return Coded(code, decibels(error, expected), len(tries) - 1)


def squared_error(decoded: np.ndarray, pixels: np.ndarray) -> float:
    """The mean squared error of two uint8 pictures, in grey levels."""
    return float(np.square(decoded.astype(np.float32) - pixels).mean())


def decibels(error: float, expected: float) -> float:
    """How much worse an `error` is than `expected`. One grey level is no failure, however little was expected."""
    return 10 * math.log10((error + 1) / (expected + 1))


class Region:
    """A part of an image. `x` is it, centred and padded to whole patches; all else is in units of a gain."""

    def __init__(self, encoder: Encoder, pixels: np.ndarray) -> None:
        self.encoder = encoder
        self.net = encoder.net
        self.pixels = pixels
        self.size = pixels.shape[1:]
        self.small = max(SMALL // math.prod(layout.padded(self.size)), 1)  # how many times over it is small
        rows, columns = (whole - side for whole, side in zip(layout.padded(self.size), self.size, strict=True))
        x = F.pad(torch.tensor(pixels, device=encoder.device)[None].float(), (0, columns, 0, rows), mode="replicate")
        self.colour = x.mean((2, 3), keepdim=True).round()
        self.x = (x - self.colour) / 255
        self.plain = self.analyse(self.x)
        self.detail = is_detail(self.plain)

    def call(self, network: Callable[..., Any], *inputs: Any) -> Any:
        """`network(*inputs)` in the encoder's precision."""
        with self.encoder.autocast():
            return network(*inputs)

    def log_scales(self, h: Tensor) -> Tensor:
        """log a of each coefficient, for side latents (B, n)."""
        return self.call(self.net.scales, h, *self.plain.shape[2:])[0]

    def analyse(self, x: Tensor) -> Tensor:
        """A picture to its coefficients."""
        return channels_last(across_patches(analyse(x, *self.encoder.matrices)))  # as the scales are

    def draw(self, received: Tensor, hint: Tensor) -> Tensor:
        """Coefficients to the picture that the decoder makes of them."""
        y = synthesise(across_patches(received, inverse=True), *self.encoder.matrices)
        return self.call(self.net.after, y, hint)[..., : self.size[0], : self.size[1]]

    def noise(self, shape: Sequence[int], rng: Generator) -> Tensor:
        """Standard normal noise, on the device."""
        return torch.randn(shape, generator=rng).to(self.x.device)

    def cost(self, gain: float) -> float:
        """Nats at this gain, roughly: nothing is fitted."""
        t = self.plain / gain
        mean, log_std = self.call(self.net.side, t)
        return float(kl_nats(mean, log_std).sum() + self.nats(t, self.log_scales(mean)))

    def nats(self, t: Tensor, log_scale: Tensor) -> Tensor:
        """The cost of u in nats. The patches' means are guessed at, as their scales are chosen last."""
        details = coefficient_nats(t, log_scale[:1])[0].clamp(max=5 * BYTE)  # an escape costs no more
        return (details * self.detail).sum() + (2 * t[MEANS].square()).log1p().sum() / 2

    def code(self, length: int, filled: float, rng: Generator) -> tuple[bytes, float]:
        """`length` bytes for a posterior that needs the share `filled` of them, and the squared error of its sample."""
        fixed, escape_bytes = Head.widths(self.size, length)
        room = length - sum(fixed)
        budget = filled * room * BYTE

        # Find the gain, and fit the side latents at it.
        gain = 0.05
        for _ in range(5):
            gain = steered(gain, self.cost(gain) / budget, 1.0)
        unit_t = self.analyse(self.call(self.net.before, self.x / gain)) * gain
        mean, log_std, gain = self.fit_side(unit_t, gain, budget, rng)
        t = unit_t / gain

        # Code the side latents, which fixes every coefficient's scale.
        count = math.ceil(1.05 * float(kl_nats(mean, log_std).sum()) / BYTE / filled)  # the coder falls a little short
        count = min(max(count, layout.least_side_bytes(self.size)), room // 2)
        side, h = self.code_side(t, mean, log_std, count)
        spectra = best_spectra(t[MEANS][0].cpu().numpy()) if layout.patch_count(self.size) > 1 else b""
        head = Head(gain_byte(gain), bytes(self.colour.flatten().int().tolist()), spectra, count)
        levels, exact_hint = decoder.levels_of(self.encoder.prior, head, h, self.size)

        most = min((room - count) // 2 // escape_bytes, 2**16 - 1)
        head = replace(head, escapes=best_escapes(t.cpu().numpy().ravel(), levels.ravel(), escape_bytes, most))
        head.escape(levels)

        # Fit the coefficients under those scales, and code them in the bytes that are left.
        scale = torch.from_numpy(layout.scale_of(levels))[None].to(t)
        hint = torch.from_numpy(exact_hint / decoder.ONE).permute(2, 0, 1)[None].to(t)
        target, expected = self.fit(t, scale, hint, gain, rng)
        code = head.to_bytes(self.size, length) + side
        missing = target.flatten().cpu().double().numpy()
        for part in layout.passes(levels.ravel(), length - len(code)):
            # log q/p is minus half the squared error, in units of what the pass may leave.
            a = part.scales / part.left
            wanted = missing[part.numbers] / part.left
            chosen = part.blocks.search(a * wanted, -a * a / 2, self.beam)[0]
            code += chosen
            missing[part.numbers] -= part.scales * part.blocks.decode(chosen)
        return code, expected

    @property
    def beam(self) -> int:
        """How many paths the coder keeps."""
        return self.encoder.search.beam * self.small

    def side_loss(self, t: Tensor, log_scale: Tensor) -> Tensor:
        """(B,): u's rate plus its distortion without S, in closed form."""
        log_variance = F.softplus(2 * log_scale)
        return ((log_variance + t.square() * (-log_variance).exp()) * self.detail).sum((1, 2, 3)) / 2

    def fit_side(self, unit_t: Tensor, gain: float, budget: float, rng: Generator) -> tuple[Tensor, Tensor, float]:
        """Fit q(h), while the gain follows the budget. `unit_t` are the coefficients at a gain of 1."""
        steps = self.encoder.search.side_steps
        mean, log_std = (part.clone().requires_grad_() for part in self.call(self.net.side, unit_t / gain))
        optimizer = torch.optim.Adam([{"params": [mean]}, {"params": [log_std]}], betas=(0.8, 0.99), fused=True)
        for step in range(steps):
            for group, lr in zip(optimizer.param_groups, (SIDE_LR, SIDE_LR / 2), strict=True):
                group["lr"] = lr * min(1, 0.05 + 1.5 * (1 - step / steps))
            t = unit_t / gain
            noise = self.noise((ceil_div(self.small, 2), mean.shape[1]), rng)
            noise = torch.cat([noise, -noise])[: self.small]  # in opposite pairs, for a steadier gradient
            log_scale = self.log_scales(mean + log_std.exp() * noise)
            side_nats = kl_nats(mean, log_std).sum()
            optimizer.zero_grad()
            variance = log_scale.detach().mul(-2).sigmoid_()  # `side_loss`'s slope, at a third of autograd's cost
            slope = (1 - variance).mul_(1 - t.square() * variance).mul_(self.detail / len(noise))
            torch.autograd.backward([side_nats, log_scale], [None, slope])
            optimizer.step()
            mean.data.clamp_(-3, 3)  # what the coder can hit
            log_std.data.clamp_(min=-3)
            if step % 3 == 0 and step < 0.85 * steps:
                gain = steered(gain, float(side_nats.detach() + self.nats(t, log_scale.detach())) / budget, 0.5)
        return mean.detach(), log_std.detach(), gain_of(gain_byte(gain))

    def code_side(self, t: Tensor, mean: Tensor, log_std: Tensor, count: int) -> tuple[bytes, np.ndarray]:
        """Of the best codes under q(h), the one that serves the image best."""
        blocks = layout.side_blocks(self.size, count)
        precision = (-2 * log_std).exp()
        linear, square = (term[0].cpu().numpy() for term in (mean * precision, (1 - precision) / 2))
        codes = blocks.search(linear, square, self.beam, keep=self.small**2)
        samples = np.stack([blocks.decode(code) for code in codes])
        best = int(self.side_loss(t, self.log_scales(torch.from_numpy(samples).to(t))).argmin())
        return codes[best], samples[best]

    def fit(self, t: Tensor, scale: Tensor, hint: Tensor, gain: float, rng: Generator) -> tuple[Tensor, float]:
        """Move the coefficients to be coded so that S makes the best of them. Also gives a sample's squared error."""
        variance = 1 / (1 + scale.square())
        share = 1 - variance  # of t that a sample of the posterior keeps
        steps = self.encoder.search.fit_steps * min(self.small, 4)
        velocity = torch.zeros_like(t)
        x = self.x[..., : self.size[0], : self.size[1]] / gain
        black, white = ((level - self.colour) / 255 / gain for level in (0.5, 254.5))
        floor = torch.where(x < black, 0, -math.inf)
        ceiling = torch.where(x > white, 0, math.inf)
        for step in range(steps):
            noise = share.sqrt() * self.noise(t.shape, rng)
            received = (share * t + noise).requires_grad_()
            error = (self.draw(received, hint) - x).clamp(floor, ceiling)  # beyond black and white is no error
            (gradient,) = torch.autograd.grad(error.square().sum() / 2, received)
            # Newton's step if S did nothing. The noise would then be all that varies, so it is taken out.
            velocity = FIT_MOMENTUM * velocity + gradient - noise + variance * t
            t = t - FIT_LR * (1 - step / steps) * velocity
        sample = self.draw(share * t + share.sqrt() * self.noise(t.shape, rng), hint) * (255 * gain) + self.colour
        return t, squared_error(sample[0].round().clamp(0, 255).cpu().numpy(), self.pixels)


def steered(gain: float, excess: float, speed: float) -> float:
    """Towards the gain at which the cost, now `excess` times the budget, meets it."""
    return min(max(gain * min(max(excess, 0.3), 3) ** speed, gain_of(0)), gain_of(255))


def best_spectra(means: np.ndarray) -> bytes:
    """For each plane (3, rows, columns), the byte whose scales code it best."""
    scales = layout.scale_of(layout.mean_levels(bytes(range(256)), *means.shape[1:]))  # (256, rows, columns)
    return bytes(real_loss(means[:, None], scales).reshape(3, 256, -1)[..., 1:].sum(2).argmin(1).tolist())


def best_escapes(t: np.ndarray, levels: np.ndarray, bytes_each: int, most: int) -> tuple[tuple[int, int], ...]:
    """The coefficients (n,) that gain more from a level of their own than it costs."""
    scales = layout.scale_of(levels)
    numbers = np.flatnonzero(t**2 > REACH**2 * (1 + scales**2))
    own = np.rint(8 * np.log(np.abs(t[numbers]))).astype(int).clip(0, layout.LEVELS - 1)
    gained = real_loss(t[numbers], scales[numbers]) - real_loss(t[numbers], layout.scale_of(own)) - bytes_each * BYTE
    return tuple((int(numbers[i]), int(own[i])) for i in np.argsort(-gained)[:most] if gained[i] > 0)


def real_loss(t: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Rate plus distortion in nats, with the error that stays where no candidate reaches."""
    variance = 1 + scales**2
    return (np.log(variance) + t**2 / variance + np.maximum(np.abs(t) - REACH * np.sqrt(variance), 0) ** 2) / 2
