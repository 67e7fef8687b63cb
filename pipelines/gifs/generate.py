"""The `generate` command: cloud files to mesh files."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import filterfalse
from pathlib import Path
from typing import Any

from common.errors import InputError, counted, warn
from common.journal import Once, every_time, journal
from common.outputs import Outputs, claim
from common.world import World
from data.gifs.scans import Scan, list_clouds, read_scan, stem_of
from data.images import write_image
from data.inputs import find_inputs, readable, unique_stems
from data.meshes import stl_origin, write_mesh
from models.gifs.clouds import colours_at
from models.gifs.decimation import decimated
from models.gifs.lattice import Lattice
from models.gifs.solid import volume
from models.gifs.tiles import JOINING, MapTiles
from models.gifs.topology import counts, is_closed
from models.surface import Mesh
from pipelines.gifs.apply import Pipeline, chosen_shapes, each_shape, made_solid
from pipelines.gifs.model import open_model
from pipelines.gifs.options import GenerateConfig, is_local
from pipelines.gifs.scan_preview import draw_scan
from pipelines.loading import Parts
from pipelines.options import named_file

SIGNATURE = "made by train_gifs.py"  # in the first line of our meshes, so that they are never taken for scans


def write_meshes(cfg: GenerateConfig, world: World, parts: Parts) -> None:
    """Turn point clouds into oriented meshes, each in its cloud's own frame and with a preview."""
    model = open_model(cfg, world, parts)
    pipeline = Pipeline(model, cfg, world)
    # Each file is read to check it, and again for the work. A lone one, which may be huge, is read only once.
    read = lru_cache(1)(lambda file: read_scan(file, cfg.outliers, cfg.columns, cfg.keep_strays, cfg.classes))

    def check(scan: Scan) -> bool:
        """Returns whether it has a coordinate system."""
        if cfg.cube_size or cfg.resolution:
            pipeline.extraction(scan, cfg.cube_size)
        return bool(scan.coordinate_system)

    if cfg.clouds:
        files = find_inputs(
            cfg.clouds, lambda folder: list(filterfalse(is_our_mesh, list_clouds(folder))), "point clouds"
        )
        stem_of_file = dict(zip(files, unique_stems(stem_of(file) for file in files), strict=True))
        checked = readable(files, lambda file: check(read(file)), world, cfg.skip_unreadable)
        files = [file for file, _ in checked]
        stems = [stem_of_file[file] for file in files]
        inputs: list[Path | str] = [*files]
        located = {file for file, has_system in checked if has_system}
    else:
        shapes, data = chosen_shapes(cfg, model, world)
        stems = unique_stems(shape.stem for shape in shapes)
        inputs = [shape.source or shape.name for shape in shapes]
        located = set()

    output = cfg.output or (model.run_dir / "generated" if model.run_dir else Path("generated"))
    paths = [output / f"{stem}.{cfg.format}" for stem in stems]
    only_file = named_file(cfg.output, (".obj", ".ply", ".glb", ".stl"), len(paths))
    if only_file:
        if cfg.format != GenerateConfig.format and only_file.suffix != f".{cfg.format}":
            raise InputError(f"--format {cfg.format} does not fit --output {only_file}")
        output = only_file.parent
        paths = [only_file]
    plan = {file: (source,) for path, source in zip(paths, inputs, strict=True) for file in (path, preview_of(path))}
    plan |= {
        path.with_suffix(".prj"): (source,) for path, source in zip(paths, inputs, strict=True) if source in located
    }
    outputs = claim(plan, cfg, world)
    world.print(f"{counted(len(paths), 'cloud')} by {model.origin}, {world}: {only_file or output}")
    if cfg.dry_run:
        return

    weights = model.net.state_dict()

    def convert_cloud(index: int, team: World, map_tiles: MapTiles) -> None:
        """`team` is the ranks that work on it."""
        if cfg.clouds:
            scan = read(files[index])
        else:
            shape = shapes[index]
            scan = Scan(shape.cloud(data.num_points), shape.frame())
        if cfg.up:
            scan = replace(scan, up=(0, 1, 0) if cfg.up == "y" else (0, 0, 1))
        for remark in scan.remarks if team.is_main else ():
            warn(f"{files[index]}: {remark}")

        how = pipeline.extraction(scan, cfg.cube_size, cfg.max_gap)
        cube_size = Lattice(how.resolution).step * scan.frame.scale
        team.print(f"{inputs[index]}: {len(scan.points):,} points, --cube-size {cube_size:.3g}")
        mesh = pipeline.mesh_in_unit_frame(scan, how, map_tiles)
        if team.is_main:
            if cfg.watertight:
                mesh = made_solid(mesh, scan, how, paths[index])
            if cfg.triangles:
                mesh = decimated(mesh, cfg.triangles)
            print(f"{paths[index]}: {write_result(paths[index], scan, mesh, outputs)}", flush=True)
            if not len(mesh.triangles):
                warn(f"{paths[index]} is empty: the model found no surface. Is it trained, and on clouds like this?")

    if len(paths) > world.size or not is_local(model.net):
        # Each rank takes whole clouds, and a stopped command goes on with the next cloud.
        alone = partial(convert_cloud, team=World(), map_tiles=partial(_map_tiles, world=World(), once=every_time))
        with journal(output, cfg, world, weights, inputs) as once:
            each_shape(once(alone), len(paths), world)
        return

    # The ranks share each cloud's tiles, and a stopped command goes on with the next tile.
    with ExitStack() as journals:

        def shared_tiles(work: Callable[[int], Any], count: int, label: str, source: Path | str) -> list[Any]:
            once = journals.enter_context(journal(output, cfg, world, weights, source, label))
            results = _map_tiles(work, count, label, world, once if count > 1 else every_time)
            return results if world.is_main or label != JOINING else []

        for index, source in enumerate(inputs):
            convert_cloud(index, world, partial(shared_tiles, source=source))
            world.from_main(lambda: None)  # the others wait here, with no time limit, while rank 0 writes


