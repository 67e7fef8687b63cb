"""Loading a trained generator. A checkpoint carries its architecture and its optics."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from common.checkpoint_file import ForeignWeights
from common.config import RunConfig
from common.errors import InputError
from models.holo.generators import Activation, Architecture, make_network
from models.holo.optics import Optics
from pipelines import loading
from pipelines.holo.bench.calibration import FILE as BENCH_FILE
from pipelines.holo.options import SHIPPED
from pipelines.loading import Loader, Parts, ScriptCheck, reading_checkpoint

LOADER = Loader("holo", "train_holo", SHIPPED, key="optics")
BENCH_KEY = "the checksum of the bench"  # in a checkpoint's metadata
HOLO = Parts(RunConfig, lambda arch, _cfg: make_network(arch))


@dataclass(frozen=True, kw_only=True)
class Model(loading.Model):
    """A trained network, with the display that it was trained for."""

    optics: Optics

    @property
    def serves_any_display(self) -> bool:
        """Whether it was trained on made-up displays. Then `optics` are merely those of its validation."""
        return bool(self.training.get("displays"))

    @property
    def channel(self) -> str:
        """The colour that it was trained for: r, g or b."""
        return self.training["channel"]

    @property
    def bench_digest(self) -> str | None:
        """Of the calibration that it was trained for, if any."""
        return self.saved.metadata.get(BENCH_KEY) if self.saved else None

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
    if (path / BENCH_FILE).exists() or path.name == BENCH_FILE:
        raise InputError(f"{path} is a calibration, not a network: give it as --bench")
    try:
        model = LOADER.load(path, _architecture_of, parts, check_script)
    except ForeignWeights:
        raise InputError(
            f"{path} is not a checkpoint of train_holo.py. Weights from other hologram code were fitted to another"
            " propagation kernel, so they cannot be used: train again."
        ) from None
    assert model.saved is not None
    with reading_checkpoint(model.path):
        optics = Optics(**model.saved.metadata["optics"])
    model.net.to(device, memory_format=torch.channels_last)
    return Model(**vars(model), optics=optics)


def _architecture_of(metadata: dict[str, Any]) -> Architecture:
    stored = metadata["architecture"]
    activations = {name: Activation(**stored[name]) for name in ("act_init", "act_last")}
    return Architecture(**(stored | activations))
