"""Priors on disk, and the one that a training run's state amounts to.

A prior file, version 1, is a safetensors file. Its metadata has "quintet", JSON with the version, the model, the
fingerprint, the settings and, if it is known, the script that made it. Its arrays are the linear baseline's, and either
COMBINER's `centre`, `scale`, `loads` and `log_std`, with RECOMBINER's under `shared.`; or those of a `LatentPrior` or a
`ContextPrior`.
"""

import json
import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.checkpoint_file import ForeignWeights, open_checkpoint, run_checkpoints
from common.errors import InputError, first_line, require, warn
from common.runtime.files import atomic_write, must_exist
from data.inr.signal_files import Reading
from models.codec.context.network import ContextNet, TunedNet
from models.codec.context.prior import ContextPrior
from models.codec.latent.decoder import decode_region
from models.codec.latent.network import LatentNet
from models.codec.latent.prior import BuildNetwork, LatentPrior
from models.inr.blocks import LOAD_UNIT, Scheme
from models.inr.candidates import kl_bits
from models.inr.decoder import draw
from models.inr.linear import LinearModel
from models.inr.network import Architecture, Render, render
from models.inr.prior import Prior
from models.inr.recombiner import architecture_of
from pipelines.inr.two_scripts import COMBINER
from pipelines.loading import Loader, ScriptCheck

VERSION = 1
NAME = "prior.safetensors"  # in a run folder
SHIPPED = "photo-v2"  # the prior that the commands take if none is named
LOADER = Loader("inr", COMBINER, SHIPPED)
MODELS = ("combiner", "recombiner", "signals", "latent", "context", "tuned")  # as a prior file names them
AnyPrior = Prior | LatentPrior | ContextPrior


@dataclass(frozen=True)
class Parts:
    """What a script hands to this pipeline, so that every command uses that script's networks.

    Each model's network comes twice: in torch, for training and encoding, and in whole numbers, so that a file decodes
    to the same pixels on every machine. The two must compute the same.
    """

    render: Render = render  # COMBINER's network
    draw: Callable[[Architecture, np.ndarray, tuple[int, ...]], np.ndarray] = draw  # the same, in whole numbers
    build_latent_network: BuildNetwork = LatentNet
    decode_region: Callable[[LatentPrior, Sequence[int], bytes], np.ndarray] = decode_region  # in whole numbers
    build_context_network: Callable[[int, int], ContextNet] = ContextNet  # this one needs no second form
    build_tuned_network: Callable[[int, int], ContextNet] = TunedNet  # nor does this

    def given_to(self, prior: AnyPrior) -> AnyPrior:
        """The prior, with this code for its network."""
        if isinstance(prior, LatentPrior):
            return replace(prior, build_network=self.build_latent_network, decode_region=self.decode_region)
        if isinstance(prior, ContextPrior):
            return replace(prior, build_network=self.build_tuned_network if prior.tuned else self.build_context_network)
        return replace(prior, render=self.render, draw=self.draw)


CODECS = Parts()


@dataclass(frozen=True)
class PriorFile:
    """All that a prior file holds."""

    prior: AnyPrior
    linear: LinearModel  # fitted to the same images, for `evaluate`
    script: str | None = None  # that made it, if that is known
    training: dict[str, Any] | None = None  # the config, if this was read from a checkpoint; no prior file has it

    @property
    def model(self) -> str:
        """The codec, as reports name it."""
        return {Prior: "COMBINER", LatentPrior: "latent", ContextPrior: "context"}[type(self.prior)]

    @property
    def name(self) -> str:
        """A file name that no other prior has."""
        return f"prior-{self.prior.fingerprint.hex()[:12]}.safetensors"

    def to_bytes(self) -> bytes:
        """The contents of its file."""
        arrays, settings = _stored(self.prior)
        arrays |= {f"linear.{name}": tensor.numpy() for name, tensor in self.linear.state_dict().items()}
        settings = {"version": VERSION, "fingerprint": self.prior.fingerprint.hex()} | settings
        if self.script:
            settings["script"] = self.script
        return require("safetensors.numpy").save(arrays, metadata={"quintet": json.dumps(settings)})

    def write(self, path: Path) -> None:
        """Write it. Another prior at that path is kept under its fingerprint: files that were coded with it need it."""
        if path.exists():
            try:
                old = read_prior(path)
            except InputError as error:
                kept = path.with_name(f"{path.name}.{uuid.uuid4().hex[:6]}.damaged")
                warn(f"{error}; it is kept as {kept.name}, and written again")
                path.replace(kept)
            else:
                if old.name == self.name:
                    return
                path.replace(path.with_name(old.name))
        with atomic_write(path) as file:
            file.write(self.to_bytes())


