"""The `sample` command and its modes: images, a GIF of their denoising, interpolations, and inpainting."""

import math
import re
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from common.errors import InputError
from common.journal import Once, journal
from common.outputs import Outputs, claim, leftovers, written_from
from common.world import World
from data.image_sets.cache import Preparation
from data.images import format_of, write_image
from data.images.grids import enlarged_grid, write_gif
from data.images.masks import read_mask
from models.ddpm.diffusion import to_pixels, to_unit
from models.ddpm.unet import Architecture
from pipelines.ddpm.drawing import Conditions, Drawing, conditions_from, drawing_of
from pipelines.ddpm.model import Model, Parts, open_model, source_of
from pipelines.ddpm.options import NPZ, PICTURES, SampleConfig
from pipelines.ddpm.real import images_for_conditions, real_data
from pipelines.ddpm.sample_sets import write_npz
from pipelines.options import named_file

GRID_IMAGES = 256  # at most, when each image also gets a file
GIF_FRAMES = 100  # at most


def write_samples(cfg: SampleConfig, world: World, parts: Parts) -> None:
    """Check the flags, draw what --mode asks for, and write it."""
    if not cfg.save_path and named_file(cfg.output, (".png", ".jpg", ".jpeg", ".webp", ".gif")):
        cfg = replace(cfg, save_path=cfg.output, output=None)
    model, output = open_model(cfg, "generated", parts, world)
    if cfg.mode not in ("normal", "denoising_process") and not model.is_plain_ddpm:
        raise InputError(f"--mode {cfg.mode} needs a DDPM of pixels, with at most a class as its condition")
    conditions, cfg, origin = _conditions(cfg, model, world)
    drawing = drawing_of(model, cfg, world, conditions, default_method="dpm++" if cfg.mode == "normal" else "ancestral")
    if drawing.decoder.keeps_floats and cfg.mode == "normal" and not cfg.save_path:  # 8 bits would lose them
        cfg = replace(cfg, npz=True)
    path = cfg.save_path or output / PICTURES[cfg.mode]
    if format_of(path) != "GIF" and cfg.mode == "denoising_process":
        raise InputError(f"--save-path {path} must end in .gif in this mode")
    if model.process and (cfg.interpolate_at or 0) >= model.process.timesteps:
        raise InputError(f"--interpolate-at must be below the model's {model.process.timesteps} steps")
    if cfg.npz and (cfg.save_path or cfg.mode not in ("normal", "inpaint")):
        raise InputError("--npz is for --mode normal or inpaint, and writes into --output, not to --save-path")
    given = given_images(cfg, model, world).to(world.device)
    outputs, files, outdated = claim_pictures(cfg, model, path, output, world)
    world.print(f"{model.origin}; {drawing}; {world}: {path}")
    if cfg.dry_run:
        return

    world.from_main(lambda: outputs.discard(outdated))
    with world.autocast():
        if cfg.mode == "denoising_process":
            picture = denoising_frames(cfg, drawing, world)
        elif cfg.mode in ("interpolation", "coarse_to_fine"):
            picture = interpolation_rows(cfg, drawing, given, world)
        else:
            discard_old_set = partial(outputs.discard, files)
            depends_on = (model.identity, given, origin)
            with journal(path.parent, cfg, world, depends_on, before_starting=discard_old_set) as once:
                picture = separate_images(cfg, model, drawing, given, output, outputs, world, once)

    if not world.is_main:
        return
    if cfg.mode == "denoising_process":
        write_gif(path, picture, outputs.open)
    else:
        write_image(path, picture, outputs.open)


def _conditions(cfg: SampleConfig, model: Model, world: World) -> tuple[Conditions | None, SampleConfig, str]:
    """For a model with a condition of its own: those, the config with its count, and the checksum of their images."""
    if model.condition_shape is None:
        return None, cfg, ""
    images = images_for_conditions(cfg, model, world)
    count = cfg.count or (len(images) if cfg.data_dir else min(len(images), cfg.batch_size))
    world.print(
        f"sample i has the condition of image i of {cfg.data_dir or 'the test images'}, which are {len(images):,}"
    )
    return conditions_from(images, model), replace(cfg, count=count or None), images.cached.checksum


def claim_pictures(
    cfg: SampleConfig, model: Model, path: Path, output: Path, world: World
) -> tuple[Outputs, list[Path], list[Path]]:
    """Claim the picture at `path` and the images that it shows. Also lists their files, and an older set's others."""
    given = [file for file in (cfg.image, cfg.image2, cfg.mask) if file]
    if cfg.data_dir and model.condition_shape is not None:
        given.append(cfg.data_dir)
    sources = (source_of(model, cfg), *given)
    if cfg.save_path or cfg.mode not in ("normal", "inpaint"):
        return claim({path: sources}, cfg, world), [], []

    names = [NPZ] if cfg.npz else [f"{index:06d}.png" for index in range(cfg.count or cfg.batch_size)]
    files = [path, *(output / name for name in names)]

    def rest_of_earlier_set() -> list[Path]:
        numbered = {file for file in output.glob("*.png") if re.fullmatch(r"[0-9]{6}", file.stem)}
        if cfg.npz:
            return written_from(sources, numbered)
        return leftovers(numbered.difference(files)) + written_from(sources, [output / NPZ])

    outdated = world.from_main(rest_of_earlier_set)
    outputs = claim(dict.fromkeys(files + outdated, sources), cfg, world)
    return outputs, files, outdated


