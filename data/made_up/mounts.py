"""The cameras of made-up towns: CARLA's, Cityscapes', and others between those two."""

import math
from typing import NamedTuple

import numpy as np

from common.seeding import key


class Mount(NamedTuple):
    """A camera on a car."""

    fov: float  # degrees, from left to right
    proportions: float | None  # its pictures' width over their height. None: those of the size that is asked for.
    height: float  # metres above the road
    dip: float  # radians that it looks down

    @property
    def zoom(self) -> float:
        """How much larger it shows things than a 90 degree field does."""
        return round(1 / math.tan(math.radians(self.fov) / 2), 9)  # so that 90 degrees give exactly 1

    def camera(self, size: tuple[int, ...]) -> tuple[float, float, float, float]:
        """fx / W, fy / H, cx / W and cy / H, for a picture that is squeezed into this size."""
        proportions = self.proportions or size[1] / size[0]
        return self.zoom / 2, proportions * self.zoom / 2, 0.5, 0.5


ROOF = Mount(fov=90, proportions=None, height=1.8, dip=0)  # as in the paper's CARLA set
WINDSCREEN = Mount(fov=49, proportions=2, height=1.22, dip=0.04)  # as in Cityscapes
PROPORTIONS = (1, 4 / 3, 4 / 3, 16 / 9, 2, 3.3)


def mount_of_scene(name: str, index: int) -> Mount:
    """Of every five scenes, two have CARLA's camera, one has Cityscapes', and two have a random one."""
    if index % 5 < 2:
        return ROOF
    if index % 5 == 2:
        return WINDSCREEN

    rng = np.random.default_rng(key("mount", name))
    fov = rng.uniform(42, 100)
    # A label map hardly shows the camera's height, and a wrong guess scales every depth. So it follows the field,
    # as it does in real sets: KITTI's camera has 81 degrees at 1.65 m.
    height = np.interp(fov, (WINDSCREEN.fov, ROOF.fov), (WINDSCREEN.height, ROOF.height)) * rng.normal(1, 0.03)
    return Mount(fov, float(rng.choice(PROPORTIONS)), float(height), dip=rng.uniform(-0.05, 0.07))