def reading_for(prior: AnyPrior, **how: Any) -> Reading:
    """How files are read for this prior."""
    if isinstance(prior, Prior) and prior.arch.for_signals:
        return Reading(prior.arch.axes, prior.arch.channels)
    return Reading(**how)


def prior_of(
    config: Mapping[str, Any], metadata: Mapping[str, Any], state: Mapping[str, Any], parts: Parts = CODECS
) -> PriorFile:
    """The prior that a checkpoint's contents amount to."""
    linear = _linear(state["linear"])
    if config.get("context"):
        build_network = parts.build_tuned_network if config.get("tuned") else parts.build_context_network
        context = ContextPrior.of(config["width"], config["depth"], state["net"], metadata["bpp"], build_network)
        return PriorFile(context, linear)
    if "posteriors" not in state:
        latent = LatentPrior.of(
            config["width"], config["depth"], state["net"], metadata["bpp"], parts.build_latent_network
        )
        return PriorFile(parts.given_to(latent), linear)

    mean, log_std = state["posteriors"]["parameters"].double()  # each (tiles, weights)
    bits = kl_bits(mean, log_std).mean(0)  # what each weight costs on average
    loads = (bits * LOAD_UNIT).round().clamp(min=1).long()
    prior = Prior(
        arch=architecture_of(metadata["architecture"]),
        centre=state["net"]["centre"].cpu().numpy().copy(),
        scale=state["net"]["log_scale"].exp().cpu().numpy(),
        scheme=with_block_flags(Scheme(tuple(loads.tolist())), config),
        tile=tuple(config["tile"]),
        whole=config["whole"],
        payload=metadata["payload"] or max(math.ceil(bits.sum() / 8), 2),
        log_std=log_std.mean(0).float().numpy(),
        beta=float(state["posteriors"]["beta"]),
        lr=config["lr"],
        pixel_share=config["pixel_share"],
        shared={name: x.cpu().numpy().copy() for name, x in _with_prefix(state["net"], "render.").items()},
    )
    return PriorFile(parts.given_to(prior), linear)


def with_block_flags(scheme: Scheme, config: Mapping[str, Any]) -> Scheme:
    """The scheme, with those block settings of `config` that are given."""
    given = {"block_bits": config["block_bits"], "block_size": config["block_size"], "seed": config["candidate_seed"]}
    return replace(scheme, **{name: value for name, value in given.items() if value is not None})


