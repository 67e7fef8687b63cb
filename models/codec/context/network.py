"""The context model's networks, and the cost of an image under them.

As in the latent model, an image is centred and divided by its *gain*, so that the coding noise has variance 1. Then
    t = T(x + A(x))                           coefficients: of 8 x 8 blocks, of 32 x 32 patches, and the patches' means
    mu, a = context(all sent so far)          a mean and a scale for each, turn by turn: see level.py
    u ~ q(u) = N(s^2 a (t - mu), s^2)         with s^2 = 1 / (1 + a^2): the exact posterior of t = mu + a u + noise
    decoded = S(T^-1(mu + a u))
Only u is coded, and its prior is N(0, I). Side latents are sent like coefficients, but only the context reads them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.codec.context.chains import Chain
from models.codec.context.layers import Correction, LastFilter, QuickFilter, squashed
from models.codec.context.level import Channel, Level, Received
from models.codec.context.tuning import Aim, about_exp
from models.codec.latent.network import coefficient_nats, in_fp32
from models.codec.latent.transform import BLOCK, PATCH, Transform, lapped

ACROSS = PATCH // BLOCK  # blocks in a side of a patch


class Latents(NamedTuple):
    """What the encoder wants the decoder to have. The decoder itself has `Latents()`."""

    coarse: Tensor | None = None  # (B, 45, H/32, W/32)
    fine: Tensor | None = None  # (B, 189, H/8, W/8)
    coarse_side: Tensor | None = None  # if None, the side encoder's
    fine_side: Tensor | None = None


class Delivery(NamedTuple):
    """Both levels, after their last turns."""

    blocks: Tensor  # (B, 192, H/8, W/8): the coefficients as received
    features: Tensor  # of the context
    wanted: Latents  # with its side latents
    steps: tuple[Tensor, Tensor]  # of the coarse and of the fine latents


class NoisyChannel:
    """Gives a sample of the posterior, as a perfect coder would, and adds up its KL in `nats` (B,).

    `noise` is (B, n), standard normal, and each call uses up a part of it.
    """

    def __init__(self, noise: Tensor) -> None:
        self.noise = noise
        self.used = 0
        self.nats = noise.new_zeros(len(noise))

    def noise_like(self, x: Tensor) -> Tensor:
        """The next numbers, in the shape of x and with its channels last."""
        batch, channels, rows, columns = x.shape
        start = self.used
        self.used += channels * rows * columns
        return self.noise[:, start : self.used].view(batch, rows, columns, channels).permute(0, 3, 1, 2)

    def __call__(self, wanted: Tensor | None, log_scale: Tensor, shift: Tensor, mask: Tensor) -> Received:
        """As `Channel`."""
        assert wanted is not None
        deviation = (F.softplus(2 * log_scale) / 2).exp()  # sqrt(1 + a^2)
        mean = shift * deviation
        nats, variance = coefficient_nats(wanted - mean, log_scale)
        self.nats = self.nats + (nats * mask).sum((1, 2, 3))

        share = 1 - variance  # a u = share (t - mu) + sqrt(share) noise
        a_u = (share * (wanted - mean) + (share + 1e-9).sqrt() * self.noise_like(wanted)) * mask
        values = mean * mask + a_u
        return Received(values, values / deviation, a_u.abs() / deviation)


class ContextNet(nn.Module):
    """All of the codec's networks. The equations are at the top of this file."""

    tuned = False

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.transform = Transform()  # T
        self.before = Correction(width // 6, 1)  # A
        self.coarse = Level(width, brightness_groups=(0, 1, 1), colour_groups=(1, 2, 2), tuned=self.tuned)
        self.fine = Level(
            width, brightness_groups=(0, 1, 2, 3, 4, 5, 5), colour_groups=(2, 3, 4, 6, 6, 6, 6), tuned=self.tuned
        )
        self.after = LastFilter(width, depth)  # S

    def mean_steps(self, aim: Aim) -> Tensor:
        """The steps of the patches' means."""
        return torch.ones_like(aim.gain)

    def filtered(self, y: Tensor, features: Tensor, aim: Aim) -> Tensor:
        """S: from the received pictures to the decoded ones."""
        return self.after(y, features)

    def kernels(self) -> list[nn.Parameter]:
        """The weights that Muon trains: those that touch neither a side latent nor a prior."""
        for_adam = ("to_prior", "to_side", "of_side", "shortcut", "by_place", "tuning", "by_colour")
        named = self.named_parameters()
        return [kernel for name, kernel in named if kernel.dim() == 4 and not any(part in name for part in for_adam)]

    def latents(self, t: Tensor, coarse_stages: Tensor, aim: Aim) -> tuple[Tensor, Latents]:
        """The blocks' coefficients (B, 192, H/8, W/8) as the patches' means (B, 3, H/32, W/32), and the rest."""
        of_patches = F.pixel_unshuffle(lapped(t[:, :: BLOCK**2], coarse_stages), ACROSS)
        means = of_patches[:, :: ACROSS**2] / self.mean_steps(aim)
        return means, Latents(self.coarse.details(of_patches), self.fine.details(t))

    def send(
        self, means: Tensor, wanted: Latents, channel: Channel, to_block_means: Callable[[Tensor], Tensor], aim: Aim
    ) -> Delivery:
        """Send both levels, given the patches' `means` as received. `to_block_means` inverts the coarse transform."""
        means = means * self.mean_steps(aim)
        coarse = self.coarse(means, None, channel, wanted.coarse, wanted.coarse_side, aim)
        block_means = to_block_means(F.pixel_shuffle(self.coarse.joined(means, coarse.details), ACROSS))
        fine = self.fine(block_means, coarse.features, channel, wanted.fine, wanted.fine_side, aim)
        wanted = wanted._replace(coarse_side=coarse.side, fine_side=fine.side)
        blocks = self.fine.joined(block_means, fine.details)
        return Delivery(blocks, fine.features, wanted, (coarse.steps, fine.steps))

    @staticmethod
    def noise_size(rows: int, columns: int) -> int:
        """Enough normal numbers for a sample, for so many pixels. Most bands are in two turns, and draw in both."""
        return 5 * math.prod((rows, columns))

    def forward(self, x: Tensor, noise: Tensor, aim: Aim | None = None) -> tuple[Tensor, Tensor]:
        """A decoded sample of each image (B, 3, H, W), and its KL in nats (B,). `noise` is (B, `noise_size`).

        No network decides the scales of the patches' means, so only what their steps add to their cost is counted.
        """
        aim = aim or Aim.of(1, False, x.device)  # only a tuned network looks at it
        channel = NoisyChannel(noise)
        filtered = self.before(x)
        with in_fp32(x):
            colour, fine, coarse = self.transform()
            means, wanted = self.latents(to_blocks(filtered, colour, fine), coarse, aim)
        sent = self.send(means + channel.noise_like(means), wanted, channel, lambda y: unlapped(y, coarse), aim)
        of_means = -self.mean_steps(aim).log().expand_as(means).sum((1, 2, 3))
        return self.filtered(to_picture(sent.blocks, colour, fine), sent.features, aim), channel.nats + of_means


class TunedNet(ContextNet):
    """A `ContextNet` that follows an `Aim` (tuning.py), and is made for a fast decoder (chains.py)."""

    tuned = True

    def __init__(self, width: int, depth: int) -> None:
        super().__init__(width, depth)
        self.quick = QuickFilter(width, depth)
        self.by_colour = nn.Parameter(torch.zeros(1, 2 * 3, 1, 1))

    def mean_steps(self, aim: Aim) -> Tensor:
        """(B, 3, 1, 1)."""
        return about_exp(squashed(aim.chosen(self.by_colour)))

    def filtered(self, y: Tensor, features: Tensor, aim: Aim) -> Tensor:
        """The eye is content with the quick filter. For PSNR the slow one follows, and about doubles the time."""
        y = self.quick(y, features)
        count = aim.for_psnr
        return torch.cat([self.after(y[:count], features[:count]), y[count:]]) if count else y

    def start_from(self, other: ContextNet) -> None:
        """Take over all the weights that another has."""
        for name, chain in self.named_modules():
            theirs = dict(other.named_modules()).get(name.removesuffix(".chain"))
            if isinstance(chain, Chain) and theirs:
                for conv, source in zip(chain.convs, _convolutions(theirs), strict=True):
                    conv.load_state_dict(source.state_dict())
        self.load_state_dict(other.state_dict(), strict=False)


def _convolutions(module: nn.Module) -> list[nn.Conv2d]:
    return [part for part in module.modules() if isinstance(part, nn.Conv2d)]


def to_blocks(x: Tensor, colour: Tensor, stages: Tensor) -> Tensor:
    """Pictures (B, 3, H, W) to their blocks' coefficients (B, 192, H/8, W/8)."""
    planes = (colour.T @ x.flatten(2)).view(x.shape)
    return F.pixel_unshuffle(lapped(planes, stages), BLOCK)


def to_picture(t: Tensor, colour: Tensor, stages: Tensor) -> Tensor:
    """The inverse of `to_blocks`."""
    planes = unlapped(F.pixel_shuffle(t, BLOCK), stages)
    with in_fp32(t):
        return (colour @ planes.flatten(2)).view(planes.shape)


def unlapped(planes: Tensor, stages: Tensor) -> Tensor:
    """The inverse of `lapped`, in full precision."""
    with in_fp32(planes):
        return lapped(planes, stages, inverse=True)
