"""Which files a photo's hologram takes, and which files in a folder are holograms rather than photos."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from common.outputs import Outputs, leftovers, refusal
from common.runtime.files import digest_of
from common.runtime.output_records import Sources
from data.holo.phase_files import OUR_NAME, embedded_record, phase_names
from data.images import list_images
from pipelines.holo.apply import Pipeline, Result

# What the records of all colours of one picture agree in.
SHARED = ("source_digest", "fit", "depth_planes", "slm", "roi", "pitch", "distance")


@dataclass(frozen=True)
class HologramFiles:
    """The files of one photo's hologram in a folder."""

    photo: Path
    folder: Path
    stem: str
    notes: dict[str, Any]  # for each phase map's record
    replaced: list[Path]  # the new files, and all of an earlier result that would not go with them
    kept: list[Path]  # other colours of this picture, which commands of their own made

    @property
    def plan(self) -> dict[Path, Sources]:
        """For `claim`. Kept colours count too: `reconstruct` would show another photo's as one picture with these."""
        return dict.fromkeys(self.replaced + self.kept, (self.photo,))

    def write(self, result: Result, outputs: Outputs) -> dict[str, Any]:
        """Put the result in the place of any earlier one. Returns the maps' records, for optics.json."""
        outputs.discard(self.replaced)
        return result.write(self.folder, self.stem, outputs.open, **self.notes)


def plan_files(
    folder: Path, photos: Sequence[Path], stems: Sequence[str], pipeline: Pipeline, **notes: Any
) -> list[HologramFiles]:
    """The files that the pipeline's holograms of these photos take."""
    earlier = defaultdict(list)
    for file in folder.glob("*_phase_*.png"):
        named = OUR_NAME.fullmatch(file.stem)
        if named:
            stem, channel = named.group(1, 2)
            earlier[stem].append((file, channel))

    planned = []
    outdated: list[Path] = []
    for photo, stem in zip(photos, stems, strict=True):
        own_notes = {"source": photo.name, "source_digest": digest_of(photo), "colours": pipeline.channels, **notes}
        phases = [name for channel in pipeline.channels for name in phase_names(stem, channel, pipeline.cfg.frames)]
        replaced = [folder / name for name in (f"{stem}_recon.png", *phases)]
        others = {file: channel for file, channel in earlier[stem] if file not in replaced}
        kept = [file for file, channel in others.items() if _stays(file, channel, pipeline, own_notes)]
        stale = sorted(others.keys() - kept)
        outdated += stale
        planned.append(HologramFiles(photo, folder, stem, own_notes, replaced + stale, kept))
    leftovers(outdated)  # stops unless all of them are ours
    return planned


def _stays(file: Path, channel: str, pipeline: Pipeline, notes: dict[str, Any]) -> bool:
    """Whether an earlier phase map joins the new ones. A look-up table needs a command for each colour."""
    record = embedded_record(file)
    if record is None or set(record.get("colours", channel)) & set(pipeline.channels):
        return False  # it is no hologram, or part of a result that is now made again

    then = record["optics"] | record
    now = json.loads(json.dumps(asdict(pipeline.optics) | notes))  # as a record has them
    differing = [name for name in SHARED if name in then and then[name] != now.get(name)]
    if "bench" in then and pipeline.colours[0].calibration and "distance" in differing:
        differing.remove("distance")  # each colour's was fitted by itself
    stem = file.name.rpartition("_phase_")[0]
    if file.name not in phase_names(stem, channel, pipeline.cfg.frames):
        differing.append("frames")
    if differing and not pipeline.cfg.overwrite:
        problem = f"{file} was made from another input or setting ({differing[0]}), and would join the new colours"
        raise refusal([problem], "--output")
    return not differing


def without_holograms(files: Sequence[Path]) -> list[Path]:
    """Without our phase maps, which say so themselves, and the reconstructions beside them."""
    phases = {file for file in files if OUR_NAME.fullmatch(file.stem) and embedded_record(file)}
    pictures = {(file.parent, file.name.rpartition("_phase_")[0]) for file in phases}

    def is_reconstruction(file: Path) -> bool:
        named = re.fullmatch(r"(.*)_recon(?:_[-+.0-9e]+cm)?\.png", file.name, re.DOTALL)
        return named is not None and (file.parent, named[1]) in pictures

    return [file for file in files if file not in phases and not is_reconstruction(file)]


def list_photos(folder: Path) -> list[Path]:
    """The images in a folder, without our holograms and their reconstructions."""
    return without_holograms(list_images(folder))
