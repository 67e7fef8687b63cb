"""The U-Net of the paper's appendix B."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import InputError


@dataclass(frozen=True)
class Architecture:
    """The defaults are the paper's CIFAR-10 network."""

    image_size: int = 32
    channels: int = 3
    widths: tuple[int, ...] = (128, 256, 256, 256)  # of each level, from the finest
    blocks: int = 2
    attention_levels: tuple[int, ...] = (1,)  # the middle always has attention
    groups: int = 32
    dropout: float = 0.1
    classes: tuple[str, ...] = ()  # label len(classes) means "no label"
    # Where imported networks differ from the paper's:
    frequency_shift: float = 1
    downsample_padding: int = 0  # 0 pads only below and to the right
    norm_eps: float = 1e-6
    head_width: int | None = None  # None is a single head
    image_width: int | None = None  # None is a square; otherwise `image_size` is the height

    def check(self) -> None:
        """Refuse sizes that the U-Net cannot have. Another network has rules of its own."""
        if not self.widths or self.widths[0] < 4 or self.widths[0] % 2 or any(w % self.groups for w in self.widths):
            raise InputError(
                f"--widths {self.widths} must be multiples of --groups {self.groups}, the first even and at least 4"
            )
        stride = 2 ** (len(self.widths) - 1)
        for flag, length in zip(("--image-size", "--image-width"), self.image_shape[1:], strict=True):
            if length % stride:
                raise InputError(
                    f"{flag} {length} does not suit {len(self.widths)} levels, which need a multiple of"
                    f" {stride}: use {math.ceil(length / stride) * stride}, or fewer --widths"
                )

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """(C, H, W)."""
        return self.channels, self.image_size, self.image_width or self.image_size

    @property
    def attention_at(self) -> tuple[int, ...]:
        """The heights of the feature maps that have attention. Each level halves them."""
        return tuple(self.image_size >> level for level in self.attention_levels)


def levels_at(resolutions: tuple[int, ...], image_size: int, levels: int) -> tuple[int, ...]:
    """The levels whose feature maps have one of these sides."""
    return tuple(level for level in range(levels) if image_size >> level in resolutions)


def best_layout(device: torch.device, is_compiled: bool = False) -> torch.memory_format:
    """The memory format for the U-Net's weights, which its activations follow.

    Convolutions like channels_last. But CUDA's group norm has no kernel for it, so unless the network is compiled,
    every norm would copy its input into the other layout, and the next convolution would copy it back.
    """
    return torch.channels_last if device.type != "cuda" or is_compiled else torch.contiguous_format


def _norm(width: int, arch: Architecture) -> nn.GroupNorm:
    return nn.GroupNorm(arch.groups, width, arch.norm_eps)


