"""What `evaluate` shows: a table for the terminal, and report.png."""

from pathlib import Path
from typing import Any

from data.pictures import grid
from pipelines.ddpm.scoring import Scored
from pipelines.figures import new_figure, show_image, show_losses, show_text, write_figure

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
    panels = {
        "samples": scored["model"].images,
        "the nearest training image to each": scored["model"].neighbours,
    }
    for source, baseline in scored.items():
        if source != "model":
            panels[f"baseline: {source}"] = baseline.images

    figure = new_figure(12, 1.75 * len(panels) + 3)
    cells = figure.add_gridspec(len(panels) + 1, 3, height_ratios=[1] * len(panels) + [1.5])
    for row, (title, images) in enumerate(panels.items()):
        show_image(figure.add_subplot(cells[row, :], title=title), grid(images, 16))
    show_losses(figure.add_subplot(cells[-1, 0]), metrics)
    show_text(figure.add_subplot(cells[-1, 1:]), score_table(result))
    write_figure(path, figure)
