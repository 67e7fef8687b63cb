"""Images to files and back, with any model. `encode`, `evaluate` and the Python API all come through here."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common.errors import InputError, warn
from common.outputs import Outputs
from common.runtime.progress import Progress
from common.world import World
from data.images import Photo
from data.images.colour_profiles import in_srgb
from data.inr.bitstream import Stream, pack, parse
from data.inr.picture_files import has_location, with_alpha
from data.inr.pictures import Picture
from data.inr.signal_files import as_in_file
from data.inr.signals import Signal, in_8_bits, in_grey_levels
from models.codec.context import encoder as context
from models.codec.context.prior import ContextPrior
from models.codec.latent.encoder import SHORTFALL_DB, Encoder, Search
from models.codec.latent.prior import LatentPrior
from models.inr import encoder
from models.inr.blocks import GROUP
from models.inr.encoder import Effort
from models.inr.prior import Prior
from pipelines.inr import screenshots
from pipelines.inr.files import Task, decode_file, decode_stream, encode_batch, payload_of, prior_of_stream
from pipelines.inr.model import AnyPrior, reading_for
from pipelines.inr.options import EffortName, EncodeConfig, EncoderOptions, TuneName
from pipelines.inr.rate_control import Coder, Tick, check_aim, is_by_eye, quality_of, reaching_psnr
from pipelines.isolation import isolated

# What each --effort means to COMBINER, to the latent model, and to the context model.
EFFORTS = {
    "fast": Effort(fit_steps=300, refine_steps=4),
    "normal": Effort(fit_steps=1000, refine_steps=15),
    "high": Effort(fit_steps=4000, refine_steps=60),
    "paper": Effort(fit_steps=25_000, refine_steps=12),
}
SEARCHES = {
    "fast": Search(side_steps=20, fit_steps=0, beam=64),
    "normal": Search(side_steps=60, fit_steps=8, beam=256),
    "high": Search(side_steps=200, fit_steps=24, beam=1024),
    "paper": Search(side_steps=200, fit_steps=24, beam=1024),
}
CONTEXT_SEARCHES = {
    "fast": context.Search(fit_steps=0, beam=64),
    "normal": context.Search(fit_steps=1, beam=256),
    "high": context.Search(fit_steps=24, beam=2048),
    "paper": context.Search(fit_steps=100, beam=4096),
}


class Pipeline:
    """A prior on a device. `pipelines.inr.load` makes one."""

    def __init__(self, prior: AnyPrior, world: World, older: Sequence[AnyPrior] = ()) -> None:
        self.prior = prior
        self.older = older  # whose files it decodes too
        self.world = world

    @isolated
    def encode(
        self,
        image: Photo,
        *,
        size: int | None = None,
        bpp: float | None = None,
        psnr: float | None = None,
        quality: int | None = None,
        tune: TuneName | None = None,
        strip: bool = False,
        frame: int | None = None,
        as_rgb: bool = False,
        effort: EffortName | None = None,
        seed: int = 0,
    ) -> bytes:
        """The contents of an .inr file: of a `quality`, of exactly `size` bytes, within `bpp`, or just reaching `psnr`.

        The keywords are the flags of `encode`. A prior for signals takes an array, or the path of one or of a sound.
        """
        if size is not None and bpp is not None:
            raise InputError("give size or bpp, not both")
        check_aim(self.prior, {"size": size, "bpp": bpp, "psnr": psnr, "quality": quality})
        is_by_eye(self.prior, tune)  # refuses
        cfg = EncodeConfig(
            bytes=size, bpp=bpp, psnr=psnr, quality=quality, tune=tune, frame=frame, effort=effort, seed=seed
        )
        reading = reading_for(self.prior, frame=frame, strip=strip, as_rgb=as_rgb)
        signal = reading.signal_of(image)
        if has_location(signal):
            warn("the picture's metadata says where it was taken, and is kept; strip=True leaves it out")

        picture = Picture.of("image", "the image", signal, lambda: signal, reading.channels)
        length = payload_of(self.prior, picture, cfg.bytes, cfg.bpp)
        task = Task(picture, length, Path("the image"), psnr, quality_of(self.prior, cfg))
        coder, _ = coder_for(self.prior, cfg, self.world)
        (payload,) = coder([task], [signal.planes(reading.channels)], lambda _pixels: None)
        return Stream(picture.size, payload, signal.extras()).to_bytes(self.prior.fingerprint)

    @isolated
    def decode(self, contents: bytes | str | Path) -> Tensor:
        """The pixels in an .inr file, given its path or its contents. They are the same on every machine.

        A picture is uint8 or uint16 (C, H, W): grey or RGB, and then alpha if it has any. 8-bit colours are converted
        to sRGB. A sound or an array has the shape that it had.
        """
        signal = self.decode_whole(contents)
        if signal.kind != "picture":
            return torch.from_numpy(as_in_file(signal))
        if "icc" in signal.notes and len(signal.samples) == 3 and not signal.is_deep:
            converted = in_srgb(Image.fromarray(signal.samples.transpose(1, 2, 0)), signal.notes["icc"])
            signal = replace(signal, samples=np.array(converted).transpose(2, 0, 1))
        return torch.from_numpy(np.ascontiguousarray(with_alpha(signal)))

    @isolated
    def decode_whole(self, contents: bytes | str | Path) -> Signal:
        """All that is in an .inr file: its `samples` in their own colour space, its `alpha` and its `notes`."""
        priors = [self.prior, *self.older]
        if isinstance(contents, str | Path):
            return decode_file(Path(contents).expanduser(), priors)
        if not isinstance(contents, bytes | bytearray | memoryview):
            raise InputError(f"decode takes the path or the bytes of an .inr file, not a {type(contents).__name__}")
        contents = bytes(contents)
        try:
            stream = parse(contents)
        except ValueError as error:
            raise InputError(f"cannot decode the file: {error}") from None
        return decode_stream(prior_of_stream(contents, stream, priors, "the file"), stream, "the file")


def encode_tasks(
    tasks: Sequence[Task], prior: AnyPrior, cfg: EncoderOptions, outputs: Outputs, world: World
) -> list[dict[str, Any]]:
    """Write the tasks' files, shared among the ranks, and return each one's record."""
    coder, settings = coder_for(prior, cfg, world)
    return encode_all(list(in_batches(tasks, prior, cfg.batch_size)), prior, settings, coder, outputs, world)


def coder_for(prior: AnyPrior, cfg: EncoderOptions, world: World) -> tuple[Coder, str]:
    """The encoder that the flags ask for, and its settings as text for the files' records."""
    if isinstance(prior, LatentPrior):
        search = _with_flags(SEARCHES[cfg.chosen_effort], cfg)
        return reaching_psnr(latent_coder(prior, search, world), prior), repr(search)
    if isinstance(prior, ContextPrior):
        search = _with_flags(CONTEXT_SEARCHES[cfg.chosen_effort], cfg)
        return reaching_psnr(context_coder(prior, search, cfg.tune, world), prior), f"{search} {cfg.tune}"
    effort = _with_flags(replace(EFFORTS[cfg.chosen_effort], lr=prior.lr), cfg)
    return reaching_psnr(combiner_coder(prior, effort, world, cfg.compile), prior), repr(effort)


