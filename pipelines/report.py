"""What every `evaluate` leaves: eval.json, report.png, and a table of scores on the terminal."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from common.config import Options
from common.errors import require
from common.outputs import Outputs, claim
from common.runtime.files import Opener, atomic_write, write_json
from common.runtime.output_records import Sources
from common.runtime.run_record import read_metrics
from common.world import World

WIDTH = 14  # of report.png, in inches
Plot = Callable[[Any], None]  # draws on a matplotlib axes
Row = Sequence[tuple[str, Tensor]]  # pictures (1 or 3, H, W), each with its title


class Column(NamedTuple):
    """How a table shows a score."""

    title: str
    style: str  # a format, such as .2f


def claim_report(
    folder: Path, sources: Sources, cfg: Options, world: World, more_files: Mapping[Path, Sources] | None = None
) -> Outputs:
    """Claim eval.json, report.png and `more_files`. `sources` are the model and the data."""
    plan = {folder / "eval.json": sources, folder / "report.png": sources, **(more_files or {})}
    return claim(plan, cfg, world)


def write_report(
    outputs: Outputs,
    folder: Path,
    result: Mapping[str, Any],
    table: str,
    rows: Sequence[Row],
    plots: Sequence[Plot],
    caption: str = "",
    interpolation: str = "nearest",
) -> None:
    """Write `result` as eval.json, and print the `table`. report.png has the rows of pictures, then plots and table."""
    write_json(folder / "eval.json", result, outputs.open)

    text = f"{caption}\n{table}" if caption else table
    columns = max(map(len, rows), default=1)
    heights = [_height_of(row, WIDTH / columns) for row in rows]
    heights.append(max(0.24 * len(text.splitlines()), 3.5))
    figure = new_figure(WIDTH, sum(heights))
    *strips, bottom = figure.subfigures(len(heights), height_ratios=heights, squeeze=False).flat

    for strip, row in zip(strips, rows, strict=True):
        for column, (title, picture) in enumerate(row, start=1):
            axes = strip.add_subplot(1, columns, column)
            axes.set_title(title, size=10, parse_math=False)
            show_image(axes, picture, interpolation)

    widths = [1] * len(plots) + [2.4]
    *plot_axes, text_axes = bottom.subplots(1, len(widths), width_ratios=widths, squeeze=False).flat
    for axes, plot in zip(plot_axes, plots, strict=True):
        plot(axes)
    _show_text(text_axes, text)

    write_figure(folder / "report.png", figure, outputs.open)
    print(table)


def _height_of(row: Row, cell_width: float) -> float:
    """In inches, with room for the titles."""
    tallest = max(picture.shape[1] / picture.shape[2] for _, picture in row)
    return min(cell_width * tallest, 4) + 0.35


# ----------------------------------------------------------------------------------------------------------------------
# Tables


def table_of(scores: Mapping[str, Mapping[str, float]], columns: Mapping[str, Column], corner: str = "") -> str:
    """A line for each entry of `scores`. A score that it lacks is a dash, and one that all lack gets no column."""
    names = [name for name in columns if any(name in row for row in scores.values())]
    rows = [[corner, *(columns[name].title for name in names)]]
    for label, row in scores.items():
        rows.append([label, *(format(row[name], columns[name].style) if name in row else "-" for name in names)])
    return aligned(rows)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Cells as text: the first column to the left, and the others to the right."""
    first_width, *widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for label, *cells in rows:
        padded = [cell.rjust(width + 2) for cell, width in zip(cells, widths, strict=True)]
        lines.append(label.ljust(first_width) + "".join(padded))
    return "\n".join(lines)


# ----------------------------------------------------------------------------------------------------------------------
# Figures


def loss_plots(run_dir: Path | None) -> list[Plot]:
    """The run's training and validation losses, with a plot for each stage. None for a model with no log."""
    metrics = read_metrics(run_dir) if run_dir else []
    stages = dict.fromkeys(line.get("stage") for line in metrics)
    return [partial(_show_losses, metrics=metrics, stage=stage) for stage in stages]


def _show_losses(axes: Any, metrics: Sequence[dict[str, Any]], stage: int | None) -> None:
    axes.set(xlabel="step", yscale="log", title=f"stage {stage}" if stage else "")
    for name, style in (("loss", "-"), ("val_loss", ".-")):
        lines = [line for line in metrics if line.get(name) and line.get("stage") == stage]
        if lines:
            axes.plot([line["step"] for line in lines], [line[name] for line in lines], style, label=name)
    if axes.lines:
        axes.legend()


def new_figure(width: float, height: float) -> Any:
    """A matplotlib figure of this size in inches. It needs no screen, and leaves pyplot alone."""
    return require("matplotlib.figure").Figure(figsize=(width, height), layout="constrained")


def show_image(axes: Any, image: Tensor, interpolation: str = "nearest") -> None:
    """Draw a picture (1 or 3, H, W), uint8 or in [0, 1]."""
    axes.imshow(image.expand(3, -1, -1).permute(1, 2, 0).numpy(), interpolation=interpolation)
    axes.set_axis_off()
    axes.xaxis.set_visible(False)  # or the layout still measures their ticks, which is half of a report's time
    axes.yaxis.set_visible(False)


def _show_text(axes: Any, text: str) -> None:
    """In a fixed-width font. Long lines lose their middle."""
    axes.set_axis_off()
    lines = (line if len(line) <= 88 else f"{line[:35]} ... {line[-48:]}" for line in text.split("\n"))
    printable = "\n".join(lines).encode(errors="replace").decode()  # a path need not be valid Unicode
    # parse_math: a path with dollar signs is text, not TeX.
    axes.text(0, 0.95, printable, family="monospace", size=9.5, va="top", linespacing=1.8, parse_math=False)


def write_figure(path: Path, figure: Any, open_file: Opener = atomic_write) -> None:
    """Save the figure as a PNG, atomically."""
    with open_file(path) as file:
        figure.savefig(file, format="png", dpi=100)
