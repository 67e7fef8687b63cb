"""Pictures of meshes and clouds in the unit frame, y up. The back of a triangle is red, so a flipped one shows."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from models.gifs.exact import Exact
from models.surface import Mesh, unit

FRONT = np.array([150, 185, 230])  # RGB
BACK = np.array([230, 160, 140])
LIGHT = unit(np.array([-0.3, 0.5, 0.8]))  # its direction, as the camera sees it
WIDTH = 1.35  # of the view


def _camera(turn: float) -> np.ndarray:
    """Rows: right, up and towards the viewer."""
    return Rotation.from_euler("yx", [-turn, 22], degrees=True).as_matrix()


def draw_mesh(mesh: Mesh, turn: float = 35, size: int = 256) -> Tensor:
    """uint8 (3, size, size), from four rays a pixel."""
    camera = _camera(turn)
    pixels = np.full((4 * size * size, 3), 255.0)
    if len(mesh.triangles):
        across = ((np.arange(2 * size) + 0.5) / (2 * size) - 0.5) * WIDTH
        right, up = (part.ravel() for part in np.meshgrid(across, -across))
        starts = np.stack([right, up, np.full_like(up, 2)], axis=1) @ camera
        hits = Exact(mesh).first_hits(starts, np.tile(-camera[2], (len(starts), 1)))[0]
        normals = unit(mesh.area_vectors())[hits[hits >= 0]] @ camera.T
        facing = np.sign(normals[:, 2:])
        brightness = 0.25 + 0.75 * (facing * normals @ LIGHT).clip(0)
        pixels[hits >= 0] = np.where(facing > 0, FRONT, BACK) * brightness[:, None]
    return torch.from_numpy(pixels.reshape(size, 2, size, 2, 3).mean((1, 3)).astype(np.uint8)).permute(2, 0, 1)


def draw_cloud(points: np.ndarray, turn: float = 35, size: int = 256) -> Tensor:
    """uint8 (3, size, size). Nearer points are darker."""
    right, up, near = (points @ _camera(turn).T).T
    rows = ((0.5 - up / WIDTH) * size).astype(int).clip(0, size - 1)
    columns = ((0.5 + right / WIDTH) * size).astype(int).clip(0, size - 1)
    pixels = np.full((size, size), 255, np.uint8)
    np.minimum.at(pixels, (rows, columns), (110 - 200 * near).clip(0, 220).astype(np.uint8))
    return torch.from_numpy(pixels).expand(3, -1, -1)
