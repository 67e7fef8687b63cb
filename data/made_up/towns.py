"""Made-up towns. The cameras stand in a lane, on a car's roof as CARLA's do, or behind its windscreen.

x is right of the road's centre line, and z along the road. The middle camera is at z = 0.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from common.seeding import key
from data.made_up import town_things as things
from data.made_up.mounts import ROOF, Mount
from data.made_up.solids import Finish, Paint, Solids, Triangles, turn_about_vertical
from data.made_up.streets import ROAD, SIDEWALK, VEGETATION, WALL
from data.made_up.town_things import STOREY, Palette

LANE = 3.5
PARKING = 2.2  # the width of a strip of parked cars
KERB = 0.14
CORNER = 4.0  # the kerb's radius at a junction
START, END = -40.0, 110.0  # z of what is built
FAR = 400.0  # where the ground ends

WALLS = ((0.80, 0.72, 0.58), (0.62, 0.34, 0.26), (0.78, 0.78, 0.76), (0.55, 0.60, 0.64), (0.80, 0.62, 0.42))
ROOFS = ((0.42, 0.20, 0.15), (0.24, 0.25, 0.28))
LEAVES = ((0.24, 0.42, 0.16), (0.34, 0.44, 0.14), (0.18, 0.36, 0.20))
CARS = ((0.68, 0.12, 0.10), (0.14, 0.28, 0.60), (0.80, 0.80, 0.82), (0.85, 0.65, 0.14))
COATS = ((0.66, 0.22, 0.18), (0.25, 0.45, 0.35), (0.75, 0.70, 0.55))


class Road(NamedTuple):
    """What the markings follow."""

    half: float  # of its width
    junction: float | None  # z of the middle of a cross road, which has two lanes
    phase: float  # of the dashes
    edge_lines: bool

    def crosses_at(self, z: float, margin: float) -> bool:
        """Whether `z` is within `margin` of the cross road."""
        return self.junction is not None and abs(z - self.junction) < LANE + margin


class Town(NamedTuple):
    """One street, and where the rig stands in it."""

    triangles: Triangles
    road: Road
    place: np.ndarray  # (3,), of the middle camera
    axes: np.ndarray  # (3, 3): as columns, the right, down and forward of a camera that looks ahead
    mount: Mount


def make_town(name: str, mount: Mount = ROOF) -> Town:
    """The same town for the same name. With another mount than CARLA's it is busier, as real streets are."""
    rng = np.random.default_rng(key("town", name))
    palette = Palette(*(rng.choice(colours) for colours in (WALLS, ROOFS, LEAVES, CARS, COATS)))
    lanes = rng.choice([1, 1, 2])  # each way
    junction = rng.uniform(6, 40) if rng.random() < 0.45 else None
    has_parking = mount != ROOF and rng.random() < 0.6
    half = lanes * LANE + (PARKING if has_parking else 0.3)
    road = Road(half, junction, rng.uniform(0, 7), edge_lines=rng.random() < 0.5)
    own_lane = (rng.integers(lanes) + 0.5) * LANE

    solids = Solids()
    solids.box((0, -1, 0), (2 * FAR, 1, 2 * FAR), Paint(ROAD, (0.30, 0.30, 0.32)))
    for side in (-1, 1):
        walk = rng.uniform(2, 4.5)  # the sidewalk's width
        _add_ground(solids, road, side, walk, palette, rng)
        _add_lots(solids, road, side, walk, palette, rng)
        _add_sidewalk_things(solids, road, side, walk, palette, rng)
    _add_skyline(solids, palette, rng)
    _add_traffic(solids, lanes, own_lane, mount.zoom, palette, rng)
    if has_parking:
        _add_parked_cars(solids, road, palette, rng)
    if mount != ROOF:
        _add_bustle(solids, road, palette, rng)

    is_turning = road.crosses_at(0, margin=12) and rng.random() < 0.6
    heading = rng.normal(0, 0.35 if is_turning else 0.03)
    pitch = rng.normal(-mount.dip, 0.012)
    level_axes = np.array([[1, 0, 0], [0, -np.cos(pitch), np.sin(pitch)], [0, np.sin(pitch), np.cos(pitch)]])
    place = np.array([own_lane + rng.uniform(-0.3, 0.3), mount.height, 0])
    return Town(solids.triangles(), road, place, turn_about_vertical(heading) @ level_axes, mount)


