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
from data.gvs.layouts import CARLA_BASELINE, INTRINSICS, RIGS, TEST_LIST
from data.gvs.maps import CARLA_METRES, write_map
from data.made_up.mounts import ROOF, Mount, mount_of_scene
from data.made_up.street_camera import cast, photograph
from data.made_up.streets import make_street
from data.made_up.town_camera import TownCamera
from data.made_up.towns import make_town
from data.parallel import in_parallel

MANIFEST = "streets.json"
CAMERAS = 5  # of a rig
VERSIONS = {"blocks": 1, "town": 2, "drives": 3}  # of each kind of --scenery


@dataclass(frozen=True)
class Streets:
    """How many scenes to make, and at what size. Its repr names their folder in the cache."""

    train: int
    test: int
    height: int
    width: int
    version: int = 1  # one of VERSIONS. Add one when the same settings would give other files.


def _rig(index: int) -> str:
    """Towns, weathers and rigs go round at different rates, so any 60 scenes have each mix of them."""
    return f"Town0{index % 5 + 1}/weather_0{index % 4}/{list(RIGS)[index % 3]}"


def _frame(index: int) -> str:
    return f"{index // 5 * 10:06d}"


def _file(index: int, camera: int, kind: str) -> str:
    return f"{_rig(index)}_0{camera}/{kind}/{_frame(index)}.png"


def _mount(split: str, index: int, streets: Streets) -> Mount:
    return mount_of_scene(f"{split} {index}", index) if streets.version == VERSIONS["drives"] else ROOF


def _baseline(mount: Mount) -> float:
    """A narrow field has its cameras closer together, so that things shift as far in the picture."""
    return CARLA_BASELINE / mount.zoom


def _intrinsics(streets: Streets) -> dict[str, Any]:
    """The contents of INTRINSICS."""
    scenes = {}
    for split in ("train", "test"):
        for index in range(getattr(streets, split)):
            mount = _mount(split, index, streets)
            name = f"{split}/{_rig(index)}/{_frame(index)}"
            scenes[name] = {"camera": mount.camera((streets.height, streets.width)), "baseline": _baseline(mount)}
    return {"version": 1, "scenes": scenes}


def _views(split: str, index: int, streets: Streets) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The depth, labels and photo of each camera of a scene's rig."""
    name = f"{split} {index}"
    rig = list(RIGS)[index % 3]
    weather = index % 4
    size = (streets.height, streets.width)
    mount = _mount(split, index, streets)
    sideways = rig == "SideCameras" and mount == ROOF  # real sets look ahead
    positions = [(camera - CAMERAS // 2) * _baseline(mount) * np.array(RIGS[rig]) for camera in range(CAMERAS)]
    if streets.version != VERSIONS["blocks"]:
        town = TownCamera(make_town(name, mount), sideways)
        for position in positions:
            yield *town.depth_and_labels(position, size), town.photograph(position, size, weather)
    else:
        street = make_street(name)
        for position in positions:
            hits = cast(street, position, sideways, size)
            yield hits.depth, hits.labels, photograph(street, position, sideways, size, weather)


def _write_scene(scene: tuple[str, int], root: Path, streets: Streets) -> None:
    split, index = scene
    for camera, (depth, labels, photo) in enumerate(_views(split, index, streets)):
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
        if streets.version == VERSIONS["drives"]:
            write_json(root / INTRINSICS, _intrinsics(streets))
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
