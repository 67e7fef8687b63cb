"""Loading a trained model. A checkpoint holds its architecture, classes and camera, so using it needs no other flag."""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from common.checkpoint_file import ForeignWeights, SavedCheckpoint, run_checkpoints, run_of
from common.config import RunConfig
from common.errors import InputError, warn
from common.world import World
from data.gvs.classes import KNOWN, Classes, numbered_classes
from data.gvs.dataset import SceneSet
from data.gvs.layouts import CARLA_BASELINE
from models.gvs.architecture import Architecture
from models.gvs.authors import from_authors
from models.gvs.model import GVS
from pipelines.gvs.options import SHIPPED, ModelOptions
from pipelines.loading import (
    ScriptCheck,
    check_kind,
    made_by_this_script,
    reading_checkpoint,
    stored_config,
    trained_network,
)
from pipelines.shipped import open_weights, shipped_weights


@dataclass(frozen=True)
class Parts:
    """What a script hands to this pipeline, so that every command uses that script's networks."""

    config: type[RunConfig]  # its training config
    build_network: Callable[[Architecture, Any], GVS]  # (architecture, training config) to an untrained model


GVS_PARTS = Parts(RunConfig, lambda arch, _cfg: GVS(arch))


@dataclass(frozen=True)
class Model:
    """A trained model, with what it knows of its training data."""

    net: GVS  # in evaluation mode
    classes: Classes
    camera: tuple[float, ...]  # fx / W, fy / H, cx / W and cy / H of the training scenes
    baseline: float  # metres between their neighbouring cameras
    reach: float  # metres between the cameras of the widest training pair
    paints: bool  # whether stage 2 has begun
    origin: str  # which weights these are, in words
    path: Path  # of their file
    run_dir: Path | None  # if it still lies in one
    training: dict[str, Any]  # its config
    saved: SavedCheckpoint | None = None  # the file's contents, unless it is the authors'

    def check_classes(self, classes: Classes) -> None:
        """Refuse data with another number of classes than the model has."""
        if len(classes) != len(self.classes):
            raise InputError(f"{self.origin} knows {len(self.classes)} classes, not {len(classes)}: see --classes")


def model_metadata(arch: Architecture, data: SceneSet) -> dict[str, Any]:
    """What a checkpoint must hold to be used without any training flag."""
    rig = {"camera": data.train[0].camera, "baseline": data.train[0].baseline, "reach": data.reach()}
    return {"architecture": asdict(arch), "classes": asdict(data.reader.classes), "rig": rig}


def open_model(cfg: ModelOptions, world: World, parts: Parts) -> Model:
    """The model that a command's flags name. It must be one that this script made."""
    path = cfg.checkpoint or cfg.run_dir
    if path is None:
        path = shipped_weights("gvs")[SHIPPED]
        world.print(f"using the shipped model, {SHIPPED}; --checkpoint names another")
    model = load_model(path, world.device, parts, made_by_this_script(cfg, world))
    if not model.paints and world.is_main:
        warn(f"{model.origin} is of stage 1, so there are labels and disparity but no photos")
    return model


def load_model(
    path: Path, device: torch.device | str = "cpu", parts: Parts = GVS_PARTS, check_script: ScriptCheck | None = None
) -> Model:
    """`path` is a checkpoint, an export, a shipped model's name, a run folder (its last), or the authors' weights."""
    if re.fullmatch(r"model_epoch_\d+\.pt", path.name) and not path.exists() and run_checkpoints(path.parent.parent):
        warn(f"there is no {path}, which is the original's name: taking the last checkpoint of that run")
        path = path.parent.parent
    try:
        saved = open_weights(path, "gvs")
    except ForeignWeights as foreign:
        return _authors_model(foreign.contents, path, device)
    check_kind(saved, "rig", "train_gvs")
    if check_script:
        check_script(saved.script, saved.origin)

    with reading_checkpoint(saved.path):
        arch = Architecture(**saved.metadata["architecture"])
        cfg = stored_config(parts.config, saved.config)
        weights = saved.state["model"] if "model" in saved.state else saved.state["net"]  # an export has only that
        net = trained_network(lambda: parts.build_network(arch, cfg), weights, saved.origin)
        classes = Classes.of(saved.metadata["classes"])
        paints = saved.step > saved.config["sun_steps"]
    net.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    rig = saved.metadata["rig"]
    return Model(
        net,
        classes,
        **rig,
        paints=paints,
        origin=saved.origin,
        path=saved.path,
        run_dir=run_of(saved.path),
        training=saved.config,
        saved=saved,
    )


def _authors_model(contents: Any, path: Path, device: torch.device | str) -> Model:
    """Their files hold only tensors. Their code trains only on CARLA, so the rest is that data set's."""
    with reading_checkpoint(path), torch.random.fork_rng(devices=[]):
        try:
            net, paints = from_authors(contents)
        except InputError as error:
            raise InputError(f"cannot use {path}: {error}") from None
    net.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    is_carla = net.arch.num_classes == len(KNOWN["carla"])
    return Model(
        net,
        classes=KNOWN["carla"] if is_carla else numbered_classes(net.arch.num_classes),
        camera=(0.5, 0.5, 0.5, 0.5),
        baseline=CARLA_BASELINE,
        reach=4 * CARLA_BASELINE,
        paints=paints,
        origin=f"{path.name}, the authors' weights",
        path=path,
        run_dir=None,
        training={"data_dir": None, "classes": None, "height": net.arch.height, "width": net.arch.width},
    )
