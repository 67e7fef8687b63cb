"""Camera paths. A pose is [R | t] (3, 4), from the map's camera to the new one."""

import math

import torch
from torch import Tensor

DEFAULTS = {"lateral": (0.25, 18), "circle": (0.25, 10), "forward": (1.5, 10)}  # metres and frames


def poses_at(positions: Tensor, orientations: Tensor | None = None) -> Tensor:
    """From where each camera is (N, 3) and its axes as columns (N, 3, 3), both in the map's camera's frame."""
    rotations = torch.eye(3).expand(len(positions), 3, 3) if orientations is None else orientations.mT
    return torch.cat([rotations, -rotations @ positions[..., None]], dim=2)


def named_path(name: str, amplitude: float | None = None, frames: int | None = None, lead: float = 0.8) -> Tensor:
    """Lateral and circle are loops, which do not repeat their first frame. The circle is `lead` radii ahead."""
    usual_amplitude, usual_frames = DEFAULTS[name]
    if amplitude is None:
        amplitude = usual_amplitude
    frames = frames or usual_frames
    progress = torch.arange(frames) / frames
    zero = torch.zeros(frames)
    positions = {
        "lateral": ((4 * progress - 2).abs() - 1, zero, zero),
        "circle": ((2 * math.pi * progress).cos(), (2 * math.pi * progress).sin(), zero + lead),
        "forward": (zero, zero, torch.linspace(0, 1, frames)),
    }
    return poses_at(amplitude * torch.stack(positions[name], dim=1))
