"""What stands in a made-up town. Each function adds one thing at the solids' present place, facing along z."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from data.made_up.solids import Finish, Paint, Solids
from data.made_up.streets import BUILDING, FENCE, OTHER, PEDESTRIAN, POLE, SIGN, VEGETATION, VEHICLE

STOREY = 3.0  # metres; a bay of windows is as wide
STEEL = Paint(POLE, (0.42, 0.44, 0.46))
TYRE = Paint(VEHICLE, (0.05, 0.05, 0.06))
HUB = Paint(VEHICLE, (0.72, 0.73, 0.75))
WINDSCREEN = Paint(VEHICLE, (0.09, 0.12, 0.15), Finish.GLASS)
HEADLIGHT = Paint(VEHICLE, (0.95, 0.93, 0.80), Finish.LAMP)
TAIL_LIGHT = Paint(VEHICLE, (0.75, 0.08, 0.06), Finish.LAMP)
SKIN = Paint(PEDESTRIAN, (0.76, 0.57, 0.45))
TROUSERS = Paint(PEDESTRIAN, (0.14, 0.17, 0.27))
BARK = Paint(VEGETATION, (0.27, 0.20, 0.14))


class Palette(NamedTuple):
    """A town's colours. A label map cannot tell them, so they hold for a whole town, and a style can."""

    walls: np.ndarray
    roofs: np.ndarray
    leaves: np.ndarray
    cars: np.ndarray
    coats: np.ndarray


def near(colour: ArrayLike, rng: Generator) -> np.ndarray:
    """One thing's own shade of a town's colour."""
    return (np.asarray(colour) * rng.uniform(0.9, 1.1) + rng.normal(0, 0.012, 3)).clip(0, 1)


# ----------------------------------------------------------------------------------------------------------------------
# Buildings and plants


def building(solids: Solids, width: float, length: float, storeys: int, palette: Palette, rng: Generator) -> None:
    """A house with a pitched roof if it is low, else a block with a cornice."""
    height = storeys * STOREY
    solids.box((0, 0, 0), (width, height, length), Paint(BUILDING, near(palette.walls, rng), Finish.FACADE))
    roof = Paint(BUILDING, near(palette.roofs, rng))
    if storeys <= 2:
        eave = length / 2 + 0.5
        solids.slab([(-eave, height), (eave, height), (0, height + 0.25 * length)], width + 1, roof)
    else:
        solids.box((0, height, 0), (width + 0.7, 0.6, length + 0.7), roof)


def leaves(solids: Solids, places: np.ndarray, size: float, paint: Paint, rng: Generator) -> None:
    """A small triangle at each of the `places` (N, 3), which gives a plant its ragged outline."""
    corners = places[:, None] + rng.normal(0, size, (len(places), 3, 3))
    solids.add(corners, paint, shades=rng.uniform(0.85, 1.2, len(places)))


def conifer(solids: Solids, height: float, palette: Palette, rng: Generator) -> None:
    """Cones above each other, with twigs at their rims."""
    paint = Paint(VEGETATION, 0.8 * near(palette.leaves, rng))
    solids.rod([(0, 0, 0), (0, 0.4 * height, 0)], 0.018 * height, BARK)
    spread = rng.uniform(0.2, 0.3) * height
    for level in np.linspace(rng.uniform(0.12, 0.3), 0.82, 5):
        tier = [(0, level * height, 0), (0, min(level + 0.3, 1) * height, 0)]
        solids.rod(tier, 0.8 * (1 - level) * spread, paint, taper=0.02, sides=7)

    level = rng.uniform(0.25, 0.95, 200)
    angle = rng.uniform(0, 2 * np.pi, len(level))
    reach = 0.8 * (1 - level) * spread
    leaves(solids, np.column_stack([reach * np.cos(angle), level * height, reach * np.sin(angle)]), 0.22, paint, rng)


def leafy_tree(solids: Solids, height: float, palette: Palette, rng: Generator) -> None:
    """A trunk, and a crown of several clumps."""
    paint = Paint(VEGETATION, near(palette.leaves, rng))
    solids.rod([(0, 0, 0), (0, 0.6 * height, 0)], 0.028 * height, BARK, taper=0.6)
    for _ in range(5):
        centre = np.array([0, 0.7 * height, 0]) + rng.normal(0, 0.09 * height, 3)
        radius = rng.uniform(0.14, 0.22) * height
        solids.ball(centre, 0.75 * radius, paint)
        directions = rng.normal(size=(160, 3))
        leaves(solids, centre + radius * directions / np.linalg.norm(directions, axis=1)[:, None], 0.15, paint, rng)


