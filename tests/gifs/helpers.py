import numpy as np
import torch
import trimesh
from torch import nn

from data.meshes import read_mesh
from models.surface import Mesh, joined, normalised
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


def original_checkpoint(path):
    """Random weights, under the original's names and in its shapes."""
    torch.manual_seed(0)
    layers = {"conv_in": nn.Conv3d(1, 16, 3), "conv_in_bn": nn.BatchNorm3d(16)}
    for i, (inputs, width) in enumerate([(16, 32), (32, 64), (64, 128), (128, 128), (128, 128)]):
        layers |= {f"conv_{i}": nn.Conv3d(inputs, width, 3), f"conv_{i}_1": nn.Conv3d(width, width, 3)}
        layers[f"conv{i}_1_bn"] = nn.BatchNorm3d(width)
    for head in ("fc", "gifs_fc"):
        sizes = {0: (500, 512), 1: (512, 256), 2: (256, 256), 3: (256, 256), "out": (256, 1)}
        layers |= {f"{head}_{name}": nn.Conv1d(*size, 1) for name, size in sizes.items()}
    weights = {f"module.{name}": value for name, value in nn.ModuleDict(layers).state_dict().items()}
    for name, value in weights.items():
        if "_bn." in name and value.ndim:
            value.add_(0.2 * torch.rand_like(value))
        elif name.endswith("weight"):
            value.mul_(2)
        elif name.endswith("_out.bias"):
            value.fill_(1)  # or the ReLU may hide everything
    path.parent.mkdir(parents=True, exist_ok=True)
    rest = {"optimizer_state_dict": {}, "epoch": 3, "training_time": 36000.5, "val_min": np.float64(0.5)}
    torch.save({"model_state_dict": weights, **rest}, path)
    return weights
