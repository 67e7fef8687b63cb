"""Trained models on disk: our checkpoints, diffusers folders and hub names, and the weights of KimRass/DDPM."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from common.checkpoint_file import Checkpoint, is_checkpoint, read_first_intact, read_weights, run_checkpoints, run_of
from common.errors import InputError, first_line, require
from common.files import atomic_write, write_json
from models.ddpm import convert
from models.ddpm.diffusion import Process
from models.ddpm.unet import Architecture, UNet

DIFFUSERS_VERSION = "0.35.0"  # whose layout we write
LABELLED_UNET = "unet_with_labels"  # beside `unet`, because DDPMPipeline passes no labels
MAX_TIMESTEPS = 100_000


@dataclass(frozen=True)
class Model:
    weights: convert.Weights
    arch: Architecture
    process: Process
    origin: str  # which weights these are, in words
    run_dir: Path | None = None  # of a model that we trained, if it still lies in one
    training: dict[str, Any] = field(default_factory=dict)  # its config

    def network(self, device: torch.device) -> UNet:
        net = UNet(self.arch)
        net.load_state_dict(self.weights)
        return net.to(device, memory_format=torch.channels_last).eval().requires_grad_(False)  # type: ignore[call-overload]

    def weights_for(self, classes: tuple[str, ...]) -> convert.Weights:
        """To start a network with these classes from. Vectors of other classes would mean nothing to it."""
        return self.weights if classes == self.arch.classes else convert.without_labels(self.weights, self.arch)[0]


def model_facts(arch: Architecture, process: Process) -> dict[str, Any]:
    """What a checkpoint must hold to be used without any training flag."""
    return {"architecture": asdict(arch), "process": asdict(process)}


def load_model(source: str | Path, image_size: int | None = None, ema: bool = True) -> Model:
    """`source` is a checkpoint, a run folder (its best, else its last), a diffusers folder, or a name on the hub."""
    path = Path(source).expanduser() if str(source).startswith("~/") else Path(source)
    if path.is_file():
        contents = read_weights(path)
        model = _ours(contents, path, ema) if is_checkpoint(contents, path) else _original(contents, path, image_size)
    elif candidates := run_checkpoints(path):
        path, contents = read_first_intact(candidates)
        model = _ours(contents, path, ema)
    else:
        model = _diffusers(path if path.is_dir() else _download(str(source)), str(source))
    return replace(model, arch=replace(model.arch, image_size=image_size)) if image_size else model


@contextmanager
def _importing(source: str | Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot use {source}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError, OSError) as error:
        raise InputError(f"cannot use {source} as a DDPM ({type(error).__name__}: {first_line(error)})") from None


def _ours(contents: Checkpoint, path: Path, ema: bool) -> Model:
    with _importing(path):
        facts = contents["facts"]
        arch, process = Architecture(**facts["architecture"]), Process(**facts["process"])
        origin = f"{path}, step {contents['step']}, {'EMA' if ema else 'raw'} weights"
        weights = contents["state"]["ema" if ema else "net"]
    return Model(weights, arch, process, origin, run_of(path), contents["config"])


def _original(contents: Any, path: Path, image_size: int | None) -> Model:
    with _importing(path):
        weights, arch, process = convert.from_original(contents, image_size or 64)
        if image_size is None:
            raise InputError("KimRass/DDPM's weights do not record their image size: give --image-size")
    return Model(weights, arch, process, f"{path}, imported (no EMA)")


def _download(name: str) -> Path:
    # A mistyped path must not be sent to the hub.
    looks_local = os.path.exists(name.partition("/")[0]) or name.endswith((".pt", ".pth"))  # noqa: PTH110
    if looks_local or name.startswith("runs/") or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise InputError(f"--checkpoint {name} does not exist")
    hub = require("huggingface_hub")
    try:
        folder = Path(hub.snapshot_download(name, allow_patterns=["*.json", "*diffusion_pytorch_model.safetensors"]))
        if not any(folder.rglob("*.safetensors")):
            hub.snapshot_download(name, allow_patterns=["*diffusion_pytorch_model.bin"])
    except Exception as error:  # the client's errors change with its HTTP library
        raise InputError(
            f"--checkpoint {name} is not a path, and the hub did not give it: {first_line(error)}"
        ) from None
    return folder


def _diffusers(folder: Path, name: str) -> Model:
    def locate(file: str, *subfolders: str) -> Path:
        for subfolder in (*subfolders, "."):  # old pipelines keep everything in one folder
            if (folder / subfolder / file).is_file():
                return folder / subfolder / file
        raise InputError(f"it holds neither checkpoints of a run nor the {file} of a diffusers pipeline")

    with _importing(name):
        if (folder / "vqvae").is_dir() or (folder / "vae").is_dir():
            raise InputError("it is a latent diffusion model")
        config = locate("config.json", LABELLED_UNET, "unet")
        process = convert.from_diffusers_scheduler(
            json.loads(locate("scheduler_config.json", "scheduler").read_bytes())
        )
        if not 1 < process.timesteps <= MAX_TIMESTEPS:
            raise InputError(f"num_train_timesteps must be between 2 and {MAX_TIMESTEPS}")
        classes = config.with_name("classes.json")
        names = tuple(json.loads(classes.read_bytes())) if classes.is_file() else ()
        weights, arch = convert.from_diffusers(json.loads(config.read_bytes()), _read_tensors(config.parent), names)
    return Model(weights, arch, process, f"{name}, imported")


def _read_tensors(folder: Path) -> convert.Weights:
    path = folder / "diffusion_pytorch_model.safetensors"
    if not path.is_file() and path.with_suffix(".bin").is_file():
        return read_weights(path.with_suffix(".bin"))
    try:
        return require("safetensors.torch").load_file(path)
    except require("safetensors").SafetensorError as error:
        raise InputError(f"{path.name} is damaged ({first_line(error)})") from None


def write_pipeline(folder: Path, model: Model, variance: str) -> None:
    """A folder that `DDPMPipeline.from_pretrained` loads. Writing it does not need diffusers."""
    if not model.arch.classes and (folder / LABELLED_UNET).exists():  # it would be imported instead of this model
        raise InputError(f"{folder} holds the export of a model with labels: remove it, or choose another --output")
    version = {"_diffusers_version": DIFFUSERS_VERSION}
    unets = {"unet": convert.without_labels(model.weights, model.arch)}
    if model.arch.classes:
        unets[LABELLED_UNET] = model.weights, model.arch
        write_json(folder / LABELLED_UNET / "classes.json", model.arch.classes)
    for name, (weights, arch) in unets.items():
        config, tensors = convert.to_diffusers(weights, arch)
        with atomic_write(folder / name / "diffusion_pytorch_model.safetensors") as file:
            file.write(require("safetensors.torch").save(tensors, metadata={"format": "pt"}))
        write_json(folder / name / "config.json", config | version)
    scheduler = convert.to_diffusers_scheduler(model.process, variance)
    write_json(folder / "scheduler" / "scheduler_config.json", scheduler | version)
    parts = {"unet": ["diffusers", "UNet2DModel"], "scheduler": ["diffusers", "DDPMScheduler"]}
    write_json(folder / "model_index.json", {"_class_name": "DDPMPipeline", **version, **parts})
