"""The flags that every pipeline has: which model a command uses, and where it writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.config import OnCpu, Options, option
from common.errors import InputError

# An --output that ends in one of these means a file. Any other, such as out/lr0.01, is a folder.
FILE_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".mp4"),
    *(".obj", ".ply", ".glb", ".gltf", ".stl", ".inr", ".safetensors", ".wav", ".npy"),
}


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions(Options):
    """Which model to use, and where to write. A pipeline gives `checkpoint` a help that names its shipped model."""

    checkpoint: Path | None = option(None, "a run folder, a checkpoint or an export")
    run_dir: Path | None = option(None, "a run folder, used if there is no --checkpoint")
    output: Path | None = option(None, "folder to write to (default: the run's folder, else the current one)")


@dataclass(frozen=True, kw_only=True)
class ExportConfig(OnCpu):
    """The flags of `export`."""

    MAIN_FLAGS = "checkpoint output"
    IDLE_FLAGS = "colour_profiles image_bits skip_unreadable"

    checkpoint: Path | None = option(None, "a run folder or a checkpoint")
    output: Path | None = option(None, "a .safetensors file, or a folder for model.safetensors (default: the run's)")


def named_file(output: Path | None, suffixes: Sequence[str], inputs: int = 1) -> Path | None:
    """--output, if it names a file and not a folder. A command can write one input's result with these `suffixes`."""
    if output is None or not _is_file_name(output):
        return None
    if output.suffix not in suffixes:
        raise InputError(f"--output {output} must end in {' or '.join(suffixes)}, or be a folder")
    if inputs != 1:
        raise InputError(f"--output {output} names one file, and there are {inputs:,} inputs: give a folder")
    return output


def require_folder(output: Path | None) -> None:
    """Refuse an --output that names a file, in a command that writes several."""
    if output is not None and _is_file_name(output):
        raise InputError(f"--output {output} names a file, and this command writes several: give a folder")


def _is_file_name(output: Path) -> bool:
    return output.suffix.lower() in FILE_SUFFIXES and not output.is_dir()
