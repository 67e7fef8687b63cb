"""A left photo, moved to the right one by its disparity: `python -m benchmarks.gvs_photos LEFT RIGHT DISPARITY`."""

import sys
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.plain_gvs import plain_warp
from common.pixels import psnr
from data.depth_maps import read_map
from data.gvs.photo_depth import inverse_depth_of
from data.images import read_image
from models.gvs.paths import poses_at
from pipelines import gvs


def scores_of_pair(left: Path, right: Path, disparity_map: Path) -> dict[str, float]:
    """PSNR, without the strip that the left camera never saw. Holes are the pixels that the plain warp leaves empty."""
    photo = read_image(left)
    target = read_image(right)
    step = poses_at(torch.tensor([[1.0, 0, 0]]))
    views = gvs.render_photo(left, disparity_map, depth_kind="disparity", baseline=1, path=step)
    assert views.photos is not None
    ours = views.photos[0]

    width = photo.shape[2]
    disparity = torch.from_numpy(inverse_depth_of(read_map(disparity_map), "disparity", None, 1 / width, disparity_map))
    plain, is_hole = plain_warp(photo, disparity)
    columns = torch.arange(width)
    is_scored = columns <= (columns - disparity).amax(1, keepdim=True)

    def score(picture: Tensor, where: Tensor) -> float:
        return float(psnr(picture[:, None, where], target[:, None, where]))

    return {
        "ours": score(ours, is_scored),
        "plain warp": score(plain, is_scored),
        "unmoved": score(photo, is_scored),
        "ours in holes": score(ours, is_scored & is_hole),
        "plain warp in holes": score(plain, is_scored & is_hole),
    }


if __name__ == "__main__":
    for name, value in scores_of_pair(*map(Path, sys.argv[1:])).items():
        print(f"{name}: {value:.2f} dB")
