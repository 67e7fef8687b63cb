"""`--modulation textures`: a painter that colours each pixel by itself, from where it lies on its surface.

A small U-Net looks at the whole label map, at half size. Then a network of three linear layers gets that context, the
style, and the pixel's place in metres, much as in ASAP-Net (Shaham et al. 2021). It gives the pixel a colour, and says
how much of its class's pattern (patterns.py) shows there. This works at any size, so a window's edge is as sharp as the
frame is large.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.gvs.architecture import Architecture
from models.gvs.enlarging import Enlarger
from models.gvs.flats import ground_plane, local_planes, unit
from models.gvs.layers import in_fp32, one_hot, resized
from models.gvs.patterns import patterns_at
from models.gvs.renderer import MPI, source_inverse_depth
from models.gvs.surfaces import as_directions, ends_of_objects, for_each_end
from models.gvs.uplifting import SmallUNet
from models.gvs.warps import pixel_rays

SHAPE_CHANNELS = 12
OUTPUTS = 4  # a colour to add, and a brightness
FURTHEST = 500  # metres
ROLES = ("building", "sidewalk", "vegetation", "vehicle")  # the classes that are treated apart
PATTERNED = 3  # the first roles have windows, paving and leaves


class Painted(NamedTuple):
    """What a `Painter` says of each pixel."""

    changes: Tensor  # (B, K, OUTPUTS, H, W), to each layer's class colours
    patterns: Tensor  # (B, 4, H, W), for the first layer
    shown: Tensor  # (B, PATTERNED, H, W): how much of them shows


def shape_and_patterns(labels: Tensor, planes: Tensor, ground: Tensor, camera: Tensor) -> tuple[Tensor, Tensor]:
    """What a pixel is told about its place: (B, SHAPE_CHANNELS, H, W) and the patterns there.

    `labels` are (B, H, W). `planes` (B, 3, H, W) and `ground` (B, 3) are as flats.py fits them.
    """
    rays = _rays(camera, labels.shape[1:])
    depth = 1 / (planes * rays).sum(1).clamp(min=1 / FURTHEST)
    points = rays * depth[:, None]  # (B, 3, H, W), in metres
    x, _, z = points.unbind(1)
    normal = unit(planes)
    height = (1 - (ground[..., None, None] * points).sum(1)) / ground.norm(dim=1).clamp(min=0.1)[:, None, None]

    # Metres to the ends of the pixel's object. Tyres, lamps and roofs are near those.
    ends = as_directions(ends_of_objects(labels), camera)
    to_ends = (ends - for_each_end(rays)).abs() * depth[:, None]

    elevation = -unit(rays)[:, 1]
    measures = [
        4 * depth.rsqrt() - 1,
        2 * elevation,
        (2 * height - 1).tanh(),
        (height / 2 - 0.5).tanh(),
        (x / 8).tanh(),
    ]
    shape = torch.cat([torch.stack(measures, dim=1), normal, 2 * torch.exp(-2 * to_ends) - 1], dim=1)

    return shape, patterns_at(x, height, z, normal)


def _rays(camera: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.pad(pixel_rays(camera, size), (0, 0, 0, 0, 0, 1), value=1).contiguous()


class Painter(nn.Module):
    """In a `Translator`'s place. It gives each layer a colour to add to its classes' own, and a brightness."""

    roles: Tensor  # (len(ROLES), C): 1 where a class has that role

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        width = 2 * arch.ngf
        maps = arch.num_layers * arch.num_classes
        widths = (4 * arch.ngf // 3, width, 7 * arch.ngf // 3, 7 * arch.ngf // 3)
        levels = max(min(arch.size).bit_length() - 3, 2)  # the coarsest keeps about 4 x 4 pixels or more
        self.surveyor = SmallUNet(maps + SHAPE_CHANNELS, arch.ngf, widths[:levels])
        self.of_style = nn.Sequential(nn.Linear(arch.z_dim, width), nn.ReLU(), nn.Linear(width, 2 * width))
        self.first = nn.Linear(arch.num_classes + arch.ngf + SHAPE_CHANNELS, width)
        self.second = nn.Linear(width, width)
        self.out = nn.Linear(width, OUTPUTS + PATTERNED)
        self.out.bias.detach()[OUTPUTS:] = 1  # patterns start out visible
        self.register_buffer("roles", torch.zeros(len(ROLES), arch.num_classes))

    def give_roles(self, classes: Sequence[int | None]) -> None:
        """Name the class that has each of the ROLES, or None if the data has no such class."""
        has_role = [[own == label for own in range(self.arch.num_classes)] for label in classes]
        self.roles.copy_(torch.tensor(has_role))

    def where(self, classes: Tensor) -> Tensor:
        """(B, len(ROLES), H, W): the pixels that have each role, from their `classes` (B, C, H, W)."""
        return torch.einsum("rc,bchw->brhw", self.roles, classes).float()

    def forward(self, mpi: MPI, z: Tensor, camera: Tensor, enlarger: Enlarger | None = None) -> Painted:
        """At the size of `mpi`, or of the `enlarger`."""
        classes = mpi.layers[:, 0]
        labels = classes.max(1).indices
        size = labels.shape[1:]
        with in_fp32(labels):
            rays = _rays(camera, size)
            inverse_depth = source_inverse_depth(mpi, self.arch.inverse_depths(z.device))
            planes = local_planes(inverse_depth, classes, rays, is_wall=self.roles[ROLES.index("building")] > 0)
            ground = ground_plane(planes, rays)
            shape, patterns = shape_and_patterns(labels, planes, ground, camera)

        half_layers = F.avg_pool2d(mpi.layers.flatten(1, 2), 2, ceil_mode=True)
        half_shape = F.avg_pool2d(shape, 2, ceil_mode=True)
        maps = torch.cat([half_layers, half_shape], dim=1)
        half_context = self.surveyor(maps.contiguous(memory_format=torch.channels_last))
        context = resized(half_context, size, "bilinear")
        styles = self.of_style(z)

        # Hidden layers show only in slivers. They are painted at half size, and know of their shape only the elevation.
        elevation = F.pad(half_shape[:, 1:2], (0, 0, 0, 0, 1, SHAPE_CHANNELS - 2))
        hidden = []
        for layer in half_layers.split(self.arch.num_classes, dim=1)[1:]:
            halved = self._paint([layer, half_context, elevation], styles)
            hidden.append(resized(halved[:, :OUTPUTS], size, "bilinear"))

        if enlarger:
            hidden = [enlarger(layer) for layer in hidden]
            context = enlarger(context)
            classes = one_hot(enlarger.labels[None], self.arch.num_classes)
            with in_fp32(labels):
                shape, patterns = shape_and_patterns(enlarger.labels[None], enlarger(planes), ground, camera)

        front, gates = self._paint([classes, context, shape], styles).split([OUTPUTS, PATTERNED], dim=1)
        shown = gates.float().sigmoid() * self.where(classes)[:, :PATTERNED]
        return Painted(torch.stack([front, *hidden], dim=1).float(), patterns, shown)

    def _paint(self, maps: list[Tensor], styles: Tensor) -> Tensor:
        """Maps (B, channels, H, W) to (B, outputs, H, W). The style scales and shifts the first layer's features."""
        x = torch.cat(maps, dim=1).flatten(2)  # (B, channels, H W)
        scale, shift = styles[..., None].chunk(2, dim=1)
        # That is the same as scaling the layer's weights, which costs nothing.
        x = torch.baddbmm(shift + self.first.bias[:, None], (1 + scale) * self.first.weight, x).relu_()
        x = _applied(self.second, x).relu_()
        return _applied(self.out, x).unflatten(2, maps[0].shape[2:])


def _applied(layer: nn.Linear, x: Tensor) -> Tensor:
    """A linear layer on (B, channels, N)."""
    return torch.baddbmm(layer.bias[:, None], layer.weight.expand(len(x), -1, -1), x)
