"""Enlarging what the networks computed at their own size, so that its edges follow the full-size labels."""

import torch
import torch.nn.functional as F
from torch import Tensor

REACH = 4  # small pixels along each axis that a large one may draw on
OTHER_CLASS = 1e-4  # the weight of one with another label, which counts only where none has the same


class Enlarger:
    """Joint bilateral upsampling (Kopf et al. 2007), guided by labels: `small` (h, w) is a resized `large` (H, W).

    Within an object it is about bilinear. At an edge, each large pixel takes only from small ones of its own class.
    """

    def __init__(self, small: Tensor, large: Tensor) -> None:
        self.labels = large
        rows, row_weights = _neighbours(small.shape[0], large.shape[0], small.device)
        columns, column_weights = _neighbours(small.shape[1], large.shape[1], small.device)
        sources = rows[:, None, :, None] * small.shape[1] + columns[None, :, None, :]  # (H, W, REACH, REACH)
        weights = row_weights[:, None, :, None] * column_weights[None, :, None, :]

        is_same_class = small.flatten()[sources] == large[..., None, None]
        weights = (weights * torch.where(is_same_class, 1, OTHER_CLASS)).view(-1, REACH**2)
        self.sources = sources.view(-1, REACH**2)
        self.weights = weights / weights.sum(1, keepdim=True)

    def __call__(self, values: Tensor) -> Tensor:
        """(..., h, w) to (..., H, W), in float32."""
        by_pixel = values.float().flatten(-2).flatten(0, -2).T.contiguous()  # (h w, channels)
        mixed = F.embedding_bag(self.sources, by_pixel, per_sample_weights=self.weights, mode="sum")
        return mixed.T.reshape(*values.shape[:-2], *self.labels.shape)


def _neighbours(small: int, large: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Along one axis, each large pixel's nearest small ones and their weights: two (large, REACH)."""
    places = (torch.arange(large, device=device)[:, None] + 0.5) * small / large - 0.5
    indices = places.floor().long() + torch.arange(REACH, device=device) - (REACH // 2 - 1)
    distances = (indices - places).abs()
    bilinear = (1 - distances).relu()
    return indices.clamp(0, small - 1), bilinear + 0.02 * torch.exp(-(distances**2) / 2)
