"""FlexMU's data YAML, which lists the photos to train and to validate on."""

from pathlib import Path

from common.config import convert
from common.errors import InputError, did_you_mean
from common.runtime.config_file import read_config_file, read_text
from data.images import list_images


def read_data_file(path: Path) -> dict[str, list[Path]]:
    """`train` and `val` are each a folder, a text file of paths, or a list of those, below the root `path`."""
    settings = read_config_file(path)
    if not settings.get("train"):
        raise InputError(f"{path} is not a data file: it needs 'train:', and may have 'path:' and 'val:'")
    for key in settings.keys() - {"path", "train", "val", "test"}:
        hint = did_you_mean(key, ["path", "train", "val"])
        if hint:
            raise InputError(f"unknown key {key} in {path}{hint}")
    root = convert(settings.get("path") or ".", Path, f"path in {path}")
    splits = {}
    for split in ("train", "val"):
        entries = settings.get(split)
        if entries:
            names = entries if isinstance(entries, list) else [entries]
            splits[split] = [file for name in names for file in _listed(root / name, path)]
    return splits


def _listed(entry: Path, data_file: Path) -> list[Path]:
    """A relative path starts in the current folder, which for FlexMU is its repository; else beside the data file."""
    source = next((path for path in (entry, data_file.parent / entry) if path.exists()), None)
    if source is None:
        raise InputError(f"{data_file} names {entry}, which does not exist")
    if source.is_dir():
        files = [file for file in list_images(source) if file.parent == source]
    else:
        lines = [line.strip() for line in read_text(source, "list of images", 2**26).splitlines()]
        files = sorted(source.parent / line if line.startswith("./") else Path(line) for line in lines if line)
    if not files:
        raise InputError(f"{data_file} names {source}, which holds no images (subfolders are not searched)")
    return files
