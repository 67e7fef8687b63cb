"""What a file aims at: a size, a PSNR or a quality. The coders know sizes, so a PSNR is a search over those."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from common.errors import InputError, warn
from data.inr.bitstream import MAX_BYTES, Stream
from data.inr.signals import in_8_bits
from models.codec.context.prior import ContextPrior
from pipelines.inr.files import Task, decode_planes, score
from pipelines.inr.model import AnyPrior
from pipelines.inr.options import USUAL_QUALITY, EncodeConfig

WINDOW_DB = 0.1  # the search ends with a file that is at most so far above the PSNR
MOST_TRIES = 10
USUAL_SLOPE = 5.0  # dB that a photo gains when its file grows by a factor of e

Tick = Callable[[float], Any]  # gets the pixels that are newly done
Coder = Callable[[Sequence[Task], list[np.ndarray], Tick], list[bytes]]  # tasks and their images to payloads


def check_aim(prior: AnyPrior, aims: Mapping[str, Any]) -> None:
    """Refuse two aims at once, and a quality for a prior that has none. `aims` is by the names that the user knows."""
    given = [name for name, value in aims.items() if value is not None]
    if len(given) > 1:
        raise InputError(f"give {given[0]} or {given[1]}, not both")
    if given and given[0].endswith("quality") and not isinstance(prior, ContextPrior):
        raise InputError(f"{given[0]} needs a context prior, such as the shipped one; give a size instead")


def quality_of(prior: AnyPrior, cfg: EncodeConfig) -> int | None:
    """The one that is asked for. With no aim at all a context prior takes the usual one, and the others their rate."""
    has_aim = any(aim is not None for aim in (cfg.bytes, cfg.bpp, cfg.psnr, cfg.quality))
    return cfg.quality if has_aim or not isinstance(prior, ContextPrior) else USUAL_QUALITY


def is_by_eye(prior: AnyPrior, tune: str | None, is_deep: bool = False, has_psnr: bool = False) -> bool:
    """As asked, or else if the prior can. A 16-bit picture is often a measurement, where all errors count alike."""
    is_able = isinstance(prior, ContextPrior) and prior.tuned
    if tune == "eye" and not is_able:
        raise InputError("tuning for the eye needs a prior that was trained with --tuned, such as the shipped one")
    return tune == "eye" or (tune is None and is_able and not is_deep and not has_psnr)


def reaching_psnr(coder: Coder, prior: AnyPrior) -> Coder:
    """The same coder, which also takes tasks with a `psnr`."""

    def code(tasks: Sequence[Task], images: list[np.ndarray], tick: Tick) -> list[bytes]:
        if all(task.psnr is None for task in tasks):
            return coder(tasks, images, tick)
        return [_smallest(coder, prior, task, image) for task, image in zip(tasks, images, strict=True)]

    return code


def _smallest(coder: Coder, prior: AnyPrior, task: Task, image: np.ndarray) -> bytes:
    """The smallest payload found that reaches the task's PSNR; with a warning, the best if none does."""
    assert task.psnr is not None
    size = task.picture.size
    least, length, most = prior.payloads(size)
    most = min(most, MAX_BYTES - task.picture.overhead)
    tried: dict[int, tuple[float, bytes]] = {}  # by length
    while length not in tried and len(tried) < MOST_TRIES:
        (payload,) = coder([replace(task, payload=length)], [image], lambda _pixels: None)
        decoded = decode_planes(prior, Stream(size, payload), image.dtype)
        psnr = score(decoded, in_8_bits(image) if decoded.dtype == np.uint8 else image)
        tried[length] = (psnr, payload)
        if task.psnr <= psnr <= task.psnr + WINDOW_DB:
            break
        guess = next_length({length: psnr for length, (psnr, _) in tried.items()}, task.psnr + WINDOW_DB / 2)
        length = min(max(guess, least), most)

    enough = [length for length, (psnr, _) in tried.items() if psnr >= task.psnr]
    if enough:
        return tried[min(enough)][1]
    psnr, payload = max(tried.values())
    warn(f"{task.picture.source} reaches only {psnr:.2f} dB with this prior, not {task.psnr:g}")
    return payload


def next_length(psnr_at: Mapping[int, float], wanted: float) -> int:
    """Where the PSNR should be `wanted`: on the line, against log length, through the two tries nearest to that."""
    nearest, *others = sorted(psnr_at, key=lambda length: abs(psnr_at[length] - wanted))
    slope = USUAL_SLOPE
    if others:  # two near tries differ mostly by chance, so the slope is kept sensible
        slope = (psnr_at[nearest] - psnr_at[others[0]]) / math.log(nearest / others[0])
        slope = min(max(slope, USUAL_SLOPE / 2), 4 * USUAL_SLOPE)
    change = min(max((wanted - psnr_at[nearest]) / slope, -3), 3)
    length = round(nearest * math.exp(change))

    # Stay between the shortest that was enough and the longest below it. On a flat picture the line says nothing.
    high = min((length for length, psnr in psnr_at.items() if psnr >= wanted), default=None)
    if high is None:
        return max(length, round(1.02 * max(psnr_at)) + 1)
    low = max((length for length in psnr_at if length < high), default=0)
    return length if low < length < high else (low + high) // 2
