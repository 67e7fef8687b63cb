"""Photos, labels and depth of a made-up town, ray-cast with Embree."""

from typing import NamedTuple

import numpy as np

from common.errors import require
from data.made_up.mounts import ROOF
from data.made_up.solids import Finish
from data.made_up.street_camera import LOOKING_RIGHT, NIGHT, SIGHT, SKY_METRES, WEATHERS
from data.made_up.streets import LINE, NONE, ROAD
from data.made_up.town_things import STOREY
from data.made_up.towns import Town, is_marked

# For each weather, the direction to the sun: (x, height, z).
SUNS = np.array([(-0.35, 0.85, -0.39), (-0.35, 0.85, -0.39), (0.30, 0.35, -0.89), (-0.35, 0.85, -0.39)])
UP = np.array([0.0, 1.0, 0.0])
MARKING = (0.90, 0.90, 0.84)
LIT_WINDOW = (0.80, 0.66, 0.34)


class Hits(NamedTuple):
    """What each ray meets first, row by row."""

    depth: np.ndarray  # (H W,), along the camera's z
    labels: np.ndarray
    triangles: np.ndarray  # an index, or -1 for the sky
    points: np.ndarray  # (H W, 3)
    rays: np.ndarray  # (H W, 3)


class TownCamera:
    """Views of one town. A `position` is from the middle camera, in a camera's own axes: right, down and forward."""

    def __init__(self, town: Town, sideways: bool) -> None:
        self.town = town
        self.axes = town.axes @ LOOKING_RIGHT if sideways else town.axes
        corners = town.triangles.corners
        self.scene = require("embreex.rtcore_scene", "embreex").EmbreeScene(robust=True)  # no ray slips through an edge
        require("embreex.mesh_construction", "embreex").TriangleMesh(self.scene, corners.astype(np.float32))

        normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        self.normals = normals / np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-12)

    def depth_and_labels(self, position: np.ndarray, size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Metres (H, W) and uint8 (H, W), at the pixels' centres."""
        hits = self._cast(position, size)
        labels = hits.labels.reshape(size).astype(np.uint8)
        if self.town.mount != ROOF:  # only CARLA has a class for markings
            labels[labels == LINE] = ROAD
        return hits.depth.reshape(size), labels

    def photograph(self, position: np.ndarray, size: tuple[int, ...], weather: int) -> np.ndarray:
        """uint8 (H, W, 3), from four rays a pixel. A point's colour is the same from every camera."""
        hits = self._cast(position, (2 * size[0], 2 * size[1]))
        _, _, horizon, overhead = WEATHERS[weather]
        elevation = hits.rays[:, 1:2] / np.linalg.norm(hits.rays, axis=1, keepdims=True)
        colours = horizon + (overhead - horizon) * np.sqrt(1.4 * elevation.clip(min=0)).clip(max=1)

        solid = hits.triangles >= 0
        surfaces = Hits(*(values[solid] for values in hits))
        distance = np.linalg.norm(surfaces.points - self.town.place, axis=1, keepdims=True)
        clearness = np.exp(-distance / (2 * SIGHT[weather]))
        colours[solid] = horizon + (self._shade(surfaces, weather) - horizon) * clearness
        return np.rint(255 * colours.clip(0, 1).reshape(size[0], 2, size[1], 2, 3).mean(axis=(1, 3))).astype(np.uint8)

    def _cast(self, position: np.ndarray, size: tuple[int, ...]) -> Hits:
        fx, fy, _, _ = self.town.mount.camera(size)
        y, x = ((np.arange(side) + 0.5 - side / 2) / (side * focal) for side, focal in zip(size, (fy, fx), strict=True))
        rays = np.stack(np.broadcast_arrays(x, y[:, None], 1), axis=2).reshape(-1, 3) @ self.axes.T
        origin = self.town.place + self.axes @ position
        triangles = self._first_hit(np.broadcast_to(origin, rays.shape), rays)

        # The distance to that triangle's plane. In the camera's axes a ray has z = 1, so this is the depth.
        normals = self.normals[triangles]
        offsets = ((self.town.triangles.corners[triangles, 0] - origin) * normals).sum(1)
        slopes = (rays * normals).sum(1)
        depth = np.divide(offsets, slopes, out=np.full(len(rays), SKY_METRES), where=(triangles >= 0) & (slopes != 0))
        points = origin + depth[:, None] * rays

        labels = np.where(triangles < 0, NONE, self.town.triangles.labels[triangles])
        labels[(labels == ROAD) & is_marked(self.town.road, points[:, 0], points[:, 2])] = LINE
        return Hits(depth.clip(0, SKY_METRES), labels, triangles, points, rays)

    def _first_hit(self, origins: np.ndarray, directions: np.ndarray) -> np.ndarray:
        return self.scene.run(np.ascontiguousarray(origins, np.float32), np.ascontiguousarray(directions, np.float32))

    def _is_open(self, points: np.ndarray, direction: np.ndarray) -> np.ndarray:
        return self._first_hit(points, np.broadcast_to(direction, points.shape)) < 0

    def _shade(self, hits: Hits, weather: int) -> np.ndarray:
        """The colours (N, 3) of points on surfaces, before the fog."""
        ambient, sunlight, horizon, _ = WEATHERS[weather]
        finishes = self.town.triangles.finishes[hits.triangles]
        normals = self.normals[hits.triangles]
        normals *= -np.sign((normals * hits.rays).sum(1, keepdims=True))  # towards the camera
        paint, is_window = self._paint(hits, normals, finishes)

        # The sun casts shadows. The sky lights what faces up, and less of what has something overhead.
        just_outside = hits.points + 0.02 * normals
        sun = (normals @ SUNS[weather]).clip(min=0)
        sun[sun > 0] *= self._is_open(just_outside[sun > 0], SUNS[weather])
        sky = 0.9 + 0.15 * normals[:, 1]
        on_ground = hits.points[:, 1] < 0.2
        sky[on_ground] *= np.where(self._is_open(just_outside[on_ground], UP), 1, 0.65)
        colours = paint * (sky[:, None] * ambient + sun[:, None] * sunlight)

        colours[(finishes == Finish.GLASS) | is_window] += 0.12 * horizon  # a reflection
        colours[finishes == Finish.LAMP] = paint[finishes == Finish.LAMP]
        if weather == NIGHT:
            colours[is_window] = LIT_WINDOW
        return colours

    def _paint(self, hits: Hits, normals: np.ndarray, finishes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each point's own colour (N, 3), and whether it is a building's window."""
        paint = self.town.triangles.colours[hits.triangles]
        paint[hits.labels == LINE] = MARKING
        x, height, z = hits.points.T
        is_joint = (finishes == Finish.PAVING) & ((x % 1.2 < 0.05) | (z % 1.2 < 0.05))
        paint[is_joint] *= 0.85

        # A window in the middle of each bay and storey, with a light frame.
        from_corner = hits.points - self.town.triangles.origins[hits.triangles]
        along = np.where(np.abs(normals[:, 2]) > 0.5, from_corner[:, 0], from_corner[:, 2])
        outside = np.maximum(np.abs(along % STOREY - STOREY / 2) - 0.75, np.abs(height % STOREY - 1.75) - 0.72)
        is_wall = (finishes == Finish.FACADE) & (np.abs(normals[:, 1]) < 0.5)
        paint[is_wall & (outside < 0.1)] = (0.86, 0.85, 0.82)
        is_window = is_wall & (outside < 0)
        paint[is_window] = (0.10, 0.14, 0.19)
        return paint, is_window
