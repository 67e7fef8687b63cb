"""What `evaluate` shows: the summary in eval.json, a table for the terminal, and report.png."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from torch import Tensor

from common.errors import counted
from pipelines.figures import new_figure, show_image, show_losses, show_text, write_figure

SHOWN = 4  # photos in the report


class Column(NamedTuple):
    """How the table shows a score, and what eval.json says that it means."""

    title: str
    style: str
    convention: str


COLUMNS = {
    "psnr_amp": Column(
        "amp dB", ".2f", "PSNR of s* |field| against the target amplitude sqrt(linear sRGB); peak 1, unclipped"
    ),
    "psnr_lin": Column("lin dB", ".2f", "the same with both squared: linear intensity"),
    "psnr_srgb": Column("sRGB dB", ".2f", "the same with both squared, clipped to [0, 1] and sRGB-encoded"),
    "ssim": Column("SSIM", ".3f", "of those sRGB pictures, with a 7 x 7 uniform window"),
    "scale": Column(
        "s*", ".2f", "s*, the least-squares scale of the amplitude, for each photo and colour; 1 for a black photo"
    ),
    "brightness": Column(
        "bright", ".2f", "1 / s*^2: the intensity of the photo's white over that of the light on the SLM"
    ),
    "jumps": Column("jumps", ".1%", "share of neighbouring SLM pixels that straddle the wrap from 2 pi to 0"),
}
CONVENTIONS = {
    **{name: column.convention for name, column in COLUMNS.items()},
    "scores": "means over the photos of scores on the ROI, from the 8-bit file; the colours' errors are pooled",
    "seconds": "median time to find one photo's phases, without reading, writing or scoring",
}


def summary(rows: Mapping[str, Sequence[Mapping[str, float]]]) -> dict[str, Any]:
    """Each method's mean scores and median time. `rows` holds, for each method, the scores of each photo."""
    scores = {}
    seconds = {}
    for method, by_photo in rows.items():
        scores[method] = {name: fmean(row[name] for row in by_photo) for name in COLUMNS}
        seconds[method] = median(row["seconds"] for row in by_photo)
    return {"scores": scores, "seconds": seconds, "conventions": CONVENTIONS}


def score_table(result: Mapping[str, Any]) -> str:
    """A `summary` as text, with a line for each method."""
    titles = "".join(f"{column.title:>9}" for column in COLUMNS.values())
    lines = [f"{'':12}{titles}{'ms/frame':>11}"]
    for method, scores in result["scores"].items():
        cells = "".join(f"{scores[name]:>9{column.style}}" for name, column in COLUMNS.items())
        lines.append(f"{method:12}{cells}{1000 * result['seconds'][method]:>11.1f}")
    return "\n".join(lines)


def write_report(
    path: Path, result: Mapping[str, Any], panels: Sequence[Mapping[str, Tensor]], metrics: list[dict[str, Any]]
) -> None:
    """A row for each photo, with the methods in order and the phase last; then the training curves and the scores."""
    names = sorted(panels[0], key=lambda name: name.startswith("phase"))
    rows, columns = panels[0]["target"].shape[1:]
    height = min(14 / len(names) * rows / columns, 4) + 0.35
    figure = new_figure(14, height * len(panels) + 3)
    above, below = figure.subfigures(2, 1, height_ratios=[height * len(panels), 3])
    cells = above.subplots(len(panels), len(names), squeeze=False)
    for row, pictures, item in zip(cells, panels, result["items"], strict=False):
        for axes, name in zip(row, names, strict=True):
            show_image(axes, pictures[name], "antialiased")
            axes.set_title(f"{name}, {item[name]['psnr_amp']:.1f} dB" if name in item else name, size=10)
    curves, table = below.subplots(1, 2, width_ratios=[1, 2])
    show_losses(curves, metrics)
    show_text(table, f"{counted(len(result['items']), 'photo')}, {result['settings']['on']}\n{score_table(result)}")
    write_figure(path, figure)
