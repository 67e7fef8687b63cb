"""The `render` command: label files to the frames of a fly-through."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import InputError, counted, warn
from common.journal import journal
from common.outputs import Outputs, claim, leftovers, written_from
from common.runtime.files import Opener, atomic_write, digest_of, write_json
from common.world import World
from data.gvs.classes import read_classes
from data.gvs.layouts import list_maps, own_photo
from data.gvs.maps import read_labels, refuse_train_ids, write_map
from data.gvs.plane_files import planes_glb
from data.gvs.poses import load_path
from data.gvs.scenes import Reader
from data.images import open_rgb, write_image
from data.images.grids import can_write_mp4, write_gif, write_mp4
from data.inputs import find_inputs, readable, unique_stems
from models.gvs.model import Frame
from pipelines.gvs.apply import Pipeline
from pipelines.gvs.model import Model, open_model
from pipelines.gvs.options import RenderConfig
from pipelines.gvs.scoring import coloured, shaded
from pipelines.loading import Parts
from pipelines.options import require_folder

GIF_HEIGHT = 256
FRAME_RATE = 12
KINDS = ("color", "labels", "disparity", "valid")  # the files of a frame
MP4 = "animation.mp4"
GLB = "scene.glb"


def write_views(cfg: RenderConfig, world: World, parts: Parts) -> None:
    """Fly through label maps: photos, labels and disparity for each camera of a path, and a GIF."""
    require_folder(cfg.output)
    inputs = [cfg.data_dir] if cfg.data_dir and not cfg.maps else list(cfg.maps)
    files = find_inputs(inputs, list_maps, "label maps")
    poses = load_path(cfg.path, cfg.amplitude, cfg.frames, cfg.columns)

    model = open_model(cfg, world, parts)
    pipeline = Pipeline(model, world)
    if cfg.glb and not model.paints:
        raise InputError(f"--glb needs a model that paints, and {model.origin} has only had stage 1")
    classes = read_classes(cfg.classes) if cfg.classes else model.classes
    model.check_classes(classes)
    if cfg.train_ids:
        classes = classes.with_train_ids()
    stem_of = dict(zip(files, unique_stems(file.stem for file in files), strict=True))

    def check(file: Path) -> None:
        read_labels(file, classes)
        refuse_train_ids([file], classes)
        photo = own_photo(file)
        if photo and not (cfg.style or cfg.style_seed):
            open_rgb(photo, least_side=1)

    files = [file for file, _ in readable(files, check, world, cfg.skip_unreadable)]
    poses = pipeline.possible_poses(poses)

    def style_of_file(path: Path) -> Tensor:
        return pipeline.style_of(open_rgb(path, least_side=2 * max(model.net.arch.size)))

    styles = [style_of_file(path) for path in cfg.style] + [pipeline.random_style(seed) for seed in cfg.style_seed]
    output = cfg.output or (model.run_dir / "rendered" if model.run_dir else Path("rendered"))
    stems = [stem_of[file] for file in files]
    names = _names_to_write(cfg, model, len(poses))
    claimed = world.map_items(lambda file: _files_to_replace(output / stem_of[file], names, file), files)
    plan = {path: (file,) for file, paths in zip(files, claimed, strict=True) for path in paths}
    outputs = claim(plan, cfg, world, output)
    world.print(f"{counted(len(files), 'map')} in {counted(len(poses), 'frame')} by {model.origin}, {world}: {output}")
    if cfg.dry_run:
        return

    weights_digest = digest_of(model.path)

    def render_map(index: int) -> None:
        file = files[index]
        labels = read_labels(file, classes)
        photo = own_photo(file)
        if styles:
            z = styles[0].lerp(styles[-1], cfg.blend)
        elif photo:
            z = style_of_file(photo)
        else:
            z = pipeline.random_style(cfg.seed)
        size = cfg.size or labels.shape
        outputs.discard(claimed[index])
        write_frames(output / stems[index], pipeline.frames(labels, z, poses, size), size, model, outputs)
        write_cameras(output / stems[index] / "cameras.json", poses, size, model, weights_digest, outputs)
        if cfg.glb:
            write_planes(output / stems[index] / GLB, pipeline.planes(labels, z, size), model, outputs.open)

    photos = [own_photo(file) for file in files]
    with journal(output, cfg, world, model.net.state_dict(), files, photos, poses, classes) as once:
        world.map_items(once(render_map), range(len(files)), "maps")


def _names_to_write(cfg: RenderConfig, model: Model, frames: int) -> list[str]:
    """In each map's folder."""
    names = [f"{kind}_{index:04d}.png" for kind in KINDS for index in range(frames)]
    names += ["animation.gif", "cameras.json"]
    names += [MP4] if _has_video(model, frames) else []
    return names + ([GLB] if cfg.glb else [])


