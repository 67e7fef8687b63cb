"""From a photo's depth map to the plane that each pixel of the ROI comes into focus on."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common.errors import InputError
from data.depth_maps import check_proportions
from data.holo.photos import Fit
from models.holo.layers import Layers, plane_of_each_pixel
from models.holo.optics import Optics

PLANES = 5
DEPTH_RANGE = 0.04  # of the distance: 8 mm at 20 cm, as in Neural 3D Holography


@dataclass(frozen=True)
class Scene:
    """A photo's planes. The farthest part of the scene lies at the optics' distance, and nearer ones beyond it."""

    planes: Tensor  # (*roi): from 0 to count - 1
    count: int
    depth_range: float | None  # cm

    def layers(self, optics: Optics) -> Layers:
        """The propagator that has each pixel in focus."""
        span = DEPTH_RANGE * optics.distance if self.depth_range is None else self.depth_range
        if span == 0:
            raise InputError("all planes would lie in one place: give a --depth-range in cm")
        distances = np.linspace(optics.distance, optics.distance + span, self.count).round(6).tolist()
        return Layers(optics, distances, self.planes)


def planes_on_roi(nearness: np.ndarray, count: int, photo: Image.Image, fit: Fit) -> Tensor:
    """Each pixel's plane, fitted to the ROI as the photo is. No two planes are blended."""
    planes = Image.fromarray(plane_of_each_pixel(torch.from_numpy(nearness), count).byte().numpy())
    check_proportions(planes.size, photo.size, "the depth map")
    nearest = Image.Resampling.NEAREST
    return torch.from_numpy(np.array(fit.placed(planes.resize(photo.size, nearest), nearest)))
