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
        seed_torch("judge")  # a fixed label, so that every model is scored by the same classifier
        inputs = self._inputs(images)
        self.body = nn.Sequential(nn.Linear(inputs.shape[1], 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU())
        self.head = nn.Linear(64, classes)

        optimizer = torch.optim.Adam(self.parameters(), lr=2e-3, fused=True)
        rng = generator("judge", "batches")
        with torch.enable_grad():
            for _ in range(1000):
                batch = torch.randint(len(inputs), (128,), generator=rng)
                logits = self.head(self.body(inputs[batch]))
                F.cross_entropy(logits, labels[batch]).backward()
                optimizer.step()
                optimizer.zero_grad()
        self.requires_grad_(False)

    @staticmethod
    def _inputs(images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        return F.adaptive_avg_pool2d(images / 127.5 - 1, (min(height, 32), min(width, 32))).flatten(1)

    def forward(self, images: Tensor) -> Tensor:
        """The features, (B, 64). `head` turns them into logits."""
        return self.body(self._inputs(images))


class RandomConvNet(nn.Module):
    """Untrained, seeded convolutions, for images without labels. They see colour, texture and blur, but not meaning."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        rng = generator("random-cnn")
        self.kernels = nn.ParameterList()
        for width_in, width in pairwise((channels, 32, 64, 128)):
            he_scale = (2 / (9 * width_in)) ** 0.5
            self.kernels.append(torch.randn(width, width_in, 3, 3, generator=rng) * he_scale)
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        """The mean of each channel of each layer: (B, 32 + 64 + 128)."""
        h = images / 127.5 - 1
        pooled = []
        for index, kernel in enumerate(self.kernels):
            h = F.conv2d(h, kernel, stride=2 if index else 1, padding=1).relu()
            pooled.append(h.mean((2, 3)))
        return torch.cat(pooled, dim=1)
