"""The `evaluate` command: score a model or a set of samples, and write eval.json, report.png and nearest.png."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch.nn.functional as F

from common.errors import InputError
from common.journal import Once, every_time, journal
from common.world import World
from data.image_sets.dataset import ImageSet
from data.images.grids import grid
from models.ddpm.diffusion import to_pixels
from pipelines.ddpm.decoding import DecodedPixels
from pipelines.ddpm.drawing import Drawing
from pipelines.ddpm.features import FeatureNet, load_feature_net, write_statistics
from pipelines.ddpm.likelihood import measure_likelihood
from pipelines.ddpm.memorisation import closest_pairs
from pipelines.ddpm.model import Parts
from pipelines.ddpm.options import EvaluateConfig, ScoreConfig
from pipelines.ddpm.report import bits_plots, score_table, strips, write_nearest_sheet
from pipelines.ddpm.scoring import Scored, Scorer
from pipelines.ddpm.sweep import check_choices, show_sweep, sweep, sweep_table
from pipelines.ddpm.to_score import ToScore, open_samples
from pipelines.report import Row, loss_plots, write_report

FID_SAMPLES = 50_000  # as in papers
OTHER_SAMPLES = 1000


def write_scores(flags: EvaluateConfig, world: World, parts: Parts) -> None:
    """Score samples against real images, and a model's bound on test images, each beside its baselines."""
    choices = flags.choices()
    is_sweep = len(choices) > 1
    if is_sweep and (flags.samples or flags.only == "bound"):
        raise InputError("a sweep compares a model's samples: leave out --samples and --only bound, or give one value")
    if is_sweep:  # so that it reports on the test split
        choices = [replace(choice, against=choice.against or "held-out") for choice in choices]
    cfg = choices[0]

    with open_samples(cfg, world, parts, is_sweep) as to_score:
        if is_sweep:
            check_choices(choices, to_score, world)
        output, outputs, outdated = to_score.files
        nets = _feature_nets(cfg, to_score, world)
        as_in_papers = any(net.as_in_papers for net in nets)
        count = to_score.count or (FID_SAMPLES if as_in_papers or not nets else OTHER_SAMPLES)
        bounds = cfg.only != "samples" and to_score.why_no_bound is None
        if cfg.only == "bound" and not bounds:
            raise InputError(f"there is no bound to compute: {to_score.why_no_bound}")

        plan = [f"{count:,} samples on {' and '.join(net.name for net in nets)} features"] if nets else []
        plan += [f"first {len(choices)} combinations on the validation images"] if is_sweep else []
        plan += [f"the bound on {min(count, len(to_score.real.test)):,} images"] if bounds else []
        world.print(f"{to_score.real}\n{'; '.join(plan)}, {world}: {output / 'report.png'}")
        if cfg.dry_run:
            return

        world.from_main(lambda: outputs.discard(outdated))
        result: dict[str, Any] = {"version": 1, **to_score.about, "seed": cfg.seed, "scores": {}, "conventions": {}}
        scored: dict[str, Scored] = {}
        with ExitStack() as journals:  # each lasts until both parts are done

            def new_journal(*depends_on: Any) -> Once:
                return journals.enter_context(journal(output, cfg, world, to_score.identity, *depends_on))

            if is_sweep:
                cfg, to_score, result["sweep"] = sweep(choices, to_score, nets[0], count, world, new_journal)
                result |= to_score.about
            if nets:
                once = new_journal([net.identity for net in nets])
                scored, summary = _score_samples(cfg, to_score, nets, count, world, once)
                result |= summary
            if bounds and to_score.model is not None:
                once = new_journal(to_score.real.metadata, to_score.real.test.cached.checksum)
                result["likelihood"] = measure_likelihood(cfg, to_score.model, to_score.real, count, world, once)
    if not world.is_main:
        return

    run_dir = to_score.model.run_dir if to_score.model else None
    table = score_table(result)
    plots = loss_plots(run_dir) + bits_plots(result)
    if is_sweep:
        table = f"{sweep_table(result['sweep'])}\n{table}"
        plots.append(partial(show_sweep, summary=result["sweep"]))
    write_report(outputs, output, result, table, _condition_strip(to_score, scored) + strips(scored), plots)


