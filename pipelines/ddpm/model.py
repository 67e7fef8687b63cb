"""Loading a trained model: our checkpoints, diffusers folders and hub names, and the weights of KimRass/DDPM."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.checkpoint_file import (
    ForeignWeights,
    SavedCheckpoint,
    check_script,
    read_weights,
    run_checkpoints,
    run_of,
)
from common.config import RunConfig
from common.errors import InputError, first_line, require
from common.runtime.files import name_of
from common.world import World
from data.image_sets.dataset import ImageData
from models.ddpm import convert
from models.ddpm.diffusion import Process
from models.ddpm.sampler import Sampler
from models.ddpm.unet import Architecture, UNet, best_layout
from models.flow.jit import Shapes
from pipelines import loading
from pipelines.ddpm.averages import mixed_weights
from pipelines.ddpm.decoding import Decode, Decoder, Decoding
from pipelines.ddpm.options import SHIPPED, ModelOptions, SamplerOptions
from pipelines.loading import Loader, load_weights, stored_config

LOADER = Loader("ddpm", "train_ddpm", SHIPPED, key="process")
LABELLED_UNET = "unet_with_labels"  # in a diffusers folder, beside `unet`, because DDPMPipeline passes no labels
MAX_TIMESTEPS = 100_000
# In the order that they are preferred. Some folders hold only the weights of half precision.
DIFFUSERS_WEIGHTS = [
    f"diffusion_pytorch_model{variant}.{suffix}"
    for variant in ("", ".fp16", ".bf16")
    for suffix in ("safetensors", "bin")
]
USUAL = {"image_width": None, "clip": True, "variance": "small"}  # left out of the metadata at these values


@dataclass(frozen=True)
class Parts(loading.Parts):
    """The script's config, builder and sampler; and, where they are its own, its data, condition and decoder.

    Each function also gets the training config. docs/flow.md says what they return.
    """

    sampler: Any  # a subclass of Sampler; for a flow, a function
    load_data: Callable[[Any, World], ImageData] | None = None  # (cfg, world)
    condition: Callable[[Tensor, Tensor, Any], Tensor] | None = None  # (x, labels, cfg)
    build_decoder: Callable[[Any, torch.device], Decode | None] | None = None  # (cfg, device)


DDPM = Parts(RunConfig, lambda arch, _cfg: UNet(arch), Sampler)


@dataclass(frozen=True)
class Model:
    """Trained weights, with all that is needed to use them."""

    weights: convert.Weights
    arch: Any  # an Architecture; for a flow, Shapes
    process: Process | None  # None for a flow
    origin: str  # which weights these are, in words
    run_dir: Path | None = None  # of a model that we trained, if it still lies in one
    training: dict[str, Any] = field(default_factory=dict)  # its config
    script: str | None = None  # that trained it, if that is known
    parts: Parts = DDPM
    guide: "Model | None" = None  # for autoguidance
    step: int = 0  # of its training, if that is known
    condition_shape: tuple[int, ...] | None = None  # of one sample's, if the script makes it; None for classes
    decoding: Decoding | None = None  # None if the network draws pixels

    @property
    def config(self) -> RunConfig:
        """Its training config, as its script's class."""
        return stored_config(self.parts.config, self.training)

    @property
    def pixel_shape(self) -> tuple[int, int, int]:
        """(C, H, W) of its samples as pictures."""
        return self.decoding.pixel_shape if self.decoding else self.arch.image_shape

    @property
    def is_plain_ddpm(self) -> bool:
        """Whether it denoises pixels, given at most a class."""
        return self.process is not None and self.condition_shape is None and self.decoding is None

    @property
    def metadata(self) -> dict[str, Any]:
        """What a checkpoint must hold to be used without any training flag."""

        def settings(of: Any) -> dict[str, Any]:
            # A resume needs the same metadata, and older checkpoints lack the USUAL keys.
            return {name: value for name, value in asdict(of).items() if (name, value) not in USUAL.items()}

        metadata: dict[str, Any] = {
            "architecture": settings(self.arch),
            "process": self.process and settings(self.process),
        }
        if self.condition_shape is not None:
            metadata["the shape of a condition"] = self.condition_shape
        if self.decoding is not None:
            metadata["decoding"] = asdict(self.decoding)
        return metadata

    @property
    def identity(self) -> tuple[Any, ...]:
        """All that tells this model's results from another's."""
        return self.weights, self.metadata, self.training.get("vae"), self.guide and self.guide.identity

    def network(self, device: torch.device, is_compiled: bool = False) -> Any:
        """The network on `device`, ready for sampling."""
        with torch.random.fork_rng(devices=[]):
            net = self.parts.build_network(self.arch, self.config)
        load_weights(net, self.weights, self.origin)
        net.to(device, memory_format=best_layout(device, is_compiled))  # type: ignore[call-overload]
        return net.eval().requires_grad_(False)

    def decoder(self, device: torch.device) -> Decoder:
        """Turns what the network draws into pixels."""
        if self.decoding is None or not self.decoding.by_script:
            return Decoder(self.decoding)
        decode = self.parts.build_decoder(self.config, device) if self.parts.build_decoder else None
        if decode is None:
            raise InputError(f"{self.origin}: it draws latents, and this script's PARTS has no decoder for them")
        return Decoder(self.decoding, decode, device)

    def check_conditions(self, conditions: Tensor) -> None:
        """They must be like those of training."""
        if conditions.shape[1:] != self.condition_shape:
            problem = f"this model was trained with conditions of the shape {self.condition_shape}"
            raise InputError(f"{problem}, not {tuple(conditions.shape[1:])}")

    def weights_for(self, classes: tuple[str, ...]) -> convert.Weights:
        """To start a network with these classes from. Classes are matched by their names."""
        return convert.with_classes(self.weights, self.arch, classes)


