"""Splits and classes from the names of image files, whether they lie in a folder or in an archive."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from common.errors import counted, warn
from data.array_files import MAX_CLASSES, reading
from data.image_sets.sources import split_named

LABEL_FILE = "dataset.json"  # as the dataset_tool.py of EDM2, EDM and StyleGAN writes it


@dataclass(frozen=True)
class Tree:
    """Names are relative paths, with / between their parts."""

    splits: dict[str, dict[str, int | None]]  # for each split, the label of each name
    classes: tuple[str, ...] = ()


def depth_of_splits(folders_of_files: list[tuple[str, ...]]) -> int | None:
    """How many folders, each an only child as an archive leaves them, lie above a train folder; None without one."""
    for depth in range(4):
        names = {folders[depth].lower() if len(folders) > depth else "" for folders in folders_of_files}
        if any(split_named(name) == "train" for name in names):
            return depth
        if len(names) != 1:
            break
    return None


def sorted_by_folder(names: Sequence[str], root: Path, skip_top: bool = False) -> Tree:
    """Top folders named train, val and test are splits; the folders below a split are classes.

    With `skip_top`, one folder that holds everything does not count. Archives usually have one.
    """
    folders_of = {name: tuple(name.split("/")[:-1]) for name in names}
    depth = depth_of_splits(list(folders_of.values()))
    has_splits = depth is not None
    if not has_splits and skip_top and len({folders[:1] for folders in folders_of.values()}) == 1:
        depth = 1

    class_of: dict[str, dict[str, str]] = {}  # for each split, the class of each name; "" for none
    for name, all_folders in folders_of.items():
        folders = all_folders[depth:]
        split: str | None = "train"
        if has_splits:
            split = split_named(folders[0]) if folders else None
            folders = folders[1:]
        if split is None:
            continue
        # As LSUN's export writes a/b/c/abc…
        is_hash_tree = len(folders) > 2 and PurePosixPath(name).stem.startswith("".join(folders))
        class_of.setdefault(split, {})[name] = folders[0] if folders and not is_hash_tree else ""
    outside = len(folders_of) - sum(len(members) for members in class_of.values())
    if outside:
        warn(f"left out {counted(outside, 'image')} in {root}, outside its train, val and test folders")

    classes = tuple(dict.fromkeys(class_of.get("train", {}).values()))
    if len(classes) == 1 or "" in classes:
        classes = ()
    label_of = {name: label for label, name in enumerate(classes)}
    splits = {
        split: {name: label_of.get(folder) for name, folder in members.items()} for split, members in class_of.items()
    }
    return Tree(splits, classes)


def sorted_by_label_file(names: Sequence[str], contents: bytes, origin: str, top: str = "") -> Tree | None:
    """EDM2's layout, whose folders mean nothing. `top` is the folder that holds the file. None for another's file."""
    with reading(origin):
        about = json.loads(contents)
        if not isinstance(about, dict) or "labels" not in about:
            return None
        pairs = about["labels"]
        if pairs is None:
            return Tree({"train": dict.fromkeys(names)})
        if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            return None

        label_of = {top + str(name).replace("\\", "/"): label for name, label in pairs}
        for name in names:
            if name not in label_of:
                raise ValueError(f"it has no label for {name}")
        if any(isinstance(label, list) for label in label_of.values()):
            warn(f"the labels in {origin} are vectors, not classes, so they are left out")
            return Tree({"train": dict.fromkeys(names)})
        return Tree({"train": {name: class_number(label_of[name], name) for name in names}})


def class_number(label: object, name: str) -> int:
    """`label`, if it can be one. `name` is the image's."""
    if not isinstance(label, int) or not 0 <= label < MAX_CLASSES:
        raise ValueError(f"the label of {name} is {label!r:.40}, not a whole number in 0..{MAX_CLASSES - 1}")
    return label
