"""What `evaluate` shows: the summary in eval.json, a table for the terminal, and report.png."""

from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any

from torch import Tensor

from pipelines.report import Column, Row, table_of

SHOWN = 4  # photos in the report


COLUMNS = {
    "psnr_amp": Column("amp dB", ".2f"),
    "psnr_ordinary": Column("ordinary", ".2f"),
    "psnr_lin": Column("lin dB", ".2f"),
    "psnr_srgb": Column("sRGB dB", ".2f"),
    "ssim": Column("SSIM", ".3f"),
    "scale": Column("s*", ".2f"),
    "brightness": Column("bright", ".2f"),
    "jumps": Column("jumps", ".1%"),
}
CONVENTIONS = {
    "psnr_amp": "PSNR of s* |field| against the target amplitude sqrt(linear sRGB); peak 1, unclipped",
    "psnr_ordinary": "psnr_amp on an ordinary panel: exp(i G(0.93 phase)) + 0.1i, where G is a blur of 0.35 pixels",
    "psnr_lin": "psnr_amp with both squared: linear intensity",
    "psnr_srgb": "psnr_amp with both squared, clipped to [0, 1] and sRGB-encoded",
    "ssim": "of those sRGB pictures, with a 7 x 7 uniform window",
    "scale": "s*, the least-squares scale of the amplitude, for each photo and colour; 1 for a black photo",
    "brightness": "1 / s*^2: the intensity of the photo's white over that of the light on the SLM",
    "jumps": "share of neighbouring SLM pixels that straddle the wrap from 2 pi to 0",
    "panel": "all scores but psnr_ordinary are on an ideal panel; with a bench, they are its model's predictions",
    "scores": "means over the photos of scores on the ROI, from the 8-bit file; the colours' errors are pooled",
    "seconds": "median time to find one photo's phases, without reading, writing or scoring",
}


def summary(rows: Mapping[str, Sequence[Mapping[str, float]]]) -> dict[str, Any]:
    """Each method's mean scores and median time. `rows` holds, for each method, the scores of each photo."""
    scores = {}
    seconds = {}
    for method, by_photo in rows.items():
        scores[method] = {name: fmean(row[name] for row in by_photo) for name in COLUMNS if name in by_photo[0]}
        seconds[method] = median(row["seconds"] for row in by_photo)
    return {"scores": scores, "seconds": seconds, "conventions": CONVENTIONS}


def score_table(result: Mapping[str, Any]) -> str:
    """A `summary` as text, with a line for each method."""
    rows = {method: row | {"ms": 1000 * result["seconds"][method]} for method, row in result["scores"].items()}
    table = table_of(rows, COLUMNS | {"ms": Column("ms/frame", ".1f")})
    if all("psnr_ordinary" in row for row in rows.values()):
        return f"{table}\nordinary is amp dB on a panel with the usual faults; the rest is on an ideal one"
    return f"{table}\nas the bench's model predicts"


def picture_row(pictures: Mapping[str, Tensor], scores: Mapping[str, Mapping[str, float]], score: str) -> Row:
    """For report.png: one photo, what each method makes of it, and last a phase. `scores` are by method."""
    row = []
    for name in sorted(pictures, key=lambda name: name.startswith("phase")):
        title = f"{name}, {scores[name][score]:.1f} dB" if name in scores else name
        row.append((title, pictures[name]))
    return row
