"""eval.json's summary, its table, and report.png."""

from collections.abc import Sequence
from statistics import mean, median
from typing import Any

from torch import Tensor

from common.errors import counted
from models.gifs.scores import CONVENTIONS
from pipelines.report import Column, Row, table_of

SHOWN = 6  # shapes in the report
RESULTS = ("mesh", "input cloud", "floor")
COLUMNS = {
    "chamfer": Column("Chamfer", ".3f"),
    "f_0.005": Column("F@0.005", ".1f"),
    "f_0.01": Column("F@0.01", ".1f"),
    "normal_consistency": Column("normals", ".3f"),
    "boundary_edges": Column("boundary", ",.0f"),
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
    lines = [table_of(result["scores"], COLUMNS, corner=f"mean of {len(result['items'])}")]
    medians = [f"{source} {scores['chamfer']:.3f}" for source, scores in result["medians"].items()]
    lines.append(f"median Chamfer: {', '.join(medians)}")
    if result["empty"]:
        lines.append(f"empty: {counted(len(result['empty']), 'mesh', 'meshes')}")
    return "\n".join(lines)


def picture_rows(panels: Sequence[dict[str, Tensor]], items: Sequence[dict[str, Any]]) -> list[Row]:
    """For report.png: a row each of input clouds, meshes and true meshes. `panels` has the first shapes' pictures."""
    rows: dict[str, list[tuple[str, Tensor]]] = {}
    for pictures, item in zip(panels, items, strict=False):
        for name, picture in pictures.items():
            scores = item["floor" if name == "truth" else name]
            rows.setdefault(name, []).append((f"{name}, Chamfer {scores['chamfer']:.3f}", picture))
    return list(rows.values())
