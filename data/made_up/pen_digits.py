"""Made-up handwritten digits, framed as MNIST's are. The shipped model learns from these: MNIST may be share-alike."""

import numpy as np

from common.seeding import generator
from data.array_files import Labelled

SIDE = 28
BOX = 18  # pixels that the pen's path spans
POINTS_PER_STROKE = 48

# The ways to write each digit. A way is strokes with "|" between them, and a stroke is points that the pen curves
# through. A point is two figures: x from 0 (left) to 8, and y from 0 (top) to 8.
WAYS = (
    ("40 22 15 38 66 73 50 31", "50 22 16 38 66 72 50 40", "30 13 26 48 76 73 51 20"),
    ("40 44 48", "50 44 38", "40 44 48", "22 31 40|40 44 48", "21 40|40 44 48|28 48 68"),
    ("12 30 61 54 36 18|18 47 88", "21 40 62 55 28 17 25 57 88", "11 40 61|61 44 18|18 48 77"),
    ("11 40 61 53 34|34 64 76 48 17", "10 40 60|60 42 33|33 64 66 38 17", "21 40 62 34|34 55 57 38 07"),
    ("20 13 15|15 45 75|60 54 58", "50 23 05|05 45 85|50 54 58", "10 13 34 63|60 64 58"),
    ("30 22 13|13 43 65 57 38 17|30 50 70", "70 40 22 33 55 57 38 07", "31 23|23 54 66 38 16|31 61 80"),
    ("50 22 16 38 66 64 45 37", "60 31 14 27 48 66 54 25", "40 23 27 48 76 64 46 48"),
    ("10 40 70|70 54 38", "11 31 60|60 54 48", "12 10|10 41 70|70 54 48", "10 40 70|70 54 38|24 54 74"),
    ("61 40 21 33 55 57 38 17 35 53 71", "40 21 23 44 66 48 26 44 62 40", "60 30 22 44 56 38 26 44 72 60"),
    ("61 40 11 13 34 53 61|61 54 48", "61 40 21 23 44 62|61 64 57 38 17", "71 50 22 24 43 71|71 54 28"),
)


def pen_digits(split: str, count: int) -> Labelled:
    """uint8 (28, 28, 1), white on black. The labels count through 0 to 9."""
    for index in range(count):
        rng = np.random.default_rng(generator("pen digits", split, index).initial_seed())
        digit = index % 10
        way = WAYS[digit][rng.integers(len(WAYS[digit]))]
        path = np.concatenate([_stroke(points, rng) for points in way.split("|")])
        yield _inked(_in_a_hand(path, rng), rng), digit


def _stroke(points: str, rng: np.random.Generator) -> np.ndarray:
    """(POINTS_PER_STROKE, 2): a smooth curve that passes near the points."""
    from scipy.interpolate import CubicSpline  # slow to import

    corners = np.array([[float(x), float(y)] for x, y in map(tuple, points.split())])
    corners += rng.normal(0, 0.2, corners.shape)
    lengths = np.linalg.norm(np.diff(corners, axis=0), axis=1)
    travelled = np.concatenate([[0], lengths.cumsum()])
    curve = CubicSpline(travelled, corners, bc_type="natural")
    return curve(np.linspace(0, travelled[-1], POINTS_PER_STROKE))


def _in_a_hand(path: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Bend, narrow and slant the whole digit, and centre it in the picture. Returns pixels (N, 2)."""
    path = path - 4
    for _ in range(3):  # long waves move strokes that meet together
        wave = np.sin(path @ rng.normal(0, 0.4, 2) + rng.uniform(0, 2 * np.pi))
        path = path + wave[:, None] * rng.normal(0, 0.25, 2)

    narrowing = rng.uniform(0.65, 1.1)
    slant = rng.normal(-0.12, 0.18)
    tilt = rng.normal(-0.05, 0.09)
    path = path @ np.array([[narrowing, slant], [tilt, 1]]).T
    path = path * BOX / np.ptp(path, axis=0).max()
    return path - path.mean(axis=0) + (SIDE - 1) / 2


def _inked(path: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The trace of a round pen whose pressure varies along the path."""
    pressure = 1 + 0.15 * np.sin(np.linspace(0, rng.uniform(2, 10), len(path)) + rng.uniform(0, 2 * np.pi))
    radius = rng.uniform(0.8, 1.6) * pressure  # (N,)

    y, x = np.mgrid[:SIDE, :SIDE][..., None]
    distance = np.hypot(x - path[:, 0], y - path[:, 1])  # (SIDE, SIDE, N)
    ink = (radius - distance).max(axis=2, keepdims=True) + 0.5  # the edge is a pixel wide
    return (255 * ink.clip(0, 1)).round().astype(np.uint8)
