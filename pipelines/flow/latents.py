"""Latents as a data set's values: encoded once into the cache, or given as floats.

A cache entry is the folder latents/KEY, with a file NUMBER.npy for each chunk of a split's images. A file is float16
(images, 1 or 2, 2 channels, h, w): for each image, and perhaps its mirror image, the means and then the deviations.
Entries may be deleted whenever no run uses them.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from common.errors import InputError
from common.runtime import slurm
from common.runtime.files import atomic_write, require_space
from common.runtime.progress import Progress
from common.runtime.reading import settings
from common.seeding import randn
from common.world import World
from data.array_files import reading
from data.image_sets.dataset import ImageData, ImageSet
from data.image_sets.values import Values, mirrored
from data.remembered import cache_folder
from pipelines.flow.vae import VAE, load_vae

VERSION = 1  # part of the key
CHUNK_PIXELS = 2**22  # a stop loses at most this much work on each rank

Moments = Callable[[np.ndarray, Tensor], Tensor]  # (rows, is_mirrored) to (B, 2 channels, h, w)


@dataclass(frozen=True)
class Latents:
    """In training, each use of an image draws another latent from its posterior."""

    moments: Moments
    shape: tuple[int, int, int]

    def draw(self, rows: np.ndarray, is_mirrored: Tensor, rngs: Sequence[Generator] | None) -> Tensor:
        """float32 (B, C, h, w). Without generators, the means."""
        mean, deviation = self.moments(rows, is_mirrored).chunk(2, dim=1)
        return mean + deviation * randn(rngs, *self.shape) if rngs else mean


def as_latents(data: ImageData, cfg: Any, world: World) -> ImageData:
    """`data`, with the latents of --vae as what a network learns. Call it on all ranks."""
    vae = load_vae(cfg.vae, world.device)
    if not data.train.has_pixels:
        return _given(data, vae, cfg)
    _, height, width = data.train.image_shape
    if height % vae.stride or width % vae.stride:
        raise InputError(f"--vae needs images whose sides are multiples of {vae.stride}, not {height} x {width}")
    if cfg.crop == "random":
        raise InputError("--vae encodes each image once, so it cannot have --crop random")
    shape = (vae.channels, height // vae.stride, width // vae.stride)
    in_training = [data.train.cached, data.held_out.cached] if settings.start_id else []

    def with_latents(images: ImageSet) -> ImageSet:
        pixels = images.cached.pixels
        moments: Moments = partial(_encoded, pixels, vae)  # the few that other commands need are not cached
        if settings.dry_run:
            moments = partial(_made_up, shape)
        elif any(images.cached is cached for cached in in_training):
            flips = cfg.flip is not False and images.cached is data.train.cached
            key = repr((VERSION, images.cached.checksum, vae.checksum, flips))
            name = hashlib.blake2b(key.encode(), digest_size=12).hexdigest()
            cache = _Cache(cache_folder(cfg.cache_dir) / "latents" / name, max(CHUNK_PIXELS // (height * width), 1))
            cache.fill(moments, len(pixels), flips, shape, world)
            moments = cache.read
        return replace(images, values=Latents(moments, shape))

    return data.mapped(with_latents)


def _encoded(pixels: Any, vae: VAE, rows: np.ndarray, is_mirrored: Tensor) -> Tensor:
    images = torch.from_numpy(np.asarray(pixels[rows])).permute(0, 3, 1, 2)
    return vae.encode(mirrored(images, is_mirrored) / 127.5 - 1)


def _made_up(shape: tuple[int, int, int], rows: np.ndarray, _is_mirrored: Tensor) -> Tensor:
    channels, height, width = shape
    return torch.zeros(len(rows), 2 * channels, height, width)


@dataclass(frozen=True)
class _Cache:
    folder: Path
    chunk: int  # images in a file

    def _file(self, number: int) -> Path:
        return self.folder / f"{number:06d}.npy"

    def fill(self, encode: Moments, count: int, flips: bool, shape: tuple[int, int, int], world: World) -> None:
        """Each rank encodes its share of what is missing. A node with a cache of its own then does the rest."""
        chunks = math.ceil(count / self.chunk)
        views = [False, True] if flips else [False]

        def missing() -> list[int]:
            present = set(self.folder.glob("*.npy"))
            return [number for number in range(chunks) if self._file(number) not in present]

        def write(numbers: list[int]) -> None:
            shown = world.is_main and bool(numbers)
            for number in Progress(numbers, "encoding latents", unit="chunk", disable=not shown):
                if self._file(number).exists():  # another rank, or another run, was quicker
                    continue
                rows = np.arange(number * self.chunk, min((number + 1) * self.chunk, count))
                moments = torch.stack([encode(rows, torch.full((len(rows),), view)) for view in views], dim=1)
                with atomic_write(self._file(number)) as file:
                    np.save(file, moments.half().numpy())
                slurm.note_progress()

        to_do = world.from_main(missing)
        if to_do:
            require_space(
                self.folder, min(len(to_do) * self.chunk, count) * len(views) * 4 * math.prod(shape), "latents"
            )
        write(to_do[world.rank :: world.size])
        world.concat([])  # waits for all
        rest = missing()
        start = len(rest) * world.rank // world.size
        write(rest[start:] + rest[:start])

    def read(self, rows: np.ndarray, is_mirrored: Tensor) -> Tensor:
        moments = []
        for row, view in zip(rows.tolist(), is_mirrored.long().tolist(), strict=True):
            number, place = divmod(row, self.chunk)
            with reading(self._file(number)):
                moments.append(np.load(self._file(number), mmap_mode="r")[place, view].astype(np.float32))
        return torch.from_numpy(np.stack(moments))


def _given(data: ImageData, vae: VAE, cfg: Any) -> ImageData:
    """Someone's latents, or their means and deviations. Some tools store them scaled, and EDM2's as they come."""
    channels, height, width = data.train.clean_shape
    if channels not in (vae.channels, 2 * vae.channels):
        raise InputError(
            f"{data.name} has {channels} channels, and the latents of {cfg.vae} have {vae.channels}, or"
            f" {2 * vae.channels} with their deviations"
        )
    if cfg.flip:
        raise InputError("--flip cannot mirror latents: a mirror image has other ones")
    some = data.train.subset(64)
    spread = float(some.clean(range(len(some)))[:, : vae.channels].std())
    is_scaled = spread < vae.scale**-0.5  # nearer to 1 than to 1 / scale, as ratios go

    def moments_of(values: Values, rows: np.ndarray, is_mirrored: Tensor) -> Tensor:
        stored = values.draw(rows, is_mirrored, None)
        mean = stored[:, : vae.channels]
        deviation = stored[:, vae.channels :] if channels > vae.channels else torch.zeros_like(mean)
        if is_scaled:
            return torch.cat([mean, deviation], dim=1)
        return torch.cat([mean - vae.shift, deviation], dim=1) * vae.scale

    def with_latents(images: ImageSet) -> ImageSet:
        assert images.values is not None
        cached = replace(images.cached, checksum=f"{images.cached.checksum} {vae.checksum}")
        values = Latents(partial(moments_of, images.values), (vae.channels, height, width))
        return replace(images, cached=cached, values=values)

    return data.mapped(with_latents)
