"""A trained GVS model in a notebook, with no flags, files or process group.

from pipelines import gvs

model = gvs.load("runs/demo/gvs")
photos = model.render(labels, path="circle").photos  # (frames, 3, H, W), from a map (H, W) of class numbers
"""

from pathlib import Path

import torch

from common.world import World
from pipelines.gvs.apply import Pipeline, Views
from pipelines.gvs.checkpoint import GVS_PARTS, Parts, load_model
from pipelines.loading import made_by

__all__ = ["Parts", "Pipeline", "Views", "load"]


def load(checkpoint: str | Path, device: str | torch.device = "cpu", *, parts: Parts | None = None) -> Pipeline:
    """Load a run folder or a checkpoint. For one of your own copy of the script, pass that copy's `PARTS`."""
    world = World(device=torch.device(device))
    check = None if parts else made_by("train_gvs")
    return Pipeline(load_model(Path(checkpoint).expanduser(), world.device, parts or GVS_PARTS, check), world)
