"""Filling the holes of a map."""

import numpy as np
from scipy.ndimage import distance_transform_edt


def from_nearest(values: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """A copy of `values` (H, W), in which each unknown pixel has the value of the nearest known one."""
    if is_known.all():
        return values.copy()
    rows, columns = distance_transform_edt(~is_known, return_distances=False, return_indices=True)
    return values[rows, columns]
