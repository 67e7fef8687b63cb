"""Trained networks on disk: our checkpoints, which carry their architecture, and the original's .tar files."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from common.checkpoint_file import is_checkpoint, read_first_intact, read_weights, run_checkpoints, run_of
from common.errors import InputError, first_line
from common.files import must_exist
from data.gifs import original
from data.gifs.dataset import Data
from models.gifs.grid_net import GridArchitecture, GridNet
from models.gifs.nearest_net import NearestArchitecture, NearestNet

Net = GridNet | NearestNet


@dataclass(frozen=True)
class Model:
    net: Net  # in evaluation mode
    origin: str  # which weights these are, in words
    run_dir: Path | None  # if it still lies in one
    training: dict[str, Any]  # its config; empty for the original's


def encoder_of(net: Net) -> str:
    return "grid" if isinstance(net, GridNet) else "nearest"


def model_facts(net: Net) -> dict[str, Any]:
    """What a checkpoint must hold to be used without any training flag."""
    return {"encoder": encoder_of(net), "architecture": asdict(net.arch)}


def original_checkpoints(run_dir: Path) -> list[Path]:
    """Longest trained first. Their names end in the seconds; unzipping may have replaced the colons before that."""
    folder = run_dir / "checkpoints" if (run_dir / "checkpoints").is_dir() else run_dir
    named = {path: re.search(r"_(\d+(\.\d*)?)\.tar$", path.name) for path in folder.glob("checkpoint_*.tar")}
    seconds = {path: float(name[1]) for path, name in named.items() if name}
    return sorted(seconds, key=seconds.__getitem__, reverse=True)


def load_model(path: Path, data: Data, device: torch.device | str = "cpu") -> Model:
    """`path` is a checkpoint, or a run folder: its best, else its last. The original's take their grid from `data`."""
    must_exist(path, "--checkpoint")
    if path.is_dir() and (candidates := run_checkpoints(path)):
        path, contents = read_first_intact(candidates)
    elif path.is_dir() and not original_checkpoints(path):
        raise InputError(f"--checkpoint {path} holds no checkpoint of train_gifs.py")
    else:
        path = original_checkpoints(path)[0] if path.is_dir() else path
        contents = read_weights(path)

    ours = is_checkpoint(contents, path) and "encoder" in contents["facts"]
    if not ours and not (isinstance(contents, dict) and "model_state_dict" in contents):
        raise InputError(f"{path} is not a checkpoint of train_gifs.py, nor one of the original GIFS")
    try:
        weights = contents["state"]["net"] if ours else original.renamed(contents["model_state_dict"])
        theirs = {"input_res": data.input_res, "heads": "relu", "box": data.recipe().box}
        facts = contents["facts"] if ours else {"encoder": "grid", "architecture": theirs}
        with torch.device("meta"):  # nothing is allocated for what the file only claims
            _build(facts).load_state_dict(weights, assign=True)
        net = _build(facts)
        net.load_state_dict(weights)
    except (LookupError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise InputError(f"{path} does not fit its architecture ({first_line(error)})") from None
    origin = f"{path}, step {contents['step']}" if ours else f"{path}, at --input-res {data.input_res}"
    return Model(net.to(device).eval().requires_grad_(False), origin, run_of(path), contents["config"] if ours else {})


def _build(facts: dict[str, Any]) -> Net:
    if facts["encoder"] == "grid":
        return GridNet(GridArchitecture(**facts["architecture"]))
    return NearestNet(NearestArchitecture(**facts["architecture"]))
