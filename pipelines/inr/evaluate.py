"""The `evaluate` command: encode, decode and score beside other codecs, and write eval.json and report.png."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.checkpoint_file import checkpoint_name, run_checkpoints, run_of
from common.errors import InputError, counted
from common.journal import journal
from common.runtime import reading
from common.world import World
from data.inr.pictures import Choice, Picture, pictures_to_score
from data.inr.signal_sets import signals_to_score
from pipelines.inr.apply import encode_tasks
from pipelines.inr.encode import open_model
from pipelines.inr.files import planned_files, tasks_of
from pipelines.inr.model import Parts, PriorFile, load_prior, reading_for, training_config
from pipelines.inr.options import EvaluateConfig, chosen
from pipelines.inr.published import read_published
from pipelines.inr.report import SHOWN, compare, score_table, show_rate_curves, summary
from pipelines.inr.two_scripts import prior_check
from pipelines.loading import is_training_data
from pipelines.report import Plot, claim_report, loss_plots, write_report

FROM_RECORD = ("source", "size", "bytes", "bpp", "encode_seconds")  # what eval.json takes from a file's record


def write_scores(cfg: EvaluateConfig, world: World, parts: Parts) -> None:
    """Encode images, decode the files, and score them beside the usual codecs and a linear model at equal size."""
    check_script = prior_check(cfg, world)
    file = open_model(cfg, parts, check_script)
    files = {file.model: file}
    if cfg.beside and cfg.quality:
        raise InputError("--beside scores two priors at the same sizes: give --bpp or --bytes, not --quality")
    if cfg.beside:
        other = load_prior(cfg.beside, parts, check_script)
        if reading_for(other.prior) != reading_for(file.prior):
            raise InputError(f"--beside {cfg.beside} is a prior for another kind of signal")
        files[other.model if other.model != file.model else "other"] = other

    output = cfg.folder(".")
    pictures = list(chosen(cfg, _pictures(cfg, file, world)))
    published = read_published(cfg.published, [picture.stem for picture in pictures], world) if cfg.published else {}
    rates = _rates(cfg)
    tasks = {}  # by rate, then by picture, then by model
    for rate, (size, bpp, quality) in rates.items():
        tasks[rate] = [tasks_of(picture, files, size, bpp, output, rate, quality) for picture in pictures]
    all_tasks = [task for by_picture in tasks.values() for by_model in by_picture for task in by_model.values()]
    plan = planned_files(all_tasks, with_decoded=True)
    sources = (run_of(cfg.source) or cfg.source, cfg.data_dir or "the held-out images")
    outputs = claim_report(output, sources, cfg, world, plan)
    noun = "image" if pictures[0].kind == "picture" else pictures[0].kind
    world.print(f"{counted(len(pictures), noun)} at {', '.join(rates)}, {world}: {output / 'report.png'}")
    if cfg.dry_run:
        return

    records = {}
    for rate in rates:
        for model in files:
            own_tasks = [by_model[model] for by_model in tasks[rate]]
            records[rate, model] = encode_tasks(own_tasks, files[model].prior, cfg, outputs, world)

    def score_picture(index: int) -> tuple[list[dict[str, Any]], dict[str, Any], dict[str, Tensor]]:
        """The picture's entries in eval.json, the other codecs' curves, and its crops for the report."""
        by_rate = [tasks[rate][index] for rate in rates]
        items, curves, panels = compare(by_rate, files, outputs, index < SHOWN, cfg)
        for rate, item in zip(rates, items, strict=True):
            record = records[rate, file.model][index]
            item["rate"] = rate
            item |= {key: record[key] for key in FROM_RECORD}
        return items, curves, {title: torch.from_numpy(panel) for title, panel in panels.items()}

    encoded = [(record["key"], record["sha256"]) for of_one_rate in records.values() for record in of_one_rate]
    with journal(output, cfg, world, encoded) as once:
        results = world.map_items(once(score_picture), range(len(pictures)), "baselines")
    items, curves, panels = zip(*results, strict=True)
    if not world.is_main:
        return

    result = {
        "version": 1,
        "prior": {
            "source": checkpoint_name(cfg.source),
            "fingerprint": file.prior.fingerprint.hex(),
            "bytes": len(file.to_bytes()),
        },
        "encoder": {"effort": cfg.chosen_effort, "a_star": cfg.a_star, "on": str(world)},
        "avif_speed": cfg.avif_speed,
        "at_fixed_quality": bool(cfg.quality),
        "published": published,
        **summary([item for by_rate in items for item in by_rate], curves),
    }
    rows = [list(row.items()) for row in panels[:SHOWN]]
    plots: list[Plot] = [partial(show_rate_curves, result=result), *loss_plots(cfg.source)]
    write_report(outputs, output, result, score_table(result), rows, plots)


def _pictures(cfg: EvaluateConfig, file: PriorFile, world: World) -> list[Picture]:
    """Those of --data-dir, or else those that training held out."""
    training = file.training or {}
    if not training and (run_checkpoints(cfg.source) or not cfg.data_dir):
        training = training_config(cfg.source)
    how = reading_for(file.prior, frame=cfg.frame, as_rgb=cfg.as_rgb, for_scores=True)
    is_new = cfg.data_dir is not None and not is_training_data(cfg.data_dir, training)
    data_dir = cfg.data_dir if is_new else Path(training["data_dir"]) if training["data_dir"] else None
    held_out = None if is_new else training["val_images"]
    if how.axes:
        return signals_to_score(data_dir, cfg.count, how, world, held_out, cfg.skip_unreadable)
    if not is_new:
        reading.settings.as_in_training(cfg, training)
    choice = None if is_new else Choice.of(training)
    return pictures_to_score(data_dir, cfg.count, how, world, held_out, choice, cfg.skip_unreadable)


def _rates(cfg: EvaluateConfig) -> dict[str, tuple[int | None, float | None, int | None]]:
    """(bytes, bpp, quality) of each rate to score at, by its name."""
    if cfg.bytes:
        return {f"{size} bytes": (size, None, None) for size in cfg.bytes}
    if cfg.bpp:
        return {f"{bpp:g} bpp": (None, bpp, None) for bpp in cfg.bpp}
    if cfg.quality:
        return {f"quality {quality}": (None, None, quality) for quality in cfg.quality}
    return {"own rate": (None, None, None)}
