"""eval.json's summary, its table, and report.png."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean, median
from typing import Any

from torch import Tensor

from models.gifs.scores import CONVENTIONS
from pipelines.figures import new_figure, show_image, show_losses, show_text, write_figure

SHOWN = 6
RESULTS = ("mesh", "input cloud", "floor")
COLUMNS = {
    "chamfer": ("Chamfer", ".3f"), "f_0.005": ("F@0.005", ".1f"), "f_0.01": ("F@0.01", ".1f"),
    "normal_consistency": ("normals", ".3f"), "boundary_edges": ("boundary", ",.0f"),
}  # fmt: skip


def summary(items: Sequence[dict[str, Any]]) -> dict[str, Any]:
    def over_items(average: Any) -> dict[str, dict[str, float]]:
        return {
            one: {name: float(average(item[one][name] for item in items)) for name in items[0][one]} for one in RESULTS
        }

    failures = [item["shape"] for item in items if not item["mesh"]["triangles"]]
    return {"conventions": CONVENTIONS, "scores": over_items(mean), "medians": over_items(median), "empty": failures}


def score_table(result: dict[str, Any]) -> str:
    lines = [f"{'mean of ' + str(len(result['items'])):14}" + "".join(f"{title:>10}" for title, _ in COLUMNS.values())]
    for one, scores in result["scores"].items():
        cells = (format(scores[name], style) if name in scores else "" for name, (_, style) in COLUMNS.items())
        lines.append(f"{one:14}" + "".join(f"{cell:>10}" for cell in cells))
    lines.append(
        "median Chamfer: " + ", ".join(f"{one} {row['chamfer']:.3f}" for one, row in result["medians"].items())
    )
    return "\n".join(lines + [f"{len(result['empty'])} meshes are empty"] * bool(result["empty"]))


def write_report(
    path: Path, result: dict[str, Any], panels: Sequence[dict[str, Tensor]], metrics: Sequence[dict[str, Any]]
) -> None:
    figure = new_figure(14, 10.5)
    top, bottom = figure.subfigures(2, height_ratios=(3, 7.5))
    losses, table = top.subplots(1, 2, width_ratios=(1, 1.3))
    show_losses(losses, metrics)
    show_text(table, f"{result['weights']}\n\n{score_table(result)}")
    cells = bottom.subplots(3, SHOWN)
    for axes in cells.flat:
        axes.set_axis_off()
    for column, pictures, item in zip(cells.T, panels, result["items"], strict=False):
        for axes, (one, picture) in zip(column, pictures.items(), strict=True):
            show_image(axes, picture, "antialiased")
            axes.set_title(f"{one}, Chamfer {item[one if one in item else 'floor']['chamfer']:.3f}", size=10)
    write_figure(path, figure)
