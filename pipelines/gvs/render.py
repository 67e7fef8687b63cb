"""The `render` command: label maps, or photos with their depth, to the frames of a fly-through."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from common.errors import InputError, counted
from common.journal import journal
from common.outputs import claim
from common.runtime.files import digest_of
from common.world import World
from data.depth_maps import check_proportions, find_partners, kind_by_name
from data.gvs.any_maps import legend_named, read_any_map
from data.gvs.layouts import list_maps, own_photo
from data.gvs.poses import load_path
from data.images import list_images, open_rgb, upright_size
from data.inputs import find_inputs, readable, unique_stems
from pipelines.gvs.apply import Pipeline
from pipelines.gvs.frame_files import GLB, files_to_replace, names_to_write, write_cameras, write_frames, write_planes
from pipelines.gvs.model import Model, open_model
from pipelines.gvs.options import RenderConfig
from pipelines.gvs.photos import photo_camera, photo_scene, photo_size, read_depth
from pipelines.gvs.scenes import Scene, poses_for
from pipelines.loading import Parts
from pipelines.options import require_folder

DESCRIBED = 5  # inputs for which the command prints how it read them


class Job(NamedTuple):
    """How one kind of input is rendered."""

    files: list[Path]
    check: Callable[[Path], str]  # refuses a bad file, or says how it is read
    load: Callable[[Path], tuple[Scene, tuple[int, ...]]]  # a file's scene, and the size of its frames
    model: Model | None
    depends_on: Any  # besides the flags and the files


def write_views(cfg: RenderConfig, world: World, parts: Parts) -> None:
    """Fly through each input: photos, labels and disparity for each camera of a path, and a GIF."""
    require_folder(cfg.output)
    inputs = [cfg.data_dir] if cfg.data_dir and not cfg.maps else list(cfg.maps)
    usual_poses = load_path(cfg.path, cfg.amplitude, cfg.frames, cfg.columns)
    job = _photo_job(inputs, cfg) if cfg.depth else _map_job(inputs, cfg, world, parts)
    model = job.model

    stem_of = dict(zip(job.files, unique_stems(file.stem for file in job.files), strict=True))
    checked = readable(job.files, job.check, world, cfg.skip_unreadable)
    for file, description in checked[:DESCRIBED]:
        world.print(f"{file} is {description}")
    files = [file for file, _ in checked]
    if model and not cfg.photo:  # a photo needs only the map's depths, so the model's reach does not limit its path
        usual_poses = Pipeline(model, world).possible_poses(usual_poses)

    output = cfg.output or (model.run_dir / "rendered" if model and model.run_dir else Path("rendered"))
    names = names_to_write(len(usual_poses), model is None or model.paints or bool(cfg.photo), cfg.glb)
    claimed = world.map_items(lambda file: files_to_replace(output / stem_of[file], names, file), files)
    plan = {path: (file,) for file, paths in zip(files, claimed, strict=True) for path in paths}
    outputs = claim(plan, cfg, world, output)
    what = f"{counted(len(files), 'map' if model else 'photo')} in {counted(len(usual_poses), 'frame')}"
    world.print(f"{what} by {model.origin}, {world}: {output}" if model else f"{what}: {output}")
    if cfg.dry_run:
        return

    weights = {"weights": model.origin if model else None, "weights_digest": digest_of(model.path) if model else None}

    def render_file(index: int) -> None:
        folder = output / stem_of[files[index]]
        scene, size = job.load(files[index])
        poses = usual_poses if scene.classes else poses_for(scene, cfg.path, cfg)  # a named path is fitted to a photo
        outputs.discard(claimed[index])
        write_frames(folder, scene, poses, size, outputs)
        write_cameras(folder / "cameras.json", scene, poses, size, weights, outputs)
        if cfg.glb:
            write_planes(folder / GLB, scene, outputs)

    with journal(output, cfg, world, files, usual_poses, job.depends_on) as once:
        world.map_items(once(render_file), range(len(files)), "maps" if model else "photos")


def _photo_job(inputs: list[Path], cfg: RenderConfig) -> Job:
    assert cfg.depth is not None
    if cfg.checkpoint:
        raise InputError("--depth moves a photo with no model, so it takes no --checkpoint")
    files = find_inputs(inputs, list_images, "photos")
    depth_of = dict(zip(files, find_partners(cfg.depth, files), strict=True))

    def check(file: Path) -> str:
        open_rgb(file, least_side=1)
        inverse_depth = read_depth(depth_of[file], upright_size(file), cfg)
        kind = cfg.depth_kind or kind_by_name(depth_of[file]) or "depth"
        nearest = 1 / max(float(inverse_depth.max()), 1e-9)
        middle = 1 / max(float(inverse_depth.median()), 1e-9)
        return (
            f"moved by the {kind} in {depth_of[file]}: {nearest:.3g} m at the nearest, and half within {middle:.3g} m"
        )

    def load(file: Path) -> tuple[Scene, tuple[int, ...]]:
        picture = open_rgb(file)
        inverse_depth = read_depth(depth_of[file], picture.size, cfg)
        scene = photo_scene(picture, inverse_depth, photo_camera(picture.size, cfg), cfg.baseline, cfg.size)
        return scene, photo_size(picture, cfg.size)

    return Job(files, check, load, None, list(depth_of.values()))


def _map_job(inputs: list[Path], cfg: RenderConfig, world: World, parts: Parts) -> Job:
    files = find_inputs(inputs, list_maps, "label maps")
    photo_of = dict(zip(files, find_partners(cfg.photo, files, "--photo"), strict=True)) if cfg.photo else {}
    model = open_model(cfg, world, parts)
    pipeline = Pipeline(model, world)
    if cfg.glb and not (model.paints or cfg.photo):
        raise InputError(f"--glb needs a model that paints, and {model.origin} has only had stage 1")
    if cfg.photo:
        pipeline.require_depths()
    legend = legend_named(cfg.classes, model.classes, cfg.train_ids)

    def style_in(path: Path) -> Tensor:
        return pipeline.style_of(open_rgb(path, least_side=2 * max(model.net.arch.size)))

    styles = [style_in(path) for path in cfg.style] + [pipeline.random_style(seed) for seed in cfg.style_seed]

    def style_for(file: Path) -> Tensor:
        if styles:
            return styles[0].lerp(styles[-1], cfg.blend)
        photo = own_photo(file)
        if photo:
            return style_in(photo)
        return pipeline.random_style(cfg.seed) if cfg.seed else model.net.daylight_style()

    def check(file: Path) -> str:
        read = read_any_map(file, model.classes, legend)
        photo = photo_of.get(file) or (None if styles else own_photo(file))
        if photo:
            open_rgb(photo, least_side=1)
        if cfg.photo:
            check_proportions(read.labels.shape[::-1], upright_size(photo_of[file]), file)
        return str(read)

    def load(file: Path) -> tuple[Scene, tuple[int, ...]]:
        read = read_any_map(file, model.classes, legend)
        camera = pipeline.camera_for(read.labels.shape, cfg.fov or read.legend.fov)
        if cfg.photo:
            picture = open_rgb(photo_of[file])
            return pipeline.photo_scene(read.labels, picture, camera, cfg.size), photo_size(picture, cfg.size)
        size = cfg.size or read.labels.shape
        return pipeline.scene(read.labels, style_for(file), camera, size), size

    photos = [photo_of.get(file) or own_photo(file) for file in files]
    return Job(files, check, load, model, (model.net.state_dict(), photos, repr(legend)))
