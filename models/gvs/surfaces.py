"""`--sun surfaces`: a shortcut to the paper's MPI, for when there is little time to train.

The paper's network learns each plane's opacity by itself. This one predicts a depth for each label layer, and the
planes follow from those. It is also handed the strongest cue to depth in a street: where each thing meets the ground.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from models.gvs.layers import one_hot
from models.gvs.renderer import MPI
from models.gvs.warps import pixel_rays

DIRECTIONS = 4  # down, up, right and left
RAY_CHANNELS = 4
CORRECTION = 0.1  # scales the output, or each step of Adam would move every surface by a plane or two


def ends_of_objects(labels: Tensor) -> Tensor:
    """Labels (B, H, W) to (B, 4, H, W): the bottom, top, right and left end of each pixel's object.

    An object is here an unbroken run of one label, along a column or a row. Its ends are in [-1, 1] of the picture.
    """
    height, width = labels.shape[1:]
    top, bottom = _ends_of_runs(labels.mT.contiguous())
    left, right = _ends_of_runs(labels)
    ends = torch.stack([(bottom.mT + 1) / height, top.mT / height, (right + 1) / width, left / width], dim=-1)
    return (2 * ends - 1).permute(0, 3, 1, 2)  # channels last, as `one_hot` is


def for_each_end(values: Tensor) -> Tensor:
    """(B, 2 or more, ...), of x and y, to (B, 4, ...) in the order of `ends_of_objects`."""
    return values[:, :2].flip(1).repeat_interleave(2, dim=1)


def as_directions(ends: Tensor, camera: Tensor) -> Tensor:
    """`ends_of_objects` as y / z and x / z, which mean the same through any lens."""
    focal, centre = camera[..., None, None].chunk(2, dim=1)
    return ((ends + 1) / 2 - for_each_end(centre)) / for_each_end(focal)


def with_extents(labels: Tensor, classes: int) -> Tensor:
    """Labels (B, H, W) to (B, 2 C + 4, H, W): each pixel's class, the class under its object, and its object's ends."""
    height = labels.shape[1]
    ends = ends_of_objects(labels)
    row_under = (height * (ends[:, 0] + 1) / 2).round().long()
    under = labels.gather(1, row_under.clamp(max=height - 1))
    return torch.cat([one_hot(labels, classes), one_hot(under, classes), ends], dim=1)


def with_rays(extents: Tensor, camera: Tensor) -> Tensor:
    """For `--sun rays`: `with_extents` for any camera (B, 4), with each pixel's ray and the focal lengths."""
    classes, ends = extents[:, :-DIRECTIONS], extents[:, -DIRECTIONS:]
    zoom = (2 * camera[:, :2, None, None]).log().expand(-1, -1, *ends.shape[2:])
    joined = torch.cat([classes, as_directions(ends, camera), pixel_rays(camera, ends.shape[2:]), zoom], dim=1)
    return joined.contiguous(memory_format=torch.channels_last)


def _ends_of_runs(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Along the last axis, the first and the last index of the run that each pixel is in."""
    last = labels.shape[-1] - 1
    index = torch.arange(last + 1, device=labels.device)
    changes = labels[..., 1:] != labels[..., :-1]
    starts = F.pad(torch.where(changes, index[1:], 0), (1, 0))
    ends = F.pad(torch.where(changes, index[:-1], last), (0, 1), value=last)
    return starts.cummax(-1).values, ends.flip(-1).cummin(-1).values.flip(-1)


def nearness_of_layers(raw: Tensor, camera: Tensor) -> Tensor:
    """The network's outputs (B, K + 1, H, W) to (B, K, H, W): 1 on the nearest plane, and 0 on the farthest.

    The first output corrects a flat ground. The second says whether a pixel is instead as near as the one beneath it,
    so that things stand upright. Each further one is a hidden layer's share of the nearness of the layer before it.
    """
    correction, is_upright, *shares = raw.unbind(1)
    flat_ground = pixel_rays(camera, raw.shape[2:])[:, 1].relu()  # nearness grows evenly below the horizon
    own = F.softplus(flat_ground + CORRECTION * correction, beta=50).clamp(max=1)
    nearness = [carried_upwards(own, is_upright.sigmoid())]
    for share in shares:
        nearness.append(share.sigmoid() * nearness[-1])
    return torch.stack(nearness, dim=1)


def carried_upwards(own: Tensor, carry: Tensor) -> Tensor:
    """x_i = (1 - carry_i) own_i + carry_i x_{i+1} for the rows i of (B, H, W). The last row keeps its own value.

    Each round doubles how many rows are summed, so log2(H) rounds replace a loop over the rows.
    """
    carry = F.pad(carry[:, :-1], (0, 0, 0, 1))
    x = (1 - carry) * own
    for doubling in range(math.ceil(math.log2(own.shape[1]))):
        rows = 2**doubling
        x = x + carry * F.pad(x[:, rows:], (0, 0, 0, rows))
        carry = carry * F.pad(carry[:, rows:], (0, 0, 0, rows))
    return x


def mpi_of_surfaces(layers: Tensor, nearness: Tensor, thicknesses: Tensor, planes: int) -> MPI:
    """Put label layers (B, K, C, H, W) on planes, by their nearness (B, K, H, W) and log thickness (B, K - 1, H, W).

    A surface between two planes covers a share of the nearer and all of the next, so its mean depth is exact. It stays
    solid for its thickness. The last layer is solid to the end, so no view has a hole.
    """
    index = torch.arange(planes, device=layers.device)[:, None, None]
    free = torch.ones((), device=layers.device)  # of each plane, what the layers so far leave
    shares = []
    for layer, near in enumerate(nearness.unbind(1)):
        behind = index - (planes - 1) * (1 - near[:, None])  # (B, D, H, W): planes behind this layer's surface
        cover = (behind + 1).clamp(0, 1)
        if layer < thicknesses.shape[1]:
            thickness = 1 + thicknesses[:, layer, None].clamp(max=6).exp()
            cover = cover * (thickness + 1 - behind).clamp(0, 1)
        shares.append(free * cover)
        free = free - shares[-1]

    shares[0] = shares[0] + 1e-4  # an empty plane belongs to the input's layer
    association = torch.stack(shares, dim=2)
    return MPI(layers, 1 - free, association / association.sum(2, keepdim=True))