def open_model(cfg: ModelOptions, subfolder: str, parts: Parts, world: World) -> tuple[Model, Path]:
    """The model that a command's flags name, and the folder for the command's output."""

    def load(source: str | Path, ema: bool, ema_length: float | None) -> Model:
        model = load_model(source, cfg.image_size, ema, parts, cfg.image_width, ema_length)
        check_script(model.script, model.origin, world.script, cfg.made_by)
        check_parts(model)
        if not (isinstance(cfg, SamplerOptions) and cfg.vae):
            return model
        if not model.training.get("vae"):
            raise InputError(f"{model.origin}: it was not trained with a --vae")
        return replace(model, training=model.training | {"vae": cfg.vae})

    if cfg.checkpoint is None and not isinstance(parts.sampler, type):
        raise InputError("which model? Give --checkpoint")
    model = load(cfg.checkpoint or LOADER.chosen(None, world), cfg.use_ema, cfg.ema_length)
    if isinstance(cfg, SamplerOptions) and cfg.guide:
        model = guided_by(model, load(cfg.guide, True, cfg.guide_ema_length))

    is_shipped = cfg.checkpoint in (None, SHIPPED)
    home = model.run_dir or Path("runs") / (SHIPPED if is_shipped else "imported")
    return model, cfg.output or home / subfolder


def check_parts(model: Model) -> None:
    """Refuse a script that could not sample this model as it was trained."""
    if (model.process is None) == isinstance(model.parts.sampler, type):
        kinds = "a flow, and this script samples DDPMs" if model.process is None else "a DDPM, and this script flows"
        raise InputError(f"{model.origin}: it is {kinds}")
    if model.condition_shape is not None and model.parts.condition is None:
        raise InputError(f"{model.origin}: it was trained with a condition, and this script's PARTS makes none")


def guided_by(model: Model, guide: Model) -> Model:
    """The model with a guide, whose answers must mean what its own do."""
    differences = {
        "image shape": guide.arch.image_shape != model.arch.image_shape,
        "classes": guide.arch.classes != model.arch.classes,
        "condition": guide.condition_shape != model.condition_shape,
        "decoding": guide.decoding != model.decoding,
    }
    if model.process and guide.process:
        differences["prediction"] = guide.process.prediction != model.process.prediction
        differences["noise schedule"] = not torch.equal(guide.process.alpha_bar(), model.process.alpha_bar())
    for name, differs in differences.items():
        if differs:
            raise InputError(f"the guide must have the model's {name}, and {guide.origin} does not")
    return replace(model, guide=guide)


def source_of(model: Model, cfg: ModelOptions) -> Path | str:
    """Where a command's model comes from, for the records of its outputs: its run, its file, or its name on the hub."""
    name = cfg.checkpoint or SHIPPED
    return model.run_dir or (Path(name) if os.path.exists(name) else name)  # noqa: PTH110 (Path.exists may raise)


def load_model(
    source: str | Path,
    image_size: int | None = None,
    ema: bool = True,
    parts: Parts = DDPM,
    image_width: int | None = None,
    ema_length: float | None = None,
) -> Model:
    """`source` is a checkpoint, a run folder (its best, else its last), an export, or a shipped or hub model."""
    path = Path(source)
    if str(source).startswith("~/"):
        path = path.expanduser()

    if path.is_file() or run_checkpoints(path) or LOADER.located(path) != path:
        try:
            model = _from_checkpoint(LOADER.open(path), ema, ema_length)
        except ForeignWeights as foreign:
            model = _from_original(foreign.contents, path, image_size)
    else:
        folder = path if path.is_dir() else _download(str(source))
        model = _from_diffusers(folder, name_of(path) if path.is_dir() else str(source))

    if ema_length and not model.step:
        raise InputError(f"--ema-length needs a run that was trained with --snapshot-every, and {source} is imported")
    if (image_size or image_width) and (model.process is None or model.decoding):
        _, rows, columns = model.pixel_shape
        if (image_size or rows, image_width or image_size or columns) != (rows, columns):
            raise InputError(f"this model draws only at its own size, {rows} x {columns}: leave out --image-size")
    elif image_size or image_width:
        height = image_size or model.arch.image_size
        width = None if image_width == height else image_width
        model = replace(model, arch=replace(model.arch, image_size=height, image_width=width))
    return replace(model, parts=parts)


