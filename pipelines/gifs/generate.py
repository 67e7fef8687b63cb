"""The `generate` command: cloud files to mesh files."""

from pathlib import Path

from common.errors import InputError, warn
from common.journal import journal
from common.world import World
from data.gifs.scans import Scan, list_clouds, read_scan, stem_of
from data.images import write_image
from data.inputs import find_inputs, unique_stems
from data.meshes import write_mesh
from models.gifs.topology import counts
from models.surface import Mesh
from pipelines.gifs.apply import Pipeline, chosen_shapes, each_shape
from pipelines.gifs.checkpoint import Parts, open_model
from pipelines.gifs.options import GenerateConfig
from pipelines.gifs.preview import draw_result

SIGNATURE = "made by train_gifs.py"  # in the first line of our meshes, so that we know which we may replace


def write_meshes(cfg: GenerateConfig, world: World, parts: Parts) -> None:
    """Turn point clouds into oriented meshes, each in its cloud's own frame and with a preview."""
    model = open_model(cfg, world, parts)
    pipeline = Pipeline(model, cfg, world)
    if cfg.clouds:
        files = find_inputs(cfg.clouds, list_clouds, "point clouds")
        if len(files) > 1 or cfg.dry_run:  # a bad file is refused before the work
            world.map_items(lambda file: len(read_scan(file, cfg.outliers).points), files)
        stems = unique_stems(stem_of(file) for file in files)
    else:
        shapes, data = chosen_shapes(cfg, model, world)
        stems = unique_stems(shape.stem for shape in shapes)

    output = cfg.output or (model.run_dir / "generated" if model.run_dir else Path("generated"))
    paths = [output / f"{stem}.{cfg.format}" for stem in stems]
    check_outputs(paths)
    world.print(f"{len(paths):,} clouds by {model.origin}, {world}: {output}")
    if cfg.dry_run:
        return

    def convert_cloud(index: int) -> None:
        if cfg.clouds:
            scan = read_scan(files[index], cfg.outliers)
        else:
            scan = Scan(shapes[index].cloud(data.num_points), shapes[index].frame())
        for remark in scan.remarks:
            warn(f"{files[index]}: {remark}")

        mesh = pipeline.mesh_in_unit_frame(scan)
        description = write_result(paths[index], scan, mesh)
        print(f"{paths[index]}: {description}", flush=True)
        if not len(mesh.triangles):
            warn(f"{paths[index]} is empty: the model found no surface. Is it trained, and on clouds like this one?")

    inputs = files if cfg.clouds else [(shape, shape.source) for shape in shapes]
    with journal(output, cfg, world, model.net.state_dict(), inputs) as once:
        each_shape(once(convert_cloud), len(paths), world)


def check_outputs(paths: list[Path]) -> None:
    """A mesh may replace only one of ours: a scan or a model with the same name is not to be lost."""
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            if SIGNATURE.encode() not in file.read(200):
                raise InputError(f"{path} is there, and train_gifs.py did not write it: choose another --output")


def write_result(path: Path, scan: Scan, mesh: Mesh) -> str:
    """Write the mesh in the scan's own frame, and its preview. Returns a description of it."""
    description = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts(mesh).items())
    write_mesh(path, Mesh(scan.frame.to_file(mesh.vertices), mesh.triangles), note=f"{SIGNATURE}: {description}")
    write_image(path.with_name(f"{path.stem}_preview.png"), draw_result(scan.points, mesh))
    return description
