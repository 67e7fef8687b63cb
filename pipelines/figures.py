"""The parts that every script's report.png has."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from common.errors import require
from common.runtime.files import atomic_write


def new_figure(width: float, height: float) -> Any:
    """A matplotlib figure of this size in inches. It needs no screen, and leaves pyplot alone."""
    return require("matplotlib.figure").Figure(figsize=(width, height), layout="constrained")


def show_image(axes: Any, image: Tensor, interpolation: str = "nearest") -> None:
    """Draw a picture (1 or 3, H, W), uint8 or in [0, 1]."""
    axes.imshow(image.expand(3, -1, -1).permute(1, 2, 0).numpy(), interpolation=interpolation)
    axes.set_axis_off()


def show_losses(axes: Any, metrics: Sequence[dict[str, Any]]) -> None:
    """Plot the training and validation losses. Without any, the axes are hidden."""
    axes.set(xlabel="step", yscale="log")
    for name, style in (("loss", "-"), ("val_loss", ".-")):
        lines = [line for line in metrics if line.get(name)]
        if lines:
            axes.plot([line["step"] for line in lines], [line[name] for line in lines], style, label=name)
    if axes.lines:
        axes.legend()
    axes.set_visible(bool(axes.lines))


def show_text(axes: Any, text: str) -> None:
    """Write a table of scores in a fixed-width font. Long lines lose their middle."""
    axes.set_axis_off()
    lines = (line if len(line) <= 88 else f"{line[:35]} ... {line[-48:]}" for line in text.split("\n"))
    printable = "\n".join(lines).encode(errors="replace").decode()  # a path need not be valid Unicode
    # parse_math: a path with dollar signs is text, not TeX.
    axes.text(0, 0.95, printable, family="monospace", size=9.5, va="top", linespacing=1.8, parse_math=False)


def write_figure(path: Path, figure: Any) -> None:
    """Save the figure as a PNG, atomically."""
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=100)
