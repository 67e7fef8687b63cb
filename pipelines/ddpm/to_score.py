"""What `evaluate` scores, a model or someone's samples, and the real images that it is scored against."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from common.errors import InputError, warn
from common.outputs import Outputs, written_from
from common.runtime.files import must_exist, name_of
from common.runtime.output_records import Sources
from common.seeding import shuffled
from common.world import World
from data.array_files import npz_keys
from data.image_sets.cache import Cached, Preparation, Prepare
from data.image_sets.dataset import DataSpec, ImageData, ImageSet, starts_grey
from data.image_sets.layouts import detect_layout
from data.image_sets.sources import Source
from data.remembered import cache_folder
from models.ddpm.sampler import Sampler
from pipelines.ddpm.drawing import Drawing, conditions_from, drawing_of
from pipelines.ddpm.model import Model, Parts, open_model, source_of
from pipelines.ddpm.options import ScoreConfig
from pipelines.ddpm.real import real_data
from pipelines.ddpm.sample_sets import AsTheyAre, find_samples, first_size, load_images
from pipelines.ddpm.scoring import NOVELTY_IMAGES
from pipelines.report import claim_report

MORE_FILES = ("reference_stats.npz", "sample_stats.npz", "nearest.png")  # beside eval.json and report.png
DECODED_SAMPLES = ".decoded-samples"  # in the output folder, until the end: the cache would keep every set for ever


class Files(NamedTuple):
    """Where the scores go."""

    folder: Path
    outputs: Outputs
    outdated: list[Path]  # of an earlier evaluation, which this one may not write again


@dataclass(frozen=True)
class ToScore:
    """A source of samples, with all that its scores depend on."""

    draw: Callable[[range], Tensor]  # indices to uint8 (B, C, H, W)
    count: int | None  # None leaves it to the feature networks
    about: dict[str, str]  # for eval.json
    identity: Any  # tells these samples from any others
    model: Model | None
    real: ImageData  # empty if a file of statistics is all there is
    training_data: ImageData
    stats_images: ImageSet | None  # those in ADM's reference batch
    files: Files
    cache: Path

    @property
    def why_no_bound(self) -> str | None:
        """None if the variational bound can be computed."""
        if self.model is None:
            return "it needs a model, not --samples"
        if not self.model.is_plain_ddpm:
            return "it is for a DDPM of pixels, with at most a class as its condition"
        if self.model.parts.sampler is not Sampler:
            return f"it is a DDPM's, and this script samples with {self.model.parts.sampler.__name__}"
        return "it needs at least 2 test images; see --data-dir" if len(self.real.test) < 2 else None


@contextmanager
def open_samples(cfg: ScoreConfig, world: World, parts: Parts, is_sweep: bool = False) -> Iterator[ToScore]:
    """Claim the output files, and load the data. Use on all ranks."""
    if cfg.stats:
        must_exist(cfg.stats, "--stats")
    if cfg.samples is None:
        yield _model(cfg, world, parts, is_sweep)
        return
    output = cfg.output or Path("runs/scores") / cfg.samples.resolve().stem
    against = cfg.data_dir or cfg.stats
    if cfg.checkpoint:
        raise InputError("give --samples or --checkpoint, not both")
    if against is None:
        raise InputError("--samples needs something to compare with: give --data-dir or --stats")
    source = find_samples(cfg.samples)
    files = _claim(cfg, output, (cfg.samples, against), world)
    try:
        yield _given_samples(cfg, name_of(cfg.samples), source, files, world)
    finally:
        if world.is_main and not cfg.dry_run:
            shutil.rmtree(output / DECODED_SAMPLES, ignore_errors=True)


def _model(cfg: ScoreConfig, world: World, parts: Parts, is_sweep: bool) -> ToScore:
    model, output = open_model(cfg, ".", parts, world)
    if model.condition_shape is None:  # wrong flags are refused before the data is loaded
        drawing, about = drawing_to_score(cfg, model, None, world)

    trained_on = DataSpec.of(model.training)
    data_dir = cfg.data_dir or trained_on.data_dir
    has_data = bool(data_dir or trained_on.builtin_data)
    described = data_dir or ("the built-in data" if has_data else cfg.stats) or ""
    files = _claim(cfg, output, (source_of(model, cfg), described), world)

    cache = cache_folder(cfg.cache_dir or trained_on.cache_dir)
    channels, height, width = model.pixel_shape
    stats_images = _images_beside_statistics(cfg, (height, width, channels), cache)
    if has_data or not cfg.stats or is_sweep or model.condition_shape is not None:
        real = real_data(cfg, model, cfg.data_dir, world)
        if real.validates_on_test and world.is_main and "best.pt" in model.origin:
            warn("this run chose its best.pt on these test images: to report, give its last checkpoint instead")
    else:
        real = _stand_in(cfg.stats, stats_images, (height, width, channels))
    if is_sweep:
        real = with_images_to_choose_on(real)
    if model.condition_shape is not None:
        drawing, about = drawing_to_score(cfg, model, real, world)
    return ToScore(
        draw=drawing,
        count=cfg.count,
        about=about,
        identity=(model.identity, real.test.cached.checksum, len(real.test)),
        model=model,
        real=real,
        training_data=real if cfg.only == "bound" else _training_data(cfg, model, real, world),
        stats_images=stats_images,
        files=files,
        cache=cache,
    )


def drawing_to_score(
    cfg: ScoreConfig, model: Model, real: ImageData | None, world: World
) -> tuple[Drawing, dict[str, str]]:
    """The samples, and what eval.json says about them. A script's own condition comes from `real`'s test split."""
    about = {"weights": model.origin}
    conditions = None
    if model.condition_shape is not None and real is not None:
        images = real.test.subset(cfg.count or len(real.test))
        order = shuffled(len(images), "conditions").numpy()  # files often come sorted, and the first ones are shown
        conditions = conditions_from(replace(images, rows=images.rows[order]), model)
        about["conditions"] = f"those of {len(images):,} {real.test_name} images of {real.name}, in turn"
    # The bound takes either variance, and a sampler that skips steps does not.
    drawing = drawing_of(model, replace(cfg, variance=None) if cfg.only == "bound" else cfg, world, conditions)
    if cfg.only != "bound":
        about["sampler"] = str(drawing)
    return drawing, about


def with_images_to_choose_on(real: ImageData) -> ImageData:
    """`real`, with held-out images that are not among its test images."""
    if real.held_out is real.test:
        order = shuffled(len(real.test), "halves").numpy()
        held_out, test = (replace(real.test, rows=np.sort(real.test.rows[half])) for half in np.array_split(order, 2))
        real = replace(real, held_out=held_out, test=test)
    if min(len(real.held_out), len(real.test)) < 2:
        raise InputError(
            f"a sweep chooses on validation images and reports on others, and {real.name} has {len(real.held_out)} and"
            f" {len(real.test)}: give a --data-dir with both"
        )
    return real


def _training_data(cfg: ScoreConfig, model: Model, real: ImageData, world: World) -> ImageData:
    """What the model was trained on, to look for copies in. If that cannot be had, `real` stands in."""
    if not (cfg.data_dir and model.training):
        return real
    try:
        return real_data(cfg, model, None, world)
    except InputError as error:
        warn(f"{cfg.data_dir} stands in for the training images ({error})")
        return real


def _given_samples(cfg: ScoreConfig, name: str, source: Source, files: Files, world: World) -> ToScore:
    height, width = first_size(source)
    height = cfg.image_size or height
    width = cfg.image_width or cfg.image_size or width
    real = None
    if cfg.data_dir:
        # Grey data stays grey for samples that look it, even if they were saved with three channels.
        spec = DataSpec(cfg.data_dir, skip_unreadable=cfg.skip_unreadable, cache_dir=cfg.cache_dir, only_to_score=True)
        real = spec.load(height, None if starts_grey(source) else 3, None if width == height else width)
    shape = (height, width, real.channels if real else 3)
    cache = cache_folder(cfg.cache_dir)
    stats_images = _images_beside_statistics(cfg, shape, cache)
    real = real or _stand_in(cfg.stats, stats_images, shape)

    resizes = cfg.image_size or cfg.image_width
    prepare: Prepare = Preparation(height, shape[2], width=width) if resizes else AsTheyAre(shape)
    samples = load_images("samples", source, prepare, files.folder / DECODED_SAMPLES, cfg.skip_unreadable)
    if cfg.count and cfg.count > len(samples):
        raise InputError(f"--count is {cfg.count:,}, and {cfg.samples} holds {len(samples):,} samples")
    samples = samples.subset(cfg.count or len(samples))
    if len(samples) > NOVELTY_IMAGES:  # the first ones stand for all, and files often come sorted by class
        samples = replace(samples, rows=samples.rows[shuffled(len(samples), "samples").numpy()])
    return ToScore(
        draw=samples.__getitem__,
        count=len(samples),
        about={"samples": name},
        identity=samples.cached.checksum,
        model=None,
        real=real,
        training_data=real,
        stats_images=stats_images,
        files=files,
        cache=cache,
    )


def _claim(cfg: ScoreConfig, output: Path, sources: Sources, world: World) -> Files:
    """The report, and those of the MORE_FILES that are this evaluation's to replace."""
    more_files = [output / name for name in MORE_FILES]
    if cfg.only == "bound":
        more_files = written_from(sources, more_files)
    outputs = claim_report(output, sources, cfg, world, dict.fromkeys(more_files, sources))
    stats = cfg.stats and cfg.stats.resolve()  # perhaps the last evaluation's, which this one needs
    if stats == (output / "sample_stats.npz").resolve():
        raise InputError(f"--stats {cfg.stats} would be replaced by these samples' statistics: choose another --output")
    return Files(output, outputs, [file for file in more_files if file.resolve() != stats])


def _images_beside_statistics(cfg: ScoreConfig, shape: tuple[int, int, int], cache: Path) -> ImageSet | None:
    """ADM's reference batches hold the whole data set's statistics, and 10,000 images for precision and recall."""
    if cfg.stats is None or "arr_0" not in npz_keys(cfg.stats):
        return None
    source = detect_layout(cfg.stats).splits["train"]
    height, width, _ = shape
    their_height, their_width = first_size(source)
    if (their_height, their_width) != (height, width):
        raise InputError(f"{cfg.stats} describes images of {their_width} x {their_height}, not {width} x {height}")
    return load_images("reference", source, AsTheyAre(shape), cache, skip_unreadable=False)


def _stand_in(stats: Path | None, images: ImageSet | None, shape: tuple[int, int, int]) -> ImageData:
    """For the real data, when there is only a file of statistics: its images, or none."""
    nothing = ImageSet(Cached(np.empty((0, *shape), np.uint8), None, ""), np.arange(0))
    return ImageData(
        stats.name if stats else "nothing", nothing if images is None else images, nothing, nothing, (), shape[2]
    )
