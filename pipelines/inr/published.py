"""Other people's rate-distortion curves, for `evaluate --published`. A file is one of these, as it was published:

Cool-Chic's   .tsv, with a row for each image and setting: seq_name, lmbda, rate_bpp and psnr_db
CompressAI's  .json: {"name": "VTM", "results": {"bpp": [...], "psnr-rgb" or "psnr": [...]}}
ours          .json: {"VTM": {"images": ["kodim01", "kodim02"], "bpp": [0.15, 0.3], "psnr": [29.4, 32.0]}, ...}

Sets of photos differ by several dB, so a curve is drawn only beside scores on the very same ones. CompressAI's files
do not say what they are means of, so they are taken only beside all 24 of Kodak's, which its results are on.
"""

import csv
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from common.errors import InputError, first_line, warn
from common.runtime.files import must_exist
from common.world import World
from data.inputs import list_files
from data.text_lines import open_text

KODAK = [f"kodim{number:02d}" for number in range(1, 25)]

Points = list[tuple[float, float]]  # (bpp, PSNR). None at all if the curve is of other images.


def read_published(path: Path, stems: Sequence[str], world: World) -> dict[str, Points]:
    """The curves in a file, or in a folder's, that were measured on these images. The others get a warning."""
    must_exist(path, "--published")
    files = [file for file in list_files(path) if file.suffix in (".json", ".tsv")] if path.is_dir() else [path]
    curves: dict[str, Points] = {}
    for file in files:
        try:
            found = _per_image(file, stems) if file.suffix == ".tsv" else _means(json.loads(file.read_bytes()), stems)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, csv.Error) as error:
            expected = 'JSON with "images", "bpp" and "psnr" for each codec, or a file of CompressAI\'s or Cool-Chic\'s'
            raise InputError(f"--published {file} must be {expected} ({first_line(error)})") from None
        curves |= {f"{name} ({file.stem})" if name in curves else name: points for name, points in found.items()}

    left_out = [name for name, points in curves.items() if not points]
    if left_out and world.is_main:
        warn(f"not drawn, as they are not of the {len(stems)} images that are scored: {', '.join(left_out)}")
    return {name: points for name, points in curves.items() if points}


def _per_image(path: Path, stems: Sequence[str]) -> dict[str, Points]:
    """At each setting, the mean over just these images."""
    by_setting: dict[float, dict[str, tuple[float, float]]] = defaultdict(dict)
    with open_text(path) as file:
        for row in csv.DictReader(file, delimiter="\t"):
            by_setting[float(row["lmbda"])][row["seq_name"]] = float(row["rate_bpp"]), float(row["psnr_db"])
    whole = [[images[stem] for stem in stems] for images in by_setting.values() if images.keys() >= set(stems)]
    return {"Cool-Chic": sorted((fmean(bpp for bpp, _ in rows), fmean(db for _, db in rows)) for rows in whole)}


def _means(contents: dict[str, Any], stems: Sequence[str]) -> dict[str, Points]:
    if "results" in contents:
        results = contents["results"]
        entry = {"images": KODAK, "bpp": results["bpp"], "psnr": results.get("psnr-rgb") or results["psnr"]}
        contents = {str(contents["name"]): entry}
    curves = {}
    for name, entry in contents.items():
        points = [(float(bpp), float(psnr)) for bpp, psnr in zip(entry["bpp"], entry["psnr"], strict=True)]
        curves[name] = points if sorted(entry.get("images", [])) == sorted(stems) else []
    return curves
