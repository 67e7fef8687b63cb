"""How one prior serves two purposes: the least squared error, or the best picture by eye.

The coding noise has variance 1 whatever is sent. So a coefficient is first divided by a step, which the context chooses
for its group of bands and its place. By eye the steps are small in flat and dark parts, and large where a texture hides
errors. A band has no step of its own: training would shrink a faint band's, until no packet could carry its values.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from models.codec.context.layers import squashed
from models.codec.latent.network import channels_last, conv

USUAL_GAIN = 0.04


class Aim(NamedTuple):
    """What each image of a batch is coded for. Those for PSNR come first, and the others are for the eye."""

    gain: Tensor  # (B, 1, 1, 1)
    for_psnr: int  # images

    @classmethod
    def of(cls, gain: float, by_eye: bool, device: torch.device | str = "cpu") -> "Aim":
        """For one image."""
        return cls(torch.full((1, 1, 1, 1), float(gain), device=device), 0 if by_eye else 1)

    @property
    def by_eye(self) -> Tensor:
        """(B, 1, 1, 1): 1 or 0."""
        return (torch.arange(len(self.gain), device=self.gain.device) >= self.for_psnr).float().view(-1, 1, 1, 1)

    def chosen(self, both: Tensor) -> Tensor:
        """(B or 1, 2 C, H, W) to (B, C, H, W): the first half for PSNR, or the second by eye."""
        for_psnr, for_eye = both.chunk(2, dim=1)
        return for_psnr * (1 - self.by_eye) + for_eye * self.by_eye


def about_exp(z: Tensor) -> Tensor:
    """Near to exp(z) up to |z| = 2, by operations that give the same on every machine."""
    root = (8 + z) / (8 - z)
    square = root * root
    return square * square


class Steps(NamedTuple):
    """For each coefficient of a level: (B, bands, rows, columns)."""

    sizes: Tensor
    logs: Tensor


class Tuning(nn.Module):
    """What a level adds to follow an `Aim`. Its bands come in groups of these sizes."""

    def __init__(self, width: int, groups: Sequence[int], block_side: int) -> None:
        super().__init__()
        self.groups = groups
        self.block_side = block_side
        self.of_aim = conv(5, width, start=0)
        self.to_steps = conv(width, 2 * len(groups), start=0)

    def cues(self, lowest: Tensor, aim: Aim) -> Tensor:
        """Features of the aim, and of each block's own colour. The context sees nothing else but contrasts."""
        colours = lowest * aim.gain * (2 / self.block_side)  # black to white is about -1.7 to 1.7
        coarseness = (aim.gain - USUAL_GAIN) / (aim.gain + USUAL_GAIN)
        planes = [plane.expand_as(colours[:, :1]) for plane in (coarseness, aim.by_eye)]
        return self.of_aim(channels_last(torch.cat([colours, *planes], dim=1)))

    def steps(self, features: Tensor, aim: Aim) -> Steps:
        """One for each place and group, within a factor of 5 of 1."""
        logs = squashed(2.5 * aim.chosen(self.to_steps(features).float())) / 2.5  # (B, groups, rows, columns)

        def spread(by_group: Tensor) -> Tensor:
            planes = by_group.permute(0, 2, 3, 1).split(1, dim=3)
            bands = [plane.expand(-1, -1, -1, count) for plane, count in zip(planes, self.groups, strict=True)]
            return torch.cat(bands, dim=3).permute(0, 3, 1, 2)

        return Steps(spread(about_exp(logs)), spread(logs))
