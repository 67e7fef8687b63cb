"""Photos, labels and depth of a made-up street, from cameras with a 90 degree field."""

from typing import NamedTuple

import numpy as np

from data.made_up.streets import BUILDING, GROUND, LINE, NONE, ROAD, VEGETATION, Street

SKY_METRES = 1000.0

# For each class: red, green, blue, and how much one thing differs from the next.
PAINTS = np.array(
    [
        (0, 0, 0, 0),  # none
        (0.66, 0.56, 0.48, 0.07),  # building
        (0.50, 0.36, 0.22, 0.04),  # fence
        (0.16, 0.30, 0.36, 0.05),  # other
        (0.62, 0.30, 0.30, 0.10),  # pedestrian
        (0.50, 0.52, 0.55, 0.03),  # pole
        (0.92, 0.92, 0.86, 0),  # road line
        (0.29, 0.29, 0.31, 0),  # road
        (0.60, 0.58, 0.56, 0.02),  # sidewalk
        (0.22, 0.42, 0.16, 0.03),  # vegetation
        (0.30, 0.34, 0.58, 0.12),  # vehicle
        (0.68, 0.66, 0.60, 0.04),  # wall
        (0.90, 0.74, 0.12, 0.05),  # traffic sign
    ]
)

# For each weather: ambient light, sunlight, the sky at the horizon, and the sky overhead.
WEATHERS = np.array(
    [
        ((0.68, 0.70, 0.76), (0.45, 0.42, 0.34), (0.76, 0.86, 0.96), (0.32, 0.54, 0.90)),  # noon
        ((0.74, 0.75, 0.77), (0.10, 0.10, 0.10), (0.78, 0.79, 0.80), (0.58, 0.60, 0.64)),  # overcast
        ((0.52, 0.42, 0.44), (0.50, 0.28, 0.10), (0.98, 0.66, 0.38), (0.42, 0.34, 0.56)),  # sunset
        ((0.20, 0.23, 0.34), (0.08, 0.09, 0.12), (0.10, 0.13, 0.24), (0.02, 0.03, 0.10)),  # night
    ]
)
SIGHT = (260, 70, 160, 110)  # metres that one sees through the fog, in each weather
NIGHT = 3
SUN = np.array([-0.45, -0.75, -0.48])
LOOKING_RIGHT = np.array([[0, 0, 1], [0, 1, 0], [-1, 0, 0]])  # the side cameras' axes, as columns


class Hits(NamedTuple):
    """What each pixel's ray meets first."""

    depth: np.ndarray  # (H, W), along the camera's z
    things: np.ndarray  # (H, W): an index, or -1 for ground and sky
    labels: np.ndarray
    points: np.ndarray  # (H, W, 3) in the street's frame


