"""Camera paths. A pose is [R | t] (3, 4), from the map's camera to the new one."""

import math

import torch
from torch import Tensor

DEFAULTS = {"lateral": (0.25, 18), "circle": (0.25, 10), "forward": (1.5, 10)}  # metres and frames


def poses_at(positions: Tensor, orientations: Tensor | None = None) -> Tensor:
    """From where each camera is (N, 3) and its axes as columns (N, 3, 3), both in the map's camera's frame."""
    rotations = torch.eye(3).expand(len(positions), 3, 3) if orientations is None else orientations.mT
    return torch.cat([rotations, -rotations @ positions[..., None]], dim=2)


def named_path(name: str, amplitude: float | None = None, frames: int | None = None) -> Tensor:
    """Lateral and circle are loops, which do not repeat their first frame."""
    usual = DEFAULTS[name]
    amplitude, frames = usual[0] if amplitude is None else amplitude, frames or usual[1]
    turns, zero = torch.arange(frames) / frames, torch.zeros(frames)
    positions = {
        "lateral": ((4 * turns - 2).abs() - 1, zero, zero),
        "circle": ((2 * math.pi * turns).cos(), (2 * math.pi * turns).sin(), zero + 0.8),
        "forward": (zero, zero, torch.linspace(0, 1, frames)),
    }
    return poses_at(amplitude * torch.stack(positions[name], dim=1))
