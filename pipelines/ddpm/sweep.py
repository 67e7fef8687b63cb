"""Several guidances, average lengths and step counts in one `evaluate`, of which the validation images choose one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from common.config import flag
from common.journal import Once
from common.world import World
from models.similarity import statistics
from pipelines.ddpm.drawing import CHOOSING_SEED
from pipelines.ddpm.features import FeatureNet, cached_features, distance_from
from pipelines.ddpm.model import Model, open_model
from pipelines.ddpm.options import SWEPT, ScoreConfig
from pipelines.ddpm.to_score import ToScore, drawing_to_score
from pipelines.report import aligned

MOST_SAMPLES = 10_000  # of each combination


def check_choices(choices: list[ScoreConfig], to_score: ToScore, world: World) -> None:
    """Refuse a combination that cannot be drawn, before any is."""
    assert to_score.model is not None
    for cfg in choices:
        if cfg.ema_length == choices[0].ema_length:
            drawing_to_score(cfg, to_score.model, to_score.real, world)


def sweep(
    choices: list[ScoreConfig],
    to_score: ToScore,
    net: FeatureNet,
    count: int,
    world: World,
    new_journal: Callable[..., Once],
) -> tuple[ScoreConfig, ToScore, dict[str, Any]]:
    """The choice with the lowest Frechet distance, its samples, and eval.json's part about all. Use on all ranks."""
    real = to_score.real
    batch = choices[0].batch_size
    count = min(count, MOST_SAMPLES)
    real_features = cached_features(net, real.held_out, to_score.cache, batch, world)
    reference = world.from_main(lambda: statistics(real_features))  # type: ignore[arg-type]
    swept = [name for name in SWEPT if len({getattr(cfg, name) for cfg in choices}) > 1]
    models: dict[float | None, Any] = {choices[0].ema_length: to_score.model}

    def model_of(cfg: ScoreConfig) -> Model:
        if cfg.ema_length not in models:  # one at a time is in memory
            parts = models.popitem()[1].parts
            models[cfg.ema_length], _ = open_model(cfg, ".", parts, world)
        return models[cfg.ema_length]

    def distance_of(cfg: ScoreConfig) -> float:
        on_validation = replace(real, test=real.held_out)
        drawing, _ = drawing_to_score(replace(cfg, seed=CHOOSING_SEED), model_of(cfg), on_validation, world)

        def features_of(indices: range) -> Tensor:
            return net(drawing(indices))

        once = new_journal(net.identity, "sweep", [getattr(cfg, name) for name in SWEPT])
        return distance_from(reference, once(features_of), count, batch, world)

    rows = []
    for number, cfg in enumerate(choices, start=1):
        rows.append({name: getattr(cfg, name) for name in swept} | {"frechet": distance_of(cfg)})
        world.print(f"{number} of {len(choices)}, {_as_flags(rows[-1])}: {rows[-1]['frechet']:.4g}")

    best = min(range(len(rows)), key=lambda index: rows[index]["frechet"])
    cfg = choices[best]
    model = model_of(cfg)
    drawing, about = drawing_to_score(cfg, model, real, world)
    summary = {
        "count": count,
        "reference": f"{len(real.held_out):,} validation images of {real.name}",
        "rows": rows,
        "chosen": {name: rows[best][name] for name in swept},
    }
    return cfg, replace(to_score, draw=drawing, about=about, model=model), summary


def _as_flags(row: dict[str, Any]) -> str:
    return " ".join(f"{flag(name)} {value:g}" for name, value in row.items() if name in SWEPT)


def sweep_table(summary: dict[str, Any]) -> str:
    """A column for each value of the setting that has most, and a line for each combination of the others."""
    along, lines = _curves(summary)
    values = next(iter(lines.values()))
    rows = [[flag(along), *(f"{value:g}" for value in values)]]
    for name, distances in lines.items():
        rows.append([name or "frechet", *(f"{distance:.4g}" for distance in distances.values())])
    heading = f"sweep:    Frechet distances of {summary['count']:,} samples from {summary['reference']}"
    return "\n".join([heading, aligned(rows), f"chosen:   {_as_flags(summary['chosen'])}", ""])


def show_sweep(axes: Any, summary: dict[str, Any]) -> None:
    """The table as a plot, for report.png."""
    along, lines = _curves(summary)
    for name, distances in lines.items():
        axes.plot(list(distances), list(distances.values()), ".-", label=name)
    least = min(row["frechet"] for row in summary["rows"])
    axes.plot(summary["chosen"][along], least, "ko", fillstyle="none", markersize=11)
    axes.set(xlabel=flag(along), ylabel="Frechet distance, validation")
    if len(lines) > 1:
        axes.legend(fontsize=7)


def _curves(summary: dict[str, Any]) -> tuple[str, dict[str, dict[float, float]]]:
    rows = summary["rows"]
    along = max(summary["chosen"], key=lambda name: len({row[name] for row in rows}))
    lines: dict[str, dict[float, float]] = {}
    for row in sorted(rows, key=lambda row: row[along]):
        others = _as_flags({name: value for name, value in row.items() if name != along})
        lines.setdefault(others, {})[row[along]] = row["frechet"]
    return along, lines
