"""Trained models on disk. A checkpoint holds its architecture, classes and camera, so using it needs no other flag."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from common.checkpoint_file import read_checkpoint, read_first_intact, run_checkpoints, run_of
from common.errors import InputError, first_line, warn
from common.files import must_exist
from data.gvs.classes import Classes
from data.gvs.dataset import SceneSet
from models.gvs.architecture import Architecture
from models.gvs.model import GVS


@dataclass(frozen=True)
class Model:
    net: GVS  # in evaluation mode
    classes: Classes
    camera: tuple[float, ...]  # of its training scenes, and their
    baseline: float
    reach: float
    paints: bool  # whether stage 2 has begun
    origin: str  # which weights these are, in words
    run_dir: Path | None  # if it still lies in one
    training: dict[str, Any]  # its config

    def check_classes(self, classes: Classes) -> None:
        if len(classes) != len(self.classes):
            raise InputError(f"{self.origin} knows {len(self.classes)} classes, not {len(classes)}: see --classes")


def model_facts(arch: Architecture, data: SceneSet) -> dict[str, Any]:
    rig = {"camera": data.train[0].camera, "baseline": data.train[0].baseline, "reach": data.reach()}
    return {"architecture": asdict(arch), "classes": asdict(data.reader.classes), "rig": rig}


def load_model(path: Path, device: torch.device | str = "cpu") -> Model:
    """`path` is a checkpoint, or a run folder: its last."""
    if re.fullmatch(r"model_epoch_\d+\.pt", path.name) and not path.exists() and run_checkpoints(path.parent.parent):
        warn(f"there is no {path}, which is the original's name: taking the last checkpoint of that run")
        path = path.parent.parent
    must_exist(path)
    if path.is_dir() and not run_checkpoints(path):
        raise InputError(f"{path} holds no checkpoint of train_gvs.py")
    path, contents = read_first_intact(run_checkpoints(path)) if path.is_dir() else (path, read_checkpoint(path))
    facts, config = contents["facts"], contents["config"]
    if "rig" not in facts:
        raise InputError(f"{path} is not a checkpoint of train_gvs.py")
    try:
        arch = Architecture(**facts["architecture"])
        with torch.device("meta"):  # nothing is allocated for what the file only claims
            net = GVS(arch)
        net.load_state_dict(contents["state"]["model"], assign=True)
        paints, classes = contents["step"] > config["sun_steps"], Classes.of(facts["classes"])
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} does not fit its architecture ({first_line(error)})") from None
    net.to(device).eval().requires_grad_(False)
    origin = f"{path}, step {contents['step']}"
    return Model(net, classes, **facts["rig"], paints=paints, origin=origin, run_dir=run_of(path), training=config)
