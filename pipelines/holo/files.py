"""Which files a photo's hologram takes, and which files in a folder are holograms rather than photos."""

import glob
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image

from common.outputs import Sources
from data.holo.phase_files import OUR_NAME, phase_names
from data.images import list_images

RESULT_NAME = re.compile(r"(.*)_(?:phase_[rgb](?:_\d+of\d+)?|recon(?:_[-+.0-9e]+cm)?)\.png", re.DOTALL)


def planned_files(folder: Path, photos: Sequence[Path], stems: Sequence[str], frames: int = 1) -> dict[Path, Sources]:
    """All three colours count, whichever are written: `reconstruct` would show them as one picture."""
    plan: dict[Path, Sources] = {}
    for photo, stem in zip(photos, stems, strict=True):
        phases = [name for channel in "rgb" for name in phase_names(stem, channel, frames)]
        plan |= {folder / name: (photo,) for name in (f"{stem}_recon.png", *phases)}
    return plan


def recorded_sources(result: Path) -> list[Path]:
    """The photos that the phase maps of this file's picture name in their records. Empty if it is not one of ours."""
    named = RESULT_NAME.fullmatch(result.name)
    if not named:
        return []
    phases = [result.with_name(f"{named[1]}_phase_{channel}.png") for channel in "rgb"]
    if not any(phase.exists() for phase in phases):
        phases = list(result.parent.glob(f"{glob.escape(named[1])}_phase_[rgb]_*of*.png"))
    sources = []
    for phase in [result] if OUR_NAME.fullmatch(result.stem) else phases:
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
