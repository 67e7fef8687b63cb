"""Holograms in a notebook, with no flags, files or process group.

from pipelines import holo

model = holo.load(slm=(1080, 1920), pitch=8, channel="rgb")  # or give a network's run folder, or bench="runs/bench"
phase = model.generate(photo).phase  # uint8 (colours, rows, columns)
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from common.config import convert, field_types
from common.errors import InputError, did_you_mean
from common.world import World
from data.made_up.bench import SimulatedBench
from pipelines.holo.apply import Pipeline, Result
from pipelines.holo.colours import chosen_method, open_colours
from pipelines.holo.model import HOLO, LOADER, load_model
from pipelines.holo.options import SHIPPED, MethodOptions
from pipelines.isolation import isolated
from pipelines.loading import Parts, device_named

__all__ = ["SHIPPED", "Parts", "Pipeline", "Result", "SimulatedBench", "load"]


@isolated
def load(
    checkpoint: str | Path | Sequence[str | Path] = (),
    device: str | torch.device = "cpu",
    *,
    parts: Parts | None = None,
    **display: Any,
) -> Pipeline:
    """Load a display, perhaps with a network: a run folder, a checkpoint or an export, or one for each colour.

    The `display` is given as the flags of `generate` give it: slm, pitch, distance, bench, ideal, levels and so on.
    For a checkpoint of your own copy of the script, pass that copy's `PARTS`.
    """
    paths = [checkpoint] if isinstance(checkpoint, str | Path) else checkpoint
    cfg = MethodOptions(checkpoint=tuple(Path(path) for path in paths), **_converted(display))
    world = World(device=device_named(device))
    check = LOADER.check_without(parts)
    models = [load_model(path, world.device, parts or HOLO, check) for path in cfg.checkpoint]
    models = models or [load_model(Path(SHIPPED), world.device)]  # for the method "net"
    return Pipeline(open_colours(cfg, chosen_method(None, cfg) == "net", world, models), cfg, world)


def _converted(settings: dict[str, Any]) -> dict[str, Any]:
    """Each value in its flag's type, so that pitch=8 and levels=16 work."""
    types = field_types(MethodOptions)
    for name in settings.keys() - types.keys():
        raise InputError(f"a display has no setting {name}{did_you_mean(name, types)}")
    return {name: convert(value, types[name], name) for name, value in settings.items()}
