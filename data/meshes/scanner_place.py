"""Whether a scanner stood at a cloud's origin. Files give the origin as its place even if nobody knew that place."""

import numpy as np
from scipy.spatial import KDTree

SAMPLES = 2000
NEIGHBOURS = 8


def is_camera_frame(points: np.ndarray, width: int) -> bool:
    """Whether these rows of `width` points are a depth camera's: all of a column then lie in one direction sideways."""
    if not 1 < width < len(points) or len(points) % width:
        return False
    x, _, z = points.reshape(-1, width, 3).transpose(2, 0, 1)
    with np.errstate(all="ignore"):
        directions = np.ma.masked_invalid(x / z)  # (rows, columns)
        down_a_column = np.ma.median(np.abs(np.ma.diff(directions, axis=0)))
        along_a_row = np.ma.median(np.abs(np.ma.diff(directions, axis=1)))
        return bool(down_a_column < 1e-3 * along_a_row)


def is_scanned_from_origin(points: np.ndarray) -> bool:
    """Whether the points thin out with their distance from the origin, and a tenth lie well below it, as a floor."""
    points = points[(np.abs(points) < 1e100).all(1) & points.any(1)]
    if len(points) <= NEIGHBOURS:
        return False
    some = points[:: max(len(points) // SAMPLES, 1)]
    ranges = np.linalg.norm(some, axis=1)
    if np.mean(some[:, 2] < -0.25 * ranges) < 0.1:
        return False
    thinned = points[:: max(len(points) // (100 * SAMPLES), 1)]
    spacings = KDTree(thinned).query(some, NEIGHBOURS + 1)[0][:, -1]
    with np.errstate(all="ignore"):
        return bool(np.corrcoef(np.log(ranges), np.log(spacings + 1e-9 * ranges))[0, 1] > 0.6)
