"""What `evaluate` shows: a table for the terminal, and report.png."""

from pathlib import Path
from typing import Any

from common.errors import require
from common.files import atomic_write
from data.ddpm.evaluation import Scored
from data.pictures import grid

COLUMNS = {"frechet": ".4g", "kid": ".4g", "rarest_class": ".1%", "confidence": ".2f", "novelty": ".2f"}


def score_table(result: dict[str, Any]) -> str:
    """The scores under all that they depend on, because without it they cannot be compared with anyone's."""
    scores = result["scores"]
    columns = [name for name in COLUMNS if name in scores["model"]]
    titles = ["FID" if name == "frechet" and result["features"] == "inception" else name for name in columns]
    lines = [
        f"weights:  {result['weights']}",
        f"sampler:  {result['sampler']}",
        f"features: {result['features']}; {result['count']:,} samples against {result['reference']}",
        " " * 10 + "".join(f"{title:>14}" for title in titles),
    ]
    for source, row in scores.items():
        cells = [format(row[name], COLUMNS[name]) if name in row else "-" for name in columns]
        lines.append(f"{source:10}" + "".join(f"{cell:>14}" for cell in cells))
    return "\n".join(lines)


def write_report(path: Path, result: dict[str, Any], scored: dict[str, Scored], metrics: list[dict[str, Any]]) -> None:
    """Strips of images, each under its title, then the training curves beside the scores."""
    panels = {"samples": scored["model"].images, "the nearest training image to each": scored["model"].neighbours}
    panels |= {f"baseline: {source}": part.images for source, part in scored.items() if source != "model"}
    figure = require("matplotlib.figure").Figure(figsize=(12, 1.75 * len(panels) + 3), layout="constrained")
    cells = figure.add_gridspec(len(panels) + 1, 3, height_ratios=[1] * len(panels) + [1.5])
    for row, (title, images) in enumerate(panels.items()):
        axes = figure.add_subplot(cells[row, :], title=title)
        axes.imshow(grid(images, 16).expand(3, -1, -1).permute(1, 2, 0).numpy(), interpolation="nearest")
        axes.set_axis_off()

    curves = figure.add_subplot(cells[-1, 0], xlabel="step", yscale="log")
    for name, style in (("loss", "-"), ("val_loss", ".-")):
        if points := [(line["step"], line[name]) for line in metrics if line.get(name)]:
            curves.plot(*zip(*points, strict=True), style, label=name)
    if curves.lines:
        curves.legend()
    curves.set_visible(bool(curves.lines))

    table = figure.add_subplot(cells[-1, 1:])
    table.set_axis_off()
    text = "\n".join(
        line if len(line) <= 88 else f"{line[:35]} ... {line[-48:]}" for line in score_table(result).split("\n")
    )
    # parse_math: a path with dollar signs is text, not TeX.
    table.text(0, 0.95, text, family="monospace", size=9.5, va="top", linespacing=1.8, parse_math=False)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=100)
