"""Building a scene of triangles from simple solids. Points are (x, height, z) in metres: right, up and ahead."""

from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from common.errors import require


class Finish(IntEnum):
    """How a surface is painted, beyond its colour."""

    PLAIN = 0
    FACADE = 1  # with rows of windows
    GLASS = 2
    LAMP = 3  # it shines by itself
    PAVING = 4


class Paint(NamedTuple):
    """What a solid's surface is."""

    label: int
    colour: ArrayLike  # red, green and blue in [0, 1]
    finish: Finish = Finish.PLAIN


class Triangles(NamedTuple):
    """A whole scene. Each array has a row for each triangle."""

    corners: np.ndarray  # (N, 3, 3)
    labels: np.ndarray
    colours: np.ndarray  # (N, 3)
    finishes: np.ndarray
    origins: np.ndarray  # (N, 3): the lowest corner of its solid, where a pattern starts


class Solids:
    """Collects solids. They are given about the place that `stand_at` last set."""

    def __init__(self) -> None:
        self._parts: list[Triangles] = []
        self.stand_at(0, 0)

    def stand_at(self, x: float, z: float, heading: float = 0, lift: float = 0) -> None:
        """`heading` turns the solids' z towards x, in radians."""
        self._place = np.array([x, lift, z])
        self._turn = turn_about_vertical(heading)

    def triangles(self) -> Triangles:
        """All that has been added."""
        return Triangles(*map(np.concatenate, zip(*self._parts, strict=True)))

    def add(self, corners: np.ndarray, paint: Paint, shades: ArrayLike = 1.0) -> None:
        """Triangles (N, 3, 3). `shades` (N,) makes each lighter or darker."""
        corners = corners @ self._turn.T + self._place
        count = len(corners)
        colours = np.broadcast_to(shades, count)[:, None] * np.asarray(paint.colour)
        origins = np.broadcast_to(corners.min(axis=(0, 1)), (count, 3))
        self._parts.append(
            Triangles(corners, np.full(count, paint.label), colours, np.full(count, paint.finish), origins)
        )

    def box(self, foot: ArrayLike, size: ArrayLike, paint: Paint) -> None:
        """`foot` is the centre of its bottom."""
        self.add((_unit("box") + np.array([0, 0.5, 0])) * size + foot, paint)

    def ball(self, centre: ArrayLike, radii: ArrayLike, paint: Paint) -> None:
        """An ellipsoid."""
        self.add(_unit("ball") * radii + centre, paint)

    def rod(self, points: Sequence[ArrayLike], radius: float, paint: Paint, taper: float = 1, sides: int = 6) -> None:
        """A round rod through the `points`. Its last radius is `taper` times its first."""
        radii = radius * np.linspace(1, taper, len(points))
        angles = np.arange(sides)[:, None] * 2 * np.pi / sides
        for (start, end), (first, last) in zip(pairwise(np.array(points, float)), pairwise(radii), strict=True):
            _, _, axes = np.linalg.svd((end - start)[None])  # the last two are at right angles to the rod
            ring = np.cos(angles) * axes[1] + np.sin(angles) * axes[2]
            self.between(start + first * ring, end + last * ring, paint)

    def slab(self, outline: Sequence[tuple[float, float]], width: float, paint: Paint) -> None:
        """A shape with this outline from the side, as (z, height), and this width along x."""
        z, height = np.array(outline).T
        left, right = (np.column_stack([np.full(len(z), x), height, z]) for x in (-width / 2, width / 2))
        self.between(left, right, paint)

    def between(self, first: np.ndarray, second: np.ndarray, paint: Paint) -> None:
        """The solid between two outlines (n, 3). Each one's centre must see all of it."""
        first_next = np.roll(first, -1, axis=0)
        second_next = np.roll(second, -1, axis=0)
        triangles = [
            (first, first_next, second),
            (second, first_next, second_next),
            (first, first_next, np.broadcast_to(first.mean(0), first.shape)),
            (second, second_next, np.broadcast_to(second.mean(0), second.shape)),
        ]
        self.add(np.concatenate([np.stack(corners, axis=1) for corners in triangles]), paint)


def turn_about_vertical(angle: float) -> np.ndarray:
    """(3, 3), which takes z towards x."""
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]])


@cache
def _unit(kind: str) -> np.ndarray:
    """The triangles of a box of side 1 or a ball of radius 1, about the origin."""
    creation = require("trimesh").creation
    return np.array((creation.box() if kind == "box" else creation.icosphere(subdivisions=1)).triangles)
