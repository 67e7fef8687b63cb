"""One region's latents: as the networks first give them, and after a few steps of gradient descent."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from models.codec.context import packets
from models.codec.context.decoder import GREY, split_turn
from models.codec.context.level import SIDE_LATENTS, Received
from models.codec.context.network import ContextNet, Delivery, Latents, NoisyChannel, to_blocks, to_picture, unlapped
from models.codec.context.regions import Region
from models.codec.context.tuning import Aim
from models.codec.eye import distortion_by_eye
from models.codec.latent import layout
from models.codec.latent.encoder import BYTE, best_spectra
from models.codec.latent.transform import BLOCK, PATCH, dct

# For one step. They grow with the cube root of the steps, up to twice these.
FIT_LR = 0.25
SIDE_LR = 0.4
MOST_GRADIENT = 1.0
FIT_PIXELS = 512 * 768  # that are fitted at a time. The backward pass takes 1.5 kB for each.

# The errors that a packet leaves uncorrected. Training has no corrections, so each one is a surprise that throws the
# later turns' priors off, and only a large one pays. A side latent whose scale is small means nothing at any size.
TURN_TOLERANCE = 12.0
SIDE_TOLERANCE = math.inf

Autocast = Callable[[], AbstractContextManager[Any]]


class CountingChannel(NoisyChannel):
    """Also lists what each turn's packet would need, in nats, and adds up the squared error that it would leave."""

    def __init__(self, noise: Tensor) -> None:
        super().__init__(noise)
        self.needs: list[float] = []
        self.tolerances: list[float] = []
        self.error = 0.0

    def __call__(self, wanted: Tensor | None, log_scale: Tensor, shift: Tensor, mask: Tensor) -> Received:
        """As `Channel`."""
        levels, _, left = split_turn(wanted, log_scale, shift, mask)
        assert wanted is not None and left is not None
        is_side = wanted.shape[1] == SIDE_LATENTS
        self.tolerances.append(SIDE_TOLERANCE if is_side else TURN_TOLERANCE)
        self.needs.append(sum(packets.needed_nats(left, levels, self.tolerances[-1])) + 2 * BYTE)
        received = super().__call__(wanted, log_scale, shift, mask)
        if not is_side:
            self.error += float((received.values - wanted * mask).square().sum())
        return received


class FittingChannel(NoisyChannel):
    """Also adds up a control variate: a term whose gradient is 0 on average, and cancels most of the noise's."""

    control: Tensor | float = 0

    def __call__(self, wanted: Tensor | None, log_scale: Tensor, shift: Tensor, mask: Tensor) -> Received:
        """As `Channel`."""
        start = self.used
        received = super().__call__(wanted, log_scale, shift, mask)
        if wanted is not None and wanted.shape[1] != SIDE_LATENTS:
            self.used = start  # to see the same noise again
            noise = (torch.sigmoid(2 * log_scale) + 1e-9).sqrt() * self.noise_like(wanted) * mask
            self.control = self.control + (noise.detach() * (received.values - noise)).sum()
        return received


@dataclass(frozen=True)
class Noise:
    """Standard normal numbers. Windows of one pool serve, and cost far less than new draws."""

    pool: Tensor
    rng: Generator

    def __call__(self) -> Tensor:
        """(1, n), enough for a sample of any region."""
        count = len(self.pool) // 2
        start = int(torch.randint(count, (), generator=self.rng))
        return self.pool[None, start : start + count]