def _files_to_replace(folder: Path, names: list[str], label_map: Path) -> list[Path]:
    """Those `names`, and the rest of an earlier fly-through."""
    files = [folder / name for name in names]
    frames = {file for kind in KINDS for file in folder.glob(f"{kind}_[0-9][0-9][0-9][0-9].png")}
    extras = written_from((label_map,), {folder / MP4, folder / GLB}.difference(files))
    return files + leftovers(frames.difference(files)) + extras


def _has_video(model: Model, frames: int) -> bool:
    return model.paints and frames > 1 and can_write_mp4()


def write_frames(folder: Path, frames: Iterable[Frame], size: tuple[int, ...], model: Model, outputs: Outputs) -> None:
    """Write the frames at `size`, a GIF with photo, labels and disparity side by side, and an MP4."""
    _, columns = size
    panels = []
    clipped = False
    for index, frame in enumerate(frames):
        paths = {kind: folder / f"{kind}_{index:04d}.png" for kind in KINDS}
        write_map(paths["labels"], _likeliest(frame.chances, size).numpy(), model.classes, outputs.open)
        if frame.photo is not None:
            write_image(paths["color"], _resized(frame.photo, size, "bicubic"), outputs.open)
        if not model.net.arch.flat:
            inverse_depth = _resized(frame.inverse_depth[None], size)[0].numpy()
            steps = 256 * columns * model.camera[0] * model.baseline * inverse_depth  # 256ths of a pixel
            clipped |= bool(steps.max() > 65_535)
            write_map(paths["disparity"], np.rint(steps).clip(0, 65_535).astype(np.uint16), open_file=outputs.open)
            write_image(paths["valid"], _resized(frame.seen[None], size), outputs.open)
        panels.append(_gif_frame(frame, size, model))
    if clipped:
        warn(f"{folder}: disparities above 256 pixels do not fit 16 bits and are clipped; a smaller --size keeps them")
    write_gif(folder / "animation.gif", torch.stack(panels), outputs.open, len(panels) / FRAME_RATE, rest=False)
    if _has_video(model, len(panels)):
        photos = [folder / f"color_{index:04d}.png" for index in range(len(panels))]
        write_mp4(folder / MP4, photos, FRAME_RATE, outputs.open)


def write_cameras(
    path: Path, poses: Tensor, size: tuple[int, ...], model: Model, weights_digest: str | None, outputs: Outputs
) -> None:
    """The frames' intrinsics in pixels and their poses, with the model that made them."""
    rows, columns = size
    fx, fy, cx, cy = model.camera
    cameras = {
        "version": 1,
        "weights": model.origin,
        "weights_digest": weights_digest,
        "fx": fx * columns,
        "fy": fy * rows,
        "cx": cx * columns,
        "cy": cy * rows,
        "baseline": model.baseline,
        "poses": poses.tolist(),
    }
    write_json(path, cameras, outputs.open)


def write_planes(path: Path, planes: Tensor, model: Model, open_file: Opener = atomic_write) -> None:
    """RGBA planes (D, 4, H, W) as a GLB file."""
    pixels = (255 * planes).round().byte().permute(0, 2, 3, 1).numpy()
    depths = 1 / model.net.arch.inverse_depths(torch.device("cpu"))
    with open_file(path) as file:
        file.write(planes_glb(pixels, depths.tolist(), model.camera))


def _gif_frame(frame: Frame, size: tuple[int, ...], model: Model) -> Tensor:
    arch = model.net.arch
    width = round(GIF_HEIGHT * size[1] / size[0])
    small = (GIF_HEIGHT, min(max(width, 1), 2 * GIF_HEIGHT))
    pictures = []
    if frame.photo is not None:
        pictures.append(_resized(frame.photo, small, "bicubic"))
    pictures.append(coloured(_likeliest(frame.chances, small), Reader(model.classes, arch.size)))
    if not arch.flat:
        pictures.append(_resized(shaded(frame.inverse_depth, arch.near_plane), small))
    return (255 * torch.cat(pictures, dim=2).clamp(0, 1)).round().byte()


def _resized(picture: Tensor, size: tuple[int, ...], mode: str = "bilinear") -> Tensor:
    return F.interpolate(picture[None], size, mode=mode, antialias=size[1] < picture.shape[2])[0]


def _likeliest(chances: Tensor, size: tuple[int, ...]) -> Tensor:
    """The argmax after resizing. A class at a time, so that a large map needs little memory."""
    best = torch.zeros(size)
    labels = torch.zeros(size, dtype=torch.uint8)
    for index, chance in enumerate(chances):
        chance = _resized(chance[None], size)[0]
        labels[chance > best] = index
        best = best.maximum(chance)
    return labels
