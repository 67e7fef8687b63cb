"""The `encode` command: image files to .inr files."""

import math
from dataclasses import replace
from statistics import fmean

from common.config import flag
from common.errors import InputError, counted, warn
from common.outputs import claim
from common.world import World
from data.inputs import find_inputs, unique_stems
from data.inr.pictures import natural_order, pictures_of
from models.inr.prior import Prior
from pipelines.inr.apply import encode_tasks
from pipelines.inr.files import Task, payload_of, planned_files
from pipelines.inr.model import Parts, PriorFile, is_shipped, load_prior, reading_for, with_block_flags
from pipelines.inr.options import FOREIGN_FLAGS, EncodeConfig, EncoderOptions, chosen
from pipelines.inr.rate_control import check_aim, is_by_eye, quality_of
from pipelines.inr.two_scripts import prior_check
from pipelines.loading import ScriptCheck
from pipelines.options import named_file


def write_encoded(cfg: EncodeConfig, world: World, parts: Parts) -> None:
    """Compress images or other signals to .inr files, leaving alone those that are done already."""
    file = open_model(cfg, parts, prior_check(cfg, world))
    if not (cfg.checkpoint or cfg.run_dir):
        world.print(f"using the shipped prior, {cfg.source.stem}; --checkpoint names another")
    first, _, shards = cfg.shard.partition("/")
    if not (first.isdecimal() and shards.isdecimal() and int(first) < int(shards)):
        raise InputError(f"--shard must be like 0/4 to 3/4, not {cfg.shard!r}")

    reading = reading_for(file.prior, frame=cfg.frame, strip=cfg.strip, as_rgb=cfg.as_rgb)
    noun = "signal" if reading.axes else "image"
    images = find_inputs(cfg.inputs, lambda folder: natural_order(reading.files_in(folder)), f"{noun}s")[: cfg.count]
    named = chosen(cfg, list(zip(images, unique_stems(path.stem for path in images), strict=True)))
    only_file = named_file(cfg.output, [".inr"], len(named))
    output = only_file.parent if only_file else cfg.folder("encoded")
    quality = quality_of(file.prior, cfg)
    tasks = []
    for picture in pictures_of(named[int(first) :: int(shards)], reading, world, cfg.skip_unreadable):
        payload = payload_of(file.prior, picture, cfg.bytes, cfg.bpp)
        tasks.append(Task(picture, payload, only_file or output / f"{picture.stem}.inr", cfg.psnr, quality))
    outputs = claim(planned_files(tasks), cfg, world)
    world.print(f"{counted(len(tasks), noun)}, {world}: {only_file or output}")
    if cfg.dry_run or not tasks:
        return

    if not is_shipped(cfg.source):  # so that the folder is all that a decoder needs
        world.from_main(lambda: file.write(output / file.name))
    records = encode_tasks(tasks, file.prior, cfg, outputs, world)
    size, bpp, psnr = (fmean(record[name] for record in records) for name in ("bytes", "bpp", "psnr"))
    needs = "" if is_shipped(cfg.source) else f" Decoding needs {output / file.name}."
    world.print(f"{'Means: ' if len(records) > 1 else ''}{size:.0f} bytes, {bpp:.3f} bpp, {psnr:.2f} dB.{needs}")
    if world.is_main:
        _warn_of_growth(tasks, [record["bytes"] for record in records])


def _warn_of_growth(tasks: list[Task], sizes: list[int]) -> None:
    originals = [task.picture.file.stat().st_size if task.picture.file else math.inf for task in tasks]
    grown = [number for number, size in enumerate(sizes) if size > originals[number]]
    if grown:
        first = grown[0]
        others = f", and so are {len(grown) - 1} more" if len(grown) > 1 else ""
        warn(
            f"{tasks[first].path} is larger than its input ({sizes[first]:,} bytes against {originals[first]:,})"
            f"{others}. Keep the original, or ask for less."
        )


def open_model(cfg: EncoderOptions, parts: Parts, check_script: ScriptCheck) -> PriorFile:
    """The prior that the flags name, with their block settings. A flag of the other model is refused."""
    file = load_prior(cfg.source, parts, check_script)
    check_aim(file.prior, {flag(name): getattr(cfg, name, None) for name in ("bytes", "bpp", "psnr", "quality")})
    is_by_eye(file.prior, cfg.tune)  # refuses
    if getattr(cfg, "beside", None) is None:  # with a second prior, either model's flags may be meant
        for name in FOREIGN_FLAGS[file.model]:
            if getattr(cfg, name) != getattr(EncoderOptions, name):
                raise InputError(f"{flag(name)} is not for a {file.model} prior, which {cfg.source} is")
    if not isinstance(file.prior, Prior):
        return file
    scheme = with_block_flags(file.prior.scheme, cfg.to_dict())
    return replace(file, prior=replace(file.prior, scheme=scheme))
