"""The `evaluate` command: score a model or a set of samples, and write eval.json, report.png and nearest.png."""

from contextlib import ExitStack
from typing import Any

from common.errors import InputError
from common.journal import Once, every_time, journal
from common.world import World
from pipelines.ddpm.features import FeatureNet, load_feature_net, write_statistics
from pipelines.ddpm.likelihood import measure_likelihood
from pipelines.ddpm.memorisation import closest_pairs
from pipelines.ddpm.model import Parts
from pipelines.ddpm.options import EvaluateConfig
from pipelines.ddpm.report import bits_plots, score_table, strips, write_nearest_sheet
from pipelines.ddpm.scoring import Scored, Scorer
from pipelines.ddpm.to_score import ToScore, open_samples
from pipelines.report import loss_plots, write_report

FID_SAMPLES = 50_000  # as in papers
OTHER_SAMPLES = 1000


def write_scores(cfg: EvaluateConfig, world: World, parts: Parts) -> None:
    """Score samples against real images, and a model's bound on test images, each beside its baselines."""
    with open_samples(cfg, world, parts) as to_score:
        output, outputs, outdated = to_score.files
        nets = _feature_nets(cfg, to_score, world)
        as_in_papers = any(net.as_in_papers for net in nets)
        count = to_score.count or (FID_SAMPLES if as_in_papers or not nets else OTHER_SAMPLES)
        bounds = cfg.only != "samples" and to_score.why_no_bound is None
        if cfg.only == "bound" and not bounds:
            raise InputError(f"there is no bound to compute: {to_score.why_no_bound}")

        plan = [f"{count:,} samples on {' and '.join(net.name for net in nets)} features"] if nets else []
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
    write_report(outputs, output, result, score_table(result), strips(scored), loss_plots(run_dir) + bits_plots(result))


def _feature_nets(cfg: EvaluateConfig, to_score: ToScore, world: World) -> list[FeatureNet]:
    """--feature-weights belongs to the first."""
    if cfg.only == "bound":
        return []
    first, *others = [name.strip() for name in cfg.features.split(",")]
    if others and not len(to_score.real.train):
        raise InputError(f"--stats is for {first}, and {others[0]} needs real images: give --data-dir")
    nets = [load_feature_net(first, cfg.feature_weights, to_score.real, world)]
    return nets + [load_feature_net(name, None, to_score.real, world) for name in others]


def _score_samples(
    cfg: EvaluateConfig, to_score: ToScore, nets: list[FeatureNet], count: int, world: World, once: Once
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
        scorer = Scorer(
            net, real, seen, against, stats, to_score.cache, cfg.batch_size, world, to_score.stats_images, is_first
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
