"""A trained hologram network in a notebook, with no flags, files or process group.

from pipelines import holo

model = holo.load("runs/demo/holo")
phase = model.generate(photo).phase  # uint8 (colours, rows, columns)
"""

from collections.abc import Sequence
from pathlib import Path

import torch

from common.world import World
from pipelines.holo.apply import Pipeline, Result, open_colours
from pipelines.holo.checkpoint import HOLO, Parts, load_model
from pipelines.holo.options import MethodOptions
from pipelines.loading import made_by

__all__ = ["Parts", "Pipeline", "Result", "load"]


def load(
    checkpoint: str | Path | Sequence[str | Path], device: str | torch.device = "cpu", *, parts: Parts | None = None
) -> Pipeline:
    """Load a run folder or a checkpoint, or a list of them with one for each colour.

    For a checkpoint of your own copy of the script, pass that copy's `PARTS`.
    """
    paths = [checkpoint] if isinstance(checkpoint, str | Path) else checkpoint
    cfg = MethodOptions(checkpoint=tuple(Path(path) for path in paths))
    world = World(device=torch.device(device))
    check = None if parts else made_by("train_holo")
    models = [load_model(path, world.device, parts or HOLO, check) for path in cfg.checkpoint]
    return Pipeline(open_colours(cfg, True, world, models), cfg, world)
