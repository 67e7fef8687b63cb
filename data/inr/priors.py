"""Priors on disk, and the one that a training run's state amounts to.

A prior file, version 1, is a safetensors file. Its metadata has "quintet", JSON with the version, the model, the
fingerprint and the settings. Its arrays are the linear baseline's, and either COMBINER's `centre`, `scale`, `loads` and
`log_std`, or those of a `LatentPrior`.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.checkpoint_file import is_checkpoint, read_first_intact, read_weights, run_checkpoints
from common.errors import InputError, first_line, require, warn
from common.files import atomic_write, must_exist
from models.inr.blocks import LOAD_UNIT, Scheme
from models.inr.candidates import kl_bits
from models.inr.linear import LinearModel
from models.inr.network import Architecture
from models.inr.prior import Prior
from models.latent.prior import LatentPrior

VERSION, NAME = 1, "prior.safetensors"
AnyPrior = Prior | LatentPrior


@dataclass(frozen=True)
class PriorFile:
    prior: AnyPrior
    linear: LinearModel  # fitted to the same images, for `evaluate`

    @property
    def model(self) -> str:
        """As reports name it."""
        return "latent" if isinstance(self.prior, LatentPrior) else "COMBINER"

    @property
    def name(self) -> str:
        return f"prior-{self.prior.fingerprint.hex()[:12]}.safetensors"

    def to_bytes(self) -> bytes:
        arrays, settings = _stored(self.prior)
        arrays |= {f"linear.{name}": tensor.numpy() for name, tensor in self.linear.state_dict().items()}
        settings = {"version": VERSION, "fingerprint": self.prior.fingerprint.hex()} | settings
        return require("safetensors.numpy").save(arrays, metadata={"quintet": json.dumps(settings)})

    def write(self, path: Path) -> None:
        """Another prior at that path is kept under its fingerprint: files that were coded with it need it."""
        if path.exists():
            try:
                old = read_prior(path)
            except InputError as error:
                warn(f"{error}; writing it again")
            else:
                if old.name == self.name:
                    return
                path.replace(path.with_name(old.name))
        with atomic_write(path) as file:
            file.write(self.to_bytes())


def prior_of(config: Mapping[str, Any], facts: Mapping[str, Any], state: Mapping[str, Any]) -> PriorFile:
    """From the parts of a checkpoint."""
    if config["model"] == "latent":
        latent = LatentPrior.of(config["width"], config["depth"], state["net"], facts["bpp"])
        return PriorFile(latent, _linear(state["linear"]))
    mean, log_std = state["posteriors"]["parameters"].double()
    cost = kl_bits(mean, log_std).mean(0)
    prior = Prior(
        Architecture(**facts["architecture"]),
        state["net"]["centre"].cpu().numpy().copy(),
        state["net"]["log_scale"].exp().cpu().numpy(),
        with_block_flags(Scheme(tuple((cost * LOAD_UNIT).round().clamp(min=1).long().tolist())), config),
        tuple(config["tile"]),
        config["whole"],
        facts["payload"] or max(math.ceil(cost.sum() / 8), 2),
        log_std.mean(0).float().numpy(),
        float(state["posteriors"]["beta"]),
        config["lr"],
        config["pixel_share"],
    )
    return PriorFile(prior, _linear(state["linear"]))


def with_block_flags(scheme: Scheme, config: Mapping[str, Any]) -> Scheme:
    names = {"block_bits": "block_bits", "block_size": "block_size", "candidate_seed": "seed"}
    return replace(scheme, **{name: config[flag] for flag, name in names.items() if config[flag] is not None})


def _linear(state: Mapping[str, Tensor]) -> LinearModel:
    linear = LinearModel(state["variances"].shape[1])
    linear.load_state_dict(state)
    return linear


def _stored(prior: AnyPrior) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    if isinstance(prior, LatentPrior):
        return dict(prior.arrays), {"model": "latent", "width": prior.width, "depth": prior.depth, "bpp": prior.bpp}
    arrays = {name: getattr(prior, name) for name in ("centre", "scale", "log_std")}
    return arrays | {"loads": np.array(prior.scheme.loads, np.int32)}, {
        "model": "combiner",
        "architecture": asdict(prior.arch),
        "blocks": {name: value for name, value in asdict(prior.scheme).items() if name != "loads"},
        "settings": {name: getattr(prior, name) for name in ("tile", "whole", "payload", "beta", "lr", "pixel_share")},
    }


def _restored(arrays: dict[str, np.ndarray], stored: Mapping[str, Any]) -> AnyPrior:
    if stored["model"] == "latent":
        return LatentPrior(stored["width"], stored["depth"], arrays, stored["bpp"])
    return Prior(
        Architecture(**stored["architecture"]),
        arrays["centre"],
        arrays["scale"],
        Scheme(tuple(arrays["loads"].tolist()), **stored["blocks"]),
        log_std=arrays["log_std"],
        **stored["settings"] | {"tile": tuple(stored["settings"]["tile"])},
    )


def read_prior(path: Path) -> PriorFile:
    try:
        with require("safetensors").safe_open(path, "numpy") as file:
            stored = json.loads(file.metadata()["quintet"])
            if stored["version"] > VERSION or stored["model"] not in ("combiner", "latent"):
                raise InputError(f"{path} has format version {stored['version']} and a newer model: upgrade Quintet")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        linear = {name: torch.from_numpy(arrays.pop(f"linear.{name}")) for name in ("colour", "axes", "variances")}
        prior = _restored(arrays, stored)
        if prior.fingerprint.hex() != stored["fingerprint"]:
            raise ValueError("its contents do not match its fingerprint")
        return PriorFile(prior, _linear(linear))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # what a damaged file raises depends on where the damage is
        raise InputError(f"{path} is damaged or not a prior ({first_line(error)})") from None


def load_prior(path: Path) -> PriorFile:
    """`path` is a prior, a checkpoint, or a run folder: its prior, or before it has one, its last checkpoint."""
    must_exist(path, "--checkpoint")
    if (path / NAME).is_file():
        return read_prior(path / NAME)
    if path.is_dir():
        if not (candidates := run_checkpoints(path)):
            raise InputError(f"--checkpoint {path} holds neither {NAME} nor checkpoints")
        path, contents = read_first_intact(candidates)
    elif path.suffix in (".pt", ".pth"):
        contents = read_weights(path)
    else:
        return read_prior(path)
    if not is_checkpoint(contents, path) or "linear" not in contents["state"]:
        raise InputError(f"{path} is not a checkpoint of run_inr_compress.py; other code's priors cannot be used")
    return prior_of(contents["config"], contents["facts"], contents["state"])


def training_config(path: Path) -> dict[str, Any]:
    if not (candidates := [path] if path.suffix == ".pt" else run_checkpoints(path)):
        raise InputError(f"{path} does not say what it was trained on: give --data-dir")
    return read_first_intact(candidates)[1]["config"]


def priors_in(folders: Sequence[Path]) -> list[Path]:
    return [path for folder in dict.fromkeys(folders) for path in sorted(folder.glob("prior*.safetensors"))]