def _with_flags(settings: Any, cfg: EncoderOptions) -> Any:
    """Each field of an `Effort` or a `Search` has a flag of its name, which overrules it."""
    flags = {spec.name: getattr(cfg, spec.name) for spec in fields(settings)}
    return replace(settings, **{name: value for name, value in flags.items() if value is not None})


def in_batches(tasks: Sequence[Task], prior: AnyPrior, most_images: int) -> Iterator[list[Task]]:
    """Group the tasks, since COMBINER fits small images together. A batch is what a stop can lose."""
    most_pixels = 0  # the other models take one at a time
    if isinstance(prior, Prior):
        most_pixels = GROUP * (1024 if prior.whole else prod(prior.tile))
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
    """COMBINER's encoder, which fits a batch of images together."""
    render = prior.renderer(world.device)
    draw = torch.compile(render) if compile else render

    def code(tasks: Sequence[Task], images: list[np.ndarray], tick: Tick) -> list[bytes]:
        plans = [prior.plan(task.picture.size, task.payload) for task in tasks]
        per_patch = _pixels(tasks) / sum(plan.patches for plan in plans)
        how: dict[str, Any] = {"tick": lambda done: tick(done * per_patch), "autocast": world.autocast, "draw": draw}
        images = [in_grey_levels(image) for image in images]
        indices = encoder.encode(prior, images, [task.payload for task in tasks], effort, world.device, **how)
        return [pack(own, plan.bits) for own, plan in zip(indices, plans, strict=True)]

    return code


def latent_coder(prior: LatentPrior, search: Search, world: World) -> Coder:
    """The latent model's encoder. It warns of a file that came out worse than it should."""
    latent = Encoder(prior, search, world.device, world.autocast)

    def code(tasks: Sequence[Task], images: list[np.ndarray], tick: Tick) -> list[bytes]:
        results = [latent.encode(in_8_bits(x), task.payload, tick) for task, x in zip(tasks, images, strict=True)]
        for task, result in zip(tasks, results, strict=True):
            if result.shortfall > SHORTFALL_DB:
                warn(
                    f"{task.path} is {result.shortfall:.1f} dB worse than expected, even after retries. Look at it; a"
                    " higher --effort, or a prior trained on such images, may do better."
                )
        return [result.payload for result in results]

    return code


def context_coder(prior: ContextPrior, search: context.Search, tune: TuneName | None, world: World) -> Coder:
    """The context model's encoder."""

    @cache
    def encoder_for(by_eye: bool) -> context.Encoder:
        return context.Encoder(prior, search, world.device, world.autocast, by_eye)

    def code_one(task: Task, image: np.ndarray, tick: Tick) -> bytes:
        coder = encoder_for(is_by_eye(prior, tune, image.dtype == np.uint16, task.psnr is not None))
        if task.quality is None:
            return screenshots.in_length(prior, partial(coder.encode, tick=tick), image, task.payload)
        return screenshots.at_quality(prior, partial(coder.encode_at, quality=task.quality, tick=tick), image)

    return lambda tasks, images, tick: [code_one(task, x, tick) for task, x in zip(tasks, images, strict=True)]


def encode_all(
    batches: Sequence[list[Task]], prior: AnyPrior, settings: str, coder: Coder, outputs: Outputs, world: World
) -> list[dict[str, Any]]:
    """Each rank encodes its own batches, with no communication. Returns every file's record."""
    total = sum(_pixels(batches[i]) for i in world.share(len(batches)))
    unit = " samples" if reading_for(prior).axes else "px"
    with Progress(total=total, desc="encoding", unit=unit, unit_scale=True, disable=not world.is_main) as bar:

        def advance(pixels: float) -> None:
            bar.update(min(pixels, total - bar.n))

        def encode_one_batch(batch: list[Task]) -> list[dict[str, Any]]:
            end = bar.n + _pixels(batch)
            records = encode_batch(batch, prior, settings, outputs, lambda tasks, images: coder(tasks, images, advance))
            advance(end - bar.n)  # past the files that were there already
            return records

        return [record for records in world.map_items(encode_one_batch, batches) for record in records]
