"""The `export` command: a folder for diffusers' `DDPMPipeline`, which is written without diffusers, or one file."""

from pathlib import Path

import torch

from common.checkpoint_file import SavedCheckpoint
from common.errors import InputError, require
from common.outputs import claim
from common.runtime.files import Opener, atomic_write, write_json
from common.world import World
from models.ddpm import convert
from models.ddpm.sampler import Sampler
from models.ddpm.unet import Architecture, UNet
from pipelines.ddpm.model import LABELLED_UNET, Model, Parts, open_model, source_of
from pipelines.ddpm.options import ExportConfig
from pipelines.options import named_file
from pipelines.weights_file import SUFFIX, write_weights_file

DIFFUSERS_VERSION = "0.35.0"  # whose layout we write
WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"


def write_export(cfg: ExportConfig, world: World, parts: Parts) -> None:
    """Export the model that the flags name."""
    only_file = named_file(cfg.output, [SUFFIX])
    if only_file or cfg.format == "safetensors":
        _export_one_file(only_file, cfg, world, parts)
    else:
        _export_for_diffusers(cfg, world, parts)


def _export_one_file(path: Path | None, cfg: ExportConfig, world: World, parts: Parts) -> None:
    """Unlike the other methods' `export`, it also takes an imported model, and any of a run's averages."""
    model, output = open_model(cfg, ".", parts, world)
    path = path or output / f"model{SUFFIX}"
    outputs = claim({path: (source_of(model, cfg),)}, cfg, world)
    world.print(f"{model.origin}: {path}")
    if world.is_main and not cfg.dry_run:
        config = dict(model.training)
        if config.get("data_dir"):  # the file keeps no paths, and a preset's own data must not pass for that data
            config["builtin_data"] = None
        saved = SavedCheckpoint(path, model.script, model.step, config, model.metadata, {"net": model.weights})
        write_weights_file(path, saved, parts.config, outputs.open)


def _export_for_diffusers(cfg: ExportConfig, world: World, parts: Parts) -> None:
    model, output = open_model(cfg, "diffusers", parts, world)
    if model.process is None or not model.is_plain_ddpm:
        raise InputError(
            "diffusers' DDPMPipeline draws pixels from a DDPM, with no condition: use --format safetensors"
        )
    network_class = type(model.network(torch.device("cpu")))
    if network_class is not UNet or parts.sampler is not Sampler:
        raise InputError(
            f"diffusers' DDPMPipeline runs our UNet with our Sampler, and this script has {network_class.__name__} with"
            f" {parts.sampler.__name__}. Share the script, and the checkpoint or its --format safetensors."
        )
    world.print(f"{model.origin}: {output}")
    if model.arch.classes:
        world.print("DDPMPipeline passes no labels, so unet/ is unconditional; unet_with_labels/ is the whole model.")
    plan = dict.fromkeys(_files(output, model), (source_of(model, cfg),))
    outputs = claim(plan, cfg, world)
    if world.is_main and not cfg.dry_run:
        write_pipeline(output, model, cfg.variance or model.process.variance, outputs.open)


def _files(folder: Path, model: Model) -> list[Path]:
    networks = ["unet", LABELLED_UNET] if model.arch.classes else ["unet"]
    names = [f"{network}/{name}" for network in networks for name in ("config.json", WEIGHTS_FILE)]
    names += ["model_index.json", "scheduler/scheduler_config.json", f"{LABELLED_UNET}/classes.json"]
    return [folder / name for name in names]


def write_pipeline(folder: Path, model: Model, variance: str, open_file: Opener = atomic_write) -> None:
    """Write the network, the scheduler and their index. `variance` is that of an ancestral step: small or large."""
    assert model.process is not None
    if not model.arch.classes and (folder / LABELLED_UNET).exists():  # it would be imported instead of this model
        raise InputError(f"{folder} holds the export of a model with labels: remove it, or choose another --output")

    _write_unet(folder / "unet", *convert.without_labels(model.weights, model.arch), open_file)
    if model.arch.classes:
        write_json(folder / LABELLED_UNET / "classes.json", model.arch.classes, open_file)
        _write_unet(folder / LABELLED_UNET, model.weights, model.arch, open_file)

    scheduler = convert.to_diffusers_scheduler(model.process, variance)
    scheduler["_diffusers_version"] = DIFFUSERS_VERSION
    write_json(folder / "scheduler" / "scheduler_config.json", scheduler, open_file)
    index = {
        "_class_name": "DDPMPipeline",
        "_diffusers_version": DIFFUSERS_VERSION,
        "unet": ["diffusers", "UNet2DModel"],
        "scheduler": ["diffusers", "DDPMScheduler"],
    }
    write_json(folder / "model_index.json", index, open_file)


def _write_unet(folder: Path, weights: convert.Weights, arch: Architecture, open_file: Opener) -> None:
    config, tensors = convert.to_diffusers(weights, arch)
    with open_file(folder / WEIGHTS_FILE) as file:
        file.write(require("safetensors.torch").save(tensors, metadata={"format": "pt"}))
    write_json(folder / "config.json", config | {"_diffusers_version": DIFFUSERS_VERSION}, open_file)
