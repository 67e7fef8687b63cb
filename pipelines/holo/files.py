"""Which files a photo's hologram takes, and which files in a folder are holograms rather than photos."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image

from common.outputs import Sources
from data.images import list_images

RESULT_NAME = re.compile(r"(.*)_(?:phase_[rgb]|recon(?:_[-+.0-9e]+cm)?)\.png", re.DOTALL)


def planned_files(folder: Path, photos: Sequence[Path], stems: Sequence[str]) -> dict[Path, Sources]:
    """All three colours count, whichever are written: `reconstruct` would show them as one picture."""
    endings = ("recon", "phase_r", "phase_g", "phase_b")
    return {
        folder / f"{stem}_{ending}.png": (photo,)
        for photo, stem in zip(photos, stems, strict=True)
        for ending in endings
    }


def recorded_sources(result: Path) -> list[Path]:
    """The photos that the phase maps of this file's picture name in their records. Empty if it is not one of ours."""
    named = RESULT_NAME.fullmatch(result.name)
    if not named:
        return []
    phases = [result.with_name(f"{named[1]}_phase_{channel}.png") for channel in "rgb"]
    sources = []
    for phase in [result] if result in phases else phases:
        try:
            with Image.open(phase, formats=["PNG"]) as image, Image.open(result, formats=["PNG"]) as own:
                record = json.loads(image.info["quintet"])
                if result == phase or list(own.size[::-1]) == record["optics"]["roi"]:
                    sources.append(Path(record["source"]))
        except (OSError, ValueError, LookupError, TypeError):
            continue
    return sources


def is_from_release(plan: Mapping[Path, Sources], result: Path) -> bool:
    """Whether it was made from the planned photo. Its record has the path as typed, perhaps from elsewhere."""
    photo = Path(plan[result][0])
    sources = recorded_sources(result)
    return bool(sources) and all(one.samefile(photo) if one.exists() else one.name == photo.name for one in sources)


def list_photos(folder: Path) -> list[Path]:
    """The images in a folder, without our holograms and their reconstructions."""
    return [file for file in list_images(folder) if not recorded_sources(file)]
