"""What train_gifs.py needs round its loop: its labelled shapes and first weights, and the meshes of a validation.

`cfg` is the script's `Config` throughout.
"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from common.checkpoint_file import run_checkpoints
from common.world import World
from data.gifs.batches import TrainingData, load_training_data
from data.gifs.dataset import describe
from data.gifs.shapes import Shape
from data.images import write_image
from data.images.grids import grid
from models.gifs.encoders import ARCHITECTURES, Architecture, encoder_of
from models.gifs.extraction import Extraction
from models.gifs.network import PairNet
from models.gifs.scores import score_mesh
from pipelines.gifs.apply import mesh_of
from pipelines.gifs.model import load_model, model_metadata, original_checkpoints
from pipelines.gifs.preview import draw_cloud, draw_mesh
from pipelines.loading import Config, Parts, starting_point


@dataclass(frozen=True)
class Setup:
    """What a run starts from."""

    data: TrainingData  # `train` and `val` are its samples
    net: PairNet  # on this rank's device
    metadata: dict[str, Any]  # for `Run`
    best_by: str | None  # the logged score that chooses best.pt


def set_up(cfg: Config, world: World, parts: Parts) -> tuple[Config, Setup]:
    """Build the network, new or from --checkpoint, and label what is missing. The config comes back with no blanks."""
    flags: Any = cfg
    net: Any
    if flags.checkpoint or original_checkpoints(cfg.run_dir):  # the authors' code may have trained in this folder
        pretrained = load_model(starting_point(cfg, flags.checkpoint or cfg.run_dir), parts=parts, data=flags)
        net = pretrained.net.train().requires_grad_()
        if not run_checkpoints(cfg.run_dir):
            world.print(f"starting from {pretrained.origin}")
    else:
        net = parts.build_network(architecture(flags), cfg)

    # What was really used goes into config.yaml, and a resume is checked against it.
    flags = replace(flags, **_flags_of(net.arch))

    # Preparing the data can take hours, so a batch that does not suit the ranks is refused first.
    flags.resolved(1, world.size)  # 1 stands in for the number of shapes, which is not known yet

    cubes = None if flags.encoder == "grid" else flags.cubes
    data = load_training_data(flags, cubes, world, cfg.dry_run, scans=flags.encoder == "scan")
    cfg = flags.resolved(len(data.train.shapes), world.size)
    world.print(f"{describe(data.splits)}\nencoder: {flags.encoder}")

    metadata = {"checksum": data.checksum} | model_metadata(net.arch)
    best_by = "val_loss" if data.val.shapes else None
    return cfg, Setup(data, net.to(world.device), metadata, best_by)


def architecture(cfg: Any) -> Architecture:
    """The sizes that the flags ask for."""
    sizes = {name: getattr(cfg, name) for name in ("widths", "hidden") if getattr(cfg, name)}
    if cfg.encoder == "grid":
        sizes |= {"input_res": cfg.input_res, "heads": cfg.heads, "voxels": cfg.voxels, "box": (cfg.bb_min, cfg.bb_max)}
    return ARCHITECTURES[cfg.encoder](**sizes)


def _flags_of(arch: Architecture) -> dict[str, Any]:
    settings = asdict(arch)
    if "box" in settings:
        settings["bb_min"], settings["bb_max"] = settings.pop("box")
    return {"encoder": encoder_of(arch), **settings}


def mesh_preview(net: PairNet, data: TrainingData, cfg: Any, path: Path, world: World) -> dict[str, float]:
    """Mesh the first held-out shapes, and draw them at `path`. Returns their score, for the log."""
    shapes = (data.val.shapes or data.train.shapes)[: max(cfg.val_meshes, 1)]
    size = min(2 * cfg.val_resolution, 256)

    def mesh_shape(shape: Shape) -> tuple[Tensor, float | None]:
        cloud = shape.cloud(cfg.num_points)
        mesh = mesh_of(net, cloud, Extraction(cfg.val_resolution, net.reach), world)
        pictures = torch.stack([draw_cloud(cloud, size=size), draw_mesh(mesh, size=size)])
        if not (cfg.val_meshes and data.val.shapes and shape.has_mesh()):
            return pictures, None
        truth, _ = shape.mesh()
        return pictures, score_mesh(mesh, truth)["chamfer"]

    pictures, chamfers = zip(*world.map_items(mesh_shape, shapes), strict=True)
    if world.is_main:
        write_image(path, grid(torch.cat(pictures), columns=2))
    return {} if None in chamfers else {"val_chamfer": mean(chamfers)}
