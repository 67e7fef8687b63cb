"""Clouds to meshes. Previews, `generate`, `evaluate` and the Python API all come through here."""

from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from common.errors import InputError, warn
from common.world import World
from data.gifs.dataset import SPLITS, DataSpec, split_shapes
from data.gifs.scans import LEAST_POINTS, Scan, read_scan, scan_of
from data.gifs.shapes import Shape
from data.meshes.clouds import cloud_of
from models.gifs.clouds import merged, spacing, suited_cell, suited_cube, thinned
from models.gifs.decimation import decimated
from models.gifs.encoders import encoder_of
from models.gifs.evidence import facing_like, seen_through
from models.gifs.extraction import Extraction, extract
from models.gifs.lattice import MOST_RESOLUTION, SIDE, Lattice
from models.gifs.network import CloudReader, PairNet
from models.gifs.solid import MOST_CUBES, WALL, Grid, closed_if_whole, solid_of, volume
from models.gifs.tiles import MapTiles, extract_near, one_by_one
from models.gifs.topology import counts, facing, is_closed, without_specks
from models.surface import Mesh
from pipelines.gifs.options import Data, GenerateConfig, ModelOptions, is_local
from pipelines.isolation import isolated
from pipelines.loading import Model, is_training_data

MOST_UNSEEN = 0.01  # of a solid's area, without a word
LEAST_RESOLUTION = 12
MOST_GRID_RESOLUTION = 1024


class Pipeline:
    """A trained network on a device. `pipelines.gifs.load` makes one."""

    def __init__(self, model: Model, cfg: ModelOptions, world: World) -> None:
        self.model = model
        self.cfg = cfg
        self.world = world

    @isolated
    def reconstruct(
        self,
        points: np.ndarray | Tensor | str | Path,
        *,
        resolution: int | None = None,
        cube_size: float | None = None,
        max_gap: float | None = None,
        outliers: float | None = None,
        keep_strays: bool = False,
        agreement: bool = True,
        clean: bool = True,
        refine: int = 0,
        watertight: bool = False,
        triangles: int | None = None,
        classes: str | None = None,
    ) -> Mesh:
        """(vertices, triangles) in the frame of the `points`, (N, 3) or a file: what `generate` makes of them."""
        cfg = replace(self.cfg, resolution=resolution, agreement=agreement, clean=clean, refine=refine)
        GenerateConfig(
            cube_size=cube_size, max_gap=max_gap, outliers=outliers, watertight=watertight, triangles=triangles
        )  # refuses
        if isinstance(points, Tensor):
            points = points.detach().cpu().double().numpy()
        if isinstance(points, str | Path):
            scan = read_scan(Path(points).expanduser(), outliers, keep_strays=keep_strays, classes=classes)
        elif classes:
            raise InputError("classes= is for the path of a LAS or LAZ file")
        else:
            scan = scan_of(cloud_of(np.asarray(points)), outliers, "the cloud", keep_strays)
        for remark in scan.remarks:
            warn(remark)
        pipeline = Pipeline(self.model, cfg, self.world)
        how = pipeline.extraction(scan, cube_size, max_gap)
        mesh = pipeline.mesh_in_unit_frame(scan, how)
        if watertight:
            mesh = made_solid(mesh, scan, how, "the cloud")
        if triangles:
            mesh = decimated(mesh, triangles)
        return Mesh(scan.frame.to_file(mesh.vertices), mesh.triangles)

    def extraction(self, scan: Scan, cube_size: float | None = None, max_gap: float | None = None) -> Extraction:
        """The extractor's settings for this scan. The two lengths are in the scan's own units."""
        how = self.cfg.extraction(self.model.net, scan.points)
        if max_gap is not None:
            how = replace(how, max_gap=max_gap / scan.frame.scale)
        if cube_size is not None:
            how = replace(how, resolution=SIDE * scan.frame.scale / cube_size)
        elif self.cfg.resolution is None:
            return how

        # Far smaller cubes than the network knows find no surface, after a long search.
        finest = float(MOST_GRID_RESOLUTION)
        if is_local(self.model.net):
            finest = min(max(finest, 8 * SIDE / suited_cube(scan.points)), MOST_RESOLUTION)
        if not LEAST_RESOLUTION <= how.resolution <= finest:
            least, most = (SIDE * scan.frame.scale / resolution for resolution in (finest, LEAST_RESOLUTION))
            raise InputError(f"this cloud takes a --cube-size from {least:.3g} to {most:.3g}, in its own units")
        return how

    def mesh_in_unit_frame(self, scan: Scan, how: Extraction | None = None, map_tiles: MapTiles = one_by_one) -> Mesh:
        """The mesh of a scan of any density. It faces as its normals do, or the scanner, or upwards or outwards."""
        net = self.model.net
        cloud = scan.points
        if encoder_of(net.arch) == "grid":  # it knows only the density that it was trained on
            count = self.model.training.get("num_points", self.cfg.num_points)
            cloud = np.random.default_rng(self.cfg.seed).permutation(cloud)[:count]
        how = how or self.extraction(scan)
        mesh = mesh_of(net, cloud, how, self.world, map_tiles)
        cube = Lattice(how.resolution).step
        if how.clean and len(mesh.triangles) and scan.sensors is not None:
            seen_from = np.zeros(len(scan.points), int) if scan.seen_from is None else scan.seen_from
            mesh = without_specks(mesh.keeping(~seen_through(mesh, scan.points, scan.sensors, seen_from, cube)))
        if how.clean and how.max_gap is None and is_local(net) and (scan.sensors is None or len(scan.sensors) > 1):
            mesh = closed_if_whole(mesh, scan.points, cube, scan.normals)

        if scan.normals is not None:
            return facing_like(mesh, scan.normals)
        if scan.sensors is not None:
            return facing(mesh, scan.sensors)
        return facing(mesh, np.array([[0, 0, 1000.0]])) if scan.up[2] else mesh


