"""A trained image codec in a notebook, with no flags, files or process group.

from pipelines import inr

codec = inr.load()  # the shipped prior; or give a run folder
contents = codec.encode(photo, bpp=0.5)  # bytes, as in an .inr file
decoded = codec.decode(contents)  # uint8 (3, H, W)
"""

from pathlib import Path

import torch

from common.world import World
from pipelines.inr.apply import Pipeline
from pipelines.inr.model import CODECS, LOADER, SHIPPED, Parts, load_prior, read_prior
from pipelines.inr.two_scripts import COMBINER, either_script
from pipelines.isolation import isolated
from pipelines.loading import device_named

__all__ = ["Parts", "Pipeline", "load"]


@isolated
def load(
    checkpoint: str | Path = SHIPPED, device: str | torch.device = "cpu", *, parts: Parts | None = None
) -> Pipeline:
    """Load the shipped prior, another, a run folder or a checkpoint. For one of your own script, pass its `PARTS`."""
    check = LOADER.check_without(parts)
    file = load_prior(Path(checkpoint).expanduser(), parts or CODECS, check and either_script(check, COMBINER))
    shipped = LOADER.shipped_files() if checkpoint == SHIPPED else {}
    older = [read_prior(path, parts or CODECS).prior for name, path in shipped.items() if name != SHIPPED]
    return Pipeline(file.prior, World(device=device_named(device)), older)
