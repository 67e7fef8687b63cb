"""What `evaluate` shows: our files beside the baselines at equal size, as eval.json, a table and report.png."""

import math
import time
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch

from common.errors import counted
from common.outputs import Outputs
from data.images import write_image
from data.inr.bitstream import overhead
from data.inr.pictures import read_pixels
from models.inr.linear import LinearModel
from pipelines.inr.baselines import AVIF_SPEED, SETTINGS, at_size, available, bd_rate, sweep
from pipelines.inr.files import Task, decode_file, score
from pipelines.inr.model import PriorFile
from pipelines.report import aligned

SHOWN = 3  # images in the report
SHOWN_SIDE = 192  # the most pixels of each side
CURVE_QUALITIES = (0, 5, 10, 20, 35, 50, 70)
SLOW_CODECS = ("AVIF", "JPEG XL")
SLOW_QUALITIES = (0, 6, 12, 18, 25, 31, 37, 43, 50, 62, 75)  # the search for a size tries these anyway
SLOW_GAP = 7  # between the qualities that a slow codec is interpolated from, unless its picture is shown
CODECS = ("linear", *SETTINGS)
CONVENTIONS = {
    "bpp": "8 x the file's bytes on disk, header included, over the pixels. The prior is not counted",
    "psnr": "over RGB, of the decoded 8-bit PNG, for each image and then averaged; at most 100",
    "linear": "a Gaussian model of DCT coefficients, fitted to the prior's training tiles, through the same coder",
    "JPEG, WebP, AVIF": f"and JPEG XL, with {SETTINGS} unless avif_speed differs, interpolated in log size between two"
    " near qualities. null: no file of that codec is so small. A mean is over the images that have a figure, and"
    " `images` counts them",
    "curves": "mean bpp and PSNR at fixed qualities, as papers plot them. Means at a fixed rate read higher."
    " `scores` are such means too if `at_fixed_quality` is true, and so are the `published` curves",
    "bd_rate": "per cent more bytes than that codec needs for the same PSNR, so below 0 is better: ln(rate) by PCHIP,"
    " over the PSNRs that both span; for each image and then averaged. It needs two rates or more",
    "seconds": "of the first model: a batch's time to encode over its images; the time from the file to its pixels",
}


