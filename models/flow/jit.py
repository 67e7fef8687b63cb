"""JiT's network: a vision transformer on large patches, told the time and the class through its norms."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import InputError

TIME_FEATURES = 256


@dataclass(frozen=True)
class Shapes:
    """What the data decides about a network. With latents, the sizes are theirs."""

    image_size: int
    channels: int
    classes: tuple[str, ...] = ()
    image_width: int | None = None  # None is a square; otherwise `image_size` is the height

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """(C, H, W)."""
        return self.channels, self.image_size, self.image_width or self.image_size


def frequencies(count: int) -> Tensor:
    """From 1 down towards 1 / 10,000, as in the first transformer."""
    return 10_000 ** -(torch.arange(count) / count)


def position_angles(rows: int, columns: int, count: int) -> Tensor:
    """(rows * columns, count). Half of a patch's angles grow with its row, and half with its column."""
    places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))  # (T, 2): each patch's row and column
    return (places[:, :, None] * frequencies(count // 2)).flatten(1)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions: feature i and feature i + d / 2 of x (..., d) turn together. `sin`'s first half is negated."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin)


class RMSNorm(nn.Module):
    """In fp32, also under autocast."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, gain: Tensor | float = 1.0) -> Tensor:
        """(..., width) to the same. `gain` multiplies the learned one, which saves a pass over x."""
        return F.rms_norm(x.float(), x.shape[-1:], eps=1e-6) * (self.weight * gain)


class Block(nn.Module):
    """Attention and a SwiGLU. The condition shifts and scales the input of each, and gates its output (adaLN)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        hidden = int(2 / 3 * 4 * width)  # so that three matrices cost what a plain MLP's two do
        self.heads = heads
        self.modulation = nn.Linear(width, 6 * width)
        self.attention_norm = RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.q_norm = RMSNorm(width // heads)
        self.k_norm = RMSNorm(width // heads)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = RMSNorm(width)
        self.mlp_gate = nn.Linear(width, hidden)
        self.mlp_in = nn.Linear(width, hidden)
        self.mlp_out = nn.Linear(hidden, width)

    def forward(self, x: Tensor, condition: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """x: (B, T, width); condition: (B, 1, width); cos and sin: (T, 1, d)."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition).chunk(6, dim=2)

        qkv = self.qkv(self.attention_norm(x, 1 + scale).add_(shift))
        q, k, v = qkv.unflatten(2, (3, self.heads, -1)).unbind(2)  # each (B, T, heads, d)
        q = rotated(self.q_norm(q), cos, sin).type_as(v)
        k = rotated(self.k_norm(k), cos, sin).type_as(v)
        attended = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        attended = self.attention_out(attended.transpose(1, 2).flatten(2))
        x = x.addcmul(gate, attended)  # x + gate * attended, in one pass over memory

        h = self.mlp_norm(x, 1 + mlp_scale).add_(mlp_shift)
        return x.addcmul(mlp_gate, self.mlp_out(F.silu(self.mlp_gate(h)) * self.mlp_in(h)))


class JiT(nn.Module):
    """The defaults are the paper's B/16. `more_channels` come in beside the image's, as a second image's would."""

    positions: Tensor
    cos: Tensor
    sin: Tensor
    time_frequencies: Tensor

    def __init__(
        self,
        shapes: Shapes,
        patch: int = 16,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        bottleneck: int = 128,
        class_tokens: int = 32,
        more_channels: int = 0,
    ) -> None:
        super().__init__()
        channels, image_height, image_width = shapes.image_shape
        if image_height % patch or image_width % patch:
            raise InputError(f"--patch {patch} must divide the sides of the data, {image_height} and {image_width}")
        if width % (4 * heads):
            raise InputError(f"--width {width} must be a multiple of 4 x --heads {heads}, for the rotary positions")
        self.patch = patch
        self.first_with_class_tokens = depth // 3  # the paper's 4 of 12, 8 of 24 and 10 of 32

        # A patch goes in through a linear bottleneck, which helps though it loses most of a large patch.
        self.narrow = nn.Linear((channels + more_channels) * patch**2, bottleneck, bias=False)
        self.widen = nn.Linear(bottleneck, width)
        self.time_in = nn.Linear(TIME_FEATURES, width)
        self.time_out = nn.Linear(width, width)
        self.label = nn.Embedding(len(shapes.classes) + 1, width)  # the last is "no class"
        self.class_positions = nn.Parameter(torch.empty(class_tokens, width))
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.modulation = nn.Linear(width, 2 * width)
        self.norm = RMSNorm(width)
        self.head = nn.Linear(width, channels * patch**2)
        self._initialise()

        rows = image_height // patch
        columns = image_width // patch
        angles = position_angles(rows, columns, width // 2)
        self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], dim=1), persistent=False)
        angles = position_angles(rows, columns, width // heads // 2)
        angles = F.pad(angles, (0, 0, class_tokens, 0))[:, None]  # class tokens come first, and are not turned
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()], dim=2), persistent=False)
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], dim=2), persistent=False)
        self.register_buffer("time_frequencies", frequencies(TIME_FEATURES // 2), persistent=False)

    def _initialise(self) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith(("bias", "modulation.weight", "head.weight")):  # so each block starts as the identity
                nn.init.zeros_(parameter)
            elif name.startswith(("time", "label", "class")):
                nn.init.normal_(parameter, std=0.02)
            elif parameter.ndim == 2:
                nn.init.xavier_uniform_(parameter)

    def forward(self, z: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        """z: (B, C, H, W); t: (B,) in [0, 1]; labels: (B,), where -1 is no class. Returns the clean image."""
        if labels is None:
            labels = torch.full((len(z),), -1, device=z.device)
        label = self.label(labels % self.label.num_embeddings)  # a network with no classes gives all the same
        angles = t[:, None] * self.time_frequencies
        time = self.time_out(F.silu(self.time_in(torch.cat([angles.cos(), angles.sin()], dim=1))))
        condition = F.silu(time + label)[:, None]  # (B, 1, width)

        patches = F.pixel_unshuffle(z, self.patch)  # (B, C patch^2, rows, columns)
        x = self.widen(self.narrow(patches.flatten(2).transpose(1, 2))) + self.positions  # (B, T, width)
        for index, block in enumerate(self.blocks):
            if index == self.first_with_class_tokens:
                x = torch.cat([label[:, None] + self.class_positions, x], dim=1)
            tokens = x.shape[1]
            x = block(x, condition, self.cos[-tokens:], self.sin[-tokens:])
        x = x[:, len(self.class_positions) :]

        shift, scale = self.modulation(condition).chunk(2, dim=2)
        x = self.head(self.norm(x, 1 + scale) + shift)
        return F.pixel_shuffle(x.transpose(1, 2).unflatten(2, patches.shape[2:]), self.patch)
