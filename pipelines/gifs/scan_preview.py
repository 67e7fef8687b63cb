"""The picture beside each mesh of `generate`: the cloud, the bare mesh and the coloured one, as a person would look.

The top row is from outside and above, with a room's near walls and ceiling taken off. The bottom row is from where the
scanner stood, if that is known, and otherwise from the other side.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from scipy.spatial.transform import Rotation
from torch import Tensor

from data.gifs.scans import Scan
from models.gifs.exact import Exact
from models.gifs.topology import Edges
from models.surface import Mesh, unit

SIZE = 448  # pixels along a side of a panel
CLAY = np.array([205, 200, 190])
RIM = np.array([220, 50, 40])
LIGHT = unit(np.array([-0.4, 0.6, 0.7]))  # its direction, as the camera sees it
MOST_DRAWN_POINTS = 500_000


class Camera(NamedTuple):
    """A pinhole camera in the unit frame."""

    place: np.ndarray  # (3,)
    axes: np.ndarray  # (3, 3): right, up and backwards, as rows
    reach: float  # half the picture's width, at distance 1
    sees_inside: bool = False  # whether triangles that face away from it are left out


def draw_scan(scan: Scan, mesh: Mesh, colours: np.ndarray | None) -> Tensor:
    """uint8 (3, H, W). The mesh is in the unit frame, and `colours` (V, 3) are its vertices'."""
    every = math.ceil(len(scan.points) / MOST_DRAWN_POINTS)
    points = scan.points[::every]
    point_colours = None if scan.colours is None else scan.colours[::every]
    normals = mesh.vertex_normals()
    edges = Edges(mesh)
    is_at_rim = np.zeros(len(mesh.triangles), bool)
    is_at_rim[edges.triangles[edges.rims]] = True
    rows = []
    cameras = _cameras(points, scan)
    for camera in cameras:
        panels = [_draw_points(points, point_colours, camera), *_draw_mesh(mesh, normals, colours, is_at_rim, camera)]
        rows.append(np.concatenate(panels, axis=1))
    picture = Image.fromarray(np.concatenate(rows)).reduce(2)  # four rays a pixel

    views = ("from outside", "from the other side" if scan.sensors is None else "from the scanner")
    rims = "red is the rim of a hole" if len(edges.rims) else "closed"
    contents = (f"{len(scan.points):,} points", f"{len(mesh.triangles):,} triangles; {rims}", "in the scan's colours")
    draw = ImageDraw.Draw(picture)
    for row, view in enumerate(views):
        for column, content in enumerate(contents[: picture.width // SIZE]):
            caption = content if column else f"{content}, {view}"
            corner = (column * SIZE + 8, row * SIZE + 6)
            draw.text(corner, caption, fill="black", font_size=15, stroke_width=2, stroke_fill="white")
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)


def _cameras(points: np.ndarray, scan: Scan) -> list[Camera]:
    up = np.array(scan.up)
    # Far, sparse parts would shrink the rest to a speck.
    low, high = np.percentile(points, [1, 99], axis=0)
    core = points.clip(low, high)
    centre = ((low + high) / 2 + np.median(core, axis=0)) / 2
    sensor = None if scan.sensors is None else scan.sensors[0]
    is_indoors = sensor is not None and bool(((low < sensor) & (sensor < high)).all())

    front = np.array([0.0, -1, 0]) if up[2] else np.array([0.0, 0, 1])
    if sensor is not None and not is_indoors and np.linalg.norm(np.cross(sensor - centre, up)) > 0:
        front = unit(np.cross(up, np.cross(sensor - centre, up)))

    def from_outside(turn: float) -> Camera:
        elevation = math.radians(45 if up[2] else 22)  # a site is seen from higher up than an object
        level = Rotation.from_rotvec(turn * up, degrees=True).apply(front)
        place = centre + 2.5 * np.linalg.norm(high - low) * (math.cos(elevation) * level + math.sin(elevation) * up)
        return _framing(core, place, centre, up, margin=1.25)._replace(sees_inside=is_indoors)

    if sensor is None:
        return [from_outside(35), from_outside(215)]
    if not is_indoors:
        return [from_outside(35), _framing(core, sensor, centre, up, margin=1.1)]
    farthest = core[np.linalg.norm(np.cross(core - sensor, up), axis=1).argmax()] - sensor
    ahead = sensor + farthest - (farthest @ up) * up
    return [from_outside(35), _framing(core, sensor, ahead, up, margin=1.0)]


def _framing(points: np.ndarray, place: np.ndarray, target: np.ndarray, up: np.ndarray, margin: float) -> Camera:
    """A camera that looks at `target` and shows the points, as far as 90 degrees allow."""
    back = unit(place - target)
    right = np.cross(up, back)
    right = unit(right if np.linalg.norm(right) > 1e-6 else np.roll(back, 1))  # or it looks straight down
    axes = np.stack([right, np.cross(back, right), back])
    seen = (points - place) @ axes.T
    slopes = np.abs(seen[:, :2]) / np.maximum(-seen[:, 2:], 1e-9)
    return Camera(place, axes, min(margin * np.percentile(slopes.max(1), 98) + 1e-6, 1.0))


def _draw_points(points: np.ndarray, colours: np.ndarray | None, camera: Camera) -> np.ndarray:
    """(2 SIZE, 2 SIZE, 3). Without colours, nearer points are darker."""
    seen = (points - camera.place) @ camera.axes.T
    depths = -seen[:, 2]
    on_screen = seen[:, :2] * (1, -1) / (camera.reach * np.maximum(depths, 1e-9)[:, None])  # from -1 to 1
    order = np.argsort(-depths)  # near points are drawn last
    order = order[(np.abs(on_screen[order]) < 1).all(1)]
    columns, rows = ((on_screen[order] + 1) / 2 * SIZE).astype(int).T
    pixels = np.full((SIZE, SIZE, 3), 255, np.uint8)
    if colours is None:
        pixels[rows, columns] = np.linspace(200, 0, len(order))[:, None]
    else:
        pixels[rows, columns] = colours[order]
    return pixels.repeat(2, axis=0).repeat(2, axis=1)


def _draw_mesh(
    mesh: Mesh, normals: np.ndarray, colours: np.ndarray | None, is_at_rim: np.ndarray, camera: Camera
) -> list[np.ndarray]:
    """One panel (2 SIZE, 2 SIZE, 3) of bare clay, and another in the `colours` if there are any."""
    triangles = mesh.triangles
    if camera.sees_inside:
        towards = camera.place - mesh.vertices[triangles[:, 0]]
        faces_it = (mesh.area_vectors() * towards).sum(1) > 0
        triangles = triangles[faces_it]
        is_at_rim = is_at_rim[faces_it]
    panels = np.full((1 if colours is None else 2, (2 * SIZE) ** 2, 3), 255, np.uint8)
    if len(triangles):
        across = ((np.arange(2 * SIZE) + 0.5) / SIZE - 1) * camera.reach
        right, up = (part.ravel() for part in np.meshgrid(across, -across))
        rays = unit(np.stack([right, up, np.full_like(up, -1)], axis=1)) @ camera.axes
        hits, lengths = Exact(Mesh(mesh.vertices, triangles)).first_hits(np.tile(camera.place, (len(rays), 1)), rays)
        shown = hits >= 0
        corners = triangles[hits[shown]]  # (P, 3)

        # A corner's share of a place is the area of the triangle opposite.
        to_corners = mesh.vertices[corners] - (camera.place + lengths[shown, None] * rays[shown])[:, None]
        shares = np.linalg.norm(np.cross(np.roll(to_corners, 1, axis=1), np.roll(to_corners, 2, axis=1)), axis=2)
        shares = (shares + 1e-30) / (shares + 1e-30).sum(1, keepdims=True)

        normal = unit(np.einsum("pc,pcx->px", shares, normals[corners]))
        facing = -(normal * rays[shown]).sum(1, keepdims=True)
        lit = (np.sign(facing) * normal @ camera.axes.T @ LIGHT).clip(0)[:, None]
        paint = np.where(is_at_rim[hits[shown], None], RIM, CLAY)
        panels[0, shown] = paint * (0.35 + 0.4 * np.abs(facing) + 0.4 * lit)
        if colours is not None:  # they have the scene's own light in them already
            panels[1, shown] = np.einsum("pc,pcx->px", shares, colours[corners]) * (0.8 + 0.2 * lit)
    return list(panels.reshape(-1, 2 * SIZE, 2 * SIZE, 3))
