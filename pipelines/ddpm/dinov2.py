"""DINOv2's features as the Fréchet distance of Stein et al. (arXiv 2306.04675) takes them, from timm's weights."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from pipelines.pretrained import load_timm

PUBLISHED = "vit_large_patch14_dinov2.lvd142m"  # papers use this size
SHORT_NAMES = {
    "dinov2": PUBLISHED,
    "dinov2-base": "vit_base_patch14_dinov2.lvd142m",
    "dinov2-small": "vit_small_patch14_dinov2.lvd142m",
}
SIDE = 224
PATCH = 14
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class DINOv2(nn.Module):
    """uint8 (B, 1 or 3, H, W) to the class token after the last norm, (B, D)."""

    mean: Tensor
    std: Tensor

    def __init__(self, timm_name: str, weights: Path | None) -> None:
        super().__init__()
        remedy = "--feature-weights takes the model.safetensors of timm's copy"
        self.vit: Any = load_timm(timm_name, weights, remedy, num_classes=0)
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(IMAGENET_STD).view(3, 1, 1))

        trained_positions = self.vit.pos_embed.detach()
        self.vit.set_input_size(img_size=(SIDE, SIDE))
        if not self.vit.num_reg_tokens:  # for the models with registers, timm resamples as their authors do
            self.vit.pos_embed = nn.Parameter(_resampled(trained_positions))

    def forward(self, images: Tensor) -> Tensor:
        """The whole image is stretched to 224 x 224, with no crop."""
        pixels = images.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).cpu().numpy()
        resized = [Image.fromarray(image).resize((SIDE, SIDE), Image.Resampling.BICUBIC) for image in pixels]
        x = torch.from_numpy(np.array(resized)).to(self.mean.device).permute(0, 3, 1, 2) / 255
        return self.vit((x - self.mean) / self.std)


def _resampled(positions: Tensor) -> Tensor:
    """(1, 1 + 37 * 37, D) to (1, 1 + 16 * 16, D). The authors add 0.1 to the size and, unlike timm, do not blur."""
    of_class, of_patches = positions[:, :1], positions[:, 1:]
    side = round(of_patches.shape[1] ** 0.5)
    as_image = of_patches.unflatten(1, (side, side)).permute(0, 3, 1, 2)
    smaller = F.interpolate(as_image, scale_factor=(SIDE // PATCH + 0.1) / side, mode="bicubic")
    return torch.cat([of_class, smaller.flatten(2).transpose(1, 2)], dim=1)
