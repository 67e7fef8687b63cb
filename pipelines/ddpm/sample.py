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
from data.images.grids import grid, write_gif
from data.images.masks import read_mask
from models.ddpm.diffusion import to_pixels, to_unit
from models.ddpm.sampler import Sampler
from models.ddpm.unet import Architecture
from pipelines.ddpm.apply import build_sampler, draw_samples, labels_of, real_data, seeded_inputs
from pipelines.ddpm.model import Model, Parts, open_model, source_of
from pipelines.ddpm.options import NPZ, PICTURES, SampleConfig
from pipelines.ddpm.sample_sets import write_npz
from pipelines.options import named_file

GRID_IMAGES = 256  # at most, when each image also gets a file
GIF_FRAMES = 100  # at most


def write_samples(cfg: SampleConfig, world: World, parts: Parts) -> None:
    """Check the flags, draw what --mode asks for, and write it."""
    if not cfg.save_path and named_file(cfg.output, (".png", ".jpg", ".jpeg", ".webp", ".gif")):
        cfg = replace(cfg, save_path=cfg.output, output=None)
    model, output = open_model(cfg, "generated", parts, world)
    sampler = build_sampler(cfg, model, world, default="dpm++" if cfg.mode == "normal" else "ancestral")
    path = cfg.save_path or output / PICTURES[cfg.mode]
    if format_of(path) != "GIF" and cfg.mode == "denoising_process":
        raise InputError(f"--save-path {path} must end in .gif in this mode")
    if (cfg.interpolate_at or 0) >= model.process.timesteps:
        raise InputError(f"--interpolate-at must be below the model's {model.process.timesteps} steps")
    if cfg.npz and (cfg.save_path or cfg.mode not in ("normal", "inpaint")):
        raise InputError("--npz is for --mode normal or inpaint, and writes into --output, not to --save-path")
    given = given_images(cfg, model).to(world.device)
    outputs, files, outdated = claim_pictures(cfg, model, path, output, world)
    world.print(f"{model.origin}; {sampler}; {world}: {path}")
    if cfg.dry_run:
        return

    world.from_main(lambda: outputs.discard(outdated))
    with world.autocast():
        if cfg.mode == "denoising_process":
            picture = denoising_frames(cfg, model.arch, sampler, world)
        elif cfg.mode in ("interpolation", "coarse_to_fine"):
            picture = interpolation_rows(cfg, model.arch, sampler, given, world)
        else:
            discard_old_set = partial(outputs.discard, files)
            with journal(path.parent, cfg, world, model.identity, given, before_starting=discard_old_set) as once:
                picture = separate_images(cfg, model.arch, sampler, given, output, outputs, world, once)

    if not world.is_main:
        return
    if cfg.mode == "denoising_process":
        write_gif(path, picture, outputs.open)
    else:
        write_image(path, picture, outputs.open)


def claim_pictures(
    cfg: SampleConfig, model: Model, path: Path, output: Path, world: World
) -> tuple[Outputs, list[Path], list[Path]]:
    """Claim the picture at `path` and the images that it shows. Also lists their files, and an older set's others."""
    given = [file for file in (cfg.image, cfg.image2, cfg.mask) if file]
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


def given_images(cfg: SampleConfig, model: Model) -> Tensor:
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
        test_set = real_data(cfg, model, cfg.data_dir).test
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
    arch: Architecture,
    sampler: Sampler,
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

    def draw(indices: range) -> Tensor:
        if cfg.mode == "inpaint":
            image, mask = given
            noise, labels = seeded_inputs(arch, cfg.seed, world, indices, cfg.label)
            images = to_pixels(sampler.inpaint(image, mask.mean(0) > 0, noise, labels))
        else:
            images = draw_samples(sampler, arch, cfg.seed, world, indices, cfg.label)
        if writes_each:
            for index, image in zip(indices, images, strict=True):
                write_image(output / f"{index:06d}.png", image, outputs.open)
        kept = max(in_memory - indices.start, 0)
        return images[:kept].clone()  # a view would keep the whole batch in memory

    batches = world.concat_on_main(world.map_share(once(draw), count, cfg.batch_size, "sampling"))
    if not world.is_main:
        return torch.empty(0)
    if cfg.npz:
        write_npz(output / NPZ, batches, labels_of(arch, range(count), cfg.label), outputs.open)
    first_images = list(islice(chain.from_iterable(batches), in_grid))
    return grid(torch.stack(first_images))


def denoising_frames(cfg: SampleConfig, arch: Architecture, sampler: Sampler, world: World) -> Tensor:
    """Grids (F, C, H, W), evenly spread over the steps. The last shows the finished images."""
    steps = len(sampler.step_list())
    shown_steps = {math.ceil(frame * steps / GIF_FRAMES) for frame in range(1, GIF_FRAMES + 1)}

    def draw(indices: range) -> Tensor:
        noise, labels = seeded_inputs(arch, cfg.seed, world, indices, cfg.label)
        frames = []
        for step, (x, x0) in enumerate(sampler.trajectory(noise(), noise, labels), start=1):
            if step in shown_steps:
                frames.append(to_pixels(x0 if cfg.show_estimate else x))
        return torch.stack(frames)  # (F, B, C, H, W)

    frames = torch.cat(world.map(draw, cfg.count or cfg.batch_size, cfg.batch_size, "sampling"), dim=1)
    return torch.stack([grid(images) for images in frames])


def interpolation_rows(cfg: SampleConfig, arch: Architecture, sampler: Sampler, pair: Tensor, world: World) -> Tensor:
    """Rows of the first image, the mixes and the second. Coarse to fine runs from noise to the blend (fig. 9)."""
    timesteps = sampler.process.timesteps
    if cfg.mode == "coarse_to_fine":
        mixing_steps = [round(timesteps * row / (cfg.rows - 1)) - 1 for row in reversed(range(cfg.rows))]
    elif cfg.interpolate_at is None:
        mixing_steps = [timesteps // 2]
    else:
        mixing_steps = [cfg.interpolate_at]

    def draw(one_row: range) -> Tensor:
        noise, label = seeded_inputs(arch, cfg.seed, world, one_row, cfg.label)
        labels = label.expand(cfg.points) if cfg.label and label is not None else None
        mixes = sampler.interpolate(pair, cfg.points, mixing_steps[one_row.start], noise, labels, cfg.shared_noise)
        return to_pixels(torch.cat([pair[:1], mixes, pair[1:]]))

    images = torch.cat(world.map(draw, len(mixing_steps), 1, "rows"))
    return grid(images, columns=cfg.points + 2)
