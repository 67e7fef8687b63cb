"""The table of scores, report.png, and the previews of training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from data.images import write_image
from data.images.grids import grid
from pipelines.figures import new_figure, show_image, show_losses, show_text, write_figure
from pipelines.gvs.scoring import Outcome

COLUMNS = {  # title, format
    "psnr": ("PSNR", ".2f"),
    "ssim": ("SSIM", ".3f"),
    "miou": ("mIoU", ".3f"),
    "accuracy": ("accuracy", ".3f"),
    "disparity": ("disparity", ".3f"),
    "perceptual": ("percept.", ".3f"),
    "frechet": ("Frechet", ".1f"),
}


def score_table(scores: dict[str, dict[str, float]]) -> str:
    """A `summary` as text, with a line for each method."""
    rows = {method: {name.partition("_")[0]: value for name, value in row.items()} for method, row in scores.items()}
    columns = {name: column for name, column in COLUMNS.items() if name in rows["ours"]}
    lines = [" " * 13 + "".join(f"{title:>10}" for title, _ in columns.values())]
    for method, row in rows.items():
        cells = (format(row[name], style) if name in row else "" for name, (_, style) in columns.items())
        lines.append(f"{method:13}" + "".join(f"{cell:>10}" for cell in cells))
    return "\n".join(line.rstrip() for line in lines)


def write_preview(path: Path, results: Sequence[Outcome]) -> None:
    """A row for each scene: input, style, our disparity, labels and photo, and the target."""
    rows = [list(outcome.pictures.values()) for outcome in results if outcome.pictures]
    pictures = torch.stack([picture for row in rows for picture in row])
    write_image(path, grid((255 * pictures).round().byte(), len(rows[0])))


def write_report(
    path: Path, result: dict[str, Any], results: Sequence[Outcome], metrics: Sequence[dict[str, Any]]
) -> None:
    """Both stages' curves beside the scores, and below them a row of pictures for some of the scenes."""
    rows = [outcome.pictures for outcome in results if outcome.pictures]
    height = len(rows) * 14 / len(rows[0]) * rows[0]["input"].shape[1] / rows[0]["input"].shape[2]
    figure = new_figure(14, 3 + min(height, 20))
    top, bottom = figure.subfigures(2, height_ratios=(3, min(height, 20)))
    *curves, table = top.subplots(1, 3, width_ratios=(1, 1, 2.4))
    for stage, axes in enumerate(curves, 1):
        show_losses(axes, [line for line in metrics if line.get("stage") == stage])
        axes.set_title(f"stage {stage}")
    show_text(table, f"{result['weights']}\n{score_table(result['scores'])}")
    cells = bottom.subplots(len(rows), len(rows[0]), squeeze=False)
    for index, pictures in enumerate(rows):
        for axes, (name, picture) in zip(cells[index], pictures.items(), strict=True):
            show_image(axes, picture)
            axes.set_title(name if index == 0 else "")
    write_figure(path, figure)
