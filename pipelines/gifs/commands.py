"""What the other commands of train_gifs.py are made of: each one's flags, and the function that does its work."""

import numpy as np

from common.errors import InputError, warn
from common.world import World
from data.gifs.dataset import SPLITS, describe, prepare_shapes, split_shapes, without, write_split
from pipelines.gifs.evaluate import write_scores
from pipelines.gifs.generate import write_meshes
from pipelines.gifs.model import load_model
from pipelines.gifs.options import EvaluateConfig, GenerateConfig, PrepareConfig
from pipelines.gifs.original import OLD_FLAGS
from pipelines.loading import Parts, export_model
from pipelines.options import ExportConfig

__all__ = [
    "OLD_FLAGS",
    "EvaluateConfig",
    "ExportConfig",
    "GenerateConfig",
    "PrepareConfig",
    "write_export",
    "write_meshes",
    "write_prepared",
    "write_scores",
]


def write_prepared(cfg: PrepareConfig, world: World) -> None:
    """Split a folder of meshes, and normalise, sample and label this job's chunk of them."""
    if cfg.current_chunk >= cfg.num_chunks:
        raise InputError(f"--current-chunk counts from 0, so it must be below --num-chunks {cfg.num_chunks}")
    splits = split_shapes(cfg, world.is_main)
    recipe = cfg.recipe()
    shapes = sorted({shape for split in splits.values() for shape in split}, key=lambda shape: f"{shape.name}/")
    chunks = np.array_split(np.arange(len(shapes)), cfg.num_chunks)
    mine = [shapes[index] for index in chunks[cfg.current_chunk]]

    world.print(f"{describe(splits)}; this job prepares {len(mine):,}")
    empty = [split for split in SPLITS if not splits[split]]
    if empty and world.is_main:
        warn(f"no shape is in {' or '.join(empty)}: see --n-val and --n-test")
    if cfg.dry_run:
        return

    left_out = prepare_shapes(mine, recipe, world, cfg.processes)
    if mine and len(left_out) == len(mine):
        raise InputError("none of the meshes could be prepared")
    if cfg.split_file and not cfg.split_file.exists() and world.is_main:
        write_split(cfg.split_file, without(splits, left_out))
    example = f", such as {mine[0].folder}" if mine else ""
    world.print(f"{len(mine) - len(left_out):,} shapes are ready{example}")


def write_export(cfg: ExportConfig, world: World, parts: Parts) -> None:
    """Write a run's network alone, as model.safetensors."""
    export_model(load_model, cfg, world, parts)
