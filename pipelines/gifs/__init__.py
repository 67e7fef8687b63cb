"""A trained GIFS network in a notebook, with no flags, files or process group.

from pipelines import gifs

model = gifs.load()  # the shipped model; or give a run folder
vertices, triangles = model.reconstruct(points)  # from (N, 3) points, in their own frame
"""

from pathlib import Path

import torch

from common.world import World
from pipelines.gifs.apply import Pipeline
from pipelines.gifs.model import GIFS, LOADER, load_model
from pipelines.gifs.options import SHIPPED, ModelOptions
from pipelines.isolation import isolated
from pipelines.loading import Parts, device_named

__all__ = ["SHIPPED", "Parts", "Pipeline", "load"]


@isolated
def load(
    checkpoint: str | Path = SHIPPED,
    device: str | torch.device = "cpu",
    *,
    parts: Parts | None = None,
    input_res: int = 256,
) -> Pipeline:
    """Load the shipped model, a run folder, a checkpoint, an export, or a .tar of the original code.

    A .tar does not record its `input_res`.
    For a checkpoint of your own copy of the script, pass that copy's `PARTS`.
    """
    cfg = ModelOptions(input_res=input_res)
    world = World(device=device_named(device))
    check = LOADER.check_without(parts)
    model = load_model(Path(checkpoint).expanduser(), world.device, parts or GIFS, check, data=cfg)
    return Pipeline(model, cfg, world)
