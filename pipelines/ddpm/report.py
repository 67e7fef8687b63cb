"""What `evaluate` shows: a table for the terminal, report.png, and the sheet of nearest training images."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch

from common.runtime.files import Opener
from data.images.grids import grid
from pipelines.ddpm.memorisation import Closest
from pipelines.ddpm.scoring import Scored
from pipelines.report import Column, Plot, Row, new_figure, show_image, table_of, write_figure

COLUMNS = {
    "frechet": Column("frechet", ".4g"),
    "kid": Column("kid", ".4g"),
    "precision": Column("precision", ".3f"),
    "recall": Column("recall", ".3f"),
    "inception_score": Column("IS", ".2f"),
    "rarest_class": Column("rarest", ".1%"),
    "confidence": Column("confidence", ".2f"),
    "novelty": Column("novelty", ".2f"),
}
BOUND_COLUMNS = {"bits_per_dim": Column("bits/dim", ".3f"), "standard_error": Column("standard error", ".3f")}
PAIRS_IN_A_ROW = 8


def score_table(result: dict[str, Any]) -> str:
    """The scores under all that they depend on, because without it they cannot be compared with anyone's."""
    lines = [f"{name + ':':10}{result[name]}" for name in ("weights", "sampler", "samples") if name in result]
    lines += [f"given:    {result['conditions']}"] if "conditions" in result else []
    for part in [result, *result.get("other_networks", [])]:
        if "features" in part:
            lines += _sample_scores(part)
    if "likelihood" in result:
        lines += _likelihood_scores(result["likelihood"])
    return "\n".join(lines)


def _sample_scores(part: dict[str, Any]) -> list[str]:
    columns = {name: column for name, column in COLUMNS.items() if name in part["scores"]["model"]}
    if part.get("as_in_papers"):
        columns["frechet"] = Column("FID" if part["features"] == "inception" else "FD-DINOv2", ".4g")

    lines = ["", f"features: {part['features']}; {part['count']:,} samples against {part['reference']}"]
    if "network" in part:
        caveat = "" if part["as_in_papers"] else "; not comparable with papers"
        lines.append(f"network:  {part['network']}{caveat}")
    return [*lines, table_of(part["scores"], columns)]


def _likelihood_scores(part: dict[str, Any]) -> list[str]:
    steps = "every step" if part["steps"] == part["timesteps"] else f"{part['steps']} of {part['timesteps']:,} steps"
    given = ", given the class" if part["given_the_class"] else ""
    heading = f"bound:    {steps}, {part['variance']} variance{given}; {part['images']}"
    return ["", heading, table_of(part["scores"], BOUND_COLUMNS)]


def strips(scored: dict[str, Scored]) -> list[Row]:
    """For report.png: a strip of images from the model and from each baseline."""
    images = {}
    for source, part in scored.items():
        images["samples" if source == "model" else f"baseline: {source}"] = part.images
        if source == "model" and len(part.neighbours):
            images["the nearest training image to each"] = part.neighbours
    return [[(title, grid(strip, 16))] for title, strip in images.items()]


def bits_plots(result: dict[str, Any]) -> list[Plot]:
    """For report.png: the bound's plot, if there is a bound."""
    return [partial(_show_bits, runs=result["likelihood"]["runs"])] if "likelihood" in result else []


def _show_bits(axes: Any, runs: list[dict[str, Any]]) -> None:
    """Where in the diffusion the bound's bits are spent."""
    steps = [run["last"] + 1 for run in runs]
    axes.plot(steps, torch.tensor([run["bits_per_dim"] for run in runs]).cumsum(0), ".-")
    axes.set(xscale="log", xlabel="diffusion step", ylabel="bits/dim up to there")


def write_nearest_sheet(
    path: Path, closest: Closest, looked_up: int, unseen_distances: torch.Tensor, open_file: Opener
) -> None:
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
    write_figure(path, figure, open_file)
