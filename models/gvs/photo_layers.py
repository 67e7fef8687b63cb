"""New views of a photo whose depth is known. Nothing here is learned.

The photo is cut into slabs of inverse depth, which blend as an MPI's planes do. Each pixel keeps its own depth within
its slab, so a slope does not turn into steps. A slab also goes on behind nearer things, as in the layered depth images
of Shih et al. (2020). It is filled in there from its own pixels alone, so no foreground smears into what it hid.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from common.filling import from_nearest
from models.gvs.model import Frame
from models.gvs.warps import sight_lines

SLABS = 32
EDGE = 0.04  # of the scene's range of inverse depths: a larger jump between neighbours is an object's edge
OPAQUE = 1e-3  # a pixel that lets less than this through is finished


class Slab(NamedTuple):
    """The part of a scene in one range of inverse depths, cropped to where it is solid."""

    colours: Tensor  # (3, h, w) in [0, 1]
    cover: Tensor  # bool (2, h, w): where it is solid, and where that is the photo's own pixel
    inverse_depth: Tensor  # (h, w), per metre. Beyond the solid part it is the nearest solid pixel's.
    corner: tuple[int, int]  # the crop's first row and column


def cut_into_slabs(photo: Tensor, inverse_depth: Tensor) -> list[Slab]:
    """A photo (3, H, W) in [0, 1] and its inverse depth (H, W), as slabs from near to far."""
    far, near = np.percentile(inverse_depth, (0.1, 99.9))  # a few wild pixels must not widen every slab
    span = max(near - far, 1e-3 * near)
    rho = _with_clean_edges(inverse_depth.numpy().clip(far, near), jump=EDGE * span)

    def slab_of(inverse_depths: np.ndarray) -> np.ndarray:
        return ((near - inverse_depths) / span * SLABS).astype(int).clip(0, SLABS - 1)

    index = slab_of(rho)
    slabs = []
    for own in np.unique(index):
        # Take away all that is nearer. What stood behind it is the nearest pixel that is left.
        is_hidden = index < own
        behind = from_nearest(rho, ~is_hidden)
        is_solid = slab_of(behind) == own

        # Where one surface runs on into the next slab, the two overlap with the same pixels, and leave no seam.
        is_real = rho - behind < span / SLABS
        is_alike = is_real & (index <= own + 2)

        rows, columns = _box_round(is_solid)
        box = np.s_[..., rows, columns]
        filled = _filled_smoothly(photo[box], torch.from_numpy(is_alike[box]))
        colours = torch.where(torch.from_numpy(is_real[box]), photo[box], filled)
        cover = np.stack([is_solid[box], (is_solid & is_real)[box]])
        depths = from_nearest(np.where(is_real, rho, behind)[box], is_solid[box])
        slabs.append(Slab(colours, torch.from_numpy(cover), torch.from_numpy(depths), (rows.start, columns.start)))
    return slabs


def _with_clean_edges(rho: np.ndarray, jump: float) -> np.ndarray:
    """A depth network blurs an edge into a ramp, which would stretch like rubber. Make it a step again."""
    window = 2 * round(max(rho.shape) / 200) + 7
    farthest = ndimage.minimum_filter(rho, window)
    nearest = ndimage.maximum_filter(rho, window)
    rise = nearest - farthest
    has_step = ndimage.maximum_filter(_rise_within(rho, 2), window) > 0.6 * rise  # then a slope is a round thing's side
    levels_off = _rise_within(rho, 2 * window) < 1.3 * rise  # unlike a wall that is seen from the side
    is_sloped = np.minimum(rho - ndimage.minimum_filter(rho, 3), ndimage.maximum_filter(rho, 3) - rho) > jump / 8
    is_ramp = (rise > 3 * jump) & is_sloped & levels_off & ~has_step
    rho = np.where(is_ramp, np.where(nearest - rho < rho - farthest, nearest, farthest), rho)

    # A pixel beside an edge has some of the nearer thing's colour. Left behind, it would draw a second outline.
    # Where the map was blurred, the edge's place is less sure, and the nearer thing takes more.
    is_unsure = ndimage.maximum_filter(is_ramp, 5)
    grown = np.where(is_unsure, ndimage.maximum_filter(rho, 5), ndimage.maximum_filter(rho, 3))
    return np.where(grown - rho > jump, grown, rho).astype(np.float32)


def _rise_within(rho: np.ndarray, window: int) -> np.ndarray:
    return ndimage.maximum_filter(rho, window) - ndimage.minimum_filter(rho, window)


def _box_round(mask: np.ndarray, margin: int = 3) -> tuple[slice, slice]:
    """Rows and columns. The margin serves the filters that sample it."""
    rows, columns = ndimage.find_objects(mask.astype(np.uint8))[0]
    rows, columns = (slice(max(part.start - margin, 0), part.stop + margin) for part in (rows, columns))
    return rows, columns


def _filled_smoothly(colours: Tensor, is_known: Tensor) -> Tensor:
    """(3, h, w), where each unknown pixel is a mean of known ones: of more, the further they are. This is push-pull."""
    levels = [torch.cat([colours * is_known, is_known[None]])[None]]  # weighted colours, and their weight
    while max(levels[-1].shape[2:]) > 1:
        levels.append(F.avg_pool2d(levels[-1], 2, ceil_mode=True, divisor_override=1))

    filled = torch.zeros(1, 3, 1, 1)
    for level in reversed(levels):
        sums, weight = level.split([3, 1], dim=1)
        coarse = F.interpolate(filled, level.shape[2:], mode="bilinear")
        filled = sums / weight.clamp(min=1) + (1 - weight.clamp(max=1)) * coarse
    return filled[0]


def views_of_slabs(slabs: list[Slab], camera: Tensor, poses: Tensor, size: tuple[int, ...]) -> Iterator[Frame]:
    """What the photo's camera (4,) sees from each pose [R | t] (N, 3, 4). `size` is the photo's."""
    for pose in poses:
        yield _view(slabs, camera, pose, size)


def _view(slabs: list[Slab], camera: Tensor, pose: Tensor, size: tuple[int, ...]) -> Frame:
    lines = sight_lines(camera[None], pose[None, :, :3], pose[None, :, 3], size)
    sides = torch.tensor([[size[1]], [size[0]]])
    start = (lines.start.flatten(0, 2).T * sides - 0.5).contiguous()  # (2, H W): the photo's column and row at rho = 0
    slope = (lines.slope.flatten(0, 2).T * sides).contiguous()
    forward = lines.forward.flatten()

    clear = (forward > 0).float()  # of each pixel, what the slabs so far let through
    sums = torch.zeros(5, len(clear))  # red, green, blue, inverse depth and seen
    for slab in slabs:
        pixels = ((clear > OPAQUE) & _may_meet(slab, start, slope, sides)).nonzero()[:, 0]
        places, rho = _meeting(slab, _picked(start, pixels), _picked(slope, pixels))
        cover = _sampled(slab.cover.float(), places, slab)
        solid, real = cover  # each (N,), from 0 to 1
        in_photo = (places >= -0.5) & (places <= sides - 0.5)
        ahead = 1 - rho * lines.advance  # the point's depth from here, over that from the photo's camera
        share = clear[pixels] * (ahead > 0)

        colours = _sampled(slab.colours, places, slab, "bicubic")
        inverse_depth = rho * forward[pixels] / ahead.clamp(min=1e-6)
        values = torch.vstack([solid * colours, solid * inverse_depth, real * (in_photo[0] & in_photo[1])])
        sums.scatter_add_(1, pixels.expand(5, -1), share * values)
        clear.scatter_add_(0, pixels, -share * solid)

    weight = torch.where(forward > 0, 1 - clear, 0).clamp(min=1e-6)
    photo, inverse_depth, seen = (sums / weight).view(5, *size).split([3, 1, 1])
    return Frame(photo.clamp(0, 1), None, inverse_depth[0], seen[0].clamp(0, 1))


def _picked(values: Tensor, pixels: Tensor) -> Tensor:
    return values.gather(1, pixels.expand(len(values), -1))


def _may_meet(slab: Slab, start: Tensor, slope: Tensor, sides: Tensor) -> Tensor:
    """(N,): a quick test of lines of sight (2, N), on a coarse map of where the slab is solid."""
    far, near = map(float, slab.inverse_depth.aminmax())
    drift = float(slope.abs().max()) * (near - far) / 2  # pixels that a line moves within half of the slab
    cell = math.ceil(min(drift, float(sides.max()))) + 2

    row, column = slab.corner
    solid = F.pad(slab.cover[:1], (column, 0, row, 0)).float()
    solid = F.pad(solid, (0, int(sides[0]) - solid.shape[2], 0, int(sides[1]) - solid.shape[1]))
    is_close = F.max_pool2d(F.max_pool2d(solid, cell, ceil_mode=True), 3, stride=1, padding=1)[0] > 0

    middle = start.add(slope, alpha=(far + near) / 2).clamp_(min=0).clamp_(max=sides - 1)  # the border goes on for ever
    x, y = middle.div_(cell).floor_()
    return is_close.flatten().index_select(0, x.add_(y, alpha=is_close.shape[1]).int())


def _meeting(slab: Slab, start: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    """Where in the photo lines of sight (2, N) meet a slab, and its inverse depth there (N,).

    The place depends on the depth, and the depth on the place. Within one slab, two rounds settle both.
    """
    rho = (slab.inverse_depth.min() + slab.inverse_depth.max()) / 2
    for _ in range(2):
        rho = _sampled(slab.inverse_depth[None], start + rho * slope, slab)[0]
    return start + rho * slope, rho


def _sampled(maps: Tensor, places: Tensor, slab: Slab, mode: str = "bilinear") -> Tensor:
    """A slab's maps (C, h, w) at columns and rows of the photo (2, N): (C, N)."""
    in_crop = places - torch.tensor(slab.corner[::-1])[:, None]
    grid = (2 * in_crop + 1) / torch.tensor(maps.shape[:0:-1])[:, None] - 1
    return F.grid_sample(maps[None], grid.T[None, None], mode, "border", align_corners=False)[0, :, 0]


def slabs_as_planes(slabs: list[Slab], size: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Flat RGBA planes, uint8 (D, 4, H, W) from near to far, and the inverse depth of each (D,)."""
    planes = torch.zeros(len(slabs), 4, *size, dtype=torch.uint8)
    for plane, slab in zip(planes, slabs, strict=True):
        row, column = slab.corner
        height, width = slab.inverse_depth.shape
        rgba = torch.cat([slab.colours.clamp(0, 1), slab.cover[:1]])
        plane[:, row : row + height, column : column + width] = (255 * rgba).round().byte()
    return planes, torch.stack([slab.inverse_depth[slab.cover[0]].median() for slab in slabs])
