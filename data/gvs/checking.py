"""Looking at a data set's files before the work: damaged ones, maps that do not fit their photos, empty classes."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.errors import InputError, warn, warn_once
from common.world import World
from data.gvs.classes import IGNORED
from data.gvs.scenes import Reader, Scene, Shot
from data.images import upright_size
from data.inputs import report_unreadable


class Findings(NamedTuple):
    """Of one scene."""

    problems: list[str]  # one for each bad file
    labels: set[int]  # that its maps hold


def unusable_scenes(
    first_look: Sequence[Scene],
    scenes: Sequence[Scene],
    reader: Reader,
    world: World,
    skip_unreadable: bool,
    is_plain: bool,
) -> set[Scene]:
    """Those to leave out; without `skip_unreadable`, any is an error that names all bad files.

    Reading a large set takes long, so all `scenes` are read only if the `first_look` finds a problem, or to skip them.
    In a plain folder each photo may be turned in its own way, so there the headers of all are read.
    """
    look = partial(_look_at, reader=reader)
    findings = [] if skip_unreadable else world.map_items(look, first_look)
    shape_problems = world.map_items(lambda scene: _shape_problem(scene.shots[0]), scenes) if is_plain else []
    bad = set()
    if skip_unreadable or any(found.problems for found in findings) or any(shape_problems):
        findings = world.map_items(look, scenes, "checking")
        bad = {scene for scene, found in zip(scenes, findings, strict=True) if found.problems}
        problems = list(dict.fromkeys(problem for found in findings for problem in found.problems))
        files = sum(len(shot.files) for scene in scenes for shot in scene.shots)
        report_unreadable(problems, files, skip_unreadable and len(bad) < len(scenes), speak=world.is_main)

    if is_plain and world.is_main:
        _warn_of_empty_classes(set().union(*(found.labels for found in findings)), len(findings), reader)
    return bad


def _look_at(scene: Scene, reader: Reader) -> Findings:
    found = Findings([], set())

    def read_labels(shot: Shot) -> None:
        found.labels.update(np.unique(reader.labels(shot)).tolist())

    for shot in scene.shots:
        readers: list[Callable[[], object]] = [partial(reader.photo, shot)]
        if shot.labels:
            readers.append(partial(read_labels, shot))
        if shot.depth:
            readers.append(partial(reader.inverse_depth, shot, scene))
        for read in readers:
            try:
                read()
            except InputError as error:
                found.problems.append(str(error))
        if not found.problems:
            found.problems.extend(filter(None, [_shape_problem(shot)]))
    return found


def _shape_problem(shot: Shot) -> str | None:
    """Both are resized, so their sizes may differ. But one may not lie on its side."""
    if shot.labels is None:
        return None
    try:
        width, height = upright_size(Path(shot.photo))
        map_width, map_height = upright_size(Path(shot.labels))
    except InputError as error:
        return str(error)
    sizes = f"{shot.photo} is {width} x {height} when upright, and {shot.labels} is {map_width} x {map_height}"
    if (width - height) * (map_width - map_height) < 0:
        return f"{sizes}. Turn the map; it was probably drawn without the photo's EXIF rotation."
    if abs(width * map_height / (height * map_width) - 1) > 0.05:
        warn_once("map shape", f"{sizes}. They are stretched to one shape, so make sure that they show the same view.")
    return None


def _warn_of_empty_classes(seen: set[int], scenes: int, reader: Reader) -> None:
    empty = [name for index, name in enumerate(reader.classes.names) if index not in seen]
    if not empty or not seen:
        return
    remedy = "If it should have some, see --classes."
    if IGNORED in seen:
        remedy = "255 means unlabelled: if it is a class, give --classes a file with a line like `object 255 0 0 255`."
    warn(f"no pixel in {scenes:,} scenes has the class {', '.join(empty[:5])}. {remedy}")
