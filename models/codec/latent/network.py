"""The networks that all images share, and the cost of an image under them.

An image is centred and divided by its *gain*, so that the coding noise has variance 1 at any rate. Then
    t = T(x + A(x))                       coefficients
    h ~ q(h | t),  a = exp(scales(h))     side latents, and from them a scale for each coefficient
    u ~ q(u) = N(s^2 a t, s^2)            with s^2 = 1 / (1 + a^2): the exact posterior of t = a u + noise
    decoded = y + S(y),  y = T^-1(a u)
Only h and u are coded. Their priors are N(0, I).
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.codec.latent.transform import BANDS, BLOCK, PATCH, Transform, analyse, is_detail, synthesise
from models.inr.candidates import kl_nats

PER_BLOCK = 6  # side latents
PER_PATCH = 8
ACROSS = PATCH // BLOCK  # blocks in a side of a patch
LOG_SCALES = (-8, 10)
MOST_EDGE = 16  # of a filter's first activations: far beyond its training, it then does little harm


def conv(inputs: int, outputs: int, size: int = 1, start: float = 1.0) -> nn.Conv2d:
    """A convolution that keeps the size. Its first weights are torch's times `start`."""
    layer = nn.Conv2d(inputs, outputs, size, padding=size // 2)
    for parameter in layer.parameters():
        parameter.data *= start
    return layer


def enlarged(x: Tensor) -> Tensor:
    """ACROSS times the rows and columns, by repeating each value."""
    return F.interpolate(x, scale_factor=ACROSS)


def channels_last(x: Tensor) -> Tensor:
    """The same tensor in the layout that convolutions are fastest in."""
    return x.contiguous(memory_format=torch.channels_last)


def usual_log_scales() -> Tensor:
    """(192,): roughly a photo's, as a start."""
    band = torch.arange(BLOCK)
    frequency = (band[:, None] ** 2 + band**2).sqrt().flatten() + 0.3
    return (torch.tensor([1.8, 0, -1])[:, None] - 1.4 * frequency.log()).flatten()


class Filter(nn.Module):
    """x plus a correction, which starts as 0 and is computed at half the resolution."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(12, width, 3)
        self.last = conv(width, 12, 3, start=0)
        self.layers = nn.ModuleList(conv(width, width, 3) for _ in range(depth))

    def edge_kernel(self) -> Tensor:
        """It adds up to 0 for each colour, so a flat area gives the same at any brightness."""
        kernel = self.first.weight.unflatten(1, (3, 4))
        return (kernel - kernel.mean((2, 3, 4), keepdim=True)).flatten(1, 2) / 4

    def forward(self, x: Tensor, hint: Tensor | None = None) -> Tensor:
        padded = F.pad(F.pixel_unshuffle(x, 2), (1, 1, 1, 1), mode="replicate")  # (B, 12, H/2 + 2, W/2 + 2)
        v = F.conv2d(channels_last(padded), self.edge_kernel(), self.first.bias)
        v = F.hardtanh(v if hint is None else v + enlarged(hint), 0, MOST_EDGE)
        for layer in self.layers:
            v = v + F.relu_(layer(v))
        return x + F.pixel_shuffle(self.last(v), 2)


class SideEncoder(nn.Module):
    """q(h | t) without iteration."""

    usual: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = conv(BANDS, width)
        self.mix = conv(width, width, 3)
        self.by_block = conv(width, 2 * PER_BLOCK)
        self.shortcut = conv(BANDS, 2 * PER_BLOCK, start=0)
        self.by_patch = conv(width + BANDS, 2 * PER_PATCH)
        self.register_buffer("usual", 0.7 * F.softplus(2 * usual_log_scales()).view(-1, 1, 1), persistent=False)

    def forward(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log deviation of h, each (B, n): first the blocks' latents, then the patches'."""
        power = channels_last((t.square() * is_detail(t)).log1p() - self.usual)
        e = F.silu(self.first(power))
        e = e + F.silu(self.mix(e))
        of_blocks = self.by_block(e) + self.shortcut(power)
        of_patches = self.by_patch(F.avg_pool2d(torch.cat([e, power], 1), ACROSS))
        both = torch.cat([of_blocks.reshape(len(t), 2, -1), of_patches.reshape(len(t), 2, -1)], dim=2)
        mean, spread = both.float().unbind(1)
        return mean, spread / 2 - 1


class Scales(nn.Module):
    """The hyperprior's decoder: from side latents to the scale of every coefficient."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.by_block = conv(PER_BLOCK, width, 3)
        self.by_patch = conv(PER_PATCH, width)
        self.by_place = nn.Parameter(torch.zeros(width, ACROSS, ACROSS))
        self.hidden = conv(width, width)
        self.last = conv(2 * width, BANDS, start=0.3)
        self.last.bias = nn.Parameter(usual_log_scales())
        self.hint = conv(width, width, start=0)

    def forward(self, h: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        """From h (B, n), for so many blocks: log a (B, 192, rows, columns), and what S should know of each block."""
        patches = (rows // ACROSS, columns // ACROSS)
        split = PER_BLOCK * rows * columns
        fine = h[:, :split].unflatten(1, (-1, rows, columns))
        coarse = h[:, split:].unflatten(1, (-1, *patches))
        f1 = self.by_block(channels_last(fine)) + enlarged(self.by_patch(coarse)) + self.by_place.repeat(1, *patches)
        f2 = F.silu(self.hidden(F.silu(f1)))
        return self.last(torch.cat([f1, f2], 1)).float().clamp(*LOG_SCALES), self.hint(f2)


def coefficient_nats(t: Tensor, log_scale: Tensor) -> tuple[Tensor, Tensor]:
    """KL(q(u) | N(0, 1)) for each coefficient, and s^2."""
    log_precision = F.softplus(2 * log_scale)
    variance = (-log_precision).exp()
    return (log_precision + (t.square() * variance - 1) * (1 - variance)) / 2, variance


def in_fp32(like: Tensor) -> Any:
    """A context that turns autocast off on this tensor's device."""
    return torch.autocast("cuda" if like.is_cuda else "cpu", enabled=False)


class LatentNet(nn.Module):
    """All of the codec's networks. The equations are at the top of this file."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.transform = Transform()  # T
        self.side = SideEncoder(width)
        self.scales = Scales(width)
        self.before = Filter(width // 2, 1)  # A
        self.after = Filter(width, depth)  # S

    def kernels(self) -> list[nn.Parameter]:
        """The weights that Muon trains: those that touch neither a latent nor a scale."""
        layers = [*self.before.modules(), *self.after.modules(), self.side.first, self.side.mix]
        layers += [self.scales.hidden, self.scales.hint]
        return [layer.weight for layer in layers if isinstance(layer, nn.Conv2d)]  # type: ignore[misc]

    @staticmethod
    def noise_size(rows: int, columns: int) -> int:
        """How many normal numbers a sample of u and h takes, for so many pixels."""
        return 3 * rows * columns + side_size(rows, columns)

    def forward(self, x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A decoded sample of each image (B, 3, H, W), and its KL in nats (B,). `noise` is (B, `noise_size`).

        The patches' means arrive with the usual noise, and cost nothing here: no network decides their scales.
        """
        for_u, for_h = noise.split([x[0].numel(), noise.shape[1] - x[0].numel()], dim=1)
        filtered = self.before(x)
        with in_fp32(x):
            matrices = self.transform()
            t = analyse(filtered, *matrices)
        mean, log_std = self.side(t)
        log_scale, hint = self.scales(mean + log_std.exp() * for_h, *t.shape[2:])
        nats, variance = coefficient_nats(t, log_scale)
        detail = is_detail(t)
        share = 1 - variance * detail  # a u = share t + sqrt(share) noise
        with in_fp32(x):
            y = synthesise(share * t + (share + 1e-9).sqrt() * for_u.view(t.shape), *matrices)
        return self.after(y, hint), (nats * detail).sum((1, 2, 3)) + kl_nats(mean, log_std).sum(1)


def side_size(rows: int, columns: int) -> int:
    """The length of h, for so many pixels."""
    return rows * columns // PATCH**2 * (PER_BLOCK * ACROSS**2 + PER_PATCH)
