"""Comparing photos through a pretrained network, which is frozen and is never saved."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TAP_WEIGHTS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1)


class VggTaps(nn.Module):
    """relu1_1 to relu5_1. timm's own taps are at the end of each scale."""

    def __init__(self, layers: nn.Sequential) -> None:
        super().__init__()
        starts = [0, *(index for index, layer in enumerate(layers) if isinstance(layer, nn.MaxPool2d))][:5]
        ends = [next(i + 1 for i in range(start, len(layers)) if isinstance(layers[i], nn.ReLU)) for start in starts]
        self.parts = nn.ModuleList(layers[start:end] for start, end in zip([0, *ends], ends, strict=False))

    def forward(self, x: Tensor) -> list[Tensor]:
        taps = []
        for part in self.parts:
            x = part(x)
            taps.append(x)
        return taps


class Perceptual(nn.Module):
    """The perceptual loss. `taps` maps a picture to its feature maps at several depths."""

    mean: Tensor
    std: Tensor

    def __init__(self, taps: nn.Module, config: dict[str, Any]) -> None:
        """`config` is timm's description of the network's input."""
        super().__init__()
        self.taps = taps
        self.size = config["input_size"][1:] if config.get("fixed_input_size") else None
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(config[name]).view(3, 1, 1))
        # Other networks than VGG may pool with padding, whose gradient is wrong on a GPU in channels_last.
        self.layout = torch.channels_last if isinstance(taps, VggTaps) else torch.contiguous_format
        self.eval().requires_grad_(False).to(memory_format=self.layout)

    def features(self, photos: Tensor) -> list[Tensor]:
        """The last five feature maps of photos in [-1, 1]."""
        x = F.interpolate(photos, self.size, mode="bilinear") if self.size else photos
        x = ((x + 1) / 2 - self.mean) / self.std
        x = x.contiguous(memory_format=torch.channels_last if x.is_cpu else self.layout)
        return list(self.taps(x))[-len(TAP_WEIGHTS) :]

    def forward(self, photos: Tensor, targets: Tensor) -> Tensor:
        """(B,)."""
        return distance(self.features(photos), self.features(targets))


def distance(ours: list[Tensor], theirs: list[Tensor]) -> Tensor:
    """(B,): the weighted sum of the mean absolute differences between two lists of feature maps."""
    taps = zip(TAP_WEIGHTS[-len(ours) :], ours, theirs, strict=True)
    return torch.stack([weight * (a - b).abs().flatten(1).mean(1, dtype=torch.float32) for weight, a, b in taps]).sum(0)
