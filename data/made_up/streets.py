"""Made-up streets of boxes and balls, with CARLA's classes. x is right, y down, z along the road, and the rig at 0."""

from typing import NamedTuple

import numpy as np

from common.seeding import key

NONE, BUILDING, FENCE, OTHER, PEDESTRIAN, POLE, LINE, ROAD, SIDEWALK, VEGETATION, VEHICLE, WALL, SIGN = range(13)
GROUND = 1.5  # metres below the cameras


class Thing(NamedTuple):
    """A box, or the ball inside it."""

    label: int
    low: np.ndarray  # (3,): the corners of its box
    high: np.ndarray
    tint: np.ndarray  # (3,), about 0
    ball: bool


class Street(NamedTuple):
    """All that stands in one street, and its road."""

    things: list[Thing]
    kerbs: tuple[float, float]  # x of the road's edges
    phase: float  # of the dashes


def make_street(name: str) -> Street:
    """The same street for the same name."""
    rng = np.random.default_rng(key("street", name))
    things = []
    between = rng.uniform

    def any_tint() -> np.ndarray:
        return rng.normal() + 0.6 * rng.standard_normal(3)

    def add(
        label: int,
        x: float,
        z: float,
        size: tuple[float, ...],
        lift: float = 0,
        tint: np.ndarray | None = None,
        ball: bool = False,
    ) -> None:
        """Centred on x and z, with its foot `lift` above the ground."""
        wide, tall, deep = size
        low = np.array([x - wide / 2, GROUND - lift - tall, z - deep / 2])
        high = np.array([x + wide / 2, GROUND - lift, z + deep / 2])
        own = any_tint()
        things.append(Thing(label, low, high, own if tint is None else tint, ball))

    half = between(3.5, 6)
    middle = between(-1, 1) * (half - 2.6)  # every camera of the rig stays 1.5 m from the kerb
    for side in (-1, 1):
        kerb = middle + side * half
        walk = between(2, 3.5)  # the sidewalk's width
        add(SIDEWALK, kerb + side * walk / 2, 80, (walk, 0.15, 240))
        z = -25.0
        while z < 90:
            length = between(8, 20)
            line = kerb + side * (walk + between(0.2, 4))
            if rng.random() < 0.65:
                add(BUILDING, line + side * 5, z + length / 2, (10, between(5, 20), length - between(0, 3)))
            else:
                add(rng.choice([FENCE, WALL]), line, z + length / 2, (0.3, between(1, 2.6), length))
            z += length
        for _ in range(4):
            x = kerb + side * between(1, walk + 3)
            z = between(-6, 45)
            crown = between(2.2, 4.5)
            trunk = between(2, 3)
            shade = any_tint()
            add(VEGETATION, x, z, (0.4, trunk + 0.5, 0.4), tint=shade)
            add(VEGETATION, x, z, (crown, crown, crown), trunk, ball=True, tint=shade)
        for z in between(-3, 26, 4):
            x = kerb + side * between(0.3, 0.8)
            add(POLE, x, z, (0.22, between(3.5, 8), 0.22))
            if rng.random() < 0.5:
                add(SIGN, x - side * 0.1, z - 0.1, (0.7, 0.8, 0.7), between(2, 2.8))
        for z in between(-3, 18, 3):
            x = kerb + side * between(0.6, walk)
            tall = between(1.3, 1.6)
            shade = any_tint()
            add(PEDESTRIAN, x, z, (0.5, tall, 0.45), 0.15, tint=shade)
            add(PEDESTRIAN, x, z, (0.3, 0.3, 0.3), tall + 0.15, ball=True, tint=shade)
        for z in between(-3, 16, 2):
            add(OTHER, kerb + side * between(0.6, walk), z, (0.7, between(0.9, 1.3), 0.7))
    for z in between(7, 45, 4):
        x = middle + between(-1, 1) * (half - 1.1)
        shade = any_tint()
        add(VEHICLE, x, z, (1.8, 0.75, 4.2), 0.15, tint=shade)
        add(VEHICLE, x, z, (1.55, 0.6, 2.2), 0.9, tint=shade)
    return Street(things, (middle - half, middle + half), between(0, 6))