def _map_tiles(work: Callable[[int], Any], count: int, label: str, world: World, once: Once) -> list[Any]:
    """Neighbouring tiles are about as much work as each other, so the ranks take them in turn."""
    order = [index for rank in range(world.size) for index in range(rank, count, world.size)]
    results = dict(zip(order, world.map_items(once(work), order, label if count > 1 else None), strict=True))
    return [results[index] for index in range(count)]


def is_our_mesh(path: Path) -> bool:
    """Whether this command wrote the file."""
    with suppress(OSError), path.open("rb") as file:
        return SIGNATURE.encode() in file.read(200)
    return False


def preview_of(mesh: Path) -> Path:
    """Where a mesh's picture goes."""
    return mesh.with_name(f"{mesh.stem}_preview.png")


def write_result(path: Path, scan: Scan, mesh: Mesh, outputs: Outputs) -> str:
    """Write the mesh in the scan's own frame, and its preview. Returns a description of it."""
    tally = counts(mesh)
    description = ", ".join(counted(count, name.replace("_", " ").removesuffix("s")) for name, count in tally.items())
    in_own_frame = Mesh(scan.frame.to_file(mesh.vertices), mesh.triangles)
    if is_closed(tally):
        description += f"; volume {abs(volume(in_own_frame)):.5g}, area {in_own_frame.areas().sum():.5g}"

    colours = None if scan.colours is None else colours_at(mesh.vertices, scan.points, scan.colours)
    write_mesh(path, in_own_frame, f"{SIGNATURE}: {description}", mesh.vertex_normals(), colours, scan.up, outputs.open)
    if path.suffix == ".stl" and stl_origin(in_own_frame.vertices).any():
        origin = ", ".join(f"{value:.12g}" for value in stl_origin(in_own_frame.vertices))
        warn(f"{path}: an STL has too few digits for these coordinates, so ({origin}) was taken off them")
    if scan.coordinate_system:
        with outputs.open(path.with_suffix(".prj")) as file:
            file.write(scan.coordinate_system.encode())
    write_image(preview_of(path), draw_scan(scan, mesh, colours), outputs.open)
    return description
