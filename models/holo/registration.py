"""Finding the ROI in a camera's frames, however that is turned, mirrored and magnified.

Through the patterns, each place of the ROI gets brighter and darker in an order of its own. The camera's pixel that
follows the same order looks at that place. What all frames share, such as a dark level or a dim corner, drops out.
"""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import require
from models.holo.camera import DEGREE, centres, legendre

CELLS = 24  # along the ROI's shorter side
REFITS = 6
THUMBNAIL = 256  # pixels along a frame's longer side
TOLERANCE = 0.8  # cells by which a match may miss a plain perspective, through the lens's distortion


@dataclass(frozen=True)
class Registration:
    """A first mapping, as `Camera` takes it."""

    mapping: Tensor
    agreement: float  # the share of the ROI's cells that were found where it says


def shrunk(pictures: Tensor, size: tuple[int, ...]) -> Tensor:
    """(N, H, W) to (N, *size)."""
    return F.interpolate(pictures[None], size, mode="bilinear", antialias=True)[0]


def cells_of(intensity: Tensor) -> Tensor:
    """Pictures of the ROI (N, rows, columns), in the cells that are looked for."""
    shrink = min(CELLS / min(intensity.shape[1:]), 1)
    return shrunk(intensity, tuple(round(side * shrink) for side in intensity.shape[1:]))


def thumbnail(frame: Tensor) -> Tensor:
    """A frame (H, W), small and smooth enough to search."""
    shrink = min(THUMBNAIL / max(frame.shape), 1)
    size = tuple(max(round(side * shrink), 1) for side in frame.shape)
    return F.avg_pool2d(shrunk(frame[None], size), 3, 1, 1, count_include_pad=False)[0]


def standardised(series: Tensor) -> Tensor:
    """Columns of mean 0 and length 1, whose products are correlations."""
    return F.normalize(series - series.mean(0), dim=0)


def register(cells: Tensor, thumbnails: Tensor, frame_size: tuple[int, ...]) -> Registration | None:
    """`cells` (N, rows, columns) are what N patterns should show, and `thumbnails` (N, h, w) what the camera saw."""
    _, rows, columns = cells.shape
    best = (standardised(cells.flatten(1)).T @ standardised(thumbnails.flatten(1))).numpy().argmax(1)
    found = torch.from_numpy(np.stack(np.unravel_index(best, thumbnails.shape[1:]), axis=1)) + 0.5
    found = found.double() * torch.tensor(frame_size) / torch.tensor(thumbnails.shape[1:])  # (cells, 2)
    places = torch.cartesian_prod(centres(rows), centres(columns)).double()

    # The residuals are measured in the ROI, where a cell has a known size.
    in_cells = places * torch.tensor([rows, columns]) / 2
    with warnings.catch_warnings(action="ignore"):  # that nothing fits, which the caller explains
        _, inliers = require("skimage.measure", "scikit-image").ransac(
            (found.numpy(), in_cells.numpy()),
            require("skimage.transform", "scikit-image").ProjectiveTransform,
            min_samples=4,
            residual_threshold=TOLERANCE,
            max_trials=500,
            stop_probability=0.999,
            rng=0,
        )
    if inliers is None or inliers.sum() < 30:
        return None

    # A cubic holds a perspective and a lens's distortion well enough to start from.
    is_cubic = torch.arange(DEGREE + 1)[:, None] + torch.arange(DEGREE + 1) <= 3
    terms = (legendre(places[:, 0])[:, :, None] * legendre(places[:, 1])[:, None])[:, is_cubic]
    agreement = float(np.mean(inliers))
    is_inlier = torch.from_numpy(inliers)
    for _ in range(REFITS):  # a lens bends the corners away from the perspective, so their matches join in only now
        solution = torch.linalg.lstsq(terms[is_inlier], found[is_inlier]).solution
        misses = (terms @ solution - found).norm(dim=1)
        is_inlier = misses < 4 * misses[is_inlier].median()
    mapping = torch.zeros(2, DEGREE + 1, DEGREE + 1, dtype=torch.float64)
    mapping[:, is_cubic] = solution.T
    return Registration(mapping.float(), agreement)
