"""The `prepare` command: write made-up streets."""

from common.world import World
from data.gvs.street_files import write_streets
from pipelines.gvs.options import PrepareConfig


def write_prepared(cfg: PrepareConfig, world: World) -> None:
    """Write made-up streets to --data-dir, or else to the cache."""
    streets, cache = cfg.streets()
    folder = cfg.data_dir or cache
    world.print(f"{streets.train:,} training and {streets.test:,} test scenes of 5 views: {folder}")
    if not cfg.dry_run:
        write_streets(folder, streets, world)