class Attention(nn.Module):
    """Self-attention over all positions, as a residual."""

    def __init__(self, width: int, arch: Architecture) -> None:
        super().__init__()
        self.heads = width // (arch.head_width or width)
        self.norm = _norm(width, arch)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) to the same shape."""
        B, C, H, W = x.shape
        tokens = self.norm(x).permute(0, 2, 3, 1)  # (B, H, W, C): no copy in channels_last
        q, k, v = self.qkv(tokens).reshape(B, H * W, 3, self.heads, -1).permute(2, 0, 3, 1, 4)  # (B, heads, HW, c)
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(B, H, W, C)
        return x + self.out(mixed).permute(0, 3, 1, 2)


class Block(nn.Module):
    """A residual block that is told the time, then attention if asked for."""

    def __init__(self, width_in: int, width: int, arch: Architecture, attention: bool) -> None:
        super().__init__()
        self.norm1 = _norm(width_in, arch)
        self.conv1 = nn.Conv2d(width_in, width, 3, padding=1)
        self.time = nn.Linear(4 * arch.widths[0], width)
        self.norm2 = _norm(width, arch)
        self.dropout = nn.Dropout(arch.dropout)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)
        self.shortcut = nn.Conv2d(width_in, width, 1) if width_in != width else nn.Identity()
        self.attention = Attention(width, arch) if attention else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        """x: (B, width_in, H, W); time: (B, D), the embedding of t and the label. Returns (B, width, H, W)."""
        h = self.conv1(F.silu(self.norm1(x))) + self.time(time)[:, :, None, None]
        h = self.conv2(self.dropout(F.silu(self.norm2(h))))
        return self.attention(h + self.shortcut(x))


class UNet(nn.Module):
    """Down through the levels and up again. Each block on the way up also gets an output from the way down."""

    frequencies: Tensor

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        arch.check()
        self.arch = arch
        base = arch.widths[0]
        deepest = arch.widths[-1]

        # t comes in as sines and cosines, like a position in a Transformer.
        exponents = -math.log(10_000) * torch.arange(base // 2) / (base // 2 - arch.frequency_shift)
        self.register_buffer("frequencies", exponents.exp(), persistent=False)
        self.time = nn.Sequential(nn.Linear(base, 4 * base), nn.SiLU(), nn.Linear(4 * base, 4 * base))
        self.label = nn.Embedding(len(arch.classes) + 1, 4 * base) if arch.classes else None
        self.stem = nn.Conv2d(arch.channels, base, 3, padding=1)

        # Blocks lie in flat lists in the order that they run: `blocks` a level going down, one more going up.
        self.down = nn.ModuleList()
        self.downsample = nn.ModuleList()
        skips = [base]  # the widths of the outputs that the way up will take
        for level, width in enumerate(arch.widths):
            for _ in range(arch.blocks):
                self.down.append(Block(skips[-1], width, arch, level in arch.attention_levels))
                skips.append(width)
            if level < len(arch.widths) - 1:
                self.downsample.append(nn.Conv2d(width, width, 3, stride=2, padding=arch.downsample_padding))
                skips.append(width)

        self.middle = nn.ModuleList()
        self.middle.append(Block(deepest, deepest, arch, attention=True))
        self.middle.append(Block(deepest, deepest, arch, attention=False))

        self.up = nn.ModuleList()
        current = deepest
        for level, width in reversed(list(enumerate(arch.widths))):
            for _ in range(arch.blocks + 1):
                self.up.append(Block(current + skips.pop(), width, arch, level in arch.attention_levels))
                current = width
        self.upsample = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for width in reversed(arch.widths[1:]))
        self.head = nn.Sequential(_norm(base, arch), nn.SiLU(), nn.Conv2d(base, arch.channels, 3, padding=1))
        self._initialise()

    def _initialise(self) -> None:
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                # Each residual branch, and the whole network, starts at about zero.
                gain = 1e-5 if name.endswith(("conv2", "attention.out", "head.2")) else 1.0
                matrices = 3 if name.endswith("qkv") else 1  # q, k and v are three layers in one
                for matrix in layer.weight.detach().chunk(matrices):
                    nn.init.xavier_uniform_(matrix, gain)
                nn.init.zeros_(layer.get_parameter("bias"))
        if self.label is not None:
            nn.init.zeros_(self.label.weight)  # so that labels can be added to a trained network

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        """x: (B, C, H, W); t and labels: (B,) integers. Returns the predicted noise or v, shaped like x."""
        angles = t[:, None] * self.frequencies
        time = self.time(torch.cat([angles.sin(), angles.cos()], dim=1))  # (B, 4 base)
        if self.label is not None:
            if labels is None:
                labels = torch.full_like(t, len(self.arch.classes), dtype=torch.long)
            time = time + self.label(labels)
        time = F.silu(time)  # what every block takes

        # The stem's own weights cannot tell the layout: with one input channel, the two are the same.
        middle_block: Any = self.middle[0]
        is_channels_last = not middle_block.conv1.weight.is_contiguous()
        h = self.stem(x).contiguous(memory_format=torch.channels_last if is_channels_last else torch.contiguous_format)
        skips = [h]
        for index, block in enumerate(self.down, 1):
            h = block(h, time)
            skips.append(h)
            levels_done, blocks_into_next = divmod(index, self.arch.blocks)
            if blocks_into_next == 0 and index < len(self.down):
                if not self.arch.downsample_padding:
                    h = F.pad(h, (0, 1, 0, 1))
                h = self.downsample[levels_done - 1](h)
                skips.append(h)
        for block in self.middle:
            h = block(h, time)
        for index, block in enumerate(self.up, 1):
            h = block(torch.cat([h, skips.pop()], dim=1), time)
            levels_done, blocks_into_next = divmod(index, self.arch.blocks + 1)
            if blocks_into_next == 0 and index < len(self.up):
                h = self.upsample[levels_done - 1](F.interpolate(h, scale_factor=2.0))
        return self.head(h)
