"""Trained generators on disk. A checkpoint carries its architecture and its optics."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from common.checkpoint_file import is_checkpoint, read_first_intact, read_weights, run_checkpoints, run_of
from common.errors import InputError, first_line
from common.files import must_exist
from models.holo.generators import Activation, Architecture, Generator
from models.holo.optics import Optics


@dataclass(frozen=True)
class Model:
    net: Generator  # in evaluation mode
    optics: Optics
    origin: str  # which weights these are, in words
    run_dir: Path | None  # if it still lies in one
    training: dict[str, Any]  # its config

    @property
    def channel(self) -> str:
        return self.training["channel"]

    def optics_of(self, channel: str) -> Optics:
        """The same display under that colour's laser."""
        return replace(self.optics, wavelength=self.training["wavelength"]["rgb".index(channel)])


def model_facts(arch: Architecture, optics: Optics) -> dict[str, Any]:
    """What a checkpoint must hold to be used without any training flag."""
    return {"architecture": asdict(arch), "optics": asdict(optics)}


def load_model(path: Path, device: torch.device | str = "cpu") -> Model:
    """`path` is a checkpoint, or a run folder: its best checkpoint, else its last."""
    must_exist(path, "--checkpoint")
    if not path.is_dir():
        contents = read_weights(path)
    elif candidates := run_checkpoints(path):
        path, contents = read_first_intact(candidates)
    else:
        raise InputError(f"--checkpoint {path} holds no checkpoint of train_holo.py")
    if not is_checkpoint(contents, path) or "optics" not in contents["facts"]:
        raise InputError(
            f"{path} is not a checkpoint of train_holo.py. Weights from other hologram code were fitted to another"
            " propagation kernel, so they cannot be used: train again."
        )
    try:
        stored = contents["facts"]["architecture"]
        arch = Architecture(**stored | {name: Activation(**stored[name]) for name in ("act_init", "act_last")})
        with torch.device("meta"):  # nothing is allocated for what the file only claims
            net = Generator(arch)
        net.load_state_dict(contents["state"]["net"], assign=True)
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} does not fit its own architecture ({first_line(error)})") from None
    origin = f"{path}, step {contents['step']}"
    net.to(device).eval().requires_grad_(False)
    return Model(net, Optics(**contents["facts"]["optics"]), origin, run_of(path), contents["config"])