def made_solid(mesh: Mesh, scan: Scan, how: Extraction, name: object) -> Mesh:
    """The closed solid of a scan's mesh, in the unit frame. It says how much of that nothing measured."""
    if not len(mesh.triangles):
        return mesh
    tally = counts(mesh)
    if tally["pieces"] == 1 and is_closed(tally):
        return mesh if volume(mesh) > 0 else Mesh(mesh.vertices, mesh.triangles[:, ::-1])

    cube = Lattice(how.resolution).step
    solid = solid_of(mesh, cube, scan.normals)
    areas = solid.mesh.areas()
    invented, thickened = (areas[kind].sum() / (areas.sum() or 1) for kind in (solid.is_invented, solid.is_thickened))
    step = Grid.round(mesh, cube).step
    if invented > MOST_UNSEEN:
        warn(f"{name}: {invented:.0%} of the solid's surface is invented, as the scan does not show it")
    if thickened > MOST_UNSEEN:
        thickness = 2 * WALL * step * scan.frame.scale
        warn(f"{name}: {thickened:.0%} of the solid's surface is on sheets, which were made {thickness:.2g} thick")
    if step > 1.1 * cube:
        warn(f"{name}: a solid has at most {MOST_CUBES} cubes along a side, so it is coarser than the open mesh")
    return solid.mesh


def mesh_of(net: PairNet, cloud: np.ndarray, how: Extraction, world: World, map_tiles: MapTiles = one_by_one) -> Mesh:
    """A cloud to a mesh, both in the unit frame."""
    step = Lattice(how.resolution).step
    if encoder_of(net.arch) == "scan":
        cloud = merged(cloud, suited_cell(cloud, step))
        how = replace(how, adaptive=True, polish=True)
    elif encoder_of(net.arch) == "nearest" and spacing(cloud) < 0.55 * step:
        coarse = thinned(cloud, step)  # it has not seen cubes that span many points
        cloud = coarse if len(coarse) >= LEAST_POINTS else cloud

    if not is_local(net):
        return extract(net.field(cloud, world.autocast), how, cloud[:, :3])
    return extract_near(CloudReader(net, cloud, world.autocast), cloud[:, :3], how, map_tiles)


def chosen_shapes(cfg: ModelOptions, model: Model, world: World) -> tuple[list[Shape], Data]:
    """The shapes that a command is to work on: of the model's training data, unless --data-dir is other data."""
    names = [spec.name for spec in fields(DataSpec)]
    is_new = cfg.data_dir is not None and not is_training_data(cfg.data_dir, model.training)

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
