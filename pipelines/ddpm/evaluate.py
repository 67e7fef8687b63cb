"""The `evaluate` command: score a model or a set of samples, and write eval.json, report.png and nearest.png."""

from contextlib import ExitStack
from typing import Any

from common.errors import InputError
from common.journal import Once, every_time, journal
from common.logger import read_metrics
from common.outputs import discard
from common.runtime.files import write_json
from common.world import World
from pipelines.ddpm.checkpoint import Parts
from pipelines.ddpm.features import FeatureNet, load_feature_net, write_statistics
from pipelines.ddpm.likelihood import measure_likelihood
from pipelines.ddpm.memorisation import closest_pairs
from pipelines.ddpm.options import EvaluateConfig
from pipelines.ddpm.report import score_table, write_nearest_sheet, write_report
from pipelines.ddpm.scoring import Scored, Scorer
from pipelines.ddpm.subject import Subject, open_subject

FID_SAMPLES = 50_000  # as in papers
OTHER_SAMPLES = 1000


def write_scores(cfg: EvaluateConfig, world: World, parts: Parts) -> None:
    """Score samples against real images, and a model's bound on test images, each beside its baselines."""
    with open_subject(cfg, world, parts) as subject:
        nets = _feature_nets(cfg, subject, world)
        as_in_papers = any(net.as_in_papers for net in nets)
        count = subject.count or (FID_SAMPLES if as_in_papers or not nets else OTHER_SAMPLES)
        bounds = cfg.only != "samples" and subject.why_no_bound is None
        if cfg.only == "bound" and not bounds:
            raise InputError(f"there is no bound to compute: {subject.why_no_bound}")

        plan = [f"{count:,} samples on {' and '.join(net.name for net in nets)} features"] if nets else []
        plan += [f"the bound on {min(count, len(subject.real.test)):,} images"] if bounds else []
        world.print(f"{subject.real}\n{'; '.join(plan)}, {world}: {subject.output / 'report.png'}")
        if cfg.dry_run:
            return

        world.from_main(lambda: discard(subject.outdated))
        result: dict[str, Any] = {"version": 1, **subject.about, "seed": cfg.seed, "scores": {}, "conventions": {}}
        scored: dict[str, Scored] = {}
        with ExitStack() as journals:  # each lasts until both parts are done

            def new_journal(*depends_on: Any) -> Once:
                return journals.enter_context(journal(subject.output, cfg, world, subject.identity, *depends_on))

            if nets:
                once = new_journal([net.identity for net in nets])
                scored, summary = _score_samples(cfg, subject, nets, count, world, once)
                result |= summary
            if bounds and subject.model is not None:
                once = new_journal(subject.real.metadata, subject.real.test.cached.checksum)
                result["likelihood"] = measure_likelihood(cfg, subject.model, subject.real, count, world, once)
    if not world.is_main:
        return

    run_dir = subject.model and subject.model.run_dir
    write_json(subject.output / "eval.json", result)
    write_report(subject.output / "report.png", result, scored, read_metrics(run_dir) if run_dir else [])
    print(score_table(result))


def _feature_nets(cfg: EvaluateConfig, subject: Subject, world: World) -> list[FeatureNet]:
    """--feature-weights belongs to the first."""
    if cfg.only == "bound":
        return []
    first, *others = [name.strip() for name in cfg.features.split(",")]
    if others and not len(subject.real.train):
        raise InputError(f"--stats is for {first}, and {others[0]} needs real images: give --data-dir")
    nets = [load_feature_net(first, cfg.feature_weights, subject.real, world)]
    return nets + [load_feature_net(name, None, subject.real, world) for name in others]


def _score_samples(
    cfg: EvaluateConfig, subject: Subject, nets: list[FeatureNet], count: int, world: World, once: Once
) -> tuple[dict[str, Scored], dict[str, Any]]:
    """The first network's results, and eval.json's part about all. Writes the statistics and the sheet of copies."""
    real = subject.real
    seen = subject.training_data.train
    draw = subject.draw
    if len(nets) > 1:  # keep the images, not their features, so that each is drawn only once
        draw = once(draw) if subject.model else draw
        once = every_time

    def score_with(net: FeatureNet) -> tuple[dict[str, Scored], dict[str, Any]]:
        is_first = net is nets[0]
        against = cfg.against or ("train" if net.as_in_papers or len(real.test) < 2 else "held-out")
        stats = cfg.stats if is_first else None
        scorer = Scorer(
            net, real, seen, against, stats, subject.cache, cfg.batch_size, world, subject.stats_images, is_first
        )
        scored = {"model": scorer.score(draw, count, f"{net.name} features", once), **scorer.baselines(count)}
        if is_first:
            _write_more_files(subject, scorer, scored["model"], world)
        return scored, scorer.summary(scored)

    scored, summary = score_with(nets[0])
    summary["training_images"] = subject.training_data.name
    if len(nets) > 1:
        summary["other_networks"] = [score_with(net)[1] for net in nets[1:]]
    return scored, summary


def _write_more_files(subject: Subject, scorer: Scorer, samples: Scored, world: World) -> None:
    if scorer.novelty and samples.first_images is not None:
        closest = closest_pairs(scorer.seen, samples.first_images, world)
        if world.is_main:
            looked_up = len(samples.first_images)
            write_nearest_sheet(subject.output / "nearest.png", closest, looked_up, scorer.unseen_distances)
    if world.is_main:
        write_statistics(subject.output / "reference_stats.npz", scorer.statistics, scorer.net, scorer.image_size)
        write_statistics(subject.output / "sample_stats.npz", samples.statistics, scorer.net, scorer.image_size)