def _condition_strip(to_score: ToScore, scored: dict[str, Scored]) -> list[Row]:
    """The samples' conditions, if they are pictures."""
    if not (scored and isinstance(to_score.draw, Drawing)):
        return []
    samples = scored["model"].images
    conditions = to_score.draw.conditions(range(len(samples)))
    if conditions is None or conditions.ndim != 4 or conditions.shape[1] not in (1, 3) or to_score.draw.decoder.decode:
        return []
    enlarged = F.interpolate(conditions.float(), samples.shape[2:])
    return [[("their conditions", grid(to_pixels(enlarged), 16))]]


def _feature_nets(cfg: ScoreConfig, to_score: ToScore, world: World) -> list[FeatureNet]:
    """--feature-weights belongs to the first."""
    if cfg.only == "bound":
        return []
    first, *others = [name.strip() for name in cfg.features.split(",")]
    if others and not len(to_score.real.train):
        raise InputError(f"--stats is for {first}, and {others[0]} needs real images: give --data-dir")
    nets = [load_feature_net(first, cfg.feature_weights, to_score.real, world)]
    return nets + [load_feature_net(name, None, to_score.real, world) for name in others]


def _score_samples(
    cfg: ScoreConfig, to_score: ToScore, nets: list[FeatureNet], count: int, world: World, once: Once
) -> tuple[dict[str, Scored], dict[str, Any]]:
    """The first network's results, and eval.json's part about all. Writes the statistics and the sheet of copies."""
    real = to_score.real
    seen = to_score.training_data.train
    draw = to_score.draw
    if len(nets) > 1:  # keep the images, not their features, so that each is drawn only once
        draw = once(draw) if to_score.model else draw
        once = every_time

    def score_with(net: FeatureNet) -> tuple[dict[str, Scored], dict[str, Any]]:
        is_first = net is nets[0]
        against = cfg.against or ("train" if net.as_in_papers or len(real.test) < 2 else "held-out")
        stats = cfg.stats if is_first else None
        novelty = is_first and not _needs_decoding(seen)
        scorer = Scorer(
            net, real, seen, against, stats, to_score.cache, cfg.batch_size, world, to_score.stats_images, novelty
        )
        scored = {"model": scorer.score(draw, count, f"{net.name} features", once), **scorer.baselines(count)}
        if is_first:
            _write_more_files(to_score, scorer, scored["model"], world)
        return scored, scorer.summary(scored)

    scored, summary = score_with(nets[0])
    summary["training_images"] = to_score.training_data.name
    if len(nets) > 1:
        summary["other_networks"] = [score_with(net)[1] for net in nets[1:]]
    return scored, summary


def _needs_decoding(images: ImageSet) -> bool:
    """The search for copies would decode all of them, several times."""
    pixels = images.cached.pixels
    return isinstance(pixels, DecodedPixels) and pixels.decoder.decode is not None


def _write_more_files(to_score: ToScore, scorer: Scorer, samples: Scored, world: World) -> None:
    output, outputs, _ = to_score.files
    if scorer.novelty and samples.first_images is not None:
        closest = closest_pairs(scorer.seen, samples.first_images, world)
        if world.is_main:
            looked_up = len(samples.first_images)
            write_nearest_sheet(output / "nearest.png", closest, looked_up, scorer.unseen_distances, outputs.open)
    if world.is_main:
        write_statistics(output / "reference_stats.npz", scorer.statistics, scorer.net, scorer.image_size, outputs.open)
        write_statistics(output / "sample_stats.npz", samples.statistics, scorer.net, scorer.image_size, outputs.open)
