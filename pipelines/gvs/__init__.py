"""A trained GVS model in a notebook, with no flags, files or process group.

from pipelines import gvs

model = gvs.load()  # the shipped model; or give a run folder
photos = model.render(labels, path="circle").photos  # (frames, 3, H, W), from a map (H, W) of class numbers
photos = gvs.render_photo("photo.jpg", "depth.png").photos  # this needs no model
"""

from pathlib import Path

import torch

from common.world import World
from pipelines.gvs.apply import Pipeline
from pipelines.gvs.model import GVS_PARTS, LOADER, load_model
from pipelines.gvs.options import SHIPPED
from pipelines.gvs.photos import render_photo
from pipelines.gvs.scenes import Views
from pipelines.isolation import isolated
from pipelines.loading import Parts, device_named

__all__ = ["SHIPPED", "Parts", "Pipeline", "Views", "load", "render_photo"]


@isolated
def load(
    checkpoint: str | Path = SHIPPED, device: str | torch.device = "cpu", *, parts: Parts | None = None
) -> Pipeline:
    """Load the shipped model, a run folder, a checkpoint or an export. For one of your own script, pass its `PARTS`."""
    world = World(device=device_named(device))
    check = LOADER.check_without(parts)
    return Pipeline(load_model(Path(checkpoint).expanduser(), world.device, parts or GVS_PARTS, check), world)