def hedge(solids: Solids, length: float, palette: Palette, rng: Generator) -> None:
    """A clipped one."""
    paint = Paint(VEGETATION, near(palette.leaves, rng))
    size = np.array([0.9, rng.uniform(1, 2.2), length])
    solids.box((0, 0, 0), size, paint)
    leaves(solids, size * rng.uniform((-0.55, 0.1, -0.5), (0.55, 1.02, 0.5), (int(30 * length), 3)), 0.08, paint, rng)


def fence(solids: Solids, length: float, rng: Generator) -> None:
    """Pickets, or posts with rails."""
    paint = Paint(FENCE, near((0.56, 0.45, 0.33), rng))
    height = rng.uniform(1, 2.4)
    gap = rng.choice([0.35, 2.0])
    for z in np.arange(-length / 2, length / 2, gap):
        solids.box((0, 0, z), (0.08, height, 0.12), paint)
    for share in (0.3, 0.6, 0.9):
        solids.box((0, share * height, 0), (0.05, 0.09, length), paint)


# ----------------------------------------------------------------------------------------------------------------------
# Street furniture. An arm reaches along z, so these stand facing the road.


def _mast(solids: Solids, height: float, reach: float) -> np.ndarray:
    """A pole on a plinth, with a bent arm. Returns the arm's end."""
    solids.rod([(0, 0, 0), (0, 0.6, 0)], 0.2, STEEL, taper=0.75)
    solids.rod([(0, 0, 0), (0, height, 0)], 0.11, STEEL, taper=0.6)
    arm = np.array([(0, height - 0.5, 0), (0, height + 0.3, 0.35 * reach), (0, height + 0.6, reach)])
    solids.rod(list(arm), 0.06, STEEL)
    return arm[-1]


def street_lamp(solids: Solids, height: float) -> None:
    """It leans over the road."""
    solids.ball(_mast(solids, height, reach=1.8), (0.18, 0.12, 0.42), Paint(POLE, (0.9, 0.88, 0.75), Finish.LAMP))


def traffic_light(solids: Solids, rng: Generator) -> None:
    """It hangs over a lane."""
    foot = _mast(solids, rng.uniform(5, 6.5), reach=rng.uniform(3, 5.5)) - (0, 1.1, 0)
    solids.box(foot, (0.3, 1.1, 0.4), Paint(SIGN, (0.86, 0.68, 0.10)))


def road_sign(solids: Solids, rng: Generator) -> None:
    """A plate on a thin pole."""
    height = rng.uniform(2, 2.6)
    solids.rod([(0, 0, 0), (0, height, 0)], 0.05, STEEL)
    solids.box((0, height, 0), (0.1, rng.uniform(0.6, 1), rng.uniform(0.35, 0.7)), Paint(SIGN, (0.86, 0.68, 0.10)))


def furniture(solids: Solids, rng: Generator) -> None:
    """A bin, a bench or a kiosk."""
    paint = Paint(OTHER, near((0.17, 0.30, 0.33), rng))
    kind = rng.integers(3)
    if kind == 0:
        solids.rod([(0, 0, 0), (0, 1, 0)], 0.28, paint, taper=1.15, sides=8)
    elif kind == 1:
        solids.box((0, 0.4, 0), (1.7, 0.08, 0.5), paint)
        solids.box((0, 0.55, -0.25), (1.7, 0.35, 0.06), paint)
        for x in (-0.75, 0.75):
            solids.box((x, 0, 0), (0.08, 0.4, 0.45), paint)
    else:
        solids.box((0, 0, 0), (1.6, 2.2, 0.9), paint)
        solids.box((0, 2.2, 0), (2, 0.15, 1.3), paint)


# ----------------------------------------------------------------------------------------------------------------------
# People and vehicles


def _person(solids: Solids, hips: ArrayLike, feet: np.ndarray, hands: np.ndarray, coat: Paint, lean: float) -> None:
    """`feet` and `hands` are (2, 3): the left one and the right one."""
    hips = np.asarray(hips)
    neck = hips + np.array([0, 0.58, lean])
    solids.ball((hips + neck) / 2, (0.23, 0.38, 0.16), coat)
    solids.ball(neck + np.array([0, 0.15, 0.02]), (0.11, 0.13, 0.12), SKIN)
    for side, foot, hand in zip((-1, 1), feet, hands, strict=True):
        sideways = np.array([side, 0, 0])
        knee = (hips + foot) / 2 + 0.08 * sideways + (0, 0.05, 0.06 + lean)
        solids.rod([hips + 0.1 * sideways, knee, foot], 0.1, TROUSERS, taper=0.6)
        solids.rod([neck + 0.2 * sideways - (0, 0.08, 0), hand], 0.06, coat)


