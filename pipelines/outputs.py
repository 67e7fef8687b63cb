"""What --output names, and the files of an `evaluate` command, which every pipeline names alike."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from common.config import Options
from common.errors import InputError
from common.outputs import claim
from common.runtime.output_records import Sources
from common.world import World

# An --output that ends in one of these means a file. Any other, such as out/lr0.01, is a folder.
FILE_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".mp4"),
    *(".obj", ".ply", ".glb", ".gltf", ".stl", ".inr", ".safetensors"),
}


def claim_report(
    output: Path, sources: Sources, cfg: Options, world: World, more_files: Mapping[Path, Sources] | None = None
) -> None:
    """Claim eval.json, report.png and `more_files`. `sources` are the model and the data."""
    plan = {output / "eval.json": sources, output / "report.png": sources, **(more_files or {})}
    claim(plan, cfg, world)


def named_file(output: Path | None, suffixes: Sequence[str] = (), inputs: int = 1) -> Path | None:
    """--output, if it names a file and not a folder. A command can write one input's result with these `suffixes`."""
    if output is None or output.suffix.lower() not in FILE_SUFFIXES or output.is_dir():
        return None
    if not suffixes:
        raise InputError(f"--output {output} names a file, and this command writes several: give a folder")
    if output.suffix not in suffixes:
        raise InputError(f"--output {output} must end in {' or '.join(suffixes)}, or be a folder")
    if inputs != 1:
        raise InputError(f"--output {output} names one file, and there are {inputs:,} inputs: give a folder")
    return output
