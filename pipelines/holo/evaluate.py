"""The `evaluate` command: score the network beside the classical methods, and write eval.json and report.png."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch

from common.errors import InputError, counted
from common.journal import journal
from common.runtime import reading
from common.world import World
from data.holo.phase_files import add_records, read_records
from data.holo.photos import find_photos, split_photos
from data.images import check_images, open_rgb
from data.inputs import unique_stems
from pipelines.holo.apply import Pipeline, as_photo, check_encoding, open_pipeline
from pipelines.holo.files import plan_files, without_holograms
from pipelines.holo.methods import find_phase
from pipelines.holo.model import Model
from pipelines.holo.options import EvaluateConfig, MethodName
from pipelines.holo.report import SHOWN, picture_row, score_table, summary
from pipelines.loading import Parts, is_training_data
from pipelines.report import Row, claim_report, loss_plots, write_report


def write_scores(cfg: EvaluateConfig, world: World, parts: Parts) -> None:
    """Score the network beside the classical methods, on the 8-bit files that each would write."""
    needs_net = any(method.startswith("net") for method in cfg.methods or ["net"])
    pipeline = open_pipeline(cfg, needs_net, world, parts)
    model = pipeline.model
    encoding = cfg.encoding()
    check_encoding(pipeline.colours[0].levels, encoding, 0)

    benches = {colour.channel: colour.calibration.digest for colour in pipeline.colours if colour.calibration}
    every_method = [method for method in get_args(MethodName) if not (benches and method == "robust")]
    methods = list(dict.fromkeys(cfg.methods or every_method))
    fit = cfg.fit or (model.training["fit"] if model else "cover")
    run_dir = model.run_dir if model else None
    output = cfg.output or cfg.run_dir or run_dir or Path("holograms")
    skip_unreadable = cfg.skip_unreadable
    if model is None or (cfg.data_dir and not is_training_data(cfg.data_dir, model.training)):
        splits = find_photos(cfg.data_dir)
        files = without_holograms(splits.get("test") or splits.get("val") or splits["train"])
    else:
        reading.settings.as_in_training(cfg, model.training)
        skip_unreadable = skip_unreadable or model.training["skip_unreadable"]
        files = _unseen_photos(model)
    files = check_images(files[: cfg.count], world, skip_unreadable)
    stems = unique_stems(file.stem for file in files)

    planned = {}
    for method in methods if cfg.save_all else []:
        plan = partial(plan_files, output / method, files, stems, pipeline, method=method, fit=fit)
        planned[method] = world.from_main(plan)
        read_records(output / method)  # so that a foreign optics.json is refused before the work
    holograms = {path: sources for own in planned.values() for one in own for path, sources in one.plan.items()}
    weights = model.path if model else "no model"
    outputs = claim_report(output, (run_dir or weights, cfg.data_dir or "the held-out photos"), cfg, world, holograms)
    world.print(f"{counted(len(files), 'photo')} by {', '.join(methods)}, {world}: {output / 'report.png'}")
    if cfg.dry_run:
        return

    _warm_up(pipeline, methods)

    def score_photo(index: int) -> tuple[dict[str, dict[str, float]], list[Row], dict[str, Any]]:
        """Each method's scores, the photo's rows of the report, and each method's records for optics.json."""
        photo = open_rgb(files[index])
        scores = {}
        records = {}
        pictures = {"target": as_photo(dict(zip(pipeline.channels, pipeline.target(photo, fit), strict=True)))}
        ordinary = {"on an ordinary panel:": pictures["target"]}
        for method in methods:
            result = pipeline.generate(photo, method, fit=fit, encoding=encoding)
            scores[method] = result.scores | {"seconds": result.seconds}
            pictures[method] = result.photo
            if result.ordinary_photo is not None:
                ordinary[method] = result.ordinary_photo
            if method == methods[0]:
                pictures[f"phase, {method}"] = result.phase.flatten(0, -3)[:1] / 255
            if cfg.save_all:
                records[method] = planned[method][index].write(result, outputs)
        shown = [picture_row(pictures, scores, "psnr_amp")]
        if not benches:
            shown.append(picture_row(ordinary, scores, "psnr_ordinary"))
        return scores, shown if index < SHOWN // len(shown) else [], records

    with journal(output, cfg, world, pipeline.identity, files) as once:
        rows, panels, records = zip(*world.map_items(once(score_photo), range(len(files)), "photos"), strict=True)
    if not world.is_main:
        return

    if cfg.save_all:
        for method in methods:
            add_records(output / method, {name: one for of_photo in records for name, one in of_photo[method].items()})
    result = {
        "version": 1,
        "weights": {colour.channel: colour.model.origin if colour.model else None for colour in pipeline.colours},
        "optics": {colour.channel: asdict(colour.propagator.optics) for colour in pipeline.colours},
        "benches": benches,
        "settings": {
            "fit": fit,
            "tuned": cfg.tuned,
            "iterations": cfg.iterations or "default",
            "levels": cfg.levels and Path(cfg.levels).name,
            "frames": cfg.frames,
            "on": str(world),
        },
        **summary({method: [row[method] for row in rows] for method in methods}),
        "items": [{"file": file.name, **row} for file, row in zip(files, rows, strict=True)],
    }
    caption = f"{counted(len(files), 'photo')}, {world}"
    shown = [row for of_photo in panels for row in of_photo]
    write_report(outputs, output, result, score_table(result), shown, loss_plots(run_dir), caption, "antialiased")


def _unseen_photos(model: Model) -> list[Path]:
    """Of the model's own data: the test split, or else the photos that it validated on."""
    trained_on = model.training.get("data_dir")  # an export has none
    splits = split_photos(Path(trained_on) if trained_on else None, model.training["val_images"])
    files = splits.get("test") or splits["val"]
    if not set(files).difference(splits["train"]):
        raise InputError(f"{model.origin} was trained on all of its data: give --data-dir, with other photos")
    return files


def _warm_up(pipeline: Pipeline, methods: list[MethodName]) -> None:
    """A first call plans FFTs and picks kernels, which is no part of the time per frame."""
    white = torch.ones(pipeline.optics.roi, device=pipeline.world.device)
    for method in methods:
        for colour in pipeline.colours:
            find_phase(method, white, colour, replace(pipeline.cfg, iterations=1, settle=0), pipeline.world)
