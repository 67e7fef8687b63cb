"""Clouds to meshes. Previews, `generate`, `evaluate` and the Python API all come through here."""

from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.errors import InputError, warn
from common.world import World
from data.clouds import cloud_of
from data.gifs.batches import TrainingData
from data.gifs.dataset import SPLITS, DataSpec, split_shapes
from data.gifs.scans import Scan, scan_of
from data.gifs.shapes import Shape
from data.images import write_image
from data.pictures import grid
from models.gifs.clouds import spacing, thinned
from models.gifs.extraction import Extraction, extract
from models.gifs.lattice import Lattice
from models.gifs.scores import score_mesh
from models.surface import Mesh
from pipelines.gifs.checkpoint import Model, Net, encoder_of
from pipelines.gifs.options import Data, ModelOptions
from pipelines.gifs.preview import draw_cloud, draw_mesh


class Pipeline:
    """A trained network on a device. `pipelines.gifs.load` makes one."""

    def __init__(self, model: Model, cfg: ModelOptions, world: World) -> None:
        self.model = model
        self.cfg = cfg
        self.world = world

    def reconstruct(
        self,
        points: np.ndarray | Tensor,
        *,
        resolution: int | None = None,
        outliers: float | None = None,
        agreement: bool = True,
        clean: bool = True,
        refine: int = 0,
    ) -> Mesh:
        """(vertices, triangles) in the frame of the `points` (N, 3): what `generate` makes with these flags."""
        if isinstance(points, Tensor):
            points = points.detach().cpu().double().numpy()
        scan = scan_of(cloud_of(np.asarray(points)), outliers, "the cloud")
        for remark in scan.remarks:
            warn(remark)
        cfg = replace(self.cfg, resolution=resolution, agreement=agreement, clean=clean, refine=refine)
        mesh = Pipeline(self.model, cfg, self.world).mesh_in_unit_frame(scan)
        return Mesh(scan.frame.to_file(mesh.vertices), mesh.triangles)

    def mesh_in_unit_frame(self, scan: Scan) -> Mesh:
        """The mesh of a scan of any density."""
        net = self.model.net
        cloud = scan.points
        if encoder_of(net) == "grid":  # it knows only the density that it was trained on
            count = self.model.training.get("num_points", self.cfg.num_points)
            cloud = np.random.default_rng(self.cfg.seed).permutation(cloud)[:count]
        return mesh_of(net, cloud, self.cfg.extraction(net, cloud), self.world)


def mesh_of(net: Net, cloud: np.ndarray, how: Extraction, world: World) -> Mesh:
    """A cloud to a mesh, both in the unit frame."""
    step = Lattice(how.resolution).step
    if encoder_of(net) == "nearest" and spacing(cloud) < 0.55 * step:  # it has not seen cubes that span many points
        cloud = thinned(cloud, step)
    return extract(net.field(cloud, world.autocast), how, cloud)


def mesh_preview(net: Net, data: TrainingData, cfg: Any, path: Path, world: World) -> dict[str, float]:
    """For training, whose config `cfg` is: mesh the first held-out shapes, score them and draw them at `path`."""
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


def chosen_shapes(cfg: ModelOptions, model: Model, world: World) -> tuple[list[Shape], Data]:
    """The shapes that a command is to work on: of the model's training data, unless --data-dir is other data."""
    names = [spec.name for spec in fields(DataSpec)]
    trained_on = Path(model.training.get("data_dir") or "/")
    is_new = cfg.data_dir is not None and cfg.data_dir.resolve() != trained_on.resolve()

    # Of new data the model knows only the size of a cloud. Flags that were given overrule what it knows.
    known = ["num_points"] if is_new else names
    settings = {name: model.training[name] for name in known if name in model.training}
    settings |= {name: getattr(cfg, name) for name in names if getattr(cfg, name) != getattr(Data, name)}
    data = Data(**settings)

    splits = split_shapes(data, world.is_main)
    split = cfg.split or ("all" if is_new and not cfg.split_file else "test")
    shapes = [shape for name in SPLITS if split in (name, "all") for shape in splits[name]]
    if not shapes:
        raise InputError(f"no shape of {data.data_dir or 'the data'} is in {split}: see --split and --data-dir")
    return shapes[: cfg.count], data


def each_shape(work: Callable[[int], Any], count: int, world: World) -> list[Any]:
    """`world.map_items` over range(count), but a shape that cannot be read is listed and stops no other."""

    def attempt(index: int) -> Any:
        try:
            return work(index)
        except InputError as error:
            return error

    results = world.map_items(attempt, range(count), "meshes")
    errors = [result for result in results if isinstance(result, InputError)]
    if len(errors) == count:
        raise errors[0]
    if world.is_main:
        for error in errors:
            warn(f"left out: {error}")
    return [result for result in results if not isinstance(result, InputError)]
