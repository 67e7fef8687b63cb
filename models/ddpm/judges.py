"""Feature networks that need no download. Each maps uint8 images (B, C, H, W) to features (B, D)."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.seeding import generator, seed_torch


class Classifier(nn.Module):
    """An MLP, pixels-128-64-classes, fitted on the spot. Its features are the 64 hidden units."""

    def __init__(self, images: Tensor, labels: Tensor, classes: int) -> None:
        super().__init__()
        seed_torch("judge")  # the same judge for every model that is scored on these images
        inputs = self._inputs(images)
        self.body = nn.Sequential(nn.Linear(inputs.shape[1], 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU())
        self.head = nn.Linear(64, classes)
        optimizer, rng = torch.optim.Adam(self.parameters(), lr=2e-3, fused=True), generator("judge", "batches")
        with torch.enable_grad():
            for _ in range(1000):
                batch = torch.randint(len(inputs), (128,), generator=rng)
                F.cross_entropy(self.head(self.body(inputs[batch])), labels[batch]).backward()
                optimizer.step()
                optimizer.zero_grad()
        self.requires_grad_(False)

    @staticmethod
    def _inputs(images: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(images / 127.5 - 1, min(images.shape[-1], 32)).flatten(1)

    def forward(self, images: Tensor) -> Tensor:
        return self.body(self._inputs(images))


class RandomConvNet(nn.Module):
    """Untrained, seeded convolutions, for images without labels. They see colour, texture and blur, but not meaning."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        rng, widths = generator("random-cnn"), (channels, 32, 64, 128)
        self.kernels = nn.ParameterList(
            torch.randn(out, into, 3, 3, generator=rng) * (2 / (9 * into)) ** 0.5 for into, out in pairwise(widths)
        )
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        h, pooled = images / 127.5 - 1, []
        for index, kernel in enumerate(self.kernels):
            h = F.conv2d(h, kernel, stride=2 if index else 1, padding=1).relu()
            pooled.append(h.mean((2, 3)))
        return torch.cat(pooled, dim=1)