@contextmanager
def _importing(source: str | Path) -> Iterator[None]:
    """Whatever goes wrong in reading someone's file becomes one message that names it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot use {source}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError, OSError) as error:
        raise InputError(f"cannot use {source} as a DDPM ({type(error).__name__}: {first_line(error)})") from None


def _from_checkpoint(saved: SavedCheckpoint, ema: bool, ema_length: float | None) -> Model:
    with _importing(saved.path):
        metadata = saved.metadata
        process = None if metadata["process"] is None else Process(**_with_tuples(metadata["process"]))
        arch = (Architecture if process else Shapes)(**_with_tuples(metadata["architecture"]))
        decoding = Decoding(**_with_tuples(metadata["decoding"])) if "decoding" in metadata else None
        condition_shape = _with_tuples(metadata).get("the shape of a condition")
        if ema_length:
            weights, kind = mixed_weights(saved, ema_length), f"post-hoc EMA of length {ema_length}"
        elif saved.path.suffix == ".safetensors":  # an export holds one set of weights
            weights, kind = saved.state["net"], "exported weights"
        else:
            weights, kind = (saved.state["ema"], "EMA weights") if ema else (saved.state["net"], "raw weights")
    origin = f"{saved.origin}, {kind}"
    model = Model(weights, arch, process, origin, run_of(saved.path), saved.config, saved.script, step=saved.step)
    return replace(model, condition_shape=condition_shape, decoding=decoding)


def _with_tuples(settings: dict[str, Any]) -> dict[str, Any]:
    """An export's JSON has made lists of them."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}


def _from_original(contents: Any, path: Path, image_size: int | None) -> Model:
    with _importing(path):
        # Any size will do for finding out whether it is such a file at all.
        weights, arch, process = convert.from_original(contents, image_size or 64)
        if image_size is None:
            raise InputError("KimRass/DDPM's weights do not record their image size: give --image-size")
    return Model(weights, arch, process, f"{path.name}, imported (no EMA)")


def _download(name: str) -> Path:
    # A mistyped path must not be sent to the hub.
    first_folder = name.partition("/")[0]
    looks_local = os.path.exists(first_folder) or first_folder == "runs" or name.endswith((".pt", ".pth"))  # noqa: PTH110
    if looks_local or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise InputError(f"--checkpoint {name} does not exist")

    hub = require("huggingface_hub")
    try:
        for weights in DIFFUSERS_WEIGHTS:  # only the first kind that the model has
            folder = Path(hub.snapshot_download(name, allow_patterns=["*.json", f"*{weights}"]))
            if any(folder.rglob(weights)):
                break
    except Exception as error:  # the client's errors change with its HTTP library
        problem = f"--checkpoint {name} is not a path, and the hub did not give it"
        raise InputError(f"{problem}: {first_line(error)}") from None
    return folder


def _from_diffusers(folder: Path, name: str) -> Model:
    def locate(file: str, *subfolders: str) -> Path:
        for subfolder in (*subfolders, "."):  # old pipelines keep everything in one folder
            if (folder / subfolder / file).is_file():
                return folder / subfolder / file
        raise InputError(f"it holds neither checkpoints of a run nor the {file} of a diffusers pipeline")

    with _importing(name):
        if (folder / "vqvae").is_dir() or (folder / "vae").is_dir():
            raise InputError("it is a latent diffusion model")
        unet_file = locate("config.json", LABELLED_UNET, "unet")
        scheduler_file = locate("scheduler_config.json", "scheduler")
        classes_file = unet_file.with_name("classes.json")

        process = convert.from_diffusers_scheduler(json.loads(scheduler_file.read_bytes()))
        if not 1 < process.timesteps <= MAX_TIMESTEPS:
            raise InputError(f"num_train_timesteps must be between 2 and {MAX_TIMESTEPS}")
        classes = tuple(json.loads(classes_file.read_bytes())) if classes_file.is_file() else ()
        config = json.loads(unet_file.read_bytes())
        weights, arch = convert.from_diffusers(config, _read_tensors(unet_file.parent), classes)
    return Model(weights, arch, process, f"{name}, imported")


def _read_tensors(folder: Path) -> convert.Weights:
    path = next((folder / name for name in DIFFUSERS_WEIGHTS if (folder / name).is_file()), None)
    if path is None:
        raise InputError(f"{folder} has no {DIFFUSERS_WEIGHTS[0]}, nor its .bin or half-precision twin")
    if path.suffix == ".bin":
        return read_weights(path)
    try:
        return require("safetensors.torch").load_file(path)
    except require("safetensors").SafetensorError as error:
        raise InputError(f"{path.name} is damaged ({first_line(error)})") from None
