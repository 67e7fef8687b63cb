"""Writing made-up streets in the CARLA layout. streets.json holds their settings, and whether all are there."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import InputError
from common.runtime import slurm
from common.runtime.files import write_json, write_text
from common.world import World
from data.gvs.layouts import CARLA_BASELINE, RIGS, TEST_LIST
from data.gvs.maps import CARLA_METRES, write_map
from data.made_up.street_camera import cast, photograph
from data.made_up.streets import make_street
from data.made_up.town_camera import TownCamera
from data.made_up.towns import make_town
from data.parallel import in_parallel

MANIFEST = "streets.json"
CAMERAS = 5  # of a rig
VERSIONS = {"blocks": 1, "town": 2}  # of each kind of --scenery


@dataclass(frozen=True)
class Streets:
    """How many scenes to make, and at what size. Its repr names their folder in the cache."""

    train: int
    test: int
    height: int
    width: int
    version: int = 1  # one of VERSIONS. Add one when the same settings would give other files.


def _file(index: int, camera: int, kind: str) -> str:
    """Towns, weathers and rigs go round at different rates, so any 60 scenes have each mix of them."""
    rig = f"Town0{index % 5 + 1}/weather_0{index % 4}/{list(RIGS)[index % 3]}"
    return f"{rig}_0{camera}/{kind}/{index // 5 * 10:06d}.png"


def _views(name: str, rig: str, weather: int, streets: Streets) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The depth, labels and photo of each camera of the rig."""
    size = (streets.height, streets.width)
    sideways = rig == "SideCameras"
    positions = [(camera - CAMERAS // 2) * CARLA_BASELINE * np.array(RIGS[rig]) for camera in range(CAMERAS)]
    if streets.version == VERSIONS["town"]:
        town = TownCamera(make_town(name), sideways)
        for position in positions:
            yield *town.depth_and_labels(position, size), town.photograph(position, size, weather)
    else:
        street = make_street(name)
        for position in positions:
            hits = cast(street, position, sideways, size)
            yield hits.depth, hits.labels, photograph(street, position, sideways, size, weather)


def _write_scene(scene: tuple[str, int], root: Path, streets: Streets) -> None:
    split, index = scene
    views = _views(f"{split} {index}", rig=list(RIGS)[index % 3], weather=index % 4, streets=streets)
    for camera, (depth, labels, photo) in enumerate(views):
        steps = np.rint(depth / CARLA_METRES).astype(np.int32)
        pictures = {
            "semantic_segmentation": np.stack([labels, 0 * labels, 0 * labels], axis=2),
            "depth": (steps[..., None] >> (0, 8, 16) & 255).astype(np.uint8),
            "rgb": photo,
        }
        for kind, pixels in pictures.items():
            write_map(root / split / _file(index, camera, kind), pixels)


def _manifest(root: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((root / MANIFEST).read_bytes()))
    return None


def check_finished(root: Path) -> None:
    """Refuse a folder of made-up streets whose writing was interrupted."""
    if not (_manifest(root) or {}).get("complete", True):
        raise InputError(f"{root} is only partly written: run the same `prepare` again")


def write_streets(root: Path, streets: Streets, world: World) -> None:
    """Each rank writes its share of the scenes that are missing. Nothing but our own files is ever replaced."""

    def claim() -> bool:
        found = _manifest(root)
        wanted = asdict(streets)
        if found is None and any(root.glob("[!.]*")):
            found = _manifest(root) or {}  # another job may just have begun
        if found is None:
            write_json(root / MANIFEST, wanted | {"complete": False})
        elif {name: found.get(name) for name in wanted} != wanted:
            raise InputError(f"{root} holds other files than these streets: choose an empty folder")
        return bool(found and found.get("complete"))

    def finish() -> None:
        pairs = (f"{_file(index, 0, 'rgb')},{_file(index, 1, 'rgb')}\n" for index in range(streets.test))
        write_text(root / TEST_LIST, "".join(pairs))
        write_json(root / MANIFEST, asdict(streets) | {"complete": True})

    if world.from_main(claim):
        return
    scenes = [(split, index) for split in ("train", "test") for index in range(getattr(streets, split))]
    mine = []
    for split, index in scenes[world.rank :: world.size]:  # in turn, so that a second start shares what is left
        last_file = root / split / _file(index, CAMERAS - 1, "rgb")
        if not last_file.exists():
            mine.append((split, index))
    write = partial(_write_scene, root=root, streets=streets)
    for _ in in_parallel(write, mine, "streets"):
        slurm.note_progress()
    world.concat([])  # waits for the other ranks
    world.from_main(finish)
