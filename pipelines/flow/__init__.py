"""A model of examples/train_flow.py in a notebook. It is sampled and scored by the diffusion pipeline.

from examples.train_flow import PARTS  # or your own copy's
from pipelines import flow

images = flow.load("runs/demo/flow", parts=PARTS).sample(16, label="7")  # uint8 (16, C, H, W)
"""

from pathlib import Path

import torch

from pipelines import ddpm
from pipelines.ddpm import Parts, Pipeline

__all__ = ["Parts", "Pipeline", "load"]


def load(
    checkpoint: str | Path,
    device: str | torch.device = "cpu",
    *,
    parts: Parts,
    ema: bool = True,
    ema_length: float | None = None,
) -> Pipeline:
    """Load a run folder, a checkpoint or an export, with the `PARTS` of the script that trained it."""
    return ddpm.load(checkpoint, device, parts=parts, ema=ema, ema_length=ema_length)
