"""Loading a trained generator. A checkpoint carries its architecture and its optics."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from common.checkpoint_file import ForeignWeights, SavedCheckpoint, run_of
from common.config import RunConfig
from common.errors import InputError
from models.holo.generators import Activation, Architecture, Generator
from models.holo.optics import Optics
from models.holo.unrolled import Unrolled
from pipelines.loading import ScriptCheck, check_kind, reading_checkpoint, stored_config, trained_network
from pipelines.shipped import open_weights


@dataclass(frozen=True)
class Parts:
    """What a script hands to this pipeline, so that every command uses that script's network."""

    config: type[RunConfig]  # its training config
    build_network: Callable[[Architecture, Any], nn.Module]  # (architecture, training config) to an untrained network


HOLO = Parts(RunConfig, lambda arch, _cfg: Unrolled(arch) if arch.model == "unrolled" else Generator(arch))


@dataclass(frozen=True)
class Model:
    """A trained network, with the display that it was trained for."""

    net: Any  # in evaluation mode; `net.arch` is its architecture
    optics: Optics
    origin: str  # which weights these are, in words
    run_dir: Path | None  # if it still lies in one
    training: dict[str, Any]  # its config
    saved: SavedCheckpoint

    @property
    def serves_any_display(self) -> bool:
        """Whether it was trained on made-up displays. Then `optics` are merely those of its validation."""
        return bool(self.training.get("displays"))

    @property
    def channel(self) -> str:
        """The colour that it was trained for: r, g or b."""
        return self.training["channel"]

    def optics_of(self, channel: str) -> Optics:
        """The same display under that colour's laser."""
        return replace(self.optics, wavelength=self.training["wavelength"]["rgb".index(channel)])


def model_metadata(arch: Architecture, optics: Optics) -> dict[str, Any]:
    """What a checkpoint must hold to be used without any training flag."""
    return {"architecture": asdict(arch), "optics": asdict(optics)}


def load_model(
    path: Path, device: torch.device | str = "cpu", parts: Parts = HOLO, check_script: ScriptCheck | None = None
) -> Model:
    """`path` is a checkpoint, an export, a shipped model's name, or a run folder: its best, else its last."""
    try:
        saved = open_weights(path, "holo")
    except ForeignWeights:
        raise InputError(
            f"{path} is not a checkpoint of train_holo.py. Weights from other hologram code were fitted to another"
            " propagation kernel, so they cannot be used: train again."
        ) from None
    check_kind(saved, "optics", "train_holo")
    if check_script:
        check_script(saved.script, saved.origin)

    with reading_checkpoint(saved.path):
        stored = saved.metadata["architecture"]
        activations = {name: Activation(**stored[name]) for name in ("act_init", "act_last")}
        arch = Architecture(**(stored | activations))
        optics = Optics(**saved.metadata["optics"])
        cfg = stored_config(parts.config, saved.config)
        net: Any = trained_network(lambda: parts.build_network(arch, cfg), saved.state["net"], saved.origin)
    net.arch = arch
    net.to(device, memory_format=torch.channels_last)
    return Model(net, optics, saved.origin, run_of(saved.path), saved.config, saved)
