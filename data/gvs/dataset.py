"""Choosing a data set, holding scenes out of it, and checking it before the work starts."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from common.config import Options, option
from common.errors import InputError, warn
from common.files import must_exist
from common.seeding import key
from common.world import World
from data.gvs.classes import IGNORED, MOST_CLASSES, Classes, numbered_classes, read_classes
from data.gvs.layouts import LAYOUTS, detect
from data.gvs.maps import plain_ids, read_raw
from data.gvs.scenes import Reader, Scene
from data.gvs.street_files import Streets, check_finished, write_streets
from data.image_cache import cache_folder

T = TypeVar("T")
CHECKED = 200  # scenes that are read before the work. A bad file among the rest ends the run when it is met.


@dataclass(frozen=True, kw_only=True)
class Data(Options):
    """Which scenes there are, and the size that the networks see them at."""

    data_dir: Path | None = option(None, "CARLA, Cityscapes, Virtual KITTI 2, or label maps and photos", free=True)
    dataset: Literal["auto", "carla", "cityscapes", "vkitti", "folders"] = option("auto", "its layout", free=True)
    builtin_scenes: int = option(0, "without --data-dir, make up this many streets", least=0, most=10**6)
    test_scenes: int = option(60, "of those, to make besides", least=1, most=10**5)
    val_scenes: int = option(24, "to hold out of training; at most a fifth", least=0)
    classes: str | None = option(None, "carla, cityscapes, camvid, or a file of `name r g b [ids]` lines", free=True)
    num_classes: int | None = option(None, "default: as many as the data has", least=2, most=MOST_CLASSES)
    height: int = option(256, "that maps and photos are resized to", least=8, most=2048)
    width: int = option(256, "likewise", least=8, most=2048)
    cache_dir: Path | None = option(None, "for the made-up streets (default: ~/.cache/quintet)", free=True)

    def streets(self) -> tuple[Streets, Path]:
        streets = Streets(self.builtin_scenes, self.test_scenes, self.height, self.width)
        return streets, cache_folder(self.cache_dir) / f"streets-{key(repr(streets)):016x}"


@dataclass(frozen=True)
class SceneSet:
    layout: str
    reader: Reader
    train: list[Scene]
    val: list[Scene]
    test: list[Scene]

    @property
    def stereo(self) -> bool:
        return any(len(scene.shots) > 1 for scene in self.train + self.test)

    def __str__(self) -> str:
        counts = ", ".join(f"{len(getattr(self, split)):,} {split}" for split in ("train", "val", "test"))
        kind = "scenes" if self.stereo else "single views"
        return f"{counts} {kind} as {self.layout}, {len(self.reader.classes)} classes"

    def checksum(self) -> str:
        """Of the scenes' names and the sizes of some of their files. It survives a move of the data."""
        files = [name for scene in spread(self.train, CHECKED) for name in scene.shots[0][:2] if name]
        facts = [scene.name for scene in self.train], [Path(name).stat().st_size for name in files]
        return hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()

    def reach(self) -> float:
        """The furthest that a training pair's cameras are apart."""
        rigs = {tuple(shot.position for shot in scene.shots) for scene in self.train}
        return max(math.dist(a, b) for rig in rigs for a in rig for b in rig)


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count`, evenly through them."""
    return list(items) if len(items) <= count else [items[index * len(items) // count] for index in range(count)]


def load_scenes(data: Data, world: World, classes: Classes | None = None, overrule: bool = False) -> SceneSet:
    """`classes` are a model's, for data that names none, or to `overrule` those that it does name."""
    if (root := data.data_dir) is None:
        if not data.builtin_scenes:
            raise InputError("there is no data: give --data-dir (or try --config demo)")
        streets, root = data.streets()
        write_streets(root, streets, world)
    must_exist(root, "--data-dir")
    if not root.is_dir():
        raise InputError(f"--data-dir {root} is a file: give the data set's folder")
    check_finished(root)
    layout = detect(root) if data.dataset == "auto" else data.dataset
    train, test, own, incomplete = LAYOUTS[layout](root)
    if not train + test:
        example = f", but {incomplete[0]} lacks its partner" if incomplete else ""
        raise InputError(f"no label map with a photo is in {root} (read as {layout}){example}: see docs/gvs.md")
    if incomplete and world.is_main:
        warn(f"{len(incomplete):,} files lack a partner and are left out, such as {incomplete[0]}")

    classes = read_classes(data.classes) if data.classes else classes if overrule else own or classes
    classes = classes or numbered_classes(data.num_classes or _count_classes(train + test))
    if data.num_classes not in (None, len(classes)) and world.is_main:
        warn(f"--num-classes {data.num_classes} is ignored: the data has {len(classes)}")
    if not test:  # the last tenth, since neighbouring frames are alike
        train, test = train[: len(train) - len(train) // 10], train[len(train) - len(train) // 10 :]
    order = sorted(range(len(train)), key=lambda index: key("val", train[index].name))
    held = set(order[: min(data.val_scenes, len(train) // 5)])
    val, train = [train[i] for i in sorted(held)], [scene for i, scene in enumerate(train) if i not in held]

    reader, checked = Reader(classes, (data.height, data.width)), spread(train, CHECKED) + val
    world.map(lambda part: len(reader.sample(scene := checked[part.start], scene.fixed_pair)), len(checked), 1)
    return SceneSet(layout, reader, train, val, test)


def _count_classes(scenes: list[Scene]) -> int:
    highest = 1
    for path in (Path(str(scene.shots[0].labels)) for scene in spread(scenes, 5 * CHECKED)):
        if (ids := plain_ids(read_raw(path)[0])) is None:
            raise InputError(f"{path} is in colours: give --classes, a file with a line `name r g b` for each class")
        highest = max(highest, int(ids[ids < IGNORED].max(initial=0)))
    return highest + 1
