"""A picture in depth: each pixel comes into focus on one of a few planes (Choi et al., Neural 3D Holography, 2021)."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from models.holo.optics import Optics
from models.holo.propagator import Propagator


def plane_of_each_pixel(nearness: Tensor, planes: int) -> Tensor:
    """From 1 / depth to the index of a plane, where 0 is the farthest.

    Behind an eyepiece, evenly spaced planes are about evenly spaced in 1 / depth. The scene is stretched over all of
    them, but for its nearest and farthest 1%, so that a few wrong pixels cannot squash it.
    """
    values = nearness.flatten().sort().values
    far, near = values[len(values) // 100], values[-1 - len(values) // 100]
    if near == far:
        far, near = values[0], values[-1]
    share = (nearness - far) / (near - far).clamp(min=1e-30)
    return (share.clamp(0, 1) * (planes - 1)).round().long()


class Layers(Propagator):
    """Carries light to several planes, and keeps of each only its own pixels: sum_j m_j P_j.

    That is one linear map with an exact adjoint, so every method and score takes it in place of a flat `Propagator`.
    Light that is out of focus is left free.
    """

    def __init__(
        self, optics: Optics, distances: Sequence[float], planes: Tensor, flat: Callable[..., Propagator] = Propagator
    ) -> None:
        """`planes` (*roi) holds each pixel's index into the `distances`, which are in cm. `flat` makes one plane's."""
        self.optics = optics
        self.slm = optics.slm
        self.roi = optics.roi
        self.distances = distances
        self.layers = [
            (planes == index, flat(replace(optics, distance=distances[index]), planes.device))
            for index in planes.unique().tolist()
        ]

    def __call__(self, field: Tensor) -> Tensor:
        """(..., *slm) to (..., *roi): each pixel's field on its own plane."""
        arrived = field.new_zeros((), dtype=torch.complex64)
        for mask, propagator in self.layers:
            arrived = torch.where(mask, propagator(field), arrived)
        return arrived

    def back(self, field: Tensor) -> Tensor:
        """(..., *roi) to (..., *slm)."""
        total = field.new_zeros((), dtype=torch.complex64)
        for mask, propagator in self.layers:
            total = total + propagator.back(field * mask)
        return total