def _with_prefix(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Those whose names have the prefix, without it."""
    return {name.removeprefix(prefix): x for name, x in values.items() if name.startswith(prefix)}


def _linear(state: Mapping[str, Tensor]) -> LinearModel:
    linear = LinearModel(state["variances"].shape[1:], len(state["variances"]))
    linear.load_state_dict(state)
    return linear


def _stored(prior: AnyPrior) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    if not isinstance(prior, Prior):
        model = "latent" if isinstance(prior, LatentPrior) else "tuned" if prior.tuned else "context"
        return dict(prior.arrays), {"model": model, "width": prior.width, "depth": prior.depth, "bpp": prior.bpp}
    arrays = {name: getattr(prior, name) for name in ("centre", "scale", "log_std")}
    arrays["loads"] = np.array(prior.scheme.loads, np.int32)
    arrays |= {f"shared.{name}": x for name, x in prior.shared.items()}
    return arrays, {
        "model": "recombiner" if prior.shared else "signals" if prior.arch.for_signals else "combiner",
        "architecture": prior.arch.settings(),
        "blocks": {name: value for name, value in asdict(prior.scheme).items() if name != "loads"},
        "settings": {name: getattr(prior, name) for name in ("tile", "whole", "payload", "beta", "lr", "pixel_share")},
    }


def _restored(arrays: dict[str, np.ndarray], stored: Mapping[str, Any]) -> AnyPrior:
    if stored["model"] == "latent":
        return LatentPrior(stored["width"], stored["depth"], arrays, stored["bpp"])
    if stored["model"] in ("context", "tuned"):
        return ContextPrior(stored["width"], stored["depth"], arrays, stored["bpp"])
    return Prior(
        architecture_of(stored["architecture"]),
        arrays["centre"],
        arrays["scale"],
        Scheme(tuple(arrays["loads"].tolist()), **stored["blocks"]),
        log_std=arrays["log_std"],
        shared=_with_prefix(arrays, "shared."),
        **stored["settings"] | {"tile": tuple(stored["settings"]["tile"])},
    )


def read_prior(path: Path, parts: Parts = CODECS) -> PriorFile:
    """Read a prior file, and verify its fingerprint."""
    try:
        with require("safetensors").safe_open(path, "numpy") as file:
            stored = json.loads(file.metadata()["quintet"])
            if stored["version"] > VERSION or stored["model"] not in MODELS:
                raise InputError(f"{path} has format version {stored['version']} and a newer model: upgrade Quintet")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        linear = {name: torch.from_numpy(arrays.pop(f"linear.{name}")) for name in ("colour", "axes", "variances")}
        prior = _restored(arrays, stored)
        if prior.fingerprint.hex() != stored["fingerprint"]:
            raise ValueError("its contents do not match its fingerprint")
        return PriorFile(parts.given_to(prior), _linear(linear), stored.get("script"))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # what a damaged file raises depends on where the damage is
        raise InputError(f"{path} is damaged or not a prior ({first_line(error)})") from None


def is_shipped(path: Path) -> bool:
    """Whether the file is one of the priors that come with Quintet."""
    return path in LOADER.shipped_files().values()


def load_prior(path: Path, parts: Parts = CODECS, check_script: ScriptCheck | None = None) -> PriorFile:
    """`path` is a prior, a shipped one's name, a checkpoint, or a run folder: its prior, else its last checkpoint."""
    path = LOADER.located(path)
    must_exist(path, "--checkpoint")
    if (path / NAME).is_file():
        path = path / NAME
    if path.is_dir() and not run_checkpoints(path):
        raise InputError(f"--checkpoint {path} holds neither {NAME} nor checkpoints")
    if path.is_dir() or path.suffix in (".pt", ".pth"):
        return _from_checkpoint(path, parts, check_script)
    file = read_prior(path, parts)
    if check_script:
        check_script(file.script, str(path))
    return file


def _from_checkpoint(path: Path, parts: Parts, check_script: ScriptCheck | None) -> PriorFile:
    problem = f"{path} is not a checkpoint of run_inr_compress.py or the photo codec; other code's cannot be used"
    try:
        saved = LOADER.open(path)
    except ForeignWeights:
        raise InputError(problem) from None
    if "linear" not in saved.state:
        raise InputError(problem)
    if check_script:
        check_script(saved.script, saved.origin)
    return replace(
        prior_of(saved.config, saved.metadata, saved.state, parts), script=saved.script, training=saved.config
    )


def training_config(path: Path) -> dict[str, Any]:
    """The config of the run or checkpoint at `path`. A prior file alone does not hold it."""
    if path.suffix != ".pt" and not run_checkpoints(path):
        raise InputError(f"{path} does not say what it was trained on: give --data-dir")
    return open_checkpoint(path).config


def priors_in(folders: Sequence[Path]) -> list[Path]:
    """The prior files in these folders."""
    return [path for folder in dict.fromkeys(folders) for path in sorted(folder.glob("prior*.safetensors"))]
