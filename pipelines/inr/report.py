"""What `evaluate` shows: our files beside the baselines at equal size, as eval.json, a table and report.png."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from common.errors import counted
from common.outputs import Outputs
from data.inr.bitstream import overhead
from data.inr.signal_files import file_of, rate_of
from data.inr.signals import Signal, as_picture, in_8_bits, psnr, rebuilt
from models.inr.linear import LinearModel
from pipelines.inr.baselines import (
    AVIF_BY_EYE,
    SETTINGS,
    SOUND_FORMATS,
    Point,
    available,
    bd_rate,
    bracket,
    sound_sweeps,
    sweep,
)
from pipelines.inr.files import Task, decode_file
from pipelines.inr.metrics import TITLES, scores
from pipelines.inr.model import PriorFile
from pipelines.inr.options import EvaluateConfig
from pipelines.inr.rate_control import is_by_eye
from pipelines.report import aligned

SHOWN = 3  # images in the report
SHOWN_SIDE = 192  # the most pixels of each side
CURVE_QUALITIES = (0, 5, 10, 20, 35, 50, 70)
SLOW_CODECS = ("AVIF", "JPEG XL")
SLOW_QUALITIES = (0, 6, 12, 18, 25, 31, 37, 43, 50, 62, 75)  # the search for a size tries these anyway
SLOW_GAP = 7  # between the qualities that a slow codec is interpolated from, unless its picture is shown
OTHERS = (*SETTINGS, *SOUND_FORMATS)
CODECS = ("linear", *OTHERS)
CONVENTIONS = {
    "bpp": "8 x the file's bytes on disk, header included, over the pixels or samples. The prior is not counted",
    "psnr": "over the file's own samples but alpha, for each file and then averaged; at most 100. The peak is 255 at 8"
    " bits; else the range that the file uses, which for a sound is twice its loudest sample",
    "ms_ssim, ssimulacra2": "over RGB in 8 bits, by the packages pytorch-msssim and ssimulacra2, of pictures over 160"
    " and 128 pixels a side",
    "extras": "no file holds metadata. The other codecs get no transparency, and are not charged for ours",
    "linear": "a Gaussian model of DCT coefficients, fitted to the prior's training tiles, through the same coder",
    "JPEG, WebP, AVIF": f"and JPEG XL, with {SETTINGS} unless avif_speed differs; by eye, AVIF with {AVIF_BY_EYE}."
    " Opus in Ogg and MP3 are libsndfile's. All are interpolated in log size between two"
    " near qualities. null: no file of that codec is so small. A mean is over the images that have a figure, and"
    " `images` counts them",
    "curves": "mean bpp and PSNR at fixed qualities, as papers plot them. Means at a fixed rate read higher."
    " `scores` are such means too if `at_fixed_quality` is true, and so are the `published` curves",
    "bd_rate": "per cent more bytes than that codec needs for the same PSNR, so below 0 is better: ln(rate) by PCHIP,"
    " over the PSNRs that both span; for each image and then averaged. It needs two rates or more",
    "seconds": "of the first model: a batch's time to encode over its images; the time from the file to its pixels",
}


class Comparison:
    """One picture or signal under the baselines."""

    def __init__(self, original: Signal, linear: LinearModel, avif_speed: int, by_eye: bool) -> None:
        self.original = original
        self.linear = linear
        self.planes = original.planes(len(linear.axes))
        self.extras = replace(original, alpha=None).extras()
        self.sweeps = sound_sweeps(original) if original.kind == "sound" else {}
        if original.kind == "picture":
            image = in_8_bits(self.planes)
            self.sweeps = {codec: sweep(codec, image) for codec in SETTINGS if available(codec, image)}
            if "AVIF" in self.sweeps:
                tuning = {"advanced": AVIF_BY_EYE} if by_eye else {}
                self.sweeps["AVIF"] = sweep("AVIF", image, speed=avif_speed, **tuning)

    def at(
        self, decoded: Mapping[str, Signal], file_bytes: int, payload: int, is_shown: bool = True
    ) -> tuple[dict[str, dict[str, float | None]], dict[str, np.ndarray]]:
        """By metric, each codec's score at the size of our models' files; and the middle of its picture, by a title."""
        ours = {**decoded, "linear": rebuilt(self.linear.transmit(self.planes, payload), self.extras)}
        by_codec = {name: scores(signal, self.original) for name, signal in ours.items()}
        panels = {"original": self.planes}
        for name, signal in ours.items():
            planes = signal.planes(len(self.planes), self.original.ranges())
            panels[f"{name}, {file_bytes} B, {by_codec[name]['psnr']:.1f} dB"] = planes

        size = payload + overhead(self.planes.shape[1:], self.extras)
        for codec, at in self.sweeps.items():
            points = bracket(at, size, SLOW_GAP if codec in SLOW_CODECS and not is_shown else 1)
            by_codec[codec] = defaultdict(float)
            for weight, point in points:
                for metric, value in scores(rebuilt(point.decoded, self.extras), self.original).items():
                    by_codec[codec][metric] += weight * value
            shown = points[0][1] if points else at(0)
            panels[f"{codec}, {shown.size} B, {self.psnr_of(shown):.1f} dB"] = shown.decoded

        by_metric = {metric: {name: by_codec[name].get(metric) for name in by_codec} for metric in by_codec["linear"]}
        return by_metric, {title: _middle(as_picture(planes)) for title, planes in panels.items()}

    def psnr_of(self, point: Point) -> float:
        """Against the file itself."""
        return psnr(rebuilt(point.decoded, self.extras), self.original)

    def curves(self) -> dict[str, list[tuple[float, float]]]:
        """(bpp, PSNR) of each of the other codecs, at fixed qualities."""
        pixels = self.planes[0].size
        curves = {}
        for codec, at in self.sweeps.items():
            qualities = SLOW_QUALITIES if codec in SLOW_CODECS else CURVE_QUALITIES
            curves[codec] = [(8 * point.size / pixels, self.psnr_of(point)) for point in map(at, qualities)]
        return curves


def _middle(picture: np.ndarray) -> np.ndarray:
    top, left = (max(side - SHOWN_SIDE, 0) // 2 for side in picture.shape[1:])
    return picture[:, top : top + SHOWN_SIDE, left : left + SHOWN_SIDE].copy()


def compare(
    tasks: Sequence[Mapping[str, Task]],
    files: Mapping[str, PriorFile],
    outputs: Outputs,
    show: bool,
    cfg: EvaluateConfig,
) -> tuple[list[dict[str, Any]], dict[str, Any], dict[str, np.ndarray]]:
    """One image's files, by rate and then by model: the scores at each rate, the baselines' curves, and pictures."""
    first = next(iter(files))
    picture = tasks[0][first].picture
    original = picture.read()
    by_eye = is_by_eye(files[first].prior, cfg.tune, original.is_deep)
    comparison = Comparison(original, files[first].linear, cfg.avif_speed, by_eye)
    items = []
    panels: dict[str, np.ndarray] = {}
    for index, by_model in enumerate(tasks):
        decoded = {}
        seconds = {}
        for model, task in by_model.items():
            start = time.perf_counter()
            decoded[model] = decode_file(task.path, [files[model].prior])
            seconds[model] = time.perf_counter() - start
            with outputs.open(task.decoded_path, durable=False) as file:
                file.write(file_of(decoded[model]))

        is_shown = show and index == len(tasks) // 2
        file_bytes = by_model[first].path.stat().st_size
        by_metric, shown = comparison.at(decoded, file_bytes, file_bytes - picture.overhead, is_shown)
        item = {"decode_seconds": seconds[first], "tune": "eye" if by_eye else "psnr", **by_metric}
        if original.kind == "sound":
            item["kbps"] = 8 * file_bytes / 1000 * rate_of(original) / original.samples.shape[1]
        items.append(item)
        panels = shown if is_shown else panels
    return items, comparison.curves(), panels


def _models(psnr: Mapping[str, Any]) -> list[str]:
    return [name for name in psnr if name not in CODECS]


def _names(items: Sequence[Mapping[str, Any]]) -> list[str]:
    """Our models, and then each baseline that was tried on any of the items."""
    return [*_models(items[0]["psnr"]), *(name for name in CODECS if any(name in item["psnr"] for item in items))]


def summary(items: Sequence[Mapping[str, Any]], curves: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The means at each rate. `items` has a row for each rate and image, and `curves` an entry for each image."""
    by_rate: dict[str, dict[str, Any]] = {}
    seconds = {}
    for rate in dict.fromkeys(item["rate"] for item in items):
        rows = [item for item in items if item["rate"] == rate]
        in_all = set.intersection(*map(set, rows))
        by_rate[rate] = {name: fmean(row[name] for row in rows) for name in ("bytes", "bpp", "kbps") if name in in_all}
        for metric in filter(in_all.__contains__, TITLES):
            names = _names(rows)
            found = {name: [row[metric][name] for row in rows if row[metric].get(name) is not None] for name in names}
            by_rate[rate][metric] = {name: fmean(values) for name, values in found.items() if values}
            by_rate[rate]["images"] = {name: len(values) for name, values in found.items()}
        seconds[rate] = {part: fmean(row[f"{part}_seconds"] for row in rows) for part in ("encode", "decode")}
    means = {}
    for codec in OTHERS:
        if all(codec in by_codec for by_codec in curves):
            means[codec] = np.mean([by_codec[codec] for by_codec in curves], axis=0).tolist()
    return {
        "scores": by_rate,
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
    for codec in OTHERS:
        by_image = [bd_rate(own, theirs.get(codec, ())) for own, theirs in zip(ours, curves, strict=True)]
        known = [value for value in by_image if value is not None]
        if len(known) == len(by_image):
            result[codec] = {"mean": fmean(known), "images": known}
    return result


def score_table(result: Mapping[str, Any]) -> str:
    """The contents of eval.json as text: a table for each metric, with a line for each rate."""
    first = next(iter(result["scores"].values()))
    names = _names(result["items"])
    total = first["images"][names[0]]
    size = result["prior"]["bytes"]
    tunes = " and ".join(sorted({item["tune"] for item in result["items"]}))
    lines = [f"Means of {counted(total, 'file')} at equal size, tuned for {tunes}; the prior has {size:,} bytes"]
    for metric in filter(first.__contains__, TITLES):
        lines += [TITLES[metric], aligned(_rows(result, metric, names))]
    for rate, row in result["scores"].items():
        few = {name: count for name, count in row["images"].items() if 0 < count < total}
        lines += [f"* {name} at {rate}: only {count} of the {total} get so small" for name, count in few.items()]
    if result.get("bd_rate"):
        savings = ", ".join(f"{codec} {figures['mean']:+.1f}%" for codec, figures in result["bd_rate"].items())
        lines.append(f"BD-rate of {names[0]} by PSNR against {savings}")
    return "\n".join(lines)


def _rows(result: Mapping[str, Any], metric: str, names: Sequence[str]) -> list[list[str]]:
    rows = []
    for rate, row in result["scores"].items():
        cells = {"bytes": f"{row['bytes']:.0f}", "bpp": f"{row['bpp']:.3f}"}
        if "kbps" in row:
            cells["kbit/s"] = f"{row['kbps']:.1f}"
        digits = 4 if metric == "ms_ssim" else 2
        for name in names:
            mark = "*" if row["images"][name] < row["images"][names[0]] else ""
            cells[name] = f"{row[metric][name]:.{digits}f}{mark}" if name in row[metric] else "-"
        if metric == "psnr":
            seconds = result["seconds"][rate]
            cells |= {"encode s": f"{seconds['encode']:.2f}", "decode ms": f"{1000 * seconds['decode']:.1f}"}
        rows.append(cells)
    return [list(rows[0]), *(list(cells.values()) for cells in rows)]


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
    plot.set(xlabel="bits per pixel or sample", ylabel="PSNR, dB", xscale="log")
    plot.xaxis.set_major_formatter("{x:g}")
    plot.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "235" else "")
    plot.grid(alpha=0.3, which="both")
    plot.legend()
