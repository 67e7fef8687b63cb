"""Loading a trained network: our checkpoints, which carry their architecture, and the original's .tar files."""

import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from common.checkpoint_file import ForeignWeights, run_checkpoints, run_of
from common.config import RunConfig
from common.errors import InputError
from common.world import World
from data.gifs.dataset import DataSpec
from models.gifs.encoders import ARCHITECTURES, Architecture, encoder_of, make_network
from models.gifs.grid_net import GridArchitecture
from pipelines.gifs import original
from pipelines.gifs.options import SHIPPED, Data, ModelOptions
from pipelines.loading import (
    Loader,
    Model,
    Parts,
    ScriptCheck,
    made_by_this_script,
    reading_checkpoint,
    trained_network,
)

LOADER = Loader("gifs", "train_gifs", SHIPPED, key="encoder")
GIFS = Parts(RunConfig, lambda arch, _cfg: make_network(arch))


def model_metadata(arch: Architecture) -> dict[str, Any]:
    """What a checkpoint must hold to be used without any training flag."""
    return {"encoder": encoder_of(arch), "architecture": asdict(arch)}


def open_model(cfg: ModelOptions, world: World, parts: Parts) -> Model:
    """The model that a command's flags name. It must be one that this script made."""
    path = LOADER.chosen(cfg.checkpoint or cfg.run_dir, world)
    return load_model(path, world.device, parts, made_by_this_script(cfg, world), data=cfg)


def load_model(
    path: Path,
    device: torch.device | str = "cpu",
    parts: Parts = GIFS,
    check_script: ScriptCheck | None = None,
    data: DataSpec | None = None,
) -> Model:
    """`path` is a checkpoint, an export, a shipped model's name, or a run folder: its best, else its last.

    The original's checkpoints take their grid from `data`.
    """
    if original_checkpoints(path) and not run_checkpoints(path):
        path = original_checkpoints(path)[0]
    try:
        model = LOADER.load(path, _architecture_of, parts, check_script)
    except ForeignWeights as foreign:
        model = _from_original(foreign.contents, path, data or Data(), parts)
    model.net.to(device)
    return model


def _architecture_of(metadata: dict[str, Any]) -> Architecture:
    sizes = metadata["architecture"]
    sizes = {name: tuple(size) if isinstance(size, list) else size for name, size in sizes.items()}  # from JSON
    return ARCHITECTURES[metadata["encoder"]](**sizes)


def original_checkpoints(run_dir: Path) -> list[Path]:
    """The original's, longest trained first. Their names end in the seconds, after colons that unzip may replace."""
    if not os.path.isdir(run_dir):  # noqa: PTH112 (Path.is_dir raises on an over-long name)
        return []
    folder = run_dir / "checkpoints" if (run_dir / "checkpoints").is_dir() else run_dir
    seconds = {}
    for path in folder.glob("checkpoint_*.tar"):
        ending = re.search(r"_(\d+(\.\d*)?)\.tar$", path.name)
        if ending:
            seconds[path] = float(ending[1])
    return sorted(seconds, key=lambda path: seconds[path], reverse=True)


def _from_original(contents: Any, path: Path, data: DataSpec, parts: Parts) -> Model:
    if not (isinstance(contents, dict) and "model_state_dict" in contents):
        raise InputError(f"{path} is not a checkpoint of train_gifs.py, nor one of the original GIFS")
    origin = f"{path.name}, at --input-res {data.input_res}"
    arch = GridArchitecture(data.input_res, heads="relu", box=data.recipe().box)
    with reading_checkpoint(path):
        weights = original.renamed(contents["model_state_dict"])
        net: Any = trained_network(lambda: parts.build_network(arch, parts.config()), weights, origin)
    net.arch = arch
    return Model(net=net, origin=origin, path=path, run_dir=run_of(path), training={})
