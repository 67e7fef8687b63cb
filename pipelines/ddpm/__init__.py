"""A trained diffusion model in a notebook, with no flags, files or process group.

from pipelines import ddpm

model = ddpm.load("runs/demo/ddpm")  # or ddpm.load(), for the shipped model of digits
images = model.sample(16, seed=0)  # uint8 (16, C, H, W)
"""

from pathlib import Path

import torch

from pipelines.ddpm.apply import Pipeline
from pipelines.ddpm.model import DDPM, LOADER, Parts, check_parts, load_model
from pipelines.ddpm.options import SHIPPED, ModelOptions
from pipelines.isolation import isolated
from pipelines.loading import device_named

__all__ = ["Parts", "Pipeline", "load"]


@isolated
def load(
    checkpoint: str | Path = SHIPPED,
    device: str | torch.device = "cpu",
    *,
    parts: Parts | None = None,
    image_size: int | None = None,
    ema: bool = True,
    ema_length: float | None = None,
) -> Pipeline:
    """Load a run folder, a checkpoint, an export, a diffusers folder or hub name, or KimRass/DDPM's weights.

    For a checkpoint of your own copy of the script, pass that copy's `PARTS`.
    """
    cfg = ModelOptions(image_size=image_size, ema_length=ema_length)  # it refuses what the flags would
    model = load_model(checkpoint, cfg.image_size, ema, parts or DDPM, ema_length=cfg.ema_length)
    check = LOADER.check_without(parts)
    if check:
        check(model.script, model.origin)
    check_parts(model)
    return Pipeline(model, device_named(device))
