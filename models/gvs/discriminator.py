"""The multi-scale PatchGAN of pix2pixHD (Wang et al. 2018), and what its scores cost."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.gvs.layers import conv, normed_conv, one_hot


class Discriminator(nn.Module):
    def __init__(
        self, classes: int, width: int = 64, scales: int = 3, depth: int = 4, norm: str = "spectralinstance"
    ) -> None:
        super().__init__()
        widths = [classes + 3, *(width * min(2**level, 8) for level in range(depth))]
        self.classes, self.scales = classes, nn.ModuleList()
        for _ in range(scales):
            layers = [
                normed_conv(a, b, 4, 2 if level < max(depth - 1, 1) else 1, norm if level else "none")
                for level, (a, b) in enumerate(pairwise(widths))
            ]
            self.scales.append(nn.ModuleList([*layers, conv(widths[-1], 1, 4)]))

    def forward(self, labels: Tensor, photos: Tensor) -> list[list[Tensor]]:
        """For each scale, its hidden layers and then its scores. A pixel with no label counts as the last class."""
        x = torch.cat([one_hot(labels.clamp(max=self.classes - 1), self.classes), photos], dim=1)
        x, outputs = x.contiguous(memory_format=torch.channels_last), []
        for index, scale in enumerate(self.scales):
            h = x = F.avg_pool2d(x, 3, 2, 1, count_include_pad=False) if index else x
            outputs.append([h := layer(h) for layer in scale.children()])
        return outputs


def adversarial_loss(scores: Tensor, real: bool, mode: str) -> Tensor:
    """(B,): the cost of these scores, had the photos better be judged `real`."""
    signed = scores.float() if real else -scores.float()
    if mode == "ls":
        return (scores.float() - float(real)).square().mean((1, 2, 3))
    return ((1 - signed).relu() if mode == "hinge" else F.softplus(-signed)).mean((1, 2, 3))