def pedestrian(solids: Solids, palette: Palette, rng: Generator) -> None:
    """In the middle of a stride."""
    stride = rng.uniform(-0.3, 0.3)
    hips = rng.uniform(0.8, 0.98)
    feet = np.array([(-0.12, 0, stride), (0.12, 0, -stride)])
    hands = np.array([(-0.3, hips - 0.05, -stride), (0.3, hips - 0.05, stride)])
    _person(solids, (0, hips, 0), feet, hands, Paint(PEDESTRIAN, near(palette.coats, rng)), lean=0)


def _wheel(solids: Solids, x: float, z: float, radius: float, width: float) -> None:
    for paint, size, thickness in ((TYRE, radius, width), (HUB, 0.55 * radius, width + 0.02)):
        solids.rod([(x - thickness / 2, radius, z), (x + thickness / 2, radius, z)], size, paint, sides=12)


def rider(solids: Solids, palette: Palette, rng: Generator) -> None:
    """On a motorbike or a bicycle, about 2 m long. As in CARLA, the rider's class is pedestrian."""
    paint = Paint(VEHICLE, near(palette.cars, rng))
    has_motor = rng.random() < 0.7
    for z in (-0.68, 0.68):
        _wheel(solids, 0, z, radius=0.33, width=0.18 if has_motor else 0.06)
    if has_motor:
        solids.ball((0, 0.62, 0.1), (0.22, 0.3, 0.6), paint)
        solids.slab([(-0.95, 0.8), (-0.2, 0.55), (-0.2, 0.85), (-0.95, 0.95)], rng.uniform(0.22, 0.4), paint)
        solids.box((0, 0.8, -0.96), (0.16, 0.08, 0.04), TAIL_LIGHT)
    solids.rod([(0, 0.33, -0.68), (0, 0.85, -0.25), (0, 0.9, 0.45), (0, 0.33, 0.68)], 0.035, paint)
    solids.rod([(-0.38, 1.08, 0.42), (0.38, 1.08, 0.42)], 0.03, TYRE)

    feet = np.array([(-0.24, 0.32, -0.1), (0.24, 0.32, -0.1)])
    hands = np.array([(-0.33, 1.08, 0.42), (0.33, 1.08, 0.42)])
    _person(solids, (0, 0.92, -0.25), feet, hands, Paint(PEDESTRIAN, near(palette.coats, rng)), lean=0.18)


def car(solids: Solids, palette: Palette, rng: Generator) -> None:
    """A saloon, a hatchback or a van, at most 4.6 m long."""
    paint = Paint(VEHICLE, near(palette.cars, rng))
    # Where the cabin's foot begins and ends, as shares of the half length, and the heights of its waist and roof.
    back, front, waist, roof = ((-0.62, 0.45, 0.9, 1.4), (-0.95, 0.45, 0.95, 1.5), (-0.99, 0.7, 1.2, 1.95))[
        rng.choice(3, p=(0.45, 0.35, 0.2))
    ]
    half = rng.uniform(1.9, 2.3)
    width = rng.uniform(1.65, 1.85)
    back *= half
    front *= half

    body = [
        (-half, 0.3),
        (half, 0.3),
        (half, waist - 0.25),
        (front, waist),
        (-half + 0.08, waist),
        (-half, waist - 0.2),
    ]
    solids.slab(body, width, paint)
    roof_back = back + (0.5 if back > -0.9 * half else 0.2)
    roof_front = front - 0.6
    solids.slab([(back, waist), (front, waist), (roof_front, roof), (roof_back, roof)], width - 0.2, WINDSCREEN)
    solids.box((0, roof, (roof_back + roof_front) / 2), (width - 0.2, 0.06, roof_front - roof_back), paint)

    for side in (-1, 1):
        x = side * (width / 2 - 0.1)
        middle = (back + front) / 2
        for foot, top in ((back, roof_back), (middle, middle), (front, roof_front)):  # the pillars
            solids.rod([(x, waist, foot), (x, roof, top)], 0.055, paint, sides=4)
        for z in (-0.62 * half, 0.62 * half):
            _wheel(solids, x, z, radius=0.34, width=0.24)
        solids.box((0.75 * x, waist - 0.42, half), (0.34, 0.15, 0.06), HEADLIGHT)
        solids.box((0.75 * x, waist - 0.34, -half), (0.34, 0.15, 0.06), TAIL_LIGHT)
    for z in (-half, half):  # the bumpers
        solids.box((0, 0.28, z), (width, 0.16, 0.12), TYRE)
