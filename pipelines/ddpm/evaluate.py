"""The `evaluate` command: score a model's samples, and write eval.json and report.png."""

from functools import partial

from common.errors import InputError, warn
from common.files import make_folder, write_json
from common.journal import journal
from common.logger import read_metrics
from common.world import World
from data.image_cache import cache_folder
from data.image_sets import DataSpec, ImageData
from pipelines.ddpm.apply import build_sampler, draw_samples, real_data
from pipelines.ddpm.checkpoint import Model, Parts, open_model, source_of
from pipelines.ddpm.features import load_feature_net, write_statistics
from pipelines.ddpm.options import EvaluateConfig
from pipelines.ddpm.report import score_table, write_report
from pipelines.ddpm.scoring import Scorer
from pipelines.outputs import claim_report

FID_SAMPLES = 50_000  # as in papers
OTHER_SAMPLES = 1000


def write_scores(cfg: EvaluateConfig, world: World, parts: Parts) -> None:
    """Score samples against real images, beside a fitted Gaussian and other real images."""
    model, output = open_model(cfg, ".", parts, world)
    sampler = build_sampler(cfg, model, world)
    data_dir = cfg.data_dir or DataSpec.of(model.training).data_dir
    sources = (source_of(model, cfg), data_dir or "the built-in data")
    statistics = [output / name for name in ("reference_stats.npz", "sample_stats.npz")]
    claim_report(output, sources, [data_dir.name if data_dir else ""], cfg, world, dict.fromkeys(statistics, sources))

    real = real_data(cfg, model, cfg.data_dir)
    training_data = _training_data(cfg, model, real)
    feature_net = load_feature_net(cfg.features, cfg.feature_weights, real, world)

    is_fid = feature_net.name == "inception"
    count = cfg.count or (FID_SAMPLES if is_fid else OTHER_SAMPLES)
    against = cfg.against or ("train" if is_fid or len(real.held_out) < 2 else "held-out")
    world.print(f"{real}\n{count:,} samples on {feature_net.name} features, {world}: {output / 'report.png'}")
    if cfg.dry_run:
        return

    make_folder(output)
    cache = cache_folder(cfg.cache_dir or DataSpec.of(model.training).cache_dir)
    scorer = Scorer(feature_net, real, training_data.train, against, cfg.stats, cache, cfg.batch_size, world)
    draw = partial(draw_samples, sampler, model.arch, cfg.seed, world, label=cfg.label)
    with journal(output, cfg, world, model.identity, feature_net.identity) as once:
        scored = {"model": scorer.score(draw, count, "sampling", once), **scorer.baselines(count)}
    if not world.is_main:
        return

    result = {
        "version": 1,
        "weights": model.origin,
        "sampler": f"{sampler}, guidance {cfg.guidance}" if model.arch.classes else str(sampler),
        "seed": cfg.seed,
        "training_images": training_data.name,
        **scorer.summary(scored),
    }
    metrics = read_metrics(model.run_dir) if model.run_dir else []
    write_json(output / "eval.json", result)
    write_statistics(output / "reference_stats.npz", scorer.statistics)
    write_statistics(output / "sample_stats.npz", scored["model"].statistics)
    write_report(output / "report.png", result, scored, metrics)
    print(score_table(result))


def _training_data(cfg: EvaluateConfig, model: Model, real: ImageData) -> ImageData:
    """What the model was trained on, to look for copies in. If that cannot be had, `real` stands in."""
    if not (cfg.data_dir and model.training):
        return real
    try:
        return real_data(cfg, model, None)
    except InputError as error:
        warn(f"{cfg.data_dir} stands in for the training images ({error})")
        return real
