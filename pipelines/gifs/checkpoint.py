"""Loading a trained network: our checkpoints, which carry their architecture, and the original's .tar files."""

import os
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from common.checkpoint_file import ForeignWeights, SavedCheckpoint, run_checkpoints, run_of
from common.config import RunConfig
from common.errors import InputError
from common.world import World
from data.gifs.dataset import DataSpec
from models.gifs.grid_net import GridArchitecture, GridNet
from models.gifs.nearest_net import NearestArchitecture, NearestNet
from models.gifs.scan_net import ScanArchitecture, ScanNet
from pipelines.gifs import original
from pipelines.gifs.options import SHIPPED, ModelOptions
from pipelines.loading import (
    ScriptCheck,
    check_kind,
    made_by_this_script,
    reading_checkpoint,
    stored_config,
    trained_network,
)
from pipelines.shipped import open_weights, shipped_weights

Net = GridNet | NearestNet | ScanNet
Architecture = GridArchitecture | NearestArchitecture | ScanArchitecture
ARCHITECTURES: dict[str, Any] = {"grid": GridArchitecture, "nearest": NearestArchitecture, "scan": ScanArchitecture}


@dataclass(frozen=True)
class Parts:
    """What a script hands to this pipeline, so that every command uses that script's network."""

    config: type[RunConfig]  # its training config
    build_network: Callable[[Architecture, Any], Any]  # (architecture, training config) to an untrained `PairNet`


def _build_network(arch: Architecture, _cfg: Any) -> Net:
    if isinstance(arch, GridArchitecture):
        return GridNet(arch)
    return ScanNet(arch) if isinstance(arch, ScanArchitecture) else NearestNet(arch)


GIFS = Parts(RunConfig, _build_network)


@dataclass(frozen=True)
class Model:
    """A trained network, and where it came from."""

    net: Net  # in evaluation mode
    origin: str  # which weights these are, in words
    path: Path  # of their file
    run_dir: Path | None  # if it still lies in one
    training: dict[str, Any]  # its config; empty for the original's
    saved: SavedCheckpoint | None = None  # None for the original's


def encoder_of(net: Net) -> str:
    """The network's kind, as --encoder names it."""
    return next((name for name, kind in ARCHITECTURES.items() if isinstance(net.arch, kind)), "nearest")


def model_metadata(net: Net) -> dict[str, Any]:
    """What a checkpoint must hold to be used without any training flag."""
    return {"encoder": encoder_of(net), "architecture": asdict(net.arch)}


def network_settings(net: Net) -> dict[str, Any]:
    """The flags that would build this network."""
    settings = asdict(net.arch)
    if "box" in settings:
        settings["bb_min"], settings["bb_max"] = settings.pop("box")
    return {"encoder": encoder_of(net), **settings}


def open_model(cfg: ModelOptions, world: World, parts: Parts) -> Model:
    """The model that a command's flags name. It must be one that this script made."""
    path = cfg.checkpoint or cfg.run_dir
    if path is None:
        path = shipped_weights("gifs")[SHIPPED]
        world.print(f"using the shipped model, {SHIPPED}; --checkpoint names another")
    return load_model(path, cfg, world.device, parts, made_by_this_script(cfg, world))


def load_model(
    path: Path,
    data: DataSpec,
    device: torch.device | str = "cpu",
    parts: Parts = GIFS,
    check_script: ScriptCheck | None = None,
) -> Model:
    """`path` is a checkpoint, an export, a shipped model's name, or a run folder: its best, else its last.

    The original's checkpoints take their grid from `data`.
    """
    if original_checkpoints(path) and not run_checkpoints(path):
        path = original_checkpoints(path)[0]
    try:
        saved = open_weights(path, "gifs")
    except ForeignWeights as foreign:
        return _from_original(foreign.contents, path, data, device, parts)
    check_kind(saved, "encoder", "train_gifs")
    if check_script:
        check_script(saved.script, saved.origin)

    with reading_checkpoint(saved.path):
        sizes = saved.metadata["architecture"]
        sizes = {name: tuple(size) if isinstance(size, list) else size for name, size in sizes.items()}  # from JSON
        arch = ARCHITECTURES[saved.metadata["encoder"]](**sizes)
        cfg = stored_config(parts.config, saved.config)
        net = trained_network(lambda: parts.build_network(arch, cfg), saved.state["net"], saved.origin)
    net.arch = arch
    return Model(net.to(device), saved.origin, saved.path, run_of(saved.path), saved.config, saved)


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


def _from_original(contents: Any, path: Path, data: DataSpec, device: torch.device | str, parts: Parts) -> Model:
    if not (isinstance(contents, dict) and "model_state_dict" in contents):
        raise InputError(f"{path} is not a checkpoint of train_gifs.py, nor one of the original GIFS")
    origin = f"{path.name}, at --input-res {data.input_res}"
    arch = GridArchitecture(data.input_res, heads="relu", box=data.recipe().box)
    with reading_checkpoint(path):
        weights = original.renamed(contents["model_state_dict"])
        net = trained_network(lambda: parts.build_network(arch, parts.config()), weights, origin)
    net.arch = arch
    return Model(net.to(device), origin, path, run_of(path), {})
