"""The multi-scale PatchGAN of pix2pixHD (Wang et al. 2018), and what its scores cost."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.gvs.layers import conv, normed_conv, one_hot


class Discriminator(nn.Module):
    """Scores the patches of a photo beside its labels, at full size, at half size, and so on."""

    def __init__(
        self, classes: int, width: int = 64, scales: int = 3, depth: int = 4, norm: str = "spectralinstance"
    ) -> None:
        super().__init__()
        widths = [classes + 3, *(width * min(2**level, 8) for level in range(depth))]
        self.classes = classes
        self.scales = nn.ModuleList()
        for _ in range(scales):
            layers = []
            for level, (inputs, outputs) in enumerate(pairwise(widths)):
                stride = 2 if level < max(depth - 1, 1) else 1
                layers.append(normed_conv(inputs, outputs, 4, stride, norm if level > 0 else "none"))
            self.scales.append(nn.ModuleList([*layers, conv(widths[-1], 1, 4)]))

    def forward(self, labels: Tensor, photos: Tensor) -> list[list[Tensor]]:
        """For each scale, its hidden layers and then its scores. A pixel with no label counts as the last class."""
        x = torch.cat([one_hot(labels.clamp(max=self.classes - 1), self.classes), photos], dim=1)
        x = x.contiguous(memory_format=torch.channels_last)
        outputs = []
        for index, scale in enumerate(self.scales):
            if index > 0:
                x = halved(x)
            h = x
            activations = []
            for layer in scale.children():
                h = layer(h)
                activations.append(h)
            outputs.append(activations)
        return outputs


def halved(x: Tensor) -> Tensor:
    """A channels_last picture at half its size."""
    if not x.is_cpu:
        # On a GPU, padded pooling of channels_last input has a wrong gradient: pytorch/pytorch#188344.
        x = x.contiguous()
    x = F.avg_pool2d(x, 3, stride=2, padding=1, count_include_pad=False)
    return x.contiguous(memory_format=torch.channels_last)


def adversarial_loss(scores: Tensor, real: bool, mode: str) -> Tensor:
    """(B,): the loss of a discriminator's scores (B, 1, h, w), when the right answer is `real`."""
    if mode == "ls":
        return (scores.float() - float(real)).square().mean((1, 2, 3))
    margins = scores.float() if real else -scores.float()
    losses = (1 - margins).relu() if mode == "hinge" else F.softplus(-margins)
    return losses.mean((1, 2, 3))
