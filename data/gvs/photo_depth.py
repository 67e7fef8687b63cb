"""A photo's depth map, in metres."""

from pathlib import Path

import numpy as np

from data.depth_maps import Kind, is_stretched, nearness_of


def inverse_depth_of(
    values: np.ndarray, kind: Kind | None, scale: float | None, disparity_scale: float, name: Path | str
) -> np.ndarray:
    """float32 (H, W), per metre. `scale` turns the values into metres, or into pixels of disparity.

    By default 16-bit depths are millimetres, as depth cameras write them, and 16-bit disparities are 256ths of a pixel,
    as KITTI's are. `disparity_scale` is fx / W times the stereo baseline.
    """
    nearness = nearness_of(values, kind, name)
    is_16_bit = values.dtype.kind in "ui" and values.dtype.itemsize > 1
    if kind == "disparity":
        pixels = nearness * (scale or (1 / 256 if is_16_bit else 1))
        return pixels / (nearness.shape[1] * disparity_scale)
    if is_stretched(values):  # it has no unit, so its nearest point is put at a metre
        return nearness / nearness.max()
    return nearness / (scale or (0.001 if is_16_bit else 1))
