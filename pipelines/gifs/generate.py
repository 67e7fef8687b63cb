"""The `generate` command: cloud files to mesh files."""

from contextlib import suppress
from functools import partial
from itertools import filterfalse
from pathlib import Path

from common.errors import warn
from common.journal import journal
from common.outputs import claim
from common.world import World
from data.gifs.scans import Scan, list_clouds, read_scan, stem_of
from data.images import upright_size, write_image
from data.inputs import find_inputs, readable, unique_stems
from data.meshes import write_mesh
from models.gifs.topology import counts
from models.surface import Mesh
from pipelines.gifs.apply import Pipeline, chosen_shapes, each_shape
from pipelines.gifs.checkpoint import Parts, open_model
from pipelines.gifs.options import GenerateConfig
from pipelines.gifs.preview import draw_result

SIGNATURE = "made by train_gifs.py"  # in the first line of our meshes, so that they are never taken for scans
RELEASED_PREVIEW_SIZE = (3 * 384, 384)


def write_meshes(cfg: GenerateConfig, world: World, parts: Parts) -> None:
    """Turn point clouds into oriented meshes, each in its cloud's own frame and with a preview."""
    model = open_model(cfg, world, parts)
    pipeline = Pipeline(model, cfg, world)
    read = partial(read_scan, outliers=cfg.outliers, columns=cfg.columns)
    if cfg.clouds:
        files = find_inputs(
            cfg.clouds, lambda folder: list(filterfalse(is_our_mesh, list_clouds(folder))), "point clouds"
        )
        stem_of_file = dict(zip(files, unique_stems(stem_of(file) for file in files), strict=True))
        if len(files) > 1 or cfg.dry_run:
            checked = readable(files, lambda file: len(read(file).points), world, cfg.skip_unreadable)
            files = [file for file, _ in checked]
        stems = [stem_of_file[file] for file in files]
        inputs: list[Path | str] = [*files]
    else:
        shapes, data = chosen_shapes(cfg, model, world)
        stems = unique_stems(shape.stem for shape in shapes)
        inputs = [shape.source or shape.name for shape in shapes]

    output = cfg.output or (model.run_dir / "generated" if model.run_dir else Path("generated"))
    paths = [output / f"{stem}.{cfg.format}" for stem in stems]
    plan = {file: (source,) for path, source in zip(paths, inputs, strict=True) for file in (path, preview_of(path))}
    claim(plan, cfg, world, _is_from_release)
    world.print(f"{len(paths):,} clouds by {model.origin}, {world}: {output}")
    if cfg.dry_run:
        return

    def convert_cloud(index: int) -> None:
        if cfg.clouds:
            scan = read(files[index])
        else:
            shape = shapes[index]
            scan = Scan(shape.cloud(data.num_points), shape.frame())
        for remark in scan.remarks:
            warn(f"{files[index]}: {remark}")

        mesh = pipeline.mesh_in_unit_frame(scan)
        description = write_result(paths[index], scan, mesh)
        print(f"{paths[index]}: {description}", flush=True)
        if not len(mesh.triangles):
            warn(f"{paths[index]} is empty: the model found no surface. Is it trained, and on clouds like this one?")

    with journal(output, cfg, world, model.net.state_dict(), inputs) as once:
        each_shape(once(convert_cloud), len(paths), world)


def is_our_mesh(path: Path) -> bool:
    """Whether this command wrote the file."""
    with suppress(OSError), path.open("rb") as file:
        return SIGNATURE.encode() in file.read(200)
    return False


def preview_of(mesh: Path) -> Path:
    """Where a mesh's picture goes."""
    return mesh.with_name(f"{mesh.stem}_preview.png")


def _is_from_release(path: Path) -> bool:
    """The first release kept no records. Its meshes have a signature, and its previews lie beside them."""
    if path.suffix != ".png":
        return is_our_mesh(path)
    stem = path.name.removesuffix("_preview.png")
    has_mesh = any(is_our_mesh(path.with_name(f"{stem}.{suffix}")) for suffix in ("obj", "ply"))
    return has_mesh and upright_size(path) == RELEASED_PREVIEW_SIZE


def write_result(path: Path, scan: Scan, mesh: Mesh) -> str:
    """Write the mesh in the scan's own frame, and its preview. Returns a description of it."""
    description = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts(mesh).items())
    write_mesh(path, Mesh(scan.frame.to_file(mesh.vertices), mesh.triangles), note=f"{SIGNATURE}: {description}")
    write_image(preview_of(path), draw_result(scan.points, mesh))
    return description
