"""Loading a trained model. A checkpoint holds its architecture, classes and camera, so using it needs no other flag."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from common.checkpoint_file import ForeignWeights, run_checkpoints
from common.config import RunConfig
from common.errors import InputError, warn
from common.world import World
from data.gvs.classes import KNOWN, Classes, numbered_classes
from data.gvs.dataset import SceneSet
from data.gvs.layouts import CARLA_BASELINE
from models.gvs.architecture import Architecture
from models.gvs.authors import from_authors
from models.gvs.model import GVS
from pipelines import loading
from pipelines.gvs.options import SHIPPED, ModelOptions
from pipelines.loading import Loader, Parts, ScriptCheck, made_by_this_script, reading_checkpoint

LOADER = Loader("gvs", "train_gvs", SHIPPED, key="rig")
GVS_PARTS = Parts(RunConfig, lambda arch, _cfg: GVS(arch))


@dataclass(frozen=True, kw_only=True)
class Model(loading.Model):
    """A trained model, with what it knows of its training data."""

    net: GVS
    classes: Classes
    camera: tuple[float, ...]  # fx / W, fy / H, cx / W and cy / H of the training scenes
    baseline: float  # metres between their neighbouring cameras
    reach: float  # metres between the cameras of the widest training pair
    paints: bool  # whether stage 2 has begun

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
    path = LOADER.chosen(cfg.checkpoint or cfg.run_dir, world)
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
        model = LOADER.load(path, lambda metadata: Architecture(**metadata["architecture"]), parts, check_script)
    except ForeignWeights as foreign:
        return _authors_model(foreign.contents, path, device)
    assert model.saved is not None
    with reading_checkpoint(model.path):
        classes = Classes.of(model.saved.metadata["classes"])
        paints = model.saved.step > model.training["sun_steps"]
    model.net.to(device, memory_format=torch.channels_last)
    return Model(**vars(model), **model.saved.metadata["rig"], classes=classes, paints=paints)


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
        net=net,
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
