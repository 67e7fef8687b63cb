"""What `evaluate` shows: a table for the terminal, report.png, and the sheet of nearest training images."""

import math
from pathlib import Path
from typing import Any

import torch

from data.images.grids import grid
from pipelines.ddpm.memorisation import Closest
from pipelines.ddpm.scoring import Scored
from pipelines.figures import new_figure, show_image, show_losses, show_text, write_figure

COLUMNS = {
    "frechet": ".4g",
    "kid": ".4g",
    "precision": ".3f",
    "recall": ".3f",
    "inception_score": ".2f",
    "rarest_class": ".1%",
    "confidence": ".2f",
    "novelty": ".2f",
}
TITLES = {"inception_score": "IS", "rarest_class": "rarest"}
PAIRS_IN_A_ROW = 8


def score_table(result: dict[str, Any]) -> str:
    """The scores under all that they depend on, because without it they cannot be compared with anyone's."""
    lines = [f"{name + ':':10}{result[name]}" for name in ("weights", "sampler", "samples") if name in result]
    for part in [result, *result.get("other_networks", [])]:
        if "features" in part:
            lines += _sample_scores(part)
    if "likelihood" in result:
        lines += _likelihood_scores(result["likelihood"])
    return "\n".join(lines)


def _sample_scores(part: dict[str, Any]) -> list[str]:
    titles = dict(TITLES)
    if part.get("as_in_papers"):
        titles["frechet"] = "FID" if part["features"] == "inception" else "FD-DINOv2"
    columns = [name for name in COLUMNS if name in part["scores"]["model"]]
    rows = [["", *(titles.get(name, name) for name in columns)]]
    for source, scores in part["scores"].items():
        rows.append([source, *(format(scores[name], COLUMNS[name]) if name in scores else "-" for name in columns)])

    lines = ["", f"features: {part['features']}; {part['count']:,} samples against {part['reference']}"]
    if "network" in part:
        caveat = "" if part["as_in_papers"] else "; not comparable with papers"
        lines.append(f"network:  {part['network']}{caveat}")
    return lines + _aligned(rows)


def _likelihood_scores(part: dict[str, Any]) -> list[str]:
    steps = "every step" if part["steps"] == part["timesteps"] else f"{part['steps']} of {part['timesteps']:,} steps"
    given = ", given the class" if part["given_the_class"] else ""
    rows = [["", "bits/dim", "standard error"]]
    for source, scores in part["scores"].items():
        rows.append([source, f"{scores['bits_per_dim']:.3f}", f"{scores['standard_error']:.3f}"])
    return ["", f"bound:    {steps}, {part['variance']} variance{given}; {part['images']}", *_aligned(rows)]


def _aligned(rows: list[list[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    first_width, *widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        name.ljust(first_width) + "".join(cell.rjust(width + 2) for cell, width in zip(cells, widths, strict=True))
        for name, *cells in rows
    ]


def write_report(path: Path, result: dict[str, Any], scored: dict[str, Scored], metrics: list[dict[str, Any]]) -> None:
    """Strips of images, each under its title, then the curves beside the scores."""
    panels = {}
    for source, part in scored.items():
        panels["samples" if source == "model" else f"baseline: {source}"] = part.images
        if source == "model" and len(part.neighbours):
            panels["the nearest training image to each"] = part.neighbours
    table = score_table(result)

    heights = [1.75] * len(panels) + [max(0.2 * len(table.splitlines()), 4)]  # in inches
    figure = new_figure(12, sum(heights))
    cells = figure.add_gridspec(len(heights), 3, height_ratios=heights)
    for row, (title, images) in enumerate(panels.items()):
        show_image(figure.add_subplot(cells[row, :], title=title), grid(images, 16))

    curves = cells[-1, 0].subgridspec(2 if metrics and "likelihood" in result else 1, 1)
    if metrics:
        show_losses(figure.add_subplot(curves[0]), metrics)
    if "likelihood" in result:
        _show_bits(figure.add_subplot(curves[-1]), result["likelihood"]["runs"])
    show_text(figure.add_subplot(cells[-1, 1:]), table)
    write_figure(path, figure)


def _show_bits(axes: Any, runs: list[dict[str, Any]]) -> None:
    """Where in the diffusion the bound's bits are spent."""
    steps = [run["last"] + 1 for run in runs]
    axes.plot(steps, torch.tensor([run["bits_per_dim"] for run in runs]).cumsum(0), ".-")
    axes.set(xscale="log", xlabel="diffusion step", ylabel="bits/dim up to there")


def write_nearest_sheet(path: Path, closest: Closest, looked_up: int, unseen_distances: torch.Tensor) -> None:
    """Each of the closest samples beside its training image. A model that copies shows twins."""
    title = f"The closest of {looked_up:,} samples (left) to a training image (right), by RMS distance in grey levels"
    if len(unseen_distances):  # simple images have twins even if nothing is copied
        title += f"\nOf {len(unseen_distances):,} unseen real images, the closest is at {unseen_distances.min():.1f}"
        title += f" and the median at {unseen_distances.median():.1f}"
    rows = math.ceil(len(closest.samples) / PAIRS_IN_A_ROW)
    figure = new_figure(12, 0.8 + 1.05 * rows)
    figure.suptitle(title)
    for index, (sample, original) in enumerate(zip(closest.samples, closest.originals, strict=True)):
        axes = figure.add_subplot(rows, PAIRS_IN_A_ROW, index + 1, title=f"{closest.distances[index]:.1f}")
        show_image(axes, grid(torch.stack([sample, original]), 2))
    write_figure(path, figure)
