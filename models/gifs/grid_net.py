"""The paper's network: a 3D CNN over the voxelised cloud, read at each point on every scale."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import InputError
from models.batch_norm import SyncedBatchNorm3d
from models.gifs.extraction import CLAMP
from models.gifs.network import PairNet


@dataclass(frozen=True)
class GridArchitecture:
    """With the ReLU heads, the defaults are the paper's network."""

    input_res: int = 256
    widths: tuple[int, ...] = (16, 32, 64, 128, 128, 128)
    hidden: int = 256
    heads: str = "sound"  # a logit and an absolute value; or relu, which can die
    voxels: str = "occupancy"  # or splat
    box: tuple[float, ...] = (-0.5, 0.5)  # the first and the last voxel's centre, on each axis

    def __post_init__(self) -> None:
        stride = 2 ** max(len(self.widths) - 1, 0)
        if not self.widths or self.input_res % stride or self.input_res < 2 * stride:
            raise InputError(
                f"--input-res {self.input_res} does not suit {len(self.widths)} stages, which need a multiple of"
                f" {stride} that is at least {2 * stride}: raise it, or give fewer --widths"
            )
        if self.box[0] >= self.box[1]:
            raise InputError("--bb-min must be below --bb-max")


def voxelised(places: Tensor, side: int, splat: bool) -> Tensor:
    """Clouds (B, N, 3) in [0, 1] to volumes (B, 1, side, side, side), indexed [x][y][z].

    Occupancy marks each point's nearest voxel. A splat shares it among eight, and so keeps where in a voxel it was.
    """
    volume = places.new_zeros(len(places) * side**3)
    if splat:
        voxels, weights = trilinear(places, side)
        volume = volume.index_add(0, voxels.flatten(), weights.flatten()).log1p()
    else:
        nearest = (places * (side - 1)).round().long()[:, :, None]
        volume = volume.index_fill(0, _numbers(nearest, side).flatten(), 1)
    return volume.view(-1, side, side, side, 1).permute(0, 4, 1, 2, 3)


def _numbers(voxels: Tensor, side: int) -> Tensor:
    """(B, P, k, 3) to (B, P, k): rows of the batch's volumes, laid end to end."""
    x, y, z = voxels.clamp(0, side - 1).unbind(-1)
    batch = torch.arange(len(voxels), device=voxels.device)[:, None, None]
    return ((batch * side + x) * side + y) * side + z


def trilinear(places: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """The eight voxels around places (B, P, 3) in [0, 1], and their weights, which are 0 outside: two (B, P, 8)."""
    position = (places * (side - 1))[:, :, None]
    corners = (torch.arange(8, device=places.device)[:, None] >> torch.arange(3, device=places.device)) & 1
    voxels = position.floor() + corners  # (B, P, 8, 3)
    inside = (voxels >= 0) & (voxels < side)
    x, y, z = ((1 - (position - voxels).abs()) * inside).unbind(-1)
    return _numbers(voxels.long(), side), x * y * z


def sampled(volume: Tensor, places: Tensor) -> Tensor:
    """(B, C, side, side, side) at places (B, P, 3): (B, P, C).

    This is grid_sample with align_corners, but it reads channels_last rows whole and has a repeatable backward.
    """
    voxels, weights = trilinear(places, volume.shape[2])
    rows = volume.permute(0, 2, 3, 4, 1).flatten(0, 3).float()
    values = F.embedding_bag(voxels.flatten(0, 1), rows, per_sample_weights=weights.flatten(0, 1), mode="sum")
    return values.unflatten(0, places.shape[:2])


def pooled(x: Tensor) -> Tensor:
    """2 x 2 x 2 max pooling."""
    if x.is_cuda and torch.are_deterministic_algorithms_enabled():  # max_pool3d has no repeatable backward there
        return x.unflatten(4, (-1, 2)).unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).amax((3, 5, 7))
    return F.max_pool3d(x, 2)


class Head(nn.Module):
    """An MLP from a feature to one number. Its last two layers are residual."""

    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        sizes = features, 2 * hidden, hidden, hidden, hidden
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes))
        self.out = nn.Linear(hidden, 1)

    def forward(self, h: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers):
            h = F.relu(layer(h)) if index < 2 else h + F.relu(layer(h))
        return self.out(h).squeeze(-1).float()


class GridNet(PairNet):
    """The paper's network. Its context is the clouds themselves, (B, N, 3)."""

    reach = 1.5
    at_a_time = 2048

    def __init__(self, arch: GridArchitecture) -> None:
        super().__init__(group=2)
        self.arch = arch
        self.stages = nn.ModuleList()
        for inputs, width in pairwise((1, *arch.widths)):
            layers = [nn.Conv3d(inputs, width, 3, padding=1), nn.ReLU(inplace=True)]
            if len(self.stages):
                layers += [nn.Conv3d(width, width, 3, padding=1), nn.ReLU(inplace=True)]
            self.stages.append(nn.Sequential(*layers, SyncedBatchNorm3d(width)))
        features = 1 + sum(arch.widths) + 3  # the input volume, each stage, and the position
        self.distance_head = Head(features, arch.hidden)
        self.flag_head = Head(features, arch.hidden)
        self.to(memory_format=torch.channels_last_3d)

    def _places(self, points: Tensor) -> Tensor:
        low, high = self.arch.box
        return (points - low) / (high - low)

    def _encode(self, clouds: Tensor) -> list[Tensor]:
        volumes = [voxelised(self._places(clouds), self.arch.input_res, self.arch.voxels == "splat").float()]
        for stage in self.stages:
            x = pooled(volumes[-1]) if len(volumes) > 1 else volumes[-1]
            for layer in stage.children():  # with one input channel, torch cannot tell which layout is meant
                x = layer(x).contiguous(memory_format=torch.channels_last_3d)
            volumes.append(x)
        return volumes

    def _read(self, volumes: list[Tensor], points: Tensor) -> Tensor:
        places = self._places(points)  # float32: near the border, one step of bf16 is half a voxel
        position = 2 * places.flip(-1) - 1  # (z, y, x) in [-1, 1], as the original's weights expect
        parts = [*(sampled(volume, places) for volume in volumes), position]
        return torch.cat([part.to(volumes[-1].dtype) for part in parts], dim=-1)

    def features(self, context: Tensor, points: Tensor) -> Tensor:
        """Encode the clouds, and read every scale at the points."""
        return self._read(self._encode(context), points)

    def features_near(self, cloud: np.ndarray) -> Callable[[np.ndarray], Tensor]:
        """Encode one cloud once, for any number of reads."""
        device = self.pairs.device
        volumes = [volume.float() for volume in self._encode(torch.from_numpy(cloud).to(device).float()[None])]
        return lambda points: self._read(volumes, torch.from_numpy(points).to(device).float()[None])[0]

    def distance(self, features: Tensor) -> Tensor:
        """The distance to the surface; it is learned only up to CLAMP."""
        output = self.distance_head(features)
        return output.relu() if self.arch.heads == "relu" else CLAMP * output.abs()

    def flag(self, one: Tensor, other: Tensor, offset: Tensor) -> Tensor:
        """The element-wise maximum makes it symmetric. The paper's head does not use the offset."""
        output = self.flag_head(torch.maximum(one, other))
        return output.relu() if self.arch.heads == "relu" else output

    def chance(self, flags: Tensor) -> Tensor:
        """The original's ReLU head gives the chance itself, and ours its logit."""
        return flags if self.arch.heads == "relu" else flags.sigmoid()