def is_marked(road: Road, x: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Whether each point of the road is painted."""
    from_centre = np.abs(x)
    between_lanes = (np.abs((from_centre + LANE / 2) % LANE - LANE / 2) < 0.09) & (from_centre < road.half - 1)
    marked = between_lanes & ((z + road.phase) % 7 < 3)
    if road.edge_lines:
        marked |= np.abs(from_centre - road.half + 0.3) < 0.07
    if road.junction is None:
        return marked

    outside = np.abs(z - road.junction) - LANE  # metres beyond the cross road's edge
    zebra = (outside > 1) & (outside < 3.5) & (x % 1.2 < 0.55)
    stop_line = (np.abs(outside - 4.6) < 0.2) & (x * (z - road.junction) < 0)
    cross_dashes = (np.abs(z - road.junction) < 0.09) & (from_centre > road.half + CORNER) & (x % 7 < 3)
    return (marked & (outside > 5)) | ((zebra | stop_line) & (from_centre < road.half)) | cross_dashes


def _add_ground(solids: Solids, road: Road, side: int, walk: float, palette: Palette, rng: Generator) -> None:
    """The sidewalk, and perhaps a lawn behind it. A junction cuts both in two, with round corners."""
    solids.stand_at(0, 0)
    layers = [(0.0, KERB, Paint(SIDEWALK, (0.62, 0.60, 0.57), Finish.PAVING))]
    if rng.random() < 0.5:
        layers.append((walk, KERB + 0.03, Paint(VEGETATION, 1.15 * palette.leaves)))
    angles = np.linspace(0, np.pi / 2, 7)
    for inset, height, paint in layers:
        edge = road.half + inset
        outlines = [[(edge, -FAR), (edge, FAR), (FAR, FAR), (FAR, -FAR)]]
        if road.junction is not None:
            outlines = []
            for way in (-1, 1):
                start = road.junction + way * (LANE + inset)
                corner = [(edge + CORNER * (1 - np.cos(a)), start + way * CORNER * (1 - np.sin(a))) for a in angles]
                outlines.append([(edge, way * FAR), *corner, (FAR, start), (FAR, way * FAR)])
        for outline in outlines:
            x, z = np.array(outline).T
            bottom, top = (np.column_stack([side * x, np.full(len(x), level), z]) for level in (-0.1, height))
            solids.between(bottom, top, paint)


def _add_lots(solids: Solids, road: Road, side: int, walk: float, palette: Palette, rng: Generator) -> None:
    """Downtown has tall blocks at the sidewalk. Elsewhere houses and trees stand behind fences, walls and hedges."""
    is_downtown = rng.random() < 0.45
    front = road.half + walk
    start = START
    while start < END:
        length = STOREY * rng.integers(3, 7)
        z = start + length / 2
        start += length + rng.uniform(0.5, 4)
        if road.crosses_at(z, margin=walk + length / 2):
            continue

        if rng.random() < (0.9 if is_downtown else 0.55):
            width = STOREY * rng.integers(3, 5)
            setback = rng.uniform(0.3, 1.5) if is_downtown else rng.uniform(4, 10)
            storeys = int(rng.integers(3, 8) if is_downtown else rng.integers(1, 3))
            solids.stand_at(side * (front + setback + width / 2), z)
            things.building(solids, width, length, storeys, palette, rng)
        else:
            for _ in range(3):
                solids.stand_at(side * (front + rng.uniform(2.5, 16)), z + rng.uniform(-0.5, 0.5) * length)
                tree = things.conifer if rng.random() < 0.65 else things.leafy_tree
                tree(solids, rng.uniform(7, 15), palette, rng)

        solids.stand_at(side * (front + 0.5), z)
        boundary = "none" if is_downtown else rng.choice(["none", "fence", "wall", "hedge"])
        if boundary == "fence":
            things.fence(solids, length, rng)
        elif boundary == "wall":
            solids.box((0, 0, 0), (0.3, rng.uniform(1, 2.4), length), Paint(WALL, things.near((0.66, 0.63, 0.57), rng)))
        elif boundary == "hedge":
            things.hedge(solids, length, palette, rng)


def _add_sidewalk_things(solids: Solids, road: Road, side: int, walk: float, palette: Palette, rng: Generator) -> None:
    facing_the_road = -side * np.pi / 2

    def stands_at(z: float, from_kerb: float, heading: float = facing_the_road) -> bool:
        solids.stand_at(side * (road.half + from_kerb), z, heading, lift=KERB)
        return not road.crosses_at(z, margin=CORNER - 1)

    lamp_height = rng.uniform(5.5, 8)
    for z in np.arange(rng.uniform(-18, 0), END, rng.uniform(15, 24)):
        if stands_at(z, 0.8):
            things.street_lamp(solids, lamp_height)
    if road.junction is not None:
        stands_at(road.junction + side * (LANE + CORNER), 1)
        things.traffic_light(solids, rng)
    for z in rng.uniform(-6, 35, rng.integers(3)):
        if stands_at(z, 0.7):
            things.road_sign(solids, rng)
    for z in rng.uniform(-6, 30, rng.integers(4)):
        if stands_at(z, walk - 0.5):
            things.furniture(solids, rng)
    for z in rng.uniform(-6, 20, rng.integers(5)):
        if stands_at(z, rng.uniform(0.9, walk - 0.4), heading=rng.choice([0, np.pi]) + rng.normal(0, 0.5)):
            things.pedestrian(solids, palette, rng)
    for z in rng.uniform(-6, 50, rng.integers(3)):
        if stands_at(z, walk - 0.3):
            things.leafy_tree(solids, rng.uniform(6, 10), palette, rng)


def _add_skyline(solids: Solids, palette: Palette, rng: Generator) -> None:
    """A half ring of far trees and blocks, so that no road runs into an empty horizon."""
    for angle in np.arange(-1.3, 2.6, 0.07):
        distance = rng.uniform(END + 10, END + 40)
        solids.stand_at(distance * np.sin(angle), distance * np.cos(angle))
        if rng.random() < 0.3:
            things.building(solids, 4 * STOREY, 4 * STOREY, int(rng.integers(3, 10)), palette, rng)
        else:
            paint = Paint(VEGETATION, 0.8 * things.near(palette.leaves, rng))
            solids.rod([(0, 0, 0), (0, rng.uniform(10, 22), 0)], 7, paint, taper=0.02)


def _add_traffic(solids: Solids, lanes: int, own_lane: float, zoom: float, palette: Palette, rng: Generator) -> None:
    """A queue in each lane. In the cameras' own, the first vehicle's rear may be 2.6 m ahead, times the `zoom`."""
    for x in (np.arange(-lanes, lanes) + 0.5) * LANE:
        rear = zoom * (2.6 + rng.exponential(3.5)) if x == own_lane else rng.uniform(-3, 25)
        for _ in range(rng.choice([0, 1, 2, 2, 3, 4])):
            is_rider = rng.random() < 0.35
            length = 2.0 if is_rider else 4.6
            heading = (0 if x > 0 else np.pi) + rng.normal(0, 0.04)
            solids.stand_at(x + rng.uniform(-1, 1) * (0.8 if is_rider else 0.25), rear + length / 2, heading)
            vehicle = things.rider if is_rider else things.car
            vehicle(solids, palette, rng)
            rear += length + 1.5 + rng.exponential(9)


def _add_parked_cars(solids: Solids, road: Road, palette: Palette, rng: Generator) -> None:
    """Along both kerbs, nose to tail. In a label map they merge into one shape."""
    for side in (-1, 1):
        share_taken = rng.uniform(0.1, 0.9)
        for z in np.arange(rng.uniform(0, 6), 60, 5.6):
            if rng.random() < share_taken and not road.crosses_at(z, margin=CORNER + 2):
                solids.stand_at(side * (road.half - PARKING / 2), z, heading=0 if side > 0 else np.pi)
                things.car(solids, palette, rng)


def _add_bustle(solids: Solids, road: Road, palette: Palette, rng: Generator) -> None:
    """Perhaps an avenue of trees, people on the road, and cars that cross it."""
    for side in (-1, 1):
        if rng.random() < 0.3:
            for z in np.arange(rng.uniform(5, 15), 70, rng.uniform(8, 14)):
                if not road.crosses_at(z, margin=CORNER):
                    solids.stand_at(side * (road.half + 1), z)
                    things.leafy_tree(solids, rng.uniform(8, 13), palette, rng)

    for z in rng.uniform(7, 35, rng.choice([0, 0, 2, 5])):
        solids.stand_at(rng.uniform(-1, 1) * (road.half + 2), z, heading=rng.uniform(0, 2 * np.pi))
        things.pedestrian(solids, palette, rng)

    if road.junction is not None and road.junction > 10:
        for way in (-1, 1):
            solids.stand_at(rng.uniform(-12, 12), road.junction - way * LANE / 2, heading=way * np.pi / 2)
            things.car(solids, palette, rng)
