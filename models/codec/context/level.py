"""One level of the transform, sent in turns. Each turn's coefficients are predicted from all that came before.

A level's blocks are the squares of a chessboard, and its bands fall into groups, from low frequencies to high. First
come side latents, which say what the context cannot. Then turn k sends group k on the white squares, and group k - 1 on
the black ones, whose four neighbours have it by then. The last group goes on all squares at once.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.codec.context.chains import in_8_bits
from models.codec.context.layers import Bottleneck, Edges, QuickBottleneck, squashed
from models.codec.context.tuning import Aim, Tuning
from models.codec.latent.network import channels_last, conv, enlarged
from models.codec.latent.transform import BLOCK, PATCH

SIDE_LATENTS = 6  # of a block
LOG_SCALES = (-8, 10)
MOST_SIDE_LOG_SCALE = 2.5
FEW_BANDS = 20  # a turn with fewer can afford to show them to its neighbours directly, by a 3 x 3 kernel


class Received(NamedTuple):
    """What the decoder knows after a turn. All are (B, bands, rows, columns), and 0 where nothing was sent."""

    values: Tensor  # mu + a u
    relative: Tensor  # the values over the deviation that was expected, sqrt(1 + a^2)
    surprise: Tensor  # |a u| over that deviation


class Channel(Protocol):
    """What carries values to the decoder: noise in training, and bytes in a file."""

    def __call__(self, wanted: Tensor | None, log_scale: Tensor, shift: Tensor, mask: Tensor) -> Received:
        """Send `wanted` where `mask` is 1. The prior has a = exp(log_scale), and mu = shift sqrt(1 + a^2)."""


class Sent(NamedTuple):
    """A level after its last turn."""

    details: Tensor  # (B, bands, rows, columns), as received
    features: Tensor  # (B, width, rows, columns)
    side: Tensor | None  # the side latents that were wanted; the decoder does not know them
    steps: Tensor  # the coding noise in each detail, which is 1 unless the level is tuned


class SideEncoder(nn.Module):
    """The side latents for a level's coefficients, given what the decoder knows already. Only encoding uses it."""

    usual: Tensor

    def __init__(self, width: int, usual_log_scales: Tensor) -> None:
        super().__init__()
        bands = len(usual_log_scales)
        self.of_power = conv(bands, width // 2)
        self.of_features = conv(width, width // 2)
        self.mix = conv(width // 2, width // 2, 3)
        self.to_side = conv(width // 2, SIDE_LATENTS)
        self.shortcut = conv(bands, SIDE_LATENTS, start=0)
        self.register_buffer("usual", 0.7 * F.softplus(2 * usual_log_scales).view(-1, 1, 1), persistent=False)

    def forward(self, details: Tensor, features: Tensor) -> Tensor:
        power = details.square().log1p() - self.usual
        e = F.silu(self.of_power(power) + self.of_features(features))
        e = e + F.silu(self.mix(e))
        return 3 * (self.to_side(e) + self.shortcut(power)).float()


class Turn(nn.Module):
    """The layers round one turn: the prior of its bands, and what they add to the features."""

    def __init__(self, width: int, usual_log_scales: Tensor, tuned: bool) -> None:
        super().__init__()
        bands = len(usual_log_scales)
        to_prior = conv(width, 2 * bands, start=0.3)
        to_prior.weight.data[bands:] = 0
        to_prior.bias = nn.Parameter(torch.cat([usual_log_scales, torch.zeros(bands)]))
        self.to_prior = in_8_bits(to_prior, tuned)
        self.of_received = in_8_bits(conv(2 * bands, width, 3 if bands < FEW_BANDS else 1), tuned)
        self.block = QuickBottleneck(width) if tuned else Bottleneck(width)

    def forward(
        self, features: Tensor, channel: Channel, wanted: Tensor | None, mask: Tensor, log_steps: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The values as received, and the features that know them. Both kinds of value are in units of their steps."""
        log_scale, shift = self.to_prior(features).float().chunk(2, dim=1)
        if log_steps is not None:
            log_scale = log_scale - log_steps
        received = channel(wanted, log_scale.clamp(*LOG_SCALES), shift, mask)
        news = torch.cat([squashed(received.relative), received.surprise], dim=1)
        return received.values, self.block(features + self.of_received(news))


class Level(nn.Module):
    """The networks of one level. A block has n x n bands for each colour, of which the lowest is known beforehand.

    Band (i, j) lies in ring max(i, j). `brightness_groups` and `colour_groups` have the group of rings 1 to n - 1.
    """

    order: Tensor
    back: Tensor

    def __init__(self, width: int, brightness_groups: Sequence[int], colour_groups: Sequence[int], tuned: bool) -> None:
        super().__init__()
        block = QuickBottleneck if tuned else Bottleneck
        band = torch.arange(len(brightness_groups) + 1)
        is_fine = len(band) == BLOCK
        ring = torch.maximum(band[:, None], band).flatten()
        group = torch.tensor([[-1, *brightness_groups], [-1, *colour_groups], [-1, *colour_groups]])[:, ring].flatten()
        self.register_buffer("order", group.argsort(stable=True), persistent=False)  # the three lowest bands first
        self.register_buffer("back", self.order.argsort(), persistent=False)
        self.sizes = group[group >= 0].bincount().tolist()
        self.step = nn.Parameter(torch.ones(sum(self.sizes), 1, 1))  # the last filter repairs some bands better

        # Roughly a photo's log scales, as a start.
        frequency = (band[:, None] ** 2 + band**2).sqrt().flatten() + 0.3
        usual = torch.tensor([0, -1.8, -2.6])[:, None] - 1.4 * frequency.log() + (1.6 if is_fine else 3.2)
        usual = usual.flatten()[self.order[3:]]
        by_group = usual.split(self.sizes)

        self.edges = Edges(width // 2, stride=1, unit=32 if is_fine else 128)
        self.of_edges = in_8_bits(conv(width, width), tuned)
        if is_fine:
            self.of_above = conv(width, width)
            self.by_place = nn.Parameter(torch.zeros(width, PATCH // BLOCK, PATCH // BLOCK))
        self.first = block(width)
        self.side_encoder = SideEncoder(width, usual)
        self.to_side_prior = conv(width, SIDE_LATENTS, start=0.3)
        self.to_side_prior.bias = nn.Parameter(torch.ones(SIDE_LATENTS))
        self.of_side = conv(SIDE_LATENTS, width, 3)
        self.after_side = block(width)
        self.turns = nn.ModuleList(Turn(width, torch.cat(by_group[pair]), tuned) for pair in self.pairs())
        self.tuning = Tuning(width, self.sizes, BLOCK if is_fine else PATCH) if tuned else None

    def pairs(self) -> list[slice]:
        """The groups of each turn."""
        return [slice(max(turn - 1, 0), turn + 1) for turn in range(len(self.sizes))]

    def details(self, t: Tensor) -> Tensor:
        """All bands but the lowest, by group and in units of their steps."""
        return channels_last(t.index_select(1, self.order[3:])) / self.step

    def joined(self, lowest: Tensor, details: Tensor) -> Tensor:
        """The inverse of `details`."""
        return torch.cat([lowest, details * self.step], dim=1).contiguous().index_select(1, self.back)

    def forward(
        self,
        lowest: Tensor,
        above: Tensor | None,
        channel: Channel,
        details: Tensor | None,
        side: Tensor | None,
        aim: Aim,
    ) -> Sent:
        """Send `details`, after the side latents `side` or else the encoder's own. The decoder has neither.

        `lowest` is (B, 3, rows, columns), as received, and `above` the features of the coarser level if there is one.
        """
        edges = squashed(self.edges(lowest) / 4)
        features = self.of_edges(torch.cat([edges, edges.abs()], dim=1))
        if above is not None:
            features = features + enlarged(self.of_above(above)) + self.by_place.repeat(1, *above.shape[2:])
        if self.tuning:
            features = features + self.tuning.cues(lowest, aim)
        features = self.first(features)

        if side is None and details is not None:
            side = self.side_encoder(details, features)
        log_scale = self.to_side_prior(features).float().clamp(LOG_SCALES[0], MOST_SIDE_LOG_SCALE)
        h = channel(side, log_scale, torch.zeros_like(log_scale), torch.ones_like(log_scale[:1])).values
        features = self.after_side(features + self.of_side(h / 4))

        if not self.tuning:
            return Sent(*self.in_turns(features, channel, details, None), side, h.new_ones(()))
        steps = self.tuning.steps(features, aim)
        in_steps = None if details is None else details / steps.sizes
        received, features = self.in_turns(features, channel, in_steps, steps.logs)
        return Sent(received * steps.sizes, features, side, steps.sizes.detach())

    def in_turns(
        self, features: Tensor, channel: Channel, details: Tensor | None, log_steps: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The details as received, and the features after the last turn."""
        rows, columns = (torch.arange(side, device=features.device) for side in features.shape[2:])
        black = ((rows[:, None] + columns) % 2).float()
        by_group = None if details is None else details.split(self.sizes, dim=1)
        received: list[Tensor] = []
        for turn, pair in zip(self.turns, self.pairs(), strict=True):
            wanted = None if by_group is None else torch.cat(by_group[pair], dim=1)
            bands = slice(sum(self.sizes[: pair.start]), sum(self.sizes[: pair.stop]))
            own_steps = None if log_steps is None else log_steps[:, bands]
            values, features = turn(features, channel, wanted, self.mask(pair, black), own_steps)
            *rest_of_older, newer = values.split(self.sizes[pair], dim=1)
            if rest_of_older:
                received[-1] = received[-1] + rest_of_older[0]
            received.append(newer)
        return torch.cat(received, dim=1), features

    def mask(self, pair: slice, black: Tensor) -> Tensor:
        """(1, bands, rows, columns): 1 where the turn with these groups sends."""
        *older, newer = self.sizes[pair]
        on_newer = torch.ones_like(black) if pair.stop == len(self.sizes) else 1 - black
        planes = [black[..., None].expand(-1, -1, sum(older)), on_newer[..., None].expand(-1, -1, newer)]
        return torch.cat(planes, dim=2)[None].permute(0, 3, 1, 2)