class Comparison:
    """One image under the baselines."""

    def __init__(self, image: np.ndarray, linear: LinearModel, avif_speed: int = AVIF_SPEED) -> None:
        self.image = image
        self.linear = linear
        self.sweeps = {codec: sweep(codec, image) for codec in SETTINGS if available(codec, image)}
        if "AVIF" in self.sweeps:
            self.sweeps["AVIF"] = sweep("AVIF", image, speed=avif_speed)

    def at(
        self, decoded: Mapping[str, np.ndarray], file_bytes: int, payload: int, is_shown: bool = True
    ) -> tuple[dict[str, float | None], dict[str, np.ndarray]]:
        """Each codec's PSNR at the size of our models' files, and the middle of its picture under a title."""
        ours = {**decoded, "linear": self.linear.transmit(self.image, payload)}
        scores: dict[str, float | None] = {name: score(x, self.image) for name, x in ours.items()}
        panels = {"original": self.image}
        panels |= {f"{name}, {file_bytes} B, {scores[name]:.1f} dB": x for name, x in ours.items()}
        for codec, at in self.sweeps.items():
            scores[codec], point = at_size(at, file_bytes, SLOW_GAP if codec in SLOW_CODECS and not is_shown else 1)
            panels[f"{codec}, {point.size} B, {point.psnr:.1f} dB"] = point.decoded
        top, left = (max(side - SHOWN_SIDE, 0) // 2 for side in self.image.shape[1:])
        middle = (slice(None), slice(top, top + SHOWN_SIDE), slice(left, left + SHOWN_SIDE))
        return scores, {title: picture[middle].copy() for title, picture in panels.items()}

    def curves(self) -> dict[str, list[tuple[float, float]]]:
        """(bpp, PSNR) of each of the other codecs, at fixed qualities."""
        pixels = math.prod(self.image.shape[1:])
        curves = {}
        for codec, at in self.sweeps.items():
            qualities = SLOW_QUALITIES if codec in SLOW_CODECS else CURVE_QUALITIES
            curves[codec] = [(8 * at(quality).size / pixels, at(quality).psnr) for quality in qualities]
        return curves


def compare(
    tasks: Sequence[Mapping[str, Task]],
    files: Mapping[str, PriorFile],
    outputs: Outputs,
    show: bool,
    avif_speed: int = AVIF_SPEED,
) -> tuple[list[dict[str, Any]], dict[str, Any], dict[str, np.ndarray]]:
    """One image's files, by rate and then by model: the scores at each rate, the baselines' curves, and pictures."""
    first = next(iter(files))
    comparison = Comparison(tasks[0][first].picture.read(), files[first].linear, avif_speed)
    items = []
    panels: dict[str, np.ndarray] = {}
    for index, by_model in enumerate(tasks):
        decoded = {}
        seconds = {}
        for model, task in by_model.items():
            start = time.perf_counter()
            pixels = torch.from_numpy(decode_file(task.path, [files[model].prior]))
            seconds[model] = time.perf_counter() - start
            png = task.path.with_suffix(".png")
            write_image(png, pixels, outputs.open)
            decoded[model] = read_pixels(png)
        is_shown = show and index == len(tasks) // 2
        file_bytes = by_model[first].path.stat().st_size
        scores, shown = comparison.at(
            decoded, file_bytes, file_bytes - overhead(by_model[first].picture.size), is_shown
        )
        items.append({"decode_seconds": seconds[first], "psnr": scores})
        panels = shown if is_shown else panels
    return items, comparison.curves(), panels


def _models(psnr: Mapping[str, Any]) -> list[str]:
    return [name for name in psnr if name not in CODECS]


def summary(items: Sequence[Mapping[str, Any]], curves: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The means at each rate. `items` has a row for each rate and image, and `curves` an entry for each image."""
    scores = {}
    seconds = {}
    for rate in dict.fromkeys(item["rate"] for item in items):
        rows = [item for item in items if item["rate"] == rate]
        names = (*_models(rows[0]["psnr"]), *CODECS)
        found = {name: [row["psnr"][name] for row in rows if row["psnr"].get(name) is not None] for name in names}
        scores[rate] = {
            **{name: fmean(row[name] for row in rows) for name in ("bytes", "bpp")},
            "psnr": {name: fmean(values) for name, values in found.items() if values},
            "images": {name: len(values) for name, values in found.items()},
        }
        seconds[rate] = {part: fmean(row[f"{part}_seconds"] for row in rows) for part in ("encode", "decode")}
    means = {}
    for codec in SETTINGS:
        if all(codec in by_codec for by_codec in curves):
            means[codec] = np.mean([by_codec[codec] for by_codec in curves], axis=0).tolist()
    return {
        "scores": scores,
        "seconds": seconds,
        "curves": means,
        "bd_rate": _bd_rates(items, curves),
        "conventions": CONVENTIONS,
        "items": items,
    }


def _bd_rates(items: Sequence[Mapping[str, Any]], curves: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Our first model against each other codec, where every image has a figure. An image's `items` are adjacent."""
    model = _models(items[0]["psnr"])[0]
    rates = len(items) // len(curves)
    points = [(item["bpp"], item["psnr"][model]) for item in items]
    ours = [points[start : start + rates] for start in range(0, len(points), rates)]
    result = {}
    for codec in SETTINGS:
        by_image = [bd_rate(own, theirs.get(codec, ())) for own, theirs in zip(ours, curves, strict=True)]
        known = [value for value in by_image if value is not None]
        if len(known) == len(by_image):
            result[codec] = {"mean": fmean(known), "images": known}
    return result


def score_table(result: Mapping[str, Any]) -> str:
    """The contents of eval.json as text, with a line for each rate."""
    names = (*_models(result["items"][0]["psnr"]), *CODECS)
    rows = [["bytes", "bpp", *names, "encode s", "decode ms"]]
    notes = []
    for rate, row in result["scores"].items():
        total = row["images"][names[0]]
        cells = [f"{row['bytes']:.0f}", f"{row['bpp']:.3f}"]
        for name in names:
            if name not in row["psnr"]:
                cells.append("-")
            elif row["images"][name] < total:
                cells.append(f"{row['psnr'][name]:.2f}*")
                notes.append(f"* {name} at {rate}: only {row['images'][name]} of the {total} images get so small")
            else:
                cells.append(f"{row['psnr'][name]:.2f}")
        seconds = result["seconds"][rate]
        rows.append([*cells, f"{seconds['encode']:.2f}", f"{1000 * seconds['decode']:.1f}"])
    if result.get("bd_rate"):
        savings = ", ".join(f"{codec} {figures['mean']:+.1f}%" for codec, figures in result["bd_rate"].items())
        notes.append(f"BD-rate of {names[0]} against {savings}")
    heading = (
        f"Mean PSNR in dB of {counted(total, 'image')} at equal size; the prior has {result['prior']['bytes']:,} bytes"
    )
    return "\n".join([heading, aligned(rows), *notes])


def show_rate_curves(plot: Any, result: Mapping[str, Any]) -> None:
    """For report.png: PSNR against rate, of our models and of the others."""
    models = _models(result["items"][0]["psnr"])
    rows = sorted(result["scores"].values(), key=lambda row: row["bpp"])
    for name in (*models, "linear"):
        plot.plot([row["bpp"] for row in rows], [row["psnr"][name] for row in rows], "o-", label=name)
    for name, points in result["curves"].items():
        # At our own sizes if that makes a curve: means at a fixed quality lie lower, which would flatter us.
        whole = [row for row in rows if row["images"][name] == row["images"]["linear"]]
        at_our_sizes = [(row["bpp"], row["psnr"][name]) for row in whole]
        at_their_qualities = result.get("at_fixed_quality") or len(whole) < 2
        plot.plot(*zip(*(points if at_their_qualities else at_our_sizes), strict=True), ".--", label=name)
    for name, points in result.get("published", {}).items():
        plot.plot(*zip(*points, strict=True), ":", label=f"{name}, published".replace("$", r"\$").lstrip("_"))
    plot.set(xlabel="bits per pixel", ylabel="PSNR, dB", xscale="log")
    plot.xaxis.set_major_formatter("{x:g}")
    plot.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "235" else "")
    plot.grid(alpha=0.3, which="both")
    plot.legend()
