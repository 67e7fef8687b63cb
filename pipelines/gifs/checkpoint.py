"""Loading a trained network: our checkpoints, which carry their architecture, and the original's .tar files."""

import os
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from common.checkpoint_file import ForeignWeights, open_checkpoint, run_checkpoints, run_of
from common.config import RunConfig
from common.errors import InputError
from common.world import World
from data.gifs.dataset import DataSpec
from models.gifs.grid_net import GridArchitecture, GridNet
from models.gifs.nearest_net import NearestArchitecture, NearestNet
from pipelines.gifs import original
from pipelines.gifs.options import DEMO_RUN, ModelOptions
from pipelines.loading import (
    ScriptCheck,
    check_kind,
    made_by_this_script,
    reading_checkpoint,
    stored_config,
    trained_network,
)

Net = GridNet | NearestNet
Architecture = GridArchitecture | NearestArchitecture


@dataclass(frozen=True)
class Parts:
    """What a script hands to this pipeline, so that every command uses that script's network."""

    config: type[RunConfig]  # its training config
    build_network: Callable[[Architecture, Any], Any]  # (architecture, training config) to an untrained `PairNet`


GIFS = Parts(RunConfig, lambda arch, _cfg: GridNet(arch) if isinstance(arch, GridArchitecture) else NearestNet(arch))


@dataclass(frozen=True)
class Model:
    """A trained network, and where it came from."""

    net: Net  # in evaluation mode
    origin: str  # which weights these are, in words
    run_dir: Path | None  # if it still lies in one
    training: dict[str, Any]  # its config; empty for the original's


def encoder_of(net: Net) -> str:
    """The network's kind, as --encoder names it."""
    return "grid" if isinstance(net.arch, GridArchitecture) else "nearest"


def model_metadata(net: Net) -> dict[str, Any]:
    """What a checkpoint must hold to be used without any training flag."""
    return {"encoder": encoder_of(net), "architecture": asdict(net.arch)}


def network_settings(net: Net) -> dict[str, Any]:
    """The flags that would build this network."""
    settings = asdict(net.arch)
    if "box" in settings:
        settings["bb_min"], settings["bb_max"] = settings.pop("box")
    return {"encoder": encoder_of(net), **settings}


def open_model(cfg: ModelOptions, world: World, parts: Parts | None = None) -> Model:
    """The model that a command's flags name. With a script's `parts`, it must be one that this script made."""
    if not (cfg.checkpoint or cfg.run_dir or run_checkpoints(DEMO_RUN)):
        raise InputError("which model? Give --checkpoint, or first train the demo's: train_gifs.py --config demo")
    check = made_by_this_script(cfg, world) if parts else None
    return load_model(cfg.checkpoint or cfg.run_dir or DEMO_RUN, cfg, world.device, parts or GIFS, check)


def load_model(
    path: Path,
    data: DataSpec,
    device: torch.device | str = "cpu",
    parts: Parts = GIFS,
    check_script: ScriptCheck | None = None,
) -> Model:
    """`path` is a checkpoint, or a run folder: its best, else its last. The original's take their grid from `data`."""
    if original_checkpoints(path) and not run_checkpoints(path):
        path = original_checkpoints(path)[0]
    try:
        saved = open_checkpoint(path)
    except ForeignWeights as foreign:
        return _from_original(foreign.contents, path, data, device, parts)
    check_kind(saved, "encoder", "train_gifs")
    if check_script:
        check_script(saved.script, saved.origin)

    with reading_checkpoint(saved.path):
        kind = GridArchitecture if saved.metadata["encoder"] == "grid" else NearestArchitecture
        arch = kind(**saved.metadata["architecture"])
        cfg = stored_config(parts.config, saved.config)
        net = trained_network(lambda: parts.build_network(arch, cfg), saved.state["net"], saved.origin)
    net.arch = arch
    return Model(net.to(device), saved.origin, run_of(saved.path), saved.config)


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
    origin = f"{path}, at --input-res {data.input_res}"
    arch = GridArchitecture(data.input_res, heads="relu", box=data.recipe().box)
    with reading_checkpoint(path):
        weights = original.renamed(contents["model_state_dict"])
        net = trained_network(lambda: parts.build_network(arch, parts.config()), weights, origin)
    net.arch = arch
    return Model(net.to(device), origin, run_of(path), {})
