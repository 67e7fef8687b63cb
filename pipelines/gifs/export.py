"""The `export` command: a run's network alone, in a small file that --checkpoint takes."""

from common.errors import InputError
from common.world import World
from pipelines.gifs.checkpoint import Parts, open_model
from pipelines.gifs.options import ExportConfig, ModelOptions
from pipelines.shipped import export_weights


def write_export(cfg: ExportConfig, world: World, parts: Parts) -> None:
    """Write model.safetensors."""
    if cfg.checkpoint is None:
        raise InputError("which network? Give --checkpoint")
    model = open_model(ModelOptions(checkpoint=cfg.checkpoint, made_by=cfg.made_by), world, parts)
    if model.saved is None:
        raise InputError(f"{cfg.checkpoint} is the original's: share that file as it is")
    export_weights(model.saved, model.net.state_dict(), parts.config, cfg, world)
