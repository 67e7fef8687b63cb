"""What the other commands of train_gvs.py are made of: each one's flags, and the function that does its work."""

from common.world import World
from data.gvs.street_files import write_streets
from pipelines.gvs.evaluate import write_scores
from pipelines.gvs.model import load_model
from pipelines.gvs.options import EvaluateConfig, PrepareConfig, RenderConfig
from pipelines.gvs.original import OLD_FLAGS
from pipelines.gvs.render import write_views
from pipelines.loading import Parts, export_model
from pipelines.options import ExportConfig

__all__ = [
    "OLD_FLAGS",
    "EvaluateConfig",
    "ExportConfig",
    "PrepareConfig",
    "RenderConfig",
    "write_export",
    "write_prepared",
    "write_scores",
    "write_views",
]


def write_prepared(cfg: PrepareConfig, world: World) -> None:
    """Write made-up streets to --data-dir, or else to the cache."""
    streets, cache = cfg.streets()
    folder = cfg.data_dir or cache
    world.print(f"{streets.train:,} training and {streets.test:,} test scenes of 5 views: {folder}")
    if not cfg.dry_run:
        write_streets(folder, streets, world)


def write_export(cfg: ExportConfig, world: World, parts: Parts) -> None:
    """Write a run's network alone, as model.safetensors."""
    export_model(load_model, cfg, world, parts)