def given_images(cfg: SampleConfig, model: Model, world: World) -> Tensor:
    """(2, C, H, W) in [-1, 1]: the ends of an interpolation, or the image to inpaint and its mask. Else empty."""
    if cfg.mode in ("normal", "denoising_process"):
        if cfg.image or cfg.image2 or cfg.mask:
            raise InputError("--image, --image2 and --mask need --mode inpaint, interpolation or coarse_to_fine")
        return torch.empty(0)
    if cfg.mode == "inpaint" and cfg.mask is None:
        raise InputError("--mode inpaint needs --mask, a picture that is white where the image is to be filled in")

    def read(file: Path | None, test_index: int) -> Tensor:
        if file is not None:
            pixels = _preparation(model.arch).read(file)  # (H, W, C)
            return torch.from_numpy(pixels).permute(2, 0, 1)
        test_set = real_data(cfg, model, cfg.data_dir, world).test
        if test_index >= len(test_set):
            raise InputError(f"there is no image {test_index} among the data's {len(test_set)} test images")
        return test_set[[test_index]][0]

    first = read(cfg.image, cfg.image_idx1)
    if cfg.mode == "inpaint" and cfg.mask is not None:
        second = mask_pixels(cfg.mask, model.arch)
    else:
        second = read(cfg.image2, cfg.image_idx2)
    return to_unit(torch.stack([first, second]))


def _preparation(arch: Architecture) -> Preparation:
    return Preparation(arch.image_size, arch.channels, width=arch.image_width)


def mask_pixels(path: Path, arch: Architecture) -> Tensor:
    """uint8 (C, H, W), cropped and resized as the image is: bright where it is to be filled in."""
    mask = Image.fromarray(read_mask(path))
    pixels = torch.from_numpy(_preparation(arch)(mask)).permute(2, 0, 1)
    selected = pixels > 127
    if selected.all() or not selected.any():
        amount = "every pixel" if selected.all() else f"no pixel at {pixels.shape[2]} x {pixels.shape[1]}"
        raise InputError(f"--mask {path} selects {amount}: paint the part to fill in white, on black or transparent")
    return pixels


def separate_images(
    cfg: SampleConfig,
    model: Model,
    drawing: Drawing,
    given: Tensor,
    output: Path,
    outputs: Outputs,
    world: World,
    once: Once,
) -> Tensor:
    """Each rank writes its own images as it goes. Rank 0 gets the grid of the first ones."""
    count = cfg.count or cfg.batch_size
    writes_each = cfg.save_path is None and not cfg.npz
    in_grid = count if cfg.save_path else GRID_IMAGES
    in_memory = count if cfg.npz else in_grid
    decoder = drawing.decoder

    def draw(indices: range) -> Tensor:
        if cfg.mode == "inpaint":
            image, mask = given
            images = to_pixels(drawing.sampler.inpaint(image, mask.mean(0) > 0, *drawing.inputs(indices)))
        else:
            images = drawing.values(indices).float().cpu() if decoder.keeps_floats else drawing(indices)
        if writes_each:
            for index, image in zip(indices, images, strict=True):
                write_image(output / f"{index:06d}.png", image, outputs.open)
        kept = max(in_memory - indices.start, 0)
        return images[:kept].clone()  # a view would keep the whole batch in memory

    batches = world.concat_on_main(world.map_share(once(draw), count, cfg.batch_size, "sampling"))
    if not world.is_main:
        return torch.empty(0)
    first_images = torch.stack(list(islice(chain.from_iterable(batches), in_grid)))
    if decoder.keeps_floats:
        first_images = decoder(first_images)
        batches = [decoder.floats(batch) for batch in batches]
    if cfg.npz:
        labels = drawing.conditions(range(count)) if model.condition_shape is None else None
        write_npz(output / NPZ, batches, labels, outputs.open)
    return enlarged_grid(first_images)


def denoising_frames(cfg: SampleConfig, drawing: Drawing, world: World) -> Tensor:
    """Grids (F, C, H, W), evenly spread over the steps. The last shows the finished images."""
    steps = drawing.trial.steps if drawing.trial else sum(1 for _ in drawing.trajectory(range(1)))
    shown_steps = {math.ceil(frame * steps / GIF_FRAMES) for frame in range(1, GIF_FRAMES + 1)}

    def draw(indices: range) -> Tensor:
        frames = []
        for step, (x, x0) in enumerate(drawing.trajectory(indices), start=1):
            if step in shown_steps:
                frames.append(drawing.decoder(x0 if cfg.show_estimate else x))
        return torch.stack(frames)  # (F, B, C, H, W)

    frames = torch.cat(world.map(draw, cfg.count or cfg.batch_size, cfg.batch_size, "sampling"), dim=1)
    return torch.stack([enlarged_grid(images) for images in frames])


def interpolation_rows(cfg: SampleConfig, drawing: Drawing, pair: Tensor, world: World) -> Tensor:
    """Rows of the first image, the mixes and the second. Coarse to fine runs from noise to the blend (fig. 9)."""
    sampler = drawing.sampler
    timesteps = sampler.process.timesteps
    if cfg.mode == "coarse_to_fine":
        mixing_steps = [round(timesteps * row / (cfg.rows - 1)) - 1 for row in reversed(range(cfg.rows))]
    elif cfg.interpolate_at is None:
        mixing_steps = [timesteps // 2]
    else:
        mixing_steps = [cfg.interpolate_at]

    def draw(one_row: range) -> Tensor:
        noise, label = drawing.inputs(one_row)
        labels = label.expand(cfg.points) if cfg.label and label is not None else None
        mixes = sampler.interpolate(pair, cfg.points, mixing_steps[one_row.start], noise, labels, cfg.shared_noise)
        return to_pixels(torch.cat([pair[:1], mixes, pair[1:]]))

    images = torch.cat(world.map(draw, len(mixing_steps), 1, "rows"))
    return enlarged_grid(images, columns=cfg.points + 2)