class Part:
    """A region of an image, in units of a gain, and the latents that stand for it."""

    @torch.no_grad()
    def __init__(
        self,
        net: ContextNet,
        pixels: Tensor,
        region: Region,
        gain: float,
        by_eye: bool,
        noise: Noise,
        autocast: Autocast,
    ) -> None:
        self.net = net
        self.gain = gain
        self.by_eye = by_eye
        self.aim = Aim.of(gain, by_eye, noise.pool.device)
        self.noise = noise
        self.autocast = autocast
        self.colour, self.fine, self.coarse = net.transform()
        outer = region.with_margin(pixels.shape[1:])
        self.inside = region.within(outer)
        self.x = (outer.pixels(pixels)[None].to(self.colour) - GREY) / (255 * gain)  # with its margin
        with autocast():
            filtered = net.before(self.x)
        self.means, self.wanted = net.latents(self.analyse(filtered), self.coarse, self.aim)

        # The patches' means go through a DCT, and three bytes say how that falls off.
        down, across = (dct(side) for side in region.patches)
        self.spectrum = (down.T @ self.means[0].cpu().double() @ across).float().numpy()
        self.spectra = best_spectra(self.spectrum)
        levels = layout.mean_levels(self.spectra, *region.patches)
        of_means = sum(packets.needed_nats(self.spectrum.ravel(), levels.ravel())) + 5 * BYTE

        channel = CountingChannel(noise())
        self.wanted = self.send(self.means, self.wanted, channel).wanted  # with its side latents
        self.needs = [of_means, *channel.needs]  # about the nats of each packet
        self.tolerances = [packets.TOLERANCE, *channel.tolerances]
        self.error = channel.error + self.spectrum.size  # that a perfect coder would leave, squared

    def analyse(self, x: Tensor) -> Tensor:
        """From a picture with its margin, the region's coefficients as the whole image has them."""
        return self.inside.blocks(to_blocks(x, self.colour, self.fine))

    def send(self, means: Tensor, wanted: Latents, channel: NoisyChannel) -> Delivery:
        """As `ContextNet.send`, with the means received through the channel too."""
        means = means + channel.noise_like(means)
        with self.autocast():
            return self.net.send(means, wanted, channel, lambda y: unlapped(y, self.coarse), self.aim)

    def fit(self, steps: int) -> None:
        """Move the latents down the gradient of distortion plus rate, through the context and the last filter."""
        t = self.analyse(self.x)
        rows, columns = (side * BLOCK for side in t.shape[2:])
        band = FIT_PIXELS // columns // (2 * PATCH) * (2 * PATCH)  # pairs of patches keep the chessboard's colours

        def in_bands(values: Tensor) -> tuple[Tensor, ...]:
            return values.split(band * values.shape[2] // rows, dim=2)

        latents = [in_bands(latent) for latent in self.wanted if latent is not None]
        bands = zip(in_bands(t), in_bands(self.means), *latents, strict=True)
        fitted = [self._fit_band(blocks, means, Latents(*wanted), steps) for blocks, means, *wanted in bands]
        self.wanted = Latents(*(torch.cat(parts, dim=2) for parts in zip(*fitted, strict=True)))

    @torch.enable_grad()
    def _fit_band(self, blocks: Tensor, means: Tensor, wanted: Latents, steps: int) -> list[Tensor]:
        # The band by itself, as a picture whose own transform gives its coefficients. Only its rim differs.
        x = to_picture(blocks, self.colour, self.fine)
        black, white = ((level - GREY) / (255 * self.gain) for level in (0.5, 254.5))
        floor = torch.where(x < black, 0, -math.inf)
        ceiling = torch.where(x > white, 0, math.inf)

        coarse, fine, *sides = (latent.clone().requires_grad_() for latent in wanted if latent is not None)
        # A coefficient's loss has a curvature of about 1 in units of its step, so plain descent suits it.
        # A side latent's varies.
        optimizers = [
            torch.optim.SGD([coarse, fine]),
            torch.optim.Adam(sides, betas=(0.5, 0.9), eps=1),
        ]
        for step in range(steps):
            channel = FittingChannel(self.noise())
            sent = self.send(means, Latents(coarse, fine, *sides), channel)
            y = to_picture(sent.blocks, self.colour, self.fine)
            with self.autocast():
                decoded = self.net.filtered(y, sent.features, self.aim)
            error = (decoded - x).clamp(floor, ceiling)  # beyond black and white is no error
            if self.by_eye:
                distortion = x[0, 0].numel() * distortion_by_eye(x, x + error, self.aim.gain).sum()
            else:
                distortion = error.square().sum() / 2
            (distortion + channel.nats.sum() - channel.control).backward()

            for latent, unit in zip((coarse, fine), sent.steps, strict=True):
                assert latent.grad is not None
                # Where later turns are predicted from a coefficient, as along an edge, its curvature is far above 1.
                latent.grad.mul_(unit).clamp_(-MOST_GRADIENT, MOST_GRADIENT).mul_(unit)
            for optimizer, lr in zip(optimizers, (FIT_LR, SIDE_LR), strict=True):
                optimizer.param_groups[0]["lr"] = lr * min(steps ** (1 / 3), 2) * (1 - step / steps)
                optimizer.step()
                optimizer.zero_grad()
        return [latent.detach() for latent in (coarse, fine, *sides)]
