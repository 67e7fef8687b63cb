"""The layered translation network (LTN): a SPADE generator (Park et al. 2019) from label layers to feature layers."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.batch_norm import SyncedBatchNorm
from models.gvs.architecture import BLOCKS, Architecture
from models.gvs.layers import SpectralConv, conv, resized
from models.gvs.places import PLACE_CHANNELS


class Modulation(nn.Module):
    """norm(x) (1 + gamma) + beta, with gamma and beta from the labels at each pixel.

    The light kind takes them from one 1x1 convolution, as CLADE (Tan et al. 2021) does, plus a linear map of the style.
    The "places" kind is a light one that also sees where each pixel is in the street.
    """

    def __init__(self, width: int, arch: Architecture) -> None:
        super().__init__()
        maps = arch.num_layers * arch.num_classes + (PLACE_CHANNELS if arch.modulation == "places" else 0)
        hidden = min(width, 128)
        size = arch.spade_k_size
        self.norm = SyncedBatchNorm(width, affine=False) if arch.spade_norm == "batch" else nn.Identity()
        if arch.modulation == "spade":
            self.of_maps = nn.Sequential(conv(maps, hidden, size), nn.ReLU(inplace=True), conv(hidden, 2 * width, size))
        else:
            self.of_maps = nn.Sequential(conv(maps, 2 * width, 1))
        self.of_style = nn.Linear(arch.z_dim, 2 * width, bias=False) if arch.modulation != "spade" else None

    def forward(self, x: Tensor, maps: Tensor, z: Tensor) -> Tensor:
        both = self.of_maps(maps)
        if self.of_style is not None:
            both = both + self.of_style(z)[..., None, None]
        gamma, beta = both.chunk(2, dim=1)
        return beta.addcmul(self.norm(x), 1 + gamma)


class Block(nn.Module):
    """SPADE's residual block: the labels modulate the input of each convolution."""

    def __init__(self, inputs: int, outputs: int, arch: Architecture) -> None:
        super().__init__()
        middle = min(inputs, outputs)
        self.before_first = Modulation(inputs, arch)
        self.first = SpectralConv(inputs, middle)
        self.before_second = Modulation(middle, arch)
        self.second = SpectralConv(middle, outputs)
        self.before_skip = Modulation(inputs, arch) if inputs != outputs and arch.modulation == "spade" else None
        self.skip = SpectralConv(inputs, outputs, 1, bias=False) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, maps: Tensor, z: Tensor) -> Tensor:
        h = self.first(self.before_first(x, maps, z).relu_())
        h = self.second(self.before_second(h, maps, z).relu_())
        return h + self.skip(x if self.before_skip is None else self.before_skip(x, maps, z))


class Translator(nn.Module):
    """Grows a style into feature layers, from coarse to fine, guided by the label layers at each size."""

    shrinking = "nearest-exact"  # of the label layers

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        multiples, doubles = zip(*BLOCKS[arch.num_upsampling_layers], strict=True)
        widths = [math.ceil(multiple * arch.ngf) for multiple in multiples]
        strides = [2 ** sum(doubles[index + 1 :]) for index in range(len(widths))]
        self.sizes = [[math.ceil(side / stride) for side in arch.size] for stride in strides]
        self.seed = nn.Linear(arch.z_dim, widths[0] * math.prod(self.sizes[0]))
        self.blocks = nn.ModuleList(Block(inputs, outputs, arch) for inputs, outputs in pairwise([widths[0], *widths]))
        self.out = conv(widths[-1], arch.num_layers * arch.feats_per_layer)

    def forward(self, layers: Tensor, z: Tensor, places: Tensor | None = None) -> Tensor:
        """(B, K, C, H, W) and (B, z_dim) to (B, K, F, H, W). `places` is for that kind of modulation."""
        x = self.seed(z).unflatten(1, (*self.sizes[0], -1)).permute(0, 3, 1, 2)  # channels last
        maps = layers.flatten(1, 2) if places is None else torch.cat([layers.flatten(1, 2), places], dim=1)
        maps = maps.to(x.dtype).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        for block, size in zip(self.blocks, self.sizes, strict=True):
            x = block(resized(x, size), resized(maps, size, self.shrinking), z)
        return self.out(F.leaky_relu(x, 0.2)).unflatten(1, (layers.shape[1], -1))
