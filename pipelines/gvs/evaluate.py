"""The `evaluate` command: score a model on unseen scenes, and write eval.json and report.png."""

from dataclasses import fields
from pathlib import Path

from common.errors import InputError, counted
from common.journal import journal
from common.runtime import reading
from common.world import World
from data.gvs.dataset import DataSpec, SceneSet, load_scenes
from data.gvs.splits import spread
from pipelines.gvs.features import is_downloaded, load_perceptual
from pipelines.gvs.model import Model, open_model
from pipelines.gvs.options import Data, EvaluateConfig
from pipelines.gvs.scoring import CONVENTIONS, Baselines, outcomes, summary
from pipelines.loading import Parts, is_training_data
from pipelines.report import Column, claim_report, loss_plots, table_of, write_report

AUTO_FEATURES = "resnet18.a1_in1k"
COLUMNS = {
    "psnr": Column("PSNR", ".2f"),
    "ssim": Column("SSIM", ".3f"),
    "miou": Column("mIoU", ".3f"),
    "accuracy": Column("accuracy", ".3f"),
    "disparity": Column("disparity", ".3f"),
    "perceptual": Column("percept.", ".3f"),
    "frechet": Column("Frechet", ".1f"),
}


def write_scores(cfg: EvaluateConfig, world: World, parts: Parts) -> None:
    """Score photos, labels and disparity on unseen scenes, each beside its trivial baseline."""
    model = open_model(cfg, world, parts)
    feature_name = cfg.features
    if feature_name == "auto":
        feature_name = AUTO_FEATURES if cfg.feature_weights or is_downloaded(AUTO_FEATURES) else None
    feature_net = None
    if feature_name:
        feature_net = load_perceptual(feature_name, cfg.feature_weights, "see --features").to(world.device)

    data = _data_to_score(cfg, model, world)
    split = data.test if cfg.split == "test" else data.val
    if not split:
        raise InputError(f"the data has no {cfg.split} scenes: put some in a folder named test")
    scenes = spread(split, cfg.count or len(split))
    output = cfg.output or model.run_dir or Path()
    trained_on = model.training.get("data_dir")  # an export keeps no paths
    data_source = cfg.data_dir or (Path(trained_on) if trained_on else "the made-up streets")
    sources = (model.run_dir or model.path, data_source, cfg.split)
    outputs = claim_report(output, sources, cfg, world)
    scored = counted(len(scenes), f"{cfg.split} scene")
    world.print(f"{scored} of {data_source}, by {model.origin}, {world}: {output / 'report.png'}")
    if cfg.dry_run:
        return

    baselines = Baselines(data.train or scenes, data.reader)
    files = [Path(name) for scene in scenes for shot in scene.shots for name in shot.files]
    with journal(output, cfg, world, model.net.state_dict(), files, data.checksum(), data.reader, feature_name) as once:
        results = outcomes(model.net, model.paints, scenes, data.reader, world, baselines, feature_net, once)
    if not world.is_main:
        return

    scores = summary(results, feature_name or "")
    result = {
        "version": 1,
        "weights": model.origin,
        "size": model.net.arch.size,
        "split": cfg.split,
        "conventions": CONVENTIONS,
        "scores": scores,
        "items": [{"scene": scene.name, **outcome.scores} for scene, outcome in zip(scenes, results, strict=True)],
    }
    rows = [list(outcome.pictures.items()) for outcome in results if outcome.pictures]
    write_report(outputs, output, result, _score_table(scores), rows, loss_plots(model.run_dir), model.origin)
    if feature_net is None:
        print(f"No Frechet distance: --features {AUTO_FEATURES} adds one.")


def _score_table(scores: dict[str, dict[str, float]]) -> str:
    """A line for each method. A score's name may end in that of its feature network."""
    rows = {method: {name.partition("_")[0]: value for name, value in row.items()} for method, row in scores.items()}
    return table_of(rows, {name: column for name, column in COLUMNS.items() if name in rows["ours"]})


def _data_to_score(cfg: EvaluateConfig, model: Model, world: World) -> SceneSet:
    """The model's training data, or else --data-dir, read as in training."""
    settings = {spec.name: model.training[spec.name] for spec in fields(DataSpec) if spec.name in model.training}
    settings |= {"classes": cfg.classes, "num_classes": None}
    if cfg.data_dir and not is_training_data(cfg.data_dir, model.training):
        settings |= {"data_dir": cfg.data_dir, "dataset": "auto", "train_ids": False, "skip_unreadable": False}
    else:
        reading.settings.as_in_training(cfg, model.training)
    settings |= {name: True for name in ("train_ids", "skip_unreadable") if getattr(cfg, name)}
    overrule = model.training["classes"] is not None
    data = load_scenes(Data(**settings), world, model.classes, overrule, check_test=cfg.split == "test")
    model.check_classes(data.reader.classes)
    return data
