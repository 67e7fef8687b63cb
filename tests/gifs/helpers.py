import numpy as np
import trimesh

from data.meshes import read_mesh
from models.gifs.surface import Mesh, joined, normalised
from tests.jobs import ROOT

SCRIPT = ROOT / "train_gifs.py"


def sphere(radius, subdivisions=4):
    ball = trimesh.creation.icosphere(subdivisions, radius)
    return Mesh(np.array(ball.vertices), np.array(ball.faces))


def lopsided():
    """No swap or flip of axes maps it onto itself."""
    ball = sphere(1, 3)
    big, small = ball.vertices * (0.4, 0.25, 0.15), ball.vertices * 0.1 + (0.3, 0.25, 0.2)
    return normalised(joined([Mesh(big, ball.triangles), Mesh(small, ball.triangles)]))[0]


def real_mesh(outside_data, name):
    return normalised(read_mesh(outside_data("meshes") / name))[0]


def volume(mesh):
    return (mesh.area_vectors() * mesh.vertices[mesh.triangles[:, 0]]).sum() / 3
