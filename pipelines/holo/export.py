"""The `export` command: a run's network alone, in a small file that --checkpoint takes."""

from common.errors import InputError
from common.world import World
from pipelines.holo.checkpoint import Parts, load_model
from pipelines.holo.options import ExportConfig
from pipelines.loading import made_by_this_script
from pipelines.shipped import export_weights


def write_export(cfg: ExportConfig, world: World, parts: Parts) -> None:
    """Write model.safetensors."""
    if cfg.checkpoint is None:
        raise InputError("which network? Give --checkpoint")
    model = load_model(cfg.checkpoint, parts=parts, check_script=made_by_this_script(cfg, world))
    export_weights(model.saved, model.net.state_dict(), parts.config, cfg, world)
