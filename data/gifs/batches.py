"""Training batches: (context, points (B, G, n, 3), distances (B, G, n), labels (B, G, pairs)) for B shapes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Generator, Tensor

from common.errors import InputError, warn
from common.loader import Batch
from common.seeding import rand
from common.world import World
from data.gifs.cube_cache import cached_cubes
from data.gifs.dataset import DataSpec, Splits, checksum, prepare_shapes, sparing_the_data_set, split_shapes, without
from data.gifs.shapes import Shape
from data.remembered import cache_folder
from models.gifs.samples import CUBE_WIDTHS, SCAN_CUBE_WIDTHS, unpack_cubes

VALIDATION_CUBES = 6000


@dataclass(frozen=True)
class PairSamples:
    """The paper's pairs, from each shape's prepared files."""

    shapes: list[Shape]
    num_points: int

    def batch(self, items: Sequence[int], rngs: Sequence[Generator], count: int) -> Batch:
        """`count` random pairs of each of these shapes. The context is the shape's cloud."""
        by_shape = []
        for item, rng in zip(items, rngs, strict=True):
            cloud = self.shapes[item].cloud(self.num_points)
            pairs = self.shapes[item].pairs()
            rows = torch.randint(len(pairs.labels), (count,), generator=rng).numpy()
            by_shape.append([cloud, *(values.take(rows, axis=0) for values in pairs)])
        return tuple(torch.from_numpy(np.stack(values, dtype=np.float32)) for values in zip(*by_shape, strict=True))

    def fixed(self, item: int, rng: Generator, count: int) -> Batch:
        """One shape's batch for validation."""
        return self.batch([item], [rng], count)

    def turned(self, clouds: Tensor, points: Tensor, rngs: Sequence[Generator]) -> tuple[Tensor, Tensor]:
        """Each shape under one of the cube's 48 symmetries, which change no distance and no label."""
        turned_clouds = []
        turned_points = []
        for cloud, own_points, rng in zip(clouds, points, rngs, strict=True):
            axes = torch.randperm(3, generator=rng)
            signs = 2 * torch.randint(2, (3,), generator=rng) - 1
            turned_clouds.append(cloud[..., axes] * signs)
            turned_points.append(own_points[..., axes] * signs)
        return torch.stack(turned_clouds), torch.stack(turned_points)


class _StandInPairs(PairSamples):
    """Random numbers of the right shapes, for a dry run's estimates."""

    def batch(self, items: Sequence[int], rngs: Sequence[Generator], count: int) -> Batch:
        clouds = rand(rngs, self.num_points, 3) - 0.5
        return clouds, rand(rngs, count, 2, 3) - 0.5, rand(rngs, count, 2), rand(rngs, count, 1).round()


@dataclass(frozen=True)
class CubeSamples:
    """Labelled cubes for the local networks, from the cache."""

    shapes: list[Shape]
    cubes: np.ndarray  # (shapes, cubes, *)

    def batch(self, items: Sequence[int], rngs: Sequence[Generator], count: int) -> Batch:
        """`count` random cubes of each of these shapes. The context is each corner's nearest cloud points."""
        rows = torch.stack([torch.randint(self.cubes.shape[1], (count,), generator=rng) for rng in rngs])
        return unpack_cubes(torch.from_numpy(self.cubes[np.array(items)[:, None], rows.numpy()]))

    def fixed(self, item: int, rng: Generator, count: int) -> Batch:
        """One shape's batch for validation: all its cubes."""
        return unpack_cubes(torch.tensor(self.cubes[item : item + 1]))

    def turned(self, context: Tensor, points: Tensor, rngs: Sequence[Generator]) -> tuple[Tensor, Tensor]:
        """As they are: the local networks see a neighbourhood in its own axes, however it is turned."""
        return context, points


Samples = PairSamples | CubeSamples


@dataclass(frozen=True)
class TrainingData:
    """A run's shapes, and the samples of those that it trains and validates on."""

    splits: Splits
    train: Samples
    val: Samples
    checksum: str


def load_training_data(
    data: DataSpec, cubes: int | None, world: World, dry_run: bool = False, scans: bool = False
) -> TrainingData:
    """Prepare what is missing, unless it is a dry run. `cubes` is their number, or None to train on pairs.

    With `scans`, the cubes are the scan network's, and are seen through made-up scanners.
    """
    splits = split_shapes(data, world.is_main)
    recipe = data.recipe(with_pairs=cubes is None)
    if not dry_run:
        splits = sparing_the_data_set(splits, data, recipe, world)
        needed = [shape for shape in splits["train"] + splits["val"] if not (shape.procedural and cubes)]
        splits = without(splits, prepare_shapes(needed, recipe, world, data.processes))
    train = splits["train"]
    val = splits["val"]
    if not train:
        raise InputError(f"there is no shape to train on in {data.split_file or data.data_dir}")
    if not val and world.is_main:
        warn("no shape is held out to validate on, so there will be no best.pt: see --n-val")
    if dry_run:
        stand_in: Samples = _StandInPairs(train, data.num_points)
        if cubes is not None:
            cube = np.random.default_rng(0).random(sum(SCAN_CUBE_WIDTHS if scans else CUBE_WIDTHS)).astype(np.float16)
            stand_in = CubeSamples(train, np.broadcast_to(cube, (len(train), 1, len(cube))))
        return TrainingData(splits, stand_in, PairSamples(val, 0), "")

    def samples(shapes: list[Shape], total: int | None) -> tuple[Samples, str]:
        digest = checksum(shapes, recipe, world)
        if total is None or not shapes:
            return PairSamples(shapes, data.num_points), digest
        each = math.ceil(total / len(shapes))
        folder = cache_folder(data.cache_dir)
        labelled = cached_cubes(shapes, digest, each, folder, data.processes, scans, data.hard_clouds)
        return CubeSamples(shapes, labelled), digest

    for_training, digest = samples(train, cubes)
    for_validation, _ = samples(val, None if cubes is None else min(cubes, VALIDATION_CUBES))
    return TrainingData(splits, for_training, for_validation, digest)
