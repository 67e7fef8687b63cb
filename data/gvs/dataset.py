"""Choosing a data set, holding scenes out of it, and checking it before the work starts."""

import hashlib
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from common.errors import InputError, counted, warn
from common.runtime.files import must_exist
from common.runtime.reading import settings
from common.seeding import key
from common.world import World
from data.gvs.checking import unusable_scenes
from data.gvs.classes import IGNORED, Classes, numbered_classes, read_classes
from data.gvs.layouts import LAYOUTS, Found, detect
from data.gvs.maps import plain_ids, read_raw, refuse_train_ids
from data.gvs.resized_cache import ResizedCache
from data.gvs.scenes import Reader, Scene
from data.gvs.splits import hold_out_at_random, hold_out_videos, last_tenth, spread
from data.gvs.street_files import MANIFEST, VERSIONS, Streets, check_finished, write_streets
from data.images import upright_size
from data.remembered import cache_folder

CHECKED = 200  # scenes that are read before the work. A bad file among the rest ends the run when it is met.


@dataclass(frozen=True, kw_only=True)
class DataSpec:
    """Which scenes there are, and the size that the networks see. pipelines/gvs/options.py explains each field."""

    data_dir: Path | None
    dataset: str
    builtin_scenes: int
    test_scenes: int
    val_scenes: int
    classes: str | None
    num_classes: int | None
    height: int
    width: int
    cache_dir: Path | None
    train_ids: bool = False
    skip_unreadable: bool = False
    scenery: str = "blocks"

    def streets(self) -> tuple[Streets, Path]:
        """The made-up streets of these settings, and their folder in the cache."""
        streets = Streets(self.builtin_scenes, self.test_scenes, self.height, self.width, VERSIONS[self.scenery])
        return streets, cache_folder(self.cache_dir) / f"streets-{key(repr(streets)):016x}"


@dataclass(frozen=True)
class SceneSet:
    """A data set's splits, and the reader that turns their scenes into tensors."""

    layout: str
    reader: Reader
    train: list[Scene]
    val: list[Scene]
    test: list[Scene]

    @property
    def stereo(self) -> bool:
        """Whether any scene has several views. Without them, no geometry can be learned."""
        return any(len(scene.shots) > 1 for scene in self.train + self.test)

    def __str__(self) -> str:
        counts = ", ".join(f"{len(getattr(self, split)):,} {split}" for split in ("train", "val", "test"))
        kind = "scenes" if self.stereo else "single views"
        return f"{counts} {kind} as {self.layout}, {len(self.reader.classes)} classes"

    def checksum(self) -> str:
        """Of the scenes' names and the sizes of some of their files. It survives a move of the data."""
        files = [name for scene in spread(self.train, CHECKED) for name in scene.shots[0][:2] if name]
        names = [scene.name for scene in self.train]
        sizes = [Path(name).stat().st_size for name in files]
        return hashlib.blake2b(repr((names, sizes)).encode(), digest_size=8).hexdigest()

    def reach(self) -> float:
        """The furthest that a training pair's cameras are apart."""
        rigs = {tuple(shot.position for shot in scene.shots) for scene in self.train}
        return max(math.dist(a, b) for rig in rigs for a in rig for b in rig)


def load_scenes(
    data: DataSpec, world: World, classes: Classes | None = None, overrule: bool = False, check_test: bool = False
) -> SceneSet:
    """Find, split and check the scenes.

    `classes` are a model's, for data that names none, or to `overrule` those that it does name. `check_test` is for
    a command that will score the test scenes.
    """
    root = data.data_dir
    if root is None:
        if not data.builtin_scenes:
            raise InputError("there is no data: give --data-dir (or try --config demo)")
        streets, root = data.streets()
        write_streets(root, streets, world)
    must_exist(root, "--data-dir")
    if not root.is_dir():
        raise InputError(f"--data-dir {root} is a file: give the data set's folder")
    check_finished(root)

    layout = detect(root) if data.dataset == "auto" else data.dataset
    found = LAYOUTS[layout](root)
    train, test, own_classes, incomplete, _ = found
    if not train + test:
        example = f", but {incomplete[0]} lacks its partner" if incomplete else ""
        raise InputError(f"no label map with a photo is in {root} (read as {layout}){example}: see docs/gvs.md")
    if incomplete and world.is_main:
        warn(f"left out {counted(len(incomplete), 'file')} with no partner, such as {incomplete[0]}")

    if data.classes:
        classes = read_classes(data.classes)
    elif own_classes and not overrule:
        classes = own_classes
    if classes is None:
        classes = numbered_classes(data.num_classes or _count_classes(train + test))
    if data.train_ids:
        classes = classes.with_train_ids()
    if data.num_classes not in (None, len(classes)) and world.is_main:
        warn(f"--num-classes {data.num_classes} is ignored: the data has {len(classes)}")

    if settings.data_version > 1:
        refuse_train_ids([Path(str(scene.shots[0].labels)) for scene in spread(train + test, 10)], classes)

    train, val, test = _split(found, layout, data.val_scenes, is_made_up=(root / MANIFEST).exists())
    reader = Reader(classes, (data.height, data.width), cache=_cache_for(data, train + val + test))
    scenes = train + val + (test if check_test else [])
    first_look = spread(train, CHECKED) + scenes[len(train) :]
    bad = unusable_scenes(first_look, scenes, reader, world, data.skip_unreadable, is_plain=layout == "folders")
    train, val, test = ([scene for scene in split if scene not in bad] for split in (train, val, test))
    return SceneSet(layout, reader, train, val, test)


def _cache_for(data: DataSpec, scenes: list[Scene]) -> ResizedCache | None:
    """Frames of the networks' own size decode about as fast as a cache would give them, so they get none."""
    for scene in scenes:
        with suppress(InputError):  # it is named with the other bad files
            pixels = math.prod(upright_size(Path(scene.shots[0].photo)))
            is_larger = pixels >= 2 * data.height * data.width
            return ResizedCache(cache_folder(data.cache_dir) / "frames") if is_larger else None
    return None


def _split(
    found: Found, layout: str, val_scenes: int, is_made_up: bool
) -> tuple[list[Scene], list[Scene], list[Scene]]:
    """(train, val, test). Made-up streets are no videos, and data version 1 took no data for videos."""
    train, test = found.train, found.test
    if settings.data_version == 1 or is_made_up:
        if not test:
            first_test = len(train) - len(train) // 10
            train, test = train[:first_test], train[first_test:]
        return *hold_out_at_random(train, min(val_scenes, len(train) // 5)), test

    if not test:
        train, test = last_tenth(train, layout)
    if found.val:
        return train, spread(found.val, val_scenes), test
    return *hold_out_videos(train, min(val_scenes, len(train) // 5), layout), test


def _count_classes(scenes: list[Scene]) -> int:
    highest = 1
    for scene in spread(scenes, 5 * CHECKED):
        path = Path(str(scene.shots[0].labels))
        try:
            values, _ = read_raw(path)
        except InputError:
            continue  # it is named with the other bad files
        ids = plain_ids(values)
        if ids is None:
            raise InputError(f"{path} is in colours: give --classes, a file with a line `name r g b` for each class")
        highest = max(highest, int(ids[ids < IGNORED].max(initial=0)))
    return highest + 1