def cast(street: Street, position: np.ndarray, sideways: bool, size: tuple[int, ...]) -> Hits:
    """`position` is in the camera's own axes. Its rays have z = 1, so a hit's parameter is its depth."""
    axes = LOOKING_RIGHT if sideways else np.eye(3)
    y, x = ((np.arange(side) + 0.5 - side / 2) / (size[1] / 2) + 1e-12 for side in size)
    depth = np.where(y > 0, np.minimum(GROUND / y, SKY_METRES), SKY_METRES)[:, None].repeat(size[1], 1)
    things = np.full(size, -1)

    # Boxes and rays share their axes, so where a ray is within a box along x depends only on its column; likewise y.
    corners = np.sort(np.array([(thing.low, thing.high) for thing in street.things]) @ axes - position, axis=1)
    ahead = corners[:, :, 2:].clip(min=0.05)  # (things, 2, 1)
    across, down = (np.sort(corners[:, :, axis, None] / rays, axis=1) for axis, rays in enumerate((x, y)))
    enter_x, enter_y = (np.maximum(slab[:, 0], ahead[:, 0]) for slab in (across, down))
    leave_x, leave_y = (np.minimum(slab[:, 1], ahead[:, 1]) for slab in (across, down))
    for index, thing in enumerate(street.things):
        rows = np.flatnonzero(enter_y[index] < leave_y[index])
        columns = np.flatnonzero(enter_x[index] < leave_x[index])
        if not (len(rows) and len(columns)):
            continue
        i = slice(rows[0], rows[-1] + 1)
        j = slice(columns[0], columns[-1] + 1)
        if thing.ball:
            centre = corners[index].mean(0)
            radius = (thing.high[0] - thing.low[0]) / 2
            squares = x[j] ** 2 + y[i, None] ** 2 + 1  # |ray|^2
            along = x[j] * centre[0] + y[i, None] * centre[1] + centre[2]  # ray . centre
            gap = along**2 - squares * (centre @ centre - radius**2)  # the quadratic's discriminant
            near = (along - np.sqrt(gap.clip(min=0))) / squares
            hit = (gap > 0) & (near > 0)
        else:
            near = np.maximum(enter_x[index, j], enter_y[index, i, None])
            hit = near < np.minimum(leave_x[index, j], leave_y[index, i, None])
        hit &= near < depth[i, j]
        depth[i, j][hit] = near[hit]
        things[i, j][hit] = index

    points = (np.stack([x * depth, y[:, None] * depth, depth], axis=2) + position) @ axes.T
    left, right = street.kerbs
    off_centre = np.abs(points[..., 0] - np.mean(street.kerbs))
    dashes = (off_centre < 0.09) & ((points[..., 2] + street.phase) % 6 < 3.5)
    lines = dashes | (np.abs(off_centre - (right - left) / 2 + 0.4) < 0.08)
    ground = np.select([depth >= SKY_METRES, lines, off_centre < (right - left) / 2], [NONE, LINE, ROAD], VEGETATION)
    labels = np.where(things < 0, ground, np.array([thing.label for thing in street.things])[things])
    return Hits(depth, things, labels.astype(np.uint8), points)


def photograph(street: Street, position: np.ndarray, sideways: bool, size: tuple[int, ...], weather: int) -> np.ndarray:
    """uint8 (H, W, 3), from four rays a pixel. A point's colour is the same from every camera."""
    _, things, labels, points = cast(street, position, sideways, (2 * size[0], 2 * size[1]))
    _, low, high, tints, balls = (np.array(values)[things] for values in zip(*street.things, strict=True))
    outwards = (2 * points - low - high) / (high - low)
    normals = np.where(balls[..., None], outwards, np.trunc(1.000001 * outwards))
    normals[things < 0] = (0, -1, 0)
    tints[things < 0] = 0

    x, y, z = points.astype(np.float32).transpose(2, 0, 1)
    grain = np.sin(1.7 * x + 2.1 * y + np.sin(1.3 * z)) * np.sin(1.9 * z + 1.1 * y + np.sin(0.9 * x))
    paint = PAINTS[labels, :3] + PAINTS[labels, 3:] * tints
    paint *= 1 + np.where(labels == VEGETATION, 0.2, 0.05)[..., None] * grain[..., None]
    ambient, sunlight, horizon, overhead = WEATHERS[weather]
    colour = paint * (ambient + sunlight * (normals @ SUN).clip(min=0)[..., None])
    windows = (labels == BUILDING) & ((x + z) % 3 < 1.3) & ((GROUND - y) % 3.2 > 1.7)
    colour[windows] = (0.42, 0.36, 0.22) if weather == NIGHT else 0.6 * colour[windows] + 0.08 * overhead

    distance = np.sqrt(x * x + y * y + z * z)[..., None]
    colour = horizon + (colour - horizon) * np.exp(-distance / SIGHT[weather])
    sky = horizon + (overhead - horizon) * (-2 * y[..., None] / distance).clip(0, 1)
    colour = np.where(labels[..., None] == NONE, sky, colour).clip(0, 1)
    return np.rint(255 / 4 * sum(colour[i::2, j::2] for i in (0, 1) for j in (0, 1))).astype(np.uint8)
