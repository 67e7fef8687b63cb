"""Encoding a list of tasks on all ranks, with either model."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
import torch

from common.errors import warn
from common.progress import Progress
from common.world import World
from data.inr.bitstream import pack
from data.inr.folders import Task, encode_batch
from data.inr.priors import AnyPrior
from models.inr import encoder
from models.inr.blocks import GROUP
from models.inr.encoder import Effort
from models.inr.network import render
from models.inr.prior import Prior
from models.latent.encoder import SHORTFALL_DB, Encoder, Search
from models.latent.prior import LatentPrior

Tick = Callable[[float], Any]  # gets the pixels that are newly done
Coder = Callable[[Sequence[Task], list[np.ndarray], Tick], list[bytes]]


def in_batches(tasks: Sequence[Task], prior: AnyPrior, most_images: int) -> Iterator[list[Task]]:
    """COMBINER fits small images together. A batch is what a stop can lose."""
    most_pixels = GROUP * (1024 if prior.whole else prod(prior.tile)) if isinstance(prior, Prior) else 0
    batch: list[Task] = []
    for task in tasks:
        if batch and (len(batch) == most_images or _pixels([*batch, task]) > most_pixels):
            yield batch
            batch = []
        batch.append(task)
    if batch:
        yield batch


def _pixels(tasks: Sequence[Task]) -> int:
    return sum(prod(task.picture.size) for task in tasks)


def combiner_coder(prior: Prior, effort: Effort, world: World, compile: bool) -> Coder:
    draw = torch.compile(render) if compile else render

    def code(tasks: Sequence[Task], images: list[np.ndarray], tick: Tick) -> list[bytes]:
        plans = [prior.plan(task.picture.size, task.payload) for task in tasks]
        per_patch = _pixels(tasks) / sum(plan.patches for plan in plans)
        how: dict[str, Any] = {"tick": lambda done: tick(done * per_patch), "autocast": world.autocast, "draw": draw}
        indices = encoder.encode(prior, images, [task.payload for task in tasks], effort, world.device, **how)
        return [pack(own, plan.bits) for own, plan in zip(indices, plans, strict=True)]

    return code


def latent_coder(prior: LatentPrior, search: Search, world: World) -> Coder:
    latent = Encoder(prior, search, world.device, world.autocast)

    def code(tasks: Sequence[Task], images: list[np.ndarray], tick: Tick) -> list[bytes]:
        results = [latent.encode(image, task.payload, tick) for task, image in zip(tasks, images, strict=True)]
        for task, result in zip(tasks, results, strict=True):
            if result.shortfall > SHORTFALL_DB:
                warn(
                    f"{task.path} is {result.shortfall:.1f} dB worse than expected, even after retries. Look at it; a"
                    " higher --effort, or a prior trained on such images, may do better."
                )
        return [result.payload for result in results]

    return code


def encode_all(
    batches: Sequence[list[Task]], prior: AnyPrior, settings: str, coder: Coder, world: World
) -> list[dict[str, Any]]:
    """Each rank encodes its own batches, with no communication. Returns every file's record."""
    total = sum(_pixels(batches[i]) for i in world.share(len(batches)))
    with Progress(total=total, desc="encoding", unit="px", unit_scale=True, disable=not world.is_main) as bar:

        def advance(pixels: float) -> None:
            bar.update(min(pixels, total - bar.n))

        def work(indices: range) -> list[dict[str, Any]]:
            end = bar.n + _pixels(batch := batches[indices.start])
            records = encode_batch(batch, prior, settings, lambda tasks, images: coder(tasks, images, advance))
            advance(end - bar.n)  # past the files that were there already
            return records

        return [record for records in world.map(work, len(batches), 1) for record in records]
