"""eval.json's summary, its table, and report.png."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean, median
from typing import Any

from torch import Tensor

from common.errors import counted
from models.gifs.scores import CONVENTIONS
from pipelines.figures import new_figure, show_image, show_losses, show_text, write_figure

SHOWN = 6  # shapes in the report
RESULTS = ("mesh", "input cloud", "floor")
COLUMNS = {  # title, format
    "chamfer": ("Chamfer", ".3f"),
    "f_0.005": ("F@0.005", ".1f"),
    "f_0.01": ("F@0.01", ".1f"),
    "normal_consistency": ("normals", ".3f"),
    "boundary_edges": ("boundary", ",.0f"),
}


def summary(items: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The mean and the median of each score over the shapes, and the shapes whose mesh is empty."""
    means: dict[str, dict[str, float]] = {}
    medians: dict[str, dict[str, float]] = {}
    for result in RESULTS:
        by_name = {name: [item[result][name] for item in items] for name in items[0][result]}
        means[result] = {name: float(mean(values)) for name, values in by_name.items()}
        medians[result] = {name: float(median(values)) for name, values in by_name.items()}
    empty = [item["shape"] for item in items if not item["mesh"]["triangles"]]
    return {"conventions": CONVENTIONS, "scores": means, "medians": medians, "empty": empty}


def score_table(result: dict[str, Any]) -> str:
    """The contents of eval.json as text."""
    corner = f"mean of {len(result['items'])}"
    lines = [f"{corner:14}" + "".join(f"{title:>10}" for title, _ in COLUMNS.values())]
    for source, scores in result["scores"].items():
        cells = [format(scores[name], style) if name in scores else "" for name, (_, style) in COLUMNS.items()]
        lines.append(f"{source:14}" + "".join(f"{cell:>10}" for cell in cells))
    medians = [f"{source} {scores['chamfer']:.3f}" for source, scores in result["medians"].items()]
    lines.append(f"median Chamfer: {', '.join(medians)}")
    if result["empty"]:
        lines.append(f"empty: {counted(len(result['empty']), 'mesh', 'meshes')}")
    return "\n".join(lines)


def write_report(
    path: Path, result: dict[str, Any], panels: Sequence[dict[str, Tensor]], metrics: Sequence[dict[str, Any]]
) -> None:
    """The training curves beside the scores, and below them a column of pictures for each of the first shapes."""
    figure = new_figure(14, 10.5)
    top, bottom = figure.subfigures(2, height_ratios=(3, 7.5))
    losses, table = top.subplots(1, 2, width_ratios=(1, 1.3))
    show_losses(losses, metrics)
    show_text(table, f"{result['weights']}\n\n{score_table(result)}")
    cells = bottom.subplots(3, SHOWN)
    for axes in cells.flat:
        axes.set_axis_off()
    for column, pictures, item in zip(cells.T, panels, result["items"], strict=False):
        for axes, (title, picture) in zip(column, pictures.items(), strict=True):
            show_image(axes, picture, "antialiased")
            scores = item["floor" if title == "truth" else title]
            axes.set_title(f"{title}, Chamfer {scores['chamfer']:.3f}", size=10)
    write_figure(path, figure)
